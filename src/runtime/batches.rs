//! The host's end of a subscription.

use std::sync::Arc;

use super::Runtime;
use crate::error::Result;
use crate::sink::Batch;
use crate::sink::stream::StreamSink;

/// A changefeed's changes, in batches. Dropping it stops the changefeed until somebody subscribes again.
pub struct Batches {
    runtime: Runtime,
    id: String,
    stream: Arc<StreamSink>,
}

impl Batches {
    pub(super) fn new(runtime: Runtime, id: String, stream: Arc<StreamSink>) -> Self {
        Self { runtime, id, stream }
    }

    /// Waits for the next batch. It is cancel-safe, and a host may take as long as it likes between calls.
    ///
    /// Gives none once the changefeed has finished or been removed, or the runtime has shut down. Gives an error if
    /// the changefeed has failed; subscribe again to resume it.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        self.stream.next().await
    }
}

impl Drop for Batches {
    fn drop(&mut self) {
        self.stream.end(None);
        let id = std::mem::take(&mut self.id);
        drop(self.runtime.ask(async move |hub| hub.unsubscribe(&id).await));
    }
}

impl std::fmt::Debug for Batches {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Batches").field("changefeed", &self.id).finish_non_exhaustive()
    }
}
