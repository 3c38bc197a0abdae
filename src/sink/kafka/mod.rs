//! `kafka://`: each key's changes in order, exactly once or at least once. `design/kafka.md` says why that holds.
//!
//! Calls into librdkafka block, so threads make them: the [`Enqueuer`] writes, and [`takeover`] opens spans. This file
//! is the node's end of their queues, which are bounded by the memory quota and by the number of spans.

mod admin;
mod claims;
mod cluster;
mod enqueuer;
mod errands;
mod faults;
mod pace;
mod params;
mod partition;
mod producer;
mod progress;
mod reports;
mod routing;
mod security;
mod settings;
mod takeover;
#[cfg(test)]
mod tests;
mod topics;
mod vigil;
mod writer;

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use cluster::Cluster;
use crossbeam_channel::Sender;
use enqueuer::{Enqueuer, Job};
use parking_lot::Mutex;
use settings::Settings;
use tokio::sync::oneshot;

use super::{Batch, Lease, Sink, SinkContext, Takeover};
use crate::change::{Held, Watermark};
use crate::config::Ordering;
use crate::error::Result;

const PATIENCE: Duration = Duration::from_secs(3);
/// How long `close` waits for the enqueuer. One that takes longer is in a look-up, and will send nothing after it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const WATERMARK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) fn sink(context: &SinkContext) -> Result<impl Sink + use<>> {
    Settings::new(context).map(Kafka::new)
}

struct Kafka {
    cluster: Arc<Cluster>,
    threads: Mutex<Option<Threads>>,
    last_watermark: Mutex<Option<Instant>>,
}

/// They end when this is dropped.
struct Threads {
    jobs: Sender<Job>,
    takeovers: Sender<takeover::Request>,
    withdrawn: oneshot::Receiver<()>,
}

impl Drop for Kafka {
    fn drop(&mut self) {
        self.cluster.close();
    }
}

impl Kafka {
    fn new(settings: Settings) -> Self {
        Self { cluster: Arc::new(Cluster::new(settings)), threads: Mutex::default(), last_watermark: Mutex::default() }
    }

    async fn run_errand(&self, errand: fn(&Arc<Cluster>) -> Result<()>) -> Result<()> {
        let ((report, done), cluster) = (oneshot::channel(), self.cluster.clone());
        cluster::spawn("tidemill-kafka", move || drop(report.send(errand(&cluster))))?;
        done.await.map_err(|_| faults::closed())?
    }

    fn submit<T>(&self, queue: fn(&Threads) -> &Sender<T>, item: T) -> Result<()> {
        self.cluster.check()?;
        let is_sent = self.threads.lock().as_ref().is_some_and(|threads| queue(threads).send(item).is_ok());
        if is_sent { Ok(()) } else { Err(faults::closed()) }
    }
}

#[async_trait]
impl Sink for Kafka {
    async fn connect(&self) -> Result<()> {
        let settings = &self.cluster.settings;
        if settings.context.node.is_none() {
            return self.run_errand(errands::check).await;
        }
        let ((jobs, queue), (takeovers, requests)) = (crossbeam_channel::unbounded(), crossbeam_channel::unbounded());
        let ((report, connected), (withdraw, withdrawn)) = (oneshot::channel(), oneshot::channel());
        let cluster = self.cluster.clone();
        cluster::spawn("tidemill-kafka", move || match Enqueuer::connect(&cluster) {
            Ok(enqueuer) => {
                let _ = report.send(Ok(()));
                enqueuer.run(&queue, || withdraw.send(()).unwrap_or_default());
            }
            Err(error) => drop(report.send(Err(error))),
        })?;
        connected.await.map_err(|_| faults::closed())??;
        if settings.is_exactly_once {
            let cluster = self.cluster.clone();
            cluster::spawn("tidemill-kafka-open", move || takeover::run(&cluster, &requests))?;
        }
        *self.threads.lock() = Some(Threads { jobs, takeovers, withdrawn });
        Ok(())
    }

    async fn open(&self, lease: &Lease) -> Result<Vec<Held>> {
        let nodes = match &lease.takeover {
            Takeover::Unclean(nodes) if self.cluster.settings.is_exactly_once => nodes.clone(),
            Takeover::Unclean(_) | Takeover::Clean => return self.cluster.check().map(|()| Vec::new()),
        };
        let (answer, held) = oneshot::channel();
        self.submit(|threads| &threads.takeovers, takeover::Request { span: lease.span.clone(), nodes, answer })?;
        held.await.map_err(|_| faults::closed())?
    }

    async fn write(&self, batch: Batch) -> Result<()> {
        self.submit(|threads| &threads.jobs, Job::Batch(batch))
    }

    async fn checkpoint(&self, checkpoint: &Watermark) -> Result<()> {
        let mut last = self.last_watermark.lock();
        if !self.cluster.settings.format.extension || last.is_some_and(|last| last.elapsed() < WATERMARK_INTERVAL) {
            return Ok(());
        }
        *last = Some(Instant::now());
        self.submit(|threads| &threads.jobs, Job::Watermark(checkpoint.clone()))
    }

    fn patience(&self) -> Option<Duration> {
        Some(PATIENCE)
    }

    fn target(&self) -> Option<String> {
        Some(self.cluster.settings.target())
    }

    fn ordering(&self) -> Ordering {
        Ordering::Table
    }

    async fn close(&self) {
        self.cluster.close();
        let withdrawn = self.threads.lock().take().map(|threads| threads.withdrawn);
        if let Some(withdrawn) = withdrawn {
            let _ = tokio::time::timeout(CLOSE_TIMEOUT, withdrawn).await;
        }
    }

    async fn remove(&self) -> Result<()> {
        self.run_errand(errands::remove).await
    }
}
