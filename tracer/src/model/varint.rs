//! LEB128 numbers, which values and blocks are made of.

#[cfg(feature = "record")]
#[inline]
pub fn put(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

#[inline]
pub fn take(bytes: &mut &[u8]) -> Option<u64> {
    if let [small @ ..0x80, rest @ ..] = *bytes {
        *bytes = rest;
        return Some((*small).into());
    }
    let mut number = 0;
    for (index, &byte) in bytes.iter().take(10).enumerate() {
        number |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            *bytes = &bytes[index + 1..];
            return Some(number);
        }
    }
    None
}

/// A length, and that many bytes.
#[cfg(feature = "record")]
#[inline]
pub fn put_run(bytes: &mut Vec<u8>, run: &[u8]) {
    put(bytes, run.len() as u64);
    bytes.extend_from_slice(run);
}

#[inline]
pub fn take_run<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take(bytes)? as usize;
    bytes.split_off(..length)
}
