//! `tracer why`: a short recording of waits and samples, and what it shows.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, FromArgMatches};
use serde_json::{Value, json};
use tracer_analyze::threads::{ThreadState, WaitGraph, words};
use tracer_record::startup;
use tracer_text::{counted, escape, grouped, some_of, whole_percent};
use tracer_trace::analyzer::Finding;
use tracer_trace::model::{Event, Frame};
use tracer_trace::store::Trace;

use super::findings::show::Screen;
use super::json::threads;
use super::output::print_json;
use super::select::process_id;
use super::{record, usage};

const DURATION: &str = "500ms";
const SHOWN_FINDINGS: usize = 5;
const SHOWN_GROUPS: usize = 12;
const SHOWN_FRAMES: usize = 16;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("scope").required(true))]
pub struct Arguments {
    /// This process and its descendants
    #[arg(long, value_name = "N", group = "scope", value_parser = process_id)]
    pid: Option<u32>,
    /// Processes of this name
    #[arg(long, value_name = "NAME", group = "scope")]
    comm: Option<String>,
    /// This systemd unit
    #[arg(long, value_name = "NAME", group = "scope")]
    unit: Option<String>,
    /// This container
    #[arg(long, value_name = "NAME", group = "scope")]
    container: Option<String>,
    /// This cgroup and those below it
    #[arg(long, value_name = "PATH", group = "scope")]
    cgroup: Option<PathBuf>,
    /// Only the process of --pid, and not its descendants
    #[arg(long, requires = "pid")]
    no_children: bool,
    /// Also look here for separate debug files
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
    /// Keep the recording in this directory
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Show every thread, with its whole stack
    #[arg(short, long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    /// Those of the recording.
    fn recording(&self, output: PathBuf) -> Result<record::Arguments> {
        let texts = [("--pid", self.pid.map(|pid| pid.to_string())), ("--comm", self.comm.clone())];
        let texts =
            texts.into_iter().chain([("--unit", self.unit.clone()), ("--container", self.container.clone())]);
        let paths = [("--cgroup", self.cgroup.clone()), ("--output", Some(output))].into_iter();
        let paths =
            paths.chain(self.debug_dir.iter().map(|directory| ("--debug-dir", Some(directory.clone()))));
        let given = texts
            .map(|(name, text)| (name, text.map(OsString::from)))
            .chain(paths.map(|(name, path)| (name, path.map(OsString::from))));
        let words =
            given.filter_map(|(name, value)| Some(OsString::from_iter([name.into(), "=".into(), value?])));
        let name = format!("--name=why-{}", std::process::id());
        let fixed = ["why", "--system=waits,samples", "--duration", DURATION, &name].into_iter();
        let all = fixed.chain(self.no_children.then_some("--no-children")).map(OsString::from).chain(words);
        let matches = record::Arguments::augment_args(clap::Command::new("why")).try_get_matches_from(all)?;
        Ok(record::Arguments::from_arg_matches(&matches)?)
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let scratch = tempfile::Builder::new().prefix("tracer-why").tempdir()?;
    let output = arguments.output.clone().unwrap_or(scratch.path().join("trace"));
    let record::Arguments { select, settings } = arguments.recording(output.clone())?;
    let request = select.request().map_err(usage)?;
    let mut config = settings.config(&request, Vec::new(), Vec::new()).map_err(usage)?;
    // Nothing that it records is for the user to keep, and it is over too soon to need a budget.
    (config.is_inquiry, config.rules.overhead) = (true, None);
    config.invoker = config.invoker.filter(|_| arguments.output.is_some());
    // SAFETY: no thread has been started.
    let outcome = unsafe { startup::run(config, &request, None) }?;

    let mut graph = WaitGraph::describing();
    let mut see = |event: &Event| {
        graph.see(event);
        ControlFlow::Continue(())
    };
    let end_ns = Trace::open(&output)?.read(&mut see)?.end_ns;
    ensure!(
        graph.threads().next().is_some(),
        "nothing is running in that scope\n  find the process's id with `pgrep NAME`"
    );
    outcome.outsiders.into_iter().for_each(|(thread, wait)| graph.add(&thread, wait));
    let findings = graph.conclude(end_ns);
    let threads: Vec<&ThreadState> = graph.threads().collect();
    if arguments.json {
        let (findings, threads) =
            (findings.iter().map(finding_json), threads.iter().map(|state| thread_json(state)));
        return Ok(print_json(
            &json!({ "findings": findings.collect::<Vec<_>>(), "threads": threads.collect::<Vec<_>>() }),
        )?);
    }
    Ok(show(&findings, &threads, arguments.all)?)
}

fn finding_json(finding: &Finding) -> Value {
    let place = finding.place.unwrap_or_default();
    json!({
        "pattern": finding.pattern, "summary": finding.summary, "anomaly": finding.is_anomaly(), "weight": finding.weight,
        "name": finding.name, "time_ns": place.time_ns, "pid": place.pid, "tid": place.tid,
    })
}

fn thread_json(state: &ThreadState) -> Value {
    let mut object =
        state.wait.as_ref().map_or_else(|| threads::thread(&state.thread, state.stack()), threads::waiter);
    object["state"] = json!(match &state.wait {
        Some(wait) if wait.is_stopped() => "stopped",
        Some(_) => "blocked",
        None => "running",
    });
    object["running_share"] = json!((state.running_share() * 100.0).round() / 100.0);
    object
}

fn show(findings: &[Finding], threads: &[&ThreadState], shows_all: bool) -> io::Result<()> {
    let (mut screen, limit) =
        (Screen::new(tracer_analyze::view::Zone::Utc), |most| if shows_all { usize::MAX } else { most });
    for (place, finding) in findings.iter().take(limit(SHOWN_FINDINGS)).enumerate() {
        screen.finding(&format!("{}. ", place + 1), finding)?;
    }
    let groups = group(findings, threads);
    for group in groups.iter().take(limit(SHOWN_GROUPS)) {
        writeln!(screen.out)?;
        screen.heading(&heading(group))?;
        let (stack, most) = (group[0].stack(), limit(SHOWN_FRAMES));
        for frame in stack.frames().take(most) {
            let inlined = if frame.is_inlined { ", inlined" } else { "" };
            let text = if frame.symbol == Frame::UNNAMED {
                frame.place.to_owned()
            } else {
                format!("{}  ({}{inlined})", frame.symbol, frame.place)
            };
            writeln!(screen.out, "    {}", escape(&text))?;
        }
        match stack.frames().count().saturating_sub(most) {
            0 if stack.is_stack_cut() => writeln!(screen.out, "    ...")?,
            0 => {}
            more => writeln!(screen.out, "    ... {}", counted(more, "more frame"))?,
        }
    }
    let hidden: usize = groups.iter().skip(limit(SHOWN_GROUPS)).map(Vec::len).sum();
    if hidden > 0 {
        writeln!(screen.out, "\n--all shows {}.", counted(hidden, "more thread"))?;
    }
    screen.out.flush()
}

/// Threads that wait for the same thing in the same place. Those that findings name come first, then those that run.
fn group<'a>(findings: &[Finding], threads: &[&'a ThreadState]) -> Vec<Vec<&'a ThreadState>> {
    let mut groups: BTreeMap<_, Vec<&ThreadState>> = BTreeMap::new();
    for &state in threads {
        // Each idle worker may have a futex or a socket of its own.
        let held = state
            .wait
            .as_ref()
            .map(|wait| (wait.reason, wait.held_by.first().map(|holder| (holder.tid, &wait.object))));
        groups.entry((held, state.stack().0)).or_default().push(state);
    }
    let rank = |state: &&ThreadState| {
        let name = words::who(&state.thread);
        let place = |finding: &Finding| finding.summary.to_lowercase().find(&name.to_lowercase());
        findings
            .iter()
            .enumerate()
            .find_map(|(index, finding)| Some((index, place(finding)?)))
            .unwrap_or((usize::MAX, 0))
    };
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_cached_key(|group| {
        (group.iter().map(rank).min(), group[0].wait.is_some(), group.len(), group[0].thread.tid)
    });
    groups
}

fn heading(group: &[&ThreadState]) -> String {
    let first = group[0];
    let (who, ending) = match group.len() {
        1 => (words::who(&first.thread), "s"),
        count => {
            let names: Vec<String> =
                group.iter().map(|state| format!("{} {}", state.thread.tid, state.thread.comm)).collect();
            (format!("{} threads ({})", grouped(count), some_of(&names, 3)), "")
        }
    };
    let Some(wait) = &first.wait else { return format!("{who} run{ending}") };
    let is_alike = group.iter().all(|state| state.wait.as_ref().is_some_and(|own| own.object == wait.object));
    let holder =
        wait.held_by.first().map(|holder| format!(", held up by {}", words::who(holder))).unwrap_or_default();
    let busy = match first.running_share() {
        share if share >= 0.05 => {
            format!("; running {} of the time", whole_percent(share))
        }
        _ => String::new(),
    };
    format!(
        "{who} wait{ending} {}{}{holder}{busy}",
        words::what(wait),
        if is_alike { "" } else { " and the like" }
    )
}
