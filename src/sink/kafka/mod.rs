//! `kafka://`: at-least-once delivery, in order for each key.
//!
//! One thread per sink, the [`Enqueuer`], makes every call into librdkafka, many of which block. This file is the
//! node's end of that thread's queue, which holds only batches and so is bounded by the memory quota.

mod enqueuer;
mod faults;
mod producer;
mod routing;
mod settings;
#[cfg(test)]
mod tests;
mod topics;

use std::sync::Arc;
use std::sync::atomic::{self, AtomicBool};
use std::time::Duration;

use async_trait::async_trait;
use crossbeam_channel::Sender;
use enqueuer::Enqueuer;
use parking_lot::Mutex;
use settings::Settings;
use tokio::sync::oneshot;

use super::{Batch, Sink, SinkContext};
use crate::config::Ordering;
use crate::error::{Error, ErrorKind, Result};

/// How long `close` waits for the thread. One that takes longer is in a look-up or ending, and has nothing queued.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) fn sink(context: &SinkContext) -> Result<impl Sink + use<>> {
    Settings::new(context).map(Kafka::new)
}

struct Kafka {
    settings: Arc<Settings>,
    thread: Mutex<Option<Thread>>,
}

/// Dropping it makes the thread give up what is not yet sent, and end.
struct Thread {
    queue: Sender<Batch>,
    closed: Arc<AtomicBool>,
    ended: Option<oneshot::Receiver<()>>,
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.closed.store(true, atomic::Ordering::Release);
    }
}

impl Kafka {
    fn new(settings: Settings) -> Self {
        Self { settings: Arc::new(settings), thread: Mutex::new(None) }
    }
}

#[async_trait]
impl Sink for Kafka {
    async fn connect(&self) -> Result<()> {
        let (queue, batches) = crossbeam_channel::unbounded();
        let ((report, connected), (end, ended)) = (oneshot::channel(), oneshot::channel());
        let (settings, closed) = (self.settings.clone(), Arc::<AtomicBool>::default());
        *self.thread.lock() = Some(Thread { queue, closed: closed.clone(), ended: Some(ended) });
        let span = tracing::Span::current();
        let work = move || {
            let _entered = span.enter();
            match Enqueuer::connect(settings, closed) {
                Ok(enqueuer) if report.is_closed() => drop(enqueuer),
                Ok(enqueuer) => {
                    let _ = report.send(Ok(()));
                    enqueuer.run(&batches);
                }
                Err(error) => drop(report.send(Err(error))),
            }
            let _ = end.send(());
        };
        let spawned = std::thread::Builder::new().name("tidemill-kafka".into()).spawn(work);
        spawned.map_err(|error| stopped(format!("cannot start the Kafka sink's thread: {error}")))?;
        connected.await.map_err(|_| stopped("the Kafka sink's thread has stopped"))?
    }

    async fn write(&self, batch: Batch) -> Result<()> {
        let sent = self.thread.lock().as_ref().is_some_and(|thread| thread.queue.send(batch).is_ok());
        if sent { Ok(()) } else { Err(stopped("the Kafka sink is not connected")) }
    }

    fn ordering(&self) -> Ordering {
        Ordering::Table
    }

    async fn close(&self) {
        let ended = self.thread.lock().take().and_then(|mut thread| thread.ended.take());
        if let Some(ended) = ended {
            let _ = tokio::time::timeout(CLOSE_TIMEOUT, ended).await;
        }
    }
}

fn stopped(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::Interrupted, cause, "if it persists, check the log and the limit on threads")
}
