//! The kernel half and the patch engine as one [`Source`]. Without `--engine patch`, it is the former alone.

use std::collections::HashSet;

use anyhow::{Context, Result};
use tokio::sync::mpsc::UnboundedSender;
use tracer_common::lifecycle::Notice;
use tracer_symbols::locate::Search;
use tracer_symbols::processes::{Children, Scope};

use super::bpf::Probes;
use super::patch::{Patches, WithHits};
use super::{Change, Prices, Probe, Source, State, TapCosts, Taps, Troubles, Verdict};
use crate::plan::{Engine, Plan};

pub struct Engines {
    pub probes: Probes,
    patches: Option<Patches>,
    follows_children: bool,
}

impl Engines {
    /// The functions whose alarms the patch engine finds ringing are sent to `alarms`.
    pub fn new(
        mut probes: Probes,
        plan: &Plan,
        search: &Search,
        ring_size: usize,
        alarms: UnboundedSender<u32>,
    ) -> Result<Self> {
        let mut patches = (plan.options.engine == Engine::Patch)
            .then(|| Patches::new(&probes, ring_size, alarms))
            .transpose()?;
        if let Some(patches) = &mut patches {
            probes.report_threads().context("cannot follow the threads of patched processes")?;
            probes.guardian().expect_patches();
            probes
                .family()
                .into_iter()
                .flatten()
                .filter(|_| !search.is_before_exec)
                .for_each(|pid| patches.add_process(pid));
        }
        let follows_children = matches!(search.scope, Scope::Process { children: Children::Followed, .. });
        Ok(Self { probes, patches, follows_children })
    }

    /// What a hit on a stub costs the thread that makes it, a call by uprobe, and a call in the kernel.
    pub fn costs(&self) -> [u32; 3] {
        let costs = &self.probes.tables.settings().costs;
        let hit_ns = self.patches.as_ref().map_or(0, Patches::hit_ns);
        [hit_ns as u32, self.probes.describe().1 as u32, 2 * (costs.kernel.get() + costs.record.get())]
    }

    /// How much of the daemon's own time is in the prices of functions.
    pub fn booked_ns(&self) -> u64 {
        self.patches.as_ref().map_or(0, Patches::booked_ns)
    }

    /// Adds the patch engine's hits to the kernel half's records.
    pub fn with_hits<R>(&self, records: R) -> WithHits<R> {
        Patches::add_hits(self.patches.as_ref(), records)
    }

    fn with_patches(&mut self, work: impl FnOnce(&mut Patches, &mut Probes)) {
        if let Some(patches) = &mut self.patches {
            work(patches, &mut self.probes);
        }
    }

    /// Lets a command that has been held begin, by `release`.
    pub fn launch(&mut self, plan: &Plan, pid: u32, release: impl FnOnce()) {
        match &mut self.patches {
            Some(patches) => patches.launch(&mut self.probes, plan, pid, release),
            None => release(),
        }
    }

    /// A child is patched before it gets its uprobes, so that the gap which those state covers both.
    pub fn follow_family(&mut self, plan: &Plan, notices: Vec<Notice>) {
        let follows_children = self.follows_children;
        self.with_patches(|patches, probes| patches.follow_family(probes, plan, &notices, follows_children));
        self.probes.follow_family(plan, notices);
    }

    pub fn note_open_calls(&mut self, time_ns: u64, open: &HashSet<u32>) {
        self.with_patches(|patches, _| patches.note_open_calls(time_ns, open));
    }

    /// To be called a few times a second.
    pub fn tidy(&mut self, plan: &mut Plan) {
        self.with_patches(|patches, probes| patches.tidy(probes, plan));
        self.probes.tidy(plan);
    }

    /// If the guardian has taken the probes off: when that was, and the functions that were armed.
    pub fn take_cut(&mut self, plan: &Plan) -> Option<(u64, Vec<u32>)> {
        let cut = self.probes.take_cut()?;
        self.with_patches(|patches, probes| {
            patches.set_modes(&Vec::from_iter(cut.1.iter().map(|&number| (number, Probe::Off))));
            patches.recover(probes, plan);
        });
        Some(cut)
    }

    /// Takes every probe and patch off. Nothing is recorded any more.
    pub fn stop(&mut self, plan: &Plan) {
        self.probes.stop();
        if let Some(mut patches) = self.patches.take() {
            patches.stop(&mut self.probes, plan);
        }
    }

    /// Stops, and returns once every record is in its ring.
    pub fn finish(&mut self, plan: &Plan, notices: Vec<Notice>) {
        self.probes.finish(plan, notices);
        self.stop(plan);
    }
}

impl Source for Engines {
    fn state(&self) -> &dyn State {
        self.probes.state()
    }

    fn now_ns(&self) -> u64 {
        self.probes.now_ns()
    }

    fn describe(&self) -> (String, u64) {
        let (attach, cost_ns) = self.probes.describe();
        self.patches
            .as_ref()
            .map_or((attach.clone(), cost_ns), |patches| (format!("patch, {attach}"), 2 * patches.hit_ns()))
    }

    fn prices(&self, plan: &Plan, number: u32) -> Prices {
        let patched = self.patches.as_ref().and_then(|patches| patches.prices(plan, number));
        patched.unwrap_or_else(|| self.probes.prices(plan, number))
    }

    fn prepare(&mut self, plan: &Plan, change: &Change) -> Result<()> {
        let Some(patches) = &mut self.patches else { return self.probes.prepare(plan, change) };
        let is_metered = !change.chain.is_empty();
        patches.make_way(&mut self.probes, plan, is_metered)?;
        self.probes.prepare(plan, change)?;
        self.probes.leave_to_patches(patches.learn(plan));
        patches.select(&mut self.probes, plan, change.selected, is_metered);
        Ok(())
    }

    fn set_modes(&mut self, plan: &Plan, modes: &[(u32, Probe)]) {
        self.with_patches(|patches, _| patches.set_modes(modes));
        self.probes.set_modes(plan, modes);
    }

    fn set_filters(&mut self, plan: &Plan, passing: &[u32]) {
        self.with_patches(|patches, _| patches.set_filters(passing));
        self.probes.set_filters(plan, passing);
    }

    fn limit_idle_cost(&mut self, plan: &Plan, allowance: f64) -> (u64, Vec<u32>) {
        let limit = |patches: &mut Patches| patches.limit_idle_cost(&mut self.probes, plan, allowance);
        self.patches.as_mut().map(limit).unwrap_or_default()
    }

    fn set_alarm(&mut self, number: u32, spent_ns: u64) {
        self.probes.set_alarm(number, spent_ns);
    }

    fn verdict(&self, number: u32) -> Verdict {
        self.probes.verdict(number)
    }

    fn set_taps(&mut self, taps: Taps) -> Result<()> {
        self.probes.set_taps(taps)
    }

    fn tap_costs(&self, plan: &Plan) -> TapCosts {
        self.probes.tap_costs(plan)
    }

    fn take_troubles(&mut self) -> Troubles {
        self.probes.take_troubles()
    }
}
