//! All that can be known to stand in a changefeed's way, found without changing anything. A check reports it, and
//! creating or changing a changefeed goes by it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::FutureExt;

use super::catalog::{ChangefeedRecord, TableRecord};
use super::coordinator::Hub;
use super::fit::Fit;
use super::retention::check_measurable;
use super::sources::close;
use crate::actor::within;
use crate::advice::Advice;
use crate::change::TableId;
use crate::config::{ExistingRows, Newcomers, Request, Snapshot};
use crate::error::Result;
use crate::protocol::{CALL_LIMIT, CopyStage};
use crate::sink::{Expected, Sink, SinkContext};
use crate::source::{self, Intention, Source, TableInfo};

#[derive(Default)]
pub(super) struct Findings {
    pub advice: Vec<Advice>,
    pub identity: String,
    /// The tables that the changefeed has already and keeps as they are, and those that it takes on.
    pub kept: Vec<TableRecord>,
    pub added: Vec<Addition>,
    pub fit: Fit,
    pub expected: Vec<Expected>,
}

pub(super) struct Addition {
    pub table: TableInfo,
    /// About how many rows it has, if it is to be copied.
    pub estimate: Option<u64>,
    /// The changefeed has delivered rows under its name.
    pub is_repeat: bool,
}

impl Findings {
    /// Keeps an error as an unmet prerequisite, once.
    fn note<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let error = outcome.as_ref().err().cloned().map(Advice::unmet);
        self.advice.extend(error.filter(|new| !self.advice.contains(new)));
        outcome.ok()
    }

    fn take(&mut self, outcome: Result<Vec<Advice>>) {
        for advice in self.note(outcome).unwrap_or_default() {
            self.advice.extend(Some(advice).filter(|new| !self.advice.contains(new)));
        }
    }
}

impl Hub {
    pub async fn check(&self, request: Request) -> Result<Vec<Advice>> {
        let stored = self.record(&request.definition.id).ok();
        let incarnation = stored.as_ref().map_or(0, |stored| stored.incarnation);
        let (findings, sink) =
            self.unless_closing(self.preflight(&request, stored.as_deref(), incarnation, true)).await?;
        if let Some(sink) = sink {
            within(CALL_LIMIT, "sink", sink.close().map(Ok)).await?;
        }
        let mut advice = findings.advice;
        advice.sort_by_key(|advice| advice.severity);
        Ok(advice)
    }

    /// Also gives the sink that was checked, unless the host is the sink. `is_lasting` if history is to be held.
    pub(super) async fn preflight(
        &self,
        request: &Request,
        stored: Option<&ChangefeedRecord>,
        incarnation: u64,
        is_lasting: bool,
    ) -> Result<(Findings, Option<Arc<dyn Sink>>)> {
        let (definition, mut found) = (&request.definition, Findings::default());
        let (sinks, context) = (&self.services().sinks, self.sink_context(definition, incarnation));
        let make = |context: &SinkContext| definition.sink.as_ref().map(|_| sinks.make(context)).transpose();
        let keeps_tables = make(&context)?.is_some_and(|sink| sink.keeps_tables());
        let source = self.make_source(&definition.source)?;
        let tables = self.check_source(&*source, request, stored, &mut found).await;
        if !found.identity.is_empty() {
            let copied = Vec::from_iter(found.added.iter().filter(|it| it.estimate.is_some()).map(|it| it.table.id));
            let is_first = !self.ledger().catalog().sources.values().any(|known| *known.identity == found.identity);
            let rate = definition.catch_up_rate;
            let intention = Intention { copied: &copied, is_first, is_lasting, rate, keeps_tables };
            // What the whole server lacks comes first.
            let later = std::mem::take(&mut found.advice);
            found.take(within(CALL_LIMIT, "source", source.check(&intention)).await);
            found.take(Ok(later));
        }

        let (kept, added) = (found.kept.iter(), found.added.iter().map(|added| &added.table));
        let chosen = BTreeMap::from_iter(
            kept.map(|it| (it.id, it.name.clone())).chain(added.map(|it| (it.id, it.name.clone()))),
        );
        let sink = make(&SinkContext { tables: chosen.values().cloned().collect(), ..context });
        let sink = found.note(sink).flatten();
        let chosen = chosen.into_keys().collect();
        let (fit, errors) = Fit::find(definition, keeps_tables, &tables, &chosen, &mut found.advice);
        found.fit = fit;
        errors.into_iter().for_each(|error| _ = found.note::<()>(Err(error)));
        let options = &definition.sink_options;
        let additions =
            BTreeMap::from_iter(found.added.iter().map(|it| (it.table.id, (it.estimate.is_some(), it.is_repeat))));
        for table in
            tables.iter().filter(|it| chosen.contains(&it.id) && (keeps_tables || options.reads_columns(&it.name)))
        {
            let Some(Some(layout)) = found.note(within(CALL_LIMIT, "source", source.layout(table.id)).await) else {
                continue;
            };
            let Some(shape) = found.note(options.shape(&layout)) else { continue };
            let (is_copied, is_repeat) = additions.get(&table.id).copied().unwrap_or_default();
            let must_be_empty = is_copied && !is_repeat && definition.existing_rows == ExistingRows::Refuse;
            found.expected.push(Expected { table: shape.table.unwrap_or(layout), is_copied, must_be_empty });
        }
        if let Some(sink) = &sink {
            let limit = CALL_LIMIT * (1 + found.expected.len() as u32 / 1000);
            let checked = within(limit, "sink", sink.check(&found.expected)).await;
            if checked.is_ok() && !chosen.is_empty() {
                // It explains all else that the sink finds.
                let later = std::mem::take(&mut found.advice);
                found.note(Fit::check_apart(definition, &*source, &**sink, &tables, &chosen).await);
                found.take(Ok(later));
            }
            found.take(checked);
        }
        close(&*source).await;
        Ok((found, sink))
    }

    /// Chooses the tables, and gives all that the source has.
    async fn check_source(
        &self,
        source: &dyn Source,
        request: &Request,
        stored: Option<&ChangefeedRecord>,
        found: &mut Findings,
    ) -> Vec<TableInfo> {
        let list = async {
            let identity = source.identify().await?;
            if let Some(stored) = stored {
                source::verify(source, &self.source_record(stored.source)?.identity).await?;
            }
            found.identity = identity;
            check_measurable(source, &request.definition).await?;
            source.tables().await
        };
        let listed = within(CALL_LIMIT, "source", list).await;
        let Some(tables) = found.note(listed) else { return Vec::new() };
        let chosen = self.choose_tables(request, stored, &tables);
        let (kept, mut added) = found.note(chosen).unwrap_or_default();
        for Addition { table, estimate, .. } in &mut added {
            found.note(table.obstacle.clone().map_or(Ok(()), Err));
            if let Some(estimate) = estimate {
                let counted = within(CALL_LIMIT, "source", source.estimate(table.id)).await;
                *estimate = found
                    .note(counted.map_err(|error| error.about(&format!("{} cannot be copied", table.name))))
                    .unwrap_or(0);
            }
        }
        (found.kept, found.added) = (kept, added);
        tables
    }

    fn choose_tables(
        &self,
        Request { definition, snapshot, resync, newcomers, .. }: &Request,
        stored: Option<&ChangefeedRecord>,
        tables: &[TableInfo],
    ) -> Result<(Vec<TableRecord>, Vec<Addition>)> {
        let (filter, had) = (&definition.filter, stored.map_or(&[][..], |stored| &stored.tables));
        let names = Vec::from_iter(tables.iter().map(|table| &table.name).chain(had.iter().map(|table| &table.name)));
        filter.check(&names)?;
        if let Some(resync) = resync {
            resync
                .check(&Vec::from_iter(names.into_iter().filter(|name| filter.matches(name))))
                .map_err(|it| it.about("resync"))?;
        }
        // A table is followed by its id, under the name that it had or the one that it has now.
        let (had_ids, had_names): (BTreeSet<TableId>, BTreeSet<_>) = had.iter().map(|it| (it.id, &it.name)).unzip();
        let is_chosen = |table: &&TableInfo| {
            let is_welcome = *newcomers == Newcomers::All || *newcomers == Newcomers::Sound && table.obstacle.is_none();
            let is_named = resync.as_ref().is_some_and(|it| it.matches(&table.name));
            filter.matches(&table.name) && (is_welcome || is_named || had_ids.contains(&table.id))
        };
        let chosen = BTreeMap::from_iter(tables.iter().filter(is_chosen).map(|it| (it.id, it)));
        let new_names = BTreeSet::from_iter(chosen.values().filter(|it| !had_ids.contains(&it.id)).map(|it| &it.name));
        let is_spoiled = |table: &TableRecord| {
            let state = |(stored, order): (&ChangefeedRecord, _)| {
                self.ledger().catalog().copy_state(stored.incarnation, table.id, order)
            };
            stored.zip(table.copy.as_ref()).map(state).is_some_and(|state| state.stage == CopyStage::Spoiled)
        };
        let keep = |table: &TableRecord| {
            let name = chosen.get(&table.id).map_or(&table.name, |now| &now.name);
            // Where another table has taken its name, its changes under that name must not follow the other's copy.
            let starts_over = resync.as_ref().is_some_and(|it| it.matches(name))
                || new_names.contains(&table.name)
                || is_spoiled(table);
            (filter.matches(name) && !starts_over).then(|| TableRecord { name: name.clone(), ..table.clone() })
        };
        let kept = Vec::from_iter(had.iter().filter_map(keep));
        let kept_ids = BTreeSet::from_iter(kept.iter().map(|table| table.id));
        let add = |table: &TableInfo| {
            // A table that the old filter matched too was not asked for now, and its first rows are not in the log.
            let is_expected = stored.is_some_and(|stored| stored.definition.filter.matches(&table.name));
            // The sink may still have the start of a copy that ended when the table was left out.
            let last = stored.and_then(|it| self.ledger().catalog().copies.get(&(it.incarnation, table.id)).cloned());
            let abandoned = last.filter(|last| last.state.stage != CopyStage::Done);
            let is_owed = is_expected || had_ids.contains(&table.id) || abandoned.is_some();
            Addition {
                table: table.clone(),
                estimate: (*snapshot != Snapshot::Never || is_owed).then_some(0),
                is_repeat: had_names.contains(&table.name) || abandoned.is_some_and(|last| last.state.has_sent),
            }
        };
        Ok((kept, chosen.into_values().filter(|table| !kept_ids.contains(&table.id)).map(add).collect()))
    }
}
