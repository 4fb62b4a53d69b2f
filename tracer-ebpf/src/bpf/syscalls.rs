//! The programs on the way into and out of every system call. To the steps that follow, one is a call like any other.

use tracer_common::context::{Context, Moment};
use tracer_common::record::end;
use tracer_common::site::Site;
use tracer_common::system::{SYSCALL_ROWS, Syscall, about};
use tracer_common::tables::{CALIBRATION_FUNCTION, Function, Settings};

use super::dispatch::{charge, copy_wanted_stack, dispatch, lose_call, thread_in_scope};
use super::entry::is_wanted;
use super::fibers::running_context;
use super::helpers::{ProgramContext, bounded, current_task, now, program_of, read_user};
use super::hit::{Hit, build};
use super::maps::{FUNCTIONS, SETTINGS};
use super::scratch::{Owner, Scratch, scratch};
use super::threads::{load_registers, syscall_row};
use super::{contexts, describe, scope};

/// The tracepoints' arguments: the address of the registers, and the call's number or its result.
type Arguments = [u64; 2];

#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp/sys_enter")]
extern "C" fn sys_enter(arguments: &Arguments) -> u32 {
    enter(arguments);
    0
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp/sys_exit")]
extern "C" fn sys_exit(arguments: &Arguments) -> u32 {
    exit(arguments);
    0
}

#[inline(always)]
fn enter(arguments: &Arguments) -> Option<()> {
    // Every process on the machine comes this way.
    let settings = SETTINGS.get(0).filter(|settings| scope::has_current_process(settings))?;
    let row = &settings.system.syscalls
        [bounded(syscall_row(settings, current_task(), arguments[1]), SYSCALL_ROWS - 1)?];
    let site = Site::syscall(row.function.get(), row.is_point.get() != 0);
    let function = FUNCTIONS.get(site.function())?;
    if function.has(Function::THROTTLED) {
        // To count it takes no more than to pass it by.
        function.calls.add(1);
        if function.has(Function::ARMED) {
            function.time_window(now());
            charge(function, site.function(), settings.costs.tap.get().into());
        }
        return None;
    }
    if site.function() == CALIBRATION_FUNCTION || !is_wanted(settings, function, site) {
        // The budget needs to know of these too.
        FUNCTIONS.get(CALIBRATION_FUNCTION)?.calls.add(1);
        return None;
    }
    let (thread, scratch) = (thread_in_scope(settings, function, site)?, scratch(Owner::SyscallEntry)?);
    load_registers(&mut scratch.record.registers, arguments[0]);
    describe_subject(settings, row, scratch);
    thread.moment = Moment::new(site.with(thread.go_flag), now(), 0, thread.tid);
    let is_framed = handle(program_of(arguments), settings, function, thread, scratch);
    thread.syscall = site.0 * u64::from(is_framed);
    None
}

#[inline(always)]
fn exit(arguments: &Arguments) -> Option<()> {
    let thread = contexts::find(&contexts::thread_key()).filter(|thread| thread.syscall != 0)?;
    let site = Site(core::mem::take(&mut thread.syscall)).without_entry().with(thread.go_flag);
    let (settings, function, scratch) =
        (SETTINGS.get(0)?, FUNCTIONS.get(site.function())?, scratch(Owner::SyscallExit)?);
    load_registers(&mut scratch.record.registers, arguments[0]);
    thread.moment = Moment { end: end::RETURN.into(), ..Moment::new(site, now(), 0, thread.tid) };
    handle(program_of(arguments), settings, function, thread, scratch);
    None
}

/// Returns whether an entry wants its exit.
#[inline(always)]
fn handle(
    program: ProgramContext,
    settings: &'static Settings,
    function: &'static Function,
    thread: &mut Context,
    scratch: &Scratch,
) -> bool {
    let (registers, site) = (&scratch.record.registers, Site(thread.moment.site));
    thread.moment.position =
        registers.stack_pointer().wrapping_add(Site::syscall(0, false).position_offset());
    (thread.moment.cost_ns, thread.busy) = (settings.costs.kernel.get(), 1);
    // Only probes in user space open calls on a goroutine or a fiber, so without them there is nothing to nest in.
    let context = if thread.last_entry == 0 {
        Some(&raw mut *thread)
    } else {
        running_context(settings, thread, registers)
    };
    let is_framed = match context {
        Some(context) => {
            let hit = Hit { program, settings, function, context, build: build::RICH | build::SYSCALL };
            let is_framed = dispatch(&hit);
            copy_wanted_stack(&hit, registers);
            is_framed
        }
        None => {
            lose_call(settings, function, site);
            false
        }
    };
    thread.busy = 0;
    is_framed
}

#[inline(never)]
fn describe_subject(settings: &Settings, row: &Syscall, scratch: &mut Scratch) {
    let (registers, description) = (&scratch.record.registers, &mut scratch.description);
    let argument = registers.syscall_argument(row.argument.get());
    description.length = 0;
    let fd = match row.about.get() {
        about::COMMAND => return describe::command(settings, argument, description),
        about::DESCRIPTOR => Some(argument),
        about::PATH_AT => {
            let path = registers.syscall_argument(row.argument.get() + 1);
            // The word is read at its own alignment, so that it lies in one page.
            let is_absolute =
                read_user(path & !7).is_some_and(|word| (word >> (8 * (path & 7))) as u8 == b'/');
            (!is_absolute).then_some(argument)
        }
        about::POLLED if registers.syscall_argument(row.argument.get() + 1) as u32 == 1 => {
            read_user(argument)
        }
        _ => None,
    };
    if let Some(fd) = fd {
        describe::descriptor(settings, current_task(), fd, description);
    }
}
