//! `--engine patch` on whole libraries, and against kills at any moment.

use std::fs;

use super::*;

#[test]
fn patched_libraries_work_and_count_as_they_do_by_uprobe() {
    let sandbox = with_libraries(&["libsqlite3.so.0", "libstdc++.so.6", "libgcc_s.so.1"]);
    for (probes, command) in
        [("--probe libsqlite3:*", SQLITE), ("--probe libstdc++:* --probe libgcc_s:*", "./throw-O2")]
    {
        let plain = sandbox.run(command);
        let [patched, trapped] = ["patch", "uprobe"].map(|engine| {
            let traced = sandbox.tracer(&format!(
                "{probes} --engine {engine} --ring-size 64M --env LD_LIBRARY_PATH=. -- {command}"
            ));
            assert_eq!((traced.status, &traced.stdout), (plain.status, &plain.stdout), "{}", traced.stderr);
            assert!(!traced.stderr.contains("every function goes by uprobe"), "{}", traced.stderr);
            calls_by_function(&sandbox)
        });
        assert!(trapped.len() > 20);
        assert_eq!(patched, trapped);
    }
}

/// `TRACER_TEST_ROUNDS` sets how many; `cargo xtask soak` makes it 1,000.
fn rounds() -> u64 {
    std::env::var("TRACER_TEST_ROUNDS").map_or(12, |rounds| rounds.parse().unwrap())
}

/// A part of the whole that differs from round to round.
fn part_of(whole: Duration, round: u64) -> Duration {
    whole * (round.wrapping_mul(0x9e37_79b9_7f4a_7c15) % 1000) as u32 / 1000
}

/// Only the first visit has the process make system calls, to map the stubs and rings.
#[test]
fn a_first_attach_that_is_killed_at_random_moments_leaves_the_program_right() {
    let (sandbox, mut longest) = (Sandbox::with("churn"), None);
    for round in 0..=rounds() / 2 {
        let mut churn = sandbox.start("./churn");
        churn.ask("busy");
        let options = format!("--pid {} --engine patch --probe ./churn:step_* --system=off", churn.pid());
        let read = |name| fs::read_to_string(format!("/proc/{}/{name}", churn.pid())).unwrap();
        let is_held = || !read("status").contains("TracerPid:\t0\n");
        let recording = Recording::spawn(&mut sandbox.command(&format!("tracer {options}")));
        // The visit takes a millisecond or so, which is too short for a wait that sleeps.
        while !is_held() && !["tracing ", "error"].iter().any(|word| recording.log().contains(word)) {}
        let start = Instant::now();
        while is_held() && longest.is_none_or(|longest| start.elapsed() < part_of(longest, round)) {}
        longest = longest.or(Some(start.elapsed()).filter(|_| read("maps").contains("tracer-stubs")));
        drop(recording);
        wait_until("the collection has gone", || sandbox.tracer("ps").stdout.lines().count() <= 1);
        wait_until("the patches are out", || churn.ask("changed") == 0);
        let again = sandbox.record(&options);
        assert_ne!(churn.ask("rounds changed"), 0, "round {round}: {}", again.log());
        again.stop();
        assert_eq!(
            ["changed", "rounds failures", "faults"].map(|ask| churn.ask(ask)),
            [0; 3],
            "round {round}"
        );
    }
}

#[test]
fn patching_that_is_killed_at_random_moments_leaves_the_program_right() {
    let sandbox = Sandbox::with("churn");
    let mut churn = sandbox.start("./churn");
    churn.ask("busy");
    let options = format!("--pid {} --engine patch --probe ./churn:step_* --system=off", churn.pid());
    let start = Instant::now();
    sandbox.record(&options).stop();
    let whole_round = start.elapsed();
    for round in 0..rounds() {
        let recording = sandbox.record(&options);
        if round % 2 == 0 {
            recording.stop();
        } else {
            // The patches go out and in again without a pause, so that a kill can land in either.
            let moment = part_of(whole_round, round);
            let start = Instant::now();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    // The moment is the test's input, not a wait.
                    std::thread::sleep(moment);
                    recording.signal(Signal::KILL);
                });
                while start.elapsed() < moment {
                    sandbox.tracer("ctl filter set --filter *.*.step_all");
                    sandbox.tracer("ctl filter set");
                }
            });
        }
        wait_until("the patches are out", || churn.ask("changed") == 0);
        wait_until("the collection has gone", || sandbox.tracer("ps").stdout.lines().count() <= 1);
        assert_eq!(churn.ask("rounds failures"), 0, "round {round}");
    }
    assert_eq!(churn.ask("faults"), 0);
}
