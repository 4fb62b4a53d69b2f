//! Starting processes: the traced command, the snapshot hook, services, and the daemon's own background copy.

use std::ffi::OsString;
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Gid, Uid, WaitOptions, setsid, waitpid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use tracer_symbols::locate::Launch;
use tracer_trace::store::Owner;
use uzers::os::unix::UserExt;

use crate::os;

#[derive(Clone, Debug)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    /// A container may have no entry for its users.
    account: Option<uzers::User>,
}

impl User {
    /// The user behind sudo, if any.
    pub fn invoker() -> Option<Self> {
        Owner::invoker().map(|Owner { uid, gid }| Self { gid, ..Self::with_id(uid) })
    }

    pub fn named(name: &str) -> Result<Self> {
        let uid = name.parse().ok().or_else(|| Some(uzers::get_user_by_name(name)?.uid()));
        // To the kernel, the largest number means "leave the user as it is".
        let uid = uid.filter(|&uid| uid != u32::MAX);
        Ok(Self::with_id(uid.with_context(|| format!("no user `{name}`\n  give a login name or a number"))?))
    }

    fn with_id(uid: u32) -> Self {
        let account = uzers::get_user_by_uid(uid);
        Self { uid, gid: account.as_ref().map_or(uid, uzers::User::primary_group_id), account }
    }

    pub fn owner(&self) -> Owner {
        Owner { uid: self.uid, gid: self.gid }
    }

    fn run_as(&self, command: &mut Command) {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        let mut groups = vec![gid];
        if let Some(account) = &self.account {
            let others = uzers::get_user_groups(account.name(), self.gid).into_iter().flatten();
            groups.extend(others.map(|group| Gid::from_raw(group.gid())).filter(|&other| other != gid));
            command
                .env("HOME", account.home_dir())
                .env("USER", account.name())
                .env("LOGNAME", account.name());
        }
        // SAFETY: these three are plain system calls, which allocate nothing. They change only the calling thread,
        // but a forked child has no other.
        unsafe {
            command.pre_exec(move || {
                set_thread_groups(&groups)?;
                set_thread_gid(gid)?;
                Ok(set_thread_uid(uid)?)
            })
        };
    }
}

/// A command that has been forked, and is held before its `exec` until the probes are armed.
pub struct Launched {
    pub pid: u32,
    /// Closing it without a word makes the command give up.
    gate: PipeWriter,
    spawning: JoinHandle<io::Result<Child>>,
    program: PathBuf,
}

impl Launched {
    /// What a command line would run and load.
    pub fn describe(words: &[OsString], environment: &[(String, String)]) -> Result<Launch> {
        let variable = |name: &str| {
            environment
                .iter()
                .rfind(|(key, _)| key == name)
                .map(|(_, value)| value.into())
                .or_else(|| std::env::var_os(name))
        };
        let typed = Path::new(&words[0]);
        let is_runnable = |path: &PathBuf| {
            path.metadata()
                .is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
        };
        let program = match typed.components().count() {
            1 => variable("PATH")
                .iter()
                .flat_map(std::env::split_paths)
                .map(|directory| directory.join(typed))
                .find(is_runnable),
            _ => Some(typed.to_owned()).filter(is_runnable),
        };
        let program = program.with_context(|| {
            format!(
                "cannot run `{}`: no such program\n  give the path of an executable file (sudo resets PATH)",
                typed.display()
            )
        })?;
        Ok(Launch { program, library_path: variable("LD_LIBRARY_PATH"), preload: variable("LD_PRELOAD") })
    }

    pub fn hold(
        launch: &Launch,
        words: &[OsString],
        environment: &[(String, String)],
        user: Option<&User>,
    ) -> Result<Self> {
        let ((mut pid_reader, pid_writer), (gate_reader, gate)) = (io::pipe()?, io::pipe()?);
        let (mut command, gate_fd) = (Command::new(&launch.program), gate.as_raw_fd());
        command.arg0(&words[0]).args(&words[1..]);
        user.inspect(|user| user.run_as(&mut command));
        command.envs(environment.iter().cloned());
        // SAFETY: the closure makes only plain system calls, and closes only the child's own copy of the gate.
        unsafe {
            command.pre_exec(move || {
                rustix::io::close(gate_fd);
                (&pid_writer).write_all(&std::process::id().to_ne_bytes())?;
                if (&gate_reader).read_exact(&mut [0]).is_err() {
                    os::exit_at_once(127);
                }
                Ok(())
            })
        };
        // `spawn` returns only after the `exec`.
        let spawning = std::thread::spawn(move || command.spawn());
        let (mut pid, program) = ([0; 4], launch.program.clone());
        match pid_reader.read_exact(&mut pid) {
            Ok(()) => Ok(Self { pid: u32::from_ne_bytes(pid), gate, spawning, program }),
            Err(error) => {
                Err(Self { pid: 0, gate, spawning, program }.into_child().err().unwrap_or(error.into()))
            }
        }
    }

    /// Lets the command go on to its `exec`. It does not wait for that, since the caller may be what the command waits for.
    pub fn release(&self) {
        // If the child has died, `spawn` says why.
        let _ = (&self.gate).write_all(&[1]);
    }

    /// Waits for the `exec`. A command that has not been released gives up.
    pub fn into_child(self) -> Result<Child> {
        drop(self.gate);
        let spawned = self.spawning.join().map_err(|_| anyhow!("cannot start the command"))?;
        spawned.with_context(|| format!("cannot run {}", self.program.display()))
    }
}

/// Starts the `--on-snapshot` command. The path is its `$1`, and its last argument unless it uses that itself.
pub fn start_hook(script: &str, path: &Path, user: Option<&User>) -> io::Result<Child> {
    let uses_path = ["$1", "${1", "$@", "TRACER_SNAPSHOT"].iter().any(|name| script.contains(name));
    let script = if uses_path { script.to_owned() } else { format!("{script} \"$1\"") };
    shell(&script, user).arg("sh").arg(path).env("TRACER_SNAPSHOT", path).stdin(Stdio::null()).spawn()
}

/// A command of the user's that the daemon runs beside itself.
pub fn shell(script: &str, user: Option<&User>) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script]);
    // SAFETY: it is a plain system call. The command must not inherit the daemon's raised priority.
    unsafe { command.pre_exec(|| rustix::process::setpriority_process(None, 0).or(Ok(()))) };
    user.inspect(|user| user.run_as(&mut command));
    command
}

/// Forks. The parent exits once the child has called the returned closure, or has failed; the child returns.
///
/// # Safety
/// The process must have no other thread.
pub unsafe fn detach() -> Result<impl FnOnce()> {
    let inherited = inherited_descriptors();
    let (mut reader, mut writer) = io::pipe()?;
    // SAFETY: the caller vouches that no other thread holds a lock.
    if let Some(child) = unsafe { os::fork() }? {
        drop(writer);
        if reader.read_exact(&mut [0]).is_ok() {
            std::process::exit(0);
        }
        let ended = waitpid(Some(child), WaitOptions::empty()).ok().flatten();
        std::process::exit(ended.and_then(|(_, status)| status.exit_status()).unwrap_or(1));
    }
    setsid()?;
    Ok(move || {
        // Whoever reads the command's output would otherwise wait for the collection's end.
        if let Ok(null) = std::fs::File::options().read(true).write(true).open("/dev/null") {
            let _ = (
                rustix::stdio::dup2_stdin(&null),
                rustix::stdio::dup2_stdout(&null),
                rustix::stdio::dup2_stderr(&null),
            );
        }
        // So would whoever reads any other pipe that the shell had open, the traced program perhaps.
        // SAFETY: they came from the parent, and nothing here uses them.
        inherited.into_iter().for_each(|descriptor| unsafe { rustix::io::close(descriptor) });
        let _ = writer.write_all(&[1]);
    })
}

/// Beyond the standard three. The tracer's own are all closed on `exec`.
fn inherited_descriptors() -> Vec<i32> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    numbers.filter(|&number| number > 2 && os::survives_exec(number)).collect()
}
