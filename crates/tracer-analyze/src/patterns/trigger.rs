//! `trigger`: the call for which a snapshot was taken, beside the normal calls of its function, and where its time went.

use std::collections::VecDeque;

use tracer_text::{counted, duration, whole_percent};
use tracer_trace::analyzer::{Analyzer, Finding, Place};
use tracer_trace::coverage::Coverage;
use tracer_trace::model::{Call, Event, Exit, Note, Wait};

use crate::message::{label, outcome};
use crate::tables::{ByContext, Times};
use crate::threads::words::{parked_in, what, whereabouts, who};

const WEIGHT: u8 = 97;
/// The longest waits are kept.
const MAX_WAITS: usize = 1024;
const MAX_CHAIN: usize = 4;
const MAX_FRAMES: usize = 5;

#[derive(Clone)]
struct Suspect {
    label: String,
    place: Place,
    /// Its process and goroutine, if it is in one.
    fiber: Option<(u32, u64)>,
    length_ns: u64,
    /// The innermost call in it that took most of its time.
    callee: Option<(String, u64)>,
}

impl Suspect {
    fn of(call: &Call) -> Self {
        let (place, fiber) =
            (Place::of(call, call.start_ns), call.context.fiber.map(|fiber| (call.context.pid, fiber)));
        Self { label: label(call), place, fiber, length_ns: 0, callee: None }
    }
}

#[derive(Default)]
struct Thread {
    open: Vec<Suspect>,
    /// A function's name, its start and its length.
    callee: (String, u64, u64),
}

pub struct Trigger {
    time_ns: u64,
    condition: String,
    /// As the recorder worded it. It begins with the function's name, if it is about one.
    detail: String,
    name_length: usize,
    threads: ByContext<Thread>,
    normal: Times,
    failures: u64,
    suspect: Option<Suspect>,
    waits: Vec<Wait>,
    /// The latest goroutines that were found parked: when, which, and where.
    parked: VecDeque<(u64, (u32, u64), String)>,
}

/// A name can have spaces, as `operator bool` has.
fn name_in(detail: &str) -> &str {
    let verbs = [" was called", " was unwound", " took ", " failed with ", " has not returned after "];
    &detail[..verbs.iter().filter_map(|verb| detail.find(verb)).min().unwrap_or(0)]
}

impl Trigger {
    /// `None` unless the trace is a snapshot that a condition has triggered. A crash has a finding of its own.
    pub fn of(coverage: &Coverage) -> Option<Self> {
        let (time_ns, condition, detail) = coverage
            .trigger
            .clone()
            .filter(|(_, condition, _)| coverage.goes_on && condition.contains(':'))?;
        let (threads, normal, failures, suspect, waits, parked) = Default::default();
        let name_length = name_in(&detail).len();
        Some(Self {
            time_ns,
            condition,
            detail,
            name_length,
            threads,
            normal,
            failures,
            suspect,
            waits,
            parked,
        })
    }

    fn function(&self) -> &str {
        &self.detail[..self.name_length]
    }

    fn short_name(&self) -> &str {
        self.function().rsplit('.').next().unwrap_or_default()
    }

    fn is_stuck(&self) -> bool {
        self.condition.starts_with("stuck")
    }

    fn enter(&mut self, call: &Call, is_point: bool) {
        let suspect = Suspect::of(call);
        if self.condition.starts_with("call") && call.start_ns <= self.time_ns {
            self.suspect = Some(suspect.clone());
        }
        self.threads
            .entry(call, |thread| !thread.open.is_empty())
            .open
            .extend((!is_point).then_some(suspect));
    }

    fn exit(&mut self, call: &Call, exit: &Exit, has_failed: bool) {
        let is_own = call.function.name == self.function();
        let thread = self.threads.entry(call, |thread| !thread.open.is_empty());
        let (name, start_ns, length_ns) = &mut thread.callee;
        let is_inside = *start_ns >= call.start_ns && *length_ns >= exit.duration_ns / 2;
        if !is_own {
            let is_stale = thread.open.last().is_none_or(|open| *start_ns < open.place.time_ns);
            if !is_inside && exit.end.is_seen() && (is_stale || exit.duration_ns > *length_ns) {
                name.clone_from(&call.function.name);
                (*start_ns, *length_ns) = (call.start_ns, exit.duration_ns);
            }
            return;
        }
        thread.open.pop();
        let is_it = match self.condition.split(':').next() {
            Some("slow") => self.detail.ends_with(&format!(" {}", duration(exit.duration_ns))),
            Some("error") => has_failed,
            _ => false,
        };
        self.failures += u64::from(has_failed);
        if is_it && exit.time_ns <= self.time_ns {
            let callee = is_inside.then(|| (name.clone(), *length_ns));
            self.suspect = Some(Suspect { length_ns: exit.duration_ns, callee, ..Suspect::of(call) });
        } else if exit.end.is_seen() {
            self.normal.add(exit.duration_ns);
        }
    }

    /// The longest wait of a thread within a time, and how much of it lies there.
    fn longest_wait(&self, tid: u32, (from_ns, to_ns): (u64, u64)) -> Option<(&Wait, u64)> {
        let overlap = |wait: &Wait| {
            to_ns
                .min(wait.start_ns.saturating_add(wait.duration_ns))
                .saturating_sub(from_ns.max(wait.start_ns))
        };
        let own = self.waits.iter().filter(|wait| wait.thread.tid == tid).map(|wait| (wait, overlap(wait)));
        own.max_by_key(|(_, time_ns)| *time_ns).filter(|(_, time_ns)| *time_ns >= (to_ns - from_ns) / 4)
    }

    fn account(&self, suspect: &Suspect) -> String {
        let share = |time_ns: u64| whole_percent(time_ns as f64 / suspect.length_ns.max(1) as f64);
        let window = (suspect.place.time_ns, suspect.place.time_ns.saturating_add(suspect.length_ns));
        let is_its = |&&(time_ns, fiber, _): &&(u64, _, String)| {
            suspect.fiber == Some(fiber) && (window.0..=window.1).contains(&time_ns)
        };
        if let Some((.., frames)) = self.parked.iter().rfind(is_its) {
            return format!("; its goroutine is parked in {frames}");
        }
        // While a goroutine or a fiber waits, its thread does other work.
        let own_wait = self.longest_wait(suspect.place.tid, window).filter(|(wait, _)| {
            suspect.fiber.is_none()
                || wait.stack().frames().any(|frame| frame.symbol.contains(self.short_name()))
        });
        let Some((mut wait, time_ns)) = own_wait else {
            return suspect
                .callee
                .as_ref()
                .map(|(name, time_ns)| format!("; {} of that is in {name}", share(*time_ns)))
                .unwrap_or_default();
        };
        let mut text =
            format!("; for {} of that it waits {}{}", share(time_ns), what(wait), whereabouts(wait.stack()));
        for _ in 0..MAX_CHAIN {
            let Some(other) = wait.woken_by.as_ref().or(wait.held_by.first()) else { break };
            text += &format!(", held up by {}", who(other));
            let Some((next, _)) =
                self.longest_wait(other.tid, window).filter(|_| other.tid != suspect.place.tid)
            else {
                break;
            };
            text += &format!(", which waits {}{}", what(next), whereabouts(next.stack()));
            wait = next;
        }
        text
    }
}

impl Analyzer for Trigger {
    fn event(&mut self, event: &Event, coverage: &Coverage) {
        match event {
            Event::Enter(call) | Event::Open(call, _) | Event::Point(call)
                if call.function.name == self.function() =>
            {
                self.enter(call, matches!(event, Event::Point(_)))
            }
            Event::Exit(call, exit) => {
                self.exit(call, exit, outcome(event, coverage).is_none_or(|(_, error)| error.is_some()))
            }
            Event::Wait(_, wait) if !wait.reason.is_runnable() || wait.duration_ns > 20_000_000 => {
                self.waits.push((*wait).clone());
                if self.waits.len() >= 2 * MAX_WAITS {
                    // The suspect is near the end, so an old wait counts for less.
                    self.waits.sort_by_key(|own| {
                        std::cmp::Reverse(own.start_ns.saturating_add(own.duration_ns.saturating_mul(100)))
                    });
                    self.waits.truncate(MAX_WAITS);
                }
            }
            Event::Note(time_ns, Note::Parked { pid, fiber, stack, .. }) if *time_ns <= self.time_ns => {
                self.parked.drain(..self.parked.len().saturating_sub(MAX_WAITS));
                self.parked.push_back((*time_ns, (*pid, *fiber), parked_in(stack, MAX_FRAMES)));
            }
            _ => {}
        }
        if self.is_stuck() && self.suspect.is_none() && event.time_ns() >= self.time_ns {
            let is_named = |open: &&Suspect| self.detail.ends_with(&format!(" {}", open.place.tid));
            let oldest = self
                .threads
                .iter()
                .flat_map(|thread| &thread.open)
                .filter(is_named)
                .min_by_key(|open| open.place);
            self.suspect = oldest.map(|open| Suspect {
                length_ns: self.time_ns.saturating_sub(open.place.time_ns),
                ..open.clone()
            });
        }
    }

    fn findings(&mut self, _: &Coverage) -> Vec<Finding> {
        let Some(suspect) = &self.suspect else {
            let summary = format!("The snapshot was taken on {}: {}.", self.condition, self.detail);
            return vec![Finding::new("trigger", WEIGHT, summary).at(Place::moment(self.time_ns))];
        };
        let (others, news) =
            (counted(self.normal.count(), "other call"), &self.detail[self.function().len()..]);
        let normal = match self.condition.split(':').next() {
            _ if self.normal.count() == 0 => "there is no other call of it here".to_owned(),
            Some("error") => format!("{} of {others} fail", self.failures.saturating_sub(1)),
            _ => format!("the median of {others} is {}", duration(self.normal.quantile(0.5))),
        };
        let account = if self.is_stuck() || self.condition.starts_with("slow") {
            self.account(suspect)
        } else {
            String::new()
        };
        let summary = format!("{}{news}, while {normal}{account}.", suspect.label);
        vec![Finding::new("trigger", WEIGHT, summary).about(self.function()).at(suspect.place)]
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_name_is_all_that_comes_before_the_verb() {
        for (detail, name) in [
            ("std.basic_ios.operator bool took 3ms", "std.basic_ios.operator bool"),
            ("db._.open failed with it took too long", "db._.open"),
            ("db._.took has not returned after 1s on thread 7", "db._.took"),
            ("no call for 1s", ""),
        ] {
            assert_eq!(super::name_in(detail), name);
        }
    }
}
