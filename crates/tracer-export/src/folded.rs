//! Time by stack: as folded lines, or drawn as a flame graph.
//!
//! A trace of functions gives their self times. One of whole processes gives its samples and its waits.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Result, ensure};
use inferno::flamegraph;
use rustc_hash::FxHashMap;
use tracer_text::{counted, duration, escape};
use tracer_trace::model::{Collection, Function, Note, OpenWaits, Sample, Thread, Values, Wait};

use crate::output::{Destination, Output};
use crate::row::{Gap, Row};
use crate::run::Run;
use crate::sink::Sink;

/// How many frames the distinct stacks may have between them.
const MAX_FRAMES: usize = 2_000_000;
/// Stands for the callers of a stack that is beyond that.
const ELIDED: &str = "_._.[other_stacks]";
/// It is in a comment near the top of the SVG.
const SIGNATURE: &str = "Written by tracer export";

/// The outermost frames of samples and of waits.
const ON_CPU: &str = "[on_cpu]";
const OFF_CPU: &str = "[off_cpu]";

/// The gaps of one cause.
#[derive(Default)]
struct Missing {
    gaps: u64,
    lost: u64,
    span_ns: u64,
}

pub struct Stacks {
    output: Output,
    is_drawn: bool,
    /// The first is [`ELIDED`].
    names: Vec<String>,
    places: FxHashMap<String, u32>,
    /// From the number of a function of the current run to the place of its name.
    places_by_function: FxHashMap<u32, u32>,
    self_ns: FxHashMap<Box<[u32]>, u64>,
    frames: usize,
    stack: Vec<u32>,
    /// The current run is of whole processes.
    is_of_processes: bool,
    /// By thread: the wait that was last stated as open, unless it has ended since.
    open: OpenWaits,
    /// By cause.
    missing: BTreeMap<String, Missing>,
}

impl Stacks {
    pub fn folded(destination: &Destination) -> Result<Self> {
        Ok(Self::new(destination.create(is_folded)?, false))
    }

    pub fn flame_graph(destination: &Destination) -> Result<Self> {
        let is_own = |head: &[u8]| memchr::memmem::find(head, SIGNATURE.as_bytes()).is_some();
        Ok(Self::new(destination.create(is_own)?, true))
    }

    fn new(output: Output, is_drawn: bool) -> Self {
        let (places, places_by_function, self_ns, frames, stack, open, missing) = Default::default();
        Self {
            output,
            is_drawn,
            names: vec![ELIDED.to_owned()],
            places,
            places_by_function,
            self_ns,
            frames,
            stack,
            is_of_processes: false,
            open,
            missing,
        }
    }

    fn place_of(&mut self, name: &str) -> u32 {
        // The format has no quoting: `;` ends a frame, and a space may begin a count or follow a comment's `#`.
        let name = escape(name).replace(';', ":").replace(char::is_whitespace, "_");
        *self.places.entry(name).or_insert_with_key(|name| {
            self.names.push(name.clone());
            self.names.len() as u32 - 1
        })
    }

    /// Adds time to the stack in hand. If there is no room for it, only its last frame is kept.
    #[inline]
    fn add(&mut self, time_ns: u64) {
        if self.frames > MAX_FRAMES && self.stack.len() > 1 && !self.self_ns.contains_key(&self.stack[..]) {
            self.stack.splice(..self.stack.len() - 1, [0]);
        }
        if let Some(sum) = self.self_ns.get_mut(&self.stack[..]) {
            *sum = sum.saturating_add(time_ns);
        } else {
            self.frames += self.stack.len();
            self.self_ns.insert(self.stack[..].into(), time_ns);
        }
    }

    fn add_thread(&mut self, root: &str, thread: &Thread, stack: Values, last: Option<&str>, time_ns: u64) {
        let mut names: Vec<&str> =
            last.into_iter().chain(stack.frames().map(|frame| frame.label())).collect();
        names.extend([&thread.comm, root]);
        self.stack = names.into_iter().rev().map(|name| self.place_of(name)).collect();
        self.add(time_ns);
    }

    fn add_wait(&mut self, wait: &Wait) {
        self.add_thread(
            OFF_CPU,
            &wait.thread,
            wait.stack(),
            Some(&format!("[{}]", wait.reason.name())),
            wait.duration_ns,
        );
    }
}

impl Sink for Stacks {
    fn begin_run(&mut self, _: &Collection) -> Result<Run> {
        self.places_by_function.clear();
        Ok(Run::default())
    }

    fn function(&mut self, function: &Function) -> Result<()> {
        let place = self.place_of(&function.name);
        self.places_by_function.insert(function.index, place);
        Ok(())
    }

    fn call(&mut self, row: &Row) -> Result<()> {
        let Some(self_ns @ 1..) = row.self_ns.filter(|_| !self.is_of_processes) else { return Ok(()) };
        let functions = row.outer.iter().map(|frame| frame.function).chain([row.call.function.index]);
        self.stack.clear();
        self.stack.extend(functions.map(|function| self.places_by_function[&function]));
        self.add(self_ns);
        Ok(())
    }

    fn wait(&mut self, _: u64, wait: &Wait) -> Result<()> {
        if self.is_of_processes && self.open.see(wait) {
            self.add_wait(wait);
        }
        Ok(())
    }

    fn sample(&mut self, _: u64, sample: &Sample) -> Result<()> {
        self.add_thread(ON_CPU, &sample.thread, sample.stack(), None, sample.period_ns);
        Ok(())
    }

    fn note(&mut self, _: u64, note: &Note, _: bool) -> Result<()> {
        if let Note::Settings(settings) = note {
            self.is_of_processes = settings.is_timed_by_threads();
        }
        Ok(())
    }

    fn gap(&mut self, gap: &Gap) -> Result<()> {
        let Missing { gaps, lost, span_ns } = self.missing.entry(gap.cause.clone()).or_default();
        *gaps += 1;
        *lost = lost.saturating_add(gap.lost);
        *span_ns = span_ns.saturating_add(gap.end_ns - gap.start_ns);
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.open.take().for_each(|wait| self.add_wait(&wait));
        let line = |(stack, self_ns): (&[u32], u64)| {
            let names: Vec<&str> = stack.iter().map(|&place| self.names[place as usize].as_str()).collect();
            format!("{} {self_ns}", names.join(";"))
        };
        let mut lines: Vec<String> = self.self_ns.iter().map(|(stack, ns)| line((stack, *ns))).collect();
        lines.sort_unstable();
        if self.is_drawn {
            ensure!(
                !lines.is_empty(),
                "no call has both an entry and an exit, so there is no time to draw\n  see what there is: tracer report"
            );
            let mut options = flamegraph::Options::default();
            options.title =
                if self.is_of_processes { "Time on and off the CPU" } else { "Time in recorded calls" }
                    .to_owned();
            options.count_name = "ns".to_owned();
            options.notes = SIGNATURE.to_owned();
            let describe = |(cause, Missing { gaps, lost, span_ns }): (&String, &Missing)| {
                let lost =
                    if *lost == 0 { String::new() } else { format!(", {} lost", counted(*lost, "event")) };
                format!("{cause} ({}, {}{lost})", counted(*gaps, "gap"), duration(*span_ns))
            };
            let causes: Vec<String> = self.missing.iter().map(describe).collect();
            options.subtitle =
                (!causes.is_empty()).then(|| format!("Calls are missing: {}", causes.join("; ")));
            options.deterministic = true;
            flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut self.output)?;
        } else {
            lines.iter().try_for_each(|line| writeln!(self.output, "{line}"))?;
            // The format has no comments that every reader skips, but a stack with no time changes no sum.
            for (cause, Missing { gaps, lost, span_ns }) in &self.missing {
                writeln!(self.output, "_._.[gap:{cause},gaps={gaps},lost={lost},span_ns={span_ns}] 0")?;
            }
        }
        self.output.commit()
    }
}

/// The format has no room for a signature, but other tools' frames are not all `component.package.function`.
fn is_folded(head: &[u8]) -> bool {
    let is_own = |line: &str| {
        line.split_once(' ').is_some_and(|(stack, count)| {
            count.parse::<u64>().is_ok() && stack.split(';').all(|name| name.split('.').count() == 3)
        })
    };
    [ON_CPU, OFF_CPU].iter().any(|root| head.starts_with(root.as_bytes()))
        || String::from_utf8_lossy(head)
            .rsplit_once('\n')
            .is_some_and(|(whole, _)| whole.split('\n').all(is_own))
}
