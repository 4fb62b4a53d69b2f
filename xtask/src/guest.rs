//! Runs the kernel suite in QEMU, on one of Debian's kernels. The guest has no network and no disk.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::apt;
use crate::setting::Setting;
use crate::shell::{Run, cache, on_path};

const VERDICT: &str = "guest verdict: ";
/// All but the first three save time. Code that stays at one address is translated only once.
const KERNEL_OPTIONS: &str =
    "console=ttyS0 quiet panic=-1 mitigations=off rcupdate.rcu_expedited=1 init_on_alloc=0 norandmaps";
const SYSTEMD: [&str; 2] = ["/lib/systemd/systemd", "/bin/systemctl"];
/// The first runs `/init` once more, for the tests that need systemd as process 1. There is no journal.
const UNITS: [(&str, &str); 3] = [
    ("suite.service", "[Service]\nExecStart=/init\nStandardOutput=tty\n"),
    ("sysinit.target", "[Unit]\n"),
    ("tracer@.service.d/log.conf", "[Service]\nStandardOutput=append:/unit.log\n"),
];
/// These need the host's programs, or test logic that is the same on any kernel. The programs that they load are loaded
/// by other tests too.
const HOST_ONLY: &[&str] = &[
    "host::",
    "shipping::",
    "storage::",
    "symbols::",
    "budget::a_badly_slowed",
    "budget::a_call_that_was_disarmed",
    "budget::durations_leave_out",
    "budget::kept_functions",
    "collections::a_duration",
    "collections::bad_",
    "collections::detaching",
    "collections::only_root",
    "definitions::a_request_id",
    "family::a_command_that",
    "family::an_exec_on",
    "held::a_held_recursion",
    "held::an_unwound_call",
    "metering::a_disabled_function",
    "metering::only_a_pattern",
    "metering::strategies_by_cost",
    "metering::the_tables_examples",
    "patching::a_command_that",
    "patching::a_hot_function",
    "patching::a_library_that",
    "patching::a_probe_that_needs",
    "patching::a_relay_that",
    "patching::a_visit_that",
    "patching::it_needs",
    "patching::noise",
    "patching::recorded_plus_lost",
    "patching::what_is_filtered_out",
    "recording::a_command_keeps",
    "recording::a_directory",
    "recording::every_entry",
    "recording::sigterm_drains",
    "recording::the_map_command",
    "snapshots::a_crash_after",
    "snapshots::a_parked",
    "snapshots::false_alarms",
    "snapshots::silence_runs",
    "syscalls::a_go_program",
    "syscalls::a_storm",
    "values::debug_info",
    "waits::a_short_lived",
    "why::a_file_lock",
];
/// A guest that prints nothing for this long has hung.
const SILENCE_LIMIT: Duration = Duration::from_secs(400);

/// Returns the directory of the kernel.
pub fn prepare(series: &str) -> Result<PathBuf> {
    apt::install("the guests", &["busybox-static", "cpio", "systemd", "xz-utils"])?;
    if !on_path("qemu-system-x86_64") {
        apt::install("the guests", &["qemu-system-x86"])?;
    }
    fetch_kernel(series)
}

/// A guest keeps about one core busy.
pub fn run_suite(series: &str, setting: &Setting, filters: &[String]) -> Result<()> {
    let (kernel, scratch) = (prepare(series)?, tempfile::tempdir()?);
    let archive = pack(scratch.path(), &kernel, setting, filters)?;
    eprintln!("running the kernel suite on Linux {series}");
    let mut qemu = Command::new("qemu-system-x86_64")
        // With a thread for each CPU, one of them can run a stale translation of kernel code that
        // another has just patched. The guest then dies of an `int3` that is no longer there.
        .args(["-accel", "tcg,thread=single"])
        // `rep movsb` and five levels of page tables are slow to emulate.
        .args(["-cpu", "max,erms=off,fsrm=off,la57=off"])
        .args("-smp 2 -m 3072 -nic none -display none -monitor none -serial stdio -no-reboot".split(' '))
        .args(["-append", KERNEL_OPTIONS, "-kernel"])
        .arg(kernel.join("vmlinuz"))
        .arg("-initrd")
        .arg(archive)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let (console, (sender, lines)) =
        (BufReader::new(qemu.stdout.take().context("no console")?), mpsc::channel());
    std::thread::spawn(move || {
        console.split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    let mut verdict = None;
    while verdict.is_none()
        && let Ok(line) = lines.recv_timeout(SILENCE_LIMIT)
    {
        let line = String::from_utf8_lossy(&line);
        println!("[{series}] {}", line.trim_end());
        verdict = line.trim().strip_prefix(VERDICT).map(|status| status == "0");
    }
    qemu.kill()?;
    qemu.wait()?;
    match verdict {
        Some(true) => Ok(()),
        Some(false) => bail!("the kernel suite failed on Linux {series}"),
        None => bail!("the Linux {series} guest hung or died"),
    }
}

/// The newest of a series that apt offers, unpacked and not installed: its image, and one module.
fn fetch_kernel(series: &str) -> Result<PathBuf> {
    let directory = cache().join(format!("linux-{series}"));
    if directory.join("vmlinuz").exists() {
        return Ok(directory);
    }
    apt::update();
    let pattern = format!(r"^linux-image-{}\..*-cloud-amd64-unsigned$", series.replace('.', r"\."));
    let offered = Command::new("apt-cache").args(["search", "--names-only", &pattern]).text()?;
    let numbers = |name: &&str| {
        name.split(|c: char| !c.is_ascii_digit())
            .filter_map(|number| number.parse::<u32>().ok())
            .collect::<Vec<_>>()
    };
    let package = offered.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers);
    let package = package.with_context(|| {
        format!("apt offers no Linux {series} cloud kernel; Debian 12 does, with its security archive")
    })?;
    eprintln!("unpacking {package} into {}", directory.display());
    fs::create_dir_all(&directory)?;
    let script = r#"apt-get download -qq "$1" && dpkg-deb -x ./*.deb . && xzcat -f $(find . -name 'dummy.ko*') > "$2/dummy.ko" && cp boot/vmlinuz-* "$2/vmlinuz""#;
    let scratch = tempfile::tempdir()?;
    Command::new("sh").args(["-c", script, "sh", package]).arg(&directory).current_dir(&scratch).run()?;
    Ok(directory)
}

/// Makes the initramfs.
fn pack(scratch: &Path, kernel: &Path, setting: &Setting, filters: &[String]) -> Result<PathBuf> {
    let suite = setting.suite("kernel")?;
    let root = scratch.join("root");
    let put = |source: &Path, target: &str| -> Result<()> {
        let target = root.join(target.trim_start_matches('/'));
        fs::create_dir_all(target.parent().context("no parent")?)?;
        fs::copy(source, target).map(drop).with_context(|| format!("cannot copy {}", source.display()))
    };
    let package = setting.binary.ancestors().nth(3).context("the binary is in no package")?;
    for (source, target) in [
        (Path::new("/bin/busybox"), "bin/busybox"),
        (&setting.binary, "usr/bin/tracer"),
        (&package.join("usr/lib/systemd/system/tracer@.service"), "etc/systemd/system/tracer@.service"),
        (&package.join("DEBIAN/prerm"), "prerm"),
        (suite, "suite"),
        (&kernel.join("dummy.ko"), "dummy.ko"),
    ] {
        put(source, target)?;
    }
    SYSTEMD.iter().try_for_each(|program| put(Path::new(program), program))?;
    fs::create_dir(root.join("etc/systemd/system/tracer@.service.d"))?;
    for (name, text) in UNITS {
        fs::write(root.join("etc/systemd/system").join(name), text)?;
    }
    let programs = [&setting.binary, suite, &setting.fixtures.join("foo_app")];
    let needed = Command::new("ldd").args(programs).args(SYSTEMD).text()?;
    let is_system_library =
        |word: &&str| (word.starts_with("/lib") || word.starts_with("/usr/lib")) && !word.ends_with(':');
    needed
        .split_whitespace()
        .filter(is_system_library)
        .try_for_each(|library| put(Path::new(library), library))?;
    let init = format!(
        "#!/bin/busybox sh\n\
         /bin/busybox --install -s /bin\n\
         export PATH=/bin TRACER_TEST_GUEST=1 TRACER_TEST_BINARY=/usr/bin/tracer TRACER_TEST_FIXTURES=/fixtures\n\
         suite() {{ /suite --test-threads=1 --color never --nocapture \"$@\"; }}\n\
         if [ $$ = 1 ]; then\n\
         mkdir -p /proc /sys /dev /tmp\n\
         mount -t proc none /proc; mount -t sysfs none /sys; mount -t devtmpfs none /dev; mount -t tmpfs none /tmp\n\
         mount -t cgroup2 none /sys/fs/cgroup; mount -t tracefs none /sys/kernel/tracing; ifconfig lo up\n\
         suite --skip systemd:: --skip {} {} && touch /etc/machine-id &&\n\
         exec /lib/systemd/systemd --unit=suite.service --show-status=no\n\
         else suite systemd:: && ! dmesg | grep -E 'BUG:|Oops|WARNING:.* at '; fi\n\
         status=$?; [ $status = 0 ] || cat /unit.log; echo {VERDICT}$status\n\
         poweroff -f\n",
        HOST_ONLY.join(" --skip "),
        filters.join(" ")
    );
    fs::write(root.join("init"), init)?;
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
    let script = r#"mkdir fixtures && cp -r "$1"/* fixtures && find . | cpio --quiet -o -H newc -R 0:0 > ../initramfs"#;
    Command::new("sh").args(["-c", script, "sh"]).arg(&setting.fixtures).current_dir(&root).run()?;
    Ok(scratch.join("initramfs"))
}
