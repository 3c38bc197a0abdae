//! A link to the Reader, for some of a subscription's spans: it grants credit, and starts over from its cursor at any gap.

use std::sync::Arc;
use std::time::Duration;

use super::Effect;
use super::queue::Accounts;
use super::route::Routes;
use crate::actor::{Address, Budget};
use crate::change::{Block, Position, SpanId, TableId, Version, Watermark};
use crate::error::{Class, Error};
use crate::protocol::{
    CatchUp, CatchUpStage, Count, Link, NodeId, Plan, Roll, Stage, Standing, ToReader, ToStore, Transit,
};

/// What all intakes of a store have in common.
pub(super) struct Terms {
    pub node: NodeId,
    pub memory: Budget,
    /// The most credit that is ever outstanding on a link, and also the backlog that it may always have.
    pub window: usize,
}

/// Whether the store takes more on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Room {
    Free,
    /// One block at a time, so that live traffic never waits behind more than that.
    Paced,
    /// Not until the catch-up's next turn.
    Throttled,
    /// Not until the disk has caught up with memory.
    Soon,
    /// Not until its backlog is down to this.
    Detached(usize),
    /// Not until its changefeed is resumed.
    Paused,
}

/// A lender that has not answered is asked again after the first of these ticks, and given up after the second.
const LOAN_TICKS: (u32, u32) = (2, 20);

/// A live link that has credit and gets nowhere for this long is reported as waiting for the source.
const NEGLECT_TICKS: u32 = 20;

/// Another store, which fills an intake before the Reader does.
struct Lender {
    node: NodeId,
    span: SpanId,
    /// For how many ticks it has owed an answer.
    asked: Option<u32>,
}

/// A link that loses all its blocks starts over once in a tick, or the store and the Reader would do nothing else.
#[derive(Clone, Copy, PartialEq)]
enum Retry {
    Allowed,
    Spent,
    Due,
}

pub(super) struct Intake {
    pub routes: Routes,
    pub accounts: Accounts,
    reader: Address<ToReader>,
    lender: Option<Lender>,
    link: Link,
    /// As the Reader was last told.
    tables: Arc<[TableId]>,
    roll: Arc<Roll>,
    mended: Arc<[(TableId, Position)]>,
    /// How many of its spans wait for a copy.
    pub copying: usize,
    spans: usize,
    standbys: usize,
    window: u64,
    /// Everything up to here has been received.
    cursor: Version,
    watermark: Watermark,
    serving: Option<u64>,
    /// Counted from the start of the link.
    blocks: u64,
    bytes: u64,
    limit: u64,
    /// Since the last load report.
    unreported: u64,
    room: Room,
    standing: Option<Standing>,
    /// Since it last got further, or heard that there is nothing more.
    idle_ticks: u32,
    retry: Retry,
}

impl Intake {
    /// It subscribes once it is given spans to [`feed`](Self::feed).
    pub fn new(id: u64, plan: &Plan, start: Watermark, lender: Option<(NodeId, SpanId)>, terms: &Terms) -> Self {
        Self {
            routes: Routes::default(),
            accounts: Accounts { memory: terms.memory.clone(), waiting: Budget::new(usize::MAX) },
            reader: plan.source.reader(),
            lender: lender.map(|(node, span)| Lender { node, span, asked: None }),
            link: Link { node: terms.node, run: plan.run.number, intake: id, attempt: 0 },
            tables: Arc::new([]),
            roll: plan.roll.clone(),
            mended: plan.copies.iter().map(|(table, copy)| (*table, copy.order.from.position)).collect(),
            copying: 0,
            spans: 0,
            standbys: 0,
            window: terms.window as u64,
            cursor: start.end(),
            watermark: start,
            serving: None,
            blocks: 0,
            bytes: 0,
            limit: 0,
            unreported: 0,
            room: Room::Free,
            standing: None,
            idle_ticks: 0,
            retry: Retry::Allowed,
        }
    }

    pub fn feed(&mut self, routes: Routes, spans: usize, standbys: usize, out: &mut Vec<Effect>) {
        let old = std::mem::replace(&mut self.tables, routes.tables());
        (self.routes, self.spans, self.standbys) = (routes, spans, standbys);
        if self.lender.is_some() && !self.feeds_writers() {
            return;
        }
        if self.link.attempt == 0 || self.tables.iter().any(|table| old.binary_search(table).is_err()) {
            self.subscribe(out);
        } else if self.tables.len() < old.len() {
            self.send(ToReader::Narrow { link: self.link, tables: self.tables.clone() }, out);
        }
    }

    pub fn cursor(&self) -> Version {
        self.cursor
    }

    pub fn watermark(&self) -> &Watermark {
        &self.watermark
    }

    pub fn room(&self) -> Room {
        self.room
    }

    pub fn backlog(&self) -> usize {
        self.accounts.waiting.used()
    }

    pub fn feeds_writers(&self) -> bool {
        self.spans > self.standbys
    }

    pub fn is_initializing(&self) -> bool {
        self.standing.is_none()
    }

    pub fn is_catching_up(&self) -> bool {
        self.standing.as_ref().is_some_and(|standing| standing.live != Some(true) && !standing.is_at_horizon)
    }

    pub fn can_join(&self) -> bool {
        !self.is_initializing() && self.stage().is_none() && self.standbys + self.copying == 0 && self.backlog() == 0
    }

    pub fn fault(&self) -> Option<&Error> {
        self.standing.as_ref()?.fault.as_ref()
    }

    pub fn horizon(&self) -> Option<&Watermark> {
        self.standing.as_ref().filter(|standing| standing.is_at_horizon).map(|_| &self.watermark)
    }

    /// Why changes are late in coming, if they are.
    pub fn stage(&self) -> Option<Stage> {
        if self.horizon().is_some() {
            return Some(Stage::Barrier);
        }
        let unserved = self.fault().is_some() || self.is_initializing() || self.is_neglected();
        unserved.then_some(Stage::Source).or(self.is_catching_up().then_some(Stage::CatchUp))
    }

    fn is_neglected(&self) -> bool {
        self.idle_ticks > NEGLECT_TICKS && !self.is_catching_up()
    }

    /// How a standby on this intake is doing.
    pub fn warmth(&self) -> Transit {
        if let Some(error) = self.fault().filter(|error| error.class() == Class::Halt) {
            return Transit::Starved(error.clone());
        }
        let resolved = self.watermark.position;
        if self.is_initializing() {
            return Transit::Filling(resolved);
        }
        let at_head = self.standing.as_ref().is_some_and(|standing| resolved >= standing.head.position);
        Transit::Standby {
            resolved,
            live: at_head && self.stage().is_none() || self.horizon().is_some(),
            full: matches!(self.room, Room::Detached(_)),
        }
    }

    /// Its progress over the `period` since the last call, if it is catching up.
    pub fn report(&mut self, changefeed: &str, period: Duration) -> Option<CatchUp> {
        let rate = super::gauge::rate(std::mem::take(&mut self.unreported), period);
        let standing = self.standing.as_ref().filter(|_| self.is_catching_up())?;
        let stage = match self.room {
            Room::Detached(_) | Room::Paused => CatchUpStage::Detached,
            _ if standing.live.is_none() || standing.fault.is_some() => CatchUpStage::Waiting,
            Room::Paced | Room::Throttled => CatchUpStage::Throttled,
            Room::Free | Room::Soon => CatchUpStage::Reading,
        };
        let (here, head) = (&self.watermark, &standing.head);
        let behind = Duration::from_micros(head.time_micros.saturating_sub(here.time_micros).max(0).cast_unsigned());
        let offsets_left = head.position.offset().saturating_sub(here.position.offset());
        let behind = (here.time_micros != 0 && head.time_micros != 0).then_some(behind);
        Some(CatchUp { changefeed: changefeed.to_owned(), spans: self.spans, stage, rate, behind, offsets_left })
    }

    fn subscribe(&mut self, out: &mut Vec<Effect>) {
        self.lender = None;
        self.link.attempt += 1;
        self.standing.iter_mut().for_each(|standing| standing.is_at_horizon = false);
        (self.serving, self.blocks, self.bytes) = (None, 0, 0);
        self.limit = self.credit();
        let Self { link, cursor, limit, .. } = *self;
        let (tables, resume, standby) = (self.tables.clone(), self.watermark.clone(), !self.feeds_writers());
        self.send(
            ToReader::Subscribe {
                link,
                tables,
                roll: self.roll.clone(),
                mended: self.mended.clone(),
                cursor,
                resume,
                limit,
                standby,
            },
            out,
        );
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
            self.start_over(out);
            return false;
        }
        count.blocks == self.blocks
    }

    fn start_over(&mut self, out: &mut Vec<Effect>) {
        if self.retry == Retry::Allowed || self.blocks > 0 {
            self.retry = Retry::Spent;
            self.subscribe(out);
        } else {
            self.retry = Retry::Due;
        }
    }

    /// If the block is the link's next, returns the watermark that it follows.
    pub fn accept(&mut self, link: Link, count: Count, block: &Block, out: &mut Vec<Effect>) -> Option<Watermark> {
        if !self.follows(link, count, out) {
            return None;
        }
        self.blocks += 1;
        self.bytes += block.weight() as u64;
        self.unreported += block.weight() as u64;
        Some(self.advance(block))
    }

    /// Counts a block as received, and returns the watermark that it follows.
    pub fn advance(&mut self, block: &Block) -> Watermark {
        let before = self.watermark.clone();
        if block.outline().end() > self.cursor {
            self.idle_ticks = 0;
        }
        self.cursor = self.cursor.max(block.outline().end());
        self.watermark.advance(block.watermark());
        before
    }

    /// Whether this is the loan that it has asked for.
    pub fn awaits(&self, link: Link, after: Version) -> bool {
        self.lender.as_ref().is_some_and(|lender| lender.asked.is_some()) && (link, after) == (self.link, self.cursor)
    }

    pub fn answered(&mut self, more: bool, out: &mut Vec<Effect>) {
        match self.lender.as_mut().filter(|_| more) {
            Some(lender) => lender.asked = None,
            None => self.subscribe(out),
        }
    }

    pub fn tick(&mut self, out: &mut Vec<Effect>) {
        self.idle_ticks = if self.credit() > 0 { self.idle_ticks.saturating_add(1) } else { 0 };
        if std::mem::replace(&mut self.retry, Retry::Allowed) == Retry::Due {
            self.start_over(out);
        }
        let Some(ticks) = self.lender.as_mut().and_then(|lender| lender.asked.as_mut()) else { return };
        *ticks += 1;
        if *ticks >= LOAN_TICKS.1 {
            self.subscribe(out);
        } else if ticks.is_multiple_of(LOAN_TICKS.0) {
            self.borrow(out);
        }
    }

    fn borrow(&mut self, out: &mut Vec<Effect>) {
        let Some(Lender { node, span, asked }) = &mut self.lender else { return };
        asked.get_or_insert(0);
        out.push(Effect::Store(node.store(), ToStore::Borrow { link: self.link, span: *span, after: self.cursor }));
    }

    pub fn hear(&mut self, link: Link, count: Count, standing: Standing, out: &mut Vec<Effect>) {
        if self.follows(link, count, out) {
            if standing.head.position <= self.watermark.position {
                self.idle_ticks = 0;
            }
            self.standing = Some(standing);
        }
    }

    pub fn lost(&mut self, link: Link, out: &mut Vec<Effect>) {
        if link == self.link {
            self.start_over(out);
        }
    }

    /// The Reader sends a block for as long as it has any credit at all.
    fn credit(&self) -> u64 {
        match self.room {
            Room::Free => self.window,
            Room::Paced => 1,
            Room::Throttled | Room::Soon | Room::Detached(_) | Room::Paused => 0,
        }
    }

    /// Tops the credit up once half of it is used. A probe is sent in any case.
    pub fn grant(&mut self, room: Room, probe: bool, out: &mut Vec<Effect>) {
        let is_detached = |room| matches!(room, Room::Detached(_) | Room::Paused);
        let (was_detached, detached) = (is_detached(std::mem::replace(&mut self.room, room)), is_detached(room));
        let credit = self.credit();
        match &self.lender {
            Some(_) if detached => self.subscribe(out),
            Some(Lender { asked: None, .. }) if credit > 0 => return self.borrow(out),
            Some(_) => return,
            None => {}
        }
        let top_up = credit > 0 && self.limit <= self.bytes + credit / 2;
        if top_up {
            self.limit = self.bytes + credit;
        }
        if top_up || probe || detached != was_detached {
            let standby = !self.feeds_writers();
            self.send(ToReader::Credit { link: self.link, limit: self.limit, detached, standby, probe }, out);
        }
    }

    fn send(&self, mail: ToReader, out: &mut Vec<Effect>) {
        out.push(Effect::Reader(self.reader.clone(), mail));
    }
}
