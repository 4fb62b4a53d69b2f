//! What the suites share: a private directory, the tracer run in it, and programs to trace.

mod process;
mod sandbox;
mod trace;

use std::time::{Duration, Instant};

pub use process::{Finished, Recording, Target};
pub use sandbox::{NOBODY, Sandbox, binary, fixture};
pub use trace::{Report, count, tree};

/// Generous, for the emulated guests; a test that passes never waits for it.
const PATIENCE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn assert_has(text: &str, pieces: &[&str]) {
    for piece in pieces {
        assert!(text.contains(piece), "no `{piece}` in:\n{text}");
    }
}

pub fn in_guest() -> bool {
    std::env::var_os("TRACER_TEST_GUEST").is_some()
}

/// Linux 6.1 has no multi links, and takes long over each probe that it removes.
pub fn has_only_perf_links() -> bool {
    rustix::system::uname().release().to_bytes().starts_with(b"6.1.")
}
