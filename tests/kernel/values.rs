//! Arguments, results, tests, resources and callers. Loading the programs is slow in a guest, so a run checks much.

use super::*;

fn probes(object: &str, functions: &[&str]) -> String {
    functions.iter().map(|function| format!("--probe '{object}:{function}' ")).collect()
}

const INTEGERS: &str = "integers(a=-1, b=200, c=-300, d=60000, e=-70000, f=4000000000, g=-5000000000, h=18446744073709551615, i=true) = -1";

#[test]
fn typed_probes_read_each_kind_of_value() {
    let sandbox = Sandbox::with("values-O2 values-go");
    let typed = [
        "integers(a: i8, b: u8, c: i16, d: u16, e: i32, f: u32, g: i64, h: u64, i: bool) -> i32",
        "mixed(ratio: f64, colour: hex32, pointer: ptr) -> i64",
        "text(string: str[10]) -> str",
        "touch(string: str) -> u8",
        "fill(data: out bytes[ret], _, count: out i32) -> i64",
        "buffer(data: bytes[size, 4], size: i32, head: bytes[2] = data)",
        "handle(req->len, flags: i32, req->header.tag, req->next->id, req->url, req->bits, id: i64 = req->0) -> errno",
        "cloned(kept: i32, dropped: i32)",
    ];
    let go = probes(
        "./values-go",
        &[
            "main.greet(count: i64, name: str, small: i8, data: bytes) -> str",
            "main.many(_, _, _, _, _, _, _, _, i: i64, j: i16, k: i32) -> i64",
        ],
    );
    let libc = "--probe 'libc:open(path: str) -> i32'";
    sandbox.install(std::path::Path::new("/lib/x86_64-linux-gnu/libc.so.6"), "libc.so.6");
    let recording = sandbox.record(&format!(
        "{} {go} {} --overhead off",
        probes("./values-O2", &typed),
        libc.replace("libc:", "./libc.so.6:")
    ));
    Finished::of(sandbox.command("./values-O2").env("LD_LIBRARY_PATH", ".")).succeeded();
    sandbox.run("./values-go").succeeded();
    recording.stop();

    let printed = sandbox.print("");
    let expected: [(&str, &[&str]); 11] = [
        ("integers", &[INTEGERS]),
        ("mixed", &["mixed(ratio=<floating point>, colour=0xfffffffe, pointer=0xabc) = -2"]),
        (
            "text",
            &[
                r#"text(string="short") = "result""#,
                r#"text(string="a string o"...) = "result""#,
                r#"text(string=NULL) = "result""#,
                r#"text(string=<unreadable>) = "result""#,
                r#"text(string="\u{1b}[2J\xff") = "result""#,
            ],
        ),
        ("touch", &[r#"touch(string="late") = 108"#]),
        ("fill", &[r#"fill(data=b"\x01\x02\x03", count=77) = 3"#]),
        ("buffer", &[r#"buffer(data=b"\x00\x01\x02\x03"..., size=6, head=b"\x00\x01")"#]),
        (
            "handle",
            &[
                r#"handle(req->len=300, flags=7, req->header.tag="abcde", req->next->id=2, req->url="/index", req->bits=<a bit field>, id=1) = EACCES (error)"#,
                "handle(req->len=<unreadable>, flags=8, req->header.tag=<unreadable>, req->next->id=<unreadable>, req->url=<unreadable>, req->bits=<a bit field>, id=<unreadable>) = EACCES (error)",
            ],
        ),
        ("cloned", &["cloned(kept=9, dropped=<optimised away>)"; 2]),
        ("greet", &[r#"greet(count=-7, name="gopher", small=-3, data=b"\x01\x02") = "gop""#]),
        ("many", &["many(i=9, j=-10, k=-30) = 5"]),
        (
            "open",
            &[
                r#"open(path="/no/such/file") = -1 (ENOENT)"#,
                r#"open(path="/dev/null") = 4"#,
                r#"open(path="/dev/zero") = 4"#,
                r#"open(path="/dev/null") = 5"#,
            ],
        ),
    ];
    expected.into_iter().for_each(|(name, calls)| assert_eq!(shown(&printed, name), calls));

    let events = sandbox.events("");
    let (integers, failed, cut) = (
        first(&events, "enter", "integers"),
        first(&events, "exit", "open"),
        first(&events, "enter", "buffer"),
    );
    assert_eq!(
        [&integers["args"]["h"], &failed["ret"], &failed["error"], &failed["errno"]],
        [&json!(u64::MAX), &json!(-1), &json!("ENOENT"), &json!(2)]
    );
    assert_eq!([&cut["args"]["data"], &cut["truncated"]], [&json!("00010203"), &json!(["data"])]);
    assert_eq!(first(&events, "enter", "mixed")["unreadable"], json!({ "ratio": "floating point" }));
    let report = sandbox.report("");
    assert_eq!([&report.row("open")["errors"], &report.row("text")["errors"]], [&json!(1), &Value::Null]);
}

#[test]
fn debug_info_gives_names_and_types() {
    let sandbox = Sandbox::with("values-O0 values-O2 values-go");
    let each = |object| probes(object, &["integers", "mixed", "big", "touch", "cloned"]);
    let odd = probes("./values-O2", &["after_tight", "foreign"]);
    let recording = sandbox.record(&format!(
        "{odd} {} {} --probe ./values-go:main.greet --args --overhead off",
        each("./values-O0"),
        each("./values-O2")
    ));
    for program in ["./values-O0", "./values-O2", "./values-go"] {
        sandbox.run(program).succeeded();
    }
    recording.stop();
    let printed = sandbox.print("");
    assert_eq!(shown(&printed, "integers"), [INTEGERS; 2]);
    assert_eq!(
        shown(&printed, "mixed"),
        ["mixed(ratio=<floating point>, colour=BLUE, whole=<passed by value>, pointer=0xabc, unused=9) = -2";
            2]
    );
    assert_eq!(shown(&printed, "big"), ["big(first=42) = <passed by value>"; 2]);
    assert_eq!(shown(&printed, "touch"), [r#"touch(string="late") = 108"#; 2]);
    assert_has(&printed, &["after_tight(whole=<", ">, a=3) = 5", "foreign(a=6, b=7) = 13"]);
    let clone = "cloned(kept=9) = <a clone with another convention>";
    assert_eq!(
        shown(&printed, "cloned"),
        ["cloned(kept=9, dropped=1) = 0", "cloned(kept=9, dropped=2) = 0", clone, clone]
    );
    assert_has(&printed, &[r#"greet(count=-7, name="gopher", small=-3, data=<"#, r#"= "gop""#]);
}

#[test]
fn tests_are_decided_in_the_kernel_and_resources_agree_with_getrusage() {
    let sandbox = Sandbox::with("values-O2");
    let typed = probes(
        "./values-O2",
        &[
            "judged(number: i32, path: str) -> i32",
            "outer(ms: i32)",
            "slow(ms: i32)",
            "text(string: str)",
            "fill -> i64",
            "look(row->cells: u32, row->tag, row->status: hex)",
            "counted(start: str[length], length: i64)",
        ],
    );
    sandbox.write(
        "use.toml",
        "[product]\nname = 'use'\n[[event]]\nprobe = './values-O2:consume'\nresources = true",
    );
    let tests = r#"--when 'judged: ret < 0 and path == "/tmp/*" or number == 2' --when '*.*.{outer,slow}: duration > 250ms'
        --when 'look: row != null and row->tag == ABCD' --when 'start == hello' --when 'string == "short"' --error 'fill: ret != 16' --when 'fill: error' --snapshot-on error:*.*.fill"#;
    let finished = sandbox.tracer(&format!("{typed} {tests} --def use.toml -- ./values-O2")).succeeded();
    let (printed, report, events) = (sandbox.print(""), sandbox.report(""), sandbox.events(""));
    let judged = [
        r#"judged(number=2, path="/etc/a") = 2"#,
        r#"judged(number=6, path="/tmp/b") = -6"#,
        r#"judged(number=9, path="/tmp/b") = -9"#,
    ];
    assert_eq!(shown(&printed, "judged"), judged);
    assert_eq!(
        [shown(&printed, "outer"), shown(&printed, "slow"), shown(&printed, "fill")],
        [["outer(ms=300)"], ["slow(ms=300)"], ["fill = 3 (error)"]]
    );
    assert_eq!(
        shown(&printed, "look"),
        [format!(
            r#"look(row->cells=11, row->tag="ABCD", row->status=0x5, row={})"#,
            first(&events, "enter", "look")["args"]["row"].as_str().unwrap()
        )]
    );
    assert_eq!(shown(&printed, "counted"), [r#"counted(start="hello", length=5)"#]);
    // One that cannot be judged does not pass, and is a gap.
    assert_eq!(shown(&printed, "text"), [r#"text(string="short")"#]);
    assert_eq!(first(&events, "gap", "untested")["detail"], "1 call");
    assert_eq!(
        [report.sum("judged", "calls"), report.sum("slow", "calls"), report.sum("fill", "errors")],
        [9, 4, 1]
    );
    assert!(report.sum("slow", "total_ns") > 250_000_000);
    assert_eq!(report.row("slow")["biased"], true);
    assert_eq!(
        report.sum("outer", "self_ns"),
        report.sum("outer", "total_ns") - report.sum("slow", "total_ns")
    );
    assert!(events.is_sorted_by_key(|event| event["time_ns"].as_u64()));
    assert_has(&finished.stderr, &["fill failed with 3"]);

    let own: Vec<u64> = finished.stdout.split_whitespace().map(|number| number.parse().unwrap()).collect();
    let item = |name: &str| first(&events, "exit", "consume")["resources"][name].as_u64().unwrap();
    assert_eq!([item("read_bytes"), item("written_bytes"), item("major_faults")], [5000, 3000, own[3]]);
    // `getrusage` also saw the probes. Times move by ticks, of at most 10 ms, and pages are counted in batches.
    let tick_ns = 10_000_000;
    let (inside_ns, outside_ns) = (1000 * own[7], 1000 * (own[0] + own[1]));
    let cpu_ns = item("user_ns") + item("system_ns");
    assert!(
        inside_ns <= cpu_ns + 2 * tick_ns && cpu_ns <= outside_ns + 2 * tick_ns,
        "{cpu_ns} against {own:?}"
    );
    for (ours, theirs, resolution) in [
        (item("minor_faults"), own[2], 4),
        (item("voluntary_switches"), own[4], 1),
        (item("involuntary_switches"), own[5], 3),
        (item("peak_rss_bytes"), own[6], 2 << 20),
    ] {
        assert!(ours.abs_diff(theirs) <= resolution, "{ours} against {theirs}");
    }
    // Both split the time by the ticks, and `getrusage` has more of it.
    assert!(
        item("user_ns").abs_diff(1000 * own[0])
            <= 3 * tick_ns + outside_ns / 10 + outside_ns.abs_diff(inside_ns),
        "{} against {own:?}",
        item("user_ns")
    );
    assert!(item("voluntary_switches") >= 1);
    assert!(item("peak_rss_bytes") > 32 << 20);
}

#[test]
fn call_sites_and_stacks() {
    let sandbox = Sandbox::with("values-O2");
    let report = trace(
        &sandbox,
        "--calls-from ./values-O2:busy --probe ./values-O2:leaf --stack=4 --sample *.*.getppid=2 -- ./values-O2",
    );
    // `main` calls `getppid` and `middle` too, unseen.
    assert_eq!([report.sum("calls.getppid", "calls"), report.sum("getppid", "recorded")], [6, 3]);
    let events = sandbox.events("");
    assert_eq!(
        tree(&events),
        "leaf() leaf() leaf() getppid() getppid() getppid() getpid() getpid() middle(leaf())"
    );

    let stacks: Vec<_> =
        events.iter().filter(|event| count(std::slice::from_ref(event), "enter", "leaf") == 1).collect();
    let symbols = |event: &Value| {
        event["stack"]
            .as_array()
            .unwrap()
            .iter()
            .map(|frame| frame["symbol"].as_str().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    };
    let seen: Vec<_> = stacks.iter().map(|event| (symbols(event), event["stack_cut"] == true)).collect();
    assert_eq!(
        seen,
        [
            ("middle main", false),
            ("middle main", false),
            ("deep deep deep deep", true),
            ("middle busy main", false)
        ]
        .map(|(names, is_cut)| (names.to_owned(), is_cut))
    );
    assert_eq!(symbols(first(&events, "enter", "getpid")), "busy main");
    let line = include_str!("../fixtures/values/values.c")
        .lines()
        .position(|line| line.contains("The line of the call"))
        .unwrap()
        + 1;
    let top = &sandbox.json("report --callers *.*.leaf")["callers"][0];
    assert_eq!(top["caller"], "middle");
    assert!(top["location"].as_str().unwrap().ends_with(&format!("values.c:{line}")), "{top}");
}

/// What the planning gets right is the same on every kernel, so the guests skip these.
mod host {
    use super::*;

    #[test]
    fn a_c_call_is_an_error_only_if_it_has_set_errno() {
        let sandbox = Sandbox::with("failures libattempt.so");
        sandbox.install(std::path::Path::new("/lib/x86_64-linux-gnu/libc.so.6"), "libc.so.6");
        let libc = [
            "access -> i32",
            "fopen -> ptr",
            "strcmp -> i32",
            "strtol -> i64",
            "getenv -> ptr",
            "mmap -> ptr",
            "ttyname -> str",
        ];
        let own = "--probe ./failures:compare --args --probe './libattempt.so:attempt -> i32'";
        let report =
            trace(&sandbox, &format!("{} {own} --overhead off -- ./failures", probes("./libc.so.6", &libc)));
        let (printed, events) = (sandbox.print(""), sandbox.events(""));
        let outcomes = |name| -> Vec<String> {
            shown(&printed, name).iter().map(|call| call.rsplit_once(" = ").unwrap().1.to_owned()).collect()
        };
        // The second failure leaves errno as it was.
        assert_eq!(outcomes("access"), ["-1 (ENOENT)"; 2]);
        assert_eq!(outcomes("fopen"), ["NULL (ENOENT)"; 2]);
        assert_eq!(outcomes("mmap"), ["0xffffffffffffffff (EINVAL)"]);
        assert_eq!(outcomes("ttyname"), ["NULL (EBADF)"]);
        // The last of these begins in the function's other entry.
        assert_eq!(outcomes("attempt"), ["0", "-1 (EACCES)", "-1 (ENOENT)"]);
        for (name, result) in [("compare", "-1"), ("strcmp", "-1"), ("strtol", "-1"), ("getenv", "NULL")] {
            assert_eq!(outcomes(name).last().unwrap(), result, "{name}");
        }
        assert_eq!(events.iter().filter(|event| event["error"].is_string()).count(), 8);
        assert_eq!(report.row("compare")["errors"], Value::Null);
    }

    #[test]
    fn a_go_error_and_a_rust_err_are_errors() {
        let rust = "flag bytes pair packed float pointer count text boxed nonzero second small niche large";
        for (program, scope, names) in [("results", "results::", rust), ("values-go", "main.", "load fetch")]
        {
            let sandbox = Sandbox::with(&format!("{program} results.dwp"));
            let probes: String =
                names.split(' ').map(|name| format!("--probe ./{program}:{scope}{name} ")).collect();
            trace(&sandbox, &format!("{probes} --args --overhead off -- ./{program}"));
            let printed = sandbox.print("");
            for name in names.split(' ') {
                let judged = |call: &String| (call.contains("(fails=true)"), call.ends_with(" (error)"));
                let calls: Vec<_> = shown(&printed, name).iter().map(judged).collect();
                assert_eq!(calls, [(false, false), (true, true)], "{name} in:\n{printed}");
            }
        }
    }

    #[test]
    fn only_the_parameters_that_the_compiled_function_takes_are_shown() {
        for program in ["variants-O0", "variants-O2"] {
            let sandbox = Sandbox::with(program);
            trace(&sandbox, &format!("--probe ./{program}:{{Plain::*,Door::*,pack*}} --args -- ./{program}"));
            let call = |event: &Value| {
                let shown = |(name, value): (&String, &Value)| match value.as_u64() {
                    Some(number) => format!("{name}={number}"),
                    None => name.clone(),
                };
                let mut arguments: Vec<_> = event["args"].as_object().unwrap().iter().map(shown).collect();
                arguments.sort();
                format!(
                    "{}({})",
                    event["name"].as_str().unwrap().rsplit('.').next().unwrap(),
                    arguments.join(" ")
                )
            };
            let calls: Vec<_> =
                sandbox.events("").iter().filter(|event| event["kind"] == "enter").map(call).collect();
            // Only as the base of another class does a Door take the table of its virtual bases.
            let expected = [
                "Plain(key=1 this)",
                "Door(key=2 this)",
                "Door(__vtt_parm key=3 this)",
                "pack(arg1=5 arg2=6 first=4)",
                "~Door(__vtt_parm this)",
                "~Door(this)",
                "~Plain(this)",
            ];
            assert_eq!(calls, expected, "{program}");
        }
    }
}
