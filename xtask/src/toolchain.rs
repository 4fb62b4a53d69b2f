//! Sets up what compiles Rust to BPF: a linker, and the source of `core`.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::apt;
use crate::shell::{Run, cache, cargo, on_path};

/// What the verifiers accept depends on the very instructions, so all that shapes them is pinned.
const RUST: &str = "1.95.0";
const LLVM: &str = "22";
const LINKER: &str = "0.13.0";

/// Returns a `PATH` with the linker and LLVM's tools on it.
pub fn linker_path() -> Result<OsString> {
    let llvm = PathBuf::from(format!("/usr/lib/llvm-{LLVM}/bin"));
    if !llvm.with_file_name("include").join("llvm-c").exists() {
        apt::install("the BPF linker", &[&format!("llvm-{LLVM}-dev")])?;
    }
    let linker = cache().join(format!("bpf-linker-{LINKER}"));
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([linker.join("bin"), llvm].into_iter().chain(env::split_paths(&inherited)))?;
    if !linker.join("bin/bpf-linker").exists() {
        eprintln!("installing bpf-linker {LINKER} in {} (a few minutes)", linker.display());
        cargo(&format!(
            "install bpf-linker --locked --version {LINKER} --no-default-features --features llvm-{LLVM}"
        ))
        .arg("--root")
        .arg(&linker)
        .env("PATH", &path)
        .run()?;
    }
    Ok(path)
}

pub fn library_source() -> Result<PathBuf> {
    let version = Command::new("rustc").arg("--version").text()?;
    ensure!(
        version.split(' ').nth(1) == Some(RUST),
        "the kernel half is built with Rust {RUST}, and this is {version}\n  \
         run: rustup toolchain install {RUST} && cargo +{RUST} xtask ..."
    );
    let library = |root: &Path| Some(root.join("lib/rustlib/src/rust/library")).filter(|dir| dir.exists());
    let sysroot = PathBuf::from(Command::new("rustc").args(["--print", "sysroot"]).text()?);
    let cached = cache().join(format!("rust-src-{RUST}"));
    if let Some(found) = library(&sysroot).or_else(|| library(&cached)) {
        return Ok(found);
    }
    eprintln!("installing the rust-src component");
    if Command::new("rustup").args(["component", "add", "rust-src"]).text().is_ok() {
        return library(&sysroot).context("rustup added rust-src, but not to this toolchain");
    }
    let Some(conda) = ["micromamba", "mamba", "conda"].into_iter().find(|program| on_path(program)) else {
        bail!(
            "`rustup component add rust-src` failed; make it work, or install micromamba to get it from conda-forge"
        );
    };
    eprintln!("rustup cannot add it; installing conda-forge's rust-src in {}", cached.display());
    Command::new(conda)
        .args(["create", "-qy", "-c", "conda-forge", &format!("rust-src={RUST}"), "-p"])
        .arg(&cached)
        .run()?;
    library(&cached).context("conda-forge's rust-src has no library source")
}
