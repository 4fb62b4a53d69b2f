//! Installs the Debian packages that are missing.

use std::process::Command;
use std::sync::{Mutex, Once};

use anyhow::{Result, ensure};

use crate::shell::{Run, as_root, on_path};

pub fn install(purpose: &str, packages: &[&str]) -> Result<()> {
    ensure!(
        on_path("apt-get"),
        "no apt-get here; {purpose} needs the equivalents of: {}",
        packages.join(" ")
    );
    // Only one apt can run at a time.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let missing: Vec<_> = packages.iter().copied().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("installing, for {purpose}: {}", missing.join(" "));
    update();
    as_root("env")
        .args([
            "DEBIAN_FRONTEND=noninteractive",
            "apt-get",
            "install",
            "-qq",
            "-y",
            "--no-install-recommends",
        ])
        .args(missing)
        .run()
}

/// One unreachable source fails the update, yet the others may have all that is needed.
pub fn update() {
    static UPDATED: Once = Once::new();
    UPDATED.call_once(|| {
        if let Err(error) = as_root("apt-get").args(["update", "-qq"]).run() {
            eprintln!("warning: {error}");
        }
    });
}

fn is_installed(package: &str) -> bool {
    let status = Command::new("dpkg-query").args(["-W", "-f", "${db:Status-Status}", package]).text();
    status.is_ok_and(|status| status.starts_with("installed"))
}
