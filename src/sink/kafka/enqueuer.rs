//! The one thread that turns a sink's batches into messages, so that none can overtake another.
//!
//! No message is sent twice from here. After the first failure every batch that is not yet delivered fails, and the
//! node replays them in order into a new sink.

use std::collections::HashMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError};
use rdkafka::message::{Header, OwnedHeaders};

use super::producer::{Producer, Record, Refusal, release};
use super::routing::partition;
use super::settings::Settings;
use super::topics::{Admin, Topic};
use super::{faults, stopped};
use crate::change::{Change, Op};
use crate::codec::{Encoder, LayoutCache, Protocol};
use crate::error::{Error, Result};
use crate::sink::Batch;

/// How often an idle producer's log is read.
const IDLE_PAUSE: Duration = Duration::from_secs(1);
/// The least that Kafka's framing adds to a message that travels alone.
const FRAMING_BYTES: usize = 68;

pub(super) struct Enqueuer {
    settings: Arc<Settings>,
    closed: Arc<AtomicBool>,
    producer: Producer,
    /// Kept only while look-ups follow one another.
    admin: Option<Admin>,
    /// Each is looked up once, so that a key keeps its partition even if the topic gains more.
    topics: HashMap<String, Topic>,
    routes: LayoutCache<Option<Rc<Route>>>,
    encoder: Encoder,
    key: Vec<u8>,
    value: Vec<u8>,
}

/// Where one table's changes go.
struct Route {
    name: String,
    topic: Topic,
    /// Whether its keys must name it.
    qualified: bool,
    keyless_partition: i32,
}

impl Enqueuer {
    pub fn connect(settings: Arc<Settings>, closed: Arc<AtomicBool>) -> Result<Self> {
        let producer = Producer::new(&settings, Producer::REQUEST_BYTES)?;
        if !producer.reaches_cluster(settings.lookup_timeout) {
            producer.poll();
            let trouble = producer.last_trouble();
            return Err(faults::silent(&settings.brokers, "did not answer", settings.lookup_timeout, trouble));
        }
        let mut enqueuer = Self {
            settings: settings.clone(),
            closed,
            producer,
            admin: None,
            topics: HashMap::new(),
            routes: LayoutCache::default(),
            encoder: Encoder::new(settings.format, settings.context.origin()),
            key: Vec::new(),
            value: Vec::new(),
        };
        if let Some(name) = settings.topic.fixed() {
            enqueuer.topic(name)?;
        }
        Ok(enqueuer)
    }

    /// Works until the sink is closed or dropped.
    pub fn run(mut self, batches: &Receiver<Batch>) {
        let mut unfinished = None;
        let Err(error) = self.serve(batches, &mut unfinished);
        let undelivered = self.producer.purge().into_iter().chain(unfinished).filter_map(Arc::into_inner);
        for batch in undelivered.chain(batches) {
            if !self.is_closed() {
                batch.fail(error.clone());
            }
        }
    }

    /// Leaves the batch that it was in the middle of in `unfinished`.
    fn serve(&mut self, batches: &Receiver<Batch>, unfinished: &mut Option<Arc<Batch>>) -> Result<Infallible> {
        loop {
            let pause = self.check()?;
            match batches.recv_timeout(pause) {
                Ok(batch) => {
                    self.enqueue(unfinished.insert(Arc::new(batch)))?;
                    unfinished.take().into_iter().for_each(release);
                }
                Err(RecvTimeoutError::Timeout) if pause == IDLE_PAUSE => self.admin = None,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(closed()),
            }
        }
    }

    fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    /// Takes in reports, and fails if there is a reason to stop. Gives how long to wait before the next check.
    fn check(&mut self) -> Result<Duration> {
        let waited = self.producer.poll();
        if self.is_closed() {
            Err(closed())
        } else if let Some(refusal) = self.producer.take_refusal() {
            Err(self.explain(&refusal))
        } else if waited >= self.settings.stall_timeout {
            let (brokers, timeout) = (&self.settings.brokers, self.settings.stall_timeout);
            Err(faults::silent(brokers, "did not confirm the oldest messages", timeout, self.producer.last_trouble()))
        } else if self.producer.is_drained() {
            Ok(IDLE_PAUSE)
        } else {
            Ok((waited / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)))
        }
    }

    fn wait_until(&mut self, is_ready: fn(&Producer) -> bool) -> Result<()> {
        while !is_ready(&self.producer) {
            let pause = self.check()?;
            if !is_ready(&self.producer) {
                std::thread::sleep(pause);
            }
        }
        Ok(())
    }

    fn enqueue(&mut self, batch: &Arc<Batch>) -> Result<()> {
        self.encoder.start_batch();
        // A batch that is no longer current may be cut short, since its acknowledgement no longer counts.
        for change in batch.source_changes().take_while(|_| batch.is_current()) {
            let route = self.route(change)?;
            for event in change.events() {
                let headers = self.key_change_headers(change, event, &route);
                self.enqueue_event(event, headers, &route, batch)?;
            }
        }
        Ok(())
    }

    fn enqueue_event(
        &mut self,
        event: Change<'_>,
        headers: Option<OwnedHeaders>,
        route: &Route,
        batch: &Arc<Batch>,
    ) -> Result<()> {
        self.wait_until(Producer::has_room)?;
        let Some(has_key) = self.encode(event, route.qualified) else { return Ok(()) };
        self.check_size(event, has_key, route)?;
        let key = has_key.then_some(&self.key[..]);
        let send = |partition, payload, headers| {
            let record = Record::with_opaque_to(&route.name, batch.clone()).partition(partition);
            self.producer.send(Record { key, payload, headers, ..record })
        };
        let value = Some(&self.value[..]);
        let is_queued = if event.before().is_none() && event.after().is_none() {
            (0..route.topic.partitions).all(|partition| send(partition, value, None))
        } else {
            let partition = key.map_or(route.keyless_partition, |key| partition(key, route.topic.key_partitions));
            let needs_tombstone =
                has_key && event.op() == Op::Delete && self.settings.format.protocol == Protocol::Debezium;
            send(partition, value, headers) && (!needs_tombstone || send(partition, None, None))
        };
        if is_queued { Ok(()) } else { self.check().map(drop) }
    }

    /// Fills the key and the value. Gives whether there is a key, or none if there is no message.
    fn encode(&mut self, event: Change<'_>, qualified: bool) -> Option<bool> {
        Encoder::recycle(&mut self.key);
        Encoder::recycle(&mut self.value);
        self.encoder.value(event, &mut self.value).then(|| self.encoder.key(event, qualified, &mut self.key))
    }

    /// Debezium's halves of a key change name each other's key, so that a consumer can carry unsent columns over.
    fn key_change_headers(&mut self, change: Change<'_>, event: Change<'_>, route: &Route) -> Option<OwnedHeaders> {
        if event.op() == change.op() || self.settings.format.protocol != Protocol::Debezium {
            return None;
        }
        let other = change.events().find(|other| other.op() != event.op())?;
        let name = if event.op() == Op::Delete { "__debezium.newkey" } else { "__debezium.oldkey" };
        Encoder::recycle(&mut self.key);
        self.encoder.key(other, route.qualified, &mut self.key);
        Some(OwnedHeaders::new().insert(Header { key: name, value: Some(&self.key) }))
    }

    /// Stops before a message that the topic would refuse, since later ones would get past it.
    fn check_size(&mut self, event: Change<'_>, has_key: bool, route: &Route) -> Result<()> {
        let bytes = self.key.len() + self.value.len();
        let fits = |topic: Topic| topic.max_bytes.is_none_or(|limit| bytes + FRAMING_BYTES <= limit);
        // The limit may have been raised since it was read.
        if fits(route.topic) || fits(self.topic(&route.name)?) || fits(self.look_up(&route.name)?) {
            return Ok(());
        }
        Err(faults::oversized(event, has_key.then_some(&self.key), bytes, &route.name))
    }

    fn route(&mut self, change: Change<'_>) -> Result<Rc<Route>> {
        if let Some(route) = self.routes.get(change.layout(), |_| None) {
            return Ok(route.clone());
        }
        let table = &change.table().name;
        let name = self.settings.topic.topic(table);
        let topic = self.topic(&name)?;
        let keyless_partition = partition(table.to_string().as_bytes(), topic.key_partitions);
        let route =
            Rc::new(Route { name, topic, qualified: !self.settings.topic.identifies(table), keyless_partition });
        Ok(self.routes.get(change.layout(), |_| None).insert(route).clone())
    }

    fn topic(&mut self, name: &str) -> Result<Topic> {
        self.topics.get(name).copied().map_or_else(|| self.look_up(name), Ok)
    }

    /// Of a topic that is known already, it renews only the limit.
    fn look_up(&mut self, name: &str) -> Result<Topic> {
        // A look-up blocks. With nothing queued, no report, stall or close needs attention meanwhile.
        self.wait_until(Producer::is_drained)?;
        let admin = self.admin.take().map_or_else(|| Admin::new(&self.settings), Ok)?;
        let found = self.admin.insert(admin).find_or_create(&self.settings, name)?;
        if let Some(limit) = found.max_bytes.filter(|&limit| limit < self.producer.request_bytes) {
            // Small rows must not add up to a request that the topic refuses.
            self.producer = Producer::new(&self.settings, limit)?;
        }
        self.check()?;
        let topic = self.topics.entry(name.to_owned()).or_insert(found);
        topic.max_bytes = found.max_bytes;
        Ok(*topic)
    }

    fn explain(&mut self, refusal: &Refusal) -> Error {
        let Refusal { code, topic, key, value_bytes, batch } = refusal;
        if faults::is_oversized(*code) {
            for event in batch.changes() {
                let has_key = self.encode(event, !self.settings.topic.identifies(&event.table().name));
                let is_same_key = has_key.is_some_and(|has_key| has_key.then_some(&self.key) == key.as_ref());
                if is_same_key && (self.value.len() == *value_bytes || *value_bytes == 0) {
                    return faults::oversized(event, key.as_deref(), self.key.len() + value_bytes, topic);
                }
            }
        }
        let code = self.producer.fatal_error().unwrap_or(*code);
        faults::failed(&self.settings.brokers, &format!("write to topic {topic}"), code)
    }
}

fn closed() -> Error {
    stopped("the Kafka sink was closed")
}
