//! A runtime service, which excludes each function once a thousand of its calls have been recorded:
//! `sudo target/debug/examples/hush --probe './app:*' -- ./app`

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::process::ExitCode;

use tracer::Event;
use tracer::embed::{Command, Commands, Recorder, RuntimeService};

const ENOUGH: u64 = 1000;

/// Calls, by the function's index.
#[derive(Default)]
struct Hush(HashMap<usize, u64>);

impl RuntimeService for Hush {
    fn event(&mut self, event: &Event, commands: &mut Commands) -> ControlFlow<()> {
        if let Event::Enter(call) = event {
            let (calls, name) = (self.0.entry(call.function.index()).or_default(), &call.function.name);
            *calls += 1;
            // The tracer reports a refusal itself.
            if *calls == ENOUGH && commands.send(Command::filter_exclude(name)).is_ok() {
                let _ = commands.send(Command::mark(format!("enough of {name}")));
            }
        }
        ControlFlow::Continue(())
    }
}

fn main() -> ExitCode {
    let recorder = Recorder::new().runtime_service("hush", Hush::default());
    recorder.run(std::env::args_os().skip(1)).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}
