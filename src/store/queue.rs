//! One span's blocks in commit order, from the start of its first unfinished transaction.
//!
//! ```text
//! [ acknowledged, transaction unfinished | handed out | waiting ]
//! 0                                    acked        handed
//! ```

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;

use super::segments::Location;
use crate::actor::{Budget, Permit, Time};
use crate::change::{Block, Outline, Version, Watermark};

/// Small blocks are joined up to this size on their way to disk, which keeps the index small.
const RECORD_BYTES: usize = 512 << 10;

/// The budgets that an intake's blocks count against.
pub(super) struct Accounts {
    /// The node's memory.
    pub memory: Budget,
    /// Blocks that wait to be handed out, wherever they are.
    pub waiting: Budget,
}

pub(super) enum Body {
    Memory {
        bytes: Bytes,
        writing: bool,
        _permit: Permit,
    },
    Disk(Location),
    /// Given up; only the source has it.
    Gone,
}

pub(super) struct Entry {
    pub outline: Arc<Outline>,
    pub body: Body,
    pub weight: usize,
    pub handed_at: Time,
    /// The span's checkpoint while this is its first unacknowledged block.
    pub before: Watermark,
    account: Permit,
}

impl Entry {
    fn new(block: &Block, before: Watermark, accounts: &Accounts) -> Self {
        let weight = block.weight();
        let body = Body::Memory { bytes: block.bytes().clone(), writing: false, _permit: accounts.memory.take(weight) };
        Self {
            outline: block.outline().clone(),
            body,
            weight,
            handed_at: Time::ZERO,
            before,
            account: accounts.waiting.take(weight),
        }
    }

    fn can_spill(&self) -> bool {
        matches!(self.body, Body::Memory { writing: false, .. })
    }

    pub fn block(&self) -> Option<Block> {
        let Body::Memory { bytes, .. } = &self.body else { return None };
        Some(Block::from_parts(self.outline.clone(), bytes.clone()))
    }

    fn give_up(&mut self) {
        (self.body, self.account) = (Body::Gone, Permit::default());
    }
}

pub(super) struct Queue {
    entries: VecDeque<Entry>,
    acked: usize,
    handed: usize,
    /// The span has been given every change up to here.
    cursor: Version,
    /// The sink has every change up to here for good, and never gets one again.
    settled: Watermark,
}

impl Queue {
    pub fn new(start: Watermark) -> Self {
        Self { entries: VecDeque::new(), acked: 0, handed: 0, cursor: start.end(), settled: start }
    }

    pub fn cursor(&self) -> Version {
        self.cursor
    }

    pub fn settled(&self) -> &Watermark {
        &self.settled
    }

    /// The blocks that reach beyond `version`.
    pub fn after(&self, version: Version) -> impl ExactSizeIterator<Item = &Entry> + Clone {
        self.entries.range(self.entries.partition_point(|entry| entry.outline.end() <= version)..)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_in_flight(&self) -> bool {
        self.handed > self.acked
    }

    /// Whether the sink has been handed part of a transaction.
    pub fn is_mid_transaction(&self) -> bool {
        self.last_handed().is_some_and(|entry| entry.outline.is_open())
    }

    fn last_handed(&self) -> Option<&Entry> {
        self.entries.get(self.handed.checked_sub(1)?)
    }

    /// The span's checkpoint, if it has anything unacknowledged.
    pub fn checkpoint(&self) -> Option<&Watermark> {
        self.entries.get(self.acked).map(|entry| &entry.before)
    }

    pub fn push(&mut self, block: &Block, before: Watermark, accounts: &Accounts) {
        self.cursor = block.outline().end();
        self.entries.push_back(Entry::new(block, before, accounts));
    }

    pub fn next_waiting(&self) -> Option<&Entry> {
        self.entries.get(self.handed)
    }

    pub fn mark_handed(&mut self, kept: &Budget, now: Time) {
        if let Some(entry) = self.entries.get_mut(self.handed) {
            (entry.account, entry.handed_at) = (kept.take(entry.weight), now);
            self.handed += 1;
        }
    }

    /// Whether its newest block ends inside a transaction.
    pub fn ends_open(&self) -> bool {
        self.entries.back().is_some_and(|entry| entry.outline.is_open())
    }

    /// Somebody has delivered all up to `start`. Nothing may be in flight.
    pub fn skip_to(&mut self, start: &Watermark) {
        self.settled.advance(start);
        self.cursor = self.cursor.max(start.end());
        while self.entries.pop_front_if(|entry| entry.outline.end() <= self.settled.end()).is_some() {
            (self.acked, self.handed) = (self.acked.saturating_sub(1), self.handed.saturating_sub(1));
        }
        self.entries
            .iter_mut()
            .take_while(|entry| entry.before.position < start.position)
            .for_each(|entry| entry.before.advance(start));
    }

    /// Records an acknowledgement, shows each block that it covers, and deletes what no replay can need.
    pub fn ack(&mut self, through: Version, mut each: impl FnMut(&Entry)) {
        while let Some(entry) =
            self.entries.get(self.acked).filter(|e| self.has_in_flight() && e.outline.end() <= through)
        {
            each(entry);
            self.settled.advance(&entry.outline.watermark);
            self.acked += 1;
        }
        while self.acked > 0 && self.entries.pop_front_if(|entry| entry.outline.end() <= self.settled.end()).is_some() {
            self.acked -= 1;
            self.handed -= 1;
        }
    }

    /// Takes back what was handed out and not acknowledged.
    pub fn replay_unacknowledged(&mut self, accounts: &Accounts) {
        for entry in self.entries.range_mut(self.acked..self.handed) {
            entry.account = accounts.waiting.take(entry.weight);
        }
        self.handed = self.acked;
    }

    /// Also takes back the acknowledged part of an unfinished transaction.
    pub fn replay_transactions(&mut self, accounts: &Accounts) {
        self.acked = 0;
        self.replay_unacknowledged(accounts);
    }

    /// Drops all waiting blocks, and returns where the source must be read from to get them again.
    pub fn forget_waiting(&mut self) -> Option<Watermark> {
        let before = self.next_waiting()?.before.clone();
        self.cursor = self.last_handed().map_or(before.end(), |entry| entry.outline.end());
        self.entries.truncate(self.handed);
        Some(before)
    }

    /// Gives up the acknowledged part of an unfinished transaction. One entry stays to stand for all of it.
    pub fn give_up_acknowledged(&mut self) {
        let Some(dropped) = self.acked.checked_sub(1) else { return };
        let before = self.entries.drain(..dropped).next().map(|first| first.before);
        (self.acked, self.handed) = (1, self.handed - dropped);
        if let Some(entry) = self.entries.front_mut() {
            entry.give_up();
            entry.before = before.unwrap_or_else(|| entry.before.clone());
        }
    }

    /// Gives up the store's copy of what is in flight.
    pub fn give_up_in_flight(&mut self) {
        let in_flight = self.entries.range_mut(self.acked..self.handed).rev();
        in_flight.take_while(|entry| !matches!(entry.body, Body::Gone)).for_each(Entry::give_up);
    }

    /// The newest waiting blocks, as far back as they are only in memory.
    fn spillable(&self) -> impl Iterator<Item = &Entry> {
        self.entries.range(self.handed..).rev().take_while(|entry| entry.can_spill())
    }

    pub fn spillable_bytes(&self) -> usize {
        self.spillable().map(|entry| entry.weight).sum()
    }

    /// Joins the spillable blocks into records and offers each, oldest first, until `write` declines one.
    pub fn spill(&mut self, accounts: &Accounts, mut write: impl FnMut(Version, &Bytes) -> bool) {
        let mut loose = self.entries.split_off(self.entries.len() - self.spillable().count());
        while let Some(mut entry) = take_record(&mut loose, accounts) {
            let accepted = match &mut entry.body {
                Body::Memory { bytes, writing, .. } => {
                    *writing = write(entry.outline.end(), bytes);
                    *writing
                }
                Body::Disk(_) | Body::Gone => true,
            };
            self.entries.push_back(entry);
            if !accepted {
                break;
            }
        }
        self.entries.append(&mut loose);
    }

    /// The record of `bytes` that ends at `end` is on disk now, or could not be written.
    pub fn written(&mut self, end: Version, record: &Bytes, location: Option<Location>) {
        let index = self.entries.partition_point(|entry| entry.outline.end() < end);
        let Some(entry) = self.entries.get_mut(index) else { return };
        // After a rewind another block may end at the same place.
        let Body::Memory { bytes, writing, .. } = &mut entry.body else { return };
        if !*writing || !std::ptr::eq(bytes.as_ref(), record.as_ref()) {
            return;
        }
        match location {
            Some(location) => entry.body = Body::Disk(location),
            None => *writing = false,
        }
    }
}

/// Takes one or more entries off the front, as one.
fn take_record(loose: &mut VecDeque<Entry>, accounts: &Accounts) -> Option<Entry> {
    let (block, count) = Block::join(loose.iter().map_while(Entry::block), RECORD_BYTES)?;
    let first = loose.drain(..count).next()?;
    Some(Entry::new(&block, first.before, accounts))
}
