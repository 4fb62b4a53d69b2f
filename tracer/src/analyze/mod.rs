//! What can be worked out from events. The reader library has the interface of an analyzer; the `record`
//! feature adds the built-in ones.

mod analyzer;
mod coverage;

pub use analyzer::{Analyzer, Finding, Place, analyze};
pub use coverage::Coverage;

#[cfg(feature = "record")]
mod callers;
#[cfg(feature = "record")]
mod chance;
#[cfg(feature = "record")]
pub mod compare;
#[cfg(feature = "record")]
pub mod message;
#[cfg(feature = "record")]
pub mod overview;
#[cfg(feature = "record")]
pub mod patterns;
#[cfg(feature = "record")]
mod statistics;
#[cfg(feature = "record")]
pub mod tables;
#[cfg(feature = "record")]
pub mod view;

#[cfg(feature = "record")]
pub(crate) use {
    analyzer::rank,
    callers::{CallerRow, Callers},
    coverage::{InView, Survey},
    statistics::{Row, Statistics},
};
