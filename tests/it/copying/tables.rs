//! Tables that join a running changefeed or are copied again, while its others go on.

use tidemill::{Changefeed, ErrorKind, MemorySource, Op, Snapshot, Stage, State};

use super::{copying, mid_copy, wide_table};
use crate::postgres::reader::assert_error;
use crate::sql::{Db, Engine, FEED, assert_same, on_each, start, try_catch_up};
use crate::support::eventually;
use crate::support::memory::Tables;
use crate::support::process::{Process, tidemill};

on_each!(others_stream_while_a_table_is_added_and_resynced, a_table_created_later_is_taken_on);

async fn others_stream_while_a_table_is_added_and_resynced(engine: Engine) {
    let (source, target) = Db::pair(engine, engine).await;
    source.execute(&format!("{}; {}", wide_table("a", 1), wide_table("b", 3_000))).await;
    let runtime = start(copying(&source, &target.uri()).tables(["shop.a"])).await;
    try_catch_up(&runtime).await.unwrap();
    for resyncs in [false, true] {
        let slowly = copying(&source, &target.uri()).catch_up_rate(100_000);
        runtime.create(slowly.resync(resyncs.then_some("shop.b"))).await.unwrap();
        mid_copy(&runtime).await;
        source.execute("UPDATE a SET n = n + 1; UPDATE b SET n = n + 1 WHERE id % 500 = 1").await;
        let is_equal =
            async || (source.lines("SELECT n FROM a").await == target.lines("SELECT n FROM a").await).then_some(());
        eventually("the other table's change arrives", is_equal).await;
        let status = runtime.status(FEED).unwrap();
        assert_eq!((status.consistent_from, status.blocked_by.map(|it| it.stage)), (None, Some(Stage::Copy)));
        let is_counted = async || runtime.nodes().iter().any(|node| !node.catch_ups.is_empty()).then_some(());
        eventually("the copy counts in a node's load", is_counted).await;
        if resyncs {
            assert_eq!(
                target.lines("SELECT count(*), sum(n) FROM b").await,
                ["3001,7"],
                "the old rows stay until the switch"
            );
        }
        runtime.create(copying(&source, &target.uri())).await.unwrap();
        try_catch_up(&runtime).await.unwrap();
        assert_same(&source, &target, &["a", "b"]).await;
        assert_eq!(runtime.spans(FEED).len(), 1);
        target.execute("INSERT INTO b VALUES (0, 1, '')").await;
    }
    let ours = target.lines("SELECT table_name FROM information_schema.tables WHERE table_schema = 'tidemill'").await;
    assert_eq!(ours, ["changefeeds", "copies", "progress", "repairs", "statements"]);
    runtime.shutdown().await.unwrap();
}

async fn a_table_created_later_is_taken_on(engine: Engine) {
    let (source, target) = Db::pair(engine, Engine::Postgres).await;
    source.execute(&wide_table("a", 1)).await;
    let runtime = start(copying(&source, &target.uri())).await;
    source.execute(&wide_table("b", 50)).await;
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["a", "b"]).await;

    target.execute(&wide_table("c", 2)).await;
    source.execute(&format!("{}; UPDATE a SET n = 1", wide_table("c", 3))).await;
    assert_error(&try_catch_up(&runtime).await.unwrap_err(), ErrorKind::Prerequisite, &["shop.c already has rows"]);
    // A table that comes through the log cannot be left behind.
    let state = if source.is_postgres() { State::Warning } else { State::Failed };
    assert_eq!(runtime.status(FEED).unwrap().state, state);
    runtime.resync(FEED, ["shop.a"]).await.unwrap();
    target.execute("DELETE FROM c").await;
    runtime.resume(FEED).await.unwrap();
    eventually("it tries again", async || try_catch_up(&runtime).await.ok()).await;
    assert_same(&source, &target, &["a", "b", "c"]).await;

    source.execute(&format!("UPDATE b SET n = 5; DROP TABLE b; {}", wide_table("b", 7))).await;
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["b"]).await;
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn tables_tied_by_cascades_are_copied_under_one_view() {
    let (source, target) = Db::pair(Engine::MariaDb, Engine::Postgres).await;
    let child = "CREATE TABLE c (id int PRIMARY KEY, p int REFERENCES p (id) ON DELETE CASCADE ON UPDATE CASCADE)";
    source.execute(&format!("{}; {child}; INSERT INTO c SELECT id, id FROM p", wide_table("p", 3_000))).await;
    let runtime = start(copying(&source, &target.uri()).catch_up_rate(400_000)).await;
    for round in 1..=2 {
        mid_copy(&runtime).await;
        runtime.pause(FEED).await.unwrap();
        let churn =
            format!("UPDATE p SET id = -id WHERE id = {round}; UPDATE p SET id = {round} WHERE id = 2990 + {round}");
        source.execute(&format!("{churn}; DELETE FROM p WHERE id = 9 + {round}")).await;
        runtime.create(copying(&source, &target.uri())).await.unwrap();
        try_catch_up(&runtime).await.unwrap();
        assert_same(&source, &target, &["p", "c"]).await;
        runtime.create(copying(&source, &target.uri()).catch_up_rate(400_000).resync(["shop.c"])).await.unwrap();
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_subscriber_gets_reset_read_and_read_done_and_stays_subscribed() {
    let mut tables = Tables::new(MemorySource::new(), 2);
    let runtime = tables.builder().ephemeral().start().await.unwrap();
    tables.write([0, 0], 1);
    let filter = "[[filter.event-filters]]\nmatcher = ['app.t0']\nignore-insert-value-expr = 'id = 0'";
    let mut batches = runtime.subscribe(Changefeed::new(FEED, "memory://").settings(filter)).await.unwrap();
    tables.write([1], 1);
    let mut take = async |count| {
        let mut seen = Vec::new();
        while seen.len() < count {
            let batch = batches.next().await.unwrap().unwrap();
            seen.extend(
                batch.changes().map(|it| (it.table().name.table.clone(), it.version(), it.op(), it.replaces_rows())),
            );
            batch.ack();
        }
        seen.sort_by_key(|(table, version, ..)| (table.clone(), *version));
        seen
    };
    let first = take(6).await;
    assert_eq!(
        Vec::from_iter(first.iter().map(|it| it.2)),
        [Op::Reset, Op::Read, Op::ReadDone, Op::Reset, Op::ReadDone, Op::Insert]
    );
    runtime.caught_up(FEED).await.unwrap();
    let mut last = first[5].1;
    // The source does not move between them.
    for _ in 0..2 {
        runtime.resync(FEED, ["app.t1"]).await.unwrap();
        let again = take(3).await;
        assert_eq!(
            Vec::from_iter(again.iter().map(|it| (it.2, it.3))),
            [(Op::Reset, true), (Op::Read, false), (Op::ReadDone, false)]
        );
        assert!(std::mem::replace(&mut last, again[2].1) < again[0].1 && !first[0].3);
        runtime.caught_up(FEED).await.unwrap();
    }
    assert_error(&runtime.resync(FEED, ["app.t9"]).await.unwrap_err(), ErrorKind::Config, &["app.t9"]);
    let early = Changefeed::new("x", "memory://").snapshot(Snapshot::Only).start_position(last.position);
    assert_error(&runtime.subscribe(early).await.unwrap_err(), ErrorKind::Config, &["start position"]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn debezium_truncates_only_for_a_repeated_copy_and_a_compacted_topic_takes_that() {
    let (mut tables, topic) = (Tables::new(MemorySource::new(), 1), crate::support::kafka::Topic::fresh());
    topic.create(1, &[("cleanup.policy", "compact")]).await;
    tables.write([0], 1);
    let runtime = tables.builder().ephemeral().start().await.unwrap();
    runtime.create(Changefeed::new(FEED, "memory://").sink(topic.uri_with("protocol=debezium"))).await.unwrap();
    try_catch_up(&runtime).await.unwrap();
    runtime.resync(FEED, ["*.*"]).await.unwrap();
    try_catch_up(&runtime).await.unwrap();
    let op = |value: &serde_json::Value| value.get("payload").unwrap_or(value)["op"].as_str().unwrap().to_owned();
    assert_eq!(String::from_iter(topic.read().await.concat().iter().map(|message| op(&message.value))), "rtr");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_copy_alone_finishes_and_leaves_nothing_on_the_source() {
    let (source, folder) = (Db::new(Engine::Postgres).await, tempfile::tempdir().unwrap());
    source.execute(&wide_table("t", 3)).await;
    let args = [
        "run",
        "-c",
        "once",
        "--snapshot",
        "only",
        "--source-uri",
        &source.uri(),
        "--sink-uri",
        "stdout://?protocol=debezium",
    ];
    for expected in ["rrr", ""] {
        let ended = Process::run(tidemill(folder.path(), &args)).await.succeeded();
        let op =
            |change: &serde_json::Value| change.get("payload").unwrap_or(change)["op"].as_str().unwrap().to_owned();
        assert_eq!(String::from_iter(ended.changes().iter().map(op)), expected);
        let Db::Postgres(database) = &source else { unreachable!() };
        assert_eq!((database.slots().await, database.publications().await), (vec![], vec![]));
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_table_that_cannot_be_taken_on_holds_up_no_other() {
    let (source, target) = Db::pair(Engine::Postgres, Engine::Postgres).await;
    source.execute(&wide_table("a", 1)).await;
    let runtime = start(copying(&source, &target.uri())).await;
    source.execute(&format!("CREATE TABLE bare (n int); {}", wide_table("b", 5))).await;
    let made = "SELECT count(*) FROM pg_tables WHERE tablename = 'b'";
    eventually("it is made", async || (target.lines(made).await == ["1"]).then_some(())).await;
    eventually("it is copied", async || (target.lines("SELECT count(*) FROM b").await == ["5"]).then_some(())).await;
    assert!(try_catch_up(&runtime).await.unwrap_err().cause().contains("shop.bare"));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_table_left_out_in_mid_copy_is_copied_when_it_comes_back() {
    let (source, target) = Db::pair(Engine::Postgres, Engine::Postgres).await;
    source.execute(&format!("{}; {}", wide_table("a", 1), wide_table("t", 5_000))).await;
    target.execute(&wide_table("t", 2)).await;
    let feed = || copying(&source, &target.uri()).on_existing_rows(tidemill::ExistingRows::Replace);
    let runtime = start(feed().catch_up_rate(500_000)).await;
    mid_copy(&runtime).await;
    runtime.create(feed().tables(["shop.a"])).await.unwrap();
    runtime.create(feed().snapshot(Snapshot::Never)).await.unwrap();
    source.execute("UPDATE t SET n = 1 WHERE id = 1").await;
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["a", "t"]).await;
    runtime.shutdown().await.unwrap();
}
