//! The ways in which copies are known to go wrong. S4 is in `reading`.

use tidemill::{Changefeed, ErrorKind, Op, Runtime, State};

use super::{copying, mid_copy, wide_table};
use crate::postgres::reader::{assert_error, line};
use crate::sql::{Db, Engine, FEED, assert_same, cases, on_each, start, try_catch_up};
use crate::support::eventually;
use crate::support::postgres::PrivateServer;

const SLOW: u64 = 400_000;

on_each!(
    s1_the_rows_and_the_stream_meet_exactly,
    s5_a_row_looks_the_same_by_both_paths,
    s8_a_rejected_last_row_is_not_done
);
on_each!(s8_a_table_rewritten_in_mid_copy_loses_nothing);

/// Without a key, a change that both the rows and the stream had would be counted twice.
async fn s1_the_rows_and_the_stream_meet_exactly(engine: Engine) {
    let (source, target) = Db::pair(engine, Engine::Postgres).await;
    let identity = if source.is_postgres() { "ALTER TABLE log REPLICA IDENTITY FULL;" } else { "" };
    source.execute(&format!("CREATE TABLE log (n int); {identity} INSERT INTO log VALUES (0)")).await;
    let done = std::cell::Cell::new(false);
    let write = async || {
        let mut session = source.connect().await;
        for n in (0..).take_while(|_| !done.get()) {
            session.rows(&format!("INSERT INTO log VALUES ({n})")).await;
        }
    };
    let copy = async {
        let runtime = start(copying(&source, &target.uri())).await;
        for _ in 0..3 {
            try_catch_up(&runtime).await.unwrap();
            runtime.resync(FEED, ["shop.log"]).await.unwrap();
        }
        try_catch_up(&runtime).await.unwrap();
        done.set(true);
        runtime
    };
    let (runtime, ..) = tokio::join!(copy, write(), write(), write());
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["log"]).await;
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn s2_a_commit_that_is_logged_and_not_yet_visible_is_kept() {
    let server = PrivateServer::start(&["synchronous_standby_names='absent'", "synchronous_commit=local"]).await;
    let (source, target) = (Db::Postgres(server.database().await), Db::new(Engine::Postgres).await);
    source.execute(&format!("CREATE SCHEMA shop; {}", wide_table("shop.t", 3_000))).await;
    let runtime = start(copying(&source, &target.uri()).catch_up_rate(SLOW)).await;
    let Db::Postgres(database) = &source else { unreachable!() };
    let waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    mid_copy(&runtime).await;
    // Once before a copy is resumed, and once before it is ordered.
    for resyncs in [false, true] {
        runtime.pause(FEED).await.unwrap();
        let stalled = source.execute("SET synchronous_commit = on; UPDATE t SET n = n + 1 WHERE id IN (1, 3000)");
        let go_on = async {
            eventually("the commit waits", async || {
                database.as_superuser(&format!("SELECT pid {waiting}")).await.pop()
            })
            .await;
            if resyncs { runtime.resync(FEED, ["shop.t"]).await } else { runtime.resume(FEED).await }.unwrap();
            if resyncs {
                let error =
                    eventually("the copy says why it waits", async || runtime.status(FEED).unwrap().error).await;
                assert_error(&error, ErrorKind::Unavailable, &["waits for backend", "shop.t", "synchronous standbys"]);
            } else {
                let rows = || runtime.status(FEED).unwrap().copy.map_or(3_000, |copy| copy.rows);
                eventually("the rest is read without the commit", async || (rows() == 3_000).then_some(())).await;
            }
            database.as_superuser(&format!("SELECT pg_cancel_backend(pid) {waiting}")).await;
        };
        tokio::join!(stalled, go_on);
        runtime.create(copying(&source, &target.uri())).await.unwrap();
        try_catch_up(&runtime).await.unwrap();
        assert_same(&source, &target, &["t"]).await;
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn s3_values_that_an_update_does_not_send_survive() {
    for moves in ["", "UPDATE t SET id = -1 WHERE id = 2999; UPDATE t SET id = 9999 WHERE id = 2"] {
        let (source, target) = Db::pair(Engine::Postgres, Engine::Postgres).await;
        let toast = "ALTER TABLE t ALTER pad SET STORAGE EXTERNAL; UPDATE t SET pad = repeat(id::text, 9000) WHERE id < 3 OR id > 2998";
        source.execute(&format!("{}; {toast}", wide_table("t", 3_000))).await;
        let runtime = start(copying(&source, &target.uri()).catch_up_rate(SLOW)).await;
        mid_copy(&runtime).await;
        source.execute("UPDATE t SET n = 1 WHERE id IN (1, 3000)").await;
        runtime.pause(FEED).await.unwrap();
        source.execute(&format!("UPDATE t SET n = 2 WHERE id IN (1, 3000); {moves}")).await;
        runtime.create(copying(&source, &target.uri())).await.unwrap();
        try_catch_up(&runtime).await.unwrap();
        assert_same(&source, &target, &["t"]).await;
        let read_again = runtime.status(FEED).unwrap().changes_delivered >= 3_000;
        assert_eq!(read_again, !moves.is_empty());
        runtime.shutdown().await.unwrap();
    }
}

async fn s5_a_row_looks_the_same_by_both_paths(engine: Engine) {
    let db = Db::new(engine).await;
    let setup = match &db {
        Db::Postgres(database) => format!(
            "ALTER DATABASE {} SET TimeZone = 'Asia/Kolkata'; CREATE TYPE mood AS ENUM ('ok');
             CREATE TABLE t (id int PRIMARY KEY, n int, at timestamptz, e mood, b bytea, f real, s text[],
                             g int GENERATED ALWAYS AS (id * 2) STORED);
             INSERT INTO t VALUES (1, 0, '2020-01-01 00:30+00', 'ok', '\\x610000', 0.1, '{{é}}')",
            database.name()
        ),
        Db::MySql(_) => "SET GLOBAL time_zone = '+05:30';
             CREATE TABLE t (id int PRIMARY KEY, n int, at timestamp(3), e enum('ok'), s set('a', 'b'),
                             l text CHARACTER SET latin1, b binary(8), f float, g int AS (id * 2) STORED);
             INSERT INTO t VALUES (1, 0, '2020-01-01 00:30:00.25', 'ok', 'b,a', 'é€', x'610000', 0.1, DEFAULT)"
            .to_owned(),
    };
    db.execute(&setup).await;
    let runtime = Runtime::builder().ephemeral().start().await.unwrap();
    let (mut batches, mut lines) = (runtime.subscribe(Changefeed::new(FEED, db.uri())).await.unwrap(), Vec::new());
    while lines.len() < 4 {
        let batch = batches.next().await.unwrap().unwrap();
        lines.extend(
            batch
                .changes()
                .map(|change| (change.op(), change.version(), format!("{:?}", change.after()), line(change))),
        );
        batch.ack();
        if lines.len() == 3 {
            db.execute("UPDATE t SET n = 1").await;
        }
    }
    assert_eq!(Vec::from_iter(lines.iter().map(|line| line.0)), [Op::Reset, Op::Read, Op::ReadDone, Op::Update]);
    assert!(lines.is_sorted_by_key(|line| line.1.to_string()), "{lines:?}");
    assert_eq!(lines[1].2.replace("Int(0)", "Int(1)"), lines[3].2);
    runtime.shutdown().await.unwrap();
}

mod s6_rows_deleted_while_history_was_lost_do_not_survive {
    super::cases!(super::lost_history: on_postgres(Postgres), on_mariadb(MariaDb));
}

async fn lost_history(engine: Engine) {
    let ((source, target), folder) = (Db::pair(engine, engine).await, tempfile::tempdir().unwrap());
    source.execute(&wide_table("t", 9)).await;
    let start = async || {
        let runtime = Runtime::builder().data_dir(folder.path()).start().await.unwrap();
        runtime.create(copying(&source, &target.uri())).await.map(|()| runtime).unwrap()
    };
    let runtime = start().await;
    try_catch_up(&runtime).await.unwrap();
    runtime.shutdown().await.unwrap();
    source.execute("DELETE FROM t WHERE id = 5").await;
    eventually("the history is gone", async || match &source {
        Db::Postgres(database) => {
            let drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database() AND NOT active";
            database.column(drop).await.pop().map(|_| ())
        }
        Db::MySql(_) => {
            let purge = "FLUSH BINARY LOGS; PURGE BINARY LOGS BEFORE NOW() + INTERVAL 1 DAY; SHOW BINARY LOGS";
            (source.rows(purge).await.len() == 1).then_some(())
        }
    })
    .await;
    let runtime = start().await;
    assert_error(&runtime.ended(FEED).await.unwrap_err(), ErrorKind::HistoryGone, &["--resync"]);
    runtime.resync(FEED, ["*.*"]).await.unwrap();
    source.execute("UPDATE t SET n = 1").await;
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["t"]).await;
    runtime.remove(FEED).await.unwrap();
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn s7_an_open_transaction_is_named_and_nothing_stays_behind() {
    let (server, folder) = (PrivateServer::start(&[]).await, tempfile::tempdir().unwrap());
    let (database, runtime) =
        (server.database().await, Runtime::builder().data_dir(folder.path()).start().await.unwrap());
    database.execute(&wide_table("t", 9)).await;
    let writer = database.connect().await;
    let pid = crate::support::postgres::column(&writer, "BEGIN; DELETE FROM t; SELECT pg_backend_pid()").await.concat();
    let error = runtime.create(Changefeed::new(FEED, database.uri()).sink("blackhole://")).await.unwrap_err();
    assert_error(&error, ErrorKind::Unavailable, &[&format!("backend {pid}"), "pg_terminate_backend"]);
    assert_eq!((database.slots().await, database.publications().await), (vec![], vec![]));
    runtime.shutdown().await.unwrap();
}

async fn s8_a_rejected_last_row_is_not_done(engine: Engine) {
    let (source, target) = Db::pair(Engine::Postgres, engine).await;
    source.execute(&wide_table("t", 9_000)).await;
    target.execute("CREATE TABLE t (id int PRIMARY KEY, n int, pad text, CONSTRAINT low CHECK (id < 9000))").await;
    let runtime = start(copying(&source, &target.uri())).await;
    assert_error(&try_catch_up(&runtime).await.unwrap_err(), ErrorKind::Data, &["read", "id=9000", "low"]);
    let status = runtime.status(FEED).unwrap();
    assert_eq!((status.state, status.consistent_from, status.copy.unwrap().tables_done), (State::Failed, None, 0));
    target.execute("ALTER TABLE t DROP CONSTRAINT low").await;
    runtime.resume(FEED).await.unwrap();
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["t"]).await;
    runtime.shutdown().await.unwrap();
}

async fn s8_a_table_rewritten_in_mid_copy_loses_nothing(engine: Engine) {
    let (source, target) = Db::pair(engine, Engine::Postgres).await;
    source.execute(&wide_table("t", 20_000)).await;
    rewrite(source, target).await;

    let (source, target) = Db::pair(engine, Engine::Postgres).await;
    let keyless = wide_table("t", 20_000).replace(" PRIMARY KEY", "");
    source.execute(&(keyless + if source.is_postgres() { "; ALTER TABLE t REPLICA IDENTITY FULL" } else { "" })).await;
    rewrite(source, target).await;
}

async fn rewrite(source: Db, target: Db) {
    let runtime = start(copying(&source, &target.uri()).catch_up_rate(SLOW)).await;
    mid_copy(&runtime).await;
    source
        .execute(if source.is_postgres() {
            "ALTER TABLE t ALTER n TYPE int USING n + 1"
        } else {
            "ALTER TABLE t MODIFY n decimal(9, 0), FORCE"
        })
        .await;
    assert!(runtime.status(FEED).unwrap().copy.is_some_and(|copy| copy.rows < 15_000), "the copy makes way");
    source.execute("DELETE FROM t WHERE id % 100 = 0").await;
    runtime.create(copying(&source, &target.uri())).await.unwrap();
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["t"]).await;
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn s8_row_security_and_a_missing_privilege_are_errors_before_and_in_mid_copy() {
    let (source, target) = Db::pair(Engine::Postgres, Engine::Postgres).await;
    source.execute(&wide_table("t", 3_000)).await;
    let runtime = Runtime::builder().ephemeral().start().await.unwrap();
    let obstacles = [
        (
            "ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
            "ALTER TABLE t DISABLE ROW LEVEL SECURITY",
        ),
        ("REVOKE SELECT ON t FROM CURRENT_USER", "GRANT SELECT ON t TO CURRENT_USER"),
    ];
    for is_created in [false, true] {
        for (hide, show) in obstacles {
            source.execute(hide).await;
            let error = match is_created {
                false => runtime.create(copying(&source, &target.uri())).await.unwrap_err(),
                true => runtime.resume(FEED).await.and(try_catch_up(&runtime).await).unwrap_err(),
            };
            assert_error(&error, ErrorKind::Denied, &["shop.t", "GRANT SELECT", "BYPASSRLS"]);
            source.execute(show).await;
        }
        runtime
            .create(copying(&source, &target.uri()).catch_up_rate(if is_created { u64::MAX } else { SLOW }))
            .await
            .unwrap();
        if !is_created {
            mid_copy(&runtime).await;
            runtime.pause(FEED).await.unwrap();
        }
    }
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["t"]).await;
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn s8_a_table_that_mysql_hides_in_mid_copy_is_not_taken_for_dropped() {
    let (source, target) = Db::pair(Engine::MySql, Engine::Postgres).await;
    let Db::MySql(server) = &source else { unreachable!() };
    let (user, tables) = ("cdc@'127.0.0.1'", format!("{}; {}", wide_table("a", 1), wide_table("t", 3_000)));
    let grant = |table| format!("GRANT SELECT ON shop.{table} TO {user}");
    source.execute(&format!("{tables}; REVOKE SELECT ON *.* FROM {user}; {}; {}", grant("a"), grant("t"))).await;
    let feed = || Changefeed::new(FEED, server.uri()).sink(target.uri());
    let runtime = start(feed().catch_up_rate(SLOW)).await;
    mid_copy(&runtime).await;
    runtime.pause(FEED).await.unwrap();
    source.execute(&format!("REVOKE SELECT ON shop.t FROM {user}")).await;
    runtime.resume(FEED).await.unwrap();
    let stands = async || Some(runtime.status(FEED).unwrap()).filter(|it| it.error.is_some() || it.copy.is_none());
    let status = eventually("the copy gets no further", stands).await;
    assert!(status.consistent_from.is_none() && status.error.unwrap().remedy().contains("GRANT SELECT"));
    source.execute(&grant("t")).await;
    runtime.create(feed()).await.unwrap();
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["t"]).await;
    runtime.shutdown().await.unwrap();
}
