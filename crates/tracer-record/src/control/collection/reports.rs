//! What a collection says of itself, to the trace and to `ctl status`.

use tracer_spec::System;
use tracer_text::counted;
use tracer_trace::model::{GapCause, Mode, Settings, Tally};

use super::{Collection, index_of, number_of};
use crate::control::functions::FunctionState;
use crate::pipeline::Message;
use crate::protocol::{Status, Throttled};
use crate::source::{Gap, Source};

/// Of the functions that the settings list as named in full.
const MAX_NAMED: usize = 100;

impl<S: Source> Collection<S> {
    /// Without what only the event loop or the pipeline knows.
    pub fn status(&self) -> Status {
        let name = |number| self.plan.get(number).function.name.clone();
        let names = |is_listed: fn(&FunctionState) -> bool| {
            let listed = (1..).zip(&self.functions).filter(|(_, state)| is_listed(state));
            let mut names: Vec<_> = listed.map(|(number, _)| name(number)).collect();
            names.sort();
            names
        };
        let throttled = self.tallies().filter(|(number, tally)| match tally.mode {
            Mode::Disarmed => tally.throttled,
            mode => mode == Mode::Full && self.governor.is_sampling(index_of(*number)),
        });
        Status {
            disabled: names(|state| state.is_disabled),
            hotspots: names(|state| state.is_hotspot),
            state: if self.is_full { "full" } else { "recording" }.to_owned(),
            settings: self.settings(),
            probed: self.plan.probed().count(),
            armed: self.armed_count(),
            waiting: self.governor.waiting_count(),
            throttled: throttled
                .map(|(number, Tally { mode, interval, .. })| Throttled {
                    name: name(number),
                    mode,
                    interval,
                })
                .collect(),
            ..Status::default()
        }
    }

    /// Brings the trace's estimates up to date.
    pub fn publish_estimates(&mut self) {
        self.restate_closed_taps();
        self.report_waiting();
        let tallies: Vec<_> = self.tallies().filter(|(_, tally)| tally.estimated.is_some()).collect();
        if !tallies.is_empty() {
            self.pipeline.send(Message::Tallies(tallies));
        }
    }

    /// Records the gap of the functions that have been waiting for their waves since the last such gap.
    pub(super) fn report_waiting(&mut self) {
        let waiting =
            Some((self.source.now_ns(), self.governor.waiting_count())).filter(|(_, count)| *count > 0);
        if let Some((since_ns, count)) = std::mem::replace(&mut self.waiting, waiting) {
            let detail = format!("{} had yet to be armed, to keep the budget", counted(count, "function"));
            self.pipeline.send(Message::Gap(Gap { cause: GapCause::Waiting, lost: 0, since_ns, detail }));
        }
    }

    /// Tells the trace of a change to these functions, and to the spans that they start or end.
    pub(super) fn publish(&self, numbers: &[u32]) {
        let captures = numbers.iter().filter_map(|&number| self.plan.get(number).capture.as_ref());
        let spans = captures.flat_map(|capture| &capture.spans).map(|(span, ..)| span);
        let tally = |&number: &u32| (number, Tally { changed: true, ..self.tally(number) });
        if !numbers.is_empty() {
            self.pipeline.send(Message::Tallies(numbers.iter().chain(spans).map(tally).collect()));
        }
    }

    fn tallies(&self) -> impl Iterator<Item = (u32, Tally)> {
        (1..number_of(self.functions.len())).map(|number| (number, self.tally(number)))
    }

    /// Without its count, which the pipeline reads for itself.
    pub(super) fn tally(&self, number: u32) -> Tally {
        let was_throttled = |&number: &u32| self.governor.was_throttled(index_of(number));
        // Nobody counts the spans whose start or end was throttled.
        let has_missed = self.plan.get(number).bounds.iter().any(was_throttled);
        let (estimated, is_syscall) = (
            self.governor.estimated(index_of(number), self.source.now_ns()),
            self.plan.get(number).is_syscall(),
        );
        let estimated = if is_syscall && estimated.is_none_or(|own| own.bounds.is_some()) {
            self.unseen_syscalls(number)
        } else {
            estimated
        };
        Tally {
            estimated: estimated.map(|estimated| estimated.calls).or(has_missed.then_some(0)),
            bounds: estimated.and_then(|estimated| estimated.bounds),
            mode: self.desired(number).mode,
            interval: self.state(number).rate.interval(),
            metered: self.has_metered,
            hotspot: self.state(number).is_hotspot,
            throttled: was_throttled(&number) || has_missed || (is_syscall && estimated.is_some()),
            ..Tally::default()
        }
    }

    pub(super) fn settings(&self) -> Settings {
        let typed = self.request.probes.iter().filter(|probe| probe.event.is_none());
        let named =
            self.plan.probed().filter(|planned| planned.is_exact && planned.function.product.is_none());
        let (attach, call_cost_ns) = self.source.describe();
        Settings {
            probes: typed
                .map(
                    |probe| {
                        if probe.is_for_calls { format!("calls from {probe}") } else { probe.to_string() }
                    },
                )
                .collect(),
            scope: self.request.scope.clone(),
            system: System { syscalls: self.plan.syscall_numbers().next().is_some(), ..self.request.system }
                .names(),
            attach,
            steering: self.rules.to_steering(),
            initial: self.request.initial.clone(),
            named: named.take(MAX_NAMED).map(|planned| planned.function.name.clone()).collect(),
            products: self
                .request
                .definitions
                .iter()
                .map(|definition| self.plan.resolve(&definition.product))
                .collect(),
            call_cost_ns: Some(call_cost_ns),
        }
    }
}
