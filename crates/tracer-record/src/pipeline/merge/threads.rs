//! Tells which thread of a patched process has made a hit, and on which of its stacks.

use std::collections::HashSet;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use tracer_common::arch::is_kernel_address;
use tracer_common::context::{Bounds, MAX_CONTEXTS, MAX_FIBER_PAGES, NEIGHBOURS, PAGE_SHIFT};

use super::lane::Lane;
use crate::pipeline::assemble::Assembler;
use crate::source::{NewThread, hit};

struct Thread {
    about: NewThread,
    /// That of its own stack, once it has made a call there.
    lane: Option<usize>,
    /// That of its last call.
    last_lane: Option<usize>,
    /// It continues the thread's own.
    signal_stack: Bounds,
}

#[derive(Default)]
pub struct Threads {
    by_id: FxHashMap<u32, Thread>,
    /// By the process that owns the memory, and the key of the thread pointer. The child of a `vfork` borrows its parent's,
    /// so the last one holds.
    by_key: FxHashMap<(u32, u32), Vec<u32>>,
    /// By process and page: the lane of a fiber or of a signal stack.
    pages: FxHashMap<(u32, u64), usize>,
    /// Each with its context's serial number and its process. Places are used again.
    lanes: Vec<(u32, u32, Lane)>,
    free: Vec<usize>,
    last: Last,
}

/// Hits come in long runs from one stack.
#[derive(Clone, Copy, Default)]
pub struct Last {
    key: (u32, u32),
    stack: Bounds,
    lane: usize,
    pub tid: u32,
}

impl Last {
    #[inline(always)]
    pub fn has(&self, pid: u32, key: u32, position: u64) -> bool {
        self.key == (pid, key) && self.stack.contains(position)
    }
}

impl Threads {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty() && self.pages.is_empty()
    }

    pub fn has(&self, tid: u32) -> bool {
        self.by_id.contains_key(&tid)
    }

    pub fn pids(&self) -> HashSet<u32> {
        let owners = self.by_id.values().map(|thread| thread.about.owner);
        owners.chain(self.pages.keys().map(|(pid, _)| *pid)).collect()
    }

    #[inline]
    pub fn lane(&mut self, index: usize) -> &mut Lane {
        &mut self.lanes[index].2
    }

    pub fn lanes(&mut self) -> impl Iterator<Item = &mut Lane> {
        self.lanes.iter_mut().map(|(.., lane)| lane)
    }

    pub fn own_lane(&mut self, tid: u32) -> Option<&mut Lane> {
        Some(self.lane(self.by_id.get(&tid)?.lane?))
    }

    /// A thread that is known already keeps its calls.
    pub fn add(&mut self, mut about: NewThread) {
        if !about.is_patched && !self.by_id.values().any(|thread| thread.about.pid == about.owner) {
            return;
        }
        let (lane, last_lane) = self.forget(about.tid).map_or((None, None), |old| (old.lane, old.last_lane));
        let users = self.by_key.entry((about.owner, hit::thread_key(about.pointer))).or_default();
        if let Some(parent) =
            users.last().and_then(|tid| self.by_id.get(tid)).filter(|_| about.pid != about.owner)
        {
            about.stack = parent.about.stack;
        }
        users.push(about.tid);
        self.by_id.insert(about.tid, Thread { about, lane, last_lane, signal_stack: Bounds::default() });
    }

    pub fn set_signal_stack(&mut self, tid: u32, stack: Bounds) {
        self.last = Default::default();
        self.by_id.entry(tid).and_modify(|thread| thread.signal_stack = stack);
    }

    /// Whether the hits with this key are of a child that is out of scope.
    pub fn is_outsider(&self, pid: u32, key: u32) -> bool {
        !self.by_id.get(&self.thread_of(pid, key)).is_none_or(|thread| thread.about.is_in_scope)
    }

    /// The first thread's pointer is unknown while the program starts.
    fn thread_of(&self, pid: u32, key: u32) -> u32 {
        self.by_key.get(&(pid, key)).and_then(|users| users.last().copied()).unwrap_or(pid)
    }

    /// Returns the serial number of the thread's context, if it has one.
    pub fn rename(&mut self, tid: u32, name: String) -> Option<u32> {
        let thread = self.by_id.get_mut(&tid)?;
        thread.about.name = name;
        Some(self.lanes[thread.lane?].0)
    }

    /// Returns the lanes that end with it, each with its serial number.
    pub fn remove(&mut self, tid: u32) -> Vec<(u32, Lane)> {
        self.forget(tid)
            .and_then(|thread| thread.lane)
            .map(|index| self.free_lane(index))
            .into_iter()
            .collect()
    }

    pub fn remove_process(&mut self, pid: u32) -> Vec<(u32, Lane)> {
        let tids = Vec::from_iter(
            self.by_id
                .values()
                .filter(|own| own.about.pid == pid || own.about.owner == pid)
                .map(|own| own.about.tid),
        );
        tids.into_iter().for_each(|tid| drop(self.forget(tid)));
        self.pages.retain(|(own, _), _| *own != pid);
        let lanes = Vec::from_iter((0..self.lanes.len()).filter(|&index| self.lanes[index].1 == pid));
        lanes.into_iter().map(|index| self.free_lane(index)).collect()
    }

    /// If it is the child of a `vfork`, hits with its key are its parent's again. Its own calls end later, with its program.
    pub fn release_memory(&mut self, tid: u32) {
        self.give_up_key(tid);
        if self.by_id.get(&tid).is_some_and(|thread| !thread.about.is_in_scope) {
            self.by_id.remove(&tid);
        }
    }

    /// Those that have a key in another process's memory, each with that process.
    pub fn borrowers(&self) -> impl Iterator<Item = (u32, u32)> {
        let users = self.by_key.values().flatten().map(|tid| &self.by_id[tid].about);
        users.filter(|own| own.pid != own.owner).map(|own| (own.tid, own.owner))
    }

    fn forget(&mut self, tid: u32) -> Option<Thread> {
        self.give_up_key(tid);
        self.by_id.remove(&tid)
    }

    fn give_up_key(&mut self, tid: u32) {
        self.last = Default::default();
        let Some(Thread { about, .. }) = self.by_id.get(&tid) else { return };
        if let Entry::Occupied(mut users) = self.by_key.entry((about.owner, hit::thread_key(about.pointer))) {
            users.get_mut().retain(|&user| user != tid);
            if users.get().is_empty() {
                users.remove();
            }
        }
    }

    fn free_lane(&mut self, index: usize) -> (u32, Lane) {
        self.free.push(index);
        let (serial, _, lane) = std::mem::replace(&mut self.lanes[index], (0, 0, Lane::new(0)));
        (serial, lane)
    }

    /// The last stack that was a thread's own, with its context's serial number and its lane.
    #[inline]
    pub fn last_stack(&mut self) -> Option<(Last, u32, &mut Lane)> {
        let (serial, _, lane) = self.lanes.get_mut(self.last.lane).filter(|_| self.last.stack.size > 0)?;
        Some((self.last, *serial, lane))
    }

    /// The lane and the thread of a stub's hit.
    #[inline]
    pub fn find_by_key(
        &mut self,
        pid: u32,
        key: u32,
        position: u64,
        assembler: &mut Assembler,
    ) -> Option<(usize, u32)> {
        if self.last.has(pid, key, position) {
            return Some((self.last.lane, self.last.tid));
        }
        let tid = self.thread_of(pid, key);
        let lane = self.find(tid, position, assembler)?;
        let NewThread { stack, pid: own_pid, .. } = self.by_id[&tid].about;
        if own_pid == pid && stack.contains(position) {
            self.last = Last { key: (pid, key), stack, lane, tid };
        }
        Some((lane, tid))
    }

    /// As in the kernel half, a stack that is not the thread's own is known by the pages on which calls begin.
    pub fn find(&mut self, tid: u32, position: u64, assembler: &mut Assembler) -> Option<usize> {
        let thread = self.by_id.get_mut(&tid).filter(|thread| thread.about.is_in_scope)?;
        let (pid, stack, name, page) =
            (thread.about.pid, thread.about.stack, &thread.about.name, position >> PAGE_SHIFT);
        let mut open = |fiber| {
            let serial = (self.lanes.len() - self.free.len() < MAX_CONTEXTS as usize)
                .then(|| assembler.open_context(pid, name, fiber))?;
            let index = self.free.pop().unwrap_or(self.lanes.len());
            self.lanes.splice(index..self.lanes.len().min(index + 1), [(serial, pid, Lane::new(serial))]);
            Some(index)
        };
        let lane = match thread.last_lane {
            Some(lane) if is_kernel_address(position) => lane,
            _ if is_kernel_address(position)
                || stack.contains(position)
                || thread.signal_stack.contains(position) =>
            {
                *thread.lane.insert(thread.lane.or_else(|| open(None))?)
            }
            _ => {
                let mut nearby = [0]
                    .into_iter()
                    .chain(NEIGHBOURS)
                    .map(|distance| (pid, page.wrapping_add_signed(distance)));
                let known = nearby.find_map(|key| self.pages.get(&key).copied());
                let has_room = self.pages.len() < MAX_FIBER_PAGES as usize;
                let lane = known.or_else(|| has_room.then(|| open(Some(page << PAGE_SHIFT)))?)?;
                self.pages.extend(has_room.then_some(((pid, page), lane)));
                lane
            }
        };
        thread.last_lane = Some(lane);
        self.lanes[lane].2.set_signal_stack(thread.signal_stack);
        Some(lane)
    }
}
