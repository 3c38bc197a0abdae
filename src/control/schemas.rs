//! The Coordinator's answers to Dispatchers that stand at a schema change.

use std::rc::Rc;
use std::sync::Arc;

use super::catalog::{Awaited, ChangefeedRecord, Debt, Intent, Record, SchemaRecord};
use super::checkpoints::AUDIT_LIMIT;
use super::coordinator::Hub;
use super::editions::Progress;
use super::sources::SourceState;
use crate::actor::within;
use crate::change::{Position, SchemaChange, TableId};
use crate::error::{Class, Error, ErrorKind, Result};
use crate::protocol::{Answer, Question, Ruling, RunId, SchemaCall, ToDispatcher};

impl Hub {
    /// A call that cannot be answered now is made again.
    pub(super) async fn serve_schema(
        self: Rc<Self>,
        SchemaCall { run: id, number, dispatcher, table, question }: SchemaCall,
    ) {
        let Some(record) =
            self.with_current(&id, |run| run.asking.insert(number).then(|| run.record.clone())).flatten()
        else {
            return;
        };
        let state = self.source_state(record.source);
        let ruling = self.answer(&id, &state, &record, table, question).await;
        self.with_current(&id, |run| {
            run.asking.remove(&number);
            match ruling {
                Ok(ruling) => self.send(&dispatcher, ToDispatcher::Answer { number, answer: Answer::Ruling(ruling) }),
                Err(error) if error.class() == Class::Halt => run.end(Intent::Failed(error)),
                Err(error) => {
                    tracing::debug!(changefeed = &*id.changefeed, %error, "cannot look into a schema change yet")
                }
            }
        });
        self.notify();
    }

    fn schema_of(&self, id: &RunId, table: TableId) -> Result<(SchemaRecord, Progress)> {
        let found = self.with_current(id, |run| {
            let table = run.record.tables.get(*run.places.get(&table)?)?;
            Some((self.ledger().catalog().schema(run.record.incarnation, table), run.progress()))
        });
        found.flatten().ok_or_else(|| Error::new(ErrorKind::Interrupted, "the run has ended", "none is needed"))
    }

    async fn answer(
        self: &Rc<Self>,
        id: &RunId,
        state: &Rc<SourceState>,
        record: &ChangefeedRecord,
        table: TableId,
        question: Question,
    ) -> Result<Ruling> {
        let (schema, run) = self.schema_of(id, table)?;
        if let Question::Before { layout, version, .. } = &question
            && let Some(ruling) = Self::rule_at_once(&schema, layout.as_deref(), *version, &run)
        {
            return Ok(ruling);
        }
        let _turn = state.schema_turn.lock().await;
        let (mut schema, run) = self.schema_of(id, table)?;
        match question {
            Question::Before { layout, version, is_whole } => {
                if let Some(ruling) = Self::rule_at_once(&schema, layout.as_deref(), version, &run) {
                    return Ok(ruling);
                }
                let Some((step, schema)) = self.rule((state, record, &run), schema, layout.as_deref(), version).await?
                else {
                    return Ok(Ruling::Proceed);
                };
                // Another part may have an earlier change with that layout.
                self.store_schemas(&id.changefeed, Vec::from_iter(is_whole.then_some(schema))).await?;
                return Ok(Ruling::Deliver(step));
            }
            Question::Delivered(version) if schema.pending.take_if(|step| step.version == version).is_some() => {
                schema.known.take_if(|_| schema.is_dropped);
                self.store_schemas(&id.changefeed, vec![schema]).await?;
            }
            Question::Delivered(_) => {}
            Question::Approved { version, .. } if record.approved.get(&table).is_some_and(|last| version <= *last) => {}
            Question::Approved { version, text } => {
                let notice = Error::new(
                    ErrorKind::Prerequisite,
                    format!("paused at {text}"),
                    "make that change in the target, and resume",
                );
                self.with_current(id, |run| run.end(Intent::Awaiting(Awaited { table, version, notice })));
                return Ok(Ruling::Refused);
            }
            Question::Later { mut tables, position } => {
                let plan = self.with_current(id, |run| run.plan.clone());
                let is_later = |table: &TableId| {
                    let order = &plan.as_ref()?.copies.get(table)?.order;
                    Some(
                        !self
                            .ledger()
                            .catalog()
                            .copy_state(record.incarnation, *table, order)
                            .precedes(order, position),
                    )
                };
                tables.retain(|table| is_later(table) == Some(true));
                return Ok(Ruling::Tables(tables));
            }
            Question::Owes { tables, cause } => {
                let after = match run.keeps_tables {
                    true => Position::ZERO,
                    false => within(AUDIT_LIMIT, "source", self.source(state)?.head()).await?.position,
                };
                let owing = |table: TableId| {
                    let (schema, _) = self.schema_of(id, table)?;
                    let earlier = schema.debt.iter().flat_map(|debt| &debt.cause.columns);
                    let columns =
                        earlier.filter(|it| !cause.columns.contains(it)).chain(&cause.columns).cloned().collect();
                    let (after, cause) = (
                        schema.debt.as_ref().map_or(after, |it| it.after),
                        SchemaChange { columns, ..SchemaChange::default() },
                    );
                    Ok(SchemaRecord { debt: Some(Debt { after, cause: Arc::new(cause) }), ..schema })
                };
                self.store_schemas(&id.changefeed, tables.into_iter().map(owing).collect::<Result<_>>()?).await?;
            }
        }
        Ok(Ruling::Proceed)
    }

    /// The user has asked for the changefeed to go on, and so has seen to the schema change that it was paused at.
    pub(super) async fn approve(&self, id: &str) -> Result<()> {
        let Ok(mut record) = self.record(id).map(Arc::unwrap_or_clone) else { return Ok(()) };
        let Intent::Awaiting(awaited) = std::mem::replace(&mut record.intent, Intent::Paused) else { return Ok(()) };
        record.approved.insert(awaited.table, awaited.version);
        self.ledger().put(Record::Changefeed(Arc::new(record))).await
    }
}
