//! What the dynamic loader would do, worked out without running anything.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::read::elf::{Dyn, FileHeader};
use object::{LittleEndian, ReadCache, elf};

use super::root::{ObjectFile, Root, read_all};

const SYSTEM_DIRECTORIES: [&str; 7] = [
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
    "/usr/local/lib",
];
const MAX_LIBRARIES: usize = 4096;

/// A command that is about to run.
#[derive(Clone, Debug)]
pub struct Launch {
    pub program: PathBuf,
    pub library_path: Option<OsString>,
    pub preload: Option<OsString>,
}

impl Launch {
    /// The files that it loads at start, and the directories in which `dlopen` would look first.
    pub fn closure(&self) -> (Vec<ObjectFile>, Vec<PathBuf>) {
        let root = Root::default();
        let from_environment: Vec<_> = self.library_path.iter().flat_map(std::env::split_paths).collect();
        let (system, mut searched) = (system_libraries(&root), from_environment.clone());
        let mut files: Vec<_> = ObjectFile::open(&root, &self.program).into_iter().collect();
        let preloads =
            self.preload.iter().flat_map(|list| list.as_bytes().split(|byte| b": ".contains(byte)));
        let mut preloads: Vec<OsString> = preloads.map(|name| OsStr::from_bytes(name).to_owned()).collect();
        let (mut seen, mut inherited, mut next) = (HashSet::new(), Vec::new(), 0);
        while let Some(file) = files.get(next).filter(|_| next < MAX_LIBRARIES) {
            let dynamic = Dynamic::of(file).unwrap_or_default();
            inherited.extend(dynamic.rpath.iter().cloned());
            let directories = [&inherited, &from_environment, &dynamic.runpath];
            for name in preloads.drain(..).chain(dynamic.needed).filter(|name| seen.insert(name.clone())) {
                let mut candidates: Vec<PathBuf> =
                    directories.into_iter().flatten().map(|directory| directory.join(&name)).collect();
                candidates.extend(system.iter().filter(|path| path.file_name() == Some(&name)).cloned());
                if name.as_bytes().contains(&b'/') {
                    candidates = vec![name.into()];
                }
                files.extend(
                    candidates
                        .iter()
                        .filter_map(|path| ObjectFile::open(&root, path).ok())
                        .find(ObjectFile::is_x86_64_elf),
                );
            }
            searched.extend(dynamic.rpath.into_iter().chain(dynamic.runpath));
            next += 1;
        }
        (files, searched)
    }
}

#[derive(Default)]
struct Dynamic {
    needed: Vec<OsString>,
    rpath: Vec<PathBuf>,
    runpath: Vec<PathBuf>,
}

impl Dynamic {
    fn of(object: &ObjectFile) -> Option<Self> {
        let data = &ReadCache::new(&*object.file);
        let sections =
            elf::FileHeader64::<LittleEndian>::parse(data).ok()?.sections(LittleEndian, data).ok()?;
        let (entries, link) = sections.dynamic(LittleEndian, data).ok()??;
        let strings = sections.strings(LittleEndian, data, link).ok()?;
        let origin = object.real_path().parent()?.to_string_lossy().into_owned();
        let tagged = |tag| {
            let entries = entries.iter().filter(move |entry| entry.d_tag(LittleEndian) == tag);
            entries.filter_map(move |entry| entry.string(LittleEndian, strings).ok()).map(OsStr::from_bytes)
        };
        let directories = |tag| {
            let lists = tagged(tag)
                .map(|list| list.to_string_lossy().replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin));
            lists.flat_map(|list| std::env::split_paths(&list).collect::<Vec<_>>()).collect()
        };
        let needed = tagged(elf::DT_NEEDED).map(OsStr::to_owned).collect();
        Some(Self { needed, rpath: directories(elf::DT_RPATH), runpath: directories(elf::DT_RUNPATH) })
    }
}

/// The libraries in the loader's cache, or where there is none, in its usual directories.
pub fn system_libraries(root: &Root) -> Vec<PathBuf> {
    let cache = root.open(Path::new("/etc/ld.so.cache")).and_then(|file| read_all(&file));
    let in_directories =
        || SYSTEM_DIRECTORIES.iter().flat_map(|directory| root.list(Path::new(directory))).collect();
    cache.ok().and_then(|cache| cached_paths(&cache)).unwrap_or_else(in_directories)
}

/// The cache has a header of 48 bytes with the count at 20, and entries of 24 bytes with a path's offset at 8.
fn cached_paths(cache: &[u8]) -> Option<Vec<PathBuf>> {
    let cache = &cache[memchr::memmem::find(cache, b"glibc-ld.so.cache1.1")?..];
    let number = |at: usize| Some(u32::from_le_bytes(*cache.get(at..)?.first_chunk()?) as usize);
    let path = |entry: usize| {
        let text = cache.get(number(48 + 24 * entry + 8)?..)?;
        Some(OsStr::from_bytes(&text[..memchr::memchr(0, text)?.min(4096)]).into())
    };
    (0..number(20)?).map(path).collect()
}
