//! What one run does, in terms that do not depend on ids, addresses, loop counts or scheduling.
//!
//! The order of calls is kept as *steps*: within a call of P, after a call of A, came a call of B, or P's return.
//! A thread's outermost calls are steps within its *role*. Two runs are compared by their steps and not by
//! aligning their events, so memory does not grow with a trace, and time grows linearly.

use std::collections::BTreeMap;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_trace::analyzer::{Analyzer, Finding, Place};
use tracer_trace::coverage::Coverage;
use tracer_trace::model::{Call, End, Event, Note};

use super::errors::Outcomes;
use crate::ending::Ending;
use crate::message::{Blocking, component, outcome, without_ids};
use crate::tables::{ByContext, ByFunction, Frames, Times, fingerprint};

const MAX_STEPS: usize = 1 << 20;
const MAX_MODULES: usize = 10_000;

/// The fingerprint of a function's name or of a role; never one of the values below.
pub type Id = u64;
/// Stands in for a function at either end of a call: before its first inner call, and as its return.
pub const EDGE: Id = 0;
/// What came before is in a gap.
const UNKNOWN: Id = 1;

/// Where a thread is: in which call, after which call, and whether that one failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct State {
    pub within: Id,
    pub after: Id,
    pub has_failed: bool,
}

impl State {
    pub fn then(self, after: Id) -> Self {
        Self { after, has_failed: false, ..self }
    }
}

/// One way on from a state.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub next: Id,
    pub count: u64,
    pub first: Place,
    pub last_ns: u64,
    /// How many steps its thread had taken by then.
    pub ordinal: u64,
}

/// All the functions of one name.
#[derive(Default)]
pub struct Activity {
    pub name: String,
    pub blocking: Blocking,
    pub calls: u64,
    pub first: Place,
    /// Own times, of the calls that no gap touches.
    pub own_times: Times,
    pub slowest: (u64, Place),
    /// How many calls it made, and whether some of those may not have been recorded.
    pub callees: u64,
    pub has_partial_callee: bool,
    /// The functions around its first call, innermost first.
    pub callers: Vec<String>,
}

pub struct Module {
    pub path: String,
    /// The name of the first process that loaded it; empty for the trace's first process, whatever its name.
    pub program: String,
    pub place: Place,
}

/// Says which functions are recorded alike in both runs. The others are left out of the steps.
pub type Comparable = Rc<dyn Fn(&str) -> bool>;

#[derive(Clone, Copy)]
struct Known {
    id: Id,
    activity: usize,
    is_comparable: bool,
    waits: bool,
}

struct Frame {
    state: State,
    known: Known,
}

#[derive(Default)]
struct Thread {
    outermost: Option<State>,
    /// Only those of comparable functions.
    frames: Frames<Frame>,
    steps: u64,
    last_ns: u64,
}

pub struct Profile {
    is_comparable: Comparable,
    known: ByFunction<Known>,
    threads: ByContext<Thread>,
    places: FxHashMap<Id, usize>,
    pub activities: Vec<Activity>,
    pub steps: FxHashMap<State, Vec<Step>>,
    step_count: usize,
    pub roles: BTreeMap<Id, (String, Place)>,
    pub outcomes: Outcomes,
    /// By file name.
    pub modules: BTreeMap<String, Module>,
    /// The programs whose modules are known. A short-lived process may be gone before they are read.
    pub programs: FxHashSet<String>,
    process_names: FxHashMap<u32, String>,
    first_pid: Option<u32>,
    /// How the first process ended: its status or signal.
    pub ending: Option<(Ending, Place)>,
}

impl Profile {
    pub fn new(is_comparable: Comparable) -> Self {
        let (known, threads, places, activities, steps, roles, outcomes, modules, programs) =
            Default::default();
        let (process_names, step_count, first_pid, ending) = Default::default();
        Self {
            is_comparable,
            known,
            threads,
            places,
            activities,
            steps,
            step_count,
            roles,
            outcomes,
            modules,
            programs,
            process_names,
            first_pid,
            ending,
        }
    }

    pub fn activity(&self, id: Id) -> Option<&Activity> {
        self.places.get(&id).map(|&place| &self.activities[place])
    }

    pub fn named(&self, name: &str) -> Option<&Activity> {
        self.activity(id_of(name))
    }

    pub fn steps_from(&self, state: State) -> &[Step] {
        self.steps.get(&state).map_or(&[], Vec::as_slice)
    }

    /// No step was left out for want of room.
    pub fn has_all_steps(&self) -> bool {
        self.step_count < MAX_STEPS
    }

    /// Each component's first call.
    pub fn components(&self) -> BTreeMap<&str, &Activity> {
        self.activities.iter().rev().map(|activity| (component(&activity.name), activity)).collect()
    }

    #[inline]
    fn know(&mut self, call: &Call) -> Known {
        *self.known.entry_or(call.function, || {
            let (name, id) = (&call.function.name, id_of(&call.function.name));
            let blocking = Blocking::of(name);
            let activity = *self.places.entry(id).or_insert_with(|| {
                let callers = call.callers().rev().take(3).map(|caller| caller.name.clone()).collect();
                let first = Place::of(call, call.start_ns);
                self.activities.push(Activity {
                    name: name.clone(),
                    blocking,
                    first,
                    callers,
                    ..Activity::default()
                });
                self.activities.len() - 1
            });
            Known {
                id,
                activity,
                is_comparable: (self.is_comparable)(name),
                waits: blocking == Blocking::Waits,
            }
        })
    }

    /// Threads are paired by name, less any number; the first process's main threads whatever their names.
    #[cold]
    fn role(&mut self, call: &Call, coverage: &Coverage) -> Id {
        let name = coverage.thread_name(call);
        let is_main = Some(call.tid) == self.first_pid && call.context.fiber.is_none();
        let id = id_of((
            (!is_main).then(|| without_ids(name.as_bytes())),
            call.context.fiber.is_some(),
            call.context.spans,
        ));
        if self.roles.len() < MAX_MODULES {
            self.roles.entry(id).or_insert((name.to_owned(), Place::of(call, call.start_ns)));
        }
        id
    }

    #[inline]
    fn call(&mut self, event: &Event, call: &Call, has_failed: bool, coverage: &Coverage) {
        let (known, place) = (self.know(call), Place::of(call, event.time_ns()));
        let matters = |thread: &Thread| !thread.frames.is_empty();
        if self.threads.entry(call, matters).outermost.is_none() {
            let after = if coverage.has_gap(coverage.start_ns, place.time_ns) { UNKNOWN } else { EDGE };
            let within = self.role(call, coverage);
            let thread = self.threads.entry(call, matters);
            (thread.outermost, thread.last_ns) =
                (Some(State { within, after, has_failed: false }), place.time_ns);
        }
        let thread = self.threads.entry(call, matters);
        let Some(outermost) = &mut thread.outermost else { return };
        if coverage.has_gap(std::mem::replace(&mut thread.last_ns, place.time_ns), place.time_ns) {
            thread.frames.iter_mut().for_each(|frame| frame.state.after = UNKNOWN);
            outermost.after = UNKNOWN;
        }
        let mut step = |state: State, next: Id| {
            thread.steps += 1;
            // A call of the same function as the last only changes a loop's count, which differs between healthy runs.
            if state.after == UNKNOWN || (state.after == next && next != EDGE) || self.step_count >= MAX_STEPS
            {
                return;
            }
            let steps = self.steps.entry(state).or_default();
            match steps.iter_mut().find(|step| step.next == next) {
                Some(step) => (step.count, step.last_ns) = (step.count + 1, place.time_ns),
                None => {
                    steps.push(Step {
                        next,
                        count: 1,
                        first: place,
                        last_ns: place.time_ns,
                        ordinal: thread.steps,
                    });
                    self.step_count += 1;
                }
            }
        };
        if let Event::Exit(_, exit) = event
            && let Some(frame) = thread.frames.leave(call)
            && matches!(exit.end, End::Return | End::TailCall)
            && !frame.known.waits
        {
            step(frame.state, EDGE);
        }
        let (state, caller) = match thread.frames.around(call) {
            Some(frame) => (&mut frame.state, Some(frame.known)),
            None => (outermost, None),
        };
        let is_start = matches!(event, Event::Enter(_) | Event::Point(_));
        if is_start {
            self.activities[known.activity].calls += 1;
            if let Some(caller) = caller.map(|caller| &mut self.activities[caller.activity]) {
                caller.callees += 1;
                caller.has_partial_callee |= !known.is_comparable;
            }
        }
        if known.is_comparable && !known.waits {
            if is_start && !caller.is_some_and(|caller| caller.waits) {
                step(*state, known.id);
            }
            let is_placed = is_start || state.after == known.id;
            *state = State { after: if is_placed { known.id } else { UNKNOWN }, has_failed, ..*state };
        }
        if known.is_comparable && matches!(event, Event::Enter(_) | Event::Open(..)) {
            let after = if is_start { EDGE } else { UNKNOWN };
            thread
                .frames
                .enter(call, Frame { state: State { within: known.id, after, has_failed: false }, known });
        }
        if let Event::Exit(_, exit) = event
            && matches!(exit.end, End::Return | End::TailCall)
            && !coverage.has_gap(call.start_ns, exit.time_ns)
        {
            let activity = &mut self.activities[known.activity];
            activity.own_times.add(exit.self_ns);
            if exit.self_ns >= activity.slowest.0 {
                activity.slowest = (exit.self_ns, Place::of(call, call.start_ns));
            }
        }
    }

    fn note(&mut self, time_ns: u64, note: &Note) {
        let place = Place { pid: note.pid().unwrap_or(0), ..Place::moment(time_ns) };
        match note {
            Note::Process { pid, name, .. } if self.process_names.len() < MAX_MODULES => {
                let is_first = *self.first_pid.get_or_insert(*pid) == *pid;
                self.process_names.insert(*pid, if is_first { String::new() } else { name.clone() });
            }
            Note::Module { pid, path } if self.modules.len() < MAX_MODULES => {
                let file = path.rsplit('/').next().unwrap_or(path).trim_end_matches(" (deleted)");
                let Some(program) = self.process_names.get(pid).cloned() else { return };
                self.programs.insert(program.clone());
                self.modules.entry(file.to_owned()).or_insert(Module { path: path.clone(), program, place });
            }
            Note::ProcessExit { pid, status, signal } if Some(*pid) == self.first_pid => {
                self.ending = Some((Ending::of(*status, *signal), place));
            }
            _ => {}
        }
    }
}

fn id_of(name: impl std::hash::Hash) -> Id {
    fingerprint(name).max(UNKNOWN + 1)
}

impl Analyzer for Profile {
    #[inline]
    fn event(&mut self, event: &Event, coverage: &Coverage) {
        let outcome = outcome(event, coverage);
        if let Some((call, error)) = outcome {
            self.outcomes.add(call, error, event.time_ns());
        }
        match event {
            Event::Enter(call) | Event::Point(call) | Event::Exit(call, _) | Event::Open(call, _) => {
                self.call(event, call, outcome.is_some_and(|(_, error)| error.is_some()), coverage);
            }
            Event::Note(time_ns, note) | Event::Reminder(time_ns, note) => self.note(*time_ns, note),
            _ => {}
        }
    }

    /// A profile has findings only beside another.
    fn findings(&mut self, _: &Coverage) -> Vec<Finding> {
        Vec::new()
    }
}
