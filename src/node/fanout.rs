//! The Reader's state machine: which stream serves which subscriber, and when each stream is read.
//!
//! Every subscriber has a cursor and sits on a stream whose [`Tail`] covers it: the live one if it can, else a
//! catch-up stream, until that brings it into the live tail. A stream waits for its slowest subscriber only while
//! that keeps nobody else waiting; otherwise the slow one loses its seat, and catches up when it has room again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::tail::Tail;
use crate::actor::{Address, Backoff, Time};
use crate::change::{Block, Position, TableId, Version, Watermark};
use crate::error::{Class, Error, Result};
use crate::protocol::{Count, LEASE_TICKS, Link, Roll, Standing, ToReader, ToStore};
use crate::source::Event;

/// Each costs the source a connection and a decoding of its log. Subscribers beyond them share one, or wait.
const MAX_CATCH_UPS: usize = 4;
/// A subscriber whose store is merely slow may hold up other changefeeds for this many ticks. One that has been silent
/// for as long may not hold up its own either.
const PATIENCE_TICKS: u32 = 10;
/// The same for one that only prepares a move, whatever it holds up.
const STANDBY_PATIENCE_TICKS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StreamId {
    Live,
    CatchUp(u64),
}

/// What the machine asks of its actor.
pub(super) enum Effect {
    Send(Address<ToStore>, ToStore),
    /// Get the stream's next event, opening it after the watermark if need be. Answered by [`Fanout::pulled`].
    Pull(StreamId, Watermark),
    Close(StreamId),
}

struct Stream {
    tail: Tail,
    pulling: bool,
    /// The last error, and when to try again.
    fault: Option<(Error, Time)>,
    backoff: Backoff,
}

struct Subscriber {
    link: Link,
    store: Address<ToStore>,
    tables: HashSet<TableId>,
    roll: Arc<Roll>,
    mended: HashMap<TableId, Position>,
    seat: Option<StreamId>,
    /// It needs nothing at or below these.
    cursor: Version,
    watermark: Watermark,
    /// Its store has been sent all up to here, and waits for the end of a transaction if `open`.
    told: Version,
    told_micros: i64,
    open: bool,
    told_live: Option<bool>,
    count: Count,
    bytes: u64,
    limit: u64,
    detached: bool,
    standby: bool,
    refusal: Option<Error>,
    is_at_horizon: bool,
    silent_ticks: u32,
    blocking_ticks: u32,
}

impl Subscriber {
    fn send(&mut self, block: Block, out: &mut Vec<Effect>) {
        (self.told, self.open) = (block.outline().end(), block.outline().is_open());
        self.told_micros = block.watermark().time_micros;
        self.bytes += block.weight() as u64;
        out.push(Effect::Send(self.store.clone(), ToStore::Append { link: self.link, count: self.count, block }));
        self.count.blocks += 1;
    }

    fn send_watermark(&mut self, out: &mut Vec<Effect>) {
        // An idle source moves only its clock, by which lag is measured.
        if (self.watermark.end(), self.watermark.time_micros) > (self.told, self.told_micros) {
            self.send(Block::empty(self.watermark.clone()), out);
        }
    }

    fn send_standing(&mut self, streams: &BTreeMap<StreamId, Stream>, out: &mut Vec<Effect>) {
        let trouble = || streams.get(&self.seat?)?.fault.as_ref().map(|(error, _)| error.clone());
        let head = streams.get(&StreamId::Live).map(|live| live.tail.watermark().clone()).unwrap_or_default();
        let standing = Standing {
            live: self.is_live(),
            head,
            fault: self.refusal.clone().or_else(trouble),
            is_at_horizon: self.is_at_horizon,
        };
        self.told_live = standing.live;
        out.push(Effect::Send(self.store.clone(), ToStore::Standing { link: self.link, count: self.count, standing }));
    }

    fn is_live(&self) -> Option<bool> {
        self.seat.map(|seat| seat == StreamId::Live)
    }

    fn refuse(&mut self, error: Error, out: &mut Vec<Effect>) {
        self.send_watermark(out);
        (self.refusal, self.seat) = (Some(error), None);
        self.send_standing(&BTreeMap::new(), out);
    }

    /// Sends what the tail has for it, as far as its credit goes.
    fn serve(&mut self, tail: &Tail, out: &mut Vec<Effect>) {
        let minds = |table: &TableId, at| self.mended.get(table).is_none_or(|copied| at > *copied);
        let broken = tail.break_ahead(self.cursor, |tables, at| match tables.start() == tables.end() {
            true => self.tables.contains(tables.start()) && minds(tables.start(), at),
            false => self.tables.iter().any(|table| tables.contains(table) && minds(table, at)),
        });
        for block in tail.after(self.cursor) {
            if broken.is_some_and(|(position, _)| block.watermark().position >= position) {
                break;
            }
            let altered = block.altered();
            if altered.is_some_and(|(table, change)| self.roll.births(table, change).next().is_some()) {
                self.watermark.advance(block.watermark());
                self.send_watermark(out);
                (self.is_at_horizon, self.seat) = (true, None);
                return self.send_standing(&BTreeMap::new(), out);
            }
            let is_of_schema = altered.is_some_and(|(_, change)| change.kind.is_of_schema());
            if is_of_schema || block.outline().tables.iter().any(|table| self.tables.contains(&table.id)) {
                if self.bytes >= self.limit {
                    return;
                }
                self.send(block.clone(), out);
            }
            self.cursor = block.outline().end();
            self.watermark.advance(block.watermark());
        }
        if let Some((_, error)) = broken {
            return self.refuse(error.clone(), out);
        }
        self.cursor = self.cursor.max(tail.end());
        self.watermark.advance(tail.watermark());
        if self.open {
            self.send_watermark(out);
        }
    }

    fn blocks(&self, tail: &Tail) -> bool {
        tail.needed().is_some_and(|needed| self.cursor < needed)
    }
}

pub(super) struct Fanout {
    tail_bytes: usize,
    streams: BTreeMap<StreamId, Stream>,
    subscribers: BTreeMap<u64, Subscriber>,
    catch_ups_opened: u64,
    random: fastrand::Rng,
}

impl Fanout {
    pub fn new(tail_bytes: usize, random: fastrand::Rng) -> Self {
        Self { tail_bytes, streams: BTreeMap::new(), subscribers: BTreeMap::new(), catch_ups_opened: 0, random }
    }

    pub fn handle(&mut self, mail: ToReader, now: Time, out: &mut Vec<Effect>) {
        match mail {
            ToReader::Subscribe { link, tables, roll, mended, cursor, resume, limit, standby } => {
                if self.subscribers.get(&link.intake).is_some_and(|known| known.link.attempt >= link.attempt) {
                    return;
                }
                let subscriber = Subscriber {
                    link,
                    store: link.node.store(),
                    tables: tables.iter().copied().collect(),
                    roll,
                    mended: mended.iter().copied().collect(),
                    seat: None,
                    cursor,
                    told: cursor,
                    told_micros: resume.time_micros,
                    told_live: None,
                    open: cursor > resume.end(),
                    watermark: resume,
                    count: Count { serving: self.random.u64(..), blocks: 0 },
                    bytes: 0,
                    limit,
                    detached: false,
                    standby,
                    refusal: None,
                    is_at_horizon: false,
                    silent_ticks: 0,
                    blocking_ticks: 0,
                };
                self.subscribers.insert(link.intake, subscriber);
            }
            ToReader::Credit { link, limit, detached, standby, probe } => {
                let Some(subscriber) = self.subscribers.get_mut(&link.intake).filter(|known| known.link == link) else {
                    return out.push(Effect::Send(link.node.store(), ToStore::Lost { link }));
                };
                (subscriber.limit, subscriber.detached) = (subscriber.limit.max(limit), detached);
                (subscriber.standby, subscriber.silent_ticks) = (standby, 0);
                if probe {
                    subscriber.send_standing(&self.streams, out);
                }
            }
            ToReader::Narrow { link, tables } => {
                if let Some(subscriber) = self.subscribers.get_mut(&link.intake).filter(|known| known.link == link) {
                    subscriber.tables.retain(|table| tables.binary_search(table).is_ok());
                }
            }
            ToReader::Unsubscribe { link } => {
                self.subscribers.retain(|intake, known| *intake != link.intake || known.link.attempt > link.attempt);
            }
        }
        self.settle(now, out);
    }

    pub fn pulled(&mut self, id: StreamId, event: Result<Event>, now: Time, out: &mut Vec<Effect>) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        stream.pulling = false;
        match event {
            Ok(event) => {
                // A stream that fails at the same place each time gets that far each time, and is still at fault.
                let before = stream.tail.end();
                let idle = matches!(&event, Event::Block(block) if block.is_empty())
                    && before == stream.tail.watermark().end();
                stream.tail.push(event);
                if idle || stream.tail.end() > before {
                    stream.fault = None;
                    stream.backoff.reset();
                }
            }
            Err(error) if error.class() != Class::Halt => {
                tracing::warn!(stream = ?id, %error, "cannot read the source; retrying");
                stream.fault = Some((error, now + stream.backoff.next(&mut self.random)));
            }
            Err(error) => {
                // Those who would resume further ahead may not need what failed. They get a stream of their own.
                let end = stream.tail.end();
                let needs_it = |it: &&mut Subscriber| it.seat == Some(id) && it.watermark.end() <= end;
                for subscriber in self.subscribers.values_mut().filter(needs_it) {
                    subscriber.refuse(error.clone(), out);
                }
                self.close(id, out);
            }
        }
        self.settle(now, out);
    }

    pub fn tick(&mut self, now: Time, out: &mut Vec<Effect>) {
        self.subscribers.retain(|_, subscriber| {
            subscriber.send_watermark(out);
            let blocking =
                subscriber.seat.and_then(|id| self.streams.get(&id)).is_some_and(|s| subscriber.blocks(&s.tail));
            subscriber.blocking_ticks =
                if blocking { subscriber.blocking_ticks + 1 } else { subscriber.blocking_ticks.saturating_sub(1) }
                    .min(PATIENCE_TICKS);
            subscriber.silent_ticks += 1;
            subscriber.silent_ticks <= LEASE_TICKS
        });
        self.settle(now, out);
    }

    fn close(&mut self, id: StreamId, out: &mut Vec<Effect>) {
        self.streams.remove(&id);
        self.subscribers
            .values_mut()
            .for_each(|subscriber| subscriber.seat = subscriber.seat.filter(|seat| *seat != id));
        out.push(Effect::Close(id));
    }

    /// Seats and serves everyone, then reads on wherever there is room.
    fn settle(&mut self, now: Time, out: &mut Vec<Effect>) {
        let mut strays: Vec<_> = (self.subscribers.iter())
            .filter(|(_, subscriber)| {
                subscriber.seat != Some(StreamId::Live) && subscriber.refusal.is_none() && !subscriber.is_at_horizon
            })
            .map(|(intake, subscriber)| (subscriber.cursor, *intake))
            .collect();
        // The oldest first, so that a stream opened for it covers the others.
        strays.sort_unstable();
        strays.into_iter().for_each(|(_, intake)| self.seat(intake, out));

        for subscriber in self.subscribers.values_mut() {
            if subscriber.told_live != subscriber.is_live() {
                subscriber.send_standing(&self.streams, out);
            }
            if let Some(stream) = subscriber.seat.and_then(|id| self.streams.get(&id)) {
                subscriber.serve(&stream.tail, out);
            }
        }
        for id in self.streams.keys().copied().collect::<Vec<_>>() {
            self.unseat_blockers(id);
            let slowest = self.seated(id).map(|subscriber| subscriber.cursor).min();
            let Some(stream) = self.streams.get_mut(&id) else { continue };
            match slowest {
                Some(slowest) => stream.tail.trim(slowest),
                // The live stream keeps its tail, for those who come back.
                None if id == StreamId::Live => continue,
                None => {
                    self.close(id, out);
                    continue;
                }
            }
            if !stream.pulling
                && stream.tail.needed().is_none()
                && stream.fault.as_ref().is_none_or(|(_, retry)| now >= *retry)
            {
                stream.pulling = true;
                out.push(Effect::Pull(id, stream.tail.watermark().clone()));
            }
        }
    }

    fn seated(&self, id: StreamId) -> impl Iterator<Item = &Subscriber> {
        self.subscribers.values().filter(move |subscriber| subscriber.seat == Some(id))
    }

    fn unseat_blockers(&mut self, id: StreamId) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let seated = || self.subscribers.values().filter(|subscriber| subscriber.seat == Some(id));
        stream.tail.trim(seated().map(|subscriber| subscriber.cursor).min().unwrap_or_default());
        let tail = &stream.tail;
        let starves = |slow: &Subscriber, other: &Subscriber| {
            let rivals = other.link.run != slow.link.run;
            other.cursor >= tail.end()
                && if slow.detached {
                    rivals || id == StreamId::Live
                } else if slow.standby {
                    slow.blocking_ticks >= STANDBY_PATIENCE_TICKS
                } else {
                    slow.silent_ticks >= PATIENCE_TICKS || rivals && slow.blocking_ticks >= PATIENCE_TICKS
                }
        };
        let blockers = seated().filter(|slow| slow.blocks(tail) && seated().any(|other| starves(slow, other)));
        for intake in blockers.map(|slow| slow.link.intake).collect::<Vec<_>>() {
            self.subscribers.entry(intake).and_modify(|slow| slow.seat = None);
        }
    }

    fn seat(&mut self, intake: u64, out: &mut Vec<Effect>) {
        let Some(subscriber) = self.subscribers.get(&intake) else { return };
        // Without credit it would only hold up the stream that it is put on.
        if subscriber.bytes >= subscriber.limit {
            return;
        }
        let covering = || self.streams.iter().filter(|(_, stream)| stream.tail.start() <= subscriber.cursor);
        let newest = |(id, stream): &(&StreamId, &Stream)| (**id == StreamId::Live, stream.tail.end());
        let near = |(id, stream): &(&StreamId, &Stream)| {
            **id == StreamId::Live
                || subscriber.cursor <= stream.tail.end()
                || self.seated(**id).any(|other| other.link.run == subscriber.link.run)
        };
        let (near, far) = (covering().filter(near).max_by_key(newest), covering().max_by_key(newest));
        let (near, far, from) = (near.map(|(id, _)| *id), far.map(|(id, _)| *id), subscriber.watermark.clone());
        let seat = match (subscriber.seat, near) {
            (Some(seat), _) => near.or(Some(seat)),
            (None, Some(StreamId::Live)) => near,
            (None, _) if !self.streams.contains_key(&StreamId::Live) => Some(self.open(StreamId::Live, from)),
            (None, Some(_)) => near,
            (None, None) => self.free_catch_up(out).map(|id| self.open(id, from)).or(far),
        };
        self.subscribers.entry(intake).and_modify(|subscriber| subscriber.seat = seat);
    }

    /// The id for a new catch-up stream, if there may be one. One whose subscribers have no room gives way.
    fn free_catch_up(&mut self, out: &mut Vec<Effect>) -> Option<StreamId> {
        let catch_ups = || self.streams.iter().filter(|(id, _)| **id != StreamId::Live);
        if catch_ups().count() >= MAX_CATCH_UPS {
            let stalled = |id: StreamId, tail: &Tail| self.seated(id).any(|slow| slow.detached && slow.blocks(tail));
            let (&id, _) = catch_ups().find(|(id, stream)| stalled(**id, &stream.tail))?;
            self.close(id, out);
        }
        self.catch_ups_opened += 1;
        Some(StreamId::CatchUp(self.catch_ups_opened))
    }

    fn open(&mut self, id: StreamId, after: Watermark) -> StreamId {
        tracing::debug!(stream = ?id, after = %after.position, "opening a stream");
        let tail = Tail::new(after, self.tail_bytes);
        self.streams.insert(id, Stream { tail, pulling: false, fault: None, backoff: Backoff::default() });
        id
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::NodeId;
    use crate::error::ErrorKind;

    #[test]
    fn a_subscriber_inside_a_transaction_is_refused_if_its_start_cannot_be_read() {
        let (mut fanout, mut out) = (Fanout::new(1 << 20, fastrand::Rng::with_seed(0)), Vec::new());
        let subscribe = ToReader::Subscribe {
            link: Link { node: NodeId(1), run: 1, intake: 1, attempt: 1 },
            tables: [TableId(1)].into(),
            roll: Arc::new(Roll {
                born: Default::default(),
                tables: BTreeMap::new(),
                filter: crate::config::Filter::new(&[], false).unwrap(),
                refused: Vec::new(),
            }),
            mended: [].into(),
            cursor: Version { position: Position::at(2), ordinal: 5 },
            resume: Watermark::at(Position::at(1)),
            limit: 1,
            standby: false,
        };
        fanout.handle(subscribe, Time::ZERO, &mut Vec::new());
        fanout.pulled(StreamId::Live, Err(Error::new(ErrorKind::HistoryGone, "gone", "copy")), Time::ZERO, &mut out);
        let [Effect::Send(_, ToStore::Standing { standing, .. }), Effect::Close(StreamId::Live)] = &out[..] else {
            panic!("the stream was opened again");
        };
        assert_eq!(standing.fault.as_ref().map(Error::kind), Some(ErrorKind::HistoryGone));
    }
}
