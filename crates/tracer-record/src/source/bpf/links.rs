//! Puts probes on sites, by the best mechanism that the kernel has.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result, anyhow, bail};
use aya::maps::MapData;
use aya_obj::generated::bpf_prog_type;
use rustix::io::Errno;
use tracer_common::lifecycle::Notice;
use tracer_common::site::{Ending, Site};
use tracer_symbols::kallsyms;
use tracer_symbols::processes::proc;
use tracer_symbols::types::btf::KernelTypes;

use super::guardian::Misses;
use super::programs::Programs;
use super::sys::{Map, ProgramKind, attach_type};
use super::{Alarms, Guardian, Inbox, Link, Rings, Tables, sys};

const EVENT_SOURCES: &str = "/sys/bus/event_source/devices";

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::EnumMessage, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Attach {
    /// The first of these that works
    Auto,
    /// uprobe sessions (Linux 6.13)
    Session,
    /// uprobe_multi links (Linux 6.10)
    Multi,
    /// A perf event for each site
    Perf,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::EnumMessage, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
pub enum KernelAttach {
    /// fentry for functions named in full, kprobes for wildcards; each stands in for the other
    Auto,
    /// kprobes, which drop returns when many calls are open
    Kprobe,
    /// fentry and fexit, which never do, but are slower to load
    Fentry,
}

/// Whom the probes in a file are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Everyone,
    /// The kernel finds a process's memory through its first thread.
    Process(u32),
    /// A process whose first thread has ended, through another. Only perf links can name one.
    Thread(u32),
}

impl Target {
    /// `None` for everyone.
    pub fn process(self) -> Option<u32> {
        match self {
            Self::Everyone => None,
            Self::Process(pid) => Some(pid),
            Self::Thread(tid) => proc::process_ids(tid).first().copied().or(Some(tid)),
        }
    }
}

/// The rings that the kernel half writes to.
pub struct Channels {
    pub rings: Rings,
    pub alarms: Alarms,
    pub notices: Inbox<Notice>,
}

/// A probe in a file.
#[derive(Clone, Copy)]
pub struct UserSite {
    pub offset: u64,
    /// The offset of a counter that the kernel keeps above zero while any probe is there; or 0.
    pub semaphore: u64,
    pub site: Site,
}

/// The loaded kernel half.
pub struct Kernel {
    pub tables: Arc<Tables>,
    pub guardian: Guardian,
    /// Never `Auto`, once calibrated.
    pub attach: Attach,
    /// Some user function may take the trampoline. Otherwise its programs are neither loaded nor tried.
    pub(super) has_trampolines: bool,
    pub(super) programs: Programs,
    types: Option<KernelTypes>,
    logger: Option<aya_log::EbpfLogger<&'static dyn log::Log>>,
    /// Where the lean programs find their rich twins: those of sites and returns, and that of sessions.
    twins: [Map<u32, u32>; 2],
    /// Programs are loaded late, and refer to the maps by descriptor.
    _maps: Vec<MapData>,
}

impl Kernel {
    pub fn load(
        guardian: Guardian,
        function_capacity: u32,
        ring_size: usize,
        has_trampolines: bool,
    ) -> Result<(Self, Channels)> {
        let (programs, mut maps) = Programs::prepare(function_capacity)?;
        let (tables, types) = (Arc::new(Tables::new(&mut maps)?), KernelTypes::read()?);
        let settings = tables.settings();
        for (field, path, is_optional) in settings.layout.fields() {
            field.set(types.offset_of(path).or_else(|error| if is_optional { Ok(0) } else { Err(error) })?);
        }
        settings.daemon_pid.set(std::process::id());
        settings.guardian_pid.set(guardian.pid);
        let mut take = |name| maps.remove(name).context("the BPF object lacks a map");
        let rings = Rings::open(Map::new(take("EVENTS")?)?, ring_size)?;
        let (alarms, notices) = (Inbox::new(take("ALARMS")?)?, Inbox::new(take("NOTICES")?)?);
        let twins = [Map::new(take("RICH_PROGRAMS")?)?, Map::new(take("RICH_SESSION")?)?];
        let _maps = maps.into_values().collect();
        Ok((
            Self {
                tables,
                guardian,
                attach: Attach::Auto,
                has_trampolines,
                programs,
                types: Some(types),
                logger: None,
                twins,
                _maps,
            },
            Channels { rings, alarms, notices },
        ))
    }

    pub fn is_rich(&self) -> bool {
        self.tables.settings().is_rich.get() != 0
    }

    /// Loads the programs that capture values and meter. User probes hand over to them at once; those on kernel
    /// functions get them when they are next linked.
    pub fn enrich(&mut self) -> Result<()> {
        let kind = if self.attach == Attach::Perf { attach_type::NONE } else { attach_type::UPROBE_MULTI };
        let mut twins = vec![(("rich_site", kind), 0, 0)];
        if self.has_trampolines {
            twins.push((("rich_return", kind), 0, 1));
            twins.extend((self.attach == Attach::Session).then_some((
                ("rich_session", attach_type::UPROBE_SESSION),
                1,
                0,
            )));
        }
        self.programs.preload(&twins.iter().map(|(program, ..)| *program).collect::<Vec<_>>())?;
        for ((name, kind), array, index) in twins {
            let program = self.programs.for_probes(name, kind)?.as_raw_fd() as u32;
            self.twins[array]
                .insert(&index, &program)
                .context("cannot hand over to the programs that capture and meter")?;
        }
        self.tables.settings().is_rich.set(1);
        Ok(())
    }

    /// What the probes of one recorded call cost, at their cheapest.
    pub fn call_cost_ns(&self) -> u64 {
        let costs = &self.tables.settings().costs;
        let exit = if self.has_trampolines { &costs.trampoline } else { &costs.stepped };
        (costs.emulated.get() + exit.get() + 2 * costs.record.get()).into()
    }

    /// Frees what is needed only for arming kernel functions; it is read again on demand.
    pub fn trim(&mut self) {
        self.types = None;
    }

    /// Passes on the kernel half's diagnostics, under `-v`.
    pub fn flush_log(&mut self) {
        self.logger.iter_mut().for_each(aya_log::EbpfLogger::flush);
    }

    /// Follows forks, execs, exits, renames and fatal signals. The programs report on members only.
    pub fn follow_processes(&mut self, with_cgroups: bool, has_tests: bool) -> Result<Vec<Link>> {
        let names = [
            c"sched_process_exit",
            c"sched_process_exec",
            c"sched_process_fork",
            c"signal_deliver",
            c"task_rename",
        ];
        let attach = |name: &CStr| {
            let is_rich = has_tests && name == c"sched_process_exit";
            let program =
                self.programs.for_tracepoint(if is_rich { "rich_process_exit" } else { name.to_str()? })?;
            if log::log_enabled!(log::Level::Debug) && name == c"sched_process_fork" {
                self.logger = Some(aya_log::EbpfLogger::init_from_id(
                    sys::fd_info(&program, "prog_id").context("the program has no id")?,
                )?);
            }
            Ok(self.guardian.ignore(
                sys::attach_tracepoint(&program, name)
                    .with_context(|| format!("cannot attach to the tracepoint {name:?}"))?,
            ))
        };
        names.into_iter().chain(with_cgroups.then_some(c"cgroup_mkdir")).map(attach).collect()
    }

    pub(super) fn has_tracepoint(&mut self, name: &str) -> bool {
        self.types().is_ok_and(|types| types.has_type(&format!("btf_trace_{name}")))
    }

    /// Lets [`Tables`] look at threads.
    pub(super) fn load_iterator(&mut self) -> Result<()> {
        let target = Some((
            self.types()?.function_id("bpf_iter_task").context("this kernel cannot list threads")?,
            None,
        ));
        let program_type = bpf_prog_type::BPF_PROG_TYPE_TRACING as u32;
        let program = self.programs.load(
            "look_at_thread",
            &ProgramKind { program_type, attach_type: attach_type::ITERATOR, target },
        )?;
        let _ = self.tables.iterator.set(program);
        Ok(())
    }

    pub(super) fn types(&mut self) -> Result<&KernelTypes> {
        Ok(match &mut self.types {
            Some(types) => types,
            none => none.insert(KernelTypes::read()?),
        })
    }

    /// Whether each site takes a link of its own, which is slow to remove.
    pub fn uses_perf(&self, target: Target) -> bool {
        self.attach == Attach::Perf || matches!(target, Target::Thread(_))
    }

    /// The calls that the kernel has not shown to the programs that kprobes share, or that on system calls.
    pub fn skipped_calls(&self) -> u64 {
        self.programs.skipped_entries()
    }

    /// Probes sites in a file.
    ///
    /// With `exits_only` no call begins, and those that are open still end.
    pub fn link_user(
        &mut self,
        path: &Path,
        sites: &[UserSite],
        target: Target,
        exits_only: bool,
    ) -> Result<Vec<Link>> {
        let pid = match target {
            Target::Everyone => None,
            Target::Process(id) | Target::Thread(id) => Some(id),
        };
        let uses_perf = self.uses_perf(target);
        let path = CString::new(path.as_os_str().as_bytes())?;
        let (mut plain, mut returns, mut sessions) = (Vec::new(), Vec::new(), Vec::new());
        for &UserSite { offset, semaphore, site } in sites {
            // A session must hold only sites where the trampoline is safe: in a forked child, which its
            // program never sees, the kernel installs the trampoline unasked.
            if site.ends_by(Ending::Trampoline) && self.attach == Attach::Session && !uses_perf && !exits_only
            {
                sessions.push([offset, semaphore, site.0]);
                continue;
            }
            returns.extend(site.ends_by(Ending::Trampoline).then_some([offset, semaphore, site.0]));
            plain.extend(if exits_only {
                site.is_exit().then_some([offset, semaphore, site.without_entry().0])
            } else {
                Some([offset, semaphore, site.0])
            });
        }
        // Sites come to life one by one, and a call that is seen to begin must be seen to end.
        plain.sort_by_key(|&[.., cookie]| Site(cookie).is_entry());
        let mut links = Vec::new();
        for (name, sites) in [("user_return", returns), ("user_site", plain), ("user_session", sessions)] {
            let on_return = name == "user_return";
            if uses_perf {
                // The lean programs can hand over only to twins that are linked in the way of all the others.
                let name = match (self.attach, on_return) {
                    (Attach::Perf, _) => name,
                    (_, false) => "rich_site",
                    (_, true) => "rich_return",
                };
                for [offset, semaphore, cookie] in sites {
                    let program = self.programs.for_probes(name, attach_type::NONE)?;
                    let event = open_probe("uprobe", Some((&path, semaphore)), offset, on_return, pid)?;
                    links.push(self.guardian.adopt(sys::link_one(
                        program,
                        attach_type::PERF_EVENT,
                        Some(event),
                        cookie,
                    )?));
                }
            } else if !sites.is_empty() {
                let kind = if name == "user_session" {
                    attach_type::UPROBE_SESSION
                } else {
                    attach_type::UPROBE_MULTI
                };
                let program = self.programs.for_probes(name, kind)?;
                let link = sys::link_uprobes(program, kind, &path, &sites, on_return, pid.unwrap_or(0))?;
                let mut link = self.guardian.adopt(link);
                // A thread that is walking a probe's handlers does not see a successor's, which are added at the front.
                // So the return's handler must stay until every such walk has ended, or the call would get none.
                if name == "user_site" {
                    link.closed_later = links.pop().map(Box::new);
                }
                links.push(link);
            }
        }
        Ok(links)
    }

    /// Settles on the first kind of link that works, and loads its programs.
    pub(super) fn choose_attach(&mut self, wanted: Attach) -> Result<()> {
        use attach_type::{NONE, UPROBE_MULTI, UPROBE_SESSION};
        let choices = [
            (Attach::Session, [("user_site", UPROBE_MULTI), ("user_session", UPROBE_SESSION)]),
            (Attach::Multi, [("user_site", UPROBE_MULTI), ("user_return", UPROBE_MULTI)]),
            (Attach::Perf, [("user_site", NONE), ("user_return", NONE)]),
        ];
        let mut allowed =
            choices.into_iter().filter(|(choice, _)| wanted == Attach::Auto || wanted == *choice);
        let works =
            allowed.find(|(choice, programs)| *choice == Attach::Perf || self.has_links(programs[1].1));
        let (attach, programs) =
            works.context("this kernel lacks that kind of link\n  leave out --attach")?;
        self.attach = attach;
        self.programs.preload(&programs[..1 + usize::from(self.has_trampolines)])
    }

    /// Before 6.10 the process filter of these links matched one thread only. The release that mended
    /// it also began to refuse a negative pid.
    fn has_links(&mut self, kind: u32) -> bool {
        let Ok(program) = self.programs.for_probes("user_idle", kind) else { return false };
        let error = |pid| {
            sys::link_uprobes(program, kind, c"/", &[[0; 3]], false, pid)
                .err()
                .and_then(|error| Errno::from_io_error(&error))
        };
        error(0) == Some(Errno::BADF) && error(u32::MAX) == Some(Errno::INVAL)
    }

    pub fn has_kprobes() -> bool {
        Path::new(EVENT_SOURCES).join("kprobe").exists()
    }

    pub fn link_kprobe(&mut self, address: u64, site: Site) -> Result<Vec<Link>> {
        if !Self::has_kprobes() {
            bail!("this kernel has no kprobes (CONFIG_KPROBE_EVENTS is off)");
        }
        let names = if self.is_rich() {
            ["rich_kprobe_entry", "rich_kprobe_return"]
        } else {
            ["kprobe_entry", "kprobe_return"]
        };
        let hook = &self.tables.settings().return_hook;
        if hook.get() == 0 {
            let code = kallsyms::all_code();
            hook.set(
                code.iter().find(|(_, name)| name == "arch_rethook_trampoline").map_or(0, |found| found.0),
            );
        }
        let link = |on_return| {
            let event = open_probe("kprobe", None, address, on_return, None)?;
            let program = self.programs.for_probes(names[usize::from(on_return)], attach_type::NONE)?;
            let mut link =
                self.guardian.adopt(sys::link_one(program, attach_type::PERF_EVENT, Some(event), site.0)?);
            link.misses = if on_return { Misses::Nowhere } else { Misses::InLink };
            Ok(link)
        };
        // The newer probe runs first, so the entry's program can see whether the return has been hooked.
        halves(site).rev().map(link).collect()
    }

    pub fn link_fentry(&mut self, module: Option<&str>, symbol: &str, site: Site) -> Result<Vec<Link>> {
        let link = |on_return| {
            let (program, kind) = self.load_fentry(module, symbol, on_return)?;
            let link =
                sys::link_one(&program, kind, None, site.0).context("the kernel refuses fentry on it")?;
            let mut link = self.guardian.adopt(link);
            link.misses = if on_return { Misses::Nowhere } else { Misses::InProgram(program) };
            Ok(link)
        };
        halves(site).map(link).collect()
    }

    /// Returns the program, which is for that function alone, and its attach type.
    pub(super) fn load_fentry(
        &mut self,
        module: Option<&str>,
        symbol: &str,
        on_return: bool,
    ) -> Result<(OwnedFd, u32)> {
        let names = if self.is_rich() { ["rich_fentry", "rich_fexit"] } else { ["fentry", "fexit"] };
        let types = self.types()?;
        let id = module.map_or_else(
            || types.function_id(symbol),
            |module| types.with_module(module)?.function_id(symbol),
        );
        let (id, module_btf) = (
            id.context("fentry needs BTF for it, and the kernel has none")?,
            module.and_then(sys::module_btf),
        );
        let kind = ProgramKind {
            program_type: bpf_prog_type::BPF_PROG_TYPE_TRACING as u32,
            attach_type: if on_return { attach_type::FEXIT } else { attach_type::FENTRY },
            target: Some((id, module_btf.as_ref().map(AsFd::as_fd))),
        };
        let program = self.programs.load(names[usize::from(on_return)], &kind);
        Ok((program.map_err(|_| anyhow!("the kernel refuses fentry on it"))?, kind.attach_type))
    }
}

/// The return probe (true) and the entry probe (false), as far as they are wanted.
fn halves(site: Site) -> impl DoubleEndedIterator<Item = bool> {
    [true, false].into_iter().filter(move |&on_return| !on_return || site.ends_by(Ending::Trampoline))
}

/// `file` is a path, and the offset of a semaphore in it; or for a kprobe, a symbol.
pub(super) fn open_probe(
    source: &str,
    file: Option<(&CStr, u64)>,
    place: u64,
    on_return: bool,
    pid: Option<u32>,
) -> io::Result<OwnedFd> {
    let kind = fs::read_to_string(format!("{EVENT_SOURCES}/{source}/type"))
        .ok()
        .and_then(|text| text.trim().parse().ok());
    let kind = kind.ok_or_else(|| io::Error::other(format!("this kernel has no {source}s")))?;
    // An event for every process must name a CPU, but its program runs on all of them.
    sys::open_perf_event(pid.map_or(-1, |pid| pid as i32), if pid.is_some() { -1 } else { 0 }, |event| {
        (event.type_, event.config) =
            (kind, u64::from(on_return) | file.map_or(0, |(_, semaphore)| semaphore << 32));
        event.__bindgen_anon_3.config1 = file.map_or(0, |(path, _)| path.as_ptr() as u64);
        event.__bindgen_anon_4.config2 = place;
    })
}
