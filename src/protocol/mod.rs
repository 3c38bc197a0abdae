//! The messages between the control plane and the nodes, and the names that actors go by.
//!
//! Each message states a fact or a wish in full, and is repeated until its effect is seen. So a lost one costs
//! time, and a late or repeated one is recognized by its epoch or attempt and does nothing.

mod control;
mod copy;
mod data;
mod load;
mod moves;
mod schema;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub use control::{BlockedBy, Stage};
pub(crate) use control::{Charter, Heartbeat, Report, Stop, ToCoordinator, ToMaintainer, ToNode, Transit, Turn};
pub(crate) use copy::{
    CopyCall, CopyOrder, CopyStage, CopyState, Emptiness, FIRST_ORDINAL, Mark, PlannedCopy, Stretch,
};
pub(crate) use data::{
    Answer, Count, Link, Loan, Progress, Replay, Round, Standing, ToDispatcher, ToManager, ToReader, ToStore,
};
pub use load::{CatchUp, CatchUpStage, NodeStatus, SubscriptionStatus};
pub(crate) use load::{Member, SpanTraffic, ToScheduler};
pub(crate) use moves::{Action, Command, MoveRequest, Order, Purpose, ToMove, View};
pub use moves::{Attempt, MoveId, MoveKind, MoveOutcome, MoveStatus, MoveStep};
pub(crate) use schema::{Barriers, Question, Roll, Ruling, SchemaCall, Step, Until, Wait, quiet_version};
use serde::{Deserialize, Serialize};

use crate::actor::Address;
pub(crate) use crate::change::NodeId;
use crate::change::{ChangeName, Epoch, Held, Position, Span, SpanId, TableId, Watermark};
use crate::config::{Scheduling, Uri};
use crate::sink::{SinkContext, Takeover};

/// How often watermarks travel and deadlines are checked.
pub(crate) const TICK: Duration = Duration::from_millis(100);
/// A fact or a wish that has not changed is repeated once in this many ticks.
pub(crate) const REPEAT_TICKS: u32 = 5;
/// What nobody has renewed for this many ticks is given up. Leases count ticks and not time, so that a process
/// which was suspended does not find them all expired.
pub(crate) const LEASE_TICKS: u32 = 100;
/// The longest wait for a source or sink to answer a request.
pub(crate) const CALL_LIMIT: Duration = Duration::from_secs(90);

/// A stored source's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SourceId(pub u64);

/// One run of a changefeed, from a start or resume to the next stop.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct RunId {
    pub changefeed: Arc<str>,
    /// No two runs have the same, and later ones have higher numbers.
    pub number: u64,
}

/// What stays fixed during a run.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub run: RunId,
    pub source: SourceId,
    pub source_uri: Uri,
    pub roll: Arc<Roll>,
    /// The source's log has no schema changes, so the Coordinator finds them.
    pub is_polled: bool,
    pub copies: BTreeMap<TableId, PlannedCopy>,
    /// The most bytes a second for its copies together, and for its catch-up on each node.
    pub catch_up_rate: Option<u64>,
    pub sink: SinkContext,
    pub memory_quota: usize,
    pub target: Option<Position>,
    /// Whether it keeps order only for each key, so that its tables may be split.
    pub may_split: bool,
    /// The tables that may not, even so.
    pub indivisible: BTreeSet<TableId>,
    pub scheduling: Scheduling,
    /// How long a sink may fail before the changefeed is restarted.
    pub retry_limit: Duration,
    /// The changes beyond the checkpoint that the user has given up.
    pub skipped: Vec<ChangeName>,
}

impl Plan {
    /// The span's tables whose copy was not done when the run began.
    pub fn uncopied<'a>(&'a self, span: &'a Span) -> impl Iterator<Item = TableId> + 'a {
        let is_due = |table: &TableId| self.copies.get(table).is_some_and(|it| it.state.stage != CopyStage::Done);
        span.tables.iter().map(|(table, _)| *table).filter(is_due)
    }

    /// Whether the span holds a table that must have one writer.
    pub fn is_indivisible(&self, span: &Span) -> bool {
        span.tables.iter().any(|(table, _)| self.indivisible.contains(table))
    }
}

/// All that one node is to do for one run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub plan: Arc<Plan>,
    /// From the same count as the epochs, and never below those of its duties.
    pub version: Epoch,
    /// When this changes, the node builds a new sink.
    pub sink: Epoch,
    pub flow: Flow,
    pub duties: Arc<[Duty]>,
}

/// What a node's sink is to do. Whatever it is, the store keeps the spans' changes. The way back to `Writing` is
/// through a new sink and new epochs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Flow {
    Writing,
    /// Finish the transactions that are under way, and start nothing new.
    Draining,
    Closed,
    /// Closed, and the store reads no history either.
    Paused,
}

/// What a node is to do for one span.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Duty {
    pub span: Arc<Span>,
    pub mode: Mode,
    /// The version at which the node began to keep the span. While it stays, nobody else has delivered anything below
    /// what the node has, so the node goes on from there. When it changes, the node starts afresh.
    pub tenure: Epoch,
    /// Rises at each activation.
    pub epoch: Epoch,
    /// The span has been delivered up to here.
    pub start: Watermark,
    /// What has been delivered beyond that, as by the parts that it was merged from.
    pub delivered: Vec<Held>,
    /// The nodes that it names are to be fenced, until this one has opened the span.
    pub takeover: Takeover,
    /// For a standby, the node and the span whose store has its changes.
    pub lender: Option<(NodeId, SpanId)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mode {
    /// Keep the span's changes, and write nothing. It holds no checkpoint.
    Standby,
    Active,
    /// Write to the end of the transaction, then stop and say where. It never goes on by itself.
    Stopping,
}

impl Duty {
    /// Whether a checkpoint that was computed under this version of the assignment speaks for the span.
    pub fn counts_in(&self, version: Epoch) -> bool {
        self.mode != Mode::Standby && self.epoch <= version
    }
}

pub(crate) fn coordinator() -> Address<ToCoordinator> {
    Address::new("coordinator")
}

pub(crate) fn scheduler() -> Address<ToScheduler> {
    Address::new("scheduler")
}

impl SourceId {
    pub fn reader(self) -> Address<ToReader> {
        Address::new(format!("reader/{}", self.0))
    }
}

impl RunId {
    pub fn maintainer(&self) -> Address<ToMaintainer> {
        Address::new(format!("maintainer/{}/{}", self.changefeed, self.number))
    }
}

impl MoveId {
    pub(crate) fn actor(self) -> Address<ToMove> {
        Address::new(format!("move/{self}"))
    }
}

impl NodeId {
    pub(crate) fn agent(self) -> Address<ToNode> {
        Address::new(format!("node/{self}"))
    }

    pub(crate) fn store(self) -> Address<ToStore> {
        Address::new(format!("store/{self}"))
    }

    pub(crate) fn manager(self, run: &RunId) -> Address<ToManager> {
        Address::new(format!("manager/{self}/{}/{}", run.changefeed, run.number))
    }

    pub(crate) fn dispatcher(self, run: &RunId, span: SpanId) -> Address<ToDispatcher> {
        Address::new(format!("dispatcher/{self}/{}/{span}", run.changefeed))
    }
}
