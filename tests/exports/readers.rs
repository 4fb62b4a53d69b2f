//! The other programs: the `sqlite3` shell, a PostgreSQL server with `psql`, and those that `read.py` uses.

use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tracer_tests::{Finished, NOBODY, Sandbox};

use crate::shop::source;

fn from_environment(name: &str) -> PathBuf {
    std::env::var_os(name)
        .unwrap_or_else(|| panic!("{name} is not set; run this with `cargo xtask test`"))
        .into()
}

#[track_caller]
fn rows_of(command: &mut Command) -> Vec<Value> {
    let text = Finished::of(command).succeeded().stdout;
    if text.trim().is_empty() { Vec::new() } else { serde_json::from_str(&text).unwrap() }
}

/// `reader` is `duckdb`, which takes a query, or `perfetto`, `csv` or `svg`, which take a file.
#[track_caller]
pub fn read(sandbox: &Sandbox, reader: &str, what: &str) -> Vec<Value> {
    let mut python = Command::new(from_environment("TRACER_TEST_PYTHON"));
    rows_of(python.arg(source("exports/read.py")).args([reader, what]).current_dir(sandbox.path("")))
}

pub const PASSWORD: &str = "s3cret";

/// It listens on a socket in its own directory, and nowhere else.
pub struct Server(tempfile::TempDir);

impl Server {
    pub fn start() -> Self {
        let server = Self(tempfile::tempdir().unwrap());
        chown(&server.0, Some(NOBODY), Some(NOBODY)).unwrap();
        std::fs::write(server.0.path().join("password"), PASSWORD).unwrap();
        let initdb =
            "initdb --no-sync --auth=scram-sha-256 --pwfile=password --username=ann -E UTF8 --locale=C data";
        Finished::of(&mut server.command(initdb)).succeeded();
        let options = format!("-F -h '' -p 5432 -k {}", server.host());
        Finished::of(server.command("pg_ctl start -t 120 -D data -l log -o").arg(options)).succeeded();
        server
    }

    pub fn host(&self) -> String {
        self.0.path().display().to_string()
    }

    pub fn url(&self) -> String {
        format!("postgres://ann:{PASSWORD}@{}:5432/postgres", self.host().replace('/', "%2F"))
    }

    pub fn psql(&self) -> Command {
        let mut psql = self.command("psql -XAtq -v ON_ERROR_STOP=1");
        psql.arg(self.url()).env("PGCLIENTENCODING", "UTF8");
        psql
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split(' ');
        let mut command = Command::new(from_environment("TRACER_TEST_POSTGRES").join(words.next().unwrap()));
        command.args(words).current_dir(&self.0).env("HOME", self.0.path()).uid(NOBODY).gid(NOBODY);
        command
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.command("pg_ctl stop -D data -m immediate").output();
    }
}

pub enum Database {
    Sqlite(PathBuf),
    Postgres(Server),
}

impl Database {
    pub fn both(sandbox: &Sandbox) -> [Self; 2] {
        [Self::Sqlite(sandbox.path("calls.sqlite")), Self::Postgres(Server::start())]
    }

    pub fn destination(&self) -> String {
        match self {
            Self::Sqlite(path) => path.display().to_string(),
            Self::Postgres(server) => server.url(),
        }
    }

    /// Returns what the export said.
    #[track_caller]
    pub fn export(&self, sandbox: &Sandbox, arguments: &str) -> String {
        sandbox.tracer(&format!("export {arguments} -o {}", self.destination())).succeeded().stderr
    }

    #[track_caller]
    pub fn query(&self, sql: &str) -> Vec<Value> {
        match self {
            Self::Sqlite(path) => rows_of(Command::new("sqlite3").arg("-json").arg(path).arg(sql)),
            Self::Postgres(server) => {
                rows_of(server.psql().arg("-c").arg(format!("SELECT json_agg(q) FROM ({sql}) q")))
            }
        }
    }

    /// Of the rows of `FROM`.
    #[track_caller]
    pub fn count(&self, from: &str) -> u64 {
        self.query(&format!("SELECT count(*) AS n FROM {from}"))[0]["n"].as_u64().unwrap()
    }

    /// An expression's values, as text.
    #[track_caller]
    pub fn texts(&self, expression: &str, from: &str) -> Vec<String> {
        let rows = self.query(&format!("SELECT CAST({expression} AS TEXT) AS text FROM {from}"));
        rows.iter().map(|row| row["text"].as_str().unwrap_or("NULL").to_owned()).collect()
    }
}
