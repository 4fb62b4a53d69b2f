//! What the tests of StatsD, services and `top` need.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::apt;
use crate::setting::Setting;
use crate::shell::{Run, cache, cargo, on_path, target_dir, workspace};

/// Its one dependency is pinned by itself.
const STATSD: &str = "statsd@0.9.0";

pub fn prepare() -> Result<()> {
    apt::install("the tests of services and `top`", &["python3", "tmux"])?;
    statsd().map(drop)
}

pub fn test(setting: &Setting, filters: &[String]) -> Result<()> {
    // This builds the examples, and is what the unit stage has built already.
    cargo("test --locked --workspace --no-run --quiet").run()?;
    for example in ["hush", "tally"] {
        fs::copy(target_dir().join("debug/examples").join(example), setting.fixtures.join(example))?;
    }
    for script in ["slow_calls.py", "zoom_in.py"] {
        fs::copy(workspace().join("tracer/examples/services").join(script), setting.fixtures.join(script))?;
    }
    let statsd = format!("TRACER_TEST_STATSD={}", statsd()?.display());
    // In full, since sudo has a PATH of its own.
    let node = format!("TRACER_TEST_NODE={}", Command::new("node").args(["-p", "process.execPath"]).text()?);
    setting.as_root("live", &[&statsd, &node])?.args(filters).run()
}

/// The reference daemon's script, kept in the cache.
fn statsd() -> Result<PathBuf> {
    if !on_path("node") || !on_path("npm") {
        apt::install("the reference StatsD daemon", &["nodejs", "npm"])?;
    }
    let directory = cache().join(format!("npm-{STATSD}"));
    let installed = directory.join("installed");
    if !installed.exists() {
        fs::create_dir_all(&directory)?;
        let install = "install --ignore-scripts --omit=optional --no-audit --no-fund --prefix";
        Command::new("npm").args(install.split(' ')).arg(&directory).arg(STATSD).run()?;
        fs::write(installed, "")?;
    }
    Ok(directory.join("node_modules/statsd/stats.js"))
}
