//! A second process that takes the probes off if the daemon dies, or stalls under a budget.
//!
//! Closing a link blocks for about 40 ms, and a dying process closes its links in turn, which would leave a
//! target slowed for minutes. The guardian shares the daemon's descriptor table, so the links outlive the
//! daemon, and it closes them all at once.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::sys;
use super::sys::SharedMemory;
use crate::clock::monotonic_ns;
use crate::os;
use crate::source::tracee;

const MAX_DESCRIPTORS: usize = 1 << 16;
const CLOSING_THREADS: usize = 256;
const CHECK_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// The states of a descriptor.
const OTHER: u8 = 0;
const LINK: u8 = 1;
const BEING_CUT: u8 = 2;
const CUT: u8 = 3;

#[repr(C)]
struct Board {
    /// The links are cut if the daemon has not moved this on by then. Zero is never.
    deadline_ns: AtomicU64,
    /// While they are being cut: since when.
    cutting_ns: AtomicU64,
    /// When they were last cut, until the daemon has taken note.
    cut_ns: AtomicU64,
    /// The daemon's id, if it patches processes; otherwise 0.
    patcher: AtomicU32,
    descriptors: [AtomicU8; MAX_DESCRIPTORS],
}

#[derive(Clone, Copy)]
pub struct Guardian {
    board: &'static Board,
    pub pid: u32,
}

/// Holds probes in place. Dropping it blocks.
pub struct Link {
    fd: OwnedFd,
    board: &'static Board,
    pub(super) misses: Misses,
    /// It is closed after this one, and so after a grace period.
    pub(super) closed_later: Option<Box<Link>>,
}

/// Where the kernel counts the calls that it has not shown to a link's program.
pub(super) enum Misses {
    Nowhere,
    InLink,
    InProgram(OwnedFd),
}

impl Link {
    pub fn skipped_calls(&self) -> u64 {
        match &self.misses {
            Misses::Nowhere => 0,
            Misses::InLink => sys::kprobe_misses(&self.fd),
            Misses::InProgram(program) => sys::recursion_misses(program),
        }
    }
}

impl Guardian {
    /// The reason of the gap that a cut leaves.
    pub const CUT: &str = "the daemon was stalled, so the probes were taken off to keep the budget";

    /// # Safety
    /// The process must have no other thread, since the guardian is a copy of it.
    pub unsafe fn start() -> io::Result<Self> {
        let memory = Box::leak(Box::new(SharedMemory::new(None, size_of::<Board>())?));
        // SAFETY: a board is made of atomics alone.
        let board: &Board = unsafe { &memory.as_slice()[0] };
        let (daemon, null) = (pidfd_open(getpid(), PidfdFlags::empty())?, File::open("/dev/null")?);
        // SAFETY: the caller vouches that there is no other thread.
        let Some(pid) = (unsafe { os::fork_sharing_descriptors() })? else { guard(board, &daemon, &null) };
        std::mem::forget((daemon, null));
        Ok(Self { board, pid: pid.as_raw_pid() as u32 })
    }

    pub(super) fn adopt(&self, fd: OwnedFd) -> Link {
        self.board.descriptors.get(fd.as_raw_fd() as usize).inspect(|state| state.store(LINK, SeqCst));
        self.ignore(fd)
    }

    /// For a link that slows nobody, and must outlast a stall.
    pub(super) fn ignore(&self, fd: OwnedFd) -> Link {
        Link { fd, board: self.board, misses: Misses::Nowhere, closed_later: None }
    }

    /// From now on, it takes this process's patches out too.
    pub fn expect_patches(&self) {
        self.board.patcher.store(std::process::id(), SeqCst);
    }

    /// Promises to call again within that time, or with `None` makes no promise.
    pub fn check_in(&self, within: Option<Duration>) {
        self.board
            .deadline_ns
            .store(within.map_or(0, |within| monotonic_ns() + within.as_nanos() as u64), SeqCst);
    }

    /// When the links were cut, if they have been since the last call.
    pub fn take_cut(&self) -> Option<u64> {
        Some(self.board.cut_ns.swap(0, SeqCst)).filter(|&time_ns| time_ns != 0)
    }

    /// Likewise, even if the cutting is not over. Nothing must be armed after this.
    pub fn take_last_cut(&self) -> Option<u64> {
        let cutting_ns = self.board.cutting_ns.load(SeqCst);
        self.take_cut().or(Some(cutting_ns).filter(|&time_ns| time_ns != 0))
    }

    /// Ends the guardian, once no link is left.
    pub fn dismiss(&self) {
        if let Some(pid) = rustix::process::Pid::from_raw(self.pid as i32)
            && rustix::process::kill_process(pid, rustix::process::Signal::KILL).is_ok()
        {
            let _ = rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::empty());
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let Some(state) = self.board.descriptors.get(self.fd.as_raw_fd() as usize) else { return };
        // The number must not be reused while the guardian is about to act on it.
        let given_up = monotonic_ns() + 10_000_000_000;
        while state.try_update(SeqCst, SeqCst, |state| (state != BEING_CUT).then_some(OTHER)).is_err()
            && monotonic_ns() < given_up
        {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn guard(board: &Board, daemon: &OwnedFd, null: &File) -> ! {
    // Out of reach of the terminal's signals, and of `pkill tracer`.
    let _ = (rustix::process::setsid(), rustix::thread::set_name(c"trace-guardian"));
    os::block_all_signals();
    let _ = rustix::process::setpriority_process(None, -10);
    loop {
        if poll(&mut [PollFd::new(daemon, PollFlags::IN)], Some(&CHECK_INTERVAL)) == Ok(1) {
            // First the locks, sockets and pipes, which a new daemon or a shell may be waiting on.
            let open: Vec<usize> = std::fs::read_dir("/proc/self/fd")
                .into_iter()
                .flatten()
                .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
                .collect();
            let is_blocking = |fd: usize| {
                std::fs::read_link(format!("/proc/self/fd/{fd}"))
                    .is_ok_and(|target| target.to_string_lossy().starts_with("anon_inode:"))
            };
            open.into_iter().filter(|&fd| !is_blocking(fd)).for_each(|fd| replace(fd, null));
            cut_links(board, null);
            os::exit_at_once(0)
        }
        let (deadline_ns, now_ns) = (board.deadline_ns.load(SeqCst), monotonic_ns());
        if deadline_ns != 0
            && now_ns > deadline_ns
            && board.deadline_ns.compare_exchange(deadline_ns, 0, SeqCst, SeqCst).is_ok()
        {
            board.cutting_ns.store(now_ns, SeqCst);
            cut_links(board, null);
            let _ = board.cut_ns.compare_exchange(0, now_ns, SeqCst, SeqCst);
            board.cutting_ns.store(0, SeqCst);
        }
    }
}

fn cut_links(board: &Board, null: &File) {
    let links: Vec<usize> =
        (0..MAX_DESCRIPTORS).filter(|&fd| board.descriptors[fd].load(SeqCst) == LINK).collect();
    let next = AtomicUsize::new(0);
    let work = || {
        while let Some(&fd) = links.get(next.fetch_add(1, SeqCst)) {
            if board.descriptors[fd].compare_exchange(LINK, BEING_CUT, SeqCst, SeqCst).is_ok() {
                replace(fd, null);
                board.descriptors[fd].store(CUT, SeqCst);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..links.len().min(CLOSING_THREADS) {
            // With fewer threads it only takes longer.
            let _ = std::thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, work);
        }
        match board.patcher.load(SeqCst) {
            0 => {}
            // What cannot be taken out now is left to the next collection.
            daemon => drop(tracee::remove_patches_of(daemon)),
        }
        work();
    });
}

/// Closes what a descriptor refers to, and leaves its number taken.
fn replace(fd: usize, null: &File) {
    // SAFETY: the descriptor stays open, so its owner can still close it.
    let mut target = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd as i32) });
    let _ = rustix::io::dup3(null, &mut target, rustix::io::DupFlags::CLOEXEC);
}
