//! Kafka for tests: a topic of one's own, and everything that is in it.

use std::time::{Duration, Instant};

use rdkafka::admin::{AdminClient, AdminOptions, AlterConfig, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use rdkafka::{ClientConfig, Message as _, Offset, TopicPartitionList};
use serde_json::Value;

use super::{PATIENCE, eventually, server_setting};

/// A topic, which need not exist yet.
#[derive(Clone, Debug)]
pub struct Topic {
    pub brokers: String,
    pub name: String,
    /// A mock cluster cannot create the progress topic, so a changefeed delivers to it at least once.
    is_mock: bool,
}

/// A message whose key, value and headers are JSON. A missing key and a tombstone's value are `Null`.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub key: Value,
    pub value: Value,
    pub headers: Vec<(String, Value)>,
}

impl Topic {
    /// A name that no other test uses, on the broker that `tests/run` started. The sink creates the topic.
    pub fn fresh() -> Self {
        let name = format!("test-{:016x}", fastrand::u64(..));
        Self { brokers: server_setting("TIDEMILL_TEST_KAFKA"), name, is_mock: false }
    }

    /// Another topic on the same brokers.
    pub fn sibling(&self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self.clone() }
    }

    /// The same topic, reached at another address.
    pub fn at(&self, brokers: impl Into<String>) -> Self {
        Self { brokers: brokers.into(), ..self.clone() }
    }

    /// A topic on a mock cluster of its own, whose one broker has the id 1. It needs no server.
    pub fn mock(partitions: i32) -> (MockCluster<'static, DefaultProducerContext>, Self) {
        let cluster = MockCluster::new(1).unwrap();
        let topic = Self { brokers: cluster.bootstrap_servers(), name: "changes".to_owned(), is_mock: true };
        cluster.create_topic(&topic.name, partitions, 1).unwrap();
        (cluster, topic)
    }

    /// The sink URI.
    pub fn uri(&self) -> String {
        self.uri_with("")
    }

    /// The sink URI, with parameters such as `a=1&b=2`.
    pub fn uri_with(&self, params: &str) -> String {
        let delivery = if self.is_mock { "delivery=at-least-once&" } else { "" };
        format!("kafka://{}/{}?{delivery}{params}", self.brokers, self.name).trim_end_matches(['?', '&']).to_owned()
    }

    fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers).set("allow.auto.create.topics", "false");
        config
    }

    pub fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config().create().unwrap()
    }

    /// Creates it with settings of the test's own.
    pub async fn create(&self, partitions: i32, settings: &[(&str, &str)]) {
        let topic = NewTopic::new(&self.name, partitions, TopicReplication::Fixed(1));
        let topic = settings.iter().fold(topic, |topic, (name, value)| topic.set(name, value));
        self.admin().create_topics([&topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    }

    /// Changes its `max.message.bytes`, and waits until the broker knows.
    pub async fn set_limit(&self, bytes: usize) {
        let (resource, bytes) = (ResourceSpecifier::Topic(&self.name), bytes.to_string());
        let (admin, options) = (self.admin(), AdminOptions::new());
        let altered = AlterConfig::new(resource).set("max.message.bytes", &bytes);
        admin.alter_configs([&altered], &options).await.unwrap().remove(0).unwrap();
        eventually("the broker has the new limit", async || {
            let config = admin.describe_configs([&resource], &options).await.unwrap().remove(0).unwrap();
            (config.get("max.message.bytes")?.value.as_ref() == Some(&bytes)).then_some(())
        })
        .await;
    }

    /// Every committed message now in it: one list for each partition, in order. A missing topic has no partitions.
    /// It waits for the end of any transaction that is open.
    pub async fn read(&self) -> Vec<Vec<Message>> {
        self.read_as(|message| message.into()).await
    }

    /// As [`read`](Self::read), in a form of the caller's own.
    pub async fn read_as<M: Clone + Send + 'static>(&self, convert: fn(&BorrowedMessage<'_>) -> M) -> Vec<Vec<M>> {
        let topic = self.clone();
        tokio::task::spawn_blocking(move || topic.read_blocking(convert)).await.unwrap()
    }

    fn read_blocking<M: Clone>(&self, convert: fn(&BorrowedMessage<'_>) -> M) -> Vec<Vec<M>> {
        let consumer = |isolation| -> BaseConsumer {
            (self.config())
                .set("isolation.level", isolation)
                .set("group.id", "unused")
                .set("enable.auto.commit", "false")
                .set("fetch.wait.max.ms", "10")
                .set("fetch.queue.backoff.ms", "10")
                .create()
                .unwrap()
        };
        // A transaction's markers come a moment after its commit, and until then only the first of these counts it.
        let (uncommitted, consumer) = (consumer("read_uncommitted"), consumer("read_committed"));
        let deadline = Instant::now() + PATIENCE;
        let count = consumer.fetch_metadata(Some(&self.name), PATIENCE).unwrap().topics()[0].partitions().len();
        let (mut wanted, mut assignment) = (vec![0..0; count], TopicPartitionList::new());
        for (partition, offsets) in (0..).zip(&mut wanted) {
            // A new partition is listed before its leader serves it.
            let (low, high) = loop {
                match uncommitted.fetch_watermarks(&self.name, partition, PATIENCE) {
                    // If only the request for the start fails, the partition looks empty.
                    Ok((low, high)) if low == high && high > 0 => assert!(Instant::now() < deadline, "{}", self.name),
                    Ok(watermarks) => break watermarks,
                    Err(error) => assert!(Instant::now() < deadline, "{}: {error}", self.name),
                }
            };
            *offsets = low..high;
            assignment.add_partition_offset(&self.name, partition, Offset::Offset(low)).unwrap();
        }
        consumer.assign(&assignment).unwrap();
        // Markers and aborted messages take offsets too, and only the consumer's position shows that it passed them.
        let is_done = || {
            let positions = consumer.position().unwrap();
            positions.elements().iter().all(|position| {
                let offsets = &wanted[position.partition() as usize];
                offsets.is_empty() || position.offset().to_raw() >= Some(offsets.end)
            })
        };
        let mut partitions = vec![Vec::new(); count];
        while !is_done() {
            assert!(Instant::now() < deadline, "gave up reading {wanted:?} of {}", self.name);
            let Some(message) = consumer.poll(Duration::from_millis(10)) else { continue };
            let message = message.unwrap();
            let partition = message.partition() as usize;
            if wanted[partition].contains(&message.offset()) {
                partitions[partition].push(convert(&message));
            }
        }
        partitions
    }
}

impl From<&BorrowedMessage<'_>> for Message {
    fn from(message: &BorrowedMessage<'_>) -> Self {
        let parse = |bytes: Option<&[u8]>| bytes.map_or(Value::Null, |bytes| serde_json::from_slice(bytes).unwrap());
        let headers = message.headers().into_iter().flat_map(Headers::iter);
        Self {
            key: parse(message.key()),
            value: parse(message.payload()),
            headers: headers.map(|header| (header.key.to_owned(), parse(header.value))).collect(),
        }
    }
}
