//! Follows the stack pointer through a function.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

/// Distances below the return address, where they are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackState {
    pub depth: Option<i64>,
    /// That of `rbp`, once it is the frame pointer.
    frame: Option<i64>,
}

impl StackState {
    pub const AT_ENTRY: Self = Self { depth: Some(0), frame: None };

    /// Returns false if the instruction may look at the return address or move to another stack.
    pub fn step(&mut self, instruction: &Instruction) -> bool {
        let mut is_tame = !self.touches_return_address(instruction);
        let register = |operand| {
            (operand < instruction.op_count() && instruction.op_kind(operand) == OpKind::Register)
                .then(|| instruction.op_register(operand))
        };
        let constant = || instruction.try_immediate(1).ok().map(|value| value as i64);
        let displacement = instruction.memory_displacement64() as i64;
        let moved = |from: Option<i64>, by: Option<i64>| from?.checked_add(by?);
        match (instruction.mnemonic(), register(0), register(1)) {
            (Mnemonic::Mov, Some(Register::RBP), Some(Register::RSP)) => self.frame = self.depth,
            (Mnemonic::Mov, Some(Register::RSP), Some(Register::RBP)) if self.frame.is_some() => {
                self.depth = self.frame
            }
            (Mnemonic::Mov, _, Some(Register::RSP)) => is_tame &= self.depth != Some(0),
            (Mnemonic::Leave, ..) => (self.depth, self.frame) = (moved(self.frame, Some(-8)), None),
            (Mnemonic::Sub, Some(Register::RSP), _) => self.depth = moved(self.depth, constant()),
            (Mnemonic::Add, Some(Register::RSP), _) => {
                self.depth = moved(self.depth, constant().map(i64::wrapping_neg))
            }
            (Mnemonic::And, Some(Register::RSP), _) => self.depth = None,
            (Mnemonic::Lea, Some(Register::RSP), _) if instruction.memory_index() == Register::None => {
                self.depth = moved(self.base_depth(instruction), Some(displacement.wrapping_neg()));
                is_tame &= self.depth.is_some();
            }
            (Mnemonic::Cmp | Mnemonic::Test, ..) => {}
            (Mnemonic::Xchg, _, Some(Register::RSP)) | (_, Some(Register::RSP | Register::ESP), _) => {
                (self.depth, is_tame) = (None, false)
            }
            _ if instruction.flow_control() == FlowControl::Next => {
                self.depth = moved(self.depth, Some(-i64::from(instruction.stack_pointer_increment())));
            }
            _ => {}
        }
        is_tame && self.depth.map_or(self.frame.is_some(), |depth| depth >= 0)
    }

    fn base_depth(&self, instruction: &Instruction) -> Option<i64> {
        match instruction.memory_base() {
            Register::RSP => self.depth,
            Register::RBP => self.frame,
            _ => None,
        }
    }

    fn touches_return_address(&self, instruction: &Instruction) -> bool {
        let Some(base) = self.base_depth(instruction) else { return false };
        let above_return_address = (instruction.memory_displacement64() as i64).wrapping_sub(base);
        // Reading the saved frame pointer is how a function walks to its callers' return addresses.
        let lowest = if instruction.memory_base() == Register::RBP { -8 } else { 0 };
        (lowest..8).contains(&above_return_address) && instruction.mnemonic() != Mnemonic::Nop
    }
}
