//! `tracer report`

use std::cmp::Reverse;
use std::ops::ControlFlow;

use anyhow::Result;

use super::output::{print_json, print_table};
use super::preview::Preview;
use super::reading::{Traces, View, read};
use crate::analyze::{Row, Statistics};
use crate::model::{Consumer, Event, Tally};
use crate::spec::Pattern;
use crate::text::{counted, duration, grouped, say};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Sort {
    Total,
    #[value(name = "self")]
    Own,
    Calls,
    P50,
    P99,
    Max,
    Name,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    traces: Traces,
    /// The column to sort by
    #[arg(long, value_enum, default_value = "total", ignore_case = true)]
    sort: Sort,
    /// Rank the places that matching functions are called from
    #[arg(long, value_name = "PATTERN", conflicts_with = "emit_def")]
    callers: Option<Pattern>,
    /// Print a definition file of the functions that metering has not disabled
    #[arg(long, conflicts_with = "json")]
    emit_def: bool,
    #[command(flatten)]
    view: View,
    #[command(flatten)]
    preview: Preview,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    if let Some(pattern) = &arguments.callers {
        return super::callers::run(&arguments.traces, &arguments.view, pattern);
    }
    let (mut statistics, mut lost, mut wrapped) = (Statistics::default(), 0u64, false);
    let is_by_thread = arguments.view.is_by_thread();
    for mut trace in arguments.traces.open()? {
        super::progress::show_progress(&mut trace, "reading");
        let (mut sieve, mut chain) = (arguments.view.sieve(), arguments.preview.chain()?);
        let summary = read(
            &mut trace,
            &mut chain.before(&mut |event: &Event| match *event {
                _ if !sieve.passes(event) => ControlFlow::Continue(()),
                // Only the recorded calls can be told by thread, so any sampling makes their number a lower bound.
                Event::Tally(time_ns, function, tally) if is_by_thread => {
                    let estimated = (tally.throttled || tally.interval > 1).then_some(0);
                    statistics.event(&Event::Tally(
                        time_ns,
                        function,
                        Tally { counted: 0, estimated, ..tally },
                    ))
                }
                _ => statistics.event(event),
            }),
        )?;
        chain.say_savings();
        statistics.end_trace(summary.complete);
        (lost, wrapped) = (lost.saturating_add(summary.lost), wrapped || summary.wrapped);
    }
    let mut rows = statistics.rows();
    rows.retain(|row| row.calls > 0 || row.timed > 0);
    rows.sort_by(|one, other| one.name.cmp(&other.name));
    rows.sort_by_key(|row| {
        Reverse(match arguments.sort {
            Sort::Total => (row.total_ns, row.calls),
            Sort::Own => (row.self_ns, row.calls),
            Sort::Calls => (row.calls, 0),
            Sort::P50 => (row.p50_ns, 0),
            Sort::P99 => (row.p99_ns, 0),
            Sort::Max => (row.max_ns, 0),
            Sort::Name => (0, 0),
        })
    });
    if arguments.emit_def {
        return super::emit::survivors(&rows);
    }
    if arguments.traces.json {
        return Ok(print_json(&serde_json::json!({ "functions": rows, "lost": lost }))?);
    }
    if rows.is_empty() {
        say("no calls here; `tracer info` shows what was probed, and in which processes");
    } else {
        print_table(
            &[">CALLS", ">RECORDED", ">TOTAL", ">SELF", ">P50", ">P99", ">MAX", "FUNCTION"],
            rows.iter().map(cells),
        )?;
    }
    let notes = [
        (rows.iter().any(|row| row.estimated), "~ an estimate: not every call could be counted".to_owned()),
        (
            rows.iter().any(|row| row.biased),
            "* throttled, metered, lossy or chosen by --when: the recorded calls are no fair sample"
                .to_owned(),
        ),
        (rows.iter().any(|row| row.recorded < row.calls), "times are of the recorded calls only".to_owned()),
        (
            wrapped,
            "the trace has wrapped: CALLS counts from the collection's start, the rest only what is kept"
                .to_owned(),
        ),
        (lost > 0, format!("{} lost; `tracer print` shows where", counted(lost, "event"))),
    ];
    notes.into_iter().filter(|(applies, _)| *applies).for_each(|(_, note)| say(note));
    Ok(())
}

fn cells(row: &Row) -> Vec<String> {
    let marked =
        |is_marked, mark, number| format!("{}{}", if is_marked { mark } else { "" }, grouped(number));
    let times = [row.total_ns, row.self_ns, row.p50_ns, row.p99_ns, row.max_ns]
        .map(|time_ns| if row.timed == 0 { "-".to_owned() } else { duration(time_ns) });
    let remarks = [
        row.errors.filter(|&errors| errors > 0).map(|errors| counted(errors, "error")),
        (row.unwound > 0).then(|| format!("{} unwound", grouped(row.unwound))),
        row.hotspot.then(|| "hotspot".to_owned()),
        row.disabled_by.as_ref().map(|strategy| format!("disabled by {strategy}")),
    ];
    let remarks = remarks.into_iter().flatten().collect::<Vec<_>>().join(", ");
    let name = if remarks.is_empty() { row.name.clone() } else { format!("{}  ({remarks})", row.name) };
    [marked(row.estimated, "~", row.calls), marked(row.biased, "*", row.recorded)]
        .into_iter()
        .chain(times)
        .chain([name])
        .collect()
}
