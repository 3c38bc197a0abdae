//! What each test starts from, and the checks that each ends with.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;
use tidemill::{Builder, Changefeed, Destination, MoveOutcome, NodeId, Response, Runtime, Snapshot};
use tokio::sync::MappedMutexGuard;
use tokio::time::timeout;

use super::load::{self, Load, TABLES};
use super::meter::Meter;
use super::network::Network;
use super::watcher::{Watcher, between};
use super::wire;
use crate::support::broker::Broker;
use crate::support::kafka::Topic;
use crate::support::postgres::Database;
use crate::support::{PATIENCE, eventually};

pub const FEED: &str = "feed";
/// Each begins with the table of the same index.
pub const NODES: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];
const PARTITIONS: i32 = 2;
/// The Reader keeps the last 4 MiB of its stream.
const BEYOND_THE_TAIL: usize = 6 << 20;

/// A small memory budget sends an outage's backlog to disk.
pub fn builder(folder: &Path) -> Builder {
    Runtime::builder().data_dir(folder).nodes(3).memory_budget(2 << 20)
}

pub fn changefeed(id: &str, source: &str, sink: &str) -> Changefeed {
    Changefeed::new(id, source).sink(sink).snapshot(Snapshot::Never)
}

/// Everything around Tidemill. Each table has a topic, so that one node's open transaction hides no other's changes.
pub struct World {
    pub meter: Meter,
    pub network: Network,
    pub watcher: Watcher,
    pub database: Database,
    pub folder: TempDir,
    /// The sink URI that leads to the watched topics.
    pub sink: String,
    topics: [Topic; 3],
    pub broker: MappedMutexGuard<'static, Broker>,
}

impl World {
    /// The topics are on the tests' own broker, behind the network.
    pub async fn new() -> Self {
        let broker = Broker::take().await;
        let (direct, proxied) = (broker.address.clone(), broker.front.local_addr().unwrap().to_string());
        Self::with_topics(broker, &direct, &proxied).await
    }

    /// The topics are on the broker that nothing happens to.
    pub async fn with_safe_topics() -> Self {
        let safe = Topic::fresh().brokers;
        Self::with_topics(Broker::take().await, &safe, &safe).await
    }

    async fn with_topics(broker: MappedMutexGuard<'static, Broker>, read_at: &str, written_at: &str) -> Self {
        let (database, prefix) = (Database::create().await, Topic::fresh());
        let topic = |table: &str| prefix.sibling(format!("{}.{table}", prefix.name));
        load::create_tables(&database).await;
        let topics = TABLES.map(|table| topic(table).at(read_at));
        for topic in &topics {
            topic.create(PARTITIONS, &[]).await;
        }
        eventually("the topics are served", async || end_offsets(&topics).await).await;
        Self {
            meter: Meter::before(&database),
            network: Network::before(&broker),
            watcher: Watcher::start(&topics, PARTITIONS),
            database,
            folder: tempfile::tempdir().unwrap(),
            sink: topic("{table}").at(written_at).uri(),
            topics,
            broker,
        }
    }

    /// Starts a runtime with the changefeed, a table on each node, and the load.
    pub async fn run(self, settings: &str) -> Rig {
        let runtime = builder(self.folder.path()).start().await.unwrap();
        runtime.create(changefeed(FEED, &self.meter.uri, &self.sink).settings(settings)).await.unwrap();
        let load = Load::start(&self.database).await;
        self.watcher.all_advance().await;
        for (table, node) in TABLES.into_iter().zip(NODES) {
            for id in runtime.move_table(FEED, &format!("public.{table}"), Destination::forced(node)).await.unwrap() {
                assert_eq!(runtime.move_ended(id).await.unwrap().outcome, Some(MoveOutcome::Done));
            }
        }
        self.watcher.all_advance().await;
        Rig { runtime, load: Some(load), world: self }
    }

    pub async fn end_offsets(&self) -> Option<Vec<i64>> {
        end_offsets(&self.topics).await
    }

    /// Waits until every table delivers what was committed after `outage` began. Gives how long after the broker
    /// became ready that was. A broker that wakes up may answer for a moment before it gives up its partitions.
    pub async fn resumption(&self, outage: SystemTime) -> Duration {
        let mut ready = None;
        let probe = async {
            loop {
                ready = self.is_ready().await.then(|| ready.unwrap_or_else(SystemTime::now));
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        let resumed = tokio::select! {
            resumed = self.watcher.delivers(&TABLES, outage) => resumed,
            never = probe => never,
        };
        eventually("the probe agrees", async || self.is_ready().await.then_some(())).await;
        between(ready.unwrap_or(resumed), resumed)
    }

    /// Whether the broker serves the topics and coordinates transactions.
    async fn is_ready(&self) -> bool {
        self.end_offsets().await.is_some() && wire::claim(&self.broker.address, "probe").await
    }

    /// A `read_committed` consumer sees every change once, and each key's in order.
    pub async fn assert_exactly_once(&self) {
        let mut changes = 0;
        for (table, topic) in TABLES.into_iter().zip(&self.topics) {
            let messages = topic.read().await.concat();
            load::assert_exactly_once(&self.database, table, &messages).await;
            changes += messages.len();
        }
        println!("{changes} changes, each once and in order");
    }
}

async fn end_offsets(topics: &[Topic]) -> Option<Vec<i64>> {
    let mut offsets = Vec::new();
    for topic in topics {
        for partition in 0..PARTITIONS {
            offsets.push(wire::end_offset(&topic.brokers, &topic.name, partition).await?);
        }
    }
    Some(offsets)
}

pub async fn caught_up(runtime: &Runtime) {
    let caught_up = timeout(PATIENCE, runtime.caught_up(FEED)).await;
    caught_up.unwrap_or_else(|_| panic!("it is stuck: {:?}", runtime.status(FEED))).unwrap();
}

/// A changefeed under load.
pub struct Rig {
    pub runtime: Runtime,
    load: Option<Load>,
    pub world: World,
}

impl Rig {
    /// The node that writes a table, if one does.
    pub fn owner(&self, table: &str) -> Option<NodeId> {
        self.runtime.spans(FEED).iter().find(|span| span.tables[0].table == table).map(|span| span.node)
    }

    /// How often a changefeed has met each response, as far as its history goes.
    pub fn responses(&self, id: &str) -> BTreeMap<Response, u64> {
        let mut counts = BTreeMap::new();
        self.runtime.faults(id).iter().for_each(|fault| *counts.entry(fault.response).or_default() += fault.count);
        counts
    }

    pub fn has_restarted(&self, id: &str) -> bool {
        self.responses(id).contains_key(&Response::Restart)
    }

    /// Has the Reader read more of a table than it keeps, so that only a store can still have what came before.
    pub async fn outgrow_the_tail(&self, table: &str) {
        let target = self.world.meter.reads().bytes + BEYOND_THE_TAIL;
        load::burst(&self.world.database, table, BEYOND_THE_TAIL).await;
        eventually("the burst is read", async || (self.world.meter.reads().bytes >= target).then_some(())).await;
    }

    /// Stops the load, and waits until all is delivered.
    pub async fn settle(&mut self) {
        if let Some(load) = self.load.take() {
            load.stop().await;
        }
        caught_up(&self.runtime).await;
    }

    /// Every change has arrived once, and none was read from the source twice.
    pub async fn finish(mut self) {
        self.settle().await;
        let reads = self.world.meter.reads();
        println!("responses: {:?}; source: {reads:?}", self.responses(FEED));
        self.runtime.shutdown().await.unwrap();
        self.world.assert_exactly_once().await;
        assert_eq!(reads.streams, 1, "the source was read again");
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{:?}", self.runtime.status(FEED));
            self.runtime.faults(FEED).iter().for_each(|fault| println!("{fault:?}"));
            self.runtime.moves().iter().for_each(|status| println!("{status:?}"));
        }
    }
}
