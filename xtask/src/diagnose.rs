//! `cargo xtask diagnose`: records faults in real programs, and counts how often the first finding names the cause.

mod case;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::case::{Case, Class, LIMIT};
use crate::apt;
use crate::build::build_binary;
use crate::shell::{Run, as_root, is_root, target_dir};

/// The rules were written with the first two in view. The last was written apart, and scored afterwards.
const PARTS: [&str; 3] = ["known", "healthy", "unseen"];
const RUNS: [&str; 3] = ["good", "bad", "again"];

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Step {
    /// Run the cases untraced, to see that each has its fault
    Check,
    /// Record them, and score
    Record,
    /// Score the recordings that are there
    Score,
    /// Measure the difference between two runs of `strace -f`
    Strace,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Only the cases whose names hold one of these
    names: Vec<String>,
    #[arg(long, value_parser = PARTS, value_delimiter = ',', default_values = PARTS)]
    parts: Vec<String>,
    #[arg(long, value_enum, default_value = "record")]
    step: Step,
    /// How many cases run at once. With more than the machine has cores, it is a busy machine
    #[arg(long, default_value = "2")]
    jobs: usize,
    /// Only the cases that CI runs, and fail at any miss or false alarm
    #[arg(long)]
    quick: bool,
    /// Use this binary, and build none
    #[arg(long)]
    tracer: Option<PathBuf>,
}

pub fn test(tracer: &Path, filters: &[String]) -> Result<()> {
    Command::new(std::env::current_exe()?)
        .args(["diagnose", "--quick", "--parts=known,healthy", "--tracer"])
        .arg(tracer)
        .args(filters)
        .run()
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let is_wanted = |case: &Case| {
        (case.quick || !arguments.quick)
            && (arguments.names.is_empty() || arguments.names.iter().any(|name| case.name.contains(name)))
    };
    let load = |part: &String| Ok(case::load(part)?.into_iter().filter(is_wanted).collect());
    let parts: Vec<Vec<Case>> = arguments.parts.iter().map(load).collect::<Result<_>>()?;
    let packages = parts.iter().flatten().flat_map(|case| &case.packages).map(String::as_str);
    let tools = ["busybox-static", "util-linux", "strace", "diffutils"];
    apt::install("the programs of the corpus", &Vec::from_iter(BTreeSet::from_iter(packages.chain(tools))))?;
    let tracer = match &arguments.tracer {
        None if matches!(arguments.step, Step::Record | Step::Score) => build_binary()?,
        given => std::path::absolute(given.as_deref().unwrap_or("tracer".as_ref()))?,
    };
    if !is_root() {
        let mut again = as_root("env");
        again
            .arg(format!("CARGO_TARGET_DIR={}", target_dir().display()))
            .arg(std::env::current_exe()?)
            .args(std::env::args_os().skip(1));
        return again
            .args(arguments.tracer.is_none().then(|| format!("--tracer={}", tracer.display())))
            .run();
    }
    for (part, cases) in arguments.parts.iter().zip(&parts) {
        let each = |work: &(dyn Fn(&Case) -> Result<Score> + Sync)| for_each(cases, arguments.jobs, work);
        let score = match arguments.step {
            Step::Check => each(&check)?,
            Step::Record => each(&|case| record(case, &tracer).and_then(|()| score(case, &tracer)))?,
            Step::Score => each(&|case| score(case, &tracer))?,
            Step::Strace => each(&strace)?,
        };
        let programs = BTreeSet::from_iter(cases.iter().map(|case| &case.program)).len();
        println!("{part}: {} cases in {programs} programs{score}", cases.len());
        ensure!(
            !arguments.quick || score.is_perfect(),
            "a cause was missed, or a healthy run raised an alarm"
        );
    }
    Ok(())
}

#[derive(Default)]
struct Score {
    /// Each try: whether the cause was first.
    diff: Vec<bool>,
    analyze: Vec<bool>,
    /// Each healthy pair and healthy run: whether it raised an alarm.
    alarms: Vec<bool>,
    strace_lines: Vec<usize>,
}

impl Score {
    fn is_perfect(&self) -> bool {
        !self.diff.contains(&false) && !self.analyze.contains(&false) && !self.alarms.contains(&true)
    }
}

impl std::fmt::Display for Score {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        for (what, tries) in [
            ("diff has the cause first in", &self.diff),
            ("analyze in", &self.analyze),
            ("alarms in", &self.alarms),
        ] {
            if !tries.is_empty() {
                write!(out, "; {what} {} of {}", tries.iter().filter(|is_so| **is_so).count(), tries.len())?;
            }
        }
        let mut lines = self.strace_lines.clone();
        lines.sort_unstable();
        let (Some(least), Some(most)) = (lines.first(), lines.last()) else { return Ok(()) };
        write!(
            out,
            "; strace's runs differ in a median of {} lines ({least} to {most})",
            lines[lines.len() / 2]
        )
    }
}

fn for_each(cases: &[Case], jobs: usize, work: &(dyn Fn(&Case) -> Result<Score> + Sync)) -> Result<Score> {
    let (queue, results) = (Mutex::new(cases.iter()), Mutex::new(Vec::new()));
    let next = || queue.lock().expect("no worker panics").next();
    std::thread::scope(|scope| {
        for _ in 0..jobs {
            scope.spawn(|| {
                std::iter::from_fn(next)
                    .map(work)
                    .for_each(|result| results.lock().expect("no worker panics").push(result))
            });
        }
    });
    let (mut sum, mut errors) = (Score::default(), Vec::new());
    for result in results.into_inner()? {
        let Score { diff, analyze, alarms, strace_lines } =
            result.map_err(|error| errors.push(format!("{error:#}"))).unwrap_or_default();
        sum.diff.extend(diff);
        sum.analyze.extend(analyze);
        sum.alarms.extend(alarms);
        sum.strace_lines.extend(strace_lines);
    }
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(sum)
}

fn directory(case: &Case, run: &str) -> PathBuf {
    target_dir().join("diagnose").join(&case.name).join(run)
}

fn check(case: &Case) -> Result<Score> {
    let run = |is_bad: bool| {
        case.run(
            is_bad,
            &[],
            |_| true,
            &directory(case, if is_bad { "untraced-bad" } else { "untraced-good" }),
        )
    };
    case.check(&run(false)?, &run(true)?, true).map(|()| Score::default())
}

fn record(case: &Case, tracer: &Path) -> Result<()> {
    let run = |name: &str| {
        let (results, limit) = (directory(case, name), format!("{}s", LIMIT.as_secs()));
        let [tracer, trace] = [tracer, &results.join("trace")].map(|path| path.display().to_string());
        let tool = [&tracer, "-o", &trace, "--duration", &limit, "--"];
        case.run(name == "bad", &tool, |log| log.contains("runs on untraced"), &results)
    };
    let good = run(RUNS[0])?;
    let bad = if case.class == Class::Healthy { None } else { run(RUNS[1])? };
    case.check(&good, &bad, false)?;
    case.check(&run(RUNS[2])?, &bad, false)
}

fn score(case: &Case, tracer: &Path) -> Result<Score> {
    let alarm = |verb: &str, runs: &[&str]| -> Result<Option<String>> {
        let traces = runs.iter().map(|run| directory(case, run).join("trace"));
        let verdict: Value =
            serde_json::from_str(&Command::new(tracer).args([verb, "--json"]).args(traces).text()?)?;
        let first = &verdict["findings"][0];
        Ok(first["summary"].as_str().filter(|_| first["anomaly"] == true).map(str::to_owned))
    };
    let (mut score, mut lines) = (Score::default(), String::new());
    let tries = [("diff", &RUNS[..2], &mut score.diff), ("analyze", &RUNS[1..2], &mut score.analyze)];
    let count = match case.class {
        Class::Healthy => 0,
        Class::Slow | Class::Wrong => 1,
        Class::Fails | Class::Hangs => 2,
    };
    for (verb, runs, hits) in tries.into_iter().take(count) {
        let summary = alarm(verb, runs)?.unwrap_or_default();
        hits.push(case.is_named_by(&summary));
        lines += &match case.is_named_by(&summary) {
            true => format!("ok     {} {verb}: {summary}\n", case.name),
            false => format!("MISSED {} {verb}: {summary}\n       the cause: {}\n", case.name, case.cause),
        };
    }
    for (verb, runs) in [("diff", &["good", "again"][..]), ("analyze", &["again"])] {
        let summary = alarm(verb, runs)?;
        score.alarms.push(summary.is_some());
        lines.extend(summary.map(|summary| format!("ALARM  {} {verb}: {summary}\n", case.name)));
    }
    print!("{lines}");
    Ok(score)
}

/// Numbers of three digits or more are masked first, so that ids and addresses make no difference.
fn strace(case: &Case) -> Result<Score> {
    if case.class == Class::Healthy {
        return Ok(Score::default());
    }
    for run in ["strace-good", "strace-bad"] {
        let results = directory(case, run);
        let calls = results.join("calls").display().to_string();
        case.run(run == "strace-bad", &["/usr/bin/strace", "-f", "-o", &calls], |_| true, &results)?;
    }
    let script = r#"mask() { sed -E 's/^[0-9]+ +//; s/0x[0-9a-f]+|[0-9]{3,}/N/g' "$1/calls"; }
        diff --speed-large-files <(mask strace-good) <(mask strace-bad) | grep -c '^[<>]' || true"#;
    let lines = Command::new("bash")
        .args(["-c", script])
        .env("LC_ALL", "C")
        .current_dir(directory(case, ""))
        .text()?;
    Ok(Score { strace_lines: vec![lines.parse().context("diff gave no count")?], ..Score::default() })
}
