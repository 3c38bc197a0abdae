//! Whole changefeeds on PostgreSQL.

use std::path::Path;
use std::time::{Duration, Instant};

use tidemill::{Batches, Builder, Changefeed, Error, ErrorKind, Position, Runtime, Snapshot, State};
use tokio::time::timeout;

use super::reader::{TABLE, assert_error, confirmed, database, line};
use crate::support::postgres::{Database, PrivateServer};
use crate::support::{PATIENCE, eventually};

fn builder(folder: &Path) -> Builder {
    Runtime::builder().data_dir(folder)
}

fn changefeed(id: &str, db: &Database, table: &str) -> Changefeed {
    Changefeed::new(id, db.uri()).tables([format!("public.{table}")]).snapshot(Snapshot::Never)
}

/// Takes and acknowledges that many changes, and the end of their transaction, which may come in a batch of its own.
async fn take(batches: &mut Batches, count: usize) -> Vec<String> {
    let (mut lines, mut is_open) = (Vec::new(), false);
    while lines.len() < count || is_open {
        let batch = timeout(PATIENCE, batches.next()).await.unwrap().unwrap().unwrap();
        lines.extend(batch.changes().map(line));
        is_open = !batch.ends_transaction();
        batch.ack();
    }
    lines
}

async fn failure(runtime: &Runtime, id: &str) -> Error {
    timeout(PATIENCE, runtime.ended(id)).await.unwrap().unwrap_err()
}

async fn end_of_log(db: &Database) -> Position {
    db.column("SELECT pg_current_wal_lsn()").await.concat().parse().unwrap()
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn an_idle_table_beside_busy_ones_pins_no_wal() {
    let (server, folder) = (PrivateServer::start(&[]).await, tempfile::tempdir().unwrap());
    let (db, elsewhere) = (server.database().await, server.database().await);
    db.execute(TABLE).await;
    let runtime = builder(folder.path()).start().await.unwrap();
    runtime.create(changefeed("idle", &db, "t").sink("blackhole://")).await.unwrap();
    for busy in [&db, &elsewhere] {
        busy.execute("CREATE TABLE busy AS SELECT generate_series(1, 100000)").await;
        let written = end_of_log(&db).await;
        let released = format!("SELECT 1 FROM pg_replication_slots WHERE restart_lsn >= '{written}'");
        // The server moves a slot's hold only to where it has noted its running transactions.
        eventually("the slot lets go", async || db.as_superuser(&format!("CHECKPOINT; {released}")).await.pop()).await;
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn the_slot_is_never_confirmed_past_what_the_host_acknowledged() {
    let (db, folder) = (database(TABLE).await, tempfile::tempdir().unwrap());
    let runtime = builder(folder.path()).start().await.unwrap();
    let mut batches = runtime.subscribe(changefeed("host", &db, "t")).await.unwrap();
    db.execute("INSERT INTO t VALUES (1, 1)").await;
    let held = batches.next().await.unwrap().unwrap();
    let (position, since) = (held.changes().next().unwrap().position(), Instant::now());
    eventually("several checkpoints have passed", async || {
        assert!(confirmed(&db).await < position);
        (since.elapsed() > Duration::from_secs(3)).then_some(())
    })
    .await;
    drop((held, batches));
    runtime.shutdown().await.ok();
    assert!(confirmed(&db).await < position);

    let runtime = builder(folder.path()).start().await.unwrap();
    let mut batches = runtime.subscribe(changefeed("host", &db, "t")).await.unwrap();
    assert_eq!(take(&mut batches, 1).await, ["insert t (*id=1 v=1)"]);
    eventually("it is confirmed", async || (confirmed(&db).await >= position).then_some(())).await;
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_slot_that_was_dropped_or_created_again_halts_the_changefeed() {
    for (again, words) in [(false, "no longer exists"), (true, "created again")] {
        let (db, folder) = (database(TABLE).await, tempfile::tempdir().unwrap());
        let runtime = builder(folder.path()).start().await.unwrap();
        runtime.create(changefeed("gap", &db, "t").sink("blackhole://")).await.unwrap();
        runtime.shutdown().await.unwrap();
        db.execute("INSERT INTO t VALUES (1, 1)").await;
        let slot = db.slots().await.concat();
        let drop = format!("SELECT pg_drop_replication_slot('{slot}')");
        eventually("the slot is dropped", async || db.client().batch_execute(&drop).await.ok()).await;
        if again {
            db.execute(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')")).await;
        }
        let runtime = builder(folder.path()).start().await.unwrap();
        assert_error(&failure(&runtime, "gap").await, ErrorKind::HistoryGone, &[&slot, words]);
        runtime.shutdown().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_blocked_host_does_not_cost_the_walsender_its_connection() {
    let db = database("CREATE TABLE t (id int PRIMARY KEY, body text)").await;
    db.execute("ALTER ROLE CURRENT_USER SET wal_sender_timeout = '3s'").await;
    let folder = tempfile::tempdir().unwrap();
    let runtime = builder(folder.path()).memory_budget(1 << 20).disk_cap(2 << 20).start().await.unwrap();
    let mut batches = runtime.subscribe(changefeed("slow", &db, "t").memory_quota(1 << 20)).await.unwrap();
    db.execute("INSERT INTO t SELECT g, repeat('x', 1500) FROM generate_series(1, 30000) g").await;
    let blocked = "SELECT pid FROM pg_stat_activity WHERE datname = user AND wait_event ILIKE 'WalSenderWriteData'";
    let pid = eventually("the walsender is blocked", async || db.column(blocked).await.pop()).await;
    let (alive, since) = (format!("SELECT 1 FROM pg_stat_activity WHERE pid = {pid}"), Instant::now());
    eventually("two timeouts have passed", async || {
        assert_eq!(db.column(&alive).await.len(), 1);
        (since.elapsed() > Duration::from_secs(7)).then_some(())
    })
    .await;
    let expected: Vec<_> = (1..=30000).map(|id| format!("insert t (*id={id} body=<1500 bytes>)")).collect();
    assert!(take(&mut batches, 30000).await == expected);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_table_that_changes_behind_our_back_halts_only_its_own_changefeed() {
    let partitioned = "CREATE TABLE t (id int PRIMARY KEY, v int) PARTITION BY LIST (id);
                       CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1); CREATE TABLE t2 PARTITION OF t FOR VALUES IN (2)";
    let attach = "CREATE TABLE t3 (LIKE t); INSERT INTO t3 VALUES (3); ALTER TABLE t ATTACH PARTITION t3 DEFAULT";
    for (setup, mischief, words) in [
        (TABLE, "ALTER PUBLICATION @ DROP TABLE t; INSERT INTO t VALUES (1); ALTER PUBLICATION @ ADD TABLE t", "entry"),
        (partitioned, attach, "public.t3"),
        (partitioned, "ALTER TABLE t DETACH PARTITION t1", "public.t1"),
        (partitioned, "TRUNCATE t1", "truncated"),
    ] {
        let db = database(&format!("{setup}; CREATE TABLE other (id int PRIMARY KEY)")).await;
        let folder = tempfile::tempdir().unwrap();
        let runtime = builder(folder.path()).start().await.unwrap();
        runtime.create(changefeed("hit", &db, "t").sink("blackhole://")).await.unwrap();
        let mut spared = runtime.subscribe(changefeed("spared", &db, "other")).await.unwrap();
        db.execute(&mischief.replace('@', &db.publications().await[0])).await;
        let after = end_of_log(&db).await;
        assert_error(&failure(&runtime, "hit").await, ErrorKind::NeedsCopy, &["public.t", words]);
        assert!(runtime.status("hit").unwrap().checkpoint < after);
        db.execute("INSERT INTO other VALUES (1)").await;
        assert_eq!(take(&mut spared, 1).await, ["insert other (*id=1)"]);
        runtime.shutdown().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn the_applications_updates_keep_working_without_a_key() {
    let db = database(&format!("{TABLE}; CREATE TABLE n (x int); INSERT INTO n VALUES (1)")).await;
    let folder = tempfile::tempdir().unwrap();
    let runtime = builder(folder.path()).start().await.unwrap();
    let everything = Changefeed::new("all", db.uri()).sink("blackhole://").snapshot(Snapshot::Never);
    assert_error(
        &runtime.create(everything).await.unwrap_err(),
        ErrorKind::Prerequisite,
        &["public.n", "ADD PRIMARY KEY"],
    );
    assert_eq!((db.slots().await, db.publications().await), (vec![], vec![]));

    runtime.create(changefeed("one", &db, "t").sink("blackhole://")).await.unwrap();
    db.execute("UPDATE n SET x = 2; INSERT INTO t VALUES (1, 1); ALTER TABLE t DROP CONSTRAINT t_pkey").await;
    assert_error(&failure(&runtime, "one").await, ErrorKind::Prerequisite, &["public.t has no primary key"]);
    assert_eq!(db.column("UPDATE t SET v = 2 RETURNING v").await, ["2"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn changefeeds_share_one_slot_and_the_last_takes_it_along() {
    let db = database(&format!("{TABLE}; CREATE TABLE u (id int PRIMARY KEY)")).await;
    let folder = tempfile::tempdir().unwrap();
    let runtime = builder(folder.path()).start().await.unwrap();
    let subscribe = async |runtime: &Runtime, table| runtime.subscribe(changefeed(table, &db, table)).await.unwrap();
    let (mut ahead, behind) = (subscribe(&runtime, "t").await, subscribe(&runtime, "u").await);
    assert_eq!((db.slots().await.len(), db.publications().await.len()), (1, 1));
    drop(behind);
    db.execute("INSERT INTO t VALUES (1, 1); INSERT INTO u VALUES (1)").await;
    assert_eq!(take(&mut ahead, 1).await, ["insert t (*id=1 v=1)"]);
    runtime.caught_up("t").await.unwrap();
    runtime.shutdown().await.unwrap();

    // After a restart no store has what the second one missed.
    let runtime = builder(folder.path()).start().await.unwrap();
    let mut ahead = subscribe(&runtime, "t").await;
    db.execute("INSERT INTO t VALUES (2, 2); INSERT INTO u VALUES (2)").await;
    assert_eq!(take(&mut ahead, 1).await, ["insert t (*id=2 v=2)"]);
    let mut behind = subscribe(&runtime, "u").await;
    for id in 3..=50 {
        db.execute(&format!("INSERT INTO u VALUES ({id})")).await;
    }
    assert_eq!(take(&mut behind, 50).await, (1..=50).map(|id| format!("insert u (*id={id})")).collect::<Vec<_>>());
    eventually("the catch-up has ended", async || (db.slots().await.len() == 1).then_some(())).await;

    runtime.remove("t").await.unwrap();
    assert_eq!(db.column("SELECT tablename FROM pg_publication_tables").await, ["u"]);
    runtime.remove("u").await.unwrap();
    assert_eq!((db.slots().await, db.publications().await), (vec![], vec![]));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_changefeed_rides_out_a_restart_of_the_server() {
    let (mut server, folder) = (PrivateServer::start(&[]).await, tempfile::tempdir().unwrap());
    let mut db = server.database().await;
    db.execute(TABLE).await;
    let runtime = builder(folder.path()).start().await.unwrap();
    let mut batches = runtime.subscribe(changefeed("steady", &db, "t")).await.unwrap();
    db.execute("INSERT INTO t VALUES (1, 1)").await;
    assert_eq!(take(&mut batches, 1).await, ["insert t (*id=1 v=1)"]);
    server.stop().await;
    eventually("it says so", async || (runtime.status("steady")?.state == State::Warning).then_some(())).await;
    server.resume().await;
    db.reconnect().await;
    db.execute("INSERT INTO t VALUES (2, 2)").await;
    assert_eq!(take(&mut batches, 1).await, ["insert t (*id=2 v=2)"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_paused_changefeed_past_max_retained_bytes_gives_up_the_slot() {
    let (server, folder) = (PrivateServer::start(&[]).await, tempfile::tempdir().unwrap());
    let db = server.database().await;
    db.execute(TABLE).await;
    let runtime = builder(folder.path()).start().await.unwrap();
    let feed = changefeed("late", &db, "t").sink("blackhole://").settings("source.max-retained-bytes = 2_000_000");
    runtime.create(feed).await.unwrap();
    runtime.pause("late").await.unwrap();
    let status = || runtime.status("late").unwrap();

    db.execute("CREATE TABLE some_log AS SELECT generate_series(1, 10000)").await;
    eventually("the status shows the log", async || status().retained_bytes.filter(|bytes| *bytes > 500_000)).await;
    assert_eq!(status().state, State::Stopped);

    db.execute("CREATE TABLE more_log AS SELECT generate_series(1, 50000)").await;
    eventually("it has failed", async || (status().state == State::Failed).then_some(())).await;
    failure(&runtime, "late").await;
    assert_eq!(db.slots().await, [""; 0]);
    runtime.shutdown().await.unwrap();

    let runtime = builder(folder.path()).start().await.unwrap();
    let error = runtime.resume("late").await.unwrap_err();
    assert!(error.kind() == ErrorKind::HistoryGone && error.cause().contains("max-retained-bytes"), "{error}");

    let mut batches = runtime.subscribe(changefeed("next", &db, "t")).await.unwrap();
    db.execute("INSERT INTO t (id) VALUES (1)").await;
    assert_eq!(take(&mut batches, 1).await.len(), 1);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_slow_start_does_not_put_off_the_audit() {
    let (db, folder) = (database(TABLE).await, tempfile::tempdir().unwrap());
    let (runtime, writer) = (builder(folder.path()).start().await.unwrap(), db.connect().await);
    writer.batch_execute("BEGIN; INSERT INTO t (id) VALUES (1)").await.unwrap();
    let commit = async {
        // The length of the wait is the point here.
        tokio::time::sleep(Duration::from_secs(3)).await;
        writer.batch_execute("COMMIT").await.unwrap();
    };
    let feed = changefeed("feed", &db, "t").sink("blackhole://").snapshot(Snapshot::Never);
    tokio::join!(runtime.create(feed), commit).0.unwrap();
    eventually("there has been an audit", async || runtime.status("feed")?.retained_bytes).await;

    let since = Instant::now();
    db.execute("ALTER TABLE t DROP CONSTRAINT t_pkey").await;
    failure(&runtime, "feed").await;
    assert!(since.elapsed() < Duration::from_secs(7), "{:?}", since.elapsed());
    runtime.remove("feed").await.unwrap();
}
