//! `fatal-error`, and `new-error` for whole processes: tells the error that ended a run from those that it shrugged off.
//!
//! A program that gives up does little more. So an error weighs by its kind, by how few new files its process opened
//! afterwards, and by whether the process then wrote to its standard error.

use std::collections::HashMap;

use tracer_text::{counted, duration};
use tracer_trace::analyzer::{Finding, Place};

use super::Subject;
use super::inputs::key_of;
use super::ledger::{Ledger, Usage};
use super::names::{base_name, is_installed};
use super::process::{Failure, Process};
use crate::ending::Ending;
use crate::message::often;

const WEIGHT: u8 = 96;
/// Below this score an error explains nothing, and from this one it needs no second opinion.
const LEAST_SCORE: i64 = 22;
const CERTAIN_SCORE: i64 = 50;
/// A peer that has been silent for this long when its client gives up is to blame.
const SILENCE_NS: u64 = 200_000_000;
const MAX_SUSPECTS: usize = 64;
const SIGPIPE: i32 = 13;

pub struct Cause {
    pub finding: Finding,
    /// `make exits with status 2`
    pub outcome: String,
    pub is_certain: bool,
}

struct Candidate<'a> {
    score: i64,
    process: &'a Process,
    words: String,
    object: &'a str,
    place: Place,
    counterpart: Option<Place>,
    is_error: bool,
}

/// What the working run did, by the names that both runs share.
struct Working<'a> {
    objects: HashMap<String, &'a Usage>,
    failures: Vec<(String, &'a str)>,
}

impl<'a> Working<'a> {
    fn of(ledger: &'a Ledger) -> Self {
        let failures = ledger.processes.values().flat_map(|process| &process.failures);
        Self {
            objects: ledger.objects.iter().map(|(name, usage)| (key_of(ledger, name), usage)).collect(),
            failures: failures
                .map(|failure| (key_of(ledger, &failure.object), failure.code.as_str()))
                .collect(),
        }
    }
}

fn score(failure: &Failure, process: &Process, ledger: &Ledger) -> i64 {
    let until_complaint = (failure.complaint.unwrap_or(process.progress) - failure.progress) as i64;
    let afterwards = (process.progress - failure.progress) as i64 - until_complaint;
    let distance = if failure.gravity >= 50 { (2 * until_complaint).min(24) } else { 5 * until_complaint };
    let is_made_later =
        failure.is_absence() && ledger.objects.get(&failure.object).is_some_and(|usage| usage.is_changed);
    let has_read_on =
        failure.gravity < 50 && process.input.as_ref().is_some_and(|input| input.place > failure.last);
    let is_systems =
        failure.is_absence() && is_installed(&failure.object) && searched(failure, process).count() == 1;
    i64::from(failure.gravity) + 8 * i64::from(failure.complaint.is_some())
        - distance
        - afterwards.min(12)
        - 10 * i64::from(has_read_on)
        - 40 * i64::from(is_made_later)
        - 4 * i64::from(is_systems)
        + (searched(failure, process).count() as i64 - 1).min(4)
}

/// The places in which a missing file was looked for, in order.
fn searched<'a>(failure: &'a Failure, process: &'a Process) -> impl Iterator<Item = &'a Failure> {
    process.failures.iter().filter(|own| {
        own.is_absence() == failure.is_absence() && base_name(&own.object) == base_name(&failure.object)
    })
}

fn of_error<'a>(
    failure: &'a Failure,
    process: &'a Process,
    ledger: &Ledger,
    working: Option<&Working>,
) -> Option<Candidate<'a>> {
    let (key, mut score) = (key_of(ledger, &failure.object), score(failure, process, ledger));
    let usage = working.and_then(|working| working.objects.get(&key));
    let is_known =
        |working: &Working| working.failures.iter().any(|(own, code)| *own == key && *code == failure.code);
    if usage.is_some_and(|usage| usage.error.as_ref() == Some(&failure.code)) || working.is_some_and(is_known)
    {
        return None;
    }
    let success = usage.filter(|usage| usage.error.is_none() || !failure.is_absence());
    score += 35 * i64::from(success.is_some());
    // A search is best told by the first place that it tries.
    let (first, places) = (searched(failure, process).next()?, searched(failure, process).count());
    let mut words = match success {
        None if failure.is_absence() && places > 1 => {
            format!("{}, as in {}", first.words(), counted(places - 1, "other place"))
        }
        _ => failure.words(),
    };
    words.extend((failure.count > 2).then(|| format!(" {}", often(failure.count))));
    words.extend(success.map(|_| ", where the working run succeeds"));
    let (object, place, counterpart) = (&failure.object, failure.last, success.map(|usage| usage.place));
    Some(Candidate { score, process, words, object, place, counterpart, is_error: true })
}

/// Where no call fails, the last thing that it read, or waited for, is the likeliest cause.
fn without_error(process: &Process) -> impl Iterator<Item = Candidate<'_>> {
    let end_ns = process.end.map_or(0, |(_, place)| place.time_ns);
    let candidate = move |score, words, object, place| Candidate {
        score,
        process,
        words,
        object,
        place,
        counterpart: None,
        is_error: false,
    };
    let silence = process
        .awaited
        .iter()
        .filter(move |peer| end_ns.saturating_sub(peer.place.time_ns) >= SILENCE_NS)
        .map(move |peer| {
            let words =
                format!("{} gives no reply for {}", peer.object, duration(end_ns - peer.place.time_ns));
            candidate(62, words, peer.object.as_str(), peer.place)
        });
    let input = process.input.iter().map(move |input| {
        let words =
            format!("no system call explains the failure, and the last thing read is {}", input.object);
        candidate(
            30 - ((process.progress - input.progress) as i64).min(8),
            words,
            input.object.as_str(),
            input.place,
        )
    });
    silence.chain(input)
}

pub fn find(run: Subject, working: Option<Subject>) -> Option<Cause> {
    let ledger = &run.history.ledger;
    let root = ledger.root().filter(|root| root.has_failed())?;
    let (ending, end) = root.end?;
    let working = working.map(|working| Working::of(&working.history.ledger));
    let is_suspect = |process: &&Process| {
        process.has_failed()
            && process.end.is_some_and(|(ending, own)| {
                own.time_ns <= end.time_ns && (ending != Ending::Signal(SIGPIPE) || process.pid == root.pid)
            })
    };
    let mut suspects: Vec<&Process> = ledger.processes.values().filter(is_suspect).collect();
    suspects.sort_by_key(|process| std::cmp::Reverse(process.end.map(|(_, place)| place)));
    suspects.truncate(MAX_SUSPECTS);

    let candidates = suspects.iter().flat_map(|&process| {
        let ended_ns = process.end.map_or(0, |(_, place)| place.time_ns);
        // A run that goes on to start others has shrugged the failure off, and a parent mostly passes on its child's.
        let later = ledger.processes.values().filter(|other| other.start_ns > ended_ns).count() as i64;
        let is_messenger = suspects.iter().any(|child| {
            child.parent == Some(process.pid)
                && child.end.is_some_and(|(_, end)| {
                    end.time_ns >= process.input.as_ref().map_or(0, |input| input.place.time_ns)
                })
        });
        let discount = (4 * later).min(30) + 12 * i64::from(is_messenger);
        let errors = process
            .failures
            .iter()
            .filter_map(|failure| of_error(failure, process, ledger, working.as_ref()));
        errors
            .chain(without_error(process))
            .map(move |candidate| Candidate { score: candidate.score - discount, ..candidate })
    });
    let best = candidates.max_by_key(|candidate| (candidate.score, candidate.place));
    let mut outcome = format!("{} {}", root.name, ending.words());
    if let (Ending::Signal(_), Some(sender)) = (ending, root.sender.filter(|&sender| sender != root.pid)) {
        outcome += &format!(
            " from {}",
            ledger.processes.get(&sender).map_or(format!("process {sender}"), Process::who)
        );
    }
    // To be told to stop is no fault, unless something grave came first.
    let is_asked = matches!(ending, Ending::Signal(1 | 2 | 15));
    let Some(best) =
        best.filter(|best| best.score >= if is_asked { CERTAIN_SCORE + 10 } else { LEAST_SCORE })
    else {
        let finding =
            Finding::new("significant-event", 5, format!("{outcome}, and no system call explains why."))
                .at(end);
        return Some(Cause { finding, outcome, is_certain: false });
    };
    let effect = match best.process.end {
        Some((own, _)) if best.process.pid != root.pid => format!("it then {}, and {outcome}", own.words()),
        _ => format!("it then{}", &outcome[root.name.len()..]),
    };
    let pattern = if working.is_some() && best.is_error { "new-error" } else { "fatal-error" };
    let summary = format!("In {}, {}; {effect}.", best.process.who(), best.words);
    let finding = Finding {
        counterpart: best.counterpart,
        ..Finding::new(pattern, WEIGHT, summary).about(best.object).at(best.place)
    };
    Some(Cause { finding, outcome, is_certain: best.score >= CERTAIN_SCORE })
}

/// `exhaustion`: a resource has run out, which is news even if the program goes on.
pub fn exhaustion(run: Subject) -> Option<Finding> {
    const CODES: [&str; 6] = ["ENOSPC", "EDQUOT", "EFBIG", "EMFILE", "ENFILE", "EIO"];
    let all = run
        .history
        .ledger
        .processes
        .values()
        .flat_map(|process| process.failures.iter().map(move |failure| (process, failure)));
    let is_grave = |(_, failure): &(&Process, &Failure)| {
        CODES.contains(&failure.code.as_str()) && !failure.object.starts_with("/dev/")
    };
    let (process, failure) = all.filter(is_grave).min_by_key(|(_, failure)| failure.first)?;
    let summary = format!(
        "In {}, {} {}, and the program goes on.",
        process.who(),
        failure.words(),
        often(failure.count)
    );
    Some(Finding::new("exhaustion", 91, summary).about(&failure.object).at(failure.first))
}
