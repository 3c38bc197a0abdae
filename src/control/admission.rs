//! Creating a changefeed, and resuming one under a changed definition.
//!
//! All that can be checked is checked before anything is made on the source, and after a later error what was made
//! is removed again.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use futures_util::FutureExt;

use super::catalog::{CaptureRecord, ChangefeedRecord, Intent, Record, SourceRecord, TableRecord};
use super::checkpoints::check_no_new_table;
use super::coordinator::Hub;
use super::fit::Fit;
use super::retention::check_measurable;
use super::sources::{SourceState, close};
use crate::actor::within;
use crate::change::{Position, Watermark};
use crate::config::{Definition, Request, Snapshot, list};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::CALL_LIMIT;
use crate::sink::SinkContext;
use crate::source::{self, ChunkRequest, Source, TableInfo};

/// What the checks found.
pub(super) struct Admission {
    identity: String,
    incarnation: u64,
    /// The tables that the changefeed has already and keeps, and those that it takes on.
    kept: Vec<TableRecord>,
    added: Vec<TableInfo>,
    fit: Fit,
}

impl Hub {
    /// Checks a request against the source, the sink and the changefeed as it is stored. Changes nothing on the source.
    pub(super) async fn examine(&self, request: &Request, stored: Option<&ChangefeedRecord>) -> Result<Admission> {
        let definition = &request.definition;
        if let Some(stored) = stored {
            self.check_same_sink(stored, definition)?;
        }
        let incarnation = match stored {
            Some(stored) => stored.incarnation,
            None => self.ledger().next_number().await?,
        };
        let context = self.sink_context(definition, incarnation);
        self.services().sinks.make(&context)?;
        let source = self.make_source(&definition.source)?;
        let examine = async {
            let identity = within(CALL_LIMIT, "source", source.identify()).await?;
            if let Some(stored) = stored {
                within(CALL_LIMIT, "source", source::verify(&*source, &self.source_record(stored.source)?.identity))
                    .await?;
            }
            within(CALL_LIMIT, "source", check_measurable(&*source, definition)).await?;
            let tables = within(CALL_LIMIT, "source", source.tables()).await?;
            let (kept, added) = choose_tables(definition, stored, tables.clone())?;
            check_empty(&*source, request.snapshot, &added).await?;
            let names = kept.iter().map(|table| &table.name).chain(added.iter().map(|table| &table.name));
            let context = SinkContext { tables: names.cloned().collect(), ..context };
            let sink = self.services().sinks.make(&context)?;
            let chosen = kept.iter().map(|table| table.id).chain(added.iter().map(|table| table.id)).collect();
            let fit = Fit::find(definition, &*source, &*sink, &tables, &chosen).await;
            within(CALL_LIMIT, "sink", sink.close().map(Ok)).await?;
            Ok(Admission { identity, incarnation, kept, added, fit: fit? })
        };
        let admission = examine.await;
        close(&*source).await;
        admission
    }

    /// Captures the tables and stores the changefeed, which must not be running.
    pub(super) async fn admit(self: &Rc<Self>, request: &Request, admission: Admission) -> Result<()> {
        loop {
            let state = self.enrol(&admission.identity, &request.definition.source).await?;
            // Its last changefeed may have been removed while this one waited.
            let Some(_turn) = self.turn(&state).await else { continue };
            let stored = self.unless_closing(self.take_on(&state, request, admission)).await;
            if stored.is_err() {
                self.ledger().settle().await;
                if let Err(error) = self.round(&state).await {
                    tracing::debug!(%error, "cannot tidy the source yet");
                }
            }
            return stored;
        }
    }

    async fn take_on(&self, state: &SourceState, request: &Request, admission: Admission) -> Result<()> {
        let Admission { incarnation, kept, added, fit, .. } = admission;
        let (definition, stored) = (&request.definition, self.record(&request.definition.id).ok());
        let hold = self.ledger().catalog().hold(state.id);
        // New credentials replace the source's if they are this changefeed's, or if the old ones have stopped working.
        let changed = stored.as_ref().is_some_and(|stored| stored.definition.source != definition.source);
        if changed || hold.is_none() || self.audit(state).await.is_err() {
            self.readdress(state, &definition.source).await?;
            if hold.is_some() {
                self.audit(state).await?;
            }
        }

        let source = self.source(state)?;
        let mut record = SourceRecord::clone(&*self.source_record(state.id)?);
        let is_sound =
            |table: &&TableInfo| record.captures.get(&table.id).is_some_and(|capture| capture.broken.is_none());
        let missing: Vec<_> = added.iter().filter(|table| !is_sound(table)).map(|table| table.id).collect();
        if stored.is_none() || !missing.is_empty() {
            for capture in within(CALL_LIMIT, "source", source.capture(&missing)).await? {
                record
                    .captures
                    .insert(capture.table, CaptureRecord { since: capture.since, stamp: capture.stamp, broken: None });
            }
        }
        let taken = |table: &TableInfo| {
            let capture = record.captures.get(&table.id).ok_or_else(|| {
                Error::new(ErrorKind::Interrupted, format!("{} was dropped meanwhile", table.name), "try again")
            })?;
            let (id, name, since) = (table.id, table.name.clone(), capture.since);
            Ok(TableRecord { id, name, since, group: None, is_indivisible: false })
        };
        let taken: Vec<_> = added.iter().map(taken).collect::<Result<_>>()?;
        let start = match &stored {
            Some(stored) => stored.start.clone(),
            None => choose_start(&*source, request, hold, &taken).await?,
        };
        // Rows written since the first look may lie before the start.
        check_empty(&*source, request.snapshot, &added).await?;

        self.ledger().put(Record::Source(Arc::new(record))).await?;
        let (definition, tables) =
            (definition.clone(), kept.into_iter().chain(taken).map(|table| fit.apply(table)).collect());
        let record = ChangefeedRecord { incarnation, definition, source: state.id, tables, start, intent: Intent::Run };
        self.ledger().put(Record::Changefeed(Arc::new(record))).await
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

/// The tables that the changefeed keeps, and those that it takes on.
fn choose_tables(
    definition: &Definition,
    stored: Option<&ChangefeedRecord>,
    tables: Vec<TableInfo>,
) -> Result<(Vec<TableRecord>, Vec<TableInfo>)> {
    let (filter, had) = (&definition.filter, stored.map_or(&[][..], |stored| &stored.tables));
    filter.check(
        &tables.iter().map(|table| &table.name).chain(had.iter().map(|table| &table.name)).collect::<Vec<_>>(),
    )?;
    // A table is followed by its id, under the name that it had or the one that it has now.
    let chosen: BTreeMap<_, _> =
        tables.into_iter().filter(|table| filter.matches(&table.name)).map(|table| (table.id, table)).collect();
    let keep = |table: &TableRecord| match chosen.get(&table.id) {
        Some(now) => Some(TableRecord { name: now.name.clone(), ..table.clone() }),
        None => filter.matches(&table.name).then(|| table.clone()),
    };
    let kept: Vec<_> = had.iter().filter_map(keep).collect();
    let had: BTreeSet<_> = had.iter().map(|table| table.id).collect();
    let added: Vec<_> = chosen.into_values().filter(|table| !had.contains(&table.id)).collect();
    // A table that the old filter matched too was not asked for now: the user expects all of its changes.
    stored.map_or(Ok(()), |stored| check_no_new_table(stored, &added))?;

    let mut obstacles = added.iter().filter_map(|table| Some((&table.name, table.obstacle.as_ref()?)));
    let Some((_, first)) = obstacles.next() else { return Ok((kept, added)) };
    let others: Vec<_> = obstacles.map(|(name, _)| name).collect();
    if others.is_empty() {
        return Err(first.clone());
    }
    let cause = format!("{} (these cannot be captured either: {})", first.cause(), list(others.iter()));
    Err(Error::new(first.kind(), cause, first.remedy()))
}

/// An initial copy of an empty table is nothing at all. Any other is refused.
async fn check_empty(source: &dyn Source, snapshot: Snapshot, tables: &[TableInfo]) -> Result<()> {
    if snapshot == Snapshot::Never {
        return Ok(());
    }
    for table in tables {
        let mut after = None;
        loop {
            let chunk =
                within(CALL_LIMIT, "source", source.copy_chunk(ChunkRequest { table: table.id, after, max_rows: 1 }))
                    .await?;
            if chunk.blocks.iter().any(|block| !block.is_empty()) {
                let cause =
                    format!("{} already has rows, and Tidemill cannot make an initial copy of them", table.name);
                let remedy = "start from now without them: pass --snapshot never, or call .snapshot(Snapshot::Never)";
                return Err(Error::new(ErrorKind::NeedsCopy, cause, remedy));
            }
            after = chunk.next;
            if after.is_none() {
                break;
            }
        }
    }
    Ok(())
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
