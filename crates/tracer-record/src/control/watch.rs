//! Notices files that the probes name and that were not there at the start: replaced, overwritten or loaded later.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tracer_spec::ProbeSpec;
use tracer_symbols::locate::Search;
use tracer_symbols::processes::{Cgroup, Scope, container};
use tracer_symbols::{Identity, ObjectFile};
use tracer_text::{counted, say, warn};

use super::collection::Collection;
use crate::clock::{UsualTime, monotonic_ns};
use crate::pipeline::{Message, Sender};
use crate::plan::{Home, Plan};
use crate::source::Gap;
use crate::source::engines::Engines;

pub const MIN_INTERVAL: Duration = Duration::from_millis(250);
/// While a container is not running, its runtime is asked this often.
const CONTAINER_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after a look is at least this many times as long as a look takes.
const PAUSE_RATIO: u32 = 200;
/// Nobody has asked for this very file, so less memory is risked on it.
const MAX_NEWCOMER_SIZE: u64 = 1 << 30;

/// What one look found.
pub struct Sighting {
    files: Vec<ObjectFile>,
    /// That of the container, if it has been made anew.
    pub cgroup: Option<Cgroup>,
    began_ns: u64,
    /// How long the search for files took.
    time: Duration,
    least_pause: Duration,
}

/// It can take long on a busy host, so it runs on a thread of its own.
pub fn look(search: &Search, probes: &[ProbeSpec]) -> Sighting {
    let (began, began_ns) = (Instant::now(), monotonic_ns());
    let objects: HashSet<&str> =
        probes.iter().filter(|probe| probe.is_in_file()).map(|probe| probe.object.as_str()).collect();
    let survey = (!objects.is_empty()).then(|| search.survey());
    let files =
        objects.into_iter().filter_map(|object| survey.as_ref()?.find(object).ok()).flatten().collect();
    let (time, mut least_pause, mut cgroup) = (began.elapsed(), MIN_INTERVAL, None);
    if let Scope::Cgroup(old @ Cgroup { container: Some(name), .. }) = &search.scope
        && old.pids().is_empty()
    {
        cgroup =
            container::cgroup_of(name).ok().filter(|new| new.path != old.path && new.directory().exists());
        least_pause = CONTAINER_INTERVAL.max(began.elapsed() * 10);
    }
    Sighting { files, cgroup, began_ns, time, least_pause }
}

pub struct Watcher {
    failed: HashSet<Identity>,
    /// When the last look began that left nothing to arm.
    settled_ns: u64,
    look_time: UsualTime,
    pipeline: Sender,
}

impl Watcher {
    pub fn new(pipeline: Sender) -> Self {
        Self { failed: HashSet::new(), settled_ns: monotonic_ns(), look_time: UsualTime::default(), pipeline }
    }

    /// How long to wait until the next look.
    pub fn pause_after(&mut self, sighting: &Sighting) -> Duration {
        sighting.least_pause.max(self.look_time.after(sighting.time) * PAUSE_RATIO)
    }

    /// Moves the scope to a container's new cgroup.
    pub fn follow_container(
        &self,
        collection: &Collection<Engines>,
        search: &mut Search,
        cgroup: Cgroup,
    ) -> Result<()> {
        search.scope = Scope::Cgroup(cgroup);
        collection.source().probes.tables.set_scope(&search.scope, false)?;
        self.pipeline
            .send(Message::Gap(Gap::unarmed(self.settled_ns, format!("{} was not found yet", search.scope))));
        self.pipeline.send(Message::Picture(None));
        Ok(())
    }

    /// One file to plan, if the look found any.
    pub fn newcomer(
        &mut self,
        collection: &mut Collection<Engines>,
        sighting: Sighting,
    ) -> Option<ObjectFile> {
        let known = || collection.plan().objects.iter().map(|known| known.identity);
        let is_new = |file: &ObjectFile| {
            !self.failed.contains(&file.identity) && !known().any(|known| known == file.identity)
        };
        let Some(file) = sighting.files.into_iter().find(is_new).filter(|_| !collection.is_full()) else {
            self.settled_ns = sighting.began_ns;
            return None;
        };
        let must_wait = known().any(|known| known.inode == file.identity.inode)
            && !(overwritten(collection.plan()).is_empty()
                && collection.with_source(|Engines { probes, .. }, _| probes.is_ready_for_rewritten(&file)));
        (!must_wait).then_some(file)
    }

    pub fn arm(&mut self, collection: &mut Collection<Engines>, file: &ObjectFile, plan: Result<Plan>) {
        let (before, path) = (collection.plan().end(), file.path.display());
        let overwritten_ns = collection.with_source(|Engines { probes, .. }, _| probes.take_overwritten_ns());
        let since_ns = self.settled_ns.min(overwritten_ns.unwrap_or(u64::MAX));
        let note_gap =
            |what| self.pipeline.send(Message::Gap(Gap::unarmed(since_ns, format!("{path} {what}"))));
        match plan.and_then(|plan| collection.adopt(plan, collection.probes().to_vec())) {
            Ok(()) => {
                note_gap("was not armed yet");
                say(format!(
                    "{path} is new: probing {} in it",
                    counted(collection.plan().end() - before, "function")
                ));
            }
            Err(error) => {
                note_gap("cannot be armed");
                self.failed.retain(|failed| failed.inode != file.identity.inode);
                self.failed.insert(file.identity);
                warn(format!("{error:#}"));
            }
        }
    }
}

/// Returns the slow work of planning a new file, to be run on another thread.
pub fn prepare_newcomer(
    (plan, probes, search): (&Plan, &[ProbeSpec], &Search),
    file: ObjectFile,
    invoker: Option<u32>,
) -> impl FnOnce() -> Result<Plan> + use<> {
    let (mut plan, search, probes) = (plan.clone(), search.clone(), probes.to_vec());
    move || {
        let path = file.path.display();
        ensure!(
            file.identity.size <= MAX_NEWCOMER_SIZE,
            "{path} is new, and larger than 1 GiB\n  arm it with `sudo tracer ctl probe add`"
        );
        ensure!(
            !invoker.is_some_and(|uid| may_be_planted(&file, uid)),
            "{path} now leads to another user's file, which would widen what is captured\n  arm it with `sudo tracer ctl probe add`"
        );
        let (survey, before) = (search.survey(), plan.end());
        let is_it = |other: &ObjectFile| other.identity == file.identity;
        let names_it = |probe: &&ProbeSpec| {
            probe.is_in_file() && survey.find(&probe.object).is_ok_and(|found| found.iter().any(is_it))
        };
        let error = plan
            .add_file(&file, &probes.iter().filter(names_it).collect::<Vec<_>>(), &survey)
            .into_iter()
            .find_map(Result::err);
        error.filter(|_| plan.end() == before).map_or(Ok(plan), Err)
    }
}

/// Takes the probes off files that have been written over in place.
pub fn drop_overwritten(collection: &mut Collection<Engines>) {
    let numbers = overwritten(collection.plan());
    if let Some(&first) = numbers.first() {
        warn(format!(
            "{} has been overwritten, so its probes are off",
            collection.plan().get(first).function.object
        ));
        // It fails only if the trace is full, and then nothing is armed.
        let _ = collection.remove(&numbers);
    }
}

fn overwritten(plan: &Plan) -> Vec<u32> {
    let objects = (0..plan.objects.len()).filter(|&index| plan.objects[index].has_changed());
    let functions = objects.flat_map(|index| {
        plan.all().filter(move |(_, planned)| planned.home == Home::Object(index) && !planned.is_removed)
    });
    functions.map(|(number, _)| number).collect()
}

/// Whether the user controls the way to a file that is not theirs, as with a link to a system library.
fn may_be_planted(file: &ObjectFile, uid: u32) -> bool {
    let is_theirs =
        |metadata: std::io::Result<std::fs::Metadata>| metadata.is_ok_and(|metadata| metadata.uid() == uid);
    !is_theirs(file.file.metadata())
        && !file.root.is_foreign()
        && file.path.ancestors().any(|step| is_theirs(step.symlink_metadata()))
}
