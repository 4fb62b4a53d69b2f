//! The tracer on a real kernel, as root. It runs on the build machine without `guest`, and in the guests without `host`.

mod arming;
mod budget;
mod collections;
mod guest;
mod host;
mod recording;
mod safety;
mod scopes;
mod snapshots;
mod storage;
mod symbols;

use rustix::process::Signal;
use tracer_tests::*;

/// Traces a running `work`, with no budget.
fn attach(sandbox: &Sandbox, arguments: &str) -> (Target, Recording) {
    let target = sandbox.start("./work");
    let recording = sandbox.record(&format!("--pid {} --overhead off {arguments}", target.pid()));
    (target, recording)
}

/// Traces a command that succeeds.
#[track_caller]
fn trace(sandbox: &Sandbox, arguments: &str) -> Report {
    sandbox.tracer(arguments).succeeded();
    sandbox.report("")
}
