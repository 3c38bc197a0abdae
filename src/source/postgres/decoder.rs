//! Turns pgoutput's messages into blocks. It waits only to look up a relation that it has not met.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use super::layout::{Layout, Resolver, RowWriter, is_at_or_after};
use super::partition::spared_by_truncate;
use super::pgoutput::{Message, Relation, RowKind, Tuple};
use super::server::Server;
use crate::change::{BlockBuilder, Op, Position, RowBuf, Table, TableId, Transaction, Watermark};
use crate::client::postgres::fault::{Outcome, garbled};
use crate::error::{Error, Result};
use crate::source::Event;

/// How long a composite type's fields are trusted without a look at the catalog.
const COMPOSITE_TRUST_MICROS: i64 = 1_000_000;
/// The row buffers are given back after a message this large.
pub const LARGE_MESSAGE_BYTES: usize = 1 << 20;

pub struct Decoder {
    server: Arc<Server>,
    pub builder: BlockBuilder,
    /// The transaction that began last.
    pub transaction: Transaction,
    /// A change was added since this was last cleared.
    pub has_changes: bool,
    broken: VecDeque<Event>,
    relations: HashMap<u32, Known>,
    resolver: Resolver,
    writer: RowWriter,
    before: RowBuf,
    after: RowBuf,
}

struct Known {
    relation: Box<Relation>,
    /// Resolved at the first change, because some relations are described and never used.
    layout: Option<Layout>,
    /// The last transaction for which the layout's breaks were reported.
    reported: Position,
    /// The labels that rows have had and their enums do not.
    strays: HashSet<String>,
}

impl Decoder {
    pub fn new(server: Arc<Server>, after: Watermark) -> Self {
        Self {
            server,
            transaction: Transaction { position: after.position, commit_micros: after.time_micros, id: 0 },
            builder: BlockBuilder::new(after).spaced(),
            has_changes: false,
            broken: VecDeque::new(),
            relations: HashMap::new(),
            resolver: Resolver::default(),
            writer: RowWriter::default(),
            before: RowBuf::new(),
            after: RowBuf::new(),
        }
    }

    /// An event that should not wait for more input. A break follows the transactions before it.
    #[inline]
    pub fn event(&mut self) -> Option<Event> {
        if self.broken.is_empty() {
            return self.builder.full().map(Event::Block);
        }
        self.builder.flush().map(Event::Block).or_else(|| self.broken.pop_front())
    }

    pub fn watermark(&self, lsn: u64, time_micros: i64) -> Watermark {
        Watermark { position: Position::at(lsn), time_micros, token: self.builder.watermark().token.clone() }
    }

    pub fn shrink(&mut self) {
        (self.before, self.after) = Default::default();
    }

    /// Applies a message, or says that it takes [`apply_with_catalog`](Self::apply_with_catalog).
    #[inline]
    pub fn apply(&mut self, message: &Message<'_>) -> Result<bool> {
        match *message {
            Message::Row { relation, kind, old, new } => return self.row(relation, kind, old, new, false),
            Message::Begin { commit_lsn, commit_micros, xid } => {
                // Inside the commit record: above every boundary before it, and below its end.
                let position = Position::at(commit_lsn.saturating_add(1));
                self.transaction = Transaction { position, commit_micros, id: xid.into() };
                self.builder.begin(self.transaction)?;
            }
            Message::Commit { end_lsn, commit_micros } => {
                self.builder.commit(self.watermark(end_lsn, commit_micros))?
            }
            Message::Relation(ref relation) => {
                let known = Known {
                    relation: relation.clone(),
                    layout: None,
                    reported: Position::ZERO,
                    strays: HashSet::new(),
                };
                self.relations.insert(relation.id, known);
            }
            Message::Truncate(_) => return Ok(false),
            Message::Aside => {}
        }
        Ok(true)
    }

    pub async fn apply_with_catalog(&mut self, message: &Message<'_>) -> Outcome<()> {
        match *message {
            Message::Row { relation, kind, old, new } => {
                self.resolve(relation).await?;
                Ok(self.row(relation, kind, old, new, true).map(drop)?)
            }
            Message::Truncate(ref relations) => self.truncate(relations).await,
            _ => Ok(self.apply(message).map(drop)?),
        }
    }

    /// Adds a row's change, unless its layout is missing or doubtful and was not resolved `just_now`.
    #[inline]
    fn row(
        &mut self,
        relation: u32,
        kind: RowKind,
        old: Option<Tuple<'_>>,
        new: Option<Tuple<'_>>,
        just_now: bool,
    ) -> Result<bool> {
        let Some(Known { layout: Some(layout), reported, strays, .. }) = self.relations.get_mut(&relation) else {
            return Ok(false);
        };
        self.writer.parser.misfit = false;
        self.writer.parser.strays.clear();
        if let Some(old) = old {
            self.writer.write(layout, old, &mut self.before)?;
        }
        if let Some(new) = new {
            self.writer.write(layout, new, &mut self.after)?;
        }
        let Transaction { position, commit_micros, id } = self.transaction;
        if layout.composites.any && !just_now {
            let trust = if self.writer.parser.misfit { 0 } else { COMPOSITE_TRUST_MICROS };
            let caught_up = layout.composites.text_until.is_some_and(|altered| is_at_or_after(id as u32, altered));
            if caught_up || commit_micros.saturating_sub(layout.read_micros) > trust {
                return Ok(false);
            }
        }
        let has_stray = self.writer.parser.strays.iter().any(|label| !strays.contains(label));
        if has_stray && !just_now {
            self.resolver.forget_types();
            return Ok(false);
        }
        if !layout.breaks.is_empty() && std::mem::replace(reported, position) != position {
            self.broken.extend(layout.breaks.iter().map(|(table, error)| broken(*table, position, error.clone())));
        }
        // A row with half a key must reach nobody.
        if layout.breaks.iter().any(|(table, _)| *table == layout.table.id) {
            return Ok(true);
        }
        let op = match kind {
            RowKind::Insert => Op::Insert,
            RowKind::Update => Op::Update,
            RowKind::Delete => Op::Delete,
        };
        // The label has been renamed since, perhaps before any edition had it. No edition explains a layout without types.
        let untyped = has_stray.then(|| {
            strays.extend(self.writer.parser.strays.drain(..));
            let mut table = Table::clone(&layout.table);
            table.columns.iter_mut().for_each(|column| column.declared.type_id = 0);
            Arc::new(table)
        });
        self.builder.push(
            op,
            untyped.as_ref().unwrap_or(&layout.table),
            old.map(|_| &self.before),
            new.map(|_| &self.after),
        )?;
        self.has_changes = true;
        Ok(true)
    }

    async fn resolve(&mut self, relation: u32) -> Outcome<&Layout> {
        let Entry::Occupied(known) = self.relations.entry(relation) else {
            return Err(garbled(format_args!("a change to relation {relation}, which it has not described")).into());
        };
        let (known, xid) = (known.into_mut(), Some(self.transaction.id as u32));
        let sql = &mut *self.server.sql().await?;
        Ok(known.layout.insert(self.resolver.resolve(&self.server, sql, &known.relation, xid).await?))
    }

    /// One change for each table, however many partitions it has.
    async fn truncate(&mut self, relations: &[u32]) -> Outcome<()> {
        let Transaction { position, id, .. } = self.transaction;
        let mut tables: BTreeMap<TableId, (Arc<Table>, bool)> = BTreeMap::new();
        for &relation in relations {
            let Layout { table, partition, breaks, .. } = self.resolve(relation).await?;
            tables.entry(table.id).or_insert_with(|| (table.clone(), true)).1 &= *partition;
            let breaks = breaks.clone();
            self.broken.extend(breaks.into_iter().map(|(table, error)| broken(table, position, error)));
        }
        for (table, by_partition) in tables.into_values() {
            if by_partition {
                let met = |partition| self.relations.contains_key(&partition);
                let sql = &mut *self.server.sql().await?;
                if let Some(spared) = spared_by_truncate(sql, table.id, relations, id as u32, met).await? {
                    let cause = format!(
                        "some partitions of {table} were truncated and {spared} was not, and the log does not say which \
                         rows went"
                    );
                    self.broken.push_back(broken(table.id, position, Error::needs_copy(cause)));
                    continue;
                }
            }
            self.builder.push(Op::Truncate, &table, None, None)?;
            self.has_changes = true;
        }
        Ok(())
    }
}

fn broken(table: TableId, position: Position, error: Error) -> Event {
    Event::Broken { tables: table..=table, position, error }
}
