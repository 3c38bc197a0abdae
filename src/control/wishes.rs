//! Moves that the host asks for: checked here, and carried out by the changefeed's Maintainer.

use std::collections::BTreeSet;

use super::SpanStatus;
use super::coordinator::Hub;
use super::transfer::MAX_PARTS;
use crate::change::SpanId;
use crate::config::{list, nearest};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{
    Action, CALL_LIMIT, MoveId, MoveOutcome, MoveRequest, MoveStatus, NodeId, Purpose, TICK, ToMaintainer,
};

pub(crate) enum Subject {
    /// As `schema.table`.
    Table(String),
    Span(SpanId),
}

pub(crate) enum Wish {
    Relocate { node: NodeId, force: bool },
    Split { parts: usize },
    Merge,
}

impl Hub {
    pub async fn start_moves(&self, id: &str, subject: Subject, wish: Wish) -> Result<Vec<MoveId>> {
        let (record, board) = (self.record(id)?, &self.services().board);
        let running = || {
            let run = self.with_active(id, |run| run.ending.is_none().then(|| run.plan.clone())).flatten();
            run.ok_or_else(|| Error::config(format!("changefeed {id} is not running"), "resume it first"))
        };
        let table = match &subject {
            Subject::Table(name) => {
                Some(record.tables.iter().find(|table| table.name.to_string() == *name).ok_or_else(|| {
                    let names: Vec<_> = record.tables.iter().map(|table| table.name.to_string()).collect();
                    let nearest = nearest(name, names.iter().map(String::as_str));
                    let remedy = nearest.map_or_else(
                        || format!("use one of {}", list(names.iter())),
                        |name| format!("did you mean {name}?"),
                    );
                    Error::config(format!("changefeed {id} has no table {name:?}"), remedy)
                })?)
            }
            Subject::Span(_) => None,
        };
        match wish {
            Wish::Relocate { node, force } => self.check_destination(node, force)?,
            Wish::Split { .. } if !running()?.may_split => {
                let cause = format!("changefeed {id} keeps order within each table, so its tables cannot be split");
                return Err(Error::config(cause, "set sink.ordering = \"key\""));
            }
            Wish::Split { parts } if !(2..=MAX_PARTS).contains(&parts) => {
                return Err(Error::config(
                    format!("a span cannot be cut into {parts} parts"),
                    format!("give 2 to {MAX_PARTS}"),
                ));
            }
            Wish::Split { .. } | Wish::Merge => {}
        }

        // A changefeed that has only just started has no spans yet.
        self.poll(|| running().map(|_| board.spans.contains_key(id))).await?;
        let is_meant = |span: &&SpanStatus| match &subject {
            Subject::Table(_) => table.is_some_and(|table| span.tables.contains(&table.name)),
            Subject::Span(id) => span.id == *id,
        };
        let spans: Vec<_> = board
            .spans
            .get(id)
            .iter()
            .flat_map(|spans| spans.values().filter(is_meant))
            .map(|span| (span.id, span.node))
            .collect();
        if spans.is_empty() {
            return Err(Error::config(
                format!("changefeed {id} has no such span with an owner"),
                "list its spans, and try again",
            ));
        }
        let actions: Vec<_> = match wish {
            Wish::Relocate { node, .. } => spans
                .iter()
                .filter(|(_, owner)| *owner != node)
                .map(|&(span, _)| (Action::Relocate { span }, vec![node]))
                .collect(),
            Wish::Split { parts } => {
                spans.iter().map(|&(span, _)| (Action::Split { span, parts }, Vec::new())).collect()
            }
            Wish::Merge => table
                .filter(|_| spans.len() > 1)
                .map(|table| (Action::Merge { table: table.id }, Vec::new()))
                .into_iter()
                .collect(),
        };
        let reason = if matches!(wish, Wish::Relocate { force: true, .. }) {
            "the host forced it"
        } else {
            "the host asked for it"
        };
        let request = |(action, to)| MoveRequest {
            id: MoveId(self.env.next_id()),
            action,
            purpose: Purpose::Manual,
            to,
            reason: reason.to_owned(),
        };
        let requests: Vec<_> = actions.into_iter().map(request).collect();

        let mut unsent: BTreeSet<_> = requests.iter().map(|request| request.id).collect();
        let send = || {
            unsent.retain(|id| board.find_move(*id).is_none());
            for request in requests.iter().filter(|request| unsent.contains(&request.id)) {
                self.send(&running()?.run.maintainer(), ToMaintainer::Move(request.clone()));
            }
            Ok(unsent.is_empty())
        };
        self.poll(send).await?;
        let refusals = requests.iter().map(|request| match board.find_move(request.id)?.outcome? {
            MoveOutcome::Refused(reason) => Some(reason),
            _ => None,
        });
        match refusals.collect::<Option<Vec<_>>>().and_then(|reasons| reasons.into_iter().next()) {
            Some(reason) => Err(Error::new(
                ErrorKind::Unavailable,
                format!("the move was refused: {reason}"),
                "change what it names, or wait until that has passed",
            )),
            None => Ok(requests.iter().map(|request| request.id).collect()),
        }
    }

    fn check_destination(&self, node: NodeId, force: bool) -> Result<()> {
        if self.authority.members.lock().get(node)?.draining {
            return Err(Error::config(format!("{node} is draining"), "choose another node, or undrain it"));
        }
        let objection = self
            .services()
            .board
            .nodes
            .get(&node)
            .filter(|status| !force && !status.draining)
            .and_then(|status| status.objection.clone());
        objection.map_or(Ok(()), |objection| {
            Err(Error::new(ErrorKind::Unavailable, objection, "choose another node, wait, or force the move"))
        })
    }

    pub async fn await_move(&self, id: MoveId, cancel: bool) -> Result<MoveStatus> {
        let find = || {
            let unknown = || Error::config(format!("there is no move {id}"), "use an id from the list of moves");
            self.services().board.find_move(id).ok_or_else(unknown)
        };
        loop {
            let (moved, status) = (self.services().board.moved.notified(), find()?);
            if status.outcome.is_some() {
                return Ok(status);
            }
            if cancel && let Some(maintainer) = self.with_run(&status.changefeed, |run| run.plan.run.maintainer()) {
                self.send(&maintainer, ToMaintainer::Cancel(id));
            }
            let _ = tokio::time::timeout(TICK, moved).await;
        }
    }

    /// Calls `step` until it gives true: each tick, and whenever a move changes.
    async fn poll(&self, mut step: impl FnMut() -> Result<bool>) -> Result<()> {
        let deadline = self.env.clock().now() + CALL_LIMIT;
        loop {
            let moved = self.services().board.moved.notified();
            if step()? {
                return Ok(());
            }
            if self.env.clock().now() >= deadline {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    "the changefeed's maintainer does not answer",
                    "look at its status",
                ));
            }
            let _ = tokio::time::timeout(TICK, moved).await;
        }
    }
}
