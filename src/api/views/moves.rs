//! Spans, moves and scheduling decisions.

use serde::Serialize;
use utoipa::ToSchema;

use super::{millis, name, names, stamp};
use crate::change::TableName;
use crate::control::{ControlEvent, ControlEventKind, SpanStatus};
use crate::protocol::{MoveOutcome, MoveStatus};

const TABLES_SHOWN: usize = 1000;

#[derive(Serialize, ToSchema)]
pub struct Span {
    id: String,
    node_id: String,
    /// As `schema.table`; the first thousand. The route `tables` has them all.
    tables: Vec<String>,
    table_count: usize,
    /// The key hashes that it covers, inclusive.
    first_hash: u32,
    last_hash: u32,
}

impl From<&SpanStatus> for Span {
    fn from(span: &SpanStatus) -> Self {
        Self {
            id: span.id.to_string(),
            node_id: span.node.to_string(),
            tables: names(span.tables.iter().take(TABLES_SHOWN)),
            table_count: span.tables.len(),
            first_hash: *span.hashes.start(),
            last_hash: *span.hashes.end(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Table {
    table: String,
    span_id: String,
    node_id: String,
}

impl Table {
    pub fn new(table: &TableName, span: &SpanStatus) -> Self {
        Self { table: table.to_string(), span_id: span.id.to_string(), node_id: span.node.to_string() }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Move {
    id: String,
    changefeed: String,
    /// `move`, `split` or `merge`.
    kind: String,
    spans: Vec<String>,
    /// The first few.
    tables: Vec<String>,
    from: Vec<String>,
    to: Vec<String>,
    /// Why it was started.
    reason: String,
    /// `place`, `prepare`, `hand-over`, `activate` or `release`.
    step: String,
    /// When that step is given up.
    deadline: Option<String>,
    /// Those that failed.
    attempts: Vec<Attempt>,
    began: String,
    took_ms: Option<u64>,
    /// How long the spans had no writer.
    paused_ms: u64,
    /// `done`, `rolled-back`, `refused`, `cancelled` or `interrupted`; none while it is in flight.
    outcome: Option<&'static str>,
    outcome_reason: Option<String>,
    /// All that in a sentence.
    summary: String,
}

#[derive(Serialize, ToSchema)]
pub struct Attempt {
    to: Vec<String>,
    step: String,
    reason: String,
}

impl From<MoveStatus> for Move {
    fn from(status: MoveStatus) -> Self {
        let summary = status.to_string();
        let attempts = status.attempts.into_iter();
        Self {
            id: status.id.to_string(),
            changefeed: status.changefeed,
            kind: status.kind.to_string(),
            spans: names(status.spans),
            tables: names(status.tables),
            from: names(status.from),
            to: names(status.to),
            reason: status.reason,
            step: status.step.to_string(),
            deadline: status.deadline.map(stamp),
            attempts: attempts
                .map(|it| Attempt { to: names(it.to), step: it.step.to_string(), reason: it.reason })
                .collect(),
            began: stamp(status.began),
            took_ms: status.took.map(millis),
            paused_ms: millis(status.paused),
            outcome: status.outcome.as_ref().map(MoveOutcome::as_str),
            outcome_reason: name(status.outcome.as_ref().and_then(MoveOutcome::reason)),
            summary,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Decision {
    time: String,
    /// `chosen`, `refused`, or `node` for a change to one.
    kind: &'static str,
    changefeed: Option<String>,
    node_id: Option<String>,
    /// How many spans the node was chosen for.
    span_count: usize,
    reason: String,
}

impl From<&ControlEvent> for Decision {
    fn from(event: &ControlEvent) -> Self {
        let (kind, changefeed, node, span_count, reason) = match &event.kind {
            ControlEventKind::Chosen { changefeed, spans, node, reason } => {
                ("chosen", Some(changefeed), Some(*node), spans.len(), reason.clone())
            }
            ControlEventKind::Refused { changefeed, node, reason } => {
                ("refused", Some(changefeed), *node, 0, reason.clone())
            }
            ControlEventKind::Node { node, what } => ("node", None, Some(*node), 0, what.clone()),
            other => ("other", None, None, 0, other.to_string()),
        };
        Self { time: stamp(event.time), kind, changefeed: changefeed.cloned(), node_id: name(node), span_count, reason }
    }
}
