//! The verbs that need no root, and the errors that come before it matters.

mod errors;
mod listing;
mod reading;

use tracer_tests::*;
