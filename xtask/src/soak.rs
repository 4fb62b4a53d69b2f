//! `cargo xtask soak`: short-lived processes and threads, rotation and live changes, for a long time.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::bench::rig::{Rig, proc_field};
use crate::setting::Setting;
use crate::shell::{Run, as_root, is_root};

/// Each makes 600 calls of `func`, on four threads and in a child.
const LOAD: &str = "./work func,100 threads,100,4 other,50 through,20 child,100";
const CALLS_A_LOAD: u64 = 600;
const SAMPLES: u32 = 10;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, default_value = "10")]
    minutes: u32,
    /// Afterwards, kill this many collections at random moments
    #[arg(long, default_value = "200")]
    kills: u32,
    /// Then patch and unpatch a busy program this often, killing every other collection
    #[arg(long, default_value = "1000")]
    rounds: u32,
    /// Run only the long recording, as root, with what has been built
    #[arg(long, hide = true)]
    built: bool,
}

/// What must not grow.
#[derive(Clone, Copy, Debug)]
struct Usage {
    heap_kib: f64,
    descriptors: usize,
    map_kib: f64,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    if arguments.built {
        ensure!(is_root(), "this step needs root");
        return soak(Duration::from_secs(60 * u64::from(arguments.minutes)));
    }
    let setting = Setting::build()?;
    as_root(std::env::current_exe()?).args(std::env::args_os().skip(1)).arg("--built").run()?;
    let kills = format!("TRACER_TEST_KILLS={}", arguments.kills);
    let rounds = format!("TRACER_TEST_ROUNDS={}", arguments.rounds);
    setting.as_root("kernel", &[&kills, &rounds])?.arg("killed_at_random_moments").run()
}

fn soak(length: Duration) -> Result<()> {
    let rig = Rig::new(1)?;
    // The ring is small enough that a burst overflows it.
    let daemon = rig
        .record("--overhead off --max-size 2MiB --ring-size 64KiB --probe ./libwork.so:{func,other,rare}")?;
    let (start, mut loads, mut others, mut usages) = (Instant::now(), 0, 0, Vec::new());
    for sample in 1..=SAMPLES {
        while start.elapsed() < length * sample / SAMPLES {
            for (change, counts_other) in [("exclude *.*.other", false), ("set", true)] {
                rig.command(&format!("./tracer ctl filter {change}")).text()?;
                (0..20).try_for_each(|_| rig.command(LOAD).text().map(drop))?;
                (loads, others) = (loads + 20, others + if counts_other { 20 * 50 } else { 0 });
            }
        }
        let usage = usage(daemon)?;
        println!("{:4} s, {:7} processes: {usage:?}", start.elapsed().as_secs(), 2 * loads);
        usages.push(usage);
    }
    // Only the last word has all of the loss: while running, it is gathered ten times a second.
    let summary = rig.command("./tracer ctl stop").text()?.replace(',', "");
    let numbers: Vec<u64> = summary.split(' ').filter_map(|word| word.parse().ok()).collect();
    let [events, lost] = numbers[..].try_into().context("no counts in the summary")?;
    let made = 2 * (loads * CALLS_A_LOAD + others);
    println!("{made} events made; {events} recorded, {lost} lost");
    ensure!(events + lost == made, "recorded plus lost does not add up");
    ensure!(rig.json("info")?["wrapped"] == true, "the trace never wrapped");
    let (early, last) = (usages[1], usages[usages.len() - 1]);
    let is_flat = last.heap_kib <= early.heap_kib * 1.1 + 1024.0
        && last.descriptors <= early.descriptors + 8
        && last.map_kib <= early.map_kib + 1024.0;
    ensure!(is_flat, "the daemon's use of memory, descriptors or maps grew");
    Ok(())
}

fn usage(pid: u64) -> Result<Usage> {
    let descriptors: Vec<_> =
        fs::read_dir(format!("/proc/{pid}/fdinfo")).context("the daemon has died")?.flatten().collect();
    let map_bytes: f64 = descriptors
        .iter()
        .filter_map(|entry| proc_field(&entry.path().to_string_lossy(), "memlock:").ok())
        .sum();
    Ok(Usage {
        heap_kib: proc_field(&format!("/proc/{pid}/status"), "RssAnon:")?,
        descriptors: descriptors.len(),
        map_kib: map_bytes / 1024.0,
    })
}
