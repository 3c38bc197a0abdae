//! Follows the schemas of a source whose log does not have their changes: it polls the tables' editions, and tells the
//! Dispatchers what must come before a change with a new layout. `design/schemas.md` has the argument.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::catalog::{ChangefeedRecord, Debt, Record, SchemaRecord, TableRecord};
use super::checkpoints::AUDIT_LIMIT;
use super::coordinator::Hub;
use super::sources::SourceState;
use crate::actor::within;
use crate::change::{
    Edition, Imprint, Position, RowEffect, SchemaChange, SchemaChangeKind, Table, TableId, TableName, Version,
};
use crate::config::OnSchemaChange;
use crate::error::Result;
use crate::protocol::{CopyOrder, CopyStage, Ruling, Step, ToMaintainer, quiet_version};

/// A table that is not as a changefeed's sink has it.
#[derive(Clone, Copy)]
pub(super) struct Sighting {
    /// None if it is dropped.
    imprint: Option<Imprint>,
    /// No change above this has an earlier edition.
    read_by: Position,
    /// The round that first found the table to differ.
    pub round: u64,
}

/// What a poll knows of the run that it is for.
pub(super) struct Progress {
    pub checkpoint: Position,
    pub keeps_tables: bool,
}

fn is_in_doubt(step: &Step) -> bool {
    step.table.change.as_ref().is_some_and(|change| change.rows == RowEffect::Unknown)
}

impl Hub {
    /// Looks for schema changes that no change has brought to light, and has them delivered once all before them is.
    pub(super) async fn poll_editions(
        &self,
        state: &SourceState,
        record: &ChangefeedRecord,
        run: Progress,
    ) -> Result<()> {
        let (_turn, source, options) =
            (state.schema_turn.lock().await, self.source(state)?, &record.definition.sink_options);
        let schemas =
            record.tables.iter().map(|table| (table.id, self.ledger().catalog().schema(record.incarnation, table)));
        let mut schemas =
            BTreeMap::from_iter(schemas.filter(|(_, schema)| schema.debt.is_none() || schema.pending.is_some()));
        let known =
            Vec::from_iter(schemas.values().filter_map(|it| Some((it.table, Some(it.known.as_ref()?.imprint)))));
        let changed = within(AUDIT_LIMIT, "source", source.editions(&known)).await?;
        let head = if changed.is_empty() {
            Position::ZERO
        } else {
            within(AUDIT_LIMIT, "source", source.head()).await?.position
        };

        let before = state.sightings.borrow().get(&record.incarnation).cloned().unwrap_or_default();
        let sight = |table: TableId, imprint| {
            let last = before.get(&table);
            let read_by = last.filter(|last| last.imprint == imprint).map_or(head, |last| last.read_by);
            Sighting { imprint, read_by, round: last.map_or(state.rounds.get(), |last| last.round) }
        };
        let mut due = Vec::from_iter(schemas.values().filter(|it| it.pending.is_some()).map(|it| it.table));
        let (mut sightings, mut stored) =
            (BTreeMap::from_iter(due.iter().map(|it| (*it, sight(*it, None)))), Vec::new());
        for (table, now) in changed {
            let Some(mut schema) = schemas.remove(&table).filter(|it| it.pending.is_none()) else { continue };
            let Some(known) = schema.known.clone() else { continue };
            let sighting = sight(table, now.as_ref().map(|now| now.imprint));
            let is_ripe = run.checkpoint >= sighting.read_by;
            let (is_doubtful, change) = match &now {
                Some(now) if now.imprint.definition == known.imprint.definition => {
                    stored.push(SchemaRecord {
                        known: Some(Arc::new(Edition { imprint: now.imprint, ..(*known).clone() })),
                        ..schema
                    });
                    continue;
                }
                Some(now) => (known.is_in_doubt(now), known.explain(now, &now.layout(table)).0),
                None => (false, Some(SchemaChange::new(SchemaChangeKind::Drop))),
            };
            // The changes that a table has had since it was rewritten would meet the wrong rows.
            let cannot_wait = is_doubtful && run.keeps_tables && record.definition.target.is_none();
            let is_ours = options.schema_changes == OnSchemaChange::Apply
                && !options.ignores_ddl(&known.name, SchemaChangeKind::Alter);
            match change {
                None if is_ripe => {
                    stored.push(SchemaRecord { known: now.map(Arc::new), ..schema });
                    continue;
                }
                Some(change) if cannot_wait && is_ours => {
                    schema.debt = Some(Debt { after: Position::ZERO, cause: Arc::new(change) });
                    stored.push(schema);
                }
                Some(_) if is_ripe || cannot_wait => due.push(table),
                _ => {}
            }
            sightings.insert(table, sighting);
        }
        self.store_schemas(&record.definition.id, stored).await?;
        state.sightings.borrow_mut().insert(record.incarnation, sightings);
        if !due.is_empty() {
            self.with_active(&record.definition.id, |run| {
                self.send(&run.plan.run.maintainer(), ToMaintainer::Due(due))
            });
        }
        Ok(())
    }

    pub(super) async fn store_schemas(&self, id: &str, schemas: Vec<SchemaRecord>) -> Result<()> {
        if schemas.is_empty() {
            return Ok(());
        }
        let debts = Vec::from_iter(schemas.iter().filter_map(|it| Some((it.table, it.debt.as_ref()?.after))));
        self.ledger().put_all(schemas.into_iter().map(|schema| Record::Schema(Arc::new(schema))).collect()).await?;
        self.with_run(id, |run| run.debts.extend(debts));
        Ok(())
    }

    /// What must come before a change with `layout`, or without one before any later change, if the record says.
    pub(super) fn rule_at_once(
        schema: &SchemaRecord,
        layout: Option<&Table>,
        version: Version,
        run: &Progress,
    ) -> Option<Ruling> {
        Some(match (&schema.pending, &schema.known, layout) {
            (Some(step), ..) if run.keeps_tables && is_in_doubt(step) => Ruling::Deliver(step.clone()),
            (Some(step), _, Some(_)) if step.version > version => Ruling::Until(step.version),
            (Some(step), _, None) if step.version.position > run.checkpoint => Ruling::Proceed,
            (Some(step), ..) => Ruling::Deliver(step.clone()),
            (None, _, Some(_)) if version < schema.since => Ruling::Until(schema.since),
            (None, Some(known), _) if layout.is_none_or(|layout| !known.describes(layout)) => return None,
            (None, ..) => Ruling::Proceed,
        })
    }

    /// The same by the source's catalog, with the record that must be stored before it is acted on. The caller has the
    /// turn for schemas.
    pub(super) async fn rule(
        &self,
        (state, record, run): (&SourceState, &ChangefeedRecord, &Progress),
        schema: SchemaRecord,
        layout: Option<&Table>,
        mut version: Version,
    ) -> Result<Option<(Step, SchemaRecord)>> {
        let (table, source, Some(known)) = (schema.table, self.source(state)?, schema.known.clone()) else {
            return Ok(None);
        };
        let changed = within(AUDIT_LIMIT, "source", source.editions(&[(table, Some(known.imprint))])).await?.pop();
        // If the catalog is as it was, the layout differs only by what the source makes of it.
        let is_new = |(_, now): &(_, Option<Edition>)| {
            now.as_ref().is_none_or(|it| it.imprint.definition != known.imprint.definition)
        };
        let Some((_, now)) = changed.filter(is_new) else { return Ok(None) };
        if layout.is_none() {
            let sighting = state.sightings.borrow().get(&record.incarnation).and_then(|all| all.get(&table).copied());
            let is_ripe =
                |it: &Sighting| it.imprint == now.as_ref().map(|now| now.imprint) && run.checkpoint >= it.read_by;
            let cannot_wait = run.keeps_tables && now.as_ref().is_some_and(|now| known.is_in_doubt(now));
            let Some(sighting) = sighting.filter(|it| is_ripe(it) || cannot_wait) else { return Ok(None) };
            version = version.max(quiet_version(sighting.read_by));
        }
        let (change, next) = match (&now, layout) {
            (Some(now), layout) => known.explain(now, layout.unwrap_or(&now.layout(table))),
            (None, None) => (Some(SchemaChange::new(SchemaChangeKind::Drop)), (*known).clone()),
            (None, Some(_)) => {
                (Some(SchemaChange { rows: RowEffect::Unknown, ..SchemaChange::default() }), (*known).clone())
            }
        };
        let Some(mut change) = change else { return Ok(None) };
        let has_name =
            |other: &TableRecord| other.id != table && self.names_in_sink(record, other).contains(&next.name);
        if !change.renames.is_empty() && record.tables.iter().any(has_name) {
            change.rows = RowEffect::Unknown;
        }
        let (is_dropped, shown) = (change.kind == SchemaChangeKind::Drop, next.layout(table));
        let (known, since) = match change.rows {
            // The sink's table keeps its name until the copy.
            RowEffect::Unknown => {
                let head = within(AUDIT_LIMIT, "source", source.head()).await?.position;
                (
                    Edition { name: if run.keeps_tables { known.name.clone() } else { next.name.clone() }, ..next },
                    Version::end_of(head),
                )
            }
            // It differs from every edition until a poll finds that the sink has caught up.
            _ => (Edition { imprint: Imprint { definition: 0, ..next.imprint }, ..next }, version),
        };
        let step = Step { version, table: shown.with_change(change) };
        let (known, pending) = (Some(Arc::new(known)), Some(step.clone()));
        Ok(Some((step, SchemaRecord { known, since, pending, is_dropped, ..schema })))
    }

    /// The names that the sink may have it under: several while a rename is on its way, and none once it is dropped.
    pub(super) fn names_in_sink(&self, record: &ChangefeedRecord, table: &TableRecord) -> BTreeSet<TableName> {
        let catalog = self.ledger().catalog();
        let schema = catalog.schema(record.incarnation, table);
        if schema.is_dropped && schema.pending.is_none() {
            return BTreeSet::new();
        }
        let is_unfinished =
            |order: &&CopyOrder| catalog.copy_state(record.incarnation, table.id, order).stage != CopyStage::Done;
        let cause = table.copy.as_ref().filter(is_unfinished).and_then(|order| order.cause.as_ref());
        let on_their_way = schema.pending.iter().flat_map(|step| &step.table.change).chain(cause);
        let former = on_their_way.flat_map(|change| change.renames.iter().map(|(old, _)| old));
        former.chain([schema.known.as_ref().map_or(&table.name, |it| &it.name)]).cloned().collect()
    }
}
