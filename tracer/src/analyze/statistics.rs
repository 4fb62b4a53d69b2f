//! Counts and times for each function, in memory that does not grow with the trace.

use std::collections::HashMap;
use std::ops::ControlFlow;

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::model::{Call, Consumer, End, Event, Exit, Function, GapCause, Mode, Note, Tally};

/// One line of the report.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Row {
    pub name: String,
    pub symbol: String,
    pub object: String,
    /// Calls in the trace.
    pub recorded: u64,
    /// Calls that happened.
    pub calls: u64,
    pub estimated: bool,
    /// Null until a rule says what one is.
    pub errors: Option<u64>,
    pub unwound: u64,
    pub biased: bool,
    /// Calls whose duration is known.
    pub timed: u64,
    pub total_ns: u64,
    pub self_ns: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
    /// Metering has labelled it one.
    pub hotspot: bool,
    /// The metering strategy that has disabled it.
    pub disabled_by: Option<String>,
}

impl Row {
    #[inline]
    fn count_error(&mut self, has_failed: bool) {
        if let Some(errors) = &mut self.errors {
            *errors += u64::from(has_failed);
        }
    }
}

struct Sums {
    row: Row,
    durations: Histogram<u64>,
}

/// What is known of one function in one run.
struct Member {
    row: usize,
    recorded: u64,
    tally: Tally,
}

/// Overloads, and the same function in several runs or traces, add up in one row.
#[derive(Default)]
pub struct Statistics {
    sums: Vec<Sums>,
    rows_by_name: HashMap<(String, String, String), usize>,
    /// By the function's index in the trace being read.
    members: Vec<Option<Member>>,
    /// From the name of a function to the strategy that last disabled it.
    disablers: HashMap<String, String>,
    has_losses: bool,
    has_blind_spans: bool,
}

impl Consumer for Statistics {
    #[inline]
    fn event(&mut self, event: &Event) -> ControlFlow<()> {
        match event {
            Event::Enter(call) => self.member(call.function).recorded += 1,
            Event::Point(call) => {
                let member = self.member(call.function);
                member.recorded += 1;
                let row = member.row;
                self.sums[row].row.count_error(call.error().is_some());
            }
            Event::Note(_, Note::Disabled { name, strategy })
            | Event::Reminder(_, Note::Disabled { name, strategy }) => {
                self.disablers.insert(name.clone(), strategy.clone());
            }
            Event::Exit(call, exit) if exit.end.is_seen() => self.time(call, exit),
            Event::Tally(_, function, tally) => self.member(function).tally = *tally,
            Event::Note(_, Note::Gap { cause: GapCause::Unarmed, .. }) => self.has_blind_spans = true,
            Event::Note(_, Note::Gap { .. }) => self.has_losses = true,
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

impl Statistics {
    /// Call it after each trace. The counts of one that was cut off lag behind its events.
    pub fn end_trace(&mut self, is_complete: bool) {
        for Member { row, recorded, tally } in self.members.drain(..).flatten() {
            let row = &mut self.sums[row].row;
            row.recorded += recorded;
            row.calls = row
                .calls
                .saturating_add(tally.counted.max(recorded))
                .saturating_add(tally.estimated.unwrap_or(0));
            row.estimated |= tally.estimated.is_some()
                || self.has_blind_spans
                || (!is_complete && (tally.counted > recorded || tally.interval > 1));
            row.hotspot |= tally.hotspot;
            if tally.mode == Mode::Disabled {
                row.disabled_by =
                    Some(self.disablers.get(&row.name).map_or("metering", String::as_str).to_owned());
            }
            row.biased |= tally.throttled
                || (tally.metered && tally.counted > recorded)
                || (self.has_losses && tally.counted / u64::from(tally.interval.max(1)) > recorded);
        }
        (self.has_losses, self.has_blind_spans) = (false, false);
    }

    pub fn rows(self) -> Vec<Row> {
        let finish = |Sums { row, durations }: Sums| {
            let quantile =
                |quantile| durations.median_equivalent(durations.value_at_quantile(quantile)).min(row.max_ns);
            Row { p50_ns: quantile(0.5), p99_ns: quantile(0.99), timed: durations.len(), ..row }
        };
        self.sums.into_iter().map(finish).collect()
    }

    #[inline]
    fn time(&mut self, call: &Call, exit: &Exit) {
        let row = self.member(call.function).row;
        let Sums { row, durations } = &mut self.sums[row];
        // The outermost call of a recursion holds the time of the others.
        if !call.outer.iter().any(|outer| outer.function == call.function.index) {
            row.total_ns = row.total_ns.saturating_add(exit.duration_ns);
        }
        row.self_ns = row.self_ns.saturating_add(exit.self_ns);
        row.max_ns = row.max_ns.max(exit.duration_ns);
        row.unwound += u64::from(exit.end == End::Unwind);
        row.count_error(exit.end == End::Unwind || call.error().is_some());
        // It grows to fit, and fails only beyond a century.
        let _ = durations.record(exit.duration_ns.min(1 << 61));
    }

    #[inline]
    fn member(&mut self, function: &Function) -> &mut Member {
        if self.members.get(function.index()).is_none_or(Option::is_none) {
            self.add_member(function);
        }
        self.members[function.index()].as_mut().expect("it was just added")
    }

    #[cold]
    fn add_member(&mut self, function: &Function) {
        let Function { name, symbol, object, .. } = function.clone();
        let row =
            *self.rows_by_name.entry((name.clone(), symbol.clone(), object.clone())).or_insert_with(|| {
                let durations = Histogram::new(2).expect("two significant digits are allowed");
                self.sums.push(Sums { row: Row { name, symbol, object, ..Row::default() }, durations });
                self.sums.len() - 1
            });
        let own = &mut self.sums[row].row;
        own.errors = own.errors.or(function.error_rule.as_ref().map(|_| 0));
        own.biased |= function.when.is_some();
        self.members.resize_with(self.members.len().max(function.index() + 1), || None);
        self.members[function.index()] = Some(Member { row, recorded: 0, tally: Tally::default() });
    }
}
