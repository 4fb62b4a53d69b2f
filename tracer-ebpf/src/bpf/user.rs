//! The programs on uprobes.

use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::generated::{bpf_get_func_ip, bpf_tail_call};
use tracer_common::context::{Context, ContextKey, Moment};
use tracer_common::record::end;
use tracer_common::site::Site;
use tracer_common::tables::{Function, Settings};

use super::contexts;
use super::helpers::{ProgramContext, cookie, now, read_user};
use super::hit::{Hit, build, charge, lose_call, thread_in_scope};
use super::maps::{FUNCTIONS, RICH_PROGRAMS, RICH_SESSION, SETTINGS};

/// Offsets in `ucontext_t`: `uc_stack.ss_sp`, `uc_stack.ss_size` and the saved stack pointer.
const UCONTEXT_STACK: u64 = 16;
const UCONTEXT_STACK_SIZE: u64 = 32;
const UCONTEXT_RSP: u64 = 160;
const MAX_GO_STACK: u64 = 1 << 32;

/// Defines a program and its rich twin, to which it hands over once that is loaded.
macro_rules! twins {
    ($(#[$doc:meta])* $lean:ident in $section:literal, $rich:ident in $rich_section:literal at $array:ident[$index:literal] = $body:ident) => {
        $(#[$doc])*
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        extern "C" fn $lean(registers: &pt_regs) -> u32 {
            let Some(settings) = SETTINGS.get(0) else { return 0 };
            if settings.is_rich.get() != 0 {
                // SAFETY: the verifier checks both pointers.
                unsafe { bpf_tail_call(program_of(registers), core::ptr::from_ref(&$array).cast_mut().cast(), $index) };
            }
            $body(registers, settings, 0)
        }

        #[unsafe(no_mangle)]
        #[unsafe(link_section = $rich_section)]
        extern "C" fn $rich(registers: &pt_regs) -> u32 {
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
fn at_site(registers: &pt_regs, settings: &'static Settings, build: u64) -> u32 {
    handle(registers, settings, false, build);
    0
}

#[inline(always)]
fn at_return(registers: &pt_regs, settings: &'static Settings, build: u64) -> u32 {
    handle(registers, settings, true, build);
    0
}

#[inline(always)]
fn in_session(registers: &pt_regs, settings: &'static Settings, build: u64) -> u32 {
    // SAFETY: the verifier checks that this is the program's context.
    let probed_address = unsafe { bpf_get_func_ip(program_of(registers)) };
    u32::from(!handle(registers, settings, registers.rip != probed_address, build))
}

/// Does nothing. It loads at once, so it serves to find out which links the kernel has.
#[unsafe(no_mangle)]
#[unsafe(link_section = "uprobe/idle")]
extern "C" fn user_idle(_: &pt_regs) -> u32 {
    0
}

#[inline(always)]
fn program_of(registers: &pt_regs) -> ProgramContext {
    core::ptr::from_ref(registers).cast_mut().cast()
}

/// Returns whether an entry wants its exit.
#[inline(always)]
fn handle(registers: &pt_regs, settings: &'static Settings, returning: bool, build: u64) -> bool {
    let program = program_of(registers);
    let mut site = Site(cookie(program));
    let Some(function) = FUNCTIONS.get(site.function()) else { return false };
    let (cost_ns, position) = if returning {
        site = site.without_entry().with(Site::RETURN);
        (settings.costs.trampoline.get(), registers.rsp - 8)
    } else if site.has(Site::STEPPED) {
        (settings.costs.stepped.get(), registers.rsp.wrapping_add(site.position_offset()))
    } else {
        (settings.costs.emulated.get(), registers.rsp.wrapping_add(site.position_offset()))
    };
    let end = if site.has(Site::RETURN) {
        end::RETURN.into()
    } else if site.has(Site::TAIL_CALL) && site.jump_is_taken(registers.eflags) {
        end::TAIL_CALL.into()
    } else {
        Moment::NO_EXIT
    };
    let Some(thread) = thread_in_scope(settings, function, site) else {
        charge(function, site.function(), cost_ns.into());
        return false;
    };
    if site.is_entry() && is_doubled(thread, function, site, registers.rip) {
        return false;
    }
    thread.busy = 1;
    let (time_ns, tid) = (now(), thread.tid);
    thread.moment = Moment {
        site: site.0,
        time_ns,
        position,
        stack_base: 0,
        probe_mark: 0,
        result: 0,
        cost_ns,
        tid,
        end,
        is_framed: 0,
    };
    let is_framed = match running_context(settings, thread, registers) {
        Some(context) => Hit { program, settings, function, context, build }.handle(),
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
    let generation = site.generation(function.generation.get());
    // One instruction can serve two functions, whose generations have nothing to do with each other.
    let entry = address ^ u64::from(site.function()) << 42;
    if thread.last_entry == entry && generation < thread.last_generation {
        return true;
    }
    (thread.last_entry, thread.last_generation) = (entry, generation);
    false
}

#[inline(never)]
fn note_switch(thread: &mut Context, target: u64) {
    let [low, size, pointer] = [UCONTEXT_STACK, UCONTEXT_STACK_SIZE, UCONTEXT_RSP]
        .map(|offset| read_user(target + offset).unwrap_or(0));
    // `uc_stack` means something only in a context that `makecontext` made.
    let is_fiber = low != 0 && pointer.wrapping_sub(low) < size && size < 1 << 30;
    // The old fiber's bounds stay when the thread goes back to its own stack, which lies outside them.
    if is_fiber {
        (thread.next_fiber_low, thread.next_fiber_size) = (low, size);
    }
}

/// The goroutine or fiber that the thread is running, with the moment copied to it; or else the thread itself.
#[inline(always)]
fn running_context(settings: &Settings, thread: &mut Context, registers: &pt_regs) -> Option<*mut Context> {
    let fiber = identify_fiber(thread, registers.r14, registers.rdi, registers.rsi);
    if fiber == 0 {
        return Some(thread);
    }
    let context = contexts::find_or_create(settings, &ContextKey { pid: thread.key.pid, tid: 0, fiber })?;
    context.moment = thread.moment;
    Some(context)
}

/// Returns 0 on the thread's own stack. For a goroutine, makes the position one that survives a move of its stack.
#[inline(never)]
fn identify_fiber(thread: &mut Context, goroutine: u64, first_argument: u64, second_argument: u64) -> u64 {
    let (site, position) = (Site(thread.moment.site), thread.moment.position);
    if position.wrapping_sub(thread.next_fiber_low) < thread.next_fiber_size {
        (thread.fiber_low, thread.fiber_size) = (thread.next_fiber_low, thread.next_fiber_size);
    }
    if site.has(Site::SWAP_CONTEXT | Site::SET_CONTEXT) {
        note_switch(thread, if site.has(Site::SWAP_CONTEXT) { second_argument } else { first_argument });
    }
    if !site.has(Site::GO) {
        return if position.wrapping_sub(thread.fiber_low) < thread.fiber_size {
            thread.fiber_low
        } else {
            0
        };
    }
    // A goroutine begins with its stack's bounds. Other code may hold anything in `r14`.
    let (low, high) = (read_user(goroutine).unwrap_or(0), read_user(goroutine + 8).unwrap_or(0));
    if position < low || position >= high || high - low > MAX_GO_STACK {
        return 0;
    }
    thread.moment.stack_base = high.wrapping_sub(MAX_GO_STACK);
    thread.moment.position = position.wrapping_sub(thread.moment.stack_base);
    goroutine
}
