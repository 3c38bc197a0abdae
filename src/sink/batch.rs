//! A run of one span's changes on its way to a sink or a host, and the acknowledgement that it is owed.

use std::sync::Arc;

use super::Lease;
use crate::actor::{Fence, Permit, Ticket};
use crate::change::{Block, Change, Version, Watermark};
use crate::error::Error;

/// Changes of one span, in commit order.
///
/// Call [`ack`](Self::ack) once they are durable, from any thread and in any order: only the unbroken run of
/// acknowledged batches counts. A batch that is dropped instead is delivered again, with all that followed it.
/// Those that a [`Sink`](super::Sink) holds count against the changefeed's `memory-quota`, and at that limit no
/// more arrive. A subscribing host may hold as many as it has memory for.
#[must_use = "a batch that is dropped without `ack` is delivered again"]
pub struct Batch {
    lease: Arc<Lease>,
    fence: Arc<Fence>,
    blocks: Vec<Block>,
    watermark: Watermark,
    /// Its stretch of the log ends inside a transaction, whose last changes so far may have been filtered out.
    is_open: bool,
    // Declared before the ticket, so that the bytes are free by the time the dispatcher hears of it.
    permit: Permit,
    ticket: Ticket,
}

impl Batch {
    pub(crate) fn new(
        lease: Arc<Lease>,
        fence: Arc<Fence>,
        blocks: Vec<Block>,
        end: Version,
        permit: Permit,
        ticket: Ticket,
    ) -> Self {
        let watermark = blocks.last().map(|block| block.watermark().clone()).unwrap_or_default();
        Self { lease, fence, blocks, is_open: end > watermark.end(), watermark, permit, ticket }
    }

    /// Stops counting the batch against the quota.
    pub(crate) fn without_permit(self) -> Self {
        Self { permit: Permit::default(), ..self }
    }

    /// The bytes that its changes take in memory.
    #[cfg(feature = "kafka")]
    pub(crate) fn weight(&self) -> usize {
        self.blocks.iter().map(Block::weight).sum()
    }

    /// The changes. An update that changes the key comes as a delete of the old key, then an insert whose
    /// `before` names it. There may be none, in a batch that only ends a transaction.
    #[inline]
    pub fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        self.source_changes().flat_map(Change::events)
    }

    /// The changes as the source made them, for a sink that can update a key in place.
    #[inline]
    pub fn source_changes(&self) -> impl Iterator<Item = Change<'_>> {
        self.blocks.iter().flat_map(Block::changes)
    }

    /// Whether the last change's transaction is complete. If not, it goes on in the span's next batch.
    /// Within a batch, a transaction ends where [`Change::position`] changes.
    pub fn ends_transaction(&self) -> bool {
        !self.is_open
    }

    /// With this batch the span has every transaction up to here.
    pub fn watermark(&self) -> &Watermark {
        &self.watermark
    }

    /// The span, and the epoch under which it is written.
    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// False once an earlier batch was dropped or the span was opened again, on any node, or this replica has ceased to be
    /// the active one. These changes will then come
    /// again in order, so a sink that queues batches must not write this one.
    pub fn is_current(&self) -> bool {
        self.ticket.is_current() && !self.is_fenced()
    }

    pub(crate) fn is_fenced(&self) -> bool {
        self.fence.admit(self.lease.epoch, || ()).is_none()
    }

    /// Passes the batch on, unless a later writer has opened the span. That writer waits until `pass` has returned.
    pub(crate) fn unless_fenced(self, pass: impl FnOnce(Self)) {
        self.fence.clone().admit(self.lease.epoch, || pass(self));
    }

    /// Reports the changes as durable.
    pub fn ack(self) {
        drop(self.permit);
        self.ticket.ack();
    }

    /// Reports that the changes could not be written, after [`Sink::write`](super::Sink::write) has returned.
    pub fn fail(self, error: Error) {
        drop(self.permit);
        self.ticket.fail(error);
    }
}

impl std::fmt::Debug for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.changes()).finish()
    }
}
