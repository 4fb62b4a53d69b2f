//! What can be worked out from events.

mod statistics;

pub use statistics::{Row, Statistics};
