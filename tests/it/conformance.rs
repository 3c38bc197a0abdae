//! The built-in sources and sinks keep their traits' contracts, and the checks notice those that do not.

use std::sync::Arc;

use parking_lot::Mutex;
use tidemill::testkit::Simulation;
use tidemill::testkit::conformance::{check_sink, check_source};
use tidemill::{
    Batch, Epoch, Lease, MemorySource, Result, Sink, SinkContext, SourceContext, TableName, Version, async_trait,
};

use crate::support::memory::Tables;
use crate::support::postgres::Database;

#[tokio::test]
async fn the_memory_source_conforms_and_a_split_transaction_does_not() {
    let name = TableName::new("app", "t0");
    let mut tables = Tables::new(MemorySource::new(), 1);
    check_source(&tables.source.clone(), &name, async |rows| _ = tables.write(vec![0; rows], 5)).await.unwrap();

    let mut tables = Tables::new(MemorySource::new(), 1);
    let source = tables.source.clone();
    let error =
        check_source(&source, &name, async |rows| (0..rows).for_each(|_| _ = tables.write([0], 5))).await.unwrap_err();
    assert!(error.cause().ends_with("under one position"), "{error}");
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn the_postgres_source_conforms() {
    let database = Database::create().await;
    database.execute("CREATE TABLE t (id serial PRIMARY KEY, at timestamptz DEFAULT now())").await;
    let source =
        tidemill::postgres::source(&SourceContext::new(database.uri().parse().unwrap(), "0123456789ab", true)).unwrap();
    let insert = async |rows| database.execute(&format!("INSERT INTO t SELECT FROM generate_series(1, {rows})")).await;
    check_source(&source, &TableName::new("public", "t"), insert).await.unwrap();
    assert_eq!(database.slots().await, [""; 0]);
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    NoFence,
    AcknowledgesFirst,
    IgnoresEmptyBatches,
    ClaimsTooMuch,
}

/// An exactly-once sink, but for its flaw.
#[derive(Clone)]
struct Ledger(Flaw, Arc<Mutex<Target>>);

#[derive(Default)]
struct Target {
    ids: Vec<i64>,
    epoch: Epoch,
    last: Option<Version>,
}

#[async_trait]
impl Sink for Ledger {
    async fn open(&self, lease: &Lease) -> Result<Vec<tidemill::Held>> {
        let mut target = self.1.lock();
        target.epoch = target.epoch.max(lease.epoch);
        let claim =
            |last| if self.0 == Flaw::ClaimsTooMuch { Version::end_of(tidemill::Position::at(9)) } else { last };
        Ok(target.last.map(|last| lease.span.held(claim(last))).unwrap_or_default())
    }

    async fn write(&self, batch: Batch) -> Result<()> {
        let mut target = self.1.lock();
        let fenced = batch.lease().epoch < target.epoch && self.0 != Flaw::NoFence;
        if fenced || self.0 == Flaw::IgnoresEmptyBatches && batch.changes().next().is_none() {
            return Ok(());
        }
        for change in batch.changes().filter(|_| self.0 != Flaw::AcknowledgesFirst) {
            target.ids.push(change.key_as()?);
            target.last = Some(change.version());
        }
        batch.ack();
        Ok(())
    }
}

#[test]
fn each_flaw_of_a_sink_is_named() {
    let cases = [
        (Flaw::None, None),
        (Flaw::NoFence, Some("a write under a lower epoch has no effect")),
        (Flaw::AcknowledgesFirst, Some("what is acknowledged is durable")),
        (Flaw::IgnoresEmptyBatches, Some("an empty one too")),
        (Flaw::ClaimsTooMuch, Some("open returns the last change")),
    ];
    for (flaw, rule) in cases {
        let (sink, target) = (|target| Ledger(flaw, target), Arc::<Mutex<Target>>::default());
        let sink = sink(target.clone());
        let factory = move |_: &SinkContext| Ok(sink.clone());
        let found =
            Simulation::run(0, async |_| check_sink(&factory, "ledger://", async || target.lock().ids.clone()).await)
                .err();
        let agrees =
            found.as_ref().map_or(rule.is_none(), |error| rule.is_some_and(|rule| error.cause().contains(rule)));
        assert!(agrees, "{flaw:?}: {found:?}");
    }
}
