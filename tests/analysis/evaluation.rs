//! The evaluation: `diff` on planted faults, and on healthy runs however they were recorded.
//! The faults and their causes are model-labelled. `--nocapture` shows each cause's rank.

use super::*;

/// Each fault, the function or module that is its cause, and a pattern that must name that cause.
const FAULTS: [(&str, &str, &str); 16] = [
    ("deadlock", "locks._.lock", "incomplete-history"),
    ("missing-file", "fs._.open_file", "new-error"),
    ("periodic-failure", "db._.ping", "periodic-error"),
    ("preloaded-library", "libguest.so", "guest-component"),
    ("skipped-step", "auth._.check", "missing-message"),
    ("slow-dependency", "db._.query", "latency-shift"),
    ("retry-storm", "net._.send", "error-distribution"),
    ("crash", "net._.parse", "exception"),
    ("exception", "order._.price", "new-error"),
    ("disk-full", "db._.commit", "new-error"),
    ("skipped-setup", "auth._.load_keys", "missing-message"),
    ("missing-thread", "app._.tidy", "missing-message"),
    ("stall", "db._.query", "discontinuity"),
    ("missing-plugin", "libtax.so", "missing-component"),
    ("dropped-index", "db._.scan", "bifurcation-point"),
    ("debug-left-on", "debug._.dump", "defamiliarizing-effect"),
];

/// A busy machine can truly stall a run. The program measures that itself, and only then are these findings true.
const TIMING: [&str; 4] = ["discontinuity", "latency-shift", "trace-acceleration", "no-activity"];
const STALL_MS: u64 = 100;

/// Records a healthy run, and returns whether it was stalled.
fn healthy(sandbox: &Sandbox, trace: &str, options: &str, words: &str) -> bool {
    is_stalled(
        &record(sandbox, trace, &format!("{STORE} {options}"), &format!("./store {words}")).succeeded(),
    )
}

fn is_stalled(finished: &Finished) -> bool {
    finished.stdout.trim().parse().is_ok_and(|ms: u64| ms >= STALL_MS)
}

fn is_about_timing(finding: &Value) -> bool {
    TIMING.iter().any(|pattern| finding["pattern"] == *pattern)
}

#[track_caller]
fn assert_nothing_false(sandbox: &Sandbox, arguments: &str, was_stalled: bool) -> Findings {
    let findings = Findings::of(sandbox, arguments);
    let is_true = |finding: &Value| was_stalled && is_about_timing(finding);
    assert!(findings.anomalies().all(is_true), "{arguments}:\n{findings}");
    ["bifurcation-point", "new-error", "incomplete-history"]
        .iter()
        .for_each(|pattern| findings.lacks(pattern));
    findings
}

#[test]
fn the_cause_of_each_planted_fault_is_in_the_top_three() {
    let good = store();
    wait_until("a healthy run is not stalled", || !healthy(&good, "good", "", "none"));
    for (fault, cause, pattern) in FAULTS {
        let sandbox = store();
        let options = if fault == "preloaded-library" { "--env LD_PRELOAD=./libguest.so" } else { "" };
        for (_, file) in [("missing-file", "prices.txt"), ("missing-plugin", "libtax.so")]
            .iter()
            .filter(|(own, _)| *own == fault)
        {
            std::fs::remove_file(sandbox.path(file)).unwrap();
        }
        let stalled =
            is_stalled(&record(&sandbox, "bad", &format!("{STORE} {options}"), &format!("./store {fault}")));
        let findings = Findings::of(&sandbox, &format!("diff {} bad", good.path("good").display()));
        let counts = |finding: &&Value| finding["name"] == cause || !(stalled && is_about_timing(finding));
        let rank = findings
            .anomalies()
            .filter(counts)
            .position(|finding| finding["name"] == cause)
            .map(|index| index + 1);
        println!("{fault}: rank {rank:?}");
        assert!(rank.is_some_and(|rank| rank <= 3), "{fault}:\n{findings}");
        assert!(findings.all(pattern).iter().any(|finding| finding["name"] == cause), "{fault}:\n{findings}");
    }
}

#[test]
fn twenty_pairs_of_healthy_runs_do_not_differ() {
    let sandbox = store();
    let stalls: Vec<bool> = (0..=20).map(|run| healthy(&sandbox, &format!("run{run}"), "", "none")).collect();
    for run in 0..20 {
        let findings = assert_nothing_false(
            &sandbox,
            &format!("diff run{run} run{}", run + 1),
            stalls[run] || stalls[run + 1],
        );
        // The harmless errors are there, and come last.
        findings.find("false-positive-error", &["store.local.conf", "probably harmless"]);
        assert_eq!(findings.0.last().unwrap()["pattern"], "false-positive-error");
        assert_nothing_false(&sandbox, &format!("analyze run{run}"), stalls[run]);
    }
    println!("stalled runs: {}", stalls.iter().filter(|&&was_stalled| was_stalled).count());
}

#[test]
fn the_gaps_of_the_tracer_give_no_finding() {
    let sandbox = store();
    let is_throttled = |trace: &str| count(&sandbox.events(trace), "throttle", "") > 0;
    let is_sampled =
        |trace: &str| sandbox.report(trace).rows().iter().any(|row| row["recorded"] != row["calls"]);
    let is_wrapped = |trace: &str| sandbox.json(&format!("info {trace}"))["wrapped"] == true;
    let is_lossy = |trace: &str| sandbox.report(trace).lost() > 0;
    let ways = [
        ("sampled", "--sample random:7", "none", &is_sampled as &dyn Fn(&str) -> bool),
        (
            "partly-sampled",
            "--sample app.*.handle=5 --sample cache=3 --sample net.*.send=50",
            "none",
            &is_sampled,
        ),
        ("throttled", "--overhead 2%", "none 3000", &is_throttled),
        ("wrapped", "--max-size 64KiB --files 4", "none 2000", &is_wrapped),
        ("lossy", "--ring-size 64KiB", "none-but-lossy 1500", &is_lossy),
    ];
    let mut traces = vec![("whole".to_owned(), healthy(&sandbox, "whole", "", "none"))];
    for (way, options, words, is_so) in ways {
        for trace in [format!("{way}-1"), format!("{way}-2")] {
            let was_stalled = healthy(&sandbox, &trace, options, words);
            assert!(is_so(&trace), "the trace is not {way}");
            assert_nothing_false(&sandbox, &format!("analyze {trace}"), was_stalled);
            traces.push((trace, was_stalled));
        }
    }
    for (good, good_stalled) in &traces {
        for (bad, bad_stalled) in traces.iter().filter(|(bad, _)| bad != good) {
            assert_nothing_false(&sandbox, &format!("diff {good} {bad}"), *good_stalled || *bad_stalled);
        }
    }
}
