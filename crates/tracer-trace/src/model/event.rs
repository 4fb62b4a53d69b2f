//! Events, live or stored, and the interface that receives them.

use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};

use super::open_call::values_at;
use super::{Field, Function, Late, Note, OpenCall, Role, Sample, Value, Values, Wait};

/// Receives events in time order. Closures that take an `&Event` are consumers.
pub trait Consumer {
    /// Returns whether to go on.
    fn event(&mut self, event: &Event) -> ControlFlow<()>;
}

impl<F: FnMut(&Event) -> ControlFlow<()>> Consumer for F {
    fn event(&mut self, event: &Event) -> ControlFlow<()> {
        self(event)
    }
}

/// One thing that happened. Times are nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A call began. An [`Event::Exit`] follows, unless it was still open when the trace ended.
    ///
    /// A call that `--when` judged by its end comes late: just before its exit, and after the calls that it made.
    Enter(Call<'a>),
    /// A call ended.
    Exit(Call<'a>, Exit),
    /// A call whose exit is not traced.
    Point(Call<'a>),
    /// A call that is open at a time, and whose entry is in a part of the trace that is gone.
    Open(Call<'a>, u64),
    /// A function's running totals, at a time.
    Tally(u64, &'a Function, Tally),
    /// Something other than a call happened, at a time.
    Note(u64, &'a Note),
    /// An earlier note that still holds, said again so that each file stands alone.
    Reminder(u64, &'a Note),
    /// A thread was off the CPU for long. The time is when it ran again, or for an open wait, when that was seen.
    Wait(u64, &'a Wait),
    /// A thread was found running, at a time.
    Sample(u64, &'a Sample),
}

impl Event<'_> {
    /// When it happened; for a late entry, when it was recorded. This never runs back within a run.
    #[inline]
    pub fn time_ns(&self) -> u64 {
        match self {
            Self::Enter(call) | Self::Point(call) => call.start_ns + call.late.map_or(0, |late| late.age_ns),
            Self::Open(_, time_ns) | Self::Wait(time_ns, _) | Self::Sample(time_ns, _) => *time_ns,
            Self::Exit(_, exit) => exit.time_ns,
            Self::Tally(time_ns, ..) | Self::Note(time_ns, _) | Self::Reminder(time_ns, _) => *time_ns,
        }
    }
}

/// One run of the recorder.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collection {
    /// Its `--name`.
    pub name: String,
    /// The machine's host name.
    pub host: String,
    /// The kernel's release.
    pub kernel: String,
    /// When it began. This tells apart the runs of an appended trace.
    pub start_ns: u64,
    /// What was added to the kernel's monotonic clock to give the trace's times.
    pub clock_offset_ns: u64,
}

/// What calls nest in: a thread, a goroutine, a fiber, one CPU's interrupts, or a lane of spans.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Context {
    /// Unique within a run, even where the system reuses ids.
    pub id: u32,
    /// The process, as the tracer's PID namespace numbers it; 0 for interrupts.
    pub pid: u32,
    /// The process, as its own namespace numbers it, if that differs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ns_pid: Option<u32>,
    /// The address of a goroutine, or of a fiber's stack.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fiber: Option<u64>,
    /// The thread's name.
    pub name: String,
    /// It holds spans, one at a time: events that begin at one probe and end at another, perhaps on another thread.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub spans: bool,
}

/// One call of a function.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// What was called.
    pub function: &'a Function,
    /// What it nests in.
    pub context: &'a Context,
    /// The thread that ran it at this event. Goroutines and fibers move between threads.
    pub tid: u32,
    /// When it began.
    pub start_ns: u64,
    /// What was captured at its entry.
    pub values: Values<'a>,
    /// What was captured at its exit; empty at any other event.
    pub results: Values<'a>,
    #[doc(hidden)]
    pub late: Option<Late>,
    #[doc(hidden)]
    pub outer: &'a [OpenCall],
    #[doc(hidden)]
    pub outer_values: &'a [u8],
    #[doc(hidden)]
    pub functions: &'a [Function],
}

impl<'a> Call<'a> {
    /// How many recorded calls are open around this one.
    pub fn depth(&self) -> usize {
        self.outer.len()
    }

    /// Those calls' functions, outermost first.
    pub fn callers(&self) -> impl DoubleEndedIterator<Item = &'a Function> + use<'a> {
        let functions = self.functions;
        self.outer.iter().map(move |call| &functions[call.function as usize])
    }

    /// What was captured at those calls' entries, in the same order.
    pub fn callers_values(&self) -> impl DoubleEndedIterator<Item = Values<'a>> + use<'a> {
        let (outer, values) = (self.outer, self.outer_values);
        (0..outer.len()).map(move |depth| values_at(outer, values, depth))
    }

    /// Its arguments, as far as they are known at this event. One that was read again at the exit comes once.
    pub fn args(&self) -> impl Iterator<Item = Field<'a>> + use<'a> {
        let (early, late) = (self.values.of(Role::Argument), self.results.of(Role::Argument));
        let (known, again) = (early.clone(), late.clone());
        let newest =
            move |field: Field<'a>| again.clone().find(|late| late.name == field.name).unwrap_or(field);
        early.map(newest).chain(late.filter(move |field| known.clone().all(|early| early.name != field.name)))
    }

    /// The argument, result, resource or correlation item of this name.
    pub fn get(&self, name: &str) -> Option<Value<'a>> {
        let mut fields = self.results.iter().chain(self.values.iter());
        fields
            .find(|field| field.name == name && !matches!(field.role, Role::Frame | Role::Waited))
            .map(|field| field.value)
    }

    /// At its exit: its return value, if that was captured.
    pub fn ret(&self) -> Option<Value<'a>> {
        self.results.first(Role::Return)
    }

    /// At its exit, or for a point: the code, if its function's rule says that it failed. See also [`End::Unwind`].
    #[inline]
    pub fn error(&self) -> Option<Value<'a>> {
        self.function.error_rule.as_ref()?;
        self.results.first(Role::Error).or_else(|| self.values.first(Role::Error))
    }

    /// At its exit: how long its thread was blocked during the call, and how long runnable. Both are 0 unless waits
    /// were recorded, and in a goroutine or a fiber.
    #[inline]
    pub fn waited_ns(&self) -> [u64; 2] {
        let mut times = self.results.of(Role::Waited).map(|field| field.value.number().unwrap_or(0) as u64);
        times.next().map_or([0; 2], |blocked_ns| [blocked_ns, times.next().unwrap_or(0)])
    }

    /// The call of an exit, as its entry showed it.
    #[doc(hidden)]
    pub fn at_entry(&self) -> Self {
        Self { results: Values::default(), ..*self }
    }

    /// The same, as an entry that comes only at `time_ns`.
    #[doc(hidden)]
    pub fn entered_late(&self, time_ns: u64) -> Self {
        Self {
            late: Some(Late { age_ns: time_ns.saturating_sub(self.start_ns), inner_ns: 0 }),
            ..self.at_entry()
        }
    }
}

/// The end of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    /// When it was seen, as the kernel stamped it.
    pub time_ns: u64,
    /// How it ended.
    pub end: End,
    /// The calibrated cost of the probes that fired during the call.
    pub probe_ns: u64,
    /// The time since the entry, less `probe_ns`.
    pub duration_ns: u64,
    /// `duration_ns` less that of the recorded calls that it made; 0 if its entry is gone.
    pub self_ns: u64,
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    /// It returned.
    Return,
    /// An exception, a panic, a `longjmp` or the thread's end left it. The time is when that was noticed.
    Unwind,
    /// It jumped to a function that was not followed.
    TailCall,
    /// Its function was disarmed first, so the true end is unknown.
    Disarmed,
    /// The record of its end was lost.
    Lost,
}

impl End {
    /// Whether the end was observed. If not, the call's times are only upper bounds.
    pub fn is_seen(self) -> bool {
        !matches!(self, Self::Disarmed | Self::Lost)
    }
}

/// How a function is being recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// As the user asked.
    #[default]
    Full,
    /// The budget has raised its sampling interval, as that of version 0.1.0 did. Calls are still counted.
    Thinned,
    /// The budget has disarmed it. Calls are estimated.
    Disarmed,
    /// It is filtered out, or its probe was removed.
    Excluded,
    /// A metering strategy has given up on it, so it is disarmed and its calls are not counted.
    Disabled,
}

/// A function's totals since its run began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Calls that were counted, whether recorded or not.
    pub counted: u64,
    /// Calls estimated for the times when it was disarmed or disabled; `None` if there were none.
    pub estimated: Option<u64>,
    /// The least and the most that `estimated` is likely to be; `None` if nothing is known of the most.
    pub bounds: Option<(u64, u64)>,
    /// How it is recorded from now on.
    pub mode: Mode,
    /// One call in this many is recorded from now on.
    pub interval: u32,
    /// The budget has thinned or disarmed it at some time.
    pub throttled: bool,
    /// The mode or the interval changed at this moment.
    pub changed: bool,
    /// A metering chain has chosen among its calls at some time.
    pub metered: bool,
    /// Metering has labelled it a hotspot.
    pub hotspot: bool,
}
