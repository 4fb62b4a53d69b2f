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

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tracer_symbols::arch::patch::Jump;
use tracer_symbols::processes::{Mapping, mapping, proc};

pub use self::edit::{Function, Object, apply};
pub use self::fitness::{check_program, wait_for_transfers};
pub use self::journal::read_forged;
pub use self::regions::{has_rings_of, has_stubs, is_stubs, map_rings, mapping_at};
pub use self::stop::{Tracee, runs_in_parent, shares_memory, supervise};

/// How long a removal waits for a transfer that a stop would cut short, and for another tracer to let go.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(1);

/// A process that keeps its patches can go on forking, so the search for those that have them must end by itself.
const REMOVAL_ROUNDS: usize = 4;
const REMOVAL_LIMIT: Duration = Duration::from_secs(20);

/// A relay stays while a signal's handler may return to it. Its removal is tried again after each of these pauses.
const RELAY_PAUSES_MS: [u64; 5] = [2, 8, 30, 100, 300];

/// Shared memory that a process has mapped.
pub struct Shared {
    pub file: OwnedFd,
    pub address: u64,
}

/// Whether any jump to a stub is in place, whoever made it.
pub fn has_patches(pid: u32) -> bool {
    has_patches_in(pid, |_| true)
}

/// Likewise, in some of its mappings.
pub fn has_patches_in(pid: u32, is_wanted: impl Fn(&Mapping) -> bool) -> bool {
    let mappings = mapping::read(pid);
    let is_there = |jump: &Jump| mapping_at(&mappings, jump.address).is_some_and(|(own, _)| is_wanted(own));
    jumps_of(pid, &mappings).iter().any(is_there)
}

fn jumps_of(pid: u32, mappings: &[(Mapping, bool)]) -> Vec<Jump> {
    text::Text::open(pid).map(|mut text| journal::jumps_in_place(&mut text, mappings)).unwrap_or_default()
}

fn has_only_relays(pid: u32) -> bool {
    let jumps = jumps_of(pid, &mapping::read(pid));
    !jumps.is_empty() && jumps.iter().all(|jump| jump.is_relay)
}

/// Puts a process's code back as it is in its files. That needs nothing but the process itself.
pub fn remove_patches(pid: u32) -> Result<()> {
    remove_jumps(pid)?;
    // Nothing else leads to a relay that outlasts this, so it does no harm.
    for pause_ms in RELAY_PAUSES_MS.into_iter().take_while(|_| has_only_relays(pid)) {
        std::thread::sleep(Duration::from_millis(pause_ms));
        // Another collection may have patched it meanwhile.
        if !has_only_relays(pid) || remove_jumps(pid).is_err() {
            break;
        }
    }
    Ok(())
}

fn remove_jumps(pid: u32) -> Result<()> {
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
    let (mut done, mut failures, began) = (HashSet::new(), Vec::new(), Instant::now());
    // One may have forked before its own were removed.
    for round in 0..=REMOVAL_ROUNDS {
        let is_due = |pid: &u32| !done.contains(pid) && has_rings_of(*pid, daemon) && has_patches(*pid);
        let pids: Vec<u32> = proc::all_pids().filter(is_due).collect();
        if pids.is_empty() {
            break;
        }
        let remove = |pid| match round < REMOVAL_ROUNDS && began.elapsed() < REMOVAL_LIMIT {
            true => remove_patches(pid),
            false => Err(anyhow!("taking them out of the other processes has taken too long")),
        };
        failures.extend(pids.iter().filter_map(|&pid| Some((pid, remove(pid).err()?))));
        done.extend(pids);
    }
    failures
}
