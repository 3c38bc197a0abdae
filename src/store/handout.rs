//! Hands a subscription's blocks to its Dispatchers, in commit order and within its quota, and takes their answers.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use super::Effect;
use super::queue::{Body, Queue};
use super::span::{Consumer, SpanState};
use super::subscription::{Subscription, set};
use crate::actor::{Address, Permit};
use crate::change::{Block, Position, SpanId, Version};
use crate::protocol::{Flow, Mode, Replay, Round, ToDispatcher};

impl Subscription {
    pub fn open(&mut self, round: Round, dispatcher: Address<ToDispatcher>, replay: Replay, awaited: Option<Position>) {
        let is_meant = |state: &&mut SpanState| state.duty.epoch == round.epoch && state.duty.mode != Mode::Standby;
        let Some(state) = self.spans.get_mut(&round.span).filter(is_meant) else { return };
        let Some(intake) = self.intakes.get(&state.intake) else { return };
        match replay {
            Replay::Unacknowledged => state.queue.replay_unacknowledged(&intake.accounts),
            Replay::Transactions { held } => {
                state.held.learn(&state.duty.span, held);
                state.queue.replay_transactions(&intake.accounts);
            }
        }
        // A sink that gives a batch back while draining has had its last chance.
        state.consumer = (self.flow == Flow::Writing).then_some(Consumer {
            round,
            dispatcher,
            loading: None,
            awaited,
            suspension: None,
        });
        state.opening = false;
        if std::mem::take(&mut state.copying) {
            self.intakes.entry(state.intake).and_modify(|intake| intake.copying = intake.copying.saturating_sub(1));
        }
        set(&mut self.awaiting, round.span, awaited.is_some());
        self.in_flight.remove(&round.span);
        self.ready.insert(round.span);
    }

    pub fn close(&mut self, round: Round) {
        if let Some(state) = current(&mut self.spans, round)
            && let Some(intake) = self.intakes.get(&state.intake)
        {
            state.dismiss(&intake.accounts);
            self.in_flight.remove(&round.span);
        }
    }

    pub fn ack(&mut self, round: Round, through: Version) {
        let Some(state) = current(&mut self.spans, round) else { return };
        let live = self.intakes.get(&state.intake).is_some_and(|intake| !intake.is_catching_up());
        state.stalled_since = None;
        state.queue.ack(through, |entry| {
            self.delivered += entry.outline.count as u64;
            self.tally.acknowledged(round.span, entry, live, self.now);
        });
        set(&mut self.in_flight, round.span, state.is_in_flight());
        set(&mut self.busy, round.span, !state.queue.is_empty());
    }

    /// The longest that a span has waited for the sink to open it or to acknowledge anything.
    pub fn stalled(&mut self) -> Duration {
        let (now, mut longest) = (self.now.time, Duration::ZERO);
        for span in &self.busy {
            let Some(state) = self.spans.get_mut(span) else { continue };
            let waits = state.queue.has_in_flight() && state.is_altering().is_none()
                || state.consumer.is_none() && state.duty.mode == Mode::Active && !state.copying;
            state.stalled_since = (waits && self.flow != Flow::Paused).then(|| state.stalled_since.unwrap_or(now));
            longest = longest.max(now.saturating_sub(state.stalled_since.unwrap_or(now)));
        }
        longest
    }

    /// Hands out blocks, one from each span in turn, for as long as the quota lasts.
    pub fn hand_out(&mut self, out: &mut Vec<Effect>) {
        self.tell_reached(out);
        while let Some(&span) = self.ready.range(SpanId(self.served.0 + 1)..).next().or(self.ready.first()) {
            let state = self.spans.get_mut(&span).filter(|state| state.may_hand_out(self.flow != Flow::Writing));
            let Some((entry, consumer)) = state.and_then(|state| {
                Some((
                    state.queue.next_waiting()?,
                    state
                        .consumer
                        .as_mut()
                        .filter(|consumer| consumer.loading.is_none() && consumer.suspension.is_none())?,
                ))
            }) else {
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
        let Some(state) = current(&mut self.spans, round) else { return };
        let Some(permit) = state.consumer.as_mut().and_then(|consumer| consumer.loading.take()) else { return };
        set(&mut self.in_flight, round.span, state.is_in_flight());
        self.ready.insert(round.span);
        match bytes {
            Some(bytes) => self.deliver(round, bytes, permit, out),
            None => self.refill(round.span, out),
        }
    }

    fn deliver(&mut self, round: Round, bytes: Bytes, permit: Permit, out: &mut Vec<Effect>) {
        let Some(state) = current(&mut self.spans, round) else { return };
        let Some((entry, consumer)) = state.queue.next_waiting().zip(state.consumer.as_ref()) else { return };
        let (end, weight) = (entry.outline.end(), entry.weight);
        let block = state.undelivered(Block::from_parts(entry.outline.clone(), bytes));
        out.push(Effect::Dispatcher(
            consumer.dispatcher.clone(),
            ToDispatcher::Deliver { round: round.number, block, end, permit },
        ));
        state.queue.mark_handed(&self.kept, self.now.time);
        self.in_flight.insert(round.span);

        // This is what lets a transaction larger than the store through: its replay comes from the source.
        self.give_up_above(self.quota.limit().saturating_mul(2), Queue::give_up_acknowledged);
        // Only a host that holds on to its batches gets this far.
        self.give_up_above(self.quota.limit().max(weight).saturating_mul(4), Queue::give_up_in_flight);
    }

    fn give_up_above(&mut self, bound: usize, give_up: fn(&mut Queue)) {
        if self.kept.used() > bound {
            for span in &self.busy {
                self.spans.entry(*span).and_modify(|state| give_up(&mut state.queue));
            }
        }
    }

    /// Has the source send a span's waiting blocks again. The other spans skip what they already have.
    fn refill(&mut self, span: SpanId, out: &mut Vec<Effect>) {
        let Some(state) = self.spans.get_mut(&span) else { return };
        let Some(mut from) = state.queue.forget_waiting() else { return };
        state.blocked = None;
        set(&mut self.unfinished, span, state.queue.ends_open());
        set(&mut self.busy, span, !state.queue.is_empty());
        self.checkpoint.iter().for_each(|checkpoint| from.advance(checkpoint));
        self.intakes.entry(state.intake).and_modify(|intake| intake.rewind(from, out));
    }
}

/// The span, unless `round` is over.
pub(super) fn current(spans: &mut BTreeMap<SpanId, SpanState>, round: Round) -> Option<&mut SpanState> {
    spans.get_mut(&round.span).filter(|state| state.consumer.as_ref().is_some_and(|consumer| consumer.round == round))
}
