//! What a trace is made of. This module imports nothing else of the crate.

mod event;
mod note;
mod stack;

pub use event::{Call, Collection, Consumer, Context, End, Event, Exit, Function, Mode, Tally};
pub use note::{GapCause, Note, Settings, Steering};
pub(crate) use stack::{OpenCall, Stack};
