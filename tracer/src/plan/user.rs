//! Plans the probes in one program or library.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Result, anyhow, ensure};
use tracer_common::site::{Ending, Site};

use super::naming::{Namer, shortened};
use super::select::{Candidate, select};
use super::sites::{Start, Subject, has_entry, place, site_at};
use super::{Home, Plan, PlannedSite, Selection, Skipped, explain};
use crate::model::Function;
use crate::spec::{MapRule, ProbeSpec, Selector};
use crate::symbols::code::Code;
use crate::symbols::demangle::SourceName;
use crate::symbols::dwarf::Dwarf;
use crate::symbols::locate::Survey;
use crate::symbols::{Elf, ObjectFile};

const UNPROBEABLE: &str = "the kernel cannot safely probe the instructions at its start";

/// An address that a probe selects, and the name that it was selected by.
struct Choice<'a> {
    address: u64,
    name: Cow<'a, SourceName>,
    is_exact: bool,
}

struct Object<'a> {
    file: &'a ObjectFile,
    elf: &'a Elf,
    code: Code<'a>,
    /// In step with the file's symbols.
    candidates: &'a [Candidate],
}

impl Plan {
    /// Returns a selection for each probe.
    pub fn add_object(&mut self, file: &ObjectFile, specs: &[&ProbeSpec], survey: &Survey) -> Vec<Selection> {
        let mut attempt = || {
            let elf = Elf::read(file, &self.options.debug_dirs)?;
            let candidates: Vec<_> =
                elf.symbols.iter().map(|symbol| Candidate::new(&symbol.name, elf.is_go)).collect();
            self.add_choices(
                &mut Object { file, elf: &elf, code: Code::decode(&elf), candidates: &candidates },
                specs,
                survey,
            )
        };
        attempt().unwrap_or_else(|error| specs.iter().map(|_| Err(anyhow!("{error}"))).collect())
    }

    fn add_choices(
        &mut self,
        object: &mut Object,
        specs: &[&ProbeSpec],
        survey: &Survey,
    ) -> Result<Vec<Selection>> {
        let known = self.objects.iter().position(|known| known.identity == object.file.identity);
        let index = known.unwrap_or(self.objects.len());
        self.objects.extend(known.is_none().then(|| object.file.clone()));
        let choices: Vec<_> = specs.iter().map(|spec| object.choose(spec)).collect();

        // Of the names at one address, the one asked for wins, then the one least like an internal alias.
        let rank = |choice: &Choice| {
            (
                !choice.is_exact,
                choice.name.base.len() - choice.name.base.trim_start_matches('_').len(),
                choice.name.base.len(),
            )
        };
        let mut fresh: BTreeMap<u64, &Choice> = BTreeMap::new();
        for choice in choices.iter().flatten().flatten() {
            if !self.entries.entry(Some(index)).or_default().contains_key(&choice.address) {
                fresh
                    .entry(choice.address)
                    .and_modify(|best| *best = std::cmp::min_by_key(*best, choice, |choice| rank(choice)))
                    .or_insert(choice);
            }
        }
        fresh.retain(|&address, choice| {
            let is_usable =
                object.code.start_of(address) != Some(address) || has_entry(&object.code, address);
            if !is_usable {
                let (symbol, object) = (choice.name.display.clone(), object.file.path.display().to_string());
                self.skipped.push(Skipped { symbol, object, reason: UNPROBEABLE.to_owned() });
            }
            is_usable
        });
        let added = self.name_functions(object, index, &fresh, survey)?;
        for (number, starts) in added {
            self.place_function(object, index, number, &starts, &fresh[&starts[0].address].name);
        }
        if known.is_none() {
            self.follow_fibers(object, index)?;
        }
        let entries = self.entries.entry(Some(index)).or_default();
        let selection = |(choices, spec): (Result<Vec<Choice>>, &&ProbeSpec)| {
            let numbers: Vec<u32> =
                choices?.iter().filter_map(|choice| entries.get(&choice.address).copied()).collect();
            ensure!(
                !numbers.is_empty(),
                "cannot probe {spec}: {UNPROBEABLE}\n  probe a function that calls it"
            );
            Ok(numbers)
        };
        Ok(choices.into_iter().zip(specs).map(selection).collect())
    }

    /// Makes a function of each address, or of each set of clones, and returns where their calls begin.
    fn name_functions(
        &mut self,
        object: &Object,
        index: usize,
        fresh: &BTreeMap<u64, &Choice>,
        survey: &Survey,
    ) -> Result<BTreeMap<u32, Vec<Start>>> {
        let addresses: Vec<u64> = fresh.keys().copied().collect();
        let debug_info = Dwarf::of(object.elf).map(|dwarf| dwarf.describe(&addresses)).unwrap_or_default();
        let options = self.options.clone();
        let is_here = |rule: &&MapRule| {
            survey
                .find(&rule.spec.object)
                .is_ok_and(|files| files.iter().any(|file| file.identity == object.file.identity))
        };
        let addresses_of = |rule: &MapRule| {
            object.choose(&rule.spec).into_iter().flatten().map(|choice| choice.address).collect()
        };
        let rules: Vec<(&MapRule, HashSet<u64>)> =
            options.maps.iter().filter(is_here).map(|rule| (rule, addresses_of(rule))).collect();
        let names = object.candidates.iter().map(|candidate| &candidate.name);
        let classes = names
            .filter(|name| name.scopes.len() == 1 && name.proves_class())
            .map(|name| name.scopes[0].as_str())
            .collect();
        let namer = Namer {
            options: &options,
            object_name: object.file.short_name(),
            debug_info: &debug_info,
            classes,
        };

        let (mut numbers, mut added) = (HashMap::new(), BTreeMap::<u32, Vec<Start>>::new());
        for (&address, choice) in fresh {
            let rule =
                rules.iter().find(|(_, addresses)| addresses.contains(&address)).map(|(rule, _)| *rule);
            let key = (&choice.name.base, namer.name(&choice.name, address, rule));
            let number = match numbers.get(&key) {
                Some(&number) => number,
                None => {
                    let source = debug_info.sources.get(&address);
                    let function = Function {
                        name: key.1.clone(),
                        symbol: shortened(&choice.name.display),
                        object: object.file.path.display().to_string(),
                        file: source.map(|source| shortened(&source.file)),
                        line: source.and_then(|source| source.line),
                        ..Function::default()
                    };
                    *numbers.entry(key).or_insert(self.push(
                        function,
                        Home::Object(index),
                        choice.is_exact,
                    )?)
                }
            };
            self.entries.entry(Some(index)).or_default().insert(address, number);
            added.entry(number).or_default().push(Start { address, is_part: choice.name.is_part });
        }
        Ok(added)
    }

    fn place_function(
        &mut self,
        object: &mut Object,
        index: usize,
        number: u32,
        starts: &[Start],
        name: &SourceName,
    ) {
        let planned = &mut self.functions[number as usize - 1];
        if object.code.start_of(starts[0].address) != Some(starts[0].address) {
            let spot = object.code.inner_spot(starts[0].address);
            planned.sites = object
                .sites(number, spot.map(|spot| (spot.address, site_at(spot).with_entry(Ending::Unseen, 0))));
            planned.reason = "the address is inside a function".to_owned();
            return;
        }
        // Even C in a Go program is treated as Go: where `r14` holds no goroutine, the kernel half sees that.
        let is_go = object.elf.is_go;
        let is_go_assembly =
            is_go && (name.base.ends_with(".abi0") || object.code.switches_stack(starts[0].address));
        let subject = Subject { starts, is_go, is_go_assembly, is_exact: planned.is_exact };
        let placement = place(&mut object.code, &subject, &self.entries[&Some(index)], &self.options);
        planned.sites = object.sites(number, placement.sites);
        (planned.returns, planned.reason, planned.reenters) =
            (placement.returns, placement.reason, placement.reenters);
    }

    /// Probes the object's switches between fibers, which tell the kernel half whose stack is whose.
    fn follow_fibers(&mut self, object: &Object, index: usize) -> Result<()> {
        let switches = [("swapcontext", Site::SWAP_CONTEXT), ("setcontext", Site::SET_CONTEXT)].into_iter();
        let sites: Vec<_> = switches
            .flat_map(|(name, flag)| {
                object
                    .code
                    .calls_of(name)
                    .into_iter()
                    .map(move |spot| (spot.address, site_at(spot).with(flag)))
            })
            .collect();
        if !sites.is_empty() {
            let function = Function { name: "tracer._.fiber_switch".to_owned(), ..Function::default() };
            let number = self.push(function, Home::Object(index), false)?;
            let helper = &mut self.functions[number as usize - 1];
            (helper.sites, helper.is_helper) = (object.sites(number, sites), true);
        }
        Ok(())
    }
}

impl<'a> Object<'a> {
    fn choose(&self, spec: &ProbeSpec) -> Result<Vec<Choice<'a>>> {
        let selector = match &spec.selector {
            Selector::Name(selector) => selector,
            Selector::Address(address) => return self.choose_address(*address).map(|choice| vec![choice]),
        };
        let (indexes, is_exact) = select(selector, self.candidates);
        let choices = indexes.into_iter().flat_map(|index| {
            let (symbol, name) = (&self.elf.symbols[index], &self.candidates[index].name);
            let addresses = if symbol.is_ifunc {
                self.code.implementations(symbol.address)
            } else {
                vec![symbol.address]
            };
            addresses.into_iter().map(move |address| Choice { address, name: Cow::Borrowed(name), is_exact })
        });
        let choices: Vec<_> = choices.collect();
        if choices.is_empty() {
            Err(explain::no_function(spec, selector, self.file, self.elf, self.candidates))
        } else {
            Ok(choices)
        }
    }

    fn choose_address(&self, address: u64) -> Result<Choice<'a>> {
        let (path, start) = (self.file.path.display(), self.code.start_of(address));
        let start = start.ok_or_else(|| anyhow!("{address:#x} is in no known function of {path}\n  give an address as `nm` prints it, not one in memory"))?;
        ensure!(
            start == address || self.code.inner_spot(address).is_some(),
            "{address:#x} in {path} is not the start of an instruction that can safely be probed\n  its function starts at {start:#x}"
        );
        let symbol = self.elf.symbols.iter().position(|symbol| symbol.address == start);
        let mut name = symbol.map_or_else(
            || SourceName::of(&format!("{start:#x}"), false),
            |index| self.candidates[index].name.clone(),
        );
        ensure!(
            !name.is_cold || start != address,
            "{address:#x} is a cold part of {0}, not an entry\n  probe {0} itself",
            name.display
        );
        if start != address {
            for text in [&mut name.base, &mut name.display, &mut name.function] {
                *text += &format!("+{:#x}", address - start);
            }
        }
        Ok(Choice { address, name: Cow::Owned(name), is_exact: true })
    }

    fn sites(&self, number: u32, sites: impl IntoIterator<Item = (u64, Site)>) -> Vec<PlannedSite> {
        let planned = |(address, site): (u64, Site)| {
            Some(PlannedSite {
                address,
                offset: self.elf.offset_of(address)?,
                site: site.with_function(number),
            })
        };
        sites.into_iter().filter_map(planned).collect()
    }
}
