//! Topics and partitions.

use std::sync::Arc;

use rdkafka::admin::{AdminOptions, NewPartitions};
use serde_json::json;
use tidemill::{Column, ErrorKind, Op, Table, Type, Value};

use super::{Shop, assert_says, ids, row};
use crate::support::eventually;
use crate::support::kafka::{Message, Topic};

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

    let topic = |table| prefix.sibling(format!("{}.shop.{table}", prefix.name));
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
#[ignore = "needs servers: tests/run"]
async fn keys_keep_their_partition_when_the_topic_gains_more() {
    let topic = Topic::fresh();
    let shop = Shop::open(topic.uri()).await.unwrap();
    shop.insert(&shop.orders, 0..50, "first");
    shop.caught_up().await.unwrap();
    shop.runtime.pause("feed").await.unwrap();
    let mut expected: Vec<_> = topic.read().await.iter().map(|messages| ids(messages).repeat(2)).collect();
    expected.resize(7, Vec::new());

    let more = NewPartitions::new(&topic.name, 7);
    topic.admin().create_partitions([&more], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    eventually("the broker has them", async || (topic.read().await.len() == 7).then_some(())).await;
    shop.runtime.resume("feed").await.unwrap();
    shop.insert(&shop.orders, 0..50, "second");
    shop.caught_up().await.unwrap();
    assert_eq!(topic.read().await.iter().map(|messages| ids(messages)).collect::<Vec<_>>(), expected);

    shop.runtime.pause("feed").await.unwrap();
    shop.create(topic.uri_with("partition-num=7"), "").await.unwrap();
    shop.insert(&shop.orders, 0..50, "third");
    shop.caught_up().await.unwrap();
    assert!(topic.read().await.iter().all(|messages| !messages.is_empty()));
}

/// The partition of each message, by `id`.
async fn partitions(topic: &Topic) -> Vec<usize> {
    let id = |it: &Message| it.key["id"].as_i64().or_else(|| it.value["data"][0]["id"].as_str()?.parse().ok());
    let messages = topic.read().await.into_iter().enumerate();
    let mut found: Vec<_> = messages.flat_map(|(at, all)| all.into_iter().map(move |it| (id(&it), at))).collect();
    found.sort_unstable();
    found.into_iter().map(|(_, partition)| partition).collect()
}

#[tokio::test]
async fn partition_rules_hash_as_ticdc_does() {
    // From zlib: crc32(b"shoporders"), then that ^ crc32(b"id1") and ^ crc32(b"notea"), and so on, modulo 7.
    for (params, rule, expected) in [
        ("", "partition = 'default'", [5, 5, 5, 5]),
        ("protocol=canal-json", "", [5, 5, 5, 5]),
        ("", "partition = 'index-value'", [6, 6, 3, 0]),
        ("protocol=canal-json", "partition = 'columns'\ncolumns = ['NOTE']", [1, 0, 2, 5]),
    ] {
        let (_cluster, topic) = Topic::mock(7);
        let settings = format!("[[sink.dispatchers]]\nmatcher = ['shop.*']\n{rule}");
        let shop = Shop::open_with(topic.uri_with(params), &settings).await.unwrap();
        let rows = [row(1, "a"), row(2, "b"), row(3, "c"), [Value::Int(4), Value::Null]];
        rows.into_iter().fold(shop.source.transaction(), |all, row| all.insert(&shop.orders, row)).commit().unwrap();
        shop.caught_up().await.unwrap();
        assert_eq!(partitions(&topic).await, expected, "{settings}");
    }
}

#[tokio::test]
async fn the_first_matching_dispatcher_chooses_topic_and_partition() {
    let (cluster, default) = Topic::mock(1);
    cluster.create_topic("shop_items", 7, 1).unwrap();
    let settings = "[[sink.dispatchers]]\nmatcher = ['*.*', '!shop.orders']\ntopic = '{schema}_{table}'\n\
                    partition = 'ts'\n[[sink.dispatchers]]\nmatcher = ['shop.items']\ntopic = 'unused'";
    let shop = Shop::open_with(default.uri(), settings).await.unwrap();
    let positions = [1, 2, 3].map(|id| shop.insert(&shop.items, [id], "x").offset() as usize % 7);
    shop.insert(&shop.orders, [9], "x");
    shop.caught_up().await.unwrap();
    assert_eq!(partitions(&default.sibling("shop_items")).await, positions);
    assert_eq!(ids(&default.read().await.concat()), [9]);
}

#[tokio::test]
async fn a_row_that_cannot_be_partitioned_fails_the_changefeed() {
    for (column, kind, words) in
        [("nite", ErrorKind::Config, "did you mean \"note\""), ("note", ErrorKind::Data, "REPLICA IDENTITY FULL")]
    {
        let (_cluster, topic) = Topic::mock(7);
        let rule = format!("{{ matcher = ['*.*'], partition = 'columns', columns = ['{column}'] }}");
        let shop = Shop::open_with(topic.uri(), &format!("sink.dispatchers = [{rule}]")).await.unwrap();
        shop.source.transaction().delete(&shop.orders, [Value::Int(1), Value::Absent]).commit().unwrap();
        assert_says(&shop.failure().await, kind, &["shop.orders", words]);
    }
}
