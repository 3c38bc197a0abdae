//! A changefeed's `[scheduler]` settings.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Scheduling {
    /// How long a move's destination may prepare without making progress.
    pub move_deadline: Duration,
    /// How long the origin may take to stop, and the destination to start.
    pub switch_deadline: Duration,
}

impl Default for Scheduling {
    fn default() -> Self {
        Self { move_deadline: Duration::from_secs(10), switch_deadline: Duration::from_secs(2) }
    }
}
