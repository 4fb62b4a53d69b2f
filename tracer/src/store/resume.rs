//! What a trace that is about to be continued says of its last run.

use std::cmp::Reverse;
use std::ops::ControlFlow;

use rustix::fs::OFlags;

use super::Directory;
use super::index::scan;
use crate::format::Decoder;
use crate::model::{Event, Note, Settings};

/// Those in force last. Root reads them, so it goes through [`Directory`], and not the reader, which follows links.
pub fn last_settings(directory: &Directory) -> Option<Settings> {
    directory.trace_files().ok()?.into_iter().rev().find_map(|(number, _)| {
        let file = directory.open_file(number, OFlags::RDONLY).ok()?;
        let mut blocks = scan(&file, 0).ok()?.blocks;
        blocks.sort_by_key(|block| Reverse(block.header.sequence));
        blocks.iter().find_map(|block| {
            let (raw, mut last) = (block.header.unpack(&block.read(&file).ok()??).ok()?, None);
            let mut note_settings = |event: &Event| {
                if let Event::Note(_, Note::Settings(settings))
                | Event::Reminder(_, Note::Settings(settings)) = event
                {
                    last = Some((**settings).clone());
                }
                ControlFlow::Continue(())
            };
            Decoder::default().decode(&block.header, &raw, &mut note_settings).ok().and(last)
        })
    })
}
