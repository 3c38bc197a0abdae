//! A span's writer is replaced without warning, and no change is committed twice.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use serde_json::json;
use tidemill::{Destination, MoveOutcome, NodeId, Ordering, Runtime};
use tokio::process::Command;
use tokio::time::timeout;

use super::load::{Load, TABLES};
use super::network::Path;
use super::rig::{self, FEED, NODES, World};
use crate::support::process::Process;
use crate::support::{PATIENCE, eventually};

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_request_held_until_after_a_takeover_has_no_effect() {
    let mut rig = World::new().await.run("").await;
    let (victim, table) = (NODES[0], TABLES[0]);
    rig.world.network.set(victim, Path::Trap);
    eventually("a produce request is held", async || (rig.world.network.seen().trapped == 1).then_some(())).await;
    let held = SystemTime::now();
    rig.world.watcher.all_advance().await;
    assert_ne!(rig.owner(table), Some(victim));
    rig.settle().await;
    // A commit is acknowledged before its markers are written, and this reads up to them.
    rig.world.assert_exactly_once().await;

    let before = rig.world.end_offsets().await.unwrap();
    rig.world.network.set(victim, Path::Open);
    eventually("the broker answers it", async || (rig.world.network.seen().trapped_answered == 1).then_some(())).await;
    assert_eq!(rig.world.end_offsets().await.unwrap(), before, "the broker appended it");
    println!("a produce request held for {:.1?} appended nothing", held.elapsed().unwrap());
    rig.finish().await;
}

/// Set in a child of the test below, which then plays the host: its [`Part`].
const HOST: &str = "TIDEMILL_TEST_HOST";
/// The source, the sink, the folder and the number of nodes.
type Part = (String, String, PathBuf, u32);

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn across_kills_moves_and_splits() {
    const KILLS: u32 = 8;
    if let Ok(part) = std::env::var(HOST) {
        return shuffle(serde_json::from_str(&part).unwrap()).await;
    }
    let (world, mut random) = (World::new().await, fastrand::Rng::with_seed(1));
    let part = |nodes| (world.meter.uri.clone(), world.sink.clone(), world.folder.path().to_owned(), nodes);
    host(part(3)).await.shutdown().await.unwrap();
    let (load, mut output) = (Load::start(&world.database).await, String::new());
    for kill in 0..KILLS {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let name = "outages::exactly_once::across_kills_moves_and_splits";
        command.args(["--exact", name, "--ignored", "--nocapture", "--quiet"]);
        // Every other life lacks a node that the last one had, whose transaction must be ended all the same.
        command.env(HOST, json!(part(3 - kill % 2)).to_string());
        let mut process = Process::start(command);
        process.line("done: Split").await;
        // The moment is the point here, so this is a pause and not a wait for anything.
        tokio::time::sleep(Duration::from_millis(random.u64(..2_000))).await;
        let killed = process.signal(libc::SIGKILL).await;
        assert_eq!(killed.status.code(), None, "it ended by itself: {}", killed.stderr);
        output += &killed.stdout;
    }
    load.stop().await;
    let runtime = host(part(1)).await;
    rig::caught_up(&runtime).await;
    runtime.shutdown().await.unwrap();

    let [moves, splits, merges] =
        ["Move", "Split", "Merge"].map(|kind| output.matches(&format!("done: {kind}")).count());
    println!("{KILLS} kills, {moves} moves, {splits} splits and {merges} merges");
    assert!(moves > 0 && merges > 0);
    world.assert_exactly_once().await;
}

async fn host((source, sink, folder, nodes): Part) -> Runtime {
    let runtime = rig::builder(&folder).nodes(nodes).start().await.unwrap();
    runtime.create(rig::changefeed(FEED, &source, &sink).ordering(Ordering::Key)).await.unwrap();
    runtime
}

/// Splits, merges and moves every table until it is killed, each at a step of its own.
async fn shuffle(part: Part) {
    let (nodes, runtime) = (part.3, host(part).await);
    let shuffle_table = async |index: usize| {
        let table = format!("public.{}", TABLES[index]);
        for step in index.. {
            let started = match step % 3 {
                0 => runtime.split_table(FEED, &table, fastrand::usize(2..=4)).await,
                1 => runtime.merge_table(FEED, &table).await,
                _ => runtime.move_table(FEED, &table, Destination::forced(NodeId(fastrand::u32(1..=nodes)))).await,
            };
            // It is refused until the table has an owner.
            for id in started.unwrap_or_default() {
                let ended = runtime.move_ended(id).await.unwrap();
                if ended.outcome == Some(MoveOutcome::Done) {
                    println!("done: {:?}", ended.kind);
                }
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    // It ends before the test stops waiting for it, so that the failure says what it was doing.
    timeout(PATIENCE / 2, join_all((0..TABLES.len()).map(shuffle_table))).await.ok();
    let moves = runtime.moves();
    panic!("{:?} {:?} {:?}", runtime.status(FEED), runtime.faults(FEED), &moves[moves.len().saturating_sub(6)..]);
}
