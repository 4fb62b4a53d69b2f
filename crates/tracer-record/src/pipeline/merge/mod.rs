//! Nests the calls of patched processes.
//!
//! A stub says only where on the stack it was hit. The kernel half nests its own calls, but knows nothing of the patched
//! ones between them. So in a patched process every call is nested here, once the records are in order, and by position.

mod lane;
mod run;
#[cfg(test)]
mod tests;
mod threads;

use std::collections::HashSet;

use rustc_hash::FxHashMap;
use tracer_common::capture::Captured;
use tracer_common::context::{Bounds, Frame, Moment};
use tracer_common::lifecycle::Lifecycle;
use tracer_common::record::{Head, end, kind};
use tracer_common::site::{Ending, Site};
use tracer_trace::model::{Consumer, End};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use self::lane::{Books, FOREIGN, Step};
use self::threads::Threads;
use super::assemble::Assembler;
use crate::source::{NewThread, State, hit, name_of, tracee};

/// What a hit on a stub costs the thread, a call by uprobe, and a call in the kernel.
#[derive(Clone, Copy, Default)]
pub struct Costs {
    pub hit_ns: u32,
    pub uprobe_call_ns: u32,
    pub kernel_call_ns: u32,
}

/// An open call of the kernel half's.
#[derive(Clone, Copy)]
struct Foreign {
    /// As the kernel half counts it.
    depth: u16,
    lane: usize,
    position: u64,
    start_ns: u64,
}

#[derive(Default)]
pub struct Merger {
    costs: Costs,
    threads: Threads,
    books: Books,
    /// By the kernel half's context, outermost first.
    foreign: FxHashMap<u32, Vec<Foreign>>,
    /// The children of `vfork` that the last sweep found to have left their parents' memory.
    done_borrowers: HashSet<u32>,
}

impl Merger {
    pub fn new(costs: Costs) -> Self {
        Self { costs, ..Self::default() }
    }

    pub fn learn(&mut self, function_count: usize) {
        self.books.functions.resize(function_count, Default::default());
    }

    pub fn is_idle(&self) -> bool {
        self.threads.is_empty()
    }

    /// The exits that were lost, and the calls that nested too deep.
    pub fn losses(&self) -> (u64, u64) {
        (self.books.lost_exits, self.books.too_deep)
    }

    /// Of the function's counted calls, those that were out of scope.
    pub fn outside_calls(&self, number: u32) -> u64 {
        self.books.functions[number as usize].outside_calls
    }

    pub fn add_thread(&mut self, thread: NewThread) {
        self.threads.add(thread);
    }

    pub fn add_wait(&mut self, tid: u32, waited_ns: [u64; 2]) {
        self.threads.own_lane(tid).into_iter().for_each(|lane| lane.add_wait(waited_ns));
    }

    /// Takes any source's entry, exit or point. `record` is the whole of it, if it has values.
    #[inline]
    pub fn call(&mut self, head: &Head, record: &[u8], assembler: &mut Assembler, out: &mut impl Consumer) {
        match head.kind {
            _ if head.function as usize >= self.books.functions.len() => assembler.orphans += 1,
            hit::ENTRY | hit::POINT | hit::EXIT => self.take_hit(head, record, assembler, out),
            hit::MARK => {
                let ledger = &mut self.books.functions[head.function as usize];
                (ledger.epoch, ledger.has_lost_exits) = (ledger.epoch.wrapping_add(1), head.end == end::LOST);
            }
            _ if self.is_idle() || !self.take_foreign(head, record, assembler, out) => {
                assembler.call(head, record, out)
            }
            _ => {}
        }
    }

    #[inline]
    fn take_hit(&mut self, head: &Head, record: &[u8], assembler: &mut Assembler, out: &mut impl Consumer) {
        let (position, site) = (head.probe_ns, Site::default().with_function(head.function));
        let Some((lane, tid)) = self.threads.find_by_key(head.context, head.tid, position, assembler) else {
            match self.threads.is_outsider(head.context, head.tid) {
                true => {
                    self.books.functions[head.function as usize].outside_calls +=
                        u64::from(head.kind != hit::EXIT)
                }
                false => assembler.orphans += 1,
            }
            return;
        };
        let (site, end) = match (head.kind, head.end) {
            (hit::ENTRY, _) => (site.with_entry(Ending::Sites, 0), Moment::NO_EXIT),
            (hit::POINT, _) => (site.with_entry(Ending::Unseen, 0), Moment::NO_EXIT),
            (_, end::TAIL_CALL) => (site.with_tail_call(None, head.function), end::TAIL_CALL.into()),
            _ => (site.with(Site::RETURN), end::RETURN.into()),
        };
        let moment =
            Moment { end, cost_ns: self.costs.hit_ns, ..Moment::new(site, head.time_ns, position, tid) };
        let flags = u8::from(head.depth & hit::IS_CHOSEN != 0) * Frame::RECORDED;
        self.threads
            .lane(lane)
            .take(&Step { moment, flags, callee_flags: head.depth.into() }, &mut self.books);
        self.assemble(head, position, record, assembler, out);
    }

    /// Returns whether the call is of a patched process.
    fn take_foreign(
        &mut self,
        head: &Head,
        record: &[u8],
        assembler: &mut Assembler,
        out: &mut impl Consumer,
    ) -> bool {
        let Some(function) =
            assembler.functions.get(head.function as usize).filter(|_| self.threads.has(head.tid))
        else {
            return false;
        };
        let (site, is_syscall) = (Site::default().with_function(head.function), function.is_syscall());
        let open = self.foreign.entry(head.context).or_default();
        // The exits of any deeper ones were lost.
        let ended = open.split_off(open.partition_point(|call| call.depth < head.depth));
        let ending =
            ended.first().filter(|call| head.kind == kind::EXIT && call.depth == head.depth).copied();
        let caller = open.last().copied();
        ended[usize::from(ending.is_some())..].iter().for_each(|call| self.give_up_on(call));
        let (lane, mut moment) = match ending {
            None if head.kind == kind::EXIT => return false,
            None => {
                // After a tail call the two have one position, and the kernel half knows that the first is still open.
                let position = caller
                    .filter(|caller| caller.position.wrapping_sub(head.probe_ns).wrapping_neg() < 64)
                    .map_or(head.probe_ns, |caller| caller.position - 1);
                let Some(lane) = self.threads.find(head.tid, position, assembler) else { return false };
                let ending = if head.kind == kind::POINT { Ending::Unseen } else { Ending::Sites };
                let call = Foreign { depth: head.depth, lane, position, start_ns: head.time_ns };
                self.foreign
                    .entry(head.context)
                    .or_default()
                    .extend((head.kind == kind::ENTER).then_some(call));
                (lane, Moment::new(site.with_entry(ending, 0), head.time_ns, position, head.tid))
            }
            Some(call) => {
                let (frames, is_late) = (
                    self.threads.lane(call.lane).open_frames(),
                    !matches!(head.end, end::RETURN | end::TAIL_CALL),
                );
                match frames.iter().rposition(|frame| call.is(frame)) {
                    // An end that was noticed late says nothing of the calls that have begun since.
                    Some(index) if is_late && index + 1 < frames.len() && head.end != end::UNWIND => {
                        self.give_up_on(&call);
                        return true;
                    }
                    Some(index) if !is_late || index + 1 == frames.len() => {}
                    _ => return true,
                }
                (
                    call.lane,
                    Moment {
                        end: head.end.into(),
                        ..Moment::new(site.with(Site::RETURN), head.time_ns, call.position, head.tid)
                    },
                )
            }
        };
        if head.kind != kind::ENTER {
            moment.cost_ns = if is_syscall || moment.in_kernel() {
                self.costs.kernel_call_ns
            } else {
                self.costs.uprobe_call_ns
            };
        }
        self.threads
            .lane(lane)
            .take(&Step { moment, flags: Frame::RECORDED | FOREIGN, callee_flags: 0 }, &mut self.books);
        if let Some((own, ..)) = self
            .books
            .records
            .last_mut()
            .filter(|(own, ..)| (own.function, own.kind) == (head.function, head.kind))
        {
            (own.end, own.probe_ns) = (head.end, own.probe_ns.max(head.probe_ns));
        }
        self.assemble(head, moment.position, record, assembler, out);
        true
    }

    /// The call's end will not be seen, so it does not count as unwound once the stack has moved past it.
    fn give_up_on(&mut self, call: &Foreign) {
        let frame = self.threads.lane(call.lane).open_frames().iter_mut().rfind(|frame| call.is(frame));
        frame.into_iter().for_each(|frame| frame.epoch = frame.epoch.wrapping_sub(1));
    }

    /// Makes events of the records that a hit has made. `record` belongs to the one of the hit's own call.
    #[inline]
    fn assemble(
        &mut self,
        cause: &Head,
        position: u64,
        record: &[u8],
        assembler: &mut Assembler,
        out: &mut impl Consumer,
    ) {
        let is_exit = matches!(cause.kind, kind::EXIT | hit::EXIT);
        for (head, own_position, waited_ns) in &self.books.records {
            let is_own = if head.kind == kind::EXIT {
                is_exit && (head.function, *own_position) == (cause.function, position)
            } else {
                true
            };
            let record = if is_own { record } else { &[] };
            if *waited_ns == [0; 2] {
                assembler.call(head, record, out);
            } else {
                let (header, rest) =
                    Captured::read_from_prefix(record).unwrap_or((Captured::new_zeroed(), &[]));
                assembler.call(
                    head,
                    &[Captured { waited_ns: *waited_ns, ..header }.as_bytes(), rest].concat(),
                    out,
                );
            }
        }
        self.books.records.clear();
    }

    /// Follows the ends and the names of threads.
    pub fn lifecycle(
        &mut self,
        time_ns: u64,
        news: &mut Lifecycle,
        assembler: &mut Assembler,
        out: &mut impl Consumer,
    ) {
        let lanes = match news.head.kind {
            _ if self.is_idle() => return,
            kind::THREAD_EXIT => self.threads.remove(news.head.tid),
            kind::EXEC | kind::PROCESS_EXIT => self.threads.remove_process(news.pid),
            kind::MEMORY_RELEASE => return self.threads.release_memory(news.head.tid),
            kind::SIGNAL_STACK => {
                return self
                    .threads
                    .set_signal_stack(news.head.tid, Bounds { low: news.key.fiber, size: news.number });
            }
            kind::RENAME => {
                let serial = self.threads.rename(news.head.tid, name_of(&news.thread_name));
                return news.head.context = serial.unwrap_or(news.head.context);
            }
            _ => return,
        };
        self.foreign.remove(&news.head.context);
        for (serial, mut lane) in lanes {
            lane.close(time_ns, &mut self.books);
            self.assemble(&Head::default(), 0, &[], assembler, out);
            assembler.end_context(serial, time_ns, End::Lost, out);
        }
    }

    /// Forgets the processes whose ends were lost, and the kernel half's contexts that are gone.
    pub fn sweep(&mut self, time_ns: u64, assembler: &mut Assembler, out: &mut impl Consumer) {
        self.foreign.retain(|&serial, _| assembler.context(serial).is_some());
        // If the report of a `vfork`'s end was lost, the child would keep its parent's hits. It waits for a second sweep,
        // since the report may only be on its way.
        let done = self.threads.borrowers().filter(|&(tid, owner)| !tracee::shares_memory(tid, owner));
        let before = std::mem::replace(&mut self.done_borrowers, done.map(|(tid, _)| tid).collect());
        before.intersection(&self.done_borrowers).for_each(|&tid| self.threads.release_memory(tid));
        let gone: Vec<u32> =
            self.threads.pids().into_iter().filter(|pid| !assembler.processes.contains_key(pid)).collect();
        for (serial, _) in gone.into_iter().flat_map(|pid| self.threads.remove_process(pid)) {
            assembler.end_context(serial, time_ns, End::Lost, out);
        }
    }

    /// Hands the governor its durations, and returns the functions that have open calls.
    pub fn take_stock(&mut self, source: &dyn State) -> HashSet<u32> {
        for (number, ledger) in (0..).zip(&mut self.books.functions).filter(|(_, ledger)| ledger.timed > 0) {
            source.add_durations(
                number,
                std::mem::take(&mut ledger.timed),
                std::mem::take(&mut ledger.timed_ns),
            );
        }
        self.threads.lanes().flat_map(|lane| lane.open_frames().iter().map(|frame| frame.function)).collect()
    }
}

impl Foreign {
    fn is(&self, frame: &Frame) -> bool {
        frame.has(FOREIGN) && (frame.position, frame.start_ns) == (self.position, self.start_ns)
    }
}
