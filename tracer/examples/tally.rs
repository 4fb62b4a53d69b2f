//! A simple service, which counts the calls that each function makes of each other:
//! `sudo target/debug/examples/tally --probe './app:*' -- ./app`

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::process::ExitCode;

use tracer::embed::{Recorder, Service};
use tracer::{Consumer, Event};

#[derive(Default)]
struct Pairs(BTreeMap<(String, String), u64>);

impl Consumer for Pairs {
    fn event(&mut self, event: &Event) -> ControlFlow<()> {
        if let Event::Enter(call) = event
            && let Some(caller) = call.callers().next_back()
        {
            *self.0.entry((caller.name.clone(), call.function.name.clone())).or_default() += 1;
        }
        ControlFlow::Continue(())
    }
}

impl Service for Pairs {}

// A service is dropped after its last event.
impl Drop for Pairs {
    fn drop(&mut self) {
        for ((caller, callee), calls) in &self.0 {
            println!("{calls} {} > {}", caller.escape_debug(), callee.escape_debug());
        }
    }
}

fn main() -> ExitCode {
    Recorder::new().service("tally", Pairs::default()).run(std::env::args_os().skip(1)).unwrap_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
    )
}
