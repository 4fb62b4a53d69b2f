//! The function table that the Go runtime keeps for itself, which stripping leaves in.

use super::Symbol;

/// The layouts of Go 1.18, and of Go 1.20 and later.
const MAGICS: [u32; 2] = [0xffff_fff0, 0xffff_fff1];
const MAX_NAME_LENGTH: usize = 4096;

pub fn functions(table: &[u8]) -> Option<impl Iterator<Item = Symbol>> {
    let u32_at = move |at: usize| Some(u32::from_le_bytes(*table.get(at..)?.first_chunk()?));
    let word = |index: usize| {
        Some(u64::from_le_bytes(*table.get(8 + 8 * index..)?.first_chunk()?)).filter(|word| *word < 1 << 48)
    };
    let (count, text_start, names, index) =
        (word(0)? as usize, word(2)?, word(3)? as usize, word(7)? as usize);
    // A start of 0 awaits a relocation, and a guess could put probes inside instructions.
    if !MAGICS.contains(&u32_at(0)?) || text_start == 0 {
        return None;
    }
    let function = move |entry: usize| {
        let (start, record, end) = (u32_at(entry)?, u32_at(entry + 4)?, u32_at(entry + 8)?);
        let name = table.get(names + u32_at(index + record as usize + 4)? as usize..)?;
        let name =
            String::from_utf8_lossy(&name[..memchr::memchr(0, name)?.min(MAX_NAME_LENGTH)]).into_owned();
        Some(Symbol {
            address: text_start + u64::from(start),
            name,
            size: end.checked_sub(start)?.into(),
            is_ifunc: false,
        })
    };
    Some((0..count).map_while(move |number| function(index + 8 * number)))
}
