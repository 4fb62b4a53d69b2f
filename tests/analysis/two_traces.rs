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
fn a_crash_is_new_where_the_working_run_only_throws() {
    let sandbox = case("throw-and-crash");
    record(&sandbox, "good", CASES, "./cases throw-and-crash near");
    Findings::of(&sandbox, "diff good tracer.data").find("exception", &["SIGSEGV in app._.risk"]);
}

#[test]
fn a_gate_sees_a_throw_behind_an_error_and_does_not_pass_for_want_of_evidence() {
    let sandbox = case("fails-and-throws");
    record(&sandbox, "good", CASES, "./cases fails-and-throws near");
    sandbox.tracer("diff good tracer.data --fail-on exception").failed(3, &["licence", "app._.require"]);
    record(&sandbox, "sampled", &format!("{CASES} --sample 2"), "./cases fails-and-throws near");
    sandbox.tracer("diff sampled tracer.data --fail-on new-error").failed(1, &["nothing to judge"]);
}

#[test]
fn a_warm_up_that_the_working_trace_has_overwritten_is_not_unfamiliar() {
    let sandbox = case("warm-up");
    record(&sandbox, "wrapped", &format!("{CASES} --max-size 64KiB --files 2"), "./cases warm-up");
    assert_eq!(sandbox.report("wrapped").sum("reload", "recorded"), 0);
    let findings = Findings::of(&sandbox, "diff wrapped tracer.data");
    ["defamiliarizing-effect", "bifurcation-point"].iter().for_each(|pattern| findings.lacks(pattern));
}

#[test]
fn a_beat_that_the_working_trace_cannot_show_is_undecided() {
    let sandbox = case("period");
    record(&sandbox, "sampled", &format!("{CASES} --sample net=3"), "./cases period");
    let findings = Findings::of(&sandbox, "diff sampled tracer.data");
    findings.lacks("periodic-error");
    findings.find("significant-event", &["heartbeat", " every ", "cannot tell whether that is new"]);
    sandbox.tracer("diff sampled tracer.data --fail-on any").failed(1, &["no function's calls in full"]);
}

#[test]
fn a_library_is_no_guest_if_the_working_trace_was_cut_off() {
    // These runs are long enough for several blocks.
    let sandbox = store();
    record(&sandbox, "good", STORE, "./store periodic-failure");
    record(&sandbox, "bad", &format!("{STORE} --env LD_PRELOAD=./libguest.so"), "./store periodic-failure");
    Findings::of(&sandbox, "diff good bad").find("guest-component", &["libguest.so"]);
    cut_off(&sandbox, "good");
    let findings = Findings::of(&sandbox, "diff good bad");
    findings.find("false-positive-error", &["store.local.conf"]);
    findings.lacks("guest-component");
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
