//! Waits and stacks in words.

use tracer_text::is_c_library;
use tracer_trace::model::{Frame, ParkedFrame, Reason, Thread, Values, Wait};

/// `thread 12 (worker)`, or `process 10 (app)` for a first thread.
pub fn who(thread: &Thread) -> String {
    format!(
        "{} {} ({})",
        if thread.pid == thread.tid { "process" } else { "thread" },
        thread.tid,
        thread.comm
    )
}

/// What follows "waits": `for mutex 0x5000`, `to read from pipe:[7]`.
pub fn what(wait: &Wait) -> String {
    let (object, call) = (&wait.object, wait.syscall.as_str());
    match wait.reason {
        Reason::RunQueue => "for a CPU".to_owned(),
        Reason::CpuQuota => "for its cgroup's CPU quota".to_owned(),
        Reason::PageFault => "for a page of memory".to_owned(),
        Reason::Sleep if object.is_empty() => "for a timer".to_owned(),
        Reason::Poll if object.is_empty() => format!("for events, in {call}"),
        _ if object.is_empty() => format!("in {call}"),
        Reason::FileLock => format!("for a lock on {object}"),
        Reason::Lock | Reason::Child | Reason::Sleep | Reason::Poll => format!("for {object}"),
        Reason::Other if call.is_empty() || wait.is_stopped() => format!("for {object}"),
        _ if call.starts_with("accept") => format!("for a connection to {object}"),
        _ if call == "connect" => format!("to connect to {object}"),
        _ if call.starts_with("open") => format!("to open {object}"),
        _ if wait.is_writing() => format!("to write to {object}"),
        _ if ["read", "recv"].iter().any(|word| call.contains(word)) => format!("to read from {object}"),
        _ => format!("in {call} on {object}"),
    }
}

/// The C library's way into the kernel, or a runtime's, which is the same whoever waits.
fn is_plumbing(frame: &Frame) -> bool {
    let is_in = |starts: &[&str], text: &str| starts.iter().any(|start| text.starts_with(start));
    is_c_library(frame.place)
        || frame.place.starts_with("[vdso]")
        || frame.symbol == "_start"
        || is_in(
            &["__", "runtime.", "runtime/", "syscall.", "internal/", "std::sys", Frame::KERNEL],
            frame.symbol,
        )
}

/// The innermost few frames that tell something, as `take_lock < update < main`.
pub fn brief(stack: Values, most: usize) -> String {
    labels_of(&Vec::from_iter(stack.frames()), most)
}

fn labels_of(frames: &[Frame], most: usize) -> String {
    let own = || frames.iter().filter(|frame| !is_plumbing(frame));
    let named =
        |frame: &&Frame| frame.symbol != Frame::UNNAMED && !["_start", Frame::KERNEL].contains(&frame.symbol);
    let mut labels: Vec<&str> = own().filter(named).take(most).map(Frame::label).collect();
    if labels.is_empty() {
        labels.extend(
            frames
                .iter()
                .find(named)
                .filter(|frame| !frame.symbol.starts_with("__libc_start"))
                .map(Frame::label),
        );
        labels.extend(own().next().map(Frame::label));
    }
    labels.join(" < ")
}

/// Likewise, of a parked goroutine.
pub fn parked_in(stack: &[ParkedFrame], most: usize) -> String {
    let frames =
        stack.iter().map(|own| Frame { symbol: &own.symbol, place: &own.location, ..Frame::default() });
    labels_of(&Vec::from_iter(frames), most)
}

/// ` in take_lock < update`, or nothing.
pub fn whereabouts(stack: Values) -> String {
    Some(brief(stack, 3))
        .filter(|frames| !frames.is_empty())
        .map(|frames| format!(" in {frames}"))
        .unwrap_or_default()
}
