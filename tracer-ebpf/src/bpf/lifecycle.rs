//! The programs that follow processes. They report only on members: those in scope, or that hit a probe.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated::bpf_probe_read_user;
use aya_ebpf::macros::{kprobe, raw_tracepoint};
use aya_ebpf::programs::{ProbeContext, RawTracePointContext};
use tracer_common::context::{Context, ContextKey};
use tracer_common::lifecycle::{Lifecycle, Notice};
use tracer_common::nesting;
use tracer_common::record::kind;
use tracer_common::tables::{CALIBRATION_FUNCTION, MAX_CGROUP_PATH, Settings, membership, scope};

use super::contexts::{find, find_or_create, remove, thread_key};
use super::emit::{describe, emit, emit_bytes};
use super::helpers::{ProgramContext, bounded, now, read_kernel, start_of_mapping};
use super::hit::{Hit, build};
use super::maps::{FUNCTIONS, NOTICES, PROCESSES, SETTINGS};
use super::scope::{is_listed, membership_of};
use super::scratch::{ExecRecord, Owner, scratch};
use super::task::{Task, member};
use super::threads::emit_times;

/// QUIT, ILL, TRAP, ABRT, BUS, FPE, SEGV, XCPU, XFSZ and SYS: the signals that dump core.
const CORE_SIGNALS: u64 = 0b1_1111_1000 | 1 << 11 | 1 << 24 | 1 << 25 | 1 << 31;

const SIGNAL_GROUP_EXIT: u32 = 4;
const SIGKILL: u64 = 9;
const SIGCHLD: u64 = 17;
const SI_USER: i32 = 0;
const SI_QUEUE: i32 = -1;
const SI_TKILL: i32 = -6;

/// The settings, and the current process with its membership.
#[inline(always)]
fn current() -> Option<(&'static Settings, u32, u32)> {
    let settings = SETTINGS.get(0)?;
    let pid = Task::current().pid(settings);
    Some((settings, pid, membership_of(pid)))
}

#[inline(always)]
fn record_of(settings: &Settings, task: Task, key: &ContextKey, kind: u8, number: u64) -> Lifecycle {
    let mut record = Lifecycle { number, ..Lifecycle::default() };
    describe(settings, task.0, &mut record);
    record.head.kind = kind;
    record.head.context = find(key).map_or(0, |context| context.serial);
    record
}

#[inline(never)]
fn notify(settings: &Settings, kind: u8, pid: u32, other: u32, shares_memory: bool) {
    if is_listed(settings) {
        let notice =
            Notice { time_ns: now(), pid, other, kind: kind.into(), shares_memory: shares_memory.into() };
        // If the ring is full, the daemon finds the change in the map of processes.
        let _ = NOTICES.output::<Notice>(&notice, 0);
    }
}

/// Closes the thread's open calls, and forgets it. Returns whether the daemon knows of it.
#[inline(always)]
fn end_thread(
    program: &RawTracePointContext,
    settings: &'static Settings,
    key: &ContextKey,
    time_ns: u64,
    build: u64,
) -> bool {
    let (Some(context), Some(function)) = (find(key), FUNCTIONS.get(CALIBRATION_FUNCTION)) else {
        return false;
    };
    let is_announced = context.announced != 0;
    (context.busy, context.moment.time_ns, context.moment.position) = (1, time_ns, 0);
    let hit = Hit { program: program.as_ptr(), settings, function, context, build };
    nesting::close_all(&hit);
    remove(key, hit.context());
    is_announced
}

#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn sched_process_fork(program: RawTracePointContext) {
    let Some((settings, pid, membership::MEMBER)) = current() else { return };
    let child = Task(program.arg(1)).pid(settings);
    let memory_of = |task: u64| member::<u64>(task, &settings.layout.task_memory);
    let shares_memory = memory_of(program.arg(0)) == memory_of(program.arg(1));
    if shares_memory && settings.reports_threads.get() != 0 {
        report_thread(&program, settings, pid, child);
    }
    if child == pid {
        return;
    }
    if settings.scope.get() == scope::FAMILY && PROCESSES.insert(child, membership::MEMBER, 0).is_err() {
        aya_log_ebpf::debug!(&program, "no room to follow child {}", child);
    }
    notify(settings, kind::FORK, child, pid, shares_memory);
    report(&program, settings, kind::FORK, child.into(), 0);
}

/// The stack has room for only one record at a time, so each is made in a function of its own.
#[inline(never)]
fn report(program: &RawTracePointContext, settings: &Settings, kind: u8, number: u64, address: u64) {
    let mut record = record_of(settings, Task::current(), &thread_key(), kind, number);
    record.key.fiber = address;
    emit(program.as_ptr(), &record);
}

#[inline(never)]
fn report_thread(program: &RawTracePointContext, settings: &Settings, maker: u32, child: u32) {
    // The child of a `vfork` hits its parent's stubs, so the daemon must learn when it is done, even if it is out of scope.
    let is_outsider = child != maker && settings.scope.get() != scope::FAMILY;
    if is_outsider && PROCESSES.insert(child, membership::BYSTANDER, 0).is_err() {
        return;
    }
    let pointer = member(program.arg(1), &settings.layout.task_thread_pointer);
    let key = ContextKey { pid: maker, tid: is_outsider.into(), fiber: pointer };
    let mut record = Lifecycle { key, number: start_of_mapping(pointer), ..Lifecycle::default() };
    describe(settings, program.arg(1), &mut record);
    record.head.kind = kind::THREAD;
    emit(program.as_ptr(), &record);
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn sched_process_exec(program: RawTracePointContext) {
    let Some((settings, pid, known @ 1..)) = current() else { return };
    if known == membership::BYSTANDER {
        return;
    }
    // SAFETY: map values stay allocated until the program ends.
    PROCESSES.get_ptr_mut(pid).inspect(|&known| unsafe { *known = membership::MEMBER });
    aya_log_ebpf::debug!(&program, "process {} runs a new program", pid);
    notify(settings, kind::EXEC, pid, 0, false);
    // A thread that calls `exec` takes over its leader's id.
    let key = ContextKey { tid: program.arg(1), ..thread_key() };
    let Some(exec) = scratch(Owner::Exec).map(|scratch| &mut scratch.exec) else { return };
    if let Some(thread) = find(&key) {
        emit_times(program.as_ptr(), settings, thread, Owner::Exec);
    }
    exec.news = record_of(settings, Task::current(), &key, kind::EXEC, 0);
    end_thread(&program, settings, &key, exec.news.head.time_ns, 0);
    add_command(settings, exec);
    if let Some(length) = bounded(exec.news.number, exec.command.len()) {
        emit_bytes(program.as_ptr(), core::ptr::from_ref(exec).cast(), size_of::<Lifecycle>() + length);
    }
    // It may run for long before it first leaves the CPU.
    if settings.system.watched_ns.get() != 0
        && let Some(Context { schedule, .. }) = find_or_create(settings, &thread_key())
    {
        (schedule.first_ns, schedule.since_ns) = (exec.news.head.time_ns, exec.news.head.time_ns);
    }
}

/// Linux has this from 6.10. The old program cannot run again after it.
#[raw_tracepoint(tracepoint = "sched_prepare_exec")]
fn sched_prepare_exec(program: RawTracePointContext) {
    release_memory(program.as_ptr());
}

/// Stands in for that, and for the tracepoint of exits where that comes after the parent has been woken.
#[kprobe]
fn mm_release(program: ProbeContext) -> u32 {
    release_memory(program.as_ptr());
    0
}

#[inline(always)]
fn release_memory(program: ProgramContext) {
    let (Some((settings, pid, known @ 1..)), key) = (current(), thread_key()) else { return };
    if key.tid != key.pid {
        return;
    }
    emit(program, &record_of(settings, Task::current(), &key, kind::MEMORY_RELEASE, 0));
    if known == membership::BYSTANDER {
        let _ = PROCESSES.remove(pid);
    }
}

/// A short-lived process is gone before the daemon could read its arguments.
#[inline(never)]
fn add_command(settings: &Settings, exec: &mut ExecRecord) {
    let (layout, room) = (&settings.layout, exec.command.len());
    let memory = member(Task::current().0, &layout.task_memory);
    let start: u64 = member(memory, &layout.memory_arguments);
    let length = member::<u64>(memory, &layout.memory_arguments_end).wrapping_sub(start);
    let Some(length) = bounded(length.min(room as u64), room) else { return };
    // SAFETY: the length was just checked, and the helper survives any address.
    if unsafe { bpf_probe_read_user(exec.command.as_mut_ptr().cast(), length as u32, start as _) } == 0 {
        exec.news.number = length as u64;
    }
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn sched_process_exit(program: RawTracePointContext) {
    at_exit(program, 0);
}

/// It also puts the calls that `--when` has been holding back to their test.
#[raw_tracepoint(tracepoint = "rich_process_exit")]
fn rich_process_exit(program: RawTracePointContext) {
    at_exit(program, build::RICH);
}

#[inline(always)]
fn at_exit(program: RawTracePointContext, build: u64) {
    let Some((settings, pid, known)) = current() else { return };
    let (task, key, layout) = (Task::current(), thread_key(), &settings.layout);
    if known != membership::MEMBER && known != membership::BYSTANDER && find(&key).is_none() {
        return;
    }
    if let Some(thread) = find(&key) {
        emit_times(program.as_ptr(), settings, thread, Owner::Exit);
    }
    let status: u32 = member(task.0, &layout.task_exit_code);
    let mut record = record_of(settings, task, &key, kind::THREAD_EXIT, status.into());
    if end_thread(&program, settings, &key, record.head.time_ns, build) || settings.reports_threads.get() != 0
    {
        emit(program.as_ptr(), &record);
    }
    // Two threads may both find none left alive; only one of them removes the entry.
    let shared = member(task.0, &layout.task_signal);
    if task.has_process_ended(settings) {
        if PROCESSES.remove(pid).is_ok() && known == membership::MEMBER {
            // The others may have run on, and ended the process, since this thread began to exit.
            (record.head.kind, record.head.time_ns) = (kind::PROCESS_EXIT, now());
            if member::<u32>(shared, &layout.signal_flags) & SIGNAL_GROUP_EXIT != 0 {
                record.number = member::<u32>(shared, &layout.signal_exit_code).into();
            }
            emit(program.as_ptr(), &record);
            notify(settings, kind::PROCESS_EXIT, pid, 0, false);
        }
    } else if known == membership::MEMBER
        && task.leader(settings).is_exiting(settings)
        && member::<u32>(shared, &layout.signal_flags) & SIGNAL_GROUP_EXIT == 0
    {
        notify(settings, kind::THREAD_EXIT, pid, record.head.tid, false);
    }
}

#[raw_tracepoint(tracepoint = "signal_deliver")]
fn signal_deliver(program: RawTracePointContext) {
    let signal = u64::from(program.arg::<u32>(0));
    let Some((settings, _, membership::MEMBER)) = current() else { return };
    let (task, layout) = (Task::current().0, &settings.layout);
    let stack_size = member(task, &layout.task_signal_stack_size);
    if settings.reports_threads.get() != 0 && stack_size != 0 {
        report(&program, settings, kind::SIGNAL_STACK, stack_size, member(task, &layout.task_signal_stack));
    }
    // `k_sigaction` begins with the handler, and the default action is 0.
    let (kind, number) =
        if signal < 32 && CORE_SIGNALS >> signal & 1 == 1 && read_kernel::<u64>(program.arg(2)) == 0 {
            (kind::FATAL_SIGNAL, signal)
        } else if signal == SIGKILL || settings.system.signal_limit.get() == 0 {
            // The kernel ends every thread of a process by SIGKILL, whatever the cause. The process's exit tells that.
            return;
        } else if settings.system.signals.add(1) >= settings.system.signal_limit.get() {
            settings.system.dropped_signals.add(1);
            return;
        } else {
            // `siginfo` has the signal, an error, a code, padding, and for some codes the sender.
            let [_, _, code, _, sender]: [i32; 5] = read_kernel(program.arg(1));
            let has_sender = matches!(code, SI_USER | SI_QUEUE | SI_TKILL) || signal == SIGCHLD;
            (kind::SIGNAL, signal | u64::from(sender as u32 * u32::from(has_sender)) << 32)
        };
    report(&program, settings, kind, number, 0);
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
    let mut record = record_of(settings, task, &key, kind::RENAME, 0);
    record.thread_name = read_kernel(program.arg(1));
    emit(program.as_ptr(), &record);
}

/// A service's cgroup is made anew, with another id, each time it starts. Names are compared upwards from it, since the
/// path that the tracepoint has begins at the real root, which the tracer may not be able to see.
#[raw_tracepoint(tracepoint = "cgroup_mkdir")]
fn cgroup_mkdir(program: RawTracePointContext) {
    let Some(settings) = SETTINGS.get(0) else { return };
    let (cgroup, layout) = (program.arg::<u64>(0), &settings.layout);
    if member::<u32>(member(cgroup, &layout.cgroup_root), &layout.root_hierarchy) != 0 {
        return;
    }
    let of_node = |cgroup: u64, field| member::<u64>(member(cgroup, &layout.cgroup_node), field);
    let (mut ancestor, mut letter) = (cgroup, of_node(cgroup, &layout.node_name));
    for index in 0..MAX_CGROUP_PATH - 1 {
        let wanted = settings.cgroup_path[index].get();
        if read_kernel::<u8>(letter) != wanted {
            return;
        }
        letter = letter.wrapping_add(1);
        if wanted == 0 {
            ancestor = member(ancestor, &layout.cgroup_parent);
            letter = of_node(ancestor, &layout.node_name);
            if settings.cgroup_path[index + 1].get() == 0 {
                break;
            }
        }
    }
    if of_node(ancestor, &layout.node_id) == settings.cgroup_mount_id.get() {
        settings.cgroup_id.set(of_node(cgroup, &layout.node_id));
    }
}
