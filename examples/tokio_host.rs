//! A Tokio service that keeps an index of orders current.
//!
//! ```sh
//! psql $URI -c 'CREATE TABLE orders (id bigint PRIMARY KEY, customer text NOT NULL, total numeric NOT NULL)'
//! cargo run --example tokio_host -- $URI ./cdc
//! ```

use std::collections::BTreeMap;

use serde::Deserialize;
use tidemill::{Changefeed, Op, Runtime};

#[derive(Deserialize)]
struct Order {
    id: i64,
    customer: String,
    total: String,
}

#[derive(Deserialize)]
struct OrderKey {
    id: i64,
}

#[tokio::main]
async fn main() -> tidemill::Result<()> {
    let [_, source_uri, data_dir] = &std::env::args().collect::<Vec<_>>()[..] else {
        eprintln!("usage: tokio_host SOURCE_URI DATA_DIR");
        std::process::exit(2);
    };
    let runtime = Runtime::builder().data_dir(data_dir).start().await?;
    let mut batches = runtime.subscribe(Changefeed::new("search", source_uri).tables(["public.orders"])).await?;

    // Signals are the host's business. After the shutdown, `next` gives none.
    let handle = runtime.clone();
    tokio::spawn(async move {
        let _ = tokio::signal::ctrl_c().await;
        handle.shutdown().await
    });
    println!("ready");

    // A real index would be as durable as the checkpoint before it calls `ack`.
    let mut index = BTreeMap::new();
    while let Some(batch) = batches.next().await? {
        for change in batch.changes() {
            match change.op() {
                Op::Read | Op::Insert | Op::Update => {
                    let order: Order = change.after_as()?;
                    index.insert(order.id, format!("{} owes {}", order.customer, order.total));
                }
                Op::Delete => drop(index.remove(&change.key_as::<OrderKey>()?.id)),
                Op::Truncate | Op::Reset => index.clear(),
                _ => {}
            }
        }
        batch.ack();
        println!("{index:?}");
    }
    runtime.shutdown().await
}
