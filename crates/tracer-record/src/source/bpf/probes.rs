//! The kernel half as a [`Source`].

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tracer_common::capture::Descriptor;
use tracer_common::id::FunctionId;
use tracer_common::lifecycle::Notice;
use tracer_common::sample::Rate;
use tracer_common::site::{Ending, Site};
use tracer_common::tables::Function;
use tracer_spec::MeterSpec;
use tracer_symbols::ObjectFile;
use tracer_symbols::locate::Search;
use tracer_symbols::processes::Scope;
use tracer_trace::model::GapCause;

use super::arming::Arming;
use super::family::Family;
use super::guardian::{Guardian, Link};
use super::leases::{self, Leases};
use super::links::{Attach, Kernel, KernelAttach};
use super::metering::Metering;
use super::records::RingRecords;
use super::rings::{Alarms, Inbox};
use super::sys;
use super::tables::Tables;
use super::taps::{self, TapLinks};
use crate::clock::monotonic_ns;
use crate::plan::{Home, Plan, Planned, Returns};
use crate::source::claims::Claims;
use crate::source::{Change, Gap, Prices, Probe, Source, State, TapCosts, Taps, Troubles, Verdict};

/// Room for functions that `ctl probe add` and replaced libraries bring, beyond as many again as there are.
const SPARE_FUNCTIONS: u32 = 1 << 16;
/// What placing one breakpoint and removing it again takes from a running process: page copies and TLB flushes.
const ARMING_NS_A_SITE: f64 = 5000.0;

pub struct Options {
    pub ring_size: usize,
    pub records_waits: bool,
    pub attach: Attach,
    pub kernel_attach: KernelAttach,
    pub max_sites: usize,
}

pub struct Probes {
    pub tables: Arc<Tables>,
    pub metering: Metering,
    arming: Arming,
    family: Family,
    leases: Leases,
    taps: TapLinks,
    /// On the tracepoints that report forks, execs and exits.
    tracepoints: Vec<Link>,
    /// How many of the plan's functions the kernel half knows.
    known: usize,
    /// With their keys in the kernel's map.
    descriptors: HashMap<Descriptor, u32>,
    /// The calls that the kernel had skipped when that was last reported, and when that was.
    skipped: (u64, u64),
}

impl Probes {
    /// Loads the kernel half and measures its costs. Nothing is recorded until [`Self::start`].
    pub fn load(
        guardian: Guardian,
        plan: &Plan,
        search: &Search,
        options: &Options,
    ) -> Result<(Self, RingRecords, Alarms, Inbox<Notice>)> {
        let capacity = (2 * plan.end() + SPARE_FUNCTIONS).min(FunctionId::MAX_FUNCTIONS - 1);
        let (has_trampolines, scope) = (plan.options.returns == Returns::Trampoline, &search.scope);
        let (mut kernel, mut channels) =
            Kernel::load(guardian, capacity, options.ring_size, has_trampolines)?;
        let calibration_links = kernel.calibrate(options.attach, &mut channels.rings)?;
        let has_tests = !plan.options.capture.when.is_empty()
            || plan.probed().any(|planned| planned.function.when.is_some());
        let tracepoints = kernel.follow_processes(matches!(scope, Scope::Cgroup(_)), has_tests)?;
        if options.records_waits {
            kernel.load_iterator()?;
        }
        let tables = Arc::clone(&kernel.tables);
        let mut arming =
            Arming::new(kernel, scope.is_probed_by_process(), options.kernel_attach, options.max_sites)?;
        arming.closer.close(calibration_links);
        tables.set_scope(scope, search.is_before_exec)?;
        let mut family = Family::new(scope);
        family.begin(&mut arming, plan);
        let probes = Self {
            tables: Arc::clone(&tables),
            metering: Metering::new(Arc::clone(&tables)),
            arming,
            family,
            leases: Leases::default(),
            taps: TapLinks::default(),
            tracepoints,
            known: 0,
            descriptors: HashMap::new(),
            skipped: (0, monotonic_ns()),
        };
        Ok((probes, RingRecords::new(channels.rings, tables), channels.alarms, channels.notices))
    }

    /// A stub knows a thread only by its pointer, so the daemon must learn who has which, and until when.
    pub fn report_threads(&mut self) -> Result<()> {
        self.tracepoints.extend(taps::watch_memory_releases(&mut self.arming.kernel)?);
        self.tables.settings().reports_threads.set(1);
        Ok(())
    }

    pub fn start(&mut self) {
        self.arming.kernel.trim();
        self.tables.settings().running.set(1);
    }

    /// Takes every probe off. Nothing is recorded any more.
    pub fn stop(&mut self) {
        self.tables.settings().running.set(0);
        self.arming.disarm_all();
        self.arming.closer.close(self.taps.take_links());
    }

    /// Stops, and returns once every record is in its ring.
    pub fn finish(&mut self, plan: &Plan, notices: Vec<Notice>) {
        self.family.finish(&mut self.arming, plan, notices);
        self.report_skipped_calls(plan);
        self.stop();
        self.add_gaps(self.guardian().take_last_cut().map(|cut_ns| Gap::unarmed(cut_ns, Guardian::CUT)));
        self.arming.closer.close(std::mem::take(&mut self.tracepoints));
        sys::wait_for_running_programs();
    }

    /// Resolves once the probes that have been taken off are gone.
    pub fn closed(&mut self) -> impl Future<Output = ()> + use<> {
        self.arming.closer.closed()
    }

    pub fn guardian(&self) -> Guardian {
        self.arming.kernel.guardian
    }

    pub fn attach(&self) -> Attach {
        self.arming.kernel.attach
    }

    /// Fails if these functions are too many for this kernel.
    pub fn check_size(&self, plan: &Plan, numbers: &[u32]) -> Result<()> {
        ensure!(
            plan.end() as usize <= self.tables.functions().len(),
            "this collection has no room for so many more functions\n  start another"
        );
        self.arming.check_size(plan, numbers)
    }

    /// If the guardian has taken the probes off: when that was, and the functions that were armed.
    pub fn take_cut(&mut self) -> Option<(u64, Vec<u32>)> {
        let cut_ns = self.guardian().take_cut()?;
        self.taps.forget(&self.tables);
        Some((cut_ns, self.arming.disarm_all()))
    }

    /// The processes of `--pid` or of a command; `None` in a scope of another kind.
    pub fn family(&self) -> Option<Vec<u32>> {
        self.family.pids()
    }

    /// How many processes may have made calls while they had no probes.
    pub fn late_processes(&self) -> usize {
        self.family.late
    }

    pub fn follow_family(&mut self, plan: &Plan, notices: Vec<Notice>) {
        self.family.take(&mut self.arming, plan, notices);
    }

    pub(in crate::source) fn claims(&self) -> Arc<Claims> {
        Arc::clone(&self.arming.claims)
    }

    /// These functions get links only in the processes in which they [fall back](Self::fall_back).
    pub fn leave_to_patches(&mut self, numbers: Vec<u32>) {
        self.arming.patched.extend(numbers);
    }

    pub fn fall_back(&mut self, plan: &Plan, pid: u32, numbers: &[u32]) {
        self.arming.fall_back(plan, pid, numbers);
    }

    /// For a process that may have made calls that no engine saw.
    pub fn add_gaps(&mut self, gaps: impl IntoIterator<Item = Gap>) {
        self.arming.gaps.extend(gaps);
    }

    pub fn has_leases(&self) -> bool {
        self.leases.has_any()
    }

    pub fn yield_to_writers(&mut self, plan: &Plan) {
        self.leases.yield_to_writers(&mut self.arming, plan);
    }

    /// While any probe of an overwritten file is left, the kernel remembers its old instruction.
    pub fn is_ready_for_rewritten(&mut self, file: &ObjectFile) -> bool {
        !self.arming.closer.is_busy() && !leases::has_writer(&file.file)
    }

    /// Since when a file that was written over has been without probes.
    pub fn take_overwritten_ns(&mut self) -> Option<u64> {
        self.leases.overwritten_ns.take()
    }

    /// To be called a few times a second.
    pub fn tidy(&mut self, plan: &mut Plan) {
        self.arming.tidy();
        self.arming.kernel.flush_log();
        self.leases.renew(&mut self.arming, plan);
        self.family.clear_stray_breakpoints(&mut self.arming, plan);
    }

    /// Catches up with what no notice tells of. To be called about once a second.
    pub fn sweep(&mut self, plan: &Plan) {
        self.metering.sweep();
        self.taps.follow_cpus(&mut self.arming.kernel).unwrap_or_else(|error| log::debug!("{error:#}"));
        self.family.reconcile(&mut self.arming, plan);
        self.report_skipped_calls(plan);
    }

    fn report_skipped_calls(&mut self, plan: &Plan) {
        let calls = self.arming.skipped_calls();
        let (before, since_ns) = std::mem::replace(&mut self.skipped, (calls, monotonic_ns()));
        if calls > before {
            let lost = (calls - before) * if plan.options.returns == Returns::Off { 1 } else { 2 };
            self.arming.gaps.push(Gap { cause: GapCause::Skipped, lost, since_ns, detail: String::new() });
        }
    }

    /// Returns the key of the function's descriptor in the kernel's map, or 0 if it captures nothing.
    fn add_descriptor(&mut self, planned: &Planned) -> Result<u32> {
        let Some(descriptor) = planned.capture.as_ref().and_then(|capture| capture.descriptor()) else {
            return Ok(0);
        };
        let next = self.descriptors.len() as u32 + 1;
        if !self.descriptors.contains_key(&descriptor) {
            self.tables.add_descriptor(next, &descriptor)?;
        }
        Ok(*self.descriptors.entry(descriptor).or_insert(next))
    }

    /// Loads the programs that capture values and meter. Kernel functions get them only by being probed anew.
    fn enrich(&mut self, plan: &Plan) -> Result<()> {
        self.arming.kernel.enrich()?;
        let in_kernel = plan.all().filter(|(_, planned)| matches!(planned.home, Home::Kernel { .. }));
        let armed: Vec<u32> =
            in_kernel.map(|(number, _)| number).filter(|&number| self.arming.is_armed(number)).collect();
        if !armed.is_empty() {
            self.arming
                .gaps
                .push(Gap::unarmed(monotonic_ns(), "the kernel's functions were being probed anew"));
            self.arming.disarm_now(plan, &armed);
            self.arming.closer.wait();
            self.arming.arm(plan, &armed);
        }
        Ok(())
    }
}

impl Source for Probes {
    fn state(&self) -> &dyn State {
        &*self.tables
    }

    fn now_ns(&self) -> u64 {
        monotonic_ns()
    }

    fn describe(&self) -> (String, u64) {
        (<&str>::from(self.attach()).to_owned(), self.arming.kernel.call_cost_ns())
    }

    /// Those of the costliest way in and the costliest way out.
    fn prices(&self, plan: &Plan, number: u32) -> Prices {
        let planned = plan.get(number);
        let (costs, in_kernel) = (&self.tables.settings().costs, matches!(planned.home, Home::Kernel { .. }));
        if planned.is_syscall() {
            let recorded_call = 2.0 * f64::from(costs.kernel.get() + costs.record.get());
            return Prices {
                recorded_call,
                counted_call: costs.tap.get().max(costs.record.get() / 2).max(1).into(),
                arming: 0.0,
            };
        }
        let sites = || planned.sites.iter().map(|planned| planned.site);
        let trap = |site: Site| match in_kernel {
            true => costs.kernel.get(),
            false if site.has(Site::STEPPED) => costs.stepped.get(),
            false => costs.emulated.get(),
        };
        let is_way_out = |site: &Site| site.is_exit() && !site.is_entry();
        let way_in = sites().filter(|site| !is_way_out(site)).map(trap).max().unwrap_or(0);
        let traps = f64::from(way_in + sites().filter(is_way_out).map(trap).max().unwrap_or(0));
        let trampoline = match sites().any(|site| site.ends_by(Ending::Trampoline)) {
            true => f64::from(if in_kernel { costs.kernel.get() } else { costs.trampoline.get() }),
            false => 0.0,
        };
        Prices {
            recorded_call: traps + trampoline + 2.0 * f64::from(costs.record.get()),
            counted_call: if planned.reenters { traps } else { way_in.into() },
            arming: ARMING_NS_A_SITE * planned.sites.len() as f64,
        }
    }

    fn prepare(&mut self, plan: &Plan, change: &Change) -> Result<()> {
        self.check_size(plan, change.selected)?;
        for (number, planned) in plan.all().skip(self.known) {
            let descriptor = self.add_descriptor(planned)?;
            let function = self.tables.function(number);
            function.capture.set(descriptor);
            function.id.set(planned.id.0);
            function.flags.set(
                (u32::from(planned.reenters) * Function::REENTERS)
                    | (u32::from(planned.has_no_exits()) * Function::POINTS)
                    | (u32::from(planned.is_essential()) * Function::ESSENTIAL),
            );
        }
        taps::fill_table(&self.tables, plan);
        // The programs on system calls are always rich, and need no others.
        let mut probed = plan.all().filter(|(_, planned)| !planned.is_syscall());
        let is_plain = probed
            .all(|(number, _)| change.chain.is_empty() && self.tables.function(number).capture.get() == 0);
        if !self.arming.kernel.is_rich() && !is_plain {
            self.enrich(plan)?;
        }
        self.known = plan.end() as usize - 1;
        if change.restarts_chain {
            self.metering.install(plan, change.chain, self.arming.kernel.call_cost_ns());
        }
        self.metering.tag_new_functions(plan);
        self.arming.is_governed =
            change.overhead.is_some() || change.chain.iter().any(MeterSpec::can_disable);
        self.arming.selected = change.selected.len();
        self.family.overhead = change.overhead;
        self.leases.take(plan);
        Ok(())
    }

    fn set_modes(&mut self, plan: &Plan, modes: &[(u32, Probe)]) {
        let (mut on, mut draining, mut off) = (Vec::new(), Vec::new(), Vec::new());
        for &(number, probe) in modes {
            let (function, mut is_armed) = (self.tables.function(number), self.arming.is_armed(number));
            // A function that is only counted has other links than one that is recorded.
            if is_armed && function.has(Function::THROTTLED) != (probe == Probe::Counting) {
                off.push(number);
                is_armed = false;
            } else if matches!(probe, Probe::Off | Probe::Throttled) {
                off.push(number);
            }
            match probe {
                Probe::On(_) | Probe::Counting if !is_armed => on.push(number),
                Probe::Draining if is_armed => draining.push(number),
                _ => {}
            }
        }
        // What is slowing the program goes first.
        self.arming.disarm_now(plan, &off);
        self.arming.disarm_gently(plan, &draining);
        for &(number, probe) in modes {
            let function = self.tables.function(number);
            let is_throttled = matches!(probe, Probe::Counting | Probe::Throttled);
            function.flags.set(
                function.flags.get() & !Function::THROTTLED | (u32::from(is_throttled) * Function::THROTTLED),
            );
            function.window_calls.set(0);
            function
                .rate
                .set(if let Probe::On(rate) = probe { rate } else { Rate::new(Rate::MAX_INTERVAL, true) }.0);
        }
        self.arming.arm(plan, &on);
    }

    fn set_filters(&mut self, plan: &Plan, passing: &[u32]) {
        let is_passing = |number| passing.binary_search(&number).is_ok();
        self.tables.set_filters((1..plan.end()).map(|number| (number, is_passing(number), false)));
    }

    fn set_alarm(&mut self, number: u32, spent_ns: u64) {
        let alarm = &self.tables.function(number).alarm_ns;
        // A needless write would take the cache line from the thread that is hitting the function.
        if alarm.get() != spent_ns {
            alarm.set(spent_ns);
        }
    }

    fn verdict(&self, number: u32) -> Verdict {
        let (chain, function) = (self.tables.settings().metering.get(), self.tables.function(number));
        match chain {
            0 => Verdict::default(),
            _ => Verdict {
                is_hotspot: function.hotspot_in.get() == chain,
                disabled_by: function.disabled_by(chain),
            },
        }
    }

    fn set_taps(&mut self, taps: Taps) -> Result<()> {
        self.taps.set(&mut self.arming.kernel, taps)
    }

    fn tap_costs(&self, plan: &Plan) -> TapCosts {
        taps::costs(&self.tables, plan)
    }

    fn take_troubles(&mut self) -> Troubles {
        Troubles {
            refusals: std::mem::take(&mut self.arming.refusals),
            gaps: std::mem::take(&mut self.arming.gaps),
        }
    }
}
