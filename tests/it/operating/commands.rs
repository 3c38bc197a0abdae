//! Every command, against `tidemill server` on PostgreSQL.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::{Server, column, command};
use crate::support::postgres::{Database, PrivateServer};
use crate::support::process::Process;
use crate::support::{eventually, http};

const TABLES: &str = "CREATE TABLE orders (id int PRIMARY KEY, card text); CREATE TABLE items (id int PRIMARY KEY)";

impl Server<'_> {
    async fn reaches(&self, id: &str, state: &str) -> Value {
        let query = format!("changefeed query -c {id}");
        eventually(state, async || Some(self.json(&query).await).filter(|it| it["state"] == state)).await
    }

    /// Nodes report twice a second.
    async fn comes_to_say(&self, line: &str, words: &str) {
        eventually(words, async || self.says(line, &[]).await.contains(words).then_some(())).await;
    }

    pub(super) async fn synced(&self, id: &str) {
        let url = format!("{}/api/v2/changefeeds/{id}/synced", self.url);
        eventually("it is synced", async || (http::get(&url).await.ok()["synced"] == true).then_some(())).await;
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_changefeed_lives_and_ends_through_the_commands() {
    let (source, target, folder) = (Database::create().await, Database::create().await, tempfile::tempdir().unwrap());
    source.execute(&format!("{TABLES}; INSERT INTO orders VALUES (1); INSERT INTO items VALUES (1)")).await;
    let server = Server::start(folder.path(), "server --log-format json").await;
    server.says("changefeed list", &["no changefeeds"]).await;
    let create = format!(
        "changefeed create -c shop --source-uri {} --sink-uri {} --tables public.orders",
        source.uri(),
        target.uri()
    );
    server.says(&create, &["shop", ":***@"]).await;
    server.refuses(&create, "shop already").await;
    server.synced("shop").await;
    server.says("changefeed list", &["BLOCKED BY", "shop  normal"]).await;

    server.says("changefeed pause -c shop", &[]).await;
    server.says("changefeed update -c shop --tables 'public.*' --catch-up-rate 5MiB", &["stopped", "5.0 MiB/s"]).await;
    let explanation = server.says("changefeed explain -c shop", &["is paused"]).await;
    Process::run(command(folder.path(), explanation.trim().rsplit_once("tidemill ").unwrap().1)).await.succeeded();
    server.synced("shop").await;
    target.execute("DELETE FROM orders").await;
    server.says("changefeed resync -c shop --table public.orders", &[]).await;
    server.synced("shop").await;
    assert_eq!(target.column("SELECT id FROM orders UNION ALL SELECT id FROM items").await, ["1", "1"]);
    source.execute("CREATE TABLE keyless (id int)").await;
    server.reaches("shop", "warning").await;
    server.says("changefeed explain -c shop", &["public.keyless"]).await;
    server.says("changefeed update -c shop --catch-up-rate 0", &[]).await;
    source.execute("DROP TABLE keyless").await;
    let log = server.stop().await.stderr;
    assert!(!log.contains("hunter2") && log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{log}");
    for file in folder.path().join("tidemill-data/metadata").read_dir().unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().permissions().mode() & 0o077, 0);
    }

    source.execute("INSERT INTO orders VALUES (2)").await;
    let server = Server::start(folder.path(), "server").await;
    server.synced("shop").await;
    assert_eq!(target.column("SELECT id FROM orders ORDER BY id").await, ["1", "2"]);
    server
        .says(&format!("changefeed create -c other --source-uri {} --sink-uri blackhole://", source.uri()), &[])
        .await;
    server.says("changefeed pause -c other", &[]).await;
    server.stop().await;
    let server = Server::start(folder.path(), "server").await;
    assert_eq!(column(&server.json("changefeed list").await, "state"), json!(["stopped", "normal"]));
    server.says("changefeed remove -c other", &["removed"]).await;
    server.refuses("changefeed pause -c other", "no changefeed").await;
    let at_rest = async |verb: &str| {
        Process::run(command(folder.path(), &format!("changefeed {verb} --data-dir tidemill-data"))).await
    };
    assert!(at_rest("remove -c shop").await.stderr.contains("in use"));
    server.stop().await;
    assert!(at_rest("list").await.succeeded().stdout.contains("shop  stopped"));
    at_rest("remove -c shop").await.succeeded();
    assert_eq!((source.slots().await, source.publications().await), (vec![], vec![]));
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_ticdc_file_loads_and_its_tables_are_moved_split_and_drained() {
    let (source, folder) = (Database::create().await, tempfile::tempdir().unwrap());
    source.execute(&format!("{TABLES}; CREATE TABLE scratch (id int PRIMARY KEY)")).await;
    std::fs::write(folder.path().join("feed.toml"), include_str!("ticdc.toml")).unwrap();
    let server = Server::start(folder.path(), "server").await;
    let create = format!(
        "changefeed create -c a --source-uri {} --sink-uri stdout:// --config feed.toml --snapshot never",
        source.uri()
    );
    let created = server.attempt(&create).await.succeeded();
    assert!(created.stderr.contains("scheduler.region-threshold only makes sense on TiKV"), "{created:?}");
    server.synced("a").await;

    for (table, node) in [("orders", "n1"), ("items", "n1"), ("orders", "n2")] {
        server
            .says(&format!("changefeed move-table -c a --table public.{table} --target-node-id {node} --force"), &[])
            .await;
    }
    let spans = server.json("changefeed spans -c a").await;
    assert_eq!(
        [column(&spans, "tables"), column(&spans, "node_id")],
        [json!([["public.orders"], ["public.items"]]), json!(["n2", "n1"])]
    );
    server
        .refuses("changefeed move-table -c a --table public.order --target-node-id n1", "did you mean public.orders")
        .await;
    server.says("changefeed split-table -c a --table public.orders --parts 4", &["split", "is done"]).await;
    assert_eq!(server.says("changefeed spans -c a", &[]).await.matches("25%").count(), 4);
    server.says("changefeed merge-table -c a --table public.orders", &["merge", "is done"]).await;
    server.says("node drain n1 --wait", &["n1 is drained"]).await;
    server.refuses("changefeed move-table -c a --table public.items --target-node-id n1", "draining").await;
    server.refuses("node drain n2", "last node").await;
    server.comes_to_say("node list", "n1    draining").await;
    server.comes_to_say("node subscriptions", "n2    a  ").await;
    server.says("node undrain n1", &[]).await;
    server.says("move list -c a", &["public.items", "done after"]).await;
    server.says("move decisions", &["chosen", "the host is draining n1"]).await;
    let last = server.json("move list").await["items"][0]["id"].take();
    server.refuses(&format!("move cancel {last}"), "was done before").await;

    source
        .execute(
            "INSERT INTO orders VALUES (1, '4111'), (1000, '4111'); DELETE FROM orders; INSERT INTO scratch VALUES (1)",
        )
        .await;
    server.synced("a").await;
    let messages = server.stop().await.changes();
    assert_eq!(
        Vec::from_iter(messages.iter().map(|it| json!([it["type"], it["data"]]))),
        [json!(["INSERT", [{"id": "1"}]])]
    );
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_poison_change_is_explained_skipped_and_remembered() {
    let (source, target, folder) = (Database::create().await, Database::create().await, tempfile::tempdir().unwrap());
    source.execute(TABLES).await;
    target.execute("CREATE TABLE orders (id int PRIMARY KEY, card text CHECK (card <> 'bad'))").await;
    let server = Server::start(folder.path(), "server").await;
    server
        .says(&format!("changefeed create -c a --source-uri {} --sink-uri {}", source.uri(), target.uri()), &[])
        .await;
    server.synced("a").await;
    source
        .execute("INSERT INTO orders VALUES (1, 'good'), (2, 'bad'), (3, 'good'); INSERT INTO items VALUES (1)")
        .await;
    let failed = server.reaches("a", "failed").await;
    assert_eq!(
        json!([failed["blocked_by"]["stage"], failed["error"]["change"]["table"]]),
        json!(["sink", "public.orders"])
    );
    server.says("changefeed faults -c a", &["halt", "id=2"]).await;
    server.stop().await;

    let server = Server::start(folder.path(), "server").await;
    server
        .refuses("changefeed skip -c a --change 0000000000000001-00000000", "has failed at the insert on public.orders")
        .await;
    let explanation = server.says("changefeed explain -c a", &["has failed", "id=2"]).await;
    let skip = explanation.lines().find_map(|line| line.split_once(": tidemill ")).unwrap().1;
    Process::run(command(folder.path(), skip)).await.succeeded();
    server.synced("a").await;
    assert_eq!(
        target.column("SELECT id FROM orders UNION ALL SELECT id FROM items ORDER BY id").await,
        ["1", "1", "3"]
    );
    server.stop().await;

    let server = Server::start(folder.path(), "server").await;
    server
        .says(
            "changefeed query -c a",
            &["normal", "skipped", failed["error"]["change"]["version"].as_str().unwrap(), "id=2"],
        )
        .await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_run_with_an_address_outlasts_a_pause() {
    let (source, folder) = (Database::create().await, tempfile::tempdir().unwrap());
    source.execute(TABLES).await;
    let mut server = Server::start(folder.path(), &format!("run --source-uri {}", source.uri())).await;
    server.process.line("delivering changes after").await;
    server.says("changefeed pause -c default", &[]).await;
    source.execute("INSERT INTO items VALUES (7)").await;
    server.reaches("default", "stopped").await;
    server.says("changefeed resume -c default", &[]).await;
    server.process.line(r#""key":{"id":7}"#).await;
    server.stop().await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_changefeed_outlasts_the_credentials_of_another_on_its_source() {
    let (source, folder) = (Database::create().await, tempfile::tempdir().unwrap());
    source.execute(TABLES).await;
    let (role, server) = (format!("{}_guest", source.name()), Server::start(folder.path(), "server").await);
    let own: tidemill::Uri = source.uri().parse().unwrap();
    source
        .as_superuser(&format!(
            "CREATE ROLE {role} LOGIN REPLICATION PASSWORD 'hunter2' IN ROLE {}",
            own.user().unwrap()
        ))
        .await;
    let guest = format!("postgres://{role}:hunter2@{}/{}", source.address(), source.name());
    let admit = async |how: &str| {
        source.as_superuser(&format!("ALTER ROLE {role} {how}")).await;
        source
            .as_superuser(&format!(
                "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE usename = '{role}'"
            ))
            .await;
    };
    for id in ["a", "b"] {
        server
            .says(&format!("changefeed create -c {id} --source-uri {} --sink-uri blackhole://", source.uri()), &[])
            .await;
    }
    server.says(&format!("changefeed update -c b --source-uri {guest}"), &[]).await;
    admit("NOLOGIN").await;
    server.reaches("a", "failed").await;
    server.says("changefeed resume -c a", &[]).await;
    server.synced("a").await;

    admit("LOGIN").await;
    server.says(&format!("changefeed update -c b --source-uri {guest}?application_name=b"), &[]).await;
    server.says("changefeed remove -c b", &[]).await;
    admit("NOLOGIN").await;
    source.execute("INSERT INTO items VALUES (1)").await;
    server.synced("a").await;
}

/// The servers are its own, so that nothing moves their logs.
#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn an_idle_source_shows_no_lag_and_one_that_is_gone_is_named() {
    let (mut postgres, folder) = (PrivateServer::start(&[]).await, tempfile::tempdir().unwrap());
    let source = postgres.database().await;
    source.execute(TABLES).await;
    let server = Server::start(folder.path(), "server").await;
    server.says(&format!("changefeed create -c a --source-uri {} --sink-uri blackhole://", source.uri()), &[]).await;
    let mut first = Value::Null;
    eventually("the checkpoint's time moves on while its position stands", async || {
        let now = server.json("changefeed query -c a").await;
        let time = |it: &Value| it["checkpoint_time"].as_str()?.parse::<jiff::Timestamp>().ok();
        if now["resolved_ts"] != first["resolved_ts"] || time(&first).is_none() {
            first = now.clone();
        }
        let has_moved = time(&now)?.duration_since(time(&first)?).as_secs() >= 2;
        (has_moved && now["checkpoint_lag_ms"].as_u64() < Some(1000) && now["blocked_by"].is_null()).then_some(())
    })
    .await;
    postgres.stop().await;
    assert_eq!(server.reaches("a", "warning").await["blocked_by"]["stage"], "source");
    server.says("changefeed explain -c a", &["stage source", "tidemill check --source-uri postgres://"]).await;
}

#[tokio::test]
async fn completions_know_the_commands_and_a_missing_server_or_directory_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let run = async |line: &str| Process::run(command(folder.path(), line)).await;
    for shell in ["bash", "zsh", "fish"] {
        let script = run(&format!("completions {shell}")).await.succeeded().stdout;
        assert!(script.contains("move-table") && script.contains("target-node-id"));
    }
    assert!(
        run("changefeed list --server 127.0.0.1:1")
            .await
            .stderr
            .contains("cannot reach a server at http://127.0.0.1:1")
    );
    assert!(run("changefeed list --data-dir typo").await.stderr.contains("not a data directory"));
    assert!(folder.path().read_dir().unwrap().next().is_none());
}
