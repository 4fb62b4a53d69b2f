//! What can be worked out from events.

mod callers;
mod statistics;

pub use callers::{CallerRow, Callers};
pub use statistics::{Row, Statistics};
