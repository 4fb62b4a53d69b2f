//! Reads the rings of one patched process. The process can write anything to them, at any time.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64};

use anyhow::Result;
use rustix::fs::{FallocateFlags, fallocate};
use tracer_symbols::arch::patch::recorder::{
    CONTINUED, COUNTS, COUNTS_SIZE, Control, DROPPED, DROPS, HEAD, MAX_HOOKS, MAX_RING_SIZE, SLOT_WORDS,
    SLOTS, TAIL, VALUE_SLOTS,
};

use crate::clock::monotonic_ns;
use crate::source::bpf::SharedMemory;
use crate::source::tracee::Shared;

const SLOT_SIZE: usize = 8 * SLOT_WORDS;
/// A thread that has left its slot unfinished for this long is taken to be gone.
const UNFINISHED_LIMIT_NS: u64 = 2_000_000_000;
/// The daemon allocates a ring's memory this far ahead of its use, so that it is not charged to the process.
const ALLOCATED_AHEAD: u64 = (1 << 20) / SLOT_SIZE as u64;

type Slot = [AtomicU64; SLOT_WORDS];

/// One slot, as it was read.
pub struct Hit<'a> {
    pub hook: u32,
    pub cycles: u64,
    pub stack_pointer: u64,
    pub thread_pointer: u64,
    number: u64,
    slots: &'a [Slot],
}

impl Hit<'_> {
    /// Of a hook that has values.
    pub fn register(&self, index: usize) -> u64 {
        let number = self.number.wrapping_add((1 + index / (SLOT_WORDS - 1) % VALUE_SLOTS) as u64);
        self.slots[number as usize % self.slots.len()][index % (SLOT_WORDS - 1)].load(Relaxed)
    }
}

/// How far one ring has been read.
#[derive(Default)]
struct Cursor {
    next: u64,
    /// The ring's head when the round began.
    end: u64,
    /// Slots that had been reserved and not written yet, each with since when. Their threads were preempted.
    unfinished: Vec<(u64, u64)>,
}

/// Returns whether it has been written.
#[inline(always)]
fn read_slot(slots: &[Slot], number: u64, take: &mut impl FnMut(Hit)) -> bool {
    let slot = &slots[number as usize & (slots.len() - 1)];
    let last = slot[SLOT_WORDS - 1].load(Acquire);
    let (hook, is_written) = (last as u32, (last >> 32) as u32 == number as u32 && last as u32 != 0);
    if is_written && hook != CONTINUED {
        let (cycles, stack_pointer, thread_pointer) =
            (slot[0].load(Relaxed), slot[1].load(Relaxed), slot[2].load(Relaxed));
        take(Hit { hook, cycles, stack_pointer, thread_pointer, number, slots });
    }
    is_written
}

impl Cursor {
    /// Returns how many slots were given up on.
    fn read(&mut self, slots: &[Slot], now_ns: u64, take: &mut impl FnMut(Hit)) -> u64 {
        self.unfinished.retain(|&(number, _)| !read_slot(slots, number, take));
        let is_stale = |(_, since_ns): &mut (u64, u64)| now_ns - *since_ns > UNFINISHED_LIMIT_NS;
        let mut given_up = self.unfinished.extract_if(.., is_stale).count() as u64;
        let (count, room) =
            (self.end.wrapping_sub(self.next), slots.len() as u64 - self.next.wrapping_sub(self.tail()));
        if count <= room {
            for number in (0..count).map(|step| self.next.wrapping_add(step)) {
                if !read_slot(slots, number, take) {
                    self.unfinished.push((number, now_ns));
                }
            }
        } else {
            // No recorder has made that count.
            given_up += 1 + self.unfinished.drain(..).count() as u64;
        }
        self.next = self.end;
        given_up
    }

    /// The first slot that cannot be used again yet.
    fn tail(&self) -> u64 {
        self.unfinished.first().map_or(self.next, |(number, _)| *number)
    }
}

pub struct Rings {
    file: OwnedFd,
    memory: SharedMemory,
    pub control: Control,
    first_slot: u64,
    /// For each ring: its cursor, the cycles of its last drop as last seen, and how many of its slots are allocated.
    rings: Vec<(Cursor, u64, u64)>,
    /// By hook, as last seen.
    drops: Vec<u64>,
    /// The cycles at which a ring was full, since they were last taken.
    moments: Vec<u64>,
}

impl Rings {
    pub fn memory_size(count: usize) -> usize {
        SLOTS + count * MAX_RING_SIZE
    }

    /// `count` and `size` are powers of two.
    pub fn new(Shared { file, address }: Shared, count: usize, size: usize) -> Result<Self> {
        let memory = SharedMemory::new(Some(file.as_fd()), Self::memory_size(count))?;
        let slots = (size.min(MAX_RING_SIZE) / SLOT_SIZE) as u64;
        let control = Control { memory: address, slot_mask: slots - 1, ring_mask: count as u64 - 1 };
        // A thread that is still in a recorder for an earlier collection must not find its slot's number valid here.
        let first_slot = monotonic_ns().next_multiple_of(slots);
        let ring = |_| (Cursor { next: first_slot, ..Cursor::default() }, 0, 0);
        let rings = Self {
            file,
            memory,
            control,
            first_slot,
            rings: (0..count).map(ring).collect(),
            drops: Vec::new(),
            moments: Vec::new(),
        };
        (0..count).for_each(|ring| {
            [HEAD, TAIL]
                .into_iter()
                .for_each(|at| count_of(&rings.memory, ring, at).store(first_slot, Release))
        });
        Ok(rings)
    }

    pub fn set_switch(&self, hook: usize, is_on: bool) {
        // SAFETY: any bytes are atomics, which are made for sharing.
        let switches: &[AtomicU8] = unsafe { &self.memory.as_slice()[..MAX_HOOKS] };
        switches[hook].store(is_on.into(), Release);
    }

    /// Fixes what the next [`Self::drain`] takes.
    pub fn begin_round(&mut self) {
        for (ring, (cursor, ..)) in self.rings.iter_mut().enumerate() {
            cursor.end = count_of(&self.memory, ring, HEAD).load(Acquire);
        }
    }

    /// Returns how many slots were given up on.
    pub fn drain(&mut self, now_ns: u64, mut take: impl FnMut(Hit)) -> u64 {
        // SAFETY: as in `set_switch`.
        let (all, size): (&[Slot], _) = (unsafe { self.memory.as_slice() }, self.control.slot_mask + 1);
        let mut given_up = 0;
        for (ring, (cursor, dropped, allocated)) in self.rings.iter_mut().enumerate() {
            let start = SLOTS + ring * MAX_RING_SIZE;
            given_up += cursor.read(&all[start / SLOT_SIZE..][..size as usize], now_ns, &mut take);
            // A ring stops being full at this store, and may soon be again.
            let before = count_of(&self.memory, ring, DROPPED).load(Acquire);
            count_of(&self.memory, ring, TAIL).store(cursor.tail(), SeqCst);
            let moments = [before, count_of(&self.memory, ring, DROPPED).load(SeqCst)].into_iter();
            self.moments.extend(moments.filter(|&cycles| std::mem::replace(dropped, cycles) != cycles));
            let used = cursor.next.wrapping_sub(self.first_slot);
            if used > 0 && *allocated < size.min(used.saturating_add(ALLOCATED_AHEAD / 2)) {
                let from = std::mem::replace(allocated, size.min(used.saturating_add(ALLOCATED_AHEAD)));
                let [from, length] = [from, *allocated - from].map(|slots| slots * SLOT_SIZE as u64);
                // Without it, the process allocates as it goes.
                let _ = fallocate(&self.file, FallocateFlags::empty(), start as u64 + from, length);
            }
        }
        given_up
    }

    /// The hooks among the first so many whose hits have found no room since the last call, each with how often; and
    /// the cycles of a moment in each stretch for which a ring was full.
    pub fn take_drops(&mut self, hooks: usize) -> (Vec<(usize, u64)>, Vec<u64>) {
        let moments = std::mem::take(&mut self.moments);
        self.drops.resize(hooks, 0);
        let counts = self
            .drops
            .iter_mut()
            .zip(&words_of(&self.memory)[DROPS / 8..])
            .take_while(|_| !moments.is_empty());
        // No thread makes so many in a round, and sums of them cannot overflow.
        let news = counts.map(|(seen, count)| {
            let before = std::mem::replace(seen, count.load(Relaxed));
            seen.wrapping_sub(before).min(u32::MAX.into())
        });
        (news.enumerate().filter(|(_, count)| *count > 0).collect(), moments)
    }
}

fn words_of(memory: &SharedMemory) -> &[AtomicU64] {
    // SAFETY: any bytes are atomics, which are made for sharing.
    unsafe { memory.as_slice() }
}

fn count_of(memory: &SharedMemory, ring: usize, offset: usize) -> &AtomicU64 {
    &words_of(memory)[(COUNTS + ring * COUNTS_SIZE + offset) / 8]
}

/// For the fuzzer: reads a ring that a process scribbles on. Each two words are a place, which may be the ring's head, and
/// what is written there.
pub fn read_scribbles(bytes: &[u8]) {
    const SIZE: u64 = 8;
    let (slots, mut cursor) = (Vec::from_iter((0..SIZE).map(|_| Slot::default())), Cursor::default());
    let words = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect::<Vec<_>>();
    for (round, &[place, word]) in (0..).zip(words.as_chunks().0) {
        match slots.as_flattened().get(usize::from(place as u8) / 4) {
            Some(own) => own.store(word, Relaxed),
            None => cursor.end = if place & 1 == 0 { word } else { cursor.next.wrapping_add(word % 20) },
        }
        let mut hits = 0;
        cursor.read(&slots, round * UNFINISHED_LIMIT_NS / 3, &mut |hit| {
            std::hint::black_box(hit.register(5));
            hits += 1;
        });
        assert!(hits <= SIZE);
        assert!(cursor.next.wrapping_sub(cursor.tail()) <= SIZE);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::any;

    use super::*;

    const SIZE: u64 = 8;

    fn empty_ring() -> Vec<Slot> {
        (0..SIZE).map(|_| Slot::default()).collect()
    }

    proptest::proptest! {
        /// Each step is a thread, which reserves a slot or finishes the one that it has; or else a round of reading.
        #[test]
        fn every_hit_that_found_room_is_read_once(first in u64::MAX - 50.., steps in vec(0..4usize, 0..200)) {
            let (slots, mut cursor) = (empty_ring(), Cursor { next: first, end: first, ..Cursor::default() });
            let (mut head, mut reserved, mut written, mut read) = (first, [None; 3], Vec::new(), Vec::new());
            for step in steps.into_iter().chain([3]) {
                match reserved.get_mut(step).map(|own| (own.take(), own)) {
                    Some((Some::<u64>(number), _)) => {
                        let slot = &slots[(number % SIZE) as usize];
                        slot[0].store(number, Relaxed);
                        slot[3].store(number << 32 | 1, Release);
                        written.push(number);
                    }
                    Some((None, own)) if head.wrapping_sub(cursor.tail()) < SIZE => (*own, head) = (Some(head), head.wrapping_add(1)),
                    Some(_) => {}
                    None => {
                        cursor.end = head;
                        assert_eq!(cursor.read(&slots, 0, &mut |hit| read.push(hit.cycles)), 0);
                    }
                }
            }
            read.sort_unstable();
            written.sort_unstable();
            assert_eq!(read, written);
        }

        #[test]
        fn nothing_that_a_process_writes_makes_a_round_longer_than_the_ring(bytes in vec(any::<u8>(), 0..2000)) {
            read_scribbles(&bytes);
        }
    }
}
