//! Where a C library keeps `errno`.

use iced_x86::{Mnemonic, OpKind, Register};

use super::Code;
use super::instruction::decode;

/// How far `errno` is from the thread pointer.
#[derive(Clone, Copy, Debug)]
pub enum ErrnoOffset {
    Fixed(i64),
    /// The loader writes it to this address.
    StoredAt(u64),
}

impl Code<'_> {
    /// As the file's own `__errno_location` works it out.
    pub fn errno_offset(&self) -> Option<ErrnoOffset> {
        let start = self.elf.address_of("__errno_location")?;
        let body: Vec<_> = decode(self.elf, start..start + 32)
            .take_while(|instruction| instruction.mnemonic() != Mnemonic::Ret)
            .collect();
        body.iter().find(|instruction| instruction.segment_prefix() == Register::FS)?;
        body.iter().find_map(|instruction| match instruction.op1_kind() {
            OpKind::Memory if instruction.is_ip_rel_memory_operand() => {
                Some(ErrnoOffset::StoredAt(instruction.ip_rel_memory_address()))
            }
            OpKind::Immediate8to64 | OpKind::Immediate32to64 => {
                Some(ErrnoOffset::Fixed(instruction.immediate(1) as i64))
            }
            _ => None,
        })
    }
}
