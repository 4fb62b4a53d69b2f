//! What one process has done lately.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use tracer_trace::analyzer::Place;

use super::deed::{Deed, Verb};
use super::names::{base_name, is_installed, is_routine, stem};
use crate::ending::Ending;

/// Of missing files, and as many of other failures.
const KEPT_FAILURES: usize = 48;
/// Stands for the code of a request that the peer closed the connection on.
pub const HANG_UP: &str = "a closed connection";

/// How likely a program is to give up over an error, from 0 to 60.
pub fn gravity(deed: &Deed, code: &str) -> u8 {
    let is_optional = is_routine(&deed.object);
    match (code, deed.verb) {
        ("EMFILE" | "ENFILE", _) if is_optional => 45,
        ("EMFILE" | "ENFILE", _) | ("ENOMEM", Verb::Map | Verb::Spawn | Verb::Run) => 60,
        ("ENOSPC" | "EDQUOT" | "EFBIG" | "EIO", _) if !deed.object.is_empty() => 60,
        // A runtime offers every file to its event loop, and a plain one is always refused.
        _ if is_optional || deed.call == "epoll_ctl" => 0,
        ("ECONNREFUSED" | "ECONNRESET" | "EADDRINUSE" | "EROFS" | "ETXTBSY" | "E2BIG" | HANG_UP, _) => 60,
        ("EAGAIN", Verb::Lock | Verb::Spawn) => 55,
        ("ETIMEDOUT", _) if deed.is_peer => 60,
        ("EACCES" | "EPERM", _) if deed.is_named() => 55,
        ("ENOEXEC" | "ELOOP" | "EISDIR" | "ENAMETOOLONG", _) => 50,
        ("EEXIST", _) if deed.call.starts_with("open") => 50,
        ("EHOSTUNREACH" | "ENETUNREACH" | "EADDRNOTAVAIL" | "EPIPE" | "ENOTEMPTY" | "EBUSY" | "EXDEV", _)
            if deed.verb != Verb::Read =>
        {
            40
        }
        ("EPERM", _) => 30,
        ("ENOENT" | "ENOTDIR", Verb::Look) => 24,
        ("ENOENT" | "ENOTDIR", _) => 30,
        ("EEXIST", _) => 22,
        _ => 0,
    }
}

/// Calls that failed in one way, on one object.
#[derive(Clone)]
pub struct Failure {
    pub call: String,
    pub object: String,
    pub code: String,
    pub gravity: u8,
    pub count: u64,
    pub first: Place,
    pub last: Place,
    /// The process's progress at the last of them, and at its first complaint afterwards.
    pub progress: u64,
    pub complaint: Option<u64>,
}

impl Failure {
    pub fn is_absence(&self) -> bool {
        ["ENOENT", "ENOTDIR"].contains(&self.code.as_str())
    }

    /// A program that is refused may ask again for less, such as only to read, and fail for that much later.
    fn is_refusal(&self) -> bool {
        ["EACCES", "EPERM", "EROFS"].contains(&self.code.as_str())
    }

    /// `openat("/etc/x") fails with EACCES`
    pub fn words(&self) -> String {
        match (self.object.as_str(), self.code.as_str()) {
            (peer, HANG_UP) => format!("{peer} closes the connection without a reply"),
            ("", code) => format!("{} fails with {code}", self.call),
            (object, code) => format!("{}(\"{object}\") fails with {code}", self.call),
        }
    }
}

/// An object, and when it was used.
#[derive(Clone)]
pub struct Mention {
    pub object: String,
    pub place: Place,
    pub progress: u64,
}

#[derive(Default)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    pub parent: Option<u32>,
    pub start_ns: u64,
    /// The trace has its start.
    pub is_launched: bool,
    pub end: Option<(Ending, Place)>,
    /// Who sent its last signal.
    pub sender: Option<u32>,
    pub directory: Option<String>,
    /// It takes connections, or a process that it came from does.
    pub is_server: bool,
    /// How many files it has opened that were new to the run.
    pub progress: u64,
    /// When it last moved data.
    pub active_ns: u64,
    pub failures: VecDeque<Failure>,
    /// The last file or peer that it got data from, other than the system's own files.
    pub input: Option<Mention>,
    /// The peer that it has connected or written to, and not heard from since.
    pub awaited: Option<Mention>,
    /// What it would be trying again if it slept now.
    pub attempt: Option<String>,
    /// By descriptor: where it has connected to.
    pub connections: FxHashMap<i64, String>,
    /// By descriptor: how much it has read from the start of the file, unless it has skipped any.
    pub positions: FxHashMap<i64, Option<u64>>,
}

impl Process {
    /// `git (process 12)`
    pub fn who(&self) -> String {
        format!("{} (process {})", self.name, self.pid)
    }

    pub fn has_failed(&self) -> bool {
        self.end.is_some_and(|(ending, _)| ending != Ending::Status(0))
    }

    pub fn mention(&self, object: &str, place: Place) -> Option<Mention> {
        Some(Mention { object: object.to_owned(), place, progress: self.progress })
    }

    pub fn fail(&mut self, deed: &Deed, code: &str, place: Place) {
        let gravity = gravity(deed, code);
        if gravity == 0 {
            return;
        }
        let known = self.failures.iter().position(|own| own.object == deed.object && own.code == code);
        let (count, first) = known
            .and_then(|known| self.failures.remove(known))
            .map_or((1, place), |old| (old.count + 1, old.first));
        let (call, object, code) = (deed.call.to_owned(), deed.object.clone(), code.to_owned());
        let failure = Failure {
            call,
            object,
            code,
            gravity,
            count,
            first,
            last: place,
            progress: self.progress,
            complaint: None,
        };
        if !failure.is_absence() || !is_installed(&failure.object) {
            self.attempt = Some(failure.words());
        }
        let is_alike = |own: &Failure| own.is_absence() == failure.is_absence();
        if self.failures.iter().filter(|own| is_alike(own)).count() >= KEPT_FAILURES {
            self.failures.iter().position(is_alike).and_then(|oldest| self.failures.remove(oldest));
        }
        self.failures.push_back(failure);
    }

    /// A search ends well once it has found its file, and a failure is made good by a success of the same call.
    pub fn succeed(&mut self, deed: &Deed) {
        let is_found = |own: &Failure| match deed.verb {
            Verb::Look => base_name(&own.object) == base_name(&deed.object),
            _ => {
                stem(&own.object) == stem(&deed.object)
                    && (own.object.contains(base_name(&deed.object))
                        || !is_same_directory(&own.object, &deed.object))
            }
        };
        self.failures.retain(|own| {
            if own.is_absence() {
                !is_found(own)
            } else {
                own.object != deed.object || own.call != deed.call || own.is_refusal()
            }
        });
    }

    pub fn complain(&mut self) {
        for failure in self.failures.iter_mut().rev().take_while(|failure| failure.complaint.is_none()) {
            failure.complaint = Some(self.progress);
        }
    }
}

fn is_same_directory(one: &str, other: &str) -> bool {
    one.strip_suffix(base_name(one)) == other.strip_suffix(base_name(other))
}
