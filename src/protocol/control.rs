//! Who writes what, and how far they have come.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Assignment, CopyCall, MoveId, MoveRequest, NodeId, Order, Plan, RunId, SchemaCall, Wait};
use crate::actor::Mail;
use crate::change::{Epoch, Held, Position, Span, SpanId, TableId, TableName, Watermark};
use crate::error::Error;
use crate::sink::Takeover;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToCoordinator {
    /// A Maintainer has started and knows nothing. `life` tells it from its predecessors in the run.
    Hello {
        run: RunId,
        life: u64,
    },
    Report {
        run: RunId,
        report: Report,
    },
    Copy(CopyCall),
    Schema(SchemaCall),
}

/// A changefeed, as its Maintainer sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    /// Orders the reports of a run: the Maintainer's life, then a count.
    pub number: (u64, u64),
    pub checkpoint: Watermark,
    pub delivered: u64,
    pub fault: Option<Error>,
    pub blocked_by: Option<BlockedBy>,
    /// Where the log goes on with a table that the run does not have.
    pub horizon: Option<Watermark>,
    /// A sink is carrying out a schema change.
    pub is_altering: bool,
    /// The last turn that has been carried out.
    pub turn: Turn,
    /// No node writes for this run any more.
    pub stopped: bool,
}

/// The Coordinator's wish that a run pause, or go on. The highest number is right.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Turn {
    pub number: u64,
    pub paused: bool,
}

/// What holds a changefeed's checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockedBy {
    /// What it waits for.
    pub stage: Stage,
    /// The node that waits.
    pub node: Option<NodeId>,
    /// The span that waits, or the first of several.
    pub span: Option<SpanId>,
    /// The first few of that span's tables.
    pub tables: Vec<TableName>,
}

impl BlockedBy {
    pub(crate) fn at(stage: Stage) -> Self {
        Self { stage, node: None, span: None, tables: Vec::new() }
    }
}

/// Where changes wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Stage {
    /// A node has not taken up its spans, or has gone silent.
    Node,
    /// The source cannot be read.
    Source,
    /// They are behind the live stream, and are read from the source's history.
    CatchUp,
    /// A table is being copied, and its changes wait for that.
    Copy,
    /// A span is between two writers, or waits to be merged.
    Move,
    /// A schema change waits for other spans to reach or make it, or for a new table to be taken on.
    Barrier,
    /// The sink is carrying out a schema change.
    SchemaChange,
    /// The sink has not acknowledged them.
    Sink,
    /// The changefeed is not running.
    Stopped,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToMaintainer {
    Charter(Charter),
    /// The node for each span that it asked about, in order.
    Placement {
        request: u64,
        nodes: Vec<NodeId>,
    },
    /// A node's answer to a survey or a revocation.
    Holding {
        node: NodeId,
        floor: Epoch,
        assignment: Option<Assignment>,
    },
    Heartbeat {
        node: NodeId,
        heartbeat: Heartbeat,
    },
    Move(MoveRequest),
    Order {
        id: MoveId,
        order: Order,
    },
    Cancel(MoveId),
    /// From the Scheduler, for as long as a draining node has spans of the changefeed: move them away.
    Evacuate(NodeId),
    Turn(Turn),
    /// This checkpoint is stored, for a sink that announces it.
    Stored(Watermark),
    /// These tables have schema changes that no change will bring to light.
    Due(Vec<TableId>),
    /// Let what is in flight land, then take all spans back.
    Stop,
}

/// The authoritative state that a Maintainer starts from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Charter {
    pub life: u64,
    pub plan: Arc<Plan>,
    pub spans: Arc<[Arc<Span>]>,
    pub nodes: Vec<NodeId>,
    /// Nodes that are gone, and may have been writing when they went.
    pub departed: Vec<NodeId>,
    pub checkpoint: Watermark,
    pub turn: Turn,
    /// Durably reserved for this Maintainer alone, and above all that were granted before.
    pub epochs: Range<u64>,
}

/// How one node is doing with its assignment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Heartbeat {
    /// The assignment that it had applied when this was computed. It speaks for no later one.
    pub version: Epoch,
    /// The lowest checkpoint of its spans, if any is more than a standby.
    pub checkpoint: Option<Watermark>,
    pub delivered: u64,
    pub waiting: Option<(Stage, Option<SpanId>)>,
    /// The spans that are not simply being written.
    pub transit: Vec<(SpanId, Transit)>,
    /// For the tables that barriers wait for: all *below* each version is delivered.
    pub frontiers: Vec<Held>,
    pub horizon: Option<Watermark>,
    /// With the position after which it cannot read.
    pub source_fault: Option<(Position, Error)>,
    pub connected: bool,
    /// The sink fails or hangs, and the node keeps trying.
    pub retrying: Option<Error>,
    /// The node has stopped writing, and waits to be told to build a new sink.
    pub sink_fault: Option<Error>,
    pub drained: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Transit {
    /// A standby has all changes up to `resolved`. It is `live` if it keeps up with the live stream, and `full` if
    /// its store takes no more.
    Standby {
        resolved: Position,
        live: bool,
        full: bool,
    },
    /// A standby has all changes up to here, and has not heard from the Reader yet.
    Filling(Position),
    /// A standby cannot get its changes.
    Starved(Error),
    /// It was taken over from another writer, and the sink has not opened it yet.
    Opening,
    Stopped(Stop),
    /// A part of a split table has met a change that only the whole table can deliver, for this reason.
    Blocked(String),
    /// It waits for other spans.
    Waiting(Wait),
    /// The sink is carrying out a schema change.
    Altering,
}

/// Where a span's writer has stopped, and what its successor must know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stop {
    /// All up to here is acknowledged.
    pub at: Watermark,
    /// What the target holds beyond that.
    pub held: Vec<Held>,
    pub takeover: Takeover,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ToNode {
    /// Asks which spans of a run the node writes. From now on it refuses assignments of this changefeed below `floor`.
    Survey { run: RunId, floor: Epoch },
    /// Renews the node's lease on its assignment.
    Renew { run: RunId },
    /// Replaces the node's assignment, if it is newer. One without duties ends it.
    Assign(Assignment),
    /// Takes back whatever the node holds of the changefeed below `floor`.
    Revoke { run: RunId, floor: Epoch },
}

impl Mail for ToCoordinator {}
impl Mail for ToMaintainer {}
impl Mail for ToNode {}
