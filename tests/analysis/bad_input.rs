//! Traces that cannot be judged, and options that make no sense, get a plain explanation.

use super::*;

#[test]
fn empty_and_unrelated_traces() {
    let sandbox = case("loop");
    record(&sandbox, "empty", CASES, "./cases");
    record(&sandbox, "other", CASES, "./cases change");
    for (arguments, explanation) in [
        ("analyze empty", "empty has no calls, so there is nothing to analyze"),
        ("analyze --filter net", "None of the calls in tracer.data is in view"),
        ("diff empty empty", "Neither trace has any calls"),
        ("diff tracer.data empty", "The failing trace does not have any calls"),
        ("diff tracer.data other", "The traces have nothing in common"),
    ] {
        let screen = sandbox.tracer(&format!("{arguments} --html page.html")).succeeded().stdout;
        assert_has(&screen, &[explanation]);
        assert!(!screen.contains("Nothing stands out"), "{screen}");
        assert_has(&sandbox.json(arguments)["remarks"].to_string(), &[explanation]);
    }
    // A gate must not pass for want of anything to judge.
    sandbox.tracer("diff empty empty --fail-on any").failed(1, &["nothing to judge"]);
}

#[test]
fn mistakes_name_the_cause_and_the_fix() {
    let sandbox = case("loop");
    for (arguments, status, pieces) in [
        ("analyze --fail-on new-eror", 2, &["did you mean `new-error`"][..]),
        ("analyze --fail-on new-error", 2, &["takes two traces", "tracer diff"]),
        ("analyze --factor 0.5", 2, &["from 1.01"]),
        ("analyze absent", 1, &["cannot read absent"]),
        ("analyze --html absent/page.html", 1, &["cannot write the page to absent/page.html"]),
        ("diff tracer.data", 2, &["--good-range and --bad-range"]),
        ("diff tracer.data tracer.data --good-range 1s", 2, &["FROM..TO"]),
        ("print --from 25:00:00", 2, &["+1.5s"]),
        ("print --from reload", 1, &["no call or mark matches `reload`", "tracer report"]),
        ("print --from +2s --to +1s", 1, &["ends before it starts"]),
        ("print --where path", 2, &["ATTRIBUTE=VALUE"]),
        ("print --where path>abc", 2, &["no number"]),
        ("print --by thread --json", 2, &["--where"]),
        ("report --by colour", 0, &["no call here has an item `colour`"]),
    ] {
        sandbox.tracer(arguments).failed(status, pieces);
    }
}
