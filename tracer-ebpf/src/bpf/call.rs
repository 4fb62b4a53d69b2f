//! The beginning of a call: filter, count, sample, record.

use tracer_common::context::{Frame, MAX_DEPTH};
use tracer_common::record::{Head, Lifecycle, end, kind};
use tracer_common::sample::Rate;
use tracer_common::site::{Ending, Site};
use tracer_common::tables::Function;

use super::emit::{describe, emit};
use super::helpers::{current_task, random};
use super::hit::{Hit, is_wanted};
use super::stack;

#[inline(always)]
pub fn count_and_sample(function: &Function) -> bool {
    Rate(function.rate.get()).takes(function.calls.add(1), random)
}

/// How many events a recorded call makes.
#[inline(always)]
pub fn events_of(function: &Function, site: Site) -> u64 {
    if site.ends_by(Ending::Unseen) || function.has(Function::POINTS) { 1 } else { 2 }
}

#[inline(always)]
pub fn enter(hit: &Hit) {
    stack::close_abandoned(hit);
    if continues_open_call(hit) {
        return;
    }
    // The daemon disarms and then moves the epoch on, so a call that finds it armed has the epoch from before.
    let epoch = hit.function.epoch.get();
    if is_wanted(hit.settings, hit.function, hit.site()) && begin(hit, epoch) {
        hit.context().moment.is_framed = 1;
    } else {
        stack::close_tail_callers(hit, end::TAIL_CALL);
    }
}

/// A jump back to the function's start, or a step into its `.part` clone, is no new call.
#[inline(always)]
fn continues_open_call(hit: &Hit) -> bool {
    if !hit.function.has(Function::REENTERS) {
        return false;
    }
    let Some(top) = stack::top(hit.context()) else { return false };
    let has_jumped = top.has(Frame::TAIL_CALLED) && top.position == hit.position();
    let has_called_part =
        hit.site().has(Site::PART) && !top.has(Frame::IN_PART) && top.position != hit.position();
    if top.function != hit.site().function() || !(has_jumped || has_called_part) {
        return false;
    }
    top.flags = (top.flags & !(Frame::TAIL_CALLED | Frame::IN_PART))
        | (u32::from(hit.site().has(Site::PART)) * Frame::IN_PART);
    true
}

#[inline(never)]
fn begin(hit: &Hit, epoch: u32) -> bool {
    let (context, function) = (hit.context(), hit.function);
    let sampled = count_and_sample(function);
    let is_point = events_of(function, hit.site()) == 1;
    let depth = context.depth as usize;
    if depth >= MAX_DEPTH && !is_point {
        hit.settings.too_deep.add(sampled.into());
        return false;
    }
    let probe_mark = context.probe_ns;
    let recorded = sampled && record_entry(hit, is_point) && !is_point;
    if hit.site().ends_by(Ending::Unseen) || !(recorded || function.has(Function::REENTERS)) {
        return false;
    }
    let Some(frame) = stack::frame(context, depth as u32) else { return false };
    let by_trampoline = hit.site().ends_by(Ending::Trampoline);
    frame.position = hit.position();
    frame.start_ns = hit.moment().time_ns;
    frame.probe_mark = probe_mark;
    frame.function = hit.site().function();
    frame.epoch = epoch;
    frame.flags = (u32::from(recorded) * Frame::RECORDED)
        | (u32::from(by_trampoline) * Frame::TRAMPOLINE)
        | (u32::from(hit.in_kernel()) * Frame::KERNEL)
        | (u32::from(hit.site().has(Site::PART)) * Frame::IN_PART);
    frame.return_address = if by_trampoline { 0 } else { hit.read_stack(hit.position()).unwrap_or(0) as u32 };
    context.depth += 1;
    context.recorded_depth += u32::from(recorded);
    true
}

/// If the entry is lost then so is the exit, which would have nothing to match.
#[inline(always)]
fn record_entry(hit: &Hit, is_point: bool) -> bool {
    let context = hit.context();
    if context.announced == 0 {
        context.announced = announce(hit).into();
    }
    let record = Head {
        time_ns: hit.moment().time_ns,
        context: context.serial,
        tid: hit.moment().tid,
        function: hit.site().function(),
        depth: context.recorded_depth as u16,
        kind: if is_point { kind::POINT } else { kind::ENTER },
        end: 0,
        probe_ns: 0,
    };
    context.probe_ns += u64::from(hit.settings.costs.record.get());
    let written = context.announced != 0 && emit(hit.program, &record);
    if !written {
        hit.settings.lost.add(if is_point { 1 } else { 2 });
    }
    written
}

#[inline(never)]
fn announce(hit: &Hit) -> bool {
    let mut record = Lifecycle { key: hit.context().key, ..Lifecycle::default() };
    describe(hit.settings, current_task(), &mut record);
    record.head.time_ns = hit.moment().time_ns;
    record.head.kind = kind::CONTEXT;
    record.head.context = hit.context().serial;
    emit(hit.program, &record)
}
