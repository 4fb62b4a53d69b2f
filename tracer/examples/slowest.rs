//! An analyzer of your own, which finds the slowest call: `cargo run --example slowest -- tracer.data`

use tracer::{Analyzer, Coverage, Event, Finding, Place};

#[derive(Default)]
struct Slowest(Option<(u64, String, Place)>);

impl Analyzer for Slowest {
    fn event(&mut self, event: &Event, coverage: &Coverage) {
        // Own time includes callees that were not recorded, so a call that spans a gap proves nothing.
        if let Event::Exit(call, exit) = event
            && exit.end.is_seen()
            && self.0.as_ref().is_none_or(|(most_ns, ..)| exit.self_ns > *most_ns)
            && !coverage.has_gap(call.start_ns, exit.time_ns)
        {
            self.0 = Some((exit.self_ns, call.function.name.clone(), Place::of(call, call.start_ns)));
        }
    }

    fn findings(&mut self, _: &Coverage) -> Vec<Finding> {
        let finding =
            |(ns, name, place)| Finding::new("slowest", 50, format!("{name} took {ns} ns")).at(place);
        self.0.take().map(finding).into_iter().collect()
    }
}

fn main() -> Result<(), tracer::Error> {
    let path = std::env::args_os().nth(1).unwrap_or("tracer.data".into());
    for finding in tracer::analyze(path, &mut Slowest::default())? {
        println!("{}: {}", finding.pattern, finding.summary.escape_debug());
    }
    Ok(())
}
