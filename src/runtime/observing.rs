//! The part of the handle that only looks. None of it waits for an actor.

use std::sync::Arc;

use super::Runtime;
use crate::control::{Board, ControlEvent, ControlEvents, Description, Explanation, Fault, Sample, SpanStatus, Status};
use crate::protocol::{MoveStatus, NodeStatus};

impl Runtime {
    pub(crate) fn board(&self) -> &Board {
        &self.0.board
    }

    /// A changefeed's status. It never waits.
    pub fn status(&self, id: &str) -> Option<Status> {
        self.board().statuses(Some(id)).pop()
    }

    /// Every changefeed's status, in the order of their ids.
    pub fn changefeeds(&self) -> Vec<Status> {
        self.board().statuses(None)
    }

    /// A changefeed's settings, and the changes that it has skipped.
    pub fn describe(&self, id: &str) -> Option<Description> {
        self.board().describe(id)
    }

    /// Says in plain words what holds a changefeed, and which command to run next.
    pub fn explain(&self, id: &str) -> Option<Explanation> {
        self.board().explain(id)
    }

    /// A changefeed's lag and throughput in each of the last 300 seconds, oldest first.
    pub fn history(&self, id: &str) -> Vec<Sample> {
        self.board().history(id)
    }

    /// A changefeed's last hundred faults since this runtime started, oldest first, each with the response to it.
    pub fn faults(&self, id: &str) -> Vec<Fault> {
        self.board().faults.get(id).map(|faults| faults.iter().cloned().collect()).unwrap_or_default()
    }

    /// Every node's load, as last reported.
    pub fn nodes(&self) -> Vec<NodeStatus> {
        self.board().nodes()
    }

    /// The moves in flight and the last 1,024 that have ended, oldest first.
    pub fn moves(&self) -> Vec<MoveStatus> {
        self.board().moves()
    }

    /// A running changefeed's spans that have an owner.
    pub fn spans(&self, id: &str) -> Vec<SpanStatus> {
        self.board().spans_of(id).values().cloned().collect()
    }

    /// The last 1,024 of the Scheduler's choices and refusals and of the changes to nodes, oldest first.
    pub fn decisions(&self) -> Vec<ControlEvent> {
        self.board().decisions().into_iter().map(Arc::unwrap_or_clone).collect()
    }

    /// The control plane's decisions and refusals from now on, each with its reason.
    pub fn events(&self) -> ControlEvents {
        self.board().events()
    }
}
