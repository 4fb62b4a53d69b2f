//! What the tests of StatsD, services and `top` need.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::apt;
use crate::shell::{Run, cache, cargo, on_path, target_dir, workspace};
use crate::test::Setting;

/// Its one dependency is pinned by itself.
const STATSD: &str = "statsd@0.9.0";

pub fn lint() -> Result<()> {
    let checks =
        ["ruff format --no-cache --line-length 110 --check", "ruff check --no-cache", "mypy --strict"];
    checks.into_iter().try_for_each(|check| {
        Command::new(crate::exports::python()?)
            .arg("-m")
            .args(check.split(' '))
            .arg(scripts())
            .env("MYPY_CACHE_DIR", target_dir().join("mypy"))
            .run()
    })
}

pub fn test(setting: &Setting, filters: &[String]) -> Result<()> {
    apt::install("the tests of services and `top`", &["python3", "tmux"])?;
    // This builds the examples, and is what the unit stage has built already.
    cargo("test --locked -p tracer -p tracer-common --no-run --quiet").run()?;
    for example in ["hush", "tally"] {
        fs::copy(target_dir().join("debug/examples").join(example), setting.fixtures.join(example))?;
    }
    for script in ["slow_calls.py", "zoom_in.py"] {
        fs::copy(scripts().join(script), setting.fixtures.join(script))?;
    }
    let statsd = format!("TRACER_TEST_STATSD={}", statsd()?.display());
    // In full, since sudo has a PATH of its own.
    let node = format!("TRACER_TEST_NODE={}", Command::new("node").args(["-p", "process.execPath"]).text()?);
    setting.as_root("live", &[&statsd, &node])?.args(filters).run()
}

fn scripts() -> PathBuf {
    workspace().join("tracer/examples/services")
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
