//! Who writes what, and how far they have come.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{NodeId, Plan, RunId, Share};
use crate::actor::Mail;
use crate::change::{Epoch, Span, SpanId, TableName, Watermark};
use crate::error::Error;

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
    /// No node writes for this run any more.
    pub stopped: bool,
}

/// What holds a changefeed's checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockedBy {
    /// What it waits for.
    pub stage: Stage,
    /// The node that waits.
    pub node: Option<NodeId>,
    /// The span that waits, if it is one alone.
    pub span: Option<SpanId>,
    /// The first few of that span's tables.
    pub tables: Vec<TableName>,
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
    /// The sink has not acknowledged them.
    Sink,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToMaintainer {
    Charter(Charter),
    /// The node for each span that it asked about, in order.
    Placement {
        request: u64,
        nodes: Vec<NodeId>,
    },
    /// A node's answer to a probe or a revocation.
    Holding {
        node: NodeId,
        floor: Epoch,
        share: Option<Share>,
    },
    Heartbeat {
        node: NodeId,
        epoch: Epoch,
        heartbeat: Heartbeat,
    },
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
    pub checkpoint: Watermark,
    /// Durably reserved for this Maintainer alone, and above all that were granted before.
    pub epochs: Range<u64>,
}

/// One node's share of a changefeed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Heartbeat {
    pub checkpoint: Watermark,
    pub delivered: u64,
    pub waiting: Option<(Stage, Option<SpanId>)>,
    pub source_fault: Option<Error>,
    /// The node has stopped writing, and waits for a new epoch.
    pub sink_fault: Option<Error>,
    pub drained: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToNode {
    /// Asks what the node holds of a run, and renews its lease on that. From now on the node refuses
    /// assignments of this changefeed below `floor`.
    Probe {
        run: RunId,
        floor: Epoch,
    },
    Assign(Share),
    /// Takes back whatever the node holds of the changefeed below `floor`.
    Revoke {
        run: RunId,
        floor: Epoch,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToScheduler {
    Load(NodeStatus),
    Place { run: RunId, request: u64, spans: usize },
}

/// A node's load, over all changefeeds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// The node.
    pub id: NodeId,
    /// The spans that it writes.
    pub spans: usize,
    /// The bytes of changes that its store has in memory.
    pub memory_bytes: usize,
    /// The bytes of its store's segment files.
    pub disk_bytes: usize,
    /// The changefeeds that get no more changes until they have worked off what the store has for them.
    pub detached: Vec<String>,
}

impl Mail for ToCoordinator {}
impl Mail for ToMaintainer {}
impl Mail for ToNode {}
impl Mail for ToScheduler {}
