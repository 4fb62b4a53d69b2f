//! A collection's event loop, and its end.

mod requests;
mod start;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Child;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Resource, Rlimit, Signal};
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};
use tracer_common::lifecycle::Notice;
use tracer_spec::ProbeSpec;
use tracer_symbols::locate::Search;
use tracer_symbols::processes::Scope;
use tracer_text::{counted, grouped, say, warn};

use super::collection::Collection;
use super::hooks::Hooks;
use super::outputs::Live;
use super::pacer::{Pacer, STALL_LIMIT};
use super::server::Server;
use super::watch::{self, Watcher};
use crate::pipeline::{Feedback, Message, Outsider, Sender};
use crate::plan::Plan;
use crate::protocol::{Progress, Reply, Request};
use crate::registry::Claim;
use crate::source::bpf::{Guardian, Inbox};
use crate::source::engines::Engines;
use crate::{Config, Launched, os};

/// How long the event loop may be silent while it arms many functions.
const BUSY_LIMIT: Duration = Duration::from_secs(30);
/// How long the probes stay on, without the governor, for the last look at the threads.
const PICTURE_LIMIT: Duration = Duration::from_millis(300);
const TIDY_INTERVAL: Duration = Duration::from_millis(250);
/// Slower upkeep is done at every so many of those.
const ROUNDS_A_SWEEP: u64 = 4;
const PIPELINE_FAILED: &str = "the thread that writes the trace failed";

pub struct Outcome {
    pub progress: Progress,
    /// Functions that the budget disarmed at some time.
    pub throttled: usize,
    /// Processes that may have made calls while they had no probes.
    pub late: usize,
    /// Of an inquiry: the threads outside the scope that hold up those in it.
    pub outsiders: Vec<Outsider>,
    /// The launched command, which may still be running.
    pub child: Option<Child>,
    /// The signal that ended the collection.
    pub signal: Option<Signal>,
}

/// Runs a collection to its end. `on_ready` is called once every probe is armed.
pub fn record(
    mut config: Config,
    plan: Plan,
    search: Search,
    guardian: Guardian,
    launched: Option<Launched>,
    on_ready: impl FnOnce(),
) -> Result<Outcome> {
    // The command has been forked already, so it keeps its own limit and priority.
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(
        Resource::Nofile,
        Rlimit { current: Some(maximum.unwrap_or(u64::MAX).min(1 << 16)), maximum },
    );
    // The governor must get the CPU at once, even from a target that wants all of it.
    let _ = rustix::process::setpriority_process(None, -10);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(256)
        .thread_stack_size(512 << 10)
        .build()?;
    runtime.block_on(async {
        // This comes before the last trace is moved aside. If the process ends later, the run ends as usual.
        let target = watch_target(&search.scope)?;
        let mut daemon = Daemon::start(&mut config, plan, search, guardian)?;
        let ending = daemon.arm_and_serve(config, target, launched, on_ready).await;
        daemon.finish(ending).await
    })
}

/// The process of `--pid` or of a command, and a descriptor that can be read once it has ended.
type Target = (u32, AsyncFd<OwnedFd>);

fn watch_target(scope: &Scope) -> Result<Option<Target>> {
    let &Scope::Process { pid, .. } = scope else { return Ok(None) };
    let pidfd = os::open_process(pid).ok().with_context(|| format!("process {pid} has ended"))?;
    // SAFETY: it is an owned descriptor.
    Ok(Some((pid, unsafe { AsyncFd::register(pidfd) }.map_err(std::io::Error::from)?)))
}

/// Why the event loop ended.
#[derive(Default)]
struct Ending {
    reason: &'static str,
    signal: Option<Signal>,
    stopper: Option<oneshot::Sender<Reply>>,
}

struct Daemon {
    collection: Collection<Engines>,
    search: Search,
    claim: Claim,
    directory: PathBuf,
    /// The user behind sudo.
    invoker: Option<u32>,
    server: Server,
    notices: AsyncFd<Inbox<Notice>>,
    pacer: Pacer,
    pipeline: Sender,
    pipeline_thread: JoinHandle<Progress>,
    feedback: mpsc::Receiver<Feedback>,
    hooks: Hooks,
    live: Live,
    child: Option<Child>,
    is_inquiry: bool,
}

impl Daemon {
    async fn arm_and_serve(
        &mut self,
        config: Config,
        mut target: Option<Target>,
        launched: Option<Launched>,
        on_ready: impl FnOnce(),
    ) -> Result<Ending> {
        let [mut interrupt, mut terminate, mut hang_up, mut writer] =
            [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup(), SignalKind::io()]
                .map(|kind| signal(kind).expect("these signals can be caught"));
        let has_target = target.is_some();
        self.arm(&config)?;
        let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);
        if let Some(launched) = launched {
            self.check_in(BUSY_LIMIT);
            self.collection
                .with_source(|engines, plan| engines.launch(plan, launched.pid, || launched.release()));
            self.child = Some(launched.into_child()?);
        }
        self.search.is_before_exec = false;
        on_ready();
        if self.is_inquiry {
            // A wait that began earlier counts from the first look at it, which is over once a later message is answered.
            let (reply, answer) = oneshot::channel();
            self.pipeline.send(Message::Progress(reply));
            answer.await.context(PIPELINE_FAILED)?;
        }

        let began = Instant::now();
        let end = config.duration.map(|duration| began + duration);
        let (mut next_tidy, mut rounds, mut next_look) = (began, 0u64, began + watch::MIN_INTERVAL);
        let (mut watcher, mut looking) = (Watcher::new(self.pipeline.clone()), tokio::task::JoinSet::new());
        let signalled = |signal| Ok(Ending { reason: "signal", signal: Some(signal), stopper: None });
        loop {
            if has_target && target.is_none() && self.has_family_ended() {
                return Ok(Ending { reason: "the process ended", ..Ending::default() });
            }
            self.check_in(STALL_LIMIT);
            tokio::select! {
                biased;
                alarms = self.pacer.due() => self.pacer.serve(&mut self.collection, alarms),
                _ = interrupt.recv() => return signalled(Signal::INT),
                _ = terminate.recv() => return signalled(Signal::TERM),
                _ = hang_up.recv() => return signalled(Signal::HUP),
                _ = writer.recv() => {
                    self.check_in(BUSY_LIMIT);
                    self.collection.with_source(|Engines { probes, .. }, plan| probes.yield_to_writers(plan));
                }
                Some(pid) = async { target.as_ref()?.1.readable().await.ok().and(target.as_ref().map(|target| target.0)) } => {
                    target = None;
                    self.outlive(pid);
                }
                Some(()) = async { sleep_until(end?).await; Some(()) } => return Ok(Ending { reason: "--duration", ..Ending::default() }),
                Some(incoming) = self.server.requests.recv() => {
                    if matches!(incoming.request, Request::Stop) {
                        return Ok(Ending { reason: "ctl stop", signal: None, stopper: Some(incoming.reply) });
                    }
                    self.take_request(incoming, "ctl snapshot").await;
                }
                Some(feedback) = self.feedback.recv() => self.take_feedback(feedback),
                () = sleep_until(next_tidy) => {
                    rounds += 1;
                    self.tidy(rounds.is_multiple_of(ROUNDS_A_SWEEP))?;
                    next_tidy = Instant::now() + TIDY_INTERVAL;
                }
                Ok(mut ready) = self.notices.readable_mut() => {
                    ready.clear_ready();
                    self.follow_family();
                }
                () = sleep_until(next_look), if looking.is_empty() => {
                    self.search.family = self.collection.source().probes.family();
                    let (search, probes) = (self.search.clone(), self.collection.probes().to_vec());
                    looking.spawn_blocking(move || watch::look(&search, &probes));
                }
                Some(sighting) = looking.join_next() => {
                    let mut sighting = sighting?;
                    next_look = Instant::now() + watcher.pause_after(&sighting);
                    if let Some(cgroup) = sighting.cgroup.take() {
                        watcher.follow_container(&self.collection, &mut self.search, cgroup)?;
                    }
                    if let Some(file) = watcher.newcomer(&mut self.collection, sighting) {
                        let work = watch::prepare_newcomer(self.planning(), file.clone(), self.invoker);
                        let plan = self.while_governing(work).await;
                        watcher.arm(&mut self.collection, &file, plan);
                    }
                }
                // Last, so that no service can keep the loop from its other work.
                Some(incoming) = self.live.requests.recv() => self.take_request(incoming, "a service").await,
            }
            self.collection.take_warnings().iter().for_each(warn);
        }
    }

    /// What planning more functions starts from.
    fn planning(&self) -> (&Plan, &[ProbeSpec], &Search) {
        (self.collection.plan(), self.collection.probes(), &self.search)
    }

    /// Reads symbols on another thread. Meanwhile the budget is kept, and nothing else can change the plan.
    async fn while_governing<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut work = tokio::task::spawn_blocking(work);
        loop {
            self.check_in(STALL_LIMIT);
            tokio::select! {
                alarms = self.pacer.due() => self.pacer.serve(&mut self.collection, alarms),
                result = &mut work => {
                    self.check_in(BUSY_LIMIT);
                    return result?;
                }
            }
        }
    }

    fn family_size(&self) -> usize {
        self.collection.source().probes.family().map_or(0, |pids| pids.len())
    }

    /// The last that is known may have had a child since the notices were read.
    fn has_family_ended(&mut self) -> bool {
        if self.family_size() == 0 {
            self.follow_family();
        }
        self.family_size() == 0
    }

    fn follow_family(&mut self) {
        self.check_in(BUSY_LIMIT);
        let notices = self.notices.get_mut().take();
        self.collection.with_source(|engines, plan| engines.follow_family(plan, notices));
    }

    /// Says what the collection is waiting for, once the process that it was started for has ended.
    fn outlive(&mut self, pid: u32) {
        self.follow_family();
        self.collection.with_source(|Engines { probes, .. }, plan| probes.sweep(plan));
        if self.family_size() > 0 && !self.is_inquiry {
            let descendants = counted(self.family_size(), "descendant");
            say(format!("process {pid} has ended; tracing goes on in {descendants} (Ctrl-C stops)"));
        }
    }

    /// The kernel lets a writer break a lease after 45 s, so even without a budget a stalled daemon loses its probes before.
    fn check_in(&self, within: Duration) {
        let (probes, budget) = (&self.collection.source().probes, self.collection.rules().overhead);
        probes.guardian().check_in(budget.map(|_| within).or(probes.has_leases().then_some(BUSY_LIMIT)));
    }

    fn take_feedback(&mut self, feedback: Feedback) {
        match feedback {
            Feedback::Exited(pid, cpu_ns) => self.pacer.cpu.exited(pid, cpu_ns),
            Feedback::Full if !self.collection.is_full() => {
                self.collection.set_full();
                self.collection.with_source(|engines, plan| engines.stop(plan));
                say("the trace is full (--wrap stop), so the probes are off");
            }
            Feedback::Full => {}
            Feedback::OnPath(numbers) => self.collection.mark_on_path(numbers),
            Feedback::OpenCalls(time_ns, open) => {
                self.collection.with_source(|engines, _| engines.note_open_calls(time_ns, &open))
            }
            Feedback::SnapshotDone(path) => self.hooks.run(&path),
        }
    }

    fn tidy(&mut self, is_sweep: bool) -> Result<()> {
        ensure!(!self.pipeline_thread.is_finished(), PIPELINE_FAILED);
        self.follow_family();
        self.hooks.reap();
        self.live.tidy();
        self.collection.with_source(Engines::tidy);
        watch::drop_overwritten(&mut self.collection);
        if is_sweep {
            self.collection.with_source(|Engines { probes, .. }, plan| probes.sweep(plan));
            self.publish_figures();
            self.pacer.warn_of_cost(self.collection.governor(), self.collection.rules().overhead);
            let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Watchdog]);
        }
        Ok(())
    }

    fn publish_figures(&mut self) {
        self.collection.publish_estimates();
        self.pipeline.send(Message::Overhead(self.pacer.recent_overhead(self.collection.governor())));
    }

    async fn finish(mut self, ending: Result<Ending>) -> Result<Outcome> {
        let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Stopping]);
        self.live.stop_listening();
        self.collection.source().probes.guardian().check_in(None);
        // Threads are looked at while their switches are still watched.
        let (reply, mut picture) = oneshot::channel();
        self.pipeline.send(Message::Picture(Some((self.is_inquiry, reply))));
        let outsiders = tokio::time::timeout(PICTURE_LIMIT, &mut picture).await.ok().and_then(Result::ok);
        self.pacer.sweep(&mut self.collection);
        self.publish_figures();
        let notices = self.notices.get_mut().take();
        let closed = self.collection.with_source(|engines, plan| {
            engines.finish(plan, notices);
            engines.probes.closed()
        });
        let reason = ending.as_ref().map_or("failure", |ending| ending.reason);
        self.pipeline
            .send(Message::Finish(if self.collection.is_full() { "--wrap stop" } else { reason }.to_owned()));
        let progress = self.pipeline_thread.join().map_err(|_| anyhow!(PIPELINE_FAILED))?;
        closed.await;
        while let Ok(feedback) = self.feedback.try_recv() {
            if let Feedback::SnapshotDone(path) = feedback {
                self.hooks.run(&path);
            }
        }
        self.live.finish().await;
        drop(self.claim);
        let Ending { signal, stopper, .. } = ending?;
        if let Some(stopper) = stopper {
            let _ = stopper.send(Reply::saying(format!(
                "stopped: {} recorded, {} lost",
                counted(progress.events, "event"),
                grouped(progress.lost)
            )));
        }
        self.server.finish().await;
        let throttled = self.collection.governor().throttled_count();
        Ok(Outcome {
            progress,
            throttled,
            late: self.collection.source().probes.late_processes(),
            outsiders: outsiders.or(picture.try_recv().ok()).unwrap_or_default(),
            child: self.child,
            signal,
        })
    }
}
