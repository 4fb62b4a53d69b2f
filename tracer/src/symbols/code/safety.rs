//! Whether a function's return address may be replaced by the kernel's trampoline.
//!
//! It may only if nothing can look at that address before the function returns, so all the code that can
//! run meanwhile must be known.

use super::Code;
use super::body::{BranchKind, Target};

/// The kernel keeps 64 pending returns a thread. Half are left for signal handlers and other tracers.
const MAX_HEIGHT: u32 = 32;

/// Library functions that call nothing of the program's, and never unwind or block.
const PURE_IMPORTS: &str = "memcpy memmove memset memcmp memchr memrchr mempcpy bcmp strlen strnlen strcmp strncmp strcpy strncpy \
    stpcpy strcat strchr strrchr strstr strspn strcspn strcasecmp strncasecmp __errno_location __ctype_b_loc __ctype_tolower_loc \
    __ctype_toupper_loc sin cos tan exp log pow sqrt floor ceil fmod round";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hazard {
    Undecodable,
    Untame,
    NeverReturns,
    Recursive,
    TooDeep,
    IndirectCall,
    /// The slot of the import.
    Import(u64),
}

impl Code<'_> {
    /// The error says why not, in words.
    pub fn check_trampoline(&mut self, address: u64) -> Result<(), String> {
        let verdict = match self.body_at(address) {
            None => Err(Hazard::Undecodable),
            Some(body)
                if address == self.elf.entry_point
                    || self.bodies[body].branches.iter().all(|branch| branch.kind == BranchKind::Call) =>
            {
                Err(Hazard::NeverReturns)
            }
            Some(body) => self.height(body, 0),
        };
        verdict.map(drop).map_err(|hazard| match hazard {
            Hazard::Undecodable => "it reaches code that cannot be decoded with certainty".to_owned(),
            Hazard::Untame => {
                "it may read its return address, switch stacks or block in the kernel".to_owned()
            }
            Hazard::NeverReturns => "it never returns".to_owned(),
            Hazard::Recursive => "it may recurse past the kernel's limit on pending returns".to_owned(),
            Hazard::TooDeep => "its calls may nest past the kernel's limit on pending returns".to_owned(),
            Hazard::IndirectCall => "it reaches an indirect call, which may unwind".to_owned(),
            Hazard::Import(slot) => format!(
                "it reaches {}, which may unwind",
                self.import_name(Target::Slot(slot)).unwrap_or("an import")
            ),
        })
    }

    fn height(&mut self, body: usize, depth: u32) -> Result<u32, Hazard> {
        if let Some(verdict) = self.verdicts[body] {
            return verdict;
        }
        // Meeting this body again before it is settled means a cycle.
        self.verdicts[body] = Some(Err(Hazard::Recursive));
        let verdict = self.judge(body, depth);
        self.verdicts[body] = Some(verdict);
        verdict
    }

    fn judge(&mut self, body: usize, depth: u32) -> Result<u32, Hazard> {
        match &self.bodies[body] {
            body if !body.is_certain => return Err(Hazard::Undecodable),
            body if !body.is_tame => return Err(Hazard::Untame),
            _ if depth > MAX_HEIGHT => return Err(Hazard::TooDeep),
            _ => {}
        }
        let mut height = 1;
        for branch in
            self.bodies[body].branches.clone().into_iter().filter(|branch| branch.kind != BranchKind::Return)
        {
            match branch.target {
                Target::Code(address) => {
                    let callee = self.body_at(address).ok_or(Hazard::Undecodable)?;
                    height = height.max(1 + self.height(callee, depth + 1)?);
                }
                Target::Slot(slot) => match self.import_name(branch.target) {
                    // The stack protector's failure only ends a program that is already broken.
                    Some(name)
                        if name == "__stack_chk_fail" || PURE_IMPORTS.split(' ').any(|pure| pure == name) => {
                    }
                    Some(_) => return Err(Hazard::Import(slot)),
                    None => return Err(Hazard::IndirectCall),
                },
                Target::Unknown => return Err(Hazard::IndirectCall),
            }
        }
        if height > MAX_HEIGHT { Err(Hazard::TooDeep) } else { Ok(height) }
    }
}
