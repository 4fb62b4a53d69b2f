//! `cargo xtask test`

use std::fs::File;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::setting::Setting;
use crate::shell::{Run, cargo, target_dir};
use crate::{analysis, apt, diagnose, exports, guest, lint, live};

const HOST_PACKAGES: &str =
    "sqlite3 bpftrace python3 jq systemd mount util-linux busybox-static podman runc debuginfod";
const LOWEST_PRIORITY: i32 = 19;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Stage {
    Lint,
    Unit,
    /// The kernel suite on this machine
    Host,
    Analysis,
    Exports,
    Live,
    #[value(name = "6.1")]
    Guest61,
    #[value(name = "6.12")]
    Guest612,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Run only these stages
    #[arg(long, value_enum, value_delimiter = ',')]
    only: Vec<Stage>,
    /// Run only the kernel suite's tests whose names hold one of these
    filters: Vec<String>,
}

impl Stage {
    /// Installs what it needs.
    fn prepare(self) -> Result<()> {
        match self {
            Self::Lint => lint::prepare(),
            Self::Unit => Ok(()),
            Self::Host => {
                apt::install("the tests on real programs", &Vec::from_iter(HOST_PACKAGES.split(' ')))
            }
            Self::Analysis => analysis::prepare(),
            Self::Exports => exports::prepare(),
            Self::Live => live::prepare(),
            Self::Guest61 => guest::prepare("6.1").map(drop),
            Self::Guest612 => guest::prepare("6.12").map(drop),
        }
    }
}

/// Installing and the suites mostly wait, so the compiler runs beside them.
pub fn run(arguments: &Arguments) -> Result<()> {
    let (_turn, filters) = (take_turn()?, &arguments.filters);
    let stages = if arguments.only.is_empty() { Stage::value_variants() } else { &arguments.only };
    let has_failed = AtomicBool::new(false);
    let stage =
        |stage, work: &dyn Fn() -> Result<()>| match stages.contains(&stage) && !has_failed.load(Relaxed) {
            true => timed(&format!("{stage:?}"), work).inspect_err(|_| has_failed.store(true, Relaxed)),
            false => Ok(()),
        };
    let prepare = || timed("Installing", || stages.iter().try_for_each(|stage| stage.prepare()));
    if stages == [Stage::Lint] {
        return prepare().and_then(|()| lint::check_form()).and_then(|()| lint::check_code());
    }
    if stages.contains(&Stage::Lint) {
        lint::check_form()?;
    }
    apt::install("the C parts of the build", &["build-essential"])?;
    let (setting, ()) = beside(|| timed("Building", Setting::build), prepare)?;
    // No two suites run here at once: a probe looks for its library in every process.
    let suites = || {
        stage(Stage::Unit, &|| Command::new(setting.suite("unprivileged")?).envs(setting.variables()).run())?;
        stage(Stage::Host, &|| {
            setting
                .as_root("kernel", &[])?
                .args(["--skip", "guest::", "--skip", "systemd::"])
                .args(filters)
                .run()
        })?;
        stage(Stage::Analysis, &|| {
            analysis::test(&setting, filters).and_then(|()| diagnose::test(&setting.binary, filters))
        })?;
        stage(Stage::Exports, &|| exports::test(&setting, filters))?;
        stage(Stage::Guest612, &|| guest::run_suite("6.12", &setting, filters))?;
        stage(Stage::Live, &|| live::test(&setting, filters))
    };
    let checks = || {
        // On Linux this sets one thread's priority, which its commands inherit.
        rustix::process::setpriority_process(None, LOWEST_PRIORITY)?;
        stage(Stage::Lint, &lint::check_code)?;
        stage(Stage::Unit, &|| cargo("test --locked --workspace").run())
    };
    let others = || {
        // They get a thread of their own, since a priority cannot be raised again.
        beside(|| Ok(()), checks)?;
        stage(Stage::Guest61, &|| guest::run_suite("6.1", &setting, filters))
    };
    beside(suites, others).map(drop)
}

/// Runs the second on a thread of its own.
fn beside<A, B: Send>(
    first: impl FnOnce() -> Result<A>,
    second: impl FnOnce() -> Result<B> + Send,
) -> Result<(A, B)> {
    std::thread::scope(|scope| {
        let (second, first) = (scope.spawn(second), first());
        Ok((first?, second.join().expect("a stage does not panic")?))
    })
}

fn timed<T>(name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    let result = work().with_context(|| format!("{name} failed"));
    eprintln!(
        "{name} {} after {} s",
        if result.is_ok() { "is done" } else { "failed" },
        began.elapsed().as_secs()
    );
    result
}

/// Two runs in one checkout would replace each other's package and fixtures.
fn take_turn() -> Result<File> {
    std::fs::create_dir_all(target_dir())?;
    let lock = File::create(target_dir().join("test.lock"))?;
    if lock.try_lock().is_err() {
        eprintln!("waiting for another `cargo xtask test` in this checkout");
        lock.lock()?;
    }
    Ok(lock)
}
