//! Reads one replication connection: at once while it is live, and in large gulps while it is behind.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::Deserialize;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::decoder::{Decoder, LARGE_MESSAGE_BYTES};
use super::feedback::Feedback;
use super::pace::Pace;
use super::pgoutput::{Frame, Message};
use super::server::Server;
use crate::change::Watermark;
use crate::client::postgres::fault::{Fault, Outcome, Step, garbled, lost};
use crate::client::postgres::wire::{Inbox, READ_BYTES};
use crate::error::Result;
use crate::source::{ChangeStream, Event};

/// A message sent this long after its commit is backlog. It must exceed the pause, which would else feed itself.
const BACKLOG_MICROS: i64 = 100_000;
/// More than a walsender sends during a pause.
const GULP_BYTES: usize = 6 << 20;

/// Watermarks that bring no change come with every commit anywhere on the server. They are passed on this often.
const BARE_WATERMARK_EVERY: Duration = Duration::from_millis(10);
/// After this long without a byte, although we ask for replies, we look at what the walsender is doing.
const SILENCE: Duration = Duration::from_secs(10);

pub struct Stream {
    server: Arc<Server>,
    inbox: Inbox,
    feedback: Arc<Feedback>,
    decoder: Decoder,
    walsender_pid: i32,
    /// The last message of a transaction was sent long after its commit.
    behind: bool,
    /// Such a message came with the last read.
    read_backlog: bool,
    pace: Pace,
    /// When the last read was, if it emptied the socket.
    emptied: Option<Instant>,
    last_keepalive: u64,
    /// When a watermark may next be passed on by itself.
    bare_watermark_at: Instant,
}

#[async_trait]
impl ChangeStream for Stream {
    async fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(event) = self.decoder.event() {
                return Ok(event);
            }
            if !self.inbox.ready()? {
                let now = Instant::now();
                let due = self.decoder.has_changes || now >= self.bare_watermark_at;
                if due && let Some(block) = self.decoder.builder.flush() {
                    self.decoder.has_changes = self.decoder.builder.in_transaction();
                    self.bare_watermark_at = now + BARE_WATERMARK_EVERY;
                    return Ok(Event::Block(block));
                }
                self.read((!due).then_some(self.bare_watermark_at)).await.map_err(Fault::into_error)?;
                continue;
            }
            let body = match self.inbox.message() {
                (b'd', body) => body,
                (b'E', body) => return Err(Fault::from_server(body, Step::Stream, &self.server.settings).into_error()),
                (b'c' | b'C', _) => return Err(lost("the server is shutting down")),
                (b'N' | b'S', _) => continue,
                (tag, _) => return Err(garbled(format_args!("a message of type {:?} in a stream", char::from(tag)))),
            };
            match Frame::parse(body).ok_or_else(|| garbled("a replication message that cannot be read"))? {
                Frame::Data { sent_micros, message } => {
                    if !self.decoder.apply(&message)? {
                        Box::pin(self.decoder.apply_with_catalog(&message)).await.map_err(Fault::into_error)?;
                    }
                    if let Message::Commit { end_lsn, .. } = message {
                        self.feedback.received(end_lsn);
                    }
                    if body.len() > LARGE_MESSAGE_BYTES {
                        self.decoder.shrink();
                    }
                    self.behind = sent_micros.saturating_sub(self.decoder.transaction.commit_micros) > BACKLOG_MICROS;
                    self.read_backlog = self.behind;
                    self.pace.sent_micros = sent_micros;
                }
                Frame::Keepalive { decoded, sent_micros, wants_reply } => {
                    self.keepalive(decoded, sent_micros);
                    if wants_reply {
                        self.feedback.reply();
                    }
                }
            }
        }
    }
}

impl Stream {
    pub fn new(
        server: Arc<Server>,
        inbox: Inbox,
        feedback: Arc<Feedback>,
        walsender_pid: i32,
        after: Watermark,
    ) -> Self {
        Self {
            decoder: Decoder::new(server.clone(), after),
            pace: Pace::of(&inbox),
            server,
            inbox,
            feedback,
            walsender_pid,
            behind: false,
            read_backlog: false,
            emptied: None,
            last_keepalive: 0,
            bare_watermark_at: Instant::now(),
        }
    }

    fn keepalive(&mut self, decoded: u64, sent_micros: i64) {
        self.feedback.received(decoded);
        // The server's clock is the time of this place in the log only if it has nothing more to decode.
        let standing = std::mem::replace(&mut self.last_keepalive, decoded) == decoded;
        self.behind &= !standing || self.decoder.builder.in_transaction();
        let time_micros = if self.behind { self.decoder.builder.watermark().time_micros } else { sent_micros };
        self.decoder.builder.advance(self.decoder.watermark(decoded, time_micros));
    }

    /// Reads more, or returns at `wake` with nothing.
    async fn read(&mut self, wake: Option<Instant>) -> Outcome<()> {
        self.feedback.listening();
        // A Unix socket merges nothing and holds little, so a pause would only stall it.
        let backlog = std::mem::take(&mut self.read_backlog) && self.inbox.is_tcp();
        match self.emptied.take() {
            Some(at) if backlog => sleep_until(self.pace.next_gulp(at)).await,
            Some(_) => {}
            // More is probably waiting, and the thread has other tasks.
            None => tokio::task::yield_now().await,
        }
        let (bytes, deadline) =
            (if backlog { GULP_BYTES } else { READ_BYTES }, wake.unwrap_or(Instant::now() + SILENCE));
        let count = match timeout_at(deadline, self.inbox.fill_up_to(bytes)).await {
            Ok(count) => count?,
            Err(_) if wake.is_some() || Box::pin(self.walsender_is_busy()).await? => 0,
            // It may have finished only just now.
            Err(_) => {
                timeout(Duration::from_secs(2), self.inbox.fill()).await.map_err(|_| lost("it went silent"))??
            }
        };
        if backlog {
            self.inbox.delay_acks();
        }
        self.pace.bytes = self.pace.bytes.saturating_add(count);
        self.emptied = (count < bytes).then(Instant::now);
        Ok(())
    }

    /// A walsender inside a huge transaction may say nothing for minutes. One that is waiting has no excuse.
    async fn walsender_is_busy(&self) -> Outcome<bool> {
        #[derive(Deserialize)]
        struct Walsender {
            busy: bool,
        }
        let query = "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE pid = $1 AND backend_type = 'walsender'
                                    AND coalesce(wait_event_type, '') NOT IN ('Client', 'Activity')) AS busy";
        let probe =
            async { self.server.sql().await?.one::<Walsender>(query, &[&self.walsender_pid.to_string()]).await };
        Ok(timeout(SILENCE, probe).await.map_err(|_| lost("it went silent"))??.busy)
    }
}
