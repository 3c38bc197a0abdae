//! What the host can see without asking an actor. The control plane writes it, and any thread reads it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::SystemTime;

use dashmap::DashMap;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{Notify, broadcast};

use super::catalog::ChangefeedRecord;
use super::history::{Series, Tallies};
use super::{ControlEvent, ControlEventKind, ControlEvents, Fault, Response, Status};
use crate::actor::{Clock, Time};
use crate::change::{SpanId, TableName};
use crate::error::Error;
use crate::protocol::{MoveId, MoveStatus, NodeId, NodeStatus};

/// How many ended moves and how many decisions are remembered, and how many events a listener may fall behind by.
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

pub(crate) struct Board {
    /// As last published. [`statuses`](Self::statuses) adds what depends on the time of asking.
    pub(super) changefeeds: DashMap<String, Status>,
    pub(super) records: DashMap<String, Arc<ChangefeedRecord>>,
    pub(super) series: DashMap<String, Series>,
    pub(super) tallies: Mutex<Tallies>,
    /// When the Coordinator last ticked.
    pulse: Mutex<Time>,
    decisions: Mutex<VecDeque<Arc<ControlEvent>>>,
    /// The Scheduler keeps one for each member.
    pub nodes: DashMap<NodeId, NodeStatus>,
    /// By changefeed, while it runs.
    pub spans: DashMap<String, Arc<BTreeMap<SpanId, SpanStatus>>>,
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
        let (changefeeds, records, series, tallies, decisions, nodes, spans, faults, moves, moved) = Default::default();
        let (events, pulse) = (broadcast::Sender::new(HISTORY), Mutex::new(clock.now()));
        Self {
            pulse,
            changefeeds,
            records,
            series,
            tallies,
            decisions,
            nodes,
            spans,
            faults,
            moves,
            moved,
            events,
            clock,
        }
    }

    pub fn now(&self) -> SystemTime {
        self.clock.calendar(self.clock.now())
    }

    pub(super) fn beat(&self) {
        *self.pulse.lock() = self.clock.now();
    }

    /// For how long the Coordinator has not ticked.
    #[cfg(feature = "http")]
    pub fn silence(&self) -> std::time::Duration {
        self.clock.now().saturating_sub(*self.pulse.lock())
    }

    /// Forgets a changefeed that is removed.
    pub(super) fn erase(&self, id: &str) {
        self.changefeeds.remove(id);
        self.records.remove(id);
        self.series.remove(id);
        self.faults.remove(id);
        self.tallies.lock().responses.remove(id);
    }

    /// Forgets all that only the active replica can know.
    #[cfg(feature = "postgres")]
    pub fn clear(&self) {
        self.changefeeds.clear();
        self.records.clear();
        self.series.clear();
        self.nodes.clear();
        self.spans.clear();
        *self.moves.lock() = Moves::default();
    }

    pub fn nodes(&self) -> Vec<NodeStatus> {
        let mut all: Vec<_> = self.nodes.iter().map(|status| status.clone()).collect();
        all.sort_by_key(|status| status.id);
        all
    }

    /// A changefeed's spans. Holding them holds up no writer.
    pub fn spans_of(&self, id: &str) -> Arc<BTreeMap<SpanId, SpanStatus>> {
        self.spans.get(id).map(|spans| spans.clone()).unwrap_or_default()
    }

    /// How many spans of all changefeeds the node owns. A node that is dead reports nothing, so its own count will not do.
    pub fn owned_by(&self, node: NodeId) -> usize {
        self.spans.iter().map(|spans| spans.values().filter(|span| span.node == node).count()).sum()
    }

    /// Tells the listeners, and the log.
    pub fn emit(&self, kind: ControlEventKind) {
        match &kind {
            ControlEventKind::Fault { changefeed, fault: Fault { node, error, response, count: 1, .. } } => {
                tracing::warn!(changefeed, node = node.map(tracing::field::display), %response, "{error}");
            }
            _ => tracing::info!("{kind}"),
        }
        let event = ControlEvent { time: self.now(), kind };
        if !matches!(event.kind, ControlEventKind::Move(_) | ControlEventKind::Fault { .. }) {
            push_bounded(&mut self.decisions.lock(), Arc::new(event.clone()), HISTORY);
        }
        let _ = self.events.send(event);
    }

    pub fn decisions(&self) -> Vec<Arc<ControlEvent>> {
        self.decisions.lock().iter().cloned().collect()
    }

    /// Adds to a changefeed's history of faults. A run of one response on one node takes one place in it.
    pub fn record(&self, changefeed: &str, node: Option<NodeId>, error: Error, response: Response) {
        let mut faults = self.faults.entry(changefeed.to_owned()).or_default();
        let same = faults.iter().rposition(|it| it.node == node || it.response > response);
        let same = same.filter(|at| (faults[*at].node, faults[*at].response) == (node, response));
        let count = same.and_then(|at| faults.remove(at)).map_or(1, |last| last.count + 1);
        let fault = Fault { time: self.now(), node, error, response, count };
        push_bounded(&mut faults, fault.clone(), FAULTS);
        drop(faults);
        self.tallies.lock().count_response(changefeed, response);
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
        let old = moves.all.insert(status.id, status.clone());
        let is_news = old.as_ref().is_none_or(|old| mark(old) != mark(&status));
        self.tallies.lock().count_move(old.as_ref(), &status);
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

pub(super) fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, most: usize) {
    if queue.len() == most {
        queue.pop_front();
    }
    queue.push_back(item);
}
