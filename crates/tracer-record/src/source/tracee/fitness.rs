//! Finds what speaks against patching a process, or against stopping it just now.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use tracer_symbols::Elf;
use tracer_symbols::processes::{Mapping, mapping, proc};

/// Runtimes that compile as they run, by the start of their libraries' names.
const JIT_LIBRARIES: [&str; 6] = ["libjvm", "libcoreclr", "libmono", "libnode", "libv8", "libluajit"];

/// A process that is running is stopped once so many looks in a row have found no transfer, or so many if one has.
const LOOKS: usize = 6;
const LOOKS_AFTER_TRANSFER: usize = 40;
const LOOK_INTERVAL: Duration = Duration::from_micros(300);

/// Fails, with the reason, for a program whose runtime copies code or must know every address on its stacks.
pub fn check_program(pid: u32) -> Result<()> {
    let is_jit = |(mapping, is_code): &(Mapping, bool)| {
        let name = mapping.path.file_name().unwrap_or_default().as_bytes();
        *is_code && (name.is_empty() || JIT_LIBRARIES.iter().any(|known| name.starts_with(known.as_bytes())))
    };
    ensure!(!mapping::read(pid).iter().any(is_jit), "it makes code as it runs");
    let program = fs::File::open(proc::live_directory(pid).join("exe"));
    ensure!(!program.is_ok_and(Elf::is_go_program), "it is a Go program");
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Activity {
    Waiting,
    /// The kernel does not say in what, so it may be copying in the middle of a transfer.
    Running,
    Transferring {
        tid: u32,
    },
}

/// A stop ends a blocked transfer with the count of what has been done, and many programs are not ready for that.
pub fn wait_for_transfers(pid: u32, patience: Duration) -> Result<()> {
    let (began, mut looks) = (Instant::now(), Looks::default());
    let activity =
        |tid| activity_in(&fs::read_to_string(proc::directory(tid).join("syscall")).unwrap_or_default(), tid);
    while !looks.is_clear_after(proc::threads_of(pid).map(activity).max().unwrap_or(Activity::Waiting)) {
        if let Some(tid) = looks.culprit.filter(|_| began.elapsed() >= patience) {
            bail!("its thread {tid} is blocked in a transfer, which a stop would cut short");
        }
        std::thread::sleep(LOOK_INTERVAL);
    }
    Ok(())
}

#[derive(Default)]
struct Looks {
    /// In a row, those that have found no transfer.
    clear: usize,
    /// The last thread that was found in one.
    culprit: Option<u32>,
}

impl Looks {
    fn is_clear_after(&mut self, busiest: Activity) -> bool {
        match busiest {
            Activity::Waiting => return true,
            Activity::Running => self.clear += 1,
            Activity::Transferring { tid } => *self = Self { clear: 0, culprit: Some(tid) },
        }
        self.clear >= if self.culprit.is_some() { LOOKS_AFTER_TRANSFER } else { LOOKS }
    }
}

/// `call` is the text of the thread's `syscall` file.
fn activity_in(call: &str, tid: u32) -> Activity {
    let wants_all = |place| {
        let flags = call
            .split(' ')
            .nth(place)
            .and_then(|word| i64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        flags.is_some_and(|flags| flags & i64::from(libc::MSG_WAITALL) != 0)
    };
    let is_transfer = match call.split(' ').next().and_then(|number| number.parse().ok()) {
        None if call.starts_with("running") => return Activity::Running,
        Some(libc::SYS_write | libc::SYS_writev | libc::SYS_pwritev2 | libc::SYS_sendfile) => true,
        Some(libc::SYS_sendto | libc::SYS_sendmsg | libc::SYS_sendmmsg | libc::SYS_recvmmsg) => true,
        Some(libc::SYS_recvfrom) => wants_all(4),
        Some(libc::SYS_recvmsg) => wants_all(3),
        _ => false,
    };
    if is_transfer { Activity::Transferring { tid } } else { Activity::Waiting }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn looks_needed<'a>(calls: impl IntoIterator<Item = &'a str>) -> Option<usize> {
        let mut looks = Looks::default();
        calls
            .into_iter()
            .take(100)
            .position(|call| looks.is_clear_after(activity_in(call, 1)))
            .map(|place| place + 1)
    }

    #[test]
    fn a_thread_that_copies_and_sleeps_by_turns_is_never_clear() {
        let (write, poll) = (format!("{} 0x1", libc::SYS_write), format!("{} 0x0", libc::SYS_ppoll));
        let running = || std::iter::repeat("running\n");
        assert_eq!(looks_needed(running().take(LOOKS - 1).chain([&*write]).cycle()), None);
        assert_eq!(looks_needed(running()), Some(LOOKS));
        assert_eq!(looks_needed([&*write].into_iter().chain(running())), Some(1 + LOOKS_AFTER_TRANSFER));
        assert_eq!(looks_needed([&*write, &*poll]), Some(2));
    }
}
