//! The Coordinator's part in copies: it stores their states for the Dispatchers, keeps them to the changefeed's rate,
//! and adds them up for the status.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::catalog::{Catalog, ChangefeedRecord, CopyRecord, Intent, Record};
use super::coordinator::Hub;
use super::transfer::TABLES_SHOWN;
use super::{CopyProgress, SpanStatus, Status};
use crate::actor::Time;
use crate::change::{Epoch, Position, SpanId, TableId};
use crate::error::Error;
use crate::protocol::{Answer, BlockedBy, CopyCall, CopyOrder, CopyStage, CopyState, PlannedCopy, Stage, ToDispatcher};

/// A changefeed's copies, as far as they are stored.
#[derive(Default)]
pub(super) struct Copies {
    pub unfinished: BTreeSet<TableId>,
    pub spoiled: BTreeSet<TableId>,
    /// Of the finished ones.
    consistent_from: Position,
    /// The rows read and expected of each table that was taken on together with an unfinished one.
    counts: BTreeMap<TableId, (u64, u64)>,
    pub rows_in_run: u64,
    began: Time,
    /// When the changefeed's rate allows the next bytes.
    paced_until: Time,
    /// Each table's newest call, and whether it has been answered.
    calls: BTreeMap<TableId, ((Epoch, u64), bool)>,
    pub troubles: BTreeMap<TableId, Error>,
}

impl Copies {
    /// Also gives those that a run from the stored checkpoint must know of.
    pub fn load(catalog: &Catalog, record: &ChangefeedRecord, now: Time) -> (Self, BTreeMap<TableId, PlannedCopy>) {
        let mut planned = BTreeMap::new();
        for table in &record.tables {
            let Some(order) = table.copy.clone() else { continue };
            let (group, state) =
                (table.group.unwrap_or(table.id), catalog.copy_state(record.incarnation, table.id, &order));
            planned.insert(table.id, PlannedCopy { order, group, state });
        }
        let is_due = |copy: &&PlannedCopy| copy.state.stage != CopyStage::Done;
        let numbers = BTreeSet::from_iter(planned.values().filter(is_due).map(|copy| copy.order.number));
        let mut copies = Self { consistent_from: record.start.position, began: now, ..Self::default() };
        planned.iter().for_each(|(table, copy)| copies.count(*table, &copy.order, &copy.state));
        copies.counts.retain(|table, _| numbers.contains(&planned[table].order.number));
        let checkpoint = catalog.checkpoint(record).position;
        planned.retain(|_, copy| {
            is_due(&&*copy) || checkpoint < copy.state.consistent_from(&copy.order).max(copy.state.described_by)
        });
        (copies, planned)
    }

    fn count(&mut self, table: TableId, order: &CopyOrder, state: &CopyState) {
        let expected = if state.stage < CopyStage::Read { order.estimate.max(state.rows) } else { state.rows };
        if let Some((rows, _)) = self.counts.insert(table, (state.rows, expected)) {
            self.rows_in_run += state.rows.saturating_sub(rows);
        }
        self.spoiled.extend((state.stage == CopyStage::Spoiled).then_some(table));
        if state.stage == CopyStage::Done {
            self.unfinished.remove(&table);
            self.consistent_from = self.consistent_from.max(state.consistent_from(order));
        } else {
            self.unfinished.insert(table);
        }
    }

    /// Whether the table was taken on together with one that was not copied when this was loaded.
    pub fn involves(&self, table: TableId) -> bool {
        self.counts.contains_key(&table)
    }

    pub fn consistent_from(&self) -> Option<Position> {
        self.unfinished.is_empty().then_some(self.consistent_from)
    }

    pub fn blocker(&self, record: &ChangefeedRecord, spans: &BTreeMap<SpanId, SpanStatus>) -> Option<BlockedBy> {
        self.unfinished.first()?;
        let copied = record.tables.iter().filter(|table| self.unfinished.contains(&table.id));
        let tables = Vec::from_iter(copied.take(TABLES_SHOWN).map(|table| table.name.clone()));
        let span = spans.values().find(|span| tables.first().is_some_and(|table| span.tables.contains(table)));
        Some(BlockedBy { stage: Stage::Copy, node: span.map(|it| it.node), span: span.map(|it| it.id), tables })
    }

    fn show(&self, now: Time, status: &mut Status) {
        status.consistent_from = self.consistent_from();
        status.copy = self.unfinished.first().map(|_| {
            let (rows, estimated_rows) = self.counts.values().fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
            let rate = self.rows_in_run as f64 / now.saturating_sub(self.began).as_secs_f64().max(0.1);
            CopyProgress {
                tables: self.counts.len(),
                tables_done: self.counts.len() - self.unfinished.len(),
                rows,
                estimated_rows,
                rows_per_second: rate as u64,
                time_left: Duration::try_from_secs_f64((estimated_rows - rows) as f64 / rate).ok(),
            }
        });
    }
}

impl Hub {
    pub(super) fn show_copies(&self, record: &ChangefeedRecord, status: &mut Status) {
        let now = self.env.clock().now();
        let shown = self.with_run(&record.definition.id, |run| {
            run.copies.show(now, status);
            status.consistent_from.take_if(|_| run.is_parted);
        });
        if shown.is_none() {
            Copies::load(&self.ledger().catalog(), record, now).0.show(now, status);
        }
    }

    pub(super) async fn serve_copy(self: Rc<Self>, call: CopyCall) {
        let CopyCall { run: id, epoch, number, dispatcher, tables, bytes, trouble } = call;
        let heard = self.with_current(&id, |run| {
            let newest = tables.iter().filter_map(|(table, _)| run.copies.calls.get(table).copied()).max();
            let is_new = newest.is_none_or(|(newest, _)| newest < (epoch, number));
            for (table, _) in tables.iter().filter(|_| is_new) {
                run.copies.calls.insert(*table, ((epoch, number), false));
                match &trouble {
                    Some(error) => run.copies.troubles.insert(*table, error.clone()),
                    None => run.copies.troubles.remove(table),
                };
            }
            (is_new || newest == Some(((epoch, number), true)))
                .then(|| (is_new, run.plan.clone(), run.record.incarnation))
        });
        let Some((is_new, plan, incarnation)) = heard.flatten() else { return };
        let tables = Vec::from_iter(
            tables.into_iter().filter_map(|(it, state)| Some((it, &plan.copies.get(&it)?.order, state))),
        );
        if is_new {
            // All at once, so that no later call can come between them.
            let record = |(table, order, state): &(TableId, &CopyOrder, Option<CopyState>)| {
                let (number, from) = (order.number, order.from.position);
                Some(Record::Copy(Arc::new(CopyRecord {
                    incarnation,
                    table: *table,
                    number,
                    from,
                    state: state.clone()?,
                })))
            };
            let stored = self.ledger().put_all(tables.iter().filter_map(record).collect()).await;
            let now = self.env.clock().now();
            let turn = self.with_current(&id, |run| {
                if let Err(error) = stored {
                    run.end(Intent::Failed(error));
                    return None;
                }
                let stored = tables.iter().filter_map(|(table, order, state)| Some((*table, order, state.as_ref()?)));
                stored.for_each(|(table, order, state)| run.copies.count(table, order, state));
                let rate = plan.catch_up_rate.filter(|_| bytes > 0);
                let Some(takes) = rate.map(|rate| Duration::from_secs_f64(bytes as f64 / rate as f64)) else {
                    return Some(now);
                };
                let turn = run.copies.paced_until.max(now);
                run.copies.paced_until = turn + takes;
                Some(turn)
            });
            self.publish(&id.changefeed);
            let Some(turn) = turn.flatten() else { return };
            if turn > now {
                tokio::time::sleep(turn - now).await;
            }
            self.with_current(&id, |run| {
                for (table, ..) in &tables {
                    run.copies
                        .calls
                        .entry(*table)
                        .and_modify(|(call, is_answered)| *is_answered |= *call == (epoch, number));
                }
            });
        }
        let asked = tables.iter().filter(|(.., state)| state.is_none());
        let states =
            asked.map(|(it, order, _)| (*it, self.ledger().catalog().copy_state(incarnation, *it, order))).collect();
        self.send(&dispatcher, ToDispatcher::Answer { number, answer: Answer::States(states) });
    }

    /// Deletes the states of changefeeds that have been removed.
    pub(super) async fn forget_copies(&self) {
        let orphans: Vec<_> = {
            let catalog = self.ledger().catalog();
            let known = BTreeSet::from_iter(catalog.changefeeds.values().map(|record| record.incarnation));
            let copies =
                catalog.copies.values().filter(|it| !known.contains(&it.incarnation)).cloned().map(Record::Copy);
            let schemas = catalog.schemas.values().filter(|it| !known.contains(&it.incarnation)).cloned();
            copies.chain(schemas.map(Record::Schema)).collect()
        };
        for record in orphans {
            if let Err(error) = self.ledger().delete(record).await {
                return tracing::warn!(%error, "cannot delete the state of a table");
            }
        }
    }
}
