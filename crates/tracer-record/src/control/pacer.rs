//! Says when the governor has work, and reads the clocks for it.

use std::time::Duration;

use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until};
use tracer_text::{say, warn, whole_percent};

use super::collection::Collection;
use super::cpu::CpuClock;
use super::governor::{Clocks, Governor, SWEEP_INTERVAL_NS};
use crate::clock::{cpu_time_of, monotonic_ns};
use crate::source::Gap;
use crate::source::bpf::{Alarms, Guardian};
use crate::source::engines::Engines;

/// An unbudgeted run gets its hint once the probes have taken this long, and this share of the CPU time.
const HINT_AFTER_NS: u64 = 1_000_000_000;
const HINT_ABOVE_SHARE: f64 = 0.25;

/// Under a budget, the guardian takes the probes off if the event loop is silent for this long.
pub const STALL_LIMIT: Duration = Duration::from_secs(1);

pub struct Pacer {
    alarms: AsyncFd<Alarms>,
    patch_alarms: UnboundedReceiver<u32>,
    pub cpu: CpuClock,
    next_step: Instant,
    next_sweep: Instant,
    pub started: Instant,
    /// The probes' time and the traced CPU time when the recent overhead was last asked for, and when that was.
    reported: (u64, u64, Instant),
    has_warned_of_cost: bool,
}

impl Pacer {
    pub fn new(alarms: Alarms, patch_alarms: UnboundedReceiver<u32>) -> std::io::Result<Self> {
        // SAFETY: the ring owns its descriptor, and never changes it.
        let (alarms, now) = (unsafe { AsyncFd::register(alarms) }?, Instant::now());
        let cpu = CpuClock::default();
        Ok(Self {
            alarms,
            patch_alarms,
            cpu,
            next_step: now,
            next_sweep: now,
            started: now,
            reported: (0, 0, now),
            has_warned_of_cost: false,
        })
    }

    /// Resolves with the functions that have rung, or with `None` when a step or a sweep is due.
    pub async fn due(&mut self) -> Option<Vec<u32>> {
        tokio::select! {
            biased;
            Ok(mut ready) = self.alarms.readable_mut() => {
                ready.clear_ready();
                Some(ready.get_inner_mut().take())
            }
            Some(first) = self.patch_alarms.recv() => {
                Some([first].into_iter().chain(std::iter::from_fn(|| self.patch_alarms.try_recv().ok())).collect())
            }
            () = sleep_until(self.next_step.min(self.next_sweep)) => None,
        }
    }

    pub fn serve(&mut self, collection: &mut Collection<Engines>, alarms: Option<Vec<u32>>) {
        if let Some(numbers) = alarms {
            return collection.take_alarms(numbers);
        }
        let began = Instant::now();
        if began >= self.next_sweep {
            self.sweep(collection);
            // With very many functions or processes, looking at them all takes time too. It must leave some for the rest.
            self.next_sweep = Instant::now()
                + Duration::from_nanos(SWEEP_INTERVAL_NS).max(began.elapsed() * 20).min(STALL_LIMIT / 2);
        }
        let began = Instant::now();
        collection.step();
        // Placing probes holds up the target's page faults, so it is given a rest after each wave.
        let pause = Duration::from_nanos(collection.pause_ns()).max(began.elapsed() * 2);
        self.next_step = Instant::now() + pause.min(STALL_LIMIT / 2);
    }

    /// Looks at every function and process.
    pub fn sweep(&mut self, collection: &mut Collection<Engines>) {
        if let Some((cut_ns, numbers)) = collection.with_source(|engines, plan| engines.take_cut(plan)) {
            collection.recover(&numbers, Gap::unarmed(cut_ns, Guardian::CUT));
            warn(Guardian::CUT);
        }
        collection.with_source(|Engines { probes, .. }, _| probes.metering.read_gauges());
        self.cpu.follow(collection.source().probes.tables.pids(), monotonic_ns());
        let own_ns =
            cpu_time_of(std::process::id()).unwrap_or(0).saturating_sub(collection.source().booked_ns());
        collection.sweep(Clocks {
            now_ns: monotonic_ns(),
            traced_ns: self.cpu.total_ns,
            own_ns,
            taps_ns: collection.tap_cost_ns(),
        });
    }

    /// The share of the processes' CPU time that the probes have taken.
    pub fn overhead(&self, governor: &Governor) -> f64 {
        (governor.spent_ns as f64 / governor.basis_ns(self.cpu.total_ns, self.started.elapsed())).min(1.0)
    }

    /// Likewise, since the last call.
    pub fn recent_overhead(&mut self, governor: &Governor) -> f64 {
        let now = (governor.spent_ns, self.cpu.total_ns, Instant::now());
        let (spent_ns, cpu_ns, then) = std::mem::replace(&mut self.reported, now);
        ((now.0 - spent_ns) as f64 / governor.basis_ns(now.1 - cpu_ns, then.elapsed())).min(1.0)
    }

    /// Says so, once, if the probes are costing more than the user can have meant.
    pub fn warn_of_cost(&mut self, governor: &Governor, budget: Option<f64>) {
        let overhead = self.overhead(governor);
        let share = whole_percent(overhead);
        match budget {
            _ if self.has_warned_of_cost => {}
            None if governor.spent_ns > HINT_AFTER_NS && overhead > HINT_ABOVE_SHARE => say(format!(
                "hint: the probes take about {share} of the traced CPU time\n  cap that with --overhead 5%, or now with `tracer ctl overhead 5%`"
            )),
            _ if governor.is_broken_by_kept(governor.basis_ns(self.cpu.total_ns, self.started.elapsed())) => {
                warn(format!(
                    "functions that are never throttled break the overhead budget: the probes take about {share}\n  narrow --keep and --snapshot-on"
                ))
            }
            _ => return,
        }
        self.has_warned_of_cost = true;
    }
}
