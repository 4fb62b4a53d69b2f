//! Every strategy, on known call trees. One collection serves a whole test, and `ctl` changes its chain.

mod model;

use self::model::Rule::{self, *};
use super::*;

const PROBES: &str = "--probe ./trees:{web,db}_* --naming prefix";

struct MeteredRun {
    sandbox: Sandbox,
    target: Target,
    recording: Recording,
    /// Each chain that was set, with what it should keep; `?` leaves that to the test.
    expected: Vec<(String, String)>,
}

/// Without spaces, and without the parentheses of a call that makes none.
fn brief(events: &[Value]) -> String {
    tree(events).replace(' ', "").replace("()", "")
}

impl MeteredRun {
    fn new(arguments: &str) -> Self {
        let sandbox = Sandbox::with("trees");
        let target = sandbox.start("./trees");
        let recording =
            sandbox.record(&format!("--pid {} --overhead off {PROBES} {arguments}", target.pid()));
        Self { sandbox, target, recording, expected: Vec::new() }
    }

    fn case(&mut self, chain: &str, trees: &str, kept: &str) {
        self.sandbox.ctl(&format!("meter set {chain}"));
        self.expected.push((chain.to_owned(), kept.to_owned()));
        self.target.ask(trees);
    }

    /// Checks the cases, and returns each one's events.
    fn finish(self) -> (Sandbox, Vec<Vec<Value>>) {
        self.recording.stop();
        let events = self.sandbox.events("");
        let parts: Vec<_> =
            events.split(|event| event["kind"] == "settings").skip(2).map(<[_]>::to_vec).collect();
        assert_eq!(parts.len(), self.expected.len());
        for ((chain, kept), events) in self.expected.iter().zip(&parts).filter(|((_, kept), _)| kept != "?") {
            assert_eq!(brief(events), *kept, "{chain}");
        }
        (self.sandbox, parts)
    }
}

/// Xorshift, seeded.
fn random(state: &mut u64, below: usize) -> usize {
    *state ^= *state << 13;
    *state ^= *state >> 7;
    *state ^= *state << 17;
    (*state >> 8) as usize % below
}

fn random_trees(state: &mut u64, calls: usize) -> String {
    let (mut trees, mut depth) = (String::new(), 0);
    for _ in 0..calls {
        let returns = (0..depth).take_while(|_| random(state, 10) < 5 + depth / 3).count();
        trees += &format!("{}{}(", ")".repeat(returns), ['A', 'B', 'C', 'D', 'E'][random(state, 5)]);
        depth = depth + 1 - returns;
    }
    trees + &")".repeat(depth)
}

#[test]
fn the_kernel_the_preview_and_a_model_agree_on_random_trees() {
    let rules = [
        EntryPoint('B'),
        ExitPoint('D'),
        TraceDepth(2, 4),
        TierPoint,
        Tiers('A', 'D'),
        CallPoint('C'),
        Outline,
        Kinline,
        NonRecursive,
        NonReentrant,
        TraceCycle,
        Descent(4),
        Recur,
        TracePoint(2),
        Frequency(3),
        Burst(5, 2),
        Warmup(2),
        Initial(15),
        Include('A'),
        Exclude('E'),
        Checkpoint('E'),
    ];
    let mut state = 0x9e37_79b9_7f4a_7c15;
    let trees = random_trees(&mut state, if in_guest() { 90 } else { 400 });
    let mut chains: Vec<Vec<Rule>> = rules.map(|rule| vec![rule]).into();
    chains.push(vec![
        Exclude('E'),
        NonRecursive,
        TraceCycle,
        Kinline,
        Warmup(1),
        Recur,
        Burst(9, 1),
        Descent(2),
    ]);
    for length in [2, 2, 3, 8].into_iter().cycle().take(if in_guest() { 4 } else { 60 }) {
        chains.push((0..length).map(|_| rules[random(&mut state, rules.len())]).collect());
    }
    let mut run = MeteredRun::new("");
    run.sandbox.tracer(&format!("{PROBES} -o whole --name whole -- ./trees {trees}")).succeeded();
    for chain in &chains {
        let (texts, kept): (Vec<_>, _) =
            (chain.iter().map(|rule| rule.text()).collect(), model::metered(chain, &trees).replace("()", ""));
        assert!(
            chain.len() > 1 || !(kept.is_empty() || kept == trees.replace("()", "")),
            "the trees do not try {chain:?}"
        );
        assert_eq!(
            brief(&run.sandbox.events(&format!("whole --meter {}", texts.join(" --meter ")))),
            kept,
            "the preview of {chain:?}"
        );
        run.case(&texts.join(" "), &trees, &kept);
    }
    run.finish();
}

#[test]
fn the_tables_examples_threads_and_flags() {
    let mut run = MeteredRun::new("--meter recur");
    run.case("tier-point", "A(B(D(E(C))))", "A(D(C))");
    run.case("kinline", "A(B(D))", "A(D)");
    run.case("non-recursive", "A(A(A)) A(B(A))", "AA(B(A))");
    run.case("non-reentrant", "A(B(A))", "A(B)");
    run.case("trace-cycle", "A(B(A(B(C))))", "A(B(A))");
    run.case("recur", "AAA @AB", "AA");
    // The stack survives a jump out of it, and recursion past its depth.
    let deep = format!("{}{}", "A(".repeat(170), ")".repeat(170));
    run.case("trace-depth:max=1", &format!("C(B(!)) D(E) {deep} B(C)"), "C!DAB");
    run.case("concurrent", "A(A) &A(w) A(B) . A", "A");
    run.case("same-time:match=db", "A &D(w) B(C) . A", "D(B(C))");
    run.case("trace-permit:permits=1", "&A(B(w)) C(D) . E(!) B @D(^) C", "A(B)E!BD!C");
    run.case("trace-permit:permits=1", &["@D(^) C"; 300].join(" "), &"D!C".repeat(300));
    run.case("spot-check:chance=100%", "A(B)C(D(E))", "AC");
    run.case("checkpoint:mark=go", "A", "B");
    run.sandbox.ctl("mark go");
    run.target.ask("B");

    let pid = run.target.pid();
    run.case("dynamic", "A", "ADEAABDCBC");
    // From the least specific flag to the most; the main thread's id is the process's.
    for (flag, trees) in [
        (format!("off --pid {pid}"), "AD"),
        (format!("on db --pid {pid}"), "ADE"),
        (format!("on --tid {pid}"), "A @B"),
        (format!("off db.table.E --tid {pid}"), "ABDE"),
        (format!("unset --pid {pid}"), "@C"),
    ] {
        run.sandbox.ctl(&format!("meter {flag}"));
        run.target.ask(trees);
    }
    run.target.ask("BEC");
    run.case("interceptor:default=off", "@AD B", "DB");

    let hundreds = "A(B)".repeat(200);
    run.case("random:chance=25%,seed=1", &hundreds, "?");
    run.case("random:chance=1/4,seed=1", &hundreds, "?");
    run.case("spot-check:chance=50%,seed=2", &hundreds, "?");
    let (_, parts) = run.finish();
    let [one, again, spotted] = parts.last_chunk().unwrap();
    assert_eq!(brief(one), brief(again));
    assert!((65..=135).contains(&count(one, "enter", "")));
    assert!(!brief(spotted).contains('('));
    assert!((70..=130).contains(&count(spotted, "enter", "A")));
    assert!((25..=75).contains(&count(spotted, "enter", "B")));
}

fn is_listed(run: &MeteredRun, list: &str, name: &str) -> bool {
    run.sandbox.json("ctl meter list")[list].as_array().unwrap().contains(&json!(name))
}

#[test]
fn strategies_by_cost() {
    let (mut run, calls) = (MeteredRun::new(""), |name: &str, times| name.repeat(times));
    // No call takes a minute, and every call takes no time or more.
    run.case("hotspot:total=1m,self=1m", &calls("A", 300), &calls("A", 250));
    wait_until("A is disabled", || is_listed(&run, "disabled", "web.page.A"));
    assert_has(&run.sandbox.ctl("meter reset"), &["1 disabled function"]);
    run.expected.push(("after a reset".to_owned(), "A".to_owned()));
    run.target.ask("A");
    run.case("hotspot:total=0,self=1m", &calls("A", 1010), &calls("A", 1000));
    run.case(
        "trace-path:total=1m,self=1m exclude:match=none",
        &format!("A(C) {} A(C)", calls("C", 260)),
        &format!("A(C){}A(C)", calls("C", 250)),
    );
    run.case(
        "trace-path:total=1m,self=1m",
        &format!("{} A(C)", calls("C", 260)),
        &format!("{}A", calls("C", 250)),
    );
    run.case("sprint:threshold=1m,run=4,laps=3", &calls("B", 20), &calls("B", 12));
    run.case("sprint:threshold=200ms,run=2,laps=2", "BBB(250)BBBBBBB", &calls("B", 8));
    run.case(
        "inline:below=200ms",
        &format!("{} D(B)", calls("A(B)", 12)),
        &format!("{}AAD(B)", calls("A(B)", 10)),
    );
    run.case(
        "call-prune:below-share=30%",
        &calls("A(B(40)C)", 12),
        &format!("{}A(B)A(B)", calls("A(BC)", 10)),
    );
    // Once the thresholds have been raised by a minute, 250 calls use up a fresh score.
    run.case(
        "auto-tune:match=db,target=1us,step=1m hotspot:total=0,self=0",
        &format!("D(1) D(1100) {}", calls("A", 300)),
        &format!("DD{}", calls("A", 250)),
    );
    run.case(
        "budget:percent=10,cost=100us",
        &format!("{}{} A({})", calls("A(10)", 10), calls("B(2)", 10), calls("B(2)", 80)),
        "?",
    );
    run.case("hotspot:total=0,self=0", &calls("E", 499), &calls("E", 500));
    assert!(!is_listed(&run, "hotspots", "db.table.E"));
    run.target.ask("E");
    wait_until("E is a hotspot", || is_listed(&run, "hotspots", "db.table.E"));

    let (sandbox, parts) = run.finish();
    let disabled = first(&parts[0], "disabled", "A");
    assert_eq!(disabled["strategy"], "hotspot");
    let budgeted = &parts[parts.len() - 2];
    let lessons = budgeted
        .iter()
        .filter(|event| event["kind"] == "exit")
        .take(10)
        .map(|event| event["duration_ns"].as_u64().unwrap());
    let allowance = lessons.sum::<u64>() / 10 / 10 / 100_000;
    assert_eq!(count(budgeted, "enter", "B") - 10, (allowance - 1).min(80));
    assert_eq!(sandbox.report("").row("E")["hotspot"], true);
    assert_eq!(sandbox.report("").row("A")["estimated"], true);
}

#[test]
fn voters_by_the_clock_and_by_readings() {
    let mut run = MeteredRun::new("");
    run.case("interval:gap=1h", "ABAB", "AB");
    run.case("interval:gap=20ms", "A30A", "AA");
    run.case("burst:calls=3,rest=1h", "ABCDE", "ABC");
    run.case("burst:calls=1,rest=20ms", "A30B", "AB");
    run.case("delay:time=1h", "A", "");
    run.case("delay:time=1ms", "A", "A");
    run.case("duty:on=0,period=1s", "A", "");
    run.case("busy:above=1000%", "A", "");
    run.case("busy-thread:above=200%", "A", "");
    run.case("high-memory:above=48M", "A", "");
    run.case("high-memory:below=48M", "A+", "A");
    // A reading takes effect within a tenth of a second or so. The count of calls says when it has.
    let events = |run: &MeteredRun| run.sandbox.json("ctl status")["events"].as_u64().unwrap();
    for (chain, load, trees) in [
        ("high-memory:above=48M", "1", "A"),
        ("busy:above=5%", "&~", "A"),
        ("busy-thread:below=200%", ".", "A"),
    ] {
        run.case(chain, load, "?");
        let before = events(&run);
        wait_until(chain, || run.target.ask(trees) > 0 && events(&run) > before);
    }
    run.case("duty:on=40ms,period=100ms", &"A7".repeat(60), "?");
    let duty = run.finish().1.pop().unwrap();
    let phases: Vec<u64> = duty
        .iter()
        .filter(|event| event["kind"] == "enter")
        .map(|event| event["time_ns"].as_u64().unwrap() % 100_000_000)
        .collect();
    let fits =
        |from: &u64| phases.iter().all(|phase| (phase + 100_000_000 - from) % 100_000_000 < 40_000_000);
    assert!((5..55).contains(&phases.len()), "{phases:?}");
    // An entry whose thread is paused before it is written gets a later time than its vote had.
    assert!(in_guest() || phases.iter().any(fits), "{phases:?}");
}

#[test]
fn a_disabled_function_is_disarmed_and_left_out_of_the_next_definition() {
    let sandbox = Sandbox::for_work();
    sandbox.write("meter.toml", "[product]\nname = 'work'\n[options]\nprobe = 'libwork:{func,rare}'\nmeter = ['hotspot:total=1m,self=1m']");
    let (mut work, recording) = attach(&sandbox, "--def meter.toml");
    work.ask("func,400 rare,7");
    wait_until("func is disarmed", || work.ask("trapped,func") == 0);
    assert_eq!(work.ask("trapped,rare"), 1);
    recording.stop();
    assert_eq!(sandbox.report("").row("func")["disabled_by"], "hotspot");
    assert_has(&sandbox.tracer("report").succeeded().stdout, &["disabled by hotspot)"]);
    sandbox.write("next.toml", sandbox.tracer("report --emit-def").succeeded().stdout);
    let listed = sandbox.json("list --def next.toml");
    assert_eq!(
        listed["functions"].as_array().unwrap().iter().map(|function| &function["name"]).collect::<Vec<_>>(),
        ["work._.rare"]
    );
}

#[test]
fn a_goroutines_permit_comes_back_when_its_process_ends() {
    let sandbox = Sandbox::with("values-go");
    let recording =
        sandbox.record("--probe ./values-go:main.main --meter trace-permit:permits=1 --overhead off");
    for _ in 0..3 {
        // It exits from within `main`.
        sandbox.run("./values-go").succeeded();
        wait_until("the daemon has seen the end", || sandbox.json("ctl status")["processes"] == json!([]));
    }
    recording.stop();
    sandbox.report("").assert_exact(&[("main", 3)]);
}

#[test]
fn only_a_pattern_that_fits_no_function_is_warned_of() {
    let run = MeteredRun::new("--meter exclude:match=A --meter exclude:match=Z");
    let set = run.sandbox.tracer("ctl meter set exclude:match=B exclude:match=Y").succeeded();
    for (said, absent) in [(run.recording.log(), "`Z"), (set.stderr, "`Y")] {
        let warnings: Vec<_> = said.lines().filter(|line| line.contains("matches no")).collect();
        assert_eq!(warnings.len(), 1, "{said}");
        assert!(warnings[0].contains(absent), "{said}");
    }
}
