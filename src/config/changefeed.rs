//! A changefeed as the user describes it, and the checked form that the runtime stores.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::settings::Settings;
use super::{Filter, Ordering, Scheduling, SinkOptions, Uri};
use crate::change::Position;
use crate::error::{Error, Result};

const DEFAULT_MEMORY_QUOTA: usize = 4 << 20;
const MAX_ID_LENGTH: usize = 128;

/// What becomes of the rows that a table already has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Snapshot {
    /// The sink must end up with every row. Tidemill does not copy rows, so a table that has any is refused.
    #[default]
    Initial,
    /// Start from now, and deliver only later changes.
    Never,
    /// Copy the rows and finish. Refused, because Tidemill does not copy rows.
    Only,
}

/// One source, a table filter and one sink. Mistakes are reported when the runtime is given it.
#[derive(Clone)]
#[must_use]
pub struct Changefeed {
    id: String,
    source: String,
    sink: Option<String>,
    tables: Vec<String>,
    snapshot: Option<Snapshot>,
    start: Option<Position>,
    target: Option<Position>,
    ordering: Option<Ordering>,
    memory_quota: Option<usize>,
    settings: String,
}

impl Changefeed {
    /// A changefeed over all user tables of a source. The id is made of letters, digits, `-` and `_`.
    pub fn new(id: impl Into<String>, source_uri: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            source: source_uri.into(),
            sink: None,
            tables: Vec::new(),
            snapshot: None,
            start: None,
            target: None,
            ordering: None,
            memory_quota: None,
            settings: String::new(),
        }
    }

    /// Where the changes go. A changefeed given to `subscribe` has no sink.
    pub fn sink(self, sink_uri: impl Into<String>) -> Self {
        Self { sink: Some(sink_uri.into()), ..self }
    }

    /// `schema.table` globs. `!` excludes, and the last rule that matches a table decides.
    pub fn tables(self, rules: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { tables: rules.into_iter().map(Into::into).collect(), ..self }
    }

    /// What becomes of existing rows, when the changefeed takes a table on.
    pub fn snapshot(self, snapshot: Snapshot) -> Self {
        Self { snapshot: Some(snapshot), ..self }
    }

    /// Starts after this position in the source's retained history. It implies [`Snapshot::Never`].
    /// A changefeed that exists resumes from its checkpoint instead, and refuses any other start than its own.
    pub fn start_position(self, position: Position) -> Self {
        Self { start: Some(position), ..self }
    }

    /// Finishes once everything up to this position is delivered.
    pub fn target_position(self, position: Position) -> Self {
        Self { target: Some(position), ..self }
    }

    /// The order to keep. The default is the sink's.
    pub fn ordering(self, ordering: Ordering) -> Self {
        Self { ordering: Some(ordering), ..self }
    }

    /// The most bytes that its sink may hold unacknowledged, on each node. The default is 4 MiB.
    pub fn memory_quota(self, bytes: usize) -> Self {
        Self { memory_quota: Some(bytes), ..self }
    }

    /// Settings in TOML. What the other methods set takes precedence.
    pub fn settings(self, toml: impl Into<String>) -> Self {
        Self { settings: toml.into(), ..self }
    }

    /// Checks all that can be checked without a server.
    pub(crate) fn check(self) -> Result<Request> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        if !(1..=MAX_ID_LENGTH).contains(&self.id.len()) || !self.id.chars().all(allowed) {
            let remedy = format!("use 1 to {MAX_ID_LENGTH} letters, digits, hyphens and underscores");
            return Err(Error::config(format!("{:?} is not a changefeed id", self.id), remedy));
        }
        let snapshot = match (self.snapshot, self.start) {
            (Some(Snapshot::Only), _) => {
                let cause = "snapshot \"only\" copies existing rows, which Tidemill cannot do";
                return Err(Error::config(cause, "copy them with the database's own tools, such as pg_dump"));
            }
            (Some(Snapshot::Initial), Some(_)) => {
                return Err(Error::config("a start position rules out snapshot \"initial\"", "give only one of them"));
            }
            (_, Some(_)) => Snapshot::Never,
            (snapshot, None) => snapshot.unwrap_or_default(),
        };
        let settings = Settings::parse(&self.settings)?;
        let memory_quota = self.memory_quota.or(settings.memory_quota).unwrap_or(DEFAULT_MEMORY_QUOTA);
        if memory_quota == 0 {
            return Err(Error::config("memory-quota is 0", "give a number of bytes, or leave it out"));
        }
        let rules = if self.tables.is_empty() { &settings.filter.rules } else { &self.tables };
        let uri = |role: &str, text: &str| text.parse().map_err(|error: Error| error.about(role));
        let definition = Definition {
            source: uri("source", &self.source)?,
            sink: self.sink.map(|text| uri("sink", &text)).transpose()?,
            filter: Filter::new(rules, settings.case_sensitive)?,
            target: self.target,
            ordering: self.ordering.or(settings.ordering()),
            memory_quota,
            scheduling: settings.scheduler.check()?,
            sink_options: settings.sink_options.clone(),
            retry_limit: settings.retry_limit()?,
            max_retained_bytes: settings.max_retained_bytes()?,
            id: self.id,
        };
        Ok(Request { definition, snapshot, start: self.start })
    }
}

/// Leaves out the URIs, which may hold passwords.
impl std::fmt::Debug for Changefeed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Changefeed").field("id", &self.id).field("tables", &self.tables).finish_non_exhaustive()
    }
}

/// A checked changefeed, with the choices that matter only when it takes tables on.
pub(crate) struct Request {
    pub definition: Definition,
    pub snapshot: Snapshot,
    pub start: Option<Position>,
}

/// What is stored of a changefeed's description.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Definition {
    pub id: String,
    pub source: Uri,
    /// None where the host subscribes.
    pub sink: Option<Uri>,
    pub filter: Filter,
    pub target: Option<Position>,
    pub ordering: Option<Ordering>,
    pub memory_quota: usize,
    #[serde(default)]
    pub scheduling: Scheduling,
    #[serde(default)]
    pub sink_options: SinkOptions,
    /// None for the default.
    pub retry_limit: Option<Duration>,
    pub max_retained_bytes: Option<u64>,
}
