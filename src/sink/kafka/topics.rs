//! Looks topics up, and creates those that are missing. Every call blocks, up to the look-up timeout.

use std::time::{Duration, Instant};

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::runtime::{Builder, Runtime};

use super::faults;
use super::producer::Reports;
use super::settings::Settings;
use crate::error::Result;

const DEFAULT_PARTITIONS: i32 = 3;
/// Asks for the broker's `default.replication.factor`.
const BROKER_DEFAULT: i32 = -1;
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// A topic as it was when it was looked up.
#[derive(Clone, Copy)]
pub(super) struct Topic {
    pub partitions: i32,
    /// How many of them keys are spread over.
    pub key_partitions: i32,
    /// Its `max.message.bytes`, if the brokers tell it.
    pub max_bytes: Option<usize>,
}

pub(super) struct Admin {
    client: AdminClient<Reports>,
    /// Only waits for the client's futures.
    executor: Runtime,
}

impl Admin {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self {
            client: settings.client_config().create_with_context(Reports::default()).map_err(faults::no_client)?,
            executor: Builder::new_current_thread().build().map_err(faults::no_client)?,
        })
    }

    pub fn find_or_create(&self, settings: &Settings, name: &str) -> Result<Topic> {
        let deadline = Instant::now() + settings.lookup_timeout;
        let failed = |verb, code| faults::failed(&settings.brokers, &format!("{verb} topic {name}"), code);
        let mut is_created = false;
        let leaders = loop {
            match self.leaders(name, deadline) {
                Ok(leaders) => break leaders,
                Err(Code::UnknownTopicOrPartition) if !is_created => {
                    let partitions = settings.partitions.unwrap_or(DEFAULT_PARTITIONS);
                    self.create(name, partitions, deadline).map_err(|code| failed("create", code))?;
                    is_created = true;
                }
                Err(Code::UnknownTopicOrPartition | Code::LeaderNotAvailable) if Instant::now() < deadline => {
                    std::thread::sleep(RETRY_PAUSE);
                }
                Err(code) => return Err(failed("look up", code)),
            }
        };
        let partitions = i32::try_from(leaders.len()).unwrap_or(i32::MAX);
        let key_partitions = settings.partitions.unwrap_or(partitions);
        if key_partitions > partitions {
            return Err(faults::too_few_partitions(name, partitions, key_partitions));
        }
        let max_bytes = self.max_bytes(name, leaders.into_iter().find(|&leader| leader >= 0), deadline);
        self.await_leaders(name, partitions, deadline);
        Ok(Topic { partitions, key_partitions, max_bytes })
    }

    /// The leader of each partition.
    fn leaders(&self, name: &str, deadline: Instant) -> Result<Vec<i32>, Code> {
        let metadata = self.client.inner().fetch_metadata(Some(name), left(deadline));
        let metadata = metadata.map_err(|error| faults::code(&error))?;
        let topic = metadata.topics().first().ok_or(Code::UnknownTopicOrPartition)?;
        match topic.error() {
            Some(error) => Err(error.into()),
            None if topic.partitions().is_empty() => Err(Code::LeaderNotAvailable),
            None => Ok(topic.partitions().iter().map(|partition| partition.leader()).collect()),
        }
    }

    fn create(&self, name: &str, partitions: i32, deadline: Instant) -> Result<(), Code> {
        let topic = NewTopic::new(name, partitions, TopicReplication::Fixed(BROKER_DEFAULT));
        let options = AdminOptions::new().request_timeout(Some(left(deadline)));
        let results = self.executor.block_on(self.client.create_topics([&topic], &options));
        match results.map_err(|error| faults::code(&error))?.pop() {
            Some(Ok(_)) => tracing::info!(topic = name, partitions, "created a Kafka topic"),
            // Another node was faster.
            Some(Err((_, Code::TopicAlreadyExists))) | None => {}
            Some(Err((_, code))) => return Err(code),
        }
        Ok(())
    }

    /// Reading it takes a permission of its own. Without it the broker is left to refuse what is too large.
    fn max_bytes(&self, name: &str, broker: Option<i32>, deadline: Instant) -> Option<usize> {
        let options = AdminOptions::new().request_timeout(Some(left(deadline))).broker_id(broker);
        let configs = self.executor.block_on(self.client.describe_configs([&ResourceSpecifier::Topic(name)], &options));
        configs.ok()?.pop()?.ok()?.get("max.message.bytes")?.value.as_ref()?.parse().ok()
    }

    /// A new partition is listed before its leader serves it. If the leader then refused a producer's first request
    /// and took its second, it would have no earlier sequence number to notice the gap by.
    fn await_leaders(&self, name: &str, partitions: i32, deadline: Instant) {
        for partition in 0..partitions {
            let is_served = || self.client.inner().fetch_watermarks(name, partition, left(deadline)).is_ok();
            while Instant::now() < deadline && !is_served() {
                std::thread::sleep(RETRY_PAUSE);
            }
        }
    }
}

fn left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(RETRY_PAUSE)
}
