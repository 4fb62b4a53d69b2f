#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| tracer::cli::fuzzing::probe(text));
