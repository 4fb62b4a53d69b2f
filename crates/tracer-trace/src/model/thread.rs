//! What threads do between and beneath their calls: they wait, or they run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Frame, Values};

/// A thread, as the tracer's PID namespace numbers it. Its name comes from the traced program, so escape it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Thread {
    /// Its process.
    pub pid: u32,
    /// Its own id.
    pub tid: u32,
    /// Its name.
    pub comm: String,
}

/// Why a thread was off the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// A mutex, a condition variable, a semaphore, or the end of another thread.
    Lock,
    /// A lock on a file.
    FileLock,
    /// A pipe that is empty or full.
    Pipe,
    /// A socket.
    Socket,
    /// Any of a set of descriptors, as in an event loop.
    Poll,
    /// A file system or a device.
    Disk,
    /// A child process.
    Child,
    /// A timer, or a signal.
    Sleep,
    /// Memory that had to be read in.
    PageFault,
    /// It could have run, but the CPUs were busy.
    RunQueue,
    /// It could have run, but its cgroup had used up its CPU time.
    CpuQuota,
    /// None of those.
    #[default]
    Other,
}

impl Reason {
    /// With their names, in the order of their codes in a trace.
    pub(crate) const ALL: [(Self, &str); 12] = [
        (Self::Other, "other"),
        (Self::Lock, "lock"),
        (Self::FileLock, "file_lock"),
        (Self::Pipe, "pipe"),
        (Self::Socket, "socket"),
        (Self::Poll, "poll"),
        (Self::Disk, "disk"),
        (Self::Child, "child"),
        (Self::Sleep, "sleep"),
        (Self::PageFault, "page_fault"),
        (Self::RunQueue, "run_queue"),
        (Self::CpuQuota, "cpu_quota"),
    ];

    /// The object of a wait of a thread that a signal has stopped.
    #[doc(hidden)]
    pub const STOPPED: &str = "SIGCONT";

    /// As JSON has it.
    pub fn name(self) -> &'static str {
        Self::ALL.iter().find(|(own, _)| *own == self).map_or("other", |(_, name)| name)
    }

    /// Whether the thread could have run.
    pub fn is_runnable(self) -> bool {
        matches!(self, Self::RunQueue | Self::CpuQuota)
    }
}

/// A time for which a thread was off the CPU. Its strings come from the traced program, so escape them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wait {
    /// Who waited.
    pub thread: Thread,
    /// When it began.
    pub start_ns: u64,
    /// How long it took, or has taken so far.
    pub duration_ns: u64,
    /// Why.
    pub reason: Reason,
    /// The system call that it was in; perhaps empty.
    pub syscall: String,
    /// What it waited on, such as a path or an address; perhaps empty.
    pub object: String,
    /// The thread that ended it, if a thread did.
    pub woken_by: Option<Thread>,
    /// Of an open wait: those that could end it, as far as that is known. Only a lock is held by a thread; for anything
    /// else, a process's first thread stands for it.
    pub held_by: Vec<Thread>,
    /// It has not ended. Such waits are stated at the start of a recording, in each snapshot, and at the end.
    pub is_open: bool,
    /// It began before `start_ns`, at a time that is not known.
    pub began_earlier: bool,
    /// It ends by itself, if nothing ends it sooner.
    pub has_timeout: bool,
    #[doc(hidden)]
    pub frames: Vec<u8>,
}

/// A look at a running thread.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    /// Who ran.
    pub thread: Thread,
    /// The CPU time that it stands for.
    pub period_ns: u64,
    #[doc(hidden)]
    pub frames: Vec<u8>,
}

impl Wait {
    /// Whether a signal has stopped the thread.
    pub fn is_stopped(&self) -> bool {
        self.reason == Reason::Other && self.object == Reason::STOPPED
    }

    /// Whether it waits to write or to send.
    pub fn is_writing(&self) -> bool {
        ["write", "send"].iter().any(|word| self.syscall.contains(word))
    }

    /// See [`Values::frames`].
    pub fn stack(&self) -> Values<'_> {
        Values(&self.frames)
    }
}

/// A long wait is stated again and again until it ends. This keeps each thread's last statement, so that it counts once.
#[derive(Default)]
pub struct OpenWaits(BTreeMap<u32, Wait>);

impl OpenWaits {
    /// More than a collection can follow.
    const MAX_THREADS: usize = 1 << 16;

    /// Returns whether the wait has ended.
    pub fn see(&mut self, wait: &Wait) -> bool {
        self.0.remove(&wait.thread.tid);
        if wait.is_open && self.0.len() < Self::MAX_THREADS {
            self.0.insert(wait.thread.tid, wait.clone());
        }
        !wait.is_open
    }

    /// Those that never ended, by their threads' ids.
    pub fn take(&mut self) -> impl DoubleEndedIterator<Item = Wait> + use<> {
        std::mem::take(&mut self.0).into_values()
    }
}

impl Sample {
    /// What was running: a function, `[kernel] read`, or for code with no name, `? in libfoo.so`.
    pub fn function(&self) -> String {
        match self.stack().frames().find(|frame| !frame.is_inlined).unwrap_or_default() {
            Frame { symbol: Frame::KERNEL, place, .. } => format!("{} {place}", Frame::KERNEL),
            Frame { symbol: Frame::UNNAMED | "", place, .. } => {
                format!("? in {}", place.rsplit_once('+').map_or("JIT code", |(object, _)| object))
            }
            Frame { symbol, .. } => symbol.to_owned(),
        }
    }

    /// See [`Values::frames`].
    pub fn stack(&self) -> Values<'_> {
        Values(&self.frames)
    }
}

/// Where a thread's time has gone. What the three parts leave of `elapsed_ns` was not watched, to keep the budget.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ThreadTimes {
    /// Its process.
    pub pid: u32,
    /// Its own id.
    pub tid: u32,
    /// Its name.
    pub name: String,
    /// Since the thread began, ran a new program, or was first seen.
    pub elapsed_ns: u64,
    /// On a CPU.
    pub running_ns: u64,
    /// Waiting for one.
    pub runnable_ns: u64,
    /// Waiting for anything else.
    pub blocked_ns: u64,
    /// The thread has ended or runs a new program, so any later sums begin at zero.
    #[serde(rename = "final")]
    pub is_final: bool,
}
