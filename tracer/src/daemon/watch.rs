//! Notices files that the probes name and that were not there at the start: replaced, or loaded later.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use super::collection::Collection;
use crate::kernel::monotonic_ns;
use crate::spec::ProbeSpec;
use crate::symbols::ObjectFile;
use crate::symbols::locate::Search;
use crate::text::{counted, say, warn};

const MIN_INTERVAL: Duration = Duration::from_millis(250);
/// Looking takes no more than one part in this many of a core.
const FRUGALITY: u32 = 200;

/// What one look found.
pub struct Sighting {
    files: Vec<ObjectFile>,
    began_ns: u64,
    pub next_in: Duration,
}

/// It can take long on a busy host, so it runs on a thread of its own.
pub fn look(search: &Search, probes: &[ProbeSpec]) -> Sighting {
    let (began, began_ns) = (Instant::now(), monotonic_ns());
    let objects: HashSet<&str> =
        probes.iter().filter(|probe| !probe.is_kernel()).map(|probe| probe.object.as_str()).collect();
    let survey = (!objects.is_empty()).then(|| search.survey());
    let files =
        objects.into_iter().filter_map(|object| survey.as_ref()?.find(object).ok()).flatten().collect();
    Sighting { files, began_ns, next_in: MIN_INTERVAL.max(began.elapsed() * FRUGALITY) }
}

#[derive(Default)]
pub struct Watcher {
    /// Files that could not be probed, with their size and time of change: one that is being written is tried again.
    failed: HashSet<((u64, u64), u64, i64)>,
    /// When the look before the last began.
    looked_ns: u64,
}

impl Watcher {
    pub fn arm_newcomers(&mut self, collection: &mut Collection, sighting: Sighting) {
        let since_ns = std::mem::replace(&mut self.looked_ns, sighting.began_ns).max(collection.started_ns);
        for file in sighting.files {
            let Ok(metadata) = file.file.metadata() else { continue };
            let state = (file.identity, metadata.len(), metadata.ctime_nsec());
            if collection.plan.objects.iter().any(|known| known.identity == file.identity)
                || self.failed.contains(&state)
                || collection.is_full
            {
                continue;
            }
            let (survey, first_new) = (collection.search.survey(), collection.plan.end());
            let names_it = |probe: &&ProbeSpec| {
                !probe.is_kernel()
                    && survey
                        .find(&probe.object)
                        .is_ok_and(|found| found.iter().any(|other| other.identity == file.identity))
            };
            let probes: Vec<&ProbeSpec> = collection.config.probes.iter().filter(names_it).collect();
            let error = collection.plan.add_object(&file, &probes, &survey).into_iter().find_map(Result::err);
            let added = (collection.plan.end() - first_new) as usize;
            match error
                .filter(|_| added == 0)
                .map_or_else(|| collection.apply(collection.config.rules.clone()), Err)
            {
                Ok(warnings) => {
                    warnings.iter().for_each(warn);
                    say(format!(
                        "{} is new: probing {} in it",
                        file.path.display(),
                        counted(added, "function")
                    ));
                    collection.note_unarmed(
                        since_ns + collection.clock_offset_ns,
                        format!("{} was not armed yet", file.path.display()),
                    );
                }
                Err(error) => {
                    (first_new..collection.plan.end())
                        .for_each(|number| collection.plan.set_removed(number, true));
                    self.failed.retain(|(identity, ..)| *identity != file.identity);
                    self.failed.insert(state);
                    warn(format!("{error:#}"));
                    collection.note_unarmed(
                        since_ns + collection.clock_offset_ns,
                        format!("{} cannot be armed", file.path.display()),
                    );
                }
            }
        }
    }
}
