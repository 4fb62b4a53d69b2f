//! Builds the kernel half, and keeps the committed object in step with its source.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, home, target_dir, workspace};
use crate::toolchain::{self, Toolchain};

const COMMITTED: &str = "tracer/src/kernel/tracer.bpf.o";

/// Rebuilds the committed object.
pub fn update() -> Result<()> {
    let (object, committed) = (compile()?, workspace().join(COMMITTED));
    if fs::read(&committed).ok().as_ref() != Some(&object) {
        fs::write(committed, object)?;
        eprintln!("updated {COMMITTED}");
    }
    Ok(())
}

pub fn check_fresh() -> Result<()> {
    let fresh = compile()? == fs::read(workspace().join(COMMITTED))?;
    ensure!(fresh, "{COMMITTED} is stale against its source\n  run `cargo xtask build` and commit it");
    Ok(())
}

pub fn clippy() -> Result<()> {
    cargo_for_bpf("clippy", &toolchain::set_up()?).args(["--", "-D", "warnings"]).run()
}

fn compile() -> Result<Vec<u8>> {
    let toolchain = toolchain::set_up()?;
    cargo_for_bpf("build", &toolchain).run()?;
    let linked = target_dir().join("bpfel-unknown-none/bpf/tracer-ebpf");
    let stripped = linked.with_extension("o");
    // BTF stays: the kernel wants it for callbacks.
    Command::new("llvm-objcopy")
        .env("PATH", &toolchain.path)
        .arg("--strip-debug")
        .arg(linked)
        .arg(&stripped)
        .run()?;
    Ok(fs::read(stripped)?)
}

fn cargo_for_bpf(verb: &str, toolchain: &Toolchain) -> Command {
    let cargo_home = env::var_os("CARGO_HOME").map_or_else(|| home().join(".cargo"), PathBuf::from);
    let registries = fs::read_dir(cargo_home.join("registry/src")).into_iter().flatten().flatten();
    let mut flags = ["--cfg=bpf_target_arch=\"x86_64\"", "-Ctarget-cpu=v3", "-Clink-arg=--btf"]
        .map(String::from)
        .to_vec();
    flags.extend(
        registries.map(|registry| format!("--remap-path-prefix={}=crates", registry.path().display())),
    );
    flags.push(format!("--remap-path-prefix={}=.", workspace().display()));
    flags.push(format!("--remap-path-prefix={}=library", toolchain.library_source.display()));
    let mut command =
        cargo(&format!("{verb} -p tracer-ebpf --profile bpf --target bpfel-unknown-none -Zbuild-std=core"));
    command
        .env("PATH", &toolchain.path)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", &toolchain.library_source);
    command
}
