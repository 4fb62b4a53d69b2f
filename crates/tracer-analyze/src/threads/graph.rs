//! Who waits for whom. It follows each open wait to its holders, and names the cycle or the thread at the end.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tracer_text::{counted, duration, whole_percent};
use tracer_trace::analyzer::{Analyzer, Finding, Place};
use tracer_trace::coverage::Coverage;
use tracer_trace::model::{Event, Note, Reason, Thread, Values, Wait};

use super::knot;
use super::words::{what, whereabouts, who};

pub const IDS: [&str; 7] = ["deadlock", "held-up", "stopped", "cpu-quota", "busy", "run-queue", "waiting"];

/// A lock that has been waited for this long is an anomaly. `why` looks for a little longer.
const LONG_NS: u64 = 400_000_000;
const JUDGING_INTERVAL_NS: u64 = 100_000_000;
const MAX_THREADS: usize = 1 << 16;
const MAX_FINDINGS: usize = 64;
const MAX_STACKS: usize = 32;
const MAX_CHAIN: usize = 16;

/// What is known of a thread that is alive.
#[derive(Default)]
pub struct ThreadState {
    pub thread: Thread,
    /// The one that it is in.
    pub wait: Option<Wait>,
    /// Its running time and its runnable time, and the time that they are of.
    times_ns: [u64; 3],
    quota_ns: u64,
    /// The stacks that it was seen with, each with the time that it stands for.
    stacks: FxHashMap<Vec<u8>, u64>,
}

impl ThreadState {
    /// That of its wait, or else the one that it has spent most time in.
    pub fn stack(&self) -> Values<'_> {
        let usual = || {
            self.stacks
                .iter()
                .max_by_key(|&(stack, time_ns)| (time_ns, stack))
                .map(|(stack, _)| Values(stack))
        };
        self.wait.as_ref().map(Wait::stack).or_else(usual).unwrap_or_default()
    }

    pub fn running_share(&self) -> f64 {
        self.times_ns[0] as f64 / self.times_ns[2].max(1) as f64
    }

    /// The share of its time in which it ran, or could have.
    pub fn active_share(&self) -> f64 {
        self.running_share() + self.times_ns[1] as f64 / self.times_ns[2].max(1) as f64
    }

    fn add_stack(&mut self, stack: Values, time_ns: u64) {
        if self.stacks.len() < MAX_STACKS || self.stacks.contains_key(stack.0) {
            let sum_ns = self.stacks.entry(stack.0.to_vec()).or_default();
            *sum_ns = sum_ns.saturating_add(time_ns);
        }
    }

    /// `waits for a timer in nap < main`
    fn doing(&self) -> String {
        match &self.wait {
            Some(wait) if wait.is_stopped() => "is stopped by a signal".to_owned(),
            Some(wait) => format!("waits {}{}", what(wait), whereabouts(wait.stack())),
            None => format!("is running{}", whereabouts(self.stack())),
        }
    }

    fn place(&self, now_ns: u64) -> Place {
        let time_ns = self.wait.as_ref().map_or(now_ns, |wait| wait.start_ns);
        Place { time_ns, pid: self.thread.pid, tid: self.thread.tid, context: None }
    }
}

#[derive(Default)]
pub struct WaitGraph {
    threads: BTreeMap<u32, ThreadState>,
    /// The time of the open waits that have not been judged yet.
    stated_ns: Option<u64>,
    judged_ns: u64,
    /// By pattern and by the thread that is to blame. A later one knows more, so it replaces an earlier.
    found: BTreeMap<(&'static str, u32), Finding>,
    /// It also says what is normal.
    describes: bool,
}

impl Analyzer for WaitGraph {
    #[inline]
    fn event(&mut self, event: &Event, _: &Coverage) {
        if matches!(event, Event::Wait(..) | Event::Sample(..) | Event::Note(..)) {
            self.see(event);
        }
    }

    fn findings(&mut self, coverage: &Coverage) -> Vec<Finding> {
        self.conclude(coverage.end_ns())
    }
}

impl WaitGraph {
    /// For `why`: it has something to say of any process.
    pub fn describing() -> Self {
        Self { describes: true, ..Self::default() }
    }

    pub fn threads(&self) -> impl Iterator<Item = &ThreadState> {
        self.threads.values()
    }

    pub fn add(&mut self, thread: &Thread, wait: Option<Wait>) {
        self.state_of(thread).into_iter().for_each(|state| state.wait.clone_from(&wait));
    }

    pub fn see(&mut self, event: &Event) {
        let time_ns = event.time_ns();
        if let Some(stated_ns) = self.stated_ns.take_if(|stated_ns| time_ns > *stated_ns) {
            self.judge(stated_ns);
        }
        match *event {
            Event::Wait(_, wait) if wait.is_open => {
                self.add(&wait.thread, Some(wait.clone()));
                self.stated_ns = Some(time_ns);
            }
            Event::Wait(_, wait) => {
                let is_held =
                    |state: &ThreadState| state.wait.as_ref().is_some_and(|open| !open.held_by.is_empty());
                // Now its whole length is known.
                if self.threads.get(&wait.thread.tid).is_some_and(is_held)
                    && time_ns > self.judged_ns + JUDGING_INTERVAL_NS
                {
                    self.judge(time_ns);
                }
                if let Some(state) = self.state_of(&wait.thread) {
                    state.wait = None;
                    state.quota_ns = state
                        .quota_ns
                        .saturating_add(u64::from(wait.reason == Reason::CpuQuota) * wait.duration_ns);
                    // It stands in only until there is a sample.
                    state.add_stack(wait.stack(), u64::from(wait.reason.is_runnable()));
                }
            }
            Event::Sample(_, sample) => {
                if let Some(state) = self.state_of(&sample.thread) {
                    state.wait = None;
                    state.add_stack(sample.stack(), sample.period_ns);
                }
            }
            Event::Note(_, Note::ThreadTimes(times)) => {
                // If it is blocked, that is said next.
                if let Some(state) =
                    self.state_of(&Thread { pid: times.pid, tid: times.tid, comm: times.name.clone() })
                {
                    (state.wait, state.times_ns) =
                        (None, [times.running_ns, times.runnable_ns, times.elapsed_ns]);
                }
                if let Some(state) = times.is_final.then(|| self.threads.remove(&times.tid)).flatten() {
                    self.keep(quota(&state, time_ns));
                }
            }
            _ => {}
        }
    }

    pub fn conclude(&mut self, now_ns: u64) -> Vec<Finding> {
        if self.describes {
            self.found.clear();
        }
        self.judge(now_ns);
        let starved: Vec<_> = self.threads.values().filter_map(|state| quota(state, now_ns)).collect();
        starved.into_iter().for_each(|finding| self.keep(Some(finding)));
        let mut findings: Vec<_> = std::mem::take(&mut self.found).into_values().collect();
        findings.retain(|finding| self.describes || finding.is_anomaly());
        if self.describes {
            findings.extend(self.describe(now_ns, findings.is_empty()));
        }
        findings.sort_by_key(tracer_trace::analyzer::rank);
        findings
    }

    fn state_of(&mut self, thread: &Thread) -> Option<&mut ThreadState> {
        if self.threads.len() >= MAX_THREADS && !self.threads.contains_key(&thread.tid) {
            return None;
        }
        let state = self.threads.entry(thread.tid).or_default();
        state.thread.clone_from(thread);
        Some(state)
    }

    fn keep(&mut self, finding: Option<Finding>) {
        let Some(finding) = finding else { return };
        let place = finding.place.unwrap_or_default();
        let key = (
            finding.pattern,
            if matches!(finding.pattern, "cpu-quota" | "stopped") { place.pid } else { place.tid },
        );
        let is_wanted = self
            .found
            .get(&key)
            .map_or(self.found.len() < MAX_FINDINGS, |known| known.weight <= finding.weight);
        if is_wanted && (self.describes || finding.is_anomaly()) {
            self.found.insert(key, finding);
        }
    }

    fn waiting(&self) -> impl Iterator<Item = (&ThreadState, &Wait)> {
        self.threads.values().filter_map(|state| Some((state, state.wait.as_ref()?)))
    }

    fn judge(&mut self, now_ns: u64) {
        self.judged_ns = now_ns;
        let mut by_process: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
        self.threads
            .values()
            .for_each(|state| by_process.entry(state.thread.pid).or_default().push(state.thread.tid));
        // Only a lock is a thread's own. Anything else, any thread of the holder could let go of.
        let could_end = |wait: &Wait| -> Vec<u32> {
            let threads_of = |holder: &Thread| {
                by_process.get(&holder.pid).filter(|_| wait.reason != Reason::Lock).cloned()
            };
            wait.held_by.iter().flat_map(|holder| threads_of(holder).unwrap_or(vec![holder.tid])).collect()
        };
        let is_lasting = |wait: &Wait| !wait.has_timeout && now_ns.saturating_sub(wait.start_ns) >= LONG_NS;
        let lasting = self.waiting().filter(|(_, wait)| is_lasting(wait));
        let edges: BTreeMap<u32, Vec<u32>> =
            lasting.map(|(state, wait)| (state.thread.tid, could_end(wait))).collect();
        let (stuck, cycles) = (knot::stuck(&edges), knot::cycles(&edges));

        let mut findings: Vec<Finding> =
            cycles.iter().map(|cycle| self.deadlock(cycle, stuck.len(), now_ns)).collect();
        // Without a cycle, a process is still stuck if each of its threads waits for what only one of them could give.
        for tids in by_process
            .values()
            .filter(|tids| tids.iter().all(|tid| edges.contains_key(tid) && !stuck.contains(tid)))
        {
            findings.extend(self.standstill(tids, now_ns));
        }
        let mut queues: BTreeMap<(Option<u32>, &str), Vec<&ThreadState>> = BTreeMap::new();
        for (state, wait) in self.waiting().filter(|(state, _)| !stuck.contains(&state.thread.tid)) {
            findings.extend(stopped(state, wait, now_ns));
            if let Some(holder) = wait.held_by.first() {
                queues.entry((Some(holder.tid), &wait.object)).or_default().push(state);
            }
        }
        // A queue whose head is itself waited for is told of as a part of the longer chain.
        let is_told = |queue: &[&ThreadState]| {
            let is_held =
                |wait: &Wait| wait.held_by.first().is_some_and(|holder| holder.tid == queue[0].thread.tid);
            !is_contended(queue[0])
                && queue.len() == 1
                && self.waiting().any(|(state, wait)| is_held(wait) && !is_contended(state))
        };
        let queues =
            queues.values().filter(|queue| is_contended(queue[0]) || self.describes).take(MAX_FINDINGS);
        findings
            .extend(queues.filter(|queue| !is_told(queue)).filter_map(|queue| self.held_up(queue, now_ns)));
        findings.into_iter().for_each(|finding| self.keep(Some(finding)));
    }

    fn deadlock(&self, cycle: &[u32], stuck: usize, now_ns: u64) -> Finding {
        let states: Vec<&ThreadState> = cycle.iter().map(|tid| &self.threads[tid]).collect();
        let step = |(place, state): (usize, &&ThreadState)| {
            let holder = if states.len() == 1 {
                "itself".to_owned()
            } else {
                who(&states[(place + 1) % states.len()].thread)
            };
            format!(
                "{} {}, {} {holder}",
                who(&state.thread),
                state.doing(),
                state.wait.as_ref().map_or("", relation)
            )
        };
        let steps: Vec<String> = states.iter().enumerate().take(MAX_CHAIN).map(step).collect();
        let behind = match stuck.saturating_sub(cycle.len()) {
            0 => String::new(),
            count => format!(
                " {} stuck too.",
                counted(count, "more thread") + if count == 1 { " is" } else { " are" }
            ),
        };
        Finding::new("deadlock", 96, format!("Deadlock: {}.{behind}", steps.join("; ")))
            .at(states[0].place(now_ns))
    }

    fn standstill(&self, tids: &[u32], now_ns: u64) -> Option<Finding> {
        let states: Vec<&ThreadState> = tids.iter().map(|tid| &self.threads[tid]).collect();
        let is_private = |wait: &Wait| {
            wait.reason == Reason::Lock
                && (wait.object.starts_with("futex")
                    || wait.held_by.first().is_some_and(|holder| holder.pid == wait.thread.pid))
        };
        states.iter().all(|state| state.wait.as_ref().is_some_and(is_private)).then_some(())?;
        let last = states
            .iter()
            .max_by_key(|state| state.wait.as_ref().map(|wait| (wait.held_by.is_empty(), wait.start_ns)))?;
        let all = if states.len() == 1 {
            "the only thread".to_owned()
        } else {
            format!("each of the {} threads", states.len())
        };
        let summary = format!(
            "Deadlock: {all} of process {} waits for a lock or a condition, with no timeout, so none is left to wake another; {} {}.",
            last.thread.pid,
            who(&last.thread),
            last.doing()
        );
        Some(Finding::new("deadlock", 90, summary).at(last.place(now_ns)))
    }

    /// The threads of a queue wait on one object, with one holder.
    fn held_up(&self, queue: &[&ThreadState], now_ns: u64) -> Option<Finding> {
        let first = queue.iter().min_by_key(|state| state.place(now_ns))?;
        let mut wait = first.wait.as_ref()?;
        let age_ns = now_ns.saturating_sub(wait.start_ns);
        let (subject, verb) = match queue.len() {
            1 => (who(&first.thread), "has"),
            count => (format!("{} and {}", who(&first.thread), counted(count - 1, "other thread")), "have"),
        };
        let at_least = if wait.began_earlier { "at least " } else { "" };
        let mut summary = format!(
            "{subject} {verb} waited {at_least}{} {}{}",
            duration(age_ns),
            what(wait),
            whereabouts(wait.stack())
        );
        let (object, mut seen) = (wait.object.clone(), vec![first.thread.tid]);
        while let Some(holder) =
            wait.held_by.first().filter(|holder| !seen.contains(&holder.tid) && seen.len() < MAX_CHAIN)
        {
            seen.push(holder.tid);
            summary += &format!(", {} {}", relation(wait), who(holder));
            let Some(state) = self.threads.get(&holder.tid) else { break };
            summary += &format!(", which {}", state.doing());
            let Some(next) = &state.wait else { break };
            wait = next;
        }
        let weight = match (is_contended(first), age_ns >= LONG_NS) {
            (true, true) => 80,
            (true, false) => 26,
            (false, is_long) => 12 + 10 * u8::from(is_long),
        };
        Some(
            Finding::new("held-up", weight, format!("{}.", capitalized(&summary)))
                .about(object)
                .at(first.place(now_ns)),
        )
    }

    /// What the threads that nobody holds up are doing.
    fn describe(&self, now_ns: u64, is_alone: bool) -> Vec<Finding> {
        let mut findings = Vec::new();
        let busiest = self
            .threads
            .values()
            .max_by_key(|state| state.times_ns[0])
            .filter(|state| state.running_share() >= 0.2);
        if let Some(state) = busiest {
            let usual = ThreadState { stacks: state.stacks.clone(), ..ThreadState::default() };
            let summary = format!(
                "{} runs {} of the time, mostly{}.",
                who(&state.thread),
                whole_percent(state.running_share()),
                whereabouts(usual.stack())
            );
            findings.push(
                Finding::new("busy", 25, capitalized(&summary.replace(", mostly.", ".")))
                    .at(state.place(now_ns)),
            );
        }
        let runnable = |state: &ThreadState| {
            state.times_ns[1].saturating_sub(state.quota_ns) as f64 / state.times_ns[2].max(1) as f64
        };
        if let Some(state) = self
            .threads
            .values()
            .max_by(|one, other| runnable(one).total_cmp(&runnable(other)))
            .filter(|state| runnable(state) >= 0.3)
        {
            let summary = format!(
                "{} waits for a CPU {} of the time: the CPUs that it may use are busy.",
                who(&state.thread),
                whole_percent(runnable(state))
            );
            findings.push(Finding::new("run-queue", 28, capitalized(&summary)).at(state.place(now_ns)));
        }
        // A wait on one file or one peer tells more than an idle event loop or a timer.
        let interest = |wait: &Wait| match wait.reason {
            Reason::Disk | Reason::PageFault => 3,
            Reason::Socket | Reason::Pipe | Reason::Other => 2,
            _ => u8::from(wait.reason == Reason::Poll && !wait.object.is_empty()),
        };
        let unheld = self.waiting().filter(|(_, wait)| wait.held_by.is_empty());
        if let Some((state, wait)) =
            unheld.max_by_key(|(state, wait)| (interest(wait), std::cmp::Reverse(state.thread.tid)))
            && ((is_alone && findings.is_empty()) || interest(wait) == 3)
        {
            findings.push(
                Finding::new(
                    "waiting",
                    15,
                    format!("{} {}.", capitalized(&who(&state.thread)), state.doing()),
                )
                .at(state.place(now_ns)),
            );
        }
        findings
    }
}

/// Whether it waits for a lock, which should soon be let go of. A pipe, a peer, a child or a thread may well take long.
fn is_contended(state: &ThreadState) -> bool {
    state.wait.as_ref().is_some_and(|wait| relation(wait) == HELD)
}

const HELD: &str = "held by";

/// What a wait's first holder is to it.
fn relation(wait: &Wait) -> &'static str {
    match wait.reason {
        Reason::Lock if wait.object.starts_with("the end") => "that is",
        Reason::Lock | Reason::FileLock => HELD,
        Reason::Child if wait.held_by.len() > 1 => "such as",
        Reason::Child => "that is",
        _ => "whose other end is with",
    }
}

fn stopped(state: &ThreadState, wait: &Wait, now_ns: u64) -> Option<Finding> {
    let is_long = now_ns.saturating_sub(wait.start_ns) >= LONG_NS;
    (wait.is_stopped() && is_long).then(|| {
        let Thread { pid, comm, .. } = &state.thread;
        Finding::new(
            "stopped",
            85,
            format!("Process {pid} ({comm}) is stopped by a signal; `kill -CONT {pid}` lets it go on."),
        )
        .at(state.place(now_ns))
    })
}

fn quota(state: &ThreadState, now_ns: u64) -> Option<Finding> {
    let part = state.quota_ns as f64 / state.times_ns[2].max(state.quota_ns).max(1) as f64;
    (part >= 0.25 && state.quota_ns >= LONG_NS / 4).then(|| {
        let summary = format!(
            "{} waited {} for its cgroup's CPU quota, which is {} of its time.",
            who(&state.thread),
            duration(state.quota_ns),
            whole_percent(part)
        );
        Finding::new("cpu-quota", 75, capitalized(&summary)).at(state.place(now_ns))
    })
}

fn capitalized(text: &str) -> String {
    text.chars().take(1).flat_map(char::to_uppercase).chain(text.chars().skip(1)).collect()
}
