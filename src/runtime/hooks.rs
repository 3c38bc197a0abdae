//! Where the testkit reaches into a runtime. The defaults change nothing.

use std::sync::Arc;

use dashmap::{DashMap, DashSet};

use crate::actor::Transport;
use crate::control::Gate;
use crate::protocol::NodeId;

#[derive(Clone, Default)]
pub(crate) struct Hooks {
    /// Replaces the Scheduler's judgement of a node's load.
    pub gate: Option<Gate>,
    /// Lets catch-up run as fast as it can, whatever that does to live traffic.
    pub no_admission: bool,
    /// The bytes per second that a node's store can take in. It may change at any time.
    pub capacities: Arc<DashMap<NodeId, u64>>,
    /// The nodes whose disks fail. It may change at any time.
    pub failing_disks: Arc<DashSet<NodeId>>,
    /// Makes the transport of a runtime on real threads.
    pub transport: Option<Arc<dyn Fn() -> Transport + Send + Sync>>,
}
