//! What the Coordinator stores. These records are a released format: add only fields that have a default.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::Skip;
use crate::change::{Edition, Position, SchemaChange, TableId, TableName, Version, Watermark};
use crate::config::{Definition, Uri};
use crate::error::{Error, ErrorKind};
use crate::protocol::{CopyOrder, CopyStage, CopyState, SourceId, Step};

/// A log that changefeeds read. It is stored before anything is made on the source, and deleted only after all of
/// that is removed, so a crash leaves nothing there unaccounted for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SourceRecord {
    pub id: SourceId,
    pub identity: Arc<str>,
    pub uri: Uri,
    pub captures: BTreeMap<TableId, CaptureRecord>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct CaptureRecord {
    pub since: Position,
    pub stamp: String,
    pub broken: Option<Error>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ChangefeedRecord {
    /// Never used again in this data directory, even after a removal.
    pub incarnation: u64,
    pub definition: Definition,
    pub source: SourceId,
    pub tables: Vec<TableRecord>,
    /// The checkpoint until a later one is stored.
    pub start: Watermark,
    pub intent: Intent,
    /// For each table, the last schema change that the user has resumed after.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub approved: BTreeMap<TableId, Version>,
    #[serde(default)]
    pub created: Option<SystemTime>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Skip>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct TableRecord {
    pub id: TableId,
    pub name: TableName,
    /// The capture that the changefeed relies on. A later capture of the table does not make up for a break in it.
    pub since: Position,
    /// The lowest of the tables that cascades tie it to. They share a span.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<TableId>,
    /// Its target can take only one writer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_indivisible: bool,
    /// It was taken on just before the log has it made.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_born: bool,
    /// Its newest copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy: Option<CopyOrder>,
    /// Where it was taken on without a copy, from a source that has editions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Baseline>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Baseline {
    /// From the same count as the orders of copies.
    pub number: u64,
    pub edition: Arc<Edition>,
    /// Changes up to here may be older than it.
    pub read_by: Position,
}

/// What the sink has of a table's schema. It counts only while its number is that of the table's order or baseline.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SchemaRecord {
    pub incarnation: u64,
    pub table: TableId,
    pub number: u64,
    /// The table as the sink has it once `pending` is delivered. None if it is dropped, or is not polled for.
    pub known: Option<Arc<Edition>>,
    /// Changes below this may have had earlier editions.
    pub since: Version,
    pub pending: Option<Step>,
    pub is_dropped: bool,
    pub debt: Option<Debt>,
}

/// A copy that a schema change has called for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Debt {
    /// It is not ordered before the checkpoint is here, so that a consumer gets the changes that were made before it.
    pub after: Position,
    pub cause: Arc<SchemaChange>,
}

/// A schema change that is left to the user.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Awaited {
    pub table: TableId,
    pub version: Version,
    pub notice: Error,
}

/// How far a table's copy has come. It counts only while its number is that of the table's order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct CopyRecord {
    pub incarnation: u64,
    pub table: TableId,
    pub number: u64,
    pub from: Position,
    pub state: CopyState,
}

/// Whether a changefeed should run, and why not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Intent {
    Run,
    Paused,
    /// Paused at a schema change.
    Awaiting(Awaited),
    Failed(Error),
    Finished,
    /// It has failed for good, and holds no history.
    Forfeited(Error),
}

impl Intent {
    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Failed(error) | Self::Forfeited(error) => Some(error),
            Self::Run | Self::Paused | Self::Awaiting(_) | Self::Finished => None,
        }
    }

    /// Why it has stopped, unless it was asked to or has finished.
    pub fn notice(&self) -> Option<&Error> {
        if let Self::Awaiting(awaited) = self { Some(&awaited.notice) } else { self.error() }
    }
}

impl ChangefeedRecord {
    pub fn holds_history(&self) -> bool {
        !matches!(self.intent, Intent::Forfeited(_)) && !self.is_spent()
    }

    /// It was only to copy, and has.
    pub fn is_spent(&self) -> bool {
        self.definition.is_copy_only && self.intent == Intent::Finished
    }

    /// Fails if it can never run again.
    pub fn check_history(&self) -> Result<(), Error> {
        if self.is_spent() {
            let cause = format!("changefeed {} was only to copy, and has finished", self.definition.id);
            return Err(Error::config(cause, "resync all its tables, or use a new changefeed id"));
        }
        self.intent.error().filter(|_| !self.holds_history()).cloned().map_or(Ok(()), Err)
    }
}

/// The checkpoints of one source's changefeeds, by incarnation. They are a record of their own, because they
/// change every second.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Checkpoints {
    pub source: SourceId,
    pub changefeeds: BTreeMap<u64, Watermark>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Record {
    /// The last number given out, for incarnations, sources, runs and ranges of epochs.
    Counter(u64),
    /// The highest node number of the last process.
    Nodes(u32),
    Source(Arc<SourceRecord>),
    Changefeed(Arc<ChangefeedRecord>),
    Checkpoints(Arc<Checkpoints>),
    Copy(Arc<CopyRecord>),
    Schema(Arc<SchemaRecord>),
}

impl Record {
    pub fn key(&self) -> String {
        match self {
            Self::Counter(_) => "counter".to_owned(),
            Self::Nodes(_) => "nodes".to_owned(),
            Self::Source(source) => format!("source-{}", source.id.0),
            Self::Changefeed(changefeed) => format!("changefeed-{}", changefeed.incarnation),
            Self::Checkpoints(checkpoints) => format!("checkpoints-{}", checkpoints.source.0),
            Self::Copy(copy) => format!("copy-{}-{}", copy.incarnation, copy.table.0),
            Self::Schema(schema) => format!("schema-{}-{}", schema.incarnation, schema.table.0),
        }
    }
}

/// All records that are durably stored.
#[derive(Default)]
pub(super) struct Catalog {
    pub counter: u64,
    pub nodes: u32,
    pub sources: BTreeMap<SourceId, Arc<SourceRecord>>,
    pub changefeeds: BTreeMap<String, Arc<ChangefeedRecord>>,
    pub checkpoints: BTreeMap<SourceId, Arc<Checkpoints>>,
    pub copies: BTreeMap<(u64, TableId), Arc<CopyRecord>>,
    pub schemas: BTreeMap<(u64, TableId), Arc<SchemaRecord>>,
}

impl Catalog {
    pub fn insert(&mut self, record: Record) {
        match record {
            Record::Counter(counter) => self.counter = counter,
            Record::Nodes(nodes) => self.nodes = nodes,
            Record::Source(source) => drop(self.sources.insert(source.id, source)),
            Record::Changefeed(changefeed) => {
                drop(self.changefeeds.insert(changefeed.definition.id.clone(), changefeed))
            }
            Record::Checkpoints(checkpoints) => drop(self.checkpoints.insert(checkpoints.source, checkpoints)),
            Record::Copy(copy) => drop(self.copies.insert((copy.incarnation, copy.table), copy)),
            Record::Schema(schema) => drop(self.schemas.insert((schema.incarnation, schema.table), schema)),
        }
    }

    pub fn remove(&mut self, record: &Record) {
        match record {
            Record::Counter(_) | Record::Nodes(_) => {}
            Record::Source(source) => drop(self.sources.remove(&source.id)),
            Record::Changefeed(changefeed) => drop(self.changefeeds.remove(&changefeed.definition.id)),
            Record::Checkpoints(checkpoints) => drop(self.checkpoints.remove(&checkpoints.source)),
            Record::Copy(copy) => drop(self.copies.remove(&(copy.incarnation, copy.table))),
            Record::Schema(schema) => drop(self.schemas.remove(&(schema.incarnation, schema.table))),
        }
    }

    pub fn changefeed(&self, id: &str) -> Result<Arc<ChangefeedRecord>, Error> {
        self.changefeeds.get(id).cloned().ok_or_else(|| {
            let remedy = match self.changefeeds.len() {
                0 => "create it first".to_owned(),
                _ => format!("use one of {}", crate::config::list(self.changefeeds.keys())),
            };
            Error::new(ErrorKind::UnknownChangefeed, format!("there is no changefeed {id:?}"), remedy)
        })
    }

    pub fn changefeeds_on(&self, source: SourceId) -> impl Iterator<Item = &Arc<ChangefeedRecord>> {
        self.changefeeds.values().filter(move |changefeed| changefeed.source == source)
    }

    pub fn checkpoint(&self, changefeed: &ChangefeedRecord) -> Watermark {
        let stored =
            self.checkpoints.get(&changefeed.source).and_then(|all| all.changefeeds.get(&changefeed.incarnation));
        stored.filter(|stored| stored.position >= changefeed.start.position).unwrap_or(&changefeed.start).clone()
    }

    pub fn copy_state(&self, incarnation: u64, table: TableId, order: &CopyOrder) -> CopyState {
        let stored = self.copies.get(&(incarnation, table)).filter(|copy| copy.number == order.number);
        stored.map_or_else(|| CopyState::due(order), |copy| copy.state.clone())
    }

    pub fn schema(&self, incarnation: u64, table: &TableRecord) -> SchemaRecord {
        let (key, baseline) = ((incarnation, table.id), table.baseline.as_ref().filter(|_| table.copy.is_none()));
        let number = table.copy.as_ref().map(|order| order.number).or(baseline.map(|it| it.number)).unwrap_or(0);
        if let Some(stored) = self.schemas.get(&key).filter(|stored| stored.number == number) {
            return SchemaRecord::clone(stored);
        }
        let copy = self.copies.get(&key).filter(|copy| copy.number == number && copy.state.stage >= CopyStage::Read);
        let known =
            copy.and_then(|copy| copy.state.layout.as_ref()?.edition.clone()).or(baseline.map(|it| it.edition.clone()));
        let since = baseline.map(|it| Version::end_of(it.read_by)).unwrap_or_default();
        SchemaRecord {
            incarnation,
            table: table.id,
            number,
            known,
            since,
            pending: None,
            is_dropped: false,
            debt: None,
        }
    }

    /// The source must keep its history above this.
    pub fn hold(&self, source: SourceId) -> Option<Watermark> {
        self.changefeeds_on(source)
            .filter(|changefeed| changefeed.holds_history())
            .map(|changefeed| self.checkpoint(changefeed))
            .min_by_key(|checkpoint| checkpoint.position)
    }
}
