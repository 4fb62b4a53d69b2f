//! A line for each call, for a spreadsheet.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use csv::{QuoteStyle, Writer, WriterBuilder};

use super::cell::{Cell, Type};
use super::flat::{Origin, columns};
use super::output::Output;
use super::{Destination, Row, Run, Sink};
use crate::model::Collection;

const BEGINNING: &[u8] = br#""time","host","collection","collection_start_ns","#;

pub struct Csv {
    writer: Writer<Output>,
    types: Vec<Type>,
    origin: Origin,
}

impl Csv {
    pub fn create(destination: &Destination) -> Result<Self> {
        let output = destination.create(|head| head.starts_with(BEGINNING))?;
        // Where the separator is `;`, an unquoted `a;=b` would begin a cell with a formula.
        let mut writer = WriterBuilder::new().quote_style(QuoteStyle::NonNumeric).from_writer(output);
        writer.write_record(columns().map(|(name, _)| name)).map_err(unwrapped)?;
        Ok(Self { writer, types: columns().map(|(_, kind)| kind).collect(), origin: Origin::default() })
    }
}

impl Sink for Csv {
    fn begin_run(&mut self, collection: &Collection) -> Result<Run> {
        self.origin = Origin::of(collection);
        Ok(Run::default())
    }

    fn call(&mut self, row: &Row) -> Result<()> {
        let writer = &mut self.writer;
        self.origin.cells(row, |column, cell| {
            match cell {
                Cell::Integer(ns) if self.types[column] == Type::Time => {
                    let time = UNIX_EPOCH + Duration::from_nanos(ns.unsigned_abs());
                    writer.write_field(humantime::format_rfc3339_nanos(time).to_string())
                }
                Cell::Integer(number) => writer.write_field(itoa::Buffer::new().format(*number)),
                Cell::Bool(truth) => writer.write_field(if *truth { "1" } else { "0" }),
                Cell::Text(text) if is_formula(text) => writer.write_field(format!("'{text}")),
                Cell::Text(text) => writer.write_field(text.as_bytes()),
                _ => writer.write_field(""),
            }
            .map_err(unwrapped)
        })?;
        writer.write_record(None::<&[u8]>).map_err(unwrapped)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.writer.into_inner().map_err(csv::IntoInnerError::into_error)?.commit()
    }
}

/// Whether a spreadsheet might evaluate it. A negative number is only a number.
fn is_formula(text: &str) -> bool {
    let may_be =
        text.starts_with('\t') || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    may_be && text.parse::<i64>().is_err()
}

/// A closed pipe must still be known as one.
fn unwrapped(error: csv::Error) -> anyhow::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error.into(),
        other => anyhow::anyhow!("cannot write CSV: {other:?}"),
    }
}
