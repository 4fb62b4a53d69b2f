//! A real server under load, with every function probed at the default budget.

use std::cell::Cell;
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::measure::{compare, figure, state};
use super::rig::Rig;
use crate::shell::Run;

const REQUESTS: u32 = 3_000_000;

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

pub fn redis(rig: &Rig) -> Result<()> {
    let mut command = rig.command("redis-server --port 0 --unixsocket redis.sock --save");
    let server = Server(command.arg("").stdout(Stdio::null()).spawn()?);
    let is_up = |_| {
        std::thread::sleep(Duration::from_millis(50));
        rig.path("redis.sock").exists()
    };
    ensure!((0..200).any(is_up), "redis-server did not start");
    // Pipelining keeps the server, and not the client, the one that is flat out.
    let throughput = || {
        let table =
            rig.command(&format!("redis-benchmark -s redis.sock -t set -P 2 -n {REQUESTS} --csv")).text()?;
        let rate = table.lines().last().and_then(|row| row.split('"').nth(3)?.parse::<f64>().ok());
        Ok(rate.context("redis-benchmark printed no rate")? / 1000.0)
    };
    let estimate = Cell::new(0.0);
    let traced = || {
        rig.record(&format!("--pid {} --probe redis-server:*", server.0.id()))?;
        let rate = throughput();
        rig.stop()?;
        estimate.set(
            rig.json("report --filter *.*.setCommand")?["functions"][0]["calls"].as_f64().unwrap_or(0.0),
        );
        rate
    };
    compare(
        "Redis under load, all its functions, from the first request",
        "thousand requests a second",
        rig.rounds,
        &[("untraced", &throughput), ("tracer, 5%", &traced)],
    )?;
    state("", "estimated ÷ true calls of `setCommand`", figure(estimate.get() / f64::from(REQUESTS)));
    Ok(())
}
