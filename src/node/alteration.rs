//! Takes a span through one schema change: the barrier, the user's approval, the write, and the copies that it calls for.
//!
//! Every span that a change touches does this by itself, and all come to the same verdict. `design/schemas.md` says why.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::TryFutureExt;

use super::courier::{Courier, Shipment};
use super::seam::Seam;
use crate::change::{
    Block, Change, Handling, Held, Position, RowEffect, SchemaChange, SchemaChangeKind as Kind, Table, TableId,
    TableName, Version,
};
use crate::config::OnSchemaChange;
use crate::error::{ErrorKind, Result};
use crate::protocol::{Plan, Question, Round, Ruling, Until, Wait};

/// Where a schema change comes from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Log,
    /// From the Coordinator, before a change that the span has been handed.
    Found,
    /// The same, with no change to follow.
    Quiet,
}

pub(super) struct Alteration {
    pub courier: Rc<Courier>,
    pub seam: Rc<Seam>,
    pub round: Round,
    /// What the target held when the span was opened.
    pub held: Rc<[Held]>,
    pub block: Block,
    pub origin: Origin,
    /// The sink has all before it by the store's count too, so that the span can be stopped here.
    pub is_at_rest: bool,
}

impl Alteration {
    fn plan(&self) -> &Plan {
        &self.courier.post.plan
    }

    async fn stand(&self, at: Version, until: Until) {
        self.courier.stand(self.round, Wait { at, until }).await;
    }

    pub async fn run(self) -> Result<()> {
        let Some(change) = self.block.changes().next() else { return Ok(()) };
        let (span, version, table) = (self.courier.lease().span.clone(), change.version(), change.table());
        if !span.is_whole() {
            self.stand(version, Until::Merged(format!("{table} is split, and has met a schema change"))).await;
        }
        self.stand(version, if self.is_at_rest { Until::Active } else { Until::Now }).await;
        let unknown = SchemaChange::default();
        let what = change.schema_change().unwrap_or(&unknown);
        if self.origin != Origin::Log {
            // Nothing of the table is written between it and this call, so no later version can hide it.
            if !self.held.iter().any(|held| held.table == table.id && held.through == version) {
                self.carry_out(change, (table.id, &table.name), what.clone(), &[]).await?;
            }
            self.courier.ask(table.id, Question::Delivered(version)).await;
            return Ok(());
        }
        let own = BTreeSet::from_iter(
            span.tables.iter().map(|(id, _)| *id).take_while(|_| what.tables.len() > 1 || what.kind.is_of_schema()),
        );
        let touched = match what.kind {
            kind if kind.is_of_schema() => self.plan().roll.bearers(&table.name.schema),
            _ if what.tables.is_empty() => {
                return self.carry_out(change, (table.id, &table.name), what.clone(), &[]).await;
            }
            _ => what.tables.to_vec(),
        };
        let others = touched
            .iter()
            .map(|(id, _)| *id)
            .filter(|id| !own.contains(id) && self.plan().roll.tables.contains_key(id));
        if let others @ [_, ..] = &Vec::from_iter(others)[..] {
            self.stand(version, Until::Delivered(others.to_vec(), Version { ordinal: 0, ..version })).await;
        }
        let intact = self.intact(change, what, &touched).await;
        let is_whole = intact.len() == touched.len();
        let leader = touched.first().map(|(id, _)| *id);
        if let Some(leader) = leader.filter(|leader| is_whole && !own.contains(leader)) {
            self.stand(version, Until::Delivered(vec![leader], Version::end_of(version.position))).await;
        }
        let is_inside = |name: &TableName| name.schema == table.name.schema;
        let shared = match what.kind {
            Kind::DropSchema => SchemaChange {
                tables: touched.iter().filter(|(_, it)| is_inside(it)).cloned().collect(),
                ..what.clone()
            },
            _ => what.clone(),
        };
        let is_mine =
            |(id, _): &&(TableId, TableName)| if what.kind.is_of_schema() { own.contains(id) } else { *id == table.id };
        for (id, name) in touched.iter().filter(is_mine) {
            let is_done = self.held.iter().any(|held| held.table == *id && held.through >= version)
                || self.seam.shows(*id, change);
            let is_bystander = what.like.as_ref() == Some(name)
                || what.kind.is_of_schema() && (what.kind != Kind::DropSchema || !is_inside(name));
            let part = match () {
                () if is_done => None,
                () if is_whole && leader == Some(*id) => Some(shared.clone()),
                () if is_bystander => None,
                () if is_whole => Some(SchemaChange { handling: Handling::Echo, ..shared.clone() }),
                () => alone(name, what),
            };
            if let Some(part) = part {
                self.carry_out(change, (*id, name), part, if is_whole { &intact } else { &[] }).await?;
            }
        }
        Ok(())
    }

    /// Those of the tables that the sink has as they were just before the change.
    async fn intact(&self, change: Change<'_>, what: &SchemaChange, touched: &[(TableId, TableName)]) -> Vec<TableId> {
        let plan = self.plan();
        let is_wanted = |(id, name): &&(TableId, TableName)| {
            plan.roll.tables.contains_key(id)
                && (what.like.as_ref() == Some(name) || !plan.sink.options.ignores_ddl(name, what.kind))
        };
        let mut intact = Vec::from_iter(touched.iter().filter(is_wanted).map(|(id, _)| *id));
        let later = self.copied_later(&intact, change.position()).await;
        intact.retain(|id| !later.contains(id));
        intact
    }

    /// Delivers what the change does in the place of one table. If it needs a copy, so do the `partners`.
    async fn carry_out(
        &self,
        change: Change<'_>,
        (id, name): (TableId, &TableName),
        mut what: SchemaChange,
        partners: &[TableId],
    ) -> Result<()> {
        let (courier, version, options) = (&*self.courier, change.version(), &self.plan().sink.options);
        if options.ignores_ddl(name, what.kind) {
            return Ok(());
        }
        let table = match what.kind.is_of_schema() && what.handling == Handling::Apply {
            true => Table::new(id, change.table().name.clone(), []),
            false => Table { id, name: name.clone(), ..change.table().clone() },
        };
        // MySQL logs `IF NOT EXISTS` whether or not the table was there.
        what.is_conditional &= what.kind != Kind::Create || !self.plan().roll.born.contains(&id);
        // An edition is read under the same lock as the rows.
        let position = if self.origin == Origin::Log { change.position() } else { Position::new(u64::MAX, 0) };
        if partners.is_empty() && !self.copied_later(&[id], position).await.is_empty() {
            what.rows = RowEffect::Unknown;
        }
        if options.schema_changes == OnSchemaChange::Pause && what.handling == Handling::Apply {
            let text =
                options.shape_ddl(&table, &what, name).change.as_ref().map(|it| it.describe(&options.target(name)));
            let text = format!("a schema change to {name} at {}: {}", version.position, text.unwrap_or_default());
            if let Ruling::Refused = courier.ask(id, Question::Approved { version, text }).await {
                self.stand(version, Until::Never).await;
            }
            what.handling = Handling::ByUser;
        }
        let shaped = options.shape_ddl(&table, &what, name);
        let (keeps_tables, cause) = (courier.post.sink.keeps_tables(), Arc::new(what));
        let owe = async |is_stuck| {
            let is_changed = |_: &TableId| cause.like.is_none() && !cause.kind.is_of_schema();
            let tables = Vec::from_iter(BTreeSet::from_iter(partners.iter().copied().filter(is_changed).chain([id])));
            courier.ask(id, Question::Owes { tables, cause: cause.clone() }).await;
            if is_stuck {
                self.stand(version, Until::Never).await;
            }
        };
        if shaped.change.as_ref().is_some_and(|it| it.rows == RowEffect::Unknown && it.handling != Handling::Echo) {
            owe(keeps_tables).await;
        }
        let block = Block::ddl(&shaped, version, change.commit_micros(), self.block.watermark().clone());
        let shipment = Shipment::new(courier);
        match shipment.send(vec![block]).and_then(|()| shipment.settle()).await {
            Err(error) if error.kind() == ErrorKind::NeedsCopy => {
                tracing::info!(changefeed = &*self.plan().run.changefeed, table = %name, "copying again: {}", error.cause());
                owe(true).await;
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Those of the tables whose copy is unfinished, or may have something of a change at `position`.
    async fn copied_later(&self, tables: &[TableId], position: Position) -> BTreeSet<TableId> {
        let tables = Vec::from_iter(tables.iter().copied().filter(|id| self.plan().copies.contains_key(id)));
        let Some(&first) = tables.first() else { return BTreeSet::new() };
        match self.courier.ask(first, Question::Later { tables, position }).await {
            Ruling::Tables(later) => later.into_iter().collect(),
            _ => BTreeSet::new(),
        }
    }
}

/// What a change to several tables comes to for one, where the sink does not have all of them as they were.
fn alone(name: &TableName, what: &SchemaChange) -> Option<SchemaChange> {
    match what.origin_of(name).filter(|_| what.kind != Kind::DropSchema) {
        None => {
            let statement = what.statement.as_ref().map(|it| it.about("DROP TABLE IF EXISTS", name));
            Some(SchemaChange { statement, ..SchemaChange::new(Kind::Drop) })
        }
        Some(old) if old == name && what.kind == Kind::Rename => None,
        Some(_) => Some(SchemaChange { rows: RowEffect::Unknown, ..what.clone() }),
    }
}
