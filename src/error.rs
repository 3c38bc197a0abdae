//! The one error type: a cause, a remedy, and the smallest response that can work.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::change::{Change, ChangeName};

/// The result of any Tidemill operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// How to go on after a table's changes have a gap.
pub(crate) const RELOAD_TABLE: &str = "copy the table again, with `tidemill changefeed resync`, `tidemill run --resync TABLE` \
                                       or Runtime::resync; or exclude the table from the filter and resume";

/// What to do once all tables may have missed changes.
pub(crate) const START_OVER: &str = "copy all tables again, with `tidemill changefeed resync --table '*.*'`, `tidemill run --resync '*.*'` or Runtime::resync";

/// What went wrong and how to fix it. It never holds a secret.
///
/// Errors are plain data, because they travel in control messages and are stored with a failed changefeed.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error(Box<Detail>);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Detail {
    kind: ErrorKind,
    cause: String,
    remedy: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    change: Option<ChangeName>,
}

/// The kind of an [`Error`]. A source or a sink classes its errors by choosing one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A URI, setting, filter or request is wrong.
    Config,
    /// There is no changefeed with that id.
    UnknownChangefeed,
    /// There is a changefeed with that id already.
    DuplicateChangefeed,
    /// Credentials or privileges were refused.
    Denied,
    /// A server is not set up for the job, or a table cannot be captured as it is.
    Prerequisite,
    /// A source or sink cannot be reached, or did not answer in time.
    Unavailable,
    /// This replica stands by, and only the active one can do that.
    Standby,
    /// The source no longer holds changes that are still needed.
    HistoryGone,
    /// Only a copy of a table's rows could make the sink complete.
    NeedsCopy,
    /// A change cannot be decoded, converted or written.
    Data,
    /// The reader of a sink's output has gone, as after `| head`.
    OutputClosed,
    /// The data directory or the stored metadata cannot be used.
    DataDir,
    /// What served the request is gone for good: a dead producer, an actor that restarted, a runtime that has stopped.
    Interrupted,
}

/// How the runtime responds to an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Class {
    /// Try again with backoff, and replay what was not acknowledged.
    Retry,
    /// What failed cannot be used any more: make it anew, then retry.
    Rebuild,
    /// Retrying cannot help: the changefeed fails and its checkpoint stands.
    Halt,
}

impl Error {
    /// An error with its cause, and the remedy as an instruction ("raise max_wal_senders").
    pub fn new(kind: ErrorKind, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self(Box::new(Detail { kind, cause: cause.into(), remedy: remedy.into(), change: None }))
    }

    /// Says that this one change is at fault, so that [`Runtime::skip`](crate::Runtime::skip) can pass it. A copied row
    /// or a schema change cannot be passed, and is not named.
    #[must_use]
    pub fn at(mut self, change: Change<'_>) -> Self {
        self.0.change = ChangeName::of(change);
        self
    }

    pub(crate) fn config(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, cause, remedy)
    }

    pub(crate) fn data(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(ErrorKind::Data, cause, remedy)
    }

    /// One table has missed changes.
    pub(crate) fn needs_copy(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::NeedsCopy, cause, RELOAD_TABLE)
    }

    /// The same error, with what it concerns in front of its cause.
    pub(crate) fn about(mut self, subject: &str) -> Self {
        self.0.cause = format!("{subject}: {}", self.0.cause);
        self
    }

    /// What kind of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What went wrong.
    pub fn cause(&self) -> &str {
        &self.0.cause
    }

    /// What to do about it.
    pub fn remedy(&self) -> &str {
        &self.0.remedy
    }

    /// The one change that is at fault, if that is known.
    pub fn change(&self) -> Option<&ChangeName> {
        self.0.change.as_ref()
    }

    /// The smallest response that can work.
    pub fn class(&self) -> Class {
        match self.kind() {
            ErrorKind::Unavailable | ErrorKind::Standby => Class::Retry,
            ErrorKind::Interrupted => Class::Rebuild,
            ErrorKind::Config
            | ErrorKind::UnknownChangefeed
            | ErrorKind::DuplicateChangefeed
            | ErrorKind::Denied
            | ErrorKind::Prerequisite
            | ErrorKind::HistoryGone
            | ErrorKind::NeedsCopy
            | ErrorKind::Data
            | ErrorKind::OutputClosed
            | ErrorKind::DataDir => Class::Halt,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. Fix: {}", self.cause().trim_end_matches('.'), self.remedy())
    }
}

/// Reads like `Display`, because `fn main() -> Result<()>` prints this form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}
