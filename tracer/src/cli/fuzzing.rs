//! Ways in for the fuzz targets. Each takes what a user or a client could send.

use tracer_record::protocol::{Request, to_line};
use tracer_spec::definition::{Definition, Source};
use tracer_spec::{Condition, MapRule, MeterSpec, Pattern, ProbeSpec, SampleRule, TestRule, units};
use tracer_symbols::demangle::SourceName;

/// Also takes the text as a symbol, since those are as untrusted as probes are.
pub fn probe(text: &str) {
    if let Ok(spec) = text.parse::<ProbeSpec>() {
        // `ctl` sends a probe as text, so it must read back as itself.
        assert_eq!(spec.to_string().parse::<ProbeSpec>().map(|again| again.object).ok(), Some(spec.object));
    }
    let _ = (text.parse::<MapRule>(), Source::new("", text.as_bytes()).and_then(Definition::parse));
    let _ = [false, true].map(|is_go| SourceName::of(text, is_go).signature());
}

/// With everything else that holds a pattern, or a quantity.
pub fn pattern(text: &str) {
    if let Ok(pattern) = text.parse::<Pattern>() {
        assert!(pattern.to_string().parse::<Pattern>().is_ok_and(|again| again.is_same_as(&pattern)));
        pattern.matches("gui.forms::Main.draw");
    }
    let _ = (text.parse::<SampleRule>(), text.parse::<Condition>().map(|condition| condition.label()));
    let _ = (text.parse::<MeterSpec>(), text.parse::<TestRule>(), text.parse::<tracer_spec::System>());
    let _ = (units::size(text), units::duration(text), units::overhead(text));
}

/// One line from a client.
pub fn control(line: &[u8]) {
    if let Ok(request) = Request::parse(line) {
        assert!(Request::parse(&to_line(&request)).is_ok());
    }
}

/// What a traced process can put in its mappings, its command line, its map of JIT code, and the patch engine's memory.
pub fn process(bytes: &[u8]) {
    let _ = tracer_symbols::processes::mapping::parse(1, bytes);
    tracer_symbols::perf_map::PerfMap::default().add(bytes);
    let _ = tracer_text::mask::process_command(bytes, 4096);
    tracer_record::source::read_forged_memory(bytes);
}
