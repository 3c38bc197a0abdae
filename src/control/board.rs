//! What the host can see without asking an actor. The control plane writes it, and any thread reads it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::time::SystemTime;

use dashmap::DashMap;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{Notify, broadcast};

use super::{Fault, Response, Status};
use crate::actor::Clock;
use crate::change::{SpanId, TableName};
use crate::error::Error;
use crate::protocol::{MoveId, MoveStatus, NodeId, NodeStatus};

/// How many ended moves are remembered, and how many events a listener may fall behind by.
const HISTORY: usize = 1024;
/// How many faults of each changefeed are remembered.
const FAULTS: usize = 100;

/// A span and its owner.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SpanStatus {
    /// Its number.
    pub id: SpanId,
    /// Its tables.
    pub tables: Vec<TableName>,
    /// The key hashes that it covers.
    pub hashes: RangeInclusive<u32>,
    /// The node that writes it.
    pub node: NodeId,
}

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

/// The control events from the moment it was made.
#[derive(Debug)]
pub struct ControlEvents(broadcast::Receiver<ControlEvent>, Clock);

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

pub(crate) struct Board {
    pub changefeeds: DashMap<String, Status>,
    /// The Scheduler keeps one for each member.
    pub nodes: DashMap<NodeId, NodeStatus>,
    /// By changefeed, while it runs.
    pub spans: DashMap<String, BTreeMap<SpanId, SpanStatus>>,
    /// By changefeed, oldest first.
    pub faults: DashMap<String, VecDeque<Fault>>,
    moves: Mutex<Moves>,
    /// Signalled when a move changes.
    pub moved: Notify,
    events: broadcast::Sender<ControlEvent>,
    clock: Clock,
}

#[derive(Default)]
struct Moves {
    all: BTreeMap<MoveId, MoveStatus>,
    ended: VecDeque<MoveId>,
}

impl Board {
    pub fn new(clock: Clock) -> Self {
        let (changefeeds, nodes, spans, faults, moves, moved) = Default::default();
        Self { changefeeds, nodes, spans, faults, moves, moved, events: broadcast::Sender::new(HISTORY), clock }
    }

    /// Tells the listeners, and the log.
    pub fn emit(&self, kind: ControlEventKind) {
        match &kind {
            ControlEventKind::Fault { changefeed, fault: Fault { node, error, response, count: 1, .. } } => {
                tracing::warn!(changefeed, node = node.map(tracing::field::display), ?response, "{error}");
            }
            _ => tracing::info!(event = ?kind),
        }
        let _ = self.events.send(ControlEvent { time: self.clock.calendar(self.clock.now()), kind });
    }

    /// Adds to a changefeed's history of faults. A run of one response on one node takes one place in it.
    pub fn record(&self, changefeed: &str, node: Option<NodeId>, error: Error, response: Response) {
        let mut faults = self.faults.entry(changefeed.to_owned()).or_default();
        let same = faults.iter().rposition(|it| it.node == node || it.response > response);
        let same = same.filter(|at| (faults[*at].node, faults[*at].response) == (node, response));
        let count = same.and_then(|at| faults.remove(at)).map_or(1, |last| last.count + 1);
        let fault = Fault { time: self.clock.calendar(self.clock.now()), node, error, response, count };
        if faults.len() == FAULTS {
            faults.pop_front();
        }
        faults.push_back(fault.clone());
        drop(faults);
        self.emit(ControlEventKind::Fault { changefeed: changefeed.to_owned(), fault });
    }

    pub fn events(&self) -> ControlEvents {
        ControlEvents(self.events.subscribe(), self.clock)
    }

    pub fn moves(&self) -> Vec<MoveStatus> {
        self.moves.lock().all.values().cloned().collect()
    }

    pub fn find_move(&self, id: MoveId) -> Option<MoveStatus> {
        self.moves.lock().all.get(&id).cloned()
    }

    /// A deadline that has only been put off is no event.
    pub fn put_move(&self, status: MoveStatus) {
        let mut moves = self.moves.lock();
        let mark = |status: &MoveStatus| (status.step, status.attempts.len(), status.outcome.is_some());
        let is_news = moves.all.insert(status.id, status.clone()).is_none_or(|old| mark(&old) != mark(&status));
        if status.outcome.is_some() {
            moves.ended.push_back(status.id);
            if moves.ended.len() > HISTORY
                && let Some(oldest) = moves.ended.pop_front()
            {
                moves.all.remove(&oldest);
            }
        }
        drop(moves);
        if is_news {
            self.emit(ControlEventKind::Move(Box::new(status)));
            self.moved.notify_waiters();
        }
    }
}
