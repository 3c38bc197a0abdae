//! All that can be known to stand in a changefeed's way, found without changing anything. A check reports it, and
//! creating or changing a changefeed goes by it.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::FutureExt;

use super::catalog::{ChangefeedRecord, TableRecord};
use super::choice::Addition;
use super::coordinator::Hub;
use super::fit::Fit;
use super::retention::check_measurable;
use super::sources::close;
use crate::actor::within;
use crate::advice::Advice;
use crate::config::{ExistingRows, Request};
use crate::error::Result;
use crate::protocol::CALL_LIMIT;
use crate::sink::{Expected, Sink, SinkContext};
use crate::source::{self, Intention, SchemaChanges, Source, TableInfo};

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
        advice.extend(request.definition.settings.warnings.iter().map(|it| Advice::note(it, "remove that key")));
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
            let copied = Vec::from_iter(
                found.added.iter().filter(|it| it.estimate.is_some() && it.is_listed).map(|it| it.table.id),
            );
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
        let additions = BTreeMap::from_iter(
            found
                .added
                .iter()
                .map(|it| (it.table.id, (it.estimate.is_some(), it.is_repeat, it.is_listed && it.cause.is_none()))),
        );
        // Today's layout of a table that is being delivered may be ahead of the sink's, by schema changes yet to come.
        let has_new_rules = stored.is_none_or(|stored| stored.definition.sink_options.shapes_otherwise(options));
        let is_checked = |it: &&TableInfo| {
            additions.get(&it.id).map_or(has_new_rules && chosen.contains(&it.id), |(.., is_checked)| *is_checked)
        };
        if keeps_tables {
            let unchecked = found.added.iter().filter(|it| !it.is_listed || it.cause.is_some()).map(|it| it.table.id);
            let known = stored
                .iter()
                .flat_map(|it| &it.tables)
                .filter(|it| it.is_indivisible && !has_new_rules && !additions.contains_key(&it.id));
            found.fit.indivisible.extend(unchecked.chain(known.map(|it| it.id)));
        }
        for table in tables.iter().filter(is_checked).filter(|it| keeps_tables || options.reads_columns(&it.name)) {
            let Some(Some(layout)) = found.note(within(CALL_LIMIT, "source", source.layout(table.id)).await) else {
                continue;
            };
            let Some(shape) = found.note(options.shape(&layout)) else { continue };
            let (is_copied, is_repeat, _) = additions.get(&table.id).copied().unwrap_or_default();
            let must_be_empty = is_copied && !is_repeat && definition.existing_rows == ExistingRows::Refuse;
            found.expected.push(Expected {
                table: shape.table.unwrap_or(layout),
                is_copied,
                is_repeat,
                is_late: stored.is_some(),
                must_be_empty,
            });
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
        let chosen = self.choose_tables(request, stored, &tables, source.schema_changes() == SchemaChanges::Logged);
        let (kept, mut added) = found.note(chosen).unwrap_or_default();
        for Addition { table, estimate, is_listed, .. } in &mut added {
            found.note(table.obstacle.clone().map_or(Ok(()), Err));
            if let Some(estimate) = estimate.as_mut().filter(|_| *is_listed) {
                let counted = within(CALL_LIMIT, "source", source.estimate(table.id)).await;
                *estimate = found
                    .note(counted.map_err(|error| error.about(&format!("{} cannot be copied", table.name))))
                    .unwrap_or(0);
            }
        }
        (found.kept, found.added) = (kept, added);
        tables
    }
}
