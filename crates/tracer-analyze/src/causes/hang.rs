//! `hang`: what a run that has not ended is stuck on. A server that waits for work is not stuck.

use tracer_text::duration;
use tracer_trace::analyzer::{Finding, Place};
use tracer_trace::model::{Reason, Wait};

use super::Subject;
use super::process::Process;
use crate::message::often;
use crate::threads::ThreadState;
use crate::threads::words::{what, whereabouts, who};

/// Nothing shorter is a hang.
const LEAST_NS: u64 = 1_000_000_000;
const LEAST_TRIES: u64 = 3;

struct Stuck<'a> {
    run: Subject<'a>,
    process: &'a Process,
    threads: Vec<&'a ThreadState>,
    now_ns: u64,
}

/// `signs` are the findings so far. One about locks has said it already.
pub fn find(run: Subject, signs: &[Finding]) -> Option<Finding> {
    let ledger = &run.history.ledger;
    let is_said =
        |sign: &Finding| sign.is_anomaly() && ["deadlock", "held-up", "stopped"].contains(&sign.pattern);
    if signs.iter().any(is_said) || !run.coverage.reaches_end() {
        return None;
    }
    let mut threads: Vec<&ThreadState> = run.graph.threads().collect();
    threads.sort_by_key(|state| state.thread.pid);
    let of_process = |threads: &[&'_ ThreadState]| {
        let process = ledger.processes.get(&threads[0].thread.pid).filter(|process| process.end.is_none())?;
        let stuck = Stuck { run, process, threads: threads.to_vec(), now_ns: run.coverage.end_ns() };
        let (weight, words, object, place) = stuck.reasons().max_by_key(|reason| reason.0)?;
        let starter = ledger
            .starter_of(process)
            .map(|starter| format!(", started by {},", starter.name))
            .unwrap_or_default();
        Some(
            Finding::new("hang", weight, format!("{}{starter} {words}.", process.who()))
                .about(object)
                .at(place),
        )
    };
    // Of two that weigh the same, the younger process is the further down the chain.
    let found = threads.chunk_by(|one, other| one.thread.pid == other.thread.pid).filter_map(of_process);
    found.max_by_key(|finding| (finding.weight, finding.place.map(|place| place.pid)))
}

/// Its weight, the words after the process's name, its object, and its place.
type Reading = (u8, String, String, Place);

impl Stuck<'_> {
    fn reasons(&self) -> impl Iterator<Item = Reading> {
        let waits = self.threads.iter().filter_map(|state| self.blocked(state.wait.as_ref()?));
        waits.chain(self.unanswered()).chain(self.retrying()).chain(self.spinning())
    }

    fn age_ns(&self, since_ns: u64) -> Option<u64> {
        Some(self.now_ns.saturating_sub(since_ns)).filter(|&age_ns| age_ns >= LEAST_NS)
    }

    /// A command that the trace saw start is meant to end, unless it serves others.
    fn is_job(&self) -> bool {
        // What a command leaves running when it ends is a daemon.
        self.process.is_launched && !self.process.is_server && self.run.history.ledger.ending().is_none()
    }

    fn holder(&self, wait: &Wait) -> String {
        let Some(holder) = wait.held_by.first().filter(|holder| holder.pid != self.process.pid) else {
            return String::new();
        };
        let state = self.run.graph.threads().find(|state| state.thread.tid == holder.tid);
        let doing =
            state.and_then(|state| state.wait.as_ref()).map(|own| format!(", which waits {}", what(own)));
        format!(", whose other end is with {}{}", who(holder), doing.unwrap_or_default())
    }

    fn blocked(&self, wait: &Wait) -> Option<Reading> {
        let age_ns = self.age_ns(wait.start_ns)?;
        let is_quiet_job = self.is_job() && self.age_ns(self.process.active_ns).is_some();
        let is_own_pipe = self.threads.len() > 1
            && !wait.held_by.is_empty()
            && wait.held_by.iter().all(|holder| holder.pid == self.process.pid);
        let is_traced = wait
            .held_by
            .first()
            .is_some_and(|holder| self.run.history.ledger.processes.contains_key(&holder.pid));
        let weight = match wait.reason {
            Reason::FileLock | Reason::Disk | Reason::PageFault => 84,
            _ if wait.syscall.starts_with("open") || wait.syscall == "connect" => 84,
            Reason::Pipe | Reason::Socket if wait.is_writing() => 80,
            _ if !is_quiet_job => return None,
            _ if is_traced
                && self
                    .run
                    .history
                    .ledger
                    .processes
                    .values()
                    .any(|own| self.age_ns(own.active_ns).is_none()) =>
            {
                return None;
            }
            // The process at the other end may have more to tell.
            Reason::Pipe | Reason::Socket | Reason::Other | Reason::Poll
                if !wait.object.is_empty() && !is_own_pipe =>
            {
                if is_traced {
                    50
                } else {
                    76
                }
            }
            Reason::Child => return None,
            _ if wait.thread.tid == self.process.pid => 40,
            _ => return None,
        };
        let cause = match &self.process.input {
            Some(input) if weight == 40 => format!(", since it read {}", input.object),
            _ => self.holder(wait),
        };
        let words =
            format!("has waited {} {}{}{cause}", duration(age_ns), what(wait), whereabouts(wait.stack()));
        Some((
            weight,
            words,
            wait.object.clone(),
            Place { time_ns: wait.start_ns, pid: wait.thread.pid, tid: wait.thread.tid, context: None },
        ))
    }

    /// An event loop waits on all its descriptors at once, so it is the last request that tells which one matters.
    fn unanswered(&self) -> Option<Reading> {
        let peer = self.process.awaited.as_ref()?;
        let age_ns = self.age_ns(peer.place.time_ns)?;
        let wait = self
            .threads
            .iter()
            .filter_map(|state| state.wait.as_ref())
            .find(|wait| wait.object.contains(&peer.object));
        // A server may send logs and metrics that are never answered.
        let is_open = self.process.connections.values().any(|own| *own == peer.object);
        (wait.is_some() || (self.is_job() && is_open)).then(|| {
            let words = format!(
                "has had no reply from {} for {}{}",
                peer.object,
                duration(age_ns),
                wait.map(|wait| self.holder(wait)).unwrap_or_default()
            );
            (86, words, peer.object.clone(), peer.place)
        })
    }

    fn retrying(&self) -> Option<Reading> {
        let ledger = &self.run.history.ledger;
        // A script's tries are made by its children.
        let family = ledger.processes.values().filter(|own| {
            own.pid == self.process.pid || (own.parent == Some(self.process.pid) && own.has_failed())
        });
        let failures: Vec<_> = family
            .flat_map(|own| &own.failures)
            .filter(|failure| failure.gravity >= 50 || self.is_job())
            .collect();
        let recent =
            failures.iter().filter(|failure| self.now_ns.saturating_sub(failure.last.time_ns) < 2 * LEAST_NS);
        let mut recent: Vec<_> = recent.collect();
        recent.sort_by_key(|failure| std::cmp::Reverse((failure.gravity, failure.last)));
        recent.into_iter().take(64).find_map(|last| {
            let alike = || failures.iter().filter(|own| own.object == last.object && own.code == last.code);
            let (count, first) =
                (alike().map(|own| own.count).sum::<u64>(), alike().map(|own| own.first).min()?);
            let is_lasting =
                count >= LEAST_TRIES && last.last.time_ns.saturating_sub(first.time_ns) >= LEAST_NS;
            // A program that is at work misses files all the time.
            let is_idle = last.gravity >= 50 || self.threads.iter().all(|state| state.active_share() < 0.3);
            (is_lasting && is_idle).then(|| {
                let words = format!(
                    "keeps trying: {} {} in {}",
                    last.words(),
                    often(count),
                    duration(last.last.time_ns - first.time_ns)
                );
                (if last.gravity >= 50 { 85 } else { 70 }, words, last.object.clone(), first)
            })
        })
    }

    fn spinning(&self) -> Option<Reading> {
        let age_ns = self.age_ns(self.process.active_ns)?;
        let state = self.threads.iter().find(|state| state.wait.is_none() && state.active_share() >= 0.7)?;
        let input = self.process.input.as_ref();
        let since = input.map(|input| format!(", since it read {}", input.object)).unwrap_or_default();
        let words = format!(
            "has computed for {} with no input or output{}{since}",
            duration(age_ns),
            whereabouts(state.stack())
        );
        let place = Place {
            time_ns: self.process.active_ns,
            pid: self.process.pid,
            tid: state.thread.tid,
            context: None,
        };
        Some((60, words, self.process.name.clone(), place))
    }
}
