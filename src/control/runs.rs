//! A changefeed's runs: each has a Maintainer, from a start to the moment when its last checkpoint is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::Arbiter;

use super::Response;
use super::catalog::{ChangefeedRecord, Intent, Record, TableRecord};
use super::coordinator::Hub;
use super::copies::Copies;
use super::editions::Progress;
use super::maintainer::Maintainer;
use super::recovery::DEFAULT_RETRY_LIMIT;
use super::sources::SourceState;
use crate::actor::{Backoff, Child, Time};
use crate::change::{Position, Span, SpanId, TableId};
use crate::config::{Definition, Filter, Ordering};
use crate::error::{Class, Error, ErrorKind, Result};
use crate::protocol::{BlockedBy, Charter, Plan, Report, Roll, RunId, Stage, TICK, ToMaintainer, Turn};
use crate::sink::{SinkContext, stream};
use crate::source::SchemaChanges;

/// How long a Maintainer may take to stop. It allows for the Maintainer's own limits.
pub(super) const STOP_LIMIT: Duration = Duration::from_secs(10);
/// A changefeed whose Maintainer says nothing for this many of the Coordinator's ticks is not shown as normal.
const SILENT_TICKS: u32 = 6;

pub(super) struct Run {
    pub record: Arc<ChangefeedRecord>,
    pub report: Report,
    /// Set once the run is to end: what the changefeed becomes. `Run` leaves it for a later start.
    pub ending: Option<Intent>,
    pub turn: Turn,
    /// The Coordinator's ticks since the last report.
    pub silent_ticks: u32,
    /// While the changefeed is paused: when the run is to end.
    pub parked: Option<Time>,
    pub plan: Arc<Plan>,
    pub copies: Copies,
    /// Tables that belong in one span have two, since some are being copied.
    pub is_parted: bool,
    /// Its spans would be others if no table were being copied.
    pub is_provisional: bool,
    /// Another run is to follow at once, so its subscriber stays.
    pub is_restarting: bool,
    /// It is being looked after, until this time at least.
    pub tended: Option<Time>,
    /// Why it cannot take on a table.
    pub setback: Option<Error>,
    /// When it was last looked after in vain, and since when it has known its horizon.
    pub tried: Option<Time>,
    pub horizon_since: Option<Time>,
    pub keeps_tables: bool,
    delivered_before: u64,
    /// Each table's index in the record.
    pub places: BTreeMap<TableId, usize>,
    /// The tables that are to be copied again, each once the checkpoint is there.
    pub debts: BTreeMap<TableId, Position>,
    /// The calls about schemas that are being served.
    pub asking: BTreeSet<u64>,
    spans: Arc<[Arc<Span>]>,
    maintainer: Child<Maintainer>,
    /// The newest life of the Maintainer, and the first of the epochs reserved for it.
    life: u64,
    epochs: Option<u64>,
}

impl Run {
    pub fn fault(&self) -> Option<Error> {
        let silent =
            || Error::new(ErrorKind::Unavailable, "its maintainer does not report", "see the log for its panics");
        let known = self.ending.as_ref().and_then(Intent::error).or(self.report.fault.as_ref());
        let known = known.or(self.copies.troubles.values().next()).or(self.setback.as_ref());
        known.cloned().or_else(|| (self.silent_ticks > SILENT_TICKS).then(silent))
    }

    pub fn delivered(&self) -> u64 {
        self.delivered_before + self.report.delivered + self.copies.rows_in_run
    }

    pub fn progress(&self) -> Progress {
        Progress { checkpoint: self.report.checkpoint.position, keeps_tables: self.keeps_tables }
    }

    /// Where it finishes, once that is known.
    pub fn goal(&self) -> Option<Position> {
        let consistent = self.copies.consistent_from()?;
        self.plan.target.or(self.record.definition.is_copy_only.then_some(consistent))
    }

    /// The first failure outranks every other ending. A paused changefeed stays paused, however its run ends.
    pub fn end(&mut self, ending: Intent) {
        if self.parked.is_some() {
            self.ending = Some(Intent::Paused);
        } else if self.ending.as_ref().is_none_or(|first| first.error().is_none() && ending != Intent::Run) {
            self.ending = Some(ending);
        }
    }
}

impl Hub {
    pub(super) fn sink_context(&self, definition: &Definition, incarnation: u64) -> SinkContext {
        SinkContext {
            uri: definition.sink.clone().unwrap_or_else(stream::uri),
            changefeed: definition.id.clone(),
            incarnation: format!("{}-{incarnation}", self.services().owner),
            source_scheme: definition.source.scheme().to_owned(),
            source_database: definition.source.path().to_owned(),
            node: None,
            tables: Arc::new([]),
            existing_rows: definition.existing_rows,
            options: definition.sink_options.clone(),
        }
    }

    /// Checks that a stored changefeed can run, and stores that it should.
    pub(super) async fn revive(self: &Rc<Self>, id: &str) -> Result<Arc<ChangefeedRecord>> {
        let mut record = self.record(id)?;
        record.check_history()?;
        self.services().sinks.make(&self.sink_context(&record.definition, record.incarnation))?;
        self.check_captures(&record)?;
        // What was refused may have been another changefeed's credentials.
        if record.intent.error().is_some_and(|error| error.kind() == ErrorKind::Denied) {
            let state = self.source_state(record.source);
            let _turn = self.turn(&state).await;
            if self.audit(&state).await.is_err() {
                self.readdress(&state, &record.definition.source).await?;
            }
        }
        if record.intent != Intent::Run {
            record = Arc::new(ChangefeedRecord { intent: Intent::Run, ..(*record).clone() });
            self.ledger().put(Record::Changefeed(record.clone())).await?;
        }
        Ok(record)
    }

    /// Starts a stored changefeed that has no run, from its checkpoint.
    pub(super) async fn start(self: &Rc<Self>, id: &str) -> Result<()> {
        let record = self.revive(id).await?;
        self.store_nodes(0).await?;
        let tables = record.tables.iter().map(|table| table.name.clone()).collect();
        let sink = SinkContext { tables, ..self.sink_context(&record.definition, record.incarnation) };
        let (default_ordering, keeps_tables) =
            self.services().sinks.make(&sink).map(|it| (it.ordering(), it.keeps_tables()))?;
        let source = self.source_state(record.source);
        let run = RunId { changefeed: id.into(), number: self.ledger().next_number().await? };
        self.ensure_reader(&source)?;

        let ordering = record.definition.ordering.unwrap_or(default_ordering);
        let (copies, planned) = Copies::load(&self.ledger().catalog(), &record, self.env.clock().now());
        let copied = record.tables.iter().filter(|table| copies.involves(table.id));
        let copied = BTreeSet::from_iter(copied.map(|table| table.group.unwrap_or(table.id)));
        let (mut groups, mut places) = (Vec::<Vec<_>>::new(), BTreeMap::new());
        for table in &record.tables {
            let group = table.group.unwrap_or(table.id);
            let group = ((ordering != Ordering::Transaction).then_some(group), copied.contains(&group));
            let place = *places.entry(group).or_insert(groups.len());
            groups.resize(places.len(), Vec::new());
            groups[place].push((table.id, table.name.clone()));
        }
        let is_parted = ordering == Ordering::Transaction && groups.len() > 1;
        let is_provisional = is_parted || ordering == Ordering::Key && !copied.is_empty();
        let spans = (1..).zip(groups).map(|(id, tables)| Arc::new(Span::whole(SpanId(id), tables))).collect();
        let Definition { memory_quota, target, catch_up_rate, .. } = record.definition;
        let (may_split, scheduling) = (ordering == Ordering::Key, record.definition.scheduling.clone());
        let indivisible = record.tables.iter().filter(|table| table.is_indivisible || copies.involves(table.id));
        let roll = Roll {
            born: record.tables.iter().filter(|table| table.is_born).map(|table| table.id).collect(),
            tables: record.tables.iter().map(|table| (table.id, table.name.clone())).collect(),
            filter: if record.definition.is_copy_only {
                Filter::new(&["!*.*".to_owned()], true)?
            } else {
                record.definition.filter.clone()
            },
            refused: source.refused.borrow().get(&record.incarnation).cloned().unwrap_or_default(),
        };
        let debt = |table: &TableRecord| {
            Some((table.id, self.ledger().catalog().schema(record.incarnation, table).debt?.after))
        };
        let (debts, places) =
            (record.tables.iter().filter_map(debt).collect(), record.tables.iter().map(|it| it.id).zip(0..).collect());
        let checkpoint = self.ledger().catalog().checkpoint(&record);
        let skipped = record.skipped.iter().map(|skip| &skip.change);
        let plan = Arc::new(Plan {
            skipped: skipped.filter(|change| change.version.position > checkpoint.position).cloned().collect(),
            roll: Arc::new(roll),
            is_polled: self.source(&source)?.schema_changes() == SchemaChanges::Polled,
            run: run.clone(),
            source: record.source,
            source_uri: self.source_record(record.source)?.uri.clone(),
            copies: planned,
            catch_up_rate,
            sink,
            memory_quota,
            target,
            may_split,
            indivisible: indivisible.map(|table| table.id).collect(),
            scheduling,
            retry_limit: record.definition.retry_limit.unwrap_or(DEFAULT_RETRY_LIMIT),
        });
        let board = self.services().board.clone();
        board.spans.remove(id);
        let report = Report { checkpoint, blocked_by: Some(BlockedBy::at(Stage::Node)), ..Report::default() };
        tracing::info!(changefeed = id, tables = record.tables.len(), after = %report.checkpoint.position, "starting");
        let maintainer = Child::spawn(&self.env, &Arbiter::current(), run.maintainer(), move |env| {
            Maintainer::new(env, run.clone(), board.clone())
        });
        let (ending, turn, silent_ticks, parked, is_restarting, tended, setback, life, epochs) = Default::default();
        let (tried, horizon_since, asking) = Default::default();
        let run = Run {
            delivered_before: source.carried.borrow_mut().remove(&record.incarnation).unwrap_or(0),
            record,
            report,
            ending,
            turn,
            silent_ticks,
            parked,
            plan,
            copies,
            is_parted,
            is_provisional,
            is_restarting,
            tended,
            setback,
            tried,
            horizon_since,
            keeps_tables,
            places,
            debts,
            asking,
            spans,
            maintainer,
            life,
            epochs,
        };
        self.runs.borrow_mut().insert(id.to_owned(), run);
        self.authority.active.lock().insert(id.to_owned());
        self.spawn(self.clone().attend(id.to_owned(), source));
        self.publish(id);
        Ok(())
    }

    /// Ends the changefeed's run, if it has one, and waits until its last checkpoint is stored.
    pub(super) async fn stop(&self, id: &str, ending: Intent) {
        self.end(id, ending);
        self.until(|| !self.runs.borrow().contains_key(id)).await;
    }

    /// The same, without waiting.
    pub(super) fn end(&self, id: &str, ending: Intent) {
        self.with_run(id, |run| run.end(ending));
        self.notify();
    }

    pub(super) fn with_run<T>(&self, id: &str, work: impl FnOnce(&mut Run) -> T) -> Option<T> {
        self.runs.borrow_mut().get_mut(id).map(work)
    }

    /// The same, unless the run is parked.
    pub(super) fn with_active<T>(&self, id: &str, work: impl FnOnce(&mut Run) -> T) -> Option<T> {
        self.with_run(id, |run| run.parked.is_none().then(|| work(run)))?
    }

    pub(super) fn is_ending(&self, id: &str) -> bool {
        self.with_run(id, |run| run.ending.is_some()).unwrap_or(false)
    }

    pub(super) fn with_current<T>(&self, id: &RunId, work: impl FnOnce(&mut Run) -> T) -> Option<T> {
        self.with_run(&id.changefeed, |run| (run.plan.run == *id).then(|| work(run)))?
    }

    /// Answers a Maintainer that has just started. Each life gets epochs of its own, reserved on disk.
    pub(super) fn greet(self: &Rc<Self>, id: RunId, life: u64) {
        let is_new = self.with_current(&id, |run| {
            let is_new = life > run.life;
            if is_new {
                (run.life, run.epochs) = (life, None);
            }
            is_new
        });
        if is_new != Some(true) {
            return self.send_charter(&id);
        }
        let hub = self.clone();
        self.spawn(async move {
            let reserved = hub.ledger().next_number().await;
            hub.with_current(&id, |run| match reserved {
                Ok(number) if run.life == life => run.epochs = Some(number << 32),
                Ok(_) => {}
                Err(error) => run.end(Intent::Failed(error)),
            });
            hub.send_charter(&id);
            hub.notify();
        });
    }

    fn send_charter(&self, id: &RunId) {
        let charter = self.with_current(id, |run| {
            let (first, nodes) = (run.epochs?, self.authority.members.lock().ids());
            Some(Charter {
                life: run.life,
                plan: run.plan.clone(),
                spans: run.spans.clone(),
                nodes,
                checkpoint: run.report.checkpoint.clone(),
                departed: self.departed(),
                turn: run.turn,
                epochs: first..first + (1 << 32),
            })
        });
        if let Some(charter) = charter.flatten() {
            self.send(&id.maintainer(), ToMaintainer::Charter(charter));
        }
    }

    pub(super) fn hear(&self, id: &RunId, report: Report) {
        self.with_current(id, |run| {
            // The checkpoint of an earlier life could lie above the one in its successor's charter.
            if report.number.0 == run.life && report.number > run.report.number {
                if let Some(error) = report.fault.as_ref().filter(|error| error.class() == Class::Halt) {
                    run.end(Intent::Failed(error.clone()));
                }
                (run.report, run.silent_ticks) = (report, 0);
            }
        });
        self.publish(&id.changefeed);
    }

    pub(super) fn count_silence(&self) {
        let mut runs = self.runs.borrow_mut();
        runs.values_mut().for_each(|run| run.silent_ticks = run.silent_ticks.saturating_add(1));
        let silent: Vec<_> =
            runs.iter().filter(|(_, run)| run.silent_ticks > SILENT_TICKS).map(|(id, _)| id.clone()).collect();
        drop(runs);
        silent.iter().for_each(|id| self.publish(id));
    }

    /// Sees a run through to its end.
    async fn attend(self: Rc<Self>, id: String, source: Rc<SourceState>) {
        let holds = |condition: fn(&Run) -> bool| self.with_run(&id, |run| condition(run)).unwrap_or(true);
        let at_target = |run: &Run| run.goal().is_some_and(|goal| run.report.checkpoint.position >= goal);
        self.until(|| self.closing.get() || holds(|run| run.ending.is_some()) || holds(at_target)).await;
        if !self.closing.get() && !holds(|run| run.ending.is_some()) {
            // The audit of the last checkpoint finds the target reached, and ends the run.
            let _ = self.checkpoint(&source).await;
            self.until(|| self.closing.get() || holds(|run| run.ending.is_some())).await;
        }
        self.authority.active.lock().remove(&id);

        let deadline = self.env.clock().now() + STOP_LIMIT;
        while !holds(|run| run.report.stopped) && self.env.clock().now() < deadline {
            if let Some(maintainer) = self.with_run(&id, |run| run.maintainer.address().clone()) {
                self.send(&maintainer, ToMaintainer::Stop);
            }
            let _ = tokio::time::timeout(TICK, self.until(|| holds(|run| run.report.stopped))).await;
        }
        if let Err(error) = self.checkpoint(&source).await {
            tracing::debug!(changefeed = id, %error, "the last checkpoint was not stored");
        }

        let ending = |run: &mut Run| {
            // A shutdown ends it too.
            run.end(Intent::Run);
            run.ending.clone().map(|intent| (run.record.clone(), intent))
        };
        let Some((record, intent)) = self.with_run(&id, ending).flatten() else { return };
        self.conclude(&record, intent).await;
        if self.record(&id).is_ok_and(|record| record.is_spent()) {
            // Its hold on history goes before anyone who waits for its end can end the process.
            let _ = self.checkpoint(&source).await;
        }
        let Some(run) = self.runs.borrow_mut().remove(&id) else { return };
        let goes_on = run.is_restarting && run.report.horizon.is_some();
        if run.is_restarting && run.tended == Some(Time::MAX) {
            source.carried.borrow_mut().insert(record.incarnation, run.delivered());
        }
        drop(run);
        self.services().board.spans.remove(&id);
        self.publish(&id);
        if !goes_on {
            self.retire_reader(&source).await;
        }
    }

    /// Stores what a changefeed has become, and tells its subscriber.
    pub(super) async fn conclude(&self, record: &ChangefeedRecord, intent: Intent) {
        let id = &record.definition.id;
        let failure = intent.error().cloned();
        failure.iter().for_each(|error| self.services().board.record(id, None, error.clone(), Response::Halt));
        // A paused subscription goes on after a resume.
        let goes_on = intent == Intent::Run && self.with_run(id, |run| run.is_restarting) == Some(true);
        if !matches!(intent, Intent::Paused | Intent::Awaiting(_)) && !goes_on {
            self.services().sinks.streams.get(id).inspect(|stream| stream.end(failure.clone()));
        }
        tracing::info!(changefeed = id, ?intent, "stopped");
        if intent == record.intent {
            return;
        }
        let (record, mut backoff) = (Arc::new(ChangefeedRecord { intent, ..record.clone() }), Backoff::default());
        // Until this is stored the status shows a warning, and never a quiet stop.
        while let Err(error) = self.ledger().put(Record::Changefeed(record.clone())).await {
            tracing::warn!(changefeed = id, %error, "cannot store the changefeed's state");
            self.with_run(id, |run| run.report.fault = Some(error));
            self.publish(id);
            if self.closing.get() {
                break;
            }
            tokio::time::sleep(backoff.next(&mut self.env.random())).await;
        }
    }
}
