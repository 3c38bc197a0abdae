//! Delivering exactly once, on a real broker.

use futures_util::future::try_join_all;

use super::super::producer::{Producer, Record};
use super::super::progress::Fact;
use super::*;
use crate::change::{Position, Version};

fn held(position: u64, ordinal: u32) -> Held {
    Held { table: TableId(1), hashes: 0..=u32::MAX, through: Version { position: Position::at(position), ordinal } }
}

/// A writer that has had the row with id 99 and its position delivered, and has not yet committed.
fn stalled_writer(target: &Target) -> Producer {
    let cluster = Arc::new(Cluster::new(target.settings()));
    let id = cluster.settings.transactional_id(target.0.node);
    let producer = Producer::connect(&cluster, Some(id), Producer::REQUEST_BYTES).unwrap();
    producer.claim().and_then(|()| producer.begin()).unwrap();
    let (progress, (key, value)) = (cluster.settings.progress_topic(), Fact::Held(held(99, 0)).encode());
    for (topic, value) in [(target.0.uri.path(), r#"{"key":{"id":99}}"#), (&progress, &value)] {
        producer
            .send(Record::with_opaque_to(topic, 0).partition(0).key(key.as_bytes()).payload(value.as_bytes()))
            .unwrap();
    }
    producer.flush().unwrap();
    producer
}

#[test]
fn progress_records_keep_their_format() {
    let spread = Fact::Spread { topic: "t".to_owned(), partitions: 3 };
    for (fact, key, value) in [
        (
            Fact::Held(held(26, 2)),
            r#"{"table":1,"hashes":[0,4294967295]}"#,
            r#"{"format":1,"position":"0/1A","ordinal":2}"#,
        ),
        (spread, r#"{"topic":"t"}"#, r#"{"format":1,"partitions":3}"#),
    ] {
        assert_eq!(fact.encode(), (key.to_owned(), value.to_owned()));
        assert_eq!(Fact::decode(key.as_bytes(), value.as_bytes()), Some(fact));
        assert_eq!(Fact::decode(key.as_bytes(), value.replace(":1,", ":2,").as_bytes()), None);
    }
}

#[cfg(feature = "testkit")]
#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn the_sink_keeps_the_contract_of_its_trait() {
    for target in ["", "delivery=at-least-once"].map(Target::real) {
        let uri = target.0.uri.to_string();
        crate::testkit::conformance::check_sink(&sink, &uri, async || target.ids()).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn an_unclean_takeover_fences_the_old_writer_and_gives_only_what_was_committed() {
    let target = Target::real("partition-num=1");
    let (first, second) = (target.connect().await, target.on(Some(2)).connect().await);
    assert_eq!(write(&first, &mut Feeder::new(), [1, 2]).await, None);
    let stalled = stalled_writer(&target.on(Some(3)));
    assert_eq!(second.open(&lease(1, Takeover::Clean)).await.unwrap(), []);

    let nodes = Takeover::Unclean([1, 2, 3].map(NodeId).into());
    let leases: Vec<_> = (1..=2000).map(|table| lease(table, nodes.clone())).collect();
    let started = Instant::now();
    let answers = try_join_all(leases.iter().map(|lease| second.open(lease))).await.unwrap();
    assert!(started.elapsed() < Duration::from_secs(10));
    assert_eq!((&answers[0][..], answers.concat().len()), (&[held(1, 1)][..], 1));

    assert!(stalled.commit().is_err());
    assert_eq!(write(&first, &mut Feeder::new(), [98]).await.unwrap().kind(), ErrorKind::Interrupted);
    assert_eq!((write(&second, &mut Feeder::new(), [3]).await, target.ids()), (None, vec![1, 2, 3]));
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn opening_waits_for_a_transaction_that_may_still_commit_while_writes_go_on() {
    let target = Target::real("partition-num=1");
    drop(target.connect().await);
    let stalled = stalled_writer(&target.on(Some(2)));
    let (sink, lease) = (target.connect().await, lease(1, Takeover::Unclean(Vec::new())));
    let mut opening = sink.open(&lease);
    assert!(tokio::time::timeout(Duration::from_millis(500), &mut opening).await.is_err());
    assert_eq!(write(&sink, &mut Feeder::new(), [1]).await, None);
    stalled.commit().unwrap();
    assert_eq!(opening.await.unwrap(), [held(99, 0)]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_batch_that_goes_stale_in_flight_is_aborted_and_the_others_arrive_once() {
    let (target, mut current, mut stale) = (Target::real("partition-num=1"), Feeder::new(), Feeder::new());
    let (cluster, (jobs, queue)) = (Arc::new(Cluster::new(target.settings())), crossbeam_channel::unbounded());
    // Both are queued before it starts, and so share a transaction. The second takes long to send.
    jobs.send(Job::Batch(current.batch([1], "x"))).unwrap();
    jobs.send(Job::Batch(stale.batch(2..100_000, "x"))).unwrap();
    let (topic, watcher) = (target.0.uri.path(), target.consumer("read_uncommitted"));
    cluster::spawn("enqueuer", move || Enqueuer::connect(&cluster).unwrap().run(&queue, || ())).unwrap();
    let started = Instant::now();
    while target.partitions(topic) == 0 || !watcher.fetch_watermarks(topic, 0, LONG).is_ok_and(|(_, end)| end > 0) {
        assert!(started.elapsed() < LONG);
    }
    drop(stale);
    assert_eq!((current.settle().await, current.acked), (None, 1));
    assert!(target.ids() == [1]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_check_disturbs_no_writer_and_creates_nothing_and_removing_deletes_the_progress() {
    let target = Target::real("");
    let (check, progress) = (target.on(None), target.settings().progress_topic());
    check.connect().await.close().await;
    assert_eq!([target.0.uri.path(), &progress].map(|topic| target.partitions(topic)), [0, 0]);

    let sink = target.connect().await;
    check.connect().await.close().await;
    assert_eq!((write(&sink, &mut Feeder::new(), [1]).await, target.partitions(&progress)), (None, 1));
    sink.close().await;

    check.sink().remove().await.unwrap();
    let started = Instant::now();
    while target.partitions(&progress) > 0 {
        assert!(started.elapsed() < LONG);
    }
    check.sink().remove().await.unwrap();
    assert_eq!(target.ids(), [1]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_watermark_goes_to_every_partition_at_most_once_a_second_and_only_with_the_extension() {
    for (params, expected) in [("enable-tidb-extension=true", vec![(0, "0/7"), (1, "0/7"), (2, "0/7")]), ("", vec![])] {
        let target = Target::real(params);
        let sink = target.connect().await;
        for position in [7, 8] {
            sink.checkpoint(&Watermark::at(Position::at(position))).await.unwrap();
        }
        assert_eq!(write(&sink, &mut Feeder::new(), [1]).await, None);
        let messages = target.messages();
        let watermarks = messages.iter().filter(|(.., value)| value["op"] == "watermark");
        let found: Vec<_> = watermarks.map(|(at, _, value)| (*at, value["position"].as_str().unwrap())).collect();
        assert_eq!(found, expected);
    }
}
