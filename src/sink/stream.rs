//! The sink behind `subscribe`: a slot that holds one batch until the host takes it.
//!
//! A write waits for the slot. Meanwhile its Dispatcher gathers changes, so a slow host gets large batches and a
//! quick one gets each transaction at once.

use std::future::poll_fn;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{Batch, Sink};
use crate::config::Uri;
use crate::error::{Error, Result};

/// What stands for a subscription where a sink's URI is expected.
pub(crate) fn uri() -> Uri {
    Uri::bare("subscribe")
}

pub(crate) struct StreamSink {
    sender: mpsc::Sender<Batch>,
    /// Shared, so that the runtime can empty the slot while the host is not looking.
    receiver: Mutex<mpsc::Receiver<Batch>>,
    /// Why the changefeed failed, if it did.
    failure: Mutex<Option<Error>>,
}

impl StreamSink {
    pub fn new() -> Self {
        let (sender, receiver) = mpsc::channel(1);
        Self { sender, receiver: Mutex::new(receiver), failure: Mutex::new(None) }
    }

    /// The next batch; after the end, how it ended. Cancel-safe.
    pub async fn next(&self) -> Result<Option<Batch>> {
        loop {
            let batch = tokio::select! {
                biased;
                () = self.sender.closed() => None,
                batch = poll_fn(|cx| self.receiver.lock().poll_recv(cx)) => batch,
            };
            match batch {
                Some(batch) if batch.is_current() => return Ok(Some(batch.without_permit())),
                Some(_) => {}
                None => return self.failure.lock().clone().map_or(Ok(None), Err),
            }
        }
    }

    pub fn has_ended(&self) -> bool {
        self.sender.is_closed()
    }

    /// Ends the stream, and gives back the batch that the host has not taken.
    pub fn end(&self, failure: Option<Error>) {
        if failure.is_some() {
            *self.failure.lock() = failure;
        }
        let mut receiver = self.receiver.lock();
        receiver.close();
        while receiver.try_recv().is_ok() {}
    }
}

#[async_trait]
impl Sink for StreamSink {
    /// A slow host is lag.
    fn patience(&self) -> Option<Duration> {
        None
    }

    /// A batch that cannot be passed on is dropped, and so delivered again to whoever comes next.
    async fn write(&self, batch: Batch) -> Result<()> {
        if let Ok(slot) = self.sender.reserve().await {
            batch.unless_fenced(|batch| slot.send(batch));
        }
        Ok(())
    }
}
