//! Sums of threads' times, of waits and of samples, for the report.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Serialize;
use tracer_trace::model::{Event, Note, OpenWaits, Reason, ThreadTimes, Wait};

use super::words::brief;

/// Further waits and functions are counted together, and further threads are left out.
const MAX_ROWS: usize = 10_000;
const OTHERS: &str = "(others)";

#[derive(Clone, Default, Serialize)]
pub struct ThreadRow {
    pub pid: u32,
    pub tid: u32,
    pub name: String,
    pub elapsed_ns: u64,
    pub running_ns: u64,
    pub runnable_ns: u64,
    pub blocked_ns: u64,
}

/// The waits for one reason, on one object, from one place.
#[derive(Clone, Default, Serialize)]
pub struct WaitRow {
    pub reason: Reason,
    pub object: String,
    /// The innermost functions that tell something.
    pub place: String,
    pub waits: u64,
    /// How many of them had not ended.
    pub open: u64,
    pub total_ns: u64,
    pub max_ns: u64,
}

#[derive(Clone, Default, Serialize)]
pub struct SampleRow {
    pub name: String,
    pub samples: u64,
    /// The time that they stand for.
    pub self_ns: u64,
}

#[derive(Default)]
pub struct Summary {
    /// By thread and name: the final sums, and the last of the others.
    threads: FxHashMap<(u32, String), (ThreadRow, Option<ThreadTimes>)>,
    waits: FxHashMap<(Reason, String, String), WaitRow>,
    open: OpenWaits,
    samples: FxHashMap<String, SampleRow>,
    /// By thread: the name under which its sums are not final yet.
    names: FxHashMap<u32, String>,
}

impl ThreadRow {
    pub fn add(&mut self, [elapsed_ns, running_ns, runnable_ns, blocked_ns]: [u64; 4]) {
        self.elapsed_ns = self.elapsed_ns.saturating_add(elapsed_ns);
        self.running_ns = self.running_ns.saturating_add(running_ns);
        self.runnable_ns = self.runnable_ns.saturating_add(runnable_ns);
        self.blocked_ns = self.blocked_ns.saturating_add(blocked_ns);
    }

    fn add_times(&mut self, times: &ThreadTimes) {
        (self.pid, self.tid) = (times.pid, times.tid);
        self.name.clone_from(&times.name);
        self.add([times.elapsed_ns, times.running_ns, times.runnable_ns, times.blocked_ns]);
    }
}

impl Summary {
    #[inline]
    pub fn see(&mut self, event: &Event) {
        match event {
            Event::Wait(_, wait) if self.open.see(wait) => self.add_wait(wait),
            Event::Sample(_, sample) => {
                let name = Some(sample.function())
                    .filter(|name| self.samples.len() < MAX_ROWS || self.samples.contains_key(name));
                let row = self.samples.entry(name.unwrap_or_else(|| OTHERS.to_owned())).or_default();
                (row.samples, row.self_ns) = (row.samples + 1, row.self_ns.saturating_add(sample.period_ns));
            }
            Event::Note(_, Note::ThreadTimes(times)) if self.threads.len() < 10 * MAX_ROWS => {
                self.add_times(times)
            }
            _ => {}
        }
    }

    /// Each list has the most time first.
    pub fn finish(mut self) -> (Vec<ThreadRow>, Vec<WaitRow>, Vec<SampleRow>) {
        self.open.take().for_each(|wait| self.add_wait(&wait));
        let with_last = |(mut row, last): (ThreadRow, Option<ThreadTimes>)| {
            last.iter().for_each(|times| row.add_times(times));
            row
        };
        let mut threads: Vec<_> =
            self.threads.into_values().map(with_last).filter(|row| row.tid != 0).collect();
        let mut waits: Vec<_> = self
            .waits
            .into_iter()
            .map(|((reason, object, place), row)| WaitRow { reason, object, place, ..row })
            .collect();
        let mut samples: Vec<_> =
            self.samples.into_iter().map(|(name, row)| SampleRow { name, ..row }).collect();
        threads.sort_by_key(|row| (Reverse(row.running_ns), row.tid));
        waits.sort_by_cached_key(|row| (Reverse(row.total_ns), row.object.clone()));
        samples.sort_by_cached_key(|row| (Reverse(row.self_ns), row.name.clone()));
        (threads, waits, samples)
    }

    fn add_times(&mut self, times: &ThreadTimes) {
        // The sums are running totals, so these replace the last, even if the thread has been renamed since.
        let earlier = self.names.remove(&times.tid).and_then(|name| self.threads.get_mut(&(times.tid, name)));
        earlier.into_iter().for_each(|(_, last)| *last = None);
        let (row, last) = self.threads.entry((times.tid, times.name.clone())).or_default();
        if times.is_final {
            row.add_times(times);
        } else {
            *last = Some(times.clone());
            self.names.insert(times.tid, times.name.clone());
        }
    }

    fn add_wait(&mut self, wait: &Wait) {
        // Where a thread was preempted says nothing of why it had to wait.
        let place = if wait.reason.is_runnable() { String::new() } else { brief(wait.stack(), 2) };
        let mut key = (wait.reason, wait.object.clone(), place);
        if self.waits.len() >= MAX_ROWS && !self.waits.contains_key(&key) {
            key = (wait.reason, OTHERS.to_owned(), String::new());
        }
        let row = self.waits.entry(key).or_default();
        (row.waits, row.open) = (row.waits + 1, row.open + u64::from(wait.is_open));
        (row.total_ns, row.max_ns) =
            (row.total_ns.saturating_add(wait.duration_ns), row.max_ns.max(wait.duration_ns));
    }
}
