//! The routes, on the `memory` source.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tidemill::api::MAX_BODY_BYTES;
use tidemill::{Changefeed, Column, MemorySource, Runtime, Type};

use super::{Mounted, column};
use crate::support::eventually;
use crate::support::memory::{Recorder, Tables};

struct World {
    tables: Tables,
    sink: Recorder,
    runtime: Runtime,
    api: Mounted,
    folder: tempfile::TempDir,
}

fn order(id: &str) -> Value {
    json!({"changefeed_id": id, "source_uri": "memory://app:hunter2@", "sink_uri": "record://", "snapshot": "never"})
}

fn with(mut order: Value, key: &str, value: Value) -> Value {
    order[key] = value;
    order
}

impl World {
    async fn new(tables: usize) -> Self {
        let (tables, sink) = (Tables::new(MemorySource::new(), tables), Recorder::default());
        let folder = tempfile::tempdir().unwrap();
        let runtime = sink.register(tables.builder(), "record").0.data_dir(folder.path()).start().await.unwrap();
        Self { tables, sink, api: Mounted::on(&runtime), runtime, folder }
    }
}

#[tokio::test]
async fn a_script_for_ticdc_carries_over() {
    let World { mut tables, sink, api, folder: _folder, .. } = World::new(2).await;
    assert_eq!((api.get("health").await, &api.get("status").await["pid"]), (json!({}), &json!(std::process::id())));
    let config = json!({
        "case_sensitive": true, "mounter": {"worker_num": 16}, "sync_point_interval": 600_000_000_000_u64, "consistent": null,
        "filter": {"rules": ["app.t0"], "ignore_txn_start_ts": null},
        "sink": {"protocol": "", "retry_limit": 90_000_000_000_u64},
    });
    let created =
        with(with(with(order("a"), "replica_config", config), "start_ts", json!(0)), "keyspace", json!("default"));
    let detail = api.call("POST changefeeds?keyspace=default", created).await.ok();
    let kept =
        json!({"case_sensitive": true, "filter": {"rules": ["app.t0"]}, "sink": {"retry_limit": 90_000_000_000_u64}});
    assert_eq!(
        json!([detail["state"], detail["source_uri"], detail["config"]]),
        json!(["normal", "memory://app:***@", kept])
    );
    assert_eq!(detail["warnings"][0], "mounter only makes sense on TiKV, and is ignored");

    let position = tables.write([0], 1).to_string();
    eventually("it is synced", async || (api.get("changefeeds/a/synced").await["synced"] == true).then_some(())).await;
    assert_eq!(column(&api.get("changefeeds").await, "checkpoint_tso"), json!([position]));
    assert_eq!(api.send("POST changefeeds/a/pause", &[], "").await.ok(), json!({}));
    assert_eq!(column(&api.get("changefeeds?state=normal").await, "id"), json!([]));
    tables.write([0], 1);
    assert_eq!(api.get("changefeeds/a/synced").await["synced"], false);

    let config = with(detail["config"].clone(), "filter", json!({"rules": ["app.*"]}));
    let update = json!({"source_uri": detail["source_uri"], "replica_config": config});
    let detail = api.call("PUT changefeeds/a", update).await.ok();
    assert_eq!(
        json!([detail["state"], detail["table_count"], detail["blocked_by"]["stage"]]),
        json!(["stopped", 2, "stopped"])
    );
    api.call("POST changefeeds/a/resume", json!({"overwrite_checkpoint_ts": 0})).await.ok();
    tables.write([0, 1], 1);
    eventually("it is synced", async || (api.get("changefeeds/a/synced").await["synced"] == true).then_some(())).await;
    assert_eq!(
        (tables.assert_delivered(&sink.rows()), &api.get("changefeeds/a/status").await["state"]),
        (0, &json!("normal"))
    );

    let captures = api.get("captures").await;
    assert_eq!([column(&captures, "id"), column(&captures, "is_owner")], [json!(["n1", "n2"]), json!([true, false])]);
    eventually("n1 is drained", async || {
        let reply = api.call("PUT /api/v1/captures/drain", json!({"capture_id": "n1"})).await;
        assert_eq!(reply.status, 202);
        (reply.json()["current_table_count"] == 0).then_some(())
    })
    .await;
    api.call("PUT changefeeds/a", json!({"target_ts": tables.write([0], 1).to_string()})).await.ok();
    eventually("it has finished", async || (api.get("changefeeds/a").await["state"] == "finished").then_some(())).await;
    assert_eq!(api.get("changefeeds/a/synced").await["synced"], false);
    api.send("DELETE changefeeds/a", &[], "").await.ok();
    api.send("GET changefeeds/a", &[], "").await.assert_refused(400, "ChangeFeedNotExists", "\"a\"");
    assert!(!api.metrics().await.contains("tidemill_recoveries_total"));
}

#[tokio::test]
async fn bad_input_is_refused_and_changes_nothing() {
    let World { api, runtime, mut tables, folder: _folder, .. } = World::new(2).await;
    tables.write([0], 1);
    api.call("POST changefeeds", order("a")).await.ok();
    let (before, secret) = (runtime.describe("a"), "postgres://app:hunter2 \"x@db/shop");
    let bodies = [
        (with(order("b"), "sink_url", json!("x")), "unknown field `sink_url`"),
        (with(order("b"), "source_uri", Value::Null), "source_uri is missing"),
        (with(order("b"), "sink_uri", json!("kafak://x")), "kafka"),
        (with(order("b"), "start_ts", json!(447_000_000_000_000_000_u64)), "only makes sense on TiKV"),
        (with(order("b"), "catch_up_rate", json!(secret)), "catch_up_rate: invalid type"),
        (with(order("b"), "tables", json!([secret])), "schema.table"),
        (with(order("b"), "replica_config", json!({"filter": {"rulez": []}})), "did you mean \"filter.rules\""),
        (with(order("b"), "replica_config", json!({"filter": {"rules": "app.*"}})), "filter.rules: invalid type"),
        (with(order("b"), "replica_config", json!({"bdr_mode": true})), "only makes sense on TiKV"),
        (with(order("b"), "config_toml", json!("\n[sink")), "line 2"),
        (order(secret), "is not a changefeed id"),
        (json!([order("b")]), "not a JSON object"),
    ];
    for (body, words) in bodies {
        api.call("POST changefeeds", body).await.assert_refused(400, "APIInvalidParam", words);
    }
    let others = [
        ("POST changefeeds", "{\"changefeed_id\": ", "not JSON"),
        ("POST changefeeds", &"[".repeat(100_000), "not JSON"),
        ("PUT changefeeds/a", r#"{"tables": ["app.t9"]}"#, "matches no table"),
        ("PUT changefeeds/a", r#"{"sink_uri": "blackhole://"}"#, "delivers to"),
        ("PUT changefeeds/a", r#"{"changefeed_id": "b"}"#, "cannot be changed"),
        ("PUT changefeeds/a", r#"{"snapshot": "only"}"#, "would end a changefeed"),
        ("PUT changefeeds/a", r#"{"target_ts": "0/0"}"#, "lies before the checkpoint"),
        ("PUT changefeeds/a", r#"{"config_toml": "sink = 'sasl-password=hunter2'"}"#, "invalid type: a string"),
        ("PUT changefeeds/a", r#"{"sink_uri": "stdout://?protocol=json?password=hunter2"}"#, "not joined by &"),
        ("POST changefeeds/a/pause", r#"{"now": true}"#, "unknown field"),
        ("POST changefeeds/a/pause?keyspace=other", "", "TiKV"),
        ("POST changefeeds/a/resume", r#"{"overwrite_checkpoint_ts": "0/9"}"#, "cannot be overwritten"),
        ("POST changefeeds/a/skip", r#"{"version": "0000000000000001-00000000"}"#, "has not failed"),
        ("POST changefeeds/a/move_table", r#"{"table": "app.t0", "target_node_id": "n9"}"#, "no node n9"),
        ("POST moves/seven/cancel", "", "not the id of a move"),
        ("GET changefeeds?state=falied", "", "did you mean \"failed\""),
        ("GET changefeeds?limit=-1", "", "limit"),
        ("GET moves?limit=10001", "", "up to 10000"),
    ];
    for (line, body, words) in others {
        api.send(line, &[], body).await.assert_refused(400, "APIInvalidParam", words);
    }
    api.call("POST changefeeds", with(order("a"), "tables", json!(["app.t1"]))).await.assert_refused(
        400,
        "ChangeFeedAlreadyExists",
        "a already",
    );
    api.send("POST changefeeds", &[], &" ".repeat(MAX_BODY_BYTES + 1)).await.assert_refused(
        413,
        "APIInvalidParam",
        "longer",
    );
    api.send("GET changefeeds/mysql%3A%2F%2Fa%3Ahunter2%40b", &[], "").await.assert_refused(
        400,
        "ChangeFeedNotExists",
        "***",
    );
    api.send("GET changefeed", &[], "").await.assert_refused(404, "NotFound", "openapi");
    api.send("PATCH changefeeds/a", &[], "").await.assert_refused(405, "MethodNotAllowed", "PATCH");
    assert_eq!((column(&api.get("changefeeds").await, "state"), runtime.describe("a")), (json!(["normal"]), before));
}

#[tokio::test]
async fn an_update_keeps_the_tables_and_the_secrets_that_it_does_not_name() {
    let World { api, runtime, folder, .. } = World::new(3).await;
    let settings = "[sink.kafka-config]\nsasl-password = 'hunter2'";
    let changefeed =
        Changefeed::new("a", "memory://app:hunter2@").sink("record://").tables(["app.t1"]).settings(settings);
    runtime.create(changefeed.clone().catch_up_rate(7)).await.unwrap();
    let shown = api.get("changefeeds/a").await;
    assert_eq!(shown["config"]["sink"]["kafka_config"]["sasl_password"], "***");

    let again = json!({"source_uri": shown["source_uri"], "replica_config": {"sink": shown["config"]["sink"]}, "catch_up_rate": 0});
    let detail = api.call("PUT changefeeds/a", again).await.ok();
    assert_eq!(
        json!([detail["state"], detail["config"], detail["catch_up_rate"]]),
        json!(["normal", shown["config"], null])
    );
    let stored = std::fs::read_to_string(folder.path().join("metadata/changefeed-1.json")).unwrap();
    assert!(stored.contains("hunter2") && !stored.contains("***") && !stored.contains("%2A"), "{stored}");
    let refusal = runtime.update("a", |it| it.source("memory://app:hunter2@?x=1")).await.unwrap_err();
    assert!(refusal.cause().contains("parameter"), "{refusal}");
    let patch = json!({"replica_config": {"sink": {"ordering": "key", "kafka_config": null}}});
    api.call("PUT changefeeds/a", json!({"replica_config": {"sink": {"retry_limit": "1s"}}})).await.ok();
    assert_eq!(
        api.call("PUT changefeeds/a", patch).await.ok()["config"]["sink"],
        json!({"ordering": "key", "retry_limit": 1_000_000_000})
    );
    let detail = api.call("PUT changefeeds/a", json!({"config_toml": "memory-quota = 99"})).await.ok();
    assert_eq!(detail["config"], json!({"memory_quota": 99, "filter": {"rules": ["app.t1"]}}));
}

#[tokio::test]
async fn lists_are_paged_and_no_metric_grows_with_the_tables() {
    let mut series = Vec::new();
    for count in [3, 1200] {
        let World { tables, api, folder: _folder, .. } = World::new(count - 1).await;
        tables.source.create_table("app", "\"}\n<b>", [Column::key("id", Type::Int64)]).unwrap();
        api.call("POST changefeeds", with(order("a"), "config_toml", json!("sink.ordering = 'table'"))).await.ok();
        eventually("all spans are placed", async || {
            let subscriptions = api.get("subscriptions").await;
            let is_live = column(&subscriptions, "stage") == json!(["live", "live"]);
            let changefeed = api.get("changefeeds/a").await;
            let is_known = changefeed["blocked_by"].is_null()
                && !changefeed["checkpoint_time"].is_null()
                && !changefeed["retained_bytes"].is_null();
            (is_live && is_known && api.get("changefeeds/a/spans").await["total"] == count).then_some(())
        })
        .await;
        let mut names = BTreeSet::new();
        for offset in [0, 1000] {
            let page = api.get(&format!("changefeeds/a/tables?offset={offset}")).await;
            assert_eq!(
                (&page["total"], page["items"].as_array().unwrap().len()),
                (&json!(count), count.saturating_sub(offset).min(1000))
            );
            names.extend(column(&page, "table").as_array().unwrap().iter().map(ToString::to_string));
        }
        assert_eq!(names.len(), count);
        let metrics = api.metrics().await;
        assert!(!metrics.contains("app.") && !metrics.contains("<b>"));
        series.push(metrics.lines().filter(|line| !line.contains("blocked")).count());
    }
    assert_eq!(series[0], series[1]);
}

#[tokio::test]
async fn the_manual_names_every_route_and_the_openapi_document_is_whole() {
    let document = World::new(1).await.api.get("openapi.json").await;
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.len() > 20 && paths.contains_key("/api/v2/changefeeds/{id}/spans"));
    for path in paths.keys() {
        let operations = paths[path].as_object().unwrap().values();
        assert!(
            operations.flat_map(|it| it["responses"].as_object().unwrap()).all(|(_, it)| it["description"].is_string())
        );
        assert!(
            include_str!("../../../docs/api.md").contains(&format!("{}`", path.trim_start_matches("/api/v2/"))),
            "{path}"
        );
    }
    for reference in document.to_string().split("#/components/schemas/").skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(document["components"]["schemas"][name].is_object(), "{name}");
    }
}
