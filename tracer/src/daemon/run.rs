//! A collection's life: its start, its event loop and its end.

use std::process::Child;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit};
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use super::arming::Arming;
use super::collection::Collection;
use super::governor::Governor;
use super::hooks::Hooks;
use super::pipeline::{Feedback, Message, Pipeline};
use super::protocol::{Progress, Reply, Request};
use super::recorder::Recorder;
use super::registry::Claim;
use super::server::Server;
use super::triggers::Triggers;
use super::watch::{self, Watcher};
use super::{Config, Launched, Rules};
use crate::format::Encoder;
use crate::kernel::{Alarms, Attach, Guardian, Kernel, Link, monotonic_ns};
use crate::model;
use crate::plan::{Home, Plan};
use crate::store::{Directory, Snapshots, Trace, Writer};
use crate::symbols::locate::Search;
use crate::symbols::processes::{Mapping, Scope};
use crate::text::{counted, percent, say, warn};

/// Room for functions that `ctl probe add` and replaced libraries bring, beyond as many again as there are.
const SPARE_FUNCTIONS: u32 = 1 << 16;
/// Under a budget, the guardian takes the probes off if the event loop is silent for this long.
const STALL_LIMIT: Duration = Duration::from_secs(1);
/// Likewise while it reads a file's symbols or arms many functions.
const BUSY_LIMIT: Duration = Duration::from_secs(30);
const CHORE_INTERVAL: Duration = Duration::from_millis(250);

pub struct Outcome {
    pub progress: Progress,
    /// Functions that the budget thinned or disarmed at some time.
    pub throttled: usize,
    /// The launched command, which may still be running.
    pub child: Option<Child>,
    /// The signal that ended the collection.
    pub signal: Option<rustix::process::Signal>,
}

/// Runs a collection to its end. `on_ready` is called once every probe is armed.
pub fn record(
    config: Config,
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
        let mut daemon = Daemon::start(config, plan, search, guardian)?;
        let ending = daemon.arm_and_serve(launched, on_ready).await;
        daemon.finish(ending).await
    })
}

/// Why the event loop ended.
#[derive(Default)]
struct Ending {
    reason: &'static str,
    signal: Option<rustix::process::Signal>,
    stopper: Option<oneshot::Sender<Reply>>,
}

struct Daemon {
    collection: Collection,
    claim: Claim,
    server: Server,
    alarms: AsyncFd<Alarms>,
    feedback: mpsc::Receiver<Feedback>,
    /// On the process tracepoints.
    links: Vec<Link>,
    child: Option<Child>,
    hooks: Hooks,
    /// Children that may hold inherited breakpoints.
    forked: Vec<u32>,
    chores: u64,
    has_warned_of_cost: bool,
}

impl Daemon {
    fn start(mut config: Config, plan: Plan, search: Search, guardian: Guardian) -> Result<Self> {
        let claim = Claim::new(config.name.as_deref())?;
        let directory = Directory::create(&config.output, config.invoker.as_ref().map(super::User::owner))?;
        directory.lock()?;
        let capacity =
            (2 * plan.end() + SPARE_FUNCTIONS).min(tracer_common::id::FunctionId::MAX_FUNCTIONS - 1);
        let (mut kernel, mut rings, alarms) = Kernel::load(guardian, capacity, config.ring_size)?;
        let calibration_links = kernel.calibrate(config.attach, &mut rings)?;
        let links = kernel.follow_processes(matches!(search.scope, Scope::Cgroup(_)))?;
        let tables = Arc::clone(&kernel.tables);
        let only_pid =
            if let Scope::Process { pid, children: false } = search.scope { Some(pid) } else { None };
        let mut arming = Arming::new(kernel, only_pid, config.kernel_attach, config.max_sites);
        arming.close(calibration_links);
        let initial = config.rules.to_steering();
        if config.append {
            config.rules = carried_over(&config).unwrap_or(config.rules);
        }
        // Whatever can be refused is, before the last trace is moved aside.
        let wanted: Vec<u32> = plan
            .all()
            .filter(|(_, planned)| config.rules.filters.pass(&planned.function.name))
            .map(|(number, _)| number)
            .collect();
        arming.check_size(&plan, &wanted)?;

        let snapshots = Snapshots::new(directory.open_child(".")?, config.snapshot_limits);
        let writer = Writer::open(directory, config.limits, config.append)?;
        let (started_ns, system) = (monotonic_ns(), rustix::system::uname());
        let start_ns = SystemTime::now().duration_since(UNIX_EPOCH)?.as_nanos() as u64;
        let (name, clock_offset_ns) = (claim.name.clone(), start_ns.saturating_sub(started_ns));
        let [host, kernel] =
            [system.nodename(), system.release()].map(|text| text.to_string_lossy().into_owned());
        let encoder =
            Encoder::new(model::Collection { name: name.clone(), host, kernel, start_ns, clock_offset_ns })?;
        let recorder = Recorder::new(
            encoder,
            writer,
            snapshots,
            config.limits.block_size().min(config.snapshot_limits.block_size()),
        );
        let triggers =
            Triggers::new(config.conditions.clone(), config.snapshot_interval.as_nanos() as u64, start_ns);
        if let Scope::Process { pid, .. } = search.scope {
            // Without this, modules are still found by looking, unless they come and go quickly.
            rings.watch_mappings(pid).unwrap_or_else(|error| log::debug!("cannot watch mappings: {error}"));
        }
        tables.set_scope(&search.scope, search.is_before_exec)?;
        let invoker = config.invoker.as_ref().map(|user| user.uid);
        let server = Server::start(claim.listen(invoker)?, invoker)?;
        let (sender, feedback) = mpsc::channel(4096);
        let checkpoint_size =
            (config.limits.section_size() / 4).min(2 * config.snapshot_limits.block_size() as u64) as usize;
        let pipeline =
            Pipeline::new(Arc::clone(&tables), recorder, triggers, sender, clock_offset_ns, checkpoint_size)
                .spawn(rings)?;
        let (governor, (wishes, cpu, refused)) = (Governor::new(started_ns), Default::default());
        let collection = Collection {
            name,
            config,
            initial,
            search,
            plan,
            tables,
            arming,
            pipeline,
            governor,
            wishes,
            cpu,
            started_ns,
            clock_offset_ns,
            refused,
            is_full: false,
        };
        // SAFETY: the ring owns its descriptor, and never changes it.
        let alarms = unsafe { AsyncFd::register(alarms) }.map_err(std::io::Error::from)?;
        let (hooks, forked) = (
            Hooks::new(collection.config.on_snapshot.clone(), collection.config.invoker.clone()),
            Vec::new(),
        );
        Ok(Self {
            collection,
            claim,
            server,
            alarms,
            feedback,
            links,
            child: None,
            hooks,
            forked,
            chores: 0,
            has_warned_of_cost: false,
        })
    }

    async fn arm_and_serve(&mut self, launched: Option<Launched>, on_ready: impl FnOnce()) -> Result<Ending> {
        let [mut interrupt, mut terminate, mut hang_up] =
            [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()]
                .map(|kind| signal(kind).expect("these signals can be caught"));
        let target = match self.collection.search.scope {
            Scope::Process { pid, .. } => {
                let pidfd = Pid::from_raw(pid as i32)
                    .and_then(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok());
                let pidfd = pidfd.with_context(|| format!("process {pid} has ended"))?;
                // SAFETY: it is an owned descriptor.
                Some(unsafe { AsyncFd::register(pidfd) }.map_err(std::io::Error::from)?)
            }
            _ => None,
        };
        self.arm()?;
        let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);
        self.child = launched.map(Launched::release).transpose()?;
        self.collection.search.is_before_exec = false;
        on_ready();

        let began = Instant::now();
        let end = self.collection.config.duration.map(|duration| began + duration);
        let (mut next_tick, mut ticked, mut next_chores, mut next_look) =
            (began, began, began, began + CHORE_INTERVAL);
        let (mut watcher, mut looking) = (Watcher::default(), tokio::task::JoinSet::new());
        let signalled = |signal| Ok(Ending { reason: "signal", signal: Some(signal), stopper: None });
        loop {
            self.check_in(STALL_LIMIT);
            tokio::select! {
                biased;
                ready = self.alarms.readable_mut() => {
                    let mut ready = ready?;
                    ready.clear_ready();
                    self.collection.on_alarms(ready.get_inner_mut().take().into_iter());
                }
                _ = interrupt.recv() => return signalled(rustix::process::Signal::INT),
                _ = terminate.recv() => return signalled(rustix::process::Signal::TERM),
                _ = hang_up.recv() => return signalled(rustix::process::Signal::HUP),
                Some(_) = async { Some(target.as_ref()?.readable().await) } => return Ok(Ending { reason: "the process ended", ..Ending::default() }),
                Some(()) = async { Some(sleep_until(end?).await) } => return Ok(Ending { reason: "--duration", ..Ending::default() }),
                () = sleep_until(next_tick) => {
                    self.collection.recover_from_stall();
                    let elapsed = std::mem::replace(&mut ticked, Instant::now()).elapsed();
                    let pause = self.collection.govern(elapsed.as_nanos() as u64);
                    // With very many processes, reading their clocks takes time too.
                    next_tick = Instant::now() + pause.max(ticked.elapsed() * 20).min(STALL_LIMIT / 4);
                }
                Some(order) = self.server.orders.recv() => {
                    if matches!(order.request, Request::Stop) {
                        return Ok(Ending { reason: "ctl stop", signal: None, stopper: Some(order.reply) });
                    }
                    self.check_in(BUSY_LIMIT);
                    let pending = self.collection.steer(order.request, order.is_privileged);
                    tokio::spawn(async move { order.reply.send(async { pending?.await }.await.into()) });
                }
                Some(feedback) = self.feedback.recv() => self.take_feedback(feedback),
                () = sleep_until(next_chores) => {
                    self.do_chores()?;
                    next_chores = Instant::now() + CHORE_INTERVAL;
                }
                () = sleep_until(next_look), if looking.is_empty() => {
                    let (search, probes) = (self.collection.search.clone(), self.collection.config.probes.clone());
                    looking.spawn_blocking(move || watch::look(&search, &probes));
                }
                Some(sighting) = looking.join_next() => {
                    let sighting = sighting?;
                    next_look = Instant::now() + sighting.next_in;
                    self.check_in(BUSY_LIMIT);
                    watcher.arm_newcomers(&mut self.collection, sighting);
                }
            }
        }
    }

    fn arm(&mut self) -> Result<()> {
        let collection = &mut self.collection;
        let warnings = collection.apply(collection.config.rules.clone())?;
        if let (0, Some(warning)) = (collection.armed_count(), warnings.first()) {
            let has_kernel_probes =
                collection.plan.probed().any(|planned| matches!(planned.home, Home::Kernel { .. }));
            bail!(
                "{warning}{}",
                if has_kernel_probes {
                    "\n  try another --kernel-attach, or a kernel built with kprobes"
                } else {
                    ""
                }
            );
        }
        warnings.iter().for_each(warn);
        collection.arming.kernel.trim();
        collection.tables.settings().running.set(1);
        let scope = &collection.search.scope;
        if !collection.search.is_before_exec && !matches!(scope, Scope::Everything) {
            scope.pids().into_iter().for_each(|pid| collection.pipeline.send(Message::Process(pid)));
        }
        let budget = collection.config.rules.overhead;
        if !collection.plan.objects.is_empty()
            && !matches!(scope, Scope::Everything | Scope::Process { children: false, .. })
        {
            say(
                "note: with this scope, every process that maps a probed file takes its traps; only those in scope are recorded",
            );
        }
        if budget.is_some() && collection.arming.kernel.attach == Attach::Perf {
            say(
                "note: this kernel removes probes one at a time, so the budget can be overrun for about 0.1 s for each hot site",
            );
        }
        let budget = budget
            .map_or("no overhead budget".to_owned(), |share| format!("overhead budget {}", percent(share)));
        let name =
            if collection.name == "default" { String::new() } else { format!(", named {}", collection.name) };
        say(format!(
            "tracing {} in {scope} to {} ({budget}{name})",
            counted(collection.armed_count(), "function"),
            collection.config.output.display()
        ));
        Ok(())
    }

    fn check_in(&self, within: Duration) {
        self.collection.arming.kernel.guardian.check_in(self.collection.governor.share().map(|_| within));
    }

    fn take_feedback(&mut self, feedback: Feedback) {
        let collection = &mut self.collection;
        match feedback {
            Feedback::Forked(child) => self.forked.push(child),
            Feedback::Exited(pid, cpu_ns) => collection.cpu.exited(pid, cpu_ns),
            Feedback::Full if !collection.is_full => {
                collection.is_full = true;
                collection.tables.settings().running.set(0);
                collection.arming.disarm_all();
                say("the trace is full (--wrap stop), so the probes are off");
            }
            Feedback::Full => {}
            Feedback::SnapshotDone(path) => self.hooks.run(&path),
        }
    }

    fn do_chores(&mut self) -> Result<()> {
        let collection = &mut self.collection;
        anyhow::ensure!(collection.pipeline.is_alive(), "the thread that writes the trace failed");
        collection.arming.tidy();
        collection.arming.kernel.flush_log();
        self.hooks.reap();
        let maps_probed_file = |mapping: Mapping| {
            collection.plan.objects.iter().any(|object| object.identity.1 == mapping.inode)
        };
        if self.forked.drain(..).any(|child| {
            collection.arming.leaves_breakpoints_in_children()
                && Mapping::all_of(child).into_iter().any(maps_probed_file)
        }) {
            collection.arming.clear_inherited_breakpoints(&collection.plan);
        }
        self.chores += 1;
        if self.chores.is_multiple_of(4) {
            collection.publish_estimates();
            self.has_warned_of_cost = self.has_warned_of_cost || collection.warn_of_cost();
            let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Watchdog]);
        }
        Ok(())
    }

    async fn finish(mut self, ending: Result<Ending>) -> Result<Outcome> {
        let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Stopping]);
        let collection = &mut self.collection;
        collection.arming.kernel.guardian.check_in(None);
        collection.recover_from_stall();
        collection.govern(0);
        collection.publish_estimates();
        collection.tables.settings().running.set(0);
        collection.arming.disarm_all();
        collection.arming.close(std::mem::take(&mut self.links));
        let closed = collection.arming.closed();
        let throttled = collection.governor.accounts.iter().filter(|account| account.was_throttled).count();
        let reason = if collection.is_full {
            "--wrap stop"
        } else {
            ending.as_ref().map_or("failure", |ending| ending.reason)
        };
        crate::kernel::wait_for_running_programs();
        let progress = self.collection.pipeline.finish(reason)?;
        closed.await;
        while let Ok(feedback) = self.feedback.try_recv() {
            if let Feedback::SnapshotDone(path) = feedback {
                self.hooks.run(&path);
            }
        }
        drop(self.claim);
        let Ending { signal, stopper, .. } = ending?;
        if let Some(stopper) = stopper {
            let _ = stopper.send(Reply::saying(format!(
                "stopped: {} recorded, {} lost",
                counted(progress.events, "event"),
                crate::text::grouped(progress.lost)
            )));
        }
        self.server.finish().await;
        Ok(Outcome { progress, throttled, child: self.child, signal })
    }
}

/// The rules that `ctl` left in force in the trace being continued, if its command line asked for the same as this one.
fn carried_over(config: &Config) -> Option<Rules> {
    let last = Trace::open(&config.output)
        .ok()?
        .last_settings()
        .filter(|last| last.initial == config.rules.to_steering() && last.steering != last.initial)?;
    let rules = Rules::from_steering(&last.steering).ok()?;
    say("keeping the changes that `tracer ctl` made in the last run");
    Some(rules)
}
