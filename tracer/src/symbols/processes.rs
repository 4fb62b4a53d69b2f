//! The processes in a scope, and the files that they have mapped.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use procfs::process::{MMPermissions, MMapPath, Process};

use super::root::{ObjectFile, Root};

/// The kernel keeps this much of a name.
const COMM_LENGTH: usize = 15;

/// Which processes are traced.
#[derive(Clone, Debug)]
pub enum Scope {
    Everything,
    /// One that is running or being launched, and perhaps its descendants.
    Process {
        pid: u32,
        children: bool,
    },
    Comm(String),
    Cgroup(Cgroup),
}

impl std::fmt::Display for Scope {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Everything => write!(formatter, "every process"),
            Self::Process { pid, children: false } => write!(formatter, "process {pid}"),
            Self::Process { pid, children: true } => write!(formatter, "process {pid} and its descendants"),
            Self::Comm(name) => write!(formatter, "processes named {name}"),
            Self::Cgroup(cgroup) => write!(formatter, "cgroup {}", cgroup.path.display()),
        }
    }
}

impl Scope {
    pub fn of_pid(pid: u32, children: bool) -> Result<Self> {
        let status = Process::new(pid as i32).and_then(|process| process.status());
        let status = status.ok().with_context(|| {
            format!("no process {pid}\n  find its id with `pgrep NAME`, or use --comm NAME")
        })?;
        ensure!(
            status.tgid == pid as i32,
            "{pid} is a thread of process {0}\n  use --pid {0}, which covers all its threads",
            status.tgid
        );
        Ok(Self::Process { pid, children })
    }

    pub fn of_comm(name: &str) -> Self {
        Self::Comm(name[..name.floor_char_boundary(COMM_LENGTH)].to_owned())
    }

    /// Those in scope now.
    pub fn pids(&self) -> Vec<u32> {
        let all = || {
            procfs::process::all_processes().into_iter().flatten().flatten().map(|process| process.pid as u32)
        };
        match self {
            Self::Everything => all().filter(|pid| *pid != std::process::id()).collect(),
            Self::Process { pid, children: false } => vec![*pid],
            Self::Process { pid, children: true } => {
                let parents: Vec<_> = all()
                    .filter_map(|pid| Some((pid, Process::new(pid as i32).ok()?.stat().ok()?.ppid as u32)))
                    .collect();
                let (mut family, mut next) = (vec![*pid], 0);
                while let Some(&member) = family.get(next).filter(|_| next <= parents.len()) {
                    family.extend(
                        parents.iter().filter(|(_, parent)| *parent == member).map(|(child, _)| child),
                    );
                    next += 1;
                }
                family
            }
            Self::Comm(name) => all().filter(|pid| name_of(*pid).as_ref() == Some(name)).collect(),
            Self::Cgroup(cgroup) => pids_below(&cgroup.directory),
        }
    }
}

/// A cgroup of the unified hierarchy, which need not exist yet.
#[derive(Clone, Debug)]
pub struct Cgroup {
    /// From the hierarchy's root.
    pub path: PathBuf,
    pub directory: PathBuf,
}

impl Cgroup {
    /// Takes a path from the hierarchy's root, or one under its mount point.
    pub fn at(path: &Path) -> Result<Self> {
        let mounts = Process::myself()?.mountinfo()?;
        let Some(mount) = mounts.into_iter().find(|mount| mount.fs_type == "cgroup2") else {
            bail!(
                "no cgroup2 hierarchy is mounted\n  use --comm or --pid, or: mount -t cgroup2 none /sys/fs/cgroup"
            )
        };
        let below = path.strip_prefix(&mount.mount_point).or_else(|_| path.strip_prefix("/")).unwrap_or(path);
        let below: PathBuf =
            below.components().filter(|part| matches!(part, std::path::Component::Normal(_))).collect();
        let path: PathBuf = Path::new(&mount.root).join(&below).components().collect();
        ensure!(
            path.as_os_str().len() < tracer_common::tables::MAX_CGROUP_PATH,
            "a cgroup's path may be at most 255 bytes long"
        );
        Ok(Self { path, directory: mount.mount_point.join(below) })
    }

    /// Where a systemd unit runs, or would if it were started.
    pub fn of_unit(name: &str) -> Result<Self> {
        let kinds = [".service", ".scope", ".slice"];
        let unit = if kinds.iter().any(|kind| name.ends_with(kind)) {
            name.to_owned()
        } else {
            format!("{name}.service")
        };
        if let Some(found) =
            directories_below(&Self::at(Path::new("/"))?.directory).iter().find(|path| path.ends_with(&unit))
        {
            return Self::at(found);
        }
        let slice = unit
            .split_once('@')
            .map(|(template, _)| format!("system-{}.slice", template.replace('-', r"\x2d")));
        Self::at(&Path::new("/system.slice").join(slice.unwrap_or_default()).join(unit))
    }
}

/// Nearest first, with `top` itself.
fn directories_below(top: &Path) -> Vec<PathBuf> {
    let (mut found, mut next) = (vec![top.to_owned()], 0);
    while let Some(directory) = found.get(next) {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        found.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
        next += 1;
    }
    found
}

fn pids_below(top: &Path) -> Vec<u32> {
    let lists: String = directories_below(top)
        .iter()
        .filter_map(|path| fs::read_to_string(path.join("cgroup.procs")).ok())
        .collect();
    lists.lines().filter_map(|pid| pid.parse().ok()).collect()
}

pub fn name_of(pid: u32) -> Option<String> {
    Some(
        String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/comm")).ok()?)
            .trim_end_matches('\n')
            .to_owned(),
    )
}

/// The code of one file in one process.
#[derive(Clone)]
pub struct Mapping {
    pub pid: u32,
    pub addresses: (u64, u64),
    /// Of the first address, in the file.
    pub offset: u64,
    /// Where the file is, or was.
    pub path: PathBuf,
    pub inode: u64,
}

impl Mapping {
    /// One for each file.
    pub fn all_of(pid: u32) -> Vec<Self> {
        let mut mappings = Self::each_of(pid);
        mappings.dedup_by_key(|mapping| mapping.inode);
        mappings
    }

    pub fn each_of(pid: u32) -> Vec<Self> {
        let maps = Process::new(pid as i32).and_then(|process| process.maps()).into_iter().flatten();
        let mapping = |map: procfs::process::MemoryMap| {
            let MMapPath::Path(path) = map.pathname else { return None };
            let path = path
                .to_str()
                .and_then(|path| path.strip_suffix(" (deleted)"))
                .map_or(path.clone(), PathBuf::from);
            map.perms.contains(MMPermissions::EXECUTE).then_some(Self {
                pid,
                addresses: map.address,
                offset: map.offset,
                path,
                inode: map.inode,
            })
        };
        maps.filter_map(mapping).collect()
    }

    /// Root gets the very file that is mapped, even if deleted; others get what is at its path.
    pub fn open(&self) -> Option<ObjectFile> {
        let (root, (start, end)) = (Root::of_process(self.pid), self.addresses);
        let mapped =
            Root::default().open(Path::new(&format!("/proc/{}/map_files/{start:x}-{end:x}", self.pid)));
        ObjectFile::new(&root, self.path.clone(), mapped.or_else(|_| root.open(&self.path)).ok()?).ok()
    }
}
