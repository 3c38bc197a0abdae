//! The topics of one run on the real broker: made before it, and counted and removed after it.

use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::{ClientConfig, Message};

use crate::Result;
use crate::server::Server;
use crate::topic::{self, PARTITIONS};

const PATIENCE: Duration = Duration::from_secs(120);

/// The `host:port` of the broker that `with-server --kafka` started.
pub fn address() -> Result<String> {
    Ok(std::env::var("TIDEMILL_TEST_KAFKA").map_err(|_| "with-server did not set TIDEMILL_TEST_KAFKA")?)
}

/// One for each table, named as Debezium names them.
pub struct Topics {
    pub brokers: String,
    names: Vec<String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Count {
    pub rows: u64,
    pub tombstones: u64,
}

impl Topics {
    pub fn create(server: &Server, prefix: &str) -> Result<Self> {
        let tables = server.tables()?;
        let names = tables.iter().map(|table| format!("{prefix}.public.{table}")).collect();
        let topics = Self { brokers: address()?, names };
        // Without a delay, a run's files are gone before the next run needs the page cache.
        let new = |name| NewTopic::new(name, PARTITIONS, TopicReplication::Fixed(1)).set("file.delete.delay.ms", "0");
        let new: Vec<_> = topics.names.iter().map(String::as_str).map(new).collect();
        finish(topics.admin()?.create_topics(&new, &AdminOptions::new()))?;
        Ok(topics)
    }

    /// All that a `read_committed` consumer finds.
    pub fn count(&self) -> Result<Count> {
        let settings = [("enable.partition.eof", "true"), ("fetch.queue.backoff.ms", "10")];
        let consumer = topic::reader(&self.brokers, &self.names, &settings)?;
        let (mut count, mut unfinished) = (Count::default(), consumer.assignment()?.count());
        while unfinished > 0 {
            match consumer.poll(PATIENCE).ok_or("the broker stopped answering")? {
                Ok(message) if message.payload().is_some() => count.rows += 1,
                Ok(_) => count.tombstones += 1,
                Err(KafkaError::PartitionEOF(_)) => unfinished -= 1,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(count)
    }

    pub fn remove(&self) -> Result {
        let names: Vec<_> = self.names.iter().map(String::as_str).collect();
        finish(self.admin()?.delete_topics(&names, &AdminOptions::new()))
    }

    fn admin(&self) -> Result<AdminClient<DefaultClientContext>> {
        Ok(ClientConfig::new().set("bootstrap.servers", &self.brokers).create()?)
    }
}

fn finish(request: impl Future<Output = rdkafka::error::KafkaResult<Vec<rdkafka::admin::TopicResult>>>) -> Result {
    for outcome in tokio::runtime::Builder::new_current_thread().build()?.block_on(request)? {
        outcome.map_err(|(topic, code)| format!("topic {topic}: {code}"))?;
    }
    Ok(())
}
