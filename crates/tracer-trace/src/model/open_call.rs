//! What is kept of a call between its entry and its exit.

use super::Values;

#[derive(Clone, Copy, Debug)]
pub struct OpenCall {
    /// An index into the table of functions.
    pub function: u32,
    /// The values of a context's open calls lie one after the other in one buffer. This is where its own end.
    pub(super) values_end: u32,
    pub start_ns: u64,
    /// The summed durations of the calls that it has made; `u64::MAX` if some of those are unknown.
    pub(super) inner_ns: u64,
}

/// What is known of a call whose entry is recorded only as it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Late {
    /// How long before the record the call began.
    pub age_ns: u64,
    /// The summed durations of the recorded calls that it made. Those came before its entry, so they were taken for
    /// calls of its caller.
    pub inner_ns: u64,
}

/// The values of the open call at a depth.
#[inline(always)]
pub fn values_at<'a>(calls: &[OpenCall], values: &'a [u8], depth: usize) -> Values<'a> {
    Values(&values[end_of(&calls[..depth])..calls[depth].values_end as usize])
}

/// Where the values of these calls end.
#[inline]
pub fn end_of(calls: &[OpenCall]) -> usize {
    calls.last().map_or(0, |call| call.values_end as usize)
}
