//! Prototypes and types from DWARF. A type's id is its offset in `.debug_info`.

use std::cell::OnceCell;
use std::collections::HashMap;

use gimli::{AttributeValue, DwAt, DwTag, Operation, UnitHeader, UnitOffset};
use tracer_common::capture::{Fetch, slot};

use super::{Allotter, Convention, MAX_NESTING, Member, Parameter, Place, Prototype, Type, TypeId, Types};
use crate::symbols::dwarf::{Dwarf, Reader, Unit, holds_any, starts, string, value};

/// No entry begins at the start of the section.
const VOID: TypeId = 0;
const UNKNOWN: TypeId = u64::MAX;
const MAX_CHILDREN: usize = 4096;
const MAX_NAME_LENGTH: usize = 128;
const OPTIMISED_AWAY: Place = Place::Missing("optimised away");

/// By their numbers in DWARF.
const REGISTERS: [u8; 16] = {
    use slot::*;
    [RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15]
};

/// Where it starts, its header, and the rest once that is needed.
type LazyUnit<'data> = (TypeId, UnitHeader<Reader<'data>>, OnceCell<Option<gimli::Unit<Reader<'data>>>>);

pub struct DwarfTypes<'data> {
    dwarf: gimli::Dwarf<Reader<'data>>,
    units: Vec<LazyUnit<'data>>,
    /// By address.
    functions: HashMap<u64, TypeId>,
    /// The records that have members, by name, for those units that only declare them.
    definitions: OnceCell<HashMap<String, TypeId>>,
}

impl<'data> DwarfTypes<'data> {
    /// Finds the functions at the sorted `addresses`.
    pub fn new(sections: &'data Dwarf, addresses: &[u64]) -> Self {
        let (dwarf, mut headers) = (sections.reader(), sections.reader().units());
        let unit = |header: UnitHeader<_>| {
            Some((header.offset().as_debug_info_offset()?.0 as TypeId, header, OnceCell::new()))
        };
        let units = std::iter::from_fn(|| headers.next().ok()?).filter_map(unit).collect();
        let mut types = Self { dwarf, units, functions: HashMap::new(), definitions: OnceCell::new() };
        let mut functions = HashMap::new();
        for (id, unit) in types.entries_tagged(&[gimli::DW_TAG_subprogram], |unit| holds_any(unit, addresses))
        {
            let own = types
                .at(id)
                .and_then(|(_, offset)| unit.entry(offset).ok())
                .map(|entry| starts(unit, &entry));
            functions.extend(
                own.into_iter()
                    .flatten()
                    .filter(|start| addresses.binary_search(start).is_ok())
                    .map(|start| (start, id)),
            );
        }
        types.functions = functions;
        types
    }

    pub fn prototype(&self, address: u64, is_clone: bool) -> Option<Prototype> {
        let concrete = *self.functions.get(&address)?;
        let declared = self.reference(concrete, gimli::DW_AT_abstract_origin).unwrap_or(concrete);
        let convention = self.convention(concrete)?;
        // The compiler says so of a function whose convention it has changed.
        let is_changed = is_clone
            || matches!(
                self.inherited(concrete, gimli::DW_AT_calling_convention),
                Some((_, AttributeValue::CallingConvention(gimli::DW_CC_nocall)))
            );
        let is_public = matches!(convention, Convention::C | Convention::Cpp)
            && self.inherited(concrete, gimli::DW_AT_external).is_some();
        let parameters_of = |id| {
            self.children(id)
                .into_iter()
                .filter(|&child| self.tag(child) == Some(gimli::DW_TAG_formal_parameter))
        };
        let is_go_result = |id: &TypeId| {
            matches!(self.attribute(*id, gimli::DW_AT_variable_parameter), Some(AttributeValue::Flag(true)))
        };
        let (results, declarations): (Vec<_>, Vec<_>) = parameters_of(declared).partition(is_go_result);
        let instances: HashMap<TypeId, TypeId> = parameters_of(concrete)
            .map(|own| (self.reference(own, gimli::DW_AT_abstract_origin).unwrap_or(own), own))
            .collect();

        let mut allotter = Allotter::new(convention);
        let type_id = self.type_of(results.first().copied().unwrap_or(concrete));
        let result = (self.describe(type_id) != Type::Void).then(|| allotter.result(self, type_id));
        let result = result.map(|place| Parameter {
            name: "ret".to_owned(),
            type_id,
            place: if is_changed { Place::CLONED } else { place },
        });
        // Where the convention would put each, and where debug info says that it is.
        let places = |&id: &TypeId| {
            (
                allotter.argument(self, self.type_of(id)),
                instances.get(&id).map_or(Some(OPTIMISED_AWAY), |&own| self.place_at(own, address)),
            )
        };
        let places: Vec<_> = declarations.iter().map(places).collect();
        let is_register = |place: &Place| matches!(place, Place::Word(word) if word.base != slot::ZERO);
        let disagrees = |(usual, stated): &(Place, Option<Place>)| {
            matches!(usual, Place::Word(_))
                && stated.is_some_and(|stated| is_register(&stated) && stated != *usual)
        };
        // A closure's debug info leaves out what it has captured.
        let is_usual =
            !is_changed && !places.iter().any(disagrees) && !self.name(concrete).starts_with("{closure");
        let parameter = |(&id, (usual, stated)): (&TypeId, (Place, Option<Place>))| {
            let place = match stated {
                _ if usual == Place::FLOATING || (is_public && is_usual && usual != Place::UNKNOWN) => usual,
                Some(place) => place,
                // Unoptimised code names the slot that its prologue will copy the argument to.
                None if is_usual => usual,
                None => {
                    if is_changed {
                        Place::CLONED
                    } else {
                        Place::UNKNOWN
                    }
                }
            };
            Parameter { name: self.name(id), type_id: self.type_of(id), place }
        };
        Some(Prototype { parameters: declarations.iter().zip(places).map(parameter).collect(), result })
    }

    /// `None` if the location is one that holds only after the prologue.
    fn place_at(&self, parameter: TypeId, address: u64) -> Option<Place> {
        let constant = |number: i64| Some(Place::Word(Fetch { addend: number, ..Fetch::of(slot::ZERO) }));
        if let Some(number) =
            self.attribute(parameter, gimli::DW_AT_const_value).and_then(|value| number_of(&value))
        {
            return constant(number);
        }
        let (unit, _) = self.at(parameter)?;
        let (expression, is_for_entry) = match self.attribute(parameter, gimli::DW_AT_location) {
            Some(AttributeValue::Exprloc(expression)) => (Some(expression), false),
            Some(list) => {
                let mut entries = unit.attr_locations(list).ok()??;
                let covers = |range: gimli::Range| {
                    range.begin == address || (range.begin..range.end).contains(&address)
                };
                (
                    std::iter::from_fn(|| entries.next().ok()?)
                        .find(|entry| covers(entry.range))
                        .map(|entry| entry.data),
                    true,
                )
            }
            None => (None, false),
        };
        let Some(expression) = expression else { return Some(OPTIMISED_AWAY) };
        let mut operations = expression.operations(unit.encoding());
        let operations: Vec<_> = std::iter::from_fn(|| operations.next().ok()?).take(8).collect();
        // Only the argument registers are sure to be untouched where the probe lies.
        let is_go = self.convention(parameter)? == Convention::Go;
        let word = |register: &gimli::Register| {
            let slot = *REGISTERS.get(usize::from(register.0))?;
            (slot::ARGUMENTS.contains(&slot) || (is_go && is_for_entry)).then_some(Fetch::of(slot))
        };
        match &operations[..] {
            [] => Some(OPTIMISED_AWAY),
            [Operation::Register { register }]
            | [Operation::Register { register }, Operation::Piece { .. }] => word(register).map(Place::Word),
            [
                Operation::Register { register: pointer },
                Operation::Piece { .. },
                Operation::Register { register: length },
                Operation::Piece { .. },
            ] => Some(Place::Pair(word(pointer)?, word(length)?)),
            [Operation::UnsignedConstant { value }, Operation::StackValue] => constant(*value as i64),
            [Operation::SignedConstant { value }, Operation::StackValue] => constant(*value),
            _ if operations.contains(&Operation::StackValue) => Some(OPTIMISED_AWAY),
            _ => None,
        }
    }

    fn language(&self, id: TypeId) -> Option<gimli::DwLang> {
        let (unit, _) = self.at(id)?;
        let mut entries = unit.entries();
        let AttributeValue::Language(language) = value(entries.next_dfs().ok()??.1, gimli::DW_AT_language)?
        else {
            return None;
        };
        Some(language)
    }

    /// `None` for assembly, whose debug info says nothing of arguments.
    fn convention(&self, id: TypeId) -> Option<Convention> {
        match self.language(id)? {
            gimli::DW_LANG_Mips_Assembler => None,
            gimli::DW_LANG_Go => Some(Convention::Go),
            gimli::DW_LANG_C
            | gimli::DW_LANG_C89
            | gimli::DW_LANG_C99
            | gimli::DW_LANG_C11
            | gimli::DW_LANG_C17 => Some(Convention::C),
            gimli::DW_LANG_Rust => Some(Convention::Rust),
            _ => Some(Convention::Cpp),
        }
    }

    fn unit(&self, index: usize) -> Option<Unit<'_, 'data>> {
        let (_, header, unit) = &self.units[index];
        Some(unit.get_or_init(|| self.dwarf.unit(*header).ok()).as_ref()?.unit_ref(&self.dwarf))
    }

    fn at(&self, id: TypeId) -> Option<(Unit<'_, 'data>, UnitOffset)> {
        let index = self.units.partition_point(|(start, ..)| *start <= id).checked_sub(1)?;
        let unit = self.unit(index)?;
        Some((unit, gimli::DebugInfoOffset(id as usize).to_unit_offset(&unit.header)?))
    }

    fn entries_tagged(
        &self,
        tags: &[DwTag],
        is_wanted: impl Fn(Unit) -> bool,
    ) -> Vec<(TypeId, Unit<'_, 'data>)> {
        let mut found = Vec::new();
        for (index, (start, ..)) in self.units.iter().enumerate() {
            let Some(unit) = self.unit(index).filter(|unit| is_wanted(*unit)) else { continue };
            let mut entries = unit.entries();
            while let Ok(Some((_, entry))) = entries.next_dfs() {
                found.extend(tags.contains(&entry.tag()).then(|| (start + entry.offset().0 as TypeId, unit)));
            }
        }
        found
    }

    fn tag(&self, id: TypeId) -> Option<DwTag> {
        let (unit, offset) = self.at(id)?;
        Some(unit.entry(offset).ok()?.tag())
    }

    fn attribute(&self, id: TypeId, name: DwAt) -> Option<AttributeValue<Reader<'data>>> {
        let (unit, offset) = self.at(id)?;
        value(&unit.entry(offset).ok()?, name)
    }

    fn number(&self, id: TypeId, name: DwAt) -> Option<u64> {
        self.attribute(id, name)?.udata_value()
    }

    fn reference(&self, id: TypeId, name: DwAt) -> Option<TypeId> {
        Some(match self.attribute(id, name)? {
            AttributeValue::UnitRef(target) => {
                (id - self.at(id)?.1.0 as TypeId).saturating_add(target.0 as TypeId)
            }
            AttributeValue::DebugInfoRef(target) => target.0 as TypeId,
            _ => UNKNOWN,
        })
    }

    /// An attribute of the entry, or else of the declarations that it completes; with whose it is.
    fn inherited(&self, id: TypeId, name: DwAt) -> Option<(TypeId, AttributeValue<Reader<'data>>)> {
        let origin = |&id: &TypeId| {
            self.reference(id, gimli::DW_AT_abstract_origin)
                .or_else(|| self.reference(id, gimli::DW_AT_specification))
        };
        std::iter::successors(Some(id), origin)
            .take(MAX_NESTING)
            .find_map(|id| Some((id, self.attribute(id, name)?)))
    }

    fn type_of(&self, id: TypeId) -> TypeId {
        self.inherited(id, gimli::DW_AT_type)
            .and_then(|(id, _)| self.reference(id, gimli::DW_AT_type))
            .unwrap_or(VOID)
    }

    fn name(&self, id: TypeId) -> String {
        let read = || {
            let (unit, offset) = self.at(self.inherited(id, gimli::DW_AT_name)?.0)?;
            string(unit, &unit.entry(offset).ok()?, gimli::DW_AT_name)
        };
        read().map_or(String::new(), |name| name[..name.floor_char_boundary(MAX_NAME_LENGTH)].to_owned())
    }

    fn children(&self, id: TypeId) -> Vec<TypeId> {
        let read = || {
            let (unit, offset) = self.at(id)?;
            let mut tree = unit.entries_tree(Some(offset)).ok()?;
            let mut children = tree.root().ok()?.children();
            let next = || Some(id - offset.0 as TypeId + children.next().ok()??.entry().offset().0 as TypeId);
            Some(std::iter::from_fn(next).take(MAX_CHILDREN).collect())
        };
        read().unwrap_or_default()
    }

    /// Through qualifiers and typedefs, and from a record's declaration to its definition.
    fn resolve(&self, mut id: TypeId) -> TypeId {
        use gimli::{
            DW_TAG_atomic_type, DW_TAG_const_type, DW_TAG_restrict_type, DW_TAG_typedef, DW_TAG_volatile_type,
        };
        let wrappers = [
            DW_TAG_typedef,
            DW_TAG_const_type,
            DW_TAG_volatile_type,
            DW_TAG_restrict_type,
            DW_TAG_atomic_type,
        ];
        for _ in 0..MAX_NESTING {
            if !self.tag(id).is_some_and(|tag| wrappers.contains(&tag)) {
                return id;
            }
            id = self.type_of(id);
        }
        UNKNOWN
    }

    fn definition(&self, id: TypeId) -> TypeId {
        let is_declaration = |id| self.attribute(id, gimli::DW_AT_declaration).is_some();
        let all = || {
            let records = self
                .entries_tagged(&RECORDS, |_| true)
                .into_iter()
                .map(|(id, _)| id)
                .filter(|&id| !is_declaration(id));
            let mut by_name = HashMap::new();
            for id in records {
                // Two different records of one name cannot be told apart.
                let layout = |id| {
                    self.children(id)
                        .into_iter()
                        .map(|member| {
                            (self.name(member), self.number(member, gimli::DW_AT_data_member_location))
                        })
                        .collect::<Vec<_>>()
                };
                by_name
                    .entry(self.name(id))
                    .and_modify(|known| *known = if layout(*known) == layout(id) { *known } else { UNKNOWN })
                    .or_insert(id);
            }
            by_name
        };
        if is_declaration(id) {
            self.definitions.get_or_init(all).get(&self.name(id)).copied().unwrap_or(id)
        } else {
            id
        }
    }
}

const RECORDS: [DwTag; 3] =
    [gimli::DW_TAG_structure_type, gimli::DW_TAG_class_type, gimli::DW_TAG_union_type];

fn number_of(value: &AttributeValue<Reader>) -> Option<i64> {
    value.udata_value().map(|number| number as i64).or_else(|| value.sdata_value())
}

impl Types for DwarfTypes<'_> {
    fn describe(&self, id: TypeId) -> Type {
        let id = self.resolve(id);
        let size = self.number(id, gimli::DW_AT_byte_size).unwrap_or(0);
        let is_word = [1, 2, 4, 8].contains(&size);
        match self.tag(id) {
            _ if id == VOID => Type::Void,
            Some(
                gimli::DW_TAG_pointer_type
                | gimli::DW_TAG_reference_type
                | gimli::DW_TAG_rvalue_reference_type,
            ) => Type::Pointer(self.type_of(id)),
            Some(gimli::DW_TAG_base_type) => match self.attribute(id, gimli::DW_AT_encoding) {
                Some(AttributeValue::Encoding(gimli::DW_ATE_float)) => Type::Float { size },
                Some(AttributeValue::Encoding(gimli::DW_ATE_boolean)) => Type::Bool,
                Some(AttributeValue::Encoding(encoding))
                    if is_word && encoding != gimli::DW_ATE_complex_float =>
                {
                    match self.name(id).as_str() {
                        "char" if size == 1 => Type::Char,
                        _ => Type::Integer {
                            size: size as u8,
                            is_signed: [gimli::DW_ATE_signed, gimli::DW_ATE_signed_char].contains(&encoding),
                        },
                    }
                }
                _ => Type::Unknown,
            },
            Some(gimli::DW_TAG_enumeration_type) if is_word => {
                let enumerator =
                    |id| Some((number_of(&self.attribute(id, gimli::DW_AT_const_value)?)?, self.name(id)));
                let names: std::collections::BTreeMap<_, _> =
                    self.children(id).into_iter().rev().filter_map(enumerator).collect();
                Type::Enum { size: size as u8, is_signed: names.keys().any(|&number| number < 0), names }
            }
            Some(gimli::DW_TAG_array_type) => {
                let count = |id| {
                    self.number(id, gimli::DW_AT_count)
                        .or_else(|| self.number(id, gimli::DW_AT_upper_bound)?.checked_add(1))
                };
                Type::Array {
                    element: self.type_of(id),
                    length: self.children(id).into_iter().find_map(count).unwrap_or(0),
                }
            }
            Some(tag) if RECORDS.contains(&tag) => match (self.name(id), self.language(id)) {
                (name, Some(gimli::DW_LANG_Go | gimli::DW_LANG_Rust))
                    if size == 16 && (name == "string" || name == "&str") =>
                {
                    Type::CountedText
                }
                (name, _) => Type::Record { name, size },
            },
            _ => Type::Unknown,
        }
    }

    fn members(&self, id: TypeId) -> Vec<Member> {
        let member = |id: TypeId| {
            let is_member = matches!(self.tag(id)?, gimli::DW_TAG_member | gimli::DW_TAG_inheritance);
            let offset = self
                .attribute(id, gimli::DW_AT_data_member_location)
                .map_or(Some(0), |value| value.udata_value())?;
            let is_bit_field = self.attribute(id, gimli::DW_AT_bit_size).is_some();
            (is_member && self.attribute(id, gimli::DW_AT_declaration).is_none()).then(|| Member {
                name: self.name(id),
                offset,
                type_id: self.type_of(id),
                is_bit_field,
            })
        };
        self.children(self.definition(self.resolve(id))).into_iter().filter_map(member).collect()
    }
}
