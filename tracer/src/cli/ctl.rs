//! `tracer ctl`

use std::io::Write;

use anyhow::{Context, Result, bail};

use super::Usage;
use super::output::{print_fields, print_json, settings_fields, size, stdout};
use crate::daemon::client;
use crate::daemon::protocol::{Request, Status, Thread};
use crate::model::Mode;
use crate::spec::{MeterSpec, Pattern, ProbeSpec, SampleRule, units};
use crate::text::{counted, duration, escape, grouped, percent, say, some_of, warn};

#[derive(clap::Args)]
pub struct Arguments {
    /// Which collection, if several are running
    #[arg(long, global = true)]
    name: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the processes taking part, rates, loss and what is throttled
    Status,
    /// Show each thread's open calls and their ages
    Threads,
    /// Show or change the add and subtract lists
    #[command(subcommand)]
    Filter(Filter),
    /// Change what may be traced
    #[command(subcommand)]
    Probe(Probe),
    /// Record one call in N
    Sample {
        #[arg(value_name = "[PATTERN=][random:]N")]
        rule: SampleRule,
    },
    /// Set the overhead budget, or turn it `off`
    Overhead {
        #[arg(value_name = "PERCENT", value_parser = |text: &str| units::overhead(text).map(|_| text.to_owned()))]
        budget: String,
    },
    /// Show or change the metering chain; `tracer help meter` lists the strategies
    Meter {
        #[command(subcommand)]
        change: Option<Meter>,
    },
    /// Put a line of text in the trace
    Mark {
        #[arg(required = true)]
        text: Vec<String>,
    },
    /// Keep the recent history, and print where
    Snapshot,
    /// End the collection
    Stop,
}

#[derive(clap::Subcommand)]
enum Filter {
    /// Show both lists
    List,
    /// Add to the add list
    Add(OnePattern),
    /// Add to the subtract list
    Exclude(OnePattern),
    /// Take a pattern out of its list
    Remove {
        #[command(flatten)]
        pattern: OnePattern,
        /// Allow an empty add list, which traces everything
        #[arg(long)]
        all: bool,
    },
    /// Replace both lists at once
    Set {
        /// For the add list
        #[arg(long, value_name = "PATTERN")]
        filter: Vec<Pattern>,
        /// For the subtract list
        #[arg(long, value_name = "PATTERN")]
        exclude: Vec<Pattern>,
        /// Allow an empty add list, which traces everything
        #[arg(long)]
        all: bool,
    },
}

#[derive(clap::Args)]
struct OnePattern {
    /// COMPONENT[.PACKAGE[.FUNCTION]], each with globs
    pattern: Pattern,
    #[arg(hide = true)]
    strays: Vec<String>,
}

impl OnePattern {
    fn text(self) -> Result<String> {
        if !self.strays.is_empty() {
            bail!(Usage(format!(
                "one pattern is expected, and `{}` follows it\n  the shell may have expanded a `*`: quote the pattern",
                self.strays[0]
            )));
        }
        Ok(self.pattern.to_string())
    }
}

#[derive(clap::Subcommand)]
enum Probe {
    /// Probe more functions (needs root)
    Add { spec: ProbeSpec },
    /// Stop probing functions
    Remove { spec: ProbeSpec },
}

#[derive(clap::Subcommand)]
enum Meter {
    /// Show the chain, and the functions that it has disabled or labelled
    List,
    /// Replace the chain
    Set {
        #[arg(value_name = "STRATEGY", required = true)]
        chain: Vec<MeterSpec>,
    },
    /// Add a strategy at its end
    Add { strategy: MeterSpec },
    /// Take a strategy out
    Remove { strategy: String },
    /// Empty it
    Clear,
    /// Forget what it has learned, and arm the disabled functions again
    Reset,
    /// Set a flag of the strategy `dynamic`
    On(Flag),
    /// Likewise
    Off(Flag),
    /// Take a flag away
    Unset(Flag),
    /// Strategies alone mean `set`.
    #[command(external_subcommand)]
    Chain(Vec<String>),
}

#[derive(clap::Args)]
struct Flag {
    /// Only for functions that match
    pattern: Option<Pattern>,
    /// Only for this process
    #[arg(long, value_name = "N")]
    pid: Option<u32>,
    /// Only for this thread
    #[arg(long, value_name = "N")]
    tid: Option<u32>,
}

impl Meter {
    fn request(self) -> Result<Request> {
        let flag = |on, Flag { pattern, pid, tid }| Request::MeterFlag {
            on,
            pid,
            tid,
            pattern: pattern.map(|pattern| pattern.to_string()),
        };
        Ok(match self {
            Self::List => Request::Status,
            Self::Set { chain } => {
                Request::MeterSet { chain: chain.iter().map(MeterSpec::to_string).collect() }
            }
            Self::Chain(words) => {
                let chain =
                    words.iter().map(|word| word.parse()).collect::<Result<_>>().map_err(super::usage)?;
                return Self::Set { chain }.request();
            }
            Self::Add { strategy } => Request::MeterAdd { strategy: strategy.to_string() },
            Self::Remove { strategy } => Request::MeterRemove { strategy },
            Self::Clear => Request::MeterSet { chain: Vec::new() },
            Self::Reset => Request::MeterReset,
            Self::On(own) => flag(Some(true), own),
            Self::Off(own) => flag(Some(false), own),
            Self::Unset(own) => flag(None, own),
        })
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let wants_filters = matches!(arguments.command, Command::Filter(Filter::List));
    let wants_chain = matches!(arguments.command, Command::Meter { .. });
    let texts = |patterns: Vec<Pattern>| patterns.iter().map(Pattern::to_string).collect();
    let request = match arguments.command {
        Command::Status | Command::Filter(Filter::List) => Request::Status,
        Command::Threads => Request::Threads,
        Command::Filter(Filter::Add(pattern)) => Request::FilterAdd { pattern: pattern.text()? },
        Command::Filter(Filter::Exclude(pattern)) => Request::FilterExclude { pattern: pattern.text()? },
        Command::Filter(Filter::Remove { pattern, all }) => {
            Request::FilterRemove { pattern: pattern.text()?, all }
        }
        Command::Filter(Filter::Set { filter, exclude, all }) => {
            Request::FilterSet { filter: texts(filter), exclude: texts(exclude), all }
        }
        Command::Probe(Probe::Add { spec }) => Request::ProbeAdd { spec: from_here(&spec)? },
        Command::Probe(Probe::Remove { spec }) => Request::ProbeRemove { spec: from_here(&spec)? },
        Command::Sample { rule } => Request::Sample { rule: rule.to_string() },
        Command::Overhead { budget } => Request::Overhead { budget },
        Command::Meter { change } => change.unwrap_or(Meter::List).request()?,
        Command::Mark { text } => Request::Mark { text: text.join(" ") },
        Command::Snapshot => Request::Snapshot,
        Command::Stop => Request::Stop,
    };
    let reply = client::ask(arguments.name.as_deref(), &request)?;
    reply.warnings.iter().for_each(warn);
    match (&reply.status, &reply.threads, arguments.json) {
        (Some(status), _, _) if wants_filters => show_filters(status, arguments.json)?,
        (Some(status), _, _) if wants_chain => show_chain(status, arguments.json)?,
        (Some(status), _, true) => print_json(status)?,
        (_, _, true) => print_json(&reply)?,
        (Some(status), _, false) => show_status(status)?,
        (_, Some(threads), false) => show_threads(threads)?,
        _ if reply.message.is_empty() => {}
        _ => writeln!(std::io::stdout(), "{}", escape(&reply.message))?,
    }
    Ok(())
}

/// The daemon has a working directory of its own.
fn from_here(spec: &ProbeSpec) -> Result<String> {
    if !spec.object.contains('/') {
        return Ok(spec.to_string());
    }
    Ok(spec
        .with_object(&std::path::absolute(&spec.object).context("no working directory")?.to_string_lossy()))
}

fn show_filters(status: &Status, as_json: bool) -> std::io::Result<()> {
    let steering = &status.settings.steering;
    if as_json {
        return print_json(&serde_json::json!({ "filter": steering.filter, "exclude": steering.exclude }));
    }
    let lists = [("filter", &steering.filter), ("exclude", &steering.exclude)];
    let entries =
        lists.into_iter().flat_map(|(label, list)| list.iter().map(move |pattern| (label, pattern.clone())));
    print_fields(
        steering
            .filter
            .is_empty()
            .then(|| ("filter", "(none: every probed function)".to_owned()))
            .into_iter()
            .chain(entries),
    )
}

fn show_chain(status: &Status, as_json: bool) -> std::io::Result<()> {
    let chain = &status.settings.steering.meter;
    if as_json {
        return print_json(
            &serde_json::json!({ "meter": chain, "disabled": status.disabled, "hotspots": status.hotspots }),
        );
    }
    let none = ["(none: every call is recorded)".to_owned()];
    let lists = [
        ("meter", if chain.is_empty() { &none[..] } else { chain }),
        ("hotspot", &status.hotspots),
        ("disabled", &status.disabled),
    ];
    print_fields(
        lists.into_iter().flat_map(|(label, list)| list.iter().map(move |entry| (label, entry.clone()))),
    )
}

fn show_status(status: &Status) -> std::io::Result<()> {
    let progress = &status.progress;
    let processes: Vec<_> =
        progress.processes.iter().map(|process| format!("{} {}", process.pid, process.name)).collect();
    let throttled = status.throttled.iter().map(|function| match function.mode {
        Mode::Thinned => format!("{} (1 in {})", function.name, grouped(function.interval)),
        _ => format!("{} (disarmed)", function.name),
    });
    let head = [
        ("name", status.name.clone()),
        ("state", format!("{}, up {} (pid {})", status.state, super::ps::uptime(status), status.pid)),
        ("error", progress.write_error.clone().unwrap_or_default()),
        ("trace", format!("{}, {}", status.directory, size(progress.bytes))),
    ];
    let tail = [
        ("overhead", format!("{} so far", percent((status.overhead * 1000.0).round() / 1000.0))),
        ("armed", format!("{} of {}", grouped(status.armed), counted(status.probed, "function"))),
        (
            "events",
            format!(
                "{} recorded, {} a second; {} lost",
                grouped(progress.events),
                grouped(progress.events_per_second),
                grouped(progress.lost)
            ),
        ),
        ("processes", if processes.is_empty() { "none yet".to_owned() } else { some_of(&processes, 10) }),
        ("disabled", some_of(&status.disabled, 10)),
        ("throttled", some_of(&throttled.collect::<Vec<_>>(), 10)),
    ];
    print_fields(head.into_iter().chain(settings_fields(&status.settings)).chain(tail))
}

fn show_threads(threads: &[Thread]) -> std::io::Result<()> {
    if threads.is_empty() {
        say("no thread is inside a recorded call");
    }
    let mut out = stdout();
    for thread in threads {
        let fiber = thread.fiber.map(|fiber| format!(", fiber {fiber:#x}")).unwrap_or_default();
        writeln!(out, "thread {} ({}) of process {}{fiber}", thread.tid, escape(&thread.name), thread.pid)?;
        for (depth, call) in thread.calls.iter().enumerate() {
            let doubt = if call.disarmed { "  (throttled: it may have returned)" } else { "" };
            writeln!(
                out,
                "{:>10}  {}{}{doubt}",
                duration(call.age_ns),
                "  ".repeat(depth),
                escape(&call.name)
            )?;
        }
    }
    out.flush()
}
