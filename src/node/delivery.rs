//! One round of a Dispatcher: the blocks that the store has handed it, on their way into batches.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use super::alteration::Origin;
use super::layouts::{Found, Layouts};
use super::shaper::Shaper;
use crate::actor::{AckedPrefix, Fence, Permit, Task};
use crate::change::{Block, Op, Position, TableId, Version, Watermark};
use crate::error::Result;
use crate::protocol::Round;
use crate::sink::{Batch, Lease};

/// A block, with what to acknowledge for it.
pub(super) struct Parcel {
    pub block: Block,
    pub end: Version,
    pub permit: Permit,
    /// If it is a schema change.
    pub origin: Option<Origin>,
    /// All that must come before it or within it has been put there.
    pub is_examined: bool,
}

impl Parcel {
    pub fn new(block: Block, end: Version, permit: Permit) -> Self {
        Self {
            origin: (block.lone_op() == Some(Op::Ddl)).then_some(Origin::Log),
            block,
            end,
            permit,
            is_examined: false,
        }
    }

    fn made(block: Block, end: Version) -> Self {
        Self { is_examined: true, ..Self::new(block, end, Permit::default()) }
    }
}

pub(super) enum Arrival {
    Block(Parcel),
    Reached(Position),
}

/// What a round has to do next.
pub(super) enum Next {
    /// With its operation, if it stands alone.
    Write(Batch, Option<Op>),
    Alter {
        parcel: Parcel,
        origin: Origin,
        is_at_rest: bool,
    },
    /// Find out whether a schema change must come within the first block.
    Examine(Block),
    /// Find out about the schema change that a quiet table has had.
    Inquire(TableId),
}

/// Dropping it closes the round.
pub(super) struct Delivery {
    pub round: Round,
    pub prefix: Rc<AckedPrefix>,
    /// What must pass the seam or await a copy's end, and all that came after it.
    pub arrived: VecDeque<Arrival>,
    pub is_sewing: bool,
    pub waiting: VecDeque<Parcel>,
    pub watching: Option<Task>,
    /// A batch was dropped, and all before it are acknowledged.
    pub ended: bool,
    /// None where the source's log has the schema changes.
    pub layouts: Option<Rc<Layouts>>,
    pub due: BTreeSet<TableId>,
    /// That of the last batch, and where that batch ended.
    pub watermark: Watermark,
    end: Version,
    /// The last batch must be acknowledged before another is written.
    barrier: bool,
    close: Option<Box<dyn FnOnce()>>,
}

impl Drop for Delivery {
    fn drop(&mut self) {
        self.close.take().into_iter().for_each(|close| close());
    }
}

impl Delivery {
    /// The sink has all up to `end` from the round before.
    pub fn new(round: Round, is_polled: bool, end: Version, close: impl FnOnce() + 'static) -> Self {
        let (arrived, is_sewing, waiting, watching, ended, due, watermark, barrier) = Default::default();
        let (prefix, layouts) = (Rc::new(AckedPrefix::new()), is_polled.then(Rc::default));
        let close = Some(Box::new(close) as _);
        Self {
            round,
            prefix,
            arrived,
            is_sewing,
            waiting,
            watching,
            ended,
            layouts,
            due,
            watermark,
            end,
            barrier,
            close,
        }
    }

    /// The position of the transaction of which the sink has only a part.
    fn open(&self) -> Option<Position> {
        (self.end != Version::end_of(self.end.position) && self.end != Version::default()).then_some(self.end.position)
    }

    fn is_plain(&self, parcel: &Parcel) -> bool {
        parcel.origin.is_none()
            && (parcel.is_examined || self.layouts.as_ref().is_none_or(|it| !it.concerns(&parcel.block)))
    }

    /// A batch takes up to `most` bytes.
    pub fn next(
        &mut self,
        (lease, fence): (Arc<Lease>, Arc<Fence>),
        most: usize,
        mut shaper: Option<&mut Shaper>,
    ) -> Result<Option<Next>> {
        if self.prefix.is_broken() || self.barrier && !self.prefix.is_settled() {
            return Ok(None);
        }
        if self.open().is_none()
            && self.waiting.front().is_none_or(|it| it.origin.is_none())
            && let Some(table) = self.due.pop_first()
        {
            return Ok(Some(Next::Inquire(table)));
        }
        let Some(first) = self.waiting.front() else { return Ok(None) };
        let (lone, watermark) = (first.block.lone_op(), first.block.watermark().clone());
        if first.origin.is_some() && self.open().is_some_and(|open| open <= watermark.position) {
            // The sink learns that the transaction before it has ended.
            self.waiting[0].is_examined = true;
            self.waiting.push_front(Parcel::made(Block::empty(watermark.clone()), watermark.end()));
        } else if lone.is_some() && !self.prefix.is_settled() {
            return Ok(None);
        } else if let Some(origin) = first.origin {
            let is_at_rest =
                origin == Origin::Quiet || origin == Origin::Log && !first.is_examined && self.open().is_none();
            self.end = self.end.max(first.end);
            return Ok(self.waiting.pop_front().map(|parcel| Next::Alter { parcel, origin, is_at_rest }));
        } else if !self.is_plain(first) {
            return Ok(Some(Next::Examine(first.block.clone())));
        }
        let (mut bytes, mut blocks, mut permit) = (0, Vec::<Block>::new(), Permit::default());
        while let Some(next) = self.waiting.front() {
            let is_apart =
                || blocks[0].outline().alone || next.block.outline().alone || bytes + next.block.weight() > most;
            if !blocks.is_empty() && (is_apart() || !self.is_plain(next)) {
                break;
            }
            let Some(Parcel { block, end, permit: its_permit, .. }) = self.waiting.pop_front() else { break };
            (bytes, self.end) = (bytes + block.weight(), end);
            permit.absorb(its_permit);
            blocks.push(if let Some(shaper) = &mut shaper { shaper.apply(&block)? } else { block });
        }
        let lone = blocks.first().and_then(Block::lone_op);
        self.barrier = lone.is_some();
        let batch = Batch::new(lease, fence, blocks, self.end, permit, self.prefix.issue(self.end));
        self.watermark.advance(batch.watermark());
        Ok(Some(Next::Write(batch, lone)))
    }

    /// Cuts the first block where a schema change was found, and puts that in between.
    pub fn examined(&mut self, found: Option<Found>) {
        let Some(first) = self.waiting.front_mut() else { return };
        first.is_examined = found.is_none();
        let Some(Found { step, before, commit_micros }) = found else { return };
        let (earlier, cut) = (
            first.block.before(before, commit_micros),
            Version { ordinal: before.ordinal.saturating_sub(1), ..before },
        );
        first.block = first.block.clone().after(cut);
        let ddl = Block::ddl(&step.table, step.version, commit_micros, earlier.watermark().clone());
        self.waiting.push_front(Parcel { origin: Some(Origin::Found), ..Parcel::made(ddl, cut) });
        if !earlier.is_empty() {
            let end = earlier.outline().end();
            self.waiting.push_front(Parcel::made(earlier, end));
        }
    }

    /// Puts a quiet table's schema change first.
    pub fn insert(&mut self, ddl: Block) {
        self.waiting.push_front(Parcel { origin: Some(Origin::Quiet), ..Parcel::made(ddl, Version::default()) });
    }

    /// Frees the quota that its blocks hold, for other spans, until the result is called.
    pub fn lapse(&mut self) -> impl FnOnce(&mut Self) + use<> {
        let lapsed = Vec::from_iter(self.parcels().map(|parcel| parcel.permit.lapse()));
        |this| this.parcels().zip(lapsed).for_each(|(parcel, take)| parcel.permit.absorb(take()))
    }

    fn parcels(&mut self) -> impl Iterator<Item = &mut Parcel> {
        let arrived =
            self.arrived.iter_mut().filter_map(|it| if let Arrival::Block(parcel) = it { Some(parcel) } else { None });
        self.waiting.iter_mut().chain(arrived)
    }
}
