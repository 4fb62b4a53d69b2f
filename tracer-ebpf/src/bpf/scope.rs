//! Whether the current thread is one that the user asked about.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::bpf_get_current_ancestor_cgroup_id;
use tracer_common::tables::{Settings, membership, scope};

use super::maps::PROCESSES;
use super::task::{Task, member};

#[inline(always)]
pub fn membership_of(pid: u32) -> u32 {
    // SAFETY: map values stay allocated until the program ends.
    unsafe { PROCESSES.get(pid) }.copied().unwrap_or(0)
}

/// Whether the scope is a list of processes, which only the daemon and a member's fork add to.
#[inline(always)]
pub fn is_listed(settings: &Settings) -> bool {
    matches!(settings.scope.get(), scope::PROCESS | scope::FAMILY)
}

/// The part of the scope that can change during a thread's life, so it is checked on each hit.
#[inline(always)]
pub fn still_holds(settings: &Settings) -> bool {
    match settings.scope.get() {
        scope::COMM => {
            let name: [u64; 2] = member(Task::current().leader(settings).0, &settings.layout.task_comm);
            (name[0] ^ settings.comm[0].get()) | (name[1] ^ settings.comm[1].get()) == 0
        }
        scope::CGROUP => {
            // SAFETY: the helper takes any level.
            let id = unsafe { bpf_get_current_ancestor_cgroup_id(settings.cgroup_level.get() as i32) };
            id != 0 && id == settings.cgroup_id.get()
        }
        _ => true,
    }
}

/// Whether the current process is in scope, at the least cost for one that is not.
#[inline(always)]
pub fn has_current_process(settings: &Settings) -> bool {
    let pid = (bpf_get_current_pid_tgid() >> 32) as u32;
    if pid == 0 || settings.running.get() == 0 {
        return false;
    }
    match (settings.scope.get(), settings.namespace_level.get()) {
        (scope::PROCESS | scope::FAMILY, 0) => membership_of(pid) == membership::MEMBER,
        (scope::PROCESS | scope::FAMILY, _) => {
            membership_of(Task::current().pid(settings)) == membership::MEMBER
        }
        _ => still_holds(settings),
    }
}

/// Decides on a thread that has no context, and notes its process as a member or a bystander.
#[inline(never)]
pub fn admit(settings: &Settings, holds: bool) -> bool {
    let pid = Task::current().pid(settings);
    let hidden = pid == 0 && settings.namespace_level.get() != 0;
    // Past the exit tracepoint, nothing would ever remove what is added for this thread.
    let is_exiting = Task::current().is_exiting(settings);
    if hidden || is_exiting || pid == settings.daemon_pid.get() || pid == settings.guardian_pid.get() {
        return false;
    }
    let known = membership_of(pid);
    if !holds || (is_listed(settings) && known != membership::MEMBER) {
        if known == 0 {
            // A full table only leaves the process out of the budget.
            let _ = PROCESSES.insert(pid, membership::BYSTANDER, BPF_NOEXIST.into());
        }
        return false;
    }
    if known != membership::MEMBER {
        // A full table only leaves the process's exit unrecorded.
        let _ = PROCESSES.insert(pid, membership::MEMBER, 0);
    }
    true
}

/// Notes the process of a task that the daemon has found in scope as a member. It can end at any moment, and past its
/// exit tracepoint nothing would remove the entry.
#[inline(never)]
pub fn admit_other(settings: &Settings, task: Task, pid: u32) {
    if is_listed(settings) || membership_of(pid) == membership::MEMBER {
        return;
    }
    // A full table only leaves the process's exit unrecorded.
    if PROCESSES.insert(pid, membership::MEMBER, 0).is_ok() && task.has_process_ended(settings) {
        let _ = PROCESSES.remove(pid);
    }
}
