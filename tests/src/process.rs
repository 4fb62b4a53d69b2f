use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{assert_has, wait_until};

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    pub fn of(command: &mut Command) -> Self {
        let output =
            command.stdin(Stdio::null()).output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { status: output.status, stdout, stderr }
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.status.success(), "{}: {}", self.status, self.stderr);
        self
    }

    #[track_caller]
    pub fn failed(self, code: i32, pieces: &[&str]) -> Self {
        assert_eq!(self.status.code(), Some(code), "{}", self.stderr);
        assert_has(&self.stderr, pieces);
        self
    }
}

/// A child that does not outlive its test.
struct Owned(Child);

impl Owned {
    #[track_caller]
    fn wait(&mut self, what: &str) -> ExitStatus {
        wait_until(&format!("{what} ends"), || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// A running `tracer record`.
pub struct Recording {
    child: Owned,
    log: tempfile::NamedTempFile,
}

impl Recording {
    /// Does not wait for tracing to begin.
    pub fn spawn(command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let child =
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.reopen().unwrap()).spawn().unwrap();
        Self { child: Owned(child), log }
    }

    pub fn start(command: &mut Command) -> Self {
        let mut recording = Self::spawn(command);
        wait_until("tracing begins", || {
            let has_ended = recording.child.0.try_wait().unwrap().is_some();
            let has_begun = recording.log().lines().any(|line| line.starts_with("tracing "));
            assert!(has_begun || !has_ended, "the tracer did not start:\n{}", recording.log());
            has_begun
        });
        recording
    }

    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child.0), signal).unwrap();
    }

    /// Suspends the daemon, and returns once all of its threads have stopped.
    pub fn suspend(&self) {
        self.signal(Signal::STOP);
        let is_stopped = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("stat")).map_or(true, |stat| stat.contains(") T "))
        };
        wait_until("the daemon stops", || {
            fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten().all(is_stopped)
        });
    }

    /// Waits for the end, and returns what was said on stderr too.
    #[track_caller]
    pub fn finish(mut self) -> (ExitStatus, String) {
        (self.child.wait("the tracer"), self.log())
    }

    /// Likewise, for a successful end.
    #[track_caller]
    pub fn wait(self) -> String {
        let (status, log) = self.finish();
        assert!(status.success(), "{status}: {log}");
        log
    }

    #[track_caller]
    pub fn stop(self) -> String {
        self.signal(Signal::INT);
        self.wait()
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the tracer said:\n{}", self.log());
        }
    }
}

/// A fixture that answers each line with a line.
pub struct Target {
    child: Owned,
    answers: BufReader<ChildStdout>,
}

impl Target {
    pub fn start(command: &mut Command) -> Self {
        let mut target = Self::spawn(command);
        assert_eq!(target.answer(), "ready");
        target
    }

    /// For a program that does not say when it is ready.
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { answers: BufReader::new(child.stdout.take().unwrap()), child: Owned(child) }
    }

    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    pub fn send(&mut self, command: &str) {
        self.child.0.stdin.as_ref().unwrap().write_all(format!("{command}\n").as_bytes()).unwrap();
    }

    /// Runs commands that are separated by spaces, and returns the last answer, or 0 if it is no number.
    #[track_caller]
    pub fn ask(&mut self, commands: &str) -> u64 {
        let answers = commands.split(' ').map(|command| {
            self.send(command);
            self.answer().parse().unwrap_or(0)
        });
        answers.fold(0, |_, last| last)
    }

    #[track_caller]
    pub fn finish(mut self) -> ExitStatus {
        drop(self.child.0.stdin.take());
        self.child.wait("the target")
    }

    fn answer(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.answers.read_line(&mut line).unwrap(), 0, "the target died");
        line.trim().to_owned()
    }
}
