//! Only what has committed is delivered, once, and what cannot be expressed stops the tables that it may touch.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tidemill::{Changefeed, ErrorKind, Event, ReadRequest, Runtime, Source, TableName};

use super::{TABLE, Tap, source};
use crate::postgres::reader::{assert_error, changes};
use crate::support::mysql::{Flavor, Server, on_both};
use crate::support::proxy::{Proxy, filter, listener};

on_both!(
    it_keeps_the_contract_of_a_source,
    xa_rows_arrive_at_their_commit_or_never,
    a_large_compressed_transaction_resumes_from_its_start,
    a_session_that_logs_less_is_understood_or_stops_the_table,
    statements_reach_only_their_own_tables,
);

fn inserts(ids: &[i32]) -> Vec<String> {
    ids.iter().map(|id| format!("insert t (*id={id} v=0)")).collect()
}

async fn it_keeps_the_contract_of_a_source(flavor: Flavor) {
    let server = Server::start(flavor, &[]).await;
    let mut sql = server.connect().await;
    for mode in ["gtid", "file"] {
        sql.execute(&format!("CREATE TABLE {mode}s (id serial PRIMARY KEY, note text)")).await;
        let insert = async |count| {
            sql.execute(&format!(
                "INSERT INTO {mode}s (note) VALUES {}; FLUSH LOCAL BINARY LOGS",
                vec!["('x')"; count].join(",")
            ))
            .await
        };
        let (source, table) =
            (source(&format!("{}?position={mode}", server.uri())), TableName::new("shop", format!("{mode}s")));
        tidemill::testkit::conformance::check_source(&source, &table, insert).await.unwrap();
    }
}

/// M4.
async fn xa_rows_arrive_at_their_commit_or_never(flavor: Flavor) {
    let server = Server::start(flavor, &[]).await;
    server.execute(&format!("{TABLE}; CREATE TABLE plain (id int) ENGINE = MyISAM")).await;
    let prepare = async |xid: &str, id: i32| {
        let mut sql = server.connect().await;
        sql.execute(&format!("XA START {xid}; INSERT INTO t VALUES ({id}, 0); XA END {xid}; XA PREPARE {xid}")).await;
        sql
    };
    for (mode, base) in [("gtid", 0), ("file", 10)] {
        let mut before_the_start = prepare("'early'", base + 1).await;
        server.execute("FLUSH BINARY LOGS").await;
        let mut tap = Tap::new(&format!("{}?position={mode}", server.uri())).await;
        let (mut kept, mut undone) = (prepare("'k', 'branch', 7", base + 2).await, prepare("'u'", base + 3).await);
        server.execute(&format!("INSERT INTO t VALUES ({}, 0)", base + 4)).await;
        assert_eq!(tap.lines().await, inserts(&[base + 4]));
        assert!(
            tap.at.token.as_ref().unwrap().contains("prepared"),
            "a resume token stays before a prepared transaction"
        );

        undone.execute("XA ROLLBACK 'u'").await;
        kept.execute("XA COMMIT 'k', 'branch', 7").await;
        before_the_start.execute("XA COMMIT 'early'").await;
        kept.execute(&format!(
            "XA START 'o'; INSERT INTO t VALUES ({}, 0); XA END 'o'; XA COMMIT 'o' ONE PHASE",
            base + 5
        ))
        .await;
        assert_eq!(tap.lines().await, inserts(&[base + 2, base + 1, base + 5]));
        assert!(!tap.at.token.as_ref().unwrap().contains("prepared"));
    }

    // With a table that cannot roll back, MariaDB logs the rows after a savepoint although they are undone.
    if flavor == Flavor::MySql {
        let steps = ["ON_PERMISSIVE", "OFF_PERMISSIVE", "OFF"].map(|mode| format!("SET GLOBAL gtid_mode = {mode};"));
        server.execute(&format!("{} SET GLOBAL enforce_gtid_consistency = OFF", steps.concat())).await;
    }
    let mut tap = Tap::new(&server.uri()).await;
    let work = "BEGIN; INSERT INTO t VALUES (21, 0); SAVEPOINT `a b`; INSERT INTO t VALUES (22, 0); INSERT INTO plain VALUES (1);
                ROLLBACK TO `A b`; INSERT INTO t VALUES (23, 0); COMMIT";
    server.execute(work).await;
    assert_eq!(tap.lines().await, [vec!["insert plain (id=1)".to_owned()], inserts(&[21, 23])].concat());
    let mut sql = server.connect().await;
    let newest = sql.column("SHOW BINARY LOGS").await.pop().unwrap();
    let logged = sql.rows(&format!("SHOW BINLOG EVENTS IN '{newest}'")).await;
    assert_eq!(logged.iter().any(|it| it[5].starts_with("ROLLBACK TO")), flavor == Flavor::MariaDb);
}

/// M1, M2 and M3.
async fn a_large_compressed_transaction_resumes_from_its_start(flavor: Flavor) {
    let option = if flavor == Flavor::MySql { "--binlog-transaction-compression" } else { "--log-bin-compress" };
    let server = Server::start(flavor, &[option]).await;
    let mut sql = server.connect().await;
    sql.execute("CREATE TABLE t (id serial PRIMARY KEY, body text)").await;
    let taps = [Tap::new(&server.uri()).await, Tap::new(&format!("{}?position=file", server.uri())).await];
    let doubling = "INSERT INTO t (body) SELECT body FROM t;".repeat(12);
    sql.execute(&format!(
        "BEGIN; INSERT INTO t (body) VALUES (REPEAT('x', 600)); {doubling} COMMIT; TRUNCATE /* {:300} */ t",
        ""
    ))
    .await;
    assert!(
        sql.rows("SHOW BINLOG EVENTS")
            .await
            .iter()
            .any(|it| it[2].contains("compressed") || it[2] == "Transaction_payload")
    );

    for mut tap in taps {
        let mut stream = tap.source.read(ReadRequest { after: tap.at.clone(), catch_up: false }).await.unwrap();
        let first = loop {
            match stream.next().await.unwrap() {
                Event::Block(block) if !block.is_empty() => break block,
                _ => {}
            }
        };
        let version = first.changes().next().unwrap().version();
        assert!(first.watermark().position < version.position, "the transaction is handed out before its end");
        tap.at = first.watermark().clone();
        let events = tap.events().await.unwrap();
        let all: Vec<_> = changes(&events).collect();
        assert_eq!((all.len(), all[0].version(), all[4096].op()), (4097, version, tidemill::Op::Truncate));
    }
}

/// M6.
async fn a_session_that_logs_less_is_understood_or_stops_the_table(flavor: Flavor) {
    let server = Server::start(flavor, &[]).await;
    server.execute("CREATE TABLE t (id int PRIMARY KEY, v int, w int DEFAULT 5); INSERT INTO t VALUES (1, 1, 1)").await;
    let mut tap = Tap::new(&server.uri()).await;
    server.execute("SET binlog_row_image = MINIMAL; UPDATE t SET v = 2; DELETE FROM t").await;
    assert_eq!(
        tap.lines().await,
        ["update t (*id=1 v=Absent w=Absent) (*id=1 v=2 w=Unchanged)", "delete t (*id=1 v=Absent w=Absent)"]
    );

    for (work, words) in [
        ("SET binlog_row_image = MINIMAL; INSERT INTO t (id) VALUES (2)", "an insert leaves out columns of shop.t"),
        ("SET binlog_format = STATEMENT; UPDATE t SET v = 3", "logged as text"),
        (
            "SET GLOBAL binlog_row_metadata = MINIMAL; UPDATE t SET v = 4; SET GLOBAL binlog_row_metadata = FULL",
            "shop.t was logged while",
        ),
    ] {
        server.execute(work).await;
        let lines = tap.lines().await;
        assert!(matches!(&lines[..], [line] if line.starts_with("NeedsCopy") && line.contains(words)), "{lines:?}");
    }
}

async fn statements_reach_only_their_own_tables(flavor: Flavor) {
    let server = Server::start(flavor, &[]).await;
    server
        .execute(&format!("{TABLE}; CREATE TABLE u LIKE t; CREATE DATABASE other; CREATE TABLE other.t LIKE t"))
        .await;
    let runtime = Runtime::builder().ephemeral().start().await.unwrap();
    let mut batches = runtime
        .subscribe(Changefeed::new("t", server.uri()).snapshot(tidemill::Snapshot::Never).tables(["shop.t"]))
        .await
        .unwrap();
    for (id, table) in [("u", "shop.u"), ("other", "other.t")] {
        runtime.create(Changefeed::new(id, server.uri()).tables([table]).sink("blackhole://")).await.unwrap();
    }
    let work =
        "SET sql_mode = ANSI_QUOTES; CREATE TABLE \"x\" LIKE u; RENAME TABLE \"u\" TO old, x TO u; DROP DATABASE other;
                INSERT INTO t VALUES (1, 1); ALTER TABLE t DROP v, ADD w text; INSERT INTO t VALUES (2, 'two')";
    server.execute(work).await;
    let mut seen = Vec::new();
    while seen.len() < 3 {
        let batch = batches.next().await.unwrap().unwrap();
        seen.extend(batch.changes().map(crate::postgres::reader::line));
        batch.ack();
    }
    assert_eq!(seen, ["insert t (*id=1 v=1)", "ddl t", "insert t (*id=2 w='two')"]);
    for id in ["u", "other"] {
        runtime.caught_up(id).await.unwrap();
        assert_eq!(runtime.faults(id), []);
    }
    runtime.shutdown().await.unwrap();
}

/// L2 and M3: a proxy damages a compressed transaction, or turns an event into one of an unknown type.
#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn damage_is_never_passed_over_on_mysql() {
    const ZSTD: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
    let server = Server::start(Flavor::MySql, &[]).await;
    server.execute(TABLE).await;
    let retypes = Arc::new(AtomicBool::new(false));
    let (port, flag) = (u32::from(server.port).to_le_bytes(), retypes.clone());
    let proxy = Proxy::start(listener(), &server.address(), move |client, server| {
        let flag = flag.clone();
        filter(client, server, move |_, mut bytes| {
            let insert = [&[30][..], &port].concat();
            let mark = if flag.load(Ordering::Relaxed) { &insert[..] } else { &ZSTD };
            bytes.windows(mark.len()).position(|it| it == mark).into_iter().for_each(|at| bytes[at] = 99);
            async { bytes }
        })
    });
    let uri = format!("{}?ssl-mode=DISABLED", server.uri().replace(&server.address(), &proxy.address));
    for (id, checksum, words) in [(1, "CRC32", "fails its checksum"), (2, "NONE", "cannot be inflated")] {
        server.execute(&format!("SET GLOBAL binlog_checksum = {checksum}")).await;
        let mut tap = Tap::new(&uri).await;
        server.execute(&format!("SET binlog_transaction_compression = ON; INSERT INTO t VALUES ({id}, 0)")).await;
        assert_error(&tap.events().await.unwrap_err(), ErrorKind::Data, &[words]);
    }
    let mut tap = Tap::new(&uri).await;
    retypes.store(true, Ordering::Relaxed);
    server.execute("INSERT INTO t VALUES (3, 0)").await;
    assert!(matches!(&tap.lines().await[..], [line] if line.contains("an event of type 99")));
}
