//! What `diff` shows, beyond the evaluation, whose healthy pairs are the near misses of its faults.

use super::*;

#[test]
fn the_bifurcation_shows_both_sides() {
    let sandbox = store();
    record(&sandbox, "good", STORE, "./store none");
    record(&sandbox, "bad", STORE, "./store skipped-setup");
    let screen = sandbox.tracer("diff good bad").succeeded().stdout;
    let words = screen.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_has(
        &words,
        &[
            "In app._.start, after config._.load, the working run calls auth._.load_keys, and the failing run calls db._.connect.",
        ],
    );
    assert_has(
        &screen,
        &[
            "working: $ tracer print good --tid",
            "> auth._.load_keys",
            "failing: $ tracer print bad --tid",
            "> db._.connect",
        ],
    );
    sandbox.tracer("diff good bad --fail-on missing-message").failed(3, &["auth._.load_keys"]);

    // A step that was not probed is not missing, and neither is one that the view leaves out.
    record(&sandbox, "filtered", &format!("{STORE} --exclude auth"), "./store none");
    for arguments in ["diff good filtered", "diff filtered good", "diff good bad --exclude auth"] {
        let findings = Findings::of(&sandbox, arguments);
        ["bifurcation-point", "missing-message", "missing-component", "guest-component"]
            .iter()
            .for_each(|pattern| findings.lacks(pattern));
    }
    assert_has(&sandbox.tracer("diff good filtered").succeeded().stdout, &["different probes or filters"]);
}

#[test]
fn two_windows_of_one_trace() {
    let sandbox = case("breaks");
    let findings = Findings::of(&sandbox, "diff tracer.data --good-range ..reload --bad-range reload..");
    let error = findings
        .find("new-error", &["net._.send(\"/orders\")", "50 times", "in the working run it succeeds"]);
    assert_eq!(error, &findings.0[0]);
    assert!(error["working"]["time_ns"].as_u64() < error["time_ns"].as_u64());
    // Of two cores that both fail, neither has a new error.
    let cores = Findings::of(&sandbox, "diff tracer.data tracer.data --from reload");
    assert_eq!((cores.anomalies().count(), cores.all("false-positive-error").len()), (0, 1), "{cores}");
}

#[test]
fn loop_counts_are_no_finding() {
    let sandbox = case("loop");
    record(&sandbox, "short", CASES, "./cases loop near");
    for arguments in ["diff tracer.data short", "diff short tracer.data"] {
        assert_has(&sandbox.tracer(arguments).succeeded().stdout, &["Nothing stands out"]);
    }
}

#[test]
fn an_error_that_the_working_trace_may_have_missed_is_not_new() {
    let sandbox = case("session");
    record(&sandbox, "sampled", &format!("{CASES} --sample net.*.send=5"), "./cases session");
    assert_eq!(sandbox.report("sampled").row("send")["errors"], 0);
    let findings = Findings::of(&sandbox, "diff sampled tracer.data");
    findings.lacks("new-error");
    findings.find("significant-event", &["/missing", "cannot tell whether that is new"]);
}
