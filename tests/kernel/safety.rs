//! With default options and `*`, a program behaves as it does untraced, under either engine.

use super::*;

const ENGINES: [&str; 2] = ["uprobe", "patch"];

/// Traces the program at -O2 and at -O0, and hands each trace to `check`. What the level changes does not depend on the kernel.
fn harmless(program: &str, probes: &str, check: impl Fn(&Sandbox, &Report)) {
    let levels = &["O2", "O0"][..if in_guest() { 1 } else { 2 }];
    let engines = &ENGINES[..if probes.contains(" --children") { 1 } else { 2 }];
    for (level, engine) in levels.iter().flat_map(|level| engines.iter().map(move |engine| (level, engine))) {
        let probes = format!("--engine {engine} {probes}");
        let sandbox = Sandbox::with(&format!("{program}-{level} libcallback.so"));
        let program = format!("./{program}-{level}");
        let (plain, traced) = (
            sandbox.run(&program),
            sandbox.tracer(&format!("{} -- {program}", probes.replace('@', &program))),
        );
        assert_eq!(
            (traced.status, &traced.stdout),
            (plain.status, &plain.stdout),
            "{program}: {}",
            traced.stderr
        );
        assert!(!plain.stdout.is_empty(), "{}", traced.stderr);
        assert!(!traced.stderr.contains("cannot arm"), "{}", traced.stderr);
        check(&sandbox, &sandbox.report(""));
    }
}

/// A runtime's thousands of functions would take many minutes to remove with perf links.
fn everything_or(own_code: &str) -> String {
    format!("--probe @:{}", if has_only_perf_links() { own_code } else { "*" })
}

fn tree_of(sandbox: &Sandbox, functions: &str) -> String {
    tree(&sandbox.events(&format!("--filter *.*.{{{functions}}}")))
}

#[test]
fn exceptions_also_through_a_c_library() {
    harmless("throw", "--probe @:* --probe libcallback:*", |sandbox, report| {
        report.assert_exact(&[
            ("main", 1),
            ("catcher", 10),
            ("middle", 10),
            ("thrower", 20),
            ("call_back", 10),
            ("after", 10),
        ]);
        let rounds = "catcher(middle(thrower()) after() call_back(thrower())) catcher(middle(thrower()!)! after() call_back(thrower()!)!)";
        assert_eq!(tree_of(sandbox, "catcher,middle,thrower,after,call_back"), [rounds; 5].join(" "));
    });
}

#[test]
fn the_tree_is_right_when_the_next_call_is_deeper_than_the_unwound_ones() {
    harmless("throw", "--probe @:{middle,thrower,after}", |sandbox, _| {
        let rounds = "middle(thrower()) after() thrower() middle(thrower()!)! after() thrower()!";
        assert_eq!(tree(&sandbox.events("")), [rounds; 5].join(" "));
    });
}

#[test]
fn a_function_that_throws_again_and_again_from_one_place() {
    let sandbox = Sandbox::with("throw-O2 libcallback.so");
    for engine in ENGINES {
        let probes = format!("--engine {engine} --probe ./throw-O2:{{looping,split,dispatch}}");
        let report = trace(&sandbox, &format!("{probes} -- ./throw-O2 insist"));
        report.assert_exact(&[("looping", 5), ("split", 5), ("dispatch", 5)]);
    }
}

#[test]
fn rust_panics() {
    harmless("panic", &everything_or("panic::{main,middle,thrower}"), |sandbox, report| {
        report.assert_exact(&[("panic._.middle", 10), ("panic._.thrower", 10)]);
        assert_eq!(
            tree_of(sandbox, "middle,thrower"),
            ["middle(thrower()) middle(thrower()!)!"; 5].join(" ")
        );
    });
}

#[test]
fn longjmp_and_thread_exit() {
    harmless("jump", "--probe @:*", |sandbox, report| {
        report.assert_exact(&[("catcher", 10), ("thrower", 10), ("quitter", 1)]);
        let rounds = ["catcher(middle(thrower()) after()) catcher(middle(thrower()!)! after())"; 5].join(" ");
        assert_eq!(tree_of(sandbox, "catcher,middle,thrower,after,quitter"), rounds + " quitter()!");
    });
}

#[test]
fn deep_recursion_is_recorded_in_full() {
    let sandbox = Sandbox::with("recurse-O2");
    for engine in ENGINES {
        trace(&sandbox, &format!("--engine {engine} --probe ./recurse-O2:{{descend,after}} -- ./recurse-O2"))
            .assert_exact(&[("descend", 4096)]);
        if !in_guest() {
            assert_eq!(tree(&sandbox.events("")), "descend(".repeat(4096) + &")".repeat(4096) + " after()");
        }
    }
    let report = trace(
        &sandbox,
        "--probe ./recurse-O2:descend --meter trace-depth:min=100,max=299 -- ./recurse-O2 400",
    );
    assert_eq!((report.sum("descend", "calls"), report.sum("descend", "recorded")), (400, 200));
}

#[test]
fn signal_handlers_on_a_stack_of_their_own_and_those_that_unwind() {
    harmless("signals", "--probe @:{bump,escape,work,leaf_spin} --probe @:leaf_load", |sandbox, _| {
        let handled = ["work(bump())"; 3].join(" ");
        assert_eq!(tree(&sandbox.events("")), handled + " work(escape()!)! bump() leaf_spin() leaf_load()!");
    });
}

#[test]
fn code_that_a_self_test_hashes_is_skipped() {
    let sandbox = Sandbox::with("selftest");
    for engine in ENGINES {
        let traced = sandbox
            .tracer(&format!("--engine {engine} --probe ./selftest:{{cipher,outside}} -- ./selftest"))
            .succeeded();
        assert_eq!(traced.stdout, sandbox.run("./selftest").stdout);
        assert_has(&traced.stderr, &["skipping 1 function (cipher)"]);
        sandbox.report("").assert_exact(&[("outside", 1), ("cipher", 0)]);
    }
}

/// The tree of each goroutine or fiber that made one of these calls.
fn fiber_trees(sandbox: &Sandbox, pattern: &str) -> Vec<String> {
    let events = sandbox.events(&format!("--filter {pattern}"));
    let fibers: std::collections::BTreeSet<u64> = events
        .iter()
        .filter(|event| event["kind"] == "enter")
        .filter_map(|event| event["fiber"].as_u64())
        .collect();
    fibers.into_iter().map(|fiber| tree(events.iter().filter(|event| event["fiber"] == fiber))).collect()
}

#[test]
fn fibers_nest_by_themselves() {
    harmless("fibers", "--probe @:*", |sandbox, report| {
        report.assert_exact(&[("body", 3), ("step", 15), ("yield", 15), ("run_round", 6)]);
        assert_eq!(
            fiber_trees(sandbox, "*.*.{body,step}"),
            vec![format!("body({})", ["step()"; 5].join(" ")); 3]
        );
        assert_eq!(tree_of(sandbox, "run_round"), ["run_round()"; 6].join(" "));
    });
}

#[test]
fn fibers_with_a_hand_written_switch_nest_by_themselves() {
    harmless("switches", "--probe @:{body,step,run_round}", |sandbox, _| {
        assert_eq!(
            fiber_trees(sandbox, "*.*.{body,step}"),
            vec![format!("body({})", ["step()"; 4].join(" ")); 3]
        );
        assert_eq!(tree_of(sandbox, "run_round"), ["run_round()"; 5].join(" "));
    });
}

#[test]
fn a_fiber_returns_on_a_thread_that_has_hit_no_probe() {
    let sandbox = Sandbox::with("switches-O2");
    trace(&sandbox, "--probe ./switches-O2:{body,step} --system=off -- ./switches-O2");
    assert_eq!(fiber_trees(&sandbox, "*"), vec![format!("body({})", ["step()"; 4].join(" ")); 3]);
}

#[test]
fn go_stacks_grow() {
    harmless("grow", &everything_or("main.*"), |sandbox, report| {
        report.assert_exact(&[("main._.worker", 8), ("main._.descend", 400)]);
        // The runtime may give a finished goroutine's place to the next.
        assert_eq!(
            fiber_trees(sandbox, "main._.descend").join(" "),
            vec!["descend(".repeat(50) + &")".repeat(50); 8].join(" ")
        );
    });
}

#[test]
fn a_seccomp_allow_list() {
    harmless("seccomp", "--probe @:*", |_, report| report.assert_exact(&[("middle", 10), ("leaf", 10)]));
}

#[test]
fn fork_and_vfork_inside_a_function() {
    harmless("forks", "--probe @:* --no-children", |sandbox, report| {
        report.assert_exact(&[("by_fork", 3), ("by_vfork", 3), ("leaf", 3), ("leave", 0)]);
        assert_eq!(tree_of(sandbox, "by_fork,by_vfork,leaf"), ["by_fork(leaf()) by_vfork()"; 3].join(" "));
    });
    harmless("forks", "--probe @:* --children", |_, report| {
        report.assert_exact(&[("by_fork", 3), ("leaf", 12), ("leave", 3)])
    });
}

#[test]
fn tail_calls_are_followed_where_they_can_be() {
    ENGINES.into_iter().for_each(follow_tail_calls);
}

fn follow_tail_calls(engine: &str) {
    let sandbox = Sandbox::with("tail-O2");
    let traced = |functions: &str| {
        let report = trace(&sandbox, &format!("--engine {engine} {functions} -- ./tail-O2"));
        (tree(&sandbox.events("")), report.sum("direct", "total_ns"))
    };
    let (calls, direct_ns) = traced("--probe ./tail-O2:{direct,conditional,indirect,sleeper,countdown}");
    // `direct` is one jump, so it goes by uprobe, and a call is not followed from one engine into the other.
    let direct = if engine == "patch" { "direct()> sleeper()" } else { "direct(sleeper())" };
    let others = "conditional() conditional(sleeper()) indirect()> sleeper() countdown() countdown()";
    assert_eq!(calls, format!("{direct} {others}"));
    assert!(direct_ns > 15_000_000 || engine == "patch");
    // The rest is a matter of which sites are planned.
    if in_guest() {
        return;
    }
    let (calls, direct_ns) = traced("--probe ./tail-O2:direct");
    assert_eq!(calls, "direct()", "{calls}");
    assert!(direct_ns > 15_000_000, "{calls}");
    assert_eq!(traced("--probe ./tail-O2:{direct,conditional}").0, "direct()> conditional() conditional()>");
    assert_eq!(traced("--probe ./tail-O2:countdown --returns off").0, "countdown countdown");
}

#[test]
fn a_killed_tracer_leaves_the_target_as_it_was() {
    let sandbox = Sandbox::with("many libmany.so");
    let mut many = sandbox.start("./many");
    let (functions, armed) = if has_only_perf_links() { ("many_?", 10) } else { ("many_*", 1000) };
    let recording = sandbox.record(&format!("--pid {} --probe libmany:{functions}", many.pid()));
    wait_until("every wave is armed", || many.ask("trapped") == armed);
    assert_eq!(many.ask("call"), 1000);
    recording.signal(Signal::KILL);
    wait_until("the breakpoints are gone", || {
        assert_eq!(many.ask("call"), 1000);
        many.ask("trapped") == 0
    });
}
