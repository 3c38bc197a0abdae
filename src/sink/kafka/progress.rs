//! The progress topic: its records, and reading them back. `design/kafka.md` gives the format.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::{Message, Offset, TopicPartitionList};
use serde::Deserialize;
use serde_json::json;

use super::cluster::Cluster;
use super::faults;
use super::reports::Reports;
use crate::change::{Held, Position, Span, TableId, Version, overlaps};
use crate::error::Result;

const FORMAT: u32 = 1;
/// The markers that end transactions move a consumer on without ending its poll.
const POLL: Duration = Duration::from_millis(2);

/// What one record says.
#[derive(Debug, PartialEq)]
pub(super) enum Fact {
    Held(Held),
    /// Over how many partitions the rows of a topic are spread.
    Spread {
        topic: String,
        partitions: i32,
    },
}

#[derive(Deserialize)]
struct Key {
    table: Option<TableId>,
    hashes: Option<(u32, u32)>,
    topic: Option<String>,
}

#[derive(Deserialize)]
struct Value {
    format: u32,
    position: Option<Position>,
    ordinal: Option<u32>,
    partitions: Option<i32>,
}

impl Fact {
    /// The key and the value. Compaction goes by the key's bytes, so they are spelt out here.
    pub fn encode(&self) -> (String, String) {
        match self {
            Self::Held(Held { table, hashes, through: Version { position, ordinal } }) => (
                format!(r#"{{"table":{},"hashes":[{},{}]}}"#, table.0, hashes.start(), hashes.end()),
                format!(r#"{{"format":{FORMAT},"position":"{position}","ordinal":{ordinal}}}"#),
            ),
            Self::Spread { topic, partitions } => {
                (json!({"topic": topic}).to_string(), format!(r#"{{"format":{FORMAT},"partitions":{partitions}}}"#))
            }
        }
    }

    pub fn decode(key: &[u8], value: &[u8]) -> Option<Self> {
        let key: Key = serde_json::from_slice(key).ok()?;
        let value = serde_json::from_slice(value).ok().filter(|value: &Value| value.format == FORMAT)?;
        if let Some(topic) = key.topic {
            return Some(Self::Spread { topic, partitions: value.partitions? });
        }
        let ((start, end), through) = (key.hashes?, Version { position: value.position?, ordinal: value.ordinal? });
        Some(Self::Held(Held { table: key.table?, hashes: start..=end, through }))
    }
}

/// All that has been read.
#[derive(Default)]
pub(super) struct Facts {
    held: HashMap<TableId, BTreeMap<(u32, u32), Version>>,
    pub spreads: HashMap<String, i32>,
}

impl Facts {
    fn learn(&mut self, fact: Fact) {
        match fact {
            Fact::Held(Held { table, hashes, through }) => {
                let known = self.held.entry(table).or_default().entry(hashes.into_inner()).or_default();
                *known = through.max(*known);
            }
            Fact::Spread { topic, partitions } => drop(self.spreads.insert(topic, partitions)),
        }
    }

    /// What is held of any of the span's rows.
    pub fn held(&self, span: &Span) -> Vec<Held> {
        let of_table = |table: TableId| {
            let ranges = self.held.get(&table).into_iter().flatten();
            ranges.map(move |(&(start, end), &through)| Held { table, hashes: start..=end, through })
        };
        let all = span.tables.iter().flat_map(|(table, _)| of_table(*table));
        all.filter(|held| overlaps(&held.hashes, &span.hashes)).collect()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Isolation {
    Committed,
    Uncommitted,
}

/// A consumer of the progress topic, which goes on where it last stopped.
pub(super) struct Reader {
    cluster: Arc<Cluster>,
    consumer: BaseConsumer<Reports>,
    topic: String,
    is_assigned: bool,
    facts: Facts,
}

impl Reader {
    pub fn new(cluster: &Arc<Cluster>, isolation: Isolation) -> Result<Self> {
        let topic = cluster.settings.progress_topic();
        let isolation = match isolation {
            Isolation::Committed => "read_committed",
            Isolation::Uncommitted => "read_uncommitted",
        };
        let consumer = (cluster.settings.client_config())
            .set("isolation.level", isolation)
            // librdkafka assigns partitions only with a group, but this one is never joined or committed to.
            .set("group.id", &topic)
            .set("enable.auto.commit", "false")
            .set("auto.offset.reset", "earliest")
            .set("fetch.wait.max.ms", "100")
            .set("fetch.error.backoff.ms", "20")
            .set("fetch.queue.backoff.ms", "10")
            .create_with_context(Reports::default());
        let consumer = consumer.map_err(faults::no_client)?;
        Ok(Self { cluster: cluster.clone(), consumer, topic, is_assigned: false, facts: Facts::default() })
    }

    /// The offsets that the topic has now. Only an uncommitted reader counts those of open transactions.
    ///
    /// `fetch_watermarks` would not do: if the first of its two requests fails, it may say that the topic is empty.
    pub fn bounds(&self) -> Result<Range<i64>> {
        Ok(self.offset(Offset::Beginning)?..self.offset(Offset::End)?)
    }

    fn offset(&self, end: Offset) -> Result<i64> {
        let ask = |timeout| {
            let mut asked = TopicPartitionList::new();
            asked.add_partition_offset(&self.topic, 0, end)?;
            let answer = self.consumer.offsets_for_times(asked, timeout)?;
            let found = answer.find_partition(&self.topic, 0);
            found.map(|it| it.error().map(|()| it.offset().to_raw())).transpose()
        };
        let offset = self.cluster.insist(self.consumer.client(), |timeout| {
            ask(timeout)
                .map_err(|error| faults::code(&error))?
                .flatten()
                .filter(|it| *it >= 0)
                .ok_or(Code::OffsetNotAvailable)
        });
        offset.map_err(|code| self.failed(code))
    }

    /// Reads at least to the end of `bounds`. A committed reader so waits for every transaction that is open there.
    pub fn read_to(&mut self, bounds: Range<i64>) -> Result<&Facts> {
        let (mut reached, mut moved) = (self.position(), Instant::now());
        while !bounds.is_empty() && reached < bounds.end {
            self.cluster.check()?;
            self.assign(bounds.start)?;
            self.read_some()?;
            let before = std::mem::replace(&mut reached, self.position());
            if reached != before {
                moved = Instant::now();
            } else if moved.elapsed() >= self.cluster.settings.lookup_timeout {
                let action = format!("read past the open transactions of topic {}", self.topic);
                let error = self.cluster.failed(&action, Code::OperationTimedOut);
                // No fence ends one whose marker the broker has lost.
                let remedy = "check the brokers; if they are well, look for a hanging transaction with \
                              `kafka-transactions.sh find-hanging`, and abort it";
                return Err(crate::Error::new(error.kind(), error.cause(), remedy));
            }
        }
        Ok(&self.facts)
    }

    fn assign(&mut self, offset: i64) -> Result<()> {
        if !self.is_assigned {
            // A consumer that does not know the leader yet is slow to ask for it.
            self.offset(Offset::Beginning)?;
            let mut partitions = TopicPartitionList::new();
            let listed = partitions.add_partition_offset(&self.topic, 0, Offset::Offset(offset));
            listed
                .and_then(|()| self.consumer.assign(&partitions))
                .map_err(|error| self.failed(faults::code(&error)))?;
            self.is_assigned = true;
        }
        Ok(())
    }

    fn read_some(&mut self) -> Result<()> {
        let started = Instant::now();
        while let Some(polled) = self.consumer.poll(POLL) {
            match polled.as_ref().map_err(faults::code) {
                Ok(message) => {
                    let fact = message.key().zip(message.payload()).and_then(|(key, value)| Fact::decode(key, value));
                    self.facts.learn(fact.ok_or_else(|| faults::unreadable_progress(&self.topic, message.offset()))?);
                }
                Err(code @ Code::TopicAuthorizationFailed) => return Err(self.failed(code)),
                // librdkafka mends connections by itself, and the group's troubles do not matter.
                Err(_) => {}
            }
            if started.elapsed() >= POLL {
                break;
            }
        }
        Ok(())
    }

    /// The offset after the last record or marker that was read.
    fn position(&self) -> i64 {
        let positions = self.consumer.position().ok();
        positions.and_then(|all| all.find_partition(&self.topic, 0)?.offset().to_raw()).unwrap_or(-1)
    }

    fn failed(&self, code: Code) -> crate::Error {
        self.cluster.failed(&format!("read topic {}", self.topic), code)
    }
}
