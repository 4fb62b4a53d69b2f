//! Plans the probes on kernel functions.

use std::collections::HashMap;

use anyhow::{bail, ensure};
use tracer_common::site::{Ending, Site};

use super::naming::join;
use super::{Home, Plan, PlannedSite, Returns, Selection, Skipped};
use crate::model::Function;
use crate::spec::{ProbeSpec, Selector};
use crate::symbols::demangle::split_clone;
use crate::symbols::kallsyms::{self, KernelSymbol};
use crate::text::closest;

const DENIED: &str = "it is on the deny list, because probing it can hang the kernel";

fn selects(spec: &ProbeSpec, found: &KernelSymbol) -> bool {
    let base = split_clone(&found.symbol).0;
    match &spec.selector {
        _ if !spec.is_kernel() => false,
        Selector::Address(address) => *address == found.address,
        Selector::Name(name) => name.text == base || name.text == found.symbol || name.glob_matches(base),
    }
}

impl Plan {
    pub(super) fn add_kernel(&mut self, spec: &ProbeSpec) -> Selection {
        let symbols = kallsyms::read()?;
        let is_exact = !matches!(&spec.selector, Selector::Name(name) if name.is_glob());
        let in_kernel = self.all().filter(|(_, planned)| matches!(planned.home, Home::Kernel { .. }));
        let mut numbers: HashMap<String, u32> =
            in_kernel.map(|(number, planned)| (planned.function.name.clone(), number)).collect();
        let (mut selection, mut last_refusal) = (Vec::new(), None);
        for found in symbols.iter().filter(|found| selects(spec, found)) {
            let base = split_clone(&found.symbol).0;
            if let Some(reason) = kallsyms::is_denied(base).then_some(DENIED).or(found.refusal) {
                self.skipped.push(Skipped {
                    symbol: found.symbol.clone(),
                    object: "kernel".to_owned(),
                    reason: reason.to_owned(),
                });
                last_refusal = Some(reason);
                continue;
            }
            // Without root every address reads as 0, and aliases cannot be told.
            if let Some(&known) =
                self.entries.entry(None).or_default().get(&found.address).filter(|_| found.address != 0)
            {
                selection.push(known);
                continue;
            }
            let rule = self.options.maps.iter().find(|rule| selects(&rule.spec, found));
            let name = join("kernel", found.module.as_deref().unwrap_or("vmlinux"), base, rule);
            let function = Function {
                name: name.clone(),
                symbol: base.to_owned(),
                object: "kernel".to_owned(),
                ..Function::default()
            };
            let number = match numbers.get(&name) {
                Some(&number) => number,
                None => *numbers.entry(name).or_insert(self.push(
                    function,
                    Home::Kernel { module: found.module.clone() },
                    is_exact,
                )?),
            };
            let (returns, ending, reason) = match self.options.returns {
                Returns::Off => (Returns::Off, Ending::Unseen, "--returns off"),
                _ => (Returns::Trampoline, Ending::Trampoline, "kernel code does not unwind"),
            };
            let planned = &mut self.functions[number as usize - 1];
            (planned.returns, planned.reason) = (returns, reason.to_owned());
            planned.is_exact &= planned.sites.is_empty() && base == found.symbol;
            let site = Site::default().with_function(number).with_entry(ending, 0);
            planned.sites.push(PlannedSite { address: found.address, offset: 0, site });
            self.entries.entry(None).or_default().insert(found.address, number);
            selection.push(number);
        }
        if let (true, Some(reason)) = (selection.is_empty(), last_refusal) {
            bail!("cannot probe {spec}: {reason}\n  probe a function that calls it");
        }
        let typed = spec.to_string().split_off("kernel:".len());
        let meant = || {
            closest(&typed, symbols.iter().map(|found| found.symbol.as_str()))
                .map(|meant| format!("did you mean `{meant}`?  "))
        };
        ensure!(
            !selection.is_empty(),
            "no function `{typed}` in the kernel or its loaded modules (it may have been inlined)\n  {}See them all: tracer list --probe 'kernel:*'",
            meant().unwrap_or_default()
        );
        Ok(selection)
    }
}
