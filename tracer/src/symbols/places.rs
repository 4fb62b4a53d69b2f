//! Names the places in a file's code that return addresses point to.

use std::path::PathBuf;
use std::sync::Arc;

use gimli::{EndianArcSlice, LittleEndian};

use super::demangle::SourceName;
use super::elf::section_data;
use super::{Elf, ObjectFile};

pub struct Places {
    elf: Elf,
    lines: Option<addr2line::Context<EndianArcSlice<LittleEndian>>>,
}

impl Places {
    pub fn read(file: &ObjectFile, debug_dirs: &[PathBuf]) -> Option<Self> {
        let elf = Elf::read(file, debug_dirs).ok()?;
        let lines = elf.debug_file().and_then(|file| {
            let section = |id: gimli::SectionId| {
                Ok::<_, ()>(EndianArcSlice::new(
                    Arc::from(section_data(&file, id.name()).unwrap_or_default()),
                    LittleEndian,
                ))
            };
            addr2line::Context::from_dwarf(gimli::Dwarf::load(section).ok()?).ok()
        });
        Some(Self { elf: elf.into_symbols(), lines })
    }

    /// The function and the `file:line` of the instruction at an offset in the file, as far as they are known.
    pub fn name(&self, offset: u64) -> (Option<String>, Option<String>) {
        let Some(address) = self.elf.address_at_offset(offset) else { return (None, None) };
        let before =
            &self.elf.symbols[..self.elf.symbols.partition_point(|symbol| symbol.address <= address)];
        let nearest = before
            .iter()
            .rev()
            .take_while(|symbol| Some(symbol.address) == before.last().map(|last| last.address));
        let symbol = nearest
            .filter(|symbol| address - symbol.address < symbol.size)
            .min_by_key(|symbol| symbol.name.len());
        let line = self.lines.as_ref().and_then(|lines| lines.find_location(address).ok()?);
        (
            symbol.map(|symbol| SourceName::of(&symbol.name, self.elf.is_go).display),
            line.and_then(|line| Some(format!("{}:{}", line.file?, line.line?))),
        )
    }
}
