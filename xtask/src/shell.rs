//! Running commands, and where things are.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

pub fn target_dir() -> PathBuf {
    env::var_os("CARGO_TARGET_DIR").map_or_else(|| workspace().join("target"), |dir| workspace().join(dir))
}

pub fn home() -> PathBuf {
    env::home_dir().unwrap_or_else(target_dir)
}

/// Where tools and guest kernels are kept between checkouts.
pub fn cache() -> PathBuf {
    env::var_os("XDG_CACHE_HOME").map_or_else(|| home().join(".cache"), PathBuf::from).join("tracer-build")
}

pub fn cargo(arguments: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.args(arguments.split_whitespace()).current_dir(workspace());
    // These describe xtask. Some build scripts watch them, and would run again after every plain `cargo`.
    let is_own = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_own)) {
        command.env_remove(name);
    }
    command
}

pub fn is_root() -> bool {
    Command::new("id").arg("-u").text().is_ok_and(|id| id == "0")
}

/// A command that runs as root, through sudo if need be.
pub fn as_root(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(if is_root() { "env" } else { "sudo" });
    command.arg(program);
    command
}

pub fn on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(program).is_file())
}

pub trait Run {
    /// Runs to success, with the output shown.
    fn run(&mut self) -> Result<()>;
    /// Runs to success, and returns the trimmed standard output.
    fn text(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot run {self:?}"))?;
        ensure!(status.success(), "{self:?} failed: {status}");
        Ok(())
    }

    fn text(&mut self) -> Result<String> {
        let output = self.stdin(Stdio::null()).output().with_context(|| format!("cannot run {self:?}"))?;
        ensure!(output.status.success(), "{self:?} failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}
