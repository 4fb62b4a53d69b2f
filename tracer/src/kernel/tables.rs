//! The daemon's side of the maps.

use std::collections::{HashMap, HashSet};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context as _, Result, ensure};
use aya::maps::MapData;
use tracer_common::capture::{Descriptor, Workspace};
use tracer_common::context::{Context, ContextKey, Frame, MAX_CONTEXTS};
use tracer_common::filter::Listing;
use tracer_common::meter::{CellKey, Trail};
use tracer_common::tables::{Function, MAX_PROCESSES, Settings, membership, scope};

use super::sys::{Map, SharedMemory};
use crate::symbols::processes::Scope;

pub struct Tables {
    settings: SharedMemory,
    functions: SharedMemory,
    filters: SharedMemory,
    contexts: Map<ContextKey, Context>,
    workspaces: Map<ContextKey, [u8; size_of::<Workspace>()]>,
    trails: Map<ContextKey, [u8; size_of::<Trail>()]>,
    processes: Map<u32, u32>,
    descriptors: Map<u32, Descriptor>,
    cells: Map<CellKey, [u64; 3]>,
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
            trails: Map::new(take("TRAILS")?)?,
            processes: Map::new(take("PROCESSES")?)?,
            descriptors: Map::new(take("DESCRIPTORS")?)?,
            cells: Map::new(take("CELLS")?)?,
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
        settings.scope.set(match wanted {
            Scope::Everything => scope::EVERYTHING,
            Scope::Process { children: false, .. } => scope::PROCESS,
            Scope::Process { children: true, .. } => scope::FAMILY,
            Scope::Comm(_) => scope::COMM,
            Scope::Cgroup(_) => scope::CGROUP,
        });
        match wanted {
            Scope::Everything => {}
            Scope::Process { pid, .. } if is_launched => {
                self.processes.insert(pid, &membership::AWAITING_EXEC)?
            }
            Scope::Process { pid, .. } => {
                // The first goes in before the others are listed, so that no child is born unseen between.
                self.processes.insert(pid, &membership::MEMBER)?;
                wanted.pids().iter().try_for_each(|pid| self.processes.insert(pid, &membership::MEMBER))?;
            }
            Scope::Comm(name) => {
                let padded = name.bytes().rev().fold(0u128, |padded, byte| padded << 8 | u128::from(byte));
                settings.comm[0].set(padded as u64);
                settings.comm[1].set((padded >> 64) as u64);
            }
            Scope::Cgroup(cgroup) => {
                settings.cgroup_level.set(cgroup.path.components().count() as u32 - 1);
                settings
                    .cgroup_path
                    .iter()
                    .zip(cgroup.path.as_os_str().as_bytes())
                    .for_each(|(slot, &byte)| slot.set(byte));
                if let Ok(metadata) = cgroup.directory.metadata() {
                    settings.cgroup_id.set(metadata.ino());
                }
            }
        }
        Ok(())
    }

    /// Those in scope, and those that the probes slow.
    pub fn pids(&self) -> Vec<u32> {
        self.processes.keys(MAX_PROCESSES)
    }

    /// Every open call of every context.
    pub fn open_frames(&self) -> Vec<Frame> {
        let contexts = self.context_keys().into_iter().filter_map(|key| self.contexts.get(&key));
        contexts.flat_map(|context| context.frames.into_iter().take(context.depth as usize)).collect()
    }

    pub fn context_keys(&self) -> Vec<ContextKey> {
        self.contexts.keys(MAX_CONTEXTS)
    }

    pub fn remove_context(&self, key: &ContextKey) {
        if let Some((bytes, context)) =
            self.trails.get(key).and_then(|bytes| Some((bytes, self.contexts.get(key)?)))
        {
            // SAFETY: there are as many bytes as a trail has, and it is made of integers alone.
            let trail = unsafe { bytes.as_ptr().cast::<Trail>().read_unaligned() };
            trail.abandon(context.depth, self.settings().chain(self.settings().metering.get()));
        }
        self.contexts.remove(key);
        self.workspaces.remove(key);
        self.trails.remove(key);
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
