//! The per-CPU perf rings. They are opened here, with a watermark, because aya's wake the reader for every record.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::OsStr;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use aya::maps::{MapData, RingBuf};
use aya_obj::generated::{
    perf_event_attr, perf_event_mmap_page, perf_event_sample_format, perf_event_type, perf_sw_ids,
    perf_type_id,
};
use bytes::Buf;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::param::page_size;
use tracer_symbols::processes::Mapping;
use zerocopy::FromBytes;

use super::sys::{Map, SharedMemory, open_perf_event};

const PERF_FORMAT_TOTAL_TIME_ENABLED: u64 = 1;
const PERF_RECORD_MISC_COMM_EXEC: u16 = 1 << 13;
const MAPPING_RING_SIZE: usize = 256 << 10;

pub enum Record<'a> {
    /// From the kernel half.
    Output(&'a [u8]),
    /// A process, in scope or not, mapped code.
    Mapped {
        time_ns: u64,
        mapping: Mapping,
    },
    Replacing {
        time_ns: u64,
        pid: u32,
    },
}

struct Ring {
    event: OwnedFd,
    /// A page with the head and the tail, and then the records.
    memory: SharedMemory,
    /// Of the records: a power of two, and at least a page.
    size: usize,
}

pub struct Rings {
    /// By CPU.
    outputs: BTreeMap<u32, Ring>,
    /// Likewise, those that report mappings.
    watches: BTreeMap<u32, Ring>,
    /// Those of CPUs that have gone offline, until they have been drained.
    retired: Vec<Ring>,
    size: usize,
    /// Holds a record that wraps round its ring's end.
    joined: Vec<u8>,
    /// The kernel empties the map when this closes.
    map: Map<u32, u32>,
}

impl Rings {
    /// `size` is a power of two.
    pub(super) fn open(map: Map<u32, u32>, size: usize) -> Result<Self> {
        let (outputs, watches, retired, joined) = Default::default();
        let mut rings = Self { outputs, watches, retired, size, joined, map };
        rings.follow_cpus(false)?;
        Ok(rings)
    }

    /// Gives a ring to each CPU that has come online. A ring stays off when its CPU comes back, so with `is_suspicious`
    /// each is checked, in case its CPU was away only since the last call. That interrupts every CPU.
    pub fn follow_cpus(&mut self, is_suspicious: bool) -> Result<()> {
        let online =
            aya::util::online_cpus().map_err(|(path, error)| anyhow!("cannot read {path}: {error}"))?;
        let is_dead = |cpu: &u32, ring: &mut Ring| {
            online.binary_search(cpu).is_err() || (is_suspicious && ring.is_off())
        };
        self.retired.extend(self.outputs.extract_if(.., is_dead).map(|(_, ring)| ring));
        for &cpu in &online {
            let Entry::Vacant(place) = self.outputs.entry(cpu) else { continue };
            let ring = Ring::open(cpu, self.size, |event| {
                event.config = perf_sw_ids::PERF_COUNT_SW_BPF_OUTPUT as u64;
                event.sample_type = perf_event_sample_format::PERF_SAMPLE_RAW as u64;
                event.read_format = PERF_FORMAT_TOTAL_TIME_ENABLED;
                event.__bindgen_anon_1.sample_period = 1;
                event.__bindgen_anon_2.wakeup_watermark = (self.size / 8) as u32;
                event.set_watermark(1);
            });
            let ring =
                ring.and_then(|ring| self.map.insert(&cpu, &(ring.event.as_raw_fd() as u32)).map(|()| ring));
            place.insert(ring.context("cannot open the perf rings; try a smaller --ring-size")?);
            // Without it, mappings are still found by looking, unless they come and go quickly.
            match Ring::for_mappings(cpu) {
                Ok(ring) => self.retired.extend(self.watches.insert(cpu, ring)),
                Err(error) => log::debug!("cannot watch mappings: {error}"),
            }
        }
        Ok(())
    }

    /// Returns when a ring reaches its watermark, one of `others` can be read, or the time is up; and whether it
    /// was before the time.
    pub fn wait(&mut self, others: [BorrowedFd; 2], timeout: Duration) -> bool {
        let events = self.outputs.values().map(|ring| ring.event.as_fd());
        let mut watched: Vec<_> =
            events.chain(others).map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // An early return does no harm.
        let is_early = poll(&mut watched, Timespec::try_from(timeout).ok().as_ref()) != Ok(0);
        // Some kernels hang up on the ring of a CPU that goes offline.
        let is_hung_up = |(&cpu, fd): (&u32, &PollFd)| {
            fd.revents().intersects(PollFlags::HUP | PollFlags::ERR).then_some(cpu)
        };
        let dead: Vec<u32> = self.outputs.keys().zip(&watched).filter_map(is_hung_up).collect();
        self.retired.extend(dead.iter().filter_map(|cpu| self.outputs.remove(cpu)));
        is_early
    }

    pub fn drain(&mut self, mut receive: impl FnMut(Record)) {
        for ring in
            std::mem::take(&mut self.retired).iter().chain(self.outputs.values()).chain(self.watches.values())
        {
            let (head, mut tail) = (ring.head().load(Ordering::Acquire), ring.tail().load(Ordering::Relaxed));
            while tail < head {
                let mut header = ring.bytes(tail, 8, &mut self.joined);
                let (kind, misc, size) = (header.get_u32_le(), header.get_u16_le(), header.get_u16_le());
                let body = ring.bytes(tail + 8, usize::from(size) - 8, &mut self.joined);
                if kind == perf_event_type::PERF_RECORD_SAMPLE as u32 {
                    receive(Record::Output(&body[4..]));
                } else if kind == perf_event_type::PERF_RECORD_COMM as u32
                    && misc & PERF_RECORD_MISC_COMM_EXEC != 0
                {
                    receive(Record::Replacing {
                        time_ns: (&body[body.len() - 8..]).get_u64_le(),
                        pid: { body }.get_u32_le(),
                    });
                } else if kind == perf_event_type::PERF_RECORD_MMAP2 as u32 {
                    let (path, mut time) = body[64..].split_at(body.len() - 72);
                    let [ids, start, length, offset, device, inode] =
                        [0, 1, 2, 3, 4, 5].map(|word| (&body[8 * word..]).get_u64_le());
                    // Other code that is in no file has a name such as `//anon`.
                    if (path.starts_with(b"/") && !path.starts_with(b"//")) || path.starts_with(b"[vdso]") {
                        let path = &path[..memchr::memchr(0, path).unwrap_or(0)];
                        let path =
                            OsStr::from_bytes(path.strip_suffix(Mapping::DELETED).unwrap_or(path)).into();
                        let mapping = Mapping {
                            pid: ids as u32,
                            addresses: (start, start + length),
                            offset,
                            path,
                            device,
                            inode,
                        };
                        receive(Record::Mapped { time_ns: time.get_u64_le(), mapping });
                    }
                }
                tail += u64::from(size);
            }
            ring.tail().store(tail, Ordering::Release);
        }
    }
}

impl Ring {
    /// It watches a CPU. An event for each thread would slow every context switch.
    fn for_mappings(cpu: u32) -> io::Result<Self> {
        Self::open(cpu, MAPPING_RING_SIZE, |event| {
            event.config = perf_sw_ids::PERF_COUNT_SW_DUMMY as u64;
            event.sample_type = perf_event_sample_format::PERF_SAMPLE_TIME as u64;
            event.clockid = rustix::time::ClockId::Monotonic as i32;
            event.set_use_clockid(1);
            event.set_sample_id_all(1);
            event.set_comm(1);
            event.set_comm_exec(1);
            event.set_mmap(1);
            event.set_mmap2(1);
        })
    }

    fn open(cpu: u32, size: usize, fill: impl FnOnce(&mut perf_event_attr)) -> io::Result<Self> {
        let event = open_perf_event(-1, cpu as i32, |event| {
            event.type_ = perf_type_id::PERF_TYPE_SOFTWARE as u32;
            fill(event);
        })?;
        let size = size.max(page_size());
        Ok(Self { memory: SharedMemory::new(Some(event.as_fd()), page_size() + size)?, size, event })
    }

    /// Whether the kernel has turned the event off. If so, the time for which it has been enabled no longer grows.
    fn is_off(&self) -> bool {
        let reading = || {
            let mut count_and_time = [0; 16];
            rustix::io::read(&self.event, &mut count_and_time).ok().map(|_| count_and_time)
        };
        let before = reading();
        // Longer than a tick of the coarsest clock that it may be going by.
        before == reading() && {
            std::thread::sleep(Duration::from_millis(12));
            before == reading()
        }
    }

    fn head(&self) -> &AtomicU64 {
        self.counter(std::mem::offset_of!(perf_event_mmap_page, data_head))
    }

    fn tail(&self) -> &AtomicU64 {
        self.counter(std::mem::offset_of!(perf_event_mmap_page, data_tail))
    }

    fn counter(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: any bytes are an `AtomicU64`, which is made for sharing.
        unsafe { &self.memory.as_slice()[offset / 8] }
    }

    /// Bytes between the tail and the head.
    #[inline]
    fn bytes<'a>(&'a self, position: u64, length: usize, joined: &'a mut Vec<u8>) -> &'a [u8] {
        let (size, first) = (self.size, self.memory.size - self.size);
        let start = position as usize & (size - 1);
        let before_end = length.min(size - start);
        // SAFETY: both pieces lie in the mapping, and the kernel leaves them alone until the tail moves on.
        let piece = |start, length| unsafe {
            std::slice::from_raw_parts(self.memory.start.as_ptr().add(first + start), length)
        };
        if before_end == length {
            return piece(start, length);
        }
        *joined = [piece(start, before_end), piece(0, (length - before_end).min(size))].concat();
        joined
    }
}

/// A ring of small messages to the event loop, each of which wakes it.
pub struct Inbox<T>(RingBuf<MapData>, PhantomData<T>);

/// The functions that have used up their credit.
pub type Alarms = Inbox<u32>;

impl<T: FromBytes> Inbox<T> {
    pub(super) fn new(map: MapData) -> Result<Self> {
        Ok(Self(RingBuf::try_from(aya::maps::Map::RingBuf(map))?, PhantomData))
    }

    pub fn take(&mut self) -> Vec<T> {
        std::iter::from_fn(|| T::read_from_bytes(&self.0.next()?).ok()).collect()
    }
}

impl<T> AsRawFd for Inbox<T> {
    fn as_raw_fd(&self) -> i32 {
        self.0.as_raw_fd()
    }
}
