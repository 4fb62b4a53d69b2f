//! The per-CPU perf rings. They are opened here, with a watermark, because aya's wake the reader for every record.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use aya_obj::generated::{
    perf_event_attr, perf_event_mmap_page, perf_event_sample_format, perf_event_type, perf_sw_ids,
    perf_type_id,
};
use bytes::Buf;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::sys::{Map, SharedMemory, open_perf_event};
use crate::symbols::processes::Mapping;

const PAGE: usize = 4096;
const MAPPING_RING_SIZE: usize = 64 << 10;

pub enum Record<'a> {
    /// From the kernel half.
    Output(&'a [u8]),
    /// A watched process mapped code from a file.
    Mapped { time_ns: u64, mapping: Mapping },
}

struct Ring {
    event: OwnedFd,
    memory: SharedMemory,
}

pub struct Rings {
    /// One for each CPU, and then those of `watch_mappings`.
    rings: Vec<Ring>,
    cpus: Vec<u32>,
    /// Holds a record that wraps round its ring's end.
    joined: Vec<u8>,
    /// The kernel empties the map when this closes.
    _map: Map<u32, u32>,
}

impl Rings {
    /// `size` is a power of two.
    pub(super) fn open(map: Map<u32, u32>, size: usize) -> Result<Self> {
        let cpus =
            aya::util::online_cpus().map_err(|(path, error)| anyhow!("cannot read {path}: {error}"))?;
        let open = |cpu: &u32| {
            let ring = Ring::open(-1, *cpu, size, |event| {
                event.config = perf_sw_ids::PERF_COUNT_SW_BPF_OUTPUT as u64;
                event.sample_type = perf_event_sample_format::PERF_SAMPLE_RAW as u64;
                event.__bindgen_anon_1.sample_period = 1;
                event.__bindgen_anon_2.wakeup_watermark = (size / 8) as u32;
                event.set_watermark(1);
            })?;
            map.insert(cpu, &(ring.event.as_raw_fd() as u32)).map(|()| ring)
        };
        let rings = cpus
            .iter()
            .map(open)
            .collect::<io::Result<_>>()
            .context("cannot open the perf rings; try a smaller --ring-size")?;
        Ok(Self { rings, cpus, joined: Vec::new(), _map: map })
    }

    /// Also reports the code that a process, and the threads and children that it makes from now on, will map.
    pub fn watch_mappings(&mut self, pid: u32) -> io::Result<()> {
        for &cpu in &self.cpus {
            self.rings.push(Ring::open(pid as i32, cpu, MAPPING_RING_SIZE, |event| {
                event.config = perf_sw_ids::PERF_COUNT_SW_DUMMY as u64;
                event.sample_type = perf_event_sample_format::PERF_SAMPLE_TIME as u64;
                event.clockid = libc::CLOCK_MONOTONIC;
                event.set_use_clockid(1);
                event.set_sample_id_all(1);
                event.set_inherit(1);
                event.set_mmap(1);
                event.set_mmap2(1);
            })?);
        }
        Ok(())
    }

    /// Returns when a ring reaches its watermark, `bell` can be read, or the time is up.
    pub fn wait(&self, bell: BorrowedFd, timeout: Duration) {
        let events = self.rings[..self.cpus.len()].iter().map(|ring| ring.event.as_fd());
        let mut watched: Vec<_> =
            events.chain([bell]).map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // An early return does no harm.
        let _ = poll(&mut watched, Timespec::try_from(timeout).ok().as_ref());
    }

    pub fn drain(&mut self, mut receive: impl FnMut(Record)) {
        for ring in &self.rings {
            let (head, mut tail) = (ring.head().load(Ordering::Acquire), ring.tail().load(Ordering::Relaxed));
            while tail < head {
                let mut header = ring.bytes(tail, 8, &mut self.joined);
                let (kind, _, size) = (header.get_u32_le(), header.get_u16_le(), header.get_u16_le());
                let body = ring.bytes(tail + 8, usize::from(size) - 8, &mut self.joined);
                if kind == perf_event_type::PERF_RECORD_SAMPLE as u32 {
                    receive(Record::Output(&body[4..]));
                } else if kind == perf_event_type::PERF_RECORD_MMAP2 as u32 {
                    let (path, mut time) = body[64..].split_at(body.len() - 72);
                    let [ids, start, length, offset, _device, inode] =
                        [0, 1, 2, 3, 4, 5].map(|word| (&body[8 * word..]).get_u64_le());
                    // Code that is in no file has a name such as `//anon` or `[vdso]`.
                    if path.starts_with(b"/") && !path.starts_with(b"//") {
                        let path = OsStr::from_bytes(&path[..memchr::memchr(0, path).unwrap_or(0)]).into();
                        let mapping = Mapping {
                            pid: ids as u32,
                            addresses: (start, start + length),
                            offset,
                            path,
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
    fn open(pid: i32, cpu: u32, size: usize, fill: impl FnOnce(&mut perf_event_attr)) -> io::Result<Self> {
        let event = open_perf_event(pid, cpu as i32, |event| {
            event.type_ = perf_type_id::PERF_TYPE_SOFTWARE as u32;
            fill(event);
        })?;
        Ok(Self { memory: SharedMemory::new(Some(event.as_fd()), PAGE + size)?, event })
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
        let size = self.memory.size - PAGE;
        let start = position as usize & (size - 1);
        let before_end = length.min(size - start);
        // SAFETY: both pieces lie in the mapping, and the kernel leaves them alone until the tail moves on.
        let piece = |start, length| unsafe {
            std::slice::from_raw_parts(self.memory.start.as_ptr().add(PAGE + start), length)
        };
        if before_end == length {
            return piece(start, length);
        }
        *joined = [piece(start, before_end), piece(0, (length - before_end).min(size))].concat();
        joined
    }
}

/// The ring in which the kernel half names the functions that have used up their credit.
pub struct Alarms(pub(super) aya::maps::RingBuf<aya::maps::MapData>);

impl Alarms {
    pub fn take(&mut self) -> Vec<u32> {
        std::iter::from_fn(|| self.0.next().map(|record| (&record[..]).get_u32_le())).collect()
    }
}

impl AsRawFd for Alarms {
    fn as_raw_fd(&self) -> i32 {
        self.0.as_raw_fd()
    }
}
