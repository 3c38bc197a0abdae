//! The workload, and the database that it is written to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;

use crate::change::{Column, Table, TableName, Type, Value};
use crate::error::{Error, Result};
use crate::source::{MemorySource, Source};

/// A database for a [`Scenario`](super::Scenario) to write to, and the [`Source`] that reads its log.
#[async_trait(?Send)]
pub trait Database {
    /// Its source. Every call gives the same log.
    fn source(&self) -> Arc<dyn Source>;

    /// Makes an empty table with an integer key, an integer value and a text filler, and gives its full name.
    async fn create_table(&mut self, name: &str) -> Result<TableName>;

    /// Makes these edits in one transaction, with this commit time if it can choose one.
    async fn commit(&mut self, edits: &[Edit], time: SystemTime) -> Result<()>;
}

/// One change for a [`Database`] to make.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Edit {
    /// The name that [`Database::create_table`] was given.
    pub table: Arc<str>,
    /// The row's key before; none for an insert. With neither key, the table is truncated.
    pub old_key: Option<i64>,
    /// The row's key after; none for a delete.
    pub new_key: Option<i64>,
    /// The row's new value.
    pub value: i64,
    /// The row's new filler; none where an update leaves it unchanged.
    pub filler: Option<String>,
}

/// A [`MemorySource`] as a [`Database`].
#[derive(Debug)]
pub struct MemoryDatabase {
    source: MemorySource,
    tables: BTreeMap<String, Arc<Table>>,
}

impl MemoryDatabase {
    /// Its tables will be in the schema `app`.
    pub fn new(source: MemorySource) -> Self {
        Self { source, tables: BTreeMap::new() }
    }
}

#[async_trait(?Send)]
impl Database for MemoryDatabase {
    fn source(&self) -> Arc<dyn Source> {
        Arc::new(self.source.clone())
    }

    async fn create_table(&mut self, name: &str) -> Result<TableName> {
        let columns =
            [Column::key("id", Type::Int64), Column::new("value", Type::Int64), Column::new("filler", Type::Text)];
        let table = self.source.create_table("app", name, columns)?;
        self.tables.insert(name.to_owned(), table.clone());
        Ok(table.name.clone())
    }

    async fn commit(&mut self, edits: &[Edit], time: SystemTime) -> Result<()> {
        let mut transaction = self.source.transaction().committed_at(time);
        for edit in edits {
            let missing = || Error::config(format!("there is no table {}", edit.table), "create it first");
            let table = self.tables.get(&*edit.table).ok_or_else(missing)?;
            let old = |key| [Value::Int(key), Value::Absent, Value::Absent];
            let filler = edit.filler.as_deref().map_or(Value::Unchanged, Value::Text);
            let new = |key| [Value::Int(key), Value::Int(edit.value), filler];
            transaction = match (edit.old_key, edit.new_key) {
                (None, Some(key)) => transaction.insert(table, new(key)),
                (Some(from), Some(to)) => transaction.update(table, old(from), new(to)),
                (Some(key), None) => transaction.delete(table, old(key)),
                (None, None) => transaction.truncate(table),
            };
        }
        transaction.commit().map(drop)
    }
}

/// Which changes a workload makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mix {
    Inserts,
    /// All that a split table can deliver: updates, deletes and key changes too.
    Rows,
    /// Also what needs the whole table: truncates, and key changes that leave a value unchanged.
    All,
    Truncates,
}

/// Few enough keys that most changes meet an earlier one.
const KEYS: i64 = 24;

/// Makes up edits that fit the rows there are.
pub(super) struct Workload {
    random: fastrand::Rng,
    /// The keys below [`KEYS`] that each table has.
    keys: BTreeMap<Arc<str>, BTreeSet<i64>>,
    edits: i64,
}

impl Workload {
    pub fn new(random: fastrand::Rng) -> Self {
        Self { random, keys: BTreeMap::new(), edits: 0 }
    }

    pub fn has_written(&self, table: &str) -> bool {
        self.keys.contains_key(table)
    }

    pub fn edit(&mut self, table: &Arc<str>, mix: Mix, bytes: usize) -> Edit {
        self.edits += 1;
        let (keys, value) = (self.keys.entry(table.clone()).or_default(), self.edits);
        let (key, other, dice) = (self.random.i64(0..KEYS), self.random.i64(0..KEYS), self.random.u8(..100));
        let (old_key, new_key, filled) = match (mix, dice) {
            (Mix::Inserts, _) => (None, Some(KEYS + value), true),
            (Mix::Truncates, _) | (Mix::All, 0) => (None, None, false),
            _ if !keys.contains(&key) => (None, Some(key), true),
            (_, ..40) if !keys.contains(&other) => (Some(key), Some(other), mix != Mix::All || dice > 5),
            (_, ..80) => (Some(key), Some(key), dice % 2 == 0),
            _ => (Some(key), None, false),
        };
        match old_key {
            Some(key) => drop(keys.remove(&key)),
            None if new_key.is_none() => keys.clear(),
            None => {}
        }
        keys.extend(new_key.filter(|key| *key < KEYS));
        let filler = filled.then(|| value.to_string() + &".".repeat(bytes));
        Edit { table: table.clone(), old_key, new_key, value, filler }
    }
}
