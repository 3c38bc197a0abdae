//! What stands between the runtime and the world: it tells the checkers what passes, and lets the faults act.
//!
//! It may be called from any thread, so it only queues facts. The runner checks them, in order, at its next step.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::delivery::Fact;
use super::fault::{Faults, SinkHarm};
use super::journal::Seen;
use crate::actor::{AckedPrefix, Clock, Fate, Permit, Sent, Time};
use crate::change::{Held, Op, Packer, Position, TableId, Version, Watermark};
use crate::config::Ordering;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{NodeId, ToCoordinator, ToStore};
use crate::sink::{Batch, Lease, Sink, SinkContext, SinkFactory, Takeover};
use crate::source::{Capture, ChangeStream, CopyRequest, Finding, ReadRequest, Source, TableCopy, TableInfo};

const STORM: u32 = 1_000_000;

pub(super) struct Spy {
    pub clock: Clock,
    pub faults: Mutex<Faults>,
    /// Each with its changefeed; none if it concerns them all.
    pub facts: Mutex<Vec<(Option<Arc<str>>, Fact)>>,
    /// How far the journal has read. The source must keep the rest.
    pub journaled: Mutex<Watermark>,
    /// Set if the actors have got into an endless exchange.
    pub storm: Mutex<Option<String>>,
    /// The largest block that the Reader has sent. None is ever refused for its size.
    pub largest: AtomicUsize,
    /// By changefeed.
    pub targets: Mutex<BTreeMap<String, Target>>,
    /// The batches that the host's sinks hold.
    lent: Mutex<Vec<Weak<Loan>>>,
    random: Mutex<fastrand::Rng>,
    sinks_made: AtomicU64,
    /// The time of the last message or opening of a stream, and how many there were at that time.
    instant: Mutex<(Time, u32)>,
}

/// What the built-in sink writes to.
#[derive(Clone, Default)]
pub(super) struct Target {
    /// The longest that it takes to acknowledge.
    pub ack_delay: Duration,
    pub patience: Option<Duration>,
    /// If it promises exactly-once delivery: the last change written for each table and range of key hashes.
    pub progress: Option<Arc<Mutex<Progress>>>,
}

type Progress = BTreeMap<(TableId, u32, u32), Version>;

impl Spy {
    pub fn new(clock: Clock, faults: Faults, random: fastrand::Rng) -> Self {
        let (facts, journaled, storm, largest, targets, lent, sinks_made, instant) = Default::default();
        let (faults, random) = (Mutex::new(faults), Mutex::new(random));
        Self { clock, faults, facts, journaled, storm, largest, targets, lent, random, sinks_made, instant }
    }

    fn tell(&self, changefeed: &Arc<str>, fact: Fact) {
        self.facts.lock().push((Some(changefeed.clone()), fact));
    }

    /// Counts a step. Virtual time stands still for as long as there are any, so the run might never end.
    fn is_storm(&self, step: impl std::fmt::Debug) -> bool {
        let (now, mut instant) = (self.clock.now(), self.instant.lock());
        *instant = (now, if instant.0 == now { instant.1 + 1 } else { 0 });
        if instant.1 >= STORM {
            self.storm.lock().get_or_insert_with(|| format!("{STORM} steps at one instant, and then {step:?}"));
        }
        instant.1 >= STORM
    }

    pub fn judge(&self, sent: &Sent<'_>) -> Fate {
        if self.is_storm(sent) {
            return Fate::Drop;
        }
        if let Some(ToStore::Append { block, .. }) = sent.mail() {
            self.largest.fetch_max(block.weight(), Relaxed);
        } else if let Some(ToCoordinator::Report { run, report }) = sent.mail() {
            let position = report.checkpoint.position;
            self.tell(&run.changefeed, Fact::Passed { what: "the Maintainer's checkpoint", position });
        }
        self.faults.lock().judge(sent, self.clock.now())
    }
}

pub(super) struct SpiedSource(pub Arc<Spy>, pub Arc<dyn Source>);

#[async_trait]
impl Source for SpiedSource {
    async fn identify(&self) -> Result<String> {
        self.1.identify().await
    }

    async fn tables(&self) -> Result<Vec<TableInfo>> {
        self.1.tables().await
    }

    async fn continues(&self, identity: &str) -> Result<bool> {
        self.1.continues(identity).await
    }

    async fn layout(&self, table: TableId) -> Result<Option<Arc<crate::Table>>> {
        self.1.layout(table).await
    }

    fn schema_changes(&self) -> crate::SchemaChanges {
        self.1.schema_changes()
    }

    async fn editions(
        &self,
        known: &[(TableId, Option<crate::Imprint>)],
    ) -> Result<Vec<(TableId, Option<crate::Edition>)>> {
        self.1.editions(known).await
    }

    async fn has(&self, table: TableId, name: &crate::TableName) -> Result<bool> {
        self.1.has(table, name).await
    }

    async fn head(&self) -> Result<Watermark> {
        self.1.head().await
    }

    async fn first_start(&self) -> Result<Watermark> {
        self.1.first_start().await
    }

    async fn capture(&self, tables: &[TableId]) -> Result<Vec<Capture>> {
        self.1.capture(tables).await
    }

    async fn audit(&self, captures: &[Capture]) -> Result<Vec<Finding>> {
        self.1.audit(captures).await
    }

    async fn read(&self, request: ReadRequest) -> Result<Box<dyn ChangeStream>> {
        if self.0.is_storm(&request) {
            std::future::pending::<()>().await;
        }
        self.1.read(request).await
    }

    async fn estimate(&self, table: TableId) -> Result<u64> {
        self.1.estimate(table).await
    }

    async fn copy(&self, request: CopyRequest) -> Result<TableCopy> {
        self.1.copy(request).await
    }

    async fn locate(&self, keys: &[crate::Row<'_>], bookmarks: &[&str]) -> Result<Vec<usize>> {
        self.1.locate(keys, bookmarks).await
    }

    async fn release(&self, upto: &Watermark) -> Result<()> {
        self.0.facts.lock().push((None, Fact::Passed { what: "the released history", position: upto.position }));
        let journaled = self.0.journaled.lock().clone();
        self.1.release(if journaled.position < upto.position { &journaled } else { upto }).await
    }

    async fn bytes_after(&self, positions: &[Position]) -> Result<Vec<u64>> {
        self.1.bytes_after(positions).await
    }

    async fn remove(&self) -> Result<()> {
        self.1.remove().await
    }
}

/// Makes sinks that pass their batches to the host's, or else acknowledge them themselves.
pub(super) struct SpiedSinks(pub Arc<Spy>, pub Option<Arc<dyn SinkFactory>>);

impl SinkFactory for SpiedSinks {
    fn sink(&self, context: &SinkContext) -> Result<Arc<dyn Sink>> {
        let (spy, host) = (self.0.clone(), self.1.as_ref().map(|factory| factory.sink(context)).transpose()?);
        let (number, node) = (spy.sinks_made.fetch_add(1, Relaxed), context.node);
        let target = spy.targets.lock().get(&context.changefeed).cloned().unwrap_or_default();
        Ok(Arc::new(SpiedSink { changefeed: context.changefeed.as_str().into(), number, node, target, host, spy }))
    }
}

struct SpiedSink {
    spy: Arc<Spy>,
    changefeed: Arc<str>,
    number: u64,
    node: Option<NodeId>,
    target: Target,
    host: Option<Arc<dyn Sink>>,
}

/// A batch, and the far end of the copy that the host's sink has of it.
type Loan = Mutex<Option<(Batch, AckedPrefix)>>;

impl SpiedSink {
    /// Fails, panics or waits as the faults say, and gives how much later than usual the sink acknowledges.
    async fn suffer(&self) -> Result<Duration> {
        let (node, eased) = (self.node, self.spy.faults.lock().eased.clone());
        loop {
            let (eased, harm) = (eased.notified(), self.spy.faults.lock().sink(&self.changefeed, node));
            match harm {
                None => return Ok(Duration::ZERO),
                Some(SinkHarm::Lag(lag)) => return Ok(lag),
                Some(SinkHarm::Stall) => eased.await,
                Some(SinkHarm::Panic) => std::panic::resume_unwind(Box::new("injected")),
                Some(SinkHarm::Fail) => return Err(Error::new(ErrorKind::Unavailable, "the sink is down", "heal it")),
            }
        }
    }

    /// Makes the host's copies stale whose originals are, before anything that could overtake them.
    fn recall_stale(&self) {
        self.spy.lent.lock().retain(|loan| {
            loan.upgrade().is_some_and(|loan| loan.lock().take_if(|(batch, _)| !batch.is_current()).is_none())
        });
    }

    /// A copy of the batch, and the batch again once the copy is acknowledged.
    fn lend(&self, batch: Batch) -> (Batch, impl Future<Output = Option<Batch>> + Send + use<>) {
        let (mut packer, prefix) = (Packer::default(), AckedPrefix::new());
        batch.source_changes().for_each(|change| packer.push(change));
        let (lease, blocks) = (Arc::new(batch.lease().clone()), vec![packer.seal(batch.watermark().clone())]);
        let end =
            if batch.ends_transaction() { Version::default() } else { Version::end_of(Position::new(u64::MAX, 0)) };
        let copy = Batch::new(lease, Arc::default(), blocks, end, Permit::default(), prefix.issue(Version::default()));
        let loan = Arc::new(Mutex::new(Some((batch, prefix))));
        self.spy.lent.lock().push(Arc::downgrade(&loan));
        let returned = async move {
            let look = |task: &mut std::task::Context<'_>| match &*loan.lock() {
                Some((_, prefix)) => prefix.poll(task).map(Some),
                None => None.into(),
            };
            let outcome = poll_fn(look).await?;
            let (batch, _) = loan.lock().take()?;
            match outcome.error {
                Some(error) => batch.fail(error),
                None => return outcome.acked.map(|_| batch),
            }
            None
        };
        (copy, returned)
    }
}

#[async_trait]
impl Sink for SpiedSink {
    async fn connect(&self) -> Result<()> {
        self.suffer().await?;
        let Some(host) = &self.host else { return Ok(()) };
        host.connect().await
    }

    fn keeps_tables(&self) -> bool {
        self.host.as_ref().is_some_and(|host| host.keeps_tables())
    }

    async fn prepare_table(&self, table: &crate::Expected) -> Result<bool> {
        let Some(host) = &self.host else { return Ok(true) };
        host.prepare_table(table).await
    }

    async fn open(&self, lease: &Lease) -> Result<Vec<Held>> {
        self.spy.tell(&self.changefeed, Fact::Opened { sink: self.number, lease: lease.clone() });
        self.suffer().await?;
        self.recall_stale();
        let held = match (&self.host, &self.target.progress) {
            (Some(host), _) => host.open(lease).await?,
            (None, Some(progress)) if lease.takeover != Takeover::Clean => {
                let held = |(&(table, low, high), &through): (&_, &_)| Held { table, hashes: low..=high, through };
                progress.lock().iter().map(held).collect()
            }
            (None, _) => Vec::new(),
        };
        held.iter().for_each(|held| self.spy.tell(&self.changefeed, Fact::Held(held.clone())));
        Ok(held)
    }

    /// A write counts from the moment of the call, whatever comes of it: a failed one may have reached the target.
    async fn write(&self, batch: Batch) -> Result<()> {
        let (lease, changes) = (batch.lease().clone(), batch.changes().map(Seen::from).collect::<Vec<_>>());
        let (span, op) = (lease.span.id, changes.first().map(|change| change.op));
        if let Some(progress) = &self.target.progress {
            let key = |change: &Seen| (change.table.id, *lease.span.hashes.start(), *lease.span.hashes.end());
            progress.lock().extend(changes.iter().map(|change| (key(change), change.version)));
        }
        let versions = changes.iter().map(|change| change.version).collect();
        self.spy.tell(&self.changefeed, Fact::Written { sink: self.number, lease, changes });
        let lag = self.suffer().await?;
        let delay = lag + self.target.ack_delay.mul_f64(self.spy.random.lock().f64());

        let (spy, changefeed) = (self.spy.clone(), self.changefeed.clone());
        let finish = async move |batch: Option<Batch>| {
            let Some(batch) = batch else { return spy.tell(&changefeed, Fact::Dropped(span)) };
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            spy.tell(&changefeed, Fact::Acked(versions));
            batch.ack();
        };
        let Some(host) = &self.host else {
            match delay.is_zero() {
                true => finish(Some(batch)).await,
                false => drop(tokio::spawn(finish(Some(batch)))),
            }
            return Ok(());
        };
        self.recall_stale();
        let (copy, returned) = self.lend(batch);
        tokio::spawn(async move { finish(returned.await).await });
        match op {
            Some(Op::Ddl) => host.apply_schema_change(copy).await,
            Some(Op::Reset) => host.reset_table(copy).await,
            Some(Op::ReadDone) => host.finish_table(copy).await,
            _ => host.write(copy).await,
        }
    }

    async fn checkpoint(&self, checkpoint: &Watermark) -> Result<()> {
        self.spy
            .tell(&self.changefeed, Fact::Passed { what: "the announced checkpoint", position: checkpoint.position });
        let Some(host) = &self.host else { return Ok(()) };
        host.checkpoint(checkpoint).await
    }

    fn patience(&self) -> Option<Duration> {
        self.host.as_ref().map_or(self.target.patience, |host| host.patience())
    }

    fn batch_bytes(&self) -> usize {
        self.host.as_ref().map_or(crate::sink::BATCH_BYTES, |host| host.batch_bytes())
    }

    fn ordering(&self) -> Ordering {
        self.host.as_ref().map_or(Ordering::Table, |host| host.ordering())
    }

    async fn close(&self) {
        if let Some(host) = &self.host {
            self.recall_stale();
            host.close().await;
        }
    }
}
