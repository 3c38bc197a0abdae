//! The idempotent producer, and the account of what it has been given.
//!
//! Every message holds a reference to its batch, and whoever lets go of the last one acknowledges it. A message that
//! fails never lets go, so only a batch that was delivered in full is acknowledged.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer as _, ProducerContext, PurgeConfig};
use rdkafka::{ClientContext, Message};

use super::faults;
use super::settings::Settings;
use crate::error::Result;
use crate::sink::Batch;

/// The most that waits in librdkafka, unless it is one message.
const WINDOW_BYTES: usize = 16 << 20;
/// About what librdkafka keeps for a message besides its bytes.
const MESSAGE_OVERHEAD: usize = 256;
/// Purged messages have their reports at once, so this is only a bound.
const PURGE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) type Record<'a> = BaseRecord<'a, [u8], [u8], Arc<Batch>>;

pub(super) struct Producer {
    client: BaseProducer<Reports>,
    /// The most bytes that it sends to a partition at once, which a topic's limit applies to.
    pub request_bytes: usize,
}

/// The first message that Kafka did not take.
pub(super) struct Refusal {
    pub code: Code,
    pub topic: String,
    pub key: Option<Vec<u8>>,
    pub value_bytes: usize,
    pub batch: Arc<Batch>,
}

/// Sends librdkafka's log to `tracing`, and keeps the account. Callbacks come only from within [`Producer::poll`].
#[derive(Default)]
pub(super) struct Reports(Mutex<Account>);

#[derive(Default)]
struct Account {
    /// What the messages without a report count for.
    bytes: usize,
    /// The batches that have had messages queued, oldest first.
    batches: VecDeque<Weak<Batch>>,
    /// How many references the oldest has had, and since when.
    oldest: Option<(usize, Instant)>,
    refusal: Option<Refusal>,
    /// The batches that a message of was not delivered.
    broken: Vec<Arc<Batch>>,
    last_trouble: Option<String>,
}

fn weight(key: Option<&[u8]>, value: Option<&[u8]>) -> usize {
    key.map_or(0, <[u8]>::len) + value.map_or(0, <[u8]>::len) + MESSAGE_OVERHEAD
}

/// Lets go of a batch that nothing went wrong with in the holder's hands.
pub(super) fn release(batch: Arc<Batch>) {
    if let Some(batch) = Arc::into_inner(batch) {
        batch.ack();
    }
}

impl Account {
    /// Only the oldest batch counts, because reports from healthy partitions must not hide one that is stuck.
    fn waited(&mut self) -> Duration {
        while self.batches.pop_front_if(|batch| batch.strong_count() == 0).is_some() {
            (self.oldest, self.last_trouble) = (None, None);
        }
        let Some(references) = self.batches.front().map(Weak::strong_count).filter(|_| self.bytes > 0) else {
            self.oldest = None;
            return Duration::ZERO;
        };
        self.oldest.take_if(|(before, _)| *before != references);
        self.oldest.get_or_insert_with(|| (references, Instant::now())).1.elapsed()
    }

    fn refuse(&mut self, error: &KafkaError, topic: &str, key: Option<&[u8]>, value: Option<&[u8]>, batch: Arc<Batch>) {
        self.refusal.get_or_insert_with(|| Refusal {
            code: faults::code(error),
            topic: topic.to_owned(),
            key: key.map(<[u8]>::to_vec),
            value_bytes: value.map_or(0, <[u8]>::len),
            batch: batch.clone(),
        });
        self.broken.push(batch);
    }
}

impl ClientContext for Reports {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(?level, facility, "librdkafka: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!(%error, "librdkafka: {reason}");
        // That one only sums up the errors before it.
        if faults::code(&error) != Code::AllBrokersDown {
            self.0.lock().last_trouble = Some(reason.to_owned());
        }
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = Arc<Batch>;

    fn delivery(&self, result: &DeliveryResult<'_>, batch: Arc<Batch>) {
        let (Ok(message) | Err((_, message))) = result;
        let mut account = self.0.lock();
        account.bytes = account.bytes.saturating_sub(weight(message.key(), message.payload()));
        match result {
            Ok(_) => release(batch),
            Err((error, _)) => account.refuse(error, message.topic(), message.key(), message.payload(), batch),
        }
    }
}

impl Producer {
    /// librdkafka's default, which a topic's default limit allows.
    pub const REQUEST_BYTES: usize = 1_000_000;

    pub fn new(settings: &Settings, request_bytes: usize) -> Result<Self> {
        let client = (settings.client_config())
            .set("enable.idempotence", "true")
            .set("acks", "all")
            // A message that expired would leave a hole for later ones to pass. The enqueuer watches progress instead.
            .set("message.timeout.ms", "0")
            .set("linger.ms", "1")
            .set("batch.size", request_bytes.max(1).to_string())
            // The topic limits a message, and the window limits the queue. librdkafka's own limit on the queue would
            // refuse a larger message for ever.
            .set("message.max.bytes", "1000000000")
            .set("queue.buffering.max.kbytes", i32::MAX.to_string())
            .create_with_context(Reports::default());
        Ok(Self { client: client.map_err(faults::no_client)?, request_bytes })
    }

    fn account(&self) -> parking_lot::MutexGuard<'_, Account> {
        self.client.context().0.lock()
    }

    /// Whether any broker answers in time.
    pub fn reaches_cluster(&self, timeout: Duration) -> bool {
        self.client.client().fetch_cluster_id(timeout).is_some()
    }

    pub fn has_room(&self) -> bool {
        self.account().bytes < WINDOW_BYTES
    }

    /// Whether every message has had its report.
    pub fn is_drained(&self) -> bool {
        self.account().bytes == 0
    }

    /// Queues a message behind all earlier ones. False if it was refused.
    pub fn send(&self, record: Record<'_>) -> bool {
        let weight = weight(record.key, record.payload);
        let mut account = self.account();
        if account.batches.back().is_none_or(|last| last.as_ptr() != Arc::as_ptr(&record.delivery_opaque)) {
            account.batches.push_back(Arc::downgrade(&record.delivery_opaque));
        }
        let Err((error, record)) = self.client.send(record) else {
            account.bytes += weight;
            return true;
        };
        account.refuse(&error, record.topic, record.key, record.payload, record.delivery_opaque);
        false
    }

    /// Takes in the reports that have come. Gives how long the oldest batch has gone without one.
    pub fn poll(&self) -> Duration {
        // A poll serves one event. It gets no timeout, because it would spin through the last millisecond.
        loop {
            let waiting = self.client.in_flight_count();
            self.client.poll(Duration::ZERO);
            if self.client.in_flight_count() == waiting {
                break;
            }
        }
        self.account().waited()
    }

    pub fn take_refusal(&self) -> Option<Refusal> {
        self.account().refusal.take()
    }

    /// The error that has made the producer unusable. Its messages then fail with codes that say less.
    pub fn fatal_error(&self) -> Option<Code> {
        self.client.client().fatal_error().map(|(code, _)| code)
    }

    pub fn last_trouble(&self) -> Option<String> {
        self.account().last_trouble.clone()
    }

    /// Withdraws every message. Gives a reference to its batch for each one that was not delivered.
    pub fn purge(&self) -> Vec<Arc<Batch>> {
        self.client.purge(PurgeConfig::default().queue().inflight());
        let deadline = Instant::now() + PURGE_TIMEOUT;
        while !self.is_drained() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
            self.poll();
        }
        self.take_refusal();
        std::mem::take(&mut self.account().broken)
    }
}
