//! What the tests of `export` need: the programs that read its formats.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::apt;
use crate::setting::Setting;
use crate::shell::{Run, cache, workspace};

pub fn prepare() -> Result<()> {
    apt::install("the tests of export", &["sqlite3", "openssl", "mount", "util-linux", "libpq5", "strace"])?;
    python().and_then(|_| postgres()).map(drop)
}

pub fn test(setting: &Setting, filters: &[String]) -> Result<()> {
    let python = format!("TRACER_TEST_PYTHON={}", python()?.display());
    let postgres = format!("TRACER_TEST_POSTGRES={}", postgres()?.display());
    setting.as_root("exports", &[&python, &postgres])?.args(filters).run()
}

/// The directory of PostgreSQL's programs.
pub fn postgres() -> Result<PathBuf> {
    let find = || {
        let versions = fs::read_dir("/usr/lib/postgresql").ok()?.flatten();
        versions.map(|version| version.path().join("bin")).filter(|bin| bin.join("initdb").exists()).max()
    };
    if find().is_none() {
        apt::install("the exports to PostgreSQL", &["postgresql"])?;
    }
    find().context("PostgreSQL is installed, but /usr/lib/postgresql has no initdb")
}

/// An interpreter with the packages of `requirements.txt`, kept in the cache.
pub fn python() -> Result<PathBuf> {
    let (environment, wanted) =
        (cache().join("exports-python"), workspace().join("tests/exports/requirements.txt"));
    let (python, installed) = (environment.join("bin/python"), environment.join("requirements.txt"));
    if !python.exists() || fs::read(&installed).ok() != Some(fs::read(&wanted)?) {
        apt::install("the readers of exports", &["python3-venv"])?;
        Command::new("/usr/bin/python3").args(["-m", "venv", "--clear"]).arg(&environment).run()?;
        let install = "-m pip install --quiet --disable-pip-version-check --no-compile --requirement";
        Command::new(&python).args(install.split(' ')).arg(&wanted).run()?;
        fs::copy(wanted, installed)?;
    }
    Ok(python)
}
