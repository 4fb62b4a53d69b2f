//! The list of jumps at the end of each mapping of stubs, by which any tracer can take them out again.
//!
//! The process could forge one, so it only says where to look: what is written back always comes from the file.

use tracer_symbols::arch::patch::{JUMP_SIZE, Jump};
use tracer_symbols::processes::Mapping;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::regions::{is_stubs, mapping_at};
use super::text::Text;

/// Of all the journals of one process.
const MAX_ENTRIES: u64 = 1 << 21;

#[repr(C)]
#[derive(Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
struct Entry {
    address: u64,
    bytes: [u8; JUMP_SIZE as usize],
    length: u8,
    is_relay: u16,
}

/// That of a journal of so many jumps. Their count comes last.
pub fn size_for(count: usize) -> usize {
    count * size_of::<Entry>() + size_of::<u64>()
}

pub fn encode<'a>(jumps: impl Iterator<Item = &'a Jump>) -> Vec<u8> {
    let entry = |jump: &Jump| {
        let (length, is_relay) = (jump.bytes.len() as u8, jump.is_relay.into());
        let mut entry = Entry { address: jump.address, length, is_relay, ..Entry::default() };
        entry.bytes[..jump.bytes.len()].copy_from_slice(&jump.bytes);
        entry
    };
    let entries: Vec<Entry> = jumps.map(entry).collect();
    [entries.as_bytes(), (entries.len() as u64).as_bytes()].concat()
}

fn decode(entries: &[u8]) -> impl Iterator<Item = Jump> {
    entries.chunks_exact(size_of::<Entry>()).filter_map(|bytes| {
        let Entry { address, bytes, length, is_relay } = Entry::read_from_bytes(bytes).ok()?;
        let bytes =
            bytes.get(..length.into()).filter(|bytes| !bytes.is_empty() && (address as i64) > 0)?.to_vec();
        Some(Jump { address, bytes, is_relay: is_relay != 0 })
    })
}

/// For the fuzzer: whatever a process forges names no more than a jump.
pub fn read_forged(entries: &[u8]) {
    for jump in decode(entries) {
        assert!((1..=JUMP_SIZE as usize).contains(&jump.bytes.len()));
        std::hint::black_box(jump.target());
    }
}

/// The jumps of all journals that the code holds now.
pub fn jumps_in_place(text: &mut Text, mappings: &[(Mapping, bool)]) -> Vec<Jump> {
    let (mut jumps, mut room) = (Vec::new(), MAX_ENTRIES);
    for &(Mapping { addresses: (start, end), .. }, _) in mappings.iter().filter(|(own, _)| is_stubs(own)) {
        let count = text.read(end - 8, 8).and_then(|bytes| u64::read_from_bytes(&bytes).ok());
        let Some(count) =
            count.filter(|&count| count <= room && size_for(count as usize) as u64 <= end - start)
        else {
            continue;
        };
        room -= count;
        let size = size_for(count as usize);
        let entries = text.read(end - size as u64, size - 8).unwrap_or_default();
        let is_in_code =
            |jump: &Jump| mapping_at(mappings, jump.address).is_some_and(|(_, is_code)| *is_code);
        jumps.extend(
            decode(&entries).filter(|jump| is_in_code(jump) && text.holds(jump.address, &jump.bytes)),
        );
    }
    jumps
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::any;

    use super::*;

    proptest::proptest! {
        #[test]
        fn jumps_come_back(parts in vec((1..1u64 << 47, vec(any::<u8>(), 1..=5), any::<bool>()), 0..9)) {
            let jumps = Vec::from_iter(parts.into_iter().map(|(address, bytes, is_relay)| Jump { address, bytes, is_relay }));
            let bytes = encode(jumps.iter());
            assert_eq!(bytes.len(), size_for(jumps.len()));
            assert_eq!(Vec::from_iter(decode(&bytes[..bytes.len() - 8])), jumps);
        }

        #[test]
        fn a_forged_journal_names_no_more_than_a_jump(bytes in vec(any::<u8>(), 0..400)) {
            read_forged(&bytes);
        }
    }
}
