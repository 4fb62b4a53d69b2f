//! The daemon's side of the maps.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Context as _, Result, ensure};
use aya::maps::MapData;
use tracer_common::capture::{Descriptor, Workspace};
use tracer_common::context::{
    Context, ContextKey, Frame, MAX_CONTEXTS, MAX_FIBER_PAGES, PageKey, SEGMENT_LENGTH, Segment, SegmentKey,
};
use tracer_common::filter::Listing;
use tracer_common::meter::{CellKey, Level, ThreadState};
use tracer_common::tables::{Function, MAX_PROCESSES, Settings, membership, scope};
use tracer_symbols::processes::{Children, Scope, proc};

use super::sys::{Map, SharedMemory};

pub struct Tables {
    settings: SharedMemory,
    functions: SharedMemory,
    filters: SharedMemory,
    contexts: Map<ContextKey, Context>,
    workspaces: Map<ContextKey, [u8; size_of::<Workspace>()]>,
    meter_threads: Map<ContextKey, [u8; size_of::<ThreadState>()]>,
    frames: Map<SegmentKey, Segment>,
    levels: Map<SegmentKey, [[u8; size_of::<Level>()]; SEGMENT_LENGTH]>,
    fiber_pages: Map<PageKey, u64>,
    processes: Map<u32, u32>,
    descriptors: Map<u32, Descriptor>,
    cells: Map<CellKey, [u64; 3]>,
    scope: Mutex<Scope>,
    /// The program that looks at threads, if waits are recorded.
    pub(super) iterator: OnceLock<OwnedFd>,
}

impl Tables {
    /// Takes the hash maps out of `maps`.
    pub(super) fn new(maps: &mut HashMap<String, MapData>) -> Result<Self> {
        let share = |name: &str, value_size: usize| {
            let info = maps[name].info()?;
            ensure!(
                info.value_size() as usize == value_size,
                "the BPF object is stale; run `cargo xtask build`"
            );
            Ok(SharedMemory::new(Some(maps[name].fd().as_fd()), value_size * info.max_entries() as usize)?)
        };
        let settings = share("SETTINGS", size_of::<Settings>())?;
        let (functions, filters) =
            (share("FUNCTIONS", size_of::<Function>())?, share("FILTERS", size_of::<Listing>())?);
        let mut take = |name| maps.remove(name).context("the BPF object lacks a map");
        Ok(Self {
            settings,
            functions,
            filters,
            contexts: Map::new(take("CONTEXTS")?)?,
            workspaces: Map::new(take("WORKSPACES")?)?,
            meter_threads: Map::new(take("METER_THREADS")?)?,
            frames: Map::new(take("FRAMES")?)?,
            levels: Map::new(take("LEVELS")?)?,
            fiber_pages: Map::new(take("FIBER_PAGES")?)?,
            processes: Map::new(take("PROCESSES")?)?,
            descriptors: Map::new(take("DESCRIPTORS")?)?,
            cells: Map::new(take("CELLS")?)?,
            scope: Mutex::new(Scope::Everything),
            iterator: OnceLock::new(),
        })
    }

    pub fn settings(&self) -> &Settings {
        // SAFETY: it is made of `Shared` integers alone.
        unsafe { &self.settings.as_slice()[0] }
    }

    pub fn functions(&self) -> &[Function] {
        // SAFETY: as in `settings`.
        unsafe { self.functions.as_slice() }
    }

    pub fn function(&self, number: u32) -> &Function {
        &self.functions()[number as usize]
    }

    /// Replaces both lists at one stroke. Each entry is a function, whether it is added, and whether subtracted.
    pub fn set_filters(&self, entries: impl Iterator<Item = (u32, bool, bool)>) {
        // SAFETY: as in `settings`.
        let listings: &[Listing] = unsafe { self.filters.as_slice() };
        let idle_bank = self.settings().filter_bank.get() ^ 1;
        entries.for_each(|(number, added, subtracted)| {
            listings[number as usize].set(idle_bank, added, subtracted)
        });
        self.settings().filter_bank.set(idle_bank);
    }

    /// `is_launched` holds the process out of scope until its `exec`.
    pub fn set_scope(&self, wanted: &Scope, is_launched: bool) -> Result<()> {
        let settings = self.settings();
        wanted.clone_into(&mut self.scope.lock().unwrap_or_else(PoisonError::into_inner));
        settings.scope.set(match wanted {
            Scope::Everything => scope::EVERYTHING,
            Scope::Process { children: Children::Ignored, .. } => scope::PROCESS,
            Scope::Process { .. } => scope::FAMILY,
            Scope::Comm(_) => scope::COMM,
            Scope::Cgroup(_) => scope::CGROUP,
        });
        match wanted {
            Scope::Everything => {}
            Scope::Process { pid, .. } if is_launched => {
                self.processes.insert(pid, &membership::AWAITING_EXEC)?
            }
            // A process may have a child before it is a member, so they are listed until no new one turns up.
            Scope::Process { .. } => loop {
                let is_new =
                    |&pid: &u32| self.processes.get(&pid).is_none() && proc::live_thread(pid).is_some();
                let new: Vec<u32> = wanted.pids().into_iter().filter(is_new).collect();
                if new.is_empty() {
                    break;
                }
                for pid in new {
                    self.processes.insert(&pid, &membership::MEMBER)?;
                    // Nothing would take out one that has just ended, and its id may be used again.
                    if proc::live_thread(pid).is_none() {
                        self.processes.remove(&pid);
                    }
                }
            },
            Scope::Comm(name) => {
                let padded = name.bytes().rev().fold(0u128, |padded, byte| padded << 8 | u128::from(byte));
                settings.comm[0].set(padded as u64);
                settings.comm[1].set((padded >> 64) as u64);
            }
            Scope::Cgroup(cgroup) => {
                settings.cgroup_id.set(0);
                settings
                    .cgroup_level
                    .set(settings.cgroup_namespace_level.get().saturating_add_signed(cgroup.depth()));
                settings.cgroup_mount_id.set(cgroup.mount_point.metadata()?.ino());
                let names = cgroup.below.iter().rev().flat_map(|name| name.as_bytes().iter().chain(&[0]));
                settings.cgroup_path.iter().zip(names.chain(&[0])).for_each(|(slot, &byte)| slot.set(byte));
                if let Ok(metadata) = cgroup.directory().metadata() {
                    settings.cgroup_id.set(metadata.ino());
                }
            }
        }
        Ok(())
    }

    pub fn scope(&self) -> Scope {
        self.scope.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Those in scope, and those that the probes slow.
    pub fn pids(&self) -> Vec<u32> {
        self.processes.keys(MAX_PROCESSES)
    }

    pub fn is_member(&self, pid: u32) -> bool {
        self.processes.get(&pid) == Some(membership::MEMBER)
    }

    pub fn remove_process(&self, pid: u32) {
        self.processes.remove(&pid);
    }

    /// Those in scope alone.
    pub fn members(&self) -> Vec<u32> {
        let is_member =
            |pid: &u32| self.processes.get(pid).is_some_and(|known| known != membership::BYSTANDER);
        self.pids().into_iter().filter(is_member).collect()
    }

    /// Each context that has open calls, with those calls, outermost first.
    pub fn open_calls(&self) -> impl Iterator<Item = (Context, Vec<Frame>)> {
        let contexts = self.context_keys().into_iter().filter_map(|key| self.contexts.get(&key));
        contexts.filter(|context| context.depth > 0).map(|context| {
            let segments = segment_keys(&context).map_while(|key| self.frames.get(&key));
            let frames = segments.flatten().take(context.depth as usize).collect();
            (context, frames)
        })
    }

    /// The entries that wait in a context for their exits to be tested, one after the other.
    pub fn waiting_entries(&self, key: &ContextKey) -> Option<Vec<u8>> {
        Some(self.workspaces.get(key)?[std::mem::offset_of!(Workspace, bytes)..].to_vec())
    }

    pub fn retain_fiber_pages(&self, is_kept: impl Fn(u32) -> bool) {
        let mut verdicts = HashMap::new();
        for key in self.fiber_pages.keys(MAX_FIBER_PAGES) {
            if !*verdicts.entry(key.pid).or_insert_with(|| is_kept(key.pid as u32)) {
                self.fiber_pages.remove(&key);
            }
        }
    }

    pub fn context_keys(&self) -> Vec<ContextKey> {
        self.contexts.keys(MAX_CONTEXTS)
    }

    pub fn remove_context(&self, key: &ContextKey) {
        let Some(context) = self.contexts.get(key) else { return };
        let chain = self.settings().chain(self.settings().metering.get());
        for segment in segment_keys(&context) {
            let levels = (segment.index * SEGMENT_LENGTH as u32..)
                .zip(self.levels.get(&segment).into_iter().flatten());
            for (_, bytes) in levels.filter(|(place, _)| (1..=context.depth).contains(place)) {
                // SAFETY: there are as many bytes as a level has, and it is made of integers alone.
                unsafe { bytes.as_ptr().cast::<Level>().read_unaligned() }.abandon(chain);
            }
            self.levels.remove(&segment);
            self.frames.remove(&segment);
        }
        self.contexts.remove(key);
        self.workspaces.remove(key);
        self.meter_threads.remove(key);
    }

    pub fn context_serials(&self) -> HashSet<u32> {
        self.context_keys().iter().filter_map(|key| Some(self.contexts.get(key)?.serial)).collect()
    }

    pub fn add_descriptor(&self, key: u32, descriptor: &Descriptor) -> Result<()> {
        self.descriptors
            .insert(&key, descriptor)
            .context("the functions capture in more than 32,768 different ways\n  narrow the probes")
    }

    /// With `None`, removes it. If the table is full, the strategy votes without it.
    pub fn set_cell(&self, key: &CellKey, cell: Option<[u64; 3]>) {
        match cell {
            Some(cell) => drop(self.cells.insert(key, &cell)),
            None => self.cells.remove(key),
        }
    }

    pub fn retain_cells(&self, is_kept: impl Fn(&CellKey) -> bool) {
        self.cells
            .keys(CellKey::MAX_CELLS)
            .iter()
            .filter(|key| !is_kept(key))
            .for_each(|key| self.cells.remove(key));
    }
}

fn segment_keys(context: &Context) -> impl Iterator<Item = SegmentKey> + use<> {
    let serial = context.serial;
    (0..context.segments as u32).map(move |index| SegmentKey { context: serial, index })
}
