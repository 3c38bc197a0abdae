//! Schema changes between the actors: a span's wait at one, and what its Dispatcher asks of the Coordinator.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{RunId, ToDispatcher};
use crate::actor::Address;
use crate::change::{Position, SchemaChange, SchemaChangeKind, SpanId, Table, TableId, TableName, Version};
use crate::config::Filter;

/// A run's tables, and which further ones it cannot go on without.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Roll {
    pub tables: BTreeMap<TableId, TableName>,
    /// Those that it has had from their creation on.
    pub born: BTreeSet<TableId>,
    pub filter: Filter,
    /// New tables that it could not take on.
    pub refused: Vec<TableId>,
}

impl Roll {
    /// The tables that a change to `table` brings into being, and that the changefeed should have.
    pub fn births<'a>(
        &'a self,
        table: &'a Table,
        change: &'a SchemaChange,
    ) -> impl Iterator<Item = (TableId, &'a TableName)> {
        let is_born = |name: &TableName| match change.kind {
            SchemaChangeKind::Create => change.like.as_ref() != Some(name),
            _ => change.origin_of(name).is_some_and(|old| old != name),
        };
        // All with its first change, so that a run gets all of them or none.
        let others = change.tables.iter().map(|(id, name)| (*id, name));
        let is_new = |(id, name): &(TableId, &TableName)| {
            !self.tables.contains_key(id) && !self.refused.contains(id) && self.filter.matches(name)
        };
        [(table.id, &table.name)].into_iter().chain(others).filter(is_new).filter(move |(_, name)| is_born(name))
    }

    /// The tables in whose place a change to a whole schema comes: those that are in it, or else the first of all.
    pub fn bearers(&self, schema: &str) -> Vec<(TableId, TableName)> {
        let all = self.tables.iter().map(|(id, name)| (*id, name.clone()));
        let inside = Vec::from_iter(all.clone().filter(|(_, name)| name.schema == schema));
        if inside.is_empty() && self.filter.may_match(schema) { all.take(1).collect() } else { inside }
    }
}

/// A span stands at a schema change. All before it is acknowledged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub at: Version,
    pub until: Until,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Until {
    /// These tables are delivered as far as just before this version.
    Delivered(Vec<TableId>, Version),
    /// The parts of its table are merged.
    Merged(String),
    /// The span is to be written, and not to be stopped.
    Active,
    Now,
    /// The Coordinator is about to end the run.
    Never,
}

/// The Maintainer's wishes to one node, for as long as any span waits for another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Barriers {
    /// Heartbeats are to say how far these are delivered.
    pub watched: Vec<TableId>,
    /// These waits are over.
    pub released: Vec<(SpanId, Wait)>,
}

/// It is repeated until it is answered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SchemaCall {
    pub run: RunId,
    pub number: u64,
    pub dispatcher: Address<ToDispatcher>,
    pub table: TableId,
    pub question: Question,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Question {
    /// What must come before the first change with this layout? Or without one, now that the span has all up to here?
    /// A part of a split table asks only whether anything must.
    Before { layout: Option<Arc<Table>>, version: Version, is_whole: bool },
    /// The answer to that has been delivered.
    Delivered(Version),
    /// May this change be made? If the user has not said so, the changefeed pauses.
    Approved { version: Version, text: String },
    /// Which of these have a copy that is unfinished, or that may show something from here on?
    Later { tables: Vec<TableId>, position: Position },
    /// Only copies can give these tables the rows that this change has left them.
    Owes { tables: Vec<TableId>, cause: Arc<SchemaChange> },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) enum Ruling {
    #[default]
    Proceed,
    /// The question is to be asked again about changes from this version on.
    Until(Version),
    Deliver(Step),
    Refused,
    Tables(Vec<TableId>),
}

/// A schema change that was found by polling. It is stored before it is delivered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Step {
    pub version: Version,
    pub table: Arc<Table>,
}

/// The version of a schema change that no change to its table has followed up to `position`. It is below a copy's.
pub(crate) fn quiet_version(position: Position) -> Version {
    Version { position, ordinal: super::FIRST_ORDINAL - 2 }
}
