//! A function's figures for each second.

use std::collections::VecDeque;

use super::ledger::Period;
use crate::model::Mode;

const SMOOTHED_PERIODS: usize = 10;

pub struct Rates {
    pub calls: f64,
    /// Errors, total time and self time.
    pub amounts: [f64; 3],
    pub is_estimated: bool,
}

struct Step {
    seconds: f64,
    /// The totals at its end.
    counted: u64,
    estimated: u64,
    seen_calls: u64,
    amounts: [f64; 3],
}

/// The budget sees a disarmed function only in short windows, and revises its estimate after each, up or down.
/// One second's difference then says little, so such a function's rates are taken over several.
#[derive(Default)]
pub struct Smoother(VecDeque<Step>);

impl Smoother {
    pub fn rates(&mut self, Period { tally, calls, seen, weight, .. }: &Period, seconds: f64) -> Rates {
        let amounts = [seen.errors, seen.total_ns, seen.self_ns].map(|amount| amount as f64);
        match tally.estimated.filter(|_| !matches!(tally.mode, Mode::Excluded | Mode::Disabled)) {
            Some(estimated) => {
                self.0.push_back(Step {
                    seconds,
                    counted: tally.counted,
                    estimated,
                    seen_calls: seen.calls,
                    amounts,
                });
                self.0.drain(..self.0.len().saturating_sub(SMOOTHED_PERIODS + 1));
            }
            None => self.0.clear(),
        }
        self.smoothed().unwrap_or_else(|| Rates {
            calls: *calls as f64 / seconds,
            amounts: amounts.map(|amount| amount * weight / seconds),
            is_estimated: tally.mode == Mode::Disarmed,
        })
    }

    /// None while the estimate stands still.
    fn smoothed(&self) -> Option<Rates> {
        let (first, last) =
            self.0.front().zip(self.0.back()).filter(|(first, last)| first.estimated != last.estimated)?;
        let sum = |figure: &dyn Fn(&Step) -> f64| self.0.iter().skip(1).map(figure).sum::<f64>();
        let calls =
            (last.counted - first.counted).saturating_add(last.estimated.saturating_sub(first.estimated));
        let (calls, seen_calls) =
            (calls as f64 / sum(&|step| step.seconds), sum(&|step| step.seen_calls as f64));
        let amounts = [0, 1, 2].map(|index| sum(&|step| step.amounts[index]) / seen_calls.max(1.0) * calls);
        Some(Rates { calls, amounts, is_estimated: true })
    }
}

#[cfg(test)]
mod tests {
    use super::super::ledger::Seen;
    use super::*;
    use crate::model::{Function, Tally};

    #[test]
    fn a_revised_estimate_does_not_make_a_busy_function_look_idle() {
        let (mut smoother, function) = (Smoother::default(), &Function::default());
        let rates = [(10, 0), (20, 900), (30, 180)].map(|(counted, estimated)| {
            let tally =
                Tally { counted, estimated: Some(estimated), mode: Mode::Disarmed, ..Tally::default() };
            let seen = Seen { calls: 10, errors: 5, total_ns: 70, ..Seen::default() };
            smoother.rates(&Period { function, tally, calls: 0, seen, weight: 1.0 }, 1.0)
        });
        assert_eq!(
            (rates[2].calls, rates[2].amounts, rates[2].is_estimated),
            (100.0, [50.0, 700.0, 0.0], true)
        );
    }
}
