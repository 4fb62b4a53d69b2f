//! Builds the binary and the fixtures.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::apt;
use crate::shell::{Run, cargo, target_dir, workspace};

/// From the committed BPF object, as `cargo install` does.
pub fn build_binary() -> Result<PathBuf> {
    apt::install("the C parts of the build", &["build-essential"])?;
    cargo("build --locked --release -p tracer").run()?;
    Ok(target_dir().join("release/tracer"))
}

/// Builds a target of the fixtures' makefile, and returns where they are.
pub fn build_fixtures(target: &str) -> Result<PathBuf> {
    apt::install(
        "the fixtures",
        &["build-essential", "dwz", "golang-go", "lld", "systemtap-sdt-dev", "xz-utils"],
    )?;
    let output = target_dir().join("fixtures");
    std::fs::create_dir_all(&output)?;
    Command::new("make")
        .args(["-s", "-j2", target, &format!("OUT={}", output.display()), "-C"])
        .arg(workspace().join("tests/fixtures"))
        .run()?;
    Ok(output)
}
