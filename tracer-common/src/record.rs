//! The records that cross the perf rings. Each begins with a [`Head`].

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Values of [`Head::kind`].
pub mod kind {
    pub const ENTER: u8 = 1;
    pub const EXIT: u8 = 2;
    pub const POINT: u8 = 3;
    /// A context's first record. This and the kinds below are a [`crate::lifecycle::Lifecycle`].
    pub const CONTEXT: u8 = 4;
    pub const RENAME: u8 = 5;
    pub const FORK: u8 = 6;
    pub const EXEC: u8 = 7;
    pub const FATAL_SIGNAL: u8 = 8;
    pub const THREAD_EXIT: u8 = 9;
    pub const PROCESS_EXIT: u8 = 10;
    /// One that is not fatal. The high half of the number is the sender.
    pub const SIGNAL: u8 = 11;
    /// This and the next three are a [`crate::system::ThreadRecord`].
    pub const WAIT: u8 = 12;
    pub const SAMPLE: u8 = 13;
    /// A sample that found the thread in the kernel.
    pub const KERNEL_SAMPLE: u8 = 14;
    /// The sums of a thread, as it ends or runs another program.
    pub const TIMES: u8 = 15;
    /// A [`crate::system::StackPiece`].
    pub const STACK: u8 = 16;
    /// A new task that runs in its maker's memory: a thread, or the child of a `vfork`. It is a
    /// [`crate::lifecycle::Lifecycle`] whose key has the maker's process and, as its fiber, the task's thread pointer.
    /// The number is where the mapping of that begins, or 0. The key's `tid` is 1 if the task is out of scope.
    pub const THREAD: u8 = 17;
    /// A thread that has a signal stack takes a signal. The stack begins at the key's fiber, and the number is its size.
    pub const SIGNAL_STACK: u8 = 18;
    /// A process gives up its memory, as it ends or runs another program. After a `vfork`, its parent then runs again.
    pub const MEMORY_RELEASE: u8 = 19;
    /// Added to an entry, an exit or a point that is a [`crate::capture::Captured`].
    pub const WITH_VALUES: u8 = 128;
}

/// Values of [`Head::end`].
pub mod end {
    pub const RETURN: u8 = 0;
    pub const UNWIND: u8 = 1;
    pub const TAIL_CALL: u8 = 2;
    /// The function was disarmed while the call was open.
    pub const DISARMED: u8 = 3;
    /// The kernel dropped the return probe.
    pub const LOST: u8 = 4;
    /// On an entry: it was held back until its exit, whose time it has.
    pub const LATE: u8 = 5;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Head {
    /// `CLOCK_MONOTONIC`.
    pub time_ns: u64,
    /// The serial number of the thread, goroutine or fiber; never reused.
    pub context: u32,
    pub tid: u32,
    pub function: u32,
    /// Recorded calls that are open around this one. It tells the daemon of exits that were lost.
    pub depth: u16,
    pub kind: u8,
    pub end: u8,
    /// On an exit: what the probes inside the call cost. On an entry: its [`crate::context::Frame::position`].
    pub probe_ns: u64,
}
