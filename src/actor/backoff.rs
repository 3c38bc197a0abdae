//! The retry schedules.

use std::time::Duration;

/// Delays that double up to a limit. Each is shortened by up to a quarter, so that retries spread out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    first: Duration,
    longest: Duration,
    failures: u32,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::new(100, 5_000)
    }
}

impl Backoff {
    /// Between retries and rebuilds of a sink. It stays short, so that delivery resumes soon after an outage.
    pub const SINK: Self = Self::new(100, 1_000);
    /// Between relocations, which help nothing if the fault follows the spans.
    pub const RELOCATION: Self = Self::new(5_000, 480_000);
    /// Before a changefeed starts again.
    pub const RESTART: Self = Self::new(1_000, 30_000);

    const fn new(first_millis: u64, longest_millis: u64) -> Self {
        Self { first: Duration::from_millis(first_millis), longest: Duration::from_millis(longest_millis), failures: 0 }
    }

    pub fn next(&mut self, random: &mut fastrand::Rng) -> Duration {
        let delay = (self.first * (1 << self.failures.min(8))).min(self.longest);
        self.failures = self.failures.saturating_add(1);
        delay.mul_f64(1.0 - random.f64() / 4.0)
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }
}
