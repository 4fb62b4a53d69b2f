//! What can be worked out from events: statistics, the patterns in one trace, and the differences between two.

mod callers;
pub mod causes;
mod chance;
pub mod compare;
mod ending;
pub mod message;
pub mod overview;
pub mod page;
pub mod patterns;
pub mod replay;
mod statistics;
pub mod tables;
pub mod threads;
pub mod verdict;
pub mod view;

pub use callers::{CallerRow, Callers};
pub use statistics::{Bounds, Row, States, Statistics};
