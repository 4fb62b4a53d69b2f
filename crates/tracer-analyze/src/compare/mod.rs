//! Compares a failing run with a working one.

mod components;
mod errors;
mod latency;
mod profile;
mod sequence;

use std::collections::HashSet;
use std::rc::Rc;

pub use profile::Profile;
use tracer_text::counted;
use tracer_trace::analyzer::{Finding, rank};
use tracer_trace::coverage::{Coverage, selects_alike};

use crate::causes;
use crate::patterns::{Suite, Thresholds};

/// The ids of the patterns that only `diff` can report.
pub const IDS: [&str; 11] = [
    "critical-path",
    "different-input",
    "bifurcation-point",
    "new-error",
    "false-positive-error",
    "error-distribution",
    "guest-component",
    "missing-component",
    "missing-message",
    "defamiliarizing-effect",
    "latency-shift",
];
/// The least weight of an `exception` that is a crash, and no throw.
const FATAL: u8 = 90;

/// One of the two runs, once it has been read.
pub struct Run {
    pub coverage: Coverage,
    pub profile: Profile,
    /// What the analyzers of one trace found.
    pub findings: Vec<Finding>,
    pub suite: Suite,
}

/// What `diff` has to say.
pub struct Comparison {
    pub findings: Vec<Finding>,
    /// What could not be compared, and why.
    pub remarks: Vec<String>,
    /// There was anything to compare.
    pub is_possible: bool,
}

/// Whether a function that one run does not know can be taken to have been probed there.
fn probe_alike(good: &Coverage, bad: &Coverage) -> bool {
    selects_alike(&good.settings, &bad.settings) && !good.is_reselected && !bad.is_reselected
}

/// Empty profiles for the two runs.
pub fn profiles(good: &Coverage, bad: &Coverage) -> [Profile; 2] {
    let (good, bad) = (good.clone(), bad.clone());
    let is_comparable = Rc::new(move |name: &str| {
        let is_probed = probe_alike(&good, &bad) || (good.called.contains(name) && bad.called.contains(name));
        is_probed
            && good.is_whole_name(name)
            && bad.is_whole_name(name)
            && !good.is_reselected
            && !bad.is_reselected
    });
    [Profile::new(is_comparable.clone()), Profile::new(is_comparable)]
}

struct Pair<'a> {
    good: &'a Run,
    bad: &'a Run,
    probe_alike: bool,
}

impl Run {
    /// Whether the trace has no holes, so that a call of a fully recorded function that it lacks did not happen.
    fn is_unbroken(&self) -> bool {
        !self.coverage.has_any_gap() && !self.coverage.is_cut_off() && self.profile.has_all_steps()
    }

    fn ending(&self) -> Option<String> {
        self.profile.ending.map(|(ending, _)| ending.words())
    }
}

impl Pair<'_> {
    /// Whether one of the runs certainly made no call of the function.
    fn never_calls(&self, run: &Run, name: &str) -> bool {
        let (coverage, is_counted) = (&run.coverage, run.coverage.called.contains(name));
        // Under sampling, only the count at a clean stop can tell.
        let is_exact = !is_counted || coverage.is_whole_name(name);
        self.probe_alike && run.is_unbroken() && run.profile.named(name).is_none() && is_exact
    }

    /// Whether something lasts through much of the failing run. A gap in the working trace may hide a phase, such
    /// as the start; not what goes on and on.
    fn goes_on(&self, first_ns: u64, last_ns: u64) -> bool {
        last_ns.saturating_sub(first_ns) > self.bad.coverage.length_ns() / 4
    }

    /// Whether the working trace would give the finding too, if its run had done the same.
    fn would_show(&self, finding: &Finding) -> bool {
        let (coverage, is_unbroken) = (&self.good.coverage, self.good.is_unbroken());
        let is_whole = finding.name.as_ref().is_none_or(|name| coverage.is_whole_name(name));
        match finding.pattern {
            "periodic-error" => is_whole,
            "message-change" => is_whole && is_unbroken,
            "no-activity" | "trace-acceleration" => is_unbroken && !coverage.has_partial(),
            _ => true,
        }
    }

    /// What is odd in the failing run alone.
    fn own_findings(&self) -> Vec<Finding> {
        let is_shared = |finding: &Finding| {
            let is_same = |other: &Finding| {
                (other.pattern, &other.name) == (finding.pattern, &finding.name)
                    && (other.is_anomaly() || !finding.is_anomaly())
                    && (other.weight >= FATAL || finding.weight < FATAL)
            };
            self.good.findings.iter().any(is_same)
        };
        let has_hung = self.good.profile.ending.is_some() && self.good.ending() != self.bad.ending();
        let own = |finding: &Finding| match finding.pattern {
            // A wait that the working run came out of is not idleness.
            "incomplete-history" if has_hung => {
                Some(Finding { weight: finding.weight.max(74), ..finding.clone() })
            }
            // Throws and endings are compared by themselves.
            "exception" | "significant-event" if finding.weight < FATAL => None,
            _ if !finding.is_anomaly() => None,
            _ if self.would_show(finding) => Some(finding.clone()),
            _ => Some(undecided(finding.clone())),
        };
        self.bad.findings.iter().filter(|finding| !is_shared(finding)).filter_map(own).collect()
    }

    fn different_ending(&self) -> Option<Finding> {
        let (good, bad) = self.good.ending().zip(self.bad.ending()).filter(|(good, bad)| good != bad)?;
        let summary = format!("The failing run {bad}; the working run {good}.");
        Some(Finding::new("significant-event", Finding::ANOMALY, summary).at(self.bad.profile.ending?.1))
    }

    /// Why the two cannot be compared at all.
    fn obstacle(&self) -> Option<String> {
        let (good, bad) = (&self.good.profile.activities, &self.bad.profile.activities);
        let advice = "`tracer info` shows what each one probed";
        let empty = match (good.is_empty(), bad.is_empty()) {
            (true, true) => "Neither trace has",
            (true, false) => "The working trace does not have",
            (false, true) => "The failing trace does not have",
            _ if bad.iter().any(|activity| self.good.profile.named(&activity.name).is_some()) => return None,
            _ => {
                let [good, bad] = [good, bad]
                    .map(|all| format!("{}, such as {}", counted(all.len(), "function"), all[0].name));
                return Some(format!(
                    "The traces have nothing in common: one has {good}; the other has {bad}. Record both with the same probes; {advice}."
                ));
            }
        };
        Some(format!("{empty} any calls, so there is nothing to compare; {advice}."))
    }

    fn remarks(&self) -> Vec<String> {
        let (good, bad) = (&self.good.coverage, &self.bad.coverage);
        let partial: HashSet<_> = good.partial.union(&bad.partial).collect();
        let broken = |run: &Run, which: &str| {
            (!run.is_unbroken()).then(|| format!("The {which} trace has gaps or no clean end, so that something is absent from it proves little."))
        };
        let selection = if good.is_reselected || bad.is_reselected {
            Some(
                "Probes or filters changed on the way, so the order of calls is not compared; --good-range and --bad-range can leave the change out.",
            )
        } else {
            (!self.probe_alike).then_some("The traces have different probes or filters, so only functions that both called are compared.")
        };
        let sampling = if good.is_all_partial || bad.is_all_partial {
            Some("Metering chose the calls, so their order and times are not compared.".to_owned())
        } else {
            (!partial.is_empty()).then(|| {
                format!(
                    "Left out, as sampled, throttled or filtered: {}.",
                    counted(partial.len(), "function")
                )
            })
        };
        [selection.map(str::to_owned), sampling, broken(self.good, "working"), broken(self.bad, "failing")]
            .into_iter()
            .flatten()
            .collect()
    }
}

/// Lowers the finding to a note, which is shown but is no anomaly.
fn undecided(finding: Finding) -> Finding {
    let summary = format!("{} The working trace cannot tell whether that is new.", finding.summary);
    Finding { pattern: "significant-event", weight: 23, summary, is_throw: false, ..finding }
}

pub fn compare(good: &Run, bad: &Run, thresholds: Thresholds) -> Comparison {
    let pair = Pair { good, bad, probe_alike: probe_alike(&good.coverage, &bad.coverage) };
    let (wholes, obstacle) =
        (good.suite.subject(&good.coverage).zip(bad.suite.subject(&bad.coverage)), pair.obstacle());
    if let (None, Some(obstacle)) = (wholes, &obstacle) {
        return Comparison { findings: Vec::new(), remarks: vec![obstacle.clone()], is_possible: false };
    }
    let mut findings = errors::findings(&pair);
    findings.extend(pair.own_findings());
    findings.extend(pair.different_ending());
    if obstacle.is_none() {
        findings.extend(sequence::findings(&pair, &findings));
        findings.extend(components::findings(&pair, &findings));
        findings.extend(latency::findings(&pair, thresholds));
    }
    if let Some((good, bad)) = wholes {
        causes::contrast(good, bad, thresholds.factor, &mut findings);
    }
    findings.sort_by(|one, other| (rank(one), &one.summary).cmp(&(rank(other), &other.summary)));
    let is_known = |name| good.profile.named(name).is_some() && good.coverage.is_whole_name(name);
    let is_possible = wholes.is_some()
        || (!good.coverage.is_reselected
            && bad.profile.activities.iter().any(|activity| is_known(&activity.name)));
    let obstacle = "The working trace has no function's calls in full, so it cannot show what is new. \
                    Record it with fixed probes and no sampling or metering, or --keep the functions that matter.";
    let remarks = (!is_possible).then(|| obstacle.to_owned()).into_iter().chain(pair.remarks()).collect();
    Comparison { findings, remarks, is_possible }
}
