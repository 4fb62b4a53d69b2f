//! The suites of `tests/`, and what they run against.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::build::build_fixtures;
use crate::package;
use crate::shell::{Run, as_root, cargo, target_dir};

pub struct Setting {
    /// The one in the .deb.
    pub binary: PathBuf,
    pub fixtures: PathBuf,
    /// By name. They are built beforehand, since the lints hold Cargo's lock while they run.
    suites: HashMap<String, PathBuf>,
}

impl Setting {
    pub fn build() -> Result<Self> {
        let binary = package::unpack(&package::build()?)?.join("usr/bin/tracer");
        let fixtures = build_fixtures("all")?;
        cargo("build --locked -p tracer --no-default-features --example slowest").run()?;
        std::fs::copy(target_dir().join("debug/examples/slowest"), fixtures.join("slowest"))?;
        let suite = |line: &str| {
            let message: serde_json::Value = serde_json::from_str(line).ok()?;
            Some((message["target"]["name"].as_str()?.to_owned(), message["executable"].as_str()?.into()))
        };
        let build =
            "test --locked -p tracer-tests --test * --no-run --message-format=json-render-diagnostics";
        Ok(Self { binary, fixtures, suites: cargo(build).text()?.lines().filter_map(suite).collect() })
    }

    pub fn variables(&self) -> [(&'static str, &Path); 2] {
        [("TRACER_TEST_BINARY", &self.binary), ("TRACER_TEST_FIXTURES", &self.fixtures)]
    }

    pub fn suite(&self, name: &str) -> Result<&PathBuf> {
        self.suites.get(name).with_context(|| format!("cargo built no suite {name}"))
    }

    /// A suite, one test at a time: an unscoped probe looks for its library in every process.
    pub fn as_root(&self, name: &str, more_variables: &[&str]) -> Result<Command> {
        let mut command = as_root("env");
        command
            .args(self.variables().map(|(name, path)| format!("{name}={}", path.display())))
            .args(more_variables);
        command.arg(self.suite(name)?).arg("--test-threads=1");
        Ok(command)
    }
}
