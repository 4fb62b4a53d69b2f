//! How a process has ended.

use tracer_text::signal_name;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Status(i32),
    Signal(i32),
}

impl Ending {
    pub fn of(status: Option<i32>, signal: Option<i32>) -> Self {
        signal.map_or(Self::Status(status.unwrap_or(0)), Self::Signal)
    }

    pub fn words(self) -> String {
        match self {
            Self::Status(status) => format!("exits with status {status}"),
            Self::Signal(signal) => format!("is ended by {}", signal_name(signal)),
        }
    }
}
