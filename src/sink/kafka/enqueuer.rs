//! The one thread that writes a sink's batches, so that none can overtake another.
//!
//! It works in rounds: what is queued is sent, delivered, committed and only then acknowledged. After the first
//! failure every batch that is not yet acknowledged fails, and the node replays them in order into a new sink.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::cluster::{Cluster, LINGER};
use super::faults;
use super::pace::Pace;
use super::progress::Fact;
use super::writer::Writer;
use crate::change::{Held, TableId, Version, Watermark};
use crate::error::Result;
use crate::sink::Batch;

/// How long look-ups go on before those who wait for them are served. It is part of the time to resume after a fault.
const LOOKUP_BUDGET: Duration = Duration::from_millis(300);

pub(super) enum Job {
    Batch(Batch),
    Watermark(Watermark),
}

/// What one transaction carries.
#[derive(Default)]
struct Round {
    batches: Vec<Batch>,
    watermark: Option<Watermark>,
}

/// How much of a round has been handed to the producer.
#[derive(Default)]
struct Sent {
    /// How many batches, in full.
    batches: usize,
    /// The last event of each table and range of hashes.
    through: BTreeMap<(TableId, u32, u32), Version>,
}

pub(super) struct Enqueuer {
    cluster: Arc<Cluster>,
    writer: Writer,
    pace: Pace,
    /// When the next round may begin.
    rested: Instant,
}

impl Enqueuer {
    pub fn connect(cluster: &Arc<Cluster>) -> Result<Self> {
        let writer = Writer::connect(cluster, LOOKUP_BUDGET)?;
        Ok(Self { cluster: cluster.clone(), writer, pace: Pace::new(), rested: Instant::now() })
    }

    /// Works until the sink is closed or dropped. `withdrawn` is called once nothing more can be sent.
    pub fn run(mut self, jobs: &Receiver<Job>, withdrawn: impl FnOnce()) {
        let mut round = Round::default();
        let Err(error) = self.serve(jobs, &mut round);
        self.writer.producer.give_up();
        withdrawn();
        if self.cluster.is_closed() {
            return;
        }
        let error =
            faults::terminal(self.writer.explain(round.batches.iter().flat_map(Batch::changes)).unwrap_or(error));
        self.cluster.fail(error.clone());
        round.batches.into_iter().for_each(|batch| batch.fail(error.clone()));
        drop(self);
        for job in jobs {
            if let Job::Batch(batch) = job {
                batch.fail(error.clone());
            }
        }
    }

    /// Leaves the batches that it could not acknowledge in `round`.
    fn serve(&mut self, jobs: &Receiver<Job>, round: &mut Round) -> Result<Infallible> {
        loop {
            self.writer.producer.check()?;
            self.writer.topics.tidy();
            match jobs.recv_timeout(LINGER) {
                Ok(first) => {
                    std::thread::sleep(self.rested.saturating_duration_since(Instant::now()));
                    self.gather(std::iter::once(first).chain(jobs.try_iter()), round)?;
                    self.deliver(round)?;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(faults::closed()),
            }
        }
    }

    /// Fills a round, and looks up its topics, so that no transaction is kept open for that.
    fn gather(&mut self, jobs: impl Iterator<Item = Job>, round: &mut Round) -> Result<()> {
        let (deadline, mut bytes) = (Instant::now() + LOOKUP_BUDGET, 0);
        for job in jobs {
            match job {
                Job::Watermark(watermark) => {
                    round.watermark = Some(watermark);
                    self.writer.topics.anticipate(&self.writer.producer, deadline)?;
                }
                Job::Batch(batch) => {
                    bytes += batch.weight();
                    let routed = batch.source_changes().try_for_each(|change| self.writer.route(change).map(drop));
                    round.batches.push(batch);
                    routed?;
                }
            }
            if bytes >= self.pace.bytes || Instant::now() >= deadline {
                break;
            }
        }
        self.writer.adapt()
    }

    fn deliver(&mut self, round: &mut Round) -> Result<()> {
        let is_exactly_once = self.cluster.settings.is_exactly_once;
        loop {
            self.cluster.check()?;
            round.batches.retain(Batch::is_current);
            let (started, mut sent) = (Instant::now(), Sent::default());
            self.writer.producer.begin()?;
            // If a row cannot be sent, all before it is still delivered. If the producer has failed, the flush fails.
            let outcome = self.send(round, &mut sent);
            if is_exactly_once {
                for (&(table, start, end), &through) in &sent.through {
                    self.writer.send_fact(&Fact::Held(Held { table, hashes: start..=end, through }))?;
                }
            }
            let queued = Instant::now();
            self.writer.producer.flush()?;
            let waited = queued.elapsed();

            // The progress topic now shows this transaction as open. So a successor that opens a span from here on
            // waits for its outcome, and one that has done so already has made that span's batches stale.
            if is_exactly_once && !round.batches.iter().all(Batch::is_current) {
                self.writer.producer.abort()?;
                continue;
            }
            self.writer.producer.commit()?;
            self.pace.learn(round.batches.iter().map(Batch::weight).sum(), started.elapsed(), waited);
            if is_exactly_once {
                self.rested = Instant::now() + self.pace.gap;
            }
            round.watermark = None;
            round.batches.drain(..sent.batches).for_each(Batch::ack);
            return outcome;
        }
    }

    fn send(&mut self, round: &Round, sent: &mut Sent) -> Result<()> {
        let mut tag = 0;
        for batch in &round.batches {
            self.writer.producer.check()?;
            self.writer.encoder.start_batch();
            let (start, end) = batch.lease().span.hashes.clone().into_inner();
            for change in batch.source_changes() {
                for event in change.events() {
                    self.writer.send_event(change, event, tag)?;
                    sent.through.insert((event.table().id, start, end), event.version());
                    tag += 1;
                }
            }
            sent.batches += 1;
        }
        round.watermark.iter().try_for_each(|watermark| self.writer.send_watermark(watermark))
    }
}
