//! Attaches the programs that see whole processes: on system calls, on the scheduler, and on a timer.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, anyhow};
use aya_obj::generated::{perf_sw_ids, perf_type_id};

use super::links::{Kernel, open_probe};
use super::sys::{self, attach_type};
use super::{Link, Tables};
use crate::clock::monotonic_ns;
use crate::plan::{Home, Plan};
use crate::source::{TapCosts, Taps};
use crate::syscall;

/// An end is watched before any beginning is.
const SYSCALL_TRACEPOINTS: [&str; 2] = ["sys_exit", "sys_enter"];
const SWITCH_TRACEPOINTS: [&str; 3] = ["sched_waking", "sched_switch", "netif_rx"];
const RESUME_TRACEPOINT: &str = "sched_exit_tp";
const RESUME_FUNCTION: &str = "finish_task_switch";
const RESUME_SYMBOLS: [&CStr; 2] = [c"finish_task_switch.isra.0", c"finish_task_switch"];

/// What things cost, in plain records. A wait's and a sample's include the daemon's unwinding.
const RECORDS_A_SWITCH: u64 = 4;
const RECORDS_A_STACK: u64 = 80;

#[derive(Default)]
pub struct TapLinks {
    syscalls: Vec<Link>,
    switches: Vec<Link>,
    /// A kprobe takes long to remove, so this stays once it is there. It does nothing while switches are not watched.
    resume_kprobe: Option<Link>,
    has_resume_tracepoint: bool,
    /// By CPU.
    samplers: BTreeMap<u32, Link>,
}

impl TapLinks {
    pub fn set(&mut self, kernel: &mut Kernel, taps: Taps) -> Result<()> {
        let tables = std::sync::Arc::clone(&kernel.tables);
        let system = &tables.settings().system;
        if taps.syscalls == self.syscalls.is_empty() {
            self.set_syscalls(kernel, taps.syscalls).context("cannot record system calls")?;
        }
        system.threshold_ns.set(taps.waits.unwrap_or(0));
        if taps.waits.is_some() == self.switches.is_empty() {
            system.watched_ns.set(0);
            self.switches.clear();
            if taps.waits.is_some() {
                self.watch_switches(kernel).context("cannot record waits")?;
                system.watched_ns.set(monotonic_ns());
            }
        }
        let period_ns = taps.samples.map_or(0, |period_ns| period_ns.min(u32::MAX.into()) as u32);
        if period_ns != system.sample_period_ns.get() {
            self.samplers.clear();
            system.sample_period_ns.set(period_ns);
            self.follow_cpus(kernel).context("cannot take samples")?;
        }
        system.signal_limit.set(taps.signals.map_or(0, |more| system.signals.get() + more.max(1)));
        Ok(())
    }

    /// The guardian has closed the links.
    pub fn forget(&mut self, tables: &Tables) {
        tables.settings().system.watched_ns.set(0);
        tables.settings().system.sample_period_ns.set(0);
        abandon_syscalls(tables);
        *self = Self { resume_kprobe: self.resume_kprobe.take(), ..Self::default() };
    }

    /// For the caller to close at leisure.
    pub fn take_links(&mut self) -> Vec<Link> {
        let Self { syscalls, switches, resume_kprobe, samplers, .. } = std::mem::take(self);
        syscalls.into_iter().chain(switches).chain(resume_kprobe).chain(samplers.into_values()).collect()
    }

    /// Samples on each CPU that is online.
    pub fn follow_cpus(&mut self, kernel: &mut Kernel) -> Result<()> {
        let period_ns @ 1.. = kernel.tables.settings().system.sample_period_ns.get() else { return Ok(()) };
        let online =
            aya::util::online_cpus().map_err(|(path, error)| anyhow!("cannot read {path}: {error}"))?;
        self.samplers.retain(|cpu, _| online.contains(cpu));
        for cpu in online {
            if self.samplers.contains_key(&cpu) {
                continue;
            }
            let timer = sys::open_perf_event(-1, cpu as i32, |event| {
                event.type_ = perf_type_id::PERF_TYPE_SOFTWARE as u32;
                event.config = perf_sw_ids::PERF_COUNT_SW_CPU_CLOCK as u64;
                event.__bindgen_anon_1.sample_period = period_ns.into();
                event.set_exclude_idle(1);
            })?;
            let link = link_event(kernel, "sample", timer)?;
            self.samplers.insert(cpu, kernel.guardian.adopt(link));
        }
        Ok(())
    }

    fn set_syscalls(&mut self, kernel: &mut Kernel, is_on: bool) -> Result<()> {
        if !is_on {
            self.syscalls.drain(..).rev().for_each(drop);
            abandon_syscalls(&kernel.tables);
            return Ok(());
        }
        let untapped_ns = (kernel.tables.settings().costs.tap.get() == 0).then(time_syscall);
        self.syscalls = attach(kernel, &SYSCALL_TRACEPOINTS)?;
        if let Some(untapped_ns) = untapped_ns {
            // The tracer is out of scope. A process in scope pays for a lookup and a count besides.
            let costs = &kernel.tables.settings().costs;
            costs.tap.set(time_syscall().saturating_sub(untapped_ns) + costs.record.get() / 2 + 1);
            log::debug!("seeing a system call costs {} ns", costs.tap.get());
        }
        Ok(())
    }

    fn watch_switches(&mut self, kernel: &mut Kernel) -> Result<()> {
        let mut names = SWITCH_TRACEPOINTS.to_vec();
        if self.resume_kprobe.is_none() {
            self.has_resume_tracepoint =
                self.has_resume_tracepoint || kernel.has_tracepoint(RESUME_TRACEPOINT);
            if self.has_resume_tracepoint {
                names.insert(0, RESUME_TRACEPOINT);
            } else {
                let open = |symbol| open_probe("kprobe", Some((symbol, 0)), 0, false, None);
                let event = open(RESUME_SYMBOLS[0]).or_else(|_| open(RESUME_SYMBOLS[1]));
                let link =
                    link_event(kernel, RESUME_FUNCTION, event.context("it takes kprobes, or Linux 6.16")?)?;
                self.resume_kprobe = Some(kernel.guardian.ignore(link));
            }
        }
        self.switches = attach(kernel, &names)?;
        Ok(())
    }
}

fn attach(kernel: &mut Kernel, names: &[&'static str]) -> Result<Vec<Link>> {
    kernel.programs.preload(&Vec::from_iter(names.iter().map(|&name| (name, attach_type::NONE))))?;
    let attach_one = |&name: &&'static str| {
        let program = kernel.programs.for_probes(name, attach_type::NONE)?;
        let link = sys::attach_tracepoint(program, &std::ffi::CString::new(name)?);
        Ok(kernel.guardian.adopt(link.with_context(|| format!("cannot attach to the tracepoint {name}"))?))
    };
    names.iter().map(attach_one).collect()
}

fn link_event(kernel: &mut Kernel, program: &'static str, event: OwnedFd) -> Result<OwnedFd> {
    Ok(sys::link_one(
        kernel.programs.for_probes(program, attach_type::NONE)?,
        attach_type::PERF_EVENT,
        Some(event),
        0,
    )?)
}

/// Reports the child of a `vfork` as done before its parent can run again.
pub fn watch_memory_releases(kernel: &mut Kernel) -> Result<Vec<Link>> {
    // The change that gave the tracepoint of exits a record of its own, in Linux 6.16, also made it early enough.
    let links = if kernel.types()?.has_type("trace_event_raw_sched_process_exit") {
        let program = kernel.programs.for_tracepoint("sched_prepare_exec")?;
        vec![sys::attach_tracepoint(&program, c"sched_prepare_exec")?]
    } else {
        let link = |symbol| {
            let event = open_probe("kprobe", Some((symbol, 0)), 0, false, None);
            link_event(kernel, "mm_release", event.context("it takes kprobes, or Linux 6.16")?)
        };
        [c"exec_mm_release", c"exit_mm_release"].into_iter().map(link).collect::<Result<_>>()?
    };
    Ok(links.into_iter().map(|link| kernel.guardian.ignore(link)).collect())
}

/// The quickest of a few rounds, in nanoseconds a call.
fn time_syscall() -> u32 {
    const CALLS: u64 = 64;
    let round = |_| {
        let start_ns = monotonic_ns();
        (0..CALLS).for_each(|_| _ = std::hint::black_box(rustix::process::getppid()));
        ((monotonic_ns() - start_ns) / CALLS) as u32
    };
    (0..8).map(round).min().unwrap_or(0)
}

/// The calls that are open will not be seen to end.
fn abandon_syscalls(tables: &Tables) {
    for epoch in syscall_functions(tables).map(|number| &tables.function(number).epoch) {
        epoch.set(epoch.get().wrapping_add(1));
    }
}

fn syscall_functions(tables: &Tables) -> impl Iterator<Item = u32> {
    tables.settings().system.syscalls.iter().map(|row| row.function.get()).filter(|&number| number != 0)
}

/// Tells the kernel half what each system call works on, and which function it is.
pub fn fill_table(tables: &Tables, plan: &Plan) {
    let rows = &tables.settings().system.syscalls;
    for call in syscall::ALL.iter() {
        let (about, argument) = call.about();
        rows[call.row].about.set(about);
        rows[call.row].argument.set(argument);
    }
    for (number, planned) in plan.all() {
        if let (&Home::Syscall { row }, [only]) = (&planned.home, &planned.sites[..]) {
            rows[row].is_point.set(only.site.ends_by(tracer_common::site::Ending::Unseen).into());
            rows[row].function.set(number);
        }
    }
    // A number that the tracer has no name for may be one that the kernel has gained since.
    let unknown = rows[tracer_common::system::UNKNOWN_SYSCALL].function.get();
    (0..)
        .zip(rows)
        .filter(|(row, _)| syscall::at_row(*row).is_none())
        .for_each(|(_, row)| row.function.set(unknown));
}

pub fn costs(tables: &Tables, plan: &Plan) -> TapCosts {
    let (costs, system) = (&tables.settings().costs, &tables.settings().system);
    // Those that are not selected are counted in the calibration's slot.
    let seen =
        plan.syscall_numbers().chain([0]).map(|number| tables.function(number).calls.get()).sum::<u64>();
    let record_ns = u64::from(costs.record.get());
    TapCosts {
        syscalls: seen * u64::from(costs.tap.get()),
        switches: system.switches.get() * RECORDS_A_SWITCH * record_ns,
        waits: system.long_waits.get() * RECORDS_A_STACK * record_ns,
        sample: RECORDS_A_STACK * record_ns,
    }
}
