//! Catch-up admission: how fast a node's subscriptions may read history, all together.
//!
//! With no live traffic there is no limit. With it, the rate rises while that traffic is unharmed, and falls when the
//! node is too busy or live changes take clearly longer than they did before. It never falls below a guaranteed share.

use std::time::Duration;

use super::gauge::{Reading, rate};
use super::intake::Room;

/// Leaves room for a burst of live traffic, and stays below what the Scheduler calls overloaded.
const MOST_UTILIZATION: f64 = 0.6;
/// Live traffic is harmed when a change takes this many times as long as usual, plus the slack.
const HARM: f64 = 1.5;
const SLACK: Duration = Duration::from_micros(500);
/// The guaranteed share is this part of the live rate, and at least one credit window a second.
const SHARE: f64 = 0.5;
/// The factors by which a tick changes the rate: until the first harm, after that, and at each harm.
const PROBE: f64 = 1.25;
const RISE: f64 = 1.03;
const FALL: f64 = 0.7;

pub(super) struct Admission {
    enabled: bool,
    window: f64,
    pace: Option<Pace>,
    /// The longest latency in a tick, averaged over the recent ticks without catch-up.
    usual_latency: Option<Duration>,
}

struct Pace {
    /// Bytes per second.
    rate: f64,
    /// A block is paid for when it arrives, so this can be negative.
    tokens: f64,
    harmed: bool,
}

impl Admission {
    pub fn new(enabled: bool, window: usize) -> Self {
        Self { enabled, window: window as f64, pace: None, usual_latency: None }
    }

    /// `tick` is the last tick's load, and `second` the last second's.
    pub fn tick(&mut self, tick: &Reading, second: &Reading, catching_up: bool) {
        if !catching_up && let Some(latency) = tick.live_latency {
            self.usual_latency = Some(self.usual_latency.map_or(latency, |usual| (usual * 15 + latency) / 16));
        }
        if !self.enabled || second.live_in == 0 {
            self.pace = None;
            return;
        }
        let floor = (rate(second.live_in, second.period) as f64 * SHARE).max(self.window);
        let pace = match &mut self.pace {
            Some(pace) if catching_up => pace,
            // So a catch-up starts slowly.
            idle => idle.insert(Pace { rate: floor, tokens: 0.0, harmed: false }),
        };
        let slower =
            tick.live_latency.zip(self.usual_latency).is_some_and(|(now, usual)| now > usual.mul_f64(HARM) + SLACK);
        if tick.history_in > 0 && (slower || tick.utilization() > MOST_UTILIZATION) {
            (pace.rate, pace.harmed) = (pace.rate * FALL, true);
        } else if pace.tokens <= 0.0 {
            pace.rate *= if pace.harmed { RISE } else { PROBE };
        }
        pace.rate = pace.rate.max(floor);
        let allowance = pace.rate * tick.period.as_secs_f64();
        pace.tokens = (pace.tokens + allowance).min(allowance);
    }

    pub fn charge(&mut self, bytes: usize) {
        self.pace.iter_mut().for_each(|pace| pace.tokens -= bytes as f64);
    }

    /// The room for a catch-up that the store could otherwise take.
    pub fn room(&self) -> Room {
        self.pace.as_ref().map_or(Room::Free, |pace| if pace.tokens > 0.0 { Room::Paced } else { Room::Throttled })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(100);

    /// The rate at which a greedy catch-up settles, on a node that can take `capacity` bytes a second.
    fn settled_rate(live: u64, capacity: u64, latency: impl Fn(u64) -> Duration) -> u64 {
        let (mut admission, mut admitted) = (Admission::new(true, 1_000), 0);
        for n in 0..1_000 {
            let (catching_up, mut history_in) = (n >= 100, 0);
            while catching_up && admission.room() != Room::Throttled && (history_in + live / 10) < capacity / 10 {
                admission.charge(100);
                history_in += 100;
            }
            let busy = TICK.mul_f64((history_in * 10 + live) as f64 / capacity as f64);
            let live_latency = Some(latency(history_in * 10));
            let tick =
                Reading { period: TICK, busy, live_in: live / 10, history_in, live_latency, ..Reading::default() };
            admission.tick(&tick, &tick, catching_up);
            admitted += if n >= 900 { history_in } else { 0 };
        }
        admitted / 10
    }

    #[test]
    fn catch_up_takes_what_live_traffic_leaves_and_never_less_than_its_share() {
        let steady = |_| Duration::from_millis(2);
        assert_eq!(settled_rate(0, 1_000_000, steady), 1_000_000);
        assert!((350_000..500_000).contains(&settled_rate(100_000, 1_000_000, steady)));
        assert!((300_000..310_000).contains(&settled_rate(600_000, 1_000_000, steady)));
        let suffers_above = |rate| Duration::from_millis(if rate > 200_000 { 10 } else { 2 });
        assert!((140_000..200_000).contains(&settled_rate(100_000, 10_000_000, suffers_above)));
    }
}
