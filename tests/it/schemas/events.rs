//! What event sinks are told.

use serde_json::{Value, json};
use tidemill::{Changefeed, Runtime};

use crate::sql::{Db, Engine, cases, changefeed, start, try_catch_up};
use crate::support::kafka::Topic;

mod each_protocol_has_its_message_between_the_rows {
    super::cases!(super::protocols: on_postgres(Postgres), on_mariadb(MariaDb));
}

mod a_host_gets_a_new_copy_where_rows_have_changed {
    super::cases!(super::new_copy: on_postgres(Postgres), on_mariadb(MariaDb));
}

async fn values(topic: &Topic) -> Vec<Value> {
    topic.read().await.concat().into_iter().map(|message| message.value).collect()
}

async fn protocols(engine: Engine) {
    let source = Db::new(engine).await;
    source.execute("CREATE TABLE t (id int PRIMARY KEY, v int)").await;
    let [plain, canal, debezium, schemas] = [(); 4].map(|()| Topic::fresh());
    let runtime = start(changefeed(&source, &plain.uri_with("partition-num=1"))).await;
    let others = [
        ("canal", canal.uri_with("protocol=canal-json&partition-num=1")),
        (
            "debezium",
            debezium.uri_with(&format!("protocol=debezium&partition-num=1&debezium-topic-prefix={}", schemas.name)),
        ),
    ];
    for (id, sink) in &others {
        let feed = Changefeed::new(*id, source.uri()).sink(sink).tables(["shop.*"]).snapshot(tidemill::Snapshot::Never);
        runtime.create(feed).await.unwrap();
    }
    let and = if source.is_postgres() { "; ALTER TABLE t" } else { "," };
    source
        .execute(&format!("INSERT INTO t VALUES (1, 1); ALTER TABLE t RENAME COLUMN v TO w {and} ADD c int DEFAULT 9"))
        .await;
    source.execute("INSERT INTO t VALUES (2, 2, 2)").await;
    try_catch_up(&runtime).await.unwrap();
    for (id, _) in &others {
        runtime.caught_up(id).await.unwrap();
    }

    let messages = values(&plain).await;
    assert_eq!(json!(Vec::from_iter(messages.iter().map(|it| &it["op"]))), json!(["insert", "ddl", "insert"]));
    let (ddl, ty) = (&messages[1]["ddl"], if source.is_postgres() { "int4" } else { "int" });
    let columns =
        json!([{"action": "rename", "name": "v", "to": "w"}, {"action": "add", "name": "c", "type": ty, "value": 9}]);
    assert_eq!(json!([ddl["kind"], ddl["rows"], ddl["columns"]]), json!(["alter", "described", columns]));
    assert!(ddl["sql"].as_str().unwrap().starts_with("ALTER TABLE"), "{ddl}");

    let messages = values(&canal).await;
    let kinds = Vec::from_iter(messages.iter().map(|it| json!([it["type"], it["isDdl"], it["sql"]])));
    assert_eq!(json!(kinds), json!([["INSERT", false, ""], ["ALTER", true, ddl["sql"]], ["INSERT", false, ""]]));

    assert_eq!(values(&debezium).await.len(), 2);
    let [message] = &values(&schemas).await[..] else { panic!("not one schema change") };
    let said = json!([message["ddl"], message["tableChanges"][0]["type"], message["source"]["table"]]);
    assert_eq!(said, json!([ddl["sql"], "ALTER", "t"]));
    runtime.shutdown().await.unwrap();
}

async fn new_copy(engine: Engine) {
    let source = Db::new(engine).await;
    source.execute("CREATE TABLE t (id int PRIMARY KEY)").await;
    let runtime = Runtime::builder().ephemeral().start().await.unwrap();
    let feed = Changefeed::new("feed", source.uri()).tables(["shop.*"]).snapshot(tidemill::Snapshot::Never);
    let mut batches = runtime.subscribe(feed).await.unwrap();
    let mut until = async |last: &str| {
        let mut seen = Vec::new();
        while seen.last() != Some(&last) {
            let batch = tokio::time::timeout(crate::support::PATIENCE, batches.next()).await.unwrap().unwrap().unwrap();
            seen.extend(batch.changes().map(|change| change.op().as_str()));
            batch.ack();
        }
        seen
    };
    source.execute("INSERT INTO t VALUES (1)").await;
    assert_eq!(until("insert").await, ["insert"]);
    source.execute("ALTER TABLE t ADD n serial").await;
    assert_eq!(until("read_done").await, ["ddl", "reset", "read", "read_done"]);
    source.execute("DROP TABLE t").await;
    assert_eq!(until("ddl").await, ["ddl"]);
    runtime.shutdown().await.unwrap();
}
