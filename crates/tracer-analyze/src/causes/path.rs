//! The critical path: for each thread, what the time until now went to.
//!
//! A thread that another wakes was held up by whatever held that one up, so it takes over the waker's account. That
//! needs one reading, and no list of events.

use rustc_hash::FxHashMap;
use tracer_trace::analyzer::Place;
use tracer_trace::model::{Event, Note, OpenWaits, Reason, Thread, Wait};

use super::ledger::Ledger;
use super::names::{peer_of, steady};
use crate::threads::words::{brief, what};

const MAX_THREADS: usize = 1 << 14;
const MAX_STEPS: usize = 1 << 14;
const MAX_PLACES: usize = 1 << 10;
/// An account keeps this many steps, and drops the shortest.
const ACCOUNT_SIZE: usize = 48;

/// One way in which a program passes time.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Step {
    pub actor: String,
    /// `None` for work, which includes the waits that were too short to record.
    pub reason: Option<Reason>,
    /// The same in two runs.
    pub object: String,
}

/// The longest time that a step took at once.
#[derive(Clone, Default)]
pub struct Example {
    pub words: String,
    pub place: Place,
    length_ns: u64,
}

#[derive(Clone, Default)]
struct Account {
    until_ns: u64,
    /// By the number of the step.
    times_ns: Vec<(usize, u64)>,
}

/// Where one program's work went.
#[derive(Default)]
pub struct Work {
    pub sampled_ns: FxHashMap<String, u64>,
    /// By system call: how often, and for how long in the calls that did not wait long.
    pub calls: FxHashMap<String, (u64, u64)>,
}

#[derive(Default)]
pub struct Paths {
    accounts: FxHashMap<u32, Account>,
    open_waits: OpenWaits,
    /// By process: the thread that last made a thread.
    makers: FxHashMap<u32, u32>,
    numbers: FxHashMap<Step, usize>,
    pub steps: Vec<(Step, Example)>,
    pub work: FxHashMap<String, Work>,
}

impl Paths {
    pub fn see(&mut self, event: &Event, ledger: &Ledger) {
        match *event {
            Event::Exit(call, exit) if call.function.is_syscall() => {
                let (pid, symbol) = (call.context.pid, &call.function.symbol);
                self.open(pid, call.tid, call.start_ns, ledger);
                let Some(work) = self.work_of(pid, ledger).filter(|_| exit.duration_ns < 1_000_000) else {
                    return;
                };
                if !work.calls.contains_key(symbol) && work.calls.len() < MAX_PLACES {
                    work.calls.insert(symbol.clone(), (0, 0));
                }
                work.calls
                    .get_mut(symbol)
                    .into_iter()
                    .for_each(|sums| *sums = (sums.0 + 1, sums.1 + exit.duration_ns));
            }
            Event::Enter(call)
                if call.function.symbol.starts_with("clone") && self.makers.len() < MAX_THREADS =>
            {
                _ = self.makers.insert(call.context.pid, call.tid)
            }
            Event::Sample(_, sample) => {
                if let Some(work) =
                    self.work_of(sample.thread.pid, ledger).filter(|work| work.sampled_ns.len() < MAX_PLACES)
                {
                    let is_unnamed =
                        sample.function().starts_with('?') && !brief(sample.stack(), 1).contains("+0x");
                    let sum_ns = work
                        .sampled_ns
                        .entry(if is_unnamed { brief(sample.stack(), 1) } else { sample.function() })
                        .or_default();
                    *sum_ns = sum_ns.saturating_add(sample.period_ns);
                }
            }
            Event::Wait(_, wait) if self.open_waits.see(wait) => self.wait(wait, ledger),
            // A child, which is younger, must be booked before the parent that waits for it.
            Event::Note(_, Note::Stop { .. }) => {
                self.open_waits.take().rev().for_each(|wait| self.wait(&wait, ledger))
            }
            Event::Note(time_ns, &Note::Fork { pid, tid, child }) => {
                let account = self.advance(pid, tid, time_ns, ledger).clone();
                self.accounts.insert(child, account);
            }
            // Until now its time was that of its old program.
            Event::Note(time_ns, &(Note::Process { pid, .. } | Note::ProcessExit { pid, .. })) => {
                _ = self.advance(pid, pid, time_ns, ledger)
            }
            _ => {}
        }
    }

    /// The time by step of the first process, until its end or `end_ns`.
    pub fn account(&self, ledger: &Ledger, end_ns: u64) -> Vec<(&Step, &Example, u64)> {
        let Some((root, account)) =
            ledger.root().and_then(|root| Some((root, self.accounts.get(&root.pid)?)))
        else {
            return Vec::new();
        };
        let work = self.numbers.get(&Step { actor: root.name.clone(), reason: None, object: String::new() });
        let rest = work
            .filter(|_| root.end.is_none())
            .map(|&number| (number, end_ns.saturating_sub(account.until_ns)));
        let mut account = account.clone();
        rest.into_iter().for_each(|(number, time_ns)| account.add(number, time_ns));
        account
            .times_ns
            .iter()
            .map(|&(number, time_ns)| (&self.steps[number].0, &self.steps[number].1, time_ns))
            .collect()
    }

    fn work_of(&mut self, pid: u32, ledger: &Ledger) -> Option<&mut Work> {
        let name = &ledger.processes.get(&pid)?.name;
        if !self.work.contains_key(name) && self.work.len() < MAX_PLACES {
            self.work.insert(name.clone(), Work::default());
        }
        self.work.get_mut(name)
    }

    /// A new thread begins with the account of the one that made it.
    fn open(&mut self, pid: u32, tid: u32, now_ns: u64, ledger: &Ledger) {
        if self.accounts.contains_key(&tid) {
            return;
        }
        if self.accounts.len() >= MAX_THREADS {
            let mut times: Vec<u64> = self.accounts.values().map(|account| account.until_ns).collect();
            let middle_ns = *times.select_nth_unstable(MAX_THREADS / 2).1;
            self.accounts.retain(|&tid, account| account.until_ns > middle_ns || Some(tid) == ledger.root);
        }
        let maker = self.makers.get(&pid).and_then(|maker| self.accounts.get(maker));
        self.accounts
            .insert(tid, maker.cloned().unwrap_or(Account { until_ns: now_ns, times_ns: Vec::new() }));
    }

    /// Books a thread's time until now as work.
    fn advance(&mut self, pid: u32, tid: u32, now_ns: u64, ledger: &Ledger) -> &mut Account {
        self.book(Thread { pid, tid, comm: String::new() }, now_ns, None, String::new, ledger)
    }

    fn book(
        &mut self,
        Thread { pid, tid, .. }: Thread,
        now_ns: u64,
        wait: Option<(Reason, String)>,
        words: impl FnOnce() -> String,
        ledger: &Ledger,
    ) -> &mut Account {
        self.open(pid, tid, now_ns, ledger);
        let account = self.accounts.entry(tid).or_default();
        let (since_ns, length_ns) = (account.until_ns, now_ns.saturating_sub(account.until_ns));
        account.until_ns = since_ns.max(now_ns);
        let Some(process) = ledger.processes.get(&pid) else { return account };
        let (reason, object) = wait.unzip();
        let step = Step { actor: process.name.clone(), reason, object: object.unwrap_or_default() };
        if self.steps.len() < MAX_STEPS && !self.numbers.contains_key(&step) {
            self.numbers.insert(step.clone(), self.steps.len());
            self.steps.push((step.clone(), Example::default()));
        }
        if let Some(&number) = self.numbers.get(&step) {
            account.add(number, length_ns);
            if length_ns >= self.steps[number].1.length_ns {
                self.steps[number].1 = Example {
                    words: words(),
                    place: Place { time_ns: since_ns, pid, tid, context: None },
                    length_ns,
                };
            }
        }
        account
    }

    fn wait(&mut self, wait: &Wait, ledger: &Ledger) {
        let (Thread { pid, tid, .. }, end_ns) =
            (&wait.thread, wait.start_ns.saturating_add(wait.duration_ns));
        self.advance(*pid, *tid, wait.start_ns, ledger);
        let is_traced = |other: &&Thread| other.tid != *tid && ledger.processes.contains_key(&other.pid);
        if let Some(other) = wait.woken_by.iter().chain(&wait.held_by).find(is_traced) {
            let account = self.advance(other.pid, other.tid, end_ns, ledger).clone();
            self.accounts.insert(*tid, account);
            return;
        }
        let process = ledger.processes.get(pid);
        let awaited = process.and_then(|process| process.awaited.as_ref()).map(|peer| peer.object.as_str());
        let peer = peer_of(&wait.object)
            .or(awaited.filter(|_| wait.reason == Reason::Poll && wait.object.is_empty()));
        let attempt =
            process.and_then(|process| process.attempt.as_deref()).filter(|_| wait.reason == Reason::Sleep);
        let object = match wait.reason {
            Reason::Lock | Reason::Child => String::new(),
            _ => steady(peer.unwrap_or(&wait.object)),
        };
        let words = || {
            let what = peer.map_or_else(|| what(wait), |peer| format!("for {peer}"));
            let after = attempt.map(|attempt| format!(" after {attempt}"));
            let other = wait
                .woken_by
                .as_ref()
                .or(wait.held_by.first())
                .map(|other| format!(", held up by {} (process {})", other.comm, other.pid));
            format!("waiting {what}{}{}", after.unwrap_or_default(), other.unwrap_or_default())
        };
        self.book(wait.thread.clone(), end_ns, Some((wait.reason, object)), words, ledger);
    }
}

impl Account {
    fn add(&mut self, number: usize, time_ns: u64) {
        match self.times_ns.iter_mut().find(|(own, _)| *own == number) {
            Some((_, sum_ns)) => *sum_ns = sum_ns.saturating_add(time_ns),
            None => self.times_ns.push((number, time_ns)),
        }
        if self.times_ns.len() > 2 * ACCOUNT_SIZE {
            self.times_ns.sort_unstable_by_key(|&(_, time_ns)| std::cmp::Reverse(time_ns));
            self.times_ns.truncate(ACCOUNT_SIZE);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// Three processes pass a baton. Whoever has it works, sleeps, and wakes the next, and only that is on the path.
        #[test]
        fn the_path_follows_the_baton(turns in prop::collection::vec((1..3u32, 1..50u64, 1..50u64), 0..12)) {
            let (mut paths, mut ledger) = (Paths::default(), Ledger::default());
            let mut see = |event: Event| (paths.see(&event, &ledger), ledger.see(&event));
            let thread = |index: u32| Thread { pid: index + 1, tid: index + 1, comm: String::new() };
            for pid in 1..=3 {
                see(Event::Note(0, &Note::Process { pid, ns_pid: None, name: (pid - 1).to_string(), command: Vec::new(), exec: true }));
            }
            let (mut holder, mut now_ns, mut idle_since_ns, mut expected) = (0, 0, [0; 3], [[0; 2]; 3]);
            let way_home = Some(turns.iter().map(|turn| 3 - turn.0).sum::<u32>() % 3).filter(|&stride| stride != 0);
            for (stride, work_ns, sleep_ns) in turns.into_iter().chain(way_home.map(|stride| (stride, 1, 1))) {
                let (next, own) = ((holder + stride) % 3, holder as usize);
                let sleep = Wait { thread: thread(holder), start_ns: now_ns + work_ns, duration_ns: sleep_ns, reason: Reason::Sleep, ..Wait::default() };
                now_ns += work_ns + sleep_ns;
                let (start_ns, woken_by) = (idle_since_ns[next as usize], Some(thread(holder)));
                see(Event::Wait(now_ns, &sleep));
                see(Event::Wait(now_ns, &Wait { thread: thread(next), start_ns, duration_ns: now_ns - start_ns, woken_by, ..Wait::default() }));
                (expected[own], idle_since_ns[own], holder) = ([expected[own][0] + work_ns, expected[own][1] + sleep_ns], now_ns, next);
            }
            let mut found = [[0; 2]; 3];
            for (step, _, time_ns) in paths.account(&ledger, now_ns) {
                found[step.actor.parse::<usize>().unwrap()][usize::from(step.reason.is_some())] += time_ns;
            }
            prop_assert_eq!(found, expected);
        }
    }
}
