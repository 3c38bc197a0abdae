//! Runs a scenario in steps. Each writes what the loads owe, lets the faults act, and makes every check.

mod commands;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::command::{Admit, Command, Rows};
use super::database::{Database, MemoryDatabase, Mix, Workload};
use super::delivery::Rows as Table;
use super::fault::Faults;
use super::journal::Seen;
use super::monitor::Monitor;
use super::scenario::{Cause, Failure, Item, Outcome, Scenario};
use super::simulation::Simulation;
use super::spy::{SpiedSinks, SpiedSource, Spy};
use super::summary::Scene;
use super::violation::Check;
use crate::actor::{Actors, Clock, Time, within};
use crate::change::{TableId, TableName};
use crate::config::Uri;
use crate::control::{ControlEvent, ControlEvents, State};
use crate::error::{Error, Result};
use crate::protocol::{CALL_LIMIT, NodeId};
use crate::runtime::Runtime;
use crate::sink::SinkFactory;
use crate::source::{
    ChangeStream, CopyRequest, Event, MemorySource, ReadRequest, Source, SourceContext, SourceFactory,
};

/// The longest wait for anything that must happen.
const PATIENCE: Duration = Duration::from_secs(180);
/// Steps take this many milliseconds, at random, so that they fall anywhere between the actors' ticks.
const STEP_MILLIS: std::ops::Range<u64> = 20..100;

/// What a [`Scenario`] runs against: by default a [`MemoryDatabase`], and a sink that only acknowledges.
///
/// In virtual time neither may use sockets or threads. Tokio's timers and tasks are fine.
#[derive(Default)]
#[must_use]
pub struct Rig {
    database: Option<Box<dyn Database>>,
    sink: Option<(String, Arc<dyn SinkFactory>)>,
    trace: bool,
}

impl Rig {
    /// Writes to this database, and reads its source.
    pub fn database(self, database: impl Database + 'static) -> Self {
        Self { database: Some(Box::new(database)), ..self }
    }

    /// Gives every changefeed a sink from this factory, with this URI.
    pub fn sink(self, uri: impl Into<String>, factory: impl SinkFactory) -> Self {
        Self { sink: Some((uri.into(), Arc::new(factory))), ..self }
    }

    /// Keeps every message of a run in virtual time, as [`Simulation::record`] does.
    pub fn trace(self) -> Self {
        Self { trace: true, ..self }
    }
}

impl std::fmt::Debug for Rig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Rig").field("trace", &self.trace).finish_non_exhaustive()
    }
}

pub(super) enum World<'a> {
    Virtual(&'a Simulation),
    Real(&'a mut dyn FnMut(&Scene<'_>)),
}

struct Load {
    rows: Rows,
    since: Time,
    written: usize,
}

pub(super) struct Runner<'a> {
    world: World<'a>,
    runtime: Runtime,
    spy: Arc<Spy>,
    monitor: Monitor,
    database: Box<dyn Database>,
    source: Arc<dyn Source>,
    /// The journal's, from when the first changefeed holds the source's history.
    stream: Option<Box<dyn ChangeStream>>,
    sink_uri: String,
    has_host_sink: bool,
    tables: BTreeMap<Arc<str>, (TableId, TableName)>,
    workload: Workload,
    loads: Vec<Load>,
    admit: Arc<Mutex<Admit>>,
    listener: ControlEvents,
    /// Those since the last note.
    events: Vec<ControlEvent>,
    note: String,
    printed: Vec<String>,
    random: fastrand::Rng,
}

struct Sources(Arc<Spy>, Arc<dyn Source>);

impl SourceFactory for Sources {
    fn source(&self, _: &SourceContext) -> Result<Arc<dyn Source>> {
        Ok(Arc::new(SpiedSource(self.0.clone(), self.1.clone())))
    }
}

impl<'a> Runner<'a> {
    pub async fn run(scenario: &Scenario, rig: Rig, world: World<'a>) -> Result<Outcome, Failure> {
        let (seed, mut outcome) = (scenario.cluster.seed, Outcome::default());
        let failure = |line, cause, so_far| Failure { seed, line, cause, so_far: Box::new(so_far) };
        let first = scenario.lines.iter().find(|line| matches!(line.item, Item::Command(_))).map(|line| line.number);
        let mut runner = match Self::start(scenario, rig, world).await {
            Ok(runner) => runner,
            Err(error) => return Err(failure(first, error.into(), outcome)),
        };
        let ended = async {
            for line in &scenario.lines {
                outcome.transcribe(line, &mut runner.printed);
                if let Item::Command(command) = &line.item {
                    runner.obey(command).await.map_err(|cause| (Some(line.number), cause))?;
                }
            }
            runner.converge().await.map_err(|cause| (None, cause))
        };
        let ended = ended.await;
        runner.finish(&mut outcome).await;
        match ended {
            Ok(()) => Ok(outcome),
            Err((line, cause)) => Err(failure(line, cause, outcome)),
        }
    }

    async fn start(Scenario { cluster, lines }: &Scenario, rig: Rig, world: World<'a>) -> Result<Self> {
        let (mut random, actors) = (fastrand::Rng::with_seed(cluster.seed).fork(), Actors::default());
        let (clock, memory) = match &world {
            World::Virtual(simulation) => (simulation.clock, simulation.memory_source()),
            World::Real(_) => (Clock::new(None), MemorySource::new()),
        };
        let database = rig.database.unwrap_or_else(|| Box::new(MemoryDatabase::new(memory)));
        let mut builder = Runtime::builder().ephemeral().nodes(cluster.nodes);
        builder = builder.memory_budget(cluster.memory).disk_cap(cluster.disk);
        if let Some(sample) = cluster.sample {
            builder = builder.sample_interval(sample);
        }
        if let Some(retention) = cluster.retention {
            builder = builder.pause_retention(retention);
        }
        let admit = Arc::new(Mutex::new(Admit::Default));
        if lines.iter().any(|line| matches!(line.item, Item::Command(Command::Admit(_)))) {
            builder.hooks.gate = Some(commands::gate(admit.clone()));
        }
        builder.hooks.no_admission = !cluster.admission;
        let faults = Faults::new(actors.clone(), &builder, cluster.capacity, random.fork());
        (1..=cluster.nodes).for_each(|node| faults.restore(NodeId(node)));

        let (spy, source) = (Arc::new(Spy::new(clock, faults, random.fork())), database.source());
        let (sink_uri, host) = rig.sink.map_or(("checked://".to_owned(), None), |(uri, host)| (uri, Some(host)));
        let has_host_sink = host.is_some();
        builder = builder.source("checked", Sources(spy.clone(), source.clone()));
        builder = builder.sink(sink_uri.parse::<Uri>()?.scheme(), SpiedSinks(spy.clone(), host));
        let judge = spy.clone();
        let runtime = match &world {
            World::Virtual(simulation) => {
                if rig.trace {
                    simulation.record();
                }
                simulation.intercept(move |sent| judge.judge(sent));
                simulation.start_among(&actors, builder).await?
            }
            World::Real(_) => {
                builder.hooks.transport = Some(Arc::new(move || {
                    let judge = judge.clone();
                    actors.tapped(false, move |sent| judge.judge(sent))
                }));
                builder.start().await?
            }
        };
        spy.faults.lock().runtime = Some(runtime.clone());
        Ok(Self {
            monitor: Monitor::new(spy.clone(), cluster.clone(), matches!(world, World::Virtual(_))),
            listener: runtime.events(),
            workload: Workload::new(random.fork()),
            stream: None,
            tables: BTreeMap::new(),
            loads: Vec::new(),
            events: Vec::new(),
            note: String::new(),
            printed: Vec::new(),
            world,
            runtime,
            spy,
            database,
            source,
            sink_uri,
            has_host_sink,
            admit,
            random,
        })
    }

    fn now(&self) -> Time {
        self.spy.clock.now()
    }

    fn scene(&self) -> Scene<'_> {
        Scene {
            now: self.now(),
            note: &self.note,
            runtime: &self.runtime,
            monitor: &self.monitor,
            events: &self.events,
        }
    }

    fn stride(&mut self) -> Duration {
        Duration::from_millis(self.random.u64(STEP_MILLIS))
    }

    async fn step(&mut self) -> Result<(), Cause> {
        let now = self.now();
        self.spy.faults.lock().step(now);
        for index in 0..self.loads.len() {
            let Load { rows, since, written } = &mut self.loads[index];
            let due = ((now - *since).as_secs_f64() * rows.count as f64) as usize;
            let (first, rows) = (std::mem::replace(written, due), rows.clone());
            self.commit(&rows, first..due, Duration::ZERO).await?;
        }
        self.observe()
    }

    fn observe(&mut self) -> Result<(), Cause> {
        self.events.extend(std::iter::from_fn(|| tokio::task::unconstrained(self.listener.next()).now_or_never()?));
        self.monitor.check(&self.runtime)?;
        let Self { world: World::Real(watch), note, runtime, monitor, events, spy, .. } = self else { return Ok(()) };
        watch(&Scene { now: spy.clock.now(), note, runtime, monitor, events });
        Ok(())
    }

    /// Commits these of the rows as one transaction, dated `ago`, and reads it into the journal.
    async fn commit(&mut self, rows: &Rows, which: std::ops::Range<usize>, ago: Duration) -> Result<()> {
        let tables = which.filter_map(|index| rows.tables.get(index % rows.tables.len()));
        let edits: Vec<_> = tables.map(|table| self.workload.edit(table, rows.mix, rows.bytes)).collect();
        let (Some(stream), false) = (&mut self.stream, edits.is_empty()) else { return Ok(()) };
        self.database.commit(&edits, self.spy.clock.calendar(self.spy.clock.now()) - ago).await?;
        let read = async {
            let head = self.source.head().await?.position;
            while self.monitor.journal.head < head {
                match stream.next().await? {
                    Event::Block(block) => {
                        self.monitor.journal.append(&block);
                        self.spy.journaled.lock().advance(block.watermark());
                    }
                    Event::Broken { error, .. } => return Err(error),
                }
            }
            Ok(())
        };
        within(CALL_LIMIT, "source", read).await
    }

    async fn open_journal(&mut self) -> Result<()> {
        if self.stream.is_none() {
            let open =
                async { self.source.read(ReadRequest { after: self.source.head().await?, catch_up: true }).await };
            self.stream = Some(within(CALL_LIMIT, "source", open).await?);
        }
        Ok(())
    }

    async fn run_for(&mut self, time: Duration) -> Result<(), Cause> {
        let end = self.now() + time;
        while self.now() < end {
            sleep(self.stride().min(end.saturating_sub(self.now()))).await;
            self.step().await?;
        }
        Ok(())
    }

    /// Steps on until the runtime answers a request. None if it has not within `limit`.
    async fn during<T>(&mut self, limit: Duration, request: impl Future<Output = T>) -> Result<Option<T>, Cause> {
        let (mut request, end) = (pin!(request), self.now() + limit);
        while self.now() < end {
            match timeout(self.stride(), &mut request).await {
                Ok(answer) => return Ok(Some(answer)),
                Err(_) => self.step().await?,
            }
        }
        Ok(None)
    }

    /// Steps on until `unrest` has nothing more to name.
    async fn until(&mut self, unrest: impl Fn(&mut Self) -> Option<String>) -> Result<(), Cause> {
        let end = self.now() + PATIENCE;
        while let Some(unrest) = unrest(self) {
            Check::Convergence.demand(self.now() < end, || format!("after {PATIENCE:?}, {unrest}"))?;
            sleep(self.stride()).await;
            self.step().await?;
        }
        self.observe()
    }

    async fn converge(&mut self) -> Result<(), Cause> {
        self.spy.faults.lock().heal(self.now());
        *self.admit.lock() = Admit::Default;
        self.loads.clear();
        // Whoever owns a table now must show that it can deliver.
        let tables: Vec<_> = self.tables.keys().cloned().collect();
        self.commit(
            &Rows { count: tables.len(), tables, bytes: 1, mix: Mix::Rows },
            0..self.tables.len(),
            Duration::ZERO,
        )
        .await?;
        // A pause that was asked for under the faults may take effect only now.
        self.until(|this| {
            for status in this.runtime.changefeeds().into_iter().filter(|status| status.state == State::Stopped) {
                let _ = this.runtime.resume(&status.id).now_or_never();
            }
            this.monitor.unrest(&this.runtime)
        })
        .await?;
        for (table, name) in self.tables.values() {
            let rows = within(CALL_LIMIT, "source", self.rows_of(*table)).await?;
            for (id, feed) in &self.monitor.feeds {
                Check::Convergence
                    .demand(feed.delivery.tables.get(table).is_none_or(|folded| *folded == rows), || {
                        format!("what changefeed {id} delivered of {name} does not add up to the source's rows")
                    })?;
            }
        }
        Ok(())
    }

    async fn rows_of(&self, table: TableId) -> Result<Table> {
        let mut copy = self.source.copy(CopyRequest { tables: vec![table], after: None }).await?;
        let mut rows = Table::new();
        while let Some(chunk) = copy.chunks.next().await? {
            rows.extend(
                chunk.into_block().changes().map(Seen::from).filter_map(|change| Some((change.key, change.row?))),
            );
        }
        Ok(rows)
    }

    async fn finish(mut self, outcome: &mut Outcome) {
        outcome.conclude(&mut self.printed);
        let feeds = || self.monitor.feeds.values().map(|feed| &feed.delivery);
        (outcome.changes, outcome.repeats) = (feeds().map(|f| f.changes).sum(), feeds().map(|f| f.repeats).sum());
        (outcome.moves, outcome.took) = (self.runtime.moves().len(), self.now());
        if let World::Virtual(simulation) = &self.world {
            outcome.trace = simulation.trace();
        }
        self.spy.faults.lock().heal(self.now());
        // The transport holds the spy, so the spy must not go on holding the runtime.
        self.spy.faults.lock().runtime = None;
        let _ = timeout(PATIENCE, self.runtime.shutdown()).await;
    }

    fn table(&self, name: &str) -> Result<&(TableId, TableName)> {
        let remedy = "name it in the tables of a feed first";
        self.tables.get(name).ok_or_else(|| Error::config(format!("there is no table {name:?}"), remedy))
    }
}
