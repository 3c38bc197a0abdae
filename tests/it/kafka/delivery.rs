//! What arrives, how often, and what the sink keeps on the broker for that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use serde_json::json;
use tidemill::{ErrorKind, Stage};
use tokio::time::timeout;

use super::{Shop, assert_says, ids, row};
use crate::support::kafka::{Message, Topic};
use crate::support::{PATIENCE, eventually};

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn each_key_keeps_its_partition_and_its_order_and_tables_do_not_collide() {
    let topic = Topic::fresh();
    let shop = Shop::open(topic.uri()).await.unwrap();
    for table in [&shop.orders, &shop.items] {
        shop.insert(table, 0..50, "0");
    }
    for (note, table) in (1..40).flat_map(|round| [&shop.orders, &shop.items].map(|table| (round.to_string(), table))) {
        let updates = (0..50).fold(shop.source.transaction(), |all, id| all.update(table, row(id, ""), row(id, &note)));
        updates.commit().unwrap();
    }
    shop.caught_up().await.unwrap();

    let mut histories = BTreeMap::<_, Vec<_>>::new();
    let partitions = topic.read().await;
    assert!(partitions.len() == 3 && partitions.iter().all(|messages| !messages.is_empty()));
    for (partition, messages) in partitions.iter().enumerate() {
        for Message { key, value, .. } in messages {
            assert_eq!(*key, json!({"id": value["key"]["id"], "__schema": "shop", "__table": value["table"]}));
            let round: u32 = value["after"]["note"].as_str().unwrap().parse().unwrap();
            histories.entry((key.to_string(), partition)).or_default().push(round);
        }
    }
    assert_eq!(histories.into_values().collect::<Vec<_>>(), vec![Vec::from_iter(0..40); 100]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_compacted_topic_that_refuses_a_keyless_message_fails_the_changefeed() {
    let topic = Topic::fresh();
    topic.create(1, &[("cleanup.policy", "compact")]).await;
    let shop = Shop::open(topic.uri_with("protocol=canal-json")).await.unwrap();
    shop.insert(&shop.orders, [1], "x");
    let error = shop.failure().await;
    assert!(error.kind() == ErrorKind::Data && error.remedy().contains("cleanup.policy"), "{error:?}");
}

#[tokio::test]
async fn the_checkpoint_waits_for_delivery_reports() {
    let (cluster, topic) = Topic::mock(1);
    let shop = Shop::open(topic.uri()).await.unwrap();
    shop.insert(&shop.orders, [0], "x");
    let delivered = shop.caught_up().await.unwrap();

    cluster.broker_down(1).unwrap();
    let held = shop.insert(&shop.orders, 1..100, "x");
    let status = eventually("the status blames the sink", async || {
        let status = shop.runtime.status("feed")?;
        (status.blocked_by.as_ref()?.stage == Stage::Sink).then_some(status)
    })
    .await;
    assert_eq!(status.checkpoint, delivered);

    cluster.broker_up(1).unwrap();
    assert_eq!(shop.caught_up().await.unwrap(), held);
    assert_eq!(ids(&topic.read().await.concat()), Vec::from_iter(0..100));
}

#[tokio::test]
async fn a_dead_producer_is_replaced_without_reading_the_source_again() {
    let (cluster, topic) = Topic::mock(1);
    let shop = Shop::open(topic.uri()).await.unwrap();
    shop.insert(&shop.orders, [0], "x");
    shop.caught_up().await.unwrap();

    cluster.request_errors(RDKafkaApiKey::Produce, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_OUT_OF_ORDER_SEQUENCE_NUMBER]);
    shop.insert(&shop.orders, 1..100, "x");
    shop.caught_up().await.unwrap();
    let ids = ids(&topic.read().await.concat());
    assert!(ids.ends_with(&Vec::from_iter(1..100)), "{ids:?}");
    assert_eq!((BTreeSet::from_iter(ids).len(), shop.source.streams_opened()), (100, 1));
}

#[tokio::test]
async fn an_unreachable_broker_is_named_when_the_changefeed_is_created() {
    let (cluster, topic) = Topic::mock(1);
    cluster.broker_down(1).unwrap();
    let error = timeout(PATIENCE, Shop::open(topic.uri_with("dial-timeout=1s"))).await.unwrap().err().unwrap();
    assert!(error.kind() == ErrorKind::Unavailable && error.cause().contains(&topic.brokers), "{error:?}");
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn every_compression_can_be_read_back() {
    for compression in ["none", "gzip", "snappy", "lz4", "zstd"] {
        let topic = Topic::fresh();
        let shop = Shop::open(topic.uri_with(&format!("partition-num=1&compression={compression}"))).await.unwrap();
        shop.insert(&shop.orders, 0..100, "x");
        shop.caught_up().await.unwrap();
        assert_eq!(ids(&topic.read().await.concat()), Vec::from_iter(0..100));
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_topic_that_cannot_be_had_is_named_when_the_changefeed_is_created() {
    let topic = Topic::fresh();
    for (params, words) in [("auto-create-topic=false", &*topic.name), ("replication-factor=3", "replication-factor")] {
        let started = Instant::now();
        let error = Shop::open(topic.uri_with(params)).await.err().unwrap();
        assert_says(&error, ErrorKind::Prerequisite, &[words]);
        assert!(started.elapsed().as_secs() < 10 && topic.read().await.is_empty());
    }
}

#[tokio::test]
async fn a_changefeed_resumes_with_other_tuning_but_not_with_another_protocol() {
    let (_cluster, topic) = Topic::mock(1);
    let shop = Shop::open(topic.uri()).await.unwrap();
    shop.runtime.pause("feed").await.unwrap();
    let error = shop.create(topic.uri(), "sink.protocol = 'debezium'").await.unwrap_err();
    assert_says(&error, ErrorKind::Config, &["protocol=json", "protocol=debezium"]);
    shop.create(topic.uri_with("compression=lz4&protocol=json"), "sink.protocol = 'debezium'").await.unwrap();
}
