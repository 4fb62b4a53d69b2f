//! What a trace is made of.

mod event;
mod frame;
mod function;
mod note;
mod open_call;
mod stack;
mod thread;
mod value;
pub mod varint;

pub use event::{Call, Collection, Consumer, Context, End, Event, Exit, Mode, Tally};
pub use frame::Frame;
pub use function::{Function, Item, ItemKind};
pub use note::{GapCause, Metric, MetricKind, Note, ParkedFrame, Product, Settings, Steering};
pub use open_call::{Late, OpenCall};
pub use stack::Stack;
pub use thread::{OpenWaits, Reason, Sample, Thread, ThreadTimes, Wait};
pub use value::{Field, Role, Value, Values};
