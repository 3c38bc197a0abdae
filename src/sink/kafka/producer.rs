//! The idempotent producer, with transactions or without. Without them, beginning and committing do nothing.
//!
//! librdkafka retries for as long as it takes, and so does every wait here, until the sink is closed. After the first
//! message that is refused every wait fails, so nothing is committed or acknowledged around a hole.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use rdkafka::client::Client;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _, PurgeConfig};

use super::cluster::{Cluster, RETRY_PAUSE, SLICE};
use super::faults;
use super::reports::{Account, Refusal, Reports};
use super::vigil::Vigil;
use crate::error::{Error, Result};

/// The most that waits in librdkafka, unless it is one message.
const WINDOW_BYTES: usize = 16 << 20;
/// How long each step of giving up may take.
const FAREWELL: Duration = Duration::from_millis(300);

/// A message, with a tag by which a [`Refusal`] names it.
pub(super) type Record<'a> = BaseRecord<'a, [u8], [u8], usize>;

pub(super) struct Producer {
    cluster: Arc<Cluster>,
    client: BaseProducer<Reports>,
    is_transactional: bool,
    /// The most bytes that it sends to a partition at once, which a topic's limit applies to.
    pub request_bytes: usize,
}

impl Producer {
    /// librdkafka's default, which a topic's default limit allows.
    pub const REQUEST_BYTES: usize = 1_000_000;

    /// Returns once a broker has answered. With an id it has then set out to [`claim`](Self::claim) it.
    pub fn connect(cluster: &Arc<Cluster>, transactional_id: Option<String>, request_bytes: usize) -> Result<Self> {
        let settings = &cluster.settings;
        let mut config = settings.client_config();
        config
            .set("enable.idempotence", "true")
            .set("acks", "all")
            // A message that expired would leave a hole for later ones to pass. The runtime watches progress instead.
            .set("message.timeout.ms", "0")
            .set("request.timeout.ms", settings.write_timeout.as_millis().to_string())
            .set("compression.type", settings.compression)
            .set("linger.ms", "1")
            .set("batch.size", request_bytes.max(1).to_string())
            // The topic limits a message, and the window limits the queue. librdkafka's own limit on the queue would
            // refuse a larger message for ever.
            .set("message.max.bytes", "1000000000")
            .set("queue.buffering.max.kbytes", i32::MAX.to_string());
        if let Some(id) = &transactional_id {
            let timeout = settings.transaction_timeout.as_millis().to_string();
            config.set("transactional.id", id).set("transaction.timeout.ms", timeout);
        }
        let client = config.create_with_context(Reports::default()).map_err(faults::no_client)?;
        let is_transactional = transactional_id.is_some();
        let producer = Self { cluster: cluster.clone(), client, is_transactional, request_bytes };

        let topic = settings.any_topic();
        producer.ask("connect", |client, timeout| {
            client.fetch_metadata(Some(&topic), timeout).map_err(|error| faults::code(&error))
        })?;
        if is_transactional {
            // Only now: before a broker is up, librdkafka would put it off for half a second.
            let _ = producer.client.init_transactions(Duration::ZERO);
        }
        Ok(producer)
    }

    /// Waits until the transactional id is this producer's. Every earlier holder is then fenced, and its open
    /// transaction is committed or aborted.
    pub fn claim(&self) -> Result<()> {
        const ACTION: &str = "start transactions";
        if !self.is_transactional {
            return Ok(());
        }
        let answer = self.ask(ACTION, |_, _| match self.client.init_transactions(SLICE) {
            Err(KafkaError::Transaction(error)) if error.is_retriable() => Err(error.code()),
            answer => Ok(answer),
        });
        let answer =
            answer.map_err(|error| faults::no_transactions(error, self.cluster.settings.context.node.is_none()));
        answer?.map_err(|error| self.failed(ACTION, &error))
    }

    /// As [`Cluster::insist`], on this producer's connections, whose troubles it knows.
    pub fn ask<T>(
        &self,
        action: &str,
        mut attempt: impl FnMut(&Client<Reports>, Duration) -> Result<T, Code>,
    ) -> Result<T> {
        let answer = self.cluster.insist(self.client.client(), |timeout| {
            attempt(self.client.client(), timeout).map_err(|code| {
                self.poll();
                self.account().rejection.as_ref().map_or(code, |(code, _)| *code)
            })
        });
        answer.map_err(|code| {
            let account = self.account();
            let trouble = account.last_trouble.as_ref().filter(|_| !faults::is_final(code));
            let detail = account.rejection.as_ref().map(|(_, reason)| reason).or(trouble);
            faults::failed(&self.cluster.settings.brokers, action, code, detail.map(String::as_str))
        })
    }

    pub fn begin(&self) -> Result<()> {
        self.transact("begin a transaction", BaseProducer::begin_transaction)
    }

    /// Queues a message behind all earlier ones, once there is room.
    pub fn send(&self, record: Record<'_>) -> Result<()> {
        if self.account().bytes >= WINDOW_BYTES {
            self.wait_until(|bytes| bytes < WINDOW_BYTES)?;
        }
        let (key, value) = (record.key, record.payload);
        let Err((error, record)) = self.client.send(record) else {
            self.account().queued(key, value);
            return Ok(());
        };
        self.account().refused(faults::code(&error), record.topic, record.delivery_opaque, key, value);
        self.check()
    }

    /// Waits until every message is delivered. The library's own flush would look only every 100 ms.
    pub fn flush(&self) -> Result<()> {
        self.wait_until(|bytes| bytes == 0)
    }

    /// It must follow a [`flush`](Self::flush). After an error nobody knows whether it took effect.
    pub fn commit(&self) -> Result<()> {
        self.transact("commit a transaction", |client| client.commit_transaction(SLICE))
    }

    /// It must follow a [`flush`](Self::flush).
    pub fn abort(&self) -> Result<()> {
        self.transact("abort a transaction", |client| client.abort_transaction(SLICE))
    }

    /// Withdraws what is not yet sent, and aborts if the brokers answer soon, so that no consumer waits for a fence.
    pub fn give_up(&self) {
        self.client.purge(PurgeConfig::default().queue());
        let deadline = Instant::now() + FAREWELL;
        while self.is_transactional && Instant::now() < deadline {
            self.poll();
            if self.account().bytes == 0 {
                return drop(self.client.abort_transaction(FAREWELL));
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    pub fn refusal(&self) -> Option<Refusal> {
        self.account().refusal.clone()
    }

    /// Takes in the reports that have come, and fails if there is a reason to stop.
    pub fn check(&self) -> Result<()> {
        self.poll();
        self.cluster.check()?;
        if let Some((code, reason)) = &self.account().rejection {
            return Err(faults::failed(&self.cluster.settings.brokers, "connect", *code, Some(reason)));
        }
        let Some(Refusal { code, topic, .. }) = self.refusal() else { return Ok(()) };
        let action = format!("write to topic {topic}");
        if !faults::is_consequence(code) {
            return Err(self.cluster.failed(&action, code));
        }
        if let Some((code, reason)) = self.client.client().fatal_error() {
            return Err(faults::failed(&self.cluster.settings.brokers, &action, code, Some(&reason)));
        }
        // A transaction that has failed tells why to whoever tries to begin another.
        Err(self.begin().err().unwrap_or_else(|| self.cluster.failed(&action, code)))
    }

    /// Repeats a call until it has an outcome. Each takes up where the last one timed out.
    fn transact(&self, action: &str, call: impl Fn(&BaseProducer<Reports>) -> KafkaResult<()>) -> Result<()> {
        let mut vigil = self.vigil();
        if !self.is_transactional {
            return Ok(());
        }
        loop {
            match call(&self.client) {
                Ok(()) => return Ok(()),
                Err(KafkaError::Transaction(error)) if error.is_retriable() => self.check_during(&mut vigil)?,
                Err(error) => return Err(self.failed(action, &error)),
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    fn failed(&self, action: &str, error: &KafkaError) -> Error {
        let (code, detail) = self.client.client().fatal_error().unwrap_or((faults::code(error), error.to_string()));
        faults::failed(&self.cluster.settings.brokers, action, code, Some(&detail))
    }

    /// `is_ready` is given what the messages without a report count for.
    fn wait_until(&self, is_ready: fn(usize) -> bool) -> Result<()> {
        let (started, mut vigil) = (Instant::now(), self.vigil());
        loop {
            self.check_during(&mut vigil)?;
            if is_ready(self.account().bytes) {
                return Ok(());
            }
            std::thread::sleep((started.elapsed() / 8).clamp(Duration::from_micros(250), RETRY_PAUSE));
        }
    }

    fn vigil(&self) -> Vigil<'_> {
        Vigil::new(&self.cluster.settings, self.client.client())
    }

    /// As [`check`](Self::check), in a wait that may never end.
    fn check_during(&self, vigil: &mut Vigil<'_>) -> Result<()> {
        if vigil.is_stranded() {
            return Err(self.cluster.failed("find the brokers again", Code::AllBrokersDown));
        }
        self.check()
    }

    fn poll(&self) {
        // A poll serves one event. It gets no timeout, because it would not return before that had passed.
        loop {
            let waiting = self.client.in_flight_count();
            self.client.poll(Duration::ZERO);
            if self.client.in_flight_count() == waiting {
                break;
            }
        }
    }

    fn account(&self) -> MutexGuard<'_, Account> {
        self.client.context().account()
    }
}
