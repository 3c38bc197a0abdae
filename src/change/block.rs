//! Blocks: immutable runs of changes in commit order, with the layouts that they were written under.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::position::{Position, Version, Watermark};
use super::record::{Change, Entry, Op};
use super::schema::SchemaChange;
use super::table::Table;

/// A run of changes in commit order, and the watermark that they bring. Cloning shares the bytes.
///
/// A block may end inside a transaction; its watermark then stays below that transaction.
/// A block with no changes only moves the watermark.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Block {
    outline: Arc<Outline>,
    #[serde(with = "as_base64")]
    bytes: Bytes,
}

mod as_base64 {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bytes::Bytes, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map(Into::into).map_err(de::Error::custom)
    }
}

/// All that is known of a block without its bytes. It stays in memory while they are on disk.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Outline {
    pub tables: Vec<Arc<Table>>,
    /// The versions of the first and the last change.
    pub range: Option<(Version, Version)>,
    pub count: usize,
    pub watermark: Watermark,
    /// Whether it holds just one change, which a sink gets through a call of its own.
    pub alone: bool,
}

impl Outline {
    /// The place in the log up to which a reader of this block has seen everything.
    pub fn end(&self) -> Version {
        self.range.map_or(self.watermark.end(), |(_, last)| last.max(self.watermark.end()))
    }

    /// Whether the last change's transaction goes on in a later block.
    pub fn is_open(&self) -> bool {
        self.end() > self.watermark.end()
    }
}

impl Block {
    /// What a block costs beyond its bytes, so that many small ones count against a budget too.
    const OVERHEAD: usize = 256;

    /// A block that only moves the watermark.
    pub fn empty(watermark: Watermark) -> Self {
        Packer::default().seal(watermark)
    }

    /// Joins an outline with the bytes that it was parted from.
    pub(crate) fn from_parts(outline: Arc<Outline>, bytes: Bytes) -> Self {
        Self { outline, bytes }
    }

    pub(crate) fn outline(&self) -> &Arc<Outline> {
        &self.outline
    }

    pub(crate) fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// What it counts for in budgets and credits.
    pub(crate) fn weight(&self) -> usize {
        self.bytes.len() + Self::OVERHEAD
    }

    /// Every transaction up to here is complete once this block is read.
    pub fn watermark(&self) -> &Watermark {
        &self.outline.watermark
    }

    /// Whether it holds no change.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The changes as the source wrote them: an update that changes the key is one update.
    #[inline]
    pub fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let (table, entry) = Entry::decode(&mut rest)?;
            Some(Change { table: self.outline.tables.get(table)?, entry })
        })
    }

    /// Joins as many blocks from the front as fit in `limit` bytes, and says how many. The first is always taken.
    pub(crate) fn join(blocks: impl Iterator<Item = Self>, limit: usize) -> Option<(Self, usize)> {
        let mut blocks = blocks.peekable();
        let first = blocks.next()?;
        let mut room = if first.outline.alone { 0 } else { limit.saturating_sub(first.weight()) };
        let fits = |block: &Self, room: usize| block.weight() <= room && !block.outline.alone;
        if !blocks.peek().is_some_and(|next| fits(next, room)) {
            return Some((first, 1));
        }
        let (mut packer, mut last, mut count) = (Packer::default(), first, 1);
        loop {
            last.changes().for_each(|change| packer.push(change));
            let Some(next) = blocks.next_if(|next| fits(next, room)) else { break };
            (room, count) = (room - next.weight(), count + 1);
            last = next;
        }
        Some((packer.seal(last.watermark().clone()), count))
    }

    /// The same block without the changes up to `version`.
    pub(crate) fn after(self, version: Version) -> Self {
        if self.outline.range.is_none_or(|(first, _)| first > version) {
            return self;
        }
        self.select(|change| (change.version() > version).then_some(change))
    }

    /// The same block with only what `keep` keeps of each change.
    pub(crate) fn select(&self, keep: impl for<'a> Fn(Change<'a>) -> Option<Change<'a>>) -> Self {
        let mut packer = Packer::default();
        self.changes().filter_map(keep).for_each(|change| packer.push(change));
        packer.seal(self.watermark().clone())
    }

    /// The same changes with the versions from `first` on, as a transaction that ends with them.
    pub(crate) fn numbered(self, first: Version, time_micros: i64) -> Self {
        let Outline { ref tables, count, alone, .. } = *self.outline;
        let mut bytes = bytes::BytesMut::from(self.bytes);
        super::chunk::renumber(&mut bytes, first, time_micros);
        let last = |more: usize| Version { ordinal: first.ordinal.wrapping_add(more as u32), ..first };
        let (range, watermark) = (count.checked_sub(1).map(|more| (first, last(more))), Watermark::at(first.position));
        let outline = Outline { tables: tables.clone(), range, count, watermark, alone };
        Self { outline: Arc::new(outline), bytes: bytes.freeze() }
    }

    /// The changes below `version`, as a block that ends before that one's transaction does.
    pub(crate) fn before(&self, version: Version, time_micros: i64) -> Self {
        let mut packer = Packer::default();
        self.changes().take_while(|change| change.version() < version).for_each(|change| packer.push(change));
        let position = Position::new(version.position.generation(), version.position.offset().saturating_sub(1));
        packer.seal(Watermark { position, time_micros, token: self.watermark().token.clone() })
    }

    /// The layout of its one change, if that says what it does to a schema.
    pub(crate) fn altered(&self) -> Option<(&Arc<Table>, &SchemaChange)> {
        let table = self.outline.tables.first().filter(|_| self.outline.alone)?;
        Some((table, table.change.as_deref()?))
    }

    /// The operation of a block that stands alone.
    pub(crate) fn lone_op(&self) -> Option<Op> {
        self.changes().next().map(|change| change.op()).filter(|_| self.outline.alone)
    }
}

/// Collects changes into one block.
#[derive(Default)]
pub(crate) struct Packer {
    bytes: Vec<u8>,
    tables: Vec<Arc<Table>>,
    /// Each layout's index by its address, once there are too many to scan.
    indexes: HashMap<usize, usize>,
    range: Option<(Version, Version)>,
    count: usize,
    alone: bool,
    /// The old and the new row of a change that loses columns.
    narrowed: [Vec<u8>; 2],
}

impl Packer {
    const SCAN_LIMIT: usize = 16;

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.bytes.reserve(bytes);
    }

    #[inline]
    pub fn push(&mut self, change: Change<'_>) {
        let table = self.index_of(change.table);
        let version = change.version();
        change.entry.encode(table as u32, &mut self.bytes);
        self.range = Some((self.range.map_or(version, |(first, _)| first), version));
        self.count += 1;
        self.alone = change.op().stands_alone();
    }

    /// Adds a change under another layout, which has the columns that are `kept`.
    pub fn push_as(&mut self, change: Change<'_>, table: &Arc<Table>, kept: &[bool]) {
        let mut rows = std::mem::take(&mut self.narrowed);
        for (bytes, row) in rows.iter_mut().zip([change.before(), change.after()]) {
            bytes.clear();
            let cells = row.iter().flat_map(|row| row.cells()).zip(kept).filter(|(_, is_kept)| **is_kept);
            cells.for_each(|((.., cell), _)| bytes.extend_from_slice(cell.0));
        }
        let (before, after) = (change.entry.before.map(|_| &rows[0][..]), change.entry.after.map(|_| &rows[1][..]));
        self.push(Change { table, entry: Entry { before, after, ..change.entry } });
        self.narrowed = rows;
    }

    #[inline]
    fn index_of(&mut self, table: &Arc<Table>) -> usize {
        if let Some(index) = self.tables.iter().take(Self::SCAN_LIMIT).position(|known| Arc::ptr_eq(known, table)) {
            return index;
        }
        let next = self.tables.len();
        let index =
            if next < Self::SCAN_LIMIT { next } else { *self.indexes.entry(Arc::as_ptr(table).addr()).or_insert(next) };
        if index == next {
            self.tables.push(table.clone());
        }
        index
    }

    /// Ends the block, and leaves the packer empty.
    pub fn seal(&mut self, watermark: Watermark) -> Block {
        let Self { bytes, tables, range, count, alone, .. } = std::mem::take(self);
        // Budgets count a block's length, so it must not hold spare capacity.
        let bytes = bytes.into_boxed_slice().into();
        Block { outline: Arc::new(Outline { tables, range, count, watermark, alone }), bytes }
    }
}
