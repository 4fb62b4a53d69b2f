//! Each pattern of `analyze`, in a program that shows it, and in a near miss that must not.

use super::*;

/// What `analyze` finds in a case and in its near miss. Both run at once, since they mostly sleep.
fn hit_and_miss(name: &str) -> (Findings, Findings) {
    let findings = |words: &str| Findings::of(&case(words), "analyze");
    std::thread::scope(|scope| {
        let miss = scope.spawn(|| findings(&format!("{name} near")));
        (findings(name), miss.join().unwrap())
    })
}

#[test]
fn significant_events() {
    let (hit, miss) = hit_and_miss("plugin");
    hit.find("significant-event", &["loads", "libtax.so"]);
    hit.find("significant-event", &["cases", "exits with status 0"]);
    hit.find("significant-event", &["The trace starts"]);
    assert!(!miss.to_string().contains("libtax"), "{miss}");

    let session = Findings::of(&case("session"), "analyze");
    let error = session.find("significant-event", &["net._.send(\"/missing\") fails with"]);
    assert_eq!(error["stack"], serde_json::json!(["net._.serve", "net._.send"]));
    assert_eq!(error["anomaly"], false);
}

#[test]
fn a_throw_is_an_exception_and_a_return_is_not() {
    let (hit, miss) = hit_and_miss("throw");
    assert_eq!(hit.find("exception", &["app._.parse, and then app._.load"])["name"], "app._.parse");
    assert_eq!(hit.all("exception").len(), 1, "{hit}");
    miss.lacks("exception");
}

#[test]
fn a_fatal_signal_is_an_exception_and_an_exit_inside_calls_is_not() {
    let (hit, miss) = hit_and_miss("crash");
    assert_eq!(hit.find("exception", &["SIGSEGV in app._.quit"]), &hit.0[0]);
    assert_eq!(hit.0[0]["stack"], serde_json::json!(["app._.quit"]));
    miss.lacks("exception");
}

#[test]
fn a_call_is_incomplete_unless_a_peer_took_as_long() {
    let (hit, miss) = hit_and_miss("hang");
    assert_eq!(hit.find("incomplete-history", &["net._.fetch never returns", "30 other calls"]), &hit.0[0]);
    miss.lacks("incomplete-history");
}

#[test]
fn a_silence_is_a_discontinuity_unless_it_is_the_rhythm() {
    let (hit, miss) = hit_and_miss("silence");
    assert_eq!(hit.find("discontinuity", &["is silent", "in net._.fetch"])["anomaly"], true);
    miss.lacks("discontinuity");
}

#[test]
fn lost_events_are_no_silence() {
    let sandbox = Sandbox::with("cases");
    record(&sandbox, "tracer.data", &format!("{CASES} --ring-size 64KiB"), "./cases lossy-silence");
    assert!(sandbox.json("info")["lost"].as_u64().unwrap() > 1000);
    let times: Vec<u64> = sandbox
        .events("")
        .iter()
        .filter(|event| event["kind"] == "enter")
        .map(|event| event["time_ns"].as_u64().unwrap())
        .collect();
    let findings = Findings::of(&sandbox, "analyze");
    // Whatever else a busy machine did to the program, the hole at the end is the tracer's.
    let is_the_hole = |finding: &Value| finding["time_ns"].as_u64() >= times.last().copied();
    assert!(!findings.anomalies().any(is_the_hole), "{findings}");
    findings.lacks("no-activity");
    assert_has(&sandbox.tracer("analyze").succeeded().stdout, &["No finding rests on a gap"]);
}

#[test]
fn no_activity() {
    let (hit, miss) = hit_and_miss("falls-silent");
    hit.find("no-activity", &["cases is active for", "though the process lives"]);
    miss.lacks("no-activity");

    let sandbox = Sandbox::with("cases");
    let named = "--probe ./cases:gui::draw --probe ./cases:app::reload";
    record(&sandbox, "without", named, "./cases loop");
    record(&sandbox, "with", &format!("{named} --sample 1000"), "./cases breaks");
    assert_eq!(
        Findings::of(&sandbox, "analyze without").find("no-activity", &["never called"])["name"],
        "app._.reload"
    );
    assert!(
        !summary(Findings::of(&sandbox, "analyze with").find("no-activity", &["gui._.draw"]))
            .contains("reload")
    );
}

#[test]
fn an_error_is_periodic_only_at_a_steady_period() {
    let (hit, miss) = hit_and_miss("period");
    let finding = hit.find("periodic-error", &["net._.send(\"heartbeat\")", "14 times"]);
    let period_ms: u64 =
        summary(finding).split("every ").nth(1).unwrap().split("ms").next().unwrap().parse().unwrap();
    assert!(period_ms.abs_diff(150) <= 30, "{hit}");
    miss.lacks("periodic-error");
}

#[test]
fn a_throw_fails_the_gate_under_any_pattern() {
    let sandbox = case("throws-on-a-beat");
    record(&sandbox, "good", CASES, "./cases throws-on-a-beat near");
    sandbox.tracer("analyze --fail-on exception").failed(3, &["failing on periodic-error"]);
    sandbox.tracer("diff good tracer.data --fail-on exception").failed(3, &["failing on new-error"]);
    sandbox.tracer("analyze good --fail-on exception").succeeded();
}

#[test]
fn a_crash_in_the_background_is_still_an_anomaly() {
    let sandbox = case("crash");
    sandbox.tracer("analyze --foreground gui --fail-on any").failed(3, &["SIGSEGV in app._.quit"]);
    let screen = case("session").tracer("analyze --all --facts a.b.c --foreground gui").succeeded().stdout;
    assert_eq!(
        (screen.matches("`a.b.c`").count(), screen.matches("more finding").count()),
        (1, 0),
        "{screen}"
    );
}

#[test]
fn calls_that_a_view_hides_are_no_silence() {
    let sandbox = case("oversees");
    let events = sandbox.events("--filter app.*.run");
    let main = &events.iter().find(|event| event["kind"] == "enter").unwrap()["tid"];
    for view in [&format!("--tid {main}"), "--exclude gui", "--where component!=gui"] {
        let findings = Findings::of(&sandbox, &format!("analyze {view}"));
        ["incomplete-history", "no-activity"].iter().for_each(|pattern| findings.lacks(pattern));
    }
    record(&sandbox, "named", "--probe ./cases:gui::draw", "./cases hands-over");
    let main = &sandbox.events("named").into_iter().find(|event| event["kind"] == "enter").unwrap()["tid"];
    Findings::of(&sandbox, &format!("analyze named --tid {main}")).lacks("no-activity");
    let sandbox = case("silence");
    Findings::of(&sandbox, "analyze --filter net").find("discontinuity", &["In this view, thread cases"]);
}

#[test]
fn a_result_has_changed_only_if_it_stays_changed() {
    let (hit, miss) = hit_and_miss("change");
    hit.find(
        "message-change",
        &["net._.send(\"/orders\") succeeds until", "30 times in a row", "In between: app._.reload."],
    );
    hit.find("message-change", &["net._.state returns 0 until", "returns 1, 15 times in a row"]);
    miss.lacks("message-change");
}

#[test]
fn regions_have_their_own_mix() {
    let (hit, miss) = hit_and_miss("phases");
    let names = |findings: &Findings| {
        findings
            .all("activity-region")
            .iter()
            .filter_map(|region| region["name"].as_str().map(str::to_owned))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        (names(&hit).first().unwrap().as_str(), names(&hit).last().unwrap().as_str()),
        ("gui", "net"),
        "{hit}"
    );
    assert!(!names(&miss).contains(&"net".to_owned()), "{miss}");
    // A handful of calls has no regions at all.
    Findings::of(&case("loop near"), "analyze").lacks("activity-region");
}

#[test]
fn a_slope_is_an_acceleration_and_one_step_is_not() {
    let (hit, miss) = hit_and_miss("ramp");
    hit.find("trace-acceleration", &["the whole trace rises"]);
    miss.lacks("trace-acceleration");
}

#[test]
fn a_block_is_characteristic_if_it_repeats_enough() {
    let (hit, miss) = hit_and_miss("loop");
    hit.find("characteristic-block", &["gui._.layout, gui._.draw, gui._.flush", "50 times in a row"]);
    miss.lacks("characteristic-block");
    Findings::of(&case("loop near"), "analyze --repeats 3")
        .find("characteristic-block", &["3 times in a row"]);
}

#[test]
fn a_circular_trace_says_how_much_is_gone() {
    let sandbox = Sandbox::with("cases");
    for (trace, case) in [("wrapped", "flood"), ("whole", "flood near")] {
        record(&sandbox, trace, &format!("{CASES} --max-size 64KiB --files 2"), &format!("./cases {case}"));
    }
    Findings::of(&sandbox, "analyze wrapped")
        .find("circular-trace", &["of the recording is gone", "of 120,000 calls"]);
    Findings::of(&sandbox, "analyze whole").lacks("circular-trace");
}

#[test]
fn a_trace_is_truncated_if_cut_off_or_short_of_what_was_expected() {
    let sandbox = case("session");
    Findings::of(&sandbox, "analyze --expect app::stop --expect gui").lacks("truncated-trace");
    Findings::of(&sandbox, "analyze --expect reload")
        .find("truncated-trace", &["`reload` was expected, and never came"]);
    cut_off(&sandbox, "tracer.data");
    Findings::of(&sandbox, "analyze").find("truncated-trace", &["cut off"]);

    // What sampling has left out is not missing.
    record(&sandbox, "sampled", &format!("{CASES} --sample app=random:1000000"), "./cases session");
    Findings::of(&sandbox, "analyze sampled --expect app::stop").lacks("truncated-trace");
}

#[test]
fn a_function_without_a_symbol_is_placed_by_its_neighbours() {
    let sandbox = Sandbox::with("cases");
    let symbols = sandbox.run("nm -C cases").succeeded().stdout;
    let address =
        symbols.lines().find(|line| line.ends_with("gui::draw()")).unwrap().split(' ').next().unwrap();
    let options = format!("--probe ./cases:0x{address} --probe ./cases:gui::layout");
    record(&sandbox, "named", &options, "./cases loop");
    sandbox.run("strip --strip-debug --strip-symbol=_ZN3gui4drawEv cases").succeeded();
    record(&sandbox, "nameless", &options, "./cases loop");
    Findings::of(&sandbox, "analyze nameless")
        .find("no-metadata", &["50 calls", "suggest the component gui"]);
    Findings::of(&sandbox, "analyze named").lacks("no-metadata");
}

#[test]
fn a_finding_cites_a_command_that_shows_its_place() {
    let sandbox = case("change");
    let findings = Findings::of(&sandbox, "analyze");
    let finding = findings.find("message-change", &["/orders"]);
    let shown = sandbox.run(finding["command"].as_str().unwrap()).succeeded().stdout;
    assert_has(&shown, &["app._.reload", "= 0\n", "= -13"]);
    assert!(shown.lines().count() < 30, "{shown}");
    let screen = sandbox.tracer("analyze").succeeded().stdout;
    assert_has(
        &screen,
        &[
            "stand out",
            "1. net._.send(\"/orders\") succeeds",
            "$ tracer print tracer.data --tid",
            "For the record",
        ],
    );
    assert!(screen.lines().count() < 40, "{screen}");
}

#[test]
fn thresholds_and_the_exit_status_can_be_set() {
    let sandbox = case("session");
    assert_has(
        &sandbox.tracer("analyze --silence 1h --fail-on any,new-error").succeeded().stdout,
        &["Nothing stands out."],
    );
    sandbox.tracer("analyze --silence 15ms --fail-on Discontinuity").failed(3, &["failing on discontinuity"]);
    sandbox.tracer("analyze --expect reload --fail-on any").failed(3, &["truncated-trace"]);
}

#[test]
fn the_example_analyzer_finds_the_slowest_call() {
    let sandbox = case("silence");
    assert_has(
        &sandbox.run(fixture("slowest").to_str().unwrap()).succeeded().stdout,
        &["slowest: net._.fetch took"],
    );
}
