//! How large the next transaction may be, and how soon it may begin. Both follow how the last ones went.

use std::time::Duration;

const LEAST_BYTES: usize = 256 << 10;
const MOST_BYTES: usize = 16 << 20;
/// Nothing is acknowledged before its transaction ends, so each must take far less than the sink's patience.
const SLOW: Duration = Duration::from_millis(500);
/// What librdkafka waits when the broker is still finishing the transaction before. It cannot be set.
const COLLISION: Duration = Duration::from_millis(20);
const GAP_STEP: Duration = Duration::from_millis(1);

pub(super) struct Pace {
    /// A transaction takes no more batches once they weigh this much.
    pub bytes: usize,
    /// The pause after a commit, in which the broker writes its markers.
    pub gap: Duration,
}

impl Pace {
    pub fn new() -> Self {
        Self { bytes: LEAST_BYTES, gap: GAP_STEP * 2 }
    }

    /// A transaction of this weight `took` so long in all, and `waited` so long for its last delivery reports.
    pub fn learn(&mut self, bytes: usize, took: Duration, waited: Duration) {
        if took > SLOW {
            self.bytes = (self.bytes / 2).max(LEAST_BYTES);
        } else if bytes >= self.bytes && took < SLOW / 2 {
            self.bytes = (self.bytes * 2).min(MOST_BYTES);
        }
        // It settles where about one transaction in twenty collides.
        // A large one waits for its own bytes, and loses nothing by a collision while it is still being encoded.
        self.gap = match waited >= COLLISION && bytes < LEAST_BYTES {
            true => (self.gap + GAP_STEP).min(COLLISION / 2),
            false => self.gap.saturating_sub(GAP_STEP / 20),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transactions_grow_on_a_fast_link_and_shrink_on_a_slow_one() {
        let mut pace = Pace::new();
        let mut settle = |bytes_per_second: f64| {
            let took = |pace: &Pace| Duration::from_secs_f64(pace.bytes as f64 / bytes_per_second);
            (0..20).for_each(|_| pace.learn(pace.bytes, took(&pace), Duration::ZERO));
            (pace.bytes, took(&pace) <= SLOW)
        };
        assert_eq!([settle(1e9), settle(2e6)], [(MOST_BYTES, true), (512 << 10, true)]);
    }

    #[test]
    fn the_gap_finds_how_long_the_broker_needs() {
        let (mut pace, needed) = (Pace::new(), Duration::from_millis(6));
        let collides = |_: &u32| {
            let collides = pace.gap < needed;
            pace.learn(0, Duration::ZERO, if collides { COLLISION } else { Duration::ZERO });
            collides
        };
        assert!((0..1000).filter(collides).count() < 60 && pace.gap <= needed + GAP_STEP);
    }
}
