//! What is created on the server, and that all of it goes again.

use tidemill::postgres::{LeftoverKind, cleanup, leftovers};
use tidemill::{ErrorKind, Source};

use super::reader::{Feed, OWNER, TABLE, assert_error, database, source_of};
use crate::support::eventually;

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn removal_leaves_nothing_and_may_be_repeated() {
    for durable in [true, false] {
        let db = database(TABLE).await;
        let mut feed = Feed::start_on(source_of(&db.uri(), OWNER, durable), &["t"]).await;
        let name = db.column(&format!("SELECT 'tidemill_{OWNER}_' || oid FROM pg_database WHERE datname = user")).await;
        assert_eq!((&db.slots().await, &db.publications().await), (&name, &name));
        drop((feed.open(&feed.start, true).await.unwrap(), feed.open(&feed.start, false).await.unwrap()));
        for _ in 0..2 {
            feed.source.remove().await.unwrap();
            assert_eq!((db.slots().await, db.publications().await), (vec![], vec![]));
        }
        feed = Feed::start_on(feed.source, &["t"]).await;
        db.execute("INSERT INTO t VALUES (1, 1)").await;
        assert_eq!(feed.lines().await, ["insert t (*id=1 v=1)"]);
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_temporary_slot_outlives_its_streams_and_not_its_source() {
    let db = database(TABLE).await;
    let mut feed = Feed::start_on(source_of(&db.uri(), OWNER, false), &["t"]).await;
    db.execute("INSERT INTO t VALUES (1, 1)").await;
    for _ in 0..3 {
        assert_eq!(feed.lines().await, ["insert t (*id=1 v=1)"]);
        feed.live = None;
    }
    eventually("one slot is left", async || (db.slots().await.len() == 1).then_some(())).await;

    db.execute("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = user").await;
    eventually("the slot has gone", async || db.slots().await.is_empty().then_some(())).await;
    assert_error(&feed.open(&feed.start, false).await.err().unwrap(), ErrorKind::HistoryGone, &["no longer exists"]);
    feed.source.close().await;
    assert_eq!(db.publications().await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_capture_sweeps_the_publications_of_dead_temporary_owners_only() {
    let db = database(TABLE).await;
    let start = async |owner, durable| Feed::start_on(source_of(&db.uri(), owner, durable), &["t"]).await;
    let _running = start("00000000000a", false).await;
    drop((start("00000000000b", true).await, start("00000000000c", false).await));
    let uri = db.uri().parse().unwrap();
    let active = async || leftovers(&uri, None).await.unwrap().iter().filter(|object| object.active).count();
    eventually("two owners have gone", async || (active().await == 2).then_some(())).await;
    assert_eq!(db.publications().await.len(), 3);

    let _new = start("00000000000d", true).await;
    let owners: String = db.publications().await.iter().map(|name| &name[20..21]).collect();
    assert_eq!(owners, "abd");
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn cleanup_removes_what_stopped_owners_left_and_nothing_else() {
    let db = database(&format!("{TABLE}; CREATE PUBLICATION tidemill_by_hand")).await;
    let elsewhere = database(TABLE).await;
    Feed::start(&elsewhere, &["t"]).await.source.close().await;
    let _running = Feed::start_on(source_of(&db.uri(), "00000000000a", true), &["t"]).await;
    Feed::start(&db, &["t"]).await.source.close().await;
    db.execute("INSERT INTO t SELECT generate_series(1, 1000)").await;

    let uri = db.uri().parse().unwrap();
    let found = leftovers(&uri, None).await.unwrap();
    let summary: Vec<_> = found.iter().map(|object| (object.kind, object.owner.as_str(), object.active)).collect();
    let (slot, publication) = (LeftoverKind::Slot, LeftoverKind::Publication);
    let running = "00000000000a";
    assert_eq!(
        summary,
        [(slot, running, true), (publication, running, true), (slot, OWNER, false), (publication, OWNER, false)]
    );
    assert!(found[2].retained_bytes > 50_000 && !found[2].temporary);
    assert_eq!(found[3].tables, ["public.t"]);

    let done = cleanup(&uri, None).await.unwrap();
    assert_eq!((done.removed.len(), done.kept.len(), done.removed[0].owner.as_str()), (2, 2, OWNER));
    assert_eq!((db.slots().await.len(), db.publications().await.len(), elsewhere.slots().await.len()), (1, 2, 1));
}
