//! One change, and its form in a block: a fixed header, the old row, the new row.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::BufMut;

use super::position::{Position, Version};
use super::row::Row;
use super::table::Table;
use super::value::take;

/// What a change does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// A new row. If its key used to be another, `before` names the old one.
    Insert,
    /// A changed row.
    Update,
    /// A removed row.
    Delete,
    /// The table was emptied.
    Truncate,
    /// The table's definition changed, as [`Change::schema_change`] says.
    Ddl,
    /// A copy of the table starts: forget its rows.
    Reset,
    /// A row that a copy found.
    Read,
    /// The copy of the table is complete.
    ReadDone,
}

impl Op {
    const ALL: [Self; 8] =
        [Self::Insert, Self::Update, Self::Delete, Self::Truncate, Self::Ddl, Self::Reset, Self::Read, Self::ReadDone];

    /// Its name in the `json` protocol.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Insert => "insert",
            Self::Update => "update",
            Self::Delete => "delete",
            Self::Truncate => "truncate",
            Self::Ddl => "ddl",
            Self::Reset => "reset",
            Self::Read => "read",
            Self::ReadDone => "read_done",
        }
    }

    /// Whether a sink gets it through a call of its own, and so in a block of its own.
    pub(crate) fn stands_alone(self) -> bool {
        matches!(self, Self::Ddl | Self::Reset | Self::ReadDone)
    }
}

const HAS_BEFORE: u8 = 1;
const HAS_AFTER: u8 = 2;
const KEY_CHANGED: u8 = 4;

/// A change without its table.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub op: Op,
    pub key_changed: bool,
    pub version: Version,
    pub commit_micros: i64,
    pub transaction_id: u64,
    pub before: Option<&'a [u8]>,
    pub after: Option<&'a [u8]>,
}

impl<'a> Entry<'a> {
    #[inline]
    pub fn encode(&self, table: u32, out: &mut Vec<u8>) {
        let flag = |on: bool, bit: u8| if on { bit } else { 0 };
        let flags = flag(self.before.is_some(), HAS_BEFORE)
            | flag(self.after.is_some(), HAS_AFTER)
            | flag(self.key_changed, KEY_CHANGED);
        let (before, after) = (self.before.unwrap_or_default(), self.after.unwrap_or_default());
        let mut header = [0; 50];
        let mut rest = &mut header[..];
        rest.put_u32_le(table);
        rest.put_slice(&[self.op as u8, flags]);
        Self::put_stamp(&mut rest, self.version, self.commit_micros);
        rest.put_u64_le(self.transaction_id);
        rest.put_u32_le(before.len() as u32);
        rest.put_u32_le(after.len() as u32);
        out.extend_from_slice(&header);
        out.extend_from_slice(before);
        out.extend_from_slice(after);
    }

    /// Writes another version and time into the first entry of `bytes`, and gives its length.
    #[inline]
    pub fn restamp(bytes: &mut [u8], version: Version, micros: i64) -> Option<usize> {
        let mut rest = &*bytes;
        Entry::decode(&mut rest)?;
        let length = bytes.len() - rest.len();
        Self::put_stamp(&mut bytes.get_mut(6..)?, version, micros);
        Some(length)
    }

    #[inline]
    fn put_stamp(out: &mut &mut [u8], version: Version, micros: i64) {
        out.put_u64_le(version.position.generation());
        out.put_u64_le(version.position.offset());
        out.put_u32_le(version.ordinal);
        out.put_i64_le(micros);
    }

    /// Takes one entry off the front, with the index of its table.
    #[inline]
    pub fn decode(bytes: &mut &'a [u8]) -> Option<(usize, Self)> {
        let word = |bytes: &mut &[u8]| take(bytes).map(u32::from_le_bytes);
        let long = |bytes: &mut &[u8]| take(bytes).map(u64::from_le_bytes);
        let table = word(bytes)? as usize;
        let [op, flags] = take(bytes)?;
        let version = Version { position: Position::new(long(bytes)?, long(bytes)?), ordinal: word(bytes)? };
        let (commit_micros, transaction_id) = (long(bytes)?.cast_signed(), long(bytes)?);
        let (before, after) = (word(bytes)? as usize, word(bytes)? as usize);
        let (before, after) = (bytes.split_off(..before)?, bytes.split_off(..after)?);
        let entry = Self {
            op: *Op::ALL.get(usize::from(op))?,
            key_changed: flags & KEY_CHANGED != 0,
            version,
            commit_micros,
            transaction_id,
            before: (flags & HAS_BEFORE != 0).then_some(before),
            after: (flags & HAS_AFTER != 0).then_some(after),
        };
        Some((table, entry))
    }
}

/// One change to one table, borrowed from its batch.
#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub(super) table: &'a Arc<Table>,
    pub(super) entry: Entry<'a>,
}

impl<'a> Change<'a> {
    /// The table, as it was when the change was written.
    pub fn table(&self) -> &'a Table {
        self.table
    }

    /// The same, shared: changes under one layout share one allocation, so encoders cache by its address.
    pub(crate) fn layout(&self) -> &'a Arc<Table> {
        self.table
    }

    /// What it does.
    pub fn op(&self) -> Op {
        self.entry.op
    }

    /// Its place in the order of the source's changes. A replayed change has the same one.
    pub fn version(&self) -> Version {
        self.entry.version
    }

    /// The position of its transaction.
    pub fn position(&self) -> Position {
        self.entry.version.position
    }

    /// When its transaction committed, by the source's clock.
    pub fn commit_time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.commit_micros().max(0).cast_unsigned())
    }

    pub(crate) fn commit_micros(&self) -> i64 {
        self.entry.commit_micros
    }

    /// The source's own number for its transaction.
    pub fn transaction_id(&self) -> u64 {
        self.entry.transaction_id
    }

    /// The old row, as far as the source sent it.
    pub fn before(&self) -> Option<Row<'a>> {
        self.entry.before.map(|bytes| Row::new(self.table, bytes))
    }

    /// The new row.
    pub fn after(&self) -> Option<Row<'a>> {
        self.entry.after.map(|bytes| Row::new(self.table, bytes))
    }

    /// The row's key. A table without a key, and a change to a whole table, have none.
    pub fn key(&self) -> Option<Row<'a>> {
        self.after().or_else(|| self.before())?.key()
    }

    /// Whether it is an update that gives the row another key.
    pub(crate) fn changes_key(&self) -> bool {
        self.entry.key_changed
    }

    /// This change as event sinks see it: a key change is a delete, then an insert that names the old key.
    #[inline]
    pub(crate) fn events(self) -> impl Iterator<Item = Self> {
        let Self { table, entry } = self;
        if !entry.key_changed {
            return None.into_iter().chain(Some(self));
        }
        // The builder leaves the ordinal below a key change free for its delete.
        let version = Version { ordinal: entry.version.ordinal.saturating_sub(1), ..entry.version };
        let entry = Entry { key_changed: false, ..entry };
        let delete = Self { table, entry: Entry { op: Op::Delete, version, after: None, ..entry } };
        Some(delete).into_iter().chain(Some(Self { table, entry: Entry { op: Op::Insert, ..entry } }))
    }
}

impl std::fmt::Debug for Change<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} {}: {:?} -> {:?}", self.version(), self.op().as_str(), self.table, self.before(), self.after())
    }
}
