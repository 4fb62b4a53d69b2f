//! Every released format version still reads, and reads the same.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use super::*;

fn golden(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("golden").join(name)
}

/// Later releases may add fields, and may not change these.
fn contains(actual: &serde_json::Value, expected: &serde_json::Value) -> bool {
    match expected {
        serde_json::Value::Object(fields) => {
            fields.iter().all(|(name, value)| actual.get(name).is_some_and(|own| contains(own, value)))
        }
        serde_json::Value::Array(items) => actual.as_array().is_some_and(|own| {
            own.len() == items.len() && own.iter().zip(items).all(|(own, item)| contains(own, item))
        }),
        _ => actual == expected,
    }
}

#[test]
fn the_golden_trace_of_version_1() {
    let sandbox = Sandbox::with("");
    let parse = |text: &str| {
        text.lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect::<Vec<serde_json::Value>>()
            .into()
    };
    for verb in ["info", "print", "report"] {
        let printed = sandbox.tracer(&format!("{verb} --json {}", golden("v1").display())).succeeded();
        let expected = std::fs::read_to_string(golden(&format!("v1.{verb}.json"))).unwrap();
        assert!(
            contains(&parse(&printed.stdout), &parse(&expected)) && printed.stderr.is_empty(),
            "{verb}: {}",
            printed.stdout
        );
    }
}

#[test]
fn views_for_people() {
    let sandbox = Sandbox::with("");
    let shown = |verb: &str| sandbox.tracer(&format!("{verb} {}", golden("v1").display())).succeeded().stdout;
    assert_has(
        &shown("print"),
        &[
            "THREAD  DURATION  FUNCTION",
            "work.work.main {\n",
            "    work._.func\n",
            "-- mark: golden",
            "(unwound)",
        ],
    );
    assert!(!shown("print --exclude work._").contains("work._.func\n"));
    assert_has(&shown("info"), &["stopped cleanly"]);
    assert!(shown("report --sort calls").lines().nth(1).unwrap().ends_with("work._.func"));
}

#[test]
fn a_closed_pipe_ends_output_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    for verb in ["print", "print --json", "report", "report --json", "info"] {
        let sandbox = Sandbox::with("");
        let mut command = sandbox.command(&format!("tracer {verb} {}", golden("v1").display()));
        let output = command.stdout(writer.try_clone().unwrap()).stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{verb}");
    }
}
