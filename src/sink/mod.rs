//! Where changes go: the [`Sink`] trait, and the built-in sinks that implement it.

mod batch;
pub(crate) mod blackhole;
mod fences;
#[cfg(feature = "kafka")]
pub(crate) mod kafka;
mod registry;
pub(crate) mod stdout;
pub(crate) mod stream;

use std::sync::Arc;

use async_trait::async_trait;
pub use batch::Batch;
pub(crate) use fences::Fences;
pub(crate) use registry::Sinks;
use serde::{Deserialize, Serialize};

use crate::change::{Epoch, Span, Version};
use crate::config::{Ordering, Uri};
use crate::error::Result;

/// A changefeed's target, as one node reaches it. A simple sink implements only [`write`](Self::write).
///
/// Calls come from the node's thread, inside a Tokio runtime, and must not block it. Calls for one span never
/// overlap; calls for different spans may.
///
/// A sink classes its errors by their [`ErrorKind`](crate::ErrorKind). After one of class
/// [`Retry`](crate::Class::Retry) the node closes this value, makes a new one with backoff, and replays from the
/// last transaction that was acknowledged in full. Any other error fails the changefeed.
#[async_trait]
pub trait Sink: Send + Sync + 'static {
    /// Reaches the target and checks that it can be written. It comes first, and is also called once when a
    /// changefeed is created, before anything is made on the source.
    async fn connect(&self) -> Result<()> {
        Ok(())
    }

    /// Starts to write a span under `lease.epoch`. A sink that can, makes its target refuse all lower epochs from
    /// now on, and returns the last change of the span that the target durably holds. Delivery resumes after it.
    async fn open(&self, lease: &Lease) -> Result<Option<Version>> {
        let _ = lease;
        Ok(None)
    }

    /// Writes a batch, and calls [`Batch::ack`] once it is durable. That may be after returning, which lets the
    /// next batch in.
    async fn write(&self, batch: Batch) -> Result<()>;

    /// Applies a schema change: the batch holds one [`Ddl`](crate::Op::Ddl) change. All earlier batches of the span
    /// are acknowledged, and later ones wait until this one is.
    async fn apply_schema_change(&self, batch: Batch) -> Result<()> {
        self.write(batch).await
    }

    /// Empties a table for a new copy: the batch holds one [`Reset`](crate::Op::Reset) change, and is ordered as a
    /// schema change is.
    async fn reset_table(&self, batch: Batch) -> Result<()> {
        self.write(batch).await
    }

    /// The order that it needs, where the changefeed names none.
    fn ordering(&self) -> Ordering {
        Ordering::Transaction
    }

    /// No more batches will come. Gives up those not yet sent, so that none can overtake a successor's.
    async fn close(&self) {}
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
}

/// The right to write a span, until a higher epoch is opened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lease {
    /// The span.
    pub span: Arc<Span>,
    /// The epoch. A writer that restarts in place opens the same one again.
    pub epoch: Epoch,
}
