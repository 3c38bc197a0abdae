//! What tells one change from all others, without its values.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Change, Op, TableId, TableName, Version};

/// Names a change in the source's log; prints as `the insert on public.orders with version …`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChangeName {
    /// Its table, by the source's name.
    pub table: TableName,
    table_id: TableId,
    /// What it does, as [`Op::as_str`] says it.
    pub op: String,
    /// Its version.
    pub version: Version,
}

impl ChangeName {
    pub(crate) fn of(change: Change<'_>) -> Option<Self> {
        let table = change.table();
        matches!(change.op(), Op::Insert | Op::Update | Op::Delete | Op::Truncate).then(|| Self {
            table: table.routed_from.as_ref().unwrap_or(&table.name).clone(),
            table_id: table.id,
            op: change.op().as_str().to_owned(),
            version: change.version(),
        })
    }

    /// What is left of a change without this one. An event sink may have named one half of a key change.
    pub(crate) fn leaves<'a>(&self, change: Change<'a>) -> Option<Change<'a>> {
        let is_named = |it: &Change<'_>| {
            it.version() == self.version && it.table().id == self.table_id && it.op().as_str() == self.op
        };
        match change.events().any(|half| is_named(&half)) {
            true => change.events().find(|half| !is_named(half)),
            false => Some(change).filter(|change| !is_named(change)),
        }
    }
}

impl fmt::Display for ChangeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} on {} with version {}", self.op, self.table, self.version)
    }
}
