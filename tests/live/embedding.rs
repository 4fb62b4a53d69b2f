//! The examples that embed the library.

use super::*;

#[test]
fn a_simple_service_sees_calls_with_their_callers() {
    let sandbox = Sandbox::with("trees tally");
    let run =
        sandbox.run("./tally --probe ./trees:web_* --naming prefix -- ./trees A(BB(C)) A(B)").succeeded();
    assert_eq!(run.stdout, "3 web.page.A > web.page.B\n1 web.page.B > web.form.C\n");
    sandbox.report("").assert_exact(&[("A", 2), ("B", 3), ("C", 1)]);
    sandbox.run("./tally --probe ./trees:nothing -- ./trees A").failed(1, &["no function"]);
}

#[test]
fn a_runtime_service_changes_the_filters() {
    let sandbox = Sandbox::with("work libwork.so hush");
    let mut target = sandbox.start("./work");
    let line = format!("./hush --probe ./libwork.so:* --overhead off --pid {}", target.pid());
    let recording = Recording::start(&mut sandbox.command(&line));
    target.ask("func,1000 other,10");
    let status =
        wait_for_status(&sandbox, "it has answered", |status| status["services"][0]["commands"] == 2);
    assert_eq!(status["services"][0]["name"], "hush");
    target.ask("func,500 other,10");
    recording.stop();
    sandbox.report("").assert_exact(&[("func", 1000), ("other", 20)]);
    assert_has(&sandbox.print(""), &["enough of work._.func"]);
}
