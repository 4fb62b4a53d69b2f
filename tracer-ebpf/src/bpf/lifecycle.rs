//! The programs that follow processes. They report only on members: those in scope, or that hit a probe.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use tracer_common::context::ContextKey;
use tracer_common::record::{Lifecycle, kind};
use tracer_common::tables::{CALIBRATION_FUNCTION, MAX_CGROUP_PATH, Settings, membership, scope};

use super::contexts::{find, remove, thread_key};
use super::emit::{describe, emit};
use super::helpers::{read_kernel, try_read_kernel};
use super::hit::Hit;
use super::maps::{FUNCTIONS, PROCESSES, SETTINGS};
use super::scope::membership_of;
use super::settle::settle;
use super::stack;
use super::task::{Task, member};

/// QUIT, ILL, TRAP, ABRT, BUS, FPE, SEGV, XCPU, XFSZ and SYS: the signals that dump core.
const CORE_SIGNALS: u64 = 0b1_1111_1000 | 1 << 11 | 1 << 24 | 1 << 25 | 1 << 31;

/// The settings, and the current process with its membership.
#[inline(always)]
fn current() -> Option<(&'static Settings, u32, u32)> {
    let settings = SETTINGS.get(0)?;
    let pid = Task::current().pid(settings);
    Some((settings, pid, membership_of(pid)))
}

#[inline(always)]
fn news(settings: &Settings, task: Task, key: &ContextKey, kind: u8, number: u64) -> Lifecycle {
    let mut record = Lifecycle { number, ..Lifecycle::default() };
    describe(settings, task.0, &mut record);
    record.head.kind = kind;
    record.head.context = find(key).map_or(0, |context| context.serial);
    record
}

/// Closes the thread's open calls, and forgets it. Returns whether the daemon knows of it.
#[inline(always)]
fn end_thread(
    program: &RawTracePointContext,
    settings: &'static Settings,
    key: &ContextKey,
    time_ns: u64,
) -> bool {
    let (Some(context), Some(function)) = (find(key), FUNCTIONS.get(CALIBRATION_FUNCTION)) else {
        return false;
    };
    let is_announced = context.announced != 0;
    (context.busy, context.moment.time_ns, context.moment.position) = (1, time_ns, 0);
    let hit = Hit { program: program.as_ptr(), settings, function, context, build: 0 };
    stack::close_all(&hit);
    settle(&hit);
    remove(key);
    is_announced
}

#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn sched_process_fork(program: RawTracePointContext) {
    let Some((settings, pid, membership::MEMBER)) = current() else { return };
    let child = Task(program.arg(1)).pid(settings);
    if child == pid {
        return;
    }
    if settings.scope.get() == scope::FAMILY && PROCESSES.insert(child, membership::MEMBER, 0).is_err() {
        aya_log_ebpf::debug!(&program, "no room to follow child {}", child);
    }
    emit(program.as_ptr(), &news(settings, Task::current(), &thread_key(), kind::FORK, child.into()));
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn sched_process_exec(program: RawTracePointContext) {
    let Some((settings, pid, membership::MEMBER | membership::AWAITING_EXEC)) = current() else { return };
    // SAFETY: map values stay allocated until the program ends.
    PROCESSES.get_ptr_mut(pid).inspect(|&known| unsafe { *known = membership::MEMBER });
    aya_log_ebpf::debug!(&program, "process {} runs a new program", pid);
    // A thread that calls `exec` takes over its leader's id.
    let key = ContextKey { tid: program.arg(1), ..thread_key() };
    let record = news(settings, Task::current(), &key, kind::EXEC, 0);
    end_thread(&program, settings, &key, record.head.time_ns);
    emit(program.as_ptr(), &record);
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn sched_process_exit(program: RawTracePointContext) {
    let Some((settings, pid, known)) = current() else { return };
    let (task, key, layout) = (Task::current(), thread_key(), &settings.layout);
    if known != membership::MEMBER && known != membership::BYSTANDER && find(&key).is_none() {
        return;
    }
    let status: u32 = member(task.0, &layout.task_exit_code);
    let mut record = news(settings, task, &key, kind::THREAD_EXIT, status.into());
    if end_thread(&program, settings, &key, record.head.time_ns) {
        emit(program.as_ptr(), &record);
    }
    // Two threads may both find none left alive; only one of them removes the entry.
    let is_last = member::<u32>(member(task.0, &layout.task_signal), &layout.signal_live) == 0;
    if is_last && PROCESSES.remove(pid).is_ok() && known == membership::MEMBER {
        record.head.kind = kind::PROCESS_EXIT;
        emit(program.as_ptr(), &record);
    }
}

#[raw_tracepoint(tracepoint = "signal_deliver")]
fn signal_deliver(program: RawTracePointContext) {
    let signal = u64::from(program.arg::<u32>(0));
    if signal >= 32 || CORE_SIGNALS >> signal & 1 == 0 {
        return;
    }
    let Some((settings, _, membership::MEMBER)) = current() else { return };
    // `k_sigaction` begins with the handler, and the default action is 0.
    if read_kernel::<u64>(program.arg(2)) == 0 {
        emit(program.as_ptr(), &news(settings, Task::current(), &thread_key(), kind::FATAL_SIGNAL, signal));
    }
}

#[raw_tracepoint(tracepoint = "task_rename")]
fn task_rename(program: RawTracePointContext) {
    let Some((settings, _, membership::MEMBER)) = current() else { return };
    let (task, layout) = (Task(program.arg(0)), &settings.layout);
    let key = ContextKey {
        pid: member(task.0, &layout.task_tgid),
        tid: member(task.0, &layout.task_tid),
        fiber: 0,
    };
    let mut record = news(settings, task, &key, kind::RENAME, 0);
    record.thread_name = read_kernel(program.arg(1));
    emit(program.as_ptr(), &record);
}

/// A service's cgroup is made anew, with another id, each time it starts.
#[raw_tracepoint(tracepoint = "cgroup_mkdir")]
fn cgroup_mkdir(program: RawTracePointContext) {
    let Some(settings) = SETTINGS.get(0) else { return };
    let (cgroup, path, layout) = (program.arg::<u64>(0), program.arg::<u64>(1), &settings.layout);
    if member::<u32>(member(cgroup, &layout.cgroup_root), &layout.root_hierarchy) != 0 {
        return;
    }
    for index in 0..MAX_CGROUP_PATH {
        let wanted = settings.cgroup_path[index].get();
        if try_read_kernel(path + index as u64) != Some(wanted) {
            return;
        }
        if wanted == 0 {
            return settings.cgroup_id.set(member(member(cgroup, &layout.cgroup_node), &layout.node_id));
        }
    }
}
