//! Changes the code of a running process, while ptrace holds all of its threads.
//!
//! The tracer may be killed at any moment, and the kernel then lets the threads go as they are. So every single step
//! here leaves the process in a state from which it runs on correctly.

mod edit;
mod fitness;
mod journal;
mod ptrace;
mod regions;
mod seccomp;
mod stop;
mod text;

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Result;
use tracer_symbols::processes::{mapping, proc};

pub use self::edit::{Function, Object, apply, mapping_at};
pub use self::fitness::{check_program, wait_for_transfers};
pub use self::journal::read_forged;
pub use self::regions::{has_stubs, is_stubs, map_rings};
pub use self::stop::{Tracee, supervise};

/// How long a removal waits for a transfer that a stop would cut short, and for another tracer to let go.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(1);

/// Shared memory that a process has mapped.
pub struct Shared {
    pub file: OwnedFd,
    pub address: u64,
}

/// Whether any jump to a stub is in place, whoever made it.
pub fn has_patches(pid: u32) -> bool {
    let mappings = mapping::read(pid);
    text::Text::open(pid).is_ok_and(|mut text| !journal::jumps_in_place(&mut text, &mappings).is_empty())
}

/// Puts a process's code back as it is in its files. That needs nothing but the process itself.
pub fn remove_patches(pid: u32) -> Result<()> {
    let mut outcome = Ok(());
    if has_patches(pid) {
        let remove = || {
            wait_for_transfers(pid, REMOVAL_PATIENCE)?;
            apply(&mut Tracee::stop(pid, REMOVAL_PATIENCE)?, &[], Default::default()).map(drop)
        };
        supervise(pid, |tell| tell(remove()), |result| outcome = result);
    }
    // A process that has ended has none.
    outcome.or_else(|error| if has_patches(pid) { Err(error) } else { Ok(()) })
}

/// Removes the patches of the daemon that has, or had, this id: also from the children that have inherited them.
/// Returns the processes that keep theirs, each with why.
pub fn remove_patches_of(daemon: u32) -> Vec<(u32, anyhow::Error)> {
    let (mut done, mut failures) = (Vec::new(), Vec::new());
    // One may have forked before its own were removed.
    loop {
        let is_due =
            |pid: &u32| !done.contains(pid) && regions::has_rings_of(*pid, daemon) && has_patches(*pid);
        let pids: Vec<u32> = proc::all_pids().filter(is_due).collect();
        if pids.is_empty() {
            return failures;
        }
        failures.extend(pids.iter().filter_map(|&pid| Some((pid, remove_patches(pid).err()?))));
        done.extend(pids);
    }
}
