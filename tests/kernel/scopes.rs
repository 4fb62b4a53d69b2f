//! Finding the file and the process.

use std::fs;

use super::*;

#[test]
fn a_pid_covers_its_threads_and_leaves_others_alone() {
    let sandbox = Sandbox::for_work();
    let (mut other, mut work) = (sandbox.start("./work"), sandbox.start("./work"));
    work.ask("hold,1");
    let recording =
        sandbox.record(&format!("--pid {} --overhead off --no-children --probe libwork:func", work.pid()));
    work.ask("threads,25,4 child,7");
    assert_eq!((other.ask("func,9 trapped,func"), work.ask("trapped,func")), (0, 1));
    work.ask("fork");
    wait_until("the child's breakpoints are cleared", || work.ask("func,1 trapped,func") == 0);
    work.finish();
    recording.wait();
    sandbox.report("").assert_exact(&[("func", 100)]);
    assert!(sandbox.events("").iter().all(|event| event["pid"] != other.pid()));
}

#[test]
fn with_children_they_are_covered_from_their_first_call() {
    let sandbox = Sandbox::for_work();
    let mut other = sandbox.start("./work");
    let (mut work, recording) = attach(&sandbox, "--children --probe libwork:func");
    assert_has(&recording.log(), &["every process that maps a probed file takes its traps"]);
    other.ask("func,1000");
    let child = work.ask("func,1 child,10 fork");
    work.ask("name,renamed func,1 name,again child,100 exec func,20");
    work.send("exit,5");
    work.finish();
    recording.wait();
    sandbox.report("").assert_exact(&[("func", 132)]);
    let events = sandbox.events(&format!("--pid {child}"));
    let has = |kind: &str, field: &str, value: Value| {
        events.iter().any(|event| event["kind"] == kind && event[field] == value)
    };
    assert!(has("thread_name", "name", "again".into()));
    assert!(has("process", "exec", true.into()));
    assert!(has("process_exit", "status", 5.into()));
    assert!(has("module", "path", sandbox.path("libwork.so").to_str().into()));
    assert!(sandbox.events("").iter().all(|event| event["pid"] != other.pid()));
}

#[test]
fn a_name_is_followed_across_restarts() {
    let sandbox = Sandbox::for_work();
    sandbox.install(&fixture("work"), "tracer-test-service");
    let recording = sandbox.record("--comm tracer-test-service --overhead off --probe ./libwork.so:func");
    for line in ["./tracer-test-service func,3", "./work func,100", "./tracer-test-service threads,2,2"] {
        sandbox.run(line).succeeded();
    }
    recording.stop();
    sandbox.report("").assert_exact(&[("func", 7)]);
}

#[test]
fn a_cgroup_and_a_unit_are_followed_across_restarts() {
    let mounts = fs::read_to_string("/proc/mounts").unwrap();
    let root = mounts.lines().find(|line| line.contains(" cgroup2 ")).unwrap().split(' ').nth(1).unwrap();
    let unit = format!("tracer-test-{}", std::process::id());
    let group = format!("{root}/{unit}.service");
    for scope in [format!("--unit {unit}"), format!("--cgroup /{unit}.service")] {
        let sandbox = Sandbox::for_work();
        fs::create_dir(&group).unwrap();
        let recording = sandbox.record(&format!("{scope} --overhead off --probe ./libwork.so:func"));
        for below in ["", "/worker"] {
            let mut work = sandbox.start("./work");
            work.ask("func,100");
            fs::create_dir_all(format!("{group}{below}")).unwrap();
            fs::write(format!("{group}{below}/cgroup.procs"), work.pid().to_string()).unwrap();
            work.ask("func,4");
            work.finish();
            wait_until("the cgroup can go", || {
                let _ = fs::remove_dir(format!("{group}/worker"));
                fs::remove_dir(&group).is_ok()
            });
        }
        recording.stop();
        sandbox.report("").assert_exact(&[("func", 8)]);
    }
}

fn child_of(pid: u32) -> String {
    let is_child = |path: &std::path::PathBuf| {
        fs::read_to_string(path.join("status"))
            .is_ok_and(|status| status.contains(&format!("PPid:\t{pid}\n")))
    };
    let child = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path()).find(is_child).unwrap();
    child.file_name().unwrap().to_str().unwrap().to_owned()
}

#[test]
fn a_target_in_other_namespaces() {
    let sandbox = Sandbox::for_work();
    fs::create_dir(sandbox.path("inside")).unwrap();
    let script = "mount -t tmpfs none inside && cp work libwork.so inside && exec inside/work";
    let mut work = Target::start(sandbox.command("unshare -m -p -f sh -c").arg(script));
    let pid = child_of(work.pid());
    let recording = sandbox.record(&format!(
        "--pid {pid} --overhead off --probe libwork:func --probe {}:other",
        sandbox.path("inside/libwork.so").display()
    ));
    work.ask("func,3 other,4");
    work.finish();
    recording.wait();
    sandbox.report("").assert_exact(&[("func", 3), ("other", 4)]);
    let events = sandbox.events("");
    let entry = events.iter().find(|event| event["kind"] == "enter").unwrap();
    assert_eq!((entry["pid"].to_string(), &entry["ns_pid"]), (pid, &1.into()));
}

#[test]
fn the_tracer_inside_a_namespace_where_ids_are_reused() {
    let sandbox = Sandbox::for_work();
    let again = "echo 499 > /proc/sys/kernel/ns_last_pid; ./work";
    fs::write(sandbox.path("script"), format!("{again} func,2 exit,1; {again} name,second func,3; true"))
        .unwrap();
    sandbox
        .run("unshare -m -p -f --mount-proc tracer --children --probe ./libwork.so:func -- sh script")
        .succeeded();
    sandbox.report("").assert_exact(&[("func", 5)]);
    let events = sandbox.events("--pid 500");
    let story: Vec<_> = events
        .iter()
        .filter_map(|event| event["kind"].as_str().filter(|kind| ["enter", "process_exit"].contains(kind)))
        .collect();
    assert_eq!(story, ["enter", "enter", "process_exit", "enter", "enter", "enter", "process_exit"]);
    assert!(events.iter().filter(|event| event["kind"] == "enter").all(|event| event["tid"] == 500));
}

#[test]
fn a_library_deleted_or_replaced_while_mapped() {
    for is_replaced in [false, true] {
        let sandbox = Sandbox::for_work();
        let mut work = sandbox.start("./work");
        fs::remove_file(sandbox.path("libwork.so")).unwrap();
        if is_replaced {
            sandbox.install(&fixture("libwork2.so"), "libwork.so");
        }
        let recording = sandbox.record(&format!(
            "--pid {} --overhead off --probe libwork:func --probe ./libwork.so:through",
            work.pid()
        ));
        work.ask("func,3 through,4");
        recording.stop();
        sandbox.report("").assert_exact(&[("func", 3), ("through", 4)]);
    }
}

#[test]
fn a_library_replaced_during_a_collection() {
    let sandbox = Sandbox::for_work();
    let mut old = sandbox.start("./work");
    let recording = sandbox.record("--overhead off --probe ./libwork.so:through");
    sandbox.install(&fixture("libwork2.so"), "libwork.so");
    wait_until("the new file is armed", || recording.log().contains("is new"));
    sandbox.run("./work through,10").succeeded();
    old.ask("through,1");
    recording.stop();
    sandbox.report("").assert_exact(&[("through", 11)]);
    assert_eq!(count(&sandbox.events(""), "gap", "unarmed"), 1);
}

#[test]
fn a_library_overwritten_in_place_never_runs_with_its_old_probes() {
    let sandbox = Sandbox::for_work();
    let recording = sandbox.record("--overhead off --probe ./libwork.so:{through,nap}");
    sandbox.run("./work through,1").succeeded();
    let mut file = fs::File::options().write(true).open(sandbox.path("libwork.so")).unwrap();
    assert_eq!(sandbox.run("./work through,100").succeeded().stdout.lines().count(), 1);
    std::io::Write::write_all(&mut file, &fs::read(fixture("libwork2.so")).unwrap()).unwrap();
    sandbox.run("./work through,100 nap,0").succeeded();
    drop(file);
    wait_until("the new code is armed", || recording.log().contains("is new"));
    sandbox.run("./work through,10").succeeded();

    // A writer that changes nothing leaves a gap, and the same probes.
    drop(fs::File::options().write(true).open(sandbox.path("libwork.so")).unwrap());
    wait_until("the probes are back", || sandbox.print("").contains("was open for writing"));
    sandbox.run("./work through,1000").succeeded();
    assert_has(&recording.stop(), &["has been overwritten"]);
    sandbox.report("").assert_exact(&[("through", 1011), ("nap", 0)]);
    assert_eq!(count(&sandbox.events(""), "gap", "unarmed"), 2);
}

#[test]
fn a_mapped_file_whose_name_is_not_utf8_hides_no_other() {
    let sandbox = Sandbox::for_work();
    sandbox.install(&fixture("libwork2.so"), "plugins/libplugin.so");
    let mut work = sandbox.start("./work");
    work.ask("inspect,x open,plugins/libplugin.so");
    let recording = sandbox.record(&format!("--pid {} --overhead off --probe libplugin:func", work.pid()));
    work.ask("opened,plugins/libplugin.so,6");
    recording.stop();
    sandbox.report("").assert_exact(&[("func", 6)]);
}

#[test]
fn the_invoking_user_cannot_point_a_probe_at_another_file() {
    let sandbox = Sandbox::with("libwork.so libwork2.so");
    let recording = Recording::start(
        sandbox.command("tracer --probe ./libwork.so:func").env("SUDO_UID", NOBODY.to_string()),
    );
    std::os::unix::fs::symlink("libwork2.so", sandbox.path("link")).unwrap();
    std::os::unix::fs::lchown(sandbox.path("link"), Some(NOBODY), None).unwrap();
    fs::rename(sandbox.path("link"), sandbox.path("libwork.so")).unwrap();
    wait_until("it is refused", || recording.log().contains("would widen"));
    assert_eq!(sandbox.json("ctl status")["armed"], 1);
}

#[test]
fn a_library_opened_later() {
    let sandbox = Sandbox::for_work();
    sandbox.install(&fixture("libwork2.so"), "plugins/libplugin.so");
    trace(&sandbox, "--lib-path plugins --probe libplugin:func -- ./work opened,plugins/libplugin.so,6")
        .assert_exact(&[("plugin._.func", 6)]);
    let events = sandbox.events("");
    assert!(
        events
            .iter()
            .any(|event| event["kind"] == "module"
                && event["path"].as_str().unwrap().ends_with("libplugin.so"))
    );
    assert_eq!(count(&events, "gap", ""), 0);

    // Where its file is not known beforehand, it is armed once it is seen, and the time until then is a gap.
    let (mut work, recording) = attach(&sandbox, "--allow-empty --probe libplugin:func");
    work.ask("open,plugins/libplugin.so");
    wait_until("the library is armed", || recording.log().contains("is new"));
    work.ask("opened,plugins/libplugin.so,5");
    recording.stop();
    sandbox.report("").assert_exact(&[("func", 5)]);
    assert_eq!(count(&sandbox.events(""), "gap", "unarmed"), 1);
}
