//! `postgres://` and `mysql://`: a copy of the tables, written exactly once.

// This file owns the connections, and when a transaction in the target begins and ends. See `design/sql.md`.

mod alter;
mod apply;
mod binary;
mod bulk;
mod cascade;
mod collation;
mod columns;
mod conform;
mod cutover;
mod fold;
mod lanes;
#[cfg(feature = "mysql")]
mod mysql;
mod once;
#[cfg(feature = "postgres")]
mod postgres;
mod preflight;
mod progress;
mod quirk;
mod refill;
mod repair;
mod replay;
mod session;
mod statements;
mod target;
mod text;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use apply::Work;
use async_trait::async_trait;
use lanes::Loading;
use parking_lot::Mutex;
use progress::{Claim, Progress};
pub(crate) use repair::Mend;
use session::{Database, Script, Session};
use target::Target;
pub(crate) use text::plain_literal;
use tokio::sync::Semaphore;

use super::{Batch, Expected, Lease, Sink, SinkContext};
use crate::advice::Advice;
use crate::change::{Change, Column, Held, Op, Position, SpanId, Table, TableId, TableName, Type};
use crate::codec::LayoutCache;
use crate::error::{Error, ErrorKind, Result};

/// The most spans of a changefeed that one node writes at once.
const WRITERS: usize = 4;
/// The most that it keeps in mid-transaction. Further ones commit a large transaction in parts.
const OPEN_TRANSACTIONS: usize = 8;
/// A server ends a session that has been idle for twice as long.
const IDLE_LIMIT: Duration = Duration::from_secs(30);
pub(crate) const WRITE_TIMEOUT: &str = "write-timeout";
const DEFAULT_WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// The [`SinkFactory`](crate::SinkFactory) for `postgres://` and `postgresql://`. It checks the URI and does no I/O.
#[cfg(feature = "postgres")]
pub fn postgres(context: &SinkContext) -> Result<Sql> {
    Sql::new(context, postgres::Postgres::new(context, write_timeout(context)?)?)
}

/// The [`SinkFactory`](crate::SinkFactory) for `mysql://`. It checks the URI and does no I/O.
#[cfg(feature = "mysql")]
pub fn mysql(context: &SinkContext) -> Result<Sql> {
    Sql::new(context, mysql::MySql::new(context, write_timeout(context)?)?)
}

fn write_timeout(context: &SinkContext) -> Result<Duration> {
    Ok(context.uri.duration(WRITE_TIMEOUT)?.unwrap_or(DEFAULT_WRITE_TIMEOUT))
}

fn unmade(table: &Table) -> Error {
    let columns = Vec::from_iter(table.columns.iter().map(|column| format!("{} {}", column.name, column.source_type)));
    let cause = format!("there is no table {}, and sink.schema-changes = \"pause\" leaves it to you", table.name);
    Error::new(ErrorKind::Prerequisite, cause, format!("create it, with columns for ({})", columns.join(", ")))
}

fn missing(table: &Table) -> Error {
    let cause = format!("there is no table {}, though rows of {} have been written", table.name, table.source_name());
    Error::new(ErrorKind::NeedsCopy, cause, "rename the table that has them, restore it, or resync it")
}

/// A database as a [`Sink`].
#[derive(Clone)]
pub struct Sql(Arc<Shared>);

impl std::ops::Deref for Sql {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

/// What a [`Sql`] shares with its tasks.
#[doc(hidden)]
pub struct Shared {
    context: SinkContext,
    database: Box<dyn Database>,
    progress: Progress,
    /// Whether `prepare_table` has seen to the progress tables.
    is_installed: std::sync::atomic::AtomicBool,
    idle: Mutex<Vec<(Box<dyn Session>, Instant)>>,
    writers: Semaphore,
    open_transactions: Arc<Semaphore>,
    /// A write takes its span's out, and puts it back only if it succeeds.
    spans: Mutex<HashMap<SpanId, Opened>>,
    targets: Mutex<LayoutCache<Option<Found>>>,
    /// How often each table may have got a shadow or new indexes, or lost them.
    renewals: Mutex<HashMap<TableId, u64>>,
    /// The layout under which each table that follows a cascade is written, by its name at the source.
    followers: Mutex<HashMap<TableName, Option<Arc<Target>>>>,
}

/// With the count in `renewals` that it was found under.
type Found = (u64, Arc<Target>);

struct Opened {
    claim: Arc<Claim>,
    loading: Loading,
    unfinished: Option<Unfinished>,
}

/// A transaction in the target that holds the start of the source's transaction at `position`.
struct Unfinished {
    session: Box<dyn Session>,
    position: Position,
    _slot: tokio::sync::OwnedSemaphorePermit,
}

impl Sql {
    fn new(context: &SinkContext, database: impl Database) -> Result<Self> {
        let options = &context.options;
        let is_for_kafka = options.dispatchers.iter().any(|rule| rule.topic.is_some() || rule.partition.is_some());
        if is_for_kafka || options.protocol.is_some() {
            let cause = "sink.protocol, and a dispatcher's topic and partition, mean nothing to a database";
            return Err(Error::config(cause, "remove them; target-schema and target-table rename a table"));
        }
        Ok(Self(Arc::new(Shared {
            context: context.clone(),
            database: Box::new(database),
            progress: Progress::new(context),
            is_installed: false.into(),
            idle: Mutex::default(),
            writers: Semaphore::new(WRITERS),
            open_transactions: Arc::new(Semaphore::new(OPEN_TRANSACTIONS)),
            spans: Mutex::default(),
            targets: Mutex::default(),
            renewals: Mutex::default(),
            followers: Mutex::default(),
        })))
    }

    async fn session(&self) -> Result<Box<dyn Session>> {
        let kept = {
            let mut idle = self.idle.lock();
            idle.retain(|(_, since)| since.elapsed() < IDLE_LIMIT);
            idle.pop()
        };
        match kept {
            Some((session, _)) => Ok(session),
            None => self.database.connect().await,
        }
    }

    /// It must be outside a transaction.
    fn keep(&self, session: Box<dyn Session>) {
        self.idle.lock().push((session, Instant::now()));
    }

    /// Keeps the session if its work went well. Dropping it instead rolls it back.
    fn finish<T>(&self, session: Box<dyn Session>, outcome: Result<T>) -> Result<T> {
        self.blame(outcome.inspect(|_| self.keep(session)))
    }

    /// Says which side an error is from. The other connections are probably no better than the one that failed.
    fn blame<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| error.about("the target")).inspect_err(|_| self.idle.lock().clear())
    }

    /// Finds or makes the target's table. It uses a session of its own, since MySQL commits at any schema change.
    async fn resolve(&self, table: &Table, is_copied: bool) -> Result<Target> {
        let mut session = self.session().await?;
        let mut found = session.describe(&table.name).await?;
        if found.is_none() {
            if !self.manages_schemas() {
                return Err(unmade(table));
            } else if !is_copied && self.progress.has_written(&mut *session, table.id).await? {
                return Err(missing(table));
            }
            session.create(table, &self.context.source_scheme).await?;
            found = session.describe(&table.name).await?;
        }
        let vanished =
            || Error::new(ErrorKind::Unavailable, format!("{} was dropped meanwhile", table.name), "try again");
        let is_filtered = self.context.options.filters(table.source_name());
        let (engine, found) = (session.engine(), found.ok_or_else(vanished)?);
        let target = match table.columns.is_empty() {
            true => Target::as_it_is(engine, &table.name, found)?,
            false => Target::new(engine, table, found, is_filtered)?,
        };
        self.keep(session);
        Ok(target)
    }

    async fn target_of(&self, change: Change<'_>) -> Result<Arc<Target>> {
        let (table, renewal) = (change.table(), self.renewals.lock().get(&change.table().id).copied().unwrap_or(0));
        if let Some((_, known)) =
            self.targets.lock().get(change.layout(), |_| None).as_ref().filter(|it| it.0 == renewal)
        {
            return Ok(known.clone());
        }
        let target = self.written_to(table).await?;
        Ok(self.targets.lock().get(change.layout(), |_| None).insert((renewal, target)).1.clone())
    }

    /// The table, or its shadow.
    async fn written_to(&self, table: &Table) -> Result<Arc<Target>> {
        let (target, mut session) = (self.resolve(table, false).await?, self.session().await?);
        let shadow = self.progress.shadow(&mut *session, table.id).await?.flatten();
        self.keep(session);
        Ok(Arc::new(if let Some(shadow) = shadow { target.into_shadow(&shadow) } else { target }))
    }

    /// Whether the error says only that a table's columns are out of date, which its copy puts right.
    fn will_conform(&self, expected: &Expected, error: &Error) -> bool {
        expected.is_copied && expected.is_repeat && self.manages_schemas() && error.cause().contains(target::MISMATCH)
    }

    fn renew(&self, table: TableId) {
        *self.renewals.lock().entry(table).or_default() += 1;
    }

    /// The target's table for a source's table that a cascade leads to. None if the changefeed does not have it, or not yet.
    async fn follower(&self, name: &TableName) -> Result<Option<Arc<Target>>> {
        if let Some(known) = self.followers.lock().get(name) {
            return Ok(known.clone());
        }
        let mut target = None;
        if self.context.tables.contains(name) {
            let (routed, mut session) = (self.context.options.target(name), self.session().await?);
            let found = session.describe(&routed).await?;
            target = found.map(|found| Target::as_it_is(session.engine(), &routed, found)).transpose()?.map(Arc::new);
            self.keep(session);
        }
        self.followers.lock().insert(name.clone(), target.clone());
        Ok(target)
    }

    /// Commits the whole transactions among the changes, and leaves the start of a further one open.
    async fn deliver(&self, batch: &Batch, Opened { claim, loading, mut unfinished }: Opened) -> Result<Opened> {
        let (changes, complete): (Vec<_>, _) = (batch.source_changes().collect(), batch.watermark().position);
        let (whole, rest) = changes.split_at(changes.partition_point(|change| change.position() <= complete));
        let _turn = self.writers.acquire().await;
        let work = |changes, is_begun| Work { sink: self, claim: &claim, span: &batch.lease().span, changes, is_begun };

        let (mut ended, mut whole) = (unfinished.take_if(|open| open.position <= complete), whole);
        // Lanes cannot begin while a transaction is open.
        if let Some(mut open) = ended.take_if(|_| lanes::count(self, whole) > 1) {
            let end = whole.split_off(..whole.partition_point(|change| change.position() <= open.position));
            work(end.unwrap_or_default(), true).apply(&mut *open.session).await?;
            self.commit(open.session).await?;
        }
        let whole = if ended.is_some() { whole } else { work(whole, false).spread().await? };
        if ended.is_some() || !whole.is_empty() {
            let (mut session, is_begun) = match ended {
                Some(open) => (open.session, true),
                None => (self.session().await?, false),
            };
            work(whole, is_begun).apply(&mut *session).await?;
            self.commit(session).await?;
        }
        if let Some(position) = rest.first().map(Change::position) {
            let (mut session, slot, is_begun) = match unfinished.take() {
                Some(Unfinished { session, _slot: slot, .. }) => (session, Some(slot), true),
                None => (self.session().await?, self.open_transactions.clone().try_acquire_owned().ok(), false),
            };
            work(rest, is_begun).apply(&mut *session).await?;
            match slot {
                Some(slot) => unfinished = Some(Unfinished { session, position, _slot: slot }),
                None => self.commit(session).await?,
            }
        }
        Ok(Opened { claim, loading, unfinished })
    }

    /// Other sessions must see it, so it commits what came before it in its transaction.
    async fn change_schema(&self, change: Change<'_>, mut opened: Opened) -> Result<Opened> {
        if let Some(open) = opened.unfinished.take() {
            self.commit(open.session).await?;
        }
        self.alter(change, &opened.claim).await.map(|()| opened)
    }

    /// It is sent only once the progress is locked and every statement has been seen to succeed.
    async fn commit(&self, mut session: Box<dyn Session>) -> Result<()> {
        session.run(&Script::of(["COMMIT"])).await.map_err(|failure| failure.error)?;
        self.keep(session);
        Ok(())
    }
}

#[async_trait]
impl Sink for Sql {
    async fn connect(&self) -> Result<()> {
        let mut session = self.blame(self.session().await)?;
        let installed = self.progress.install(&mut *session).await;
        self.finish(session, installed)
    }

    fn keeps_tables(&self) -> bool {
        true
    }

    async fn check(&self, tables: &[Expected]) -> Result<Vec<Advice>> {
        let mut session = self.blame(self.session().await)?;
        let advice = self.preflight(&mut *session, tables).await;
        self.finish(session, advice)
    }

    async fn prepare_table(&self, expected: &Expected) -> Result<bool> {
        if !self.is_installed.swap(true, std::sync::atomic::Ordering::Relaxed) {
            self.connect().await?;
        }
        // A table of ours gets the source's indexes when its copy ends.
        let table = &expected.table;
        let gains_key =
            expected.is_copied && table.indexes.iter().any(|it| it.is_unique && !cutover::is_key(it, table));
        if expected.is_late && expected.is_copied {
            let mut session = self.blame(self.session().await)?;
            let found = session.describe(&table.name).await;
            if self.finish(session, found)?.is_none() {
                let is_exact = |(_, column): (_, &Column)| {
                    matches!(column.ty, Type::Int16 | Type::Int32 | Type::Int64 | Type::UInt64 | Type::Uuid)
                };
                return Ok(table.has_key() && !gains_key && table.key_in_order().all(is_exact));
            }
        }
        match self.blame(self.resolve(table, expected.is_copied).await) {
            Err(error) if self.will_conform(expected, &error) => Ok(false),
            outcome => outcome.map(|target| target.is_divisible && !(gains_key && target.is_ours)),
        }
    }

    async fn instance(&self) -> Result<Option<String>> {
        let mut session = self.blame(self.session().await)?;
        let instance = session.instance().await;
        self.finish(session, instance.map(Some))
    }

    async fn open(&self, lease: &Lease) -> Result<Vec<Held>> {
        self.spans.lock().retain(|_, opened| !opened.claim.overlaps(&lease.span));
        lease.span.tables.iter().for_each(|(table, _)| self.renew(*table));
        let _turn = self.writers.acquire().await;
        let mut session = self.blame(self.session().await)?;
        let taken = self.progress.take(&mut *session, lease).await;
        let (claim, held) = self.finish(session, taken)?;
        self.spans
            .lock()
            .insert(lease.span.id, Opened { claim: Arc::new(claim), loading: Loading::default(), unfinished: None });
        Ok(held)
    }

    async fn write(&self, batch: Batch) -> Result<()> {
        let span = batch.lease().span.id;
        let mut opened = self.spans.lock().remove(&span).ok_or_else(progress::fenced)?;
        if batch.source_changes().next().is_some_and(|first| first.op() == Op::Read) {
            opened.loading.add(self, &opened.claim, batch).await;
            self.spans.lock().insert(span, opened);
            return Ok(());
        }
        let first = batch.source_changes().next();
        let opened = self.blame(match first.map(|change| (change.op(), change)) {
            Some((Op::Ddl, change)) => self.change_schema(change, opened).await,
            Some((Op::Reset, change)) => self.begin_copy(change, &opened.claim).await.map(|()| opened),
            Some((Op::ReadDone, change)) => self.end_copy(change, &opened.claim).await.map(|()| opened),
            _ => self.deliver(&batch, opened).await,
        })?;
        self.spans.lock().insert(span, opened);
        // No checkpoint falls inside a transaction, and after any fault it comes again from its start. So the part
        // that is not yet committed may be acknowledged too, and its memory freed.
        batch.ack();
        Ok(())
    }

    /// Every statement has a deadline of its own, and a batch may take many.
    fn patience(&self) -> Option<Duration> {
        None
    }

    /// Larger batches fold better, and share the cost of a commit.
    fn batch_bytes(&self) -> usize {
        8 << 20
    }

    fn target(&self) -> Option<String> {
        Some(self.database.name())
    }

    async fn close(&self) {
        self.spans.lock().clear();
        let idle = std::mem::take(&mut *self.idle.lock());
        for (session, _) in idle {
            session.close().await;
        }
    }

    async fn remove(&self) -> Result<()> {
        let mut session = self.blame(self.session().await)?;
        let removed = self.progress.remove(&mut *session).await;
        session.close().await;
        self.blame(removed)
    }
}
