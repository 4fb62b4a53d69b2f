//! Adds waits and samples to the timeline and the flame graph.

use tracer_trace::coverage::Coverage;
use tracer_trace::model::{Sample, Thread, Values, Wait};

use super::Overview;
use super::lanes::Span;

/// These stand for components, and head the flame graph.
const ON_CPU: &str = "on CPU";
const OFF_CPU: &str = "off CPU";
/// Once there are this many names, further frames share one.
const MAX_NAMES: usize = 100_000;
/// A span's description names this many frames.
const FRAMES_SHOWN: usize = 4;

impl Overview {
    pub(super) fn wait(&mut self, wait: &Wait, coverage: &Coverage) {
        if self.open_waits.see(wait) {
            self.add_wait(wait, coverage);
        }
    }

    pub(super) fn end_waits(&mut self, coverage: &Coverage) {
        self.open_waits.take().for_each(|wait| self.add_wait(&wait, coverage));
    }

    fn add_wait(&mut self, wait: &Wait, coverage: &Coverage) {
        let name = format!("waits: {}", wait.reason.name().replace('_', " "));
        let number = self.number(&name, OFF_CPU);
        let waker = wait.woken_by.as_ref().map(|waker| format!(", woken by {} ({})", waker.tid, waker.comm));
        let detail = format!(" {}{}{}", wait.object, waker.unwrap_or_default(), place(wait.stack()));
        let times = (self.offset(wait.start_ns), self.offset(wait.start_ns.saturating_add(wait.duration_ns)));
        self.lanes.add_state(&wait.thread, Span::state(number, times, wait.is_open, detail), coverage);
        self.add_stack(OFF_CPU, &wait.thread, wait.stack(), Some(number), wait.duration_ns);
    }

    pub(super) fn sample(&mut self, time_ns: u64, sample: &Sample, coverage: &Coverage) {
        let times = (self.offset(time_ns.saturating_sub(sample.period_ns)), self.offset(time_ns));
        let span = Span::state(self.number("runs", ON_CPU), times, false, place(sample.stack()));
        self.lanes.add_state(&sample.thread, span, coverage);
        self.add_stack(ON_CPU, &sample.thread, sample.stack(), None, sample.period_ns);
    }

    fn add_stack(&mut self, root: &str, thread: &Thread, stack: Values, last: Option<usize>, time_ns: u64) {
        if !self.is_of_processes {
            return;
        }
        let mut numbers = Vec::from_iter(last);
        for label in stack.frames().map(|frame| frame.label()).chain([thread.comm.as_str(), root]) {
            // The space keeps a frame apart from its namesake in the other half, which has another colour.
            let name = format!("{label}{}", if root == OFF_CPU { " " } else { "" });
            let is_known = self.names.len() < MAX_NAMES || self.numbers.contains_key(&name);
            numbers.push(self.number(if is_known { &name } else { "(other frames)" }, root));
        }
        self.flames.add_stack(numbers.into_iter().rev(), time_ns);
    }
}

fn place(stack: Values) -> String {
    let labels: Vec<_> = stack.frames().take(FRAMES_SHOWN).map(|frame| frame.label()).collect();
    if labels.is_empty() { String::new() } else { format!(" in {}", labels.join(" < ")) }
}
