//! Brings the code of a stopped process in line with what is wanted.
//!
//! It goes by what the process holds, and remembers nothing. So the same steps serve a first visit, a change of filters,
//! a child that has inherited its parent's patches, and those that a killed tracer has left behind.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use anyhow::{Context, Result};
use rustc_hash::{FxHashMap, FxHashSet};
use tracer_symbols::ObjectFile;
use tracer_symbols::arch::patch::recorder::Control;
use tracer_symbols::arch::patch::{Jump, PAGE_SIZE, Placed, Stubs, Window};
use tracer_symbols::processes::{Mapping, mapping};

use super::regions::mapping_at;
use super::stop::{Thread, Tracee};
use super::text::Text;
use super::{journal, regions};

/// So much of each stack is searched for the saved registers of code that a signal has interrupted.
const MAX_STACK_SEARCH: u64 = 1 << 20;

pub struct Function<'a> {
    pub number: u32,
    pub windows: &'a [Window],
    /// Its hooks are numbered from this, in the order of its windows.
    pub first_hook: u32,
    pub is_wanted: bool,
}

/// A file, with all of its functions that can be patched. They all get stubs, so that the same stubs serve any choice.
pub struct Object<'a> {
    pub file: &'a ObjectFile,
    pub functions: Vec<Function<'a>>,
}

/// An object's stubs in the process.
struct Layout {
    address: u64,
    bias: u64,
    /// For each function, one for each window; `None` if any found no room.
    placed: Vec<Option<Vec<Placed>>>,
}

impl Object<'_> {
    /// The mappings of its code.
    pub fn find<'m>(&self, mappings: &'m [(Mapping, bool)]) -> Vec<&'m Mapping> {
        let stamp = |file: &File| {
            file.metadata().ok().map(|own| (own.ino(), own.len(), own.mtime(), own.mtime_nsec()))
        };
        let may_be_its = Mapping::matcher(self.file);
        let code = mappings.iter().filter(|(own, is_code)| *is_code && may_be_its(own)).map(|(own, _)| own);
        code.filter(|own| own.open().is_some_and(|mapped| stamp(&mapped.file) == stamp(&self.file.file)))
            .collect()
    }

    fn windows(&self) -> impl Iterator<Item = &Window> + Clone {
        self.functions.iter().flat_map(|function| function.windows)
    }

    fn assemble(&self, address: u64, size: u64, bias: u64) -> (Layout, Vec<u8>) {
        let mut stubs = Stubs::new(address, Stubs::size_for(self.windows()));
        let place = |function: &Function| {
            let mut hook = function.first_hook;
            let add = |window: &Window| {
                hook += window.hooks.len() as u32;
                stubs.add(window, bias, hook - window.hooks.len() as u32)
            };
            function.windows.iter().map(add).collect()
        };
        let layout = Layout { address, bias, placed: self.functions.iter().map(place).collect() };
        let journal =
            journal::encode(layout.placed.iter().flatten().flatten().flat_map(|placed| &placed.jumps));
        let mut bytes = stubs.bytes;
        bytes.resize(size as usize - journal.len(), 0);
        bytes.extend(journal);
        (layout, bytes)
    }

    /// Finds its stubs in the process, or else puts them there. `None` unless it is mapped exactly once.
    fn lay_out(&self, tracee: &mut Tracee) -> Result<Option<Layout>> {
        let mappings = mapping::read(tracee.pid);
        let (own, Some(first)) = (self.find(&mappings), self.windows().next()) else { return Ok(None) };
        let holds = |own: &&&Mapping| {
            (own.offset..own.offset + (own.addresses.1 - own.addresses.0)).contains(&first.offset)
        };
        let [only] = own.iter().filter(holds).collect::<Vec<_>>()[..] else { return Ok(None) };
        let bias = (only.addresses.0 + (first.offset - only.offset)).wrapping_sub(first.start);
        let code = own[0].addresses.0..own[own.len() - 1].addresses.1;
        let size = Stubs::size_for(self.windows()) + journal::size_for(2 * self.windows().count());
        let size = (size as u64).next_multiple_of(PAGE_SIZE);
        let earlier =
            mappings.iter().map(|(own, _)| own).filter(|own| regions::is_stubs(own)).map(|own| own.addresses);
        for (start, _) in
            earlier.filter(|&(start, end)| end - start == size && regions::is_within_reach(start, &code))
        {
            let (layout, bytes) = self.assemble(start, size, bias);
            if tracee.text.read(start, bytes.len()) == Some(bytes) {
                return Ok(Some(layout));
            }
        }
        let address = regions::place_for_stubs(&mappings, &code, size);
        let address =
            address.with_context(|| format!("it has no free memory near {}", self.file.path.display()))?;
        let (layout, bytes) = self.assemble(address, size, bias);
        regions::map_stubs(tracee, address, &bytes)?;
        Ok(Some(layout))
    }
}

/// Patches the wanted functions as far as that is safe, takes out every other patch, and returns the functions that
/// are patched. With no objects, it has the process make no system call.
pub fn apply(tracee: &mut Tracee, objects: &[&Object], control: Control) -> Result<Vec<u32>> {
    let layouts = objects.iter().map(|object| object.lay_out(tracee)).collect::<Result<Vec<_>>>()?;
    let laid_out =
        objects.iter().zip(&layouts).filter_map(|(object, layout)| Some((object, layout.as_ref()?)));
    let wanted: Vec<(&Function, u64, &Vec<Placed>)> = laid_out
        .flat_map(|(object, layout)| {
            let placed =
                object.functions.iter().zip(&layout.placed).filter(|(function, _)| function.is_wanted);
            placed.filter_map(|(function, placed)| Some((function, layout.bias, placed.as_ref()?)))
        })
        .collect();
    let mappings = mapping::read(tracee.pid);
    let mut editor = Editor {
        saved: saved_addresses(tracee, &mappings),
        mappings: &mappings,
        files: FxHashMap::default(),
    };
    let in_place = FxHashSet::from_iter(journal::jumps_in_place(&mut tracee.text, &mappings));
    // A short jump is the same whichever stubs its relay leads to, and must never be left without a relay.
    let is_whole = |own: &&Placed| own.jumps.iter().all(|jump| in_place.contains(jump));
    let whole = wanted.iter().flat_map(|(.., placed)| placed.iter().filter(is_whole));
    let kept: FxHashSet<&Jump> = whole.flat_map(|own| &own.jumps).collect();
    editor.take_out(tracee, in_place.iter().filter(|jump| !kept.contains(jump)))?;
    for (own, _) in mappings.iter().filter(|(own, _)| regions::is_stubs(own)) {
        let is_used = layouts.iter().flatten().any(|layout| layout.address == own.addresses.0);
        // The process could have put anything before a mapping of that name.
        let is_control = |(page, is_code): &(Mapping, bool)| {
            page.addresses.1 == own.addresses.0 && page.inode == 0 && !is_code
        };
        if mappings.iter().any(is_control) {
            tracee.text.write(
                own.addresses.0 - PAGE_SIZE,
                &if is_used { control } else { Control::default() }.to_bytes(),
            )?;
        }
    }
    let mut patched = Vec::new();
    for (function, bias, placed) in wanted {
        if function
            .windows
            .iter()
            .zip(placed)
            .all(|(window, placed)| editor.is_safe(&mut tracee.text, window, bias, placed))
        {
            placed.iter().try_for_each(|placed| put_in(tracee, placed))?;
            patched.push(function.number);
        } else {
            editor.take_out(tracee, placed.iter().flat_map(|own| &own.jumps))?;
        }
    }
    Ok(patched)
}

struct Editor<'a> {
    mappings: &'a [(Mapping, bool)],
    /// Addresses in code that the stacks hold. A signal's handler may return to any of them.
    saved: FxHashSet<u64>,
    /// By the start of their mappings.
    files: FxHashMap<u64, Option<Arc<File>>>,
}

impl Editor<'_> {
    /// Whether the code is the file's, which it is not under another tool's probe, and nothing will return into it.
    fn is_safe(&self, text: &mut Text, window: &Window, bias: u64, placed: &Placed) -> bool {
        let is_intact = |(start, original): (u64, &[u8])| {
            let start = start.wrapping_add(bias);
            let own =
                placed.jumps.iter().find(|jump| jump.address == start && text.holds(start, &jump.bytes));
            let length = own.map_or(0, |jump| jump.bytes.len());
            text.holds(start + length as u64, &original[length..])
        };
        window.pieces().all(is_intact)
            && placed.moves.iter().all(|(address, _)| !self.saved.contains(address))
    }

    fn take_out<'j>(&mut self, tracee: &mut Tracee, jumps: impl Iterator<Item = &'j Jump>) -> Result<()> {
        let mut jumps: Vec<&Jump> =
            jumps.filter(|jump| tracee.text.holds(jump.address, &jump.bytes)).collect();
        // A relay goes after the jump to it, and stays if a handler may return to it.
        jumps.retain(|jump| !(jump.is_relay && self.saved.contains(&jump.address)));
        jumps.sort_by_key(|jump| jump.is_relay);
        for jump in jumps {
            if let Some(stub) = jump.target().filter(|_| jump.is_relay) {
                move_threads(tracee, &[(jump.address, stub)])?;
            }
            if let Some(original) = self.read_file(jump.address..jump.address + jump.bytes.len() as u64) {
                tracee.text.write(jump.address, &original)?;
            }
        }
        Ok(())
    }

    fn read_file(&mut self, addresses: Range<u64>) -> Option<Vec<u8>> {
        let (own, is_code) = mapping_at(self.mappings, addresses.start)?;
        let file = self.files.entry(own.addresses.0).or_insert_with(|| own.open().map(|mapped| mapped.file));
        let mut bytes = vec![0; (addresses.end - addresses.start) as usize];
        file.as_ref()?.read_exact_at(&mut bytes, own.offset + (addresses.start - own.addresses.0)).ok()?;
        (*is_code && addresses.end <= own.addresses.1).then_some(bytes)
    }
}

/// A stub does what its window does, so a thread is as well off there before the jump is written.
fn put_in(tracee: &mut Tracee, placed: &Placed) -> Result<()> {
    move_threads(tracee, &placed.moves)?;
    for jump in &placed.jumps {
        if !tracee.text.holds(jump.address, &jump.bytes) {
            tracee.text.write(jump.address, &jump.bytes)?;
        }
    }
    Ok(())
}

fn move_threads(tracee: &mut Tracee, moves: &[(u64, u64)]) -> Result<()> {
    for thread in &mut tracee.threads {
        if let Some(&(_, to)) = moves.iter().find(|(from, _)| *from == thread.registers.program_counter()) {
            thread.set_registers(thread.registers.at(to))?;
        }
    }
    Ok(())
}

/// The parts of a thread's stacks that can hold a signal's frame.
fn stacks_of(
    thread: &Thread,
    is_first: bool,
    mappings: &[(Mapping, bool)],
) -> impl Iterator<Item = Range<u64>> {
    let (start, pointer) = (thread.registers.stack_pointer() & !7, thread.registers.thread_pointer() & !7);
    // The control block of any thread but the first lies just above its stack.
    let current = mapping_at(mappings, start).map(|(own, _)| {
        let end = own.addresses.1.min(start + MAX_STACK_SEARCH);
        start..if (start..end).contains(&pointer) { pointer } else { end }
    });
    let own = match is_first {
        true => {
            mappings.iter().find(|(own, _)| own.path.as_os_str() == "[stack]").map(|(own, _)| own.addresses)
        }
        false => mapping_at(mappings, pointer).map(|(own, _)| (own.addresses.0, pointer)),
    };
    // On a signal stack or in a fiber, it may have left a handler on its own stack.
    let left = own.filter(|&(low, top)| !(low..top).contains(&start));
    current.into_iter().chain(left.map(|(low, top)| low.max(top.saturating_sub(MAX_STACK_SEARCH))..top))
}

fn saved_addresses(tracee: &Tracee, mappings: &[(Mapping, bool)]) -> FxHashSet<u64> {
    let stacks =
        tracee.threads.iter().flat_map(|thread| stacks_of(thread, thread.tid == tracee.pid, mappings));
    let stacks = stacks.filter_map(|stack| tracee.text.read(stack.start, (stack.end - stack.start) as usize));
    let mut saved = FxHashSet::default();
    for stack in stacks {
        let words = stack.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
        saved.extend(words.filter(|&word| {
            word >= PAGE_SIZE && mapping_at(mappings, word).is_some_and(|(_, is_code)| *is_code)
        }));
    }
    saved
}
