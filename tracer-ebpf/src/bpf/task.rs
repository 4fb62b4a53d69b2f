//! Reads a `task_struct`, by offsets that the daemon took from the kernel's BTF.

use tracer_common::shared::Shared;
use tracer_common::tables::Settings;

use super::helpers::{current_task, read_kernel};

/// `struct upid`: a number, padding, and its namespace.
const UPID_SIZE: u64 = 16;
const PF_EXITING: u32 = 4;

#[inline(always)]
pub fn member<T: Default>(structure: u64, offset: &Shared<u32>) -> T {
    read_kernel(structure + u64::from(offset.get()))
}

#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        Self(current_task())
    }

    #[inline(always)]
    pub fn leader(self, settings: &Settings) -> Self {
        Self(member(self.0, &settings.layout.task_leader))
    }

    #[inline(always)]
    pub fn is_exiting(self, settings: &Settings) -> bool {
        member::<u32>(self.0, &settings.layout.task_flags) & PF_EXITING != 0
    }

    /// Whether every thread of its process has begun to exit.
    #[inline(always)]
    pub fn has_process_ended(self, settings: &Settings) -> bool {
        member::<u32>(member(self.0, &settings.layout.task_signal), &settings.layout.signal_live) == 0
    }

    /// The thread's id in the tracer's namespace, or 0 if it has none there.
    #[inline(always)]
    pub fn tid(self, settings: &Settings) -> u32 {
        let (ids, level) = self.ids(settings);
        let wanted = settings.namespace_level.get();
        let upid = upid(settings, ids, wanted);
        let visible = (level >= wanted) & (read_kernel::<u64>(upid + 8) == settings.namespace.get());
        read_kernel::<u32>(upid) * u32::from(visible)
    }

    #[inline(always)]
    pub fn pid(self, settings: &Settings) -> u32 {
        self.leader(settings).tid(settings)
    }

    /// The thread's id in its own namespace.
    #[inline(always)]
    pub fn innermost_tid(self, settings: &Settings) -> u32 {
        let (ids, level) = self.ids(settings);
        read_kernel(upid(settings, ids, level))
    }

    /// Notes this task's PID and cgroup namespaces as the tracer's.
    #[inline(never)]
    pub fn adopt_namespace(self, settings: &Settings) {
        let (ids, level) = self.ids(settings);
        settings.namespace_level.set(level);
        settings.namespace.set(read_kernel(upid(settings, ids, level) + 8));
        let layout = &settings.layout;
        let namespace = member(member(self.0, &layout.task_namespaces), &layout.namespaces_cgroup);
        let root = member(member(namespace, &layout.namespace_root_set), &layout.set_cgroup);
        settings.cgroup_namespace_level.set(member(root, &layout.cgroup_level));
    }

    #[inline(always)]
    fn ids(self, settings: &Settings) -> (u64, u32) {
        let ids = member(self.0, &settings.layout.task_ids);
        (ids, member(ids, &settings.layout.ids_level))
    }
}

#[inline(always)]
fn upid(settings: &Settings, ids: u64, level: u32) -> u64 {
    ids + u64::from(settings.layout.ids_numbers.get()) + u64::from(level) * UPID_SIZE
}
