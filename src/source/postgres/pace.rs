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
/// A slower walsender needs longer to close that window. So the pause is at least the time that it takes for this much.
const PAUSE_BYTES: f64 = 500_000.0;
/// The stretch over which its rate is taken.
const RATE_EVERY: Duration = Duration::from_millis(100);
/// How far the two clocks are allowed to have drifted apart with each gulp.
const DRIFT_MICROS: i64 = 50;

pub struct Pace {
    origin: Instant,
    shortest: Duration,
    pause: Duration,
    /// The bytes that have been read since `counted_from`.
    pub bytes: usize,
    counted_from: Instant,
    /// When the newest message was sent, by the server's clock.
    pub sent_micros: i64,
    /// The least by which our clock was ahead of that: the clocks' difference and the way here, with no time in a queue.
    least_lead: i64,
}

impl Pace {
    pub fn of(inbox: &Inbox) -> Self {
        Self::new(Instant::now(), if inbox.narrow_if_loopback(LOOPBACK_WINDOW_BYTES) { LOOPBACK_PAUSE } else { PAUSE })
    }

    fn new(origin: Instant, shortest: Duration) -> Self {
        Self { origin, shortest, pause: PAUSE, bytes: 0, counted_from: origin, sent_micros: 0, least_lead: i64::MAX }
    }

    /// The newest message came with a gulp at `last`.
    pub fn next_gulp(&mut self, last: Instant) -> Instant {
        if last - self.counted_from >= RATE_EVERY {
            let took = last - std::mem::replace(&mut self.counted_from, last);
            let share = PAUSE_BYTES / std::mem::take(&mut self.bytes).max(1) as f64;
            self.pause =
                Duration::from_secs_f64((took.as_secs_f64() * share).min(PAUSE.as_secs_f64())).max(self.shortest);
        }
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

    #[test]
    fn a_slower_walsender_gets_a_longer_pause() {
        let mut pace = Pace::new(Instant::now(), LOOPBACK_PAUSE);
        let mut pause = |bytes| {
            let read = pace.counted_from + RATE_EVERY;
            (pace.bytes, pace.sent_micros) = (bytes, (read - pace.origin).as_micros() as i64);
            (pace.next_gulp(read) - read).as_millis()
        };
        assert_eq!([pause(20_000_000), pause(4_000_000), pause(0)], [6, 12, 20]);
    }
}
