//! The `kafka://` sink behind the runtime: on a real broker, and on librdkafka's mock where a broker must fail.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rdkafka::admin::{AdminOptions, AlterConfig, ResourceSpecifier};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use serde_json::json;
use tidemill::{
    Changefeed, Column, Error, ErrorKind, MemorySource, Op, Position, Result, Runtime, Snapshot, Stage, Table, Type,
    Value,
};
use tokio::time::timeout;

use crate::support::kafka::{Message, Topic};
use crate::support::{PATIENCE, eventually};

/// Two tables `(id, note)` with the same keys, and a runtime on them.
struct Shop {
    source: MemorySource,
    orders: Arc<Table>,
    items: Arc<Table>,
    runtime: Runtime,
}

fn row(id: i64, note: &str) -> [Value<'_>; 2] {
    [Value::Int(id), Value::Text(note)]
}

impl Shop {
    async fn open(sink: String) -> Result<Self> {
        let source = MemorySource::new();
        let columns = [Column::key("id", Type::Int64), Column::new("note", Type::Text)];
        let [orders, items] =
            ["orders", "items"].map(|name| source.create_table("shop", name, columns.clone()).unwrap());
        let runtime = Runtime::builder().source("memory", source.clone()).ephemeral().start().await?;
        runtime.create(Changefeed::new("feed", "memory://").sink(sink).snapshot(Snapshot::Never)).await?;
        Ok(Self { source, orders, items, runtime })
    }

    fn insert(&self, table: &Arc<Table>, ids: impl IntoIterator<Item = i64>, note: &str) -> Position {
        ids.into_iter().fold(self.source.transaction(), |all, id| all.insert(table, row(id, note))).commit().unwrap()
    }

    async fn caught_up(&self) -> Result<Position> {
        timeout(PATIENCE, self.runtime.caught_up("feed")).await.expect("the changefeed is stuck")
    }

    async fn failure(&self) -> Error {
        timeout(PATIENCE, self.runtime.ended("feed")).await.expect("the changefeed did not fail").unwrap_err()
    }
}

fn ids(messages: &[Message]) -> Vec<i64> {
    messages.iter().map(|message| message.key["id"].as_i64().unwrap()).collect()
}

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
async fn a_truncate_is_on_every_partition_between_the_old_rows_and_the_new() {
    let topic = Topic::fresh();
    topic.create(5, &[("cleanup.policy", "compact")]).await;
    let shop = Shop::open(topic.uri()).await.unwrap();
    shop.insert(&shop.orders, 0..50, "old");
    shop.source.transaction().truncate(&shop.orders).commit().unwrap();
    shop.insert(&shop.orders, 0..50, "new");
    shop.caught_up().await.unwrap();

    let phases = |messages: &Vec<Message>| {
        let phase = |message: &Message| json!([message.value["op"], message.value["after"]["note"]]);
        let mut phases: Vec<_> = messages.iter().map(phase).collect();
        phases.dedup();
        json!(phases)
    };
    let expected = json!([["insert", "old"], ["truncate", null], ["insert", "new"]]);
    assert_eq!(topic.read().await.iter().map(phases).collect::<Vec<_>>(), vec![expected; 5]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn debezium_gets_a_topic_per_table_and_a_tombstone_within_a_key_change() {
    let prefix = Topic::fresh();
    let uri = format!("{}.{{schema}}.{{table}}?protocol=debezium&partition-num=1", prefix.uri());
    let shop = Shop::open(uri).await.unwrap();
    shop.insert(&shop.items, [9], "x");
    shop.insert(&shop.orders, [1], "x");
    let moved = shop.source.transaction().update(&shop.orders, row(1, "x"), row(2, "x"));
    moved.truncate(&shop.orders).commit().unwrap();
    shop.caught_up().await.unwrap();

    let topic = |table| Topic { name: format!("{}.shop.{table}", prefix.name), ..prefix.clone() };
    let [orders] = topic("orders").read().await.try_into().unwrap();
    let summary = |it: &Message| json!([it.key, it.value.get("op").unwrap_or(&it.value), it.headers]);
    let expected = json!([
        [{"id": 1}, "c", []],
        [{"id": 1}, "d", [["__debezium.newkey", {"id": 2}]]],
        [{"id": 1}, null, []],
        [{"id": 2}, "c", [["__debezium.oldkey", {"id": 1}]]],
        [null, "t", []],
    ]);
    assert_eq!(orders.iter().map(summary).collect::<serde_json::Value>(), expected);
    assert_eq!(ids(&topic("items").read().await.concat()), [9]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_compacted_topic_that_refuses_a_keyless_message_fails_the_changefeed() {
    let topic = Topic::fresh();
    topic.create(1, &[("cleanup.policy", "compact")]).await;
    let shop = Shop::open(topic.uri() + "?protocol=debezium").await.unwrap();
    shop.source.transaction().truncate(&shop.orders).commit().unwrap();
    let error = shop.failure().await;
    assert!(error.kind() == ErrorKind::Data && error.remedy().contains("cleanup.policy"), "{error:?}");
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn an_oversized_row_is_named_and_nothing_passes_it_until_the_limit_is_raised() {
    let topic = Topic::fresh();
    topic.create(1, &[("max.message.bytes", "10000")]).await;
    let shop = Shop::open(topic.uri()).await.unwrap();
    // Together these are far above the limit too.
    shop.insert(&shop.orders, 0..1000, "small");
    let position = shop.insert(&shop.orders, [1000], &"x".repeat(3_000_000));
    shop.insert(&shop.orders, [1001], "small");

    let error = shop.failure().await;
    assert_eq!(error.kind(), ErrorKind::Data);
    for words in ["shop.orders", r#"{"id":1000,"#, &format!("at {position} takes 3000"), "max.message.bytes"] {
        assert!(error.to_string().contains(words), "{error}");
    }
    assert_eq!(ids(&topic.read().await.concat()), Vec::from_iter(0..1000));
    assert!(shop.runtime.status("feed").unwrap().checkpoint < position);

    let resource = ResourceSpecifier::Topic(&topic.name);
    let (admin, options) = (topic.admin(), AdminOptions::new());
    let raised = AlterConfig::new(resource).set("max.message.bytes", "4000000");
    admin.alter_configs([&raised], &options).await.unwrap().remove(0).unwrap();
    eventually("the broker has the new limit", async || {
        let config = admin.describe_configs([&resource], &options).await.unwrap().remove(0).unwrap();
        (config.get("max.message.bytes")?.value.as_deref() == Some("4000000")).then_some(())
    })
    .await;
    shop.runtime.resume("feed").await.unwrap();
    shop.caught_up().await.unwrap();
    assert!(ids(&topic.read().await.concat()).ends_with(&[1000, 1001]));
}

#[tokio::test]
async fn a_table_without_a_key_stays_on_one_partition() {
    let (_cluster, topic) = Topic::mock(4);
    let shop = Shop::open(topic.uri()).await.unwrap();
    let columns = [Column::new("id", Type::Int64), Column::new("note", Type::Text)];
    let keyless = Arc::new(Table::new(shop.orders.id, shop.orders.name.clone(), columns));
    let insert = |id| Some(row(id, "x").into_iter().collect());
    (0..30)
        .fold(shop.source.transaction(), |all, id| all.change(Op::Insert, &keyless, None, insert(id)))
        .commit()
        .unwrap();
    shop.caught_up().await.unwrap();

    let messages = topic.read().await.into_iter().find(|messages| !messages.is_empty()).unwrap();
    let seen: Vec<_> = messages.iter().map(|message| json!([message.key, message.value["after"]["id"]])).collect();
    assert_eq!(seen, (0..30).map(|id| json!([null, id])).collect::<Vec<_>>());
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
    let error = timeout(PATIENCE, Shop::open(topic.uri())).await.unwrap().err().unwrap();
    assert!(error.kind() == ErrorKind::Unavailable && error.cause().contains(&topic.brokers), "{error:?}");
}
