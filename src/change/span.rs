//! Spans, the unit of order and of scheduling, and the nodes and epochs under which they are written.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::position::Version;
use super::table::{TableId, TableName};

/// A span's number within its changefeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SpanId(pub u64);

impl fmt::Display for SpanId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s{}", self.0)
    }
}

/// A group of tables and a range of key hashes, whose changes arrive in commit order from one writer at a time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Span {
    /// Its number.
    pub id: SpanId,
    /// Its tables, named as they were when the changefeed took them on.
    pub tables: Vec<(TableId, TableName)>,
    /// The key hashes that it covers. A sink that keeps progress keys it by table and by this range.
    pub hashes: RangeInclusive<u32>,
}

impl Span {
    /// A span over every row of these tables.
    pub fn whole(id: SpanId, tables: Vec<(TableId, TableName)>) -> Self {
        Self { id, tables, hashes: 0..=u32::MAX }
    }

    /// Says that all of it is held up to `through`.
    pub fn held(&self, through: Version) -> Vec<Held> {
        self.tables.iter().map(|(table, _)| Held { table: *table, hashes: self.hashes.clone(), through }).collect()
    }

    /// False for a part of a split table.
    pub fn is_whole(&self) -> bool {
        self.hashes == (0..=u32::MAX)
    }
}

pub(crate) fn overlaps(a: &RangeInclusive<u32>, b: &RangeInclusive<u32>) -> bool {
    a.start() <= b.end() && b.start() <= a.end()
}

pub(crate) fn covers(outer: &RangeInclusive<u32>, inner: &RangeInclusive<u32>) -> bool {
    outer.start() <= inner.start() && inner.end() <= outer.end()
}

/// A number that rises each time a span gets a new writer, across restarts too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch(pub u64);

/// A node's number; prints as `n1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u32);

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "n{}", self.0)
    }
}

/// How far a target durably holds some of a table's rows: every change to them up to `through`, inclusive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    /// The table.
    pub table: TableId,
    /// The rows' key hashes.
    pub hashes: RangeInclusive<u32>,
    /// The last change.
    pub through: Version,
}
