//! What librdkafka reports about one client: its log, its connections, and what became of its messages.

use parking_lot::{Mutex, MutexGuard};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientContext, Message};

use super::faults;

/// About what librdkafka keeps for a message besides its bytes.
const MESSAGE_OVERHEAD: usize = 256;

/// Callbacks come only while the client is polled.
#[derive(Default)]
pub(super) struct Reports(Mutex<Account>);

#[derive(Default)]
pub(super) struct Account {
    /// What the messages without a report count for.
    pub bytes: usize,
    /// Once there is one, it stays.
    pub refusal: Option<Refusal>,
    /// Why a broker and this client will not talk to each other.
    pub rejection: Option<(Code, String)>,
    /// The last thing that went wrong with a connection.
    pub last_trouble: Option<String>,
}

/// Of the messages that Kafka did not take, the one that says most about why.
#[derive(Clone)]
pub(super) struct Refusal {
    pub code: Code,
    pub topic: String,
    /// What it was sent with.
    pub tag: usize,
    pub bytes: usize,
}

fn size(key: Option<&[u8]>, value: Option<&[u8]>) -> usize {
    key.map_or(0, <[u8]>::len) + value.map_or(0, <[u8]>::len)
}

impl Account {
    pub fn queued(&mut self, key: Option<&[u8]>, value: Option<&[u8]>) {
        self.bytes += size(key, value) + MESSAGE_OVERHEAD;
    }

    pub fn refused(&mut self, code: Code, topic: &str, tag: usize, key: Option<&[u8]>, value: Option<&[u8]>) {
        let bytes = size(key, value);
        let says_more = |known: &Refusal| match faults::is_consequence(known.code) {
            true => !faults::is_consequence(code),
            false => code == known.code && bytes > known.bytes,
        };
        if self.refusal.as_ref().is_none_or(says_more) {
            self.refusal = Some(Refusal { code, topic: topic.to_owned(), tag, bytes });
        }
    }
}

impl Reports {
    pub fn account(&self) -> MutexGuard<'_, Account> {
        self.0.lock()
    }
}

impl ClientContext for Reports {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(?level, facility, "librdkafka: {message}");
        if let Some(topic) = faults::forbidden_topic(facility, message) {
            self.account().refused(Code::TopicAuthorizationFailed, topic, 0, None, None);
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!(%error, "librdkafka: {reason}");
        let code = faults::code(&error);
        match faults::rejection(code, reason) {
            Some(code) => self.account().rejection = Some((code, reason.to_owned())),
            // That one only sums up the errors before it.
            None if code == Code::AllBrokersDown => {}
            None => self.account().last_trouble = Some(reason.to_owned()),
        }
    }
}

impl ConsumerContext for Reports {}

impl ProducerContext for Reports {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, tag: usize) {
        let (Ok(message) | Err((_, message))) = result;
        let (key, value, mut account) = (message.key(), message.payload(), self.account());
        account.bytes = account.bytes.saturating_sub(size(key, value) + MESSAGE_OVERHEAD);
        if let Err((error, _)) = result {
            account.refused(faults::code(error), message.topic(), tag, key, value);
        }
    }
}
