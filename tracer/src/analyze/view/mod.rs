//! Ways to look at part of a trace: which messages, grouped by what, and between which moments.

mod anchor;
mod attribute;
mod deltas;
mod moment;
mod word;

pub use anchor::Anchor;
pub use attribute::{Attribute, Test};
pub use deltas::{Delta, Deltas};
pub use moment::Moment;
pub use word::Word;

use crate::model::{Call, Late, Values};

impl<'a> Call<'a> {
    /// The call of an exit, as its entry showed it.
    pub(crate) fn at_entry(&self) -> Self {
        Self { results: Values::default(), ..*self }
    }

    /// The same, as an entry that comes only at `time_ns`.
    pub(crate) fn entered_late(&self, time_ns: u64) -> Self {
        Self {
            late: Some(Late { age_ns: time_ns.saturating_sub(self.start_ns), inner_ns: 0 }),
            ..self.at_entry()
        }
    }
}
