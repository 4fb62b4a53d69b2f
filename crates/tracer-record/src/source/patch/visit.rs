//! One stop of one process, in which its patches are put in or taken out.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use tracer_common::context::Bounds;
use tracer_symbols::arch::patch::recorder::Control;
use tracer_symbols::processes::{mapping, proc};

use super::collector::Process;
use super::records::{Common, lock};
use super::ring::Rings;
use crate::clock::monotonic_ns;
use crate::source::NewThread;
use crate::source::claims::Claims;
use crate::source::tracee::{self, Object, Tracee, mapping_at};

/// Processes beyond so many get smaller rings, and beyond so many none.
const LARGE_PROCESSES: usize = 4;
const MAX_PROCESSES: usize = 128;
/// Stubs fill a ring far sooner than probes do, so a large one is this many times `--ring-size`.
const LARGE_RING_FACTOR: usize = 2;
const SMALL_RING_SIZE: usize = 512 << 10;
const TRANSFER_PATIENCE: Duration = Duration::from_millis(100);

pub struct Visit<'a> {
    pub pid: u32,
    pub objects: &'a [Object<'a>],
    pub common: &'a Common,
    pub claims: &'a Claims,
    pub ring_count: usize,
    pub ring_size: usize,
    /// It has no rings of this collection's, or only those of its parent or of its last program.
    pub needs_rings: bool,
}

#[derive(Default)]
pub struct Outcome {
    pub patched: Vec<u32>,
    /// Of the objects, the indexes of those that it has not mapped.
    pub absent: Vec<usize>,
    pub has_rings: bool,
    /// None of the objects' code had run yet.
    pub was_early: bool,
    /// Why it goes by uprobe whole. It then has no patches.
    pub refusal: Option<anyhow::Error>,
    /// Whatever it had mapped by then has been seen.
    pub time_ns: u64,
}

impl Visit<'_> {
    /// For a process that is running. With `is_new_program`, its loader may not have finished. If it fails, the process
    /// may have any of its patches.
    pub fn running(&mut self, is_new_program: bool) -> Result<Outcome> {
        let outcome = self.survey();
        if !is_new_program && outcome.absent.len() == self.objects.len() && !tracee::has_stubs(self.pid) {
            return Ok(outcome);
        }
        if !self.claims.take_process(self.pid) {
            return Ok(Outcome { refusal: Some(anyhow!("another collection has patched it")), ..outcome });
        }
        let checked = tracee::check_program(self.pid);
        let may_stop = if tracee::has_patches(self.pid) { Ok(()) } else { checked };
        let stop = || {
            tracee::wait_for_transfers(self.pid, TRANSFER_PATIENCE)?;
            Tracee::stop(self.pid, Duration::ZERO)
        };
        match may_stop.and_then(|()| stop()) {
            Ok(mut tracee) => self.stopped(&mut tracee),
            Err(error) if tracee::has_patches(self.pid) => Err(error),
            Err(error) => Ok(Outcome { refusal: Some(error), ..outcome }),
        }
    }

    pub fn stopped(&mut self, tracee: &mut Tracee) -> Result<Outcome> {
        let mut patch = || {
            ensure!(tracee.threads[0].registers.is_native(), "it is a 32-bit program");
            let was_early = tracee.is_loading();
            let mut outcome = self.patch(tracee)?;
            // A program that is linked statically has no loader to wait for.
            let files =
                || mapping::Mapping::all_of(self.pid).into_iter().filter(|own| !tracee::is_stubs(own));
            if was_early && files().count() > 1 {
                tracee.run_loader()?;
                outcome = self.patch(tracee)?;
            }
            Ok(Outcome { was_early, ..outcome })
        };
        patch().or_else(|error| {
            tracee::apply(tracee, &[], Control::default())?;
            lock(&self.common.collector).set_patched(self.pid, &[]);
            Ok(Outcome { refusal: Some(error), ..self.survey() })
        })
    }

    fn survey(&self) -> Outcome {
        let (time_ns, mappings) = (monotonic_ns(), mapping::read(self.pid));
        let absent =
            (0..self.objects.len()).filter(|&index| self.objects[index].find(&mappings).is_empty()).collect();
        Outcome { absent, time_ns, has_rings: !self.needs_rings, ..Outcome::default() }
    }

    fn patch(&mut self, tracee: &mut Tracee) -> Result<Outcome> {
        // It may have run a new program that has not been reported yet.
        self.needs_rings |= !tracee::has_rings_of(self.pid, std::process::id());
        let outcome = self.survey();
        let is_due = |(index, object): &(usize, &Object)| {
            !outcome.absent.contains(index) && object.functions.iter().any(|function| function.is_wanted)
        };
        let objects: Vec<&Object> =
            self.objects.iter().enumerate().filter(is_due).map(|(_, object)| object).collect();
        if !objects.is_empty() {
            tracee::check_program(self.pid)?;
            for Object { file, .. } in &objects {
                ensure!(
                    self.claims.take(file, self.pid),
                    "another collection has uprobes on {}",
                    file.path.display()
                );
            }
            if self.needs_rings {
                self.give_rings(tracee)?;
            }
            self.introduce_threads(tracee);
        }
        let control =
            lock(&self.common.collector).processes.get(&self.pid).map(|process| process.rings.control);
        let patched = tracee::apply(tracee, &objects, control.unwrap_or_default())?;
        lock(&self.common.collector).set_patched(self.pid, &patched);
        Ok(Outcome { patched, has_rings: !self.needs_rings, time_ns: monotonic_ns(), ..outcome })
    }

    fn give_rings(&mut self, tracee: &mut Tracee) -> Result<()> {
        let others = lock(&self.common.collector).processes.keys().filter(|&&pid| pid != self.pid).count();
        ensure!(others < MAX_PROCESSES, "{MAX_PROCESSES} processes are patched already, which is the limit");
        let size = if others < LARGE_PROCESSES {
            LARGE_RING_FACTOR * self.ring_size
        } else {
            self.ring_size.min(SMALL_RING_SIZE)
        };
        let rings = Rings::new(
            tracee::map_rings(tracee, Rings::memory_size(self.ring_count))?,
            self.ring_count,
            size,
        )?;
        let mut collector = lock(&self.common.collector);
        collector.collect();
        collector.processes.insert(self.pid, Process { rings, is_patched: Vec::new() });
        self.needs_rings = false;
        Ok(())
    }

    /// A hit names its thread by the thread pointer. The kernel half tells of the threads that start later.
    fn introduce_threads(&self, tracee: &Tracee) {
        let (pid, time_ns, mappings) = (self.pid, monotonic_ns(), mapping::read(self.pid));
        let main = mappings.iter().find(|(own, _)| own.path.as_os_str() == "[stack]");
        let threads = tracee.threads.iter().map(|thread| {
            let (tid, pointer) = (thread.tid, thread.registers.thread_pointer());
            let low = mapping_at(&mappings, pointer).map_or(0, |(own, _)| own.addresses.0);
            let mut stack = NewThread::stack_below(pointer, low);
            // A forked process runs on a copy of the stack of whichever thread forked it.
            if let Some((main, _)) =
                main.filter(|_| tid == pid && !stack.contains(thread.registers.stack_pointer()))
            {
                stack = Bounds::of_main_stack(main.addresses.1);
            }
            let name = proc::name_of(tid).unwrap_or_default();
            NewThread {
                time_ns,
                pid,
                tid,
                owner: pid,
                pointer,
                stack,
                name,
                is_patched: true,
                is_in_scope: true,
            }
        });
        let threads: Vec<_> = threads.collect();
        lock(&self.common.collector).threads.extend(threads);
    }
}
