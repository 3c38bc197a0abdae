//! Kafka for tests: a topic of one's own, and everything that is in it.

use std::time::{Duration, Instant};

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use rdkafka::{ClientConfig, Message as _, Offset, TopicPartitionList};
use serde_json::Value;

use super::{PATIENCE, server_setting};

/// A topic, which need not exist yet.
#[derive(Clone, Debug)]
pub struct Topic {
    pub brokers: String,
    pub name: String,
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
        Self { brokers: server_setting("TIDEMILL_TEST_KAFKA"), name: format!("test-{:016x}", fastrand::u64(..)) }
    }

    /// A topic on a mock cluster of its own, whose one broker has the id 1. It needs no server.
    pub fn mock(partitions: i32) -> (MockCluster<'static, DefaultProducerContext>, Self) {
        let cluster = MockCluster::new(1).unwrap();
        let topic = Self { brokers: cluster.bootstrap_servers(), name: "changes".to_owned() };
        cluster.create_topic(&topic.name, partitions, 1).unwrap();
        (cluster, topic)
    }

    /// The sink URI, with no parameters.
    pub fn uri(&self) -> String {
        format!("kafka://{}/{}", self.brokers, self.name)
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

    /// Every message now in it: one list for each partition, in order. A missing topic has no partitions.
    pub async fn read(&self) -> Vec<Vec<Message>> {
        self.read_as(|message| message.into()).await
    }

    /// As [`read`](Self::read), in a form of the caller's own.
    pub async fn read_as<M: Clone + Send + 'static>(&self, convert: fn(&BorrowedMessage<'_>) -> M) -> Vec<Vec<M>> {
        let topic = self.clone();
        tokio::task::spawn_blocking(move || topic.read_blocking(convert)).await.unwrap()
    }

    fn read_blocking<M: Clone>(&self, convert: fn(&BorrowedMessage<'_>) -> M) -> Vec<Vec<M>> {
        let consumer: BaseConsumer = (self.config())
            .set("group.id", "unused")
            .set("enable.auto.commit", "false")
            .set("fetch.wait.max.ms", "10")
            .set("fetch.queue.backoff.ms", "10")
            .create()
            .unwrap();
        let deadline = Instant::now() + PATIENCE;
        let count = consumer.fetch_metadata(Some(&self.name), PATIENCE).unwrap().topics()[0].partitions().len();
        let (mut unread, mut assignment) = (vec![0..0; count], TopicPartitionList::new());
        for (partition, offsets) in (0..).zip(&mut unread) {
            // A new partition is listed before its leader serves it.
            let (low, high) = loop {
                match consumer.fetch_watermarks(&self.name, partition, PATIENCE) {
                    Ok(watermarks) => break watermarks,
                    Err(error) => assert!(Instant::now() < deadline, "{}: {error}", self.name),
                }
            };
            *offsets = low..high;
            assignment.add_partition_offset(&self.name, partition, Offset::Offset(low)).unwrap();
        }
        consumer.assign(&assignment).unwrap();
        let mut partitions = vec![Vec::new(); count];
        while unread.iter().any(|offsets| !offsets.is_empty()) {
            assert!(Instant::now() < deadline, "gave up reading {} with {unread:?} left", self.name);
            let Some(message) = consumer.poll(Duration::from_millis(100)) else { continue };
            let message = message.unwrap();
            let partition = message.partition() as usize;
            if unread[partition].contains(&message.offset()) {
                partitions[partition].push(convert(&message));
            }
            unread[partition].start = message.offset() + 1;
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
