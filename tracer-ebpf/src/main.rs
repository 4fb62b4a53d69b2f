//! The kernel half: the programs on probes and on process tracepoints.

#![cfg_attr(target_arch = "bpf", no_std, no_main, feature(asm_experimental_arch))]

#[cfg(target_arch = "bpf")]
mod bpf;

#[cfg(not(target_arch = "bpf"))]
fn main() -> std::process::ExitCode {
    eprintln!("this crate runs in the kernel; build it with `cargo xtask build`");
    std::process::ExitCode::FAILURE
}
