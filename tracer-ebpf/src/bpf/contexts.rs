//! Finds the context that a call nests in.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::maps::HashMap;
use tracer_common::context::{Context, ContextKey, MAX_DEPTH, SEGMENT_LENGTH, SegmentKey};
use tracer_common::tables::Settings;

use super::maps::{CONTEXTS, DRAFT, FRAMES, LEVELS, METER_THREADS, WORKSPACES, blank};
use super::task::Task;

#[inline(always)]
pub fn thread_key() -> ContextKey {
    let ids = bpf_get_current_pid_tgid();
    ContextKey { pid: (ids >> 32) as u32, tid: ids as u32, fiber: 0 }
}

#[inline(always)]
pub fn find(key: &ContextKey) -> Option<&'static mut Context> {
    // SAFETY: map values stay allocated until the program ends, and only the thread that runs a
    // context writes to it, under its `busy` flag.
    CONTEXTS.get_ptr_mut(key).map(|context| unsafe { &mut *context })
}

#[inline(always)]
pub fn find_or_create(settings: &Settings, key: &ContextKey) -> Option<&'static mut Context> {
    find(key).or_else(|| {
        create(settings, key);
        find(key)
    })
}

#[inline(never)]
fn create(settings: &Settings, key: &ContextKey) {
    let Some(blank) = blank::<Context>() else { return };
    // A failure is counted as loss. To log it here would more than double the verifier's work.
    if CONTEXTS.insert(key, blank, BPF_NOEXIST.into()).is_ok()
        && let Some(context) = find(key)
    {
        identify(settings, context, key, Task::current());
    }
}

/// For another thread. It may be running on another CPU, and must never find its context half made.
#[inline(never)]
pub fn create_for(settings: &Settings, key: &ContextKey, task: Task) {
    // SAFETY: only the iterator uses it, which the daemon runs on one thread.
    let Some(draft) = DRAFT.get_ptr_mut(0).map(|draft| unsafe { &mut *draft }) else { return };
    identify(settings, draft, key, task);
    // It may have passed its exit tracepoint meanwhile, and then nothing else would remove the context.
    if CONTEXTS.insert(key, &*draft, BPF_NOEXIST.into()).is_ok() && task.is_exiting(settings) {
        let _ = CONTEXTS.remove(key);
    }
}

#[inline(always)]
fn identify(settings: &Settings, context: &mut Context, key: &ContextKey, task: Task) {
    context.key = *key;
    context.serial = settings.contexts_made.add(1) as u32 + 1;
    context.segment.context = context.serial;
    context.tid = if key.tid == 0 { 0 } else { task.tid(settings) };
    context.pid = if key.pid == 0 { 0 } else { task.pid(settings) };
}

/// A context's entry in another map, made on first use.
#[inline(always)]
pub fn find_or_insert<T>(map: &HashMap<ContextKey, T>, key: &ContextKey) -> Option<&'static mut T> {
    // SAFETY: as in `find`.
    let find = || map.get_ptr_mut(key).map(|value| unsafe { &mut *value });
    find().or_else(|| {
        let _ = map.insert(key, blank::<T>()?, BPF_NOEXIST.into());
        find()
    })
}

/// Makes sure, room allowing, that the context has the segment that holds a place.
#[inline(always)]
pub fn reserve<T: 'static>(map: &HashMap<SegmentKey, T>, context: &mut Context, place: u32) {
    context.segment.index = place / SEGMENT_LENGTH as u32;
    if map.get_ptr(&context.segment).is_none()
        && let Some(blank) = blank::<T>()
    {
        context.segments = context.segments.max(u64::from(context.segment.index) + 1);
        let _ = map.insert(&context.segment, blank, BPF_NOEXIST.into());
    }
}

#[inline(always)]
pub fn remove(key: &ContextKey, context: &mut Context) {
    for index in 0..context.segments.min((MAX_DEPTH / SEGMENT_LENGTH + 1) as u64) {
        context.segment.index = index as u32;
        let _ = (FRAMES.remove(&context.segment), LEVELS.remove(&context.segment));
    }
    let _ = (CONTEXTS.remove(key), WORKSPACES.remove(key), METER_THREADS.remove(key));
}
