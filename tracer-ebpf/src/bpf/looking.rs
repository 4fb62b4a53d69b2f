//! The iterator by which the daemon looks at a process's threads as they are, without stopping them.

use aya_ebpf::bindings::task_struct;
use aya_ebpf::helpers::generated::{bpf_copy_from_user_task, bpf_seq_write, bpf_task_pt_regs};
use tracer_common::context::ContextKey;
use tracer_common::system::{SYSCALL_ROWS, Schedule, about};
use tracer_common::tables::Settings;

use super::helpers::{bounded, now, number_of};
use super::maps::SETTINGS;
use super::scratch::{Owner, Scratch, scratch};
use super::task::{Task, member};
use super::threads::{begin_record, end_record, switches_of};
use super::{contexts, describe, scope};

/// `struct bpf_iter__task`. What `meta` points to begins with the file that the daemon reads.
#[repr(C)]
struct Iteration {
    meta: *const *mut core::ffi::c_void,
    task: *mut task_struct,
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter.s/task")]
extern "C" fn look_at_thread(iteration: &Iteration) -> u32 {
    look(iteration);
    0
}

#[inline(always)]
fn look(iteration: &Iteration) -> Option<()> {
    let typed = Some(iteration.task).filter(|task| !task.is_null())?;
    let (settings, scratch, task) = (SETTINGS.get(0)?, scratch(Owner::Look)?, number_of(typed));
    if Task(task).is_exiting(settings) {
        return None;
    }
    // SAFETY: the helper takes any task.
    begin_record(settings, task, number_of(unsafe { bpf_task_pt_regs(typed) } as *const u8), scratch);
    scratch.record.head.time_ns = now();
    add_schedule(settings, task, scratch);

    // The daemon reads a path for itself.
    if let Some(row) = bounded(scratch.record.syscall.into(), SYSCALL_ROWS - 1) {
        let (row, registers) = (&settings.system.syscalls[row], &scratch.record.registers);
        let mut fd = registers.syscall_argument(row.argument.get());
        let is_polled = row.about.get() == about::POLLED
            && registers.syscall_argument(row.argument.get() + 1) as u32 == 1;
        let address = fd as *const core::ffi::c_void;
        // SAFETY: there is room, and the helper survives any address.
        let is_read =
            is_polled && unsafe { bpf_copy_from_user_task((&raw mut fd).cast(), 4, address, typed, 0) } == 0;
        if is_read || row.about.get() == about::DESCRIPTOR {
            describe::descriptor(settings, task, fd, &mut scratch.description);
        }
    }
    let size = end_record(settings, scratch);
    // SAFETY: the verifier checks the file and the bytes. If they find no room, the kernel runs the program again.
    unsafe { bpf_seq_write((*iteration.meta).cast(), (&raw const scratch.record).cast(), size as u32) };
    None
}

/// A thread in scope is followed from now on, so that the end of a wait that began before the tracer came is recorded.
#[inline(never)]
fn add_schedule(settings: &Settings, task: u64, scratch: &mut Scratch) {
    let (record, layout) = (&mut scratch.record, &settings.layout);
    let (now_ns, state, switches) =
        (record.head.time_ns, member::<u32>(task, &layout.task_state), switches_of(settings, task));
    let flags = u32::from(state != 0) * (Schedule::OFF_CPU | Schedule::BEGAN_EARLIER);
    record.schedule =
        Schedule { first_ns: now_ns, since_ns: now_ns, switches, state, flags, ..Schedule::default() };
    if settings.system.looks_at_members.get() == 0 {
        return;
    }
    scope::admit_other(settings, Task(task), record.thread.pid);
    let [tid, pid]: [u32; 2] = member(task, &layout.task_tid);
    let key = ContextKey { pid, tid, fiber: 0 };
    if contexts::find(&key).is_none() {
        contexts::create_for(settings, &key, Task(task));
    }
    let Some(own) = contexts::find(&key).map(|thread| &mut thread.schedule) else { return };
    if own.first_ns == 0 {
        *own = record.schedule;
    }
    let is_watched = (1..=own.since_ns).contains(&settings.system.watched_ns.get());
    let is_same_wait = own.has(Schedule::OFF_CPU) && own.switches == switches;
    record.schedule = *own;
    if !is_watched && !is_same_wait {
        (record.schedule.since_ns, record.schedule.flags) = (now_ns, flags);
    }
    // Whatever the kernel half has seen, the task's own state says whether it is blocked now.
    record.schedule.state = state;
}
