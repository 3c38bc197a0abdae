//! The replication stream's messages, and within them those of pgoutput protocol 1. Damaged bytes give `None`.

use bytes::{Buf, BufMut};

use crate::change::TableName;

/// From 1970 to 2000, where PostgreSQL's clock starts.
const EPOCH_MICROS: i64 = 946_684_800_000_000;

/// What one CopyData message holds. Times are the server's, in microseconds since 1970.
pub enum Frame<'a> {
    Data { sent_micros: i64, message: Message<'a> },
    Keepalive { decoded: u64, sent_micros: i64, wants_reply: bool },
}

pub enum Message<'a> {
    Begin {
        commit_lsn: u64,
        commit_micros: i64,
        xid: u32,
    },
    Commit {
        end_lsn: u64,
        commit_micros: i64,
    },
    Relation(Box<Relation>),
    /// An insert has only `new`, and a delete only `old`.
    Row {
        relation: u32,
        kind: RowKind,
        old: Option<Tuple<'a>>,
        new: Option<Tuple<'a>>,
    },
    Truncate(Vec<u32>),
    /// It changes no table.
    Aside,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowKind {
    Insert,
    Update,
    Delete,
}

/// A table as it was when the rows that follow were written.
#[derive(Clone, Debug)]
pub struct Relation {
    pub id: u32,
    pub name: TableName,
    /// REPLICA IDENTITY FULL, under which every column is flagged as identity.
    pub full: bool,
    pub columns: Vec<Attribute>,
}

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Attribute {
    pub name: String,
    pub type_id: u32,
    pub modifier: i32,
    #[serde(default)]
    pub identity: bool,
}

/// A row's values, already checked to be whole.
#[derive(Clone, Copy)]
pub struct Tuple<'a> {
    /// Only the replica identity was logged, and the other columns are padded with NULL.
    pub identity_only: bool,
    pub len: usize,
    bytes: &'a [u8],
}

#[derive(Clone, Copy)]
pub enum Datum<'a> {
    Null,
    Unchanged,
    Text(&'a [u8]),
}

impl<'a> Tuple<'a> {
    #[inline]
    fn parse(bytes: &mut &'a [u8], identity_only: bool) -> Option<Self> {
        let len = usize::from(bytes.try_get_u16().ok()?);
        let all = *bytes;
        for _ in 0..len {
            datum(bytes)?;
        }
        Some(Self { identity_only, len, bytes: all.get(..all.len() - bytes.len())? })
    }

    /// Each value, with the offset at which [`at`](Self::at) finds it again.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = (usize, Datum<'a>)> {
        let mut rest = self.bytes;
        std::iter::from_fn(move || Some((self.bytes.len() - rest.len(), datum(&mut rest)?)))
    }

    pub fn at(self, offset: usize) -> Option<Datum<'a>> {
        datum(&mut self.bytes.get(offset..)?)
    }
}

#[inline]
fn datum<'a>(bytes: &mut &'a [u8]) -> Option<Datum<'a>> {
    match bytes.try_get_u8().ok()? {
        b'n' => Some(Datum::Null),
        b'u' => Some(Datum::Unchanged),
        b't' => {
            let length = bytes.try_get_u32().ok()? as usize;
            bytes.split_off(..length).map(Datum::Text)
        }
        _ => None,
    }
}

#[inline]
fn time(bytes: &mut &[u8]) -> Option<i64> {
    Some(bytes.try_get_i64().ok()?.saturating_add(EPOCH_MICROS))
}

fn string(bytes: &mut &[u8]) -> Option<String> {
    let text = bytes.split_off(..memchr::memchr(0, bytes)?)?;
    bytes.split_off_first();
    Some(String::from_utf8_lossy(text).into_owned())
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let bytes = &mut bytes;
        match bytes.try_get_u8().ok()? {
            b'w' => {
                // A row's own LSN neither orders nor identifies it.
                bytes.split_off(..16)?;
                Some(Self::Data { sent_micros: time(bytes)?, message: Message::parse(bytes)? })
            }
            b'k' => Some(Self::Keepalive {
                decoded: bytes.try_get_u64().ok()?,
                sent_micros: time(bytes)?,
                wants_reply: bytes.try_get_u8().ok()? != 0,
            }),
            _ => None,
        }
    }
}

impl<'a> Message<'a> {
    #[inline]
    fn parse(bytes: &mut &'a [u8]) -> Option<Self> {
        let message = match bytes.try_get_u8().ok()? {
            b'B' => Self::Begin {
                commit_lsn: bytes.try_get_u64().ok()?,
                commit_micros: time(bytes)?,
                xid: bytes.try_get_u32().ok()?,
            },
            b'C' => {
                bytes.split_off(..9)?;
                Self::Commit { end_lsn: bytes.try_get_u64().ok()?, commit_micros: time(bytes)? }
            }
            b'I' => Self::row(bytes, RowKind::Insert)?,
            b'U' => Self::row(bytes, RowKind::Update)?,
            b'D' => Self::row(bytes, RowKind::Delete)?,
            b'R' => Self::Relation(Box::new(Relation::parse(bytes)?)),
            b'T' => {
                let count = bytes.try_get_u32().ok()?;
                bytes.split_off_first()?;
                Self::Truncate((0..count).map(|_| bytes.try_get_u32().ok()).collect::<Option<_>>()?)
            }
            // An origin, a type's name, a logical message, or the abort of a transaction that was never sent.
            b'O' | b'Y' | b'M' | b'A' => return Some(Self::Aside),
            _ => return None,
        };
        bytes.is_empty().then_some(message)
    }

    #[inline]
    fn row(bytes: &mut &'a [u8], kind: RowKind) -> Option<Self> {
        let relation = bytes.try_get_u32().ok()?;
        let mut tuple = |markers: &[u8]| {
            let marker = *bytes.first().filter(|marker| markers.contains(marker))?;
            bytes.advance(1);
            Some(Tuple::parse(bytes, marker == b'K'))
        };
        let (old, new) = match (kind, tuple(b"KO"), tuple(b"N")) {
            (RowKind::Insert | RowKind::Update, None, Some(new)) => (None, Some(new?)),
            (RowKind::Update, Some(old), Some(new)) => (Some(old?), Some(new?)),
            (RowKind::Delete, Some(old), None) => (Some(old?), None),
            _ => return None,
        };
        Some(Self::Row { relation, kind, old, new })
    }
}

impl Relation {
    fn parse(bytes: &mut &[u8]) -> Option<Self> {
        let id = bytes.try_get_u32().ok()?;
        let name = TableName::new(string(bytes)?, string(bytes)?);
        let full = bytes.try_get_u8().ok()? == b'f';
        let count = bytes.try_get_u16().ok()?;
        let attribute = |_| {
            Some(Attribute {
                identity: bytes.try_get_u8().ok()? & 1 != 0,
                name: string(bytes)?,
                type_id: bytes.try_get_u32().ok()?,
                modifier: bytes.try_get_i32().ok()?,
            })
        };
        Some(Self { id, name, full, columns: (0..count).map(attribute).collect::<Option<_>>()? })
    }
}

/// Appends a standby status update, as a whole CopyData message. A `flushed` of 0 confirms nothing.
pub fn status_update(out: &mut impl BufMut, received: u64, flushed: u64, wants_reply: bool) {
    out.put_u8(b'd');
    out.put_u32(38);
    out.put_u8(b'r');
    out.put_u64(received);
    out.put_u64(flushed);
    out.put_u64(flushed);
    // The server only displays our clock.
    out.put_i64(jiff::Timestamp::now().as_microsecond() - EPOCH_MICROS);
    out.put_u8(wants_reply.into());
}
