//! `cargo xtask bench`: each row runs its contenders in turn, several times, on private copies of the fixtures.

mod analysis;
mod budget;
mod calls;
mod choosing;
mod exports;
mod lifecycle;
mod measure;
mod patching;
mod paths;
mod postgres;
pub mod rig;
mod server;
mod stacks;
mod system;

use anyhow::{Result, ensure};

use self::rig::Rig;
use crate::apt;
use crate::build::{build_binary, build_fixtures};
use crate::shell::{Run, as_root, is_root};

type Row = fn(&Rig) -> Result<()>;

const ROWS: [(&str, Row); 32] = [
    ("calls", calls::recorded_calls),
    ("values", choosing::values_and_chains),
    ("hotspot", choosing::hotspot),
    ("filtered", calls::filtered_out),
    ("flat-out", calls::flat_out),
    ("budget", budget::sqlite),
    ("server", server::redis),
    ("idle-probe", server::idle_probe),
    ("skeleton", budget::skeleton),
    ("attach", budget::attach),
    ("postgres", paths::postgres),
    ("go", paths::go),
    ("estimates", budget::estimates),
    ("patch-calls", patching::calls),
    ("patch-off", patching::switched_off),
    ("patch-coverage", patching::coverage),
    ("patch-flat-out", patching::flat_out),
    ("patch-sqlite", patching::sqlite),
    ("patch-server", server::by_engine),
    ("patch-pause", patching::pause),
    ("no-options", server::no_options),
    ("compile", system::compile),
    ("find", system::find),
    ("outsider", system::outsider),
    ("stacks", stacks::rows),
    ("why", system::why),
    ("start", lifecycle::start_and_stop),
    ("kill", lifecycle::kill),
    ("report", lifecycle::report),
    ("analysis", analysis::rows),
    ("causes", analysis::causes),
    ("exports", exports::rows),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Run only these
    #[arg(value_parser = ROWS.map(|(name, _)| name))]
    rows: Vec<String>,
    /// How often each contender runs
    #[arg(long, default_value = "5")]
    rounds: usize,
    /// Everything has been built already
    #[arg(long, hide = true)]
    built: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    ensure!(arguments.rounds > 0, "--rounds must be at least 1");
    if !arguments.built {
        let packages =
            "bpftrace uftrace linux-perf strace elfutils redis-server libsqlite3-dev python3 git time";
        apt::install("the benchmark", &Vec::from_iter(packages.split(' ')))?;
        build_binary()?;
        build_fixtures("all")?;
        build_fixtures("bench")?;
    }
    if !is_root() {
        return as_root(std::env::current_exe()?).args(std::env::args_os().skip(1)).arg("--built").run();
    }
    let rig = Rig::new(arguments.rounds)?;
    println!("| Work | Contender | Median | Least to most | Ratio |\n|---|---|---|---|---|");
    let is_wanted = |name: &str| arguments.rows.is_empty() || arguments.rows.iter().any(|row| row == name);
    ROWS.iter().filter(|(name, _)| is_wanted(name)).try_for_each(|(_, row)| row(&rig))
}
