//! A changefeed as the host sees it.

use serde::Serialize;

use crate::change::Position;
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
    /// Halted by an error that retrying cannot mend. The source keeps its history.
    Failed,
    /// At its target position.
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
    /// Why it has failed, or what it is retrying.
    pub error: Option<Error>,
    /// What holds the checkpoint back; none if it has all that the source has sent.
    pub blocked_by: Option<BlockedBy>,
}
