//! The store's part in a schema change. It alone lets a span go on, so it always knows whether one can be moved.

use super::Effect;
use super::handout::current;
use super::span::SpanState;
use super::subscription::{Subscription, set};
use crate::change::Held;
use crate::protocol::{Answer, Barriers, Flow, Mode, Round, Stage, ToDispatcher, Transit, Until, Wait};

/// Until it is released, nothing of the span is in flight.
pub(super) struct Suspension {
    number: u64,
    wait: Wait,
    is_released: bool,
}

impl SpanState {
    fn suspension(&self) -> Option<&Suspension> {
        self.consumer.as_ref()?.suspension.as_ref()
    }

    /// Whether it is writing its schema change, if it stands at one.
    pub fn is_altering(&self) -> Option<bool> {
        self.suspension().map(|it| it.is_released)
    }

    pub fn barrier_stage(&self) -> Option<Stage> {
        self.is_altering().map(|is_altering| if is_altering { Stage::SchemaChange } else { Stage::Barrier })
    }

    pub fn barrier_transit(&self) -> Option<Transit> {
        match self.suspension()? {
            Suspension { is_released: true, .. } => Some(Transit::Altering),
            Suspension { wait: Wait { until: Until::Merged(reason), .. }, .. } => {
                Some(Transit::Blocked(reason.clone()))
            }
            Suspension { wait, .. } => Some(Transit::Waiting(wait.clone())),
        }
    }
}

impl Subscription {
    pub fn suspend(&mut self, round: Round, number: u64, wait: Wait, out: &mut Vec<Effect>) {
        let Some(consumer) = current(&mut self.spans, round).and_then(|state| state.consumer.as_mut()) else { return };
        consumer.suspension = Some(Suspension { number, wait, is_released: false });
        self.suspended.insert(round.span);
        self.transit.insert(round.span);
        self.release_waits(out);
    }

    pub fn resume(&mut self, round: Round) {
        let Some(state) = current(&mut self.spans, round) else { return };
        state.consumer.iter_mut().for_each(|consumer| consumer.suspension = None);
        set(&mut self.in_flight, round.span, state.is_in_flight());
        self.suspended.remove(&round.span);
        self.ready.insert(round.span);
    }

    /// Whether the heartbeat has something new to say.
    pub fn hear_barriers(&mut self, barriers: Barriers, out: &mut Vec<Effect>) -> bool {
        let is_new = std::mem::replace(&mut self.barriers, barriers).watched != self.barriers.watched;
        self.release_waits(out);
        is_new
    }

    pub fn release_waits(&mut self, out: &mut Vec<Effect>) {
        self.suspended.retain(|span| {
            let Some(state) = self.spans.get_mut(span) else { return false };
            let is_active = state.duty.mode == Mode::Active && self.flow == Flow::Writing;
            let Some(consumer) = &mut state.consumer else { return false };
            let Some(Suspension { number, wait, is_released }) = &mut consumer.suspension else { return false };
            let may_go = match wait.until {
                Until::Now => !state.stopped,
                Until::Active => is_active,
                Until::Delivered(..) => {
                    is_active && self.barriers.released.iter().any(|it| (&it.0, &it.1) == (span, wait))
                }
                Until::Merged(_) | Until::Never => false,
            };
            if may_go && !std::mem::replace(is_released, true) {
                let go = ToDispatcher::Answer { number: *number, answer: Answer::Go };
                out.push(Effect::Dispatcher(consumer.dispatcher.clone(), go));
            }
            set(&mut self.in_flight, *span, state.is_in_flight());
            true
        });
    }

    /// How far the watched tables are delivered.
    pub fn frontiers(&self) -> Vec<Held> {
        let mut all = Vec::new();
        for (&table, intake) in
            self.barriers.watched.iter().flat_map(|it| self.intakes.values().map(move |intake| (it, intake)))
        {
            let spans = intake.routes.spans_of(table).iter().filter_map(|span| self.spans.get(span));
            for state in spans.filter(|state| state.duty.mode != Mode::Standby && !state.copying) {
                let waits_at = state.suspension().filter(|it| it.wait.until != Until::Never).map(|it| it.wait.at);
                let delivered = state.hold().unwrap_or(intake.watermark()).end().max(state.queue.settled().end());
                let through = delivered.max(waits_at.unwrap_or_default());
                all.push(Held { table, hashes: state.duty.span.hashes.clone(), through });
            }
        }
        all
    }
}
