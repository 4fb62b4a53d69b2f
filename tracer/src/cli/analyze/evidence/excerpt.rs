//! A last reading, as far as the last place of a finding, gathers the calls around each.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use anyhow::Result;
use serde::Serialize;

use super::Source;
use crate::analyze::Place;
use crate::analyze::message::{call_of, shortened};
use crate::analyze::tables::{ByContext, ByFunction};
use crate::cli::values::suffix;
use crate::model::{Call, Context, End, Event, Exit, Values};

/// How many events are gathered before a place, and from it on.
const BEFORE: usize = 14;
const AFTER: usize = 20;

#[derive(Default, Serialize)]
pub struct Excerpt {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub thread: String,
    /// Outermost first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stack: Vec<String>,
    #[serde(skip)]
    pub is_fiber: bool,
    #[serde(skip)]
    pub lines: Vec<Line>,
}

/// A call that makes no others, or the start or the end of one that does.
pub struct Line {
    pub time_ns: u64,
    pub depth: usize,
    pub text: String,
    pub duration_ns: Option<u64>,
    pub has_failed: bool,
    /// It is the place itself.
    pub is_here: bool,
}

/// An event, kept without making text of it, since nearly all are dropped again.
#[derive(Clone, Default)]
struct Kept {
    function: usize,
    depth: usize,
    start_ns: u64,
    is_entry: bool,
    exit: Option<Exit>,
    is_thrown: bool,
    values: Vec<u8>,
    results: Vec<u8>,
}

#[derive(Default)]
struct Thread {
    /// The places in it that are not done yet.
    watches: Option<Vec<usize>>,
    recent: VecDeque<Kept>,
}

#[derive(Default)]
struct Watch {
    excerpt: Excerpt,
    events: Vec<Kept>,
    /// The index of the event at the place, once that has come.
    here: Option<usize>,
}

impl Watch {
    /// Takes the thread's newest event, and returns whether it needs more.
    fn take(
        &mut self,
        recent: &VecDeque<Kept>,
        event: &Event,
        call: &Call,
        place: Place,
        source: &Source,
    ) -> bool {
        if self.here.is_some() {
            self.events.extend(recent.back().cloned());
        } else {
            (self.events, self.here) = (recent.iter().cloned().collect(), Some(recent.len() - 1));
            let is_inside = call.start_ns <= place.time_ns
                && (event.time_ns() == place.time_ns || !matches!(event, Event::Point(_)));
            let stack = call.callers().chain(is_inside.then_some(call.function));
            self.excerpt.stack = stack.map(|function| shortened(&function.name)).collect();
            self.excerpt.thread = source.coverage.thread_name(call).to_owned();
            self.excerpt.is_fiber = call.context.fiber.is_some();
        }
        self.here.is_some_and(|here| self.events.len() < here + AFTER)
    }

    fn finish(self, functions: &ByFunction<()>) -> Excerpt {
        let (mut lines, context) = (Vec::<Line>::new(), Context::default());
        for (index, kept) in self.events.iter().enumerate() {
            let Some((function, ())) = functions.get(kept.function) else { continue };
            let (values, results, start_ns) = (Values(&kept.values), Values(&kept.results), kept.start_ns);
            let call = Call {
                function,
                context: &context,
                tid: 0,
                start_ns,
                values,
                results,
                late: None,
                outer: &[],
                outer_values: &[],
                functions: &[],
            };
            let is_leaf = kept.exit.is_some()
                && index > 0
                && self.events[index - 1].is_entry
                && self.events[index - 1].depth == kept.depth;
            let entry = is_leaf.then(|| lines.pop()).flatten();
            let (open, close) = match kept.exit.map(|exit| exit.end) {
                None if kept.is_entry => ("", " {"),
                end => (
                    if end.is_some() && !is_leaf { "} " } else { "" },
                    match end {
                        Some(End::Unwind) if kept.is_thrown => "  (unwound)",
                        Some(End::Unwind) => "  (its thread ends)",
                        Some(End::Lost | End::Disarmed) => "  (its end was not seen)",
                        _ => "",
                    },
                ),
            };
            lines.push(Line {
                time_ns: kept.exit.filter(|_| !is_leaf).map_or(start_ns, |exit| exit.time_ns),
                depth: kept.depth,
                text: format!("{open}{}{}{close}", shortened(&function.name), shortened(&suffix(&call))),
                duration_ns: kept.exit.filter(|exit| exit.end.is_seen()).map(|exit| exit.duration_ns),
                has_failed: kept.is_thrown || call.error().is_some(),
                is_here: self.here == Some(index) || entry.is_some_and(|entry| entry.is_here),
            });
        }
        Excerpt { lines, ..self.excerpt }
    }
}

fn is_in(place: &Place, call: &Call) -> bool {
    place.pid == call.context.pid
        && place.context.map_or(place.tid == call.tid, |context| context == call.context.id)
}

/// One for each place. It is empty for a place that is in no thread.
pub fn read(source: &Source, places: &[Option<Place>]) -> Result<Vec<Excerpt>> {
    let in_threads: Vec<(usize, Place)> = places
        .iter()
        .enumerate()
        .filter_map(|(index, place)| Some((index, (*place)?)))
        .filter(|(_, place)| place.tid != 0 || place.context.is_some())
        .collect();
    let mut watches: Vec<Watch> = places.iter().map(|_| Watch::default()).collect();
    let (mut threads, mut functions, mut left) =
        (ByContext::<Thread>::default(), ByFunction::default(), in_threads.len());
    source.focus.open("gathering evidence")?.read(&mut |event: &Event| {
        if left == 0 || event.time_ns() > source.coverage.summary.end_ns {
            return ControlFlow::Break(());
        }
        let Some(call) = call_of(event) else { return ControlFlow::Continue(()) };
        let Thread { watches: own, recent } =
            threads.entry(call, |thread| thread.watches.as_ref().is_some_and(|own| !own.is_empty()));
        let own = own.get_or_insert_with(|| {
            let mut own: Vec<usize> =
                (0..in_threads.len()).filter(|&at| is_in(&in_threads[at].1, call)).collect();
            own.sort_by_key(|&at| in_threads[at].1.time_ns);
            own
        });
        let Some(&first) = own.first() else { return ControlFlow::Continue(()) };
        functions.entry(call.function);
        let mut kept = (recent.len() > BEFORE).then(|| recent.pop_front()).flatten().unwrap_or_default();
        (kept.function, kept.depth, kept.start_ns) = (call.function.index(), call.depth(), call.start_ns);
        kept.exit = if let Event::Exit(_, exit) = event { Some(*exit) } else { None };
        kept.is_entry = matches!(event, Event::Enter(_) | Event::Open(..));
        kept.is_thrown = kept.exit.is_some_and(|exit| source.coverage.is_thrown(call, &exit));
        call.values.0.clone_into(&mut kept.values);
        call.results.0.clone_into(&mut kept.results);
        recent.push_back(kept);
        if event.time_ns() >= in_threads[first].1.time_ns {
            left -= own.len();
            own.retain(|&at| {
                let (index, place) = in_threads[at];
                event.time_ns() < place.time_ns || watches[index].take(recent, event, call, place, source)
            });
            left += own.len();
        }
        ControlFlow::Continue(())
    })?;
    Ok(watches.into_iter().map(|watch| watch.finish(&functions)).collect())
}
