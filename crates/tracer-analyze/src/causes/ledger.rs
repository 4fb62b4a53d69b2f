//! The processes of a run, and the files and peers that they used.

use rustc_hash::FxHashMap;
use tracer_trace::analyzer::Place;
use tracer_trace::model::{Call, End, Event, Note};

use super::deed::{Deed, Verb};
use super::names::{is_installed, is_library, is_routine, is_volatile};
use super::process::{HANG_UP, Process};
use crate::ending::Ending;

const MAX_PROCESSES: usize = 1 << 14;
const MAX_OBJECTS: usize = 1 << 17;
const MAX_DESCRIPTORS: usize = 1 << 12;
const STDOUT: i64 = 1;
const STDERR: i64 = 2;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    File,
    Program,
    Peer,
}

/// How a run used one file or peer.
#[derive(Default)]
pub struct Usage {
    pub kind: Kind,
    /// Who first took it in, or else who first asked for it; and where.
    pub actor: String,
    pub place: Place,
    /// How the first use failed, if it did.
    pub error: Option<String>,
    /// It was read, run or connected to, as it was before the run.
    pub is_input: bool,
    /// The run has changed it since, or made it.
    pub is_changed: bool,
    /// The most that was read of it in one go, and whether that reached its end.
    pub extent: u64,
    pub is_extent_whole: bool,
    pub bytes_read: u64,
    /// The size of its first listing, if it is a directory.
    pub bytes_listed: u64,
    pub calls: u64,
}

#[derive(Default)]
pub struct Ledger {
    pub processes: FxHashMap<u32, Process>,
    pub root: Option<u32>,
    pub first_directory: Option<String>,
    pub objects: FxHashMap<String, Usage>,
    /// By program: how often it was started.
    pub starts: FxHashMap<String, u64>,
    pub bytes_printed: u64,
    /// Not every system call is here.
    pub is_partial: bool,
}

impl Ledger {
    pub fn root(&self) -> Option<&Process> {
        self.processes.get(&self.root?)
    }

    pub fn ending(&self) -> Option<Ending> {
        Some(self.root()?.end?.0)
    }

    /// The nearest ancestor that runs another program, and no mere shell.
    pub fn starter_of(&self, process: &Process) -> Option<&Process> {
        let parent = |child: &Process| self.processes.get(&child.parent?);
        std::iter::successors(parent(process), |child| parent(child))
            .take(64)
            .find(|own| own.name != process.name && !["sh", "dash"].contains(&own.name.as_str()))
    }

    pub fn see(&mut self, event: &Event) {
        match event {
            Event::Exit(call, exit) if exit.end == End::Return && call.function.is_syscall() => {
                self.call(call)
            }
            Event::Note(time_ns, note) => self.note(*time_ns, note),
            Event::Reminder(time_ns, note @ Note::Process { pid, .. })
                if !self.processes.contains_key(pid) =>
            {
                self.note(*time_ns, note)
            }
            _ => {}
        }
    }

    fn note(&mut self, time_ns: u64, note: &Note) {
        if self.processes.len() >= MAX_PROCESSES {
            self.forget_processes();
        }
        match note {
            Note::Process { pid, name, exec, .. } => {
                let process = self.processes.entry(*pid).or_insert_with(|| Process {
                    pid: *pid,
                    start_ns: time_ns,
                    active_ns: time_ns,
                    ..Process::default()
                });
                // A child's name is read some time after its fork, and may then be that of its next program.
                if *exec || process.parent.is_none() {
                    process.name.clone_from(name);
                }
                process.is_launched |= exec;
                if *exec && self.starts.len() < MAX_PROCESSES {
                    *self.starts.entry(name.clone()).or_default() += 1;
                }
                self.root.get_or_insert(*pid);
            }
            Note::Fork { pid, child, .. } => {
                let Some(Process { name, directory, is_server, is_launched, attempt, .. }) =
                    self.processes.get(pid)
                else {
                    return;
                };
                let (name, directory, attempt, parent) =
                    (name.clone(), directory.clone(), attempt.clone(), Some(*pid));
                let (is_server, is_launched, start_ns, active_ns) =
                    (*is_server, *is_launched, time_ns, time_ns);
                let process = Process {
                    pid: *child,
                    name,
                    parent,
                    directory,
                    is_server,
                    is_launched,
                    attempt,
                    start_ns,
                    active_ns,
                    ..Process::default()
                };
                self.processes.insert(*child, process);
            }
            Note::SignalDelivered { pid, sender, .. } => {
                self.processes.get_mut(pid).into_iter().for_each(|process| process.sender = *sender)
            }
            Note::ProcessExit { pid, status, signal } => {
                let Some(process) = self.processes.get_mut(pid) else { return };
                let ending = Ending::of(*status, *signal);
                process.end = Some((ending, Place { time_ns, pid: *pid, tid: *pid, context: None }));
                (process.connections, process.positions) = Default::default();
                if !process.has_failed() {
                    return process.failures.retain(|failure| failure.gravity >= 60);
                }
                // A script tries again by running the same command again.
                let (attempt, parent) = (process.attempt.clone(), process.parent);
                parent
                    .and_then(|parent| self.processes.get_mut(&parent))
                    .into_iter()
                    .for_each(|parent| parent.attempt.clone_from(&attempt));
            }
            Note::Gap { .. } => self.is_partial = true,
            _ => {}
        }
    }

    /// Drops the older half, beginning with those that have ended.
    fn forget_processes(&mut self) {
        let mut order: Vec<_> = self
            .processes
            .values()
            .map(|own| (Some(own.pid) == self.root, own.end.is_none(), own.active_ns, own.pid))
            .collect();
        order.sort_unstable();
        order[..MAX_PROCESSES / 2].iter().for_each(|(.., pid)| drop(self.processes.remove(pid)));
    }

    fn call(&mut self, call: &Call) {
        let Some(process) = self.processes.get_mut(&call.context.pid) else { return };
        let (mut deed, place) =
            (Deed::of(call, process.directory.as_deref()), Place::of(call, call.start_ns));
        if let Some(directory) =
            deed.directory.as_deref().filter(|&own| process.directory.as_deref() != Some(own))
        {
            process.directory = Some(directory.to_owned());
            self.first_directory.get_or_insert_with(|| directory.to_owned());
        }
        follow_connection(process, &mut deed, place);
        let is_new = deed.is_named() && !self.objects.contains_key(&deed.object);
        match (&deed.error, deed.verb) {
            (Some(code), _) => process.fail(&deed, code, place),
            (None, Verb::Look | Verb::Open | Verb::Change | Verb::Run | Verb::Connect) if deed.is_named() => {
                process.progress += u64::from(is_new && deed.verb == Verb::Open && !is_routine(&deed.object));
                process.succeed(&deed);
            }
            (None, Verb::Write) if deed.fd == Some(STDERR) => process.complain(),
            (None, Verb::Write) if deed.fd == Some(STDOUT) => self.bytes_printed += deed.result,
            (None, Verb::Listen) => process.is_server = true,
            _ => {}
        }
        match deed.call {
            "chdir" if deed.error.is_none() => {
                process.directory = Some(deed.object.clone()).filter(|path| path.starts_with('/'))
            }
            "fchdir" => process.directory = None,
            _ => {}
        }
        let is_data = matches!(deed.verb, Verb::Read | Verb::Write)
            && deed.result > 0
            && !deed.object.starts_with('[')
            && !is_volatile(&deed.object);
        if is_data || is_new {
            process.active_ns = place.time_ns;
        }
        let is_unread =
            || deed.is_peer || self.objects.get(&deed.object).is_none_or(|usage| usage.bytes_read == 0);
        if is_data
            && deed.verb == Verb::Read
            && deed.is_named()
            && !is_installed(&deed.object)
            && !is_routine(&deed.object)
            && is_unread()
        {
            process.input = process.mention(&deed.object, place);
        }
        self.is_partial |= is_new && self.objects.len() >= MAX_OBJECTS;
        if !deed.is_named() || deed.verb == Verb::Other || (is_new && self.objects.len() >= MAX_OBJECTS) {
            return;
        }
        if is_new {
            let error =
                deed.error.as_deref().filter(|code| ["ENOENT", "ENOTDIR"].contains(code)).map(str::to_owned);
            let usage = Usage { actor: process.name.clone(), place, error, ..Usage::default() };
            self.objects.insert(deed.object.clone(), usage);
        }
        self.objects.get_mut(&deed.object).into_iter().for_each(|usage| usage.add(&deed, process, place));
        if let Some(target) = deed.target.filter(|_| deed.error.is_none() && self.objects.len() < MAX_OBJECTS)
        {
            self.objects.entry(target).or_default().is_changed = true;
        }
    }
}

/// Names a connection's errors by its peer, and notes whose turn it is.
fn follow_connection(process: &mut Process, deed: &mut Deed, place: Place) {
    let Some(fd) = deed.fd else { return };
    let is_awaited = |process: &Process, deed: &Deed| {
        process.awaited.as_ref().is_some_and(|awaited| awaited.object == deed.object)
    };
    if deed.call == "close" {
        if process.connections.remove(&fd).is_some_and(|peer| {
            process
                .awaited
                .as_ref()
                .is_some_and(|own| own.object == peer && own.place.time_ns + 100_000_000 > place.time_ns)
        }) {
            process.awaited = None;
        }
        process.positions.remove(&fd);
        return;
    }
    if deed.verb == Verb::Connect && deed.is_peer && process.connections.len() < MAX_DESCRIPTORS {
        process.connections.insert(fd, deed.object.clone());
    }
    let Some(peer) = process.connections.get(&fd) else { return };
    (deed.object, deed.is_peer) = (peer.clone(), true);
    if deed.error.as_deref() == Some("EINPROGRESS") {
        deed.error = None;
    }
    match (deed.verb, deed.error.as_deref()) {
        (Verb::Connect | Verb::Write, None) => {
            process.awaited = process.mention(&deed.object, place);
            process.attempt = Some(format!("it has used {}", deed.object));
        }
        (Verb::Read, None) if is_awaited(process, deed) => {
            process.awaited = None;
            deed.error = (deed.result == 0).then_some(HANG_UP.into());
        }
        (Verb::Connect | Verb::Read | Verb::Write, Some(code))
            if code.starts_with("ECONN") || code.ends_with("UNREACH") || code == "EPIPE" =>
        {
            process.awaited = None
        }
        _ => {}
    }
}

impl Usage {
    fn add(&mut self, deed: &Deed, process: &mut Process, place: Place) {
        self.calls += 1;
        self.kind = if deed.is_peer { Kind::Peer } else { self.kind };
        if let Some(code) = deed.error.as_deref() {
            let is_refusal =
                matches!(deed.verb, Verb::Open | Verb::Run | Verb::Connect | Verb::Look) && code != "EINVAL";
            // A connection that fails only later was no input after all.
            if is_refusal && (!self.is_input || (deed.verb == Verb::Connect && self.bytes_read == 0)) {
                (self.error, self.is_input) = (Some(code.to_owned()), false);
            }
            return;
        }
        let is_taken_in =
            matches!(deed.verb, Verb::Open | Verb::Read | Verb::Map | Verb::Run | Verb::Connect);
        let was_absent = self.error.as_deref() == Some("ENOENT");
        self.is_changed |=
            !deed.is_peer && (matches!(deed.verb, Verb::Change | Verb::Write) || (is_taken_in && was_absent));
        if is_taken_in && !self.is_input && !self.is_changed && (!deed.is_peer || deed.verb == Verb::Connect)
        {
            (self.is_input, self.error, self.place) = (true, None, place);
            self.actor.clone_from(&process.name);
        }
        let position = deed.fd.filter(|_| process.positions.len() < MAX_DESCRIPTORS && !deed.is_peer);
        match deed.verb {
            Verb::Run => self.kind = Kind::Program,
            Verb::Open => drop(process.positions.remove(&(deed.result as i64))),
            Verb::List if self.bytes_listed == 0 => self.bytes_listed = deed.result,
            Verb::Map if !self.is_changed && !self.is_extent_whole && is_library(&deed.object) => {
                (self.extent, self.is_extent_whole) = (deed.count.unwrap_or(0), true)
            }
            Verb::Seek => position.into_iter().for_each(|fd| {
                let known = process.positions.entry(fd).or_insert(Some(0));
                *known = known.filter(|&known| known == deed.result).or((deed.result == 0).then_some(0));
            }),
            Verb::Read => {
                self.bytes_read += deed.result;
                let is_sequential = ["read", "copy_file_range"].contains(&deed.call)
                    && !self.is_changed
                    && !is_library(&deed.object);
                if let Some(Some(known)) = position
                    .filter(|_| is_sequential)
                    .map(|fd| process.positions.entry(fd).or_insert(Some(0)))
                {
                    *known += deed.result;
                    self.extent = self.extent.max(*known);
                    self.is_extent_whole |=
                        Some(deed.result) < deed.count && (deed.call == "read" || deed.result == 0);
                }
            }
            _ => {}
        }
    }
}
