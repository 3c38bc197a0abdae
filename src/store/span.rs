//! One span in the store: its duty, its queue, and the Dispatcher that it is handed to.

use super::barrier::Suspension;
use super::holdings::Holdings;
use super::intake::Intake;
use super::queue::{Accounts, Queue};
use crate::actor::{Address, Permit, Time};
use crate::change::{Block, Change, NodeId, Position, Version, Watermark};
use crate::protocol::{Duty, Mode, Round, ToDispatcher};
use crate::sink::Takeover;

pub(super) struct Consumer {
    pub round: Round,
    pub dispatcher: Address<ToDispatcher>,
    /// The quota for the block that is being read from disk.
    pub loading: Option<Permit>,
    /// It is to be told when it has been handed all up to here.
    pub awaited: Option<Position>,
    pub suspension: Option<Suspension>,
}

pub(super) struct SpanState {
    pub duty: Duty,
    pub intake: u64,
    pub queue: Queue,
    pub held: Holdings,
    pub consumer: Option<Consumer>,
    /// Since when it has waited for the sink without an acknowledgement.
    pub stalled_since: Option<Time>,
    /// The sink has not opened it under its present epoch yet.
    pub opening: bool,
    /// Its Dispatcher may have a copy to make, before it takes any changes.
    pub copying: bool,
    /// It has said that it stopped.
    pub stopped: bool,
    /// A part of a split table takes nothing after this watermark, for this reason.
    pub blocked: Option<(Watermark, String)>,
    /// The key's columns, as a part of a split table first saw them.
    key: Option<Vec<String>>,
}

impl SpanState {
    pub fn new(duty: Duty, intake: u64, copying: bool) -> Self {
        let queue = Queue::new(duty.start.clone());
        let held = Holdings::default();
        Self {
            duty,
            intake,
            queue,
            held,
            consumer: None,
            stalled_since: None,
            opening: false,
            copying,
            stopped: false,
            blocked: None,
            key: None,
        }
    }

    /// Blocks a part of a split table before a block with a change that only the whole table can deliver.
    /// Every part sees that change, whatever its key, so all stop short of it.
    pub fn inspect(&mut self, block: &Block, before: &Watermark, in_target: impl Fn(Version) -> bool) {
        let Some((table, name)) =
            self.duty.span.tables.first().filter(|_| !self.duty.span.is_whole() && self.blocked.is_none())
        else {
            return;
        };
        let cursor = self.queue.cursor();
        let mut changes = block.changes().filter(|change| change.table().id == *table && change.version() > cursor);
        let obstacle = changes.by_ref().take_while(|change| in_target(change.version())).find_map(|change| {
            let key = || change.table().columns.iter().filter(|column| column.key).map(|column| &column.name);
            let same_key = self.key.get_or_insert_with(|| key().cloned().collect()).iter().eq(key());
            change.needs_whole_table().or((!same_key).then_some("a new key"))
        });
        self.blocked = obstacle.map(|what| (before.clone(), format!("{name} is split, and has met {what}")));
    }

    /// As much of the change as is this span's, and new to it.
    #[inline]
    pub fn part_of<'a>(&self, change: Change<'a>) -> Option<Change<'a>> {
        let (span, cursor) = (&self.duty.span, self.queue.cursor());
        if span.is_whole() {
            return (change.version() > cursor).then_some(change);
        }
        self.blocked
            .is_none()
            .then(|| change.select(|hash, version| version > cursor && span.hashes.contains(&hash)))?
    }

    /// The block without what the sink has already, from this writer or from earlier ones.
    pub fn undelivered(&self, block: Block) -> Block {
        self.held.rest_of(block.after(self.queue.settled().end()))
    }

    /// What holds its checkpoint below its intake's watermark.
    pub fn hold(&self) -> Option<&Watermark> {
        self.queue.checkpoint().or(self.blocked.as_ref().map(|(before, _)| before))
    }

    /// It has been given all its changes up to here.
    pub fn reach<'a>(&'a self, intake: &'a Intake) -> &'a Watermark {
        self.blocked.as_ref().map_or(intake.watermark(), |(before, _)| before)
    }

    /// What the next writer must assume, now that `node` has nothing in flight.
    pub fn takeover(&self, node: NodeId) -> Takeover {
        match self.consumer {
            Some(_) if !self.queue.is_mid_transaction() && self.is_altering().is_none() => Takeover::Clean,
            Some(_) => Takeover::from([]),
            None => Takeover::from(self.duty.takeover.rivals().iter().filter(|_| self.opening).copied().chain([node])),
        }
    }

    pub fn is_in_flight(&self) -> bool {
        let is_loading = || self.consumer.as_ref().is_some_and(|consumer| consumer.loading.is_some());
        self.is_altering().unwrap_or_else(|| self.queue.has_in_flight() || is_loading())
    }

    /// Whether a sink that is still there has part of a transaction, and can get the rest.
    pub fn owes_transaction(&self) -> bool {
        let has_more = self.blocked.is_none() || self.queue.next_waiting().is_some();
        self.consumer.is_some() && self.queue.is_mid_transaction() && has_more && self.is_altering().is_none()
    }

    pub fn may_hand_out(&self, draining: bool) -> bool {
        match self.duty.mode {
            Mode::Standby => false,
            Mode::Active if !draining => true,
            Mode::Active | Mode::Stopping => !self.stopped && self.queue.is_mid_transaction(),
        }
    }

    /// Ends the round, and takes back what it has not acknowledged.
    pub fn dismiss(&mut self, accounts: &Accounts) {
        self.consumer = None;
        self.queue.replay_unacknowledged(accounts);
    }
}
