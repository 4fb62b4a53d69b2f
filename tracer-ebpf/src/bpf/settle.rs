//! Writes the exits of the frames that have been closed. It is the one place that does, so the verifier checks it once.

use tracer_common::context::Frame;
use tracer_common::looping::{Step, repeat};
use tracer_common::record::{Head, end};

use super::emit::emit;
use super::hit::Hit;
use super::{capture, meter, stack};

#[inline(always)]
pub fn settle(hit: &Hit) {
    let context = hit.context();
    if context.closed_depth > context.depth {
        repeat::<Settle, _>(context.closed_depth - context.depth, hit);
    }
    hit.context().closed_depth = 0;
}

struct Settle;

impl Step<Hit> for Settle {
    #[inline(always)]
    fn step(hit: &Hit, _: u32) -> bool {
        let context = hit.context();
        context.closed_depth = context.closed_depth.wrapping_sub(1);
        let Some(frame) = stack::frame(context, context.closed_depth) else { return false };
        // From here on the mark is what the probes inside the call have cost.
        frame.probe_mark = context.probe_ns.wrapping_sub(frame.probe_mark);
        let duration_ns =
            context.moment.time_ns.wrapping_sub(frame.start_ns).saturating_sub(frame.probe_mark);
        // As a reader works it out.
        let duration_ns = duration_ns.max(context.recorded_ns.wrapping_sub(frame.recorded_mark));
        if frame.has(Frame::FIRED) {
            meter::leave(hit, context.closed_depth, frame.end < end::DISARMED, duration_ns);
        }
        let is_done = hit.is_rich() && frame.has(Frame::CAPTURES) && {
            let kept_start = stack::kept_end(context, context.closed_depth);
            capture::leave(hit, frame, kept_start.into(), duration_ns)
        };
        if !frame.has(Frame::RECORDED) {
            return true;
        }
        if !is_done {
            write_exit(hit, frame);
        }
        context.recorded_depth = context.recorded_depth.wrapping_sub(1);
        context.recorded_ns = frame.recorded_mark.wrapping_add(duration_ns);
        true
    }
}

#[inline(never)]
fn write_exit(hit: &Hit, frame: &Frame) {
    let mut record = Head::default();
    hit.fill_exit(&mut record, frame);
    hit.charge_record();
    if !emit(hit.program, &record) {
        hit.lose_exit(frame);
    }
}
