use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::{Finished, Recording, Report, Target};

pub const NOBODY: u32 = 65_534;

fn from_environment(name: &str) -> PathBuf {
    std::env::var_os(name)
        .unwrap_or_else(|| panic!("{name} is not set; run this with `cargo xtask test`"))
        .into()
}

/// The tracer under test.
pub fn binary() -> PathBuf {
    from_environment("TRACER_TEST_BINARY")
}

pub fn fixture(name: &str) -> PathBuf {
    from_environment("TRACER_TEST_FIXTURES").join(name)
}

/// A directory with private copies of fixtures, so that no probe reaches another process. Commands run in it.
pub struct Sandbox {
    directory: tempfile::TempDir,
    mounts: Vec<PathBuf>,
}

impl Sandbox {
    pub fn with(fixtures: &str) -> Self {
        let directory =
            tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o755)).tempdir().unwrap();
        let sandbox = Self { directory, mounts: Vec::new() };
        fixtures.split_whitespace().for_each(|name| sandbox.install(&fixture(name), name));
        sandbox
    }

    /// With `work` and its library.
    pub fn for_work() -> Self {
        Self::with("work libwork.so")
    }

    /// Puts a new file in place, as a package manager does.
    pub fn install(&self, source: &Path, name: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::copy(source, self.path(".new")).unwrap_or_else(|error| panic!("{}: {error}", source.display()));
        fs::rename(self.path(".new"), self.path(name)).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn mount_tmpfs(&mut self, name: &str, options: &str) {
        fs::create_dir(self.path(name)).unwrap();
        self.run(&format!("mount -t tmpfs -o {options} none {name}")).succeeded();
        self.mounts.push(self.path(name));
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// `line` is split at spaces outside single quotes, and the word `tracer` is the binary under test.
    pub fn command(&self, line: &str) -> Command {
        let resolve = |word: &str| if word == "tracer" { binary() } else { word.into() };
        let pieces = line.split('\'').enumerate();
        let words =
            pieces.flat_map(
                |(place, piece)| {
                    if place % 2 == 1 { vec![piece] } else { piece.split_whitespace().collect() }
                },
            );
        let mut words = words.map(resolve);
        let program = words.next().unwrap();
        let mut command = Command::new(if program.starts_with(".") {
            self.directory.path().join(program)
        } else {
            program
        });
        command.args(words).current_dir(&self.directory).env("TRACER_RUNTIME_DIR", self.path("run"));
        command
            .env_remove("SUDO_UID")
            .env_remove("LD_LIBRARY_PATH")
            .env_remove("NOTIFY_SOCKET")
            .env("RUST_BACKTRACE", "0");
        command
    }

    pub fn run(&self, line: &str) -> Finished {
        Finished::of(&mut self.command(line))
    }

    pub fn tracer(&self, arguments: &str) -> Finished {
        self.run(&format!("tracer {arguments}"))
    }

    /// As a user without privileges, who may not be able to reach the binary where it was built.
    pub fn tracer_as(&self, uid: u32, arguments: &str) -> Finished {
        if !self.path("own-tracer").exists() {
            self.install(&binary(), "own-tracer");
        }
        let mut command = self.command(&format!("./own-tracer {arguments}"));
        if rustix::process::geteuid().is_root() {
            command.uid(uid).gid(uid);
        }
        Finished::of(&mut command)
    }

    /// Returns once tracing has begun.
    pub fn record(&self, arguments: &str) -> Recording {
        Recording::start(&mut self.command(&format!("tracer {arguments}")))
    }

    #[track_caller]
    pub fn ctl(&self, arguments: &str) -> String {
        self.tracer(&format!("ctl {arguments}")).succeeded().stdout
    }

    /// Returns once the program is ready for commands.
    pub fn start(&self, line: &str) -> Target {
        Target::start(&mut self.command(line))
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.tracer(&format!("{arguments} --json")).succeeded().stdout).unwrap()
    }

    #[track_caller]
    pub fn report(&self, trace: &str) -> Report {
        Report(self.json(&format!("report {trace}")))
    }

    #[track_caller]
    pub fn print(&self, arguments: &str) -> String {
        self.tracer(&format!("print {arguments}")).succeeded().stdout
    }

    #[track_caller]
    pub fn events(&self, trace: &str) -> Vec<Value> {
        let printed = self.tracer(&format!("print --json {trace}")).succeeded().stdout;
        printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The sizes of a trace's files, oldest first.
    pub fn file_sizes(&self, trace: &str) -> Vec<(PathBuf, u64)> {
        let entries =
            fs::read_dir(self.path(trace)).unwrap().flatten().filter(|entry| entry.path().is_file());
        let mut sizes: Vec<_> =
            entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.len()))).collect();
        sizes.sort();
        sizes
    }

    pub fn size_of(&self, trace: &str) -> u64 {
        self.file_sizes(trace).iter().map(|(_, size)| size).sum()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        for mount in &self.mounts {
            let _ = Command::new("umount").arg("-l").arg(mount).status();
        }
    }
}
