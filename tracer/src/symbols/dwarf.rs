//! What debug info says of functions and namespaces.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use gimli::{AttributeValue, DwarfSections, EndianSlice, LittleEndian};

use super::Elf;
use super::elf::section_data;

pub(super) type Reader<'data> = EndianSlice<'data, LittleEndian>;
pub(super) type Unit<'a, 'data> = gimli::UnitRef<'a, Reader<'data>>;
type Entry<'a, 'data> = gimli::DebuggingInformationEntry<'a, 'a, Reader<'data>>;

/// How many declarations are followed from a definition.
const MAX_ORIGINS: usize = 4;

#[derive(Clone, Debug)]
pub struct Source {
    pub file: String,
    pub line: Option<u32>,
}

#[derive(Default)]
pub struct DebugInfo {
    /// By a function's address.
    pub sources: HashMap<u64, Source>,
    pub namespaces: HashSet<String>,
    pub inline_namespaces: HashSet<String>,
    pub classes: HashSet<String>,
}

pub struct Dwarf<'data>(DwarfSections<Cow<'data, [u8]>>);

impl<'data> Dwarf<'data> {
    pub fn of(elf: &'data Elf) -> Option<Self> {
        let file = elf.debug_file()?;
        DwarfSections::load(|id| Ok::<_, ()>(section_data(&file, id.name()).unwrap_or_default()))
            .ok()
            .map(Self)
    }

    pub(super) fn reader(&self) -> gimli::Dwarf<Reader<'_>> {
        self.0.borrow(|section| EndianSlice::new(section, LittleEndian))
    }

    /// Reads the units that hold any of the sorted `addresses`.
    pub fn describe(&self, addresses: &[u64]) -> DebugInfo {
        let mut info = DebugInfo::default();
        self.walk(Some(addresses), |unit, entry, depth| {
            let name = || string(unit, entry, gimli::DW_AT_name);
            match entry.tag() {
                gimli::DW_TAG_subprogram => {
                    let mut starts = starts(unit, entry);
                    starts.retain(|start| addresses.binary_search(start).is_ok());
                    if let Some(source) = starts.first().and_then(|_| source(unit, entry)) {
                        info.sources.extend(starts.into_iter().map(|start| (start, source.clone())));
                    }
                }
                gimli::DW_TAG_namespace if value(entry, gimli::DW_AT_export_symbols).is_some() => {
                    info.inline_namespaces.extend(name())
                }
                gimli::DW_TAG_namespace if depth == 1 => info.namespaces.extend(name()),
                gimli::DW_TAG_class_type | gimli::DW_TAG_structure_type if depth == 1 => {
                    info.classes.extend(name())
                }
                _ => {}
            }
        });
        info
    }

    /// The functions that `name` was inlined into.
    pub fn inlined_into(&self, name: &str) -> Vec<String> {
        let (mut hosts, mut host) = (Vec::new(), None);
        self.walk(None, |unit, entry, _| {
            let own_name = || inherited(unit, entry, |entry| string(unit, entry, gimli::DW_AT_name));
            match entry.tag() {
                gimli::DW_TAG_subprogram => host = own_name(),
                gimli::DW_TAG_inlined_subroutine if own_name().as_deref() == Some(name) => {
                    hosts.extend(host.clone())
                }
                _ => {}
            }
        });
        hosts.sort();
        hosts.dedup();
        hosts
    }

    /// Damaged debug info ends its unit's walk, and costs only details.
    fn walk(
        &self,
        addresses: Option<&[u64]>,
        mut visit: impl for<'unit> FnMut(Unit<'_, 'unit>, &Entry<'_, 'unit>, isize),
    ) {
        let dwarf = self.reader();
        let mut headers = dwarf.units();
        while let Ok(Some(header)) = headers.next() {
            let Ok(unit) = dwarf.unit(header) else { continue };
            let unit = unit.unit_ref(&dwarf);
            if addresses.is_some_and(|addresses| !holds_any(unit, addresses)) {
                continue;
            }
            let (mut entries, mut depth) = (unit.entries(), 0);
            while let Ok(Some((step, entry))) = entries.next_dfs() {
                depth += step;
                visit(unit, entry, depth);
            }
        }
    }
}

pub(super) fn holds_any(unit: Unit, addresses: &[u64]) -> bool {
    let Ok(mut ranges) = unit.unit_ranges() else { return false };
    std::iter::from_fn(|| ranges.next().ok()?).any(|range| {
        addresses
            .get(addresses.partition_point(|&address| address < range.begin))
            .is_some_and(|&next| next < range.end)
    })
}

pub(super) fn starts<'data>(unit: Unit<'_, 'data>, entry: &Entry<'_, 'data>) -> Vec<u64> {
    let Ok(mut ranges) = unit.die_ranges(entry) else { return Vec::new() };
    std::iter::from_fn(|| ranges.next().ok()?).map(|range| range.begin).collect()
}

pub(super) fn value<'data>(
    entry: &Entry<'_, 'data>,
    name: gimli::DwAt,
) -> Option<AttributeValue<Reader<'data>>> {
    entry.attr_value(name).ok()?
}

pub(super) fn string<'data>(
    unit: Unit<'_, 'data>,
    entry: &Entry<'_, 'data>,
    name: gimli::DwAt,
) -> Option<String> {
    Some(unit.attr_string(value(entry, name)?).ok()?.to_string_lossy().into_owned())
}

/// Reads from an entry, or else from the declarations that it completes.
fn inherited<'data, T>(
    unit: Unit<'_, 'data>,
    entry: &Entry<'_, 'data>,
    read: impl Fn(&Entry<'_, 'data>) -> Option<T>,
) -> Option<T> {
    let mut offset = entry.offset();
    for _ in 0..MAX_ORIGINS {
        let entry = unit.entry(offset).ok()?;
        if let Some(found) = read(&entry) {
            return Some(found);
        }
        let origin =
            value(&entry, gimli::DW_AT_abstract_origin).or_else(|| value(&entry, gimli::DW_AT_specification));
        let AttributeValue::UnitRef(next) = origin? else { return None };
        offset = next;
    }
    None
}

fn source<'data>(unit: Unit<'_, 'data>, entry: &Entry<'_, 'data>) -> Option<Source> {
    let AttributeValue::FileIndex(index) =
        inherited(unit, entry, |entry| value(entry, gimli::DW_AT_decl_file))?
    else {
        return None;
    };
    let header = unit.line_program.as_ref()?.header();
    let file = header.file(index)?;
    let mut path = std::path::PathBuf::new();
    for piece in file.directory(header).into_iter().chain([file.path_name()]) {
        path.push(&*unit.attr_string(piece).ok()?.to_string_lossy());
    }
    let line =
        inherited(unit, entry, |entry| value(entry, gimli::DW_AT_decl_line)?.udata_value()?.try_into().ok());
    Some(Source { file: path.to_string_lossy().into_owned(), line })
}
