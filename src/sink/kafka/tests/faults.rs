//! Brokers that fail, on librdkafka's mock cluster. It shows aborted messages too, and writes no markers.

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::types::{RDKafkaApiKey as Api, RDKafkaRespErr as Wire};

use super::*;

const DELIVERIES: [&str; 2] = ["delivery=exactly-once", "delivery=at-least-once"];

#[test]
fn keys_go_where_the_java_compatible_partitioner_puts_them() {
    let (_mock, target) = Target::mock(7, "");
    let producer: BaseProducer = target.settings().client_config().set("partitioner", "murmur2").create().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for length in 1..200 {
        let key: Vec<_> = (0..length).map(|_| random.u8(..)).collect();
        producer.send(BaseRecord::to("t").key(&key).payload("")).unwrap();
    }
    producer.flush(LONG).unwrap();
    let messages = target.messages();
    assert_eq!(messages.len(), 199);
    assert!(messages.iter().all(|(partition, key, _)| partition::java_hash(key) % 7 == partition.unsigned_abs()));
}

#[tokio::test]
async fn retries_and_cut_connections_neither_reorder_nor_repeat() {
    for delivery in DELIVERIES {
        let ((mock, target), mut feeder) =
            (Target::mock(1, &format!("{delivery}&max-message-bytes=5000")), Feeder::new());
        let sink = target.connect().await;
        for round in 0..3 {
            assert_eq!(write(&sink, &mut feeder, round * 500..(round + 1) * 500).await, None);
            let (fine, cut) = (Wire::RD_KAFKA_RESP_ERR_NO_ERROR, Wire::RD_KAFKA_RESP_ERR__TRANSPORT);
            mock.request_errors(Api::Produce, &[fine, Wire::RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS, fine, fine, cut]);
            mock.request_errors(Api::EndTxn, &[cut, Wire::RD_KAFKA_RESP_ERR_COORDINATOR_NOT_AVAILABLE]);
        }
        assert_eq!(target.ids(), Vec::from_iter(0..1500));
    }
}

#[tokio::test]
async fn no_message_expires_in_an_outage_that_outlasts_every_timeout() {
    let ((mock, target), mut feeder) =
        (Target::mock(1, "dial-timeout=1s&read-timeout=1s&write-timeout=1s"), Feeder::new());
    let sink = target.connect().await;
    mock.broker_down(1).unwrap();
    sink.write(feeder.batch(0..10, "x")).await.unwrap();
    assert!(tokio::time::timeout(Duration::from_millis(2500), feeder.settle()).await.is_err());
    mock.broker_up(1).unwrap();
    let back = Instant::now();
    assert_eq!((write(&sink, &mut feeder, 10..20).await, feeder.acked), (None, 2));
    assert!(back.elapsed() < Duration::from_secs(2), "{:?}", back.elapsed());
    assert_eq!(target.ids(), Vec::from_iter(0..20));
}

#[tokio::test]
async fn a_full_queue_neither_reorders_nor_drops() {
    let ((mock, target), mut feeder) = (Target::mock(1, "delivery=at-least-once"), Feeder::new());
    let sink = target.connect().await;
    mock.broker_down(1).unwrap();
    sink.write(feeder.batch(0..40, &"x".repeat(500_000))).await.unwrap();
    sink.write(feeder.batch([40], "x")).await.unwrap();
    assert!(tokio::time::timeout(Duration::from_millis(500), feeder.settle()).await.is_err());
    mock.broker_up(1).unwrap();
    assert_eq!((feeder.settle().await, feeder.acked), (None, 2));
    // The mock keeps only the last few megabytes.
    let end = target.consumer("read_uncommitted").fetch_watermarks("t", 0, LONG).unwrap().1;
    assert!(end == 41 && target.ids().ends_with(&[38, 39, 40]));
}

#[tokio::test]
async fn a_refusal_fails_its_batch_and_all_later_ones_and_a_dead_producer_asks_to_be_rebuilt() {
    let [once, at_least] = DELIVERIES;
    let (forbidden, large) =
        (Wire::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED, Wire::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE);
    let disorder = Wire::RD_KAFKA_RESP_ERR_OUT_OF_ORDER_SEQUENCE_NUMBER;
    for (delivery, api, refusal, kind, words) in [
        (at_least, Api::Produce, forbidden, ErrorKind::Denied, "topic t"),
        (at_least, Api::Produce, large, ErrorKind::Data, r#"public.orders with key {"id":2}"#),
        (at_least, Api::Produce, disorder, ErrorKind::Interrupted, "OutOfOrder"),
        (once, Api::Produce, disorder, ErrorKind::Interrupted, "OutOfOrder"),
        (once, Api::AddPartitionsToTxn, forbidden, ErrorKind::Denied, "topic t"),
        (
            once,
            Api::AddPartitionsToTxn,
            Wire::RD_KAFKA_RESP_ERR_INVALID_PRODUCER_ID_MAPPING,
            ErrorKind::Interrupted,
            "Mapping",
        ),
        (once, Api::EndTxn, Wire::RD_KAFKA_RESP_ERR_PRODUCER_FENCED, ErrorKind::Interrupted, "fenced"),
    ] {
        let ((mock, target), mut feeder) = (Target::mock(1, delivery), Feeder::new());
        let sink = target.connect().await;
        assert_eq!(write(&sink, &mut feeder, [1]).await, None);

        mock.request_errors(api, &[refusal]);
        let error = write(&sink, &mut feeder, [2]).await.unwrap();
        assert_eq!((error.kind(), feeder.acked), (kind, 1), "{error}");
        assert!(error.cause().contains(words), "{error}");
        assert_eq!(write(&sink, &mut Feeder::new(), [3]).await, Some(error));
        assert!(!target.ids().contains(&3));
    }
}

#[tokio::test]
async fn closing_acknowledges_nothing_and_withdraws_what_is_not_yet_sent() {
    for delivery in DELIVERIES {
        let ((mock, target), mut feeder) = (Target::mock(1, delivery), Feeder::new());
        let sink = target.connect().await;
        mock.broker_down(1).unwrap();
        sink.write(feeder.batch(0..10, "x")).await.unwrap();
        assert!(tokio::time::timeout(Duration::from_millis(100), feeder.settle()).await.is_err());
        let started = Instant::now();
        sink.close().await;
        assert!(started.elapsed() < CLOSE_TIMEOUT);
        assert_eq!((feeder.settle().await, feeder.acked), (None, 0));

        mock.broker_up(1).unwrap();
        assert_eq!((write(&target.connect().await, &mut Feeder::new(), [10]).await, target.ids()), (None, vec![10]));
    }
}

#[tokio::test]
async fn closing_ends_every_thread_though_the_broker_is_frozen() {
    let ((mock, target), mut feeder) = (Target::mock(1, ""), Feeder::new());
    let (sink, lease) = (target.connect().await, lease(1, Takeover::Unclean(vec![NodeId(2)])));
    mock.broker_round_trip_time(1, LONG).unwrap();
    sink.write(feeder.batch([1], "x")).await.unwrap();
    assert!(tokio::time::timeout(Duration::from_millis(300), sink.open(&lease)).await.is_err());
    let started = Instant::now();
    sink.close().await;
    // Each of its threads holds the cluster.
    while Arc::strong_count(&sink.cluster) > 1 {
        assert!(started.elapsed() < Duration::from_secs(5));
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert_eq!((feeder.settle().await, feeder.acked), (None, 0));
}

#[tokio::test]
async fn connecting_notices_a_returning_broker_at_once() {
    let (mock, target) = Target::mock(1, "");
    mock.broker_down(1).unwrap();
    let mut connecting = std::pin::pin!(target.connect());
    assert!(tokio::time::timeout(Duration::from_millis(1500), &mut connecting).await.is_err());
    mock.broker_up(1).unwrap();
    let back = Instant::now();
    assert_eq!(write(&connecting.await, &mut Feeder::new(), [1]).await, None);
    assert!(back.elapsed() < Duration::from_secs(2), "{:?}", back.elapsed());
}

#[tokio::test]
async fn a_superseded_batch_is_not_sent() {
    let ((_mock, target), mut old) = (Target::mock(1, "delivery=at-least-once"), Feeder::new());
    let sink = target.connect().await;
    let superseded = old.batch([1], "x");
    drop(old);
    sink.write(superseded).await.unwrap();
    assert_eq!((write(&sink, &mut Feeder::new(), [2]).await, target.ids()), (None, vec![2]));
}

#[tokio::test]
async fn connecting_names_what_is_wrong() {
    let (_mock, target) = Target::mock(2, "partition-num=3");
    let error = target.sink().connect().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Config && error.cause().contains("has 2 partitions"), "{error}");

    let (mock, target) = Target::mock(2, "dial-timeout=1s");
    mock.topic_error("t", Wire::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED).unwrap();
    assert_eq!(target.sink().connect().await.unwrap_err().kind(), ErrorKind::Denied);

    mock.broker_down(1).unwrap();
    let error = target.sink().connect().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.cause().contains(&mock.bootstrap_servers()), "{error}");
}

#[tokio::test]
async fn a_broker_without_transactions_is_told_to_deliver_at_least_once() {
    for (api, refusal, kind) in [
        (Api::FindCoordinator, Wire::RD_KAFKA_RESP_ERR_COORDINATOR_NOT_AVAILABLE, ErrorKind::Prerequisite),
        (Api::InitProducerId, Wire::RD_KAFKA_RESP_ERR_UNSUPPORTED_FOR_MESSAGE_FORMAT, ErrorKind::Prerequisite),
        (Api::InitProducerId, Wire::RD_KAFKA_RESP_ERR_TRANSACTIONAL_ID_AUTHORIZATION_FAILED, ErrorKind::Denied),
    ] {
        let (mock, target) = Target::mock(1, "dial-timeout=1s");
        mock.request_errors(api, &[refusal; 100]);
        let error = target.on(None).sink().connect().await.unwrap_err();
        assert!(error.kind() == kind && error.remedy().contains("use delivery=at-least-once"), "{error:?}");
    }
}

#[test]
fn a_failed_request_never_makes_the_progress_look_empty() {
    let (mock, target) = Target::mock(1, "");
    let producer: BaseProducer = target.settings().client_config().create().unwrap();
    producer.send(BaseRecord::to(&target.settings().progress_topic()).key("").payload("")).unwrap();
    producer.flush(LONG).unwrap();
    let reader = progress::Reader::new(&target.sink().cluster, progress::Isolation::Uncommitted).unwrap();
    assert_eq!(reader.bounds().unwrap(), 0..1);
    for error in [Wire::RD_KAFKA_RESP_ERR_NOT_LEADER_FOR_PARTITION, Wire::RD_KAFKA_RESP_ERR_OFFSET_NOT_AVAILABLE] {
        mock.request_errors(Api::ListOffsets, &[error]);
        assert_eq!(reader.bounds().unwrap_or(0..1), 0..1, "{error:?}");
    }
}
