//! One writer at a time, and whole transactions.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tidemill::{Runtime, SinkContext};
use tokio::sync::watch;

use super::{Db, Engine, FEED, assert_same, changefeed, on_each, start, try_catch_up};
use crate::support::eventually;
use crate::support::proxy::{Proxy, filter, listener};

on_each!(
    a_commit_held_until_after_a_takeover_overwrites_nothing,
    a_reader_never_sees_part_of_a_transaction,
    it_keeps_the_contract_of_a_sink
);

#[derive(Clone, Copy, PartialEq)]
enum Trap {
    Open,
    Armed,
    Holding,
}

/// Q1. The first runtime is dropped with its COMMIT on the way, and a second takes over from its data directory.
async fn a_commit_held_until_after_a_takeover_overwrites_nothing(engine: Engine) {
    let ((source, target), folder) = (Db::pair(Engine::Postgres, engine).await, tempfile::tempdir().unwrap());
    source.execute("CREATE TABLE t (id int PRIMARY KEY, v int); CREATE TABLE log (v int); ALTER TABLE log REPLICA IDENTITY FULL").await;
    let (trap, was_released) = (Arc::new(watch::Sender::new(Trap::Open)), Arc::new(AtomicBool::new(false)));
    let shared = (trap.clone(), was_released.clone());
    let proxy = Proxy::start(listener(), &target.address(), move |client, server| {
        let shared = shared.clone();
        filter(client, server, move |is_client, bytes| {
            let (trap, was_released) = shared.clone();
            async move {
                let is_commit = is_client && bytes.len() < 16 && bytes.windows(6).any(|it| it == b"COMMIT");
                if is_commit && *trap.borrow() == Trap::Armed {
                    trap.send_replace(Trap::Holding);
                    trap.subscribe().wait_for(|state| *state == Trap::Open).await.map(drop).unwrap();
                    was_released.store(true, Ordering::Relaxed);
                }
                bytes
            }
        })
    });
    let run = async || {
        let runtime = Runtime::builder().data_dir(folder.path()).start().await.unwrap();
        runtime.create(changefeed(&source, &target.uri_through(&proxy.address))).await.unwrap();
        runtime
    };
    let first = run().await;
    source.execute("INSERT INTO t VALUES (1, 0)").await;
    try_catch_up(&first).await.unwrap();
    trap.send_replace(Trap::Armed);
    source.execute("UPDATE t SET v = 1; INSERT INTO log VALUES (1)").await;
    trap.subscribe().wait_for(|state| *state == Trap::Holding).await.unwrap();
    first.shutdown().await.unwrap();

    let second = run().await;
    source.execute("UPDATE t SET v = 2; INSERT INTO log VALUES (2)").await;
    try_catch_up(&second).await.unwrap();
    trap.send_replace(Trap::Open);
    eventually("the old COMMIT has been passed on", async || was_released.load(Ordering::Relaxed).then_some(())).await;
    source.execute("INSERT INTO log VALUES (3)").await;
    try_catch_up(&second).await.unwrap();
    assert_eq!(
        (target.lines("SELECT v FROM t").await, target.lines("SELECT v FROM log").await.concat()),
        (vec!["2".into()], "123".into())
    );
    second.remove(FEED).await.unwrap();
    second.shutdown().await.unwrap();
}

/// Small transfers, and some that touch every account and so span many batches, while connections are cut.
async fn a_reader_never_sees_part_of_a_transaction(engine: Engine) {
    const TOTAL: &str = "SELECT (SELECT sum(balance) FROM checking) + (SELECT sum(balance) FROM savings)";
    let (source, target) = Db::pair(Engine::Postgres, engine).await;
    source.execute("CREATE TABLE checking (id int PRIMARY KEY, balance int, filler text); CREATE TABLE savings (LIKE checking INCLUDING ALL)").await;
    let cuts = Arc::new(tokio::sync::Notify::new());
    let signal = cuts.clone();
    let proxy = Proxy::start(listener(), &target.address(), move |mut client, mut server| {
        let signal = signal.clone();
        async move {
            tokio::select! {
                copied = tokio::io::copy_bidirectional(&mut client, &mut server) => copied.map(drop),
                () = signal.notified() => Ok(()),
            }
        }
    });
    let runtime = start(changefeed(&source, &target.uri_through(&proxy.address)).memory_quota(600 << 10)).await;
    source.execute("INSERT INTO checking SELECT g, 100, repeat('x', 1500) FROM generate_series(1, 1000) g; INSERT INTO savings TABLE checking").await;
    try_catch_up(&runtime).await.unwrap();

    let (is_done, mut random) = (AtomicBool::new(false), fastrand::Rng::with_seed(1));
    let write = async {
        let mut sql = source.connect().await;
        for round in 1..=400 {
            let [from, to] = [(); 2]
                .map(|()| if round % 100 == 0 { "true".to_owned() } else { format!("id = {}", random.u32(1..=1000)) });
            sql.rows(&format!("UPDATE checking SET balance = balance - 1 WHERE {from}; UPDATE savings SET balance = balance + 1 WHERE {to}")).await;
        }
        try_catch_up(&runtime).await.unwrap();
        is_done.store(true, Ordering::Relaxed);
    };
    let read = async {
        let (mut sql, mut states) = (target.connect().await, std::collections::BTreeSet::new());
        while !is_done.load(Ordering::Relaxed) {
            let row = sql.rows(&format!("{TOTAL}, (SELECT sum(balance) FROM savings)")).await.remove(0);
            assert_eq!(row[0], "200000");
            if states.insert(row[1].clone()) && states.len() % 3 == 0 {
                cuts.notify_waiters();
            }
        }
        states.len()
    };
    let ((), states) = tokio::join!(write, read);
    println!("the total was right in {states} states of the target, through {} faults", runtime.faults(FEED).len());
    assert!(states > 3 && !runtime.faults(FEED).is_empty());
    assert_same(&source, &target, &["checking", "savings"]).await;
    runtime.shutdown().await.unwrap();
}

async fn it_keeps_the_contract_of_a_sink(engine: Engine) {
    let target = Db::new(engine).await;
    let factory = move |context: &SinkContext| {
        if engine == Engine::Postgres { tidemill::sql::postgres(context) } else { tidemill::sql::mysql(context) }
    };
    let stored =
        async || target.lines("SELECT id FROM conformance.rows").await.iter().map(|id| id.parse().unwrap()).collect();
    tidemill::testkit::conformance::check_sink(&factory, &target.uri(), stored).await.unwrap();
}
