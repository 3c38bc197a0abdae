//! The `memory` source: tables and a commit log inside the process, which the host writes to.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    ChangeStream, CopyRequest, Event, ReadRequest, Source, SourceContext, SourceFactory, TableCopy, TableInfo,
};
use crate::actor::Clock;
use crate::change::{
    Block, BlockBuilder, Chunk, Column, Op, Position, Row, RowBuf, Table, TableId, TableName, Transaction, Value,
    Version, View, Watermark,
};
use crate::error::{Error, ErrorKind, Result};

/// Small transactions are read in runs of up to this size.
const READ_BYTES: usize = 128 << 10;
const CHUNK_ROWS: usize = 64;
/// A stream with nothing to read says so this often.
const HEARTBEAT: Duration = Duration::from_millis(500);

/// A source that the host writes transactions to. Clones share the data.
///
/// Register it as `builder().source("memory", source.clone())` and name it `memory://`. Its log is kept until every
/// changefeed has delivered it, and is gone with the process; a stored changefeed resumes only on the same value.
#[derive(Clone)]
pub struct MemorySource(Arc<Shared>);

struct Shared {
    identity: String,
    clock: Clock,
    state: Mutex<State>,
    /// Not a `watch` channel, which wakes its waiters in a random order.
    committed: Notify,
}

type RowsByKey = BTreeMap<Vec<u8>, RowBuf>;
/// A change that is not committed yet, with its old and its new row.
type Pending = (Op, Arc<Table>, Option<RowBuf>, Option<RowBuf>);

#[derive(Default)]
struct State {
    /// Each table's present layout, and its rows.
    tables: BTreeMap<TableId, (Arc<Table>, RowsByKey)>,
    names: BTreeSet<TableName>,
    /// Each block, after the bytes that were written before it.
    log: VecDeque<(u64, Block)>,
    written: u64,
    read: u64,
    head: Watermark,
    released: Position,
    streams_opened: u64,
}

impl Default for MemorySource {
    fn default() -> Self {
        Self::with(Clock::new(None), fastrand::u64(..))
    }
}

impl MemorySource {
    /// A source with no tables.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn with(clock: Clock, id: u64) -> Self {
        let identity = format!("memory source {id:016x}");
        Self(Arc::new(Shared { identity, clock, state: Mutex::default(), committed: Notify::new() }))
    }

    /// Adds an empty table, which needs a key.
    pub fn create_table(
        &self,
        schema: &str,
        table: &str,
        columns: impl IntoIterator<Item = Column>,
    ) -> Result<Arc<Table>> {
        let mut state = self.0.state.lock();
        let table =
            Arc::new(Table::new(TableId(state.tables.len() as u64 + 1), TableName::new(schema, table), columns));
        if !table.has_key() || !state.names.insert(table.name.clone()) {
            return Err(Error::config(
                format!("{table} has no key, or exists already"),
                "give it a new name and a Column::key",
            ));
        }
        state.tables.insert(table.id, (table.clone(), BTreeMap::new()));
        Ok(table)
    }

    /// Starts a transaction. Nothing of it shows until it commits.
    pub fn transaction(&self) -> MemoryTransaction<'_> {
        MemoryTransaction { source: self, changes: Vec::new(), time: None }
    }

    /// How many streams have been opened on it: more than one means that history was read again.
    pub fn streams_opened(&self) -> u64 {
        self.0.state.lock().streams_opened
    }

    /// How many changes its streams have read, all together.
    pub fn changes_read(&self) -> u64 {
        self.0.state.lock().read
    }

    /// The position up to which its log has been given up.
    pub fn released(&self) -> Position {
        self.0.state.lock().released
    }
}

impl std::fmt::Debug for MemorySource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.identity)
    }
}

/// Changes to a [`MemorySource`] that commit together. A row is one value for each column, in the table's order.
#[must_use = "nothing happens until `commit`"]
pub struct MemoryTransaction<'a> {
    source: &'a MemorySource,
    changes: Vec<Pending>,
    time: Option<SystemTime>,
}

fn row<'v>(values: impl IntoIterator<Item = Value<'v>>) -> Option<RowBuf> {
    Some(values.into_iter().collect())
}

impl MemoryTransaction<'_> {
    /// Adds a row.
    pub fn insert<'v>(self, table: &Arc<Table>, values: impl IntoIterator<Item = Value<'v>>) -> Self {
        self.change(Op::Insert, table, None, row(values))
    }

    /// Replaces a row. Of the old one only the key is needed; its other values may be [`Value::Absent`].
    pub fn update<'v>(
        self,
        table: &Arc<Table>,
        before: impl IntoIterator<Item = Value<'v>>,
        after: impl IntoIterator<Item = Value<'v>>,
    ) -> Self {
        self.change(Op::Update, table, row(before), row(after))
    }

    /// Removes a row. Only its key is needed; its other values may be [`Value::Absent`].
    pub fn delete<'v>(self, table: &Arc<Table>, before: impl IntoIterator<Item = Value<'v>>) -> Self {
        self.change(Op::Delete, table, row(before), None)
    }

    /// Removes all rows.
    pub fn truncate(self, table: &Arc<Table>) -> Self {
        self.change(Op::Truncate, table, None, None)
    }

    /// Adds any change, with the rows that [`BlockBuilder::push`] takes for it.
    pub fn change(mut self, op: Op, table: &Arc<Table>, before: Option<RowBuf>, after: Option<RowBuf>) -> Self {
        self.changes.push((op, table.clone(), before, after));
        self
    }

    /// Gives it this commit time instead of the present one.
    pub fn committed_at(self, time: SystemTime) -> Self {
        Self { time: Some(time), ..self }
    }

    /// Writes all of the changes or, after an error, none. Returns the transaction's position.
    pub fn commit(self) -> Result<Position> {
        let shared = &self.source.0;
        let mut state = shared.state.lock();
        let micros = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).ok();
        let time = self.time.and_then(micros).and_then(|since| i64::try_from(since.as_micros()).ok());
        let (id, time_micros) = (state.head.position.offset() + 1, time.unwrap_or_else(|| shared.clock.unix_micros()));
        let head = Watermark { position: Position::at(id), time_micros, token: None };
        let mut builder = BlockBuilder::new(state.head.clone());
        builder.begin(Transaction { position: head.position, commit_micros: time_micros, id })?;
        for (op, table, before, after) in &self.changes {
            if state.tables.get(&table.id).is_none_or(|(known, _)| known.name != table.name) {
                return Err(Error::config(
                    format!("{table} is not a table of this source"),
                    "use one from create_table",
                ));
            }
            builder.push(*op, table, before.as_ref(), after.as_ref())?;
        }
        builder.commit(head.clone())?;
        while let Some(block) = builder.flush() {
            let before = state.written;
            state.written += block.bytes().len() as u64;
            state.log.push_back((before, block));
        }
        self.changes.into_iter().for_each(|change| state.apply(change));
        state.head = head;
        shared.committed.notify_waiters();
        Ok(state.head.position)
    }
}

impl State {
    fn after(&self, cursor: Version) -> impl Iterator<Item = &(u64, Block)> {
        self.log.range(self.log.partition_point(|(_, block)| block.outline().end() <= cursor)..)
    }

    fn apply(&mut self, (op, table, before, after): Pending) {
        let Some((layout, rows)) = self.tables.get_mut(&table.id) else { return };
        let key = |row: &RowBuf| row.as_row(&table).key().map(|key| key.fingerprint()).unwrap_or_default();
        let old = before.as_ref().or(after.as_ref()).and_then(|row| rows.remove(&key(row)));
        match (op, after) {
            (Op::Truncate, _) => rows.clear(),
            (Op::Ddl, _) if table.columns.is_empty() => {}
            (Op::Ddl, _) => *layout = Arc::new(Table { change: None, ..(*table).clone() }),
            (_, Some(mut new)) => {
                if let Some(old) = old {
                    let values = new
                        .as_row(&table)
                        .iter()
                        .zip(old.as_row(&table).iter().map(|(_, old)| old).chain(std::iter::repeat(Value::Null)));
                    new = values.map(|((_, new), old)| if new == Value::Unchanged { old } else { new }).collect();
                }
                rows.insert(key(&new), new);
            }
            (_, None) => {}
        }
    }
}

impl SourceFactory for MemorySource {
    fn source(&self, context: &SourceContext) -> Result<Arc<dyn Source>> {
        context.uri.allow_params(&[])?;
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Source for MemorySource {
    async fn identify(&self) -> Result<String> {
        Ok(self.0.identity.clone())
    }

    async fn tables(&self) -> Result<Vec<TableInfo>> {
        let info =
            |table: &Table| TableInfo { id: table.id, name: table.name.clone(), obstacle: None, follows: Vec::new() };
        Ok(self.0.state.lock().tables.values().map(|(table, _)| info(table)).collect())
    }

    async fn layout(&self, table: TableId) -> Result<Option<Arc<Table>>> {
        Ok(self.0.state.lock().tables.get(&table).map(|(table, _)| table.clone()))
    }

    async fn head(&self) -> Result<Watermark> {
        Ok(self.0.state.lock().head.clone())
    }

    async fn read(&self, request: ReadRequest) -> Result<Box<dyn ChangeStream>> {
        self.0.state.lock().streams_opened += 1;
        let cursor = request.after.end();
        Ok(Box::new(Stream { source: self.clone(), cursor, watermark: request.after }))
    }

    async fn estimate(&self, table: TableId) -> Result<u64> {
        Ok(self.0.state.lock().tables.get(&table).map_or(0, |(_, rows)| rows.len() as u64))
    }

    async fn copy(&self, request: CopyRequest) -> Result<TableCopy> {
        let (state, mut tables, mut chunks) = (self.0.state.lock(), Vec::new(), Vec::new());
        let after = request.after.as_deref().map(key_of).transpose()?.map_or(Bound::Unbounded, Bound::Excluded);
        for table in &request.tables {
            let foreign = || Error::config("the table is not from this source", "ask for another");
            let (table, rows) = state.tables.get(table).ok_or_else(foreign)?;
            let mut rows = rows.range((after.clone(), Bound::Unbounded)).peekable();
            while rows.peek().is_some() {
                let mut chunk = Chunk::new(table.clone());
                for (key, row) in rows.by_ref().take(CHUNK_ROWS) {
                    chunk.push(row)?;
                    chunk.bookmark = Some(BASE64_STANDARD.encode(key));
                    if chunk.is_full() {
                        break;
                    }
                }
                chunks.push(chunk);
            }
            tables.push(table.clone());
        }
        Ok(TableCopy { view: View::at(state.head.position), tables, chunks: Box::new(chunks.into_iter()) })
    }

    async fn locate(&self, keys: &[Row<'_>], bookmarks: &[&str]) -> Result<Vec<usize>> {
        let bounds = bookmarks.iter().copied().map(key_of).collect::<Result<Vec<_>>>()?;
        let place = |key: Vec<u8>| bounds.iter().position(|bound| key <= *bound).unwrap_or(bounds.len());
        Ok(keys.iter().map(|key| place(key.fingerprint())).collect())
    }

    async fn release(&self, upto: &Watermark) -> Result<()> {
        let mut state = self.0.state.lock();
        state.released = state.released.max(upto.position);
        while state.log.pop_front_if(|(_, block)| block.outline().end() <= upto.end()).is_some() {}
        Ok(())
    }

    async fn bytes_after(&self, positions: &[Position]) -> Result<Vec<u64>> {
        let state = self.0.state.lock();
        let bytes =
            |position: &Position| state.after(Version::end_of(*position)).next().map(|(at, _)| state.written - at);
        Ok(positions.iter().map(|position| bytes(position).unwrap_or(0)).collect())
    }
}

fn key_of(bookmark: &str) -> Result<Vec<u8>> {
    BASE64_STANDARD.decode(bookmark).map_err(|_| Error::needs_copy("the bookmark is not from this source"))
}

struct Stream {
    source: MemorySource,
    cursor: Version,
    watermark: Watermark,
}

impl Stream {
    fn read(&mut self) -> Result<Option<Block>> {
        let mut state = self.source.0.state.lock();
        if self.watermark.position < state.released {
            let cause =
                format!("the log starts after {}, and was asked for after {}", state.released, self.watermark.position);
            return Err(Error::new(ErrorKind::HistoryGone, cause, "start a new changefeed"));
        }
        let blocks = state.after(self.cursor).map(|(_, block)| block.clone());
        let Some((block, _)) = Block::join(blocks, READ_BYTES) else { return Ok(None) };
        state.read += block.outline().count as u64;
        (self.cursor, self.watermark) = (block.outline().end(), block.watermark().clone());
        Ok(Some(block))
    }
}

#[async_trait]
impl ChangeStream for Stream {
    async fn next(&mut self) -> Result<Event> {
        let shared = self.source.0.clone();
        loop {
            let committed = shared.committed.notified();
            if let Some(block) = self.read()? {
                return Ok(Event::Block(block));
            }
            if tokio::time::timeout(HEARTBEAT, committed).await.is_err() {
                let now = Watermark { time_micros: shared.clock.unix_micros(), ..self.watermark.clone() };
                return Ok(Event::Block(Block::empty(now)));
            }
        }
    }
}
