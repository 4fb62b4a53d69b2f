//! Finds what was stripped from a file. A debug file for another build would misplace every probe, so each is checked.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSection};

use super::ObjectFile;
use super::elf::Parsed;
use super::root::{Root, read_all};

const SYSTEM_DIRECTORY: &str = "/usr/lib/debug";
const MAX_EMBEDDED_SIZE: usize = 64 << 20;

/// By build id, then by `.gnu_debuglink`.
pub fn find(object: &ObjectFile, file: &Parsed, debug_dirs: &[PathBuf]) -> Option<Vec<u8>> {
    let own_root = Root::default();
    let mut places: Vec<(&Root, &Path)> =
        debug_dirs.iter().map(|directory| (&own_root, directory.as_path())).collect();
    places.extend([(&object.root, Path::new(SYSTEM_DIRECTORY)), (&own_root, Path::new(SYSTEM_DIRECTORY))]);
    let read = |root: &Root, path: PathBuf| read_all(&root.open(&path).ok()?).ok();

    if let Ok(Some(id @ [first, rest @ ..])) = file.build_id() {
        let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
        let name = format!(".build-id/{first:02x}/{rest}.debug");
        let same_build =
            |data: &Vec<u8>| Parsed::parse(data).is_ok_and(|debug| debug.build_id() == Ok(Some(id)));
        if let Some(data) =
            places.iter().filter_map(|(root, directory)| read(root, directory.join(&name))).find(same_build)
        {
            return Some(data);
        }
    }
    let (name, checksum) = file.gnu_debuglink().ok()??;
    let name = Path::new(OsStr::from_bytes(name)).file_name()?;
    let real_path = object.real_path();
    let home = real_path.parent()?;
    let mut candidates = vec![(&object.root, home.to_owned()), (&object.root, home.join(".debug"))];
    for (root, directory) in places {
        candidates
            .extend([(root, directory.join(home.strip_prefix("/").ok()?)), (root, directory.to_owned())]);
    }
    candidates
        .into_iter()
        .filter_map(|(root, directory)| read(root, directory.join(name)))
        .find(|data| crc32fast::hash(data) == checksum)
}

/// MiniDebugInfo: an xz-compressed ELF file of symbols.
pub fn embedded(file: &Parsed) -> Option<Vec<u8>> {
    let mut packed = file.section_by_name(".gnu_debugdata")?.data().ok()?;
    let mut unpacked = vec![0; MAX_EMBEDDED_SIZE];
    let mut room = &mut unpacked[..];
    lzma_rs::xz_decompress(&mut packed, &mut room).ok()?;
    let length = MAX_EMBEDDED_SIZE - room.len();
    unpacked.truncate(length);
    Some(unpacked)
}
