//! Feeds a trace to a sink, from where the sink left off.
//!
//! Each block is decoded by itself, so an export that is resumed takes the same path as one that never stopped.

use std::ops::ControlFlow;

use anyhow::Result;
use serde::Deserialize;

use super::Sink;
use super::row::Gap;
use super::run::{Place, Run};
use crate::format::{Damage, Decoder, Header};
use crate::model::{Collection, Event, Function, Note, varint};
use crate::store::Trace;

/// What an export has added.
#[derive(Default)]
pub struct Totals {
    /// Those that began.
    pub calls: u64,
    pub blocks: u64,
    pub gaps: u64,
    /// Some calls were counted, but not recorded.
    pub is_sampled: bool,
    /// A trace has a part that earlier exports of its run went past, and that part was left out.
    pub skipped_older: bool,
}

/// The part of a block's tables that says whose it is, and numbers its functions.
#[derive(Deserialize)]
struct Preface {
    collection: Collection,
    functions: Vec<(u32, Function)>,
}

impl Preface {
    fn of(mut raw: &[u8]) -> Result<Self, Damage> {
        let tables = varint::take_run(&mut raw).ok_or(Damage::Malformed)?;
        serde_json::from_slice(tables).map_err(|_| Damage::Malformed)
    }
}

struct Walk<'a> {
    sink: &'a mut dyn Sink,
    totals: &'a mut Totals,
    run: Run,
}

pub fn walk(trace: &mut Trace, sink: &mut dyn Sink, totals: &mut Totals) -> Result<()> {
    let total = trace.settle()?;
    let mut walk = Walk { sink, totals, run: Run::default() };
    // The number of the block before, if it is in this trace.
    let (mut collection, mut previous) = (None, None);
    while let Some((header, packed)) = trace.next_block(total)? {
        let opened = header.unpack(&packed).and_then(|raw| Ok((Preface::of(&raw)?, raw)));
        let Ok((preface, raw)) = opened.map_err(|why| trace.reject(&header, why)) else {
            continue;
        };
        if collection.as_ref() != Some(&preface.collection) {
            if collection.replace(preface.collection.clone()).is_some() {
                walk.sink.end_run(&walk.run)?;
            }
            walk.run = walk.sink.begin_run(&preface.collection)?;
            if let Some(last) = walk.run.last {
                walk.totals.skipped_older |=
                    trace.unread().chain([&header]).any(|block| walk.run.has_skipped(block.base_ns));
                let is_last =
                    |block: &Header| (block.base_ns, block.checksum) == (last.base_ns, last.checksum);
                let found = trace.skip_through(is_last).or(is_last(&header).then_some(header));
                previous = found.map(|found| found.sequence);
                if found.is_some() {
                    continue;
                }
            }
        }
        let last = walk.run.last;
        let is_old = |last: Place| (header.base_ns, header.sequence) <= (last.base_ns, last.sequence);
        if previous.is_none() && last.is_some_and(is_old) {
            continue;
        }
        walk.sink.between_blocks(&walk.run, header.base_ns)?;
        let expected =
            previous.or(last.map(|last| last.sequence)).map_or(0, |before| before.saturating_add(1));
        if header.sequence != expected {
            let since_ns = if last.is_some() { walk.run.end_ns } else { preface.collection.start_ns };
            // A ring's writer may overtake its reader.
            let is_damage = previous.is_some() && !(header.in_ring && trace.is_live());
            if previous.is_none() && last.is_some() {
                walk.run.pass_over(since_ns, header.base_ns);
            }
            walk.missing(if is_damage { "damage" } else { "rotated" }, since_ns, header.base_ns)?;
        }
        if let Err(why) = walk.block(&header, &raw, preface.functions)? {
            trace.reject(&header, why);
            walk.missing("damage", walk.run.end_ns, walk.run.end_ns)?;
        }
        previous = Some(header.sequence);
    }
    if collection.is_some() { walk.sink.end_run(&walk.run) } else { Ok(()) }
}

impl Walk<'_> {
    fn block(
        &mut self,
        header: &Header,
        raw: &[u8],
        functions: Vec<(u32, Function)>,
    ) -> Result<Result<(), Damage>> {
        if let Err(why) = self.run.holdings().check() {
            return Ok(Err(why));
        }
        // A new decoder indexes the functions in the order of the block's table.
        let numbers: Vec<u32> = functions.iter().map(|(number, _)| *number).collect();
        functions
            .into_iter()
            .try_for_each(|(number, function)| self.run.learn(number, function, self.sink))?;
        let (mut decoder, mut failure) = (Decoder::default(), None);
        let outcome = decoder.decode(header, raw, &mut |event: &Event| {
            failure = self.event(event, &numbers).err();
            if failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let Header { sequence, base_ns, checksum, .. } = *header;
        self.run.end_block(Place { sequence, base_ns, checksum }, decoder.now_ns());
        self.totals.blocks += 1;
        failure.map_or(Ok(outcome.map(drop)), Err)
    }

    #[inline]
    fn event(&mut self, event: &Event, numbers: &[u32]) -> Result<()> {
        let number = |function: &Function| numbers[function.index()];
        self.totals.calls += u64::from(matches!(event, Event::Enter(_) | Event::Point(_)));
        match event {
            Event::Enter(call) => self.run.enter(number(call.function), call, event.time_ns(), self.sink),
            Event::Open(call, now_ns) => self.run.reopen(number(call.function), call, *now_ns, self.sink),
            Event::Point(call) => self.run.point(number(call.function), call, self.sink),
            Event::Exit(call, exit) => self.run.exit(call, exit, self.sink),
            Event::Tally(time_ns, function, tally) => {
                self.totals.is_sampled |=
                    tally.interval > 1 || tally.throttled || tally.metered || function.when.is_some();
                self.sink.tally(*time_ns, self.run.function(number(function)), *tally)
            }
            Event::Note(end_ns, Note::Gap { cause, lost, since_ns, detail }) => self.gap(&Gap {
                cause: serde_json::to_value(cause)?.as_str().unwrap_or_default().to_owned(),
                start_ns: *since_ns.min(end_ns),
                end_ns: *end_ns,
                lost: *lost,
                detail: detail.clone(),
            }),
            Event::Note(time_ns, note) => {
                if let Note::ThreadName { .. } = note {
                    self.run.refresh_contexts();
                }
                self.sink.note(*time_ns, note, false)
            }
            Event::Reminder(time_ns, note) => self.sink.note(*time_ns, note, true),
        }
    }

    /// Blocks are missing.
    fn missing(&mut self, cause: &str, since_ns: u64, end_ns: u64) -> Result<()> {
        self.run.lose_track(self.sink)?;
        let (cause, start_ns) = (cause.to_owned(), since_ns.min(end_ns));
        self.gap(&Gap { cause, start_ns, end_ns, lost: 0, detail: String::new() })
    }

    fn gap(&mut self, gap: &Gap) -> Result<()> {
        self.totals.gaps += 1;
        self.sink.gap(gap)
    }
}
