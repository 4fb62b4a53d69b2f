//! Adds the hits of patched functions to the records of the kernel half.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tracer_symbols::processes::Mapping;

use super::collector::{Collected, Collector};
use crate::source::{Record, Records};

/// A recorder wakes nobody, so the rings are looked at this often while they are in use, and this often while not.
const BUSY_INTERVAL: Duration = Duration::from_millis(1);
const IDLE_INTERVAL: Duration = Duration::from_millis(4);
/// So many hits are worth a batch.
const BATCH_SIZE: usize = 1 << 15;
const MAX_REPORTS: usize = 1 << 14;

/// What the event loop and the draining thread both use.
pub struct Common {
    pub collector: Mutex<Collector>,
    pub reports: Mutex<Reports>,
}

/// What has happened to the code of processes of late, each with when.
#[derive(Default)]
pub struct Reports {
    pub mapped: Vec<(u64, Mapping)>,
    /// The processes that have begun to replace their programs.
    pub replacing: Vec<(u64, u32)>,
}

impl Reports {
    fn add(&mut self, record: &Record) {
        match record {
            _ if self.mapped.len() + self.replacing.len() >= MAX_REPORTS => {}
            Record::Mapped(time_ns, mapping) => self.mapped.push((*time_ns, mapping.clone())),
            &Record::Replacing(time_ns, pid) => self.replacing.push((time_ns, pid)),
            _ => {}
        }
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct WithHits<R> {
    inner: R,
    common: Option<Arc<Common>>,
    collected: Collected,
    interval: Duration,
}

impl<R> WithHits<R> {
    pub(super) fn new(inner: R, common: Option<Arc<Common>>) -> Self {
        Self { inner, common, collected: Collected::default(), interval: BUSY_INTERVAL }
    }
}

impl<R: Records> Records for WithHits<R> {
    fn wait(&mut self, others: [BorrowedFd; 2], timeout: Duration) -> bool {
        let Some(common) = &self.common else { return self.inner.wait(others, timeout) };
        let began = Instant::now();
        while !self.inner.wait(others, self.interval) && began.elapsed() < timeout {
            let mut collector = lock(&common.collector);
            let before = collector.backlog();
            collector.collect();
            self.interval = if collector.backlog() > before + BATCH_SIZE / 32 {
                BUSY_INTERVAL
            } else {
                IDLE_INTERVAL.min(2 * self.interval)
            };
            if collector.backlog() >= BATCH_SIZE {
                break;
            }
        }
        true
    }

    fn drain(&mut self, receive: &mut dyn FnMut(Record)) {
        let Some(common) = &self.common else { return self.inner.drain(receive) };
        self.inner.drain(&mut |record| {
            if matches!(record, Record::Mapped(..) | Record::Replacing(..)) {
                lock(&common.reports).add(&record);
            }
            receive(record)
        });
        let mut collector = lock(&common.collector);
        collector.collect();
        collector.take_records(&mut self.collected);
        drop(collector);
        self.collected.hand_over(receive);
    }
}
