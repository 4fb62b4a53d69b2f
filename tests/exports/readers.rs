//! The other programs: the `sqlite3` shell, a PostgreSQL server with `psql`, and those that `read.py` uses.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, chown};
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

/// It listens on a socket in its own directory, and nowhere else unless it is told to.
pub struct Server {
    directory: tempfile::TempDir,
    pub port: u16,
}

impl Server {
    pub fn start() -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let server = Self { directory: tempfile::tempdir().unwrap(), port };
        chown(&server.directory, Some(NOBODY), Some(NOBODY)).unwrap();
        fs::write(server.directory.path().join("password"), PASSWORD).unwrap();
        let initdb =
            "initdb --no-sync --auth=scram-sha-256 --pwfile=password --username=ann -E UTF8 --locale=C data";
        Finished::of(&mut server.command(initdb)).succeeded();
        server.control("start", "");
        server
    }

    /// As after a crash, and with more options.
    pub fn restart(&self, options: &str) {
        self.control("restart -m immediate", options);
    }

    fn control(&self, verb: &str, options: &str) {
        let options = format!("-F -h '' -p {} -k {} {options}", self.port, self.host());
        Finished::of(self.command(&format!("pg_ctl {verb} -t 120 -D data -l log -o")).arg(options))
            .succeeded();
    }

    /// Writes a file among its data.
    pub fn put(&self, name: &str, contents: &[u8]) {
        let path = self.directory.path().join("data").join(name);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }

    pub fn host(&self) -> String {
        self.directory.path().display().to_string()
    }

    pub fn url(&self) -> String {
        format!("postgres://ann:{PASSWORD}@{}:{}/postgres", self.host().replace('/', "%2F"), self.port)
    }

    pub fn psql(&self) -> Command {
        let mut psql = self.command("psql -XAtq -v ON_ERROR_STOP=1");
        psql.arg(self.url()).env("PGCLIENTENCODING", "UTF8");
        psql
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split(' ');
        let mut command = Command::new(from_environment("TRACER_TEST_POSTGRES").join(words.next().unwrap()));
        command
            .args(words)
            .current_dir(&self.directory)
            .env("HOME", self.directory.path())
            .uid(NOBODY)
            .gid(NOBODY);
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
