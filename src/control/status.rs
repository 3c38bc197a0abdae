//! A changefeed as the host sees it.

use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::change::{NodeId, Position};
use crate::error::Error;
use crate::protocol::BlockedBy;

/// How a changefeed is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// Running.
    Normal,
    /// Running, and retrying after an error.
    Warning,
    /// Paused, or waiting for its subscriber. The source keeps its history.
    Stopped,
    /// Halted by an error that retrying cannot mend. The source keeps its history, up to `source.max-retained-bytes`.
    Failed,
    /// At its target position, or at the end of the copy that was all that it was to do.
    Finished,
}

/// A changefeed at one moment.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Its id.
    pub id: String,
    /// How it is doing.
    pub state: State,
    /// Its source, with secrets masked.
    pub source_uri: String,
    /// Its sink, with secrets masked; none where the host subscribes.
    pub sink_uri: Option<String>,
    /// The stored checkpoint: all up to here is delivered, and a restart resumes after it.
    pub checkpoint: Position,
    /// The changes that the sink has acknowledged since the changefeed was last started. Replays count again.
    pub changes_delivered: u64,
    /// The bytes of the source's log that it keeps from being deleted, if the source can tell.
    pub retained_bytes: Option<u64>,
    /// Why it has failed, what it is retrying, or the schema change that it is paused at.
    pub error: Option<Error>,
    /// What holds the checkpoint back; none if it has all that the source has sent.
    pub blocked_by: Option<BlockedBy>,
    /// How far its tables are copied, until all are.
    pub copy: Option<CopyProgress>,
    /// Once the checkpoint is here, the sink has the tables as the source had them at the checkpoint. It is known when
    /// all copies are made.
    pub consistent_from: Option<Position>,
}

/// The copies that a changefeed is making.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CopyProgress {
    /// How many tables they are of.
    pub tables: usize,
    /// How many of those are done.
    pub tables_done: usize,
    /// The rows that have been read.
    pub rows: u64,
    /// About how many there are in all.
    pub estimated_rows: u64,
    /// The average since the changefeed was last started.
    pub rows_per_second: u64,
    /// At that rate.
    pub time_left: Option<Duration>,
}

/// A fault of a changefeed, and what was done about it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Fault {
    /// When it was last responded to.
    pub time: SystemTime,
    /// The node, if it was one in particular.
    pub node: Option<NodeId>,
    /// The last error.
    pub error: Error,
    /// What was done.
    pub response: Response,
    /// How many times in a row.
    pub count: u64,
}

/// The rungs of the recovery ladder, from the smallest scope to the largest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Response {
    /// The same sink or source is tried again.
    Retry,
    /// One node's sink is made anew.
    Rebuild,
    /// One node's spans go to others.
    Relocate,
    /// All sinks are closed, and made anew after a backoff.
    Restart,
    /// The changefeed fails.
    Halt,
}
