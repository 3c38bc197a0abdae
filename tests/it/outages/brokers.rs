//! The broker fails for every node at once. An outage's length is the point, so those are pauses and not waits.

use std::time::{Duration, SystemTime};

use tidemill::State;
use tokio::time::sleep;

use super::load::TABLES;
use super::rig::{FEED, Rig, World};
use super::watcher::between;
use crate::support::eventually;

const RESUMES_WITHIN: Duration = Duration::from_secs(2);
/// A broker that starts takes every core for seconds, which would count against another's resumption.
static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

async fn assert_rides_out(rig: Rig, outage: &str, resumption: Duration) {
    println!("{outage}: every table delivers {resumption:.2?} after the broker is ready");
    assert!(resumption <= RESUMES_WITHIN);
    assert!(!rig.has_restarted(FEED));
    rig.finish().await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn frozen_for_thirty_seconds() {
    let _turn = TURN.lock().await;
    let rig = World::new().await.run("").await;
    rig.world.broker.freeze();
    let outage = SystemTime::now();
    sleep(Duration::from_secs(30)).await;
    assert_eq!(rig.runtime.status(FEED).unwrap().state, State::Warning);
    rig.world.broker.thaw();
    let resumption = rig.world.resumption(outage).await;
    assert_rides_out(rig, "frozen for 30 s", resumption).await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn killed_and_restarted() {
    let _turn = TURN.lock().await;
    let mut rig = World::new().await.run("").await;
    rig.world.broker.kill();
    let outage = SystemTime::now();
    rig.outgrow_the_tail(TABLES[0]).await;
    rig.world.broker.start().await;
    let down = format!("killed, and down for {:.1?}", outage.elapsed().unwrap());
    let resumption = rig.world.resumption(outage).await;
    assert_rides_out(rig, &down, resumption).await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn its_connections_cut_every_second() {
    let _turn = TURN.lock().await;
    const CUTS: usize = 10;
    let rig = World::new().await.run("").await;
    let (began, mut cuts) = (SystemTime::now(), Vec::new());
    for _ in 0..CUTS {
        rig.world.network.cut();
        cuts.push(SystemTime::now());
        sleep(Duration::from_secs(1)).await;
    }
    let mut slowest = Duration::ZERO;
    for cut in cuts {
        slowest = slowest.max(between(cut, rig.world.watcher.delivers(&TABLES, cut).await));
    }
    let (connections, lag) = (rig.world.network.seen().connections_cut, rig.world.watcher.lag(&TABLES, began).await);
    println!("{connections} connections cut; {lag:.0?}");
    assert!(connections >= CUTS);
    assert_rides_out(rig, &format!("the worst of {CUTS} cuts"), slowest).await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn down_for_longer_than_the_retry_limit() {
    let _turn = TURN.lock().await;
    let rig = World::new().await.run("sink.retry-limit = '3s'").await;
    rig.world.broker.freeze();
    let outage = SystemTime::now();
    rig.outgrow_the_tail(TABLES[0]).await;
    eventually("the changefeed restarts", async || rig.has_restarted(FEED).then_some(())).await;
    let restarted = outage.elapsed().unwrap();
    rig.world.broker.thaw();
    let resumption = rig.world.resumption(outage).await;
    println!("restarted after {restarted:.1?}; every table delivers {resumption:.2?} after the broker is ready");
    eventually("it is healthy again", async || (rig.runtime.status(FEED)?.state == State::Normal).then_some(())).await;
    rig.finish().await;
}
