//! Reads one connection's transactions into blocks.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;

use super::catalog;
use super::ddl::{Context, Ddl};
use super::dump::{Dump, kind};
use super::place::{self, FILE_START, Place, Token};
use super::query::Query;
use super::rows::Rows;
use super::server::{Facts, Server, garbled};
use super::spool::{Replay, Spool};
use super::statement::{AS_STATEMENT, Statement};
use super::transactions::{Step, Transactions};
use crate::change::{BlockBuilder, Op, Piece, Position, Table, TableId, Transaction, Watermark};
use crate::client::START_OVER;
use crate::error::{Error, ErrorKind, Result};
use crate::source::{ChangeStream, Event};

const ALL: RangeInclusive<TableId> = TableId(0)..=TableId(u64::MAX);

pub struct Stream {
    server: Arc<Server>,
    facts: Facts,
    dump: Dump,
    transactions: Transactions,
    rows: Rows,
    builder: BlockBuilder,
    /// Transactions up to here were delivered before this read.
    after: Position,
    /// The one that began last, and the tables that it has changed or broken.
    transaction: Transaction,
    changed: BTreeSet<TableId>,
    reported: BTreeSet<TableId>,
    broken: VecDeque<Event>,
    /// When the last event's statement began, in seconds since 1970.
    began: u32,
    /// The held events of a transaction that has committed.
    replay: Option<Replay>,
    /// XA transactions that were prepared before this read began.
    earlier: HashMap<String, Spool>,
}

#[async_trait]
impl ChangeStream for Stream {
    async fn next(&mut self) -> Result<Event> {
        loop {
            // A break follows the transactions before it, and comes before the watermark of its own.
            if let Some(event) = self.broken.pop_front().or_else(|| self.builder.full().map(Event::Block)) {
                return Ok(event);
            }
            if let Some(replay) = &mut self.replay {
                match replay.next()? {
                    Some((kind, data)) => self.apply(kind, &data).await?,
                    None => self.commit(None)?,
                }
                continue;
            }
            let event = match self.dump.ready() {
                Some(event) => event?,
                None if let Some(block) = self.builder.flush() => return Ok(Event::Block(block)),
                None => self.dump.next().await?,
            };
            let (kind, data) = (event.header().event_type_raw(), event.data());
            self.began = event.header().timestamp();
            match self.transactions.step(&event, &self.dump)? {
                Step::Begin(transaction) => self.begin(transaction)?,
                Step::Advance => self.advance(self.builder.watermark().time_micros),
                // It comes only when the server has nothing to send.
                Step::Heartbeat => {
                    self.advance(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64)
                }
                Step::Stop(what) => self.stop(&what),
                Step::Nothing => {}
                _ if !self.builder.in_transaction() => {}
                Step::Apply => self.apply(kind, data).await?,
                Step::Commit { with_event, spooled } => {
                    if with_event {
                        self.apply(kind, data).await?;
                    }
                    self.commit(spooled)?;
                }
                Step::CommitEarlier(xid) => Box::pin(self.commit_earlier(&xid)).await?,
                Step::Undo => {
                    let cause = "the binary log has a transaction that was rolled back after its rows were logged";
                    for table in std::mem::take(&mut self.changed) {
                        self.report(table..=table, Error::needs_copy(cause));
                    }
                    self.commit(None)?;
                }
            }
        }
    }
}

impl Stream {
    pub async fn open(server: Arc<Server>, after: Watermark) -> Result<Self> {
        let facts = server.facts().await?;
        let start = place::start(&server, &facts, &after).await?;
        let (changed, reported, broken, began, replay, earlier) = Default::default();
        Ok(Self {
            rows: Rows::new(server.clone(), facts.clone()).await?,
            dump: Dump::open(&server, &start).await?,
            transactions: Transactions::new(start),
            transaction: Transaction { position: after.position, commit_micros: after.time_micros, id: 0 },
            after: after.position,
            builder: BlockBuilder::new(after),
            server,
            facts,
            changed,
            reported,
            broken,
            began,
            replay,
            earlier,
        })
    }

    fn watermark(&self, time_micros: i64) -> Watermark {
        let (at, prepared) = (&self.transactions.place, self.transactions.oldest_prepared());
        Token { server: self.facts.id.clone(), born: self.dump.born, at, prepared }.watermark(time_micros)
    }

    fn advance(&mut self, time_micros: i64) {
        // Right after a rotation it is not known which file of that name this is.
        if !self.transactions.is_open() && self.dump.born != 0 {
            self.builder.advance(self.watermark(time_micros));
        }
    }

    fn begin(&mut self, transaction: Transaction) -> Result<()> {
        self.transaction = transaction;
        self.changed.clear();
        self.reported.clear();
        if transaction.position > self.after { self.builder.begin(transaction) } else { Ok(()) }
    }

    /// With spooled events, it ends once those have been applied.
    fn commit(&mut self, spooled: Option<Spool>) -> Result<()> {
        self.replay = spooled.map(Spool::replay).transpose()?;
        if self.replay.is_some() { Ok(()) } else { self.builder.commit(self.watermark(self.transaction.commit_micros)) }
    }

    fn report(&mut self, tables: RangeInclusive<TableId>, error: Error) {
        self.report_at(self.transaction.position, tables, error);
    }

    fn report_at(&mut self, position: Position, tables: RangeInclusive<TableId>, error: Error) {
        if position > self.after {
            self.broken.extend(std::iter::from_fn(|| self.builder.flush()).map(Event::Block));
            self.broken.push_back(Event::Broken { tables, position, error });
        }
    }

    fn stop(&mut self, what: &str) {
        let position =
            if self.transactions.is_open() { self.transaction.position } else { self.transactions.next_position() };
        let cause = format!("{} has {what}, at offset {}", self.dump.file, self.dump.start);
        self.report_at(position, ALL, Error::new(ErrorKind::NeedsCopy, cause, START_OVER));
    }

    #[inline]
    async fn apply(&mut self, kind: u8, data: &[u8]) -> Result<()> {
        match kind {
            kind::TABLE_MAP => self.rows.map(data).await?,
            kind::QUERY | kind::COMPRESSED_QUERY => {
                let query = Query::read(kind, data).ok_or_else(|| garbled("a statement that cannot be read"))?;
                Box::pin(self.run(query)).await?;
            }
            kind::LOAD => self.break_all(AS_STATEMENT),
            _ => match self.rows.read(kind, data, &mut self.builder).await? {
                Some(Ok(table)) => drop(self.changed.insert(table)),
                Some(Err((table, error))) if self.reported.insert(table) => self.report(table..=table, error),
                _ => {}
            },
        }
        Ok(())
    }

    fn break_all(&mut self, what: &str) {
        let cause = format!("any table {what}, at {} in {}", self.transaction.position, self.dump.file);
        self.report(ALL, Error::new(ErrorKind::NeedsCopy, cause, START_OVER));
    }

    async fn run(&mut self, query: Query<'_>) -> Result<()> {
        let (session, is_mariadb) = (query.session(), self.facts.is_mariadb);
        if session.is_void {
            return Ok(());
        }
        let exact = self.rows.decode(session.client, &query.text).await?;
        let (schema, settings) = (query.schema.to_string(), session.assignments(is_mariadb, self.began));
        let context = Context {
            statement: crate::Statement { is_mariadb, schema, session: settings, ..Default::default() },
            is_strict: session.is_strict(),
            lowers_names: self.facts.variable("lower_case_table_names") == "1",
        };
        let text = exact.as_deref().map_or_else(|| String::from_utf8_lossy(&query.text), Into::into);
        match Statement::parse(&text, exact.is_some(), session.quoting(), &context) {
            Statement::Truncate(name) if self.rows.reads(&name) => {
                self.builder.push(Op::Truncate, &self.rows.layout(&name).await?, None, None)?
            }
            Statement::Truncate(_) => {}
            Statement::Breaks(what) => self.break_all(what),
            Statement::Changes(changes) => {
                let may_add_key = text.to_ascii_uppercase().contains("REFERENCES");
                self.rows.forget_catalog(self.transaction.position, may_add_key);
                for mut ddl in changes {
                    let is_unsettled =
                        self.rows.is_unsettled(self.transaction.position, &ddl.table.name, &ddl.change, may_add_key);
                    ddl.change.unsettles_cascades = is_unsettled.await?;
                    self.push(ddl).await?;
                }
            }
        }
        Ok(())
    }

    /// Adds a change for each table that it touches.
    async fn push(&mut self, Ddl { table, others, mut change }: Ddl) -> Result<()> {
        let names = [table.name.clone()].into_iter().chain(others);
        let tables = Vec::from_iter(names.map(|name| (catalog::id(&self.facts, &name), name)));
        change.tables = if tables.len() > 1 { tables[..].into() } else { Arc::default() };
        let pieces = change.statement.iter_mut().flat_map(|statement| &mut Arc::make_mut(statement).pieces);
        for piece in pieces.filter(|_| self.rows.reads(&table.name)) {
            if let Piece::Inherited(collation) = piece {
                *collation = catalog::collation(&self.server, &table.name.schema).await?;
            }
        }
        let change = Some(Arc::new(change));
        for (id, name) in tables {
            if self.rows.reads(&name) {
                self.rows.forget_layout(id);
                self.builder.push(
                    Op::Ddl,
                    &Arc::new(Table { id, name, change: change.clone(), ..table.clone() }),
                    None,
                    None,
                )?;
            }
        }
        Ok(())
    }

    /// Looks for its rows in the log before this read's start, from the newest file back.
    async fn commit_earlier(&mut self, xid: &str) -> Result<()> {
        let (last, end) = (self.dump.file.clone(), self.dump.start);
        let mut files = if self.earlier.contains_key(xid) { Vec::new() } else { place::files(&self.server).await? };
        files.retain(|file| place::file_number(file) <= place::file_number(&last));
        while let Some(file) = files.pop().filter(|_| !self.earlier.contains_key(xid)) {
            let start = Place { file: file.clone(), offset: FILE_START, gtids: None };
            let (mut dump, mut scan) = (Dump::open(&self.server, &start).await?, Transactions::new(start));
            loop {
                let event = dump.next().await?;
                if dump.file != file || file == last && dump.start >= end {
                    break;
                }
                scan.step(&event, &dump)?;
            }
            scan.prepared.into_iter().for_each(|(xid, (_, spool))| _ = self.earlier.entry(xid).or_insert(spool));
        }
        let spooled = self.earlier.remove(xid);
        if spooled.is_none() {
            let cause =
                format!("the XA transaction {xid} has committed, and its rows have been purged from the binary log");
            self.report(ALL, Error::new(ErrorKind::HistoryGone, cause, START_OVER));
        }
        self.commit(spooled)
    }
}
