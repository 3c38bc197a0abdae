//! Copies under random faults, in virtual time, into a sink that objects to any change which does not fit its rows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidemill::testkit::{Fate, Simulation};
use tidemill::{
    Batch, Change, Changefeed, Column, Destination, Error, ErrorKind, Held, Lease, MemorySource, NodeId, Op, Ordering,
    Result, Runtime, Sink, SinkContext, Table, TableId, Type, Value, Version, async_trait,
};

type Rows = BTreeMap<i64, (i64, i64)>;

#[derive(Default)]
struct Copied {
    rows: Rows,
    /// What its readers see, while a copy fills `rows`.
    is_loading: bool,
    held: Option<Version>,
    /// How often it has lost more rows than a copy can have read before any is acknowledged.
    resets: u32,
}

struct Target {
    tables: BTreeMap<TableId, Copied>,
    /// It keeps its progress, and so must get each change once.
    is_exact: bool,
    fails: bool,
    random: fastrand::Rng,
    violations: Vec<String>,
}

#[derive(Clone)]
struct Replica(Arc<Mutex<Target>>);

impl Target {
    fn apply(&mut self, change: Change<'_>) {
        let table = self.tables.entry(change.table().id).or_default();
        let int = |value| if let Some(Value::Int(number)) = value { Some(number) } else { None };
        // The insert that is half of a key change names the old key, which may be another row's by now.
        let old = change
            .before()
            .filter(|_| change.op() != Op::Insert)
            .or(change.after())
            .and_then(|row| table.rows.remove(&int(row.get("id"))?));
        let mut fits = table.held.replace(change.version()) < Some(change.version());
        match change.op() {
            Op::Reset => {
                table.resets += u32::from(std::mem::take(&mut table.rows).len() > 400);
                table.is_loading = true;
            }
            Op::ReadDone => fits &= std::mem::take(&mut table.is_loading),
            Op::Truncate => table.rows.clear(),
            op => {
                fits &= old.is_some() == matches!(op, Op::Update | Op::Delete) && (op != Op::Read || table.is_loading)
            }
        }
        if let Some(row) = change.after() {
            let large = int(row.get("large")).or(old.map(|(_, large)| large)).unwrap_or(-1);
            table.rows.insert(int(row.get("id")).unwrap(), (int(row.get("n")).unwrap(), large));
        }
        if self.is_exact && !fits {
            self.violations.push(format!("{change:?} met {old:?}"));
        }
    }
}

#[async_trait]
impl Sink for Replica {
    async fn open(&self, lease: &Lease) -> Result<Vec<Held>> {
        let target = self.0.lock();
        let held = |(table, _): &(TableId, _)| {
            Some(Held { table: *table, hashes: 0..=u32::MAX, through: target.tables.get(table)?.held? })
        };
        Ok(lease.span.tables.iter().filter_map(held).filter(|_| target.is_exact).collect())
    }

    async fn write(&self, batch: Batch) -> Result<()> {
        let pause = self.0.lock().random.u64(..20);
        tokio::time::sleep(Duration::from_millis(pause)).await;
        let target = &mut *self.0.lock();
        let fate = if target.fails { target.random.u8(..16) } else { u8::MAX };
        if fate > 0 && batch.is_current() {
            batch.source_changes().for_each(|change| target.apply(change));
        }
        match fate {
            0 | 1 => Err(Error::new(ErrorKind::Unavailable, "the answer was lost", "none")),
            _ => {
                batch.ack();
                Ok(())
            }
        }
    }
}

struct Shop {
    source: MemorySource,
    tables: Vec<(Arc<Table>, Rows)>,
    random: fastrand::Rng,
    /// Updates leave a column unsent, and tables are truncated.
    is_awkward: bool,
}

impl Shop {
    fn add_table(&mut self, rows: i64) {
        let columns =
            [Column::key("id", Type::Int64), Column::new("n", Type::Int64), Column::new("large", Type::Int64)];
        let table = self.source.create_table("shop", &format!("t{}", self.tables.len()), columns).unwrap();
        let rows = Rows::from_iter((0..rows).map(|id| (id * 2, (0, id))));
        let all = rows.iter().fold(self.source.transaction(), |all, (id, (n, large))| {
            all.insert(&table, [*id, *n, *large].map(Value::Int))
        });
        all.commit().unwrap();
        self.tables.push((table, rows));
    }

    fn change(&mut self) {
        let (mut transaction, random) = (self.source.transaction(), &mut self.random);
        for _ in 0..random.u8(1..4) {
            let index = random.usize(..self.tables.len());
            let ((table, rows), [id, other, n]) = (&mut self.tables[index], [(); 3].map(|()| random.i64(0..2_000)));
            let key = [Value::Int(id), Value::Absent, Value::Absent];
            transaction = match (rows.remove(&id), random.u16(..3_000)) {
                (_, 0) if self.is_awkward => {
                    rows.clear();
                    transaction.truncate(table)
                }
                (None, _) => {
                    rows.insert(id, (n, n));
                    transaction.insert(table, [id, n, n].map(Value::Int))
                }
                (Some(_), ..1_000) => transaction.delete(table, key),
                (Some((_, large)), choice) => {
                    let id = if choice < 2_000 && !rows.contains_key(&other) { other } else { id };
                    rows.insert(id, (n, large));
                    let large = if self.is_awkward { Value::Unchanged } else { Value::Int(large) };
                    transaction.update(table, key, [Value::Int(id), Value::Int(n), large])
                }
            };
        }
        transaction.commit().unwrap();
    }
}

async fn run(simulation: &Simulation, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let (is_exact, tables, violations) = (seed.is_multiple_of(2), BTreeMap::new(), Vec::new());
    let target = Target { tables, is_exact, fails: true, random: random.fork(), violations };
    let (replica, source) = (Replica(Arc::new(Mutex::new(target))), simulation.memory_source());
    // Without progress in the target, a replay of a partial change cannot be right even in a plain stream.
    let mut shop =
        Shop { source: source.clone(), tables: Vec::new(), random: random.fork(), is_awkward: seed.is_multiple_of(4) };
    [900, 300, 0].into_iter().for_each(|rows| shop.add_table(rows));
    let (sink, mut asked) = (replica.clone(), vec![0; 4]);
    let builder = Runtime::builder().source("memory", source).sink("replica", move |_: &SinkContext| Ok(sink.clone()));
    let runtime = simulation.start(builder).await.unwrap();
    let ordering = [Ordering::Transaction, Ordering::Table, Ordering::Key][random.usize(..3)];
    let feed = Changefeed::new("feed", "memory://").sink("replica://").ordering(ordering).catch_up_rate(30_000);
    runtime.create(feed).await.unwrap();
    let mut network = random.fork();
    simulation.intercept(move |sent| if !sent.local && network.u8(..30) == 0 { Fate::Drop } else { Fate::Deliver });

    for _ in 0..400 {
        shop.change();
        tokio::time::sleep(Duration::from_millis(20)).await;
        let (handle, index) = (runtime.clone(), random.usize(..3));
        let table = format!("shop.t{index}");
        match random.u16(..300) {
            0..3 => drop(tokio::spawn(async move { handle.pause("feed").await.and(handle.resume("feed").await) })),
            3..8 => {
                let node = Destination::forced(NodeId(random.u32(1..=2)));
                drop(tokio::spawn(async move { handle.move_table("feed", &table, node).await }))
            }
            8 => {
                asked[index] += 1;
                runtime.resync("feed", [table]).await.unwrap();
            }
            9 if shop.tables.len() == 3 => shop.add_table(200),
            _ => {}
        }
    }
    simulation.heal();
    replica.0.lock().fails = false;
    tokio::time::sleep(Duration::from_secs(30)).await;
    let caught_up = tokio::time::timeout(Duration::from_secs(600), runtime.caught_up("feed")).await;
    assert!(matches!(caught_up, Ok(Ok(_))), "seed {seed}: {caught_up:?} {:?}", runtime.status("feed"));
    let status = runtime.status("feed").unwrap();
    assert!(status.copy.is_none() && status.consistent_from.is_some_and(|it| it <= status.checkpoint), "seed {seed}");
    assert!(ordering != Ordering::Transaction || runtime.spans("feed").len() == 1, "seed {seed}");
    runtime.shutdown().await.unwrap();

    let target = replica.0.lock();
    assert_eq!(target.violations.first(), None, "seed {seed}");
    for (table, rows) in &shop.tables {
        assert!(target.tables[&table.id].rows == *rows && !target.tables[&table.id].is_loading, "seed {seed}: {table}");
    }
    let resets = target.tables[&shop.tables[0].0.id].resets;
    assert!(shop.is_awkward || resets <= asked[0], "seed {seed}: the largest table started over, and did not resume");
}

#[test]
fn a_copy_under_faults_ends_equal_and_an_exact_sink_gets_each_change_once() {
    let seeds = std::env::var("TIDEMILL_TEST_SEEDS").map_or(48, |count| count.parse().unwrap());
    // In seed 310 the sink has changes beyond the last view before the copy ends.
    (0..seeds).chain([310]).for_each(|seed| Simulation::run(seed, async |simulation| run(simulation, seed).await));
}
