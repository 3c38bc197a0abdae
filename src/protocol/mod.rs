//! The messages between the control plane and the nodes, and the names that actors go by.
//!
//! Each message states a fact or a wish in full, and is repeated until its effect is seen. So a lost one costs
//! time, and a late or repeated one is recognized by its epoch or attempt and does nothing.

mod control;
mod data;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use control::{BlockedBy, NodeStatus, Stage};
pub(crate) use control::{Charter, Heartbeat, Report, ToCoordinator, ToMaintainer, ToNode, ToScheduler};
pub(crate) use data::{Count, Link, Progress, Replay, Round, ToDispatcher, ToManager, ToReader, ToStore};
use serde::{Deserialize, Serialize};

use crate::actor::Address;
use crate::change::{Epoch, Position, Span, SpanId, Watermark};
use crate::sink::SinkContext;

/// How often watermarks travel and deadlines are checked.
pub(crate) const TICK: Duration = Duration::from_millis(100);
/// A fact or a wish that has not changed is repeated once in this many ticks.
pub(crate) const REPEAT_TICKS: u32 = 5;
/// What nobody has renewed for this many ticks is given up. Leases count ticks and not time, so that a process
/// which was suspended does not find them all expired.
pub(crate) const LEASE_TICKS: u32 = 100;
/// The longest wait for a source or sink to answer a request.
pub(crate) const CALL_LIMIT: Duration = Duration::from_secs(90);

/// A node's number; prints as `n1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u32);

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "n{}", self.0)
    }
}

/// A stored source's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SourceId(pub u64);

/// One run of a changefeed, from a start or resume to the next stop. Later runs have higher numbers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct RunId {
    pub changefeed: Arc<str>,
    pub number: u64,
}

/// What stays fixed during a run.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub run: RunId,
    pub source: SourceId,
    pub sink: SinkContext,
    pub memory_quota: usize,
    pub target: Option<Position>,
}

/// The epoch under which a share was first granted. It stays when the share is granted again, and so does the
/// share's data in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ShareId(pub Epoch);

/// The spans of one changefeed that one node writes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Share {
    pub id: ShareId,
    pub epoch: Epoch,
    pub plan: Arc<Plan>,
    /// In the order of their ids.
    pub spans: Arc<[Arc<Span>]>,
    /// Where to start, if the node's store does not have the share already.
    pub start: Watermark,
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

impl NodeId {
    pub(crate) fn agent(self) -> Address<ToNode> {
        Address::new(format!("node/{self}"))
    }

    pub(crate) fn store(self) -> Address<ToStore> {
        Address::new(format!("store/{self}"))
    }

    pub(crate) fn manager(self, run: &RunId, epoch: Epoch) -> Address<ToManager> {
        Address::new(format!("manager/{self}/{}/{:x}", run.changefeed, epoch.0))
    }

    pub(crate) fn dispatcher(self, run: &RunId, span: SpanId) -> Address<ToDispatcher> {
        Address::new(format!("dispatcher/{self}/{}/{span}", run.changefeed))
    }
}
