//! A stored changefeed as it was described, without its secrets.

use std::time::SystemTime;

use super::{Board, Skip};
use crate::change::Position;
use crate::config::ExistingRows;

/// What is stored of a changefeed beside its [`Status`](crate::Status).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Description {
    /// When it was created.
    pub created: Option<SystemTime>,
    /// Where it started, or last started over.
    pub start: Position,
    /// Where it finishes.
    pub target: Option<Position>,
    /// Its settings and table rules in TOML, with secrets masked.
    pub settings: String,
    /// For each key that it was given and that has no effect, why not.
    pub warnings: Vec<String>,
    /// What becomes of the rows that a target's table has already.
    pub existing_rows: ExistingRows,
    /// The most bytes a second for its copies and its catch-up.
    pub catch_up_rate: Option<u64>,
    /// The last thousand changes that were given up, oldest first.
    pub skipped: Vec<Skip>,
}

impl Board {
    pub fn describe(&self, id: &str) -> Option<Description> {
        let record = self.records.get(id)?.clone();
        Some(Description {
            created: record.created,
            start: record.start.position,
            target: record.definition.target,
            settings: record.definition.settings.masked(),
            warnings: record.definition.settings.warnings.clone(),
            existing_rows: record.definition.existing_rows,
            catch_up_rate: record.definition.catch_up_rate,
            skipped: record.skipped.clone(),
        })
    }
}
