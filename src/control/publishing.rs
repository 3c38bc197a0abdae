//! A changefeed's status: what the Coordinator publishes at each change, and what is added when somebody asks.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use super::Board;
use super::catalog::{ChangefeedRecord, Intent};
use super::coordinator::Hub;
use super::status::{LAGGING, State, Status};
use crate::change::Position;
use crate::error::ErrorKind;
use crate::protocol::{BlockedBy, Stage};

/// A place in the log with the source's clock there. Of two, the greater is further on.
type Place = (Position, Option<SystemTime>);

impl Hub {
    /// Puts a changefeed's present state on the board.
    pub(super) fn publish(&self, id: &str) {
        self.notify();
        let board = &self.services().board;
        let Ok(record) = self.record(id) else { return board.erase(id) };
        let (before, now) = (board.changefeeds.get(id).map(|status| status.clone()), board.now());
        let mut status = self.status_of(&record, before.as_ref());
        let stage = status.blocked_by.as_ref().map(|it| it.stage);
        // A changefeed that keeps up is always waiting for something, and never for long.
        let has_stood = |before: &Status| before.reached == status.reached || before.is_lagging();
        let before = before.map(|before| before.seen_at(now)).filter(has_stood);
        let before = before.filter(|before| before.blocked_by.as_ref().map(|it| it.stage) == stage);
        status.blocked_since = stage.map(|_| before.and_then(|it| it.blocked_since).unwrap_or(now));
        board.records.insert(id.to_owned(), record);
        board.changefeeds.insert(id.to_owned(), status);
    }

    fn status_of(&self, record: &ChangefeedRecord, before: Option<&Status>) -> Status {
        let (id, stored) = (&record.definition.id, self.ledger().catalog().checkpoint(record));
        let source = self.sources.borrow().get(&record.source).cloned();
        let mut reached: Place = (stored.position, stored.time());
        reached = reached
            .max(before.map(|it| (it.reached, it.checkpoint_time)).filter(|it| it.0 == reached.0).unwrap_or_default());
        let mut status = Status {
            id: id.clone(),
            state: State::Stopped,
            source_uri: record.definition.source.to_string(),
            sink_uri: record.definition.sink.as_ref().map(ToString::to_string),
            tables: record.tables.len(),
            checkpoint: stored.position,
            reached: stored.position,
            checkpoint_time: None,
            checkpoint_lag: Duration::ZERO,
            resolved: stored.position,
            resolved_lag: Duration::ZERO,
            changes_delivered: before.map_or(0, |status| status.changes_delivered),
            retained_bytes: match record.holds_history() {
                true => source.as_ref().and_then(|it| it.retained.borrow().get(&record.incarnation).copied()),
                false => Some(0),
            },
            error: record.intent.notice().cloned(),
            blocked_by: Some(BlockedBy::at(Stage::Stopped)),
            blocked_since: None,
            copy: None,
            consistent_from: None,
        };
        self.show_copies(record, &mut status);
        match (self.runs.borrow().get(id).filter(|run| run.parked.is_none()), &record.intent) {
            (Some(run), _) => {
                let (source_fault, delivered) = (source.and_then(|it| it.fault()), &run.report.checkpoint);
                // It is stored within moments, unless that is what fails.
                if source_fault.is_none() {
                    reached = reached.max((delivered.position, delivered.time()));
                }
                let copying = run.copies.blocker(record, &self.services().board.spans_of(id));
                let unstored = source_fault.as_ref().map(|_| BlockedBy::at(Stage::Source));
                status.blocked_by = unstored.or(copying).or(run.report.blocked_by.clone());
                status.error = run.fault().or(source_fault);
                status.state = if status.error.is_some() { State::Warning } else { State::Normal };
                status.changes_delivered = run.delivered();
            }
            (None, Intent::Failed(error) | Intent::Forfeited(error)) => {
                status.state = State::Failed;
                if error.kind() == ErrorKind::HistoryGone {
                    status.blocked_by = Some(BlockedBy::at(Stage::Source));
                } else if let Some(change) = error.change() {
                    status.blocked_by =
                        Some(BlockedBy { tables: vec![change.table.clone()], ..BlockedBy::at(Stage::Sink) });
                }
            }
            (None, Intent::Finished) => (status.state, status.blocked_by) = (State::Finished, None),
            (None, Intent::Run | Intent::Paused | Intent::Awaiting(_)) => {}
        }
        (status.reached, status.checkpoint_time) = reached;
        status
    }
}

impl Status {
    fn seen_at(mut self, now: SystemTime) -> Self {
        self.checkpoint_lag = self.lag_at(now);
        // It has all that it was sent, so it is the source that says nothing.
        if self.blocked_by.is_none() && self.checkpoint_lag >= LAGGING {
            (self.blocked_by, self.blocked_since) = (Some(BlockedBy::at(Stage::Source)), self.checkpoint_time);
        }
        self
    }
}

impl Board {
    /// The status of one changefeed or of all, as of now and in the order of their ids.
    pub fn statuses(&self, only: Option<&str>) -> Vec<Status> {
        let mut all: Vec<_> = match only {
            Some(id) => self.changefeeds.get(id).map(|status| status.clone()).into_iter().collect(),
            None => self.changefeeds.iter().map(|status| status.clone()).collect(),
        };
        all.sort_by(|a, b| a.id.cmp(&b.id));
        let (mut resolved, now) = (HashMap::<String, Place>::new(), self.now());
        for node in &self.nodes {
            for it in node.subscriptions.iter().filter(|it| only.is_none_or(|id| id == it.changefeed)) {
                let Some(place) = it.resolved.map(|position| (position, it.resolved_time)) else { continue };
                resolved.entry(it.changefeed.clone()).and_modify(|low| *low = place.min(*low)).or_insert(place);
            }
        }
        let complete = |status: Status| {
            let ((position, time), status) =
                (resolved.get(&status.id).copied().unwrap_or_default(), status.seen_at(now));
            let lag = time.map_or(Duration::MAX, |time| now.duration_since(time).unwrap_or_default());
            Status { resolved: position.max(status.reached), resolved_lag: lag.min(status.checkpoint_lag), ..status }
        };
        all.into_iter().map(complete).collect()
    }

    /// Whether the actors themselves know of something that holds the changefeed.
    #[cfg(feature = "testkit")]
    pub fn has_blocker(&self, id: &str) -> bool {
        self.changefeeds.get(id).is_some_and(|status| status.blocked_by.is_some())
    }
}
