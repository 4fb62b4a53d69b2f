//! What the encoder and the decoder agree on inside a block.

use serde::{Deserialize, Serialize};

use super::Damage;
use crate::model::{Collection, Context, End, Function, Mode, Note};

/// The low bits of an operation; the rest is its operand.
pub mod op {
    pub const BITS: u32 = 3;
    pub const ENTER: u64 = 0;
    pub const EXIT: u64 = 1;
    pub const POINT: u64 = 2;
    pub const SWITCH: u64 = 3;
    pub const STACK: u64 = 4;
    pub const TALLY: u64 = 5;
    pub const NOTE: u64 = 6;
}

/// The flags of a tally, above its mode.
pub mod tally {
    pub const MODE: u64 = 7;
    pub const ESTIMATED: u64 = 8;
    pub const THROTTLED: u64 = 16;
    pub const CHANGED: u64 = 32;
}

/// In the order of their codes.
pub const ENDS: [End; 5] = [End::Return, End::Unwind, End::TailCall, End::Disarmed, End::Lost];
pub const MODES: [Mode; 4] = [Mode::Full, Mode::Thinned, Mode::Disarmed, Mode::Excluded];

/// Everything that a block's operations refer to, so that the block stands alone.
#[derive(Default, Serialize, Deserialize)]
pub struct Tables {
    pub collection: Collection,
    /// Each with its number within the run.
    pub functions: Vec<(u32, Function)>,
    pub contexts: Vec<Context>,
    pub notes: Vec<Note>,
}

#[cfg(feature = "record")]
#[inline]
pub fn put_varint(bytes: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
}

/// A run of LEB128 numbers.
pub struct Column<'a>(pub &'a [u8]);

impl<'a> Column<'a> {
    #[inline]
    pub fn number(&mut self) -> Result<u64, Damage> {
        let mut value = 0;
        for (index, &byte) in self.0.iter().take(10).enumerate() {
            value |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                self.0 = &self.0[index + 1..];
                return Ok(value);
            }
        }
        Err(Damage::Malformed)
    }

    /// A length, and that many bytes.
    pub fn section(&mut self) -> Result<Column<'a>, Damage> {
        let length = self.number()? as usize;
        self.0.split_off(..length).map(Column).ok_or(Damage::Malformed)
    }
}
