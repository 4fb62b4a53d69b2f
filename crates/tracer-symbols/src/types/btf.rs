//! Asks the running kernel's BTF for its structures, and for its functions' ids and prototypes.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use btf_rs::{Backend, Btf, BtfType, Type as Raw};
use rustix::fs::{MemfdFlags, memfd_create};

use super::{ArgumentAllocator, Convention, MAX_NESTING, Member, Parameter, Prototype, Type, TypeId, Types};

const DIRECTORY: &str = "/sys/kernel/btf";

pub struct KernelTypes {
    btf: Btf,
    /// Their ids, by name. A search by name reads every type, and the tracer asks for dozens as it starts.
    structures: OnceCell<HashMap<String, Vec<u32>>>,
}

/// Older kernels do not let their BTF be mapped, and mapping a copy is far quicker than parsing it all.
fn map_copy_of(path: &str) -> Result<Btf> {
    let mut copy = File::from(memfd_create("btf", MemfdFlags::CLOEXEC)?);
    std::io::copy(&mut File::open(path)?, &mut copy)?;
    Ok(Btf::from_file_with_backend(format!("/proc/self/fd/{}", copy.as_raw_fd()), Backend::Mmap)?)
}

fn target(raw: &dyn BtfType) -> TypeId {
    raw.get_type_id().unwrap_or(0).into()
}

impl KernelTypes {
    fn new(btf: Btf) -> Self {
        Self { btf, structures: OnceCell::new() }
    }

    pub fn read() -> Result<Self> {
        let path = format!("{DIRECTORY}/vmlinux");
        let btf = Btf::from_file_with_backend(&path, Backend::Mmap).or_else(|_| map_copy_of(&path));
        btf.map(Self::new).with_context(|| format!("cannot read {path}\n  the tracer needs /sys mounted, and a kernel built with CONFIG_DEBUG_INFO_BTF"))
    }

    /// The kernel's types together with those of a module.
    pub fn with_module(&self, module: &str) -> Option<Self> {
        Btf::from_split_file(format!("{DIRECTORY}/{module}"), &self.btf).ok().map(Self::new)
    }

    /// The offset of `structure.member[.member]`. A number stands for an element of an array of records or words.
    pub fn offset_of(&self, path: &str) -> Result<u32> {
        let mut names = path.split('.');
        let ids = self.structures().get(names.next().unwrap_or_default()).into_iter().flatten().copied();
        let descend = |(offset, outer): (u64, TypeId), name: &str| {
            if let (Type::Array { element, .. }, Ok(index)) = (self.describe(outer), name.parse::<u64>()) {
                let size = if let Type::Record { size, .. } = self.describe(element) { size } else { 8 };
                return Some((offset + index * size, element));
            }
            let member = self.all_members(outer).into_iter().find(|member| member.name == name)?;
            Some((offset + member.offset, member.type_id))
        };
        let found = ids.into_iter().find_map(|id| names.clone().try_fold((0, id.into()), descend));
        Ok(found.with_context(|| format!("this kernel has no {path}, which the tracer reads"))?.0 as u32)
    }

    fn structures(&self) -> &HashMap<String, Vec<u32>> {
        self.structures.get_or_init(|| {
            let mut structures = HashMap::<_, Vec<_>>::new();
            for (id, raw) in (0..).map_while(|id| Some((id, self.btf.resolve_type_by_id(id).ok()?))) {
                if let Raw::Struct(record) | Raw::Union(record) = raw {
                    structures.entry(self.name(&record)).or_default().push(id);
                }
            }
            structures
        })
    }

    pub fn has_type(&self, name: &str) -> bool {
        self.btf.resolve_ids_by_name(name).is_ok_and(|ids| !ids.is_empty())
    }

    pub fn function_id(&self, name: &str) -> Option<u32> {
        let ids = self.btf.resolve_ids_by_name(name).ok()?.into_iter();
        ids.filter(|&id| matches!(self.btf.resolve_type_by_id(id), Ok(Raw::Func(_)))).max()
    }

    pub fn prototype(&self, name: &str) -> Option<Prototype> {
        let Raw::Func(function) = self.btf.resolve_type_by_id(self.function_id(name)?).ok()? else {
            return None;
        };
        let Raw::FuncProto(raw) = self.btf.resolve_chained_type(&function).ok()? else { return None };
        let (mut allocator, type_id) = (ArgumentAllocator::new(Convention::C), raw.return_type_id().into());
        let result = (self.describe(type_id) != Type::Void).then(|| Parameter {
            name: "ret".to_owned(),
            type_id,
            place: allocator.result(self, type_id),
            is_dropped: false,
        });
        let parameters =
            raw.parameters.iter().filter(|parameter| !parameter.is_variadic()).map(|parameter| {
                let type_id = target(parameter);
                Parameter {
                    name: self.name(parameter),
                    type_id,
                    place: allocator.argument(self, type_id),
                    is_dropped: false,
                }
            });
        Some(Prototype { parameters: parameters.collect(), result, failure: None })
    }

    fn name(&self, raw: &dyn BtfType) -> String {
        self.btf.resolve_name(raw).unwrap_or_default()
    }

    fn resolve(&self, mut id: TypeId) -> Option<Raw> {
        for _ in 0..MAX_NESTING {
            match self.btf.resolve_type_by_id(id as u32).ok()? {
                raw @ (Raw::Typedef(_)
                | Raw::Volatile(_)
                | Raw::Const(_)
                | Raw::Restrict(_)
                | Raw::TypeTag(_)) => {
                    id = target(raw.as_btf_type()?);
                }
                raw => return Some(raw),
            }
        }
        None
    }
}

impl Types for KernelTypes {
    fn describe(&self, id: TypeId) -> Type {
        match self.resolve(id) {
            Some(Raw::Void) => Type::Void,
            Some(Raw::Int(raw)) if raw.is_bool() => Type::Bool,
            Some(Raw::Int(raw)) if self.name(&raw) == "char" => Type::Char,
            Some(Raw::Int(raw)) if raw.size() <= 8 => {
                Type::Integer { size: raw.size() as u8, is_signed: raw.is_signed() }
            }
            Some(Raw::Ptr(raw)) => Type::Pointer(target(&raw)),
            Some(Raw::Array(raw)) => Type::Array { element: target(&raw), length: raw.len() as u64 },
            Some(Raw::Struct(raw) | Raw::Union(raw)) => {
                Type::Record { name: self.name(&raw), size: raw.size() as u64 }
            }
            Some(Raw::Enum(raw)) => {
                let number = |bits: u32| if raw.is_signed() { (bits as i32).into() } else { bits.into() };
                let names = raw
                    .members
                    .iter()
                    .rev()
                    .map(|member| (number(member.val()), self.name(member)))
                    .collect();
                Type::Enum { size: raw.size() as u8, is_signed: raw.is_signed(), names }
            }
            Some(Raw::Enum64(raw)) => {
                let names =
                    raw.members.iter().rev().map(|member| (member.val() as i64, self.name(member))).collect();
                Type::Enum { size: raw.size() as u8, is_signed: raw.is_signed(), names }
            }
            Some(Raw::Float(raw)) => Type::Float { size: raw.size() as u64 },
            _ => Type::Unknown,
        }
    }

    fn members(&self, id: TypeId) -> Vec<Member> {
        let Some(Raw::Struct(record) | Raw::Union(record)) = self.resolve(id) else { return Vec::new() };
        let member = |raw: &btf_rs::Member| Member {
            name: self.name(raw),
            offset: (raw.bit_offset() / 8).into(),
            type_id: target(raw),
            is_bit_field: raw.bitfield_size().is_some_and(|size| size != 0),
        };
        record.members.iter().map(member).collect()
    }
}
