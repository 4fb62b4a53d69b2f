//! Looks at the threads that are blocked now. Nothing else would tell of a wait that never ends.

use std::collections::HashSet;
use std::time::Instant;

use rustc_hash::FxHashMap;
use tracer_common::system::{MAX_PATH, Schedule, ThreadRecord, about};
use tracer_symbols::processes::holders::Holders;
use tracer_trace::model::{Event, Note, Thread, Wait};

use super::holding::{Process, add_holders};
use super::parked::Looks;
use super::reason::Blocked;
use super::record::{registers_of, thread_of, times_of};
use crate::clock::UsualTime;
use crate::pipeline::Pipeline;
use crate::syscall::object::Object;

/// A wait is stated by itself once it has lasted this long, and looked for about as often.
const LONG_WAIT_NS: u64 = 500_000_000;
/// The pause after a look is at least this many times as long as a look takes.
const PAUSE_RATIO: u64 = 200;
const MAX_OUTSIDERS: usize = 64;

/// A thread outside the scope, with its wait unless it is running. These go in no trace.
pub type Outsider = (Thread, Option<Wait>);

#[derive(Default)]
pub struct Pictures {
    pub is_on: bool,
    /// The waits that the trace has as open: by thread, how often that had left the CPU.
    stated: FxHashMap<u32, u64>,
    next_ns: u64,
    look_time: UsualTime,
    pub(super) looks: Looks,
}

impl Pipeline {
    /// States every thread's sums, and the wait of each that is blocked. Returns the processes that hold those up.
    pub(in crate::pipeline) fn take_picture(&mut self, now_ns: u64) -> Vec<u32> {
        self.pictures.stated.clear();
        self.state_parked_goroutines(now_ns, true);
        self.state_waits(now_ns, true)
    }

    /// States the waits that have become long since the last look.
    pub(in crate::pipeline) fn state_long_waits(&mut self, now_ns: u64) {
        self.state_parked_goroutines(now_ns, false);
        if now_ns >= self.pictures.next_ns {
            let began = Instant::now();
            self.state_waits(now_ns, false);
            let look_ns = self.pictures.look_time.after(began.elapsed()).as_nanos() as u64;
            self.pictures.next_ns = now_ns + LONG_WAIT_NS.max(PAUSE_RATIO * look_ns);
        }
    }

    /// Follows the holders out of the scope, as far as they lead.
    pub(in crate::pipeline) fn look_outside(&mut self, now_ns: u64, mut pids: Vec<u32>) -> Vec<Outsider> {
        let (mut seen, holders) =
            (HashSet::<u32>::from_iter(self.source.pids_in_scope()), Holders::default());
        let (mut outsiders, most) = (Vec::new(), seen.len() + MAX_OUTSIDERS);
        seen.insert(std::process::id());
        while let Some(pid) = pids.pop() {
            if seen.len() > most || !seen.insert(pid) {
                continue;
            }
            let threads = self.source.look_at(pid, false);
            let process = Process::of(pid, &threads);
            for record in &threads {
                let wait =
                    (record.schedule.state != 0).then(|| self.open_wait(now_ns, record, &process, &holders));
                pids.extend(wait.iter().flat_map(|wait| &wait.held_by).map(|holder| holder.pid));
                outsiders.push((thread_of(&record.thread), wait));
            }
        }
        outsiders
    }

    fn state_waits(&mut self, now_ns: u64, is_whole: bool) -> Vec<u32> {
        let (holders, mut holding, mut stated) = (Holders::default(), Vec::new(), FxHashMap::default());
        for pid in if self.pictures.is_on { self.source.pids_in_scope() } else { Vec::new() } {
            let threads = self.source.look_at(pid, true);
            let process = std::cell::LazyCell::new(|| Process::of(pid, &threads));
            if is_whole {
                self.assembler.introduce(now_ns, pid, &mut self.output);
            }
            for record @ ThreadRecord { head, schedule, .. } in &threads {
                if is_whole {
                    self.note(now_ns, &Note::ThreadTimes(times_of(record, self.watched_ns)));
                }
                let is_stated = self.pictures.stated.get(&head.tid) == Some(&schedule.switches);
                let is_long = head.time_ns.saturating_sub(schedule.since_ns) >= LONG_WAIT_NS;
                if schedule.state == 0 || !(is_whole || is_long) {
                    continue;
                }
                // One that is stated while it is young is stated again, since its holders may have changed.
                stated.extend(is_long.then_some((head.tid, schedule.switches)));
                if !is_stated {
                    let wait = self.open_wait(now_ns, record, &process, &holders);
                    holding.extend(wait.held_by.iter().map(|holder| holder.pid));
                    self.add_event(&Event::Wait(now_ns, &wait));
                }
            }
        }
        self.pictures.stated = stated;
        holding
    }

    fn open_wait(
        &mut self,
        now_ns: u64,
        record: &ThreadRecord,
        process: &Process,
        holders: &Holders,
    ) -> Wait {
        let mut blocked = Blocked::new(record);
        if let Some((kind @ (about::PATH | about::PATH_AT), index)) = blocked.about() {
            let start = blocked.argument(index + u8::from(kind == about::PATH_AT));
            let bytes = (start..)
                .map_while(|address| process.read(address).map(|[byte]| byte).filter(|&byte| byte != 0));
            blocked.object = Object::parse(&bytes.take(MAX_PATH).collect::<Vec<u8>>());
        }
        let ((reason, object), since_ns) = (blocked.explain(), record.schedule.since_ns);
        let mut wait = Wait {
            thread: thread_of(&record.thread),
            start_ns: (since_ns + self.clock_offset_ns).min(now_ns),
            duration_ns: record.head.time_ns.saturating_sub(since_ns),
            reason,
            syscall: blocked.syscall().to_owned(),
            object,
            is_open: true,
            began_earlier: record.schedule.has(Schedule::BEGAN_EARLIER),
            has_timeout: blocked.has_timeout(),
            ..Wait::default()
        };
        let stacks = &mut self.assembler.valuer.stacks;
        stacks.put_thread(
            (wait.thread.pid, now_ns),
            registers_of(record),
            &mut process.words(),
            &mut wait.frames,
        );
        add_holders(&mut wait, &blocked, process, holders);
        wait
    }
}
