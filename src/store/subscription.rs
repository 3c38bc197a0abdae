//! One share in the store: it sorts blocks into its spans' queues, hands them out within its quota, and knows its
//! checkpoint. All work is in proportion to the spans that have changes; an idle one costs nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use bytes::Bytes;

use super::Effect;
use super::intake::Intake;
use super::queue::{Accounts, Body, Queue};
use crate::actor::{Address, Budget, Permit};
use crate::change::{Block, Packer, SpanId, TableId, Version, Watermark};
use crate::protocol::{Heartbeat, Replay, Round, Share, Stage, ToDispatcher};

struct SpanState {
    queue: Queue,
    consumer: Option<Consumer>,
}

struct Consumer {
    round: Round,
    dispatcher: Address<ToDispatcher>,
    /// The quota for the block that is being read from disk.
    loading: Option<Permit>,
}

pub(super) struct Subscription {
    /// Tells this subscription from an earlier one of the same share.
    pub number: u64,
    pub share: Share,
    pub intake: Intake,
    pub accounts: Accounts,
    pub draining: bool,
    pub silent_ticks: u32,
    quota: Budget,
    routes: HashMap<TableId, SpanId>,
    spans: BTreeMap<SpanId, SpanState>,
    /// The spans whose queues hold anything.
    busy: BTreeSet<SpanId>,
    /// The spans that may have a block to hand out, and the one that was served last.
    ready: BTreeSet<SpanId>,
    served: SpanId,
    /// The spans whose newest block ends inside a transaction.
    unfinished: BTreeSet<SpanId>,
    /// The spans that owe an acknowledgement, or wait for the disk.
    in_flight: BTreeSet<SpanId>,
    /// The last checkpoint reported. The source may have released all up to it.
    checkpoint: Watermark,
    delivered: u64,
}

impl Subscription {
    pub fn new(number: u64, share: Share, intake: Intake, memory: Budget) -> Self {
        let state = || SpanState { queue: Queue::new(share.start.end()), consumer: None };
        let routes = share.spans.iter().flat_map(|span| span.tables.iter().map(|(table, _)| (*table, span.id)));
        Self {
            number,
            intake,
            accounts: Accounts { memory, waiting: Budget::new(usize::MAX), kept: Budget::new(usize::MAX) },
            draining: false,
            silent_ticks: 0,
            quota: Budget::new(share.plan.memory_quota),
            routes: routes.collect(),
            spans: share.spans.iter().map(|span| (span.id, state())).collect(),
            busy: BTreeSet::new(),
            ready: BTreeSet::new(),
            served: SpanId(0),
            unfinished: BTreeSet::new(),
            in_flight: BTreeSet::new(),
            checkpoint: share.start.clone(),
            delivered: 0,
            share,
        }
    }

    /// Gives each span its part of a block that follows the watermark `before`.
    pub fn append(&mut self, block: Block, before: &Watermark) {
        let watermark = block.watermark().clone();
        let mut parts = self.split(block);
        for span in &self.unfinished {
            if self.spans.get(span).is_some_and(|state| state.queue.cursor() < watermark.end()) {
                parts.entry(*span).or_insert_with(|| Block::empty(watermark.clone()));
            }
        }
        for (span, part) in parts {
            let Some(state) = self.spans.get_mut(&span) else { continue };
            state.queue.push(&part, before.clone(), &self.accounts);
            self.busy.insert(span);
            self.ready.insert(span);
            set(&mut self.unfinished, span, part.outline().is_open());
        }
    }

    /// Each span's new changes. A block that is all one span's is passed on as it is.
    fn split(&self, block: Block) -> BTreeMap<SpanId, Block> {
        let Some((first, last)) = block.outline().range else { return BTreeMap::new() };
        let target = self.share.plan.target.map(Version::end_of);
        let route = |table: TableId| {
            let span = *self.routes.get(&table)?;
            Some((span, self.spans.get(&span)?.queue.cursor()))
        };
        let wanted =
            |version: Version, cursor: Version| version > cursor && target.is_none_or(|target| version <= target);

        let mut routes = block.outline().tables.iter().map(|table| route(table.id));
        if let Some(Some((span, cursor))) = routes.next()
            && routes.all(|other| other.is_some_and(|(other, _)| other == span))
            && wanted(first, cursor)
            && wanted(last, cursor)
        {
            return BTreeMap::from([(span, block)]);
        }
        let mut packers = BTreeMap::<SpanId, Packer>::new();
        for change in block.changes() {
            if let Some((span, _)) = route(change.table().id).filter(|(_, cursor)| wanted(change.version(), *cursor)) {
                packers.entry(span).or_default().push(change);
            }
        }
        packers.into_iter().map(|(span, mut packer)| (span, packer.seal(block.watermark().clone()))).collect()
    }

    pub fn open(&mut self, round: Round, dispatcher: Address<ToDispatcher>, replay: Replay) {
        let Some(state) = self.spans.get_mut(&round.span) else { return };
        match replay {
            Replay::Unacknowledged => state.queue.replay_unacknowledged(&self.accounts),
            Replay::Transactions { held } => state.queue.replay_transactions(held, &self.accounts),
        }
        // A sink that gives a batch back while draining has had its last chance.
        state.consumer = (!self.draining).then_some(Consumer { round, dispatcher, loading: None });
        self.in_flight.remove(&round.span);
        self.ready.insert(round.span);
    }

    pub fn close(&mut self, round: Round) {
        let Some(state) = self.spans.get_mut(&round.span) else { return };
        if state.consumer.take_if(|consumer| consumer.round == round).is_some() {
            state.queue.replay_unacknowledged(&self.accounts);
            self.in_flight.remove(&round.span);
        }
    }

    pub fn ack(&mut self, round: Round, through: Version) {
        let Some((queue, consumer)) = current(&mut self.spans, round) else { return };
        self.delivered += queue.ack(through) as u64;
        set(&mut self.in_flight, round.span, queue.has_in_flight() || consumer.loading.is_some());
        set(&mut self.busy, round.span, !queue.is_empty());
    }

    /// Hands out blocks, one from each span in turn, for as long as the quota lasts.
    pub fn hand_out(&mut self, out: &mut Vec<Effect>) {
        while let Some(&span) = self.ready.range(SpanId(self.served.0 + 1)..).next().or(self.ready.first()) {
            let Some(SpanState { queue, consumer: Some(consumer) }) = self.spans.get_mut(&span) else {
                self.ready.remove(&span);
                continue;
            };
            let may_go = consumer.loading.is_none() && (!self.draining || queue.is_mid_transaction());
            let Some(entry) = queue.next_waiting().filter(|_| may_go) else {
                self.ready.remove(&span);
                continue;
            };
            // The oldest block always proceeds, however large it is and whatever stale batches still hold.
            let oldest =
                || (self.in_flight.is_empty() || self.quota.used() == 0).then(|| self.quota.take(entry.weight));
            let Some(permit) = self.quota.try_take(entry.weight).or_else(oldest) else { return };
            let round = consumer.round;
            self.served = span;
            match &entry.body {
                Body::Memory { bytes, .. } => {
                    let bytes = bytes.clone();
                    self.deliver(round, bytes, permit, out);
                }
                Body::Disk(location) => {
                    out.push(Effect::Read { round, location: location.clone() });
                    consumer.loading = Some(permit);
                    self.in_flight.insert(span);
                }
                Body::Gone => self.refill(span, out),
            }
        }
    }

    /// The block that was asked of the disk has come, or cannot be had.
    pub fn loaded(&mut self, round: Round, bytes: Option<Bytes>, out: &mut Vec<Effect>) {
        let Some((queue, consumer)) = current(&mut self.spans, round) else { return };
        let Some(permit) = consumer.loading.take() else { return };
        set(&mut self.in_flight, round.span, queue.has_in_flight());
        self.ready.insert(round.span);
        match bytes {
            Some(bytes) => self.deliver(round, bytes, permit, out),
            None => self.refill(round.span, out),
        }
    }

    fn deliver(&mut self, round: Round, bytes: Bytes, permit: Permit, out: &mut Vec<Effect>) {
        let Some((queue, consumer)) = current(&mut self.spans, round) else { return };
        let Some((outline, weight)) = queue.next_waiting().map(|entry| (entry.outline.clone(), entry.weight)) else {
            return;
        };
        let (end, block) = (outline.end(), Block::from_parts(outline, bytes).after(queue.settled()));
        queue.mark_handed(&self.accounts);
        self.in_flight.insert(round.span);
        let mail = ToDispatcher::Deliver { round: round.number, block, end, permit };
        out.push(Effect::Dispatcher(consumer.dispatcher.clone(), mail));

        // This is what lets a transaction larger than the store through: its replay comes from the source.
        // Only a host that holds on to its batches gets past the second bound.
        let (quota, largest) = (self.quota.limit(), self.quota.limit().max(weight));
        let acknowledged: fn(&mut Queue) = Queue::give_up_acknowledged;
        for (bound, give_up) in
            [(quota.saturating_mul(2), acknowledged), (largest.saturating_mul(4), Queue::give_up_in_flight)]
        {
            if self.accounts.kept.used() > bound {
                for span in &self.busy {
                    self.spans.get_mut(span).into_iter().for_each(|state| give_up(&mut state.queue));
                }
            }
        }
    }

    /// Has the source send a span's waiting blocks again. The other spans skip what they already have.
    fn refill(&mut self, span: SpanId, out: &mut Vec<Effect>) {
        let Some(SpanState { queue, .. }) = self.spans.get_mut(&span) else { return };
        let Some(mut from) = queue.forget_waiting() else { return };
        set(&mut self.unfinished, span, queue.is_mid_transaction());
        set(&mut self.busy, span, !queue.is_empty());
        from.advance(&self.checkpoint);
        self.intake.rewind(from, out);
    }

    pub fn queue(&mut self, span: SpanId) -> Option<(&mut Queue, &Accounts)> {
        Some((&mut self.spans.get_mut(&span)?.queue, &self.accounts))
    }

    pub fn busy_queues(&self) -> impl Iterator<Item = (SpanId, &Queue)> {
        self.busy.iter().filter_map(|span| Some((*span, &self.spans.get(span)?.queue)))
    }

    pub fn checkpoint(&self) -> &Watermark {
        &self.checkpoint
    }

    pub fn is_drained(&self) -> bool {
        let has_consumer = |span| self.spans.get(&span).is_some_and(|state| state.consumer.is_some());
        self.draining
            && self.in_flight.is_empty()
            && !self.busy_queues().any(|(span, queue)| queue.is_mid_transaction() && has_consumer(span))
    }

    pub fn heartbeat(&mut self) -> Heartbeat {
        let held = self.busy_queues().filter_map(|(span, queue)| Some((span, queue.checkpoint()?)));
        let laggard = held
            .min_by_key(|(_, held)| held.position)
            .filter(|(_, held)| held.position <= self.intake.watermark().position);
        let (waiting, mut checkpoint) = match laggard {
            Some((span, held)) => (Some((Stage::Sink, Some(span))), held.clone()),
            None => (self.intake.stage().map(|stage| (stage, None)), self.intake.watermark().clone()),
        };
        if let Some(target) = self.share.plan.target.filter(|target| *target < checkpoint.position) {
            checkpoint = Watermark::at(target);
        }
        self.checkpoint.advance(&checkpoint);
        Heartbeat {
            checkpoint: self.checkpoint.clone(),
            delivered: self.delivered,
            waiting,
            source_fault: self.intake.fault().cloned(),
            sink_fault: None,
            drained: self.is_drained(),
        }
    }
}

/// The span's queue and consumer, unless `round` is over.
fn current(spans: &mut BTreeMap<SpanId, SpanState>, round: Round) -> Option<(&mut Queue, &mut Consumer)> {
    let SpanState { queue, consumer } = spans.get_mut(&round.span)?;
    Some((queue, consumer.as_mut().filter(|consumer| consumer.round == round)?))
}

fn set(spans: &mut BTreeSet<SpanId>, span: SpanId, member: bool) {
    if member {
        spans.insert(span);
    } else {
        spans.remove(&span);
    }
}
