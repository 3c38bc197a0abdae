//! A sink of the host's own, which appends changes to a file. It runs on the `memory` source, so it needs no server.
//!
//! ```sh
//! cargo run --example custom_sink -- /tmp/changes.log
//! ```

use std::io::Write;
use std::path::PathBuf;

use tidemill::{
    Batch, Changefeed, Column, Error, ErrorKind, MemorySource, Result, Runtime, Sink, SinkContext, Type, Value,
    async_trait,
};

struct FileSink {
    path: PathBuf,
}

#[async_trait]
impl Sink for FileSink {
    async fn write(&self, batch: Batch) -> Result<()> {
        let mut lines = String::new();
        for change in batch.changes() {
            let row: Option<serde_json::Value> = change.after_as()?;
            lines += &format!(
                "{} {} {} {}\n",
                change.version(),
                change.op().as_str(),
                change.table(),
                row.unwrap_or_default()
            );
        }
        // The node's thread serves other changefeeds too, so the disk is left to another.
        let path = self.path.clone();
        let append = move || {
            let mut file = std::fs::File::options().create(true).append(true).open(path)?;
            file.write_all(lines.as_bytes())?;
            file.sync_data()
        };
        tokio::task::spawn_blocking(append).await.unwrap_or_else(|panic| Err(panic.into())).map_err(|error| {
            // The kind decides what follows: `Unavailable` is retried, and the others fail the changefeed.
            let kind = if error.kind() == std::io::ErrorKind::StorageFull {
                ErrorKind::Unavailable
            } else {
                ErrorKind::Config
            };
            Error::new(
                kind,
                format!("cannot write {}: {error}", self.path.display()),
                "check the path and the free space",
            )
        })?;
        batch.ack();
        Ok(())
    }
}

#[tokio::main]
async fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let path = std::path::absolute(std::env::args().nth(1).ok_or("usage: custom_sink FILE")?)?;
    let shop = MemorySource::new();
    let orders =
        shop.create_table("shop", "orders", [Column::key("id", Type::Int64), Column::new("item", Type::Text)])?;

    let file_sink = |context: &SinkContext| Ok(FileSink { path: PathBuf::from("/").join(context.uri.path()) });
    let runtime = Runtime::builder().ephemeral().source("memory", shop.clone()).sink("file", file_sink).start().await?;
    runtime.create(Changefeed::new("log", "memory://").sink(format!("file://{}", path.display()))).await?;

    let order = |id, item| [Value::Int(id), Value::Text(item)];
    shop.transaction().insert(&orders, order(1, "rope")).insert(&orders, order(2, "sail")).commit()?;
    shop.transaction().delete(&orders, order(1, "rope")).commit()?;

    println!("delivered up to {}", runtime.caught_up("log").await?);
    Ok(runtime.shutdown().await?)
}
