//! `print --fold`: a sequence of calls that repeats is shown once, with a count.

use std::io;

use crate::analyze::message::{subject, without_ids};
use crate::analyze::tables::fingerprint;
use crate::cli::reading::Sieve;
use crate::cli::tree::Tree;
use crate::model::Event;
use crate::text::{counted, duration};

/// The most calls in a block. Each may hold any number of others.
const LONGEST: usize = 32;

/// A finished call, or a block of them that has repeated.
struct Item {
    /// The same for calls of one function about one subject that end alike and make the same calls, however often
    /// those repeat.
    shape: u64,
    /// Where its text starts.
    offset: usize,
    start_ns: u64,
    repeat: Option<Repeat>,
}

struct Repeat {
    shapes: Vec<u64>,
    /// Where the line with the count starts, and when the first repeat began.
    offset: usize,
    since_ns: u64,
    times: u64,
}

/// The calls that an open call has made so far.
#[derive(Default)]
struct Level {
    offset: usize,
    items: Vec<Item>,
    /// Of the items that are too far back to be folded any more.
    earlier_shape: u64,
}

impl Level {
    /// Folds the last items away if they repeat what comes before them, and returns that repeat.
    fn fold(&mut self) -> Option<&Repeat> {
        let items = &mut self.items;
        let is_plain = |items: &[Item]| items.iter().all(|item| item.repeat.is_none());
        let shapes = |items: &[Item]| items.iter().map(|item| item.shape).collect::<Vec<_>>();
        for length in 1..=LONGEST.min(items.len().saturating_sub(1)) {
            let (head, tail) = items.split_at(items.len() - length);
            let is_same =
                |others: &mut dyn Iterator<Item = u64>| others.eq(tail.iter().map(|item| item.shape));
            let goes_on = head[head.len() - 1]
                .repeat
                .as_ref()
                .is_some_and(|repeat| is_same(&mut repeat.shapes.iter().copied()));
            let first = head
                .len()
                .checked_sub(length)
                .filter(|&first| is_same(&mut head[first..].iter().map(|item| item.shape)));
            if goes_on {
                items.truncate(items.len() - length);
            } else if let Some(first) = first {
                let repeat = Repeat {
                    shapes: shapes(tail),
                    offset: tail[0].offset,
                    since_ns: tail[0].start_ns,
                    times: 0,
                };
                // A call that repeats has the shape of one that does not, so that loop counts make no difference.
                let shape =
                    if length == 1 && is_plain(tail) { tail[0].shape } else { fingerprint(&repeat.shapes) };
                items.truncate(first + 1);
                (items[first].shape, items[first].repeat) = (shape, Some(repeat));
            } else {
                continue;
            }
            let repeat = items.last_mut()?.repeat.as_mut()?;
            repeat.times += 1;
            return Some(repeat);
        }
        if items.len() > 4 * LONGEST {
            self.earlier_shape = items
                .drain(..2 * LONGEST)
                .fold(self.earlier_shape, |all, item| fingerprint((all, item.shape)));
        }
        None
    }

    fn shape(&self) -> u64 {
        self.items.iter().fold(self.earlier_shape, |all, item| fingerprint((all, item.shape)))
    }
}

/// Folds the text of one thread as it is written, by cutting off what turns out to be a repeat.
#[derive(Default)]
pub struct Folder {
    outermost: Level,
    open: Vec<Level>,
}

impl Folder {
    pub fn write(
        &mut self,
        tree: &mut Tree,
        text: &mut Vec<u8>,
        event: &Event,
        sieve: &mut Sieve,
    ) -> io::Result<()> {
        if !matches!(event, Event::Exit(..)) {
            tree.flush(text)?;
        }
        let offset = text.len();
        tree.write(text, event, sieve)?;
        let (call, end, inner) = match event {
            Event::Enter(_) | Event::Open(..) => {
                self.open.push(Level { offset, ..Level::default() });
                return Ok(());
            }
            Event::Point(call) => (call, None, Some(Level { offset, ..Level::default() })),
            Event::Exit(call, exit) => (call, Some(exit.end as u8), self.open.pop()),
            _ => return Ok(()),
        };
        let Some(inner) = inner else {
            // Its entry is not in this text, so nothing before it can be part of a block.
            self.outermost = Level::default();
            return Ok(());
        };
        let shape = fingerprint((
            call.function.index(),
            end,
            call.error(),
            subject(call).map(without_ids),
            inner.shape(),
        ));
        let level = self.open.last_mut().unwrap_or(&mut self.outermost);
        level.items.push(Item { shape, offset: inner.offset, start_ns: call.start_ns, repeat: None });
        let Some(repeat) = level.fold() else { return Ok(()) };
        text.truncate(repeat.offset);
        let what = if repeat.shapes.len() == 1 {
            "the call above repeats".to_owned()
        } else {
            format!("the {} steps above repeat", repeat.shapes.len())
        };
        let took = duration(event.time_ns().saturating_sub(repeat.since_ns));
        tree.remark(
            text,
            repeat.since_ns,
            call,
            sieve,
            &took,
            &format!("... {what} {}", counted(repeat.times, "more time")),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded(256))]
        #[test]
        fn every_kind_of_call_stays_in_the_text(calls in proptest::collection::vec(0..3u64, 0..60)) {
            let (mut level, mut kinds_seen) = (Level::default(), Vec::new());
            let mut text: Vec<Result<u64, u64>> = Vec::new();
            for &shape in &calls {
                level.items.push(Item { shape, offset: text.len(), start_ns: 0, repeat: None });
                text.push(Ok(shape));
                if let Some(repeat) = level.fold() {
                    text.truncate(repeat.offset);
                    text.push(Err(repeat.times));
                }
                kinds_seen.extend((!kinds_seen.contains(&shape)).then_some(shape));
                assert!(kinds_seen.iter().all(|&kind| text.contains(&Ok(kind))));
            }
            assert!(text.len() <= calls.len());
        }

        #[test]
        fn a_loop_is_shown_once(length in 1..8u64, times in 2..40u64) {
            let (mut level, mut last) = (Level::default(), None);
            for shape in (0..times).flat_map(|_| 0..length) {
                level.items.push(Item { shape, offset: 0, start_ns: 0, repeat: None });
                last = level.fold().map(|repeat| (repeat.shapes.len() as u64, repeat.times + 1));
            }
            assert_eq!((last, level.items.len()), (Some((length, times)), 1));
        }
    }
}
