//! Reads a trace block by block, for those who must be able to stop at one and go on from there another day.

use super::{Error, Trace};
use crate::format::Header;

impl Trace {
    /// Gives up the newest blocks of a live trace, if older ones may have been overlooked: a writer can overtake
    /// a scan. Returns how many blocks there are to read.
    pub(crate) fn settle(&mut self) -> Result<u64, Error> {
        if self.is_live() {
            let newest = self.unread.first().map(|(_, block)| block.header.sequence);
            self.refresh()?;
            self.unread.retain(|(_, block)| Some(block.header.sequence) <= newest);
        }
        Ok(self.unread.len() as u64)
    }

    /// Passes over a block and all before it. Returns its header, if it is among the unread.
    pub(crate) fn skip_through(&mut self, is_it: impl Fn(&Header) -> bool) -> Option<Header> {
        let place = self.unread.iter().position(|(_, block)| is_it(&block.header))?;
        self.unread.drain(place..).next().map(|(_, block)| block.header)
    }

    /// The next block's header and packed payload. `total` is what [`Trace::settle`] returned.
    pub(crate) fn next_block(&mut self, total: u64) -> Result<Option<(Header, Vec<u8>)>, Error> {
        loop {
            if let Some(tell) = &mut self.on_progress {
                tell(total - self.unread.len() as u64, total);
            }
            let Some((part, block)) = self.unread.pop() else { return Ok(None) };
            let part = &self.parts[part];
            if let Some(packed) =
                block.read(&part.file).map_err(|error| Error::Io(part.path.clone(), error))?
            {
                return Ok(Some((block.header, packed)));
            }
        }
    }

    /// Adds a block that cannot be decoded to the warnings.
    pub(crate) fn reject(&mut self, header: &Header, why: impl std::fmt::Display) {
        self.warn(format!("{}: skipped block {}: {why}", self.path.display(), header.sequence));
    }

    pub(crate) fn warnings(&self) -> &[String] {
        &self.summary.warnings
    }
}
