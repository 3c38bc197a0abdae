//! A changefeed as the host sees it.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::change::{NodeId, Position};
use crate::error::Error;
use crate::protocol::BlockedBy;

/// From this lag on, a changefeed is not keeping up.
pub(super) const LAGGING: Duration = Duration::from_secs(2);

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

impl State {
    /// All of them.
    pub const ALL: &[Self] = &[Self::Normal, Self::Warning, Self::Stopped, Self::Failed, Self::Finished];
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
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
    /// How many tables it carries.
    pub tables: usize,
    /// The stored checkpoint: all up to here is delivered, and a restart resumes after it.
    pub checkpoint: Position,
    /// The checkpoint that is about to be stored.
    #[serde(skip)]
    pub(super) reached: Position,
    /// All that was committed up to this time, by the source's clock, is delivered.
    pub checkpoint_time: Option<SystemTime>,
    /// How long ago that is; near zero while the source is idle. For a source without a clock, how long it has been blocked.
    pub checkpoint_lag: Duration,
    /// All up to here has been read from the source.
    pub resolved: Position,
    /// How long ago the source committed that.
    pub resolved_lag: Duration,
    /// The changes that the sink has acknowledged since the changefeed was last started. Replays count again.
    pub changes_delivered: u64,
    /// The bytes of the source's log that it keeps from being deleted, if the source can tell.
    pub retained_bytes: Option<u64>,
    /// Why it has failed, what it is retrying, or the schema change that it is paused at.
    pub error: Option<Error>,
    /// What holds the checkpoint back; none if it has all that the source has. Under load there is mostly something, which
    /// matters once it [is lagging](Self::is_lagging).
    pub blocked_by: Option<BlockedBy>,
    /// Since when that stage has held it.
    pub blocked_since: Option<SystemTime>,
    /// How far its tables are copied, until all are.
    pub copy: Option<CopyProgress>,
    /// Once the checkpoint is here, the sink has the tables as the source had them at the checkpoint. It is known when
    /// all copies are made.
    pub consistent_from: Option<Position>,
}

impl Status {
    /// Whether it has work left and does not keep up: it is two seconds behind, still copying, or not running normally.
    pub fn is_lagging(&self) -> bool {
        self.state != State::Finished
            && (self.state != State::Normal || self.copy.is_some() || self.checkpoint_lag >= LAGGING)
    }

    pub(super) fn lag_at(&self, now: SystemTime) -> Duration {
        let since = self.checkpoint_time.or(self.blocked_since).filter(|_| self.state != State::Finished);
        since.and_then(|since| now.duration_since(since).ok()).unwrap_or_default()
    }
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

impl Response {
    /// All of them.
    pub const ALL: &[Self] = &[Self::Retry, Self::Rebuild, Self::Relocate, Self::Restart, Self::Halt];
}

impl fmt::Display for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
