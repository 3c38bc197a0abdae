//! What has happened since the runtime started: totals, and each changefeed's last minutes.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, SystemTime};

use super::board::push_bounded;
use super::{Board, Response};
use crate::protocol::{MoveStatus, MoveStep};

const INTERVAL: Duration = Duration::from_millis(900);
const SAMPLES: usize = 300;

/// A changefeed during about one second.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// The end of that second.
    pub time: SystemTime,
    /// Its checkpoint's lag then.
    pub lag: Duration,
    /// The changes that its sink acknowledged, per second.
    pub rate: f64,
}

#[derive(Default)]
pub(super) struct Series {
    samples: VecDeque<Sample>,
    delivered: u64,
}

#[derive(Clone, Default)]
pub(crate) struct Tallies {
    /// Ended moves, by their last step and the name of their outcome.
    pub moves: BTreeMap<(MoveStep, &'static str), u64>,
    pub failed_attempts: BTreeMap<MoveStep, u64>,
    /// By changefeed.
    pub responses: BTreeMap<String, BTreeMap<Response, u64>>,
}

impl Tallies {
    pub(super) fn count_response(&mut self, changefeed: &str, response: Response) {
        *self.responses.entry(changefeed.to_owned()).or_default().entry(response).or_default() += 1;
    }

    pub(super) fn count_move(&mut self, before: Option<&MoveStatus>, now: &MoveStatus) {
        for attempt in now.attempts.iter().skip(before.map_or(0, |it| it.attempts.len())) {
            *self.failed_attempts.entry(attempt.step).or_default() += 1;
        }
        if let Some(outcome) = now.outcome.as_ref().filter(|_| before.is_none_or(|it| it.outcome.is_none())) {
            *self.moves.entry((now.step, outcome.as_str())).or_default() += 1;
        }
    }
}

impl Board {
    /// Called twice a second, it takes a sample every other time.
    pub(super) fn sample(&self) {
        let time = self.now();
        for status in &self.changefeeds {
            let mut series = self.series.entry(status.id.clone()).or_default();
            // A clock that was set back must not end the sampling.
            let period = series.samples.back().map(|last| time.duration_since(last.time).unwrap_or(INTERVAL));
            if period.is_none_or(|period| period >= INTERVAL) {
                let before = std::mem::replace(&mut series.delivered, status.changes_delivered);
                let rate = period.map_or(0.0, |it| series.delivered.saturating_sub(before) as f64 / it.as_secs_f64());
                push_bounded(&mut series.samples, Sample { time, lag: status.lag_at(time), rate }, SAMPLES);
            }
        }
    }

    pub fn history(&self, id: &str) -> Vec<Sample> {
        self.series.get(id).map(|series| series.samples.iter().copied().collect()).unwrap_or_default()
    }

    #[cfg(feature = "http")]
    pub fn tallies(&self) -> Tallies {
        self.tallies.lock().clone()
    }
}
