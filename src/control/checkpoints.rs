//! Storing checkpoints and releasing history, in rounds, one source at a time.
//!
//! A round takes the runs' progress, *then* audits the source, then stores, then releases. So a checkpoint never
//! passes a point where a table left the log, and the source never forgets what a restart would need.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::catalog::{ChangefeedRecord, Checkpoints, Intent, Record, SourceRecord};
use super::coordinator::Hub;
use super::editions::Progress;
use super::sources::SourceState;
use crate::actor::within;
use crate::change::TableId;
use crate::error::{Class, Error, ErrorKind, Result};
use crate::protocol::ToMaintainer;
use crate::source::{self, Capture, Finding, TableInfo};

const INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
/// A source with many tables is audited less often, so that audits take at most this part of the time.
const DUTY: u32 = 10;
pub(super) const AUDIT_LIMIT: Duration = Duration::from_secs(15);

impl Hub {
    /// Runs rounds for as long as the source is stored. They go on while its changefeeds are stopped, because an
    /// audit also protects the source's application.
    pub(super) async fn keep(self: Rc<Self>, state: Rc<SourceState>) {
        let mut pause = INTERVAL;
        loop {
            tokio::time::sleep(pause).await;
            if self.closing.get() || self.source_record(state.id).is_err() {
                return;
            }
            let known = state.fault();
            pause = match self.checkpoint(&state).await {
                Ok(()) => {
                    (state.audits.get().into_iter().min().unwrap_or_default() * DUTY).clamp(INTERVAL, LONGEST_INTERVAL)
                }
                Err(error) if error.class() == Class::Halt => LONGEST_INTERVAL,
                Err(error) => {
                    if known.is_none() {
                        tracing::warn!(source = state.id.0, %error, "cannot store checkpoints; retrying");
                    }
                    INTERVAL
                }
            };
            self.enforce_retention(&state).await;
            self.tend(&state);
        }
    }

    /// Stores the progress made so far by all changefeeds on the source.
    pub(super) async fn checkpoint(&self, state: &SourceState) -> Result<()> {
        let asked_at = state.rounds.get();
        let Some(_turn) = self.turn(state).await else { return Ok(()) };
        // A round that began while this call waited has done its work.
        if state.rounds.get() != asked_at {
            return state.fault().map_or(Ok(()), Err);
        }
        self.round(state).await
    }

    /// The caller has the source's turn.
    pub(super) async fn round(&self, state: &SourceState) -> Result<()> {
        state.rounds.set(state.rounds.get() + 1);
        let changefeeds: Vec<_> = self.ledger().catalog().changefeeds_on(state.id).cloned().collect();
        let outcome =
            if changefeeds.is_empty() { self.dismantle(state).await } else { self.advance(state, &changefeeds).await };
        state.fault.replace(outcome.clone().err());
        changefeeds.iter().for_each(|changefeed| self.publish(&changefeed.definition.id));
        outcome
    }

    async fn advance(&self, state: &SourceState, changefeeds: &[Arc<ChangefeedRecord>]) -> Result<()> {
        let progress =
            |record: &ChangefeedRecord| self.with_active(&record.definition.id, |run| run.report.checkpoint.clone());
        let progress: Vec<_> = changefeeds.iter().map(|record| progress(record)).collect();
        let end = |record: &ChangefeedRecord, ending| self.end(&record.definition.id, ending);
        let halt = |error: &Error| {
            // A full disk may empty again, and meanwhile the changefeeds can go on delivering.
            if error.class() == Class::Halt && error.kind() != ErrorKind::DataDir {
                changefeeds.iter().for_each(|record| end(record, Intent::Failed(error.clone())));
            }
        };
        if !changefeeds.iter().any(|record| record.holds_history()) {
            return self.let_go(state).await;
        }
        let began = self.env.clock().now();
        let tables = self.audit(state).await.inspect_err(halt)?;
        for (record, progress) in changefeeds.iter().zip(&progress) {
            let run = self.with_active(&record.definition.id, |run| {
                (run.plan.is_polled && run.ending.is_none(), run.keeps_tables)
            });
            let Some((checkpoint, (is_polled, keeps_tables))) = progress.as_ref().map(|it| it.position).zip(run) else {
                continue;
            };
            self.note_newcomers(state, record, &tables, checkpoint).await.inspect_err(halt)?;
            if is_polled {
                self.poll_editions(state, record, Progress { checkpoint, keeps_tables }).await.inspect_err(halt)?;
            }
        }
        state.audits.set([state.audits.get()[1], self.env.clock().now() - began]);

        let (mut checkpoints, mut moved) = (BTreeMap::new(), false);
        for (record, progress) in changefeeds.iter().zip(progress) {
            let mut checkpoint = self.ledger().catalog().checkpoint(record);
            if let Some(progress) = progress {
                match self.check_captures(record) {
                    Ok(()) => {
                        moved |= progress.position > checkpoint.position;
                        checkpoint.advance(&progress);
                    }
                    Err(error) => end(record, Intent::Failed(error)),
                }
            }
            checkpoints.insert(record.incarnation, checkpoint);
        }
        if moved {
            self.ledger()
                .put(Record::Checkpoints(Arc::new(Checkpoints { source: state.id, changefeeds: checkpoints })))
                .await?;
        }
        for record in changefeeds {
            let stored = self.ledger().catalog().checkpoint(record);
            self.with_active(&record.definition.id, |run| {
                if run.goal().is_some_and(|goal| stored.position >= goal) {
                    run.end(Intent::Finished);
                }
                if run.copies.unfinished.is_empty() {
                    self.send(&run.plan.run.maintainer(), ToMaintainer::Stored(stored));
                }
            });
        }
        self.notify();
        let Some(hold) = self.ledger().catalog().hold(state.id) else { return Ok(()) };
        within(AUDIT_LIMIT, "source", self.source(state)?.release(&hold)).await.inspect_err(halt)?;
        self.measure_retention(state, changefeeds).await
    }

    /// Drops the captures that no changefeed needs, has the source check the rest, and lists its tables.
    /// The caller has the source's turn.
    pub(super) async fn audit(&self, state: &SourceState) -> Result<Vec<TableInfo>> {
        let (stored, source) = (self.source_record(state.id)?, self.source(state)?);
        let needed: BTreeSet<TableId> = self
            .ledger()
            .catalog()
            .changefeeds_on(state.id)
            .filter(|record| record.holds_history())
            .flat_map(|record| &record.tables)
            .map(|table| table.id)
            .chain(state.reserved.borrow().values().flatten().copied())
            .collect();
        let mut captures = stored.captures.clone();
        captures.retain(|table, _| needed.contains(table));
        // Forgotten here first: a capture that the source has dropped must never be taken for a sound one.
        let save = async |captures: &BTreeMap<_, _>| {
            if self.source_record(state.id)?.captures == *captures {
                return Ok(());
            }
            self.ledger()
                .put(Record::Source(Arc::new(SourceRecord { captures: captures.clone(), ..(*stored).clone() })))
                .await
        };
        save(&captures).await?;

        let sound = captures.iter().filter(|(_, capture)| capture.broken.is_none());
        let sound: Vec<_> = sound
            .map(|(&table, capture)| Capture { table, since: capture.since, stamp: capture.stamp.clone() })
            .collect();
        let audit = async {
            source::verify(&*source, &stored.identity).await?;
            source.audit(&sound).await
        };
        for finding in within(AUDIT_LIMIT, "source", audit).await? {
            match finding {
                Finding::Restamped(table, stamp) => captures.entry(table).and_modify(|capture| capture.stamp = stamp),
                Finding::Broken(table, error) => {
                    captures.entry(table).and_modify(|capture| capture.broken = Some(error))
                }
            };
        }
        save(&captures).await?;
        within(AUDIT_LIMIT, "source", source.tables()).await
    }

    /// Fails if one of the changefeed's tables has not been in the log without a break.
    pub(super) fn check_captures(&self, record: &ChangefeedRecord) -> Result<()> {
        let source = self.source_record(record.source)?;
        record.tables.iter().try_for_each(|table| match source.captures.get(&table.id) {
            Some(capture) if capture.since == table.since => capture.broken.clone().map_or(Ok(()), Err),
            _ => {
                let cause = format!("{} was out of the source's log for a time, so its changes have a gap", table.name);
                Err(Error::needs_copy(cause))
            }
        })
    }
}
