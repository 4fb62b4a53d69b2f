//! A picture of one or more traces, of a size that does not depend on theirs.

mod flames;
mod lanes;
mod states;

use rustc_hash::FxHashMap;
use serde::Serialize;
use tracer_trace::analyzer::{Analyzer, Finding};
use tracer_trace::coverage::Coverage;
use tracer_trace::model::{Consumer, Event, Function, Mode, Note, OpenWaits, Tally};

pub use self::flames::Flame;
use self::flames::Flames;
pub use self::lanes::Lane;
use self::lanes::Lanes;
use crate::message::{call_of, component, outcome};
use crate::tables::ByFunction;
use crate::{Row, Statistics};

/// Into how many slices the time is cut.
pub const SLICES: usize = 1200;
/// Further components share the last colour.
const MAX_COMPONENTS: usize = 12;
const MAX_MARKS: usize = 300;

/// A time in which a function was not fully recorded, or with no name, a gap.
#[derive(Clone, Serialize)]
pub struct Unrecorded {
    pub from: u64,
    pub to: u64,
    pub text: String,
}

/// What the table shows of a function, beyond its row of the report.
pub struct FunctionDetails {
    pub name: String,
    pub component: usize,
    pub errors: u64,
    pub is_whole: bool,
    /// How many calls took from 2^i to 2^(i+1) nanoseconds.
    pub octaves: [u64; 48],
}

/// Times are nanoseconds since `start_ns`.
pub struct Overview {
    pub start_ns: u64,
    pub length_ns: u64,
    pub components: Vec<String>,
    /// By component, then by slice.
    pub calls: Vec<Vec<u64>>,
    pub errors: Vec<u64>,
    pub names: Vec<FunctionDetails>,
    pub gaps: Vec<(u64, u64)>,
    pub throttled: Vec<Unrecorded>,
    pub marks: Vec<(u64, String)>,
    numbers: FxHashMap<String, usize>,
    /// For the trace being read: each function's place in `names`, and in `throttled` while it is.
    functions: ByFunction<(usize, Option<usize>)>,
    statistics: Statistics,
    lanes: Lanes,
    flames: Flames,
    /// The trace being read is of whole processes, so its flame graph is of waits and samples.
    is_of_processes: bool,
    /// By thread: the wait that was last stated as open, unless it has ended since.
    open_waits: OpenWaits,
}

impl Overview {
    pub fn new(start_ns: u64, end_ns: u64) -> Self {
        let (components, calls, names, gaps, throttled, marks) = Default::default();
        let (numbers, functions, statistics, lanes, flames) = Default::default();
        let (length_ns, errors) = (end_ns.saturating_sub(start_ns).max(1), vec![0; SLICES]);
        Self {
            start_ns,
            length_ns,
            components,
            calls,
            errors,
            names,
            gaps,
            throttled,
            marks,
            numbers,
            functions,
            statistics,
            lanes,
            flames,
            is_of_processes: false,
            open_waits: OpenWaits::default(),
        }
    }

    /// The rows of the table, each with its place in `names`; the lanes; and the flame graph.
    pub fn take_parts(&mut self) -> (Vec<(usize, Row)>, Vec<Lane>, Vec<Flame>) {
        let rows = std::mem::take(&mut self.statistics).rows().into_iter();
        let rows = rows.filter_map(|row| Some((*self.numbers.get(&row.name)?, row))).collect();
        (rows, std::mem::take(&mut self.lanes).finish(), std::mem::take(&mut self.flames).finish())
    }

    fn offset(&self, time_ns: u64) -> u64 {
        time_ns.saturating_sub(self.start_ns).min(self.length_ns)
    }

    /// The place of a name in `names`.
    fn number(&mut self, name: &str, own: &str) -> usize {
        if let Some(&number) = self.numbers.get(name) {
            return number;
        }
        let component = self.components.iter().position(|name| name == own).unwrap_or_else(|| {
            self.components
                .push(if self.components.len() + 1 < MAX_COMPONENTS { own } else { "(others)" }.to_owned());
            self.components.truncate(MAX_COMPONENTS);
            self.calls.resize(self.components.len(), vec![0; SLICES]);
            self.components.len() - 1
        });
        self.numbers.insert(name.to_owned(), self.names.len());
        self.names.push(FunctionDetails {
            name: name.to_owned(),
            component,
            errors: 0,
            is_whole: true,
            octaves: [0; 48],
        });
        self.names.len() - 1
    }

    #[inline]
    fn entry(&mut self, function: &Function, coverage: &Coverage) -> &mut (usize, Option<usize>) {
        let mut number = 0;
        if self.functions.get(function.index()).is_none() {
            number = self.number(&function.name, component(&function.name));
            self.names[number].is_whole &= coverage.is_whole(function);
        }
        self.functions.entry_or(function, || (number, None))
    }

    fn tally(&mut self, time_ns: u64, function: &Function, tally: &Tally, coverage: &Coverage) {
        let how = match tally.mode {
            Mode::Disarmed => Some("disarmed by the budget".to_owned()),
            Mode::Excluded => Some("filtered out".to_owned()),
            Mode::Disabled => Some("disabled by metering".to_owned()),
            Mode::Full | Mode::Thinned => {
                (tally.interval > 1).then(|| format!("sampled, 1 in {}", tally.interval))
            }
        };
        let (text, open) =
            (how.map(|how| format!("{}: {how}", function.name)), self.entry(function, coverage).1);
        if open.map(|index| &self.throttled[index].text) == text.as_ref() {
            return;
        }
        // A state that is first heard of with the counts has held from the start.
        let from = self.offset(if tally.changed || open.is_some() { time_ns } else { coverage.start_ns });
        open.into_iter().for_each(|index| self.throttled[index].to = from);
        let span = text.filter(|_| self.throttled.len() < MAX_MARKS).map(|text| Unrecorded {
            from,
            to: self.offset(coverage.end_ns),
            text,
        });
        self.entry(function, coverage).1 = span.is_some().then_some(self.throttled.len());
        self.throttled.extend(span);
    }
}

impl Analyzer for Overview {
    #[inline]
    fn event(&mut self, event: &Event, coverage: &Coverage) {
        let offset = self.offset(event.time_ns());
        match event {
            Event::Tally(time_ns, function, tally) => self.tally(*time_ns, function, tally, coverage),
            Event::Note(_, Note::Mark { text }) if self.marks.len() < MAX_MARKS => {
                self.marks.push((offset, text.clone()))
            }
            Event::Note(_, Note::Settings(settings)) | Event::Reminder(_, Note::Settings(settings)) => {
                self.is_of_processes = settings.is_timed_by_threads()
            }
            Event::Note(_, note) | Event::Reminder(_, note) => self.lanes.note(note),
            Event::Wait(_, wait) => self.wait(wait, coverage),
            Event::Sample(time_ns, sample) => self.sample(*time_ns, sample, coverage),
            _ => {}
        }
        let Some(call) = call_of(event) else { return };
        let _ = self.statistics.event(event);
        let number = self.entry(call.function, coverage).0;
        let slice = ((offset as f64 / self.length_ns as f64 * SLICES as f64) as usize).min(SLICES - 1);
        let (named, error) = (&mut self.names[number], outcome(event, coverage).and_then(|(_, error)| error));
        named.errors += u64::from(error.is_some());
        self.errors[slice] += u64::from(error.is_some());
        match event {
            Event::Enter(_) | Event::Point(_) => self.calls[named.component][slice] += 1,
            Event::Exit(_, exit) if exit.end.is_seen() => {
                named.octaves[(exit.duration_ns.max(1).ilog2() as usize).min(47)] += 1
            }
            _ => {}
        }
        self.flames.add(event, call, number, !self.is_of_processes);
        let times = (call.start_ns.saturating_sub(self.start_ns).min(offset), offset);
        self.lanes.add(
            event,
            call,
            &lanes::Seen { number, component: named.component, slice, times, error },
            coverage,
        );
    }

    /// Ends one trace. Another may follow.
    fn findings(&mut self, coverage: &Coverage) -> Vec<Finding> {
        let inside = coverage.gaps.iter().filter(|gap| gap.1 > coverage.start_ns && gap.0 < coverage.end_ns);
        let gaps: Vec<_> = inside.map(|gap| (self.offset(gap.0), self.offset(gap.1))).collect();
        self.gaps.extend(gaps);
        self.gaps.truncate(4 * SLICES);
        self.end_waits(coverage);
        self.statistics.end_trace(true);
        self.lanes.end_trace(self.offset(coverage.end_ns));
        self.flames.end_trace();
        self.functions = ByFunction::default();
        Vec::new()
    }
}
