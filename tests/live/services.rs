use super::collector::Collector;
use super::*;

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn has_ended(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{}/stat", pid.trim())).map_or(true, |stat| stat.contains(") Z "))
}

#[test]
fn a_simple_service_gets_what_print_shows_as_the_invoking_user() {
    let sandbox = Sandbox::for_work();
    sandbox.run("install -d -m 777 out").succeeded();
    let mut command = sandbox.command(
        "tracer --probe './libwork.so:func(x: i64) -> i64' --probe ./libwork.so:through \
         --service 'echo $(id -u) $TRACER_NAME > out/who; cat > out/events' -- ./work func,500 through,3 threads,10,2",
    );
    command.env("SUDO_UID", NOBODY.to_string());
    let log = Finished::of(&mut command).succeeded().stderr;
    assert!(!log.contains("warning"), "{log}");
    assert_eq!(read(&sandbox, "out/who"), format!("{NOBODY} default\n"));
    let events = lines(&read(&sandbox, "out/events"));
    assert_eq!(count(&events, "exit", "func"), 520);
    assert_eq!(events, sandbox.events(""));
}

#[test]
fn a_slow_service_loses_counted_events_and_the_trace_loses_none() {
    let sandbox = Sandbox::for_work();
    sandbox.run("mkfifo gate").succeeded();
    let (mut target, recording) =
        attach(&sandbox, "--ring-size 32M --service 'read go < gate; cat > events'");
    target.ask("func,100000");
    wait_for_status(&sandbox, "all is recorded", |status| status["events"].as_u64() >= Some(200_000));
    sandbox.write("gate", "go\n");
    wait_for_status(&sandbox, "the queue is empty", |status| {
        ["delivered", "lost"].iter().filter_map(|key| status["services"][0][key].as_u64()).sum::<u64>()
            >= 200_000
    });
    wait_until("the service learns of its loss", || read(&sandbox, "events").contains("slow_service"));
    let log = recording.stop();
    sandbox.report("").assert_exact(&[("func", 100_000)]);
    let text = read(&sandbox, "events");
    let gaps: Vec<_> = text.lines().filter(|line| line.contains("slow_service")).flat_map(lines).collect();
    let lost: u64 = gaps.iter().map(|gap| gap["lost"].as_u64().unwrap()).sum();
    assert_eq!(
        (text.lines().count() - gaps.len()) as u64 + lost,
        sandbox.print("--json").lines().count() as u64
    );
    assert_has(&log.replace(',', ""), &[&format!("lost {lost} events")]);
}

#[test]
fn dead_babbling_and_stuck_services_leave_the_recording_whole() {
    let sandbox = Sandbox::for_work();
    sandbox.write("snapshots.sh", r#"yes '{"command":"snapshot"}'"#);
    let services = "--service 'exit 3' --service yes --service 'cat /dev/zero' --service 'sh snapshots.sh' \
                    --service 'sleep 1000 & echo $! > sleeper; wait' --snapshot-interval 1h";
    let (mut target, recording) = attach(&sandbox, services);
    wait_until("the death is noticed", || recording.log().contains("`exit 3` has ended (status 3)"));
    target.ask("func,5000");
    let status = wait_for_status(&sandbox, "loss and babble are counted", |status| {
        let figure = |index: usize, key: &str| status["services"][index][key].as_u64().unwrap();
        figure(0, "lost") > 9000 && (1..4).all(|index| figure(index, "refused") > 10)
    });
    assert_eq!([0, 4].map(|index| status["services"][index]["running"].as_bool().unwrap()), [false, true]);
    assert_eq!(status["services"][3]["commands"], 1);
    wait_until("the sleeper is known", || read(&sandbox, "sleeper").ends_with('\n'));
    let log = recording.stop();
    assert_has(
        &log,
        &["stdout is for commands", "limit of 64 KiB", "--snapshot-interval", "`yes` did not finish"],
    );
    assert_eq!(log.matches("is refused").count(), 9, "{log}");
    sandbox.report("").assert_exact(&[("func", 5000)]);
    wait_until("what a service started has ended too", || has_ended(&read(&sandbox, "sleeper")));
}

#[test]
fn what_a_service_misses_at_the_end_is_counted() {
    let sandbox = Sandbox::for_work();
    let services =
        r#"--service 'exec <&-; touch deaf' --service 'cat > events; yes | head -n 20000; cat last'"#;
    sandbox.write("last", r#"{"command":"mark","text":"bye"}"#);
    let (mut target, recording) = attach(&sandbox, services);
    wait_until("one has closed its input", || sandbox.path("deaf").exists());
    target.ask("func,5");
    let log = recording.stop();
    let lost: u64 = log.split("deaf` lost ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    // The calls and the stop; earlier notes may have reached its pipe.
    assert!(lost >= 11, "{log}");
    assert_has(&log, &["1 command of the service `cat > events;", "came too late"]);
    assert!(!log.contains("did not finish"), "{log}");
}

#[test]
fn a_runtime_service_steers_within_its_rights() {
    let (sandbox, mut collector) = (Sandbox::for_work(), Collector::start());
    let commands = r#"{"command":"probe_add","spec":"./work:main"}
        {"command":"statsd","target":null}
        {"command":"stop"}
        {"command":"metric","name":"late","kind":"timer","value":-1}
        {"command":"mark","text":"hello"}
        {"command":"metric","name":"orders::new","kind":"counter","value":2}
        {"command":"metric","name":"orders::new","kind":"counter","value":5}
        {"command":"metric","name":"degrees","kind":"gauge","value":-4.5}
        {"version":1,"command":"filter_exclude","pattern":"*.*.other"}
        {"command":"snapshot"}"#;
    sandbox.write("commands", format!("{commands}\n"));
    let options = format!("--statsd {} --service 'cat commands; cat > events'", collector.address());
    let (mut target, recording) = attach(&sandbox, &options);
    wait_for_status(&sandbox, "the commands are obeyed", |status| status["services"][0]["commands"] == 6);
    assert_has(&sandbox.ctl("status"), &["6 commands obeyed, 4 refused"]);
    target.ask("func,3 other,3");
    assert_eq!(recording.stop().matches("a service may not send that command").count(), 3);
    sandbox.report("").assert_exact(&[("func", 3), ("other", 0)]);
    let events = sandbox.events("");
    assert_eq!([count(&events, "mark", "hello"), count(&events, "snapshot", "a service")], [1, 1]);
    let collector = collector.collect();
    assert_eq!((collector.count("tracer.orders_new"), collector.gauge("tracer.degrees")), (7, -4.5));
}

#[test]
fn the_runtime_example_switches_the_interceptor() {
    let sandbox = Sandbox::with("trees zoom_in.py");
    let mut target = sandbox.start("./trees");
    let recording = sandbox.record(&format!(
        "--probe ./trees:web_* --naming prefix --pid {} --overhead off --meter interceptor:default=off \
         --service '/usr/bin/python3 zoom_in.py web.form.C'",
        target.pid()
    ));
    let wait_for_commands = |count: u64| {
        wait_for_status(&sandbox, "flags are set", |status| status["services"][0]["commands"] == count)
    };
    wait_for_commands(1);
    target.ask("A(B) C");
    wait_for_commands(3);
    target.ask("B(A) @A(A)");
    recording.stop();
    assert_eq!(tree(&sandbox.events("")), "C() B(A())");
    assert_eq!(sandbox.report("").sum("A", "calls"), 4);
}

#[test]
fn the_simple_example_logs_slow_calls() {
    let sandbox = Sandbox::with("work libwork.so slow_calls.py");
    let (mut target, recording) = attach(&sandbox, "--service '/usr/bin/python3 slow_calls.py 20'");
    target.ask("nap,30");
    wait_until("the call is logged", || recording.log().contains("slow: 'work._.nap' took "));
    assert!(!recording.stop().contains("warning"));
}

#[test]
fn a_detached_collection_keeps_its_service_and_lets_go_of_the_terminal() {
    let sandbox = Sandbox::for_work();
    let mut target = sandbox.start("./work");
    // This returns only once nothing holds its stderr, or its stdout by another number.
    let options = format!("--probe ./libwork.so:func --pid {} --overhead off --detach", target.pid());
    sandbox.run(&format!(r#"sh -c '"$0" {options} --service "cat > events" 7>&1' tracer"#)).succeeded();
    target.ask("func,7");
    sandbox.ctl("stop");
    assert_eq!(count(&lines(&read(&sandbox, "events")), "exit", "func"), 7);
}
