//! Where changes go: the [`Sink`] trait, and the built-in sinks that implement it.

mod batch;
pub(crate) mod blackhole;
mod fences;
#[cfg(feature = "kafka")]
pub(crate) mod kafka;
mod registry;
#[cfg(any(feature = "postgres", feature = "mysql"))]
pub mod sql;
pub(crate) mod stdout;
pub(crate) mod stream;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
pub use batch::Batch;
pub(crate) use fences::Fences;
pub(crate) use registry::Sinks;
use serde::{Deserialize, Serialize};

use crate::advice::Advice;
use crate::change::{Epoch, Held, NodeId, Span, Table, TableName, Watermark};
use crate::config::{ExistingRows, Ordering, SinkOptions, Uri};
use crate::error::Result;

pub(crate) const BATCH_BYTES: usize = 1 << 20;

/// A changefeed's target, as one node reaches it. A simple sink implements only [`write`](Self::write).
///
/// Calls come from the node's thread, inside a Tokio runtime, and must not block it. Calls for one span never
/// overlap; calls for different spans may.
///
/// A sink classes its errors by their [`ErrorKind`](crate::ErrorKind), whose [`Class`](crate::Class) says what follows:
/// the span is opened again on this value, or this value is closed and another made, or the changefeed fails.
/// Delivery goes on after the last transaction that was acknowledged in full.
#[async_trait]
pub trait Sink: Send + Sync + 'static {
    /// Reaches the target and checks that it can be written. It comes first.
    async fn connect(&self) -> Result<()> {
        Ok(())
    }

    /// Whether its target is a copy of the tables. Such a sink is asked to prepare each, and carries out their
    /// [`cascades`](crate::Table::cascades).
    fn keeps_tables(&self) -> bool {
        false
    }

    /// All that keeps it from taking these tables, and the risks. It changes nothing, and comes in place of `connect`
    /// or before it.
    async fn check(&self, tables: &[Expected]) -> Result<Vec<Advice>> {
        let _ = tables;
        self.connect().await.map(|()| Vec::new())
    }

    /// Makes the target's table if it is missing, and checks that it can take the rows. Gives whether several writers
    /// may share it by key. It follows `check` when a changefeed is created or changed.
    async fn prepare_table(&self, table: &Expected) -> Result<bool> {
        let _ = table;
        Ok(true)
    }

    /// Names the running database that it writes to. If the source gives the same name, no changefeed may write a
    /// table that it reads.
    async fn instance(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Starts to write a span under `lease.epoch`. A sink that can, makes its target refuse all lower epochs from
    /// now on, and returns what the target durably holds of the span's rows, however they were divided when it was
    /// written. None of that is delivered again.
    async fn open(&self, lease: &Lease) -> Result<Vec<Held>> {
        let _ = lease;
        Ok(Vec::new())
    }

    /// Writes a batch, and calls [`Batch::ack`] once it is durable. That may be after returning, which lets the
    /// next batch in.
    async fn write(&self, batch: Batch) -> Result<()>;

    /// Applies a schema change: the batch holds one [`Ddl`](crate::Op::Ddl) change. All earlier batches of the span
    /// are acknowledged, and later ones wait until this one is. However long the call takes, it is no hang.
    ///
    /// After [`NeedsCopy`](crate::ErrorKind::NeedsCopy) the table is copied again in its place.
    async fn apply_schema_change(&self, batch: Batch) -> Result<()> {
        self.write(batch).await
    }

    /// Empties a table for a new copy: the batch holds one [`Reset`](crate::Op::Reset) change, and is ordered as a
    /// schema change is.
    async fn reset_table(&self, batch: Batch) -> Result<()> {
        self.write(batch).await
    }

    /// Ends a table's copy: the batch holds one [`ReadDone`](crate::Op::ReadDone) change, and is ordered as a schema
    /// change is. With it the table's rows are the source's at one position. It may come again after a fault.
    async fn finish_table(&self, batch: Batch) -> Result<()> {
        self.write(batch).await
    }

    /// Every span of the changefeed is delivered up to this stored checkpoint. One node is told, about twice a second.
    async fn checkpoint(&self, checkpoint: &Watermark) -> Result<()> {
        let _ = checkpoint;
        Ok(())
    }

    /// How long it may go without acknowledging anything that it has been given. After that it counts as hanging,
    /// which is a fault. None for a sink that may be as slow as it likes.
    fn patience(&self) -> Option<Duration> {
        Some(Duration::from_secs(10))
    }

    /// Changes that wait for it are joined into batches of up to this many bytes. More than the default is granted as
    /// far as half of the changefeed's `memory-quota`.
    fn batch_bytes(&self) -> usize {
        BATCH_BYTES
    }

    /// Names the target, without secrets. A stored changefeed may be given another URI that has the same. If there is
    /// none, only the credentials may change.
    fn target(&self) -> Option<String> {
        None
    }

    /// The order that it needs, where the changefeed names none.
    fn ordering(&self) -> Ordering {
        Ordering::Transaction
    }

    /// No more batches will come. Gives up those not yet sent, so that none can overtake a successor's.
    async fn close(&self) {}

    /// The changefeed has been removed: deletes the progress that it kept in the target. It is called on a new value,
    /// in place of `connect`.
    async fn remove(&self) -> Result<()> {
        Ok(())
    }
}

/// A table that a sink is about to be given.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Expected {
    /// Its layout, after routing and column selectors.
    pub table: Arc<Table>,
    /// Whether it begins with a copy.
    pub is_copied: bool,
    /// Whether the changefeed has delivered rows under its name. Then the target's columns may be out of date.
    pub is_repeat: bool,
    /// Whether it joins a changefeed that exists. Then it may be gone again before the changefeed has stored that it has it,
    /// so a missing table is better made when its copy begins.
    pub is_late: bool,
    /// Whether a target that has rows of it must be refused.
    pub must_be_empty: bool,
}

/// Makes the [`Sink`] for a URI, once for each node that writes the changefeed. A closure will do.
pub trait SinkFactory: Send + Sync + 'static {
    /// Checks the URI, and leaves I/O to [`Sink::connect`].
    fn sink(&self, context: &SinkContext) -> Result<Arc<dyn Sink>>;
}

impl<F, S> SinkFactory for F
where
    F: Fn(&SinkContext) -> Result<S> + Send + Sync + 'static,
    S: Sink,
{
    fn sink(&self, context: &SinkContext) -> Result<Arc<dyn Sink>> {
        Ok(Arc::new(self(context)?))
    }
}

/// What a [`SinkFactory`] is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SinkContext {
    /// The sink's URI.
    pub uri: Uri,
    /// The changefeed's id.
    pub changefeed: String,
    /// Tells this changefeed from any other that has had its id, in any data directory. A sink that keeps progress
    /// in its target keys it by this.
    pub incarnation: String,
    /// The scheme of the source's URI.
    pub source_scheme: String,
    /// The path of the source's URI: the database.
    pub source_database: String,
    /// The node that will write through it. None where it is only checked or removed, and must disturb no writer.
    pub node: Option<NodeId>,
    /// The changefeed's tables, named as they were when it took them on.
    pub tables: Arc<[TableName]>,
    /// What a first copy does to a table that has rows.
    pub existing_rows: ExistingRows,
    pub(crate) options: SinkOptions,
}

impl SinkContext {
    /// A context, for driving a sink without a runtime. It is for node 1 of a changefeed that has never run.
    pub fn new(uri: Uri, changefeed: impl Into<String>) -> Self {
        Self {
            uri,
            changefeed: changefeed.into(),
            incarnation: format!("{:012x}-1", fastrand::u64(..1 << 48)),
            source_scheme: "memory".to_owned(),
            source_database: String::new(),
            node: Some(NodeId(1)),
            tables: Arc::new([]),
            existing_rows: ExistingRows::default(),
            options: SinkOptions::default(),
        }
    }
}

/// The right to write a span, until a higher epoch is opened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lease {
    /// The span.
    pub span: Arc<Span>,
    /// The epoch. A writer that restarts in place opens the same one again.
    pub epoch: Epoch,
    /// How the span's last writer ended.
    pub takeover: Takeover,
}

impl Lease {
    /// A lease that says nothing of earlier writers.
    pub(crate) fn new(span: Arc<Span>, epoch: Epoch) -> Self {
        Self { span, epoch, takeover: Takeover::Unclean(Vec::new()) }
    }
}

/// How a span's last writer ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Takeover {
    /// It stopped with every write acknowledged, and the runtime knows all that the target holds.
    Clean,
    /// The target may hold more than was acknowledged. Writes may still be on their way from this node's earlier
    /// sinks, and from these other nodes.
    Unclean(Vec<NodeId>),
}

impl Takeover {
    /// The other nodes that must be fenced.
    pub fn rivals(&self) -> &[NodeId] {
        match self {
            Self::Clean => &[],
            Self::Unclean(nodes) => nodes,
        }
    }

    /// An unclean one, from each of these nodes once.
    pub(crate) fn from(nodes: impl IntoIterator<Item = NodeId>) -> Self {
        Self::Unclean(std::collections::BTreeSet::from_iter(nodes).into_iter().collect())
    }
}
