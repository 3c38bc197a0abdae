//! Faults, on librdkafka's mock cluster.

use std::time::Instant;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr as Wire};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use super::*;
use crate::codec::testing::{Feeder, context};

const PATIENCE: Duration = Duration::from_secs(60);

struct Cluster(MockCluster<'static, DefaultProducerContext>, i32);

impl Cluster {
    fn new(partitions: i32) -> Self {
        let mock = MockCluster::new(2).unwrap();
        mock.create_topic("t", partitions, 1).unwrap();
        (0..partitions).for_each(|partition| mock.partition_leader("t", partition, Some(1)).unwrap());
        Self(mock, partitions)
    }

    fn settings(&self, query: &str) -> Settings {
        Settings::new(&context(&format!("kafka://{}/t{query}", self.0.bootstrap_servers()))).unwrap()
    }

    async fn connect(&self) -> Kafka {
        let sink = Kafka::new(self.settings(""));
        sink.connect().await.unwrap();
        sink
    }

    fn config(&self) -> ClientConfig {
        self.settings("").client_config()
    }

    /// The partition and the key of every message.
    fn keys(&self) -> Vec<(i32, Vec<u8>)> {
        let consumer: BaseConsumer = self.config().set("group.id", "g").set("fetch.wait.max.ms", "5").create().unwrap();
        let (mut assignment, mut count) = (TopicPartitionList::new(), 0);
        for partition in 0..self.1 {
            assignment.add_partition_offset("t", partition, Offset::Offset(0)).unwrap();
            count += consumer.fetch_watermarks("t", partition, PATIENCE).unwrap().1;
        }
        consumer.assign(&assignment).unwrap();
        let messages = (0..count).map(|_| consumer.poll(PATIENCE).unwrap().unwrap());
        messages.map(|message| (message.partition(), message.key().unwrap().to_vec())).collect()
    }

    fn ids(&self) -> Vec<i64> {
        let id = |key: &[u8]| serde_json::from_slice::<serde_json::Value>(key).unwrap()["id"].as_i64().unwrap();
        self.keys().iter().map(|(_, key)| id(key)).collect()
    }
}

#[test]
fn a_wrong_uri_is_refused_with_its_fix() {
    for (uri, words) in [
        ("kafka:///t", "broker"),
        ("kafka://a%2Cb/t", "broker"),
        ("kafka://h", "no topic"),
        ("kafka://h/a/b", "not a Kafka topic"),
        ("kafka://h/{tabel}", "{table}"),
        ("kafka://u:hunter2@h/t", "password"),
        ("kafka://h/t?partition-num=0", "from 1"),
        ("kafka://h/t?partition_num=2", "did you mean \"partition-num\""),
        ("kafka://h/t?protocol=avro", "json"),
        ("kafka://h/t?delivery=exactly-once", "use delivery=at-least-once"),
    ] {
        let error = sink(&context(uri)).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(words) && !error.to_string().contains("hunter2"), "{error}");
    }
    let settings = Settings::new(&context("kafka://a,[::1]:7/t?delivery=at-least-once")).unwrap();
    assert_eq!(settings.brokers, "a:9092,[::1]:7");
}

#[test]
fn keys_go_where_the_java_compatible_partitioner_puts_them() {
    let cluster = Cluster::new(7);
    let producer: BaseProducer = cluster.config().set("partitioner", "murmur2").create().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for length in 1..200 {
        let key: Vec<_> = (0..length).map(|_| random.u8(..)).collect();
        producer.send(BaseRecord::to("t").key(&key).payload("")).unwrap();
    }
    producer.flush(PATIENCE).unwrap();
    let keys = cluster.keys();
    assert_eq!(keys.len(), 199);
    assert!(keys.iter().all(|(partition, key)| routing::partition(key, 7) == *partition));
}

#[tokio::test]
async fn retries_neither_reorder_nor_repeat() {
    let (cluster, mut feeder) = (Cluster::new(1), Feeder::new());
    let sink = cluster.connect().await;
    for round in 0..3 {
        for start in (round * 1000..).step_by(100).take(10) {
            sink.write(feeder.batch(start..start + 100, "x")).await.unwrap();
        }
        assert_eq!(feeder.settle().await, None);
        cluster.0.request_errors(RDKafkaApiKey::Produce, &[Wire::RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS; 2]);
    }
    assert_eq!(cluster.ids(), Vec::from_iter(0..3000));
}

#[tokio::test]
async fn a_refused_message_fails_its_batch_and_all_later_ones() {
    for (refusal, kind, words) in [
        (Wire::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED, ErrorKind::Denied, "topic t"),
        (Wire::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE, ErrorKind::Data, r#"public.orders with key {"id":2,"#),
        (Wire::RD_KAFKA_RESP_ERR_OUT_OF_ORDER_SEQUENCE_NUMBER, ErrorKind::Unavailable, "OutOfOrder"),
    ] {
        let (cluster, mut feeder) = (Cluster::new(1), Feeder::new());
        let sink = cluster.connect().await;
        sink.write(feeder.batch([1], "x")).await.unwrap();
        assert_eq!(feeder.settle().await, None);

        cluster.0.request_errors(RDKafkaApiKey::Produce, &[refusal]);
        sink.write(feeder.batch([2], "x")).await.unwrap();
        let error = feeder.settle().await.unwrap();
        assert_eq!((error.kind(), feeder.acked), (kind, 1), "{error}");
        assert!(error.cause().contains(words), "{error}");

        let mut other_span = Feeder::new();
        sink.write(other_span.batch([3], "x")).await.unwrap();
        assert_eq!(other_span.settle().await, Some(error));
        assert_eq!(cluster.ids(), [1]);
    }
}

#[tokio::test]
async fn a_stall_fails_every_batch_even_with_the_queue_full() {
    let (cluster, mut feeder) = (Cluster::new(1), Feeder::new());
    let sink = Kafka::new(Settings { stall_timeout: Duration::from_millis(300), ..cluster.settings("") });
    sink.connect().await.unwrap();
    cluster.0.broker_down(1).unwrap();
    sink.write(feeder.batch(0..40, &"x".repeat(500_000))).await.unwrap();
    let error = feeder.settle().await.unwrap();
    assert_eq!((error.kind(), feeder.acked), (ErrorKind::Unavailable, 0));
    assert!(error.cause().contains("did not confirm"), "{error}");
}

#[tokio::test]
async fn healthy_partitions_do_not_hide_a_stuck_one() {
    let (cluster, mut stuck, mut healthy) = (Cluster::new(2), Feeder::new(), Feeder::new());
    cluster.0.partition_leader("t", 1, Some(2)).unwrap();
    let sink = Kafka::new(Settings { stall_timeout: Duration::from_secs(2), ..cluster.settings("") });
    sink.connect().await.unwrap();
    cluster.0.broker_down(2).unwrap();
    let key = |id| format!(r#"{{"id":{id},"__schema":"public","__table":"orders"}}"#);
    let id_on = |partition| (0..).find(|id| routing::partition(key(*id).as_bytes(), 2) == partition);
    sink.write(stuck.batch(id_on(1), "x")).await.unwrap();
    let started = Instant::now();
    while healthy.settle().await.is_none() {
        assert!(started.elapsed() < Duration::from_secs(20));
        sink.write(healthy.batch(id_on(0), "x")).await.unwrap();
    }
    assert!(healthy.acked > 0);
    assert_eq!(stuck.settle().await.unwrap().kind(), ErrorKind::Unavailable);
}

#[tokio::test]
async fn closing_withdraws_what_is_not_yet_sent() {
    let (cluster, mut feeder) = (Cluster::new(1), Feeder::new());
    let sink = cluster.connect().await;
    cluster.0.broker_down(1).unwrap();
    sink.write(feeder.batch(0..10, "x")).await.unwrap();
    let started = Instant::now();
    sink.close().await;
    assert!(started.elapsed() < CLOSE_TIMEOUT);
    assert_eq!((feeder.settle().await, feeder.acked), (None, 0));

    cluster.0.broker_up(1).unwrap();
    let (successor, mut feeder) = (cluster.connect().await, Feeder::new());
    successor.write(feeder.batch([10], "x")).await.unwrap();
    assert_eq!((feeder.settle().await, cluster.ids()), (None, vec![10]));
}

#[tokio::test]
async fn a_superseded_batch_is_not_sent() {
    let (cluster, mut old, mut new) = (Cluster::new(1), Feeder::new(), Feeder::new());
    let sink = cluster.connect().await;
    let superseded = old.batch([1], "x");
    drop(old);
    sink.write(superseded).await.unwrap();
    sink.write(new.batch([2], "x")).await.unwrap();
    assert_eq!((new.settle().await, cluster.ids()), (None, vec![2]));
}

#[tokio::test]
async fn connecting_names_what_is_wrong() {
    let cluster = Cluster::new(2);
    let error = Kafka::new(cluster.settings("?partition-num=3")).connect().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Config && error.cause().contains("has 2 partitions"), "{error}");

    cluster.0.topic_error("t", Wire::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED).unwrap();
    assert_eq!(Kafka::new(cluster.settings("")).connect().await.unwrap_err().kind(), ErrorKind::Denied);

    (1..=2).for_each(|broker| cluster.0.broker_down(broker).unwrap());
    let sink = Kafka::new(Settings { lookup_timeout: Duration::from_millis(300), ..cluster.settings("") });
    let error = sink.connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.cause().contains(&cluster.0.bootstrap_servers()), "{error}");
}
