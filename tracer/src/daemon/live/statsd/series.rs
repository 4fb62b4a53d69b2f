//! What has been gathered for each series since the last flush, in a table of bounded size.

use std::collections::HashMap;

use super::wire::{Datagrams, Key};
use crate::daemon::live::durations::Durations;
use crate::model::MetricKind;

/// A flush has about this many lines of timers at most, and this many for each.
const TIMER_LINES: usize = 4000;
const LINES_A_TIMER: std::ops::RangeInclusive<usize> = 4..=100;

pub enum Amount {
    Counter(f64),
    Gauge(Option<f64>),
    Timer(Durations),
}

impl Amount {
    pub fn new(kind: MetricKind) -> Self {
        match kind {
            MetricKind::Counter => Self::Counter(0.0),
            MetricKind::Gauge => Self::Gauge(None),
            MetricKind::Timer => Self::Timer(Durations::default()),
        }
    }

    pub fn add(&mut self, value: f64) {
        match self {
            Self::Counter(sum) => *sum += value,
            Self::Gauge(last) => *last = Some(value),
            Self::Timer(durations) => durations.add(value as u64),
        }
    }

    /// Each value in the other stands for `weight` of them.
    pub fn merge(&mut self, other: &Self, weight: f64) {
        match (self, other) {
            (Self::Counter(sum), Self::Counter(more)) => *sum += more * weight,
            (Self::Gauge(last), Self::Gauge(newer)) => *last = newer.or(*last),
            (Self::Timer(durations), Self::Timer(more)) => durations.merge(more, weight),
            _ => unreachable!("a series has one kind"),
        }
    }
}

/// A series keeps its place for good, since a collector remembers every one that it has seen.
#[derive(Default)]
pub struct Series {
    /// By key and kind.
    places: HashMap<(Key, u8), usize>,
    pub amounts: Vec<(Key, Amount)>,
}

impl Series {
    /// A series that is new gets a place only if there are fewer than `limit`.
    pub fn place(&mut self, key: Key, kind: MetricKind, limit: usize) -> Option<usize> {
        let key = (key, kind as u8);
        self.places.get(&key).copied().or_else(|| {
            let place = Some(self.amounts.len()).filter(|&place| place < limit)?;
            self.amounts.push((key.0.clone(), Amount::new(kind)));
            self.places.insert(key, place);
            Some(place)
        })
    }

    pub fn flush(&mut self, datagrams: &mut Datagrams) {
        let is_timing =
            |(_, amount): &&(Key, Amount)| matches!(amount, Amount::Timer(times) if times.samples > 0);
        let share = TIMER_LINES / self.amounts.iter().filter(is_timing).count().max(1);
        let lines = share.clamp(*LINES_A_TIMER.start(), *LINES_A_TIMER.end());
        for (key, amount) in &mut self.amounts {
            match amount {
                // Many collectors take only whole counts, so the fraction waits for the next flush.
                Amount::Counter(sum) if sum.abs() > 0.5 => {
                    datagrams.counter(key, sum.round());
                    *sum -= sum.round();
                }
                Amount::Gauge(last) => last.take().into_iter().for_each(|value| datagrams.gauge(key, value)),
                Amount::Timer(times) if times.samples > 0 => {
                    let times = std::mem::take(times);
                    datagrams.timer(key, &times.slices(lines.min(times.samples as usize)), times.weight());
                }
                _ => {}
            }
        }
    }
}
