//! Which tables a changefeed's next run keeps as they are, and which it takes on or copies again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::catalog::{ChangefeedRecord, TableRecord};
use super::coordinator::Hub;
use crate::change::{ColumnChange, SchemaChange, TableId, TableName};
use crate::config::{Newcomers, Request, Snapshot};
use crate::error::Result;
use crate::protocol::CopyStage;
use crate::source::TableInfo;

pub(super) struct Addition {
    pub table: TableInfo,
    /// About how many rows it has, if it is to be copied.
    pub estimate: Option<u64>,
    /// The changefeed has delivered rows under its name.
    pub is_repeat: bool,
    /// If not, it is yet to be made in the log, or is gone and only to be dropped.
    pub is_listed: bool,
    /// What the sink must make good before the copy.
    pub cause: Option<Arc<SchemaChange>>,
}

/// A table that the changefeed has.
struct Had<'a> {
    record: &'a TableRecord,
    in_sink: BTreeSet<TableName>,
    today: Option<&'a TableInfo>,
    columns: Vec<String>,
    debt: Option<Arc<SchemaChange>>,
    starts_over: bool,
}

fn unlisted(id: TableId, name: TableName) -> TableInfo {
    TableInfo { id, name, obstacle: None, follows: Vec::new() }
}

impl Hub {
    fn had<'a>(
        &self,
        request: &Request,
        stored: &'a ChangefeedRecord,
        listed: &BTreeMap<TableId, &'a TableInfo>,
    ) -> Vec<Had<'a>> {
        let checkpoint = self.with_run(&stored.definition.id, |run| run.report.checkpoint.position);
        let checkpoint = checkpoint.unwrap_or_else(|| self.ledger().catalog().checkpoint(stored).position);
        let had = |record: &'a TableRecord| {
            let (today, in_sink) = (listed.get(&record.id).copied(), self.names_in_sink(stored, record));
            let (catalog, name) = (self.ledger().catalog(), today.map_or(&record.name, |it| &it.name));
            let schema = catalog.schema(stored.incarnation, record);
            let stage =
                record.copy.as_ref().map(|order| catalog.copy_state(stored.incarnation, record.id, order).stage);
            let debt = schema.debt.filter(|debt| debt.after <= checkpoint).map(|debt| debt.cause);
            let unfinished = record.copy.as_ref().filter(|_| stage != Some(CopyStage::Done));
            let starts_over = request.resync.as_ref().is_some_and(|it| it.matches(name))
                || debt.is_some()
                || stage == Some(CopyStage::Spoiled)
                || unfinished.is_some() && *name != record.name;
            let columns = schema.known.iter().flat_map(|it| &it.columns).map(|it| it.column.name.clone()).collect();
            Had {
                record,
                in_sink,
                today,
                columns,
                debt: debt.or(unfinished.and_then(|it| it.cause.clone())),
                starts_over,
            }
        };
        stored.tables.iter().map(had).collect()
    }

    /// With `awaits_births`, a new table may yet come through the log.
    pub(super) fn choose_tables(
        &self,
        request: &Request,
        stored: Option<&ChangefeedRecord>,
        tables: &[TableInfo],
        awaits_births: bool,
    ) -> Result<(Vec<TableRecord>, Vec<Addition>)> {
        let (Request { snapshot, resync, newcomers, born, .. }, filter) = (request, &request.definition.filter);
        let listed = BTreeMap::from_iter(tables.iter().map(|table| (table.id, table)));
        let mut had = stored.map(|stored| self.had(request, stored, &listed)).unwrap_or_default();
        let names = Vec::from_iter(tables.iter().map(|table| &table.name).chain(had.iter().map(|it| &it.record.name)));
        // A table that it was given by name may be dropped.
        if stored.is_none_or(|stored| stored.definition.filter != *filter) {
            filter.check(&names)?;
        }
        if let Some(resync) = resync {
            resync
                .check(&Vec::from_iter(names.into_iter().filter(|name| filter.matches(name))))
                .map_err(|it| it.about("resync"))?;
        }

        // A table is followed by its id, under the name that it had or the one that it has now.
        let ids = BTreeSet::from_iter(had.iter().map(|it| it.record.id).chain(born.iter().map(|(id, _)| *id)));
        // A table that the old filter matched too was not asked for now, and its first rows are not in the log.
        let is_expected =
            |table: &TableInfo| stored.is_some_and(|stored| stored.definition.filter.matches(&table.name));
        let is_new = |table: &&TableInfo| {
            let is_welcome = *newcomers == Newcomers::All || *newcomers == Newcomers::Sound && table.obstacle.is_none();
            let is_early =
                awaits_births && is_expected(table) && !stored.is_some_and(|it| self.is_ripe_newcomer(it, table.id));
            let is_named = resync.as_ref().is_some_and(|it| it.matches(&table.name));
            !ids.contains(&table.id) && filter.matches(&table.name) && (is_welcome && !is_early || is_named)
        };
        let new = Vec::from_iter(tables.iter().filter(is_new));
        let claimed = spread(&mut had, &new);

        let holders = BTreeMap::from_iter(had.iter().flat_map(|it| it.in_sink.iter().map(move |name| (name, it))));
        let add = |table: &TableInfo, own: Option<&Had<'_>>| {
            // The sink may still have the start of a copy that ended when the table was left out.
            let last = stored.and_then(|it| self.ledger().catalog().copies.get(&(it.incarnation, table.id)).cloned());
            let abandoned = last.filter(|last| last.state.stage != CopyStage::Done);
            let holder = holders.get(&table.name);
            let mut cause = own.and_then(|own| own.debt.as_deref()).cloned().unwrap_or_default();
            let former =
                own.iter().flat_map(|own| &own.in_sink).filter(|name| **name != table.name && !claimed.contains(name));
            let evicted = holder.filter(|holder| holder.record.id != table.id);
            cause.columns.extend(evicted.iter().flat_map(|it| &it.columns).cloned().map(ColumnChange::Drop));
            cause.renames = former.map(|old| (old.clone(), table.name.clone())).collect();
            let has_cause = own.is_some_and(|own| own.debt.is_some()) || evicted.is_some() || !cause.renames.is_empty();
            Addition {
                table: table.clone(),
                estimate: (*snapshot != Snapshot::Never || is_expected(table) || own.is_some() || abandoned.is_some())
                    .then_some(1),
                is_repeat: own.is_some() || holder.is_some() || abandoned.is_some_and(|last| last.state.has_sent),
                is_listed: listed.contains_key(&table.id),
                cause: has_cause.then(|| Arc::new(cause)),
            }
        };
        let mut added = Vec::from_iter(new.into_iter().map(|table| add(table, None)));
        added.extend(born.iter().map(|(id, name)| {
            let table = listed.get(id).map_or_else(|| unlisted(*id, name.clone()), |table| (*table).clone());
            Addition { table, estimate: None, is_repeat: false, is_listed: false, cause: None }
        }));
        let (mut kept, has_others) = (Vec::new(), !added.is_empty());
        for table in &had {
            match (table.today, table.in_sink.iter().find(|name| !claimed.contains(name))) {
                (today, _) if !filter.matches(today.map_or(&table.record.name, |it| &it.name)) => {}
                (Some(today), _) if table.starts_over => added.push(add(today, Some(table))),
                (Some(today), _) => kept.push(TableRecord { name: today.name.clone(), ..table.record.clone() }),
                (None, Some(name)) if table.starts_over => {
                    added.push(add(&unlisted(table.record.id, name.clone()), Some(table)))
                }
                (None, in_sink) if table.starts_over || in_sink.is_none() && has_others => {}
                (None, _) => kept.push(table.record.clone()),
            }
        }
        added.sort_by_key(|it| it.table.id);
        Ok((kept, added))
    }
}

/// A copy is written under its table's name of today. So a table that has that name in the sink must start over too,
/// and so must one that is to get a name which a copy leaves behind. Gives the names that copies take.
fn spread(had: &mut [Had<'_>], new: &[&TableInfo]) -> BTreeSet<TableName> {
    let (mut claimed, mut vacated) = (BTreeSet::from_iter(new.iter().map(|table| table.name.clone())), BTreeSet::new());
    loop {
        let before = (claimed.len(), vacated.len());
        for table in had.iter_mut() {
            let today = table.today.map(|it| &it.name);
            table.starts_over |= !table.in_sink.is_disjoint(&claimed) || today.is_some_and(|it| vacated.contains(it));
            claimed.extend(today.filter(|_| table.starts_over).cloned());
            vacated.extend(table.in_sink.iter().filter(|_| table.starts_over).cloned());
        }
        if before == (claimed.len(), vacated.len()) {
            return claimed;
        }
    }
}
