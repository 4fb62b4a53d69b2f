//! Waits, samples and their stacks.

use std::fs;

use super::*;

fn waits_of<'a>(events: &'a [Value], reason: &str, function: &str) -> Vec<&'a Value> {
    let is_it =
        |event: &&Value| event["kind"] == "wait" && event["reason"] == reason && event["open"] == false;
    events.iter().filter(is_it).filter(|wait| symbols(wait).contains(function)).collect()
}

#[test]
fn each_wait_says_why_on_what_and_who_ended_it() {
    let (sandbox, mut whole, recording) = attach_whole("--probe ./whole:{wait_for_everything,burn}");
    let (sleeps, child) = (whole.ask("burn,100"), whole.ask("wait"));
    recording.stop();
    let events = sandbox.events(&format!("--tid {}", whole.pid()));
    let expected =
        [("pipe", "pipe:["), ("lock", "futex 0x"), ("file_lock", "/early"), ("socket", "tcp:127.0.0.1:")];
    for (reason, object) in expected {
        // The lock's is the last: the barrier before it is a futex too.
        let wait =
            *waits_of(&events, reason, "wait_for_everything").last().unwrap_or_else(|| panic!("no {reason}"));
        assert_has(wait["object"].as_str().unwrap(), &[object]);
        // A packet counts as its sender's only if it arrives within microseconds, which an emulator cannot promise.
        let is_late = wait["woken_by"]["comm"].as_str().is_none_or(|name| name.starts_with("ksoftirqd"));
        if !(reason == "socket" && in_guest() && is_late) {
            assert_eq!(wait["woken_by"]["comm"], "releaser", "{wait}");
        }
        assert_eq!(wait["stack_cut"], false, "{wait}");
        assert!(wait["duration_ns"].as_u64().unwrap() >= 30_000_000, "{wait}");
    }
    let [wait] = waits_of(&events, "child", "wait_for_everything")[..] else {
        panic!("not one wait for the child")
    };
    assert_eq!(
        (&wait["object"], &wait["woken_by"]["pid"]),
        (&json!(format!("process {child}")), &json!(child))
    );

    // They add no row, and split the time of those that there are.
    let report = sandbox.report("");
    assert_eq!((report.rows().len(), sandbox.tracer("report").stdout.lines().count()), (2, 3));
    let parts = |name| ["running_ns", "runnable_ns", "blocked_ns"].map(|part| report.sum(name, part));
    assert_eq!(
        parts("wait_for_everything").iter().sum::<u64>(),
        report.sum("wait_for_everything", "total_ns")
    );
    assert!(parts("wait_for_everything")[2] >= 150_000_000, "{}", report.0);
    // Even a computation can block, on a page or on the lock of its memory map. Its CPU time includes part of each switch.
    let [running_ns, _, blocked_ns] = parts("burn");
    assert!(running_ns >= 75_000_000 && (blocked_ns == 0 || sleeps > 0), "{}", report.0);
}

#[test]
fn stacks_are_whole_without_frame_pointers() {
    let (sandbox, mut whole, recording) = attach_whole("--system=waits,samples");
    whole.ask("nap,3 raise,12 jit");
    // A virtual CPU that is paused uses CPU time, and gives no samples.
    let samples = || sandbox.json("ctl status")["samples"].as_u64().unwrap();
    let before = samples();
    wait_until("it has been sampled", || {
        whole.ask("burn,300");
        samples() >= before + 20
    });
    recording.stop();
    fs::remove_file(format!("/tmp/perf-{}.map", whole.pid())).unwrap();
    let events = sandbox.events("");
    let [deep, signalled, compiled] = waits_of(&events, "sleep", "take_nap")[..] else {
        panic!("not three naps")
    };
    assert_has(
        &symbols(deep),
        &["doze take_nap nap_below nap_below nap_below nap_below obey main ", " _start "],
    );
    assert_has(&symbols(signalled), &["take_nap on_signal ", "kill obey main "]);
    assert_has(&symbols(compiled), &["take_nap compiled at run time nap_in_jit_code obey main "]);
    let inlined = deep["stack"].as_array().unwrap().iter().find(|frame| frame["symbol"] == "doze").unwrap();
    assert!(inlined["inlined"] == true && inlined["location"].as_str().unwrap().contains("whole.c:"));
    assert_eq!(
        (deep.get("woken_by"), &deep["stack_cut"], &signalled["stack_cut"]),
        (None, &json!(false), &json!(false))
    );
    let is_burning = |event: &&Value| event["kind"] == "sample" && symbols(event).contains("burn obey main ");
    assert!(events.iter().filter(is_burning).count() >= 10);
    assert_eq!(sandbox.json("report")["samples"][0]["name"], "burn");
}

#[test]
fn a_short_lived_stripped_program_s_frames_keep_its_build_id() {
    let sandbox = Sandbox::with("whole-stripped");
    sandbox.write("script", "echo nap,1 | ./whole-stripped");
    trace(&sandbox, "-- sh script");
    let events = sandbox.events("");
    let [nap] = waits_of(&events, "sleep", "usleep")[..] else { panic!("not one nap") };
    let is_own = |frame: &&Value| frame["location"].as_str().unwrap().starts_with("whole-stripped+0x");
    let own: Vec<_> = nap["stack"].as_array().unwrap().iter().filter(is_own).collect();
    // The nap, two levels above it, `main` and `_start`.
    assert_eq!((own.len(), &nap["stack_cut"]), (5, &json!(false)));
    assert!(
        own.iter().all(|frame| frame["symbol"] == "?" && frame["build_id"].as_str().unwrap().len() == 40)
    );
}

#[test]
fn a_thread_s_time_adds_up_and_a_quota_is_told_from_a_busy_cpu() {
    let (sandbox, mut whole, recording) = attach_whole("--system=waits");
    let quota = Quota::impose(whole.pid());
    whole.ask("nap,0 burn,100");
    recording.stop();
    drop((whole, quota));
    let report = sandbox.json("report");
    let [elapsed_ns, running_ns, runnable_ns, blocked_ns] =
        ["elapsed_ns", "running_ns", "runnable_ns", "blocked_ns"]
            .map(|part| report["threads"][0][part].as_u64().unwrap());
    assert!((running_ns + runnable_ns + blocked_ns).abs_diff(elapsed_ns) <= elapsed_ns / 50, "{report}");
    assert!(running_ns >= 95_000_000 && runnable_ns >= 300_000_000 && blocked_ns >= 30_000_000, "{report}");
    assert!(!waits_of(&sandbox.events(""), "cpu_quota", "burn").is_empty());
}

#[test]
fn a_thread_that_hung_before_the_tracer_came_is_in_the_trace_and_in_each_snapshot() {
    let sandbox = Sandbox::with("whole");
    let mut whole = sandbox.start("./whole");
    whole.ask("deadlock");
    let recording = sandbox.record(&format!("--pid {} --overhead off", whole.pid()));
    let hung = |trace: &str| {
        let events = sandbox.events(trace);
        events
            .iter()
            .filter(|event| event["held_by"]["pid"] == whole.pid() && symbols(event).contains("lock_both"))
            .count()
    };
    // At the start, and again once they have lasted.
    wait_until("the waits are stated twice", || hung("") >= 4);
    let snapshot = sandbox.ctl("snapshot");
    recording.stop();
    assert!(hung(snapshot.trim()) >= 6);
    assert_eq!(sandbox.json("analyze")["findings"][0]["pattern"], "deadlock");
}

/// A cgroup whose processes get a tenth of a CPU.
struct Quota(String);

impl Quota {
    fn impose(pid: u32) -> Self {
        let is_old = fs::exists("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").unwrap();
        let group = Self(format!("/sys/fs/cgroup/{}tracer-test-{pid}", if is_old { "cpu/" } else { "" }));
        if !is_old {
            fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu").unwrap();
        }
        fs::create_dir(&group.0).unwrap();
        fs::write(format!("{}/{}", group.0, if is_old { "cpu.cfs_quota_us" } else { "cpu.max" }), "10000")
            .unwrap();
        fs::write(format!("{}/cgroup.procs", group.0), pid.to_string()).unwrap();
        group
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
