//! How a source turns transactions into blocks. It numbers the changes, so that every source does it alike.

use std::collections::VecDeque;
use std::sync::Arc;

use super::block::{Block, Packer};
use super::position::{Position, Version, Watermark};
use super::record::{Change, Entry, Op};
use super::row::RowBuf;
use super::table::Table;
use super::value::Cell;
use crate::error::{Error, Result};

/// A block this large ends with the transaction in it.
const BLOCK_BYTES: usize = 128 << 10;
/// A block this large ends even inside a transaction.
const OPEN_BLOCK_BYTES: usize = 512 << 10;
/// Twice what PostgreSQL can send in one message.
const MAX_ROW_BYTES: usize = 2 << 30;

/// What all changes of a transaction share.
#[derive(Clone, Copy, Debug)]
pub struct Transaction {
    /// Its place in the commit order: above every earlier watermark, and the same on every read.
    pub position: Position,
    /// When it committed, in microseconds since 1970.
    pub commit_micros: i64,
    /// The source's own number for it.
    pub id: u64,
}

/// Packs a source's transactions into blocks.
///
/// Call [`begin`](Self::begin), [`push`](Self::push) for each change, then [`commit`](Self::commit). Hand out
/// [`full`](Self::full) blocks as they appear, and [`flush`](Self::flush) before waiting for more input.
pub struct BlockBuilder {
    packer: Packer,
    sealed: VecDeque<Block>,
    watermark: Watermark,
    /// The watermark has moved since the last block was sealed.
    moved: bool,
    open: Option<Open>,
    filled: Vec<u8>,
    /// How many ordinals stay free before each change.
    gap: u32,
}

struct Open {
    transaction: Transaction,
    next_ordinal: u32,
    /// Part of it is in a sealed block, whose readers wait for its end.
    cut: bool,
}

impl BlockBuilder {
    /// A builder for the transactions that follow `after`.
    pub fn new(after: Watermark) -> Self {
        Self {
            packer: Packer::default(),
            sealed: VecDeque::new(),
            watermark: after,
            moved: false,
            open: None,
            filled: Vec::new(),
            gap: 0,
        }
    }

    /// Leaves a version free before each change, for a schema change that the runtime finds from the source's
    /// [editions](crate::Source::editions).
    pub fn spaced(self) -> Self {
        Self { gap: 1, ..self }
    }

    /// The newest watermark.
    pub fn watermark(&self) -> &Watermark {
        &self.watermark
    }

    /// Whether a transaction has begun and not yet committed.
    pub fn in_transaction(&self) -> bool {
        self.open.is_some()
    }

    /// Starts a transaction that has committed at the source.
    pub fn begin(&mut self, transaction: Transaction) -> Result<()> {
        if self.open.is_some() || transaction.position <= self.watermark.position {
            let (position, watermark) = (transaction.position, self.watermark.position);
            return Err(misuse(format!("the transaction at {position} is out of order after {watermark}")));
        }
        self.open = Some(Open { transaction, next_ordinal: 0, cut: false });
        Ok(())
    }

    /// Adds a change. Columns that `after` leaves [`Unchanged`](super::Value::Unchanged) are filled from `before`
    /// where that has them. An update that changes the key must bring the old key in `before`.
    pub fn push(&mut self, op: Op, table: &Arc<Table>, before: Option<&RowBuf>, after: Option<&RowBuf>) -> Result<()> {
        check_rows(op, table, before, after)?;
        if op.stands_alone() && self.packer.len() > 0 || self.packer.len() >= OPEN_BLOCK_BYTES {
            self.seal();
        }
        let Some(open) = &mut self.open else {
            return Err(misuse(format!("a change to {table} came outside a transaction")));
        };
        let mut new = after.map(|row| &row.bytes[..]);
        let mut key_changed = false;
        if let (Some(before), Some(after)) = (before, after) {
            let pairs = || {
                before.as_row(table).cells().zip(after.as_row(table).cells()).map(|(old, new)| (old.1, old.2, new.2))
            };
            key_changed = op == Op::Update
                && pairs().any(|(column, old, new)| column.key && old.was_sent() && new.was_sent() && old != new);
            if after.has_unchanged {
                self.filled.clear();
                for (_, old, new) in pairs() {
                    self.filled.extend_from_slice(if new == Cell::UNCHANGED && old.was_sent() { old.0 } else { new.0 });
                }
                new = Some(&self.filled);
            }
        }
        let Transaction { position, commit_micros, id } = open.transaction;
        // A key change takes two ordinals, because event sinks get it as two changes.
        let ordinal = open.next_ordinal.saturating_add(self.gap + u32::from(key_changed));
        if ordinal >= u32::MAX - 1 {
            let cause = format!("the transaction at {position} has more than {} changes", u32::MAX - 1);
            return Err(Error::data(cause, "start a new changefeed after it"));
        }
        open.next_ordinal = ordinal + 1;
        let (version, before) = (Version { position, ordinal }, before.map(|row| &row.bytes[..]));
        let entry = Entry { op, key_changed, version, commit_micros, transaction_id: id, before, after: new };
        self.packer.push(Change { table, entry });
        if op.stands_alone() {
            self.seal();
        }
        Ok(())
    }

    /// Ends the transaction. `watermark` is where a later read may resume: at the transaction's position, or
    /// anywhere between it and the next.
    pub fn commit(&mut self, watermark: Watermark) -> Result<()> {
        let Some(open) = self.open.take_if(|open| open.transaction.position <= watermark.position) else {
            return Err(misuse(format!("the commit at {} ends no transaction", watermark.position)));
        };
        self.advance(watermark);
        if open.cut || self.packer.len() >= BLOCK_BYTES {
            self.seal();
        }
        Ok(())
    }

    /// Moves the watermark over a stretch of the log that holds nothing to deliver. It does nothing inside a
    /// transaction, and never moves back.
    pub fn advance(&mut self, watermark: Watermark) {
        if self.open.is_none() && watermark.position >= self.watermark.position {
            self.watermark = watermark;
            self.moved = true;
        }
    }

    /// The next block that has filled up.
    pub fn full(&mut self) -> Option<Block> {
        self.sealed.pop_front()
    }

    /// The next block, however small, if a transaction has ended or the watermark has moved since the last one.
    pub fn flush(&mut self) -> Option<Block> {
        if self.sealed.is_empty() && self.moved {
            self.seal();
        }
        self.full()
    }

    fn seal(&mut self) {
        if let Some(open) = &mut self.open {
            open.cut |= open.next_ordinal > 0;
        }
        self.moved = false;
        self.sealed.push_back(self.packer.seal(self.watermark.clone()));
    }
}

#[inline]
pub(super) fn check_rows(op: Op, table: &Table, before: Option<&RowBuf>, after: Option<&RowBuf>) -> Result<()> {
    let fits = match op {
        Op::Insert | Op::Read => before.is_none() && after.is_some(),
        Op::Update => after.is_some(),
        Op::Delete => before.is_some() && after.is_none(),
        Op::Truncate | Op::Ddl | Op::Reset | Op::ReadDone => before.is_none() && after.is_none(),
    };
    if !fits {
        return Err(misuse(format!("a change to {table} has the wrong old and new rows for {:?}", op.as_str())));
    }
    for row in before.into_iter().chain(after) {
        if row.len != table.columns.len() {
            let cause = format!("a row of {table} has {} values for {} columns", row.len, table.columns.len());
            return Err(Error::data(cause, "give one value for each column"));
        }
        if row.bytes.len() >= MAX_ROW_BYTES {
            return Err(Error::data(format!("a row of {table} is larger than 2 GiB"), "exclude the table"));
        }
    }
    Ok(())
}

fn misuse(cause: String) -> Error {
    Error::data(cause, "this is a defect in the source; report it to its authors")
}
