//! A subscription's end of its link to the Reader: it grants credit, and starts over from its cursor at any gap.

use std::sync::Arc;

use super::Effect;
use crate::actor::Address;
use crate::change::{Block, TableId, Version, Watermark};
use crate::error::Error;
use crate::protocol::{Count, Link, NodeId, RunId, Share, Stage, ToReader};

/// Whether the store takes more for a subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Room {
    Free,
    /// Not until the disk has caught up with memory.
    Soon,
    /// Not until its sink has worked off much of what it has.
    Detached,
}

pub(super) struct Intake {
    reader: Address<ToReader>,
    link: Link,
    run: RunId,
    tables: Arc<[TableId]>,
    /// The most credit that is ever outstanding.
    window: u64,
    /// Everything up to here has been received.
    cursor: Version,
    watermark: Watermark,
    serving: Option<u64>,
    /// Counted from the start of the link.
    blocks: u64,
    bytes: u64,
    limit: u64,
    room: Room,
    catching_up: bool,
    fault: Option<Error>,
}

impl Intake {
    /// `first_attempt` leaves room above it, and is above every attempt of an earlier intake for the share.
    pub fn new(node: NodeId, share: &Share, first_attempt: u64, window: usize, out: &mut Vec<Effect>) -> Self {
        let mut intake = Self {
            reader: share.plan.source.reader(),
            link: Link { node, share: share.id, attempt: first_attempt },
            run: share.plan.run.clone(),
            tables: share.spans.iter().flat_map(|span| &span.tables).map(|(table, _)| *table).collect(),
            window: window as u64,
            cursor: share.start.end(),
            watermark: share.start.clone(),
            serving: None,
            blocks: 0,
            bytes: 0,
            limit: 0,
            room: Room::Free,
            catching_up: false,
            fault: None,
        };
        intake.subscribe(out);
        intake
    }

    pub fn watermark(&self) -> &Watermark {
        &self.watermark
    }

    pub fn room(&self) -> Room {
        self.room
    }

    pub fn fault(&self) -> Option<&Error> {
        self.fault.as_ref()
    }

    /// Why changes are late in coming, if they are.
    pub fn stage(&self) -> Option<Stage> {
        self.fault.as_ref().map(|_| Stage::Source).or(self.catching_up.then_some(Stage::CatchUp))
    }

    fn subscribe(&mut self, out: &mut Vec<Effect>) {
        self.link.attempt += 1;
        (self.serving, self.blocks, self.bytes) = (None, 0, 0);
        self.limit = if self.room == Room::Free { self.window } else { 0 };
        let Self { link, cursor, limit, .. } = *self;
        let (run, tables, resume) = (self.run.clone(), self.tables.clone(), self.watermark.clone());
        self.send(ToReader::Subscribe { link, run, tables, cursor, resume, limit }, out);
    }

    pub fn unsubscribe(&self, out: &mut Vec<Effect>) {
        self.send(ToReader::Unsubscribe { link: self.link }, out);
    }

    /// Asks again for all that follows `from`.
    pub fn rewind(&mut self, from: Watermark, out: &mut Vec<Effect>) {
        if from.end() < self.cursor {
            (self.cursor, self.watermark) = (from.end(), from);
            self.subscribe(out);
        }
    }

    /// Whether a message of the Reader's follows right on the last block. After a gap it starts over.
    fn follows(&mut self, link: Link, count: Count, out: &mut Vec<Effect>) -> bool {
        if link != self.link {
            return false;
        }
        if *self.serving.get_or_insert(count.serving) != count.serving || count.blocks > self.blocks {
            self.subscribe(out);
            return false;
        }
        count.blocks == self.blocks
    }

    /// If the block is the link's next, returns the watermark that it follows.
    pub fn accept(&mut self, link: Link, count: Count, block: &Block, out: &mut Vec<Effect>) -> Option<Watermark> {
        if !self.follows(link, count, out) {
            return None;
        }
        let before = self.watermark.clone();
        self.blocks += 1;
        self.bytes += block.weight() as u64;
        self.cursor = self.cursor.max(block.outline().end());
        self.watermark.advance(block.watermark());
        Some(before)
    }

    pub fn standing(
        &mut self,
        link: Link,
        count: Count,
        catching_up: bool,
        fault: Option<Error>,
        out: &mut Vec<Effect>,
    ) {
        if self.follows(link, count, out) {
            (self.catching_up, self.fault) = (catching_up, fault);
        }
    }

    pub fn lost(&mut self, link: Link, out: &mut Vec<Effect>) {
        if link == self.link {
            self.subscribe(out);
        }
    }

    /// Tops the credit up once half of it is used. A probe is sent in any case.
    pub fn grant(&mut self, room: Room, probe: bool, out: &mut Vec<Effect>) {
        let was_detached = std::mem::replace(&mut self.room, room) == Room::Detached;
        let detached = room == Room::Detached;
        let top_up = room == Room::Free && self.limit <= self.bytes + self.window / 2;
        if top_up {
            self.limit = self.bytes + self.window;
        }
        if top_up || probe || detached != was_detached {
            self.send(ToReader::Credit { link: self.link, limit: self.limit, detached, probe }, out);
        }
    }

    fn send(&self, mail: ToReader, out: &mut Vec<Effect>) {
        out.push(Effect::Reader(self.reader.clone(), mail));
    }
}
