//! The traced program, and what `report` says of it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tracer_tests::{Finished, Sandbox, wait_until};

pub const PROBES: &str = "--overhead off --probe ./shop:{price,order,descend,session,label,*DROP*}";
const ODD_SYMBOL: &[u8] = b"=1;\"');DROP--&amp\\N\x1b\xff";

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

pub fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with("");
    sandbox.install(&source("exports/shop.c"), "shop.c");
    sandbox.run("cc -O0 -Wall -Werror -fcf-protection=none -o shop shop.c").succeeded();
    let renaming = [b"oddly_named=", ODD_SYMBOL].concat();
    Finished::of(sandbox.command("objcopy shop --redefine-sym").arg(OsStr::from_bytes(&renaming)))
        .succeeded();
    sandbox
}

/// With a finished trace of these commands in `tracer.data`.
pub fn recorded(commands: &str) -> Sandbox {
    let sandbox = sandbox();
    // The ring holds all of the largest, so that none is lost however busy the machine is.
    sandbox.tracer(&format!("--ring-size 64M {PROBES} -- ./shop {commands}")).succeeded();
    sandbox
}

/// Likewise, by the definition file.
pub fn with_values(commands: &str) -> Sandbox {
    let sandbox = sandbox();
    sandbox.install(&source("exports/shop.toml"), "shop.toml");
    sandbox.tracer(&format!("--def shop.toml -- ./shop {commands}")).succeeded();
    sandbox
}

/// Returns once all that the running collection has seen is in its files.
pub fn wait_for_files(sandbox: &Sandbox, mark: &str) {
    sandbox.ctl(&format!("mark {mark}"));
    let has_mark = || sandbox.tracer("print --exclude *").stdout.contains(mark);
    wait_until("the mark is written", has_mark);
}

/// Copies the trace's files into another directory, from which none is ever removed.
pub fn keep_files(sandbox: &Sandbox, directory: &str) {
    fs::create_dir_all(sandbox.path(directory)).unwrap();
    for (path, _) in sandbox.file_sizes("tracer.data") {
        // The oldest may go at any moment, and was copied whole before.
        let _ = fs::copy(&path, sandbox.path(directory).join(path.file_name().unwrap()));
    }
}

/// By name: `recorded`, `timed`, `total_ns`, `self_ns` and `max_ns`.
pub type Figures = BTreeMap<String, [u64; 5]>;

/// The same figures as `report` gives, from a table of calls.
pub fn figures_query(table: &str) -> String {
    format!(
        "SELECT name, count(*) FILTER (WHERE NOT entry_lost) AS recorded, count(duration_ns) AS timed,
            coalesce(sum(duration_ns) FILTER (WHERE NOT recursion), 0) AS total_ns,
            coalesce(sum(self_ns), 0) AS self_ns, coalesce(max(duration_ns), 0) AS max_ns
        FROM {table} GROUP BY name"
    )
}

pub fn figures(rows: &[Value]) -> Figures {
    let figures = |row: &Value| {
        ["recorded", "timed", "total_ns", "self_ns", "max_ns"].map(|key| row[key].as_u64().unwrap())
    };
    let named = rows.iter().map(|row| (row["name"].as_str().unwrap().to_owned(), figures(row)));
    named.filter(|(_, figures)| *figures != [0; 5]).collect()
}

#[track_caller]
pub fn reported(sandbox: &Sandbox, traces: &str) -> Figures {
    let figures = figures(sandbox.report(traces).rows());
    assert!(!figures.is_empty());
    figures
}
