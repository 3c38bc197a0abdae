//! What the Scheduler is told, and asked.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{MoveId, NodeId, Plan, Purpose, RunId};
use crate::actor::Mail;
use crate::change::{Position, Span, SpanId};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToScheduler {
    /// From the Coordinator, at each change and regularly. The highest version is right.
    Members { version: u64, members: Vec<Member> },
    /// From each store, twice a second.
    Load(NodeStatus),
    /// From each store, once in each sample interval: its active spans that delivered anything, and all that are
    /// parts of a split table. `sample` counts the intervals since the runtime started, alike on all nodes.
    Traffic { node: NodeId, sample: u64, spans: Vec<SpanTraffic> },
    /// Spans have no owner, so they must go somewhere. `failed` has lost them, if it is a failover.
    /// Repeated until it is answered by `Placement`.
    Place { run: RunId, request: u64, spans: Vec<SpanId>, failed: Option<NodeId> },
    /// A move asks for one destination for each of `parts` new spans, which replace the spans in `from`.
    /// Repeated until it is answered by `Route`.
    Route {
        id: MoveId,
        run: RunId,
        attempt: usize,
        purpose: Purpose,
        from: Vec<(SpanId, NodeId)>,
        parts: usize,
        exclude: Vec<NodeId>,
    },
    /// A move is in flight. Repeated every tick; `to` is empty until it has destinations.
    Moving { id: MoveId, run: RunId, purpose: Purpose, from: Vec<(Arc<Span>, NodeId)>, to: Vec<NodeId> },
    /// A move has ended, and its spans are at their destinations if `done`. It may be lost.
    Moved { id: MoveId, done: bool },
    /// A node has failed a move, and should be left alone for a time.
    Failed { node: NodeId, reason: String },
}

impl Mail for ToScheduler {}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub node: NodeId,
    pub draining: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SpanTraffic {
    pub plan: Arc<Plan>,
    pub span: Arc<Span>,
    /// Bytes per second that its sink acknowledged.
    pub rate: u64,
    /// Whether all its rows had a key.
    pub keyed: bool,
}

/// A node's load, over all changefeeds. Rates are bytes per second, over about the last second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// The node.
    pub id: NodeId,
    /// The spans that it writes, or prepares to.
    pub spans: usize,
    /// What each changefeed that they belong to has in its store.
    pub subscriptions: Vec<SubscriptionStatus>,
    pub(crate) runs: Vec<RunId>,
    /// What its store takes in, catch-up included.
    pub input_rate: u64,
    /// What its sinks acknowledge.
    pub output_rate: u64,
    /// The part of the time that its thread was busy, from 0 to 1.
    pub utilization: f64,
    /// The bytes of changes that its store has in memory.
    pub memory_bytes: usize,
    /// The most that it should have there.
    pub memory_budget: usize,
    /// The bytes that wait to be written to disk.
    pub write_backlog_bytes: usize,
    /// The bytes of its store's segment files.
    pub disk_bytes: usize,
    /// Whether a write to its disk has failed in the last seconds.
    pub disk_failing: bool,
    /// The subscriptions that have not yet heard from their Reader.
    pub initializing: usize,
    /// The subscriptions that are behind the live stream.
    pub catch_ups: Vec<CatchUp>,
    /// The changefeeds that get no more changes until they have worked off what the store has for them.
    pub detached: Vec<String>,
    /// The longest that a sink took to acknowledge a batch.
    pub sink_latency: Duration,
    /// The changefeeds whose sink is failing on this node.
    pub sink_errors: Vec<String>,
    /// Whether its spans are being moved away.
    pub draining: bool,
    /// Why no span would be sent to it now.
    pub objection: Option<String>,
}

impl NodeStatus {
    /// A node with nothing to do.
    pub(crate) fn idle(id: NodeId) -> Self {
        Self {
            id,
            spans: 0,
            subscriptions: Vec::new(),
            runs: Vec::new(),
            input_rate: 0,
            output_rate: 0,
            utilization: 0.0,
            memory_bytes: 0,
            memory_budget: 0,
            write_backlog_bytes: 0,
            disk_bytes: 0,
            disk_failing: false,
            initializing: 0,
            catch_ups: Vec::new(),
            detached: Vec::new(),
            sink_latency: Duration::ZERO,
            sink_errors: Vec::new(),
            draining: false,
            objection: None,
        }
    }
}

/// One changefeed's part in a node's load.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SubscriptionStatus {
    /// The changefeed.
    pub changefeed: String,
    /// Its spans on the node.
    pub spans: usize,
    /// The bytes per second that the store takes in for it, catch-up included.
    pub input_rate: u64,
    /// The bytes per second that its sink acknowledges.
    pub output_rate: u64,
    /// The bytes that the store has for it, and its sink has not been handed.
    pub backlog_bytes: usize,
    /// The store has its changes up to here; none if its spans are only being prepared.
    pub resolved: Option<Position>,
    /// The source's clock there.
    pub resolved_time: Option<SystemTime>,
}

/// A subscription that reads the source's history, or copies its tables.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CatchUp {
    /// Its changefeed.
    pub changefeed: String,
    /// How many spans it feeds.
    pub spans: usize,
    /// What it is doing.
    pub stage: CatchUpStage,
    /// The bytes per second that it takes in.
    pub rate: u64,
    /// How far it is behind the live stream, by the source's clock; none until it has read a transaction.
    pub behind: Option<Duration>,
    /// The same in the source's offsets, which are bytes of WAL in PostgreSQL.
    pub offsets_left: u64,
}

/// What a [`CatchUp`] is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum CatchUpStage {
    /// It has no stream from the source yet.
    Waiting,
    /// It copies tables.
    Copying,
    /// It reads as fast as it can.
    Reading,
    /// It is slowed down for the sake of live traffic.
    Throttled,
    /// The store is full, and its sink must work off the backlog first.
    Detached,
}

impl fmt::Display for CatchUpStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
