//! Rows that are larger than their topic accepts.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tidemill::ErrorKind;

use super::{Shop, assert_says, ids, row};
use crate::support::kafka::Topic;

const HANDLE: &str = "[sink.kafka-config.large-message-handle]\nlarge-message-handle-option";

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn an_oversized_row_is_named_and_nothing_passes_it_until_the_limit_is_raised() {
    let topic = Topic::fresh();
    topic.create(1, &[("max.message.bytes", "10000")]).await;
    let shop = Shop::open(topic.uri()).await.unwrap();
    // Together these are far above the limit too.
    let small = (0..1000).fold(shop.source.transaction(), |all, id| all.insert(&shop.orders, row(id, "small")));
    // It stops inside a transaction, and only the progress topic knows where.
    let position = small.insert(&shop.orders, row(1000, &"x".repeat(3_000_000))).commit().unwrap();
    shop.insert(&shop.orders, [1001], "small");

    let error = shop.failure().await;
    let size = format!("at {position} takes 3000");
    assert_says(&error, ErrorKind::Data, &["shop.orders", r#"{"id":1000}"#, &size, "max.message.bytes"]);
    assert_eq!(ids(&topic.read().await.concat()), Vec::from_iter(0..1000));
    assert!(shop.runtime.status("feed").unwrap().checkpoint < position);

    topic.set_limit(4_000_000).await;
    shop.runtime.resume("feed").await.unwrap();
    shop.caught_up().await.unwrap();
    assert_eq!(ids(&topic.read().await.concat()), Vec::from_iter(0..1002));
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn an_oversized_half_of_a_key_change_can_be_skipped() {
    let topic = Topic::fresh();
    let shop = Shop::open(topic.uri_with("partition-num=1&max-message-bytes=5000")).await.unwrap();
    let first = shop.source.transaction().insert(&shop.orders, row(1, "small"));
    first
        .update(&shop.orders, row(1, "small"), row(2, &"x".repeat(9000)))
        .insert(&shop.orders, row(3, "small"))
        .commit()
        .unwrap();
    shop.runtime.skip("feed", shop.failure().await.change().unwrap().version).await.unwrap();
    shop.caught_up().await.unwrap();
    let messages = topic.read().await.concat();
    assert_eq!((ids(&messages), &messages[1].value["op"]), (vec![1, 1, 3], &json!("delete")));
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn small_rows_still_arrive_once_when_the_limit_is_lowered_under_them() {
    let topic = Topic::fresh();
    let shop = Shop::open(topic.uri_with("partition-num=1")).await.unwrap();
    shop.insert(&shop.orders, [0], "x");
    shop.caught_up().await.unwrap();
    topic.set_limit(2_000).await;
    shop.insert(&shop.orders, 1..300, "x");
    shop.caught_up().await.unwrap();
    assert_eq!(ids(&topic.read().await.concat()), Vec::from_iter(0..300));
}

/// The values that a small row and then a large one become.
async fn values(settings: &str) -> [Value; 2] {
    let (_cluster, topic) = Topic::mock(1);
    let uri = topic.uri_with("protocol=canal-json&enable-tidb-extension=true&max-message-bytes=5000");
    let shop = Shop::open_with(uri, settings).await.unwrap();
    shop.insert(&shop.orders, [1], "small");
    shop.insert(&shop.orders, [2], &"x".repeat(5_000));
    shop.caught_up().await.unwrap();
    let values = topic.read().await.concat().into_iter().map(|message| message.value);
    values.filter(|value| value["type"] == "INSERT").collect::<Vec<_>>().try_into().unwrap()
}

#[tokio::test]
async fn handle_key_only_sends_the_key_of_an_oversized_row() {
    let [small, large] = values(&format!("{HANDLE} = 'handle-key-only'")).await;
    assert_eq!(small["data"], json!([{"id": "1", "note": "small"}]));
    assert_eq!(json!([large["data"], large["_tidb"]["onlyHandleKey"]]), json!([[{"id": "2"}], true]));
}

#[tokio::test]
async fn a_claim_check_names_the_file_that_holds_an_oversized_row() {
    for is_raw in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let storage = format!("claim-check-storage-uri = 'file://{}'", folder.path().display());
        let [_, large] =
            values(&format!("{HANDLE} = 'claim-check'\n{storage}\nclaim-check-raw-value = {is_raw}")).await;
        let path = large["_tidb"]["claimCheckLocation"].as_str().unwrap().strip_prefix("file://").unwrap();
        let mut whole: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        if !is_raw {
            whole = serde_json::from_slice(&BASE64_STANDARD.decode(whole["value"].as_str().unwrap()).unwrap()).unwrap();
        }
        assert_eq!(whole["data"], json!([{"id": "2", "note": "x".repeat(5_000)}]));
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}

#[tokio::test]
async fn a_missing_claim_check_folder_is_named_when_the_changefeed_is_created() {
    let ((_cluster, topic), folder) = (Topic::mock(1), tempfile::tempdir().unwrap());
    let storage = format!("claim-check-storage-uri = 'file://{}/gone'", folder.path().display());
    let error = Shop::open_with(topic.uri(), &format!("{HANDLE} = 'claim-check'\n{storage}")).await.err().unwrap();
    assert_says(&error, ErrorKind::Prerequisite, &["/gone"]);
}
