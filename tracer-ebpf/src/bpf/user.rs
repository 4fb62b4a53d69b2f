//! The programs on uprobes.

use aya_ebpf::helpers::generated::{bpf_get_func_ip, bpf_tail_call};
use tracer_common::arch::{PROGRAM_COUNTER, Registers};
use tracer_common::context::{Context, Moment};
use tracer_common::record::end;
use tracer_common::site::Site;
use tracer_common::tables::{Function, Settings};

use super::dispatch::{charge, copy_wanted_stack, dispatch, lose_call, thread_in_scope};
use super::fibers::running_context;
use super::helpers::{cookie, now, program_of};
use super::hit::{Hit, build};
use super::maps::{FUNCTIONS, RICH_PROGRAMS, RICH_SESSION, SETTINGS};

/// Defines a program and its rich twin, to which it hands over once that is loaded.
macro_rules! twins {
    ($(#[$doc:meta])* $lean:ident in $section:literal, $rich:ident in $rich_section:literal at $array:ident[$index:literal] = $body:ident) => {
        $(#[$doc])*
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        extern "C" fn $lean(registers: &Registers) -> u32 {
            let Some(settings) = SETTINGS.get(0) else { return 0 };
            if settings.is_rich.get() != 0 {
                // SAFETY: the verifier checks both pointers.
                unsafe { bpf_tail_call(program_of(registers), core::ptr::from_ref(&$array).cast_mut().cast(), $index) };
            }
            $body(registers, settings, 0)
        }

        #[unsafe(no_mangle)]
        #[unsafe(link_section = $rich_section)]
        extern "C" fn $rich(registers: &Registers) -> u32 {
            SETTINGS.get(0).map_or(0, |settings| $body(registers, settings, build::RICH))
        }
    };
}

twins! {
    /// An entry, an exit or a switch of fibers.
    user_site in "uprobe/site", rich_site in "uprobe/rich_site" at RICH_PROGRAMS[0] = at_site
}
twins! { user_return in "uretprobe/return", rich_return in "uretprobe/rich_return" at RICH_PROGRAMS[1] = at_return }
twins! {
    /// An entry and its trampoline in one. Returning 1 declines the trampoline.
    user_session in "uprobe/session", rich_session in "uprobe/rich_session" at RICH_SESSION[0] = in_session
}

#[inline(always)]
fn at_site(registers: &Registers, settings: &'static Settings, build: u64) -> u32 {
    handle(registers, settings, false, build);
    0
}

#[inline(always)]
fn at_return(registers: &Registers, settings: &'static Settings, build: u64) -> u32 {
    handle(registers, settings, true, build);
    0
}

#[inline(always)]
fn in_session(registers: &Registers, settings: &'static Settings, build: u64) -> u32 {
    // SAFETY: the verifier checks that this is the program's context.
    let probed_address = unsafe { bpf_get_func_ip(program_of(registers)) };
    u32::from(!handle(registers, settings, registers.get(PROGRAM_COUNTER) != probed_address, build))
}

/// Does nothing. It loads at once, so it serves to find out which links the kernel has.
#[unsafe(no_mangle)]
#[unsafe(link_section = "uprobe/idle")]
extern "C" fn user_idle(_: &Registers) -> u32 {
    0
}

/// Returns whether an entry wants its exit.
#[inline(always)]
fn handle(registers: &Registers, settings: &'static Settings, returning: bool, build: u64) -> bool {
    let program = program_of(registers);
    let mut site = Site(cookie(program));
    let Some(function) = FUNCTIONS.get(site.function()) else { return false };
    let (cost_ns, position) = if returning {
        site = site.without_entry().with(Site::RETURN);
        (settings.costs.trampoline.get(), registers.position_after_return())
    } else if site.has(Site::STEPPED) {
        (settings.costs.stepped.get(), registers.stack_pointer().wrapping_add(site.position_offset()))
    } else {
        (settings.costs.emulated.get(), registers.stack_pointer().wrapping_add(site.position_offset()))
    };
    let end = if site.has(Site::RETURN) {
        end::RETURN.into()
    } else if site.has(Site::TAIL_CALL) && site.jump_is_taken(registers.flags()) {
        end::TAIL_CALL.into()
    } else {
        Moment::NO_EXIT
    };
    let Some(thread) = thread_in_scope(settings, function, site) else {
        charge(function, site.function(), cost_ns.into());
        return false;
    };
    if site.is_entry() && is_doubled(thread, function, site, registers.get(PROGRAM_COUNTER)) {
        return false;
    }
    thread.busy = 1;
    thread.moment = Moment { cost_ns, end, ..Moment::new(site, now(), position, thread.tid) };
    let is_framed = match running_context(settings, thread, registers) {
        Some(context) => {
            let hit = Hit { program, settings, function, context, build };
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

/// While a link is being replaced, both fire, the newer first. The older one's hit is then dropped.
#[inline(always)]
fn is_doubled(thread: &mut Context, function: &Function, site: Site, address: u64) -> bool {
    // One instruction can serve two functions, whose generations have nothing to do with each other.
    let (entry, relinks) = (address ^ u64::from(site.function()) << 42, function.relinks.get() as u16);
    if thread.last_entry == entry
        && site.is_older_than(thread.last_generation, relinks.wrapping_sub(thread.last_relinks))
    {
        return true;
    }
    (thread.last_entry, thread.last_generation, thread.last_relinks) = (entry, site.generation(), relinks);
    false
}
