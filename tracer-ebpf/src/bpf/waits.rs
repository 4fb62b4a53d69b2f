//! The programs on the scheduler, which sum up every thread's waits and record the long ones; and the sampler's.
//!
//! A blocked thread's user stack does not change, so it is copied when the thread comes back, and only after a long wait.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use tracer_common::arch::{
    PROGRAM_COUNTER, Registers, SYSCALL_NUMBER, TASK_STACK_SIZE, is_kernel_address, register,
};
use tracer_common::context::{Context, ContextKey};
use tracer_common::record::kind;
use tracer_common::system::{SYSCALL_ROWS, Schedule, about};
use tracer_common::tables::Settings;

use super::helpers::{
    ProgramContext, bounded, current_task, now, number_of, program_of, read_kernel, read_user,
};
use super::maps::SETTINGS;
use super::scratch::{Owner, Scratch, scratch};
use super::task::{Task, member};
use super::threads::{begin_record, emit_record, identify, switches_of, user_registers};
use super::{contexts, describe, scope, stacks};

/// An interrupt that comes this soon after a thread has sent a packet to its own machine is delivering that packet.
const DELIVERY_NS: u64 = 200_000;

/// The task that last did so on each CPU, and when.
#[map]
static SENDERS: PerCpuArray<[u64; 2]> = PerCpuArray::with_max_entries(1, 0);

macro_rules! programs {
    ($($(#[$doc:meta])* $name:ident in $section:literal ($arguments:ident: $type:ty) $body:block)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        extern "C" fn $name($arguments: &$type) -> u32 {
            let _: Option<()> = $body;
            0
        }
    )*};
}

programs! {
    /// The arguments are whether the task was preempted, the task, the next one, and the task's state.
    sched_switch in "raw_tp/sched_switch" (arguments: [u64; 4]) {
        leave_cpu(if arguments[0] as u8 == 0 { arguments[3] as u32 } else { 0 })
    }
    sched_waking in "raw_tp/sched_waking" (arguments: [u64; 1]) { wake(arguments[0], number_of(arguments)) }
    /// Linux has this from 6.16. The argument is whether another task has run.
    sched_exit_tp in "raw_tp/sched_exit_tp" (arguments: [u64; 1]) {
        if arguments[0] as u8 == 0 { None } else { resume(program_of(arguments)) }
    }
    /// Stands in for that on older kernels.
    finish_task_switch in "kprobe/finish_task_switch" (registers: Registers) { resume(program_of(registers)) }
    netif_rx in "raw_tp/netif_rx" (arguments: [u64; 1]) { note_sender(number_of(arguments)) }
    /// The argument begins with the registers at the timer's interrupt.
    sample in "perf_event" (registers: [u64; 21]) {
        take_sample(program_of(registers), is_kernel_address(registers[usize::from(PROGRAM_COUNTER - register::FIRST)]))
    }
}

/// The settings, since when switches have been watched, and the current thread, if it is in scope.
#[inline(always)]
fn watched_thread() -> Option<(&'static Settings, u64, &'static mut Context)> {
    let settings = SETTINGS.get(0)?;
    let watched_ns = settings.system.watched_ns.get();
    if watched_ns == 0 || !scope::has_current_process(settings) {
        return None;
    }
    let key = contexts::thread_key();
    let create = || scope::admit(settings, true).then(|| contexts::find_or_create(settings, &key))?;
    Some((settings, watched_ns, contexts::find(&key).or_else(create)?))
}

#[inline(always)]
fn throttling_of(settings: &Settings, task: u64) -> u32 {
    let layout = &settings.layout;
    let is_throttled = layout.run_queue_throttles.get() != 0
        && member::<u32>(member(task, &layout.task_run_queue), &layout.run_queue_throttles) != 0;
    u32::from(is_throttled) * Schedule::THROTTLED
}

#[inline(always)]
fn leave_cpu(state: u32) -> Option<()> {
    let (settings, watched_ns, Context { schedule, .. }) = watched_thread()?;
    let (now_ns, task) = (now(), current_task());
    if schedule.first_ns == 0 {
        (schedule.first_ns, schedule.since_ns) = (now_ns, now_ns);
    }
    schedule.book_running(now_ns, watched_ns);
    (schedule.woken_ns, schedule.waker.tid, schedule.state) = (0, 0, state);
    schedule.flags = Schedule::OFF_CPU | if state == 0 { throttling_of(settings, task) } else { 0 };
    schedule.switches = switches_of(settings, task);
    settings.system.switches.add(1);
    None
}

/// After a time in which switches were not watched: unless the task is in the same wait as before, its wait is of
/// unknown age.
#[inline(never)]
fn catch_up(settings: &Settings, schedule: &mut Schedule, task: u64, watched_ns: u64) {
    if !schedule.has(Schedule::OFF_CPU) || schedule.switches != switches_of(settings, task) {
        (schedule.since_ns, schedule.woken_ns, schedule.waker.tid) = (watched_ns, 0, 0);
        schedule.state = member(task, &settings.layout.task_state);
        schedule.flags = Schedule::OFF_CPU | Schedule::BEGAN_EARLIER;
    }
}

/// `frame` is an address on the stack that the tracepoint runs on.
#[inline(always)]
fn wake(task: u64, frame: u64) -> Option<()> {
    let settings = SETTINGS.get(0)?;
    let (layout, watched_ns) = (&settings.layout, settings.system.watched_ns.get());
    // A task's id is followed by that of its process.
    let [tid, pid]: [u32; 2] = member(task, &layout.task_tid);
    let schedule = &mut contexts::find(&ContextKey { pid, tid, fiber: 0 })?.schedule;
    if watched_ns == 0 || schedule.first_ns == 0 {
        return None;
    }
    if schedule.since_ns < watched_ns {
        catch_up(settings, schedule, task, watched_ns);
    }
    schedule.woken_ns = now();
    schedule.flags |= throttling_of(settings, task);
    let is_long = schedule.woken_ns.wrapping_sub(schedule.since_ns) >= settings.system.threshold_ns.get() / 2;
    if is_long && is_doing_of_current_thread(settings, frame, schedule.woken_ns) {
        identify(settings, current_task(), &mut schedule.waker);
    }
    None
}

#[inline(always)]
fn is_on_own_stack(settings: &Settings, frame: u64) -> bool {
    frame.wrapping_sub(member(current_task(), &settings.layout.task_stack)) < TASK_STACK_SIZE
}

/// An interrupt borrows whichever thread was running. It runs on a stack of its own, unless it came in user space.
#[inline(never)]
fn is_doing_of_current_thread(settings: &Settings, frame: u64, now_ns: u64) -> bool {
    if !is_on_own_stack(settings, frame) {
        return SENDERS
            .get(0)
            .is_some_and(|&[task, sent_ns]| task == current_task() && now_ns - sent_ns < DELIVERY_NS);
    }
    let number: i64 = read_kernel(user_registers() + 8 * u64::from(SYSCALL_NUMBER - register::FIRST));
    number >= 0 || Task::current().is_exiting(settings)
}

#[inline(always)]
fn note_sender(frame: u64) -> Option<()> {
    let sender = SENDERS
        .get_ptr_mut(0)
        .filter(|_| SETTINGS.get(0).is_some_and(|settings| is_on_own_stack(settings, frame)))?;
    // SAFETY: it is this CPU's own, and a torn one only goes unmatched.
    unsafe { *sender = [current_task(), now()] };
    None
}

#[inline(always)]
fn resume(program: ProgramContext) -> Option<()> {
    let (settings, watched_ns, Context { schedule, .. }) = watched_thread()?;
    let (now_ns, task) = (now(), current_task());
    if schedule.first_ns == 0 {
        // A new thread has been waiting for a CPU since it was made.
        let start_ns: u64 = member(task, &settings.layout.task_start);
        schedule.since_ns = if start_ns > watched_ns { start_ns } else { now_ns };
        (schedule.first_ns, schedule.flags) = (schedule.since_ns, Schedule::OFF_CPU);
    }
    if schedule.since_ns < watched_ns {
        catch_up(settings, schedule, task, watched_ns);
    }
    if !schedule.has(Schedule::OFF_CPU) {
        return None;
    }
    schedule.book_wait(now_ns, watched_ns);
    if now_ns.saturating_sub(schedule.since_ns) >= settings.system.threshold_ns.get()
        && let Some(scratch) = scratch(Owner::Wait)
    {
        settings.system.long_waits.add(1);
        (scratch.record.head.time_ns, scratch.record.head.kind) = (now_ns, kind::WAIT);
        scratch.record.schedule = *schedule;
        begin_record(settings, task, user_registers(), scratch);
        if schedule.state != 0 {
            describe_object(settings, scratch);
        }
        emit_with_stack(program, settings, scratch);
    }
    (schedule.since_ns, schedule.flags) = (now_ns, 0);
    None
}

#[inline(never)]
fn describe_object(settings: &Settings, scratch: &mut Scratch) {
    let Some(row) = bounded(scratch.record.syscall.into(), SYSCALL_ROWS - 1) else { return };
    let (row, registers) = (&settings.system.syscalls[row], &scratch.record.registers);
    let (argument, next) =
        (registers.syscall_argument(row.argument.get()), registers.syscall_argument(row.argument.get() + 1));
    let fd = match row.about.get() {
        about::PATH => return describe::path(argument, &mut scratch.description),
        about::PATH_AT => return describe::path(next, &mut scratch.description),
        about::DESCRIPTOR => Some(argument),
        about::POLLED if next as u32 == 1 => read_user(argument),
        _ => None,
    };
    if let Some(fd) = fd {
        describe::descriptor(settings, current_task(), fd, &mut scratch.description);
    }
}

#[inline(always)]
fn emit_with_stack(program: ProgramContext, settings: &Settings, scratch: &mut Scratch) {
    scratch.stack.header.head = scratch.record.head;
    stacks::copy(program, settings, &scratch.record.registers, &mut scratch.stack);
    emit_record(program, settings, scratch);
}

#[inline(always)]
fn take_sample(program: ProgramContext, is_in_kernel: bool) -> Option<()> {
    let settings = SETTINGS
        .get(0)
        .filter(|settings| scope::has_current_process(settings) && scope::admit(settings, true))?;
    let scratch = scratch(Owner::Sample)?;
    scratch.record.head.time_ns = now();
    scratch.record.head.kind = kind::SAMPLE + u8::from(is_in_kernel);
    scratch.record.period_ns = settings.system.sample_period_ns.get();
    begin_record(settings, current_task(), user_registers(), scratch);
    emit_with_stack(program, settings, scratch);
    None
}
