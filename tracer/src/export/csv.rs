//! A line for each call, for a spreadsheet.

use std::borrow::Cow;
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
                Cell::Text(text) => writer.write_field(defused(text).as_bytes()),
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

/// Puts `'` before each formula. A spreadsheet whose separator is not the comma pays no heed to our quotes, so
/// for it a cell may begin after any of these.
fn defused(text: &str) -> Cow<'_, str> {
    const SEPARATORS: [char; 3] = [';', '\t', '\n'];
    if !text.split(SEPARATORS).any(is_formula) {
        return text.into();
    }
    let guard = |cell: &str| if is_formula(cell.trim_end_matches(SEPARATORS)) { "'" } else { "" };
    text.split_inclusive(SEPARATORS).flat_map(|cell| [guard(cell), cell]).collect()
}

/// Whether a spreadsheet might evaluate it. A negative number is only a number.
fn is_formula(cell: &str) -> bool {
    let start = cell.trim_start_matches(|letter: char| letter.is_whitespace() || letter == '"');
    start.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) && cell.parse::<i64>().is_err()
}

/// A closed pipe must still be known as one.
fn unwrapped(error: csv::Error) -> anyhow::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error.into(),
        other => anyhow::anyhow!("cannot write CSV: {other:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded(512))]
        #[test]
        fn no_separator_lays_a_formula_bare(text in "[a=@;,\" \t\n]{0,10}", separator in proptest::sample::select(b",;\t")) {
            let mut writer = WriterBuilder::new().quote_style(QuoteStyle::NonNumeric).from_writer(Vec::new());
            writer.write_record(["first", &defused(&text)]).unwrap();
            let bytes = writer.into_inner().unwrap();
            let reader = csv::ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(&bytes[..]);
            for record in reader.into_records() {
                assert!(record.unwrap().iter().all(|cell| !cell.trim_start().starts_with(['=', '@'])));
            }
            assert_eq!(defused(&text).replace('\'', ""), text);
        }
    }
}
