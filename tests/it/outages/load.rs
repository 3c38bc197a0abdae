//! The source's tables and the writes to them. Each write to a key raises its `n` by one, so that a change which is
//! lost, repeated or out of order is plain to see.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::MissedTickBehavior;

use crate::support::kafka::Message;
use crate::support::postgres::Database;

pub const TABLES: [&str; 3] = ["t0", "t1", "t2"];
const KEYS: usize = 32;
const ROW_BYTES: usize = 2048;
const PERIOD: Duration = Duration::from_millis(10);

pub async fn create_tables(database: &Database) {
    for table in TABLES {
        database.execute(&format!("CREATE TABLE {table} (id bigint PRIMARY KEY, n bigint, filler text)")).await;
    }
}

fn write(table: &str, ids: Range<usize>) -> String {
    let Range { start, end } = ids;
    format!(
        "INSERT INTO {table} SELECT id, 1, repeat('x', {ROW_BYTES}) FROM generate_series({start}, {end} - 1) id
         ON CONFLICT (id) DO UPDATE SET n = {table}.n + 1;"
    )
}

/// Writes about this many bytes to a table at once, beside a [`Load`].
pub async fn burst(database: &Database, table: &str, bytes: usize) {
    database.execute(&write(table, KEYS..KEYS + bytes / ROW_BYTES)).await;
}

/// A hundred transactions a second, each with a row of every table.
pub struct Load {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Load {
    pub async fn start(database: &Database) -> Self {
        let (client, (stop, mut stopped)) = (database.connect().await, oneshot::channel());
        let task = tokio::spawn(async move {
            let mut ticks = tokio::time::interval(PERIOD);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            for id in (0..KEYS).cycle().take_while(|_| stopped.try_recv().is_err()) {
                ticks.tick().await;
                client.batch_execute(&TABLES.map(|table| write(table, id..id + 1)).concat()).await.unwrap();
            }
        });
        Self { stop, task }
    }

    pub async fn stop(self) {
        self.stop.send(()).ok();
        self.task.await.unwrap();
    }
}

/// The messages are every change of the table, once each, and in order for each key.
pub async fn assert_exactly_once(database: &Database, table: &str, messages: &[Message]) {
    let mut reached = BTreeMap::new();
    for Message { value, .. } in messages {
        let [id, n] = ["id", "n"].map(|column| value["after"][column].as_i64().unwrap());
        let before = reached.insert(id, n).unwrap_or(0);
        assert_eq!(n, before + 1, "in {table}, key {id} went from change {before} to change {n}");
    }
    let reached: Vec<_> = reached.iter().map(|(id, n)| format!("{id}: {n}")).collect();
    let written = database.column(&format!("SELECT id || ': ' || n FROM {table} ORDER BY id")).await;
    assert_eq!(reached, written, "the last changes of {table} are missing");
}
