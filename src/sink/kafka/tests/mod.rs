//! The sink without a runtime: on librdkafka's mock where a broker must fail, and on a real one for transactions.

mod faults;
mod settings;
mod transactions;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use rdkafka::{Message, Offset, TopicPartitionList};
use serde_json::Value;

use super::*;
use crate::change::{Epoch, NodeId, Span, SpanId, TableId, TableName};
use crate::codec::testing::{Feeder, context};
use crate::error::ErrorKind;

const LONG: Duration = Duration::from_secs(60);

/// A changefeed's topic.
#[derive(Clone)]
struct Target(SinkContext);

impl Target {
    /// On a mock cluster whose broker 1 leads everything.
    fn mock(partitions: i32, params: &str) -> (MockCluster<'static, DefaultProducerContext>, Self) {
        let mock = MockCluster::new(1).unwrap();
        let target = Self(context(&format!("kafka://{}/t?{params}", mock.bootstrap_servers())));
        mock.create_topic("t", partitions, 1).unwrap();
        mock.create_topic(&target.settings().progress_topic(), 1, 1).unwrap();
        (mock, target)
    }

    /// On the broker that `tests/run` started. The sink creates it.
    fn real(params: &str) -> Self {
        let brokers = std::env::var("TIDEMILL_TEST_KAFKA").expect("run the server tests through tests/run");
        Self(context(&format!("kafka://{brokers}/test-{:016x}?{params}", fastrand::u64(..))))
    }

    fn on(&self, node: Option<u32>) -> Self {
        Self(SinkContext { node: node.map(NodeId), ..self.0.clone() })
    }

    fn settings(&self) -> Settings {
        Settings::new(&self.0).unwrap()
    }

    fn sink(&self) -> Kafka {
        Kafka::new(self.settings())
    }

    async fn connect(&self) -> Kafka {
        let sink = self.sink();
        sink.connect().await.unwrap();
        sink
    }

    fn consumer(&self, isolation: &str) -> BaseConsumer {
        let mut config = self.settings().client_config();
        config.set("isolation.level", isolation).set("group.id", "g").set("enable.auto.commit", "false");
        config.set("fetch.wait.max.ms", "5").create().unwrap()
    }

    /// 0 if the topic does not exist.
    fn partitions(&self, topic: &str) -> i32 {
        let metadata = self.consumer("read_uncommitted").fetch_metadata(Some(topic), LONG).unwrap();
        metadata.topics()[0].partitions().len() as i32
    }

    /// The partition, key and value of every committed message. It waits for any transaction that is open.
    fn messages(&self) -> Vec<(i32, Vec<u8>, Value)> {
        let (topic, mut messages) = (self.0.uri.path(), Vec::new());
        let (uncommitted, consumer) = (self.consumer("read_uncommitted"), self.consumer("read_committed"));
        for partition in 0..self.partitions(topic) {
            let ((start, end), started) =
                (uncommitted.fetch_watermarks(topic, partition, LONG).unwrap(), Instant::now());
            let mut assignment = TopicPartitionList::new();
            assignment.add_partition_offset(topic, partition, Offset::Offset(start)).unwrap();
            consumer.assign(&assignment).unwrap();
            while end > 0 && consumer.position().unwrap().elements()[0].offset().to_raw() < Some(end) {
                assert!(started.elapsed() < LONG);
                let Some(message) = consumer.poll(Duration::from_millis(5)).map(Result::unwrap) else { continue };
                let value = serde_json::from_slice(message.payload().unwrap_or_default()).unwrap_or_default();
                messages.push((partition, message.key().unwrap_or_default().to_vec(), value));
            }
        }
        messages
    }

    fn ids(&self) -> Vec<i64> {
        self.messages().iter().map(|(.., value)| value["key"]["id"].as_i64().unwrap()).collect()
    }
}

fn lease(table: u64, takeover: Takeover) -> Lease {
    let span = Span::whole(SpanId(table), vec![(TableId(table), TableName::new("public", "orders"))]);
    Lease { span: Arc::new(span), epoch: Epoch(2), takeover }
}

/// Writes one transaction. Gives the error, if it is not acknowledged.
async fn write(sink: &Kafka, feeder: &mut Feeder, ids: impl IntoIterator<Item = i64>) -> Option<crate::Error> {
    match sink.write(feeder.batch(ids, "x")).await {
        Ok(()) => feeder.settle().await,
        Err(error) => Some(error),
    }
}
