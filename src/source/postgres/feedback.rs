//! What a stream tells its walsender. It runs on its own task, so the connection outlives any back-pressure.
//!
//! A position is confirmed once, and at once followed by a report that confirms nothing. To the server we are then a
//! client that has no flush position: it does not wait for our checkpoint to shut down, nor choose us as a
//! synchronous standby.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::pgoutput::status_update;
use super::server::Server;
use crate::change::Position;
use crate::client::postgres::fault::{Step, state};
use crate::client::postgres::wire::Outbox;
use crate::error::Result;

/// Within any sensible `wal_sender_timeout`. The replies also keep an idle watermark's time fresh.
const REPORT_EVERY: Duration = Duration::from_millis(250);
const SHUTDOWN_CHECK_EVERY: Duration = Duration::from_secs(2);

/// Dropping it sends a last report and ends the connection.
pub struct Feedback {
    shared: Arc<Shared>,
    _running: oneshot::Sender<()>,
}

#[derive(Default)]
struct Shared {
    received: AtomicU64,
    listening: AtomicBool,
    asked: Notify,
}

impl Feedback {
    pub fn start(
        server: Arc<Server>,
        outbox: Outbox,
        released: watch::Receiver<Position>,
        confirmed: Position,
    ) -> Self {
        let shared = Arc::<Shared>::default();
        let (running, dropped) = oneshot::channel();
        let mut reporter = Reporter { outbox, released, confirmed, shared: shared.clone() };
        tokio::spawn(async move {
            tokio::select! {
                _ = reporter.run() => {}
                _ = dropped => {}
                () = shutting_down(&server) => {}
            }
            timeout(Duration::from_secs(1), reporter.report(false)).await.ok();
            reporter.outbox.hang_up().await;
        });
        Self { shared, _running: running }
    }

    /// The server has sent everything up to here. That confirms nothing.
    pub fn received(&self, lsn: u64) {
        self.shared.received.fetch_max(lsn, Relaxed);
    }

    /// The stream is reading, so a reply would be heard rather than pile up.
    pub fn listening(&self) {
        self.shared.listening.store(true, Relaxed);
    }

    pub fn reply(&self) {
        self.shared.asked.notify_one();
    }
}

struct Reporter {
    outbox: Outbox,
    released: watch::Receiver<Position>,
    confirmed: Position,
    shared: Arc<Shared>,
}

impl Reporter {
    async fn run(&mut self) -> Result<()> {
        let mut timer = tokio::time::interval(REPORT_EVERY);
        timer.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let wants_reply = tokio::select! {
                _ = timer.tick() => self.shared.listening.swap(false, Relaxed),
                Ok(()) = self.released.changed() => false,
                () = self.shared.asked.notified() => false,
            };
            self.report(wants_reply).await?;
        }
    }

    async fn report(&mut self, wants_reply: bool) -> Result<()> {
        let released = *self.released.borrow_and_update();
        let (news, received) = (released > self.confirmed, self.shared.received.load(Relaxed));
        let report = |out: &mut bytes::BytesMut| {
            if news {
                status_update(out, released.offset(), released.offset(), false);
            }
            status_update(out, received, 0, wants_reply);
            Ok(())
        };
        self.outbox.send(report).await?;
        self.confirmed = self.confirmed.max(released);
        Ok(())
    }
}

/// Ends once the server is shutting down. It would wait for ever to send the rest to a stream that is not being read.
async fn shutting_down(server: &Server) {
    loop {
        sleep(SHUTDOWN_CHECK_EVERY).await;
        let probe = async { server.sql().await?.execute(Step::Query, "").await };
        if probe.await.is_err_and(|fault| fault.is(state::NOT_ACCEPTING)) {
            return;
        }
    }
}
