//! Reads and writes a process's memory, whatever its protection.

use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustc_hash::FxHashMap;
use tracer_symbols::arch::patch::PAGE_SIZE;
use tracer_symbols::processes::{Mapping, proc};

/// Where an ELF header says that its section headers are, and how many there are. They come last in the file.
const SECTION_TABLE_AT: u64 = 40;
const SECTION_COUNT_AT: u64 = 60;
const SECTION_HEADER_SIZE: u64 = 64;

/// A forged journal could name any number of pages.
const MAX_PAGES: usize = 1 << 14;

pub struct Text {
    pid: u32,
    memory: File,
    /// Thousands of windows lie on a few hundred pages.
    pages: FxHashMap<u64, Vec<u8>>,
}

impl Text {
    pub fn open(pid: u32) -> io::Result<Self> {
        let memory = File::options().read(true).write(true).open(proc::live_directory(pid).join("mem"))?;
        Ok(Self { pid, memory, pages: FxHashMap::default() })
    }

    pub fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.memory.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }

    pub fn holds(&mut self, address: u64, bytes: &[u8]) -> bool {
        let (start, at) = (address - address % PAGE_SIZE, (address % PAGE_SIZE) as usize);
        let (own, rest) = bytes.split_at(bytes.len().min(PAGE_SIZE as usize - at));
        if self.pages.len() >= MAX_PAGES {
            self.forget();
        }
        let page = match self.pages.entry(start) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let mut page = vec![0; PAGE_SIZE as usize];
                let Ok(()) = self.memory.read_exact_at(&mut page, start) else { return false };
                place.insert(page)
            }
        };
        page[at..].starts_with(own) && (rest.is_empty() || self.holds(start + PAGE_SIZE, rest))
    }

    /// Within one page, the kernel writes all of the bytes or none.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.memory.write_all_at(bytes, address)?;
        if let Some(page) = self.pages.get_mut(&(address - address % PAGE_SIZE)) {
            page[(address % PAGE_SIZE) as usize..].iter_mut().zip(bytes).for_each(|(own, &byte)| *own = byte);
        }
        Ok(())
    }

    /// The process has run, or its mappings have changed.
    pub fn forget(&mut self) {
        self.pages.clear();
    }

    /// The address of the last bytes of the vDSO's mapping, if they lie past its contents.
    pub fn end_of_vdso(&self, length: u64) -> Option<u64> {
        let (start, end) = Mapping::vdso_of(self.pid)?.addresses;
        let table = u64::from_le_bytes(self.read(start + SECTION_TABLE_AT, 8)?.try_into().ok()?);
        let count = u16::from_le_bytes(self.read(start + SECTION_COUNT_AT, 2)?.try_into().ok()?);
        let used = table.checked_add(u64::from(count) * SECTION_HEADER_SIZE + length)?;
        (count > 0 && used <= end - start).then_some(end - length)
    }
}
