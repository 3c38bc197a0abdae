//! Turns changes into messages, and hands them to the producer in order.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::message::{Header, OwnedHeaders};

use super::cluster::Cluster;
use super::partition::Partitioner;
use super::producer::{Producer, Record};
use super::progress::Fact;
use super::topics::{Topic, Topics};
use super::{claims, faults};
use crate::change::{Change, Op, Watermark};
use crate::codec::{Encoder, LayoutCache, Protocol};
use crate::config::Oversized;
use crate::error::{Error, Result};

/// The most that Kafka's framing adds to a message that travels alone, with the name of a header.
const FRAMING_BYTES: usize = 128;
/// The tag of a message that stands for no change.
const UNTAGGED: usize = usize::MAX;

pub(super) struct Writer {
    cluster: Arc<Cluster>,
    pub producer: Producer,
    pub topics: Topics,
    progress_topic: String,
    routes: LayoutCache<Option<Rc<Route>>>,
    pub encoder: Encoder,
    key: Vec<u8>,
    value: Vec<u8>,
    /// In a key change, the key of the other half.
    other_key: Vec<u8>,
    scratch: Vec<u8>,
}

/// Where one table's changes go.
pub(super) struct Route {
    name: String,
    topic: Topic,
    /// Whether its keys must name it.
    qualified: bool,
    partitioner: Partitioner,
}

fn producer(cluster: &Arc<Cluster>, request_bytes: usize) -> Result<Producer> {
    let settings = &cluster.settings;
    let id = settings.is_exactly_once.then(|| settings.transactional_id(settings.context.node));
    Producer::connect(cluster, id, request_bytes)
}

impl Writer {
    /// Looks topics up for about as long as the `budget`. The rest wait until they are needed.
    pub fn connect(cluster: &Arc<Cluster>, budget: Duration) -> Result<Self> {
        let settings = &cluster.settings;
        let producer = producer(cluster, Producer::REQUEST_BYTES)?;
        let mut topics = Topics::connect(cluster, &producer)?;
        topics.anticipate(&producer, Instant::now() + budget)?;
        producer.claim()?;
        let mut writer = Self {
            cluster: cluster.clone(),
            producer,
            topics,
            progress_topic: settings.progress_topic(),
            routes: LayoutCache::default(),
            encoder: Encoder::new(settings.format, settings.context.origin()),
            key: Vec::new(),
            value: Vec::new(),
            other_key: Vec::new(),
            scratch: Vec::new(),
        };
        writer.adapt()?;
        Ok(writer)
    }

    /// Acts on what look-ups have found. It must come between transactions, before any message to those topics.
    pub fn adapt(&mut self) -> Result<()> {
        if self.topics.request_bytes < self.producer.request_bytes {
            // Small rows must not add up to a request that a topic refuses.
            self.cluster.check()?;
            self.producer = producer(&self.cluster, self.topics.request_bytes)?;
            self.producer.claim()?;
        }
        let pins = std::mem::take(&mut self.topics.unpinned);
        if pins.is_empty() {
            return Ok(());
        }
        self.producer.begin()?;
        pins.iter().try_for_each(|pin| self.send_fact(pin))?;
        self.producer.flush()?;
        self.producer.commit()
    }

    /// It may have to look a topic up.
    pub fn route(&mut self, change: Change<'_>) -> Result<Rc<Route>> {
        if let Some(route) = self.routes.get(change.layout(), |_| None) {
            return Ok(route.clone());
        }
        let (settings, table) = (&self.cluster.settings, change.table());
        let (pattern, rule) = settings.router.route(table.source_name());
        let is_ddl = change.op() == Op::Ddl;
        // Debezium's consumers take nothing but envelopes from a table's topic.
        let name = match is_ddl && settings.format.protocol == Protocol::Debezium {
            true => settings.context.origin().schema_topic(),
            false => pattern.topic(table.source_name()),
        };
        let route = Route {
            topic: self.topics.get(&self.producer, &name)?,
            name,
            qualified: !pattern.identifies(table.source_name()),
            partitioner: Partitioner::new(rule.filter(|_| !is_ddl), settings.format.protocol, table)?,
        };
        Ok(self.routes.get(change.layout(), |_| None).insert(Rc::new(route)).clone())
    }

    /// Sends the messages of one of a change's events. Unless the producer fails, that is all of them or none.
    pub fn send_event(&mut self, change: Change<'_>, event: Change<'_>, tag: usize) -> Result<()> {
        let (route, protocol) = (self.route(event)?, self.cluster.settings.format.protocol);
        [&mut self.key, &mut self.value, &mut self.other_key].into_iter().for_each(Encoder::recycle);
        if !self.encoder.value(event, &mut self.value) {
            return Ok(());
        }
        let mut has_key = self.encoder.key(event, route.qualified, &mut self.key);
        let is_about_table = event.before().is_none() && event.after().is_none();
        if is_about_table && !has_key && route.topic.is_compacted {
            let key = serde_json::json!({"__op": event.op().as_str(), "__table": event.table().to_string()});
            (self.key, has_key) = (key.to_string().into_bytes(), true);
        }
        let headers = self.key_change_headers(change, event, &route);
        self.fit(event, has_key, &route)?;

        let (key, value) = (has_key.then_some(&self.key[..]), Some(&self.value[..]));
        let send = |partition, payload, headers| {
            let record = Record::with_opaque_to(&route.name, tag).partition(partition);
            self.producer.send(Record { key, payload, headers, ..record })
        };
        if is_about_table {
            // Canal's consumers run a statement each time they see it, and Debezium's read schema changes in one order.
            let is_single = protocol == Protocol::CanalJson || protocol == Protocol::Debezium && event.op() == Op::Ddl;
            let partitions = if is_single { 1 } else { route.topic.partitions };
            return (0..partitions).try_for_each(|partition| send(partition, value, None));
        }
        let partition = route.partitioner.partition(event, key, route.topic.key_partitions, &mut self.scratch)?;
        send(partition, value, headers)?;
        let needs_tombstone = has_key && event.op() == Op::Delete && protocol == Protocol::Debezium;
        if needs_tombstone { send(partition, None, None) } else { Ok(()) }
    }

    /// Sends it to every partition of every known topic.
    pub fn send_watermark(&mut self, watermark: &Watermark) -> Result<()> {
        Encoder::recycle(&mut self.value);
        if self.encoder.watermark(watermark, &mut self.value) {
            for (name, topic) in &self.topics.known {
                let record = |partition| Record::with_opaque_to(name, UNTAGGED).partition(partition);
                (0..topic.partitions).try_for_each(|at| self.producer.send(record(at).payload(&self.value)))?;
            }
        }
        Ok(())
    }

    pub fn send_fact(&self, fact: &Fact) -> Result<()> {
        let (key, value) = fact.encode();
        let record = Record::with_opaque_to(&self.progress_topic, UNTAGGED).partition(0);
        self.producer.send(record.key(key.as_bytes()).payload(value.as_bytes()))
    }

    /// If a broker found a message too large, names its row. `events` are those that were sent, in order of their tags.
    pub fn explain<'a>(&mut self, mut events: impl Iterator<Item = Change<'a>>) -> Option<Error> {
        let refusal = self.producer.refusal().filter(|refusal| faults::is_oversized(refusal.code))?;
        match self.topics.renew_limit(&self.producer, &refusal.topic) {
            Ok(true) => Some(faults::limit_changed(&refusal.topic)),
            _ => Some(faults::oversized(events.nth(refusal.tag)?, refusal.bytes, &refusal.topic, None)),
        }
    }

    /// Debezium's halves of a key change name each other's key, so that a consumer can carry unsent columns over.
    fn key_change_headers(&mut self, change: Change<'_>, event: Change<'_>, route: &Route) -> Option<OwnedHeaders> {
        if event.op() == change.op() || self.cluster.settings.format.protocol != Protocol::Debezium {
            return None;
        }
        let other = change.events().find(|other| other.op() != event.op())?;
        let name = if event.op() == Op::Delete { "__debezium.newkey" } else { "__debezium.oldkey" };
        self.encoder.key(other, route.qualified, &mut self.other_key);
        Some(OwnedHeaders::new().insert(Header { key: name, value: Some(&self.other_key) }))
    }

    fn bytes(&self) -> usize {
        self.key.len() + self.value.len() + self.other_key.len()
    }

    fn fits(&self, topic: Topic) -> bool {
        topic.max_bytes.is_none_or(|limit| self.bytes() + FRAMING_BYTES <= limit)
    }

    /// Replaces a message that the topic would refuse, or stops before it, since later ones would get past it.
    fn fit(&mut self, event: Change<'_>, has_key: bool, route: &Route) -> Result<()> {
        if self.fits(route.topic) {
            return Ok(());
        }
        let (bytes, topic) = (self.bytes(), self.topics.get(&self.producer, &route.name)?);
        if self.fits(topic) || self.replace_with_stub(event, has_key)? && self.fits(topic) {
            return Ok(());
        }
        // The limit may have been raised since it was read.
        self.topics.renew_limit(&self.producer, &route.name)?;
        let topic = self.topics.get(&self.producer, &route.name)?;
        if self.fits(topic) { Ok(()) } else { Err(faults::oversized(event, bytes, &route.name, topic.max_bytes)) }
    }

    /// False if the settings or the change allow none.
    fn replace_with_stub(&mut self, event: Change<'_>, has_key: bool) -> Result<bool> {
        let context = &self.cluster.settings.context;
        let location = match &context.options.oversized {
            Oversized::Fail => return Ok(false),
            Oversized::HandleKeyOnly => None,
            Oversized::ClaimCheck { folder, raw_value } => {
                // A replay gets the same name, and so leaves no file behind that no message names.
                let name = format!("{}-{}-{}.json", context.incarnation, event.table().id.0, event.version());
                let envelope = (!raw_value).then(|| claims::envelope(has_key.then_some(&self.key), &self.value));
                Some(claims::store(folder, &name, envelope.as_ref().unwrap_or(&self.value))?)
            }
        };
        let mut stub = Vec::new();
        let has_stub = self.encoder.stub(event, location.as_deref(), &mut stub);
        if has_stub {
            self.value = stub;
        }
        Ok(has_stub)
    }
}
