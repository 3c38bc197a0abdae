//! What the control plane decides and sees, as the host is told of it.

use std::fmt;
use std::time::SystemTime;

use serde::Serialize;
use tokio::sync::broadcast;

use super::Fault;
use crate::actor::Clock;
use crate::change::SpanId;
use crate::config::list;
use crate::protocol::{MoveStatus, NodeId};

/// Something that the control plane decided or saw.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ControlEvent {
    /// When.
    pub time: SystemTime,
    /// What.
    pub kind: ControlEventKind,
}

/// What a [`ControlEvent`] says. Every reason is a sentence for people.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ControlEventKind {
    /// The Scheduler chose a node for spans.
    Chosen {
        /// Their changefeed.
        changefeed: String,
        /// The spans.
        spans: Vec<SpanId>,
        /// The node.
        node: NodeId,
        /// Why.
        reason: String,
    },
    /// The Scheduler passed over a node, or put off a move.
    Refused {
        /// The changefeed concerned.
        changefeed: String,
        /// The node, if it was one in particular.
        node: Option<NodeId>,
        /// Why.
        reason: String,
    },
    /// A move began, went on to another step, or ended.
    Move(Box<MoveStatus>),
    /// A node was added, drained or removed, or became fit or unfit for new spans.
    Node {
        /// The node.
        node: NodeId,
        /// What happened.
        what: String,
    },
    /// A changefeed met a fault.
    Fault {
        /// The changefeed.
        changefeed: String,
        /// The fault, and the response to it.
        fault: Fault,
    },
    /// The listener was too slow, and has missed this many events.
    Missed(u64),
}

impl fmt::Display for ControlEventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Chosen { changefeed, spans, node, reason } => {
                write!(f, "{node} gets {} of {changefeed}: {reason}", list(spans.iter()))
            }
            Self::Refused { changefeed, reason, .. } => write!(f, "{changefeed}: {reason}"),
            Self::Move(status) => status.fmt(f),
            Self::Node { what, .. } => f.write_str(what),
            Self::Fault { changefeed, fault } => write!(f, "{changefeed}: {} after {}", fault.response, fault.error),
            Self::Missed(count) => write!(f, "{count} events were missed"),
        }
    }
}

/// The control events from the moment it was made.
#[derive(Debug)]
pub struct ControlEvents(pub(super) broadcast::Receiver<ControlEvent>, pub(super) Clock);

impl ControlEvents {
    /// Waits for the next one. It is cancel-safe, and gives none once the runtime and all its handles are gone.
    pub async fn next(&mut self) -> Option<ControlEvent> {
        match self.0.recv().await {
            Ok(event) => Some(event),
            Err(broadcast::error::RecvError::Closed) => None,
            Err(broadcast::error::RecvError::Lagged(count)) => {
                Some(ControlEvent { time: self.1.calendar(self.1.now()), kind: ControlEventKind::Missed(count) })
            }
        }
    }
}
