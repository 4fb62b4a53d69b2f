//! Keeps the right functions armed, in the right processes.

mod link_set;
mod linker;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use tracer_common::id::FunctionId;
use tracer_common::site::{Ending, Site};
use tracer_common::tables::Function;
use tracer_text::{grouped, say, warn};

use self::link_set::LinkSet;
use self::linker::{Closer, Linker};
use super::sys::wait_for_running_programs;
use super::{Attach, Kernel, KernelAttach, Link, Target, UserSite};
use crate::clock::monotonic_ns;
use crate::plan::{Home, Plan};
use crate::source::Gap;
use crate::source::claims::Claims;

/// Under a budget, functions come and go singly, so each gets links of its own while there are no more than this.
const GOVERNED_GROUPS: usize = 2048;
/// Otherwise few links are better: they close sooner.
const PLAIN_GROUPS: usize = 32;
/// Left for everything but links.
const SPARE_DESCRIPTORS: usize = 400;
/// Each hit makes the kernel look through the links of all these processes.
const MAX_PROCESSES: usize = 512;
/// Of all of them together. Each takes about 100 bytes of the kernel's memory.
const MAX_SITES: usize = 2_000_000;
/// Closing a perf link holds up the making of others, so those of ended processes wait for a pause this long.
const QUIET_TIME: Duration = Duration::from_secs(1);

pub struct Arming {
    pub kernel: Kernel,
    pub closer: Closer,
    kernel_attach: KernelAttach,
    max_sites: usize,
    pub is_governed: bool,
    /// How many functions may be armed at once.
    pub selected: usize,
    armed: BTreeSet<u32>,
    pub claims: Arc<Claims>,
    /// The functions that another engine sees. They count as armed, and have links only in the processes that need them.
    pub patched: HashSet<u32>,
    fallen: HashMap<u32, HashSet<u32>>,
    /// Files that are being written to. Their functions count as armed, and have no links.
    paused: HashSet<usize>,
    /// The links of kernel functions; and of user functions, unless those are placed by process.
    shared: LinkSet,
    is_by_process: bool,
    processes: BTreeMap<u32, LinkSet>,
    /// The perf links of ended processes, and when a process last came or went.
    retired: (Vec<Link>, Instant),
    /// Functions that could not be armed, or kept armed, with why; for the collection to take.
    pub refusals: Vec<(u32, anyhow::Error)>,
    /// Likewise.
    pub gaps: Vec<Gap>,
}

impl Arming {
    /// With `is_by_process`, user functions are probed only in the processes that are added.
    pub fn new(
        kernel: Kernel,
        is_by_process: bool,
        kernel_attach: KernelAttach,
        max_sites: usize,
    ) -> Result<Self> {
        let (closer, armed, paused, processes, refusals, gaps) = Default::default();
        let (shared, retired) = (LinkSet::new(Target::Everyone), (Vec::new(), Instant::now()));
        Ok(Self {
            claims: Arc::new(Claims::open()?),
            patched: HashSet::new(),
            fallen: HashMap::new(),
            kernel,
            closer,
            kernel_attach,
            max_sites,
            is_governed: false,
            selected: 0,
            armed,
            paused,
            shared,
            is_by_process,
            processes,
            retired,
            refusals,
            gaps,
        })
    }

    pub fn is_armed(&self, number: u32) -> bool {
        self.armed.contains(&number)
    }

    pub fn is_by_process(&self) -> bool {
        self.is_by_process
    }

    /// Fails if these are all the functions to be armed, and they are too many for this kernel.
    pub fn check_size(&self, plan: &Plan, numbers: &[u32]) -> Result<()> {
        let sites = user_sites(plan, numbers.iter().filter(|&&number| plan.get(number).windows.is_empty()));
        ensure!(
            self.kernel.attach != Attach::Perf || sites <= self.max_sites,
            "that is {} probe sites, and with perf links the limit is {}, because each takes up to 0.1 s to remove\n  \
             narrow --probe or --filter, raise --max-sites, or use Linux 6.10 or later",
            grouped(sites),
            grouped(self.max_sites)
        );
        Ok(())
    }

    pub fn arm(&mut self, plan: &Plan, numbers: &[u32]) {
        let numbers = &Vec::from_iter(numbers.iter().copied().filter(|&number| self.armed.insert(number)));
        if numbers.is_empty() {
            return;
        }
        if self.needs_shared_links(plan) {
            self.share_links(plan);
        } else {
            self.link(plan, numbers, None);
        }
        numbers
            .iter()
            .filter(|number| self.armed.contains(number))
            .for_each(|&number| self.set_flag(number, true));
    }

    /// Takes functions off, and keeps the exits of their open calls probed.
    pub fn disarm_gently(&mut self, plan: &Plan, numbers: &[u32]) {
        if numbers.is_empty() {
            return;
        }
        numbers.iter().for_each(|&number| self.forget(number));
        // A program that is running may yet begin a call, unless the kernel half itself has disabled the function.
        let (tables, chain) = (&self.kernel.tables, self.kernel.tables.settings().metering.get());
        if numbers.iter().any(|&number| tables.function(number).disabled_by(chain).is_none()) {
            wait_for_running_programs();
        }
        let mut open: HashMap<u32, HashSet<u32>> = HashMap::new();
        for (context, frames) in self.kernel.tables.open_calls() {
            frames.iter().for_each(|frame| _ = open.entry(frame.function).or_default().insert(context.pid));
        }
        let mut abandoned = Vec::new();
        self.change(plan, |pid, set, linker| {
            let is_open = |number: &&u32| {
                open.get(number).is_some_and(|pids| pid.is_none_or(|pid| pids.contains(&pid)))
            };
            abandoned
                .extend(numbers.iter().filter(is_open).filter(|&&number| !set.keep_exits(linker, number)));
            set.remove(linker, numbers);
        });
        abandoned.into_iter().for_each(|number| self.abandon_calls(number));
    }

    /// Takes functions off at once. Calls that are open end as `disarmed`.
    pub fn disarm_now(&mut self, plan: &Plan, numbers: &[u32]) {
        numbers.iter().for_each(|&number| self.forget(number));
        self.unlink(plan, numbers);
    }

    /// Lets go of every link, and returns the functions that were armed.
    pub fn disarm_all(&mut self) -> Vec<u32> {
        let numbers: Vec<u32> = std::mem::take(&mut self.armed).into_iter().collect();
        for &number in &numbers {
            self.set_flag(number, false);
            self.abandon_calls(number);
        }
        for set in self.processes.values_mut().chain([&mut self.shared]) {
            self.closer.close(set.take_links());
        }
        self.closer.close(std::mem::take(&mut self.retired.0));
        numbers
    }

    /// Takes every probe off a file, and returns once they are gone.
    pub fn pause(&mut self, plan: &Plan, object: usize) {
        self.paused.insert(object);
        let numbers: Vec<u32> = plan
            .all()
            .filter(|(_, planned)| planned.home == Home::Object(object))
            .map(|(number, _)| number)
            .collect();
        self.unlink(plan, &numbers);
        self.closer.close(std::mem::take(&mut self.retired.0));
        self.closer.wait();
    }

    pub fn resume(&mut self, plan: &Plan, object: usize) {
        self.paused.remove(&object);
        let numbers: Vec<u32> = self
            .armed
            .iter()
            .copied()
            .filter(|&number| plan.get(number).home == Home::Object(object))
            .collect();
        self.link(plan, &numbers, None);
    }

    /// Whether a process can be added without waiting in the kernel for links to close.
    pub fn is_ready_for_process(&mut self) -> bool {
        self.kernel.attach != Attach::Perf || !self.closer.is_busy()
    }

    /// Gives a process the probes of all armed functions, in place of any that it has.
    pub fn add_process(&mut self, plan: &Plan, pid: u32, target: Target) -> Result<()> {
        let (numbers, old) = (Vec::from_iter(self.armed.iter().copied()), self.processes.remove(&pid));
        let most_sites = if self.kernel.attach == Attach::Perf { 2 * self.max_sites } else { MAX_SITES };
        let count = self.processes.len();
        if count > 0 && (count >= MAX_PROCESSES || (count + 1) * self.sites_in(plan, pid) > most_sites) {
            bail!("{} processes have these probes already, which is the limit", grouped(count));
        }
        self.retired.1 = Instant::now();
        self.processes.insert(pid, old.as_ref().map_or(LinkSet::new(target), |old| old.successor(target)));
        if self.needs_shared_links(plan) {
            old.into_iter().for_each(|mut old| self.closer.close(old.take_links()));
            self.share_links(plan);
            return Ok(());
        }
        self.link(plan, &numbers, Some(pid));
        old.into_iter().for_each(|mut old| self.closer.close(old.take_links()));
        let Some(failure) = self.processes.get_mut(&pid).and_then(|set| set.failure.take()) else {
            return Ok(());
        };
        self.remove_process(pid);
        Err(failure)
    }

    /// Gives patched functions their links in one process, now if they are armed and else once they are.
    pub fn fall_back(&mut self, plan: &Plan, pid: u32, numbers: &[u32]) {
        if numbers.is_empty() {
            return;
        }
        if self.kernel.attach == Attach::Perf
            && self.sites_in(plan, pid) + user_sites(plan, numbers) > self.max_sites
        {
            let count = grouped(numbers.len());
            let detail = format!(
                "{count} functions cannot be patched in process {pid}, and are too many for perf links"
            );
            warn(format!("{detail}\n  narrow --probe or --filter, or raise --max-sites"));
            return self.gaps.push(Gap::unarmed(monotonic_ns(), detail));
        }
        self.fallen.entry(pid).or_default().extend(numbers);
        let armed = Vec::from_iter(numbers.iter().copied().filter(|number| self.armed.contains(number)));
        self.link(plan, &armed, Some(pid));
    }

    fn sites_in(&self, plan: &Plan, pid: u32) -> usize {
        user_sites(plan, self.armed.iter().filter(|&&number| self.is_linked_in(pid, number)))
    }

    fn is_linked_in(&self, pid: u32, number: u32) -> bool {
        !self.patched.contains(&number)
            || self.fallen.get(&pid).is_some_and(|fallen| fallen.contains(&number))
    }

    /// The process has ended.
    pub fn forget_process(&mut self, pid: u32) {
        self.remove_process(pid);
        self.fallen.remove(&pid);
        self.claims.release(pid);
    }

    fn remove_process(&mut self, pid: u32) {
        let Some(links) = self.processes.remove(&pid).map(|mut set| set.take_links()) else { return };
        if self.kernel.attach == Attach::Perf && self.retired.0.len() < self.max_sites {
            self.retired.0.extend(links);
            self.retired.1 = Instant::now();
        } else {
            self.closer.close(links);
        }
    }

    /// Takes out the processes whose links could not be kept up, and returns them.
    pub fn take_failed_processes(&mut self) -> Vec<u32> {
        let failed: Vec<u32> =
            self.processes.iter().filter(|(_, set)| set.failure.is_some()).map(|(pid, _)| *pid).collect();
        failed.iter().for_each(|&pid| self.remove_process(pid));
        failed
    }

    /// The calls of kernel functions that the kernel has not shown to the programs, because one was running already.
    pub fn skipped_calls(&self) -> u64 {
        self.kernel.skipped_calls()
            + self.closer.skipped_calls
            + self.shared.links().map(Link::skipped_calls).sum::<u64>()
    }

    /// Closes the links whose last open call has ended, and those of ended processes.
    pub fn tidy(&mut self) {
        if !self.closer.is_busy() && self.retired.1.elapsed() >= QUIET_TIME {
            self.closer.close(std::mem::take(&mut self.retired.0));
        }
        let mut sets: Vec<_> =
            self.processes.values_mut().chain([&mut self.shared]).filter(|set| set.has_lingering()).collect();
        if sets.is_empty() {
            return;
        }
        let (now_ns, mut oldest) = (monotonic_ns(), HashMap::new());
        for frame in self.kernel.tables.open_calls().flat_map(|(_, frames)| frames) {
            let start_ns: &mut u64 = oldest.entry(frame.function).or_insert(frame.start_ns);
            *start_ns = frame.start_ns.min(*start_ns);
        }
        sets.iter_mut().for_each(|set| self.closer.close(set.take_finished(now_ns, &oldest)));
    }

    /// A forked child inherits the breakpoints, and would trap on them unseen for ever. Whenever a link closes,
    /// the kernel clears its sites from every process that no link wants; so an idle one is made, and closed.
    pub fn clear_inherited_breakpoints(&mut self, plan: &Plan) {
        // With perf links the kernel clears them itself, at the child's first hit.
        if !self.is_by_process || self.kernel.attach == Attach::Perf {
            return;
        }
        let idle = Site::default().with_function(FunctionId::MAX_FUNCTIONS - 1);
        for (index, object) in plan
            .objects
            .iter()
            .enumerate()
            .filter(|(index, object)| !self.paused.contains(index) && !object.has_changed())
            .collect::<Vec<_>>()
        {
            let armed = plan.all().filter(|(number, planned)| {
                planned.home == Home::Object(index)
                    && self.is_armed(*number)
                    && (!self.patched.contains(number)
                        || self.fallen.values().any(|fallen| fallen.contains(number)))
            });
            let offsets: BTreeSet<(u64, u64)> = armed
                .flat_map(|(_, planned)| &planned.sites)
                .map(|site| (site.offset, site.semaphore))
                .collect();
            let sites: Vec<_> = offsets
                .into_iter()
                .map(|(offset, semaphore)| UserSite { offset, semaphore, site: idle })
                .collect();
            match self.kernel.link_user(
                &object.pinned_path(),
                &sites,
                Target::Process(std::process::id()),
                false,
            ) {
                Ok(links) => self.closer.close(links),
                Err(error) => log::debug!("cannot clear inherited breakpoints: {error:#}"),
            }
        }
    }

    /// A process that has lost its first thread can have only perf links, and so only as many sites as those allow.
    pub fn exceeds_perf_links(&self, plan: &Plan) -> bool {
        self.kernel.attach != Attach::Perf
            && self.patched.is_empty()
            && user_sites(plan, &self.armed) > self.max_sites
    }

    fn needs_shared_links(&self, plan: &Plan) -> bool {
        self.processes.values().any(|set| matches!(set.target, Target::Thread(_)))
            && self.exceeds_perf_links(plan)
    }

    fn share_links(&mut self, plan: &Plan) {
        let (had_links, since_ns) = (self.kernel.tables.settings().running.get() != 0, monotonic_ns());
        for (_, mut set) in std::mem::take(&mut self.processes) {
            self.closer.close(set.take_links());
        }
        self.closer.close(self.shared.take_links());
        self.closer.wait();
        self.is_by_process = false;
        let numbers = Vec::from_iter(self.armed.iter().copied());
        numbers.iter().for_each(|&number| self.abandon_calls(number));
        self.link(plan, &numbers, None);
        self.gaps.extend(had_links.then(|| Gap::unarmed(since_ns, "the probes were being placed anew")));
        say(
            "note: a process has lost its first thread and has many probes, so every process that maps a probed file takes its traps",
        );
    }

    /// In every set that they belong in, or with `only` in that process's.
    fn link(&mut self, plan: &Plan, numbers: &[u32], only: Option<u32>) {
        let is_paused = |number: &u32| matches!(plan.get(*number).home, Home::Object(object) if self.paused.contains(&object));
        // One tap sees all system calls.
        let has_links = |number: &u32| !matches!(plan.get(*number).home, Home::Syscall { .. });
        let is_own = |number: &u32| self.is_by_process && matches!(plan.get(*number).home, Home::Object(_));
        let (own, shared): (Vec<u32>, Vec<u32>) = numbers
            .iter()
            .copied()
            .filter(|number| has_links(number) && !is_paused(number))
            .partition(is_own);
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile)
            .current
            .map_or(usize::MAX, |limit| limit as usize);
        // A group has two links, and as many again may be closing, or have been split off it. Processes share what is left.
        let sharers = if self.processes.len() > 1 { 4 * self.processes.len() } else { 1 };
        let affordable = (limit.saturating_sub(SPARE_DESCRIPTORS) / 8 / sharers).max(1);
        let wanted = match (self.is_governed, sharers) {
            (true, 1) => GOVERNED_GROUPS,
            (true, _) => GOVERNED_GROUPS / 8,
            (false, 1) => PLAIN_GROUPS,
            (false, _) => 1,
        };
        let group_size = self.selected.div_ceil(wanted.min(affordable)).max(1);
        let own_in = |&pid: &u32| {
            (pid, Vec::from_iter(own.iter().copied().filter(|&number| self.is_linked_in(pid, number))))
        };
        let own: HashMap<u32, Vec<u32>> =
            self.processes.keys().filter(|&&pid| only.is_none_or(|only| only == pid)).map(own_in).collect();
        self.change(plan, |pid, set, linker| {
            if let Some(numbers) = pid.map_or(only.is_none().then_some(&shared), |pid| own.get(&pid)) {
                set.group_size = group_size;
                set.add(linker, numbers, 2 * affordable);
            }
        });
    }

    fn unlink(&mut self, plan: &Plan, numbers: &[u32]) {
        if numbers.is_empty() {
            return;
        }
        numbers.iter().for_each(|&number| self.abandon_calls(number));
        let unwanted: HashSet<u32> = numbers.iter().copied().collect();
        self.change(plan, |_, set, linker| {
            set.drop_exits(linker, &unwanted);
            set.remove(linker, numbers);
        });
    }

    /// Applies a change to each set. A function that one of them refuses is then disarmed in all.
    fn change(&mut self, plan: &Plan, mut change: impl FnMut(Option<u32>, &mut LinkSet, &mut Linker)) {
        let (kernel, closer, kernel_attach) = (&mut self.kernel, &mut self.closer, self.kernel_attach);
        let mut linker = Linker {
            kernel,
            closer,
            claims: &self.claims,
            plan,
            kernel_attach,
            refusals: Vec::new(),
            relinked: HashSet::new(),
        };
        change(None, &mut self.shared, &mut linker);
        self.processes.iter_mut().for_each(|(pid, set)| change(Some(*pid), set, &mut linker));
        let refusals: BTreeMap<u32, anyhow::Error> = linker.refusals.into_iter().collect();
        self.disarm_now(plan, &Vec::from_iter(refusals.keys().copied()));
        self.refusals.extend(refusals);
    }

    fn forget(&mut self, number: u32) {
        self.armed.remove(&number);
        self.set_flag(number, false);
    }

    fn set_flag(&self, number: u32, is_armed: bool) {
        let flags = &self.kernel.tables.function(number).flags;
        flags.set(if is_armed { flags.get() | Function::ARMED } else { flags.get() & !Function::ARMED });
    }

    fn abandon_calls(&self, number: u32) {
        let epoch = &self.kernel.tables.function(number).epoch;
        epoch.set(epoch.get().wrapping_add(1));
    }
}

fn user_sites<'a>(plan: &Plan, numbers: impl IntoIterator<Item = &'a u32>) -> usize {
    let in_files = numbers
        .into_iter()
        .map(|&number| plan.get(number))
        .filter(|planned| matches!(planned.home, Home::Object(_)));
    in_files
        .flat_map(|planned| &planned.sites)
        .map(|planned| 1 + usize::from(planned.site.ends_by(Ending::Trampoline)))
        .sum()
}
