//! Closes frames. An exit finds its entry by stack position; frames that the program left without
//! passing an exit (an exception, a `longjmp`) are noticed at the context's next hit.

use tracer_common::context::{Context, Frame, MAX_DEPTH};
use tracer_common::record::{Head, end, kind};
use tracer_common::site::Site;
use tracer_common::tables::Function;

use super::emit::emit;
use super::helpers::{Step, repeat};
use super::hit::Hit;
use super::maps::FUNCTIONS;

/// Positions further apart than this are on different stacks, such as a signal handler's.
const SAME_STACK: u64 = 8 << 20;
/// How many frames have their return address checked at each entry.
const CHECKED_FRAMES: u32 = 16;

#[inline(always)]
pub fn frame<'map>(context: *mut Context, index: u32) -> Option<&'map mut Frame> {
    // The barrier keeps the bounds check and the use on one register, as the verifier needs.
    let index = core::hint::black_box(u64::from(index)) as usize;
    // SAFETY: the index is in bounds, and the context outlives the program.
    (index < MAX_DEPTH).then(|| unsafe { &mut (*context).frames[index] })
}

#[inline(always)]
pub fn top<'map>(context: &mut Context) -> Option<&'map mut Frame> {
    frame(context, context.depth.wrapping_sub(1))
}

/// At an entry: closes the frames that the program is no longer in.
#[inline(always)]
pub fn close_abandoned(hit: &Hit) {
    let context = hit.context();
    if context.depth != 0 {
        context.keep = context.depth;
        repeat::<FindAbandoned, _>(context.depth, hit);
        close_down_to_kept(hit);
    }
}

/// At the end of a thread, or of its program.
#[inline(always)]
pub fn close_all(hit: &Hit) {
    hit.context().keep = 0;
    close_down_to_kept(hit);
}

/// At an exit: closes the call, and whatever it abandoned.
#[inline(always)]
pub fn leave(hit: &Hit) {
    let context = hit.context();
    context.keep = context.depth;
    repeat::<FindInner, _>(context.depth, hit);
    close_down_to_kept(hit);
    let Some(top) = top(context) else { return };
    if top.position != hit.position() || top.function != hit.site().function() {
        return;
    }
    if hit.site().has(Site::TAIL_CALL) && is_armed(hit.site().callee()) {
        top.flags |= Frame::TAIL_CALLED;
    } else {
        pop(hit, if is_stale(top) { end::DISARMED } else { hit.moment().end as u8 });
        close_tail_callers(hit, hit.moment().end as u8);
    }
}

/// Closes the calls that jumped to the function at this position.
#[inline(always)]
pub fn close_tail_callers(hit: &Hit, end: u8) {
    if top(hit.context()).is_some_and(|top| top.has(Frame::TAIL_CALLED)) {
        hit.context().keep = end.into();
        repeat::<CloseTailCaller, _>(hit.context().depth, hit);
    }
}

#[inline(always)]
fn close_down_to_kept(hit: &Hit) {
    let context = hit.context();
    if context.keep < context.depth {
        repeat::<CloseAbandoned, _>(context.depth - context.keep, hit);
    }
}

#[inline(always)]
fn is_armed(function: u32) -> bool {
    function != 0 && FUNCTIONS.get(function).is_some_and(|function| function.has(Function::ARMED))
}

#[inline(always)]
fn is_stale(frame: &Frame) -> bool {
    FUNCTIONS.get(frame.function).is_some_and(|function| function.epoch.get() != frame.epoch)
}

/// Whether the stack pointer has risen past the frame.
#[inline(always)]
fn is_passed(hit: &Hit, frame: &Frame) -> bool {
    hit.position().wrapping_sub(frame.position).wrapping_sub(1) < SAME_STACK
        || (frame.has(Frame::KERNEL) && !hit.in_kernel())
}

/// The kernel's trampoline starts a page near the top of the address space.
#[inline(always)]
fn is_trampoline(address: u64) -> bool {
    address & 0xffff_c000_0000_0fff == 1 << 46
}

struct FindAbandoned;

impl Step<Hit> for FindAbandoned {
    #[inline(always)]
    fn step(hit: &Hit, round: u32) -> bool {
        let context = hit.context();
        let index = context.depth.wrapping_sub(round + 1);
        let Some(frame) = frame(context, index) else { return false };
        let same_position = frame.position == hit.position();
        let same_function = frame.function == hit.site().function();
        let abandoned = if is_passed(hit, frame) {
            true
        } else if hit.in_kernel() {
            if !(same_position && same_function) {
                return false;
            }
            true
        } else if frame.has(Frame::TRAMPOLINE) && !same_position && !is_stale(frame) {
            return false;
        } else {
            let Some(slot) = hit.read_stack(frame.position) else { return false };
            let intact = slot as u32 == frame.return_address || is_trampoline(slot);
            let jumped_here = frame.has(Frame::TAIL_CALLED | Frame::TRAMPOLINE);
            !intact || (same_position && (!jumped_here || is_stale(frame)))
        };
        if abandoned {
            context.keep = index;
        }
        context.keep.wrapping_sub(index) < CHECKED_FRAMES
    }
}

struct FindInner;

impl Step<Hit> for FindInner {
    #[inline(always)]
    fn step(hit: &Hit, round: u32) -> bool {
        let context = hit.context();
        let index = context.depth.wrapping_sub(round + 1);
        let Some(frame) = frame(context, index) else { return false };
        if frame.position == hit.position() && frame.function == hit.site().function() {
            // A frame that has jumped on ends with its callee, not at exits that the two share.
            if !frame.has(Frame::TAIL_CALLED) {
                context.keep = index + 1;
            }
            return false;
        }
        if is_passed(hit, frame) {
            context.keep = index;
        }
        // Look past frames on other stacks, but not past this call's own callers.
        frame.position.wrapping_sub(hit.position()).wrapping_sub(1) >= SAME_STACK
    }
}

struct CloseAbandoned;

impl Step<Hit> for CloseAbandoned {
    #[inline(always)]
    fn step(hit: &Hit, _: u32) -> bool {
        let Some(frame) = top(hit.context()) else { return false };
        let end = if is_stale(frame) || frame.has(Frame::TAIL_CALLED) && hit.position() == frame.position {
            end::DISARMED
        } else if frame.has(Frame::KERNEL) {
            hit.settings.missed_returns.add(frame.has(Frame::RECORDED).into());
            end::LOST
        } else {
            end::UNWIND
        };
        pop(hit, end);
        true
    }
}

struct CloseTailCaller;

impl Step<Hit> for CloseTailCaller {
    #[inline(always)]
    fn step(hit: &Hit, _: u32) -> bool {
        let context = hit.context();
        let jumped_here =
            top(context).is_some_and(|top| top.has(Frame::TAIL_CALLED) && top.position == hit.position());
        if jumped_here {
            pop(hit, context.keep as u8);
        }
        jumped_here
    }
}

#[inline(never)]
fn pop(hit: &Hit, end: u8) {
    let context = hit.context();
    let Some(frame) = top(context) else { return };
    context.depth -= 1;
    if !frame.has(Frame::RECORDED) {
        return;
    }
    context.recorded_depth = context.recorded_depth.wrapping_sub(1);
    let record = Head {
        time_ns: hit.moment().time_ns,
        context: context.serial,
        tid: hit.moment().tid,
        function: frame.function,
        depth: context.recorded_depth as u16,
        kind: kind::EXIT,
        end,
        probe_ns: context.probe_ns.wrapping_sub(frame.probe_mark),
    };
    context.probe_ns += u64::from(hit.settings.costs.record.get());
    if !emit(hit.program, &record) && end != end::LOST {
        hit.settings.lost.add(1);
    }
}
