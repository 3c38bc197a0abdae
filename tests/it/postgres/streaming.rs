//! What the stream carries, and in which order.

use std::sync::Arc;

use tidemill::{Event, Source, Watermark};

use super::reader::{Feed, TABLE, changes, database, line, lines, source};
use crate::support::postgres::{Database, PrivateServer, column};

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn every_operation_arrives_in_commit_order_without_a_superuser() {
    let db = database(&format!("{TABLE}; CREATE TABLE other (id int PRIMARY KEY)")).await;
    let mut feed = Feed::start(&db, &["t"]).await;
    db.execute("INSERT INTO t VALUES (1, 10), (2, NULL); INSERT INTO other VALUES (1)").await;
    db.execute("BEGIN; INSERT INTO t VALUES (9, 9); ROLLBACK").await;
    db.execute("UPDATE t SET v = 11 WHERE id = 1; UPDATE t SET id = 3 WHERE id = 2; DELETE FROM t WHERE id = 1").await;
    db.execute("TRUNCATE t, other").await;
    let events = feed.events().await;
    let expected = [
        "insert t (*id=1 v=10)",
        "insert t (*id=2 v=Null)",
        "update t (*id=1 v=11)",
        "update t (*id=2 v=Absent) (*id=3 v=Null)",
        "delete t (*id=1 v=Absent)",
        "truncate t",
    ];
    assert_eq!(lines(&events), expected);
    assert!(changes(&events).map(|change| change.version()).is_sorted_by(|a, b| a < b));
    assert!(changes(&events).all(|change| change.commit_time().elapsed().unwrap().as_secs() < 600));
    assert_eq!(feed.audit().await, []);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_transaction_that_began_before_the_checkpoint_and_committed_after_it_arrives() {
    let db = database(TABLE).await;
    let mut feed = Feed::start(&db, &["t"]).await;
    let early = db.connect().await;
    column(&early, "BEGIN; INSERT INTO t VALUES (1, 1)").await;
    db.execute("INSERT INTO t VALUES (2, 2)").await;
    assert_eq!(feed.lines().await, ["insert t (*id=2 v=2)"]);
    feed.start = feed.live().await.watermark.clone();
    feed.source.release(&feed.start).await.unwrap();
    feed.restart(&db.uri()).await;
    column(&early, "COMMIT").await;
    assert_eq!(feed.lines().await, ["insert t (*id=1 v=1)"]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn rows_that_share_an_lsn_have_their_own_versions_and_the_same_on_a_replay() {
    let db = database(TABLE).await;
    let mut feed = Feed::start(&db, &["t"]).await;
    db.as_superuser("COPY t (id) FROM PROGRAM 'seq 1000'").await;
    db.execute("INSERT INTO t VALUES (0, 0)").await;
    let versions =
        |events: &[Event]| changes(events).map(|change| (change.version(), line(change))).collect::<Vec<_>>();
    let first = versions(&feed.events().await);
    assert_eq!(first.len(), 1001);
    assert!(first.is_sorted_by(|a, b| a.0 < b.0));
    feed.restart(&db.uri()).await;
    assert_eq!(versions(&feed.events().await), first);

    // A position copied from a change resumes just after its transaction.
    feed.restart(&db.uri()).await;
    feed.start = Watermark::at(first[0].0.position);
    assert_eq!(versions(&feed.events().await), first[1000..]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn an_unchanged_toast_value_is_never_null() {
    let db = database(
        "CREATE TABLE t (id int PRIMARY KEY, v int, body text); ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
         CREATE TABLE k (id text PRIMARY KEY, v int); ALTER TABLE k ALTER id SET STORAGE EXTERNAL;
         INSERT INTO t VALUES (1, 1, repeat('x', 20000)); INSERT INTO k VALUES (repeat('k', 2500), 1)",
    )
    .await;
    let mut feed = Feed::start(&db, &["t", "k"]).await;
    db.execute("UPDATE t SET v = 2; UPDATE t SET id = 101; UPDATE k SET v = 2").await;
    db.execute("ALTER TABLE t REPLICA IDENTITY FULL; UPDATE t SET v = 3").await;
    let expected = [
        "update t (*id=1 v=2 body=Unchanged)",
        "update t (*id=1 v=Absent body=Absent) (*id=101 v=2 body=Unchanged)",
        "update k (*id=<2500 bytes> v=Absent) (*id=<2500 bytes> v=2)",
        "update t (*id=101 v=2 body=<20000 bytes>) (*id=101 v=3 body=<20000 bytes>)",
    ];
    assert_eq!(feed.lines().await, expected);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_rolled_back_savepoint_in_a_spilled_transaction_leaves_no_rows() {
    let db = database(TABLE).await;
    db.execute("ALTER ROLE CURRENT_USER SET logical_decoding_work_mem = '64kB'").await;
    let mut feed = Feed::start(&db, &["t"]).await;
    let insert = |from: u32, to: u32| format!("INSERT INTO t SELECT generate_series({from}, {to})");
    let writer = db.connect().await;
    let work = format!(
        "BEGIN; {}; SAVEPOINT s; {}; ROLLBACK TO s; {}",
        insert(1, 2000),
        insert(5001, 7000),
        insert(2001, 2003)
    );
    column(&writer, &work).await;
    assert_eq!(feed.lines().await, [""; 0]);
    column(&writer, "COMMIT").await;
    assert_eq!(feed.lines().await, (1..=2003).map(|id| format!("insert t (*id={id} v=Null)")).collect::<Vec<_>>());
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn the_key_is_the_identity_index_or_under_full_identity_a_whole_immediate_primary_key() {
    let db = database(
        "CREATE TABLE indexed (id int PRIMARY KEY, u int NOT NULL); CREATE UNIQUE INDEX by_u ON indexed (u) INCLUDE (id);
         ALTER TABLE indexed REPLICA IDENTITY USING INDEX by_u;
         CREATE TABLE keyed (id int, u int, PRIMARY KEY (id) INCLUDE (u)); ALTER TABLE keyed REPLICA IDENTITY FULL;
         CREATE TABLE keyless (id int, u int); ALTER TABLE keyless REPLICA IDENTITY FULL;
         CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE, u int); ALTER TABLE deferred REPLICA IDENTITY FULL;
         CREATE TABLE generated (id int, u int, g int GENERATED ALWAYS AS (u * 2) STORED, PRIMARY KEY (id, g));
         ALTER TABLE generated REPLICA IDENTITY FULL",
    )
    .await;
    let tables = ["indexed", "keyed", "keyless", "deferred", "generated"];
    let mut feed = Feed::start(&db, &tables).await;
    for table in tables {
        db.execute(&format!("INSERT INTO {table} VALUES (1, 2); DELETE FROM {table}")).await;
    }
    let expected = [
        "delete indexed (id=Absent *u=2)",
        "delete keyed (*id=1 u=2)",
        "delete keyless (id=1 u=2)",
        "delete deferred (id=1 u=2)",
        if db.version().await < 18 { "delete generated (id=1 u=2)" } else { "delete generated (*id=1 u=2 *g=4)" },
    ];
    assert_eq!(feed.lines().await.into_iter().skip(1).step_by(2).collect::<Vec<_>>(), expected);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn an_old_row_keeps_the_layout_that_it_was_written_under() {
    let db = database(TABLE).await;
    let mut feed = Feed::start(&db, &["t"]).await;
    db.execute("INSERT INTO t VALUES (1, 1)").await;
    db.execute("ALTER TABLE t SET (fillfactor = 50); INSERT INTO t VALUES (2, 2)").await;
    db.execute("ALTER TABLE t DROP v, ADD w text; ALTER TABLE t RENAME TO u; INSERT INTO u VALUES (3, '3')").await;
    db.execute("DROP TABLE u").await;
    let events = feed.events().await;
    assert_eq!(lines(&events), ["insert t (*id=1 v=1)", "insert t (*id=2 v=2)", "insert u (*id=3 w='3')"]);
    let tables: Vec<_> = changes(&events).map(|change| change.table()).collect();
    assert!(std::ptr::eq(tables[0], tables[1]), "a repeated description makes no new layout");
    assert_eq!(tables[2].id, feed.captures[0].table);
    assert_eq!(feed.audit().await, [], "a dropped table is no break");
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_huge_transaction_arrives_in_small_blocks_ahead_of_its_watermark() {
    let db = database("CREATE TABLE t (id int PRIMARY KEY, body text)").await;
    let mut feed = Feed::start(&db, &["t"]).await;
    db.execute("INSERT INTO t SELECT g, repeat('x', 500) FROM generate_series(1, 20000) g").await;
    db.execute("INSERT INTO t VALUES (0, repeat('y', 5000000)), (-1, '')").await;
    let events = feed.events().await;
    let position = changes(&events).next().unwrap().position();
    let open = |event: &&Event| matches!(event, Event::Block(b) if !b.is_empty() && b.watermark().position < position);
    assert!(events.iter().filter(open).count() >= 15);
    assert_eq!(lines(&events)[20000..], ["insert t (*id=0 body=<5000000 bytes>)", "insert t (*id=-1 body='')"]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_catch_up_stream_joins_the_live_one_with_no_gap_and_no_overlap() {
    let db = Arc::new(database(TABLE).await);
    let mut feed = Feed::start(&db, &["t"]).await;
    let writer = db.clone();
    let writing = tokio::spawn(async move {
        for id in 0..600 {
            writer.execute(&format!("INSERT INTO t VALUES ({id}, 0)")).await;
        }
    });
    let mut live = Vec::new();
    while changes(&live).count() < 100 {
        live.extend(feed.events().await);
    }
    let (boundary, seen) = (feed.live().await.watermark.clone(), changes(&live).count());
    let mut catch_up = feed.open(&feed.start, true).await.unwrap();
    assert_eq!(db.slots().await.len(), 2);
    let behind = catch_up.until(&boundary).await;
    writing.await.unwrap();
    live.extend(feed.events().await);

    let early = changes(&behind).filter(|change| change.position() <= boundary.position);
    let joined: Vec<_> =
        early.chain(changes(&live).skip(seen)).map(|change| (change.version(), line(change))).collect();
    assert_eq!(joined, changes(&live).map(|change| (change.version(), line(change))).collect::<Vec<_>>());
    assert_eq!(joined.len(), 600);

    // The copy pins no more than the slot does, and goes with its stream.
    feed.source.release(&boundary).await.unwrap();
    let moved = format!(
        "SELECT 1 FROM pg_replication_slots WHERE database = current_database() AND confirmed_flush_lsn = '{}'",
        boundary.position
    );
    crate::support::eventually("both slots move", async || (db.column(&moved).await.len() == 2).then_some(())).await;
    drop(catch_up);
    crate::support::eventually("the copy has gone", async || (db.slots().await.len() == 1).then_some(())).await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn the_head_covers_an_asynchronous_commit_and_is_reached_on_an_idle_server() {
    let server = PrivateServer::start(&["wal_writer_delay = 10s", "synchronous_commit = off"]).await;
    let db = server.database().await;
    db.execute(TABLE).await;
    let mut feed = Feed::start(&db, &["t"]).await;
    db.as_superuser("SELECT pg_create_logical_replication_slot('other', 'test_decoding')").await;
    for id in 0..20 {
        db.execute(&format!("INSERT INTO t VALUES ({id}, 0)")).await;
        let started = std::time::Instant::now();
        assert_eq!(feed.lines().await, [format!("insert t (*id={id} v=0)")]);
        assert!(started.elapsed().as_secs() < 8, "it did not wait for the WAL writer");
    }
    let seen =
        "SELECT DISTINCT split_part(data, ' ', 1) FROM pg_logical_slot_get_changes('other', NULL, NULL) ORDER BY 1";
    assert_eq!(db.as_superuser(seen).await, ["BEGIN", "COMMIT", "table"], "another reader is handed nothing of ours");
    db.as_superuser("SELECT pg_switch_wal()").await;
    assert_eq!(feed.lines().await, [""; 0]);

    // The watermark's time keeps up although its position stands.
    let then = feed.source.head().await.unwrap().time_micros;
    while feed.live().await.watermark.time_micros < then + 500_000 {
        feed.live().await.next().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn hostile_names_stay_names() {
    let db = database(
        r#"CREATE SCHEMA "a""b'; --\";
           CREATE TABLE "a""b'; --\"."T); DROP TABLE t; $1 ü" ("select" int PRIMARY KEY, "x"", 1 --" text);
           CREATE PUBLICATION "p'u""b,\" FOR TABLE "a""b'; --\"."T); DROP TABLE t; $1 ü""#,
    )
    .await;
    let table = "T); DROP TABLE t; $1 ü";
    let theirs = format!("{}?publication=p'u%22b,%5C", db.uri());
    for (id, source) in
        [source(&db.uri()), super::reader::source_of(&theirs, "000000000002", true)].into_iter().enumerate()
    {
        let mut feed = Feed::start_on(source, &[table]).await;
        db.execute(&format!(r#"INSERT INTO "a""b'; --\"."{table}" VALUES ({id}, 'v')"#)).await;
        assert_eq!(feed.lines().await, [format!(r#"insert {table} (*select={id} x", 1 --='v')"#)]);
        assert_eq!(super::reader::copy(&feed.source, table).await.len(), id + 1);
        assert_eq!(feed.source.audit(&[]).await.unwrap(), []);
    }
    assert_eq!(db.column("SELECT pubname FROM pg_publication_tables").await, [r#"p'u"b,\"#]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn other_encodings_arrive_as_text_or_else_as_bytes() {
    for (encoding, expected) in [("LATIN1", "'café'"), ("SQL_ASCII", "Bytes([99, 97, 102, 233])")] {
        let db = Database::create_with(&format!("ENCODING '{encoding}'")).await;
        db.execute("CREATE TABLE t (id int PRIMARY KEY, v text)").await;
        let mut feed = Feed::start(&db, &["t"]).await;
        db.execute(r"INSERT INTO t VALUES (1, E'caf\xe9')").await;
        assert_eq!(feed.lines().await, [format!("insert t (*id=1 v={expected})")]);
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_key_that_gains_a_generated_column_never_arrives_in_part() {
    let db = database(TABLE).await;
    let mut feed = Feed::start(&db, &["t"]).await;
    db.execute(
        "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD g int GENERATED ALWAYS AS (v) STORED, ADD PRIMARY KEY (id, g)",
    )
    .await;
    db.execute("INSERT INTO t VALUES (1, 1), (1, 2)").await;
    if db.version().await < 18 {
        assert_eq!(
            feed.lines().await,
            ["NeedsCopy: the key of public.t has the generated column g, which is not sent"]
        );
        feed.assert_broken(tidemill::ErrorKind::Prerequisite, &["generated column g"]).await;
    } else {
        assert_eq!(feed.lines().await, ["insert t (*id=1 v=1 *g=1)", "insert t (*id=1 v=2 *g=2)"]);
    }
}
