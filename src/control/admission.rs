//! Creating a changefeed, and resuming one under a changed definition.
//!
//! All that can be checked is checked before anything is made on the source, and after a later error what was made
//! is removed again.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::catalog::{Baseline, CaptureRecord, ChangefeedRecord, Intent, Record, SourceRecord, TableRecord};
use super::choice::Addition;
use super::coordinator::Hub;
use super::preflight::Findings;
use super::sources::SourceState;
use crate::actor::within;
use crate::advice::{self, Advice, Severity};
use crate::change::{Position, TableId, Watermark};
use crate::config::{Definition, Newcomers, Request, list};
use crate::error::{Class, Error, ErrorKind, Result};
use crate::protocol::{CALL_LIMIT, CopyOrder, Emptiness, FIRST_ORDINAL};
use crate::source::{self, CopyRequest, SchemaChanges, Source, TableCopy};

/// How long it spends on finding empty tables, which are copied like any other after that.
const PROBE_LIMIT: Duration = Duration::from_secs(5);

impl Hub {
    /// Stores a changefeed under a new definition or with other tables, and starts it if the request says so. The caller
    /// has claimed it.
    pub(super) async fn redefine(
        self: &Rc<Self>,
        request: &Request,
        stored: Option<Arc<ChangefeedRecord>>,
    ) -> Result<()> {
        let id = &request.definition.id;
        let (incarnation, findings) = self.unless_closing(self.examine(request, stored.as_deref())).await?;
        let is_settled = self.with_active(id, |run| !run.is_unsettled()) == Some(true);
        if is_settled && request.newcomers == Newcomers::Sound && findings.added.is_empty() {
            return Ok(());
        }
        let running = self.with_active(id, |run| run.record.source).map(|source| self.source_state(source));
        let admit = async {
            if let Some(state) = running.as_ref().filter(|_| !findings.added.is_empty() && !findings.kept.is_empty()) {
                // A capture may have to wait, and the other tables go on meanwhile.
                let _turn = self.turn(state).await;
                state.reserved.borrow_mut().insert(incarnation, findings.added.iter().map(|it| it.table.id).collect());
                self.unless_closing(self.capture(state, &findings.added, false)).await?;
            }
            self.with_run(id, |run| run.is_restarting = true);
            self.stop(id, Intent::Run).await;
            self.admit(request, incarnation, &findings).await
        };
        let admitted = admit.await;
        running.iter().for_each(|state| drop(state.reserved.borrow_mut().remove(&incarnation)));
        self.publish(id);
        if !request.starts || self.runs.borrow().contains_key(id) || admitted.is_err() && running.is_none() {
            return admitted;
        }
        let started = self.start(id).await;
        if let (Err(error), Some(_), Ok(record)) = (&started, &running, self.record(id)) {
            self.conclude(&record, Intent::Failed(error.clone())).await;
            self.publish(id);
        }
        let is_told = |it: &&Advice| it.severity == Severity::Risk && stored.is_none();
        for risk in findings.advice.iter().filter(is_told) {
            tracing::warn!(changefeed = id, "{}", risk.finding);
        }
        admitted.and(started)
    }

    /// Checks a request, and has the sink make its tables. Changes nothing on the source. Gives the incarnation too.
    async fn examine(&self, request: &Request, stored: Option<&ChangefeedRecord>) -> Result<(u64, Findings)> {
        let incarnation = match stored {
            Some(stored) => self.check_same_sink(stored, &request.definition).map(|()| stored.incarnation)?,
            None => self.ledger().next_number().await?,
        };
        let (mut found, sink) = self.preflight(request, stored, incarnation, self.services().durable).await?;
        let mut outcome = advice::require(&found.advice);
        if let Some(stored) = stored.filter(|_| request.resync.is_none() || !found.kept.is_empty()) {
            outcome = outcome.and(stored.check_history());
        }
        if let Some(sink) = sink {
            if outcome.is_ok() {
                outcome = found.fit.prepare(&*sink, &found.expected).await;
            }
            within(CALL_LIMIT, "sink", sink.close().map(Ok)).await?;
        }
        outcome.map(|()| (incarnation, found))
    }

    /// Captures the tables and stores the changefeed, which must not be running.
    async fn admit(self: &Rc<Self>, request: &Request, incarnation: u64, findings: &Findings) -> Result<()> {
        loop {
            let state = match self.record(&request.definition.id) {
                Ok(stored) => self.source_state(stored.source),
                Err(_) => self.enrol(&findings.identity, &request.definition.source).await?,
            };
            // Its last changefeed may have been removed while this one waited.
            let Some(_turn) = self.turn(&state).await else { continue };
            let stored = self.unless_closing(self.take_on(&state, request, incarnation, findings)).await;
            if stored.is_err() {
                self.ledger().settle().await;
                if let Err(error) = self.round(&state).await {
                    tracing::debug!(%error, "cannot tidy the source yet");
                }
            }
            return stored;
        }
    }

    /// Has the log carry the tables that it does not. With `must_hold` it is also made to hold its history. The caller
    /// has the source's turn.
    async fn capture(&self, state: &SourceState, added: &[Addition], must_hold: bool) -> Result<()> {
        let mut record = SourceRecord::clone(&*self.source_record(state.id)?);
        let is_missing = |table: &TableId| record.captures.get(table).is_none_or(|capture| capture.broken.is_some());
        let missing: Vec<_> = added.iter().map(|added| added.table.id).filter(is_missing).collect();
        if !must_hold && missing.is_empty() {
            return Ok(());
        }
        for capture in within(CALL_LIMIT, "source", self.source(state)?.capture(&missing)).await? {
            record
                .captures
                .insert(capture.table, CaptureRecord { since: capture.since, stamp: capture.stamp, broken: None });
        }
        self.ledger().put(Record::Source(Arc::new(record))).await
    }

    async fn take_on(
        &self,
        state: &SourceState,
        request: &Request,
        incarnation: u64,
        findings: &Findings,
    ) -> Result<()> {
        let Findings { kept, added, fit, .. } = findings;
        let (definition, stored) = (&request.definition, self.record(&request.definition.id).ok());
        let hold = self.ledger().catalog().hold(state.id);
        // With nothing but copies to make, it needs none of the source's history.
        let starts_over = stored.is_some() && kept.is_empty() && added.iter().all(|it| it.estimate.is_some());
        // New credentials replace the source's if they are this changefeed's, or if the old ones have stopped working.
        let changed = stored.as_ref().is_some_and(|stored| stored.definition.source != definition.source);
        if changed || hold.is_none() || self.audit(state).await.is_err() {
            self.readdress(state, &definition.source).await?;
            match if hold.is_some() { self.audit(state).await.err() } else { None } {
                Some(error) if starts_over && error.class() == Class::Halt && error.kind() != ErrorKind::Denied => {
                    self.forget_captures(state).await?
                }
                outcome => outcome.map_or(Ok(()), Err)?,
            }
        }
        self.capture(state, added, stored.is_none() || starts_over).await?;

        let (source, captures) = (self.source(state)?, self.source_record(state.id)?);
        let taken = |Addition { table, is_listed, estimate, .. }: &Addition| {
            let is_born = !is_listed && estimate.is_none();
            let capture = captures.captures.get(&table.id).ok_or_else(|| {
                Error::new(ErrorKind::Interrupted, format!("{} was dropped meanwhile", table.name), "try again")
            })?;
            let (id, name, since) = (table.id, table.name.clone(), capture.since);
            Ok(TableRecord { id, name, since, group: None, is_indivisible: false, is_born, copy: None, baseline: None })
        };
        let taken: Vec<_> = added.iter().map(taken).collect::<Result<_>>()?;
        let from = match &stored {
            Some(_) if added.is_empty() => Watermark::default(),
            Some(_) => within(CALL_LIMIT, "source", source.head()).await?,
            None => choose_start(&*source, request, hold, &taken).await?,
        };
        let start = match &stored {
            Some(stored)
                if !added.is_empty() && from.position < self.ledger().catalog().checkpoint(stored).position =>
            {
                let cause = format!("the source's log ends at {}, before the checkpoint", from.position);
                return Err(Error::new(
                    ErrorKind::HistoryGone,
                    cause,
                    "use a new changefeed id, and replace the target's rows",
                ));
            }
            Some(stored) if !starts_over => stored.start.clone(),
            _ => from.clone(),
        };
        let mut tables: Vec<_> = kept.iter().cloned().chain(taken).map(|table| fit.apply(table)).collect();
        if added.iter().any(|added| added.estimate.is_some()) {
            self.order_copies(&*source, incarnation, from, added, &mut tables).await?;
        }
        self.take_baselines(&*source, &mut tables).await?;
        let stored = stored.as_deref();
        let had = stored.filter(|it| it.definition.filter != definition.filter).into_iter().flat_map(|it| &it.tables);
        let left = Vec::from_iter(had.map(|it| &it.name).filter(|name| !definition.filter.matches(name)));
        if !left.is_empty() {
            tracing::warn!(changefeed = definition.id, "its new table filter leaves out {}", list(left.iter()));
        }
        let record = ChangefeedRecord {
            incarnation,
            definition: definition.clone(),
            source: state.id,
            tables,
            start,
            intent: stored.filter(|_| !request.starts).map_or(Intent::Run, |it| it.intent.clone()),
            approved: stored.map(|it| it.approved.clone()).unwrap_or_default(),
            created: stored.map_or_else(|| Some(self.services().board.now()), |it| it.created),
            skipped: stored.map(|it| it.skipped.clone()).unwrap_or_default(),
        };
        self.ledger().put(Record::Changefeed(Arc::new(record))).await
    }

    /// Reads the editions of the tables that no copy will give one.
    async fn take_baselines(&self, source: &dyn Source, tables: &mut [TableRecord]) -> Result<()> {
        let wanted = Vec::from_iter(
            tables.iter().filter(|it| it.copy.is_none() && it.baseline.is_none()).map(|it| (it.id, None)),
        );
        if wanted.is_empty() || source.schema_changes() != SchemaChanges::Polled {
            return Ok(());
        }
        let mut editions = BTreeMap::from_iter(within(CALL_LIMIT, "source", source.editions(&wanted)).await?);
        let (read_by, number) =
            (within(CALL_LIMIT, "source", source.head()).await?.position, self.ledger().next_number().await?);
        for table in tables {
            if let Some(edition) = editions.remove(&table.id).flatten() {
                table.baseline = Some(Baseline { number, edition: Arc::new(edition), read_by });
            }
        }
        Ok(())
    }

    async fn order_copies(
        &self,
        source: &dyn Source,
        incarnation: u64,
        from: Watermark,
        added: &[Addition],
        tables: &mut [TableRecord],
    ) -> Result<()> {
        let (number, deadline) = (self.ledger().next_number().await?, self.env.clock().now() + PROBE_LIMIT);
        let added = BTreeMap::from_iter(
            added.iter().filter_map(|it| Some((it.table.id, (it.estimate?, it.is_repeat, it.cause.clone())))),
        );
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        tables.iter_mut().for_each(|table| groups.entry(table.group.unwrap_or(table.id)).or_default().push(table));
        for group in groups.into_values().filter(|group| group.iter().any(|table| added.contains_key(&table.id))) {
            // So that every commit after this call comes as a change, where there is nothing else to copy.
            let new = BTreeSet::from_iter(group.iter().map(|table| table.id).filter(|table| added.contains_key(table)));
            let left = deadline.saturating_sub(self.env.clock().now());
            let mut empty = match new.iter().all(|table| added[table].0 == 0) && !left.is_zero() {
                true => within(left, "source", view_if_empty(source, &new)).await.ok().flatten(),
                false => None,
            };
            // A cascade must find its child rows as they were when the parent changed.
            let are_all_read = empty.is_none();
            for table in group.into_iter().filter(|table| are_all_read || new.contains(&table.id)) {
                let (estimate, is_repeat, cause) = match added.get(&table.id) {
                    Some(known) => known.clone(),
                    None => (within(CALL_LIMIT, "source", source.estimate(table.id)).await?, true, None),
                };
                // The source may not have moved since the last copy.
                let last = self.ledger().catalog().copies.get(&(incarnation, table.id)).cloned();
                let first_ordinal = last
                    .filter(|last| last.from == from.position)
                    .map_or(FIRST_ORDINAL, |last| last.state.next_ordinal + 1);
                let (from, empty) = (from.clone(), empty.as_mut().and_then(|all| all.remove(&table.id)));
                table.copy = Some(CopyOrder { number, from, first_ordinal, is_repeat, estimate, empty, cause });
            }
        }
        Ok(())
    }

    fn check_same_sink(&self, stored: &ChangefeedRecord, asked: &Definition) -> Result<()> {
        let target = |definition: &Definition| {
            let Some(uri) = &definition.sink else { return Ok("a subscriber".to_owned()) };
            let sink = self.services().sinks.make(&self.sink_context(definition, stored.incarnation))?;
            Ok(sink.target().unwrap_or_else(|| uri.anonymous().to_string()))
        };
        let (had, wanted): (String, String) = (target(&stored.definition)?, target(asked)?);
        if had == wanted {
            return Ok(());
        }
        let cause = format!("changefeed {} delivers to {had}, not to {wanted}", asked.id);
        Err(Error::config(cause, "give the stored sink, or use a new changefeed id"))
    }
}

async fn view_if_empty(
    source: &dyn Source,
    tables: &BTreeSet<TableId>,
) -> Result<Option<BTreeMap<TableId, Emptiness>>> {
    let request = CopyRequest { tables: tables.iter().copied().collect(), after: None };
    let (TableCopy { view, tables, mut chunks }, described_by) = source::copy(source, request).await?;
    let each = tables.into_iter().map(|layout| (layout.id, Emptiness { view: view.clone(), layout, described_by }));
    Ok(chunks.next().await?.is_none().then(|| each.collect()))
}

/// `hold` is the lowest checkpoint of the source's other changefeeds, if it has any.
async fn choose_start(
    source: &dyn Source,
    request: &Request,
    hold: Option<Watermark>,
    tables: &[TableRecord],
) -> Result<Watermark> {
    let start = match request.start {
        Some(position) => {
            let head = within(CALL_LIMIT, "source", source.head()).await?.position;
            if position > head {
                let cause = format!("the start position {position} lies beyond the source's newest, {head}");
                return Err(Error::config(cause, "give a position from this source"));
            }
            Watermark::at(position)
        }
        None if hold.is_none() => within(CALL_LIMIT, "source", source.first_start()).await?,
        None => within(CALL_LIMIT, "source", source.head()).await?,
    };
    let held = hold.map(|hold| hold.position);
    let oldest = tables.iter().map(|table| table.since).chain(held).max().unwrap_or(Position::ZERO);
    if start.position < oldest {
        let cause = format!("the source has these tables' changes only after {oldest}, not after {}", start.position);
        return Err(Error::new(ErrorKind::HistoryGone, cause, "start there or later, or give no start position"));
    }
    match request.definition.target.filter(|target| *target < start.position) {
        Some(target) => {
            let cause = format!("the target position {target} lies before the start, {}", start.position);
            Err(Error::config(cause, "give a later target"))
        }
        None => Ok(start),
    }
}
