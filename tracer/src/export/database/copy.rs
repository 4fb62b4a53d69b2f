//! The binary format of PostgreSQL's `COPY`, which the server reads nearly twice as fast as text.

use bytes::BufMut;

use crate::export::cell::{Cell, Type};

/// The signature, no flags, and no extension.
pub const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
pub const TRAILER: [u8; 2] = (-1i16).to_be_bytes();
const JSONB_VERSION: u8 = 1;

/// Adds some of a row's cells, each given by its index and type.
#[inline]
pub fn put_row(row: &[Cell], columns: &[(usize, Type)], out: &mut Vec<u8>) {
    out.extend_from_slice(&(columns.len() as i16).to_be_bytes());
    for &(index, kind) in columns {
        match &row[index] {
            Cell::Null => out.extend_from_slice(&(-1i32).to_be_bytes()),
            Cell::Integer(number) => put_field(&[], &number.to_be_bytes(), out),
            Cell::Unsigned(number) => put_field(&[], &numeric(*number), out),
            Cell::Bool(truth) => put_field(&[], &[u8::from(*truth)], out),
            Cell::Text(text) if kind == Type::Json => put_field(&[JSONB_VERSION], text.as_bytes(), out),
            Cell::Text(text) => put_field(&[], text.as_bytes(), out),
            Cell::Bytes(bytes) => put_field(&[], bytes, out),
        }
    }
}

#[inline(always)]
fn put_field(prefix: &[u8], bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&((prefix.len() + bytes.len()) as i32).to_be_bytes());
    out.extend_from_slice(prefix);
    out.extend_from_slice(bytes);
}

/// Five digits of base 10,000, the weight of the first, the sign and the scale; then the digits. The server drops
/// leading zeros.
fn numeric(number: u64) -> [u8; 18] {
    let digits = (0..5).rev().map(|place| (number / 10_000u64.pow(place) % 10_000) as u16);
    let mut bytes = [0; 18];
    let mut rest = &mut bytes[..];
    [5, 4, 0, 0].into_iter().chain(digits).for_each(|word| rest.put_u16(word));
    bytes
}

#[cfg(test)]
mod tests {
    proptest::proptest! {
        #![proptest_config(crate::seeded(256))]
        #[test]
        fn a_numerics_digits_are_those_of_its_number(number: u64, shift in 0..64) {
            let bytes = super::numeric(number >> shift);
            let digits = bytes[8..].chunks(2).map(|word| format!("{:04}", u16::from_be_bytes([word[0], word[1]])));
            assert_eq!(digits.collect::<String>(), format!("{:020}", number >> shift));
        }
    }
}
