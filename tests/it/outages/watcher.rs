//! A `read_committed` consumer that notes when each change comes within its sight.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use super::load::TABLES;
use crate::support::eventually;
use crate::support::kafka::{Message, Topic};

/// How long after `earlier` it is at `later`; zero if it is before.
pub fn between(earlier: SystemTime, later: SystemTime) -> Duration {
    later.duration_since(earlier).unwrap_or_default()
}

#[derive(Clone, Copy)]
struct Arrival {
    table: &'static str,
    committed: SystemTime,
    seen: SystemTime,
}

/// It stops when it is dropped.
pub struct Watcher(Arc<Mutex<Vec<Arrival>>>);

impl Watcher {
    pub fn start(topics: &[Topic], partitions: i32) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &topics[0].brokers).set("isolation.level", "read_committed");
        config.set("group.id", "unused").set("enable.auto.commit", "false");
        // Its own delays would count against the sink.
        for delay in ["reconnect.backoff", "reconnect.backoff.max", "retry.backoff", "retry.backoff.max"] {
            config.set(format!("{delay}.ms"), "50");
        }
        for delay in ["fetch.wait.max", "fetch.error.backoff", "fetch.queue.backoff"] {
            config.set(format!("{delay}.ms"), "50");
        }
        let (consumer, mut assignment) = (config.create::<BaseConsumer>().unwrap(), TopicPartitionList::new());
        for topic in topics {
            assignment.add_partition_range(&topic.name, 0, partitions - 1);
        }
        assignment.set_all_offsets(Offset::Offset(0)).unwrap();
        consumer.assign(&assignment).unwrap();

        let watcher = Self(Arc::default());
        let arrivals = Arc::downgrade(&watcher.0);
        std::thread::spawn(move || {
            while let Some(arrivals) = arrivals.upgrade() {
                let Some(Ok(message)) = consumer.poll(Duration::from_millis(100)) else { continue };
                let (seen, change) = (SystemTime::now(), Message::from(&message).value);
                let Some(table) = TABLES.into_iter().find(|table| change["table"] == *table) else { continue };
                let committed: jiff::Timestamp = change["commit_time"].as_str().unwrap().parse().unwrap();
                arrivals.lock().push(Arrival { table, committed: committed.into(), seen });
            }
        });
        watcher
    }

    /// Waits until each of these tables has shown a change that was committed after `since`. Gives when the last did.
    pub async fn delivers(&self, tables: &[&str], since: SystemTime) -> SystemTime {
        let mut last = since;
        for table in tables {
            let is_new = |arrival: &&Arrival| arrival.table == *table && arrival.committed > since;
            let first = async || self.0.lock().iter().find(is_new).map(|arrival| arrival.seen);
            last = last.max(eventually(&format!("{table} delivers"), first).await);
        }
        last
    }

    /// Waits until every table has shown a change that is committed after this call.
    pub async fn all_advance(&self) -> SystemTime {
        self.delivers(&TABLES, SystemTime::now()).await
    }

    /// From commit to sight, for the changes of these tables that were committed from `since` until this call.
    pub async fn lag(&self, tables: &[&str], since: SystemTime) -> Lag {
        let until = SystemTime::now();
        self.delivers(tables, until).await;
        let counts = |it: &&Arrival| tables.contains(&it.table) && (since..until).contains(&it.committed);
        let mut lags: Vec<_> = self.0.lock().iter().filter(counts).map(|it| between(it.committed, it.seen)).collect();
        lags.sort();
        let percentile = |percent: usize| lags[(lags.len() - 1) * percent / 100];
        Lag { median: percentile(50), p99: percentile(99), longest: percentile(100) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Lag {
    pub median: Duration,
    pub p99: Duration,
    pub longest: Duration,
}
