//! Reads /proc. Names and paths there are bytes, and a process is more than its first thread.

use std::fs;
use std::io::Read;
use std::os::fd::IntoRawFd;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use procfs::process::Stat;
use procfs::{FromRead, ProcResult};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

const PF_EXITING: u32 = 4;
const MAX_COMMAND_LENGTH: usize = 1024;

/// A proc file system that numbers processes as the tracer's PID namespace does. If the one at /proc is an outer
/// namespace's, the tracer mounts another, where nobody else sees it.
static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
    let mount = || {
        let context = fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
    };
    let is_foreign = ids_in(Path::new("/proc/self"), "NStgid").len() > 1;
    let own = is_foreign.then(mount).and_then(Result::ok);
    own.map_or("/proc".into(), |own| format!("/proc/self/fd/{}", own.into_raw_fd()).into())
});

/// The directory in `/proc` of a process or of a thread.
pub fn directory(id: u32) -> PathBuf {
    ROOT.join(id.to_string())
}

/// One that shows the process's memory and root, which that of a first thread that has ended does not.
pub fn live_directory(pid: u32) -> PathBuf {
    directory(live_thread(pid).unwrap_or(pid))
}

/// The first thread, or if that has ended the oldest that has not.
pub fn live_thread(pid: u32) -> Option<u32> {
    let first = || is_live_thread(pid, pid).then_some(pid);
    // A thread that calls `exec` takes over the first one's id, and may have done so during the search.
    first().or_else(|| threads_of(pid).find(|&tid| is_live_thread(pid, tid))).or_else(first)
}

/// Whether the thread has not begun to end.
pub fn is_live_thread(pid: u32, tid: u32) -> bool {
    parse::<Stat>(&directory(pid).join(format!("task/{tid}/stat")))
        .is_ok_and(|stat| stat.flags & PF_EXITING == 0)
}

pub fn threads_of(pid: u32) -> impl Iterator<Item = u32> {
    numbers_in(&directory(pid).join("task"))
}

pub fn all_pids() -> impl Iterator<Item = u32> {
    numbers_in(&ROOT)
}

pub fn parent_of(pid: u32) -> Option<u32> {
    Some(parse::<Stat>(&directory(pid).join("stat")).ok()?.ppid as u32)
}

/// The ids of a thread's process, in the tracer's namespace and then in each below it.
pub fn process_ids(tid: u32) -> Vec<u32> {
    ids_in(&directory(tid), "NStgid")
}

pub fn age_of(pid: u32) -> Option<Duration> {
    let ticks = parse::<Stat>(&directory(pid).join("stat")).ok()?.starttime;
    let now = Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Boottime)).ok()?;
    now.checked_sub(Duration::from_millis(ticks * 1000 / procfs::ticks_per_second()))
}

pub fn has_shadow_stack(pid: u32) -> bool {
    let (field, feature) = crate::arch::SHADOW_STACK_STATUS;
    status_field(&live_directory(pid), field).is_some_and(|features| features.contains(feature))
}

pub fn name_of(pid: u32) -> Option<String> {
    let bytes = fs::read(directory(pid).join("comm")).ok()?;
    Some(String::from_utf8_lossy(bytes.strip_suffix(b"\n").unwrap_or(&bytes)).into_owned())
}

/// Its first kilobyte, with secrets masked. A process that has gone has none.
pub fn command_of(pid: u32) -> Vec<String> {
    let mut bytes = Vec::new();
    let _ = fs::File::open(live_directory(pid).join("cmdline"))
        .and_then(|file| file.take(4 * MAX_COMMAND_LENGTH as u64).read_to_end(&mut bytes));
    words_of(&bytes)
}

/// Likewise, from the bytes of the arguments.
pub fn words_of(command: &[u8]) -> Vec<String> {
    tracer_text::mask::process_command(command, MAX_COMMAND_LENGTH)
}

/// For files whose numbers matter, and not the names in them: the parsers take only UTF-8.
pub fn parse<T: FromRead>(path: &Path) -> ProcResult<T> {
    T::from_read(String::from_utf8_lossy(&fs::read(path)?).as_bytes())
}

pub fn status_field(directory: &Path, name: &str) -> Option<String> {
    let status = fs::read(directory.join("status")).ok()?;
    let value = |line: &str| Some(line.strip_prefix(name)?.strip_prefix(':')?.to_owned());
    String::from_utf8_lossy(&status).lines().find_map(value)
}

fn ids_in(directory: &Path, field: &str) -> Vec<u32> {
    status_field(directory, field)
        .unwrap_or_default()
        .split_whitespace()
        .filter_map(|id| id.parse().ok())
        .collect()
}

fn numbers_in(directory: &Path) -> impl Iterator<Item = u32> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}
