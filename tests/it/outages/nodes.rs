//! The broker is well, and single nodes fail to write to it.

use std::time::{Duration, SystemTime};

use tidemill::{ControlEventKind, Response};
use tokio::time::timeout;

use super::load::TABLES;
use super::network::Path;
use super::rig::{FEED, NODES, World};
use super::watcher::between;
use super::wire;
use crate::support::{PATIENCE, eventually};

const RELOCATES_WITHIN: Duration = Duration::from_secs(10);
/// Below the time that a relocation takes, so a table that waited for one would exceed it.
const NO_STOP: Duration = Duration::from_secs(2);

async fn cut_off_a_node(path: Path) {
    let rig = World::new().await.run("").await;
    let (victim, (lost, others)) = (NODES[0], TABLES.split_at(1));
    rig.world.network.set(victim, path);
    let cut = SystemTime::now();
    rig.outgrow_the_tail(lost[0]).await;
    assert_eq!(rig.owner(lost[0]), Some(victim), "it moved before it had a backlog");

    let relocation = between(cut, rig.world.watcher.delivers(lost, cut).await);
    let caught_up = between(cut, rig.world.watcher.all_advance().await);
    let lag = rig.world.watcher.lag(others, cut).await;
    println!("{path:?}: delivers from another node after {relocation:.2?}, and is live after {caught_up:.2?}");
    println!("the other nodes meanwhile: {lag:.0?}");
    assert!(relocation <= RELOCATES_WITHIN && lag.longest < NO_STOP);
    assert!(rig.owner(lost[0]).is_some_and(|owner| owner != victim));
    assert!(others.iter().zip(&NODES[1..]).all(|(table, node)| rig.owner(table) == Some(*node)));
    assert!(rig.responses(FEED).contains_key(&Response::Relocate));
    assert!(rig.runtime.faults(FEED).iter().all(|fault| fault.node == Some(victim)));
    rig.finish().await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_refused_node_gives_its_spans_to_another() {
    cut_off_a_node(Path::Refused).await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_black_holed_node_gives_its_spans_to_another() {
    cut_off_a_node(Path::BlackHole).await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn every_table_advances_after_a_hundred_rebuilds() {
    let rig = World::new().await.run("").await;
    let (began, mut events, mut rebuilds) = (SystemTime::now(), rig.runtime.events(), 0);
    while rebuilds < 100 {
        // A fenced producer is dead for good, but one that is still being built would not notice.
        rig.world.watcher.all_advance().await;
        for id in rig.world.network.seen().transactional_ids {
            eventually("it is fenced", async || wire::claim(&rig.world.broker.address, &id).await.then_some(())).await;
        }
        rig.world.watcher.all_advance().await;
        let before = rebuilds;
        while let Ok(event) = timeout(if rebuilds == before { PATIENCE } else { Duration::ZERO }, events.next()).await {
            if let ControlEventKind::Fault { fault, .. } = event.unwrap().kind {
                assert!(fault.response < Response::Restart, "{fault:?}");
                rebuilds += usize::from(fault.response == Response::Rebuild);
            }
        }
        assert!(rebuilds > before, "no sink was rebuilt");
    }
    println!("{rebuilds} rebuilds in {:.1?}", began.elapsed().unwrap());
    rig.world.watcher.all_advance().await;
    rig.finish().await;
}
