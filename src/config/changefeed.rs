//! A changefeed as the user describes it, and the checked form that the runtime stores.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::settings::Settings;
use super::written::{Written, set};
use super::{Filter, Ordering, Scheduling, SinkOptions, Uri, check_name};
use crate::change::{Position, TableId, TableName};
use crate::error::{Error, Result};

const DEFAULT_MEMORY_QUOTA: usize = 4 << 20;

/// What becomes of the rows that a table already has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Snapshot {
    /// Copy them, then deliver the changes that follow.
    #[default]
    Initial,
    /// Start from now, and deliver only later changes.
    Never,
    /// Copy them, and finish.
    Only,
}

/// What becomes of the rows that a target's table has before it is copied to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ExistingRows {
    /// They are kept, and the table is refused.
    #[default]
    Refuse,
    /// The copy takes their place, in one transaction once it is complete.
    Replace,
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
    existing_rows: ExistingRows,
    catch_up_rate: Option<u64>,
    resync: Vec<String>,
    start: Option<Position>,
    target: Option<Position>,
    ordering: Option<Ordering>,
    memory_quota: Option<usize>,
    settings: String,
    /// The settings are not in the user's own words.
    is_generated: bool,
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
            existing_rows: ExistingRows::default(),
            catch_up_rate: None,
            resync: Vec::new(),
            start: None,
            target: None,
            ordering: None,
            memory_quota: None,
            settings: String::new(),
            is_generated: false,
        }
    }

    /// Another address or other credentials for the same source, in an [update](crate::Runtime::update).
    pub fn source(self, source_uri: impl Into<String>) -> Self {
        Self { source: source_uri.into(), ..self }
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

    /// What becomes of the rows that a target's table has already.
    pub fn on_existing_rows(self, existing_rows: ExistingRows) -> Self {
        Self { existing_rows, ..self }
    }

    /// The most bytes a second that it copies, and that each node reads of the source's history for it. `None` lifts
    /// the limit.
    pub fn catch_up_rate(self, bytes_per_second: impl Into<Option<u64>>) -> Self {
        Self { catch_up_rate: bytes_per_second.into(), ..self }
    }

    /// Has a stored changefeed copy the tables that match these globs again, as
    /// [`Runtime::resync`](crate::Runtime::resync) does. It is not stored.
    pub fn resync(self, rules: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { resync: rules.into_iter().map(Into::into).collect(), ..self }
    }

    /// Starts after this position in the source's retained history. It implies [`Snapshot::Never`].
    /// A changefeed that exists resumes from its checkpoint instead, and refuses any other start than its own.
    pub fn start_position(self, position: Position) -> Self {
        Self { start: Some(position), ..self }
    }

    /// Finishes once everything up to this position is delivered. With `None` it never does.
    pub fn target_position(self, position: impl Into<Option<Position>>) -> Self {
        Self { target: position.into(), ..self }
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
        Self { settings: toml.into(), is_generated: false, ..self }
    }

    /// Changes those of the settings that are given.
    #[cfg(feature = "http")]
    pub(crate) fn patch_settings(self, patch: serde_json::Map<String, serde_json::Value>) -> Self {
        let settings = super::json::patched(self.settings.parse().unwrap_or_default(), patch).to_string();
        Self { settings, is_generated: true, ..self }
    }

    /// Checks a stored changefeed as `edit` changes it.
    pub(crate) fn revise(stored: &Definition, edit: impl FnOnce(Self) -> Self) -> Result<Request> {
        let (source, sink) = (stored.source.to_string(), stored.sink.as_ref().map(Uri::to_string));
        let mut edited = edit(Self {
            sink: sink.clone(),
            snapshot: stored.is_copy_only.then_some(Snapshot::Only).or(stored.spares_rows.then_some(Snapshot::Never)),
            existing_rows: stored.existing_rows,
            catch_up_rate: stored.catch_up_rate,
            target: stored.target,
            settings: stored.settings.toml.clone(),
            is_generated: true,
            ..Self::new(&stored.id, &source)
        });
        if edited.id != stored.id || edited.start.is_some() {
            return Err(Error::config(
                "a changefeed's id and its start cannot be changed",
                "create another changefeed",
            ));
        }
        if edited.snapshot == Some(Snapshot::Only) && !stored.is_copy_only {
            let cause = "the snapshot \"only\" would end a changefeed that carries changes, and give up its history";
            return Err(Error::config(cause, "give it a target position, or remove it"));
        }
        // A secret goes only to where it was given for.
        if edited.source == source {
            edited.source = stored.source.with_secrets();
        }
        if edited.sink == sink {
            edited.sink = stored.sink.as_ref().map(Uri::with_secrets);
            if let Some(settings) = stored.settings.unmask(&edited.settings) {
                (edited.settings, edited.is_generated) = (settings, true);
            }
        }
        // Settings that say nothing of tables must not let all the others in.
        if edited.tables.is_empty() && Settings::parse(&edited.settings, edited.is_generated)?.rules.is_empty() {
            edited.tables = stored.filter.rules();
        }
        edited.check()
    }

    /// Checks all that can be checked without a server.
    pub(crate) fn check(self) -> Result<Request> {
        check_name("changefeed id", &self.id)?;
        let snapshot = match (self.snapshot, self.start) {
            (Some(Snapshot::Initial | Snapshot::Only), Some(_)) => {
                let cause = "a start position rules out a snapshot other than \"never\"";
                return Err(Error::config(cause, "give only one of them"));
            }
            (_, Some(_)) => Snapshot::Never,
            (snapshot, None) => snapshot.unwrap_or_default(),
        };
        let mut settings = Settings::parse(&self.settings, self.is_generated)?;
        let memory_quota = self.memory_quota.or(settings.memory_quota).unwrap_or(DEFAULT_MEMORY_QUOTA);
        if memory_quota == 0 {
            return Err(Error::config("memory-quota is 0", "give a number of bytes, or leave it out"));
        }
        if self.catch_up_rate == Some(0) {
            return Err(Error::config("the catch-up rate is 0", "give a number of bytes a second, or leave it out"));
        }
        let resync =
            (!self.resync.is_empty()).then(|| Filter::new(&self.resync, settings.case_sensitive)).transpose()?;
        let rules = if self.tables.is_empty() { &settings.rules } else { &self.tables };
        let filter = Filter::new(rules, settings.case_sensitive)?;
        let given = [
            ("filter.rules", toml::Value::try_from(filter.rules()).ok().filter(|_| !rules.is_empty())),
            ("sink.ordering", toml::Value::try_from(self.ordering).ok()),
            ("memory-quota", self.memory_quota.map(|bytes| i64::try_from(bytes).unwrap_or(i64::MAX).into())),
        ];
        given.into_iter().for_each(|(key, value)| value.into_iter().for_each(|it| set(&mut settings.table, key, it)));
        settings.warnings.iter().for_each(|warning| tracing::warn!(changefeed = self.id, "{warning}"));
        let uri = |role: &str, text: &str| text.parse().map_err(|error: Error| error.about(role));
        let definition = Definition {
            source: uri("source", &self.source)?,
            sink: self.sink.map(|text| uri("sink", &text)).transpose()?,
            filter,
            target: self.target,
            ordering: self.ordering.or(settings.ordering),
            memory_quota,
            scheduling: settings.scheduling,
            sink_options: settings.sink_options,
            retry_limit: settings.retry_limit,
            max_retained_bytes: settings.max_retained_bytes,
            is_copy_only: snapshot == Snapshot::Only,
            spares_rows: snapshot == Snapshot::Never,
            existing_rows: self.existing_rows,
            catch_up_rate: self.catch_up_rate,
            settings: Written { toml: settings.table.to_string(), warnings: settings.warnings },
            id: self.id,
        };
        Ok(Request { snapshot, start: self.start, resync, ..Request::renewing(&definition, Newcomers::All) })
    }
}

/// Leaves out the URIs, which may hold passwords.
impl std::fmt::Debug for Changefeed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Changefeed").field("id", &self.id).field("tables", &self.tables).finish_non_exhaustive()
    }
}

/// A checked changefeed, with the choices that matter only when it takes tables on.
#[derive(Clone)]
pub(crate) struct Request {
    pub definition: Definition,
    pub snapshot: Snapshot,
    pub start: Option<Position>,
    /// The tables that it has already, and is to copy again.
    pub resync: Option<Filter>,
    pub newcomers: Newcomers,
    /// Tables that the log has from their creation on, which lies beyond the checkpoint.
    pub born: Vec<(TableId, TableName)>,
    pub must_be_new: bool,
    /// If not, a stored changefeed stays paused, failed or finished.
    pub starts: bool,
}

impl Request {
    /// For a changefeed that stays as it is defined.
    pub fn renewing(definition: &Definition, newcomers: Newcomers) -> Self {
        let (definition, snapshot) = (definition.clone(), Snapshot::Initial);
        Self {
            definition,
            snapshot,
            start: None,
            resync: None,
            newcomers,
            born: Vec::new(),
            must_be_new: false,
            starts: true,
        }
    }
}

/// Which tables a stored changefeed takes on, of the further ones that match its filter.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Newcomers {
    All,
    /// Those that the source has no objection to.
    Sound,
    None,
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
    #[serde(default)]
    pub is_copy_only: bool,
    /// An update that adds tables does not copy them, unless it says so.
    #[serde(default)]
    pub spares_rows: bool,
    #[serde(default)]
    pub existing_rows: ExistingRows,
    #[serde(default)]
    pub catch_up_rate: Option<u64>,
    #[serde(default)]
    pub settings: Written,
}
