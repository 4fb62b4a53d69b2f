//! Takes the source's counters, of calls and of losses, into the trace.

use tracer_text::counted;
use tracer_trace::model::{Event, GapCause, Mode, Note, Tally};

use super::Pipeline;

impl Pipeline {
    pub(super) fn report_losses(&mut self, now_ns: u64) {
        let mut totals = self.source.losses();
        let (lost_exits, too_deep) = self.merger.losses();
        totals.overflowed += self.assembler.orphans + lost_exits;
        totals.too_deep += too_deep;
        let (reported, since_ns) = std::mem::replace(&mut self.losses, (totals, now_ns));
        let unknown = std::mem::take(&mut self.unknown);
        for (cause, lost, detail) in [
            (GapCause::Overflow, totals.overflowed - reported.overflowed, ""),
            (GapCause::MissedReturn, totals.missed_returns - reported.missed_returns, ""),
            (GapCause::Unknown, unknown, "records of an unknown kind"),
        ] {
            if lost > 0 {
                self.assembler.valuer.stamps.forget_all();
                self.note(now_ns, &Note::Gap { cause, lost, since_ns, detail: detail.to_owned() });
            }
        }
        // No event of a call is lost with these: the calls among them are counted.
        for (cause, count, what) in [
            (GapCause::TooDeep, totals.too_deep - reported.too_deep, "call"),
            (GapCause::Untested, totals.untested - reported.untested, "call"),
            (GapCause::ThreadOverflow, totals.thread_records - reported.thread_records, "record"),
            (GapCause::Budget, totals.signals - reported.signals, "signal"),
        ] {
            if count > 0 {
                self.note(now_ns, &Note::Gap { cause, lost: 0, since_ns, detail: counted(count, what) });
            }
        }
    }

    pub(super) fn calls_of(&self, number: u32) -> u64 {
        self.source.counters(number).calls.saturating_sub(self.merger.outside_calls(number))
    }

    pub(super) fn write_counts(&mut self, now_ns: u64) {
        for number in 1..self.tallies.len() {
            if self.calls_of(number as u32) != self.tallies[number].counted {
                self.tally(now_ns, number, Tally { changed: false, ..self.tallies[number] });
            }
        }
    }

    pub(super) fn tally(&mut self, time_ns: u64, number: usize, tally: Tally) {
        let tally = Tally { counted: self.calls_of(number as u32), ..tally };
        let before = std::mem::replace(&mut self.tallies[number], Tally { changed: false, ..tally });
        // A window in which a function is counted changes nothing that a reader could see.
        let is_same_mode = (before.mode, before.interval) == (tally.mode, tally.interval);
        let tally =
            Tally { changed: tally.changed && !(is_same_mode && tally.mode == Mode::Disarmed), ..tally };
        if tally == before {
            return;
        }
        if tally.changed {
            self.assembler.valuer.note_tally(
                number as u32,
                tally,
                &self.assembler.functions,
                time_ns,
                &mut self.output,
            );
        }
        // The settings say what is filtered and sampled; a function that was never called needs no more.
        // A count goes down again when its calls turn out to be those of a child that is out of scope.
        if tally.counted != 0 || before.counted != 0 || tally.throttled {
            let event = Event::Tally(time_ns, &self.assembler.functions[number], tally);
            self.output.recorder.encoder.add(&event);
            self.output.live.see(&event);
            self.output.recorder.flush_if_large();
        }
    }
}
