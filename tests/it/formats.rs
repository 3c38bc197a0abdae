//! The protocols and typed rows, as a consumer and a host see the same change.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::json;
use tidemill::{Changefeed, Column, MemorySource, Runtime, Snapshot, Timestamp, Type, Value};
use tokio::time::timeout;

use crate::support::PATIENCE;
use crate::support::kafka::Topic;

fn now_micros() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros() as u64
}

#[tokio::test]
async fn one_change_reaches_a_host_and_every_protocol() {
    let source = MemorySource::new();
    let columns = [
        Column::key("id", Type::UInt64),
        Column::new("total", Type::Decimal { precision: Some(12), scale: Some(2) }),
        Column::new("at", Type::Timestamp { precision: 6 }),
        Column::new("tags", Type::Json),
    ];
    let table = source.create_table("shop", "orders", columns).unwrap();
    let runtime = Runtime::builder().source("memory", source.clone()).ephemeral().start().await.unwrap();
    let feed = |id| Changefeed::new(id, "memory://").snapshot(Snapshot::Never);
    let [(_first, plain), (_second, debezium), (_third, canal)] = [1, 1, 1].map(Topic::mock);
    let sinks = [
        ("json", plain.uri()),
        ("debezium", debezium.uri_with("protocol=debezium")),
        ("canal", canal.uri_with("protocol=canal-json")),
        ("blackhole", "blackhole://?protocol=debezium".to_owned()),
    ];
    for (id, uri) in &sinks {
        runtime.create(feed(*id).sink(uri)).await.unwrap();
    }
    let mut batches = runtime.subscribe(feed("host")).await.unwrap();

    let (started, at) = (now_micros(), Timestamp::from_unix_micros(1_500_000).unwrap());
    let row = [Value::UInt(u64::MAX), Value::Decimal("12345.67"), Value::Timestamp(at), Value::Json("[\n1]")];
    let position = source.transaction().insert(&table, row).commit().unwrap();
    for (id, _) in &sinks {
        assert_eq!(timeout(PATIENCE, runtime.caught_up(id)).await.unwrap().unwrap(), position);
    }

    let batch = timeout(PATIENCE, batches.next()).await.unwrap().unwrap().unwrap();
    let change = batch.changes().next().unwrap();
    let after = json!({"id": u64::MAX, "total": "12345.67", "at": "1970-01-01T00:00:01.5", "tags": [1]});
    assert_eq!(change.after_as::<serde_json::Value>().unwrap(), after);

    let message = plain.read().await.concat().remove(0).value;
    assert_eq!((&message["after"], &message["version"]), (&after, &json!(change.version().to_string())));

    let message = debezium.read().await.concat().remove(0).value;
    assert_eq!(message["after"], json!({"id": u64::MAX, "total": "EtaH", "at": 1_500_000, "tags": "[\n1]"}));
    assert_eq!(message["source"]["name"], "debezium");
    assert!((started..=now_micros()).contains(&message["ts_us"].as_u64().unwrap()), "{message}");

    let message = canal.read().await.concat().remove(0).value;
    let at = "1970-01-01 00:00:01.500000";
    assert_eq!(message["data"], json!([{"id": u64::MAX.to_string(), "total": "12345.67", "at": at, "tags": "[\n1]"}]));
    assert!((started / 1000..=now_micros() / 1000).contains(&message["ts"].as_u64().unwrap()), "{message}");
}
