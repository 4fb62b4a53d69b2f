//! What a trace is made of. This module imports nothing else of the crate.

mod event;
mod function;
mod note;
mod stack;
mod value;
pub(crate) mod varint;

pub use event::{Call, Collection, Consumer, Context, End, Event, Exit, Mode, Tally};
pub use function::{Function, Item, ItemKind};
pub use note::{GapCause, Metric, MetricKind, Note, Product, Settings, Steering};
pub(crate) use stack::{Late, OpenCall, Stack};
pub use value::{Field, Role, Value, Values};
