//! The checks, and what is said when one fails.

use std::fmt;

/// A promise that every run is held to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Check {
    /// No checkpoint, reported or stored, and no release of history passes an unacknowledged change.
    NoLoss,
    /// Once a span is opened, no earlier writer of any of its rows writes again.
    OneWriter,
    /// Each key's changes arrive in order, with no gap, and after a replay in order again.
    Order,
    /// A sink that keeps its progress in its target gets no change twice.
    ExactlyOnce,
    /// What arrives is what the source wrote.
    Content,
    /// Every step of a move ends by its deadline.
    Deadline,
    /// A store keeps to its memory budget and its disk cap.
    BoundedMemory,
    /// A changefeed that is stuck says so.
    HonestStatus,
    /// Once the faults are healed, all arrives and all comes to rest.
    Convergence,
    /// What a scenario's own `check` command demands.
    Expectation,
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NoLoss => "no-loss",
            Self::OneWriter => "one-writer",
            Self::Order => "order",
            Self::ExactlyOnce => "exactly-once",
            Self::Content => "content",
            Self::Deadline => "deadline",
            Self::BoundedMemory => "bounded-memory",
            Self::HonestStatus => "honest-status",
            Self::Convergence => "convergence",
            Self::Expectation => "expectation",
        })
    }
}

/// A broken promise.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// Which one.
    pub check: Check,
    /// What was seen.
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "check {} failed: {}", self.check, self.detail)
    }
}

impl Check {
    pub(super) fn fails(self, detail: String) -> Violation {
        Violation { check: self, detail }
    }

    pub(super) fn demand(self, holds: bool, detail: impl FnOnce() -> String) -> Result<(), Violation> {
        if holds { Ok(()) } else { Err(self.fails(detail())) }
    }
}
