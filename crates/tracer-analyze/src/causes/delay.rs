//! `critical-path`: the step of the critical path that has grown the most.

use tracer_text::{duration, grouped, whole_percent};
use tracer_trace::analyzer::Finding;
use tracer_trace::model::Reason;

use super::Subject;
use super::inputs::key_of;
use super::ledger::Kind;
use super::path::Step;
use crate::message::often;

/// A run is slow from this many times its usual length, and this much more. Time in the run queue does not count
/// unless it is far beyond that, since a busy machine adds it to any run.
const FACTOR: f64 = 2.5;
const LEAST_NS: u64 = 400_000_000;
const QUEUE_FACTOR: u64 = 4;

pub struct Delay {
    pub finding: Finding,
    /// The time went to work or to sleep, for which a different input may be the reason.
    pub may_have_input: bool,
}

pub fn find(good: Subject, bad: Subject, factor: Option<f64>) -> Option<Delay> {
    let launched = |run: Subject| run.history.ledger.root().is_some_and(|root| root.is_launched);
    if good.history.ledger.ending().is_none() || !launched(good) || !launched(bad) {
        return None;
    }
    let [before, after] =
        [good, bad].map(|run| run.history.paths.account(&run.history.ledger, run.coverage.end_ns()));
    let sum = |account: &[(&Step, _, u64)], wanted: &dyn Fn(&Step) -> bool| {
        account.iter().filter(|(step, ..)| wanted(step)).fold(0, |sum: u64, own| sum.saturating_add(own.2))
    };
    let is_queued = |step: &Step| step.reason == Some(Reason::RunQueue);
    let [good_ns, bad_ns, good_own_ns, bad_own_ns] = [
        sum(&before, &|_| true),
        sum(&after, &|_| true),
        sum(&before, &|step| !is_queued(step)),
        sum(&after, &|step| !is_queued(step)),
    ];
    let limit = |usual_ns: u64| {
        ((usual_ns as f64 * factor.unwrap_or(FACTOR)) as u64).max(usual_ns.saturating_add(LEAST_NS))
    };
    let is_own = bad_own_ns >= limit(good_own_ns) && bad_ns > good_ns;
    if !is_own && bad_ns < limit(good_ns).max(good_ns.saturating_mul(2 * QUEUE_FACTOR)).max(2 * LEAST_NS) {
        return None;
    }
    let growth = after.iter().filter(|(step, ..)| !is_own || !is_queued(step));
    let growth = growth.map(|&(step, example, time_ns)| {
        (time_ns.saturating_sub(sum(&before, &|own| own == step)), step, example)
    });
    let (added_ns, step, example) = growth.max_by_key(|(added_ns, ..)| *added_ns)?;

    let ledger = &bad.history.ledger;
    let starter = ledger.processes.get(&example.place.pid).and_then(|process| ledger.starter_of(process));
    let starter = starter.map(|starter| format!(" (started by {})", starter.name)).unwrap_or_default();
    let delay_ns = if is_own { bad_own_ns - good_own_ns } else { bad_ns - good_ns };
    let share = whole_percent(added_ns as f64 / delay_ns as f64);
    let doing = if step.reason.is_some() { example.words.clone() } else { work(good, bad, &step.actor) };
    let length = if ledger.ending().is_some() { "takes" } else { "has not ended after" };
    let summary = format!(
        "The run {length} {} against {}, and {share} of the delay is {}{starter} {doing}.",
        duration(bad_ns),
        duration(good_ns),
        step.actor
    );
    let name = if step.object.is_empty() { &step.actor } else { &step.object };
    let finding = Finding::new("critical-path", 92, summary).about(name).at(example.place);
    Some(Delay { finding, may_have_input: step.reason.is_none() || step.reason == Some(Reason::Sleep) })
}

/// What a program does more of than in the working run.
fn work(good: Subject, bad: Subject, actor: &str) -> String {
    let [before, after] = [good, bad].map(|run| run.history.ledger.starts.get(actor).copied().unwrap_or(0));
    if after >= 4 * before.max(1) {
        return format!("being run {} against {}", often(after), grouped(before));
    }
    let [before, after] = [good, bad].map(|run| run.history.paths.work.get(actor));
    let sampled = after.iter().flat_map(|work| &work.sampled_ns).map(|(name, time_ns)| {
        (
            time_ns.saturating_sub(before.and_then(|work| work.sampled_ns.get(name).copied()).unwrap_or(0)),
            name,
        )
    });
    let calls = after.iter().flat_map(|work| &work.calls).map(|(name, &(count, time_ns))| {
        let (usual, usual_ns) = before.and_then(|work| work.calls.get(name).copied()).unwrap_or_default();
        (time_ns.saturating_sub(usual_ns), name, count, usual)
    });
    match (sampled.max(), calls.max()) {
        (sampled, Some((call_ns, call, count, usual)))
            if sampled.is_none_or(|(sampled_ns, name)| {
                2 * call_ns > sampled_ns || name.starts_with("[kernel]")
            }) && count > 2 * usual =>
        {
            format!(
                "making {} calls of {call} against {}{}",
                grouped(count),
                grouped(usual),
                busiest(good, bad, actor, count)
            )
        }
        (Some((_, function)), _) => {
            format!("computing, most of all in {}", function.trim_start_matches("? in "))
        }
        _ => "computing".to_owned(),
    }
}

/// The file or peer that takes most of the added calls, if one does.
fn busiest(good: Subject, bad: Subject, actor: &str, calls: u64) -> String {
    let (good, bad) = (&good.history.ledger, &bad.history.ledger);
    let Some((name, usage)) = bad
        .objects
        .iter()
        .filter(|(_, usage)| usage.actor == actor && usage.kind != Kind::Program)
        .max_by_key(|(name, usage)| (usage.calls, *name))
    else {
        return String::new();
    };
    let key = key_of(bad, name);
    let usual: u64 =
        good.objects.iter().filter(|(own, _)| key_of(good, own) == key).map(|(_, usage)| usage.calls).sum();
    if 2 * usage.calls.saturating_sub(usual) >= calls { format!(", mostly on {name}") } else { String::new() }
}
