//! The embedding API on real threads and files, with the `memory` source.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use tidemill::{
    Batch, Batches, Changefeed, Error, ErrorKind, Field, MemorySource, Op, Ordering, Position, Result, Runtime, Sink,
    SinkContext, Snapshot, State, Value, Version, async_trait,
};
use tokio::time::timeout;

use crate::support::memory::{Delivered, Mood, Recorder, Tables};
use crate::support::{PATIENCE, eventually};

fn feed() -> Changefeed {
    Changefeed::new("feed", "memory://").snapshot(Snapshot::Never)
}

async fn next(batches: &mut Batches) -> Batch {
    timeout(PATIENCE, batches.next()).await.expect("no batch came").unwrap().expect("the stream ended")
}

fn ids(batch: &Batch) -> Vec<i64> {
    batch.changes().map(|change| Delivered::from(change).id).collect()
}

/// Takes and acknowledges batches until `count` rows have come.
async fn take(batches: &mut Batches, count: usize) -> Vec<i64> {
    let mut rows = Vec::new();
    while rows.len() < count {
        let batch = next(batches).await;
        rows.extend(ids(&batch));
        batch.ack();
    }
    rows
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[tokio::test]
async fn a_host_gets_typed_rows_and_a_key_change_as_a_delete_and_an_insert() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Row {
        id: i64,
        filler: Field<String>,
    }
    let tables = Tables::new(MemorySource::new(), 1);
    let runtime = tables.builder().ephemeral().start().await.unwrap();
    let mut batches = runtime.subscribe(feed().tables(["app.t0"])).await.unwrap();
    let (table, row) = (&tables.tables[0], |id, filler| [Value::Int(id), filler]);
    let transaction = tables.source.transaction().insert(table, row(1, Value::Text("a")));
    transaction.update(table, row(1, Value::Absent), row(2, Value::Unchanged)).truncate(table).commit().unwrap();

    let batch = next(&mut batches).await;
    let changes: Vec<_> = batch.changes().collect();
    assert_eq!(
        changes.iter().map(|change| change.op()).collect::<Vec<_>>(),
        [Op::Insert, Op::Delete, Op::Insert, Op::Truncate]
    );
    assert!(changes.is_sorted_by(|a, b| a.version().to_string() < b.version().to_string()));
    assert!(batch.ends_transaction() && changes[0].table() == "app.t0");
    assert_eq!(changes[0].after_as::<Row>().unwrap(), Row { id: 1, filler: Field::Value("a".to_owned()) });
    assert_eq!((changes[1].key_as::<i64>().unwrap(), changes[2].key_as::<i64>().unwrap()), (1, 2));
    assert_eq!(changes[2].before_as::<Row>().unwrap().id, 1);
    assert_eq!(batch.source_changes().nth(1).unwrap().op(), Op::Update);
}

#[tokio::test]
async fn only_the_acknowledged_prefix_counts_and_a_dropped_batch_comes_again() {
    let mut tables = Tables::new(MemorySource::new(), 1);
    let runtime = tables.builder().ephemeral().start().await.unwrap();
    let mut batches = runtime.subscribe(feed()).await.unwrap();
    let (mut held, mut positions) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        positions.push(tables.write([0], 1));
        held.push(next(&mut batches).await);
    }
    let [first, second, third] = held.try_into().unwrap();
    third.ack();
    first.ack();
    eventually("the first is stored", async || (runtime.status("feed")?.checkpoint == positions[0]).then_some(()))
        .await;
    tables.write([0], 1);
    drop(second);
    assert_eq!(take(&mut batches, 3).await, [1, 2, 3]);
}

#[tokio::test]
async fn next_is_cancel_safe() {
    let mut tables = Tables::new(MemorySource::new(), 1);
    let runtime = tables.builder().ephemeral().start().await.unwrap();
    let mut batches = runtime.subscribe(feed()).await.unwrap();
    let mut rows = Vec::new();
    while rows.len() < 200 {
        if tables.written[0] < 200 {
            tables.write([0], 1);
        }
        if let Ok(batch) = timeout(Duration::ZERO, batches.next()).await {
            let batch = batch.unwrap().unwrap();
            rows.extend(ids(&batch));
            batch.ack();
        }
    }
    assert_eq!(rows, Vec::from_iter(0..200));
}

#[tokio::test]
async fn a_host_may_hold_a_huge_transaction_until_it_ends() {
    let mut tables = Tables::new(MemorySource::new(), 1);
    let runtime = tables.builder().ephemeral().memory_budget(256 << 10).disk_cap(1 << 20).start().await.unwrap();
    let mut batches = runtime.subscribe(feed().memory_quota(64 << 10)).await.unwrap();
    tables.write([0; 8_000], 1000);
    // The first time they are all dropped, and the store has long given them up.
    for acknowledge in [false, true] {
        let mut held = vec![next(&mut batches).await];
        while !held.last().unwrap().ends_transaction() {
            held.push(next(&mut batches).await);
        }
        assert!(held.len() > 4);
        assert_eq!(held.iter().flat_map(ids).collect::<Vec<_>>(), Vec::from_iter(0..8_000));
        held.into_iter().filter(|_| acknowledge).for_each(Batch::ack);
    }
    runtime.caught_up("feed").await.unwrap();
}

#[tokio::test]
async fn a_restart_resumes_after_what_was_acknowledged() {
    let (mut tables, dir) = (Tables::new(MemorySource::new(), 1), tempfile::tempdir().unwrap());
    let runtime = tables.builder().data_dir(dir.path()).start().await.unwrap();
    let mut batches = runtime.subscribe(feed()).await.unwrap();
    let acknowledged = tables.write([0, 0], 1);
    take(&mut batches, 2).await;
    tables.write([0], 1);
    runtime.shutdown().await.unwrap();
    assert!(batches.next().await.unwrap().is_none());
    assert_refused(runtime.resume("feed").await, ErrorKind::Interrupted, "shut down");

    tables.write([0], 1);
    let runtime = tables.builder().data_dir(dir.path()).start().await.unwrap();
    let status = runtime.status("feed").unwrap();
    assert_eq!(
        (status.state, status.checkpoint, tables.source.released()),
        (State::Stopped, acknowledged, acknowledged)
    );
    assert_eq!(take(&mut runtime.subscribe(feed()).await.unwrap(), 2).await, [2, 3]);

    // That subscription is dropped by now, so another may take its place, but only one.
    tables.write([0], 1);
    let mut batches = runtime.subscribe(feed()).await.unwrap();
    assert_refused(runtime.subscribe(feed()).await, ErrorKind::Config, "already has a subscriber");
    assert_eq!(take(&mut batches, 1).await, [4]);
}

#[tokio::test]
async fn a_stored_changefeed_finds_its_sink_and_epochs_rise_across_restarts() {
    let (mut tables, dir, sink) =
        (Tables::new(MemorySource::new(), 3), tempfile::tempdir().unwrap(), Recorder::default());
    let (builder, changefeed) = sink.register(tables.builder().data_dir(dir.path()), "feed");
    for start in 0..3 {
        let runtime = builder.clone().start().await.unwrap();
        if start == 0 {
            runtime.create(changefeed.clone().ordering(Ordering::Table)).await.unwrap();
        }
        tables.write([0, 1, 2], 1);
        runtime.caught_up("feed").await.unwrap();
        runtime.shutdown().await.unwrap();
        tables.write([1], 1);
    }
    let runtime = builder.start().await.unwrap();
    runtime.pause("feed").await.unwrap();
    assert_eq!(runtime.status("feed").unwrap().state, State::Stopped);
    runtime.resume("feed").await.unwrap();
    runtime.caught_up("feed").await.unwrap();
    assert_eq!(tables.assert_delivered(&sink.rows()), 0);
    let leases = sink.state.lock().leases.clone();
    let epochs: Vec<_> = leases.iter().filter(|lease| lease.span.id.0 == 1).map(|lease| lease.epoch).collect();
    assert!(epochs.len() >= 4 && epochs.is_sorted_by(|a, b| a < b), "{epochs:?}");
}

#[tokio::test]
async fn an_error_that_retrying_cannot_mend_fails_the_changefeed_and_loses_nothing() {
    let (mut tables, dir, sink) =
        (Tables::new(MemorySource::new(), 1), tempfile::tempdir().unwrap(), Recorder::default());
    let (builder, changefeed) = sink.register(tables.builder().data_dir(dir.path()), "feed");
    let runtime = builder.clone().start().await.unwrap();
    runtime.create(changefeed).await.unwrap();
    let delivered = tables.write([0], 1);
    runtime.caught_up("feed").await.unwrap();
    let error = Error::new(ErrorKind::Data, "the row is too wide", "widen the target");
    sink.set(Mood::Failing(error.clone()));
    tables.write([0], 1);
    assert_eq!(runtime.caught_up("feed").await, Err(error.clone()));
    runtime.shutdown().await.unwrap();

    sink.set(Mood::Working);
    let runtime = builder.start().await.unwrap();
    let status = runtime.status("feed").unwrap();
    assert_eq!((status.state, status.error, status.checkpoint), (State::Failed, Some(error), delivered));
    runtime.resume("feed").await.unwrap();
    runtime.caught_up("feed").await.unwrap();
    assert_eq!(tables.assert_delivered(&sink.rows()), 0);
}

#[tokio::test]
async fn what_the_target_holds_wins_over_the_checkpoint() {
    let (mut tables, sink) = (Tables::new(MemorySource::new(), 1), Recorder::default());
    let (builder, changefeed) = sink.register(tables.builder().ephemeral(), "feed");
    let runtime = builder.start().await.unwrap();
    tables.write([0, 0], 1);
    let position = tables.write([0, 0, 0], 1);
    sink.state.lock().held = Some(Version { position, ordinal: 0 });
    runtime.create(changefeed.start_position(Position::ZERO)).await.unwrap();
    runtime.caught_up("feed").await.unwrap();
    assert_eq!(sink.rows().iter().map(|row| row.id).collect::<Vec<_>>(), [3, 4]);
}

#[tokio::test]
async fn a_changefeed_runs_from_its_start_to_its_target() {
    let mut tables = Tables::new(MemorySource::new(), 1);
    let runtime = tables.builder().ephemeral().start().await.unwrap();
    let positions: Vec<_> = (0..5).map(|_| tables.write([0], 1)).collect();
    let mut batches =
        runtime.subscribe(feed().start_position(positions[0]).target_position(positions[2])).await.unwrap();
    assert_eq!(take(&mut batches, 2).await, [1, 2]);
    assert!(batches.next().await.unwrap().is_none());
    runtime.ended("feed").await.unwrap();
    let status = runtime.status("feed").unwrap();
    assert_eq!((status.state, status.checkpoint), (State::Finished, positions[2]));

    let from = |position| runtime.subscribe(Changefeed::new("late", "memory://").start_position(position));
    assert_refused(from(positions[0]).await, ErrorKind::HistoryGone, "only after 0/3");
    assert_refused(from(Position::at(99)).await, ErrorKind::Config, "beyond the source's newest");
}

#[tokio::test]
async fn a_schema_change_and_a_reset_wait_for_all_before_them() {
    /// Acknowledges rows late, and notes each call and each acknowledgement.
    #[derive(Clone, Default)]
    struct Late(Arc<Mutex<Vec<&'static str>>>);
    impl Late {
        fn note(&self, call: &'static str, batch: Batch) -> Result<()> {
            if batch.changes().next().is_none() {
                batch.ack();
                return Ok(());
            }
            let calls = self.0.clone();
            calls.lock().push(call);
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis(20)).await;
                calls.lock().push("ack");
                batch.ack();
            });
            Ok(())
        }
    }
    #[async_trait]
    impl Sink for Late {
        async fn write(&self, batch: Batch) -> Result<()> {
            self.note("write", batch)
        }
        async fn apply_schema_change(&self, batch: Batch) -> Result<()> {
            self.note("schema", batch)
        }
        async fn reset_table(&self, batch: Batch) -> Result<()> {
            self.note("reset", batch)
        }
    }
    let (tables, sink) = (Tables::new(MemorySource::new(), 1), Late::default());
    let calls = sink.0.clone();
    let runtime =
        tables.builder().sink("late", move |_: &SinkContext| Ok(sink.clone())).ephemeral().start().await.unwrap();
    runtime.create(feed().sink("late://")).await.unwrap();
    let (table, row) = (&tables.tables[0], |id| [Value::Int(id), Value::Null]);
    let transaction = tables.source.transaction().insert(table, row(0)).change(Op::Ddl, table, None, None);
    transaction.change(Op::Reset, table, None, None).insert(table, row(1)).commit().unwrap();
    runtime.caught_up("feed").await.unwrap();
    assert_eq!(*calls.lock(), ["write", "ack", "schema", "ack", "reset", "ack", "write", "ack"]);
}

#[tokio::test]
async fn mistakes_are_refused_with_the_cause_and_the_fix() {
    let (tables, other) = (Tables::new(MemorySource::new(), 1), Tables::new(MemorySource::new(), 1));
    let runtime = tables.builder().source("other", other.source).ephemeral().start().await.unwrap();
    runtime.create(feed().sink("blackhole://")).await.unwrap();
    let new = |source| Changefeed::new("new", source).sink("blackhole://");
    let refusals = [
        (Changefeed::new("../x", "memory://").sink("blackhole://"), "is not a changefeed id"),
        (new("memory"), "source: the URI does not start with a scheme"),
        (new("memroy://"), r#"did you mean "memory"?"#),
        (new("memory://user:hunter2/x@host"), "percent-encode"),
        (new("memory://").sink("blackhol://"), r#"did you mean "blackhole"?"#),
        (new("memory://").tables(["app.t9"]), "did you mean app.t0?"),
        (new("memory://").tables(["!*.*"]), "matches no table"),
        (new("memory://").settings("memory-qouta = 1"), r#"did you mean "memory-quota"?"#),
        (Changefeed::new("new", "memory://"), "has no sink"),
        (feed().sink("stdout://"), "delivers to blackhole://, not to stdout://"),
        (Changefeed::new("feed", "other://").sink("blackhole://"), "the stored checkpoints belong to memory source"),
    ];
    for (changefeed, words) in refusals {
        let refused = runtime.create(changefeed).await;
        assert!(!format!("{refused:?}").contains("hunter2"));
        assert_refused(refused, ErrorKind::Config, words);
    }
    assert_refused(runtime.remove("nope").await, ErrorKind::UnknownChangefeed, "use one of feed");
    assert_eq!(runtime.changefeeds().iter().map(|status| status.state).collect::<Vec<_>>(), [State::Normal]);
    assert_refused(Runtime::builder().start().await, ErrorKind::Config, ".data_dir(");
    assert_refused(Runtime::builder().ephemeral().nodes(0).start().await, ErrorKind::Config, "0 nodes");
}

#[tokio::test]
async fn a_data_directory_is_locked_versioned_and_private() {
    use std::os::unix::fs::PermissionsExt;

    let (tables, dir) = (Tables::new(MemorySource::new(), 1), tempfile::tempdir().unwrap());
    let start = |path: &Path| tables.builder().data_dir(path).start();
    let runtime = start(dir.path()).await.unwrap();
    runtime.create(Changefeed::new("feed", "memory://app:hunter2@host").sink("blackhole://")).await.unwrap();
    assert_eq!(runtime.status("feed").unwrap().source_uri, "memory://app:***@host");
    assert_refused(start(dir.path()).await, ErrorKind::DataDir, "is in use");
    runtime.shutdown().await.unwrap();

    let records: Vec<_> =
        std::fs::read_dir(dir.path().join("metadata")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(
        records.len() >= 3 && records.iter().all(|path| path.metadata().unwrap().permissions().mode() & 0o077 == 0)
    );
    std::fs::write(&records[0], "{").unwrap();
    assert_refused(start(dir.path()).await, ErrorKind::DataDir, "is damaged");
    std::fs::write(dir.path().join("format.json"), r#"{"format": 2}"#).unwrap();
    assert_refused(start(dir.path()).await, ErrorKind::DataDir, "newer format 2");

    let foreign = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(foreign.path().join("store/precious")).unwrap();
    assert_refused(start(foreign.path()).await, ErrorKind::DataDir, "has other files");
    assert!(foreign.path().join("store/precious").exists());
}

#[tokio::test]
async fn dropping_the_last_handle_stores_the_checkpoint_and_frees_the_directory() {
    let (mut tables, dir) = (Tables::new(MemorySource::new(), 1), tempfile::tempdir().unwrap());
    let mut batches = tables.builder().data_dir(dir.path()).start().await.unwrap().subscribe(feed()).await.unwrap();
    let position = tables.write([0], 1);
    take(&mut batches, 1).await;
    drop(batches);
    let runtime =
        eventually("the directory is free", async || tables.builder().data_dir(dir.path()).start().await.ok()).await;
    assert_eq!(runtime.status("feed").unwrap().checkpoint, position);
}

#[tokio::test]
async fn segments_are_checked_refilled_and_deleted() {
    let (mut tables, dir, sink) =
        (Tables::new(MemorySource::new(), 2), tempfile::tempdir().unwrap(), Recorder::default());
    let builder = tables.builder().data_dir(dir.path()).nodes(1).memory_budget(256 << 10).disk_cap(16 << 20);
    let (builder, changefeed) = sink.register(builder, "feed");
    let runtime = builder.start().await.unwrap();
    runtime.create(changefeed.memory_quota(32 << 10).ordering(Ordering::Table)).await.unwrap();
    sink.set(Mood::Stuck);
    (0..2_000).for_each(|_| _ = tables.write([0, 1], 1000));
    let segments = || {
        let files = std::fs::read_dir(dir.path().join("store/n1")).into_iter().flatten();
        let mut paths: Vec<_> = files.map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        paths
    };
    let damaged = eventually("there are three segments", async || segments().into_iter().rev().nth(2)).await;
    let mut bytes = std::fs::read(&damaged).unwrap();
    bytes.iter_mut().skip(500_000).step_by(1_000).for_each(|byte| *byte ^= 1);
    std::fs::write(&damaged, bytes).unwrap();

    sink.set(Mood::Working);
    runtime.caught_up("feed").await.unwrap();
    assert_eq!(tables.assert_delivered(&sink.rows()), 0);
    assert!(tables.source.streams_opened() > 1, "the damage went unnoticed");
    eventually("the segments are deleted", async || segments().is_empty().then_some(())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn two_runtimes_share_a_process_and_their_handles_cross_threads() {
    let mut tables = Tables::new(MemorySource::new(), 1);
    let mut other = Tables::new(MemorySource::new(), 1);
    let hosts = [&tables, &other].map(|tables| {
        let builder = tables.builder().ephemeral();
        tokio::spawn(async move { builder.start().await?.clone().subscribe(feed()).await })
    });
    let [first, second] = hosts;
    let (mut first, mut second) = (first.await.unwrap().unwrap(), second.await.unwrap().unwrap());
    tables.write([0], 1);
    other.write([0, 0], 1);
    assert_eq!((take(&mut first, 1).await, take(&mut second, 2).await), (vec![0], vec![0, 1]));
}

#[tokio::test]
async fn the_nodes_that_only_the_last_process_had_are_fenced() {
    let (tables, sink, dir) = (Tables::new(MemorySource::new(), 1), Recorder::default(), tempfile::tempdir().unwrap());
    for (life, nodes) in [2, 1].into_iter().enumerate() {
        let (builder, changefeed) = sink.register(tables.builder().data_dir(dir.path()).nodes(nodes), "feed");
        let runtime = builder.start().await.unwrap();
        runtime.create(changefeed).await.unwrap();
        runtime.add_node().await.unwrap();
        eventually("it is open", async || (sink.state.lock().leases.len() > life).then_some(())).await;
        runtime.shutdown().await.unwrap();
    }
    let state = sink.state.lock();
    assert!(state.leases[1].takeover.rivals().contains(&tidemill::NodeId(3)), "{:?}", state.leases);
}
