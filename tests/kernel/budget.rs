//! What `--overhead` does to the probes. How well it holds its figure is for the benchmark to say.

use super::*;

fn is_throttled(sandbox: &Sandbox) -> bool {
    sandbox.json("ctl status")["throttled"][0]["name"] == "work._.func"
}

#[test]
fn a_hot_function_is_throttled_and_comes_back_while_a_rare_one_stays_exact() {
    let sandbox = Sandbox::for_work();
    let mut work = sandbox.start("./work");
    let recording =
        sandbox.record(&format!("--pid {} --overhead 2% --probe libwork:{{func,rare}}", work.pid()));
    work.ask("rare,30 busy,0");
    wait_until("it is throttled", || is_throttled(&sandbox));
    wait_until("it is disarmed", || work.ask("trapped,func") == 0);
    work.ask("rare,69 join");
    // The debt is paid off out of CPU time, and a larger share pays faster.
    assert_eq!(sandbox.ctl("overhead 90%"), "overhead: 2% -> 90%\n");
    work.ask("spin");
    wait_until("it is armed for good", || !is_throttled(&sandbox));
    sandbox.ctl("mark cooled");
    // Just after its return, a longer burst would get it shed again.
    work.ask("func,3 join");
    assert_has(&recording.stop(), &["throttled 1 function"]);
    let (report, events) = (sandbox.report(""), sandbox.events(""));
    assert_eq!((report.sum("rare", "recorded"), &report.row("rare")["estimated"]), (99, &false.into()));
    assert_eq!(report.row("func")["estimated"], true);
    assert_eq!(report.row("func")["biased"], true);
    assert_eq!(report.sum("func", "unwound"), 0);
    let cooled = events.iter().position(|event| event["kind"] == "mark").unwrap();
    assert_eq!(count(&events[cooled..], "exit", "func"), 3);
    assert_eq!(events.iter().rfind(|event| event["kind"] == "throttle").unwrap()["mode"], "full");
}

#[test]
fn kept_functions_are_never_throttled_and_the_user_is_told() {
    let sandbox = Sandbox::for_work();
    let mut work = sandbox.start("./work");
    let recording = sandbox.record(&format!(
        "--pid {} --overhead 1% --keep *.*.func --sample 100 --probe libwork:func",
        work.pid()
    ));
    work.ask("busy,0");
    wait_until("it warns", || recording.log().contains("break the overhead budget"));
    let calls = work.ask("join");
    recording.stop();
    assert_eq!(sandbox.report("").sum("func", "calls"), calls);
}

#[test]
fn a_badly_slowed_run_gets_a_hint() {
    let sandbox = Sandbox::for_work();
    let (mut work, recording) = attach(&sandbox, "--sample 100 --probe libwork:func");
    work.ask("busy,0");
    wait_until("it hints", || recording.log().contains("--overhead 5%"));
    sandbox.ctl("overhead 1%");
    wait_until("it is throttled", || is_throttled(&sandbox));
    sandbox.ctl("overhead off");
    assert_eq!(work.ask("trapped,func"), 1);
}

#[test]
fn processes_out_of_scope_are_protected_too() {
    let sandbox = Sandbox::for_work();
    let mut bystander = sandbox.start("./work");
    let _recording = sandbox.record("--comm tracer-test-none --overhead 1% --probe ./libwork.so:func");
    bystander.ask("busy,0");
    wait_until("it is throttled", || is_throttled(&sandbox));
    assert_eq!(sandbox.json("ctl status")["processes"], serde_json::json!([]));
}

#[test]
fn a_suspended_daemon_takes_its_probes_with_it() {
    let sandbox = Sandbox::for_work();
    let mut work = sandbox.start("./work");
    let recording = sandbox.record(&format!("--pid {} --probe libwork:func", work.pid()));
    sandbox.ctl("status");
    recording.suspend();
    wait_until("the probe is gone", || work.ask("trapped,func") == 0);
    work.ask("func,100");
    recording.signal(Signal::CONT);
    wait_until("it has recovered", || recording.log().contains("stalled"));
    work.ask("func,7");
    recording.stop();
    let report = sandbox.report("");
    assert_eq!((report.sum("func", "recorded"), &report.row("func")["estimated"]), (7, &true.into()));
    assert_eq!(count(&sandbox.events(""), "gap", "unarmed"), 1);
}

#[test]
fn a_call_that_was_disarmed_is_not_timed_until_its_thread_ends() {
    let sandbox = Sandbox::for_work();
    let mut work = sandbox.start("./work");
    let recording = sandbox.record(&format!("--pid {} --entries first --probe libwork:fetch", work.pid()));
    work.ask("hold,1");
    wait_until("the call is open", || sandbox.ctl("threads").contains("fetch"));
    recording.suspend();
    wait_until("the probe is gone", || work.ask("trapped,fetch") == 0);
    recording.signal(Signal::CONT);
    wait_until("it has recovered", || recording.log().contains("stalled"));
    work.ask("join");
    recording.stop();
    assert_eq!(tree(&sandbox.events("")), "fetch()?");
}

#[test]
fn durations_leave_out_the_probes_and_timestamps_do_not() {
    let sandbox = Sandbox::for_work();
    trace(&sandbox, "--probe ./work:main --probe libwork:func --sample *.*.func=2 -- ./work func,1000");
    let events = sandbox.events("--filter *.*.main");
    let field = |kind: &str, field: &str| {
        events.iter().find(|event| event["kind"] == kind).unwrap()[field].as_u64().unwrap()
    };
    let (raw_ns, probe_ns) =
        (field("exit", "time_ns") - field("enter", "time_ns"), field("exit", "probe_ns"));
    // No trap is quicker than 100 ns, recorded or not.
    assert!(probe_ns > 100_000);
    assert!(field("exit", "duration_ns") < raw_ns);
    assert!(field("exit", "duration_ns") >= raw_ns.saturating_sub(probe_ns));
}
