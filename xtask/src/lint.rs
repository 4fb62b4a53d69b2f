//! The formatters, linters and type checkers.

use std::process::Command;

use anyhow::Result;

use crate::shell::{Run, cargo, target_dir, workspace};
use crate::{analysis, apt, bpf, circles, exports, toolchain};

const PYTHON_SCRIPTS: [(&str, &str); 2] = [
    // Perfetto's classes come without types.
    ("tests/exports/read.py", " --ignore-missing-imports"),
    ("tracer/examples/services", ""),
];

pub fn prepare() -> Result<()> {
    apt::install("the lints", &["build-essential", "golang-go"])?;
    toolchain::library_source()?;
    exports::python()?;
    analysis::browser_directory().map(drop)
}

/// The checks that compile nothing.
pub fn check_form() -> Result<()> {
    cargo("fmt --all --check").run()?;
    circles::check()?;
    bpf::check_fresh()
}

pub fn check_code() -> Result<()> {
    bpf::clippy()?;
    // The suites are not among the default targets.
    for targets in [
        "--workspace --all-targets",
        "--workspace --test *",
        "-p tracer --no-default-features --lib --examples",
    ] {
        cargo(&format!("clippy --locked {targets} -- -D warnings")).run()?;
    }
    check_page()?;
    check_python()?;
    check_fixtures()
}

fn check_page() -> Result<()> {
    let directory = analysis::browser_directory()?;
    let tool = |name: &str| {
        let mut command = Command::new(directory.join("node_modules/.bin").join(name));
        command.current_dir(directory);
        command
    };
    tool("eslint").args(["--max-warnings", "0", "page", "observe.js"]).run()?;
    tool("tsc").run()
}

fn check_python() -> Result<()> {
    for (path, options) in PYTHON_SCRIPTS {
        let mypy = format!("mypy --strict{options}");
        for check in ["ruff format --no-cache --line-length 110 --check", "ruff check --no-cache", &mypy] {
            Command::new(exports::python()?)
                .arg("-m")
                .args(check.split(' '))
                .arg(workspace().join(path))
                .env("MYPY_CACHE_DIR", target_dir().join("mypy"))
                .run()?;
        }
    }
    Ok(())
}

fn check_fixtures() -> Result<()> {
    let fixtures = workspace().join("tests/fixtures");
    for source in ["safety/panic.rs", "symbols/mangled.rs", "values/results.rs"] {
        Command::new("rustfmt").arg("--check").arg(fixtures.join(source)).run()?;
        Command::new("clippy-driver")
            .args(["-Dwarnings", "--emit=metadata", "--out-dir"])
            .arg(target_dir())
            .arg(fixtures.join(source))
            .run()?;
    }
    ["orders.go", "safety/grow.go", "symbols/gonames.go", "values/values.go"]
        .iter()
        .try_for_each(|source| Command::new("go").arg("vet").arg(fixtures.join(source)).run())
}
