//! What a copy of a table is made of: its rows in chunks, and the view that they were read under.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::block::{Block, Packer};
use super::builder::check_rows;
use super::position::{Position, Version, Watermark};
use super::record::{Change, Entry, Op};
use super::row::RowBuf;
use super::table::Table;
use crate::error::Result;

const CHUNK_BYTES: usize = 128 << 10;

/// Exactly which transactions had changed some tables when their rows were read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    /// It shows no transaction above this, and a stream's watermark reaches it even if nothing more is written.
    pub position: Position,
    /// The [ids](Change::transaction_id) of the transactions that it does not show, though they lie at or below that.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hidden: Vec<RangeInclusive<u64>>,
}

impl View {
    /// The view that shows all up to `position`.
    pub fn at(position: Position) -> Self {
        Self { position, hidden: Vec::new() }
    }

    /// Whether the rows have this change in them already.
    pub fn shows(&self, change: Change<'_>) -> bool {
        change.position() <= self.position && !self.hidden.iter().any(|ids| ids.contains(&change.transaction_id()))
    }
}

/// A run of one table's rows. Push rows until it is full, and hand it out.
pub struct Chunk {
    table: Arc<Table>,
    rows: Packer,
    /// Whatever the source needs to go on after its last row. Without that, an interrupted copy starts over.
    pub bookmark: Option<String>,
}

impl Chunk {
    /// One without rows.
    pub fn new(table: Arc<Table>) -> Self {
        Self { table, rows: Packer::default(), bookmark: None }
    }

    /// Adds a row, which must look as it would in the stream.
    #[inline]
    pub fn push(&mut self, row: &RowBuf) -> Result<()> {
        check_rows(Op::Read, &self.table, None, Some(row))?;
        if self.is_empty() {
            self.rows.reserve(CHUNK_BYTES + 2 * row.bytes.len() + 128);
        }
        self.rows.push(Change { table: &self.table, entry: Entry { after: Some(&row.bytes), ..bare(Op::Read) } });
        Ok(())
    }

    /// Whether it should take no more.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.rows.len() >= CHUNK_BYTES
    }

    /// Whether it has no rows.
    pub fn is_empty(&self) -> bool {
        self.rows.len() == 0
    }

    /// The layout of its rows.
    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// Its rows, as [`Read`](Op::Read) changes that have no version yet.
    pub fn into_block(mut self) -> Block {
        self.rows.seal(Watermark::default())
    }
}

fn bare(op: Op) -> Entry<'static> {
    let (key_changed, version, commit_micros, transaction_id, before, after) = Default::default();
    Entry { op, key_changed, version, commit_micros, transaction_id, before, after }
}

impl Block {
    /// The start or the end of a copy, without a version yet. `is_repeat` as in [`Change::replaces_rows`].
    pub(crate) fn marker(op: Op, table: &Arc<Table>, is_repeat: bool) -> Self {
        let mut packer = Packer::default();
        packer.push(Change { table, entry: Entry { transaction_id: is_repeat.into(), ..bare(op) } });
        packer.seal(Watermark::default())
    }

    /// A schema change that is not in the source's log as such.
    pub(crate) fn ddl(table: &Arc<Table>, version: Version, commit_micros: i64, watermark: Watermark) -> Self {
        let mut packer = Packer::default();
        packer.push(Change { table, entry: Entry { version, commit_micros, ..bare(Op::Ddl) } });
        packer.seal(watermark)
    }
}

impl Change<'_> {
    /// Whether it is a [`Reset`](Op::Reset) of a table whose rows the changefeed may have delivered before.
    pub fn replaces_rows(&self) -> bool {
        self.op() == Op::Reset && self.transaction_id() != 0
    }
}

/// Gives the changes in `bytes` the versions from `first` on.
pub(super) fn renumber(mut bytes: &mut [u8], mut version: Version, micros: i64) {
    while let Some(length) = Entry::restamp(bytes, version, micros) {
        bytes = bytes.get_mut(length..).unwrap_or_default();
        version.ordinal = version.ordinal.wrapping_add(1);
    }
}
