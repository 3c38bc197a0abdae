//! The one retry schedule.

use std::time::Duration;

/// Delays that double from 100 ms to 5 s. Each is shortened by up to a quarter, so that retries spread out.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Backoff {
    failures: u32,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(100);
    const LONGEST: Duration = Duration::from_secs(5);

    pub fn next(&mut self, random: &mut fastrand::Rng) -> Duration {
        let delay = (Self::FIRST * (1 << self.failures.min(8))).min(Self::LONGEST);
        self.failures = self.failures.saturating_add(1);
        delay.mul_f64(1.0 - random.f64() / 4.0)
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }
}
