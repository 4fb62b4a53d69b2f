//! The codec against a plain model: the list of events that went in.

use std::ops::ControlFlow;

use proptest::prelude::*;

use super::{Block, Damage, Decoder, Encoder, HEADER_SIZE, Header};
use crate::model::{
    Collection, Context, End, Event, Field, Function, Late, Note, Role, Stack, Tally, Value, Values,
};

/// A context, what it does, the function, and the time since the last step.
pub type Step = (u32, u8, u32, u64);

pub fn steps(most: usize) -> impl Strategy<Value = Vec<Step>> {
    proptest::collection::vec((0..3u32, 0..12u8, 0..5u32, prop_oneof![0..300u64, 0..1u64 << 40]), 1..most)
}

/// All that a consumer can learn from an event, leaving out what follows from earlier ones.
pub fn describe(event: &Event) -> Option<String> {
    let call = |call: &crate::Call| {
        let callers: Vec<_> = call.callers().map(|caller| caller.name.as_str()).collect();
        let values = (call.values, call.results, call.late);
        format!(
            "{} {:?} {} {} {callers:?} {values:?}",
            call.function.name, call.context, call.tid, call.start_ns
        )
    };
    match event {
        Event::Enter(entered) => Some(format!("enter {}", call(entered))),
        Event::Point(point) => Some(format!("point {}", call(point))),
        Event::Exit(left, exit) if exit.end.is_seen() => {
            Some(format!("exit {} {} {:?} {}", call(left), exit.time_ns, exit.end, exit.probe_ns))
        }
        Event::Tally(time_ns, function, tally) => Some(format!("{time_ns} {} {tally:?}", function.name)),
        Event::Note(time_ns, note @ Note::Mark { .. }) => Some(format!("{time_ns} {note:?}")),
        _ => None,
    }
}

/// Returns each block, with the events that went into it.
pub fn encode(steps: &[Step], events_a_block: usize) -> Vec<(Block, Vec<String>)> {
    let functions: Vec<_> = (0..5)
        .map(|index| Function { index, name: format!("a.b.f{index}"), ..Function::default() })
        .collect();
    let mut stacks: Vec<_> =
        (0..3).map(|id| Stack::new(Context { id, pid: 7, ..Context::default() })).collect();
    let (mut encoder, mut time_ns) = (Encoder::new(Collection::default()).unwrap(), 1 << 60);
    let mut block = |steps: &[Step]| {
        let mut step = |&(context, action, function, delay): &Step| {
            time_ns += delay;
            let (stack, note) = (&mut stacks[context as usize], Note::Mark { text: format!("\"{delay}") });
            stack.tid = context + u32::from(delay % 5 == 0);
            let mut bytes = Vec::new();
            if delay % 3 == 0 {
                Field { role: Role::Argument, name: "x", value: Value::Unsigned(delay) }.put(&mut bytes);
            }
            let (values, late) =
                (Values(&bytes), (delay % 7 == 0).then_some(Late { age_ns: delay, inner_ns: 3 }));
            let event = match action {
                0..4 if !stack.calls.is_empty() => stack.exit(
                    &functions,
                    time_ns,
                    [End::Return, End::Unwind, End::TailCall][action as usize % 3],
                    delay / 2,
                    values,
                )?,
                0..9 if stack.calls.len() < 30 => stack.enter(&functions, function, time_ns, late, values),
                0..=9 => stack.point(&functions, function, time_ns, values),
                10 => Event::Note(time_ns, &note),
                _ => {
                    let tally = Tally {
                        counted: delay,
                        estimated: delay.checked_sub(100),
                        throttled: delay % 2 == 0,
                        metered: delay % 3 == 0,
                        hotspot: delay % 5 == 0,
                        ..Tally::default()
                    };
                    Event::Tally(time_ns, &functions[function as usize], tally)
                }
            };
            encoder.add(&event);
            describe(&event)
        };
        let described = steps.iter().filter_map(&mut step).collect();
        (encoder.finish().unwrap().unwrap(), described)
    };
    steps.chunks(events_a_block).map(&mut block).collect()
}

fn decode(decoder: &mut Decoder, bytes: &[u8]) -> Result<Vec<String>, Damage> {
    let (header, mut events) = (Header::parse(bytes.first_chunk().unwrap())?, Vec::new());
    let mut collect = |event: &Event| {
        events.extend(describe(event));
        ControlFlow::Continue(())
    };
    decoder.decode(&header, &header.unpack(&bytes[HEADER_SIZE..])?, &mut collect).map(|_| events)
}

/// Changes a header's bytes, and mends its checksum.
pub fn forge(block: &mut [u8], at: usize, bytes: &[u8]) {
    block[at..at + bytes.len()].copy_from_slice(bytes);
    let checksum = crc32fast::hash(&block[..36]);
    block[36..40].copy_from_slice(&checksum.to_le_bytes());
}

proptest! {
    #![proptest_config(crate::seeded(128))]
    #[test]
    fn blocks_give_back_their_events_in_turn_and_alone(steps in steps(200), events_a_block in 1..60usize) {
        let mut in_turn = Decoder::default();
        for (block, expected) in encode(&steps, events_a_block) {
            let bytes = block.to_bytes(0, false);
            prop_assert_eq!(&decode(&mut in_turn, &bytes).unwrap(), &expected);
            prop_assert_eq!(&decode(&mut Decoder::default(), &bytes).unwrap(), &expected);
        }
    }
}

#[test]
fn a_block_that_claims_a_huge_size_is_refused_by_its_header() {
    for at in [24, 28] {
        let mut bytes = encode(&[(0, 5, 0, 1)], 1)[0].0.to_bytes(0, false);
        forge(&mut bytes, at, &u32::MAX.to_le_bytes());
        assert_eq!(decode(&mut Decoder::default(), &bytes), Err(Damage::TooLarge));
    }
}

#[test]
fn durations_are_net_of_probes_and_self_times_add_up() {
    let (functions, mut stack) = ([Function::default()], Stack::default());
    let mut times = Vec::new();
    stack.enter(&functions, 0, 1000, None, Values::default());
    stack.enter(&functions, 0, 1100, None, Values::default());
    for (time_ns, probe_ns) in [(1400, 50), (2000, 200)] {
        let Some(Event::Exit(_, exit)) =
            stack.exit(&functions, time_ns, End::Return, probe_ns, Values::default())
        else {
            panic!("no exit")
        };
        times.push((exit.duration_ns, exit.self_ns));
    }
    assert_eq!(times, [(250, 250), (800, 550)]);
}
