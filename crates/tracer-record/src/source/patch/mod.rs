//! The engine that records a call without a trap. It decides which processes to visit, and what to patch in them.
//!
//! A function that cannot be patched in a process goes by uprobe there, from then on. Its counts and its alarm are in
//! the kernel half's tables either way.

mod census;
mod clock;
mod collector;
mod member;
mod records;
mod ring;
mod visit;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use tokio::sync::mpsc::UnboundedSender;
use tracer_common::lifecycle::Notice;
use tracer_common::record::kind;
use tracer_symbols::arch::patch::recorder::MAX_RINGS;
use tracer_symbols::processes::{Mapping, proc};
use tracer_text::{say, warn};

use self::census::Census;
use self::clock::Clock;
use self::collector::{COUNTING_NS, Collector, RECORDING_NS};
use self::member::Member;
pub use self::records::WithHits;
use self::records::{Common, Reports, lock};
pub use self::ring::read_scribbles;
use self::visit::{Outcome, Visit};
use super::bpf::Probes;
use super::tracee::{self, Function, Object, Tracee};
use super::{Prices, Probe};
use crate::clock::monotonic_ns;
use crate::plan::{Home, Plan};

/// What a hit takes beyond reading the clock.
const RECORDER_NS: u64 = 12;
/// After a visit has failed.
const RETRY_INTERVAL_NS: u64 = 1_000_000_000;
/// The kernel's report of a mapping can come after that of its process's end.
const MEMORY_OF_ENDED_NS: u64 = 1_000_000_000;

pub struct Patches {
    common: Arc<Common>,
    hit_ns: u64,
    ring_size: usize,
    /// By function number: that of its first hook, if it could be patched when it was first seen.
    first_hooks: Vec<Option<u32>>,
    selected: BTreeSet<u32>,
    /// Those that are filtered out and may still have open calls, with since when.
    draining: HashMap<u32, u64>,
    /// Those that go by uprobe in every process.
    evicted: HashSet<u32>,
    census: Census,
    members: BTreeMap<u32, Member>,
    /// The reasons that the user has been given.
    said: HashSet<String>,
}

impl Patches {
    pub fn new(probes: &Probes, ring_size: usize, alarms: UnboundedSender<u32>) -> Result<Self> {
        let clock = Clock::new()
            .context("this machine lacks rdtscp or rdfsbase, which stubs use\n  leave out --engine patch")?;
        let hit_ns = clock.reading_ns() + RECORDER_NS;
        let mut collector = Collector::new(Arc::clone(&probes.tables), clock, hit_ns, alarms);
        let first_hooks = vec![collector.learn(None)];
        let common = Arc::new(Common { collector: collector.into(), reports: Mutex::default() });
        let (selected, draining, evicted, census, members, said) = Default::default();
        Ok(Self {
            common,
            hit_ns,
            ring_size,
            first_hooks,
            selected,
            draining,
            evicted,
            census,
            members,
            said,
        })
    }

    pub fn add_hits<R>(patches: Option<&Self>, records: R) -> WithHits<R> {
        WithHits::new(records, patches.map(|patches| Arc::clone(&patches.common)))
    }

    /// What a hit costs the thread that makes it.
    pub fn hit_ns(&self) -> u64 {
        self.hit_ns
    }

    pub fn booked_ns(&self) -> u64 {
        lock(&self.common.collector).booked_ns
    }

    /// `None` unless the function is patched somewhere, or will be. The daemon's time is most of the price.
    pub fn prices(&self, plan: &Plan, number: u32) -> Option<Prices> {
        let is_refused =
            !self.members.is_empty() && self.members.values().all(|member| member.fallen.contains(&number));
        (self.can_patch(plan, number) && !is_refused).then(|| Prices {
            recorded_call: 2.0 * (self.hit_ns + RECORDING_NS) as f64,
            counted_call: (self.hit_ns + COUNTING_NS) as f64,
            arming: 0.0,
        })
    }

    fn can_patch(&self, plan: &Plan, number: u32) -> bool {
        self.first_hooks[number as usize].is_some()
            && !plan.get(number).windows.is_empty()
            && !self.evicted.contains(&number)
    }

    /// Takes in the plan's new functions, and returns those that are left to this engine.
    pub fn learn(&mut self, plan: &Plan) -> Vec<u32> {
        let (known, mut collector) = (self.first_hooks.len(), lock(&self.common.collector));
        self.first_hooks
            .extend(plan.all().skip(known - 1).map(|(_, planned)| collector.learn(Some(planned))));
        (known as u32..plan.end()).filter(|&number| self.first_hooks[number as usize].is_some()).collect()
    }

    /// Moves to uprobes the functions that a new plan or a metering chain leaves no room for. It comes before anything
    /// else of a change, since it fails if a patch cannot be taken out.
    pub fn make_way(&mut self, probes: &mut Probes, plan: &Plan, is_metered: bool) -> Result<()> {
        let displaced = self.displace(plan, is_metered);
        let is_recording = displaced.iter().any(|number| self.selected.contains(number));
        for pid in self.pids().into_iter().filter(|_| !displaced.is_empty()) {
            self.members
                .entry(pid)
                .and_modify(|member| member.missed_ns = member.missed_ns.or(is_recording.then(monotonic_ns)));
            if let Err(error) = self.visit(probes, plan, pid, false) {
                // In the processes that have been visited, they stay with their uprobes.
                displaced.iter().for_each(|number| _ = self.evicted.remove(number));
                return Err(error.context(format!("cannot take the patches out of process {pid}")));
            }
        }
        Ok(())
    }

    fn displace(&mut self, plan: &Plan, is_metered: bool) -> Vec<u32> {
        let own = (0..).zip(&self.first_hooks).filter_map(|(number, hook)| hook.map(|_| number));
        let displaced = own.filter(|&number| is_metered || plan.get(number).windows.is_empty());
        let displaced: Vec<u32> = displaced.filter(|&number| self.evicted.insert(number)).collect();
        if is_metered && !displaced.is_empty() {
            say("note: metering is done in the kernel, so every function goes by uprobe from now on");
        }
        displaced
    }

    /// Patches the functions that are newly selected.
    pub fn select(&mut self, probes: &mut Probes, plan: &Plan, selected: &[u32], is_metered: bool) {
        self.displace(plan, is_metered);
        let own = selected.iter().copied().filter(|&number| self.first_hooks[number as usize].is_some());
        let selected: BTreeSet<u32> = own.collect();
        let is_visit_due = !selected.is_subset(&self.selected);
        self.draining.extend(self.selected.difference(&selected).map(|&number| (number, monotonic_ns())));
        self.draining.retain(|number, _| !selected.contains(number));
        self.selected = selected;
        for pid in self.pids().into_iter().filter(|_| is_visit_due) {
            let _ = self.visit(probes, plan, pid, false);
        }
    }

    pub fn set_modes(&mut self, modes: &[(u32, Probe)]) {
        lock(&self.common.collector).set_modes(modes);
    }

    pub fn set_filters(&mut self, passing: &[u32]) {
        lock(&self.common.collector).set_filters(passing);
    }

    /// See [`super::Source::limit_idle_cost`].
    pub fn limit_idle_cost(&mut self, probes: &mut Probes, plan: &Plan, allowance: f64) -> (u64, Vec<u32>) {
        let Some(began_ns) = lock(&self.common.collector).begin_census() else {
            return (self.census.spent_ns, Vec::new());
        };
        std::thread::sleep(census::LENGTH);
        let (ended_ns, counts) = lock(&self.common.collector).end_census();
        self.census.add(ended_ns, &counts, ended_ns - began_ns, self.hit_ns);
        let costliest = self.census.take_costliest(ended_ns, allowance);
        if !costliest.is_empty() {
            self.evicted.extend(&costliest);
            self.pids().into_iter().for_each(|pid| _ = self.visit(probes, plan, pid, false));
        }
        (self.census.spent_ns, costliest)
    }

    /// At a time, only these functions had open calls. Those that are filtered out and have none can be taken out.
    pub fn note_open_calls(&mut self, time_ns: u64, open: &HashSet<u32>) {
        let done = self.draining.extract_if(|number, since_ns| *since_ns < time_ns && !open.contains(number));
        let mut modes: Vec<_> = done.map(|(number, _)| (number, Probe::Off)).collect();
        if !modes.is_empty() {
            let mut collector = lock(&self.common.collector);
            modes.retain(|&(number, _)| collector.probe(number) == Probe::Draining);
            collector.set_modes(&modes);
            self.members.values_mut().for_each(|member| member.due_ns = member.due_ns.or(Some(0)));
        }
    }

    /// Adds a process that is in scope from the start. It is visited once functions are selected.
    pub fn add_process(&mut self, pid: u32) {
        self.members.insert(pid, Member::default());
    }

    /// Patches a command between its `exec` and its first instruction. `release` lets it begin.
    pub fn launch(&mut self, probes: &mut Probes, plan: &Plan, pid: u32, release: impl FnOnce()) {
        self.add_process(pid);
        let (common, claims) = (Arc::clone(&self.common), probes.claims());
        let (objects, mut release) = (self.objects(plan, pid), Some(release));
        let mut visit = self.new_visit(pid, &objects, &common, &claims);
        claims.take_process(pid);
        // It stays stopped while the functions that go by uprobe get their links.
        let work = |tell: &dyn Fn(Option<Result<Outcome>>)| match Tracee::stop_at_exec(pid, || tell(None)) {
            Ok(mut tracee) => tell(Some(visit.stopped(&mut tracee))),
            Err(error) => tell(Some(Ok(Outcome { refusal: Some(error), ..Outcome::default() }))),
        };
        tracee::supervise(pid, work, |message| match message {
            None => release.take().into_iter().for_each(|release| release()),
            Some(outcome) => {
                let is_late =
                    !outcome.as_ref().is_ok_and(|outcome| outcome.was_early || outcome.time_ns != 0);
                self.members.entry(pid).and_modify(|member| member.missed_ns = is_late.then(monotonic_ns));
                let _ = self.settle(probes, plan, pid, &objects, outcome);
            }
        });
    }

    pub fn follow_family(
        &mut self,
        probes: &mut Probes,
        plan: &Plan,
        notices: &[Notice],
        follows_children: bool,
    ) {
        for &Notice { time_ns, pid, kind, shares_memory, .. } in notices {
            match (kind as u8, self.members.get_mut(&pid)) {
                (kind::FORK, _) if follows_children => {
                    self.add_process(pid);
                    // The gap until it has its uprobes is stated, and covers this. One that shares memory shares patches.
                    if shares_memory == 0 {
                        let _ = self.visit(probes, plan, pid, false);
                    }
                }
                (kind::EXEC, Some(member)) if time_ns > member.visited_ns => {
                    self.note_mappings(plan);
                    self.members.entry(pid).and_modify(|member| member.note_exec(time_ns));
                    let _ = self.visit(probes, plan, pid, true);
                }
                (kind::EXEC, Some(member)) => member.note_new_code(time_ns),
                (kind::PROCESS_EXIT, Some(member)) => member.ended_ns = Some(time_ns),
                _ => {}
            }
        }
    }

    /// Makes the visits that are due, as for a library that has been loaded. To be called a few times a second.
    pub fn tidy(&mut self, probes: &mut Probes, plan: &Plan) {
        let now_ns = monotonic_ns();
        self.note_mappings(plan);
        for pid in probes.family().unwrap_or_default() {
            self.members.entry(pid).or_insert(Member { due_ns: Some(0), ..Member::default() });
        }
        for (&pid, member) in self.members.iter_mut().filter(|(_, member)| member.ended_ns.is_none()) {
            member.ended_ns = proc::live_thread(pid).is_none().then_some(now_ns);
        }
        for pid in self.pids() {
            if self.members[&pid].due_ns.is_some_and(|due_ns| due_ns <= now_ns) {
                let _ = self.visit(probes, plan, pid, false);
            }
        }
        let is_gone = |_: &u32, member: &mut Member| {
            member.ended_ns.is_some_and(|ended_ns| now_ns > ended_ns + MEMORY_OF_ENDED_NS)
        };
        for (pid, mut member) in self.members.extract_if(.., is_gone) {
            probes.add_gaps(member.take_gap(pid));
            probes.claims().release(pid);
            let mut collector = lock(&self.common.collector);
            collector.collect();
            collector.processes.remove(&pid);
        }
    }

    /// The guardian has taken the patches out.
    pub fn recover(&mut self, probes: &mut Probes, plan: &Plan) {
        for pid in self.pids() {
            lock(&self.common.collector).set_patched(pid, &[]);
            let _ = self.visit(probes, plan, pid, false);
        }
    }

    /// Switches every hook off, and takes the patches out.
    pub fn stop(&mut self, probes: &mut Probes, plan: &Plan) {
        self.note_mappings(plan);
        std::mem::take(&mut self.members)
            .into_iter()
            .for_each(|(pid, mut member)| probes.add_gaps(member.take_gap(pid)));
        lock(&self.common.collector).switch_off();
        for (pid, error) in tracee::remove_patches_of(std::process::id()) {
            warn(format!(
                "process {pid} keeps its patches, switched off: {error:#}\n  the next collection on it takes them out"
            ));
        }
    }

    fn note_mappings(&mut self, plan: &Plan) {
        let Reports { mapped, replacing } = std::mem::take(&mut *lock(&self.common.reports));
        for (time_ns, pid) in replacing {
            self.members.entry(pid).and_modify(|member| member.note_replacing(time_ns));
        }
        if mapped.is_empty() {
            return;
        }
        let homes: BTreeSet<usize> =
            self.selected.iter().filter_map(|&number| object_of(plan, number)).collect();
        let matchers: Vec<_> =
            homes.into_iter().map(|index| Mapping::matcher(&plan.objects[index])).collect();
        for (time_ns, mapping) in
            mapped.iter().filter(|(_, mapping)| matchers.iter().any(|is_its| is_its(mapping)))
        {
            self.members.entry(mapping.pid).and_modify(|member| member.note_new_code(*time_ns));
        }
    }

    /// Those that are alive.
    fn pids(&self) -> Vec<u32> {
        self.members.iter().filter(|(_, member)| member.ended_ns.is_none()).map(|(pid, _)| *pid).collect()
    }

    fn objects<'a>(&self, plan: &'a Plan, pid: u32) -> Vec<Object<'a>> {
        let (member, mut objects) = (&self.members[&pid], BTreeMap::new());
        for (number, planned) in plan.all().filter(|(_, planned)| !planned.windows.is_empty()) {
            let (Some(&Some(first_hook)), Some(index)) =
                (self.first_hooks.get(number as usize), object_of(plan, number))
            else {
                continue;
            };
            let is_needed = self.selected.contains(&number) || self.draining.contains_key(&number);
            let is_wanted = is_needed
                && self.can_patch(plan, number)
                && !member.is_refused
                && !member.fallen.contains(&number);
            let object =
                objects.entry(index).or_insert(Object { file: &plan.objects[index], functions: Vec::new() });
            object.functions.push(Function { number, windows: &planned.windows, first_hook, is_wanted });
        }
        objects.into_values().collect()
    }

    fn new_visit<'a>(
        &self,
        pid: u32,
        objects: &'a [Object],
        common: &'a Common,
        claims: &'a super::claims::Claims,
    ) -> Visit<'a> {
        // SAFETY: it only returns a number.
        let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }.max(1) as usize;
        let (ring_count, needs_rings) =
            (cpus.next_power_of_two().min(MAX_RINGS), !self.members[&pid].has_rings);
        Visit { pid, objects, common, claims, ring_count, ring_size: self.ring_size, needs_rings }
    }

    fn visit(&mut self, probes: &mut Probes, plan: &Plan, pid: u32, is_new_program: bool) -> Result<()> {
        let (objects, claims) = (self.objects(plan, pid), probes.claims());
        let mut outcome = Ok(Outcome::default());
        if !self.members[&pid].is_refused {
            let mut visit = self.new_visit(pid, &objects, &self.common, &claims);
            tracee::supervise(pid, |tell| tell(visit.running(is_new_program)), |told| outcome = told);
        }
        self.settle(probes, plan, pid, &objects, outcome)
    }

    /// Gives uprobes to the selected functions that a visit has not patched, and states what was missed until now.
    fn settle(
        &mut self,
        probes: &mut Probes,
        plan: &Plan,
        pid: u32,
        objects: &[Object],
        outcome: Result<Outcome>,
    ) -> Result<()> {
        // The report of its mappings says whether one that has ended had anything to miss.
        let Some(member) = self
            .members
            .get_mut(&pid)
            .filter(|_| proc::live_thread(pid).is_some() || outcome.as_ref().is_ok_and(|own| own.has_rings))
        else {
            self.members.entry(pid).and_modify(|member| {
                (member.missed_ns, member.ended_ns) =
                    (member.missed_ns.filter(|_| member.due_ns.is_some()), Some(monotonic_ns()))
            });
            return Ok(());
        };
        let outcome = outcome.inspect_err(|error| {
            log::debug!("cannot visit process {pid}: {error:#}");
            (member.missed_ns, member.due_ns) =
                (member.missed_ns.or(Some(monotonic_ns())), Some(monotonic_ns() + RETRY_INTERVAL_NS));
        })?;
        if let Some(why) = outcome.refusal.as_ref().map(|error| format!("{error:#}")) {
            member.is_refused = true;
            if self.said.insert(why.clone()) {
                say(format!("note: process {pid} goes by uprobe: {why}"));
            }
        }
        // A function of a file that is not mapped yet is patched when it is.
        let absent = outcome
            .absent
            .iter()
            .flat_map(|&index| &objects[index].functions)
            .filter(|function| function.is_wanted && !member.is_refused);
        let covered: HashSet<u32> =
            absent.map(|function| function.number).chain(outcome.patched.iter().copied()).collect();
        let fallen: Vec<u32> = self
            .selected
            .iter()
            .copied()
            .filter(|number| !covered.contains(number) && member.fallen.insert(*number))
            .collect();
        probes.fall_back(plan, pid, &fallen);
        member.note_visit(&outcome, !fallen.is_empty());
        probes.add_gaps(member.take_gap(pid));
        Ok(())
    }
}

fn object_of(plan: &Plan, number: u32) -> Option<usize> {
    if let Home::Object(index) = plan.get(number).home { Some(index) } else { None }
}
