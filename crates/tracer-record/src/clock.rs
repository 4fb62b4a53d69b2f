//! The clocks that a recording goes by.

use std::sync::LazyLock;
use std::time::Duration;

pub use crate::os::cpu_time_of;

/// The clock that the kernel half reads, which knows no time namespace.
pub fn monotonic_ns() -> u64 {
    static NAMESPACE_OFFSET_NS: LazyLock<i64> = LazyLock::new(|| {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic")).unwrap_or_default();
        line.split_whitespace()
            .filter_map(|number| number.parse().ok())
            .fold(0, |sum, number: i64| sum * 1_000_000_000 + number)
    });
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    (now.tv_sec * 1_000_000_000 + now.tv_nsec - *NAMESPACE_OFFSET_NS) as u64
}

/// What recurring work takes, for the sake of a pause that is a multiple of that. One slow round says nothing, since the
/// daemon may have been held up in it.
#[derive(Default)]
pub struct UsualTime {
    last: Duration,
}

impl UsualTime {
    /// Takes in the time of the latest round.
    pub fn after(&mut self, latest: Duration) -> Duration {
        latest.min(std::mem::replace(&mut self.last, latest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_slow_only_once_it_has_been_so_twice_in_a_row() {
        let mut usual = UsualTime::default();
        let times = [900, 2, 700, 3, 50, 60, 55].map(|ms| usual.after(Duration::from_millis(ms)).as_millis());
        assert_eq!(times, [0, 2, 2, 3, 3, 50, 55]);
    }
}
