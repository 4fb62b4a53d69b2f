//! What the tests of `analyze`, `diff` and the views need: their fixtures, real programs, and a browser.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};

use crate::apt;
use crate::setting::Setting;
use crate::shell::{Run, cache, on_path, target_dir, workspace};

pub fn prepare() -> Result<()> {
    apt::install("the tests of `diff` on real programs", &["sqlite3", "git", "curl"])?;
    observer().map(drop)
}

pub fn test(setting: &Setting, filters: &[String]) -> Result<()> {
    build_fixtures()?;
    crate::build::build_fixtures(&setting.fixtures.join("orders").display().to_string())?;
    let (node, observer) = observer()?;
    let variables =
        [format!("TRACER_TEST_NODE={node}"), format!("TRACER_TEST_OBSERVER={}", observer.display())];
    setting.as_root("analysis", &variables.each_ref().map(String::as_str))?.args(filters).run()
}

/// Beside the other fixtures.
pub fn build_fixtures() -> Result<()> {
    let (sources, output) = (workspace().join("tests/analysis/fixtures"), target_dir().join("fixtures"));
    Command::new("make").args(["-s", "-j2", &format!("OUT={}", output.display()), "-C"]).arg(sources).run()
}

/// The full path of Node.js, since sudo has a PATH of its own, and the script that opens a page in Chromium.
pub fn observer() -> Result<(String, PathBuf)> {
    apt::install("the tests of the page", &["chromium", "fonts-dejavu-core"])?;
    let script = browser_directory()?.join("observe.js");
    Ok((Command::new("node").args(["-p", "process.execPath"]).text()?, script))
}

/// Puts the page's scripts, their checks and the npm packages in one directory, outside the sources.
pub fn browser_directory() -> Result<&'static Path> {
    // Two stages use it at once, so it is made only once.
    static MADE: LazyLock<Result<PathBuf>> = LazyLock::new(make_browser_directory);
    MADE.as_deref().map_err(|error| anyhow!("{error:#}"))
}

fn make_browser_directory() -> Result<PathBuf> {
    let (checks, directory) = (workspace().join("tests/analysis/browser"), target_dir().join("browser"));
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    copy_files(&checks, &directory)?;
    copy_files(&workspace().join("crates/tracer-analyze/src/page"), &directory.join("page"))?;
    std::os::unix::fs::symlink(npm_packages(&checks)?, directory.join("node_modules"))?;
    Ok(directory)
}

/// Installs those of the lock file into the cache, unless they are there.
fn npm_packages(checks: &Path) -> Result<PathBuf> {
    if !on_path("node") || !on_path("npm") {
        apt::install("the checks of the page", &["nodejs", "npm"])?;
    }
    let (directory, lock) = (cache().join("npm-page"), fs::read(checks.join("package-lock.json"))?);
    let installed = directory.join("installed-lock.json");
    if fs::read(&installed).ok().as_ref() != Some(&lock) {
        copy_files(checks, &directory)?;
        Command::new("npm")
            .args(["ci", "--ignore-scripts", "--no-audit", "--no-fund"])
            .current_dir(&directory)
            .run()?;
        fs::write(installed, lock)?;
    }
    Ok(directory.join("node_modules"))
}

fn copy_files(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)?.flatten().filter(|entry| entry.path().is_file()) {
        fs::copy(entry.path(), to.join(entry.file_name()))
            .with_context(|| format!("cannot copy to {}", to.display()))?;
    }
    Ok(())
}
