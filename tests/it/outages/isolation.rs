//! Two changefeeds on one source, of which one cannot deliver.

use std::time::{Duration, SystemTime};

use tokio::time::sleep;

use super::load::TABLES;
use super::network::Path;
use super::rig::{NODES, Rig, World, changefeed};
use super::watcher::Lag;
use crate::support::kafka::Topic;

async fn lag_over(rig: &Rig, seconds: u64) -> Lag {
    let since = SystemTime::now();
    sleep(Duration::from_secs(seconds)).await;
    rig.world.watcher.lag(&TABLES, since).await
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_sink_that_is_down_does_not_delay_another_changefeed() {
    let rig = World::with_safe_topics().await.run("").await;
    let alone = lag_over(&rig, 4).await;

    // The check at its creation comes from no node, so that passes.
    NODES.into_iter().for_each(|node| rig.world.network.set(node, Path::Refused));
    let sink = Topic::fresh().at(rig.world.network.address()).uri();
    let down = changefeed("down", &rig.world.meter.uri, &sink).settings("sink.retry-limit = '3s'");
    rig.runtime.create(down).await.unwrap();
    let before = rig.world.meter.reads().bytes;
    rig.outgrow_the_tail(TABLES[0]).await;
    rig.world.watcher.all_advance().await;
    let beside = lag_over(&rig, 8).await;

    let (backlog, responses) = (rig.world.meter.reads().bytes - before, rig.responses("down"));
    println!("alone: {alone:.0?}\nbeside a sink that is down: {beside:.0?}");
    println!("the one that is down holds {backlog} bytes, and has met {responses:?}");
    assert!(rig.has_restarted("down") && rig.runtime.status("down").unwrap().changes_delivered == 0);
    // The margins are for a busy machine. A changefeed that waited for the other would be seconds behind.
    assert!(beside.median <= alone.median * 2 + Duration::from_millis(50));
    assert!(beside.p99 <= alone.p99 + Duration::from_secs(1));
    rig.finish().await;
}
