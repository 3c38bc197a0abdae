//! The barrier on the real actors in virtual time: two tables swap names, and a third has no part in it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidemill::testkit::{Fate, Simulation};
use tidemill::{
    Batch, Changefeed, Destination, Error, ErrorKind, Handling, Held, Lease, NodeId, Op, Ordering, Result, Runtime,
    SchemaChange, SchemaChangeKind, Sink, SinkContext, Snapshot, Stage, State, async_trait,
};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::support::memory::Tables;

#[derive(Default)]
struct Target {
    /// The ids under each table's name.
    rows: BTreeMap<String, Vec<i64>>,
    /// It is stored with the rows, as in a SQL target.
    progress: Vec<Held>,
    /// How often the swap has begun, and has been made.
    swaps: (u32, u32),
    swap_time: Duration,
    /// The next write fails, before or after it has had its effect.
    fails: Option<bool>,
    stuck_table: Option<&'static str>,
}

#[derive(Clone, Default)]
struct Replica(Arc<Mutex<Target>>);

#[async_trait]
impl Sink for Replica {
    async fn open(&self, lease: &Lease) -> Result<Vec<Held>> {
        Ok(self
            .0
            .lock()
            .progress
            .iter()
            .filter(|held| lease.span.tables.iter().any(|it| it.0 == held.table))
            .cloned()
            .collect())
    }

    async fn write(&self, batch: Batch) -> Result<()> {
        let is_swap =
            |change: &tidemill::Change<'_>| change.schema_change().is_some_and(|it| it.handling == Handling::Apply);
        let (swaps, swap_time) = (batch.changes().filter(is_swap).count() as u32, self.0.lock().swap_time);
        self.0.lock().swaps.0 += swaps;
        // Spans overtake one another.
        sleep(swap_time * swaps + Duration::from_millis(batch.lease().span.id.0 * 7 % 20)).await;
        while batch.changes().any(|change| self.0.lock().stuck_table == Some(&change.table().name.table)) {
            sleep(Duration::from_millis(100)).await;
        }
        let target = &mut *self.0.lock();
        let fails = target.fails.take();
        for change in batch.changes().filter(|_| batch.is_current() && fails != Some(false)) {
            let (table, hashes, through) = (change.table().id, batch.lease().span.hashes.clone(), change.version());
            target.progress.retain(|held| (held.table, &held.hashes) != (table, &hashes));
            target.progress.push(Held { table, hashes, through });
            if is_swap(&change) {
                let [first, second] = ["t0", "t1"].map(|name| target.rows.remove(name).unwrap_or_default());
                target.rows.extend([("t0".to_owned(), second), ("t1".to_owned(), first)]);
                target.swaps.1 += 1;
            } else if change.op() == Op::Insert {
                target.rows.entry(change.table().name.table.clone()).or_default().push(change.key_as()?);
            }
        }
        match fails {
            Some(_) => Err(Error::new(ErrorKind::Unavailable, "the connection was lost", "none")),
            None => {
                batch.ack();
                Ok(())
            }
        }
    }
}

struct World {
    runtime: Runtime,
    tables: Tables,
    replica: Replica,
}

impl World {
    async fn new(simulation: &Simulation) -> Self {
        let (mut tables, replica) = (Tables::new(simulation.memory_source(), 3), Replica::default());
        let sink = replica.clone();
        let builder = tables.builder().nodes(3).sink("replica", move |_: &SinkContext| Ok(sink.clone()));
        let runtime = simulation.start(builder).await.unwrap();
        let feed = Changefeed::new("feed", "memory://").sink("replica://").snapshot(Snapshot::Never);
        runtime.create(feed.ordering(Ordering::Key)).await.unwrap();
        // Then an id shows which table it was written to.
        tables.written[1] = 100;
        tables.write(0..3, 1);
        runtime.caught_up("feed").await.unwrap();
        Self { runtime, tables, replica }
    }

    /// With rows just before and after it.
    fn swap(&mut self) {
        let pair = &self.tables.tables.clone()[..2];
        let [first, second, passing] =
            [pair[0].name.clone(), pair[1].name.clone(), tidemill::TableName::new("app", "passing")];
        let mut change = SchemaChange::new(SchemaChangeKind::Rename);
        change.renames = [(first.clone(), passing.clone()), (second.clone(), first), (passing, second)].into();
        change.tables = pair.iter().map(|table| (table.id, table.name.clone())).collect();
        self.tables.write([0, 0, 1, 1, 2], 1);
        let work = self.tables.source.transaction();
        pair.iter()
            .fold(work, |work, table| work.change(Op::Ddl, &table.with_change(change.clone()), None, None))
            .commit()
            .unwrap();
        self.tables.write([0, 1, 2], 1);
    }

    async fn finish(self, case: &str) {
        let caught_up = timeout(Duration::from_secs(120), self.runtime.caught_up("feed")).await;
        assert!(matches!(caught_up, Ok(Ok(_))), "{case}: {caught_up:?} {:?}", self.runtime.status("feed"));
        self.runtime.shutdown().await.unwrap();
        let target = &mut *self.replica.0.lock();
        target.rows.values_mut().for_each(|ids| ids.sort());
        let expected = [vec![3, 100, 101, 102], vec![0, 1, 2, 103], Vec::from_iter(0..self.tables.written[2])];
        assert_eq!((target.swaps.1, Vec::from_iter(target.rows.values().cloned())), (1, expected.into()), "{case}");
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Message(Fate),
    Write {
        has_effect: bool,
    },
    Move(&'static str),
    Split(&'static str),
    Restart,
    /// The node that has this table falls silent for a while.
    Silence(&'static str),
}

const FAULTS: [Fault; 13] = [
    Fault::Message(Fate::Drop),
    Fault::Message(Fate::Delay(Duration::from_millis(700))),
    Fault::Message(Fate::Repeat(Duration::from_millis(150))),
    Fault::Message(Fate::Panic),
    Fault::Write { has_effect: false },
    Fault::Write { has_effect: true },
    Fault::Move("app.t0"),
    Fault::Move("app.t1"),
    Fault::Split("app.t0"),
    Fault::Split("app.t1"),
    Fault::Restart,
    Fault::Silence("app.t0"),
    Fault::Silence("app.t1"),
];

/// Brings the fault about at the message with this number. Says whether there were as many before all had arrived.
async fn run(simulation: &Simulation, fault: Fault, step: usize) -> bool {
    let mut world = World::new(simulation).await;
    let (moment, mut count, runtime) = (Arc::new(Notify::new()), 0, world.runtime.clone());
    let owner = |table| runtime.spans("feed").iter().find(|span| span.tables[0].to_string() == table).unwrap().node;
    let (signal, replica) = (moment.clone(), world.replica.clone());
    let silenced = if let Fault::Silence(table) = fault { format!("/{}", owner(table)) } else { "nobody".to_owned() };
    simulation.intercept(move |sent| {
        count += 1;
        if count == step {
            signal.notify_one();
        }
        match fault {
            Fault::Message(fate) if count == step => return fate,
            Fault::Write { has_effect } if count == step => replica.0.lock().fails = Some(has_effect),
            _ => {}
        }
        let is_lost = count >= step && (sent.from.contains(&silenced) || sent.to.contains(&silenced));
        if is_lost { Fate::Drop } else { Fate::Deliver }
    });
    world.swap();
    let is_reached = tokio::select! {
        biased;
        () = moment.notified() => true,
        _ = runtime.caught_up("feed") => false,
    };
    match fault {
        Fault::Move(table) => {
            drop(runtime.move_table("feed", table, Destination::forced(NodeId(owner(table).0 % 3 + 1))).await)
        }
        Fault::Split(table) => drop(runtime.split_table("feed", table, 2).await),
        Fault::Restart => runtime.pause("feed").await.and(runtime.resume("feed").await).unwrap(),
        Fault::Silence(_) => sleep(Duration::from_secs(8)).await,
        Fault::Message(_) | Fault::Write { .. } => {}
    }
    simulation.heal();
    world.finish(&format!("{fault:?} at message {step}")).await;
    is_reached
}

/// C2.
#[test]
fn every_fault_at_every_step_of_a_barrier() {
    let steps = |fault| {
        (1..).take_while(|step| Simulation::run(1, async |simulation| run(simulation, fault, *step).await)).count()
    };
    let steps = FAULTS.map(steps);
    println!("{} runs: each of {} faults at each of {} messages", steps.iter().sum::<usize>(), FAULTS.len(), steps[0]);
    assert!(steps.iter().all(|count| *count > 30), "{steps:?}");
}

#[test]
fn tables_that_are_split_already_are_merged_for_it() {
    Simulation::run(2, async |simulation| {
        let mut world = World::new(simulation).await;
        for table in ["app.t0", "app.t1"] {
            let id = world.runtime.split_table("feed", table, 3).await.unwrap()[0];
            world.runtime.move_ended(id).await.unwrap();
        }
        assert_eq!(world.runtime.spans("feed").len(), 7);
        world.swap();
        world.finish("both split").await;
    });
}

#[test]
fn a_ten_minute_statement_runs_once_and_holds_only_its_tables() {
    Simulation::run(3, async |simulation| {
        let mut world = World::new(simulation).await;
        world.replica.0.lock().swap_time = Duration::from_secs(600);
        world.swap();
        for _ in 0..599 {
            world.tables.write([2], 1);
            sleep(Duration::from_secs(1)).await;
            let (target, state) = (world.replica.0.lock(), world.runtime.status("feed").unwrap().state);
            assert_eq!(
                (target.swaps, target.rows["t2"].len() as i64, state),
                ((1, 0), world.tables.written[2], State::Normal)
            );
        }
        let stage = world.runtime.status("feed").unwrap().blocked_by.unwrap().stage;
        assert!(matches!(stage, Stage::SchemaChange | Stage::Barrier) && world.runtime.faults("feed").is_empty());
        let replica = world.replica.clone();
        world.finish("ten minutes").await;
        assert_eq!(replica.0.lock().swaps, (1, 1));
    });
}

#[test]
fn a_wait_beyond_the_deadline_names_the_table_that_holds_it() {
    Simulation::run(4, async |simulation| {
        let mut world = World::new(simulation).await;
        world.replica.0.lock().stuck_table = Some("t1");
        world.swap();
        sleep(Duration::from_secs(35)).await;
        let faults = format!("{:?}", world.runtime.faults("feed"));
        assert!(faults.contains("has waited over 30s for app.t1"), "{faults}");
        assert_eq!(
            (world.runtime.status("feed").unwrap().state, world.replica.0.lock().swaps),
            (State::Warning, (0, 0))
        );
        world.replica.0.lock().stuck_table = None;
        world.finish("a late table").await;
    });
}
