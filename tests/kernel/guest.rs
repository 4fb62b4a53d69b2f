//! Kernel probes, and what needs an emulated CPU. These must not run on a machine that others use.

use super::*;

fn sandbox() -> Sandbox {
    assert!(in_guest(), "this test probes the kernel, so it runs only in the guests of `cargo xtask test`");
    Sandbox::with("work libwork.so vex")
}

#[test]
fn reads_nest_under_the_user_function_that_made_them() {
    let sandbox = sandbox();
    for how in ["auto", "kprobe", "fentry"] {
        trace(
            &sandbox,
            &format!(
                "--probe kernel:vfs_read --probe libwork:fetch --kernel-attach {how} -- ./work read,1000"
            ),
        );
        let calls = tree(&sandbox.events(""));
        assert!(
            calls.ends_with(&format!("fetch({})", ["vfs_read()"; 1000].join(" "))),
            "{how}: {}",
            &calls[..calls.len().min(300)]
        );
        assert_eq!(sandbox.report("").row("vfs_read")["name"], "kernel.vmlinux.vfs_read");
    }
}

#[test]
fn two_hundred_blocked_threads_add_up() {
    for how in ["auto", "kprobe"] {
        let sandbox = sandbox();
        let (mut work, recording) =
            attach(&sandbox, &format!("--probe kernel:vfs_read --kernel-attach {how}"));
        work.ask("hold,200");
        let open = || {
            sandbox.json("ctl threads")["threads"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|thread| thread["tid"] != work.pid())
                .count()
        };
        wait_until("all are blocked", || open() == 200);
        work.ask("join");
        recording.stop();
        let (report, events) = (sandbox.report(""), sandbox.events(""));
        let of_workers = |kind| {
            events.iter().filter(|event| event["kind"] == kind && event["tid"] != work.pid()).count() as u64
        };
        assert_eq!((of_workers("enter"), of_workers("exit") + of_workers("abandoned")), (200, 200), "{how}");
        assert_eq!(count(&events, "abandoned", ""), report.lost(), "{how}");
        // Later kernels may have kretprobes enough.
        assert!(if how == "auto" { report.lost() == 0 } else { report.lost() > 0 || !has_only_perf_links() });
    }
}

#[test]
fn wide_wildcards_run_under_load() {
    let sandbox = sandbox();
    let recording = sandbox.record(
        "--overhead off --probe kernel:vfs_* --probe kernel:tcp_* --probe kernel:rcu_gp_* --allow-empty",
    );
    assert_has(&recording.log(), &["deny list"]);
    let daemon = recording.pid();
    let mut loads = [sandbox.start("./work"), sandbox.start("./work")];
    loads[0].send("read,3000");
    assert_eq!(loads[1].ask("tcp,300"), 300);
    assert!(loads.into_iter().all(|load| load.finish().success()));
    recording.stop();
    let report = sandbox.report("");
    assert_eq!(report.sum("tcp_sendmsg", "calls"), 300);
    assert!(report.sum("vfs_read", "calls") >= 3300 && report.sum("tcp_v4_rcv", "calls") >= 300);
    assert_eq!(count(&sandbox.events(&format!("--pid {daemon}")), "enter", ""), 0);
}

#[test]
fn functions_of_a_module() {
    let sandbox = sandbox();
    sandbox.run("insmod /dummy.ko numdummies=1").succeeded();
    std::fs::write(
        sandbox.path("script"),
        "for i in 1 2 3; do cat /sys/class/net/dummy0/statistics/rx_bytes; done",
    )
    .unwrap();
    for how in ["kprobe", "fentry"] {
        let report = trace(
            &sandbox,
            &format!("--children --probe kernel:dummy_get_stats64 --kernel-attach {how} -- sh script"),
        );
        report.assert_exact(&[("kernel.dummy.dummy_get_stats64", 3)]);
    }
}

#[test]
fn a_function_that_starts_with_a_vector_instruction() {
    let sandbox = sandbox();
    assert_eq!(sandbox.tracer("--probe ./vex:* -- ./vex").succeeded().stdout, "255\n".repeat(10));
    sandbox.report("").assert_exact(&[("all_equal", 10)]);
}

#[test]
fn values_and_callers_of_kernel_functions() {
    for how in ["fentry", "kprobe"] {
        let sandbox = Sandbox::for_work();
        let probes = if how == "fentry" {
            "--def vfs --filter vfs._.{open,read}"
        } else {
            "--probe kernel:vfs_read --probe kernel:do_sys_openat2 --args"
        };
        let (mut work, recording) =
            attach(&sandbox, &format!("{probes} --kernel-attach {how} --stack --meter trace-depth:max=5"));
        work.ask("read,2 open,/no/such.so");
        recording.stop();
        let (printed, events) = (sandbox.print(""), sandbox.events(""));
        if how == "fentry" {
            assert_eq!(
                shown(&printed, "read")
                    .iter()
                    .filter(|call| call.starts_with(r#"read(name="zero", size=1) = 1  from "#))
                    .count(),
                2
            );
            assert_has(&printed, &[r#"open(dir=-100, path="/no/such.so") = -2 (ENOENT)"#]);
        } else {
            assert_has(
                &printed,
                &[
                    "count=1, pos=0x",
                    r#"do_sys_openat2(dfd=-100, filename="/no/such.so", how=0x"#,
                    "= -2 (ENOENT)",
                ],
            );
        }
        let read =
            events.iter().find(|event| event["args"]["size"] == 1 || event["args"]["count"] == 1).unwrap();
        let symbols: Vec<_> =
            read["stack"].as_array().unwrap().iter().map(|frame| frame["symbol"].as_str().unwrap()).collect();
        assert!(
            symbols[0] == "ksys_read" && symbols.contains(&"do_syscall_64") && symbols.contains(&"read"),
            "{symbols:?}"
        );
    }
}
