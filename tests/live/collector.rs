//! The reference StatsD daemon, on loopback. It reports to this module as it would to Graphite.

use std::net::{TcpListener, UdpSocket};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;

use serde_json::json;
use tracer_tests::wait_until;

const LOOPBACK: &str = "127.0.0.1";

pub struct Collector {
    daemon: Child,
    port: u16,
    flushes: mpsc::Receiver<String>,
    /// Each name and value of each flush, in order.
    figures: Vec<(String, f64)>,
    _config: tempfile::NamedTempFile,
}

impl Collector {
    pub fn start() -> Self {
        // The daemon cannot be given port 0, and another process may take a free port before it does.
        let attempt = |_| {
            let mut collector = Self::spawn();
            collector.catch_up().then_some(collector)
        };
        (0..5).find_map(attempt).expect("the StatsD daemon does not start")
    }

    fn spawn() -> Self {
        let listen = || TcpListener::bind((LOOPBACK, 0)).unwrap();
        let (graphite, config) = (listen(), tempfile::NamedTempFile::new().unwrap());
        let port = UdpSocket::bind((LOOPBACK, 0)).unwrap().local_addr().unwrap().port();
        let settings = json!({
            "address": LOOPBACK, "port": port,
            "mgmt_address": LOOPBACK, "mgmt_port": listen().local_addr().unwrap().port(),
            "graphiteHost": LOOPBACK, "graphitePort": graphite.local_addr().unwrap().port(),
            "flushInterval": 200, "automaticConfigReload": false,
        });
        std::fs::write(&config, settings.to_string()).unwrap();
        let (sender, flushes) = mpsc::channel();
        std::thread::spawn(move || {
            graphite
                .incoming()
                .try_for_each(|stream| sender.send(std::io::read_to_string(stream.ok()?).ok()?).ok())
        });
        let variable = |name| std::env::var_os(name).expect("run this with `cargo xtask test`");
        let mut command = Command::new(variable("TRACER_TEST_NODE"));
        command.arg(variable("TRACER_TEST_STATSD")).arg(config.path()).stdout(Stdio::null());
        Self { daemon: command.spawn().unwrap(), port, flushes, figures: Vec::new(), _config: config }
    }

    pub fn address(&self) -> String {
        format!("{LOOPBACK}:{}", self.port)
    }

    /// Takes in all that has been sent so far, of which the daemon must have understood every line.
    #[track_caller]
    pub fn collect(&mut self) -> &Self {
        assert!(self.catch_up(), "the StatsD daemon has died");
        assert_eq!(self.all("stats_counts.statsd.bad_lines_seen").iter().sum::<f64>(), 0.0);
        self
    }

    /// Sends a line behind the others, and waits until that has come through. Returns whether the daemon lives.
    fn catch_up(&mut self) -> bool {
        let (socket, name) = (UdpSocket::bind((LOOPBACK, 0)).unwrap(), format!("sync{}", self.figures.len()));
        let mut is_alive = true;
        wait_until("the StatsD daemon flushes", || {
            socket.send_to(format!("{name}:1|c").as_bytes(), self.address()).unwrap();
            for text in self.flushes.try_iter() {
                self.figures.extend(text.lines().filter_map(|line| {
                    let mut words = line.split(' ');
                    Some((words.next()?.to_owned(), words.next()?.parse().ok()?))
                }));
            }
            is_alive = self.daemon.try_wait().unwrap().is_none();
            !is_alive || self.count(&name) > 0
        });
        is_alive
    }

    pub fn all(&self, name: &str) -> Vec<f64> {
        self.figures.iter().filter(|(own, _)| own == name).map(|(_, value)| *value).collect()
    }

    /// Tags follow a name as `;name=value`.
    pub fn count(&self, name: &str) -> u64 {
        self.all(&format!("stats_counts.{name}")).iter().sum::<f64>().round() as u64
    }

    /// The sum over the flushes of one of a timer's figures, such as `NAME.count`.
    pub fn timer(&self, name: &str) -> f64 {
        self.all(&format!("stats.timers.{name}")).iter().sum()
    }

    #[track_caller]
    pub fn gauge(&self, name: &str) -> f64 {
        *self.all(&format!("stats.gauges.{name}")).last().unwrap_or_else(|| panic!("no gauge {name}"))
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        let _ = (self.daemon.kill(), self.daemon.wait());
    }
}
