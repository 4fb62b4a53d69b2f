//! A PostgreSQL server.

use std::error::Error;
use std::io::Write;

use anyhow::{Result, anyhow};
use bytes::{BufMut, BytesMut};
use postgres::error::SqlState;
use postgres::types::{Format, IsNull, ToSql, Type as PostgresType, to_sql_checked};
use postgres::{Client, NoTls};

use super::schema::Table;
use super::{Database, address};
use crate::export::cell::{Cell, Type};

/// Rows are sent in pieces of this size, so that the server works on one while the next is made.
const PIECE_SIZE: usize = 1 << 16;

pub struct Postgres {
    client: Client,
    name: String,
}

impl Postgres {
    /// What the URL leaves out, or all if it is empty, comes from the `PG` variables.
    pub fn connect(url: &str) -> Result<Self> {
        let config = address::resolve(url, |name| std::env::var(name).ok())?;
        let name = address::describe(&config);
        let client = config.connect(NoTls).map_err(|error| {
            anyhow!(
                "cannot connect to {name}: {}\n  check the URL, or PGHOST, PGPORT, PGUSER, PGPASSWORD and PGDATABASE",
                cause_of(&error)
            )
        })?;
        Ok(Self { client, name })
    }
}

fn cause_of(error: &postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(said), _) => said.message().to_owned(),
        (None, Some(source)) => source.to_string(),
        (None, None) => error.to_string(),
    }
}

fn explain(name: &str, error: &postgres::Error) -> anyhow::Error {
    let advice = match error.code() {
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
            "\n  grant it, or choose a schema that this user owns: PGOPTIONS='-c search_path=NAME'"
        }
        Some(&SqlState::T_R_DEADLOCK_DETECTED) | None => "\n  run this again; what was committed is kept",
        Some(_) => "",
    };
    anyhow!("{name}: {}{advice}", cause_of(error))
}

/// As the server reads a value of any type.
#[inline]
fn put_text(cell: &Cell, out: &mut impl BufMut) {
    match cell {
        Cell::Null => {}
        Cell::Integer(number) => out.put_slice(itoa::Buffer::new().format(*number).as_bytes()),
        Cell::Unsigned(number) => out.put_slice(itoa::Buffer::new().format(*number).as_bytes()),
        Cell::Bool(truth) => out.put_u8(if *truth { b't' } else { b'f' }),
        Cell::Text(text) => out.put_slice(text.as_bytes()),
        Cell::Bytes(bytes) => {
            out.put_slice(b"\\x");
            bytes.iter().for_each(|byte| out.put_slice(format!("{byte:02x}").as_bytes()));
        }
    }
}

/// As a field of `COPY`'s text format.
#[inline]
fn put_field(cell: &Cell, out: &mut Vec<u8>) {
    match cell {
        Cell::Null => out.extend_from_slice(b"\\N"),
        Cell::Text(text) => text.bytes().for_each(|byte| match byte {
            b'\\' => out.extend_from_slice(b"\\\\"),
            b'\t' => out.extend_from_slice(b"\\t"),
            b'\n' => out.extend_from_slice(b"\\n"),
            b'\r' => out.extend_from_slice(b"\\r"),
            _ => out.push(byte),
        }),
        Cell::Bytes(_) => {
            out.push(b'\\');
            put_text(cell, out);
        }
        _ => put_text(cell, out),
    }
}

impl ToSql for Cell<'_> {
    fn to_sql(&self, _: &PostgresType, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        put_text(self, out);
        Ok(if *self == Cell::Null { IsNull::Yes } else { IsNull::No })
    }

    fn accepts(_: &PostgresType) -> bool {
        true
    }

    fn encode_format(&self, _: &PostgresType) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

fn borrowed<'a>(cells: &'a [Cell]) -> Vec<&'a (dyn ToSql + Sync)> {
    cells.iter().map(|cell| cell as _).collect()
}

impl Database for Postgres {
    fn name(&self) -> &str {
        &self.name
    }

    fn execute(&mut self, sql: &str, parameters: &[Cell]) -> Result<u64> {
        self.client.execute(sql, &borrowed(parameters)).map_err(|error| explain(&self.name, &error))
    }

    fn query(&mut self, sql: &str, parameters: &[Cell]) -> Result<Vec<Vec<String>>> {
        let texts = |row: &postgres::Row| (0..row.len()).map(|column| row.try_get(column)).collect();
        let rows = self.client.query(sql, &borrowed(parameters));
        rows.and_then(|rows| rows.iter().map(texts).collect()).map_err(|error| explain(&self.name, &error))
    }

    fn append(&mut self, table: &Table, cells: &[Cell]) -> Result<()> {
        let failed = |error| explain(&self.name, &error);
        let mut writer =
            self.client.copy_in(&format!("COPY {} FROM STDIN", table.heading())).map_err(failed)?;
        let (mut rows, mut piece) = (cells.chunks(table.columns.len()).peekable(), Vec::new());
        while let Some(row) = rows.next() {
            for cell in row {
                put_field(cell, &mut piece);
                piece.push(b'\t');
            }
            piece.pop();
            piece.push(b'\n');
            if piece.len() >= PIECE_SIZE || rows.peek().is_none() {
                writer.write_all(&piece).map_err(|error| anyhow!("{}: {error}", self.name))?;
                piece.clear();
            }
        }
        writer.finish().map(drop).map_err(failed)
    }

    /// Each statement must see what was committed while a lock was waited for.
    fn begin(&mut self) -> Result<()> {
        self.execute("BEGIN ISOLATION LEVEL READ COMMITTED", &[]).map(drop)
    }

    fn commit(&mut self) -> Result<()> {
        self.execute("COMMIT", &[]).map(drop)
    }

    fn lock(&mut self, key: i64) -> Result<()> {
        self.execute("SELECT pg_advisory_xact_lock($1::bigint)", &[Cell::Integer(key)]).map(drop)
    }

    fn table_names(&mut self) -> Result<Vec<String>> {
        let sql = "SELECT relname::text FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace \
                   WHERE nspname = current_schema()";
        Ok(self.query(sql, &[])?.concat())
    }

    fn type_name(&self, kind: Type) -> &'static str {
        match kind {
            Type::Integer | Type::Time => "BIGINT",
            Type::Unsigned => "NUMERIC(20)",
            Type::Bool => "BOOLEAN",
            Type::Text => "TEXT",
            Type::Json => "JSONB",
            Type::Bytes => "BYTEA",
        }
    }

    fn serial_key(&self) -> &'static str {
        "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    }

    /// Calls come nearly in order, so an index of ranges serves, and costs the loading next to nothing.
    fn create_large(&self, name: &str, columns: &str, key: &str) -> Vec<String> {
        vec![
            format!("CREATE TABLE {name} ({columns})"),
            format!("CREATE INDEX ON {name} USING brin ({key}, start_ns) WITH (autosummarize = on)"),
        ]
    }
}
