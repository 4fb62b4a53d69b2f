//! What needs Debian's programs, or the speed of a real CPU.

mod containers;
mod debuginfod;
mod patched;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::*;

const SCRIPT: &str = "create table t(a, b); create index i on t(b);
    with recursive c(x) as (select 1 union all select x + 1 from c where x < 200) insert into t select x, printf('%x', x * 7919) from c;
    select count(*), max(b) from t where b like '%a%'; select json_group_array(a) from t where a < 4;";

/// With private copies of Debian's libraries, which its programs find by `LD_LIBRARY_PATH=.`.
fn with_libraries(libraries: &[&str]) -> Sandbox {
    let sandbox = Sandbox::with("throw-O2 libcallback.so referee");
    libraries
        .iter()
        .for_each(|name| sandbox.install(&Path::new("/usr/lib/x86_64-linux-gnu").join(name), name));
    std::fs::write(sandbox.path("script.sql"), SCRIPT).unwrap();
    sandbox
}

fn calls_by_function(sandbox: &Sandbox) -> BTreeMap<(String, String), Option<u64>> {
    let calls = |row: &Value| ((row["name"].to_string(), row["symbol"].to_string()), row["calls"].as_u64());
    sandbox.report("").rows().iter().map(calls).collect()
}

const SQLITE: &str = "/usr/bin/sqlite3 -init script.sql :memory: .quit";

#[test]
fn sqlite_counts_agree_with_bpftrace() {
    let sandbox = with_libraries(&["libsqlite3.so.0"]);
    let report =
        trace(&sandbox, &format!("--probe libsqlite3:sqlite3_* --env LD_LIBRARY_PATH=. -- {SQLITE}"));
    for row in report.rows() {
        assert_eq!(row["object"], sandbox.path("libsqlite3.so.0").to_str().unwrap());
        assert_eq!(row["unwound"], 0, "{row}");
    }
    let (events, names) = (sandbox.events(""), ["sqlite3_step", "sqlite3_free", "sqlite3_prepare_v2"]);
    assert_eq!(count(&events, "enter", ""), count(&events, "exit", ""));
    assert_has(&tree(&events), &["sqlite3_snprintf(sqlite3_vsnprintf(sqlite3_str_vappendf("]);

    let probe = |name| {
        format!("uprobe:{}:{name} {{ @{name} = count(); }}", sandbox.path("libsqlite3.so.0").display())
    };
    let mut bpftrace = sandbox.command("bpftrace -e");
    let counted = Finished::of(
        bpftrace
            .arg(names.map(probe).join(" "))
            .args(["-c", &format!("/usr/bin/env LD_LIBRARY_PATH=. {SQLITE}")]),
    )
    .succeeded();
    for name in names {
        assert_has(&counted.stdout, &[&format!("@{name}: {}\n", report.sum(name, "recorded"))]);
    }
}

#[test]
fn moved_entries_count_as_first_instructions_do_over_whole_libraries() {
    let sandbox = with_libraries(&["libsqlite3.so.0", "libstdc++.so.6", "libc.so.6", "libgcc_s.so.1"]);
    for (probes, command) in [
        ("--probe libsqlite3:*", SQLITE),
        ("--probe libstdc++:* --probe libgcc_s:* --probe libc:*", "./throw-O2"),
    ] {
        let plain = sandbox.run(command);
        let [moved, first] = ["cheapest", "first"].map(|entries| {
            let traced = sandbox.tracer(&format!(
                "{probes} --entries {entries} --ring-size 64M --env LD_LIBRARY_PATH=. -- {command}"
            ));
            assert_eq!((traced.status, &traced.stdout), (plain.status, &plain.stdout), "{}", traced.stderr);
            assert!(!traced.stderr.contains("cannot arm"), "{}", traced.stderr);
            calls_by_function(&sandbox)
        });
        assert!(first.len() > 50);
        assert_eq!(moved, first);
    }
}

#[test]
fn moved_entries_see_the_arguments_that_first_instructions_do() {
    let sandbox = with_libraries(&["libsqlite3.so.0", "libstdc++.so.6"]);
    for (library, command, least) in
        [("libsqlite3.so.0", SQLITE, 1000), ("libstdc++.so.6", "./throw-O2", 100)]
    {
        let [first, moved] = ["first", "cheapest"].map(|entries| {
            let listed = sandbox.json(&format!("list --probe ./{library}:* --entries {entries}"));
            let sites = listed["functions"]
                .as_array()
                .unwrap()
                .iter()
                .flat_map(|function| function["sites"].as_array().unwrap());
            let mut addresses: Vec<u64> = sites
                .filter(|site| site["entry"] == true)
                .map(|site| site["address"].as_u64().unwrap())
                .collect();
            addresses.sort_unstable();
            addresses
        });
        assert_eq!(first.len(), moved.len());
        let pairs: String = first
            .iter()
            .zip(&moved)
            .filter(|(first, moved)| first != moved)
            .map(|(first, moved)| format!("{first} {moved}\n"))
            .collect();
        std::fs::write(sandbox.path("pairs"), pairs).unwrap();
        let verdict = Finished::of(
            sandbox.command(&format!("./referee pairs {library} {command}")).env("LD_LIBRARY_PATH", "."),
        )
        .succeeded();
        assert!(verdict.stdout.lines().last().unwrap().parse::<u32>().unwrap() > least, "{}", verdict.stdout);
    }
}

#[test]
fn ten_million_events_in_four_mebibytes() {
    const MAX: u64 = 4 << 20;
    let sandbox = Sandbox::for_work();
    let (mut work, recording) = attach(
        &sandbox,
        "--probe libwork:{func,rare} --returns trampoline --max-size 4MiB --files 8 --ring-size 64M",
    );
    for _ in 0..500 {
        work.ask("func,9999 rare,1");
        assert!(sandbox.size_of("tracer.data") <= MAX);
    }
    assert_has(&recording.stop(), &["recorded 10,000,000 events, lost 0"]);
    // A block is at most an eighth of a file.
    assert!((MAX / 8 * 7 / 8 * 7..=MAX).contains(&sandbox.size_of("tracer.data")));
    let printed = sandbox.tracer("print").succeeded();
    let stretches: Vec<usize> =
        printed.stdout.split("work._.rare").map(|stretch| stretch.matches("work._.func\n").count()).collect();
    let [_, whole @ .., 0] = &stretches[..] else { panic!("the newest call is missing") };
    assert!(whole.len() > 50, "{whole:?}");
    assert!(whole.iter().all(|&calls| calls == 9999), "{whole:?}");
    assert!(printed.stderr.is_empty(), "{whole:?}");

    let alone = |(path, _): &(std::path::PathBuf, u64)| sandbox.json(&format!("info {}", path.display()));
    let infos: Vec<_> = sandbox.file_sizes("tracer.data").iter().map(alone).collect();
    for info in &infos {
        assert_eq!(info["settings"]["probes"][0], "libwork:{func,rare}");
        assert_eq!(info["processes"][0]["name"], "work");
    }
    assert_eq!(
        infos.iter().map(|info| info["events"].as_u64().unwrap()).sum::<u64>(),
        sandbox.json("info")["events"]
    );
}

/// `TRACER_TEST_KILLS` sets how many; `cargo xtask soak` makes it 200.
#[test]
fn runs_killed_at_random_moments_lose_only_their_last_second() {
    let kills: u64 = std::env::var("TRACER_TEST_KILLS").map_or(12, |kills| kills.parse().unwrap());
    let now_ns = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64;
    let run = |seed: u64| {
        let (sandbox, wrap) =
            (Sandbox::for_work(), ["flip", "in-place", "flip --files 2"][seed as usize % 3]);
        let (mut work, recording) =
            attach(&sandbox, &format!("--probe libwork:{{func,rare}} --max-size 128KiB --wrap {wrap}"));
        // The moment is the test's input, not a wait.
        let lifetime = Duration::from_millis(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) % 2000);
        let (start_ns, calls) = (now_ns(), if seed.is_multiple_of(2) { 300 } else { 3 });
        while now_ns() < start_ns + lifetime.as_nanos() as u64 {
            work.ask(&format!("func,{calls} rare,1 pause,2"));
        }
        let killed_ns = now_ns();
        drop(recording);
        let events = sandbox.events("");
        let calls_made = tree(events.iter().filter(|event| event["kind"] == "enter"));
        let stretches: Vec<_> =
            calls_made.split("rare").map(|stretch| stretch.matches("func").count()).collect();
        assert!(
            stretches.iter().skip(1).rev().skip(1).all(|&stretch| stretch == calls),
            "seed {seed}: {stretches:?}"
        );
        let last_ns = events
            .iter()
            .rfind(|event| event["kind"] == "enter")
            .map_or(start_ns, |event| event["time_ns"].as_u64().unwrap());
        assert!(last_ns + 1_000_000_000 >= killed_ns, "seed {seed}");
        assert_eq!(count(&events, "gap", ""), 0, "seed {seed}");
    };
    (0..kills).for_each(run);
}

/// The budget allows about three times this burst, even on a busy machine, where a trap costs more.
#[test]
fn the_default_budget_lets_a_burst_of_a_hundred_calls_through() {
    let sandbox = Sandbox::with("foo_app libfoo.so");
    let mut app = sandbox.start("./foo_app");
    let recording = sandbox.record("--probe libfoo:func --filter gui.*");
    app.ask("9");
    recording.stop();
    sandbox.report("").assert_exact(&[("gui.MainForm.func", 36), ("gui.PreferencesForm.func", 72)]);
}

#[test]
fn the_bundled_definitions_on_debians_programs() {
    let sandbox = with_libraries(&["libsqlite3.so.0", "libc.so.6"]);
    sandbox.write(
        "bad.sql",
        "create table t(a unique);\ninsert into t values(1);\ninsert into t values(1);\n.import absent.csv t\n",
    );
    sandbox.tracer(
        "--def sqlite --def libc-io --env LD_LIBRARY_PATH=. -- /usr/bin/sqlite3 -init bad.sql :memory: .quit",
    );
    let printed = sandbox.print("");
    let inserts: Vec<_> = shown(&printed, "statement")
        .into_iter()
        .filter(|call| call.contains(r#"sql="insert into t values(1);""#))
        .collect();
    assert_eq!(inserts.len(), 2, "{printed}");
    assert!(inserts[0].ends_with("= SQLITE_OK"), "{printed}");
    assert!(inserts[1].ends_with("= SQLITE_CONSTRAINT (error)"), "{printed}");
    assert_has(
        &printed,
        &[
            r#"= SQLITE_CONSTRAINT (error)  [sql="insert into"#,
            r#"libc.file.open(path="absent.csv", flags=0x0) = -1 (ENOENT)"#,
        ],
    );
    assert!(!printed.contains("lost"), "{printed}");
    assert!(sandbox.report("").sum("statement", "total_ns") > 0);

    let report = trace(
        &sandbox,
        "--def malloc --def pthread --event-set all --env LD_LIBRARY_PATH=. -- /usr/bin/sqlite3 :memory: .quit",
    );
    assert!(report.sum("malloc._.malloc", "recorded") > 0);
    assert!(report.sum("pthread.mutex.lock", "recorded") > 0);
}

#[test]
fn debians_python_fires_its_static_probes() {
    let sandbox = Sandbox::with("");
    sandbox.install(Path::new("/usr/bin/python3"), "python3");
    sandbox.write("script.py", "def twice(): pass\nfor _ in range(7): twice()\n");
    let probe = "usdt:./python3:python:function__return(file: str, function: str, line: i32)";
    trace(
        &sandbox,
        &format!(
            "--probe '{probe}' --when 'function == twice' --env PYTHONHOME=/usr -- ./python3 -S script.py"
        ),
    );
    let calls = shown(&sandbox.print(""), "function__return");
    assert_eq!(calls.len(), 7, "{calls:?}");
    assert!(calls.iter().all(|call| call.ends_with(r#"script.py", function="twice", line=1)"#)), "{calls:?}");
}

#[test]
fn calls_beyond_the_depth_limit_are_counted_and_reported() {
    let sandbox = Sandbox::with("recurse-O2");
    let traced = sandbox.tracer("--probe ./recurse-O2:descend -- ./recurse-O2 8200").succeeded();
    assert_has(&traced.stderr, &["8 calls nested too deep"]);
    let report = sandbox.report("");
    assert_eq!((report.sum("descend", "calls"), report.sum("descend", "timed")), (8200, 8192));
}
