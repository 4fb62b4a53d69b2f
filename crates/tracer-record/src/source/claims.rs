//! Keeps one collection's uprobes out of another's patches. A breakpoint in the middle of a jump would crash the program.
//!
//! Collections lock bytes of one file, in which each probed file has a byte for each process. Uprobes share their lock,
//! and patches take it alone. The locks end with the daemon.

use std::collections::HashSet;
use std::fs::File;
use std::hash::BuildHasher;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use rustc_hash::FxBuildHasher;
use tracer_symbols::ObjectFile;
use tracer_symbols::processes::{Mapping, proc};

use super::tracee;
use crate::registry;

/// Above the highest id that Linux gives.
const PID_BITS: u32 = 23;
/// Stands for a process as a whole, which only one collection can patch.
const WHOLE_PROCESS: i64 = 0;

pub struct Claims {
    file: File,
    /// Each is a file and a process, or `None` for all processes.
    held: Mutex<HashSet<(i64, Option<u32>)>>,
}

fn key_of(file: &ObjectFile) -> i64 {
    (FxBuildHasher.hash_one(file.identity.inode) >> (PID_BITS + 2)) as i64 + 1
}

impl Claims {
    pub fn open() -> Result<Self> {
        let path = registry::prepare_directory()?.join("claims");
        let file =
            File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(&path);
        Ok(Self {
            file: file.with_context(|| format!("cannot open {}", path.display()))?,
            held: Mutex::default(),
        })
    }

    /// For uprobes in one process, or in all. Patches that a killed tracer has left there are taken out first.
    pub fn share(&self, file: &ObjectFile, pid: Option<u32>) -> Result<()> {
        if self.held().contains(&(key_of(file), pid)) {
            return Ok(());
        }
        let taken =
            || format!("another collection has patched {}\n  stop that one first", file.path.display());
        ensure!(self.lock(key_of(file), pid, libc::F_RDLCK), taken());
        // Looking at every process takes long, and is needless unless one has been patched since the machine started.
        let all =
            (pid.is_none() && self.file.metadata()?.len() > 0).then(proc::all_pids).into_iter().flatten();
        let is_user =
            |&pid: &u32| tracee::has_stubs(pid) && Mapping::all_of(pid).iter().any(Mapping::matcher(file));
        let is_ours = |&pid: &u32| {
            self.held().contains(&(WHOLE_PROCESS, Some(pid)))
                || (tracee::runs_in_parent(pid) && tracee::has_rings_of(pid, std::process::id()))
        };
        for pid in pid.into_iter().chain(all).filter(is_user).filter(|pid| !is_ours(pid)) {
            let is_taken = self.take_process(pid);
            if is_taken {
                let removed = tracee::remove_patches(pid);
                self.release_process(pid);
                removed.with_context(|| format!("process {pid} has patches that cannot be taken out"))?;
            }
            // A child has its parent's patches before their collection has claimed the file for it.
            ensure!(is_taken || !tracee::has_patches_in(pid, Mapping::matcher(file)), taken());
        }
        self.held().insert((key_of(file), pid));
        Ok(())
    }

    /// Returns whether no other collection is patching the process.
    pub fn take_process(&self, pid: u32) -> bool {
        self.take_key(WHOLE_PROCESS, pid) && self.file.set_len(1).is_ok()
    }

    /// Returns whether no other collection has uprobes on the file that could reach the process.
    pub fn take(&self, file: &ObjectFile, pid: u32) -> bool {
        self.take_key(key_of(file), pid)
    }

    /// The process has ended, and another may get its id.
    pub fn release(&self, pid: u32) {
        for (key, pid) in self.held().extract_if(|(_, own)| *own == Some(pid)) {
            self.lock(key, pid, libc::F_UNLCK);
        }
    }

    fn release_process(&self, pid: u32) {
        self.held().remove(&(WHOLE_PROCESS, Some(pid)));
        self.lock(WHOLE_PROCESS, Some(pid), libc::F_UNLCK);
    }

    fn take_key(&self, key: i64, pid: u32) -> bool {
        let is_taken = self.lock(key, Some(pid), libc::F_WRLCK);
        self.held().extend(is_taken.then_some((key, Some(pid))));
        is_taken
    }

    fn held(&self) -> MutexGuard<'_, HashSet<(i64, Option<u32>)>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock(&self, key: i64, pid: Option<u32>, kind: i32) -> bool {
        let (l_start, l_len) =
            (key << PID_BITS | i64::from(pid.unwrap_or(0)), pid.map_or(1 << PID_BITS, |_| 1));
        let lock =
            libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start, l_len, l_pid: 0 };
        // SAFETY: the call only reads the lock's description.
        unsafe { libc::fcntl(self.file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) == 0 }
    }
}
