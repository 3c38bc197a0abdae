//! Groups events into transactions, gives each its position, and holds back what may yet be undone.
//!
//! It does no I/O on the server. What it lets through has committed.

use std::collections::HashMap;

use mysql_async::binlog::events::{Event, EventData};

use super::cursor::Cursor;
use super::dump::{Dump, IGNORABLE, kind};
use super::gtid::Gtid;
use super::place::Place;
use super::query::Query;
use super::rows::row_event;
use super::server::garbled;
use super::spool::Spool;
use super::statement::Control;
use crate::change::{Position, Transaction};
use crate::error::{Error, ErrorKind, Result};

/// What an event calls for.
pub enum Step {
    /// It is to be applied to the open transaction.
    Apply,
    Begin(Transaction),
    /// The transaction ends, once the event has been applied if `with_event`, and then the spooled ones.
    Commit {
        with_event: bool,
        spooled: Option<Spool>,
    },
    /// The same, for an XA transaction that was prepared before this read began.
    CommitEarlier(String),
    /// The transaction ends, and what was applied of it never happened.
    Undo,
    /// Nothing after it can be trusted. The text reads like "an incident".
    Stop(String),
    /// The log has moved on, between transactions.
    Advance,
    Heartbeat,
    Nothing,
}

struct Open {
    /// Where it began.
    start: Option<Place>,
    /// Without that, its first statement ends it.
    is_block: bool,
    spool: Option<Spool>,
    xid: String,
    gtids_before: Option<super::gtid::Gtids>,
}

pub struct Transactions {
    /// After the last whole transaction, but with the GTID of an open one.
    pub place: Place,
    open: Option<Open>,
    /// The XA transactions that have no outcome yet, each with where it began.
    pub prepared: HashMap<String, (Place, Spool)>,
}

const STANDALONE: u8 = 1;
const PREPARED_XA: u8 = 64;

impl Transactions {
    pub fn new(place: Place) -> Self {
        Self { place, open: None, prepared: HashMap::new() }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// The position that the next transaction has at least.
    pub fn next_position(&self) -> Position {
        let position = self.place.position();
        Position::new(position.generation(), position.offset().saturating_add(1))
    }

    pub fn oldest_prepared(&self) -> Option<&Place> {
        self.prepared.values().map(|(place, _)| place).min_by_key(|place| place.position())
    }

    /// `dump` is where the event came from.
    #[inline]
    pub fn step(&mut self, event: &Event, dump: &Dump) -> Result<Step> {
        let (header, data) = (event.header(), event.data());
        let step = match (header.event_type_raw(), &mut self.open) {
            (kind::HEARTBEAT | kind::HEARTBEAT_2, _) => return Ok(Step::Heartbeat),
            (kind::GTID | kind::ANONYMOUS_GTID | kind::TAGGED_GTID | kind::MARIADB_GTID, None) => {
                return self.begin(event, dump);
            }
            (kind::XID, Some(open)) => Step::Commit { with_event: false, spooled: open.spool.take() },
            (kind::XA_PREPARE, Some(open)) if data.first() == Some(&1) => {
                Step::Commit { with_event: false, spooled: open.spool.take() }
            }
            (kind::XA_PREPARE, Some(open)) => {
                let prepared =
                    open.start.take().zip(open.spool.take()).ok_or_else(|| garbled("an XA PREPARE without a start"))?;
                self.prepared.insert(std::mem::take(&mut open.xid), prepared);
                Step::Commit { with_event: false, spooled: None }
            }
            (kind @ (kind::QUERY | kind::COMPRESSED_QUERY), Some(_)) => self.statement(kind, data)?,
            (kind, Some(open)) if kind == kind::TABLE_MAP || kind == kind::LOAD || row_event(kind).is_some() => {
                open.pass(kind, data)?
            }
            (kind::INCIDENT, _) => Step::Stop("an incident, which says that changes are missing from it".to_owned()),
            (kind, open) if kind::HARMLESS.contains(&kind) || header.flags_raw() & IGNORABLE != 0 => {
                if open.is_some() {
                    Step::Nothing
                } else {
                    Step::Advance
                }
            }
            (kind, _) => Step::Stop(format!("an event of type {kind} that cannot be understood where it stands")),
        };
        if matches!(step, Step::Commit { .. } | Step::CommitEarlier(_) | Step::Undo | Step::Advance) {
            self.open = None;
            self.place.file.clone_from(&dump.file);
            self.place.offset = dump.offset;
        }
        Ok(step)
    }

    fn begin(&mut self, event: &Event, dump: &Dump) -> Result<Step> {
        let (header, mut flags) = (event.header(), STANDALONE);
        let mut commit_micros = i64::from(header.timestamp()) * 1_000_000;
        let parsed = (header.event_type_raw() != kind::MARIADB_GTID).then(|| event.read_data().ok().flatten());
        let gtid = match &parsed {
            None => {
                let mut data = Cursor(event.data());
                let (sequence, domain) = data.le(8).zip(data.le(4)).ok_or_else(|| garbled("a short GTID"))?;
                flags = data.byte().unwrap_or(0);
                Some((Gtid::MariaDb { domain: domain as u32, server: header.server_id(), sequence }, sequence))
            }
            Some(Some(EventData::GtidEvent(gtid))) => {
                commit_micros = gtid.immediate_commit_timestamp().cast_signed();
                let (server, tag) = (u128::from_be_bytes(gtid.sid()), gtid.tag().map_or("", |tag| tag.as_str()));
                Some((Gtid::MySql { server, tag, number: gtid.gno() }, gtid.gno()))
            }
            Some(Some(EventData::AnonymousGtidEvent(anonymous))) => {
                commit_micros = anonymous.0.immediate_commit_timestamp().cast_signed();
                None
            }
            Some(_) => return Err(garbled("a GTID that cannot be read")),
        };
        self.place.file.clone_from(&dump.file);
        self.place.offset = dump.start;
        let (mut position, gtids_before) = (self.next_position(), self.place.gtids.clone());
        if let Some(gtids) = &mut self.place.gtids {
            gtid.iter().for_each(|(gtid, _)| gtids.add(gtid));
            if self.place.position() < position {
                let cause = format!(
                    "a transaction in {} at {} has no GTID, or one that is out of order",
                    dump.file, dump.start
                );
                let remedy =
                    "keep gtid_mode or gtid_strict_mode on, or use a new changefeed with position=file in its URI";
                return Err(Error::new(ErrorKind::Prerequisite, cause, remedy));
            }
            position = self.place.position();
        }
        let open = self.open.insert(Open {
            start: None,
            is_block: flags & STANDALONE == 0,
            spool: None,
            xid: String::new(),
            gtids_before,
        });
        if flags & PREPARED_XA != 0 {
            open.start_xa(&self.place);
        }
        Ok(Step::Begin(Transaction { position, commit_micros, id: gtid.map_or(0, |(_, number)| number) }))
    }

    fn statement(&mut self, kind: u8, data: &[u8]) -> Result<Step> {
        let query = Query::read(kind, data).ok_or_else(|| garbled("a statement that cannot be read"))?;
        let Some(open) = &mut self.open else { return Ok(Step::Nothing) };
        let Some(control) = Control::of(&query) else {
            return if open.is_block {
                open.pass(kind, data)
            } else {
                Ok(Step::Commit { with_event: true, spooled: None })
            };
        };
        match control {
            Control::Begin => open.is_block = true,
            Control::XaStart => open.start_xa(&self.place),
            Control::XaEnd(xid) => open.xid = xid,
            // What is rolled back stays in the log if the transaction has also changed a table that cannot roll back.
            Control::Savepoint(name) => open.spool.get_or_insert_with(Spool::new).mark(&name),
            Control::RollbackTo(name) => {
                if !open.spool.as_mut().map_or(Ok(false), |spool| spool.roll_back(&name))? {
                    return Ok(Step::Stop(format!("a rollback to {name}, which is no savepoint")));
                }
            }
            Control::Commit => return Ok(Step::Commit { with_event: false, spooled: open.spool.take() }),
            Control::Rollback => return Ok(Step::Undo),
            Control::XaCommit(xid) => {
                let commit = |(_, spool)| Step::Commit { with_event: false, spooled: Some(spool) };
                return Ok(self.prepared.remove(&xid).map_or(Step::CommitEarlier(xid), commit));
            }
            Control::XaRollback(xid) => {
                self.prepared.remove(&xid);
                return Ok(Step::Commit { with_event: false, spooled: None });
            }
        }
        Ok(Step::Nothing)
    }
}

impl Open {
    fn start_xa(&mut self, place: &Place) {
        self.start = Some(Place { gtids: self.gtids_before.take(), ..place.clone() });
        (self.is_block, self.spool) = (true, Some(Spool::new()));
    }

    #[inline]
    fn pass(&mut self, kind: u8, data: &[u8]) -> Result<Step> {
        self.spool.as_mut().map_or(Ok(Step::Apply), |spool| spool.push(kind, data).map(|()| Step::Nothing))
    }
}
