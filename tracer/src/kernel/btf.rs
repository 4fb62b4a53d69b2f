//! Asks the running kernel's BTF where its structures keep things, and what its functions' ids are.

use anyhow::{Context, Result};
use btf_rs::{Btf, Type};

const DIRECTORY: &str = "/sys/kernel/btf";

pub struct KernelTypes(Btf);

impl KernelTypes {
    pub fn read() -> Result<Self> {
        let path = format!("{DIRECTORY}/vmlinux");
        let btf =
            Btf::from_file_with_backend(&path, btf_rs::Backend::Mmap).or_else(|_| Btf::from_file(&path));
        btf.map(Self).with_context(|| format!("cannot read {path}\n  the tracer needs /sys mounted, and a kernel built with CONFIG_DEBUG_INFO_BTF"))
    }

    /// The offset of `structure.member[.member]`.
    pub fn offset_of(&self, path: &str) -> Result<u32> {
        let mut names = path.split('.');
        let types = self.0.resolve_types_by_name(names.next().unwrap_or_default()).unwrap_or_default();
        let descend = |(offset, outer): (u32, Type), name| {
            self.member(&outer, name).map(|(inner_offset, inner)| (offset + inner_offset, inner))
        };
        let found = types.into_iter().find_map(|structure| names.clone().try_fold((0, structure), descend));
        Ok(found.with_context(|| format!("this kernel has no {path}, which the tracer reads"))?.0)
    }

    pub fn function_id(&self, module: Option<&str>, name: &str) -> Option<u32> {
        let of_module = module
            .map(|module| Btf::from_split_file(format!("{DIRECTORY}/{module}"), &self.0))
            .transpose()
            .ok()?;
        let btf = of_module.as_ref().unwrap_or(&self.0);
        btf.resolve_ids_by_name(name)
            .ok()?
            .into_iter()
            .filter(|&id| matches!(btf.resolve_type_by_id(id), Ok(Type::Func(_))))
            .max()
    }

    /// Looks inside anonymous members too.
    fn member(&self, outer: &Type, name: &str) -> Option<(u32, Type)> {
        let (Type::Struct(outer) | Type::Union(outer)) = outer else { return None };
        outer.members.iter().find_map(|member| {
            let (offset, inner) = (member.bit_offset() / 8, || self.0.resolve_chained_type(member).ok());
            match self.0.resolve_name(member).unwrap_or_default().as_str() {
                "" => {
                    self.member(&inner()?, name).map(|(inner_offset, found)| (offset + inner_offset, found))
                }
                own => (own == name).then(|| Some((offset, inner()?)))?,
            }
        })
    }
}
