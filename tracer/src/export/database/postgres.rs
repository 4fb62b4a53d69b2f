//! A PostgreSQL server.

use std::error::Error;
use std::fmt::Write as _;
use std::io::{self, Write};
use std::sync::mpsc;

use anyhow::{Result, anyhow};
use bytes::BytesMut;
use postgres::config::SslMode;
use postgres::error::SqlState;
use postgres::types::{Format, IsNull, ToSql, Type as PostgresType, to_sql_checked};
use postgres::{Client, NoTls};

use super::address::{self, Address};
use super::copy::Copies;
use super::schema::{Table, quoted};
use super::{Appender, Database, Durability, tls};
use crate::export::cell::{Cell, Type};

/// The server takes in a whole message before it reads a row of it.
const MESSAGE_SIZE: usize = 1 << 16;
/// The key of an advisory lock: `tracer` in ASCII.
const TABLES_LOCK: u64 = 0x7472_6163_6572;

pub struct Postgres {
    client: Client,
    name: String,
}

impl Postgres {
    /// What the URL leaves out, or all if it is empty, comes from the `PG` variables.
    pub fn connect(url: &str) -> Result<Self> {
        let mut failures = Vec::new();
        for address in address::resolve(url, |name| std::env::var(name).ok())? {
            match Self::log_in_in_time(address) {
                Ok(database) => return Ok(database),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        Err(anyhow!(failures.join("\n")))
    }

    fn log_in_in_time(address: Address) -> Result<Self> {
        let (name, patience) = (address::describe(&address.config), address.patience());
        // The client's own timeout ends with the socket's opening, and a stuck server may accept that.
        let (sender, outcome) = mpsc::channel();
        std::thread::spawn(move || drop(sender.send(Self::log_in(address))));
        outcome.recv_timeout(patience).map_err(|_| {
            anyhow!(
                "cannot connect to {name}: no answer within {patience:?}\n  \
                 check the server, or allow more seconds by PGCONNECT_TIMEOUT"
            )
        })?
    }

    fn log_in(Address { config, tls }: Address) -> Result<Self> {
        let name = address::describe(&config);
        let error = match tls.map_or_else(|| config.connect(NoTls), |tls| config.connect(tls)) {
            Ok(client) => return Ok(Self { client, name }),
            Err(error) => error,
        };
        let (mut cause, failure) =
            (cause_of(&error), error.source().and_then(|source| source.downcast_ref::<io::Error>()));
        let is_final = error.code() == Some(&SqlState::INVALID_PASSWORD)
            || failure.is_some_and(|failure| failure.kind() == io::ErrorKind::TimedOut);
        // A server may offer TLS, and yet take this user only without it.
        if config.get_ssl_mode() == SslMode::Prefer && !is_final {
            match config.connect(NoTls) {
                Ok(client) => return Ok(Self { client, name }),
                Err(again) if cause_of(&again) != cause => {
                    write!(cause, "; and without TLS: {}", cause_of(&again))?
                }
                Err(_) => {}
            }
        }
        let usual = "check the URL, or PGHOST, PGPORT, PGUSER, PGPASSWORD, PGDATABASE and PGSSLMODE";
        Err(anyhow!(
            "cannot connect to {name}: {cause}\n  {}",
            failure.and_then(tls::advice).unwrap_or(usual)
        ))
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

/// As text, which the server reads as whichever type it needs.
impl ToSql for Cell<'_> {
    fn to_sql(&self, _: &PostgresType, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        match self {
            Cell::Null => return Ok(IsNull::Yes),
            Cell::Integer(number) => write!(out, "{number}"),
            Cell::Unsigned(number) => write!(out, "{number}"),
            Cell::Bool(truth) => write!(out, "{truth}"),
            Cell::Text(text) => out.write_str(text),
            Cell::Bytes(bytes) => out
                .write_str("\\x")
                .and_then(|()| bytes.iter().try_for_each(|byte| write!(out, "{byte:02x}"))),
        }?;
        Ok(IsNull::No)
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

    /// Each statement must see what was committed while a lock was waited for.
    fn begin(&mut self) -> Result<()> {
        self.execute("BEGIN ISOLATION LEVEL READ COMMITTED", &[]).map(drop)
    }

    fn commit(&mut self, durability: Durability) -> Result<()> {
        if durability == Durability::Soon {
            self.execute("SET LOCAL synchronous_commit = off", &[])?;
        }
        self.execute("COMMIT", &[]).map(drop)
    }

    fn lock_tables(&mut self) -> Result<()> {
        self.execute("SELECT pg_advisory_xact_lock($1::bigint)", &[TABLES_LOCK.into()]).map(drop)
    }

    fn take_turn(&mut self, start_ns: u64) -> Result<()> {
        self.execute("SELECT pg_advisory_unlock_all()", &[])?;
        self.execute("SELECT pg_advisory_lock($1::bigint)", &[start_ns.into()]).map(drop)
    }

    fn set_default(&mut self, table: &str, column: &str, sql: &str) -> Result<()> {
        self.execute(&format!("ALTER TABLE {table} ALTER {column} SET DEFAULT {sql}"), &[]).map(drop)
    }

    fn defaults_of(&mut self, table: &str) -> Result<Vec<Vec<String>>> {
        let sql = "SELECT column_name::text, column_default::text FROM information_schema.columns \
                   WHERE table_schema = current_schema() AND table_name = $1::text AND column_default IS NOT NULL";
        self.query(sql, &[table.into()])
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

    /// Even an index of ranges would slow the loading by a quarter.
    fn large_table(&self, columns: &str, _: &str) -> String {
        format!("({columns})")
    }
}

impl Appender for Postgres {
    type Rows = Copies;

    fn append(&mut self, table: &Table, copies: &Copies) -> Result<()> {
        let failed = |error| explain(&self.name, &error);
        for (columns, data) in copies.iter() {
            let names = columns.map(|index| quoted(&table.columns[index].0)).collect::<Vec<_>>().join(", ");
            let sql = format!("COPY {} ({names}) FROM STDIN (FORMAT binary)", quoted(&table.name));
            let mut writer = self.client.copy_in(&sql).map_err(failed)?;
            let sent = data
                .iter()
                .flat_map(|part| part.chunks(MESSAGE_SIZE))
                .try_for_each(|piece| writer.write_all(piece));
            sent.map_err(|error| anyhow!("{}: {error}", self.name))?;
            writer.finish().map_err(failed)?;
        }
        Ok(())
    }
}
