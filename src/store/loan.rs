//! How a move's destination is filled from the origin's store, so that the source is not read again.
//!
//! The borrower asks for one block at a time, and the lender remembers nothing. Once it has nothing more, or does not
//! answer, the borrower goes to the Reader for the rest.

use super::Effect;
use super::queue::{Body, Entry};
use super::subscription::{Subscription, set};
use crate::change::{Block, SpanId, Version};
use crate::protocol::{Link, Loan, ToStore};

impl Subscription {
    /// Answers with the span's next changes after `after`, about `limit` bytes of them.
    pub fn lend(&self, link: Link, span: SpanId, after: Version, limit: usize, out: &mut Vec<Effect>) {
        let mut loan = Loan::refused(link, after);
        if let Some((state, intake)) = self.spans.get(&span).and_then(|it| Some((it, self.intakes.get(&it.intake)?))) {
            loan.delivered = state.queue.settled().clone();
            let entries = state.queue.after(after.max(loan.delivered.end()));
            match (entries.clone().next(), Block::join(entries.clone().map_while(Entry::block), limit)) {
                (_, Some((block, count))) if count < entries.len() => (loan.block, loan.more) = (Some(block), true),
                (Some(Entry { body: Body::Disk(location), outline, .. }), _) => {
                    return out.push(Effect::Lend { loan, outline: outline.clone(), location: location.clone() });
                }
                (Some(_), None) => {}
                (_, last) => (loan.block, loan.through) = (last.map(|(block, _)| block), state.reach(intake).clone()),
            }
        }
        out.push(Effect::Store(link.node.store(), ToStore::Lent(loan)));
    }

    pub fn borrowed(&mut self, loan: Loan, out: &mut Vec<Effect>) {
        let Loan { link, after, delivered, block, through, more } = loan;
        let Some(intake) = self.intakes.get_mut(&link.intake).filter(|intake| intake.awaits(link, after)) else {
            return;
        };
        // A standby needs nothing that its origin has delivered.
        if delivered.end() > after {
            intake.advance(&Block::empty(delivered.clone()));
            for (span, state) in self.spans.iter_mut().filter(|(_, state)| state.intake == link.intake) {
                state.queue.skip_to(&delivered);
                set(&mut self.busy, *span, !state.queue.is_empty());
                set(&mut self.unfinished, *span, state.queue.ends_open() && state.blocked.is_none());
            }
        }
        for block in block.into_iter().chain([Block::empty(through)]) {
            let Some(intake) = self.intakes.get_mut(&link.intake) else { return };
            let before = intake.advance(&block);
            self.tally.history_in += block.bytes().len() as u64;
            self.distribute(link.intake, block, before);
        }
        self.intakes.entry(link.intake).and_modify(|intake| intake.answered(more, out));
    }
}
