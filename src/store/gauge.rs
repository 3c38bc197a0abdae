//! What a store measures of its own load.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Now;
use super::queue::Entry;
use crate::change::SpanId;

/// Rates are averages over this many ticks.
const WINDOW_TICKS: usize = 10;

pub(super) fn rate(bytes: u64, period: Duration) -> u64 {
    if period.is_zero() { 0 } else { (bytes as f64 / period.as_secs_f64()) as u64 }
}

/// One subscription's counts. All but `traffic` are since the last tick.
#[derive(Default)]
pub(super) struct Tally {
    pub live_in: u64,
    pub history_in: u64,
    out: u64,
    sink_latency: Duration,
    live_latency: Option<Duration>,
    /// Each span's acknowledged bytes since the last sample, and whether any of its rows lacked a key.
    pub traffic: BTreeMap<SpanId, (u64, bool)>,
}

impl Tally {
    pub fn acknowledged(&mut self, span: SpanId, entry: &Entry, live: bool, now: Now) {
        let (bytes, keyless) = self.traffic.entry(span).or_default();
        *bytes += entry.weight as u64;
        *keyless |= entry.outline.tables.iter().any(|table| !table.has_key());
        self.out += entry.weight as u64;
        self.sink_latency = self.sink_latency.max(now.time.saturating_sub(entry.handed_at));
        let committed = entry.outline.watermark.time_micros;
        if live && committed != 0 && !entry.outline.is_open() {
            let latency = Duration::from_micros(now.unix_micros.saturating_sub(committed).max(0).cast_unsigned());
            self.live_latency = self.live_latency.max(Some(latency));
        }
    }
}

/// A node's load over some period.
#[derive(Clone, Copy, Default)]
pub(super) struct Reading {
    pub period: Duration,
    pub busy: Duration,
    pub live_in: u64,
    pub history_in: u64,
    pub out: u64,
    pub sink_latency: Duration,
    /// The longest from a commit to its acknowledgement, on live links.
    pub live_latency: Option<Duration>,
}

impl Reading {
    /// Takes in a subscription's counts, and gives them as a reading of their own.
    pub fn collect(&mut self, tally: &mut Tally) -> Self {
        let traffic = std::mem::take(&mut tally.traffic);
        let Tally { live_in, history_in, out, sink_latency, live_latency, .. } =
            std::mem::replace(tally, Tally { traffic, ..Tally::default() });
        let part = Self { live_in, history_in, out, sink_latency, live_latency, ..Self::default() };
        self.add(&part);
        Self { period: self.period, ..part }
    }

    pub fn input_rate(&self) -> u64 {
        rate(self.live_in + self.history_in, self.period)
    }

    pub fn output_rate(&self) -> u64 {
        rate(self.out, self.period)
    }

    fn add(&mut self, other: &Self) {
        self.period += other.period;
        self.busy += other.busy;
        self.live_in += other.live_in;
        self.history_in += other.history_in;
        self.out += other.out;
        self.sink_latency = self.sink_latency.max(other.sink_latency);
        self.live_latency = self.live_latency.max(other.live_latency);
    }

    pub fn utilization(&self) -> f64 {
        if self.period.is_zero() { 0.0 } else { self.busy.div_duration_f64(self.period).min(1.0) }
    }
}

/// The last second's readings.
#[derive(Default)]
pub(super) struct Gauge(VecDeque<Reading>);

impl Gauge {
    pub fn push(&mut self, reading: Reading) {
        if self.0.len() == WINDOW_TICKS {
            self.0.pop_front();
        }
        self.0.push_back(reading);
    }

    pub fn total(&self) -> Reading {
        let mut total = Reading::default();
        self.0.iter().for_each(|reading| total.add(reading));
        total
    }
}
