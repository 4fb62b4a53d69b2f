//! Hits on stubs, among the kernel half's records, judged by the trace.

use proptest::collection::vec;
use tracer_common::context::Bounds;

use super::*;
use crate::pipeline::tests::start;
use crate::source::Record;
use crate::source::fake::PID;

const OUTER: u32 = 1;
const INNER: u32 = 2;
const TOP: u64 = 1 << 20;

/// A hit at a depth of the stack.
fn hit(kind: u8, function: u32, depth: u64) -> Head {
    let flags = u16::from(kind == hit::ENTRY) * hit::IS_CHOSEN;
    Head { context: PID, function, depth: flags, kind, probe_ns: TOP - 64 * depth, ..Head::default() }
}

/// The kernel half's record of `INNER`, as its only open call.
fn foreign(kind: u8, end: u8, depth: u64) -> Head {
    let position = if kind == kind::ENTER { TOP - 64 * depth } else { 0 };
    Head { context: 1, tid: PID, function: INNER, kind, end, probe_ns: position, ..Head::default() }
}

fn mark(function: u32, end: u8) -> Head {
    Head { function, kind: hit::MARK, end, ..Head::default() }
}

fn first_thread() -> NewThread {
    NewThread {
        time_ns: 0,
        pid: PID,
        tid: PID,
        owner: PID,
        pointer: 0,
        stack: Bounds { low: TOP / 2, size: TOP },
        name: String::new(),
        is_patched: true,
        is_in_scope: true,
    }
}

/// With a trigger on calls, no hit takes the short cut. Returns the calls in words, and their times.
fn trace(heads: &[Head], has_trigger: bool) -> (String, Vec<u64>) {
    let (mut fake, mut bench) = start(&["call:no.such.function"][..has_trigger.into()], None);
    let heads: Vec<Head> =
        (1..).zip(heads).map(|(place, head)| Head { time_ns: 100 * place, ..*head }).collect();
    fake.now_ns = 1_000_000;
    bench.take(&mut fake, [Record::NewThread(Box::new(first_thread())), Record::Calls(&heads)]);
    let (lines, times) = bench.finish_with_times(&mut fake);
    (lines.join(" ").replace("a.b.", ""), times)
}

#[test]
fn hits_are_a_vfork_child_s_until_it_gives_up_its_parent_s_memory() {
    let (mut fake, mut bench) = start(&[], None);
    let child = NewThread { time_ns: 150, pid: PID + 1, tid: PID + 1, is_in_scope: false, ..first_thread() };
    let release = Head { time_ns: 350, tid: child.tid, kind: kind::MEMORY_RELEASE, ..Head::default() };
    let release = Record::Lifecycle(Lifecycle { head: release, pid: child.pid, ..Lifecycle::default() }, &[]);
    let call = [hit(hit::ENTRY, INNER, 1), hit(hit::EXIT, INNER, 1)];
    let heads = [&[hit(hit::ENTRY, OUTER, 0)][..], &call, &call, &[hit(hit::EXIT, OUTER, 0)]].concat();
    let heads = Vec::from_iter((1..).zip(heads).map(|(place, head)| Head { time_ns: 100 * place, ..head }));
    let [parent, child] = [first_thread(), child].map(|thread| Record::NewThread(Box::new(thread)));
    fake.now_ns = 1_000_000;
    bench.take(&mut fake, [parent, child, release, Record::Calls(&heads)]);
    assert_eq!(bench.finish_with_times(&mut fake).0.join(" ").replace("a.b.", ""), "outer( inner( ) )");
}

#[test]
fn the_calls_of_both_engines_nest_in_each_other() {
    let (enter, leave) = (foreign(kind::ENTER, 0, 1), foreign(kind::EXIT, end::RETURN, 1));
    let heads = [
        hit(hit::ENTRY, OUTER, 0),
        enter,
        hit(hit::ENTRY, OUTER, 2),
        hit(hit::EXIT, OUTER, 2),
        leave,
        hit(hit::EXIT, OUTER, 0),
    ];
    assert_eq!(trace(&heads, false).0, "outer( inner( outer( ) ) )");
}

#[test]
fn a_call_that_the_kernel_half_finds_unwound_late_ends_once_and_ends_no_other() {
    let (enter, late) = (foreign(kind::ENTER, 0, 1), foreign(kind::EXIT, end::UNWIND, 1));
    let heads = [enter, hit(hit::ENTRY, OUTER, 1), late, hit(hit::EXIT, OUTER, 1)];
    assert_eq!(trace(&heads, false).0, "inner( ) Unwind outer( )");
}

#[test]
fn a_call_whose_exit_went_unseen_is_not_taken_for_unwound() {
    for (why, expected) in
        [(end::DISARMED, "inner( ) Disarmed outer("), (end::LOST, "inner( ) Lost outer( gap Overflow 1")]
    {
        let heads = [hit(hit::ENTRY, INNER, 0), mark(INNER, why), hit(hit::ENTRY, OUTER, 0)];
        assert_eq!(trace(&heads, false).0, expected);
    }
}

#[test]
fn a_fiber_s_calls_end_none_on_the_thread_s_own_stack() {
    let on_fiber = |kind| Head { probe_ns: 2 * TOP, ..hit(kind, INNER, 0) };
    let heads =
        [hit(hit::ENTRY, OUTER, 0), on_fiber(hit::ENTRY), hit(hit::EXIT, OUTER, 0), on_fiber(hit::EXIT)];
    assert_eq!(trace(&heads, false).0, "outer( inner( ) )");
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config::with_cases(64))]

    /// Mostly calls and returns, and now and then an exception, a tail call, a call that is sampled out, or a mark.
    #[test]
    fn the_short_cut_changes_nothing(steps in vec((0..12u8, OUTER..=INNER), 0..60)) {
        let (mut heads, mut stack) = (Vec::new(), Vec::new());
        for (step, function) in steps {
            let depth = stack.len() as u64;
            match (step, stack.pop()) {
                (0..=3, Some(top)) => heads.push(hit(hit::EXIT, top, depth)),
                (4, Some(_)) => {}
                (5, Some(top)) => {
                    heads.push(Head { end: end::TAIL_CALL, depth: 1, ..hit(hit::EXIT, top, depth) });
                    heads.push(hit(hit::ENTRY, function, depth));
                    stack.push(function);
                }
                (6, top) => {
                    heads.push(mark(function, end::DISARMED));
                    stack.extend(top);
                }
                (_, top) => {
                    let entry = hit(hit::ENTRY, function, depth + 1);
                    heads.push(if step == 7 { Head { depth: 0, ..entry } } else { entry });
                    stack.extend(top.into_iter().chain([function]));
                }
            }
        }
        assert_eq!(trace(&heads, false), trace(&heads, true));
    }
}
