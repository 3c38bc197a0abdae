//! Resuming: after a failover, at a named position, and where the log has a gap.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tidemill::{ErrorKind, Event, ReadRequest, Source, Watermark};

use super::{TABLE, Tap, source};
use crate::postgres::reader::{assert_error, changes};
use crate::support::eventually;
use crate::support::mysql::{Flavor, PASSWORD, Server, on_both};
use crate::support::proxy::{Proxy, filter, listener};

on_both!(a_promoted_replica_carries_on_at_the_same_positions, a_purged_or_reset_log_is_a_gap);

/// M1.
async fn a_promoted_replica_carries_on_at_the_same_positions(flavor: Flavor) {
    let (primary, replica) = tokio::join!(Server::start(flavor, &[]), Server::start_empty(flavor, &[]));
    let mut sql = replica.connect_to(None).await.unwrap();
    let follow = match flavor {
        Flavor::MySql => {
            "CHANGE REPLICATION SOURCE TO SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1, SOURCE_HOST = '127.0.0.1', SOURCE_USER = 'cdc', SOURCE_"
        }
        Flavor::MariaDb => {
            "CHANGE MASTER TO MASTER_USE_GTID = slave_pos, MASTER_HOST = '127.0.0.1', MASTER_USER = 'cdc', MASTER_"
        }
    };
    let prefix = &follow[follow.len() - 7..];
    sql.execute(&format!("{follow}PORT = {}, {prefix}PASSWORD = '{PASSWORD}'; FLUSH LOCAL BINARY LOGS", primary.port))
        .await;
    let mut tap = Tap::new(&primary.uri()).await;
    let (identity, successor) = (tap.source.identify().await.unwrap(), source(&replica.uri()));
    assert!(!successor.continues(&identity).await.unwrap());
    sql.execute("START REPLICA").await;

    primary.execute(&format!("{TABLE}; INSERT INTO t VALUES (1, 0)")).await;
    tap.lines().await;
    let checkpoint = tap.at.clone();
    // From a second origin.
    let foreign = if flavor == Flavor::MySql {
        "gtid_next = 'aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa:tag:7'"
    } else {
        "gtid_domain_id = 9"
    };
    primary.execute(&format!("SET {foreign}; INSERT INTO t VALUES (2, 0)")).await;
    let versions = |events: &[Event]| Vec::from_iter(changes(events).map(|change| change.version()));
    let delivered = versions(&tap.events().await.unwrap());
    eventually("the replica has it", async || {
        (sql.try_rows("SELECT id FROM shop.t").await.ok()?.len() == 2).then_some(())
    })
    .await;
    sql.execute("STOP REPLICA").await;
    let shared = tap.at.clone();
    primary.execute("INSERT INTO t VALUES (3, 0)").await;
    tap.lines().await;

    sql.execute("INSERT INTO shop.t VALUES (4, 0); INSERT INTO shop.t VALUES (5, 0)").await;
    assert!(successor.continues(&identity).await.unwrap());
    let mut after = Tap { source: successor, at: checkpoint };
    let carried_on = versions(&after.events().await.unwrap());
    assert_eq!((carried_on.len(), &carried_on[..1]), (3, &delivered[..]));
    after.at = shared;
    assert_eq!(after.lines().await, ["insert t (*id=4 v=0)", "insert t (*id=5 v=0)"]);
    // The replica never got row 3.
    after.at = tap.at;
    assert_eq!(after.events().await.unwrap_err().kind(), ErrorKind::HistoryGone);
}

/// M7.
async fn a_purged_or_reset_log_is_a_gap(flavor: Flavor) {
    let server = Server::start(flavor, &[]).await;
    let mut sql = server.connect().await;
    sql.execute(TABLE).await;
    for mode in ["gtid", "file"] {
        let mut tap = Tap::new(&format!("{}?position={mode}", server.uri())).await;
        let start = tap.at.clone();
        sql.execute("INSERT INTO t VALUES (1, 0); FLUSH BINARY LOGS; DELETE FROM t").await;
        // As a user names it, without a token.
        tap.at = Watermark::at(start.position);
        assert_eq!(tap.lines().await, ["insert t (*id=1 v=0)", "delete t (*id=1 v=0)"]);
        let end = tap.at.clone();

        eventually("the old files are purged", async || {
            let files = sql.column("SHOW BINARY LOGS").await;
            sql.execute(&format!("PURGE BINARY LOGS TO '{}'", files.last().unwrap())).await;
            (files.len() == 1).then_some(())
        })
        .await;
        for at in [start.clone(), Watermark::at(start.position)] {
            tap.at = at;
            assert_eq!(tap.events().await.unwrap_err().kind(), ErrorKind::HistoryGone, "{mode}");
        }

        // A file's time counts seconds.
        let second = sql.column("SELECT UNIX_TIMESTAMP()").await;
        eventually("a second has begun", async || {
            (sql.column("SELECT UNIX_TIMESTAMP()").await != second).then_some(())
        })
        .await;
        sql.execute(if flavor == Flavor::MySql { "RESET BINARY LOGS AND GTIDS" } else { "RESET MASTER" }).await;
        sql.execute(&"INSERT INTO t VALUES (1, 0); DELETE FROM t; FLUSH BINARY LOGS;".repeat(10)).await;
        tap.at = end;
        assert_error(&tap.events().await.unwrap_err(), ErrorKind::HistoryGone, &["was reset"]);
    }
}

/// M7.
#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn an_idle_server_has_heartbeats_and_a_silent_one_is_a_fault() {
    let (server, is_frozen) = (Server::start(Flavor::MariaDb, &[]).await, Arc::new(AtomicBool::new(false)));
    let flag = is_frozen.clone();
    let proxy = Proxy::start(listener(), &server.address(), move |client, server| {
        let flag = flag.clone();
        filter(client, server, move |_, bytes| {
            std::future::ready(if flag.load(Ordering::Relaxed) { Vec::new() } else { bytes })
        })
    });
    let tap = Tap::new(&server.uri().replace(&server.address(), &proxy.address)).await;
    let mut stream = tap.source.read(ReadRequest { after: tap.at.clone(), catch_up: false }).await.unwrap();
    while !matches!(stream.next().await.unwrap(), Event::Block(block) if block.watermark().time_micros > tap.at.time_micros + 500_000)
    {
    }
    is_frozen.store(true, Ordering::Relaxed);
    let error = loop {
        if let Err(error) = stream.next().await {
            break error;
        }
    };
    assert_error(&error, ErrorKind::Unavailable, &["went silent"]);
}
