//! `--engine patch`. The tests of `safety` run under it too.

use std::fs;
use std::os::unix::process::CommandExt;
use std::sync::mpsc;
use std::time::Duration;

use rustix::process::{Pid, kill_process_group};

use super::*;

const STEPS: &str = "--engine patch --probe ./churn:step_*";

fn start_churn(commands: &str) -> (Sandbox, Target) {
    let sandbox = Sandbox::with("churn");
    let mut churn = sandbox.start("./churn");
    churn.ask(commands);
    (sandbox, churn)
}

fn mappings_of(target: &Target, name: &str) -> usize {
    fs::read_to_string(format!("/proc/{}/maps", target.pid())).unwrap().matches(name).count()
}

fn guardian_of(recording: &Recording) -> String {
    fs::read_to_string(format!("/proc/{0}/task/{0}/children", recording.pid())).unwrap().trim().to_owned()
}

/// The gap of a process says that it has been patched.
fn wait_for_gap(sandbox: &Sandbox, gap: &str) {
    wait_until(gap, || sandbox.tracer("print").stdout.contains(gap));
}

#[test]
fn both_engines_record_the_same_calls_and_values() {
    let traced = |engine: &str| {
        let (sandbox, mut churn) = start_churn("faults");
        let typed = "--probe './churn:step_six(a: i64, b: i64, c: i64, d: i64, e: i64, f: i32) -> i64'";
        let options =
            format!("--engine {engine} --probe ./churn:step_* {typed} --sample *.*.step_delicate=3");
        let recording =
            sandbox.record(&format!("--pid {} --overhead off --system=off {options}", churn.pid()));
        assert_eq!(churn.ask("all,1"), 0);
        let is_patched = mappings_of(&churn, "tracer-stubs") == 1;
        assert!(!recording.stop().contains("uprobe"));
        assert_eq!((is_patched, churn.ask("changed")), (engine == "patch", 0));
        (
            tree(&sandbox.events("")),
            shown(&sandbox.print(""), "step_six"),
            sandbox.report("").sum("step_delicate", "calls"),
        )
    };
    let patched = traced("patch");
    assert_eq!((patched.1[0].as_str(), patched.2), ("step_six(a=6, b=2, c=3, d=4, e=5, f=6) = 46", 64));
    assert_eq!(patched, traced("uprobe"));
}

#[test]
fn patched_calls_nest_with_uprobes_and_system_calls_on_every_thread() {
    let sandbox = Sandbox::for_work();
    let probes =
        "--probe './libwork.so:inspect(text: str)' --probe ./libwork.so:{fetch,func,nap} --probe ./work:main";
    let listed = sandbox.json(&format!("list --engine patch {probes}"));
    let engines =
        listed["functions"].as_array().unwrap().iter().map(|function| function["engine"].as_str().unwrap());
    assert_eq!(Vec::from_iter(engines), ["patch", "patch", "uprobe", "patch", "patch"]);
    let report = trace(
        &sandbox,
        &format!(
            "--engine patch {probes} --probe syscall:read -- ./work read,2 inspect,a nap,400 threads,50,4"
        ),
    );
    report.assert_exact(&[("main", 1), ("func", 200), ("inspect", 1)]);
    let events = sandbox.events("");
    let pid = &first(&events, "enter", "main")["pid"];
    assert_has(
        &tree(events.iter().filter(|event| event["tid"] == *pid)),
        &["main(fetch(read() read()) inspect() nap())"],
    );
    let threads = std::collections::BTreeSet::from_iter(
        events.iter().filter(|event| event["name"] == "work._.func").map(|event| event["tid"].as_u64()),
    );
    assert_eq!(threads.len(), 4);
    assert!(report.sum("nap", "blocked_ns") >= 200_000_000, "{}", report.0);
}

#[test]
fn what_is_filtered_out_is_unpatched_once_its_calls_have_ended() {
    let (sandbox, mut churn) = start_churn("faults");
    let recording =
        sandbox.record(&format!("--pid {} --overhead off {STEPS} --filter *.*.step_all", churn.pid()));
    let few = churn.ask("all,2 changed");
    sandbox.ctl("filter add *.*.step_switch");
    assert!(churn.ask("all,3 changed") > few);
    sandbox.ctl("filter set --filter *.*.step_all");
    churn.ask("all,1");
    wait_until("the patches are out", || churn.ask("changed") == few);
    sandbox.ctl("meter set trace-depth:max=9");
    assert_eq!(churn.ask("all,4"), 0);
    assert_has(&recording.stop(), &["every function goes by uprobe"]);
    sandbox.report("").assert_exact(&[("step_all", 10), ("step_switch", 3 * 64)]);
    assert_eq!((churn.ask("changed"), mappings_of(&churn, "tracer-stubs")), (0, 1));
}

#[test]
fn a_busy_program_outlasts_attaching_detaching_and_killing() {
    let (sandbox, mut churn) = start_churn("block,5 busy");
    for round in 0..if in_guest() { 2 } else { 12 } {
        let recording = sandbox.record(&format!("--pid {} {STEPS} --no-children --system=off", churn.pid()));
        assert_ne!(churn.ask("rounds changed"), 0, "{}", recording.log());
        if round % 2 == 0 {
            // The budget may stop the program to take patches out, and a kill in that instant can interrupt a wait.
            sandbox.ctl("overhead off");
            recording.signal(Signal::KILL);
            wait_until("the guardian has taken the patches out", || churn.ask("changed") == 0);
        } else {
            assert!(!recording.stop().contains("goes by uprobe"));
            assert_eq!(churn.ask("changed"), 0);
        }
        wait_until("the claims are given up", || sandbox.tracer("ps").stdout.lines().count() <= 1);
    }
    assert_eq!([churn.ask("rounds faults"), churn.ask("failures")], [0, 0]);
    assert_eq!(["tracer-stubs", "tracer-rings"].map(|name| mappings_of(&churn, name)), [1, 1]);
}

#[test]
fn a_relay_that_a_handler_may_return_to_goes_once_that_has_ended() {
    let (sandbox, mut churn) = start_churn("changed");
    let recording = sandbox.record(&format!("--pid {} {STEPS} --overhead off", churn.pid()));
    assert_ne!(churn.ask("cling"), 0);
    recording.stop();
    assert_eq!(churn.ask("changed"), 0);
}

#[test]
fn recorded_plus_lost_is_what_happened_when_the_rings_are_full() {
    let sandbox = Sandbox::for_work();
    let (mut work, recording) = attach(&sandbox, "--engine patch --probe libwork:func --ring-size 4K");
    recording.suspend();
    work.ask("func,1000 threads,500,2");
    recording.signal(Signal::CONT);
    recording.stop();
    let (report, info) = (sandbox.report(""), sandbox.json("info"));
    assert_eq!((report.sum("func", "calls"), report.sum("func", "unwound")), (2000, 0));
    assert_eq!(info["events"].as_u64().unwrap() + report.lost(), 4000);
    assert!(report.lost() > 0);
}

#[test]
fn children_new_programs_and_late_libraries_are_patched_after_a_stated_gap() {
    let sandbox = Sandbox::with("work libwork.so");
    sandbox.install(&fixture("libwork.so"), "liblate.so");
    let (mut work, recording) =
        attach(&sandbox, "--engine patch --probe ./libwork.so:func --probe ./liblate.so:func");
    let child = work.ask("func,1 fork");
    wait_for_gap(&sandbox, &format!("process {child} was not armed yet"));
    work.ask("func,10 open,./liblate.so");
    wait_for_gap(&sandbox, &format!("process {child} was not patched yet"));
    work.ask("opened,./liblate.so,5 exec");
    let is_patched = || fs::read_to_string(format!("/proc/{child}/maps")).unwrap().contains("tracer-stubs");
    wait_until("the new program is patched", is_patched);
    sandbox.ctl("status");
    assert_eq!(work.ask("func,100 trapped,func"), 0);
    work.finish();
    recording.wait();
    sandbox.report("").assert_exact(&[("work._.func", 111), ("late._.func", 5)]);
    assert_eq!(count(&sandbox.events(&format!("--pid {child}")), "enter", "func"), 115);
}

#[test]
fn a_library_that_is_loaded_only_for_a_moment_leaves_a_gap() {
    for commands in ["borrow,./liblate.so,5", "opened,./liblate.so,5 exec"] {
        let sandbox = Sandbox::for_work();
        sandbox.install(&fixture("libwork.so"), "liblate.so");
        let (mut work, recording) = attach(&sandbox, "--engine patch --probe ./liblate.so:func");
        work.ask(commands);
        wait_for_gap(&sandbox, &format!("process {} was not patched yet", work.pid()));
        recording.stop();
    }
}

#[test]
fn a_command_that_is_signalled_before_its_exec_still_runs() {
    let sandbox = Sandbox::for_work();
    for _ in 0..5 {
        let mut command = sandbox.command("tracer --engine patch --probe ./libwork.so:func -- ./work func,3");
        let recording = Recording::spawn(command.process_group(0));
        let group = Pid::from_raw(recording.pid() as i32).unwrap();
        // As a terminal does while its window is resized, and so often that one comes between the gate and the `exec`.
        let (running, is_over) = mpsc::channel::<()>();
        let resizing = std::thread::spawn(move || {
            while is_over.recv_timeout(Duration::from_micros(20)) == Err(mpsc::RecvTimeoutError::Timeout) {
                let _ = kill_process_group(group, Signal::WINCH);
            }
        });
        wait_until("the recording is over", || recording.log().contains("next: "));
        drop(running);
        resizing.join().unwrap();
        recording.wait();
        sandbox.report("").assert_exact(&[("func", 3)]);
    }
}

#[test]
fn a_visit_that_comes_before_the_report_of_a_new_program_gives_it_new_rings() {
    let sandbox = Sandbox::for_work();
    let mut work = sandbox.start("./work");
    let recording = sandbox.record(&format!("--pid {} --engine patch --probe libwork:func", work.pid()));
    sandbox.ctl("status");
    // The daemon puts back what the guardian has taken out, before it reads any report.
    recording.suspend();
    wait_until("the guardian has taken the patch out", || work.ask("patched,func") == 0);
    let call = format!("/proc/{}/syscall", guardian_of(&recording));
    wait_until("the guardian is in ppoll again", || fs::read_to_string(&call).unwrap().starts_with("271 "));
    work.ask("exec");
    recording.signal(Signal::CONT);
    wait_until("the patch is back", || work.ask("patched,func") == 1);
    sandbox.ctl("status");
    work.ask("func,10");
    recording.stop();
    assert_eq!(sandbox.report("").sum("func", "recorded"), 10);
}

#[test]
fn the_first_calls_after_a_vfork_are_the_parent_s() {
    let sandbox = Sandbox::with("forks-O2");
    for (children, theirs) in [("--no-children", 0), ("", 10)] {
        let options = format!("--engine patch --system=off --probe ./forks-O2:{{leaf,after}} {children}");
        let traced = sandbox
            .tracer(&format!("{options} --probe './forks-O2:leave(by_uprobe: str)' -- ./forks-O2 spawn"));
        assert!(!traced.succeeded().stderr.contains("cannot arm"));
        sandbox.report("").assert_exact(&[("after", 2000 + theirs), ("leaf", theirs)]);
        assert!(!sandbox.print("").contains("tracer-stubs"));
        let parent = first(&sandbox.events(""), "enter", "after")["pid"].clone();
        let own = sandbox.report(&format!("--pid {parent}"));
        assert_eq!((own.sum("after", "recorded"), own.sum("leaf", "recorded")), (2000, 0));
    }
}

#[test]
fn a_process_that_cannot_be_patched_goes_by_uprobe_and_says_why() {
    let cases = [
        ("forbid,319", Some("its seccomp filter forbids memfd_create")),
        ("forbid,165", None),
        ("debugged", Some("is debugging it")),
        ("jit", Some("it makes code as it runs")),
        ("lock", Some("it locks all of its memory")),
    ];
    for (command, why) in &cases[..if in_guest() { 2 } else { cases.len() }] {
        let (sandbox, mut churn) = start_churn(command);
        let recording = sandbox
            .record(&format!("--pid {} --overhead off --engine patch --probe ./churn:step_all", churn.pid()));
        assert_eq!(churn.ask("all,3"), 0);
        let said = recording.stop();
        assert_eq!(said.contains("goes by uprobe"), why.is_some(), "{said}");
        assert_has(&said, why.as_slice());
        sandbox.report("").assert_exact(&[("step_all", 3)]);
    }
}

#[test]
fn uprobes_of_another_collection_never_meet_a_patch() {
    let (sandbox, mut churn) = start_churn("faults");
    let (by_uprobe, by_patch) =
        ("--probe ./churn:step_all -o trapped", "--engine patch --probe ./churn:step_all");
    let pid = churn.pid();
    let record = |options: &str| sandbox.record(&format!("--pid {pid} --overhead off {options}"));

    let patching = record(by_patch);
    sandbox.tracer(by_uprobe).failed(1, &["another collection has patched"]);
    // With its guardian killed too, it leaves its patches to the next collection.
    sandbox.run(&format!("kill -9 {}", guardian_of(&patching))).succeeded();
    drop(patching);
    assert_ne!(churn.ask("all,1 changed"), 0);

    let (trapping, patching) = (record(by_uprobe), record(by_patch));
    assert_eq!(churn.ask("all,5"), 0);
    assert_has(&patching.stop(), &["goes by uprobe: another collection has uprobes on"]);
    trapping.stop();
    assert_eq!(churn.ask("changed"), 0);
    ["", "trapped"].iter().for_each(|trace| sandbox.report(trace).assert_exact(&[("step_all", 5)]));
}

#[test]
fn a_probe_that_needs_a_patch_s_place_is_refused_for_as_long_as_that_cannot_be_taken_out() {
    let (sandbox, mut churn) = start_churn("faults");
    let recording = sandbox.record(&format!("--pid {} --overhead off {STEPS}", churn.pid()));
    let add = "ctl probe add './churn:step_six(by_uprobe: str)'";
    churn.ask("pour");
    for _ in 0..2 {
        sandbox.tracer(add).failed(1, &["cannot take the patches out", "blocked in a transfer"]);
        assert_eq!(churn.ask("all,1"), 0);
    }
    assert_eq!(churn.ask("drain"), 0);
    sandbox.tracer(add).succeeded();
    assert_eq!(churn.ask("all,1"), 0);
    recording.stop();
    sandbox.report("").assert_exact(&[("step_all", 3)]);
    assert_eq!([churn.ask("changed"), churn.ask("failures")], [0, 0]);
}

#[test]
fn a_hot_function_loses_its_patch_under_a_budget_and_a_rare_one_stays_exact() {
    let sandbox = Sandbox::for_work();
    let mut work = sandbox.start("./work");
    let recording = sandbox
        .record(&format!("--pid {} --engine patch --overhead 1% --probe libwork:{{func,rare}}", work.pid()));
    assert_eq!(work.ask("patched,func"), 1);
    work.ask("busy,0");
    wait_until("it is unpatched", || work.ask("patched,func") == 0);
    assert_eq!(work.ask("rare,30 join patched,rare"), 1);
    recording.stop();
    let report = sandbox.report("");
    assert_eq!((report.sum("rare", "recorded"), &report.row("rare")["estimated"]), (30, &json!(false)));
    assert_eq!((report.sum("func", "unwound"), &report.row("func")["estimated"]), (0, &json!(true)));
}

#[test]
fn noise_in_the_rings_harms_neither_the_daemon_nor_the_program() {
    let (sandbox, mut churn) = start_churn("faults");
    let recording = sandbox.record(&format!("--pid {} --overhead off --ring-size 64K {STEPS}", churn.pid()));
    for _ in 0..5 {
        assert_ne!(churn.ask("scribble"), 0);
        assert_eq!(churn.ask("all,10"), 0);
        sandbox.ctl("status");
    }
    recording.stop();
    assert_eq!(churn.ask("changed"), 0);
    assert!(sandbox.report("").lost() > 0);
}

#[test]
fn noise_in_the_form_of_many_long_journals_takes_little_of_the_daemon_s_memory() {
    let (sandbox, mut churn) = start_churn("forge,64");
    let recording = sandbox.record(&format!("--pid {} --overhead off {STEPS}", churn.pid()));
    assert_eq!(churn.ask("all,1 failures"), 0);
    let status = fs::read_to_string(format!("/proc/{}/status", recording.pid())).unwrap();
    let peak = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next()).unwrap();
    assert!(peak.parse::<u64>().unwrap() < 200 << 10, "{peak} KiB");
    recording.stop();
    sandbox.report("").assert_exact(&[("step_all", 1)]);
}

#[test]
fn it_needs_one_process_and_its_descendants() {
    let sandbox = Sandbox::for_work();
    sandbox.tracer("--engine patch --probe libwork:func --comm work").failed(2, &["use --pid N"]);
    sandbox.tracer("--engine patch --probe libwork:func --children -- ./work").failed(2, &["leave it out"]);
}
