//! Stops a process's threads, and has one of them make system calls.
//!
//! Stops are only looked at, and never taken from the kernel. A signal that a thread was about to receive is then still
//! delivered if the tracer dies, and a command's exit status is left for its parent.

use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use tracer_symbols::arch::patch::{DETOUR_SIZE, UserRegisters};
use tracer_symbols::processes::proc;

use super::ptrace::ptrace;
use super::seccomp;
use super::text::Text;

/// A thread that takes longer to stop is in a wait that nothing interrupts. The others should not wait for it.
const STOP_LIMIT: Duration = Duration::from_secs(2);
const EXEC_LIMIT: Duration = Duration::from_secs(20);
const MAX_SIGNALS: usize = 1000;
const MAX_LOADER_STOPS: usize = 100_000;
/// Room after the detour for the text that a system call takes.
const TEXT_SIZE: usize = 32;
const KCMP_VM: i32 = 1;
const ALL_CHILDREN: WaitIdOptions = WaitIdOptions::from_bits_retain(libc::__WALL as u32);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stop {
    /// On its way back to the program, where the kernel would deliver a signal.
    Interrupted,
    Signal(i32),
    /// At a system call's start or end, or in an `exec`.
    InSyscall,
}

pub struct Thread {
    pub tid: u32,
    pub registers: UserRegisters,
    stop: Stop,
}

/// A process whose threads are all stopped, until this is dropped. Only the thread that made it can use it.
pub struct Tracee {
    pub pid: u32,
    pub threads: Vec<Thread>,
    pub(super) text: Text,
    detour: Option<u64>,
    since: Instant,
}

/// Runs `work` on a thread of its own, whose end makes the kernel let go of whatever that still traces. What it tells
/// goes to `receive` on this thread, and it waits meanwhile.
pub fn supervise<M: Send>(pid: u32, work: impl FnOnce(&dyn Fn(M)) + Send, mut receive: impl FnMut(M)) {
    let ((sender, messages), (acknowledge, acknowledged)) = (mpsc::channel(), mpsc::channel());
    std::thread::scope(|scope| {
        scope.spawn(move || work(&|message| _ = sender.send(message).map(|()| acknowledged.recv())));
        loop {
            match messages.recv_timeout(Duration::from_millis(100)) {
                Ok(message) => {
                    receive(message);
                    let _ = acknowledge.send(());
                }
                Err(mpsc::RecvTimeoutError::Timeout) => reap_threads(pid),
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
            }
        }
    });
}

/// A thread in `exec` waits until its tracer has reaped the others, and holds a lock that the tracer may be waiting for.
fn reap_threads(pid: u32) {
    let ended = proc::threads_of(pid).filter(|&tid| tid != pid && !proc::is_live_thread(pid, tid));
    for tid in ended.filter_map(|tid| Pid::from_raw(tid as i32)) {
        let _ = waitid(WaitId::Pid(tid), WaitIdOptions::EXITED | WaitIdOptions::NOHANG | ALL_CHILDREN);
    }
}

pub fn shares_memory(one: u32, other: u32) -> bool {
    // SAFETY: the call only compares.
    unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0, 0) == 0 }
}

/// As the child of a `vfork` does.
pub fn runs_in_parent(pid: u32) -> bool {
    proc::parent_of(pid).is_some_and(|parent| shares_memory(pid, parent))
}

/// For the requests that take a number.
fn command(request: u32, tid: u32, number: i32) -> io::Result<()> {
    // SAFETY: it is given no pointer.
    unsafe { ptrace(request, tid, 0, number as usize) }.map(drop)
}

fn exchange_registers(request: u32, tid: u32, mut registers: UserRegisters) -> io::Result<UserRegisters> {
    let mut vector =
        libc::iovec { iov_base: (&raw mut registers).cast(), iov_len: size_of::<UserRegisters>() };
    // SAFETY: the kernel reads or writes no more of the registers than the vector says.
    unsafe { ptrace(request, tid, libc::NT_PRSTATUS as usize, &raw mut vector as usize) }.map(|_| registers)
}

/// `None` if the thread has ended.
fn wait(tid: u32, limit: Duration) -> Result<Option<Stop>> {
    let (began, pid) = (Instant::now(), Pid::from_raw(tid as i32).context("no such thread")?);
    let options = WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG | ALL_CHILDREN;
    loop {
        match waitid(WaitId::Pid(pid), options).map(|status| status.and_then(|own| own.trapping_signal())) {
            Ok(Some(status)) if status >> 8 == libc::PTRACE_EVENT_STOP => return Ok(Some(Stop::Interrupted)),
            Ok(Some(status)) if status >= 0x80 => return Ok(Some(Stop::InSyscall)),
            Ok(Some(signal)) => return Ok(Some(Stop::Signal(signal))),
            Err(Errno::CHILD) => return Ok(None),
            _ if began.elapsed() > limit => bail!("its thread {tid} does not stop"),
            _ if began.elapsed() < Duration::from_micros(100) => std::thread::yield_now(),
            _ => std::thread::sleep(began.elapsed().div_f32(8.0).min(Duration::from_millis(1))),
        }
    }
}

/// Returns whether the thread was still there.
fn seize(pid: u32, tid: u32, patience: Duration) -> Result<bool> {
    let began = Instant::now();
    while let Err(error) =
        command(libc::PTRACE_SEIZE, tid, libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACEEXEC)
    {
        if !proc::is_live_thread(pid, tid) {
            return Ok(false);
        }
        if began.elapsed() >= patience {
            match proc::status_field(&proc::directory(tid), "TracerPid").as_deref().map(str::trim) {
                Some("0") | None => bail!("ptrace is refused: {error}"),
                Some(tracer) => bail!("process {tracer} is debugging it"),
            }
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(true)
}

impl Thread {
    /// Waits until it has stopped. A system call that failed for the stop will be made again.
    fn stopped(tid: u32, limit: Duration) -> Result<Option<Self>> {
        let Some(stop) = wait(tid, limit)? else { return Ok(None) };
        let registers = exchange_registers(libc::PTRACE_GETREGSET, tid, UserRegisters::default())?;
        let mut thread = Self { tid, registers, stop };
        if registers.is_native() && stop != Stop::InSyscall && registers.with_restart() != registers {
            thread.set_registers(registers.with_restart())?;
        }
        Ok(Some(thread))
    }

    pub fn set_registers(&mut self, registers: UserRegisters) -> io::Result<()> {
        self.registers = exchange_registers(libc::PTRACE_SETREGSET, self.tid, registers)?;
        Ok(())
    }

    fn signal(&self) -> i32 {
        if let Stop::Signal(signal) = self.stop { signal } else { 0 }
    }

    /// Lets it go on, with its signal if it has one, until its next stop.
    fn resume(&mut self, request: u32, limit: Duration) -> Result<()> {
        command(request, self.tid, self.signal())?;
        *self = Self::stopped(self.tid, limit)?.context("it has ended")?;
        Ok(())
    }

    /// Takes it to a plain stop, before it runs another instruction.
    fn settle(&mut self) -> Result<()> {
        for _ in 0..MAX_SIGNALS {
            if self.stop == Stop::Interrupted {
                return Ok(());
            }
            command(libc::PTRACE_INTERRUPT, self.tid, 0)?;
            self.resume(libc::PTRACE_CONT, STOP_LIMIT)?;
        }
        bail!("it takes signals without end")
    }
}

impl Tracee {
    /// With `patience`, it waits so long for another tracer to let go.
    pub fn stop(pid: u32, patience: Duration) -> Result<Self> {
        ensure!(!runs_in_parent(pid), "it runs in its parent's memory");
        let (mut threads, mut known, since) = (Vec::new(), Vec::new(), Instant::now());
        let mut stop_all = || loop {
            // A thread may start another before it stops.
            let new: Vec<u32> = proc::threads_of(pid).filter(|tid| !known.contains(tid)).collect();
            if new.is_empty() {
                return anyhow::Ok(());
            }
            known.extend(&new);
            // None is stopped until all have been seized, since one that is debugged cannot be.
            let seized = new.into_iter().filter_map(|tid| {
                seize(pid, tid, patience).map(|is_there| is_there.then_some(tid)).transpose()
            });
            let seized = seized.collect::<Result<Vec<u32>>>()?;
            seized.iter().for_each(|&tid| _ = command(libc::PTRACE_INTERRUPT, tid, 0));
            let began = Instant::now();
            let stops: Vec<_> = seized
                .iter()
                .map(|&tid| Thread::stopped(tid, STOP_LIMIT.saturating_sub(began.elapsed())))
                .collect();
            for stop in stops {
                threads.extend(stop?);
            }
        };
        stop_all()?;
        Self::new(pid, threads, since)
    }

    /// For a process that is about to run a program. `release` lets it, and it is stopped before its first instruction.
    pub fn stop_at_exec(pid: u32, release: impl FnOnce()) -> Result<Self> {
        let is_seized = seize(pid, pid, Duration::ZERO);
        release();
        ensure!(is_seized?, "it has ended");
        let mut thread = Thread::stopped(pid, EXEC_LIMIT)?.context("it has ended")?;
        while thread.stop != Stop::InSyscall {
            thread.resume(libc::PTRACE_CONT, EXEC_LIMIT)?;
        }
        Self::new(pid, vec![thread], Instant::now())
    }

    fn new(pid: u32, mut threads: Vec<Thread>, since: Instant) -> Result<Self> {
        // One that was in an `exec` has new memory by now.
        threads.iter_mut().filter(|thread| thread.stop == Stop::InSyscall).try_for_each(Thread::settle)?;
        ensure!(!threads.is_empty(), "it has ended");
        Ok(Self { pid, threads, text: Text::open(pid)?, detour: None, since })
    }

    /// Whether it has just begun a program, and has not loaded its libraries yet.
    pub fn is_loading(&self) -> bool {
        matches!(&self.threads[..], [only] if only.registers.is_native() && only.registers.thread_pointer() == 0)
    }

    /// Lets the loader map the libraries. It sets the thread pointer after that, and before it runs any of their code.
    pub fn run_loader(&mut self) -> Result<()> {
        for _ in 0..MAX_LOADER_STOPS {
            if !self.is_loading() {
                break;
            }
            self.threads[0].resume(libc::PTRACE_SYSCALL, STOP_LIMIT)?;
        }
        self.text.forget();
        self.threads[0].settle()
    }

    /// Puts a text where the process can read it, until the next is put there.
    pub(super) fn put_text(&mut self, text: &str) -> Result<u64> {
        let address = self.detour_address()? + DETOUR_SIZE as u64;
        self.text.write(address, &[&text.as_bytes()[..text.len().min(TEXT_SIZE - 1)], b"\0"].concat())?;
        Ok(address)
    }

    /// Has the process make a system call, if its seccomp filters allow that.
    pub(super) fn syscall(&mut self, name: &str, number: i64, arguments: [u64; 6]) -> Result<u64> {
        let address = self.detour_address()?;
        // A thread that was running may be in a restartable sequence, which the kernel would then fail to restart.
        let thread = self
            .threads
            .iter_mut()
            .min_by_key(|thread| !thread.registers.is_in_syscall())
            .context("it has ended")?;
        let is_allowed = seccomp::allows(thread.tid, number, arguments, UserRegisters::after_call(address));
        ensure!(is_allowed, "its seccomp filter forbids {name}");
        for _ in 0..MAX_SIGNALS {
            thread.settle()?;
            let own = thread.registers;
            self.text.write(address, &own.detour())?;
            thread.set_registers(own.calling(address, number as u64, arguments))?;
            thread.resume(libc::PTRACE_SYSCALL, STOP_LIMIT)?;
            // If a signal has come first, the thread takes that where it was, and tries again from its handler.
            let has_begun = thread.stop == Stop::InSyscall;
            if has_begun {
                thread.resume(libc::PTRACE_SYSCALL, STOP_LIMIT)?;
            }
            let result = thread.registers.result();
            if has_begun {
                // The kernel restarts the thread's own system call only from a plain stop.
                command(libc::PTRACE_INTERRUPT, thread.tid, 0)?;
            }
            thread.set_registers(own)?;
            if has_begun {
                thread.resume(libc::PTRACE_CONT, STOP_LIMIT)?;
                ensure!(
                    !(-4095..0).contains(&result),
                    "its {name} fails: {}",
                    io::Error::from_raw_os_error(-result as i32)
                );
                return Ok(result as u64);
            }
        }
        bail!("it takes signals without end")
    }

    /// The detour goes in the unused end of the code that the kernel maps into every process.
    fn detour_address(&mut self) -> Result<u64> {
        if self.detour.is_none() {
            self.detour = self.text.end_of_vdso((DETOUR_SIZE + TEXT_SIZE) as u64);
        }
        self.detour.context("it has no vDSO with room to spare")
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        self.threads.iter().for_each(|thread| _ = command(libc::PTRACE_DETACH, thread.tid, thread.signal()));
        log::debug!("process {} was paused for {} us", self.pid, self.since.elapsed().as_micros());
    }
}
