//! Events, live or stored, and the interface that receives them.

use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};

use super::{Note, OpenCall};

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
}

impl Event<'_> {
    /// When it happened.
    pub fn time_ns(&self) -> u64 {
        match self {
            Self::Enter(call) | Self::Point(call) => call.start_ns,
            Self::Open(_, time_ns) => *time_ns,
            Self::Exit(_, exit) => exit.time_ns,
            Self::Tally(time_ns, ..) | Self::Note(time_ns, _) | Self::Reminder(time_ns, _) => *time_ns,
        }
    }
}

/// One run of the recorder.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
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

/// A probed function. Its strings come from the traced binary, so escape them before you show them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Function {
    #[serde(skip)]
    pub(crate) index: u32,
    /// `component.package.function`.
    pub name: String,
    /// Demangled, without parameters.
    pub symbol: String,
    /// The path of the file that holds it, or `kernel`.
    pub object: String,
    /// Its source file, if debug info gave it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    /// Its line in that file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
}

impl Function {
    /// A small number, unique to the function within one reading of a trace: an index for your own tables.
    pub fn index(&self) -> usize {
        self.index as usize
    }
}

/// What calls nest in: a thread, a goroutine, a fiber, or one CPU's interrupts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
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
}

/// One call of a function.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// What was called.
    pub function: &'a Function,
    /// What it nests in.
    pub context: &'a Context,
    /// The thread that ran it at this event. Goroutines and fibers move between threads.
    pub tid: u32,
    /// When it began.
    pub start_ns: u64,
    pub(crate) outer: &'a [OpenCall],
    pub(crate) functions: &'a [Function],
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
}

/// The end of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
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
#[non_exhaustive]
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
#[non_exhaustive]
pub enum Mode {
    /// As the user asked.
    #[default]
    Full,
    /// The budget has raised its sampling interval. Calls are still counted.
    Thinned,
    /// The budget has disarmed it. Calls are estimated.
    Disarmed,
    /// It is filtered out, or its probe was removed.
    Excluded,
}

/// A function's totals since its run began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Calls that were counted, whether recorded or not.
    pub counted: u64,
    /// Calls estimated for the spans in which it was disarmed; `None` if there were no such spans.
    pub estimated: Option<u64>,
    /// How it is recorded from now on.
    pub mode: Mode,
    /// One call in this many is recorded from now on.
    pub interval: u32,
    /// The budget has thinned or disarmed it at some time.
    pub throttled: bool,
    /// The mode or the interval changed at this moment.
    pub changed: bool,
}
