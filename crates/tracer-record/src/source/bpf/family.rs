//! Follows the process of `--pid` or of a command, and its descendants.
//!
//! The kernel half decides who belongs, at the moment of each fork. Probes are placed process by process, so that nobody
//! else takes their traps, and that happens here, a moment later. Whatever may have run meanwhile is a gap.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use tracer_common::lifecycle::Notice;
use tracer_common::record::kind;
use tracer_symbols::processes::{Children, Mapping, Scope, proc};
use tracer_text::warn;

use super::arming::Arming;
use super::{Attach, Target};
use crate::clock::{UsualTime, monotonic_ns};
use crate::os::has_ended;
use crate::plan::Plan;
use crate::source::Gap;

/// Placing probes holds up forks and page faults, so in a storm of forks it may take only this share of the time, or the
/// overhead budget's. Up to `MAX_CREDIT` is saved for bursts.
const UNBUDGETED_SHARE: f64 = 0.25;
const MAX_CREDIT: Duration = Duration::from_secs(2);
/// A process that has been without probes for longer may have run, and left, any program.
const BRIEF_NS: u64 = 10_000_000;
/// The first thread can also be the first to go in an exit or an `exec`. Those are over by this time.
const LEADERLESS_NS: u64 = 500_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Waiting,
    /// A perf link would fire for its parent's threads too, until it has memory of its own.
    WaitingForExec,
    /// At this time it had lost its first thread. If that lasts, every process will take the traps.
    Leaderless(u64),
    /// Its links go by this thread.
    Armed(u32),
    Refused,
}

struct Member {
    state: State,
    /// Unless it is armed: since when it has been without probes.
    since_ns: u64,
    /// Of one that has not been armed yet.
    parent: Option<u32>,
}

pub struct Family {
    /// `None` in a scope of another kind.
    children: Option<Children>,
    members: BTreeMap<u32, Member>,
    /// The time that arming may still take, as of an instant.
    credit: (f64, Instant),
    pub overhead: Option<f64>,
    listed_ns: u64,
    /// A child that has no probes may hold its parent's breakpoints.
    has_stray_breakpoints: bool,
    /// Clearing those costs as much as arming, so a process that forks all the time gets it only now and then.
    next_clearing: Instant,
    clearing_time: UsualTime,
    /// How many processes have a gap.
    pub late: usize,
    has_warned: bool,
}

impl Family {
    pub fn new(scope: &Scope) -> Self {
        Self {
            children: if let Scope::Process { children, .. } = scope { Some(*children) } else { None },
            members: BTreeMap::new(),
            credit: (MAX_CREDIT.as_secs_f64(), Instant::now()),
            overhead: None,
            listed_ns: monotonic_ns(),
            has_stray_breakpoints: false,
            next_clearing: Instant::now(),
            clearing_time: UsualTime::default(),
            late: 0,
            has_warned: false,
        }
    }

    pub fn pids(&self) -> Option<Vec<u32>> {
        self.children.map(|_| self.members.keys().copied().collect())
    }

    /// Takes in those that are there at the start, before any function is armed.
    pub fn begin(&mut self, arming: &mut Arming, plan: &Plan) {
        self.reconcile(arming, plan);
        for pid in self.pids().unwrap_or_default() {
            self.arm(arming, plan, pid, false);
        }
    }

    pub fn take(&mut self, arming: &mut Arming, plan: &Plan, notices: Vec<Notice>) {
        self.learn(arming, plan, notices);
        self.arm_waiting(arming, plan);
    }

    fn learn(&mut self, arming: &mut Arming, plan: &Plan, notices: Vec<Notice>) {
        for Notice { time_ns, pid, other, kind, shares_memory } in notices {
            let state = self.members.get(&pid).map(|member| member.state);
            let waiting = |state, parent| Member { state, since_ns: time_ns, parent };
            match (kind as u8, state) {
                (kind::FORK, _) if self.children == Some(Children::Ignored) => {
                    self.has_stray_breakpoints = true
                }
                // The kernel half's list may have told of it first.
                (kind::FORK, None | Some(State::Waiting)) => {
                    let must_exec = shares_memory != 0 && arming.kernel.attach == Attach::Perf;
                    self.members.insert(
                        pid,
                        waiting(if must_exec { State::WaitingForExec } else { State::Waiting }, Some(other)),
                    );
                }
                (kind::EXEC, Some(State::WaitingForExec | State::Leaderless(_))) => {
                    self.members.entry(pid).and_modify(|member| member.state = State::Waiting);
                }
                // A thread that calls `exec` becomes the first.
                (kind::EXEC, Some(State::Armed(thread))) if thread != pid => {
                    _ = self.members.insert(pid, waiting(State::Waiting, None))
                }
                (kind::THREAD_EXIT, Some(State::Armed(thread))) if thread == other => {
                    self.members.insert(pid, waiting(State::Waiting, None));
                }
                (kind::PROCESS_EXIT, Some(_)) => self.remove(arming, plan, pid),
                _ => {}
            }
        }
    }

    /// Catches up with the kernel half's list, in case notices were lost.
    pub fn reconcile(&mut self, arming: &mut Arming, plan: &Plan) {
        if self.children.is_none() {
            return;
        }
        let since_ns = std::mem::replace(&mut self.listed_ns, monotonic_ns());
        let mut listed = arming.kernel.tables.members();
        // The kernel half does not follow a command before its `exec`, in which that can die.
        listed.extract_if(.., |pid| has_ended(*pid)).for_each(|pid| arming.kernel.tables.remove_process(pid));
        listed.sort_unstable();
        for &pid in &listed {
            self.members.entry(pid).or_insert(Member { state: State::Waiting, since_ns, parent: None });
        }
        let is_gone = |&pid: &u32| listed.binary_search(&pid).is_err() && proc::live_thread(pid).is_none();
        for pid in self.members.keys().copied().filter(is_gone).collect::<Vec<_>>() {
            self.remove(arming, plan, pid);
        }
        for pid in arming.take_failed_processes() {
            self.members
                .entry(pid)
                .and_modify(|member| *member = Member { state: State::Waiting, since_ns, parent: None });
        }
    }

    /// Arms those that wait, the oldest first, for as long as there is credit.
    fn arm_waiting(&mut self, arming: &mut Arming, plan: &Plan) {
        let is_due = |state| match state {
            State::Leaderless(since_ns) => monotonic_ns() > since_ns + LEADERLESS_NS,
            state => state == State::Waiting,
        };
        let mut waiting: Vec<(u64, u32)> = self
            .members
            .iter()
            .filter(|(_, member)| is_due(member.state))
            .map(|(pid, member)| (member.since_ns, *pid))
            .collect();
        waiting.sort_unstable();
        let share = self.overhead.unwrap_or(UNBUDGETED_SHARE);
        for (_, pid) in waiting {
            let (credit, began) =
                (self.credit.0 + share * self.credit.1.elapsed().as_secs_f64(), Instant::now());
            if credit <= 0.0 || !arming.is_ready_for_process() {
                return;
            }
            self.arm(arming, plan, pid, true);
            // Taking the probes off again costs as much.
            self.credit = (credit.min(MAX_CREDIT.as_secs_f64()) - 2.0 * began.elapsed().as_secs_f64(), began);
        }
    }

    pub fn clear_stray_breakpoints(&mut self, arming: &mut Arming, plan: &Plan) {
        let began = Instant::now();
        if self.has_stray_breakpoints && self.next_clearing <= began {
            arming.clear_inherited_breakpoints(plan);
            (self.has_stray_breakpoints, self.next_clearing) =
                (false, began + self.clearing_time.after(began.elapsed()) * 100);
        }
    }

    /// States the gaps of those that are still without probes, as the collection ends.
    pub fn finish(&mut self, arming: &mut Arming, plan: &Plan, notices: Vec<Notice>) {
        self.learn(arming, plan, notices);
        for (pid, member) in std::mem::take(&mut self.members) {
            self.note_gap(arming, plan, pid, &member, "was never armed");
        }
    }

    fn arm(&mut self, arming: &mut Arming, plan: &Plan, pid: u32, is_running: bool) {
        let Some(mut member) = self.members.remove(&pid) else { return };
        let state = match proc::live_thread(pid) {
            _ if !arming.is_by_process() => State::Armed(pid),
            // Its end is about to be reported.
            None => State::Waiting,
            Some(thread)
                if thread != pid && member.state == State::Waiting && arming.exceeds_perf_links(plan) =>
            {
                State::Leaderless(monotonic_ns())
            }
            Some(thread) => {
                let target = if thread == pid { Target::Process(pid) } else { Target::Thread(thread) };
                match arming.add_process(plan, pid, target) {
                    Ok(()) => {
                        if is_running && may_have_run(plan, pid, &member) {
                            self.note_gap(arming, plan, pid, &member, "was not armed yet");
                        }
                        State::Armed(thread)
                    }
                    Err(error) => self.refuse(pid, &error),
                }
            }
        };
        (member.state, member.parent) = (state, member.parent.filter(|_| state == State::Refused));
        self.members.insert(pid, member);
    }

    /// If it has only ended, or lost the thread that was chosen, the next try or notice settles it.
    fn refuse(&mut self, pid: u32, error: &anyhow::Error) -> State {
        if error.downcast_ref().and_then(Errno::from_io_error) == Some(Errno::SRCH) {
            return State::Waiting;
        }
        self.has_stray_breakpoints = true;
        if !std::mem::replace(&mut self.has_warned, true) {
            warn(format!(
                "process {pid}, and perhaps later ones, cannot be armed: {error:#}\n  \
                 --children covers any number, and slows every process that maps a probed file"
            ));
        }
        State::Refused
    }

    fn remove(&mut self, arming: &mut Arming, plan: &Plan, pid: u32) {
        arming.forget_process(pid);
        if let Some(member) = self.members.remove(&pid) {
            self.note_gap(arming, plan, pid, &member, "ended before it was armed");
        }
    }

    fn note_gap(&mut self, arming: &mut Arming, plan: &Plan, pid: u32, member: &Member, what: &str) {
        let is_covered = matches!(member.state, State::Armed(_))
            || self.children == Some(Children::FromFirstCall)
            || plan.objects.is_empty();
        if !is_covered {
            self.late += 1;
            arming.gaps.push(Gap::unarmed(member.since_ns, format!("process {pid} {what}")));
        }
    }
}

/// A child that was armed at once has missed nothing, if neither it nor its parent has any probed code yet.
fn may_have_run(plan: &Plan, pid: u32, member: &Member) -> bool {
    let has_code = |pid| {
        let mappings = Mapping::all_of(pid);
        mappings.is_empty() || plan.objects.iter().any(|file| mappings.iter().any(Mapping::matcher(file)))
    };
    monotonic_ns().saturating_sub(member.since_ns) > BRIEF_NS
        || has_code(pid)
        || member.parent.is_none_or(has_code)
}
