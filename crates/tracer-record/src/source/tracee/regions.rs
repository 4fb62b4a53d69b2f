//! The memory that a patched process is given: rings, and stubs near each patched file.
//!
//! None of it is ever unmapped, since a thread may be in a stub for any length of time. It is used again instead.

use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use rustix::fs::{SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use tracer_symbols::arch::patch::{PAGE_SIZE, REACH};
use tracer_symbols::processes::{Mapping, mapping, proc};

use super::Shared;
use super::stop::Tracee;
use crate::os::open_process;

const STUBS: &str = "tracer-stubs";
/// The daemon's id follows.
const RINGS: &str = "tracer-rings-";
/// Nothing is mapped where a null pointer with a small offset would find it.
const LOWEST_ADDRESS: u64 = 1 << 18;

fn name_of(mapping: &Mapping) -> &[u8] {
    mapping.path.as_os_str().as_bytes().strip_prefix(b"/memfd:").unwrap_or_default()
}

pub fn mapping_at(mappings: &[(Mapping, bool)], address: u64) -> Option<&(Mapping, bool)> {
    let found = mappings.get(mappings.partition_point(|(own, _)| own.addresses.1 <= address));
    found.filter(|(own, _)| own.addresses.0 <= address)
}

pub fn is_stubs(mapping: &Mapping) -> bool {
    name_of(mapping) == STUBS.as_bytes()
}

pub fn has_stubs(pid: u32) -> bool {
    mapping::read(pid).iter().any(|(mapping, _)| is_stubs(mapping))
}

pub fn has_rings_of(pid: u32, daemon: u32) -> bool {
    let name = format!("{RINGS}{daemon}");
    mapping::read(pid).iter().any(|(mapping, _)| name_of(mapping) == name.as_bytes())
}

/// Gives the process new rings, in place of any that it has from its parent or from an earlier collection.
pub fn map_rings(tracee: &mut Tracee, size: usize) -> Result<Shared> {
    ensure!(!locks_new_memory(tracee)?, "it locks all of its memory, and the rings would be locked too");
    let is_old = |(own, _): &(Mapping, bool)| {
        name_of(own).starts_with(RINGS.as_bytes()) && own.addresses.1 - own.addresses.0 == size as u64
    };
    let place = mapping::read(tracee.pid).into_iter().find(is_old).map(|(own, _)| own.addresses.0);
    let flags = libc::MAP_SHARED | place.map_or(0, |_| libc::MAP_FIXED);
    with_memory_file(tracee, &format!("{RINGS}{}", std::process::id()), |tracee, number, file| {
        seal(&file, size, SealFlags::empty())?;
        let address =
            mmap(tracee, place.unwrap_or(0), size as u64, libc::PROT_READ | libc::PROT_WRITE, flags, number)?;
        Ok(Shared { file, address })
    })
}

/// Only a new mapping shows whether the process has asked for `mlockall(MCL_FUTURE)`.
fn locks_new_memory(tracee: &mut Tracee) -> Result<bool> {
    let locked = |pid| proc::status_field(&proc::live_directory(pid), "VmLck");
    let before = locked(tracee.pid);
    let page =
        mmap(tracee, 0, PAGE_SIZE, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, u64::MAX)?;
    let after = locked(tracee.pid);
    tracee.syscall("munmap", libc::SYS_munmap, [page, PAGE_SIZE, 0, 0, 0, 0]).map(|_| before != after)
}

/// Where stubs of this size, and the page before them, can go: as close below the code as there is room. That is where
/// the kernel would put its next mapping, so neither the heap nor a stack loses room to grow.
pub(super) fn place_for_stubs(mappings: &[(Mapping, bool)], code: &Range<u64>, size: u64) -> Option<u64> {
    let below = Vec::from_iter(
        mappings.iter().map(|(own, _)| own.addresses).take_while(|(start, _)| *start <= code.start),
    );
    let floors = [LOWEST_ADDRESS].into_iter().chain(below.iter().map(|(_, end)| *end));
    let gaps = floors.zip(&below).filter(|(floor, (ceiling, _))| floor + PAGE_SIZE + size <= *ceiling);
    gaps.last().map(|(_, (ceiling, _))| ceiling - size).filter(|&address| is_within_reach(address, code))
}

pub(super) fn is_within_reach(stubs: u64, code: &Range<u64>) -> bool {
    stubs.abs_diff(code.start).max(stubs.abs_diff(code.end)) < REACH
}

pub(super) fn map_stubs(tracee: &mut Tracee, address: u64, bytes: &[u8]) -> Result<()> {
    let (control, flags) = (address - PAGE_SIZE, libc::MAP_PRIVATE | libc::MAP_FIXED_NOREPLACE);
    mmap(tracee, control, PAGE_SIZE, libc::PROT_READ, flags | libc::MAP_ANONYMOUS, u64::MAX)?;
    tracee.syscall(
        "madvise",
        libc::SYS_madvise,
        [control, PAGE_SIZE, libc::MADV_WIPEONFORK as u64, 0, 0, 0],
    )?;
    with_memory_file(tracee, STUBS, |tracee, number, file| {
        let file = File::from(file);
        file.write_all_at(bytes, 0)?;
        seal(&file.into(), bytes.len(), SealFlags::WRITE)?;
        mmap(tracee, address, bytes.len() as u64, libc::PROT_READ | libc::PROT_EXEC, flags, number).map(drop)
    })
}

fn mmap(tracee: &mut Tracee, address: u64, size: u64, protection: i32, flags: i32, file: u64) -> Result<u64> {
    tracee.syscall("mmap", libc::SYS_mmap, [address, size, protection as u64, flags as u64, file, 0])
}

/// Has the process make a file in memory, and close it again after `work`, which gets its number there and the file.
fn with_memory_file<T>(
    tracee: &mut Tracee,
    name: &str,
    work: impl FnOnce(&mut Tracee, u64, OwnedFd) -> Result<T>,
) -> Result<T> {
    let process = open_process(tracee.pid)?;
    let (name, flags) = (tracee.put_text(name)?, libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING);
    let number = tracee.syscall("memfd_create", libc::SYS_memfd_create, [name, flags.into(), 0, 0, 0, 0])?;
    let result = pidfd_getfd(&process, number as i32, PidfdGetfdFlags::empty())
        .context("its descriptors are out of reach")
        // Only a file in memory has seals.
        .and_then(|file| work(tracee, number, fcntl_get_seals(&file).map(|_| file)?));
    tracee.syscall("close", libc::SYS_close, [number, 0, 0, 0, 0, 0]).and(result)
}

/// A file that shrank would kill whoever has it mapped.
fn seal(file: &OwnedFd, size: usize, more: SealFlags) -> Result<()> {
    ftruncate(file, size as u64)?;
    fcntl_add_seals(file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL | more)?;
    ensure!(fstat(file)?.st_size as usize == size, "it has changed the size of its rings");
    Ok(())
}
