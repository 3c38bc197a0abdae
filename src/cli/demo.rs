//! `tidemill demo`: a bank on the `memory` source, copied by two changefeeds while one's sink fails for a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;
use serde::Deserialize;
use tidemill::{
    Batch, Batches, Changefeed, Column, Error, ErrorKind, MemorySource, Ordering, Result, Runtime, Sink, SinkContext,
    State, Table, Type, Value, async_trait,
};

use super::show;

const BRANCHES: [&str; 4] = ["north", "east", "south", "west"];
const ACCOUNTS_PER_BRANCH: i64 = 250;
const OPENING_BALANCE: i64 = 1_000;
const TRANSFERS_PER_ACT: usize = 50_000;

/// Balances by account.
type Books = BTreeMap<i64, i64>;

#[derive(Deserialize)]
struct Account {
    id: i64,
    balance: i64,
}

struct Bank {
    source: MemorySource,
    branches: Vec<Arc<Table>>,
    books: Books,
    random: fastrand::Rng,
}

impl Bank {
    fn new() -> Result<Self> {
        let source = MemorySource::new();
        let columns = || [Column::key("id", Type::Int64), Column::new("balance", Type::Int64)];
        let branches =
            BRANCHES.iter().map(|name| source.create_table("bank", name, columns())).collect::<Result<_>>()?;
        Ok(Self { source, branches, books: Books::new(), random: fastrand::Rng::new() })
    }

    fn accounts() -> std::ops::Range<i64> {
        0..ACCOUNTS_PER_BRANCH * BRANCHES.len() as i64
    }

    /// Adds each amount to its account, all in one transaction.
    fn post(&mut self, amounts: impl IntoIterator<Item = (i64, i64)>) -> Result<()> {
        let mut transaction = self.source.transaction();
        for (id, amount) in amounts {
            let (table, row) =
                (&self.branches[(id / ACCOUNTS_PER_BRANCH) as usize], |balance| [id, balance].map(Value::Int));
            let old = self.books.get(&id).copied();
            let new = old.unwrap_or(0) + amount;
            self.books.insert(id, new);
            transaction = match old {
                Some(old) => transaction.update(table, row(old), row(new)),
                None => transaction.insert(table, row(new)),
            };
        }
        transaction.commit().map(drop)
    }

    fn transfer_many(&mut self) -> Result<()> {
        (0..TRANSFERS_PER_ACT).try_for_each(|_| {
            let (from, to, amount) =
                (self.random.i64(Self::accounts()), self.random.i64(Self::accounts()), self.random.i64(1..100));
            self.post([(from, -amount), (to, amount)])
        })
    }
}

/// A sink that keeps a copy of the books, and can be switched off.
#[derive(Clone, Default)]
struct Replica {
    books: Arc<Mutex<Books>>,
    down: Arc<AtomicBool>,
}

#[async_trait]
impl Sink for Replica {
    async fn write(&self, batch: Batch) -> Result<()> {
        if self.down.load(Relaxed) {
            return Err(Error::new(ErrorKind::Unavailable, "the demo has switched the replica off", "wait"));
        }
        apply(&batch, &mut self.books.lock())?;
        batch.ack();
        Ok(())
    }
}

fn apply(batch: &Batch, books: &mut Books) -> Result<()> {
    for change in batch.changes() {
        let account: Account = change.after_as()?;
        books.insert(account.id, account.balance);
    }
    Ok(())
}

/// The host's own consumer. Transactions arrive whole and in order, so the money always adds up between them.
async fn audit(mut batches: Batches) -> Result<Books> {
    let mut books = Books::new();
    while let Some(batch) = batches.next().await? {
        apply(&batch, &mut books)?;
        check(
            !batch.ends_transaction() || books.values().sum::<i64>() == Bank::accounts().end * OPENING_BALANCE,
            "the total is off",
        )?;
        batch.ack();
    }
    Ok(books)
}

fn check(holds: bool, otherwise: &str) -> Result<()> {
    holds
        .then_some(())
        .ok_or_else(|| Error::new(ErrorKind::Data, format!("the demo failed: {otherwise}"), "report this"))
}

fn report(runtime: &Runtime, act: &str) {
    show(format_args!("\n{act}"));
    for status in runtime.changefeeds() {
        let (state, cause) =
            (format!("{:?}", status.state).to_lowercase(), status.error.as_ref().map_or("", Error::cause));
        let line = format!(
            "  {:<8} {state:<8} {:>7} changes  checkpoint {:<8} {cause}",
            status.id,
            status.changes_delivered,
            status.checkpoint.to_string()
        );
        show(line.trim_end());
    }
}

pub async fn run() -> Result<()> {
    let (began, mut bank, replica) = (Instant::now(), Bank::new()?, Replica::default());
    let sink = replica.clone();
    let builder = Runtime::builder().ephemeral().nodes(3).source("memory", bank.source.clone());
    let runtime = builder.sink("replica", move |_: &SinkContext| Ok(sink.clone())).start().await?;
    let auditor = tokio::spawn(audit(runtime.subscribe(Changefeed::new("auditor", "memory://")).await?));
    runtime.create(Changefeed::new("replica", "memory://").sink("replica://").ordering(Ordering::Table)).await?;
    show(format_args!(
        "A bank with {} accounts in {} tables, and two changefeeds on 3 nodes.",
        Bank::accounts().end,
        BRANCHES.len()
    ));

    bank.post(Bank::accounts().map(|id| (id, OPENING_BALANCE)))?;
    bank.transfer_many()?;
    tokio::try_join!(runtime.caught_up("auditor"), runtime.caught_up("replica"))?;
    report(&runtime, &format!("After {TRANSFERS_PER_ACT} transfers:"));

    replica.down.store(true, Relaxed);
    bank.transfer_many()?;
    runtime.caught_up("auditor").await?;
    report(&runtime, "The replica's sink goes down. Its changes wait in the stores, and the auditor carries on:");

    replica.down.store(false, Relaxed);
    bank.transfer_many()?;
    tokio::try_join!(runtime.caught_up("auditor"), runtime.caught_up("replica"))?;
    report(&runtime, "The sink is back:");

    let healthy = runtime.changefeeds().iter().all(|status| status.state == State::Normal);
    runtime.shutdown().await?;
    check(healthy, "a changefeed did not recover")?;
    check(auditor.await.ok().transpose()?.as_ref() == Some(&bank.books), "the auditor's books differ")?;
    check(*replica.books.lock() == bank.books, "the replica's books differ")?;
    show(format_args!(
        "\nVerified in {:.1?}: both copies equal the source, and no transaction was seen in part.",
        began.elapsed()
    ));
    Ok(())
}
