//! A move: asking for one, steering it, and what the host sees of it.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::NodeId;
use crate::actor::{Mail, Time};
use crate::change::{SpanId, TableId, TableName};
use crate::config::list;

/// A move's number; prints as `m7`. No two in one runtime have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MoveId(pub u64);

impl fmt::Display for MoveId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "m{}", self.0)
    }
}

/// Whoever asks takes the id from [`Env::next_id`](crate::actor::Env::next_id). A repeat of it does nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct MoveRequest {
    pub id: MoveId,
    pub action: Action,
    pub purpose: Purpose,
    /// The destination of each new span, for the first attempt. If it is empty the Scheduler is asked.
    pub to: Vec<NodeId>,
    /// For people.
    pub reason: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Action {
    Relocate {
        span: SpanId,
    },
    /// Cuts a span's range of key hashes into equal parts.
    Split {
        span: SpanId,
        parts: usize,
    },
    /// Makes one span of all the parts of a table.
    Merge {
        table: TableId,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// The host asked. If it named the destination, no other is tried.
    Manual,
    Balance,
    Drain,
    /// The origin's sink fails. It is closed for the hand-over, which so waits for nothing.
    Recover,
    /// A split table has met a change that only one span can deliver, and stands still until it is merged.
    Required,
}

/// The facts about a move, from its Maintainer. They hold all that a restarted Move needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct View {
    /// Orders the views of one move.
    pub number: u64,
    pub step: MoveStep,
    /// When the step began, and when it last came closer to its end.
    pub began: Time,
    pub progressed: Time,
    /// Whether the step's work is done.
    pub ready: bool,
    /// Why the step cannot succeed.
    pub failure: Option<String>,
    /// The nodes whose work the step waits for, or has failed.
    pub awaited: Vec<NodeId>,
    pub to: Vec<NodeId>,
    pub failed: Vec<Attempt>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToMove {
    View(View),
    /// The Scheduler's destinations for this attempt, or why there are none.
    Route {
        attempt: usize,
        nodes: Result<Vec<NodeId>, String>,
    },
}

impl Mail for ToMove {}

/// A Move's decision. It counts only in the attempt and the step in which it was made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Order {
    pub attempt: usize,
    pub step: MoveStep,
    pub command: Command,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Command {
    Prepare(Vec<NodeId>),
    /// Go on to the next step.
    Proceed,
    /// Undo this attempt, for this reason, and wait for the next.
    Abandon(String),
    /// Nothing more will be tried, for this reason.
    GiveUp(String),
}

/// The steps of a move, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum MoveStep {
    /// It waits for a destination.
    Place,
    /// The destination catches up and connects its sink, while the origin goes on delivering.
    Prepare,
    /// The origin stops at the end of a transaction.
    HandOver,
    /// The destination starts from there, under a higher epoch.
    Activate,
    /// The origin lets go.
    Release,
}

impl MoveStep {
    /// All of them.
    pub const ALL: &[Self] = &[Self::Place, Self::Prepare, Self::HandOver, Self::Activate, Self::Release];
}

impl fmt::Display for MoveStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What a move does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MoveKind {
    /// Takes a span to another node.
    Move,
    /// Cuts a span into parts by key hash.
    Split,
    /// Joins the parts of a table.
    Merge,
}

impl fmt::Display for MoveKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A try at a move that failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Attempt {
    /// Its destinations.
    pub to: Vec<NodeId>,
    /// How far it came.
    pub step: MoveStep,
    /// Why it failed.
    pub reason: String,
}

/// How a move ended. In every case each span has exactly one owner.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum MoveOutcome {
    /// The destination delivers. After failed attempts it is another than the first.
    Done,
    /// The origin delivers as before, for this reason.
    RolledBack(String),
    /// It never began, for this reason.
    Refused(String),
    /// It was cancelled, and the origin delivers as before.
    Cancelled,
    /// Its Maintainer restarted. [`Runtime::spans`](crate::Runtime::spans) says which side owns the span.
    Interrupted,
}

impl MoveOutcome {
    /// What [`as_str`](Self::as_str) can give.
    pub const NAMES: &[&str] = &["done", "rolled-back", "refused", "cancelled", "interrupted"];

    /// Its name, without the reason.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::RolledBack(_) => "rolled-back",
            Self::Refused(_) => "refused",
            Self::Cancelled => "cancelled",
            Self::Interrupted => "interrupted",
        }
    }

    /// Why it was rolled back or refused.
    pub fn reason(&self) -> Option<&str> {
        if let Self::RolledBack(reason) | Self::Refused(reason) = self { Some(reason) } else { None }
    }
}

/// A move at one moment. It prints as a sentence.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct MoveStatus {
    /// Its id.
    pub id: MoveId,
    /// Its changefeed.
    pub changefeed: String,
    /// What it does.
    pub kind: MoveKind,
    /// The spans that it starts from.
    pub spans: Vec<SpanId>,
    /// The first few of their tables.
    pub tables: Vec<TableName>,
    /// The node of each of those spans.
    pub from: Vec<NodeId>,
    /// The destinations of the present or last attempt.
    pub to: Vec<NodeId>,
    /// Why it was started.
    pub reason: String,
    /// Its present or last step.
    pub step: MoveStep,
    /// When that step is given up; none once it has ended. Progress while preparing puts it off, up to a limit.
    pub deadline: Option<SystemTime>,
    /// Its failed attempts.
    pub attempts: Vec<Attempt>,
    /// When it began.
    pub began: SystemTime,
    /// How long it took, once it has ended.
    pub took: Option<Duration>,
    /// How long it was between the order to stop and the report that a writer was back, in all attempts.
    pub paused: Duration,
    /// How it ended.
    pub outcome: Option<MoveOutcome>,
}

impl fmt::Display for MoveStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = |nodes: &[NodeId]| list(BTreeSet::from_iter(nodes).into_iter());
        let Self { id, kind, changefeed, step, .. } = self;
        write!(f, "{kind} {id} of {} in {changefeed} from {}", list(self.tables.iter()), nodes(&self.from))?;
        if !self.to.is_empty() {
            write!(f, " to {}", nodes(&self.to))?;
        }
        match &self.outcome {
            None => write!(f, " is in step {step}"),
            Some(MoveOutcome::Done) => write!(f, " is done"),
            Some(outcome) => {
                write!(f, " was {} in step {step}", outcome.as_str().replace('-', " "))?;
                outcome.reason().map_or(Ok(()), |reason| write!(f, ": {reason}"))
            }
        }
    }
}
