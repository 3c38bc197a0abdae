//! Where changes come from: the [`Source`] trait, and the built-in sources that implement it.

mod memory;
#[cfg(feature = "mysql")]
pub mod mysql;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod readers;
mod registry;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod scan;

use std::ops::RangeInclusive;
use std::sync::Arc;

use async_trait::async_trait;
pub use memory::{MemorySource, MemoryTransaction};
pub(crate) use registry::Sources;
#[cfg(any(feature = "postgres", feature = "mysql"))]
pub(crate) use scan::{Keys, Readable};
use serde::{Deserialize, Serialize};

use crate::advice::Advice;
use crate::change::{Block, Chunk, Edition, Imprint, Position, Row, Table, TableId, TableName, View, Watermark};
use crate::config::Uri;
use crate::error::{Error, Result};

/// A database's commit log. One value serves all changefeeds on that log.
///
/// The runtime calls it from its own threads, each inside a Tokio runtime, and may drop any call at its
/// deadline. An [`Unavailable`](crate::ErrorKind::Unavailable) error is retried, so a source reconnects by itself
/// on the next call. `capture`, `audit`, `release` and `remove` never overlap one another.
#[async_trait]
pub trait Source: Send + Sync + 'static {
    /// Names the log, for people too, and the same whichever address or role reaches it. It is stored with the
    /// checkpoints and checked before they are used. It changes nothing, and is called often.
    async fn identify(&self) -> Result<String>;

    /// Whether it carries on the log of the source that had another `identity`, as a promoted replica does.
    async fn continues(&self, identity: &str) -> Result<bool> {
        let _ = identity;
        Ok(false)
    }

    /// Names the running database as [`Sink::instance`](crate::Sink::instance) would.
    async fn instance(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Whether it would read a table of this name, if there were one.
    fn may_have(&self, _table: &TableName) -> bool {
        true
    }

    /// The user's tables. It changes nothing.
    async fn tables(&self) -> Result<Vec<TableInfo>>;

    /// The layout that a change to the table would have now. Without it, what depends on a table's columns is checked,
    /// and a target's table is made, only at the first change.
    async fn layout(&self, table: TableId) -> Result<Option<Arc<Table>>> {
        let _ = table;
        Ok(None)
    }

    /// How the runtime learns that a table's definition has changed.
    fn schema_changes(&self) -> SchemaChanges {
        SchemaChanges::Untold
    }

    /// Each of these tables whose imprint is not the given one, with its edition, or with none if it has been dropped.
    /// It shows every transaction that a stream has given. It is called often, if schema changes are
    /// [`Polled`](SchemaChanges::Polled).
    async fn editions(&self, known: &[(TableId, Option<Imprint>)]) -> Result<Vec<(TableId, Option<Edition>)>> {
        let _ = known;
        Ok(Vec::new())
    }

    /// False only if the table is certain not to exist.
    async fn has(&self, table: TableId, name: &TableName) -> Result<bool> {
        let _ = name;
        Ok(self.tables().await?.iter().any(|known| known.id == table))
    }

    /// The newest position: every transaction committed before the call is at or below it, every later one is
    /// above it, and a stream's watermark reaches it even if nothing more is written.
    async fn head(&self) -> Result<Watermark>;

    /// Where the first changefeed on this source starts. A source that takes over another consumer's place in the
    /// log gives that place.
    async fn first_start(&self) -> Result<Watermark> {
        self.head().await
    }

    /// Makes the log carry these tables too, and starts to hold its history. Gives one [`Capture`] for each.
    ///
    /// After an error the runtime calls `audit` or `remove`, which undo whatever was done.
    async fn capture(&self, tables: &[TableId]) -> Result<Vec<Capture>> {
        Ok(tables.iter().map(|&table| Capture { table, since: Position::ZERO, stamp: String::new() }).collect())
    }

    /// Checks that the log still carries these tables without a break, and stops carrying all others.
    /// A dropped table is no break.
    ///
    /// It runs about twice a second, and a checkpoint is stored only after a clean audit that began after it.
    async fn audit(&self, captures: &[Capture]) -> Result<Vec<Finding>> {
        let _ = captures;
        Ok(Vec::new())
    }

    /// Streams every captured table's transactions above `request.after`. If the log no longer has all of them,
    /// fails with [`HistoryGone`](crate::ErrorKind::HistoryGone).
    async fn read(&self, request: ReadRequest) -> Result<Box<dyn ChangeStream>>;

    /// About how many rows the table has: 0 only if it has none. It fails if they cannot be copied.
    async fn estimate(&self, table: TableId) -> Result<u64>;

    /// Begins to read the tables' present rows, all under one view. That must show every change to them up to any
    /// [`head`](Self::head) that came before the call.
    ///
    /// [`NeedsCopy`](crate::ErrorKind::NeedsCopy) says that the bookmark is of no use any more.
    async fn copy(&self, request: CopyRequest) -> Result<TableCopy>;

    /// For each of some keys of one table, the index of the first bookmark that does not lie before it in the order
    /// of a copy, or else their number. A source whose chunks have bookmarks needs it, to resume a copy.
    ///
    /// After [`NeedsCopy`](crate::ErrorKind::NeedsCopy) the table is copied again.
    async fn locate(&self, keys: &[Row<'_>], bookmarks: &[&str]) -> Result<Vec<usize>> {
        let _ = (keys, bookmarks);
        Err(Error::needs_copy("the source cannot tell where a key lies"))
    }

    /// All that keeps it from serving a changefeed, beside the tables' obstacles, and the risks. It changes nothing.
    async fn check(&self, purpose: &Intention<'_>) -> Result<Vec<Advice>> {
        let _ = purpose;
        Ok(Vec::new())
    }

    /// No read will start below `upto` again, so the source may forget what lies at or below it.
    async fn release(&self, upto: &Watermark) -> Result<()>;

    /// How many bytes of its log follow each of these positions. Empty if it cannot tell. It is called often.
    async fn bytes_after(&self, positions: &[Position]) -> Result<Vec<u64>> {
        let _ = positions;
        Ok(Vec::new())
    }

    /// The last changefeed is gone and its streams are dropped: removes all that `capture` made. May be repeated.
    async fn remove(&self) -> Result<()> {
        Ok(())
    }

    /// The runtime is done with this value and has dropped its streams: passes on the last `release`, and
    /// disconnects.
    async fn close(&self) {}
}

/// Makes the [`Source`] for a URI. A closure will do.
pub trait SourceFactory: Send + Sync + 'static {
    /// Checks the URI, and does no I/O: a stored changefeed is loaded even while its source is down.
    fn source(&self, context: &SourceContext) -> Result<Arc<dyn Source>>;
}

impl<F, S> SourceFactory for F
where
    F: Fn(&SourceContext) -> Result<S> + Send + Sync + 'static,
    S: Source,
{
    fn source(&self, context: &SourceContext) -> Result<Arc<dyn Source>> {
        Ok(Arc::new(self(context)?))
    }
}

/// What a [`SourceFactory`] is told.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SourceContext {
    /// The source's URI.
    pub uri: Uri,
    /// The id of the data directory: 12 hexadecimal digits, for naming what the source creates.
    pub owner: String,
    /// If false, the runtime stores nothing, and the source must hold no history once the process is gone.
    pub durable: bool,
    /// Where replicas take turns, it rises with each takeover, and what the same owner still has open from a lower term
    /// may be ended. Otherwise it is 0.
    pub term: u32,
}

impl SourceContext {
    /// A context, for driving a source without a runtime.
    pub fn new(uri: Uri, owner: impl Into<String>, durable: bool) -> Self {
        Self { uri, owner: owner.into(), durable, term: 0 }
    }
}

/// How a source tells of changes to its tables' definitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SchemaChanges {
    /// Its streams may have [`Ddl`](crate::Op::Ddl) changes. A new table is found in its list, and copied.
    Untold,
    /// Its streams have all of them, and every change to a table from its creation on. A table's id follows from its
    /// name.
    Logged,
    /// Its streams have none, and are [`spaced`](crate::BlockBuilder::spaced). They follow from its
    /// [`editions`](Source::editions).
    Polled,
}

/// A table that a source has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableInfo {
    /// Its stable identity.
    pub id: TableId,
    /// Its name today.
    pub name: TableName,
    /// Why it cannot be captured as it is, and the fix.
    pub obstacle: Option<Error>,
    /// The tables whose changes alter its rows through a [`Cascade`](crate::Cascade).
    pub follows: Vec<TableId>,
}

/// A source's promise to carry a table in its log. The runtime stores it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capture {
    /// The table.
    pub table: TableId,
    /// The log has all of the table's changes above this position. It is never above a later [`Source::head`].
    pub since: Position,
    /// Whatever the source needs to recognize a break later.
    pub stamp: String,
}

/// What an audit has to say about one capture.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    /// It is unbroken, and this is its new stamp.
    Restamped(TableId, String),
    /// Changes may be missing. The table's changefeeds fail with this error, which names it.
    Broken(TableId, Error),
}

/// Where a stream starts.
#[derive(Clone, Debug)]
pub struct ReadRequest {
    /// A watermark from this source, or one with no token where the user named a position.
    pub after: Watermark,
    /// False for the one live stream. True for any number of further ones, which serve changefeeds that are
    /// behind it and are dropped once these have caught up.
    pub catch_up: bool,
}

/// A source's transactions in commit order.
#[async_trait]
pub trait ChangeStream: Send + 'static {
    /// Waits for the next event, and fails if the source has gone silent.
    ///
    /// Under back-pressure the next call may be hours away, and the stream must survive that in flat memory.
    /// After an error, or a call that was dropped, the stream is dropped too.
    async fn next(&mut self) -> Result<Event>;
}

/// What a [`ChangeStream`] gives.
#[derive(Clone, Debug)]
pub enum Event {
    /// Changes, a watermark, or both; see [`BlockBuilder`](crate::BlockBuilder).
    Block(Block),
    /// A transaction did something to a table that changes cannot express. It must come before any watermark at
    /// or above `position`. The changefeeds that need that transaction fail; the others carry on.
    Broken {
        /// The table, or all that it may have been.
        tables: RangeInclusive<TableId>,
        /// The transaction.
        position: Position,
        /// What they fail with. It names the table.
        error: Error,
    },
}

/// Which rows to copy.
#[derive(Clone, Debug)]
pub struct CopyRequest {
    /// Several only if [`follows`](TableInfo::follows) ties them together.
    pub tables: Vec<TableId>,
    /// For a single table, the bookmark of the last chunk that is not wanted.
    pub after: Option<String>,
}

/// Tables that are being read.
pub struct TableCopy {
    /// What their rows show.
    pub view: View,
    /// Their layouts, in the order of the request.
    pub tables: Vec<Arc<Table>>,
    /// Their rows, one table after another.
    pub chunks: Box<dyn Chunks>,
}

/// The rows of a [`TableCopy`].
#[async_trait]
pub trait Chunks: Send + 'static {
    /// The next chunk, or none once every row has been given. It must fail rather than end early.
    ///
    /// Under back-pressure the next call may be long in coming. After an error it is dropped.
    async fn next(&mut self) -> Result<Option<Chunk>>;
}

/// Rows that are in memory already.
#[async_trait]
impl Chunks for std::vec::IntoIter<Chunk> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        Ok(Iterator::next(self))
    }
}

/// What a changefeed is to do, as far as [`Source::check`] goes by it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Intention<'a> {
    /// The tables that it is to copy.
    pub copied: &'a [TableId],
    /// Whether the runtime has no changefeed on this source yet.
    pub is_first: bool,
    /// Whether its hold on history is to outlast the process.
    pub is_lasting: bool,
    /// The most bytes a second that it may copy.
    pub rate: Option<u64>,
    /// Whether its target is a database, which is to stand in for the source.
    pub keeps_tables: bool,
}

/// Fails unless the source is the one that `identity` was stored for.
pub(crate) async fn verify(source: &dyn Source, identity: &str) -> Result<()> {
    let found = source.identify().await?;
    if found == identity || source.continues(identity).await? {
        return Ok(());
    }
    let cause = format!("the source is now {found}, but the stored checkpoints belong to {identity}");
    Err(Error::config(cause, "point the URI at the original source, or use a new changefeed id"))
}

/// Begins a copy. Where schema changes are logged, its layouts may show those up to the position that comes with it.
pub(crate) async fn copy(source: &dyn Source, request: CopyRequest) -> Result<(TableCopy, Position)> {
    let copy = source.copy(request).await?;
    let is_logged = source.schema_changes() == SchemaChanges::Logged;
    Ok((copy, if is_logged { source.head().await?.position } else { Position::ZERO }))
}
