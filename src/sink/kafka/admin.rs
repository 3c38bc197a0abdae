//! Requests about topics: their partitions and limits, creating them and deleting them. Every call blocks.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication, TopicResult};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};
use tokio::runtime::{Builder, Runtime};

use super::cluster::Cluster;
use super::faults;
use super::producer::Producer;
use super::reports::Reports;
use crate::error::{ErrorKind, Result};

const DEFAULT_PARTITIONS: i32 = 3;
/// Asks for the broker's `default.replication.factor`.
const BROKER_DEFAULT: i32 = -1;
/// A takeover reads the whole progress topic. Only closed segments are compacted, and the markers of transactions go
/// only after `delete.retention.ms`. The first setting is needed; the others keep it short.
const PROGRESS_SETTINGS: &[(&str, &str)] = &[
    ("cleanup.policy", "compact"),
    ("segment.bytes", "1048576"),
    ("min.cleanable.dirty.ratio", "0.1"),
    ("min.compaction.lag.ms", "0"),
    ("delete.retention.ms", "600000"),
];

pub(super) struct Admin {
    cluster: Arc<Cluster>,
    client: AdminClient<Reports>,
    /// Only waits for the client's futures.
    executor: Runtime,
}

/// A topic that exists.
pub(super) struct Found {
    pub partitions: i32,
    /// A broker that has it.
    leader: Option<i32>,
}

impl Admin {
    pub fn new(cluster: &Arc<Cluster>) -> Result<Self> {
        let client = cluster.settings.client_config().create_with_context(Reports::default());
        Ok(Self {
            cluster: cluster.clone(),
            client: client.map_err(faults::no_client)?,
            executor: Builder::new_current_thread().build().map_err(faults::no_resources)?,
        })
    }

    /// Fails as [`find_or_create`](Self::find_or_create) would, but changes nothing.
    pub fn check(&self, producer: &Producer, name: &str) -> Result<()> {
        self.find(producer, name, false)?.map_or_else(|| self.create(name, true), |_| Ok(()))
    }

    /// It asks through the producer, which is then connected to every leader and ready to write.
    pub fn find_or_create(&self, producer: &Producer, name: &str) -> Result<Found> {
        let mut is_created = false;
        let found = loop {
            match self.find(producer, name, is_created)? {
                Some(found) => break found,
                None => self.create(name, false)?,
            }
            is_created = true;
        };
        // A new partition is listed before its leader serves it. If the leader then refused a producer's first request
        // and took its second, it would have no earlier sequence number to notice the gap by.
        for partition in 0..found.partitions {
            producer.ask(&format!("reach partition {partition} of topic {name}"), |client, timeout| {
                client.fetch_watermarks(name, partition, timeout).map_err(|error| faults::code(&error))
            })?;
        }
        Ok(found)
    }

    /// A topic that `is_created` is waited for.
    pub fn find(&self, producer: &Producer, name: &str, is_created: bool) -> Result<Option<Found>> {
        let found = producer.ask(&format!("look up topic {name}"), |client, timeout| {
            let metadata = client.fetch_metadata(Some(name), timeout).map_err(|error| faults::code(&error))?;
            let topic = metadata.topics().first().ok_or(Code::LeaderNotAvailable)?;
            match topic.error().map(Code::from) {
                Some(Code::UnknownTopicOrPartition) if !is_created => Ok(None),
                Some(code) => Err(code),
                None if topic.partitions().is_empty() => Err(Code::LeaderNotAvailable),
                None => Ok(Some(Found {
                    partitions: i32::try_from(topic.partitions().len()).unwrap_or(i32::MAX),
                    leader: topic.partitions().iter().map(|partition| partition.leader()).find(|&id| id >= 0),
                })),
            }
        })?;
        let wanted = self.cluster.settings.partitions.filter(|_| !self.is_progress(name));
        match (&found, wanted) {
            (Some(found), Some(wanted)) if wanted > found.partitions => {
                Err(faults::too_few_partitions(name, found.partitions, wanted))
            }
            _ => Ok(found),
        }
    }

    /// Its `max.message.bytes`, and whether it is compacted. Reading those takes a permission of its own, and without it
    /// there is no limit and no compaction.
    pub fn settings(&self, name: &str, found: &Found) -> Result<(Option<usize>, bool)> {
        let resource = ResourceSpecifier::Topic(name);
        let configs = self.cluster.insist(self.client.inner(), |timeout| {
            let options = options(timeout).broker_id(found.leader);
            let request = self.client.describe_configs([&resource], &options);
            self.executor.block_on(request).map_err(|error| faults::code(&error))
        });
        match configs {
            Ok(mut configs) => {
                let config = configs.pop().and_then(Result::ok);
                let get = |name| config.as_ref()?.get(name)?.value.as_deref();
                let is_compacted = get("cleanup.policy").is_some_and(|policy| policy.contains("compact"));
                Ok((get("max.message.bytes").and_then(|bytes| bytes.parse().ok()), is_compacted))
            }
            Err(code) if faults::is_final(code) => Ok((None, false)),
            Err(code) => Err(self.cluster.failed(&format!("describe topic {name}"), code)),
        }
    }

    pub fn delete(&self, name: &str) -> Result<()> {
        let deleted = self.cluster.insist(self.client.inner(), |timeout| {
            self.outcome(self.client.delete_topics(&[name], &options(timeout)), Code::UnknownTopicOrPartition)
        });
        deleted.map_err(|code| self.cluster.failed(&format!("delete topic {name}"), code))
    }

    fn is_progress(&self, name: &str) -> bool {
        name == self.cluster.settings.progress_topic()
    }

    fn create(&self, name: &str, is_trial: bool) -> Result<()> {
        let settings = &self.cluster.settings;
        let create = |partitions, config: &[(&str, &str)]| {
            let replication = TopicReplication::Fixed(settings.replication_factor.unwrap_or(BROKER_DEFAULT));
            let topic = NewTopic { config: config.to_vec(), ..NewTopic::new(name, partitions, replication) };
            let created = self.cluster.insist(self.client.inner(), |timeout| {
                let request = self.client.create_topics([&topic], &options(timeout).validate_only(is_trial));
                // Another node may have been faster.
                self.outcome(request, Code::TopicAlreadyExists)
            });
            created.map_err(|code| self.cluster.failed(&format!("create topic {name}"), code))
        };
        if self.is_progress(name) {
            // Hosted clusters often have rules against small segments.
            return create(1, PROGRESS_SETTINGS).or_else(|error| match error.kind() {
                ErrorKind::Prerequisite => create(1, &PROGRESS_SETTINGS[..1]),
                _ => Err(error),
            });
        }
        if !settings.creates_topics {
            return Err(faults::missing_topic(name));
        }
        create(settings.partitions.unwrap_or(DEFAULT_PARTITIONS), &[])
    }

    /// Waits for a request about one topic. `needless` says that there was nothing to do.
    fn outcome(
        &self,
        request: impl Future<Output = KafkaResult<Vec<TopicResult>>>,
        needless: Code,
    ) -> Result<(), Code> {
        match self.executor.block_on(request).map_err(|error| faults::code(&error))?.pop() {
            Some(Err((_, code))) if code != needless => Err(code),
            _ => Ok(()),
        }
    }
}

/// These requests may have to connect first and wait for the controller, so they get more time than others.
fn options(timeout: Duration) -> AdminOptions {
    AdminOptions::new().request_timeout(Some(timeout + Duration::from_secs(1)))
}
