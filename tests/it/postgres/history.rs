//! What the slot holds, what is confirmed, and every way in which history can go.

use std::time::{Duration, Instant};

use tidemill::ErrorKind::{HistoryGone, Unavailable};
use tidemill::{Position, Source, Watermark};

use super::reader::{Feed, TABLE, assert_error, changes, confirmed, database, lines, source};
use crate::support::eventually;
use crate::support::postgres::{Database, PrivateServer};

const BACKLOG: &str = "CREATE TABLE t (id int PRIMARY KEY, body text); ALTER TABLE t ALTER body SET STORAGE PLAIN";
/// More than the sockets hold.
const FILL: &str = "INSERT INTO t SELECT g, repeat('x', 2000) FROM generate_series(1, 15000) g";

async fn private(settings: &[&str], setup: &str) -> (PrivateServer, Database, Feed) {
    let server = PrivateServer::start(settings).await;
    let db = server.database().await;
    db.execute(setup).await;
    let feed = Feed::start(&db, &["t"]).await;
    (server, db, feed)
}

async fn assert_gone(feed: &Feed, after: &Watermark, words: &str) {
    for catch_up in [false, true] {
        assert_error(&feed.open(after, catch_up).await.err().expect(words), HistoryGone, &[words]);
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn exactly_what_was_released_is_confirmed_with_or_without_a_stream() {
    let db = database(TABLE).await;
    let mut feed = Feed::start(&db, &["t"]).await;
    let mut marks = Vec::new();
    for id in 0..4 {
        db.execute(&format!("INSERT INTO t VALUES ({id})")).await;
        feed.events().await;
        marks.push(feed.live().await.watermark.clone());
    }
    assert!(confirmed(&db).await <= feed.start.position);
    feed.source.release(&marks[0]).await.unwrap();
    eventually("it is confirmed", async || (confirmed(&db).await == marks[0].position).then_some(())).await;

    feed.live = None;
    feed.source.release(&marks[1]).await.unwrap();
    feed.restart(&db.uri()).await;
    assert_eq!(confirmed(&db).await, marks[1].position);
    feed.source.release(&marks[2]).await.unwrap();
    assert_eq!(confirmed(&db).await, marks[2].position);

    assert_gone(&feed, &marks[1], "starts at").await;
    feed.start = marks[2].clone();
    assert_eq!(feed.lines().await, ["insert t (*id=3 v=Null)"]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_slot_that_its_last_reader_still_holds_is_awaited() {
    let db = database(TABLE).await;
    let mut feed = Feed::start(&db, &["t"]).await;
    let predecessor = feed.open(&feed.start, false).await.unwrap();
    feed.source = source(&db.uri());
    let end_it = async {
        let waiting =
            "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'walsender'";
        eventually("both are connected", async || (db.column(waiting).await.len() == 2).then_some(())).await;
        db.execute("INSERT INTO t VALUES (1, 1); SELECT pg_sleep(0.3)").await;
        drop(predecessor);
    };
    tokio::join!(feed.live(), end_it);
    assert_eq!(feed.lines().await, ["insert t (*id=1 v=1)"]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn an_invalidated_slot_is_a_gap_and_a_new_capture_replaces_it() {
    let (_server, db, mut feed) = private(&["max_slot_wal_keep_size = 1MB"], TABLE).await;
    for id in 0..3 {
        db.as_superuser(&format!("INSERT INTO t VALUES ({id}); SELECT pg_switch_wal()")).await;
    }
    db.as_superuser("CHECKPOINT").await;
    assert_gone(&feed, &feed.start, "invalidated").await;

    feed.add(&["t"]).await;
    assert_gone(&feed, &feed.start, "starts at").await;
    feed.start = feed.source.head().await.unwrap();
    db.execute("INSERT INTO t VALUES (9, 9)").await;
    assert_eq!(feed.lines().await, ["insert t (*id=9 v=9)"]);
    assert_gone(&feed, &Watermark::at(Position::at(1 << 60)), "log ends at").await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_promoted_server_serves_only_positions_in_its_own_history() {
    let (mut server, mut db, mut feed) = private(&[], TABLE).await;
    db.execute("INSERT INTO t VALUES (1, 1)").await;
    server.stop().await;
    server.copy_folder("data", "standby");
    server.resume().await;
    db.reconnect().await;
    db.execute("INSERT INTO t SELECT generate_series(100, 200)").await;
    let unreplicated = feed.source.head().await.unwrap();
    server.stop().await;

    server.copy_folder("standby", "data");
    server.resume_as_standby().await;
    assert_error(&feed.source.head().await.unwrap_err(), Unavailable, &["is a standby"]);
    server.promote().await;
    db.reconnect().await;
    db.execute("CREATE TABLE filler AS SELECT generate_series(1, 10000); INSERT INTO t VALUES (2, 2)").await;
    assert!(feed.source.head().await.unwrap().position > unreplicated.position);
    assert_gone(&feed, &unreplicated, "timeline 2").await;
    assert_eq!(feed.lines().await, ["insert t (*id=1 v=1)", "insert t (*id=2 v=2)"]);
    assert_eq!(feed.live().await.watermark.token.as_deref(), Some("2"));
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_lagging_checkpoint_does_not_hold_up_a_restart() {
    let (mut server, mut db, mut feed) = private(&[], TABLE).await;
    feed.live().await;
    feed.source.release(&feed.start).await.unwrap();
    db.execute("INSERT INTO t VALUES (1, 1)").await;
    assert_eq!(feed.lines().await, ["insert t (*id=1 v=1)"]);
    let (error, ()) = tokio::join!(feed.live.as_mut().unwrap().error(), server.stop());
    assert_error(&error, Unavailable, &["shutting down"]);
    feed.live = None;
    assert_error(&feed.source.head().await.unwrap_err(), Unavailable, &["cannot connect"]);

    server.resume().await;
    db.reconnect().await;
    db.execute("INSERT INTO t VALUES (2, 2)").await;
    assert_eq!(feed.lines().await, ["insert t (*id=1 v=1)", "insert t (*id=2 v=2)"]);
    assert_eq!(feed.audit().await, []);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_stream_that_is_not_read_outlives_the_senders_timeout_and_yields_to_a_shutdown() {
    let (mut server, db, mut feed) = private(&["wal_sender_timeout = 2s"], BACKLOG).await;
    feed.live().await;
    db.execute(FILL).await;
    let blocked = "SELECT pid FROM pg_stat_activity WHERE wait_event ILIKE 'WalSenderWriteData'";
    let pid = eventually("the walsender is blocked", async || db.column(blocked).await.pop()).await;
    let (answered, since) = (format!("SELECT 1 FROM pg_stat_replication WHERE pid = {pid}"), Instant::now());
    eventually("three timeouts have passed", async || {
        assert_eq!(db.column(&answered).await.len(), 1);
        (since.elapsed() > Duration::from_secs(6)).then_some(())
    })
    .await;
    assert_eq!(changes(&feed.events().await).count(), 15000);

    db.execute(&format!("TRUNCATE t; {FILL}")).await;
    eventually("the walsender is blocked again", async || db.column(blocked).await.pop()).await;
    server.stop().await;
    assert_eq!(feed.live().await.error().await.kind(), Unavailable);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_walsender_that_is_busy_is_not_taken_for_dead() {
    let (_server, db, mut feed) = private(&[], TABLE).await;
    db.execute("INSERT INTO t VALUES (1, 1)").await;
    let head = feed.source.head().await.unwrap();
    // Decoding the first change reads this catalog, and so says nothing for as long as it is locked.
    let lock = "BEGIN; LOCK pg_publication_rel; SELECT pg_sleep(15); COMMIT";
    let read = async {
        let locked = "SELECT 1 FROM pg_locks WHERE relation = 'pg_publication_rel'::regclass";
        eventually("it is locked", async || db.column(locked).await.pop()).await;
        feed.live().await.until(&head).await
    };
    let (_, events) = tokio::join!(db.as_superuser(lock), read);
    assert_eq!(lines(&events), ["insert t (*id=1 v=1)"]);
}
