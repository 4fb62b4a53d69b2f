//! Turns a source's records into events, and keeps track of the contexts and processes that they are about.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tracer_common::context::ContextKey;
use tracer_common::lifecycle::Lifecycle;
use tracer_common::record::{Head, end, kind};
use tracer_symbols::processes::{Mapping, proc};
use tracer_text::signal_name;
use tracer_trace::model::{Consumer, Context, End, Event, Function, Note, Stack, Values};

use super::values::Valuer;
use crate::clock::cpu_time_of;
use crate::source::{State, name_of, tracee};

/// The serial numbers of contexts that the source does not know of lie above this.
const OWN_SERIALS: u32 = 1 << 29;
const MAX_MODULES: usize = 1024;
const MAX_EARLY_MAPPINGS: usize = 1024;
/// How many processes have their mappings read again in one sweep.
const RESCANS_A_SWEEP: usize = 16;

struct Tracked {
    stack: Stack,
    /// `None` if the source does not know of it.
    key: Option<ContextKey>,
    /// The last sweep found it gone. Its last records may still have been on their way.
    is_suspect: bool,
}

pub struct Process {
    /// 0 until the kernel has said.
    start_ns: u64,
    /// A [`Note::Process`].
    pub note: Note,
    pub modules: BTreeSet<String>,
    contexts: HashSet<u32>,
    is_suspect: bool,
    /// It is in an `exec`, so what it maps is its next program's.
    is_replacing: bool,
}

pub struct Assembler {
    source: Arc<dyn State>,
    /// By number.
    pub functions: Vec<Function>,
    pub valuer: Valuer,
    /// Those of the event in hand.
    values: Vec<u8>,
    contexts: FxHashMap<u32, Tracked>,
    pub processes: BTreeMap<u32, Process>,
    /// The latest mappings of processes that are not known, in case those come into scope.
    early_mappings: VecDeque<Mapping>,
    last_rescanned: u32,
    /// That of the last context that was opened here.
    last_serial: u32,
    /// Events of contexts that the daemon does not know.
    pub orphans: u64,
}

/// The recorder takes every event, so its answer is not looked at.
#[inline]
fn send(out: &mut impl Consumer, event: &Event) {
    let _ = out.event(event);
}

impl Assembler {
    pub fn new(source: Arc<dyn State>, debug_dirs: Vec<PathBuf>) -> Self {
        let (functions, valuer) = (vec![Function::default()], Valuer::new(debug_dirs));
        let (contexts, processes, values, early_mappings) = Default::default();
        Self {
            source,
            functions,
            valuer,
            values,
            contexts,
            processes,
            early_mappings,
            last_rescanned: 0,
            last_serial: OWN_SERIALS,
            orphans: 0,
        }
    }

    pub fn stacks(&self) -> impl Iterator<Item = &Stack> {
        let own =
            self.contexts.values().map(|tracked| &tracked.stack).filter(|stack| !stack.calls.is_empty());
        own.chain(self.valuer.spans.stacks())
    }

    /// A context's stack, with what it takes to add calls to it. `None` if a definition stamps values on them.
    pub fn plain_stack(&mut self, serial: u32) -> Option<(&mut Stack, &[Function], &Valuer)> {
        let tracked = self.contexts.get_mut(&serial).filter(|_| self.valuer.stamps.is_empty())?;
        Some((&mut tracked.stack, &self.functions, &self.valuer))
    }

    pub fn context(&self, serial: u32) -> Option<&Context> {
        self.contexts.get(&serial).map(|tracked| &tracked.stack.context)
    }

    /// `record` is the whole of it, if it has values.
    #[inline]
    pub fn call(&mut self, head: &Head, record: &[u8], out: &mut impl Consumer) {
        let functions = &self.functions;
        let (Some(Tracked { stack, .. }), Some(function)) =
            (self.contexts.get_mut(&head.context), functions.get(head.function as usize))
        else {
            self.orphans += 1;
            return;
        };
        stack.tid = head.tid;
        let open_calls = usize::from(head.depth) + usize::from(head.kind == kind::EXIT);
        close_down_to(stack, open_calls, functions, head.time_ns, End::Lost, out);
        let late = self.valuer.values(head, record, function, stack.context.pid, &mut self.values);
        let values = Values(&self.values);
        let event = match head.kind {
            kind::ENTER => Some(stack.enter(functions, head.function, head.time_ns, late, values)),
            kind::POINT => Some(stack.point(functions, head.function, head.time_ns, values)),
            _ => stack.exit(functions, head.time_ns, end_of(head), head.probe_ns, values),
        };
        if let Some(event) = &event {
            send(out, event);
            self.valuer.follow(event, head.function, &*self.source, out);
        }
    }

    pub fn mapped(&mut self, time_ns: u64, mapping: Mapping, out: &mut impl Consumer) {
        if self.processes.get(&mapping.pid).is_none_or(|process| process.is_replacing) {
            self.early_mappings.drain(..self.early_mappings.len().saturating_sub(MAX_EARLY_MAPPINGS));
            return self.early_mappings.push_back(mapping);
        }
        if !mapping.is_vdso() && !tracee::is_stubs(&mapping) {
            self.module(time_ns, mapping.pid, mapping.path.display().to_string(), out);
        }
        self.valuer.stacks.mapped(mapping);
    }

    pub fn replacing(&mut self, pid: u32) {
        self.early_mappings.retain(|mapping| mapping.pid != pid);
        self.processes.entry(pid).and_modify(|process| process.is_replacing = true);
    }

    pub fn lifecycle(&mut self, time_ns: u64, record: &Lifecycle, command: &[u8], out: &mut impl Consumer) {
        let (pid, tid, serial, number) =
            (record.pid, record.head.tid, record.head.context, record.number as i32);
        let is_interrupt = record.head.kind == kind::CONTEXT && record.key.pid == 0;
        let is_news = !matches!(record.head.kind, kind::THREAD_EXIT | kind::RENAME | kind::MEMORY_RELEASE)
            && !is_interrupt;
        if is_news && (record.head.kind != kind::PROCESS_EXIT || !self.processes.contains_key(&pid)) {
            self.meet(time_ns, record, command, out);
        }
        let note = match record.head.kind {
            kind::CONTEXT => return self.add_context(record, is_interrupt),
            // The kernel half has closed its calls; any that seem open are those whose exits were lost.
            kind::THREAD_EXIT => return self.end_context(serial, time_ns, End::Lost, out),
            kind::EXEC => return self.end_context(serial, time_ns, End::Lost, out),
            kind::RENAME => {
                let name = name_of(&record.thread_name);
                let Some(tracked) = self.contexts.get_mut(&serial) else { return };
                tracked.stack.context.name.clone_from(&name);
                Note::ThreadName { pid, tid, name }
            }
            kind::FORK => {
                self.valuer.stacks.forked(pid, number as u32);
                Note::Fork { pid, tid, child: number as u32 }
            }
            kind::FATAL_SIGNAL => {
                // The thread may have been running a goroutine or a fiber: the one that it entered a call in last.
                let running = self
                    .stacks()
                    .filter(|stack| stack.context.pid == pid && stack.tid == tid && !stack.context.spans)
                    .max_by_key(|stack| stack.calls.last().map(|call| call.start_ns));
                let open_calls = running
                    .iter()
                    .flat_map(|stack| &stack.calls)
                    .map(|call| self.functions[call.function as usize].name.clone())
                    .collect();
                Note::Signal { pid, tid, signal: number, name: signal_name(number), open_calls }
            }
            kind::SIGNAL => {
                let sender = Some((record.number >> 32) as u32).filter(|&sender| sender != 0);
                Note::SignalDelivered { pid, tid, signal: number, name: signal_name(number), sender }
            }
            kind::PROCESS_EXIT => {
                self.end_process(pid, time_ns, End::Unwind, out);
                let signal = Some(number & 0x7f).filter(|&signal| signal != 0);
                Note::ProcessExit { pid, status: signal.is_none().then_some(number >> 8 & 0xff), signal }
            }
            _ => return,
        };
        send(out, &Event::Note(time_ns, &note));
    }

    /// Records a process that is in scope, whether or not it ever hits a probe.
    pub fn introduce(&mut self, time_ns: u64, pid: u32, out: &mut impl Consumer) {
        if !self.processes.contains_key(&pid)
            && let Some(name) = proc::name_of(pid)
        {
            let ns_pid = proc::process_ids(pid).last().copied().filter(|&ns_pid| ns_pid != pid);
            self.add_process(
                time_ns,
                0,
                Note::Process { pid, ns_pid, name, command: proc::command_of(pid), exec: false },
                out,
            );
        }
    }

    fn module(&mut self, time_ns: u64, pid: u32, path: String, out: &mut impl Consumer) {
        if let Some(process) = self.processes.get_mut(&pid)
            && process.modules.len() < MAX_MODULES
            && process.modules.insert(path.clone())
        {
            send(out, &Event::Note(time_ns, &Note::Module { pid, path }));
        }
    }

    /// Forgets what has ended without a word, because the record was lost; and looks for new modules.
    pub fn sweep(&mut self, time_ns: u64, out: &mut impl Consumer) {
        let alive: HashSet<ContextKey> = self.source.contexts().into_iter().collect();
        let confirm =
            |is_suspect: &mut bool, is_gone: bool| std::mem::replace(is_suspect, is_gone) && is_gone;
        let gone: Vec<u32> = self
            .contexts
            .iter_mut()
            .filter_map(|(serial, tracked)| {
                confirm(&mut tracked.is_suspect, tracked.key.is_some_and(|key| !alive.contains(&key)))
                    .then_some(*serial)
            })
            .collect();
        gone.into_iter().for_each(|serial| self.end_context(serial, time_ns, End::Lost, out));
        let gone: Vec<u32> = self
            .processes
            .iter_mut()
            .filter_map(|(pid, process)| {
                confirm(&mut process.is_suspect, cpu_time_of(*pid).is_none()).then_some(*pid)
            })
            .collect();
        gone.into_iter().for_each(|pid| self.end_process(pid, time_ns, End::Lost, out));
        self.valuer.stacks.retain(|pid| self.processes.contains_key(&pid) || cpu_time_of(pid).is_some());
        self.source.forget_processes(&|pid| cpu_time_of(pid).is_some());
        // Goroutines that never recorded a call are known to the kernel alone.
        let threaded: HashSet<u32> = alive.iter().filter(|key| key.tid != 0).map(|key| key.pid).collect();
        let tracked: HashSet<ContextKey> = self.contexts.values().filter_map(|tracked| tracked.key).collect();
        alive
            .iter()
            .filter(|key| key.pid != 0 && !threaded.contains(&key.pid) && !tracked.contains(key))
            .for_each(|key| self.source.forget_context(key));

        let in_turn = self
            .processes
            .range(self.last_rescanned + 1..)
            .chain(self.processes.range(..=self.last_rescanned));
        for pid in in_turn.map(|(pid, _)| *pid).take(RESCANS_A_SWEEP).collect::<Vec<_>>() {
            self.last_rescanned = pid;
            self.scan_modules(time_ns, pid, out);
        }
    }

    /// Makes sure that the record's process is known, and is not an earlier one with the same id.
    fn meet(&mut self, time_ns: u64, record: &Lifecycle, command: &[u8], out: &mut impl Consumer) {
        let (pid, exec) = (record.pid, record.head.kind == kind::EXEC);
        if let Some(known) = self
            .processes
            .get_mut(&pid)
            .filter(|known| !exec && [0, record.process_start_ns].contains(&known.start_ns))
        {
            known.start_ns = record.process_start_ns;
            return;
        }
        self.end_process(pid, time_ns, if exec { End::Unwind } else { End::Lost }, out);
        let (ns_pid, name) =
            (Some(record.ns_pid).filter(|&ns_pid| ns_pid != pid), name_of(&record.process_name));
        // By now the process may have gone, or become another program.
        let command = match command {
            [] if proc::name_of(pid).as_ref() == Some(&name) => proc::command_of(pid),
            bytes => proc::words_of(bytes),
        };
        if exec {
            self.valuer.stacks.forget(pid);
        }
        self.add_process(
            time_ns,
            record.process_start_ns,
            Note::Process { pid, ns_pid, name, command, exec },
            out,
        );
    }

    fn add_process(&mut self, time_ns: u64, start_ns: u64, note: Note, out: &mut impl Consumer) {
        let Note::Process { pid, ref command, exec, .. } = note else { return };
        let is_running = !command.is_empty();
        send(out, &Event::Note(time_ns, &note));
        self.processes.insert(
            pid,
            Process {
                start_ns,
                note,
                modules: BTreeSet::new(),
                contexts: HashSet::new(),
                is_suspect: false,
                is_replacing: false,
            },
        );
        let own: Vec<Mapping> =
            self.early_mappings.iter().filter(|mapping| mapping.pid == pid).cloned().collect();
        self.early_mappings.retain(|mapping| mapping.pid != pid);
        // Those of a new program are all there, and a look would see those of any later one.
        let is_complete = exec && !own.is_empty();
        own.into_iter().for_each(|mapping| self.mapped(time_ns, mapping, out));
        if is_running && !is_complete {
            self.scan_modules(time_ns, pid, out);
        }
    }

    fn scan_modules(&mut self, time_ns: u64, pid: u32, out: &mut impl Consumer) {
        Mapping::code_of(pid).into_iter().for_each(|mapping| self.mapped(time_ns, mapping, out));
    }

    fn add_context(&mut self, record: &Lifecycle, is_interrupt: bool) {
        let (id, key) = (record.head.context, record.key);
        let mut context =
            Context { id, name: format!("interrupts/{}", key.fiber.wrapping_sub(1)), ..Context::default() };
        if let Some(process) = self.processes.get_mut(&record.pid).filter(|_| !is_interrupt) {
            process.contexts.insert(id);
            let (ns_pid, fiber) = (
                Some(record.ns_pid).filter(|&ns_pid| ns_pid != record.pid),
                Some(key.fiber).filter(|&fiber| fiber != 0),
            );
            context = Context {
                id,
                pid: record.pid,
                ns_pid,
                fiber,
                name: name_of(&record.thread_name),
                spans: false,
            };
        }
        self.contexts.insert(id, Tracked { stack: Stack::new(context), key: Some(key), is_suspect: false });
    }

    /// For a thread or a fiber whose calls the pipeline nests. Returns its serial number.
    pub fn open_context(&mut self, pid: u32, name: &str, fiber: Option<u64>) -> u32 {
        self.last_serial += 1;
        let ns_pid = self.processes.get(&pid).and_then(|process| match process.note {
            Note::Process { ns_pid, .. } => ns_pid,
            _ => None,
        });
        let stack = Stack::new(Context {
            id: self.last_serial,
            pid,
            ns_pid,
            fiber,
            name: name.to_owned(),
            spans: false,
        });
        self.contexts.insert(self.last_serial, Tracked { stack, key: None, is_suspect: false });
        self.last_serial
    }

    pub fn end_context(&mut self, serial: u32, time_ns: u64, end: End, out: &mut impl Consumer) {
        let Some(Tracked { mut stack, key, .. }) = self.contexts.remove(&serial) else { return };
        self.valuer.stamps.forget(serial);
        close_down_to(&mut stack, 0, &self.functions, time_ns, end, out);
        self.processes.get_mut(&stack.context.pid).map(|process| process.contexts.remove(&serial));
        // The kernel half removes threads itself, but never learns when a goroutine or a fiber ends.
        if let Some(key) = key.filter(|key| key.tid == 0) {
            self.source.forget_context(&key);
        }
    }

    fn end_process(&mut self, pid: u32, time_ns: u64, end: End, out: &mut impl Consumer) {
        let Some(process) = self.processes.remove(&pid) else { return };
        self.valuer.spans.abandon(|_, own| own == pid, &self.functions, time_ns, end, out);
        self.valuer.spans.forget_process(pid);
        // Threads end by their own records, which may still be to come.
        for serial in process.contexts {
            let Some(Tracked { stack, .. }) =
                self.contexts.get_mut(&serial).filter(|tracked| tracked.key.is_some_and(|key| key.tid == 0))
            else {
                continue;
            };
            while let Some(call) = stack.calls.last() {
                let may_have_ended_unseen = self.source.has_missed_exits(call.function);
                let end = if may_have_ended_unseen && end.is_seen() { End::Disarmed } else { end };
                close_down_to(stack, stack.calls.len() - 1, &self.functions, time_ns, end, out);
            }
            self.end_context(serial, time_ns, end, out);
        }
    }
}

#[inline]
fn end_of(head: &Head) -> End {
    match head.end {
        end::RETURN => End::Return,
        end::UNWIND => End::Unwind,
        end::TAIL_CALL => End::TailCall,
        end::DISARMED => End::Disarmed,
        _ => End::Lost,
    }
}

#[inline]
fn close_down_to(
    stack: &mut Stack,
    open_calls: usize,
    functions: &[Function],
    time_ns: u64,
    end: End,
    out: &mut impl Consumer,
) {
    while stack.calls.len() > open_calls
        && let Some(event) = stack.abandon(functions, time_ns, end)
    {
        send(out, &event);
    }
}
