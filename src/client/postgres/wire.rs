//! One open connection: its messages, and statements with text results. Replication uses it too.
//!
//! Every wait has a deadline. A connection whose call was dropped or failed halfway is never idle again.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use futures_util::FutureExt;
use postgres_protocol::IsNull;
use postgres_protocol::message::frontend;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use socket2::Socket;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::time::timeout;

use super::fault::{Fault, Outcome, Step, garbled, lost};
use super::settings::Settings;
use crate::error::{Error, Result};

/// A query whose parameters have no more bytes than this is prepared. Its plan is made anew after so many uses, since the
/// catalog may have grown.
const SHORT_PARAMETERS: usize = 160;
const PLAN_USES: u32 = 300;
/// Longer than the session's `statement_timeout`, so that a live server speaks first.
const ANSWER_DEADLINE: Duration = Duration::from_secs(35);
const GOODBYE_DEADLINE: Duration = Duration::from_secs(2);
/// The most that one `fill` gathers, unless a single message is larger.
pub const READ_BYTES: usize = 256 << 10;
const HEADER: usize = 5;
/// The formats of a parameter.
const TEXT: i16 = 0;
pub const BINARY: i16 = 1;

pub trait Transport: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Transport for T {}

/// The receiving half. Messages are lent from its buffer, never copied.
pub struct Inbox {
    socket: ReadHalf<Box<dyn Transport>>,
    buffer: BytesMut,
    /// The length of the message that was lent last.
    lent: usize,
    /// How far the buffer has grown, for one large message or for a backlog.
    allocated: usize,
    /// A second handle on the socket, for its options. A Unix socket has none.
    tcp: Option<Socket>,
    /// How long it waits for a byte of an answer.
    pub patience: Duration,
}

impl Inbox {
    /// Lets go of the last message, and says whether another has arrived whole.
    #[inline]
    pub fn ready(&mut self) -> Result<bool> {
        self.buffer.advance(std::mem::take(&mut self.lent));
        let Some(&[_, a, b, c, d]) = self.buffer.first_chunk() else { return Ok(false) };
        match usize::try_from(i32::from_be_bytes([a, b, c, d])) {
            Ok(length @ 4..) => {
                self.lent = if length < self.buffer.len() { length + 1 } else { 0 };
                Ok(self.lent > 0)
            }
            _ => Err(garbled("a message of impossible length")),
        }
    }

    /// The tag and body of the message that `ready` announced.
    #[inline]
    pub fn message(&self) -> (u8, &[u8]) {
        (self.buffer.first().copied().unwrap_or_default(), self.buffer.get(HEADER..self.lent).unwrap_or_default())
    }

    pub fn is_tcp(&self) -> bool {
        self.tcp.is_some()
    }

    /// Fixes the size of the receive buffer if the server is on this machine, and says whether it did.
    pub fn narrow_if_loopback(&self, bytes: usize) -> bool {
        let is_loopback =
            |tcp: &&Socket| tcp.peer_addr().ok().and_then(|it| it.as_socket()).is_some_and(|it| it.ip().is_loopback());
        self.tcp.as_ref().filter(is_loopback).is_some_and(|tcp| tcp.set_recv_buffer_size(bytes).is_ok())
    }

    /// Has the kernel put its next acknowledgements off. It is only a hint, and wears off by itself.
    pub fn delay_acks(&self) {
        #[cfg(target_os = "linux")]
        self.tcp.iter().for_each(|socket| drop(socket.set_tcp_quickack(false)));
    }

    /// Waits for bytes, takes what else has already arrived, and gives their number. It is cancel-safe.
    pub async fn fill(&mut self) -> Result<usize> {
        self.fill_up_to(READ_BYTES).await
    }

    /// As [`fill`](Self::fill). It gives less than `bytes` only if it has emptied the socket.
    pub async fn fill_up_to(&mut self, bytes: usize) -> Result<usize> {
        if self.allocated > 4 * bytes && self.buffer.len() < bytes {
            self.allocated = 0;
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        self.buffer.reserve(bytes);
        self.allocated = self.allocated.max(self.buffer.capacity());
        let mut total = match self.socket.read_buf(&mut self.buffer).await.map_err(lost)? {
            0 => return Err(lost("the server closed it")),
            count => count,
        };
        // TLS gives a few kilobytes a call. An error here comes again with the next `fill`.
        while total < bytes
            && let Some(Ok(count @ 1..)) =
                tokio::task::unconstrained(self.socket.read_buf(&mut self.buffer)).now_or_never()
        {
            total += count;
        }
        Ok(total)
    }

    pub async fn next(&mut self) -> Result<(u8, &[u8])> {
        while !self.ready()? {
            timeout(self.patience, self.fill()).await.map_err(|_| lost("the server did not answer in time"))??;
        }
        Ok(self.message())
    }
}

/// The sending half.
pub struct Outbox {
    socket: WriteHalf<Box<dyn Transport>>,
}

impl Outbox {
    pub async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut bytes = BytesMut::new();
        write(&mut bytes).map_err(|why| {
            Error::config(format!("cannot send that to PostgreSQL: {why}"), "remove any %00 from the URI")
        })?;
        timeout(ANSWER_DEADLINE, self.write(&bytes)).await.map_err(|_| lost("the server does not read"))?
    }

    /// It has no deadline, so the caller must be waiting for an answer meanwhile.
    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.socket.write_all(bytes).await.map_err(lost)?;
        self.socket.flush().await.map_err(lost)
    }

    /// Tells the server to end the session, which may already be over.
    pub async fn hang_up(&mut self) {
        let goodbye = async {
            let terminate = |out: &mut BytesMut| {
                frontend::terminate(out);
                Ok(())
            };
            self.send(terminate).await.ok();
            self.socket.shutdown().await.ok();
        };
        timeout(GOODBYE_DEADLINE, goodbye).await.ok();
    }
}

/// What is known of the session once it is open.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Facts {
    /// The major version.
    pub version: u32,
    pub pid: i32,
    pub database_id: u32,
    /// The digits after the point in a `money` value.
    pub money_scale: u8,
}

pub struct Connection {
    pub inbox: Inbox,
    pub outbox: Outbox,
    pub facts: Facts,
    pub settings: Arc<Settings>,
    /// No statement is running and no transaction is open.
    idle: bool,
    /// The number in each prepared query's name, and how often it has run.
    prepared: HashMap<String, (u64, u32)>,
    last_prepared: u64,
}

/// One result row's values, as text.
#[derive(Clone)]
pub struct Values<'a>(&'a [u8]);

impl<'a> Values<'a> {
    /// Those in the body of a DataRow.
    pub fn of(body: &'a [u8]) -> Self {
        Self(body.get(2..).unwrap_or_default())
    }
}

impl<'a> Iterator for Values<'a> {
    type Item = Option<&'a [u8]>;

    fn next(&mut self) -> Option<Self::Item> {
        match usize::try_from(self.0.try_get_i32().ok()?) {
            Ok(length) => self.0.split_off(..length).map(Some),
            Err(_) => Some(None),
        }
    }
}

impl Connection {
    pub fn new(transport: Box<dyn Transport>, settings: Arc<Settings>, tcp: Option<Socket>) -> Self {
        let (read, write) = tokio::io::split(transport);
        let inbox =
            Inbox { socket: read, buffer: BytesMut::new(), lent: 0, allocated: 0, tcp, patience: ANSWER_DEADLINE };
        let (facts, idle, prepared, last_prepared) = Default::default();
        Self { inbox, outbox: Outbox { socket: write }, facts, settings, idle, prepared, last_prepared }
    }

    /// Whether it can take a statement. A server speaks unasked only to say goodbye.
    pub fn is_usable(&mut self) -> bool {
        self.idle && self.inbox.ready() == Ok(false) && self.inbox.fill().now_or_never().is_none()
    }

    /// Runs statements that take no parameters, or a replication command. Gives the last row.
    pub async fn execute(&mut self, step: Step, sql: &str) -> Outcome<Vec<String>> {
        self.ask(sql).await?;
        let mut last = Vec::new();
        self.results(step, |values| {
            last = values.map(|value| String::from_utf8_lossy(value.unwrap_or_default()).into_owned()).collect();
            Ok(())
        })
        .await?;
        Ok(last)
    }

    /// Runs one statement with bound parameters, and hands each row to `row`.
    pub async fn each(
        &mut self,
        step: Step,
        sql: &str,
        parameters: &[&str],
        row: impl FnMut(Values<'_>) -> Result<()>,
    ) -> Outcome<()> {
        self.idle = false;
        self.outbox.send(|out| statement(sql, TEXT, parameters.iter().map(|text| text.as_bytes()), out)).await?;
        self.results(step, row).await
    }

    /// Runs a SELECT and reads its rows by column name. They travel as JSON, in which an `oid` is a string: cast
    /// one to `int8`.
    pub async fn query<T: DeserializeOwned>(&mut self, sql: &str, parameters: &[&str]) -> Outcome<Vec<T>> {
        let (sql, mut rows) = (format!("SELECT to_json(result) FROM ({sql}) result"), Vec::new());
        let row = |mut values: Values<'_>| {
            rows.push(from_json(&String::from_utf8_lossy(values.next().flatten().unwrap_or_default()))?);
            Ok(())
        };
        // Planning is most of the work of a query about one table, and a plan for one would not suit many.
        match parameters.iter().map(|text| text.len()).sum() {
            1..=SHORT_PARAMETERS => self.each_prepared(sql, parameters, row).await?,
            _ => self.each(Step::Query, &sql, parameters, row).await?,
        }
        Ok(rows)
    }

    async fn each_prepared(
        &mut self,
        sql: String,
        parameters: &[&str],
        row: impl FnMut(Values<'_>) -> Result<()>,
    ) -> Outcome<()> {
        let (number, uses) = self.prepared.remove(&sql).unwrap_or_else(|| {
            self.last_prepared += 1;
            (self.last_prepared, 0)
        });
        let name = format!("tidemill_{number}");
        let write = |out: &mut BytesMut| {
            if uses == 0 {
                frontend::close(b'S', &name, out)?;
                frontend::parse(&name, &sql, [], out)?;
            }
            execution(&name, TEXT, parameters.iter().map(|text| text.as_bytes()), out)
        };
        self.idle = false;
        self.outbox.send(write).await?;
        let outcome = self.results(Step::Query, row).await;
        self.prepared.insert(sql, (number, if outcome.is_ok() { (uses + 1) % PLAN_USES } else { 0 }));
        outcome
    }

    /// As [`query`](Self::query), for a SELECT that gives one row.
    pub async fn one<T: DeserializeOwned>(&mut self, sql: &str, parameters: &[&str]) -> Outcome<T> {
        Ok(self.query(sql, parameters).await?.pop().ok_or_else(|| garbled("no row where one was due"))?)
    }

    /// Sends a query whose rows [`take_rows`](Self::take_rows) is to read.
    pub async fn ask(&mut self, sql: &str) -> Result<()> {
        self.idle = false;
        self.outbox.send(|out| frontend::query(sql, out)).await
    }

    async fn results(&mut self, step: Step, mut row: impl FnMut(Values<'_>) -> Result<()>) -> Outcome<()> {
        self.take_rows(step, |values| row(values).map(|()| true)).await.map(drop)
    }

    /// Reads until the server is ready for more, or has begun to stream. True if `row` has asked for a pause before.
    pub async fn take_rows(&mut self, step: Step, mut row: impl FnMut(Values<'_>) -> Result<bool>) -> Outcome<bool> {
        let mut fault = None;
        loop {
            match self.inbox.next().await {
                Ok((b'D', body)) if !row(Values::of(body))? => return Ok(true),
                Ok((b'E', body)) => fault = Some(Fault::from_server(body, step, &self.settings)),
                Ok((b'W', _)) => return Ok(false),
                Ok((b'Z', status)) => {
                    self.idle = status == b"I";
                    return fault.map_or(Ok(false), Err);
                }
                Ok(_) => {}
                Err(error) => return Err(fault.unwrap_or_else(|| error.into())),
            }
        }
    }

    /// Names the running database. A clone has the same system identifier, and started at another time.
    pub async fn instance(&mut self) -> Outcome<String> {
        let query = "SELECT current_database(), extract(epoch FROM pg_postmaster_start_time()),
                            current_setting('port')";
        Ok(self.execute(Step::Query, query).await?.join(" "))
    }

    /// Ends the session, and waits until the server has let go of its locks and temporary slots.
    pub async fn close(mut self) {
        self.outbox.hang_up().await;
        timeout(GOODBYE_DEADLINE, async { while self.inbox.next().await.is_ok() {} }).await.ok();
    }
}

/// The messages that run one statement with its parameters.
pub fn statement<'a>(
    sql: &str,
    format: i16,
    parameters: impl Iterator<Item = &'a [u8]>,
    out: &mut BytesMut,
) -> io::Result<()> {
    frontend::parse("", sql, [], out)?;
    execution("", format, parameters, out)
}

fn execution<'a>(
    name: &str,
    format: i16,
    parameters: impl Iterator<Item = &'a [u8]>,
    out: &mut BytesMut,
) -> io::Result<()> {
    let write = |bytes: &[u8], out: &mut BytesMut| {
        out.extend_from_slice(bytes);
        Ok(IsNull::No)
    };
    frontend::bind("", name, [format], parameters, write, [], out).map_err(|_| io::ErrorKind::InvalidInput)?;
    frontend::execute("", 0, out)?;
    frontend::sync(out);
    Ok(())
}

pub fn from_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|why| garbled(format_args!("a catalog row that cannot be read: {why}")))
}

/// An array parameter of numbers.
pub fn array<T: Display>(numbers: impl IntoIterator<Item = T>) -> String {
    format!("{{{}}}", numbers.into_iter().map(|number| number.to_string()).collect::<Vec<_>>().join(","))
}
