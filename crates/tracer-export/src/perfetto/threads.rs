//! A track of waits and samples for each thread, and an arrow from whoever ended a wait.

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_trace::model::{OpenWaits, Sample, Thread, Value, Wait};

use super::annotations::{annotation, stack_annotation};
use super::proto::{self, ProcessDescriptor, TrackEvent};
use super::{Perfetto, event};
use crate::values::clean;

#[derive(Default)]
pub struct ThreadTracks {
    /// By thread: its track, and the end of its last wait.
    tracks: FxHashMap<u32, (u64, u64)>,
    open: OpenWaits,
}

impl Perfetto {
    pub(super) fn add_wait(&mut self, wait: &Wait) -> Result<()> {
        if !self.run.threads.open.see(wait) {
            return Ok(());
        }
        self.draw_wait(wait, wait.start_ns.saturating_add(wait.duration_ns))
    }

    pub(super) fn add_open_waits(&mut self) -> Result<()> {
        self.run.threads.open.take().try_for_each(|wait| self.draw_wait(&wait, self.run.end_ns))
    }

    pub(super) fn add_sample(&mut self, time_ns: u64, sample: &Sample) -> Result<()> {
        let instant = event(proto::TYPE_INSTANT, self.thread_track(&sample.thread)?.0);
        let (name, debug_annotations) =
            (Some(clean(&sample.function()).into_owned()), Vec::from_iter(stack_annotation(sample.stack())));
        self.packets.event(time_ns, TrackEvent { name, debug_annotations, ..instant })
    }

    fn draw_wait(&mut self, wait: &Wait, end_ns: u64) -> Result<()> {
        let (uuid, last_ns) = self.thread_track(&wait.thread)?;
        let (start_ns, end_ns) = (wait.start_ns.max(last_ns), end_ns.max(wait.start_ns).max(last_ns));
        self.run.threads.tracks.insert(wait.thread.tid, (uuid, end_ns));
        let holders: Vec<String> =
            wait.held_by.iter().map(|holder| format!("{} {}", holder.comm, holder.tid)).collect();
        let texts = [("object", &wait.object), ("syscall", &wait.syscall), ("held_by", &holders.join(", "))];
        let known = texts
            .into_iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(name, text)| annotation(name, Value::Named(0, text)));
        let open = wait.is_open.then(|| annotation("outcome", Value::Named(0, "open")));
        let debug_annotations = known.chain(open).chain(stack_annotation(wait.stack())).collect();
        let name = Some(format!(
            "{}: {}",
            if wait.reason.is_runnable() { "runnable" } else { "blocked" },
            wait.reason.name()
        ));
        self.packets.event(
            start_ns,
            TrackEvent { name, debug_annotations, ..event(proto::TYPE_SLICE_BEGIN, uuid) },
        )?;
        self.packets.event(end_ns, event(proto::TYPE_SLICE_END, uuid))?;
        let Some(waker) = &wait.woken_by else { return Ok(()) };
        let (flow_id, waker_uuid) = (Some(self.packets.new_id()), self.thread_track(waker)?.0);
        let name = Some(clean(&format!("wakes {} {}", wait.thread.comm, wait.thread.tid)).into_owned());
        self.packets.event(end_ns, TrackEvent { name, flow_id, ..event(proto::TYPE_INSTANT, waker_uuid) })?;
        let woken = TrackEvent {
            name: Some("woken".to_owned()),
            terminating_flow_id: flow_id,
            ..event(proto::TYPE_INSTANT, uuid)
        };
        self.packets.event(end_ns, woken)
    }

    fn thread_track(&mut self, Thread { pid, tid, comm }: &Thread) -> Result<(u64, u64)> {
        if let Some(&known) = self.run.threads.tracks.get(tid) {
            return Ok(known);
        }
        let parent_uuid = match self.processes.get(pid) {
            Some(&uuid) => uuid,
            None => self.describe_process(ProcessDescriptor {
                pid: *pid,
                process_name: clean(comm).into_owned(),
                ..Default::default()
            })?,
        };
        let uuid = self.new_track(clean(&format!("{comm} {tid}: state")).into_owned(), parent_uuid, false)?;
        Ok(*self.run.threads.tracks.entry(*tid).or_insert((uuid, 0)))
    }
}
