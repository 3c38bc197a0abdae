//! A host program that embeds Tidemill at its default settings, as a user's service would.

use std::hint::black_box;
use std::path::PathBuf;
use std::time::SystemTime;

use clap::{Parser, ValueEnum};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tidemill::{Change, Changefeed, Op, Runtime, Snapshot};

use crate::Result;

/// The first argument, when the benchmark runs itself as this program.
pub const ROLE: &str = "--as-host";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Task {
    /// Only makes the changefeed.
    Subscribe,
    /// Reads W1 into structs.
    Bulk,
    /// Reads W2 into structs.
    Oltp,
    /// Notes how long after its commit each row arrives.
    Latency,
}

#[derive(Parser)]
pub struct Job {
    task: Task,
    rows: usize,
    source_uri: String,
    data_dir: PathBuf,
}

#[derive(Deserialize)]
#[expect(dead_code, reason = "filling the fields is the work that is timed")]
struct BulkRow {
    id: i64,
    qty: i32,
    amount: String,
    created: String,
    name: String,
    payload: String,
}

#[derive(Deserialize)]
#[expect(dead_code, reason = "filling the fields is the work that is timed")]
struct OltpRow {
    id: i32,
    k: i32,
    c: String,
    pad: String,
}

#[derive(Deserialize)]
#[expect(dead_code, reason = "filling the fields is the work that is timed")]
struct Key {
    id: i64,
}

#[tokio::main]
pub async fn run(job: Job) -> Result {
    let runtime = Runtime::builder().data_dir(job.data_dir).start().await?;
    let feed = Changefeed::new("bench", job.source_uri).tables(["public.*"]).snapshot(Snapshot::Never);
    let mut batches = runtime.subscribe(feed).await?;
    let mut delivered = 0;
    let mut delays = Vec::new();
    while delivered < job.rows {
        let batch = batches.next().await?.ok_or("the changefeed ended early")?;
        let arrived = SystemTime::now();
        for change in batch.changes() {
            match job.task {
                Task::Subscribe => {}
                Task::Bulk => read::<BulkRow>(&change)?,
                Task::Oltp => read::<OltpRow>(&change)?,
                Task::Latency => {
                    if delays.is_empty() {
                        println!("ready");
                    }
                    delays.push(arrived.duration_since(change.commit_time())?);
                }
            }
            delivered += 1;
        }
        batch.ack();
    }
    runtime.shutdown().await?;
    for delay in delays {
        println!("{}", delay.as_micros());
    }
    eprintln!("{delivered} changes delivered");
    Ok(())
}

fn read<Row: DeserializeOwned>(change: &Change) -> tidemill::Result<()> {
    if change.op() == Op::Delete {
        black_box(change.key_as::<Key>()?);
    } else {
        black_box(change.after_as::<Row>()?);
    }
    Ok(())
}
