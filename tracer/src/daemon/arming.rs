//! Keeps the right functions armed.
//!
//! A link cannot lose part of its sites, and descriptors are limited, so functions share links in groups. To take
//! some out, a link is made for the rest before the old one is closed; the kernel half drops the doubled hits.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Result, anyhow, ensure};
use tokio::task::JoinSet;
use tracer_common::id::FunctionId;
use tracer_common::site::{Ending, Site};
use tracer_common::tables::Function;

use crate::kernel::{Attach, Kernel, KernelAttach, Link, UserSite, monotonic_ns, wait_for_running_programs};
use crate::plan::{Home, Plan};
use crate::text::grouped;

/// Under a budget, functions come and go singly, so each gets links of its own while there are no more than this.
const GOVERNED_GROUPS: usize = 2048;
/// Otherwise few links are better: they close sooner.
const PLAIN_GROUPS: usize = 32;
/// Left for everything but links.
const SPARE_DESCRIPTORS: usize = 400;
/// A thread that was inside a trap as a link was replaced has pushed its frame by then.
const SETTLING_NS: u64 = 100_000_000;

struct Group {
    members: Vec<u32>,
    links: Vec<Link>,
}

/// Links that stay only for the exits of calls that began before `until_ns`.
struct Lingering {
    group: Group,
    until_ns: u64,
}

pub struct Arming {
    pub kernel: Kernel,
    /// The one process that user probes are for.
    pid: Option<u32>,
    kernel_attach: KernelAttach,
    max_sites: usize,
    pub is_governed: bool,
    groups: HashMap<u64, Group>,
    group_of: HashMap<u32, u64>,
    next_group: u64,
    lingering: Vec<Lingering>,
    closing: JoinSet<()>,
    /// Functions that could not be armed, or kept armed, with why; for the collection to take.
    pub refusals: Vec<(u32, anyhow::Error)>,
}

impl Arming {
    pub fn new(kernel: Kernel, pid: Option<u32>, kernel_attach: KernelAttach, max_sites: usize) -> Self {
        let (groups, group_of, lingering, closing, refusals) = Default::default();
        Self {
            kernel,
            pid,
            kernel_attach,
            max_sites,
            is_governed: false,
            groups,
            group_of,
            next_group: 0,
            lingering,
            closing,
            refusals,
        }
    }

    pub fn is_armed(&self, number: u32) -> bool {
        self.group_of.contains_key(&number)
    }

    /// Fails if these are all the functions to be armed, and they are too many for this kernel.
    pub fn check_size(&self, plan: &Plan, numbers: &[u32]) -> Result<()> {
        let in_files = numbers
            .iter()
            .map(|&number| plan.get(number))
            .filter(|planned| matches!(planned.home, Home::Object(_)));
        let sites: usize = in_files
            .flat_map(|planned| &planned.sites)
            .map(|planned| 1 + usize::from(planned.site.ends_by(Ending::Trampoline)))
            .sum();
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
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile)
            .current
            .map_or(usize::MAX, |limit| limit as usize);
        // A group has two links, and as many again may be closing, or have been split off it.
        let affordable = (limit.saturating_sub(SPARE_DESCRIPTORS) / 8).max(1);
        let groups = if self.is_governed { GOVERNED_GROUPS } else { PLAIN_GROUPS }.min(affordable);
        let mut by_object: BTreeMap<Option<usize>, Vec<u32>> = BTreeMap::new();
        for &number in numbers {
            let object = match plan.get(number).home {
                Home::Object(object) if self.kernel.attach != Attach::Perf => Some(object),
                _ => None,
            };
            by_object.entry(object).or_default().push(number);
        }
        for (object, numbers) in by_object {
            let size = if object.is_some() { numbers.len().div_ceil(groups) } else { 1 };
            for members in numbers.chunks(size) {
                // Functions that come back one by one join a group, once descriptors run short.
                let is_crowded = object.is_some() && self.groups.len() >= 2 * affordable;
                let neighbours = self
                    .groups
                    .iter()
                    .filter(|(_, group)| plan.get(group.members[0]).home == plan.get(members[0]).home);
                match is_crowded
                    .then(|| neighbours.min_by_key(|(id, group)| (group.members.len(), **id)))
                    .flatten()
                {
                    Some((&id, _)) => self.replace_group(plan, id, members),
                    None => self.make_group(plan, members),
                }
            }
        }
    }

    /// Takes functions off after a filter has stopped their entries. Calls that are open still get their exits.
    pub fn disarm_gently(&mut self, plan: &Plan, numbers: &[u32]) {
        if numbers.is_empty() {
            return;
        }
        numbers.iter().for_each(|&number| self.set_flag(number, false));
        wait_for_running_programs();
        self.disarm_stopped(plan, numbers);
    }

    /// Likewise, for functions whose entries the kernel half has stopped by itself.
    pub fn disarm_stopped(&mut self, plan: &Plan, numbers: &[u32]) {
        if numbers.is_empty() {
            return;
        }
        numbers.iter().for_each(|&number| self.set_flag(number, false));
        let open: BTreeSet<u32> =
            self.kernel.tables.open_frames().iter().map(|frame| frame.function).collect();
        for &number in numbers.iter().filter(|number| open.contains(number)) {
            let until_ns = monotonic_ns();
            let own_links =
                matches!(plan.get(number).home, Home::Kernel { .. }) || self.kernel.attach == Attach::Perf;
            // Such a function is alone in its group, and a pending return belongs to the probe that it began under.
            let group = if own_links {
                self.group_of.remove(&number).and_then(|id| self.groups.remove(&id))
            } else {
                self.link_exits(plan, &[number])
            };
            match group {
                Some(group) => self.lingering.push(Lingering { group, until_ns }),
                None => self.abandon_calls(number),
            }
        }
        self.unlink(plan, numbers);
    }

    /// Takes functions off at once. Calls that are open end as `disarmed`.
    pub fn disarm_now(&mut self, plan: &Plan, numbers: &[u32]) {
        for &number in numbers {
            self.set_flag(number, false);
            self.abandon_calls(number);
        }
        for lingering in std::mem::take(&mut self.lingering) {
            let rest: Vec<u32> =
                lingering.group.members.iter().copied().filter(|member| !numbers.contains(member)).collect();
            if rest.len() == lingering.group.members.len() {
                self.lingering.push(lingering);
                continue;
            }
            let group = self.link_exits(plan, &rest);
            self.lingering.extend(group.map(|group| Lingering { group, until_ns: lingering.until_ns }));
            self.close(lingering.group.links);
        }
        self.unlink(plan, numbers);
    }

    /// Lets go of every link, and returns the functions that were armed.
    pub fn disarm_all(&mut self) -> Vec<u32> {
        let mut numbers: Vec<u32> = self.group_of.drain().map(|(number, _)| number).collect();
        numbers.sort_unstable();
        let lingering = std::mem::take(&mut self.lingering).into_iter().map(|lingering| lingering.group);
        for group in std::mem::take(&mut self.groups).into_values().chain(lingering) {
            for &number in &group.members {
                self.set_flag(number, false);
                self.abandon_calls(number);
            }
            self.close(group.links);
        }
        numbers
    }

    /// Closes the links whose last open call has ended.
    pub fn tidy(&mut self) {
        while self.closing.try_join_next().is_some() {}
        if self.lingering.is_empty() {
            return;
        }
        let (now_ns, mut oldest) = (monotonic_ns(), HashMap::new());
        for frame in self.kernel.tables.open_frames() {
            oldest
                .entry(frame.function)
                .and_modify(|start_ns: &mut u64| *start_ns = frame.start_ns.min(*start_ns))
                .or_insert(frame.start_ns);
        }
        let is_done = |lingering: &mut Lingering| {
            let is_needed =
                |member| oldest.get(member).is_some_and(|&start_ns| start_ns <= lingering.until_ns);
            now_ns > lingering.until_ns && !lingering.group.members.iter().any(is_needed)
        };
        let done: Vec<_> = self.lingering.extract_if(.., is_done).collect();
        done.into_iter().for_each(|lingering| self.close(lingering.group.links));
    }

    /// A forked child inherits the breakpoints, and would trap on them unseen for ever. Whenever a link closes,
    /// the kernel clears its sites from every process that no link wants; so an idle one is made, and closed.
    pub fn clear_inherited_breakpoints(&mut self, plan: &Plan) {
        // With perf links the kernel clears them itself, at the child's first hit.
        if self.pid.is_none() || self.kernel.attach == Attach::Perf {
            return;
        }
        let idle = Site::default().with_function(FunctionId::MAX_FUNCTIONS - 1);
        for (index, object) in plan.objects.iter().enumerate() {
            let armed = plan
                .all()
                .filter(|(number, planned)| planned.home == Home::Object(index) && self.is_armed(*number));
            let offsets: BTreeSet<(u64, u64)> = armed
                .flat_map(|(_, planned)| &planned.sites)
                .map(|site| (site.offset, site.semaphore))
                .collect();
            let sites: Vec<_> = offsets
                .into_iter()
                .map(|(offset, semaphore)| UserSite { offset, semaphore, site: idle })
                .collect();
            match self.kernel.link_user(&object.pinned_path(), &sites, Some(std::process::id()), false) {
                Ok(links) => self.close(links),
                Err(error) => log::debug!("cannot clear inherited breakpoints: {error:#}"),
            }
        }
    }

    /// Closing blocks, so each link is closed on a thread of its own.
    pub fn close(&mut self, links: Vec<Link>) {
        for link in links {
            self.closing.spawn_blocking(move || drop(link));
        }
    }

    /// Blocks until everything that is closing has closed.
    pub fn finish_closing(&mut self) {
        while self.is_closing() {
            if self.closing.try_join_next().is_none() {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
    }

    pub fn is_closing(&self) -> bool {
        !self.closing.is_empty()
    }

    /// Resolves once everything that is closing now has closed.
    pub fn closed(&mut self) -> impl Future<Output = ()> + use<> {
        let closing = std::mem::take(&mut self.closing);
        async move { drop(closing.join_all().await) }
    }

    fn unlink(&mut self, plan: &Plan, numbers: &[u32]) {
        let ids: BTreeSet<u64> = numbers.iter().filter_map(|number| self.group_of.remove(number)).collect();
        ids.into_iter().for_each(|id| self.replace_group(plan, id, &[]));
    }

    /// Makes a new link for the members that still belong to the group, and for `newcomers`.
    fn replace_group(&mut self, plan: &Plan, id: u64, newcomers: &[u32]) {
        let Some(old) = self.groups.remove(&id) else { return };
        let rest: Vec<u32> =
            old.members.into_iter().filter(|member| self.group_of.remove(member).is_some()).collect();
        self.make_group(plan, &[&rest, newcomers].concat());
        // A session reports only the returns of calls that began under it.
        if self.kernel.attach == Attach::Session {
            let by_trampoline = |number: &u32| {
                plan.get(*number).sites.iter().any(|planned| planned.site.ends_by(Ending::Trampoline))
            };
            let bridge = self.link_exits(plan, &rest.into_iter().filter(by_trampoline).collect::<Vec<_>>());
            self.lingering
                .extend(bridge.map(|group| Lingering { group, until_ns: monotonic_ns() + SETTLING_NS }));
        }
        self.close(old.links);
    }

    /// One refused site fails a whole link, so a group that fails is tried again in halves.
    fn make_group(&mut self, plan: &Plan, members: &[u32]) {
        if members.is_empty() {
            return;
        }
        for &number in members {
            let generation = &self.kernel.tables.function(number).generation;
            generation.set(generation.get() + 1);
        }
        match self.link(plan, members, false) {
            Ok(links) => {
                self.next_group += 1;
                self.group_of.extend(members.iter().map(|&number| (number, self.next_group)));
                self.groups.insert(self.next_group, Group { members: members.to_vec(), links });
                members.iter().for_each(|&number| self.set_flag(number, true));
            }
            Err(error) if members.len() == 1 => {
                self.set_flag(members[0], false);
                self.abandon_calls(members[0]);
                self.refusals.push((members[0], error));
            }
            Err(_) => members.chunks(members.len().div_ceil(2)).for_each(|half| self.make_group(plan, half)),
        }
    }

    fn link_exits(&mut self, plan: &Plan, members: &[u32]) -> Option<Group> {
        members.first()?;
        Some(Group { members: members.to_vec(), links: self.link(plan, members, true).ok()? })
    }

    fn link(&mut self, plan: &Plan, members: &[u32], exits_only: bool) -> Result<Vec<Link>> {
        let first = plan.get(members[0]);
        let module = match &first.home {
            Home::Kernel { module } => module.as_deref(),
            Home::Object(object) => {
                ensure!(!plan.objects[*object].has_changed(), "its file has been overwritten");
                let stamped = |&number: &u32| {
                    let generation = self.kernel.tables.function(number).generation.get();
                    plan.get(number).sites.iter().map(move |planned| UserSite {
                        offset: planned.offset,
                        semaphore: planned.semaphore,
                        site: planned.site.with_generation(generation),
                    })
                };
                let sites: Vec<_> = members.iter().flat_map(stamped).collect();
                return self.kernel.link_user(
                    &plan.objects[*object].pinned_path(),
                    &sites,
                    self.pid,
                    exits_only,
                );
            }
        };
        // A span has no sites of its own.
        if first.sites.is_empty() {
            return Ok(Vec::new());
        }
        let mut try_one = |how| match (how, &first.sites[..]) {
            (KernelAttach::Fentry, [only]) => {
                self.kernel.link_fentry(module, &first.function.symbol, only.site)
            }
            (KernelAttach::Fentry, _) => Err(anyhow!("fentry cannot tell apart its copies")),
            (_, sites) => sites.iter().try_fold(Vec::new(), |mut links, planned| {
                links.extend(self.kernel.link_kprobe(planned.address, planned.site)?);
                Ok(links)
            }),
        };
        let (first_choice, second_choice) = match self.kernel_attach {
            KernelAttach::Auto if first.is_exact || !Kernel::has_kprobes() => {
                (KernelAttach::Fentry, KernelAttach::Kprobe)
            }
            KernelAttach::Auto => (KernelAttach::Kprobe, KernelAttach::Fentry),
            how => return try_one(how),
        };
        try_one(first_choice).or_else(|first_error| {
            try_one(second_choice).map_err(|error| anyhow!("{first_error:#}, and {error:#}"))
        })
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
