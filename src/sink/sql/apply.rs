//! Applies a run of changes inside a transaction of the target: folded, and if the target objects, again one at a time.
//!
//! The second way keeps the source's order exactly. So it either succeeds, or finds the one change that is at fault.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Sql;
use super::bulk::ROWS_TO_LOAD;
use super::cascade::{self, Cascader};
use super::cutover::follow_inserts;
use super::fold::{Fold, is_complete, single};
use super::progress::Claim;
use super::session::{Failure, Reason, Script, Session};
use super::target::{KeyState, MISMATCH, Target};
use crate::change::{Change, Op, Span, Table, TableId};
use crate::codec::write_value;
use crate::error::{Error, ErrorKind, Result};

/// The most of a key that a message shows.
const KEY_BYTES: usize = 200;

#[derive(Clone, Copy)]
pub(super) struct Work<'a> {
    pub sink: &'a Sql,
    pub claim: &'a Claim,
    pub span: &'a Span,
    pub changes: &'a [Change<'a>],
    /// The session is in a transaction already.
    pub is_begun: bool,
}

impl<'a> Work<'a> {
    /// The changes in runs of one layout, each with its table in the target.
    pub async fn runs(&self) -> Result<Vec<(Arc<Target>, &'a [Change<'a>])>> {
        let mut runs = Vec::new();
        for run in self.changes.chunk_by(|a, b| Arc::ptr_eq(a.layout(), b.layout())) {
            let mut target = match self.sink.target_of(run[0]).await {
                // MySQL's log does not say which columns a table had when it was truncated.
                Err(error) if error.cause().contains(MISMATCH) && run.iter().all(|it| it.op() == Op::Truncate) => {
                    self.sink.written_to(&Table { columns: Vec::new(), ..run[0].table().clone() }).await?
                }
                outcome => outcome?,
            };
            if target.key == KeyState::Owed && run[0].op() != Op::Read {
                self.sink.add_key(run[0].table(), &target).await?;
                target = self.sink.target_of(run[0]).await?;
            }
            if !target.is_divisible && !self.span.is_whole() {
                let cause = format!("{} is split among writers, and its rows now depend on one another", target.name);
                return Err(Error::new(ErrorKind::Prerequisite, cause, "set sink.ordering = \"table\", and resume"));
            }
            runs.push((target, run));
        }
        Ok(runs)
    }

    /// Leaves the transaction open.
    pub async fn apply(self, session: &mut dyn Session) -> Result<()> {
        let Some(last) = self.changes.last() else { return Ok(()) };
        let runs = self.runs().await?;
        let tables = BTreeSet::from_iter(runs.iter().map(|(_, run)| run[0].table().id));
        let engine = session.engine();
        let start = || {
            let mut script = Script::of((!self.is_begun).then_some("BEGIN"));
            self.sink.progress.advance(&mut script, engine, self.claim, &tables, last.version());
            script
        };

        // The progress stays outside it, so that its lock is that of the transaction itself.
        if self.is_begun {
            session.run(&start()).await.map_err(|failure| failure.error)?;
            session.run(&Script::of(["SAVEPOINT folded"])).await.map_err(|failure| failure.error)?;
        }
        loop {
            let script = if self.is_begun { Script::default() } else { start() };
            let Err(Failure { error, reason, .. }) = self.folded(&runs, script, session).await else { return Ok(()) };
            if error.kind() != ErrorKind::Data && reason != Reason::RowMissing {
                return Err(error);
            }
            session.query(if self.is_begun { "ROLLBACK TO SAVEPOINT folded" } else { "ROLLBACK" }).await?;
            let learns = |(target, _): &&(Arc<Target>, _)| !target.may_lack_rows.swap(true, Relaxed);
            if reason != Reason::RowMissing || runs.iter().filter(learns).count() == 0 {
                break;
            }
        }
        let mut script = start();
        follow_inserts(&runs, &mut script);
        session.run(&script).await.map_err(|failure| failure.error)?;
        let mut repaired = BTreeMap::new();
        for table in &tables {
            repaired.insert(*table, self.sink.progress.repaired(session, *table).await?);
        }
        for (target, run) in &runs {
            for &change in *run {
                let may_be_there = repaired[&change.table().id].is_some_and(|version| change.version() <= version);
                self.careful(target, change, may_be_there, session).await.map_err(|error| rejected(change, error))?;
            }
        }
        Ok(())
    }

    pub async fn folded(
        &self,
        runs: &[(Arc<Target>, &'a [Change<'a>])],
        mut script: Script,
        session: &mut dyn Session,
    ) -> Result<(), Failure> {
        let (mut folds, mut was_watched) = (BTreeMap::<TableId, Fold<'a>>::new(), false);
        script.may_load = self.changes.len() >= ROWS_TO_LOAD && session.may_load().await;
        for (target, run) in runs {
            let (table, new) = (run[0].table(), || Fold::new(target.clone()));
            let mut rest = *run;
            if run[0].op() == Op::Read {
                let rows = Vec::from_iter(std::mem::take(&mut rest).iter().filter_map(Change::after));
                target.statements(&mut script).insert_all(&rows)?;
            }
            if std::mem::replace(&mut was_watched, target.is_watched) || target.is_watched {
                folds.values_mut().try_for_each(|fold| fold.flush(&mut script))?;
            }
            while !rest.is_empty() {
                let fold = folds.entry(table.id).or_insert_with(new);
                if !Arc::ptr_eq(&fold.target, target) {
                    std::mem::replace(fold, new()).flush(&mut script)?;
                }
                let cascading = rest.iter().position(|change| cascade::follows(*change));
                let plain = rest.split_off(..cascading.unwrap_or(rest.len())).unwrap_or_default();
                plain.iter().try_for_each(|change| fold.add(*change, &mut script))?;
                if let Some(&change) = rest.split_off_first() {
                    folds.values_mut().try_for_each(|fold| fold.flush(&mut script))?;
                    single(target, change, &mut script)?;
                    self.cascader(session, &mut script).follow(target, change).await?;
                }
            }
        }
        folds.values_mut().try_for_each(|fold| fold.flush(&mut script))?;
        follow_inserts(runs, &mut script);
        if self.is_begun {
            script.add("RELEASE SAVEPOINT folded");
        }
        session.run(&script).await
    }

    fn cascader<'s>(&'s self, session: &'s mut dyn Session, script: &'s mut Script) -> Cascader<'s> {
        Cascader { sink: self.sink, span: self.span, session, script }
    }

    /// A whole row is written whether or not the target had the one that it replaces. With `may_be_there`, a repair may
    /// have written the outcome of this change and of later ones.
    async fn careful(
        &self,
        target: &Target,
        change: Change<'_>,
        may_be_there: bool,
        session: &mut dyn Session,
    ) -> Result<()> {
        let (mut script, overwrites) = (Script::default(), target.has_key && (target.is_filtered || may_be_there));
        let mut is_moved = false;
        if let Some(row) = change.after().filter(|_| overwrites && change.changes_key()) {
            if target.is_filtered || is_complete(row) {
                target.statements(&mut script).delete(&[row])?;
            } else {
                // The values that the change lacks are under the new key, if that is there.
                let mut attempt = Script::default();
                target.statements(&mut attempt).update(row.key_columns(), row)?;
                match session.run(&attempt).await {
                    Err(failure) if failure.reason != Reason::RowMissing => return Err(failure.error),
                    outcome => is_moved = outcome.is_ok(),
                }
            }
        }
        match (change.before(), change.after()) {
            (Some(old), _) if is_moved => target.statements(&mut script).delete(&[old])?,
            (_, Some(row)) if overwrites && change.op() == Op::Insert => {
                target.statements(&mut script).update(row.key_columns(), row)?
            }
            _ => single(target, change, &mut script)?,
        }
        let mut outcome = session.run(&script).await;
        if let (Err(Failure { reason: Reason::RowMissing, .. }), Some(row)) = (&outcome, change.after()) {
            if is_complete(row) {
                script = Script::default();
                target.statements(&mut script).insert(row)?;
                outcome = session.run(&script).await;
            } else if may_be_there {
                outcome = Ok(());
            }
        }
        outcome.map_err(|Failure { error, position, .. }| {
            let offset = position.and_then(|position| script.sql.char_indices().nth(position));
            let mark = offset.and_then(|(offset, _)| script.marks.iter().find(|(start, _)| *start == offset));
            match mark.and_then(|(_, index)| change.table().columns.get(*index)) {
                Some(column) => error.about(&format!("column {}", column.name)),
                None => error,
            }
        })?;
        if cascade::follows(change) {
            let mut script = Script::default();
            self.cascader(session, &mut script).follow(target, change).await.map_err(|failure| failure.error)?;
            session.run(&script).await.map_err(|failure| failure.error)?;
        }
        Ok(())
    }
}

/// Names the change that an error is about, unless any would have met it.
fn rejected(change: Change<'_>, error: Error) -> Error {
    if !matches!(error.kind(), ErrorKind::Data | ErrorKind::NeedsCopy) {
        return error;
    }
    let pair = |(column, value): (&crate::change::Column, _)| {
        let mut json = Vec::new();
        write_value(&mut json, value).truncate(KEY_BYTES);
        format!("{}={}", column.name, String::from_utf8_lossy(&json))
    };
    let key = change.key().map_or("no key".to_owned(), |key| Vec::from_iter(key.iter().map(pair)).join(", "));
    error
        .about(&format!("the {} at {} of {} ({key})", change.op().as_str(), change.position(), change.table()))
        .at(change)
}
