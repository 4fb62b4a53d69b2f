//! Builds, tests and measures tracer. Each task installs what it needs, and says so.

mod analysis;
mod apt;
mod bench;
mod bpf;
mod build;
mod circles;
mod demo;
mod diagnose;
mod exports;
mod fuzz;
mod guest;
mod lint;
mod live;
mod package;
mod setting;
mod shell;
mod soak;
mod test;
mod toolchain;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
enum Task {
    /// Build the kernel half, and then the release binary that embeds it
    Build {
        /// Only the kernel half
        #[arg(long)]
        bpf: bool,
    },
    /// Run the lints and every test, here and in two QEMU guests
    Test(test::Arguments),
    /// Check that imports run one way, within each crate and between crates
    Circles,
    /// Trace a small example application, and print the report
    Demo,
    /// Make a .deb and a tarball
    Package,
    /// Measure the tracer beside bpftrace and uftrace
    Bench(bench::Arguments),
    /// Score `diff` and `analyze` on faults in real programs
    Diagnose(diagnose::Arguments),
    /// Record for a long time under churn, and check that nothing leaks
    Soak(soak::Arguments),
    /// Run the fuzz targets
    Fuzz(fuzz::Arguments),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Build { bpf: true } => bpf::update(),
        Task::Build { bpf: false } => {
            bpf::update()?;
            println!("built {}", build::build_binary()?.display());
            Ok(())
        }
        Task::Test(arguments) => test::run(&arguments),
        Task::Circles => circles::check(),
        Task::Demo => demo::run(),
        Task::Package => {
            let packages = package::build()?;
            println!("built {} and {}", packages.deb.display(), packages.tarball.display());
            Ok(())
        }
        Task::Bench(arguments) => bench::run(&arguments),
        Task::Diagnose(arguments) => diagnose::run(&arguments),
        Task::Soak(arguments) => soak::run(&arguments),
        Task::Fuzz(arguments) => fuzz::run(&arguments),
    }
}
