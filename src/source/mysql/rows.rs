//! Turns table maps and row events into changes. Names and types are those of the row's own time.
//!
//! The catalog adds only what the log lacks: cascades, and MariaDB's types that it logs as bytes.

use std::collections::HashMap;
use std::sync::Arc;

use super::catalog::{self, ForeignKeys};
use super::charset::{Charset, Charsets, Snag};
use super::cursor::{Cursor, bit};
use super::place;
use super::server::{Facts, Server, garbled};
use super::table_map::{self, Flaw};
use super::value::{Form, Values};
use crate::change::{
    BlockBuilder, ColumnChange, Op, Position, RowBuf, SchemaChange, SchemaChangeKind, Table, TableId, TableName, Value,
};
use crate::error::{Error, ErrorKind, RELOAD_TABLE, Result};

const ENDS_STATEMENT: u64 = 1;
const NO_FOREIGN_KEY_CHECKS: u64 = 2;
const PARTIAL_UPDATE: u8 = 39;
/// The row buffers are given back after an event this large.
const LARGE_EVENT_BYTES: usize = 1 << 20;

/// A table whose changes cannot be delivered, and why.
pub type Break = (TableId, Error);

enum Mapped {
    Readable(Layout),
    Broken(Break),
    /// The source does not read its schema.
    Foreign,
}

pub struct Layout {
    table: Arc<Table>,
    /// The same for a session with foreign keys off.
    unchecked: Arc<Table>,
    /// For each column in the log, and whether the table shows it.
    forms: Vec<(Form, bool)>,
}

pub struct Rows {
    server: Arc<Server>,
    facts: Facts,
    /// The tables of the statement that is being read, by the server's passing ids.
    in_use: Vec<(u64, Arc<Mapped>)>,
    /// By the bytes of the table map after the id. It is dropped at any schema change.
    known: HashMap<Box<[u8]>, Arc<Mapped>>,
    /// With a position up to which they show every statement.
    keys: Option<(ForeignKeys, Position)>,
    /// The keys that this read or an earlier one has gone by may show any statement up to here.
    keys_reach: Position,
    /// The last layout of each table, so that one which has not changed keeps its allocation.
    tables: HashMap<TableId, Arc<Table>>,
    images: Images,
}

/// The old and the new row of the change that is being read.
#[derive(Default)]
pub struct Images {
    pub values: Values,
    pub rows: [RowBuf; 2],
    hidden: RowBuf,
}

/// What a row event says before its rows.
#[derive(Clone, Copy)]
pub struct Header<'a> {
    pub op: Op,
    pub is_partial: bool,
    /// Which columns the old and the new rows have.
    pub present: [&'a [u8]; 2],
}

/// The operation of a row event, whether it has extra data, and whether it is compressed.
pub fn row_event(kind: u8) -> Option<(Op, bool, bool)> {
    let (first, has_extra, is_compressed) = match kind {
        23..=25 => (23, false, false),
        30..=32 => (30, true, false),
        PARTIAL_UPDATE => (PARTIAL_UPDATE - 1, true, false),
        166..=168 => (166, false, true),
        169..=171 => (169, true, true),
        _ => return None,
    };
    Some(([Op::Insert, Op::Update, Op::Delete][usize::from(kind - first)], has_extra, is_compressed))
}

impl Rows {
    pub async fn new(server: Arc<Server>, facts: Facts) -> Result<Self> {
        let mut images = Images::default();
        images.values.charsets = Charsets::load(&server, facts.is_mariadb && facts.version >= (10, 10, 0)).await?;
        let (in_use, known, keys, tables) = Default::default();
        let keys_reach = place::head(&server).await?.position;
        Ok(Self { server, facts, in_use, known, keys, keys_reach, tables, images })
    }

    /// A statement at `position` may have changed it. Reading the foreign keys takes a look at every table, so they are
    /// kept if they show that statement already, or if there are none and it cannot have added one.
    pub fn forget_catalog(&mut self, position: Position, may_add_key: bool) {
        self.known = HashMap::new();
        self.keys.take_if(|(keys, read_at)| position > *read_at && (may_add_key || !keys.is_empty()));
    }

    async fn load_keys(&mut self) -> Result<()> {
        if self.keys.is_none() {
            let before = place::head(&self.server).await?.position;
            self.keys = Some((ForeignKeys::load(&self.server, &self.facts).await?, before));
            self.keys_reach = place::head(&self.server).await?.position;
        }
        Ok(())
    }

    /// Whether earlier rows may have been read with foreign keys that show this change to `table` already. Of several
    /// renames it is enough to catch the last, whose names are today's.
    pub async fn is_unsettled(
        &mut self,
        position: Position,
        table: &TableName,
        change: &SchemaChange,
        may_add_key: bool,
    ) -> Result<bool> {
        let renames_column = change.columns.iter().any(|it| matches!(it, ColumnChange::Rename(..)));
        let is_altered = change.kind == SchemaChangeKind::Alter && (may_add_key || renames_column);
        if position > self.keys_reach {
            return Ok(false);
        } else if change.unsettles_cascades {
            return Ok(true);
        } else if !is_altered && change.renames.is_empty() {
            return Ok(false);
        }
        self.load_keys().await?;
        let mut names = change.renames.iter().map(|(_, new)| new).chain(is_altered.then_some(table));
        Ok(names.any(|name| self.keys.iter().any(|(keys, _)| !keys.around(name).is_empty())))
    }

    pub fn forget_layout(&mut self, table: TableId) {
        self.tables.remove(&table);
    }

    /// A statement's text, unless it is not valid in the character set of the client's `collation`.
    pub async fn decode(&mut self, collation: Option<usize>, text: &[u8]) -> Result<Option<String>> {
        let charsets = &mut self.images.values.charsets;
        let charset = collation.and_then(|id| charsets.collation(id)).map_or(Charset::Utf8, |it| it.charset.clone());
        loop {
            match charsets.decode(&charset, text, &mut String::new()) {
                Err(Snag::Unknown) => charsets.learn(&self.server).await?,
                outcome => return Ok(outcome.ok().map(str::to_owned)),
            }
        }
    }

    pub fn reads(&self, name: &TableName) -> bool {
        let is_wanted = |only: &String| catalog::ids(&self.facts, only) == catalog::ids(&self.facts, &name.schema);
        !catalog::is_system(&name.schema) && self.server.database.as_ref().is_none_or(is_wanted)
    }

    /// The layout that the table was last seen with, or else today's.
    pub async fn layout(&self, name: &TableName) -> Result<Arc<Table>> {
        let id = catalog::id(&self.facts, name);
        if let Some(known) = self.tables.get(&id) {
            return Ok(known.clone());
        }
        Ok(Arc::new(catalog::layout(&self.server, name).await?.unwrap_or_else(|| Table::new(id, name.clone(), []))))
    }

    /// Takes in a table map.
    #[inline]
    pub async fn map(&mut self, data: &[u8]) -> Result<()> {
        let mut data = Cursor(data);
        let (id, _flags) = data.le(6).zip(data.le(2)).ok_or_else(|| garbled("a short table map"))?;
        let mapped = match self.known.get(data.0) {
            Some(known) => known.clone(),
            None => {
                let mapped = Arc::new(Box::pin(self.resolve(data)).await?);
                self.known.entry(data.0.into()).or_insert(mapped).clone()
            }
        };
        self.in_use.retain(|(known, _)| *known != id);
        self.in_use.push((id, mapped));
        Ok(())
    }

    async fn resolve(&mut self, mut data: Cursor<'_>) -> Result<Mapped> {
        let name = table_map::name(&mut data).ok_or_else(|| garbled("a table map without a name"))?;
        if !self.reads(&name) {
            return Ok(Mapped::Foreign);
        }
        let (id, charsets) = (catalog::id(&self.facts, &name), &mut self.images.values.charsets);
        let broken = |cause, remedy: &str| Ok(Mapped::Broken((id, Error::new(ErrorKind::NeedsCopy, cause, remedy))));
        let mut columns = loop {
            match table_map::columns(data, self.facts.is_mariadb, charsets) {
                Ok(columns) => break columns,
                Err(Flaw::Text(Snag::Unknown)) => charsets.learn(&self.server).await?,
                Err(Flaw::Bare) => {
                    let cause = format!("a change to {name} was logged while binlog_row_metadata was not FULL");
                    return broken(cause, &format!("set that to FULL; then {RELOAD_TABLE}"));
                }
                Err(Flaw::UnknownType(code)) => {
                    return broken(format!("{name} has a column of the unknown type {code}"), "exclude the table");
                }
                Err(_) => {
                    return broken(
                        format!("the binary log has a description of {name} that cannot be read"),
                        RELOAD_TABLE,
                    );
                }
            }
        };
        let may_be_disguised = |form: &Form| {
            matches!(form, Form::Counted { pad: 4 | 16, .. } | Form::OldTime | Form::OldDateTime | Form::OldTimestamp)
        };
        if self.facts.is_mariadb && columns.iter().any(|(_, form)| may_be_disguised(form)) {
            for (today, is_old) in catalog::columns(&self.server, &name).await? {
                let Some((spec, form)) =
                    columns.iter_mut().find(|(spec, form)| spec.name == today.name && may_be_disguised(form))
                else {
                    continue;
                };
                *form = match (&*today.ty, spec.size) {
                    ("uuid", 16) => Form::Uuid,
                    ("inet6", 16) => Form::Inet6,
                    ("inet4", 4) => Form::Inet4,
                    _ if is_old => {
                        let cause = format!(
                            "column {} of {name} has the time format of MariaDB 5.3, whose size the log leaves out",
                            spec.name
                        );
                        return broken(
                            cause,
                            &format!("rebuild the table with ALTER TABLE … FORCE; then {RELOAD_TABLE}"),
                        );
                    }
                    _ => continue,
                };
                spec.ty = today.ty;
            }
        }

        self.load_keys().await?;
        let forms: Vec<_> =
            columns.iter().map(|(spec, form)| (form.clone(), !(self.facts.is_mariadb && spec.is_internal()))).collect();
        let shown =
            columns.into_iter().zip(&forms).filter(|(_, (_, is_shown))| *is_shown).map(|((spec, _), _)| spec.column());
        let unchecked = Table::new(id, name, shown);
        let table = Table {
            cascades: self.keys.iter().flat_map(|(keys, _)| keys.around(&unchecked.name)).collect(),
            ..unchecked.clone()
        };
        let table = self.tables.get(&id).filter(|known| ***known == table).cloned().unwrap_or_else(|| Arc::new(table));
        self.tables.insert(id, table.clone());
        let unchecked = if table.cascades.is_empty() { table.clone() } else { Arc::new(unchecked) };
        Ok(Mapped::Readable(Layout { table, unchecked, forms }))
    }

    /// Adds the changes of a row event. Gives the table that it has changed, and why that is now incomplete if it is.
    #[inline]
    pub async fn read(
        &mut self,
        kind: u8,
        data: &[u8],
        builder: &mut BlockBuilder,
    ) -> Result<Option<Result<TableId, Break>>> {
        let (size, mut data, inflated) = (data.len(), Cursor(data), &mut Vec::new());
        let mut split = || {
            let (op, has_extra, is_compressed) = row_event(kind)?;
            let (id, flags) = (data.le(6)?, data.le(2)?);
            if has_extra {
                let length = data.le(2)?.checked_sub(2)?;
                data.take(length as usize)?;
            }
            let count = data.packed()?;
            let first = data.take(count.div_ceil(8))?;
            let present = [first, if op == Op::Update { data.take(first.len())? } else { first }];
            if is_compressed {
                *inflated = data.inflate()?;
            }
            Some((id, flags, count, is_compressed, Header { op, is_partial: kind == PARTIAL_UPDATE, present }))
        };
        let (id, flags, count, is_compressed, header) =
            split().ok_or_else(|| garbled("a row event that cannot be read"))?;
        let mut data = if is_compressed { Cursor(inflated) } else { data };
        let mapped = self.in_use.iter().find(|(known, _)| *known == id).map(|(_, mapped)| mapped.clone());
        if flags & ENDS_STATEMENT != 0 {
            self.in_use.clear();
        }
        let layout = match mapped.as_deref() {
            None if data.is_empty() => return Ok(None),
            None => return Err(garbled("rows of a table that it has not described")),
            Some(Mapped::Foreign) => return Ok(None),
            Some(Mapped::Broken(broken)) => return Ok(Some(Err(broken.clone()))),
            Some(Mapped::Readable(layout)) => layout,
        };
        let table = if flags & NO_FOREIGN_KEY_CHECKS == 0 { &layout.table } else { &layout.unchecked };
        if let Err(cause) = layout.check(count, header) {
            let remedy = format!("set binlog_row_image to FULL in every session; then {RELOAD_TABLE}");
            return Ok(Some(Err((table.id, Error::new(ErrorKind::NeedsCopy, format!("{cause} of {table}"), remedy)))));
        }
        while !data.is_empty() {
            let mut rest = data;
            match self.images.read(&layout.forms, header, &mut rest) {
                Ok(()) if rest.0.len() < data.0.len() => data = rest,
                Err((Snag::Unknown, _)) => {
                    Box::pin(self.images.values.charsets.learn(&self.server)).await?;
                    continue;
                }
                outcome => {
                    let column =
                        outcome.err().and_then(|(_, index)| table.columns.get(index)).map_or("", |column| &column.name);
                    let cause = format!(
                        "a row of {table} has a value in column {column} that is not valid for its type or character set"
                    );
                    return Ok(Some(Err((table.id, Error::needs_copy(cause)))));
                }
            }
            let [old, new] = &self.images.rows;
            builder.push(
                header.op,
                table,
                (header.op != Op::Insert).then_some(old),
                (header.op != Op::Delete).then_some(new),
            )?;
        }
        if size.max(inflated.len()) > LARGE_EVENT_BYTES {
            self.images.rows = Default::default();
        }
        Ok(Some(Ok(table.id)))
    }
}

impl Layout {
    /// A session may log only some columns. That does for an update or a delete, as long as they find the row.
    fn check(&self, count: usize, header: Header<'_>) -> Result<(), &'static str> {
        let shown = self.forms.iter().enumerate().filter(|(_, (_, is_shown))| *is_shown).zip(&self.table.columns);
        let mut missing = shown.filter(|((index, _), _)| !bit(header.present[0], *index));
        match header.op {
            _ if count != self.forms.len() => Err("an event does not fit the columns"),
            Op::Insert if missing.next().is_some() => Err("an insert leaves out columns"),
            _ if missing.any(|(_, column)| column.key || !self.table.has_key()) => {
                Err("a change does not say which row it is to")
            }
            _ => Ok(()),
        }
    }
}

impl Images {
    /// Takes one change's rows off the front. An error comes with the index of its column.
    #[inline]
    pub fn read(
        &mut self,
        forms: &[(Form, bool)],
        header: Header<'_>,
        data: &mut Cursor<'_>,
    ) -> Result<(), (Snag, usize)> {
        let mut documents = Vec::new();
        if header.op != Op::Insert {
            self.image(forms, header, 0, data, &mut documents)?;
        }
        if header.op != Op::Delete {
            self.image(forms, header, 1, data, &mut documents)?;
        }
        Ok(())
    }

    /// `documents` are the old row's JSON values by column, which a partial update changes.
    #[inline]
    fn image<'a>(
        &mut self,
        forms: &[(Form, bool)],
        header: Header<'_>,
        side: usize,
        data: &mut Cursor<'a>,
        documents: &mut Vec<(usize, &'a [u8])>,
    ) -> Result<(), (Snag, usize)> {
        const PARTIAL_JSON: usize = 1;
        let (present, damaged) = (header.present[side], |index| (Snag::Invalid, index));
        let mut patched: &[u8] = &[];
        if header.is_partial && side == 1 && data.packed().ok_or(damaged(0))? & PARTIAL_JSON != 0 {
            let count = forms.iter().filter(|(form, _)| matches!(form, Form::Json(_))).count();
            patched = data.take(count.div_ceil(8)).ok_or(damaged(0))?;
        }
        let sent = (0..forms.len()).filter(|index| bit(present, *index)).count();
        let (nulls, mut sent, mut json) = (data.take(sent.div_ceil(8)).ok_or(damaged(0))?, 0, 0);
        self.rows[side].clear();
        self.hidden.clear();
        for (index, (form, is_shown)) in forms.iter().enumerate() {
            let row = if *is_shown { &mut self.rows[side] } else { &mut self.hidden };
            json += usize::from(matches!(form, Form::Json(_)));
            if !bit(present, index) {
                row.push(if side == 0 { Value::Absent } else { Value::Unchanged });
                continue;
            }
            sent += 1;
            match *form {
                _ if bit(nulls, sent - 1) => row.push(Value::Null),
                Form::Json(width) if bit(patched, json - 1) => {
                    let old = documents.iter().find(|(column, _)| *column == index);
                    let parts = old.zip(data.counted(width));
                    parts.and_then(|((_, old), changes)| self.values.patch(old, changes, row)).ok_or(damaged(index))?;
                }
                _ => {
                    if let (&Form::Json(width), true) = (form, header.is_partial) {
                        documents.extend({ *data }.counted(width).map(|document| (index, document)));
                    }
                    self.values.read(form, data, row).map_err(|snag| (snag, index))?;
                }
            }
        }
        Ok(())
    }
}
