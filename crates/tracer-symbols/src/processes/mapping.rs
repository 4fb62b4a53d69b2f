//! The files that a process has mapped.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, memfd_create};

use super::proc;
use crate::root::{ObjectFile, Root};

/// One stretch of a process's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub pid: u32,
    pub addresses: (u64, u64),
    /// The offset in the file that is mapped at the first address.
    pub offset: u64,
    /// Where the file is, or was.
    pub path: PathBuf,
    /// The major number in the low half, and the minor in the high.
    pub device: u64,
    pub inode: u64,
}

impl Mapping {
    /// What the kernel adds to the path of a file that has no name any more.
    pub const DELETED: &[u8] = b" (deleted)";

    /// One for each file whose code is mapped.
    pub fn all_of(pid: u32) -> Vec<Self> {
        let mut mappings = Self::each_of(pid);
        mappings.dedup_by_key(|mapping| (mapping.device, mapping.inode));
        mappings
    }

    /// Every mapping of code from a file. A file may have several.
    pub fn each_of(pid: u32) -> Vec<Self> {
        let is_wanted = |(mapping, is_code): &(Self, bool)| *is_code && mapping.path.is_absolute();
        read(pid).into_iter().filter(is_wanted).map(|(mapping, _)| mapping).collect()
    }

    /// The code that the kernel maps into the process.
    pub fn vdso_of(pid: u32) -> Option<Self> {
        read(pid).into_iter().map(|(mapping, _)| mapping).find(Self::is_vdso)
    }

    pub fn is_vdso(&self) -> bool {
        self.path.as_os_str() == "[vdso]"
    }

    /// Every mapping of code that is in a file, or is the kernel's.
    pub fn code_of(pid: u32) -> Vec<Self> {
        let is_wanted =
            |(mapping, is_code): &(Self, bool)| *is_code && (mapping.path.is_absolute() || mapping.is_vdso());
        read(pid).into_iter().filter(is_wanted).map(|(mapping, _)| mapping).collect()
    }

    /// The file that is or was mapped, and no other: once the process has gone, its path may lead to a new one.
    pub fn open_exactly(&self) -> Option<ObjectFile> {
        if self.is_vdso() {
            return self.copy_vdso();
        }
        let file = self.open().or_else(|| ObjectFile::open(&Root::default(), &self.path).ok())?;
        // On an overlay, the inode's number is not always the one that the mapping has.
        let link = proc::directory(self.pid)
            .join(format!("map_files/{:x}-{:x}", self.addresses.0, self.addresses.1));
        (file.identity.inode.1 == self.inode || link.read_link().is_ok_and(|path| path == self.path))
            .then_some(file)
    }

    /// It is the same in every process, so the tracer's own will do.
    fn copy_vdso(&self) -> Option<ObjectFile> {
        let (start, end) = Self::vdso_of(std::process::id())?.addresses;
        let (mut bytes, mut copy) =
            (vec![0; (end - start) as usize], File::from(memfd_create("vdso", MemfdFlags::CLOEXEC).ok()?));
        File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, start).ok()?;
        copy.write_all(&bytes).ok()?;
        ObjectFile::new(&Root::default(), self.path.clone(), copy).ok()
    }

    /// Overlay mounts give one file several inode numbers, so its path is asked as well.
    pub fn matcher(file: &ObjectFile) -> impl Fn(&Self) -> bool + use<> {
        let (path, inode) = (file.real_path(), file.file.metadata().map(|metadata| metadata.ino()).ok());
        move |mapping| mapping.path == path || Some(mapping.inode) == inode
    }

    /// Root gets the very file that is mapped, even if deleted; others get what is at its path.
    pub fn open(&self) -> Option<ObjectFile> {
        let (root, (start, end)) = (Root::of_process(&proc::live_directory(self.pid)), self.addresses);
        let mapped = Root::default()
            .open(&proc::live_directory(self.pid).join(format!("map_files/{start:x}-{end:x}")));
        ObjectFile::new(&root, self.path.clone(), mapped.or_else(|_| root.open(&self.path)).ok()?).ok()
    }
}

/// The offsets of a file's code that the process has replaced by a copy in other memory, such as huge pages.
pub fn copied_code(pid: u32, file: &ObjectFile) -> Vec<Range<u64>> {
    let (mappings, is_its) = (read(pid), Mapping::matcher(file));
    let copy_between = |[(before, _), (copy, is_code), (after, _)]: &[(Mapping, bool); 3]| {
        let has_no_file = copy.inode == 0 || copy.path.to_string_lossy().contains("huge");
        let is_inside = is_its(after) && after.offset > 0 && after.addresses.0 == copy.addresses.1;
        let start =
            if is_its(before) { before.offset + (before.addresses.1 - before.addresses.0) } else { 0 };
        (*is_code && has_no_file && !is_its(copy) && is_inside).then_some(start..after.offset)
    };
    mappings.array_windows().filter_map(copy_between).collect()
}

/// A process's mappings, each with whether it can be executed.
pub fn read(pid: u32) -> Vec<(Mapping, bool)> {
    let maps =
        |directory: PathBuf| std::fs::read(directory.join("maps")).ok().filter(|maps| !maps.is_empty());
    let maps = maps(proc::directory(pid)).or_else(|| maps(proc::live_directory(pid))).unwrap_or_default();
    maps.split(|&byte| byte == b'\n').filter_map(|line| parse(pid, line)).collect()
}

/// A line is `START-END PERMISSIONS OFFSET MAJOR:MINOR INODE PATH`, and the path is bytes.
pub fn parse(pid: u32, line: &[u8]) -> Option<(Mapping, bool)> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let ((start, end), is_code, offset) = (text()?.split_once('-')?, text()?.contains('x'), hex(text()?)?);
    let ((major, minor), inode) = (text()?.split_once(':')?, text()?.parse().ok()?);
    let path = fields.next().unwrap_or_default().trim_ascii_start();
    let (mut rest, mut path) = (path.strip_suffix(Mapping::DELETED).unwrap_or(path), Vec::new());
    // A line feed is the one byte that the kernel escapes.
    while let Some(at) = memchr::memmem::find(rest, br"\012") {
        path.extend(rest[..at].iter().chain(b"\n"));
        rest = &rest[at + 4..];
    }
    path.extend(rest);
    let (addresses, device) = ((hex(start)?, hex(end)?), hex(major)? | hex(minor)? << 32);
    let path = Path::new(OsStr::from_bytes(&path)).to_owned();
    Some((Mapping { pid, addresses, offset, path, device, inode }, is_code))
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn any_path_comes_back(name in proptest::collection::vec(1..=255u8, 0..40), is_deleted: bool, start: u32, inode: u64) {
            let path = [b"/", &name[..]].concat();
            let mut line = format!("{start:08x}-{:08x} r-xp 00002000 fe:01 {inode}      ", u64::from(start) + 4096).into_bytes();
            line.extend(path.iter().flat_map(|&byte| if byte == b'\n' { br"\012".to_vec() } else { vec![byte] }));
            line.extend(if is_deleted { &b" (deleted)"[..] } else { b"" });
            let (addresses, path) = ((start.into(), u64::from(start) + 4096), OsStr::from_bytes(&path).into());
            assert_eq!(parse(7, &line), Some((Mapping { pid: 7, addresses, offset: 0x2000, path, device: 0x1_0000_00fe, inode }, true)));
        }
    }
}
