//! Calls on processes and signals. rustix leaves most of them to the C library.

use std::io;
use std::os::fd::{OwnedFd, RawFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};

/// Returns the child's id to the parent, and `None` to the child.
///
/// # Safety
/// The process must have no other thread, which could hold a lock that the child then needs.
pub(crate) unsafe fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the caller vouches for it.
    child_id(unsafe { libc::fork() })
}

/// Like [`fork`], but the two processes go on sharing one table of descriptors.
///
/// # Safety
/// As for [`fork`].
pub(crate) unsafe fn fork_sharing_descriptors() -> io::Result<Option<Pid>> {
    // SAFETY: without CLONE_VM the child has a copy of the memory, and the caller vouches for the rest.
    child_id(unsafe { libc::syscall(libc::SYS_clone, libc::CLONE_FILES | libc::SIGCHLD, 0, 0, 0, 0) } as i32)
}

fn child_id(result: i32) -> io::Result<Option<Pid>> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(Pid::from_raw(result)) }
}

/// Ends a forked process without running its parent's exit handlers.
pub(crate) fn exit_at_once(status: i32) -> ! {
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(status) }
}

/// Keeps every descriptor but the standard three from the next program. It may be called between `fork` and `exec`.
pub(crate) fn close_others_on_exec() {
    // SAFETY: it only sets a flag on each descriptor.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}

/// Whether the descriptor is open, and an `exec` would leave it so. rustix takes only those known to be open.
pub(crate) fn survives_exec(descriptor: RawFd) -> bool {
    // SAFETY: asking for a descriptor's flags changes nothing.
    unsafe { libc::fcntl(descriptor, libc::F_GETFD) == 0 }
}

/// For this thread, and those that it starts.
pub(crate) fn block_all_signals() {
    let mut all = std::mem::MaybeUninit::uninit();
    // SAFETY: the first call fills the set, and the second only reads it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
    }
}

/// Removes a signal's handler.
pub fn restore_default_action(signal: Signal) {
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(signal.as_raw(), libc::SIG_DFL) };
}

/// A descriptor that can be read once the process has ended.
pub(crate) fn open_process(pid: u32) -> Result<OwnedFd, Errno> {
    pidfd_open(Pid::from_raw(pid as i32).ok_or(Errno::SRCH)?, PidfdFlags::empty())
}

/// Whether all of its threads are past their exits, even if its parent has not reaped it.
pub(crate) fn has_ended(pid: u32) -> bool {
    match open_process(pid) {
        Ok(process) => poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default())) == Ok(1),
        Err(error) => error == Errno::SRCH,
    }
}

/// The CPU time of all of a process's threads, in nanoseconds. `None` if there is no such process.
pub fn cpu_time_of(pid: u32) -> Option<u64> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only to the variable that it is given. To the first, 0 would mean this process.
    let is_read = unsafe {
        pid != 0
            && libc::clock_getcpuclockid(pid as i32, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    is_read.then(|| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}
