//! Counts and times for each function, in memory that does not grow with the trace.

mod late_calls;

use std::collections::HashMap;
use std::ops::ControlFlow;

use hdrhistogram::Histogram;
use serde::Serialize;
use tracer_trace::coverage::Coverage;
use tracer_trace::model::{Call, Consumer, End, Event, Exit, Function, GapCause, Mode, Note, Tally, Values};

use self::late_calls::LateCalls;
use crate::view::Attribute;

/// Further values of an attribute are counted together.
const MAX_GROUPS: usize = 10_000;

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
    /// Only of an estimate.
    #[serde(flatten)]
    pub bounds: Option<Bounds>,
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
    /// Only if waits were recorded.
    #[serde(flatten)]
    pub states: Option<States>,
    /// Metering has labelled it one.
    pub hotspot: bool,
    /// The metering strategy that has disabled it.
    pub disabled_by: Option<String>,
}

/// How the total time divides, over the calls during which waits were recorded and that ran on a thread's own stack.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct States {
    pub running_ns: u64,
    pub runnable_ns: u64,
    pub blocked_ns: u64,
}

impl States {
    #[inline]
    fn add(&mut self, call: &Call, duration_ns: u64) {
        let [blocked_ns, runnable_ns] = if call.results.is_empty() { [0; 2] } else { call.waited_ns() };
        let blocked_ns = blocked_ns.min(duration_ns);
        let runnable_ns = runnable_ns.min(duration_ns - blocked_ns);
        self.running_ns = self.running_ns.saturating_add(duration_ns - blocked_ns - runnable_ns);
        self.runnable_ns = self.runnable_ns.saturating_add(runnable_ns);
        self.blocked_ns = self.blocked_ns.saturating_add(blocked_ns);
    }
}

/// The least and the most that a function's calls are likely to be.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Bounds {
    pub calls_low: u64,
    /// Null if the function was off for a time of which nothing is known.
    pub calls_high: Option<u64>,
}

impl Row {
    /// Adds calls that are certain, and an estimate of more with its bounds, if it has any.
    fn add_calls(&mut self, certain: u64, (likely, bounds): (u64, Option<(u64, u64)>)) {
        let before = self.bounds.unwrap_or(Bounds { calls_low: self.calls, calls_high: Some(self.calls) });
        let sum = |earlier: u64, more| earlier.saturating_add(certain).saturating_add(more);
        self.calls = sum(self.calls, likely);
        self.bounds = Some(Bounds {
            calls_low: sum(before.calls_low, bounds.map_or(0, |(low, _)| low)),
            calls_high: before.calls_high.zip(bounds).map(|(earlier, (_, high))| sum(earlier, high)),
        });
    }

    /// Some of its calls went uncounted, and there is no telling how many.
    fn mark_unbounded(&mut self) {
        self.estimated = true;
        self.add_calls(0, (0, None));
    }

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
    name: String,
    /// None if the rows go by something else than the function.
    row: Option<usize>,
    recorded: u64,
    tally: Tally,
}

/// Overloads, and the same function in several runs or traces, add up in one row.
#[derive(Default)]
pub struct Statistics {
    by: Attribute,
    /// That of the trace being read.
    host: String,
    sums: Vec<Sums>,
    rows_by_name: HashMap<(String, String, String), usize>,
    /// By the function's index in the trace being read.
    members: Vec<Option<Member>>,
    /// From the name of a function to the strategy that last disabled it.
    disablers: HashMap<String, String>,
    late_calls: LateCalls,
    has_losses: bool,
    has_blind_spans: bool,
    /// Since when waits have been recorded without a break.
    pub watched_ns: Option<u64>,
}

impl Consumer for Statistics {
    #[inline(always)]
    fn event(&mut self, event: &Event) -> ControlFlow<()> {
        match event {
            Event::Enter(call) | Event::Point(call) => self.count(call, matches!(event, Event::Point(_))),
            Event::Exit(call, exit) if exit.end.is_seen() => self.time(call, exit),
            Event::Tally(_, function, tally) => self.member(function).tally = *tally,
            &Event::Note(time_ns, note) => self.note(time_ns, note, false),
            &Event::Reminder(time_ns, note) => self.note(time_ns, note, true),
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

impl Statistics {
    /// With a row for each value of an attribute.
    pub fn by(by: Attribute) -> Self {
        Self { by, ..Self::default() }
    }

    pub fn begin_trace(&mut self, host: &str) {
        host.clone_into(&mut self.host);
        self.watched_ns = None;
    }

    /// For a part of a trace, to which the counts of the whole do not apply: says which numbers are lower bounds.
    pub fn mark_partial(&mut self, coverage: &Coverage, has_gap: bool) {
        let partial =
            self.members.iter().flatten().filter(|member| has_gap || !coverage.is_whole_name(&member.name));
        let rows: Option<Vec<usize>> = partial.map(|member| member.row).collect();
        rows.unwrap_or_else(|| (0..self.sums.len()).collect())
            .into_iter()
            .for_each(|row| self.sums[row].row.mark_unbounded());
    }

    /// Call it after each trace. The counts of one that was cut off lag behind its events.
    pub fn end_trace(&mut self, is_complete: bool) {
        for Member { name, row, recorded, tally } in self.members.drain(..).flatten() {
            let Some(row) = row else { continue };
            let row = &mut self.sums[row].row;
            row.recorded += recorded;
            let estimate = tally.estimated.map_or((0, Some((0, 0))), |likely| (likely, tally.bounds));
            row.add_calls(tally.counted.max(recorded), estimate);
            row.estimated |= tally.estimated.is_some();
            if self.has_blind_spans || (!is_complete && (tally.counted > recorded || tally.interval > 1)) {
                row.mark_unbounded();
            }
            row.hotspot |= tally.hotspot;
            if tally.mode == Mode::Disabled && self.by == Attribute::Function {
                row.disabled_by =
                    Some(self.disablers.get(&name).map_or("metering", String::as_str).to_owned());
            }
            row.biased |= tally.throttled
                || (tally.metered && tally.counted > recorded)
                || (self.has_losses && tally.counted / u64::from(tally.interval.max(1)) > recorded);
        }
        (self.has_losses, self.has_blind_spans, self.late_calls) = Default::default();
    }

    pub fn rows(self) -> Vec<Row> {
        let finish = |Sums { row, durations }: Sums| {
            let quantile =
                |quantile| durations.median_equivalent(durations.value_at_quantile(quantile)).min(row.max_ns);
            let bounds = row.bounds.filter(|_| row.estimated);
            Row { p50_ns: quantile(0.5), p99_ns: quantile(0.99), timed: durations.len(), bounds, ..row }
        };
        self.sums.into_iter().map(finish).collect()
    }

    fn note(&mut self, time_ns: u64, note: &Note, is_reminder: bool) {
        match note {
            Note::Disabled { name, strategy } => _ = self.disablers.insert(name.clone(), strategy.clone()),
            Note::ThreadName { tid, name, .. } => self.rename(*tid, name),
            Note::Waits { threshold_ns } => {
                self.watched_ns = threshold_ns.and(self.watched_ns.or(Some(time_ns)))
            }
            _ if is_reminder => {}
            Note::Gap { cause: GapCause::Unarmed, .. } => self.has_blind_spans = true,
            Note::Gap { cause: GapCause::Waiting, .. } => {}
            Note::Gap { cause, .. } => self.has_losses |= cause.hides_calls(),
            Note::Stop { .. } => (self.late_calls, self.watched_ns) = Default::default(),
            _ => {}
        }
    }

    #[inline]
    fn count(&mut self, call: &Call, is_over: bool) {
        let member = self.member(call.function);
        member.recorded += 1;
        let row = member.row.or_else(|| self.count_in_group(call));
        if let Some(row) = row.filter(|_| is_over) {
            self.sums[row].row.count_error(call.error().is_some());
        }
    }

    fn count_in_group(&mut self, call: &Call) -> Option<usize> {
        let row = self.group(call)?;
        let own = &mut self.sums[row].row;
        (own.recorded, own.calls) = (own.recorded + 1, own.calls + 1);
        Some(row)
    }

    /// What only the exit tells, such as the result, was not counted at the entry.
    #[inline(never)]
    fn group_at_exit(&mut self, call: &Call) -> Option<usize> {
        let is_counted = self.by.of(&call.at_entry(), &self.host).is_some();
        if is_counted { self.group(&call.at_entry()) } else { self.count_in_group(call) }
    }

    /// The row of a call's thread, process, host or item.
    fn group(&mut self, call: &Call) -> Option<usize> {
        let value = self.by.of(call, &self.host)?.into_owned();
        let is_local = matches!(self.by, Attribute::Thread | Attribute::Process);
        let mut key = (value, String::new(), if is_local { self.host.clone() } else { String::new() });
        if self.sums.len() >= MAX_GROUPS && !self.rows_by_name.contains_key(&key) {
            key = ("(others)".to_owned(), String::new(), String::new());
        }
        let row = self.row(key, call.function);
        let symbol = &mut self.sums[row].row.symbol;
        if is_local && symbol.is_empty() {
            symbol.clone_from(&call.context.name);
        }
        Some(row)
    }

    fn rename(&mut self, tid: u32, name: &str) {
        if let Some(&row) = self.rows_by_name.get(&(tid.to_string(), String::new(), self.host.clone())) {
            name.clone_into(&mut self.sums[row].row.symbol);
        }
    }

    /// The time that a call adds to its row's total: none if a call around it holds that time already.
    #[inline]
    fn added_ns(&self, call: &Call, exit: &Exit, row: usize) -> u64 {
        let is_nested = match &self.by {
            Attribute::Thread | Attribute::Process | Attribute::Host => return exit.self_ns,
            Attribute::Error => false,
            Attribute::Item(name) => {
                let own = call.get(name);
                call.callers_values().flat_map(Values::iter).any(|field| field.name == name && Some(field.value) == own)
            }
            Attribute::Function => call.outer.iter().any(|outer| outer.function == call.function.index),
            _ => call.outer.iter().any(|outer| {
                matches!(self.members.get(outer.function as usize), Some(Some(member)) if member.row == Some(row))
            }),
        };
        if is_nested { 0 } else { exit.duration_ns }
    }

    #[inline]
    fn time(&mut self, call: &Call, exit: &Exit) {
        let Some(row) = self.member(call.function).row.or_else(|| self.group_at_exit(call)) else { return };
        let mut added_ns = self.added_ns(call, exit, row);
        if self.late_calls.matter(call)
            && !matches!(self.by, Attribute::Thread | Attribute::Process | Attribute::Host | Attribute::Error)
        {
            added_ns = self.late_calls.add((call.context.id, row), call.start_ns, added_ns);
        }
        let Sums { row, durations } = &mut self.sums[row];
        row.total_ns = row.total_ns.saturating_add(added_ns);
        let is_watched = self.watched_ns.is_some_and(|watched_ns| call.start_ns >= watched_ns);
        let is_on_thread = call.context.fiber.is_none() && !call.context.spans && call.context.pid != 0;
        let adds_own_time = matches!(self.by, Attribute::Thread | Attribute::Process | Attribute::Host);
        if is_watched && is_on_thread && !adds_own_time && added_ns == exit.duration_ns {
            row.states.get_or_insert_default().add(call, added_ns);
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
        let key = match self.by {
            Attribute::Function => {
                Some((function.name.clone(), function.symbol.clone(), function.object.clone()))
            }
            _ => self.by.of_function(function).map(|name| (name.to_owned(), String::new(), String::new())),
        };
        let (name, row) = (function.name.clone(), key.map(|key| self.row(key, function)));
        self.members.resize_with(self.members.len().max(function.index() + 1), || None);
        self.members[function.index()] = Some(Member { name, row, recorded: 0, tally: Tally::default() });
    }

    fn row(&mut self, key: (String, String, String), function: &Function) -> usize {
        let row = *self.rows_by_name.entry(key).or_insert_with_key(|key| {
            let ((name, symbol, object), durations) =
                (key.clone(), Histogram::new(2).expect("two significant digits are allowed"));
            self.sums.push(Sums { row: Row { name, symbol, object, ..Row::default() }, durations });
            self.sums.len() - 1
        });
        let own = &mut self.sums[row].row;
        own.errors = own.errors.or(function.error_rule.as_ref().map(|_| 0));
        own.biased |= function.when.is_some();
        row
    }
}
