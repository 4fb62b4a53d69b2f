//! Writes the packets of one sequence.

use std::io::Write;

use anyhow::Result;
use prost::Message;

use super::proto::{self, DebugAnnotation, Trace, TracePacket, TrackDescriptor, TrackEvent};
use crate::export::Destination;
use crate::export::output::Output;
use crate::export::values::{clean, text_of};
use crate::model::Value;

/// The track that holds what is not of any process. Its packet comes first, and tells that a file is ours.
pub const ROOT_TRACK: u64 = 1;

pub struct Packets {
    output: Output,
    buffer: Vec<u8>,
    last_id: u64,
}

impl Packets {
    pub fn create(destination: &Destination) -> Result<Self> {
        let root = TrackDescriptor { uuid: ROOT_TRACK, name: "tracer".to_owned(), ..Default::default() };
        let packet = TracePacket {
            trusted_packet_sequence_id: 1,
            sequence_flags: proto::SEQ_INCREMENTAL_STATE_CLEARED,
            track_descriptor: Some(root.into()),
            ..Default::default()
        };
        let first = Trace { packet }.encode_to_vec();
        let mut output = destination.create(|head| head.starts_with(&first))?;
        output.write_all(&first)?;
        Ok(Self { output, buffer: Vec::new(), last_id: ROOT_TRACK })
    }

    /// For a track or a name.
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn describe(&mut self, track: TrackDescriptor) -> Result<()> {
        self.write(TracePacket { track_descriptor: Some(track.into()), ..Default::default() })
    }

    /// Returns the id that events can give in place of the name.
    pub fn intern(&mut self, name: &str) -> Result<u64> {
        let iid = self.new_id();
        let data = proto::InternedData { event_names: vec![proto::EventName { iid, name: name.to_owned() }] };
        self.write(TracePacket { interned_data: Some(data.into()), ..Default::default() })?;
        Ok(iid)
    }

    /// Says that the trace's clock, which Perfetto takes for the time since boot, is the wall clock too.
    pub fn set_clock(&mut self, timestamp: u64) -> Result<()> {
        let ids = [proto::BUILTIN_CLOCK_REALTIME, proto::BUILTIN_CLOCK_BOOTTIME];
        let clocks = ids.map(|clock_id| proto::Clock { clock_id, timestamp }).into();
        self.write(TracePacket {
            clock_snapshot: Some(proto::ClockSnapshot { clocks }.into()),
            ..Default::default()
        })
    }

    #[inline]
    pub fn event(&mut self, time_ns: u64, event: TrackEvent) -> Result<()> {
        self.write(TracePacket {
            timestamp: Some(time_ns),
            sequence_flags: if event.name_iid == 0 { 0 } else { proto::SEQ_NEEDS_INCREMENTAL_STATE },
            track_event: Some(event),
            ..Default::default()
        })
    }

    pub fn commit(self) -> Result<()> {
        self.output.commit()
    }

    #[inline]
    fn write(&mut self, packet: TracePacket) -> Result<()> {
        self.buffer.clear();
        Trace { packet: TracePacket { trusted_packet_sequence_id: 1, ..packet } }
            .encode_raw(&mut self.buffer);
        Ok(self.output.write_all(&self.buffer)?)
    }
}

pub fn annotation(name: &str, value: Value) -> DebugAnnotation {
    let mut annotation = DebugAnnotation { name: clean(name).into_owned(), ..Default::default() };
    match value {
        Value::Signed(number) => annotation.int_value = Some(number),
        Value::Bool(truth) => annotation.bool_value = Some(truth),
        Value::Hex(number) | Value::Pointer(number) => annotation.pointer_value = Some(number),
        // Perfetto's tables are signed, and would show a larger one as negative.
        Value::Unsigned(number) if i64::try_from(number).is_ok() => annotation.uint_value = Some(number),
        Value::Text(_, true) | Value::Bytes(_, true) => {
            annotation.string_value = text_of(value).map(|text| text + "...")
        }
        _ => {
            annotation.string_value = text_of(value).or_else(|| Some(clean(&value.to_string()).into_owned()))
        }
    }
    annotation
}
