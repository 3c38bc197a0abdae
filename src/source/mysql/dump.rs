//! One connection's events, each checked, and the file and offset that they have reached.
//!
//! `mysql_async` checks no CRC, and passes over a compressed transaction that it cannot inflate. Both are caught here.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use mysql_async::binlog::BinlogChecksumAlg;
use mysql_async::binlog::events::{Event, TransactionPayloadEvent};
use mysql_async::{BinlogStream, BinlogStreamRequest, Sid};
use tokio::time::timeout;

use super::place::{FILE_START, Place};
use super::server::{Server, garbled};
use crate::client::mysql::fault::{Fault, lost};
use crate::client::mysql::literal;
use crate::error::{Error, ErrorKind, Result};

const HEARTBEAT: Duration = Duration::from_millis(250);
/// Long enough for the server to find a GTID in a large file.
const SILENCE: Duration = Duration::from_secs(15);

/// The types of events.
pub mod kind {
    pub const QUERY: u8 = 2;
    pub const ROTATE: u8 = 4;
    pub const FORMAT: u8 = 15;
    pub const XID: u8 = 16;
    pub const LOAD: u8 = 18;
    pub const TABLE_MAP: u8 = 19;
    pub const INCIDENT: u8 = 26;
    pub const HEARTBEAT: u8 = 27;
    pub const GTID: u8 = 33;
    pub const ANONYMOUS_GTID: u8 = 34;
    pub const XA_PREPARE: u8 = 38;
    pub const PAYLOAD: u8 = 40;
    pub const HEARTBEAT_2: u8 = 41;
    pub const TAGGED_GTID: u8 = 42;
    pub const MARIADB_GTID: u8 = 162;
    pub const COMPRESSED_QUERY: u8 = 165;

    /// Those that change no row: a stop, values and files for a statement that follows, comments, lists of GTIDs, and
    /// the notes of group replication, checkpoints and encryption.
    pub const HARMLESS: &[u8] =
        &[3, ROTATE, 5, 9, 11, 13, 14, FORMAT, 17, 28, 29, 35, 36, 37, PAYLOAD, 160, 161, 163, 164];
}

/// The CRC-32 of any bytes that end in their own.
const CRC_WITH_ITS_SUM: u32 = 0x2144_df1c;
const ARTIFICIAL: u16 = 0x20;
pub const IGNORABLE: u16 = 0x80;

pub struct Dump {
    stream: BinlogStream,
    pub file: String,
    /// When that was begun.
    pub born: u32,
    /// Where the last event began and ended, counted past the 32 bits that events have for it.
    pub start: u64,
    pub offset: u64,
    /// The bytes of a compressed transaction's events that are still to come.
    inflated: u64,
}

impl Dump {
    /// Starts by the place's GTIDs if it has them.
    pub async fn open(server: &Server, at: &Place) -> Result<Self> {
        let mut sql = server.connect().await?;
        let period = HEARTBEAT.as_nanos();
        // A reader may stay away for hours under back-pressure.
        let mut setup = format!(
            "SET @master_heartbeat_period = {period}, @source_heartbeat_period = {period}, @mariadb_slave_capability = 4,
                 net_write_timeout = 31536000"
        );
        // The server ends a dump when another comes with the same id.
        let mut request = BinlogStreamRequest::new(fastrand::u32(1 << 30..1 << 31)).with_pos(FILE_START);
        match at.gtids.as_ref().map(ToString::to_string) {
            None => request = request.with_filename(at.file.as_bytes()).with_pos(at.offset),
            Some(set) if sql.is_mariadb => {
                setup += &format!(", @slave_connect_state = {}, @slave_gtid_strict_mode = 1", literal(&set))
            }
            Some(set) => {
                let servers =
                    set.split(',').filter(|it| !it.is_empty()).map(str::parse).collect::<Result<Vec<Sid<'_>>, _>>();
                request = request.with_gtid().with_gtid_set(servers.map_err(garbled)?);
            }
        }
        sql.rows(&setup).await.map_err(|fault| fault.error)?;
        let stream = timeout(SILENCE, sql.conn.get_binlog_stream(request)).await.map_err(|_| lost("it went silent"))?;
        let stream = stream.map_err(|error| server.explain(Fault::from(error).error))?;
        Ok(Self { stream, file: at.file.clone(), born: 0, start: at.offset, offset: at.offset, inflated: 0 })
    }

    pub async fn birth_of(server: &Server, file: &str) -> Result<u32> {
        let mut dump = Self::open(server, &Place { file: file.to_owned(), offset: FILE_START, gtids: None }).await?;
        while dump.next().await.map_err(|error| server.explain(error))?.header().event_type_raw() != kind::FORMAT {}
        Ok(dump.born)
    }

    pub async fn next(&mut self) -> Result<Event> {
        if let Some(event) = self.ready() {
            return event;
        }
        let event = timeout(SILENCE, self.stream.next()).await.map_err(|_| lost("it went silent"))?;
        self.check(event)
    }

    /// The next event, if it has arrived.
    #[inline]
    pub fn ready(&mut self) -> Option<Result<Event>> {
        match self.stream.next().now_or_never() {
            None if self.inflated > 0 => Some(Err(self.damaged("a compressed transaction that cannot be inflated"))),
            event => Some(self.check(event?)),
        }
    }

    fn damaged(&self, what: &str) -> Error {
        garbled(format_args!("{what} in {} after offset {}", self.file, self.start))
    }

    #[inline]
    fn check(&mut self, event: Option<mysql_async::Result<Event>>) -> Result<Event> {
        let event =
            event.ok_or_else(|| lost("the server is shutting down"))?.map_err(|error| match Fault::from(error) {
                Fault { code: Some(_), error } if error.kind() == ErrorKind::HistoryGone => {
                    error.about("the binary log cannot be read on")
                }
                fault => fault.error,
            })?;
        let header = event.header();
        let (size, end) = (u64::from(header.event_size()), header.log_pos());
        if self.inflated > 0 {
            let left = self.inflated.checked_sub(size).filter(|_| end == 0);
            self.inflated = left.ok_or_else(|| self.damaged("a compressed transaction that cannot be inflated"))?;
            return Ok(event);
        }
        if let (Ok(Some(crc @ BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32)), Some(sum)) =
            (event.footer().get_checksum_alg(), event.checksum())
            && event.calc_checksum(crc) != u32::from_le_bytes(sum)
        {
            return Err(self.damaged("an event that fails its checksum"));
        }
        self.start = self.offset;
        match header.event_type_raw() {
            kind::ROTATE => {
                let (offset, file) = event.data().split_first_chunk().ok_or_else(|| self.damaged("a short event"))?;
                // The first comes before the event that says whether there are checksums, and MariaDB's has one.
                let is_summed = event.checksum().is_none()
                    && event.calc_checksum(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32) == CRC_WITH_ITS_SUM;
                let file = file.split_last_chunk::<4>().filter(|_| is_summed).map_or(file, |(name, _)| name);
                (self.file, self.offset) = (String::from_utf8_lossy(file).into_owned(), u64::from_le_bytes(*offset));
                self.born = 0;
                return Ok(event);
            }
            kind::FORMAT => self.born = header.timestamp(),
            kind::HEARTBEAT | kind::HEARTBEAT_2 => return Ok(event),
            kind::PAYLOAD => {
                let payload = event.read_event::<TransactionPayloadEvent<'_>>();
                self.inflated = payload.map_or(0, |payload| payload.uncompressed_size());
                if self.inflated == 0 {
                    return Err(self.damaged("a compressed transaction that cannot be read"));
                }
            }
            _ => {}
        }
        let is_repeated = header.event_type_raw() == kind::FORMAT && end == 0;
        if !is_repeated && header.flags_raw() & ARTIFICIAL == 0 {
            self.offset = end_of(self.offset, size, end);
            self.start = self.offset.saturating_sub(size);
        }
        Ok(event)
    }
}

/// Where an event of this size ends, if the last one ended at `offset`. Its own `end` wraps around, is 0 inside newer
/// MariaDB's transactions, and lies further on where the server has left events out.
pub fn end_of(offset: u64, size: u64, end: u32) -> u64 {
    let counted = offset.saturating_add(size);
    if end == 0 { counted } else { counted.saturating_add(end.wrapping_sub(counted as u32).into()) }
}
