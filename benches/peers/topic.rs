//! A Kafka consumer that notes when each change arrives.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde::Deserialize;

use crate::Result;

/// As the sink creates it.
pub const PARTITIONS: i32 = 3;
/// Once the writer is done, this long without a message is the end.
const QUIET: Duration = Duration::from_secs(2);

pub struct Arrival {
    pub id: i64,
    pub committed: SystemTime,
    pub at: SystemTime,
}

#[derive(Deserialize)]
struct Change<'a> {
    key: Key,
    commit_time: &'a str,
}

#[derive(Deserialize)]
struct Key {
    id: i64,
}

/// A `read_committed` consumer at the start of every partition of the topics.
pub fn reader(brokers: &str, topics: &[impl AsRef<str>], settings: &[(&str, &str)]) -> Result<BaseConsumer> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", brokers).set("group.id", "bench").set("enable.auto.commit", "false");
    config.extend(settings.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())));
    let (consumer, mut partitions): (BaseConsumer, _) = (config.create()?, TopicPartitionList::new());
    // A node creates a topic as it connects.
    for topic in topics {
        while consumer.fetch_metadata(Some(topic.as_ref()), QUIET)?.topics().iter().any(|it| it.error().is_some()) {
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    for (topic, partition) in topics.iter().flat_map(|topic| (0..PARTITIONS).map(move |number| (topic, number))) {
        partitions.add_partition_offset(topic.as_ref(), partition, Offset::Beginning)?;
    }
    consumer.assign(&partitions)?;
    Ok(consumer)
}

pub struct Listener {
    done: Arc<AtomicBool>,
    thread: JoinHandle<std::result::Result<Vec<Arrival>, Box<dyn std::error::Error + Send + Sync>>>,
}

impl Listener {
    pub fn start(brokers: &str, topic: &str) -> Result<Self> {
        let consumer = reader(brokers, &[topic], &[])?;
        let done = Arc::<AtomicBool>::default();
        let seen = done.clone();
        let listen = move || {
            let mut arrivals = Vec::new();
            loop {
                let last_round = seen.load(Ordering::Relaxed);
                let message = match consumer.poll(QUIET) {
                    Some(message) => message?,
                    None if last_round => return Ok(arrivals),
                    None => continue,
                };
                let (at, change) =
                    (SystemTime::now(), serde_json::from_slice::<Change>(message.payload().unwrap_or_default())?);
                arrivals.push(Arrival {
                    id: change.key.id,
                    committed: change.commit_time.parse::<jiff::Timestamp>()?.into(),
                    at,
                });
            }
        };
        Ok(Self { done, thread: std::thread::spawn(listen) })
    }

    /// All that arrived, in the order of arrival.
    pub fn finish(self) -> Result<Vec<Arrival>> {
        self.done.store(true, Ordering::Relaxed);
        Ok(self.thread.join().map_err(|_| "the consumer panicked")?.map_err(|error| error.to_string())?)
    }
}
