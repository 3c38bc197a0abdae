//! When a stream that is behind empties its socket again.
//!
//! The walsender sends each message by itself, and that is much of its work. While we neither read nor acknowledge, the
//! kernel merges those sends. But a gulp gets only what the receive window let through, and if we stay away while more
//! is queued, the walsender fills its buffer and stops. So the pause counts from when the last message was *sent*.

use std::time::Duration;

use tokio::time::Instant;

use crate::client::postgres::wire::Inbox;

/// In a much shorter one little is merged.
const PAUSE: Duration = Duration::from_millis(20);
/// On loopback each send that is not merged costs the walsender its delivery too. A window this small closes early in
/// the pause, which can then be short. Across a network it would cap the rate.
const LOOPBACK_WINDOW_BYTES: usize = 200_000;
const LOOPBACK_PAUSE: Duration = Duration::from_millis(6);
/// How far the two clocks are allowed to have drifted apart with each gulp.
const DRIFT_MICROS: i64 = 50;

pub struct Pace {
    origin: Instant,
    pause: Duration,
    /// When the newest message was sent, by the server's clock.
    pub sent_micros: i64,
    /// The least by which our clock was ahead of that: the clocks' difference and the way here, with no time in a queue.
    least_lead: i64,
}

impl Pace {
    pub fn of(inbox: &Inbox) -> Self {
        Self::new(Instant::now(), if inbox.narrow_if_loopback(LOOPBACK_WINDOW_BYTES) { LOOPBACK_PAUSE } else { PAUSE })
    }

    fn new(origin: Instant, pause: Duration) -> Self {
        Self { origin, pause, sent_micros: 0, least_lead: i64::MAX }
    }

    /// The newest message came with a gulp at `last`.
    pub fn next_gulp(&mut self, last: Instant) -> Instant {
        let lead = ((last - self.origin).as_micros() as i64).saturating_sub(self.sent_micros);
        self.least_lead = self.least_lead.saturating_add(DRIFT_MICROS).min(lead);
        last + self.pause.saturating_sub(Duration::from_micros(lead.abs_diff(self.least_lead)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_that_a_message_has_queued_counts_towards_the_pause() {
        let (origin, server) = (Instant::now(), 1_800_000_000_000_000);
        let mut pace = Pace::new(origin, PAUSE);
        let mut pause = |sent_ms: i64, read_ms: u64| {
            let read = origin + Duration::from_millis(read_ms);
            pace.sent_micros = server + sent_ms * 1000;
            (pace.next_gulp(read) - read).as_millis()
        };
        assert_eq!([pause(0, 3), pause(8, 23), pause(9, 60), pause(70, 72)], [20, 8, 0, 20]);
    }
}
