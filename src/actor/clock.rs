//! The runtime's only clock. It follows Tokio's, so a simulation makes it virtual by pausing that.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// Time since the runtime started.
pub(crate) type Time = Duration;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    origin: Instant,
    /// The calendar time at `origin`, where it must not come from the machine.
    fixed_start: Option<SystemTime>,
}

impl Clock {
    pub fn new(fixed_start: Option<SystemTime>) -> Self {
        Self { origin: Instant::now(), fixed_start }
    }

    pub fn now(&self) -> Time {
        self.origin.elapsed()
    }

    /// The calendar time at a time of this clock.
    pub fn calendar(&self, time: Time) -> SystemTime {
        self.fixed_start.unwrap_or_else(|| SystemTime::now() - self.now()) + time
    }

    pub fn unix_micros(&self) -> i64 {
        let now = self.fixed_start.map_or_else(SystemTime::now, |start| start + self.now());
        now.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64)
    }
}
