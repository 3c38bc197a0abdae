//! The store's part in a copy: it admits the rows as it does a catch-up, and says when the stream has passed their views.

use std::time::Duration;

use super::admission::Admission;
use super::intake::Room;
use super::subscription::Subscription;
use super::{Effect, gauge};
use crate::actor::Address;
use crate::protocol::{Answer, CatchUp, CatchUpStage, Round, ToDispatcher};

/// A Dispatcher's wish to write so many bytes.
pub(super) struct Load {
    number: u64,
    dispatcher: Address<ToDispatcher>,
    bytes: usize,
}

impl Subscription {
    pub fn ask_to_copy(&mut self, round: Round, dispatcher: Address<ToDispatcher>, bytes: usize) {
        if let Some(state) = self.spans.get_mut(&round.span).filter(|state| state.duty.epoch == round.epoch) {
            state.opening = false;
            self.loads.push_back(Load { number: round.number, dispatcher, bytes });
        }
    }

    pub fn is_copying(&self) -> bool {
        self.intakes.values().any(|intake| intake.copying > 0)
    }

    pub fn admit_copies(&mut self, admission: &mut Admission, out: &mut Vec<Effect>) {
        while let Some(Load { number, dispatcher, bytes }) =
            self.loads.pop_front_if(|load| load.bytes == 0 || admission.room() != Room::Throttled)
        {
            admission.charge(bytes);
            self.tally.history_in += bytes as u64;
            self.copied += bytes as u64;
            out.push(Effect::Dispatcher(dispatcher, ToDispatcher::Answer { number, answer: Answer::Go }));
        }
    }

    pub fn report_copies(&mut self, period: Duration) -> Option<CatchUp> {
        let rate = gauge::rate(std::mem::take(&mut self.copied), period);
        let spans = self.intakes.values().map(|intake| intake.copying).sum();
        let stage = if self.loads.is_empty() { CatchUpStage::Copying } else { CatchUpStage::Throttled };
        let changefeed = self.plan.run.changefeed.to_string();
        (spans > 0).then_some(CatchUp { changefeed, spans, stage, rate, behind: None, offsets_left: 0 })
    }

    /// Tells each Dispatcher that waits for a position, once it has been handed whole transactions up to there.
    pub fn tell_reached(&mut self, out: &mut Vec<Effect>) {
        self.awaiting.retain(|span| {
            let Some(state) = self.spans.get_mut(span) else { return false };
            let (Some(intake), Some(consumer)) = (self.intakes.get(&state.intake), &mut state.consumer) else {
                return false;
            };
            let position = state.queue.next_waiting().map_or(intake.watermark(), |next| &next.before).position;
            let position = self.plan.target.map_or(position, |target| target.min(position));
            if consumer.awaited.take_if(|it| position >= *it && !state.queue.is_mid_transaction()).is_some() {
                let reached = ToDispatcher::Reached { round: consumer.round.number, position };
                out.push(Effect::Dispatcher(consumer.dispatcher.clone(), reached));
            }
            consumer.awaited.is_some()
        });
    }
}
