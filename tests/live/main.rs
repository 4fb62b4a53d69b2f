//! StatsD, services and `top`. It runs as root, on the build machine.

mod collector;
mod embedding;
mod services;
mod statsd;
mod top;

use serde_json::Value;
use tracer_tests::*;

/// Traces the library of a running `work`, with no budget unless the arguments give one.
fn attach(sandbox: &Sandbox, arguments: &str) -> (Target, Recording) {
    let (target, budget) =
        (sandbox.start("./work"), if arguments.contains("--overhead") { "" } else { "--overhead off" });
    let recording =
        sandbox.record(&format!("--probe ./libwork.so:* --pid {} {budget} {arguments}", target.pid()));
    (target, recording)
}

#[track_caller]
fn wait_for_status(sandbox: &Sandbox, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let mut status = Value::Null;
    wait_until(what, || {
        status = sandbox.json("ctl status");
        holds(&status)
    });
    status
}

/// Empty if there is no such file yet.
fn read(sandbox: &Sandbox, name: &str) -> String {
    std::fs::read_to_string(sandbox.path(name)).unwrap_or_default()
}
