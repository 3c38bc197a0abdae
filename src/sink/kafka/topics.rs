//! The topics that one sink writes to. Each is looked up once, and its keys stay spread as they first were.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::admin::{Admin, Found};
use super::cluster::{self, Cluster, LINGER};
use super::producer::Producer;
use super::progress::{Fact, Isolation, Reader};
use crate::config::Oversized;
use crate::error::Result;

/// Kafka's default `max.message.bytes`.
const USUAL_MAX_BYTES: usize = 1_048_588;

#[derive(Clone, Copy)]
pub(super) struct Topic {
    pub partitions: i32,
    /// How many of them rows are spread over.
    pub key_partitions: i32,
    /// The most that a message may take with its framing. None leaves it to the broker to refuse one.
    pub max_bytes: Option<usize>,
    /// It takes no message without a key.
    pub is_compacted: bool,
}

pub(super) struct Topics {
    cluster: Arc<Cluster>,
    pub known: BTreeMap<String, Topic>,
    /// Those that will be needed, last first.
    expected: Vec<String>,
    /// Spreads that the progress topic must learn before any row follows them.
    pub unpinned: Vec<Fact>,
    /// The lowest limit of any known topic.
    pub request_bytes: usize,
    clients: Option<Clients>,
}

/// Kept only while look-ups follow one another.
struct Clients {
    admin: Admin,
    pins: Option<Reader>,
    used: Instant,
}

impl Topics {
    pub fn connect(cluster: &Arc<Cluster>, producer: &Producer) -> Result<Self> {
        let mut expected: Vec<_> = cluster.settings.topics().collect();
        expected.reverse();
        let (known, unpinned, request_bytes) = (BTreeMap::new(), Vec::new(), Producer::REQUEST_BYTES);
        let mut topics = Self { cluster: cluster.clone(), known, expected, unpinned, request_bytes, clients: None };
        if cluster.settings.is_exactly_once {
            topics.clients()?.admin.find_or_create(producer, &cluster.settings.progress_topic())?;
        }
        Ok(topics)
    }

    /// Looks up at least one of the topics that will be needed, and more until the deadline.
    pub fn anticipate(&mut self, producer: &Producer, deadline: Instant) -> Result<()> {
        while let Some(name) = self.expected.pop() {
            self.get(producer, &name)?;
            if Instant::now() >= deadline {
                break;
            }
        }
        Ok(())
    }

    pub fn get(&mut self, producer: &Producer, name: &str) -> Result<Topic> {
        if let Some(topic) = self.known.get(name) {
            return Ok(*topic);
        }
        let found = self.clients()?.admin.find_or_create(producer, name)?;
        let (max_bytes, is_compacted) = self.settings(name, &found)?;
        let topic = Topic {
            partitions: found.partitions,
            key_partitions: self.pin(name, found.partitions)?,
            max_bytes,
            is_compacted,
        };
        self.known.insert(name.to_owned(), topic);
        Ok(topic)
    }

    /// Reads the limit of a known topic again. Gives whether it has changed.
    pub fn renew_limit(&mut self, producer: &Producer, name: &str) -> Result<bool> {
        let Some(found) = self.clients()?.admin.find(producer, name, false)? else { return Ok(false) };
        let (max_bytes, _) = self.settings(name, &found)?;
        Ok(self
            .known
            .get_mut(name)
            .is_some_and(|topic| std::mem::replace(&mut topic.max_bytes, max_bytes) != max_bytes))
    }

    /// Lets go of clients that are no longer in use. They are slow to end, so they do that elsewhere.
    pub fn tidy(&mut self) {
        if let Some(clients) = self.clients.take_if(|clients| clients.used.elapsed() >= LINGER) {
            let _ = cluster::spawn("tidemill-kafka-end", move || drop(clients));
        }
    }

    fn settings(&mut self, name: &str, found: &Found) -> Result<(Option<usize>, bool)> {
        let (told, is_compacted) = self.clients()?.admin.settings(name, found)?;
        let settings = &self.cluster.settings;
        // A row that the broker refuses is past replacing with a smaller message.
        let assumed = (settings.context.options.oversized != Oversized::Fail).then_some(USUAL_MAX_BYTES);
        let limit = told.into_iter().chain(settings.max_message_bytes).min().or(assumed);
        self.request_bytes = self.request_bytes.min(limit.unwrap_or(usize::MAX));
        Ok((limit, is_compacted))
    }

    /// How many partitions rows are spread over: as many as the user says, else as many as they were before.
    fn pin(&mut self, name: &str, partitions: i32) -> Result<i32> {
        let cluster = self.cluster.clone();
        let asked = cluster.settings.partitions;
        if !cluster.settings.is_exactly_once {
            return Ok(asked.unwrap_or(partitions));
        }
        // A committed read could wait for a dead writer, whom nobody fences before a span is opened.
        let pins = &mut self.clients()?.pins;
        let reader = pins.take().map_or_else(|| Reader::new(&cluster, Isolation::Uncommitted), Ok)?;
        let reader = pins.insert(reader);
        let pinned = reader.read_to(reader.bounds()?)?.spreads.get(name).copied();
        let count = asked.or(pinned.filter(|count| (1..=partitions).contains(count))).unwrap_or(partitions);
        if pinned != Some(count) {
            self.unpinned.push(Fact::Spread { topic: name.to_owned(), partitions: count });
        }
        Ok(count)
    }

    fn clients(&mut self) -> Result<&mut Clients> {
        let (admin, pins) = match self.clients.take() {
            Some(clients) => (clients.admin, clients.pins),
            None => (Admin::new(&self.cluster)?, None),
        };
        Ok(self.clients.insert(Clients { admin, pins, used: Instant::now() }))
    }
}
