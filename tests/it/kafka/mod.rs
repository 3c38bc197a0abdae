//! The `kafka://` sink behind the runtime: on a real broker, and on librdkafka's mock where a broker must fail.

mod delivery;
mod oversized;
mod routing;
mod security;

use std::sync::Arc;

use tidemill::{Changefeed, Column, Error, MemorySource, Position, Result, Runtime, Snapshot, Table, Type, Value};
use tokio::time::timeout;

use crate::support::PATIENCE;
use crate::support::kafka::Message;

/// Two tables `(id, note)` with the same keys, and a runtime on them.
struct Shop {
    source: MemorySource,
    orders: Arc<Table>,
    items: Arc<Table>,
    runtime: Runtime,
}

fn row(id: i64, note: &str) -> [Value<'_>; 2] {
    [Value::Int(id), Value::Text(note)]
}

impl Shop {
    async fn open(sink: String) -> Result<Self> {
        Self::open_with(sink, "").await
    }

    async fn open_with(sink: String, settings: &str) -> Result<Self> {
        let source = MemorySource::new();
        let columns = [Column::key("id", Type::Int64), Column::new("note", Type::Text)];
        let [orders, items] =
            ["orders", "items"].map(|name| source.create_table("shop", name, columns.clone()).unwrap());
        let runtime = Runtime::builder().source("memory", source.clone()).ephemeral().start().await?;
        let shop = Self { source, orders, items, runtime };
        shop.create(sink, settings).await.map(|()| shop)
    }

    /// Creates the changefeed, or resumes it with this sink.
    async fn create(&self, sink: String, settings: &str) -> Result<()> {
        let feed = Changefeed::new("feed", "memory://").sink(sink).settings(settings);
        self.runtime.create(feed.snapshot(Snapshot::Never)).await
    }

    fn insert(&self, table: &Arc<Table>, ids: impl IntoIterator<Item = i64>, note: &str) -> Position {
        ids.into_iter().fold(self.source.transaction(), |all, id| all.insert(table, row(id, note))).commit().unwrap()
    }

    async fn caught_up(&self) -> Result<Position> {
        timeout(PATIENCE, self.runtime.caught_up("feed")).await.expect("the changefeed is stuck")
    }

    async fn failure(&self) -> Error {
        timeout(PATIENCE, self.runtime.ended("feed")).await.expect("the changefeed did not fail").unwrap_err()
    }
}

fn ids(messages: &[Message]) -> Vec<i64> {
    messages.iter().map(|message| message.key["id"].as_i64().unwrap()).collect()
}

#[track_caller]
fn assert_says(error: &Error, kind: tidemill::ErrorKind, words: &[&str]) {
    assert!(error.kind() == kind && words.iter().all(|words| error.to_string().contains(words)), "{error:?}");
}
