//! Where events come from.
//!
//! A source has three sides. The event loop turns functions on and off through [`Source`]. The draining thread takes what
//! they recorded from [`Records`]. Both the event loop and the pipeline read the source's counts through [`State`].

pub mod bpf;
mod claims;
pub(crate) mod engines;
#[cfg(test)]
pub(crate) mod fake;
pub(crate) mod patch;
pub(crate) mod tracee;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Error, Result};
use tracer_common::context::{Bounds, ContextKey, USUAL_STACK_SIZE};
use tracer_common::lifecycle::Lifecycle;
use tracer_common::record::{Head, kind};
use tracer_common::sample::Rate;
use tracer_common::system::{StackPiece, ThreadRecord};
use tracer_spec::MeterSpec;
use tracer_symbols::processes::Mapping;
use tracer_trace::model::GapCause;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::plan::Plan;

/// A shorter wait is only summed.
pub(crate) const MIN_WAIT_NS: u64 = 1_000_000;

/// Turns functions on and off. Functions go by their numbers in the plan.
pub(crate) trait Source {
    fn state(&self) -> &dyn State;

    /// The time by the clock that stamps its records.
    fn now_ns(&self) -> u64;

    /// Its mechanism in a word, and what the cheapest recorded call costs in nanoseconds.
    fn describe(&self) -> (String, u64);

    fn prices(&self, plan: &Plan, number: u32) -> Prices;

    /// Takes in the plan's new functions, and gets ready for a change. If it fails, nothing has changed.
    fn prepare(&mut self, plan: &Plan, change: &Change) -> Result<()>;

    /// Asking for the mode that a function has already does no harm.
    fn set_modes(&mut self, plan: &Plan, modes: &[(u32, Probe)]);

    /// Lets calls of exactly these functions begin, from one moment on. They are in order.
    fn set_filters(&mut self, plan: &Plan, passing: &[u32]);

    /// Keeps what functions cost while they are off within `allowance`, a share of the wall time. Returns what that has
    /// been in all, in nanoseconds, and the functions whose prices it has changed. To be called at each sweep.
    fn limit_idle_cost(&mut self, _: &Plan, _allowance: f64) -> (u64, Vec<u32>) {
        (0, Vec::new())
    }

    /// Asks to be woken once the function's [`Counters::spent_ns`] reaches this. Zero is never.
    fn set_alarm(&mut self, number: u32, spent_ns: u64);

    /// What the metering chain has decided about a function.
    fn verdict(&self, number: u32) -> Verdict;

    /// Asking for the taps that are open already does no harm.
    fn set_taps(&mut self, taps: Taps) -> Result<()>;

    /// What they have cost so far.
    fn tap_costs(&self, plan: &Plan) -> TapCosts;

    /// What has gone wrong since the last call.
    fn take_troubles(&mut self) -> Troubles;
}

/// Yields what a source has recorded, in no particular order.
pub(crate) trait Records: Send {
    /// Returns when there is much to drain, one of `others` can be read, or the time is up; and whether it was
    /// one of the first two.
    fn wait(&mut self, others: [BorrowedFd; 2], timeout: Duration) -> bool;

    fn drain(&mut self, receive: &mut dyn FnMut(Record));
}

/// What a source knows apart from its records. Any thread may ask.
pub(crate) trait State: Send + Sync {
    fn counters(&self, number: u32) -> Counters;

    /// Counts a call of a span, which only the pipeline can see.
    fn count_call(&self, number: u32);

    /// Adds calls that only the pipeline could time, and the sum of their durations.
    fn add_durations(&self, number: u32, calls: u64, sum_ns: u64);

    /// Whether a call of the function may have ended while its exits were not probed.
    fn has_missed_exits(&self, number: u32) -> bool;

    fn losses(&self) -> Losses;

    /// The threads, goroutines and fibers that it is keeping track of.
    fn contexts(&self) -> Vec<ContextKey>;

    /// For a goroutine or a fiber, whose end a source cannot see.
    fn forget_context(&self, key: &ContextKey);

    /// Frees what it remembers of processes that have ended.
    fn forget_processes(&self, is_alive: &dyn Fn(u32) -> bool);

    /// The contexts that have calls whose entries `--when` is holding back.
    fn held_calls(&self) -> Vec<HeldCalls>;

    fn pids_in_scope(&self) -> Vec<u32>;

    /// The threads of a process as they are now. Those that are in scope are followed from then on.
    fn look_at(&self, pid: u32, is_in_scope: bool) -> Vec<ThreadRecord>;
}

/// What is watched of whole processes. A tap costs something even for what is not recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Taps {
    pub syscalls: bool,
    /// The length from which a wait is recorded.
    pub waits: Option<u64>,
    /// The CPU time between two samples.
    pub samples: Option<u64>,
    /// How many more signals may be recorded.
    pub signals: Option<u64>,
}

/// Running totals, in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TapCosts {
    /// Of seeing system calls. What recording one costs is booked to its function.
    pub syscalls: u64,
    pub switches: u64,
    /// Of recording the long waits.
    pub waits: u64,
    /// Not a total: the price of one.
    pub sample: u64,
}

/// Whether a function is probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Probe {
    On(Rate),
    /// The budget has it off, but for now its calls are counted, and timed in [`Counters::window`].
    Counting,
    /// No call begins, and those that are open still get their exits.
    Draining,
    /// Calls that are open end as `disarmed`.
    Off,
    /// Likewise, because of the budget. A call that jumps to it ends as `disarmed` too.
    Throttled,
}

/// What is about to be put in force.
pub(crate) struct Change<'a> {
    /// The functions that pass the filters.
    pub selected: &'a [u32],
    pub overhead: Option<f64>,
    pub chain: &'a [MeterSpec],
    /// The chain is new, or is to forget all that it has learned.
    pub restarts_chain: bool,
}

/// What a function's probes cost the traced program, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prices {
    pub recorded_call: f64,
    pub counted_call: f64,
    /// Arming it and disarming it again.
    pub arming: f64,
}

/// A function's totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counters {
    /// Those in scope that passed the filters, whether recorded or not.
    pub calls: u64,
    /// The cost of all hits on its probes, by any process.
    pub spent_ns: u64,
    /// The calls whose duration is known, and the sum of those.
    pub timed: u64,
    pub timed_ns: u64,
    pub window: Window,
}

/// The calls since the function was last set to [`Probe::Counting`] and given an alarm, until that rang.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Window {
    pub calls: u64,
    pub first_ns: u64,
    pub last_ns: u64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Verdict {
    pub is_hotspot: bool,
    /// The place in the chain of the strategy that has given up on the function.
    pub disabled_by: Option<usize>,
}

/// Running totals of what could not be recorded.
#[derive(Clone, Copy, Default)]
pub(crate) struct Losses {
    /// Events that found no room.
    pub overflowed: u64,
    pub missed_returns: u64,
    /// Calls that nested too deep.
    pub too_deep: u64,
    /// Calls for which `--when` needed a value that could not be read.
    pub untested: u64,
    /// Waits and samples that found no room.
    pub thread_records: u64,
    /// Those beyond what the taps allowed.
    pub signals: u64,
}

#[derive(Default)]
pub(crate) struct Troubles {
    /// The functions that it could not arm, or keep armed, each with why.
    pub refusals: Vec<(u32, Error)>,
    pub gaps: Vec<Gap>,
}

/// Events are missing from a time on the source's clock until now.
pub(crate) struct Gap {
    pub cause: GapCause,
    pub lost: u64,
    pub since_ns: u64,
    pub detail: String,
}

impl Gap {
    /// Code may have run without its probes.
    pub fn unarmed(since_ns: u64, detail: impl Into<String>) -> Self {
        Self { cause: GapCause::Unarmed, lost: 0, since_ns, detail: detail.into() }
    }
}

pub(crate) struct HeldCalls {
    /// The context's serial number.
    pub context: u32,
    pub tid: u32,
    /// The records that would be their entries, outermost first.
    pub entries: Vec<Vec<u8>>,
}

/// How a [`Head`] tells of a hit on a stub. Its `context` is the process, its `tid` the [`hit::thread_key`], its
/// `probe_ns` the position, and its `depth` holds flags: those here, and at a tail call those of the callee's `Function`.
pub(crate) mod hit {
    pub const ENTRY: u8 = 64;
    pub const POINT: u8 = 65;
    pub const EXIT: u8 = 66;
    /// No hit: the function's open calls may end unseen, for the reason in `end`.
    pub const MARK: u8 = 67;

    pub const IS_CHOSEN: u16 = 1 << 8;

    /// No two threads' control blocks lie within 256 bytes of each other.
    pub fn thread_key(thread_pointer: u64) -> u32 {
        (thread_pointer >> 8) as u32
    }
}

/// A thread whose hits on stubs may follow.
pub(crate) struct NewThread {
    pub time_ns: u64,
    pub pid: u32,
    pub tid: u32,
    /// The process whose memory it runs in: its own, or after a `vfork` its parent.
    pub owner: u32,
    /// Its thread pointer.
    pub pointer: u64,
    pub stack: Bounds,
    pub name: String,
    /// Otherwise it matters only if its owner is patched.
    pub is_patched: bool,
    pub is_in_scope: bool,
}

impl NewThread {
    /// C libraries put a thread's control block at the top of its stack. `low` is where that mapping begins, or 0.
    pub fn stack_below(pointer: u64, low: u64) -> Bounds {
        let low = if low == 0 { pointer.saturating_sub(USUAL_STACK_SIZE) } else { low };
        Bounds { low, size: pointer.saturating_sub(low) }
    }
}

pub(crate) enum Record<'a> {
    /// An entry, an exit or a point; or a [`hit`].
    Call(Head),
    Calls(&'a [Head]),
    NewThread(Box<NewThread>),
    /// The same with values, and the whole of its bytes.
    Captured(Head, &'a [u8]),
    /// After an `exec`, with the command's words.
    Lifecycle(Lifecycle, &'a [u8]),
    Thread(Box<ThreadRecord>),
    Stack(StackPiece, &'a [u8]),
    /// A process is replacing its program, at a time. The new one's mappings come before its [`kind::EXEC`].
    Replacing(u64, u32),
    /// A process has mapped code from a file, at a time.
    Mapped(u64, Mapping),
    Unknown,
}

impl<'a> Record<'a> {
    /// From the layout of `tracer_common::record`.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Self {
        let Ok((head, _)) = Head::read_from_prefix(bytes) else { return Self::Unknown };
        match (head.kind & !kind::WITH_VALUES, head.kind & kind::WITH_VALUES != 0) {
            (kind::ENTER..=kind::POINT, false) => Self::Call(head),
            (kind @ kind::ENTER..=kind::POINT, true) => Self::Captured(Head { kind, ..head }, bytes),
            _ => Self::parse_rare(head.kind, bytes).unwrap_or(Self::Unknown),
        }
    }

    fn parse_rare(kind: u8, bytes: &'a [u8]) -> Option<Self> {
        Some(match kind {
            kind::CONTEXT..=kind::SIGNAL | kind::SIGNAL_STACK | kind::MEMORY_RELEASE => {
                let (news, rest) = Lifecycle::read_from_prefix(bytes).ok()?;
                Self::Lifecycle(
                    news,
                    if kind == kind::EXEC { rest.get(..news.number as usize)? } else { &[] },
                )
            }
            kind::THREAD => {
                let (Lifecycle { head, key, pid, number, thread_name, .. }, _) =
                    Lifecycle::read_from_prefix(bytes).ok()?;
                let (Head { time_ns, tid, .. }, stack, name) =
                    (head, NewThread::stack_below(key.fiber, number), name_of(&thread_name));
                let thread = NewThread {
                    time_ns,
                    pid,
                    tid,
                    owner: key.pid,
                    pointer: key.fiber,
                    stack,
                    name,
                    is_patched: false,
                    is_in_scope: key.tid == 0,
                };
                Self::NewThread(Box::new(thread))
            }
            kind::WAIT..=kind::TIMES => Self::Thread(Box::new(take_thread_record(&mut &*bytes)?)),
            kind::STACK => {
                let (piece, rest) = StackPiece::read_from_prefix(bytes).ok()?;
                Self::Stack(piece, rest.get(..piece.length as usize)?)
            }
            _ => return None,
        })
    }
}

/// It is written with only as much of its object as counts.
fn take_thread_record(bytes: &mut &[u8]) -> Option<ThreadRecord> {
    let mut record = ThreadRecord::new_zeroed();
    record.as_mut_bytes()[..ThreadRecord::HEADER_SIZE]
        .copy_from_slice(bytes.split_off(..ThreadRecord::HEADER_SIZE)?);
    let length = record.object_length as usize;
    record.object.get_mut(..length)?.copy_from_slice(bytes.split_off(..length)?);
    Some(record)
}

/// For the fuzzer: takes the bytes for all that a patched process can write for the daemon to read.
pub fn read_forged_memory(bytes: &[u8]) {
    patch::read_scribbles(bytes);
    tracee::read_forged(bytes);
}

/// A thread's name, as the kernel keeps it.
pub(crate) fn name_of(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len() - 1)]).into_owned()
}
