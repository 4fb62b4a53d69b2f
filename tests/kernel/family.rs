//! A process is more than its first thread, and a program more than its first process.

use super::*;

/// The gap of a process says that it has been armed.
fn wait_for_gaps(sandbox: &Sandbox, pid: u64, gaps: usize) {
    let gap = format!("process {pid} was not armed yet");
    wait_until("its probes are in place", || sandbox.tracer("print").stdout.matches(&gap).count() >= gaps);
}

#[test]
fn descendants_are_followed_and_nobody_else_takes_a_trap() {
    let sandbox = Sandbox::for_work();
    let (mut other, mut work) = (sandbox.start("./work"), sandbox.start("./work"));
    let worker = work.ask("fork");
    let recording = sandbox.record(&format!("--pid {} --overhead off --probe libwork:func", work.pid()));
    let child = work.ask("func,1 fork");
    wait_for_gaps(&sandbox, child, 1);
    work.ask("func,10 exec func,20");
    let mut later = sandbox.start("./work");
    assert_eq!([other.ask("func,9 trapped,func"), later.ask("func,9 trapped,func")], [0, 0]);
    work.finish();
    assert_has(&recording.wait(), &["1 process may have made calls before the probes were in place"]);
    sandbox.report("").assert_exact(&[("func", 31)]);
    let calls_of = |pid| count(&sandbox.events(&format!("--pid {pid}")), "enter", "func");
    assert_eq!([worker, child].map(calls_of), [1, 30]);
}

#[test]
fn a_child_that_outlives_its_parent_keeps_the_collection_going() {
    let sandbox = Sandbox::for_work();
    let (mut work, recording) = attach(&sandbox, "--probe libwork:func");
    let orphan = work.ask("func,1 orphan");
    wait_for_gaps(&sandbox, orphan, 1);
    wait_until("the parent's end is seen", || recording.log().contains("tracing goes on in 1 descendant"));
    work.ask("func,10");
    work.finish();
    recording.wait();
    sandbox.report("").assert_exact(&[("func", 11)]);
}

#[test]
fn a_command_under_a_wrapper_is_recorded_or_has_its_gap() {
    let sandbox = Sandbox::for_work();
    sandbox.write("script", "./work func,5; true");
    let report = trace(&sandbox, "--probe ./libwork.so:func -- sh script");
    let gaps = count(&sandbox.events(""), "gap", "unarmed");
    assert!(report.sum("func", "recorded") == 5 || gaps == 1, "{}", sandbox.print(""));
    trace(&sandbox, "--no-children --probe ./libwork.so:func -- sh script").assert_exact(&[("func", 0)]);
}

#[test]
fn a_process_whose_first_thread_has_ended() {
    let sandbox = Sandbox::for_work();
    let (mut other, mut work) = (sandbox.start("./work"), sandbox.start("./work"));
    let pid = work.pid().into();
    work.ask("retire");
    let recording = sandbox.record(&format!("--pid {pid} --overhead off --probe libwork:func"));
    work.ask("func,1 threads,2,5");
    // The thread that the probes went by ends too; and then its successor becomes the first, by `exec`.
    work.ask("retire");
    wait_for_gaps(&sandbox, pid, 1);
    work.ask("func,20 exec");
    wait_for_gaps(&sandbox, pid, 2);
    work.ask("func,30");
    assert_eq!(other.ask("trapped,func"), 0);
    work.finish();
    recording.wait();
    sandbox.report("").assert_exact(&[("func", 61)]);
    let after_exec = sandbox.events("").into_iter().rfind(|event| event["kind"] == "process").unwrap();
    assert_eq!(after_exec["command"][0], "work", "{after_exec}");
}

#[test]
fn a_first_thread_that_ends_during_the_collection() {
    let sandbox = Sandbox::for_work();
    let (mut work, recording) = attach(&sandbox, "--probe libwork:{func,rare} --filter *.*.func");
    work.ask("func,1 retire");
    wait_for_gaps(&sandbox, work.pid().into(), 1);
    sandbox.ctl("filter add *.*.rare");
    work.ask("func,10 rare,3");
    recording.stop();
    sandbox.report("").assert_exact(&[("func", 11), ("rare", 3)]);
}

#[test]
fn a_command_that_dies_in_its_exec_ends_the_collection() {
    let sandbox = Sandbox::for_work();
    // The kernel finds that the data is missing only after it has let go of the old program.
    sandbox.run("truncate -s 4096 work").succeeded();
    let recording = Recording::spawn(&mut sandbox.command("tracer -- ./work"));
    assert_eq!(recording.finish().0.code(), Some(128 + Signal::SEGV.as_raw()));
}

#[test]
fn an_exec_on_another_thread_than_the_first_slows_nobody_else() {
    let sandbox = Sandbox::for_work();
    let mut other = sandbox.start("./work");
    let (mut work, recording) = attach(&sandbox, "--max-sites 1 --probe libwork:{func,rare}");
    for round in 1..=5 {
        work.ask("exec-aside");
        wait_for_gaps(&sandbox, work.pid().into(), round);
        assert_eq!((work.ask("func,2 trapped,func"), other.ask("trapped,func")), (1, 0));
    }
    recording.stop();
    sandbox.report("").assert_exact(&[("func", 10)]);
}
