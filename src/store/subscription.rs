//! One changefeed in one store: which spans it has, which intake feeds each, and how far they have come.
//!
//! Spans that start together share an intake. One that arrives later gets its own, so that it can catch up without
//! holding the others back; once both are live they are joined. Apart from a new assignment, all work is in
//! proportion to the spans that have changes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::copying::Load;
use super::gauge::{Gauge, Tally};
use super::intake::{Intake, Terms};
use super::route::Routes;
use super::span::SpanState;
use super::{Effect, Now};
use crate::actor::Budget;
use crate::change::{Block, Epoch, NodeId, SpanId, Watermark};
use crate::protocol::{Assignment, Barriers, Count, Duty, Flow, Heartbeat, Link, Mode, Plan, Stage, Stop, Transit};

/// With more spans in transit than this, their news waits for the next tick.
const PROMPT_TRANSITS: usize = 256;

pub(super) struct Subscription {
    /// Tells this subscription from an earlier one of the same run.
    pub number: u64,
    pub plan: Arc<Plan>,
    pub version: Epoch,
    node: NodeId,
    pub flow: Flow,
    pub sink_failing: bool,
    pub silent_ticks: u32,
    pub now: Now,
    pub tally: Tally,
    pub gauge: Gauge,
    pub intakes: BTreeMap<u64, Intake>,
    pub spans: BTreeMap<SpanId, SpanState>,
    /// The spans whose queues hold anything.
    pub busy: BTreeSet<SpanId>,
    /// The spans that may have a block to hand out, and the one that was served last.
    pub ready: BTreeSet<SpanId>,
    pub served: SpanId,
    /// The spans whose newest block ends inside a transaction.
    pub unfinished: BTreeSet<SpanId>,
    /// The spans that owe an acknowledgement, or wait for the disk.
    pub in_flight: BTreeSet<SpanId>,
    /// The spans that may be in [`Transit`].
    pub transit: BTreeSet<SpanId>,
    /// The spans that stand at a schema change.
    pub suspended: BTreeSet<SpanId>,
    pub barriers: Barriers,
    /// The parts of split tables.
    pub parts: Vec<SpanId>,
    /// The spans whose Dispatcher waits for a position.
    pub awaiting: BTreeSet<SpanId>,
    /// Copies that wait for room, and the bytes that were admitted since the last load report.
    pub loads: VecDeque<Load>,
    pub copied: u64,
    /// The bytes of history that its own rate still allows in this tick.
    pub allowance: f64,
    pub quota: Budget,
    /// Blocks that were handed out, and are kept for a replay.
    pub kept: Budget,
    /// It rises for as long as the assignment stays. The source may have released all up to it.
    pub checkpoint: Option<Watermark>,
    pub delivered: u64,
    /// What the manager was last told of the spans in transit, apart from positions.
    told: Vec<(SpanId, std::mem::Discriminant<Transit>, bool)>,
}

impl Subscription {
    pub fn new(number: u64, node: NodeId, plan: Arc<Plan>, now: Now) -> Self {
        Self {
            number,
            version: Epoch::default(),
            node,
            flow: Flow::Writing,
            sink_failing: false,
            silent_ticks: 0,
            now,
            tally: Tally::default(),
            gauge: Gauge::default(),
            intakes: BTreeMap::new(),
            spans: BTreeMap::new(),
            busy: BTreeSet::new(),
            ready: BTreeSet::new(),
            served: SpanId(0),
            unfinished: BTreeSet::new(),
            in_flight: BTreeSet::new(),
            transit: BTreeSet::new(),
            suspended: BTreeSet::new(),
            barriers: Barriers::default(),
            parts: Vec::new(),
            awaiting: BTreeSet::new(),
            loads: VecDeque::new(),
            copied: 0,
            allowance: 0.0,
            quota: Budget::new(plan.memory_quota),
            kept: Budget::new(usize::MAX),
            checkpoint: None,
            delivered: 0,
            told: Vec::new(),
            plan,
        }
    }

    /// Takes on a newer assignment. `fresh` gives a number above all earlier ones.
    pub fn assign(
        &mut self,
        assignment: &Assignment,
        reached: Option<&(Epoch, Watermark)>,
        terms: &Terms,
        mut fresh: impl FnMut() -> u64,
        out: &mut Vec<Effect>,
    ) {
        let (mut old, mut opened) = (std::mem::take(&mut self.spans), BTreeMap::new());
        let known = self.checkpoint.take().map(|checkpoint| (self.version, checkpoint));
        (self.version, self.flow) = (assignment.version, assignment.flow);
        for duty in assignment.duties.iter() {
            let mut duty = duty.clone();
            for (version, checkpoint) in reached.into_iter().chain(&known) {
                if duty.counts_in(*version) {
                    duty.start.advance(checkpoint);
                }
            }
            if duty.mode != Mode::Standby
                && self.checkpoint.as_ref().is_none_or(|lowest| duty.start.position < lowest.position)
            {
                self.checkpoint = Some(duty.start.clone());
            }
            let before = old.remove(&duty.span.id).filter(|state| state.duty.tenure == duty.tenure);
            let opening = before.as_ref().is_none_or(|state| {
                state.opening || state.duty.epoch != duty.epoch || state.duty.mode == Mode::Standby
            });
            let mut state = before.and_then(|state| self.carry_over(state, &duty)).unwrap_or_else(|| {
                let lender = duty.lender.filter(|_| duty.mode == Mode::Standby);
                // What piles up behind a copy must not hold the other spans back.
                let copying = self.plan.uncopied(&duty.span).next().is_some();
                let intake = *opened.entry((duty.start.position, lender, copying)).or_insert_with(&mut fresh);
                let new = || Intake::new(intake, &self.plan, duty.start.clone(), lender, terms);
                self.intakes.entry(intake).or_insert_with(new);
                SpanState::new(duty.clone(), intake, copying)
            });
            state.held.learn(&duty.span, duty.delivered.iter().cloned());
            state.opening = opening && duty.mode != Mode::Standby;
            self.spans.insert(duty.span.id, state);
        }
        self.reindex(out);
    }

    /// The span under its new duty, unless what it has is of no use for that.
    fn carry_over(&self, mut state: SpanState, duty: &Duty) -> Option<SpanState> {
        let intake = self.intakes.get(&state.intake)?;
        if duty.epoch != state.duty.epoch || duty.mode == Mode::Standby {
            state.dismiss(&intake.accounts);
            // What a lender had delivered must come again if it has since gone back before that.
            let activated = state.duty.mode == Mode::Standby && duty.mode != Mode::Standby;
            let too_late = activated && state.queue.settled().position > duty.start.position;
            if too_late || state.reach(intake).position < duty.start.position {
                return None;
            }
            state.queue.skip_to(&duty.start);
            state.stalled_since.take_if(|_| state.queue.is_empty());
        }
        state.stopped &= duty.mode == Mode::Stopping;
        state.duty = duty.clone();
        Some(state)
    }

    /// Rebuilds every index from the spans, and tells the Reader of any change in what is wanted.
    fn reindex(&mut self, out: &mut Vec<Effect>) {
        let select = |test: &dyn Fn(&SpanState) -> bool| {
            self.spans.iter().filter(|(_, state)| test(state)).map(|(id, _)| *id).collect()
        };
        self.busy = select(&|state| !state.queue.is_empty());
        self.ready = select(&|state| state.queue.next_waiting().is_some());
        self.unfinished = select(&|state| state.queue.ends_open() && state.blocked.is_none());
        self.in_flight = select(&SpanState::is_in_flight);
        self.transit = select(&|state| {
            state.duty.mode != Mode::Active || state.opening || state.blocked.is_some() || state.is_altering().is_some()
        });
        self.parts = Vec::from_iter::<BTreeSet<_>>(select(&|state| !state.duty.span.is_whole()));

        let mut fed = BTreeMap::<u64, (Routes, usize, usize, usize)>::new();
        for state in self.spans.values() {
            let (routes, spans, standbys, copying) = fed.entry(state.intake).or_default();
            routes.add(state);
            *spans += 1;
            *copying += usize::from(state.copying);
            *standbys += usize::from(state.duty.mode == Mode::Standby);
        }
        self.intakes.retain(|id, intake| match fed.remove(id) {
            Some((routes, spans, standbys, copying)) => {
                intake.copying = copying;
                intake.feed(routes, spans, standbys, out);
                true
            }
            None => {
                intake.unsubscribe(out);
                false
            }
        });
    }

    /// Joins the live intakes that have no backlog into the one that is furthest back.
    pub fn join_intakes(&mut self, out: &mut Vec<Effect>) {
        let joinable: BTreeMap<_, _> = self
            .intakes
            .iter()
            .filter(|(_, intake)| intake.can_join())
            .map(|(id, intake)| (*id, intake.cursor()))
            .collect();
        if let Some((&kept, _)) = joinable.iter().min_by_key(|(_, cursor)| **cursor).filter(|_| joinable.len() > 1) {
            self.spans
                .values_mut()
                .filter(|state| joinable.contains_key(&state.intake))
                .for_each(|state| state.intake = kept);
            self.reindex(out);
        }
    }

    /// Gives each span its part of a block, and says whether the block was history.
    pub fn append(&mut self, link: Link, count: Count, block: Block, out: &mut Vec<Effect>) -> bool {
        let Some(intake) = self.intakes.get_mut(&link.intake) else { return false };
        let Some(before) = intake.accept(link, count, &block, out) else { return false };
        let catching_up = intake.is_catching_up();
        if !block.is_empty() {
            let is_live = !catching_up && intake.copying == 0;
            *(if is_live { &mut self.tally.live_in } else { &mut self.tally.history_in }) += block.weight() as u64;
            self.allowance -= if catching_up { block.weight() as f64 } else { 0.0 };
        }
        self.distribute(link.intake, block, before);
        catching_up
    }

    /// Queues a block that an intake has received after the watermark `before`.
    pub fn distribute(&mut self, id: u64, block: Block, before: Watermark) {
        let (Some(intake), watermark) = (self.intakes.get(&id), block.watermark().clone()) else { return };
        let mut parts = intake.routes.split(block, &before, &self.plan, &mut self.spans);
        for span in self.parts.iter().filter(|span| self.spans.get(span).is_some_and(|state| state.blocked.is_some())) {
            self.transit.insert(*span);
            self.unfinished.remove(span);
        }
        for span in &self.unfinished {
            let ends = |state: &SpanState| state.intake == id && state.queue.cursor() < watermark.end();
            if self.spans.get(span).is_some_and(ends) {
                parts.entry(*span).or_insert_with(|| Block::empty(watermark.clone()));
            }
        }
        for (span, part) in parts {
            let Some(state) = self.spans.get_mut(&span) else { continue };
            state.queue.push(&part, before.clone(), &intake.accounts);
            self.busy.insert(span);
            self.ready.insert(span);
            set(&mut self.unfinished, span, part.outline().is_open());
        }
    }

    pub fn busy_spans(&self) -> impl Iterator<Item = (SpanId, &SpanState)> {
        self.busy.iter().filter_map(|span| Some((*span, self.spans.get(span)?)))
    }

    fn is_drained(&self) -> bool {
        self.flow == Flow::Draining
            && self.in_flight.is_empty()
            && !self.busy_spans().any(|(_, state)| state.owes_transaction())
    }

    /// Whether somebody is waiting to hear of the subscription's state, which has just changed.
    pub fn has_news(&mut self) -> bool {
        // It is asked after every message. To go through thousands each time would take so long that the node seemed dead.
        if self.transit.len() > PROMPT_TRANSITS {
            return self.is_drained();
        }
        let mark = |(span, transit): &(SpanId, Transit)| {
            (*span, std::mem::discriminant(transit), matches!(transit, Transit::Standby { live: true, .. }))
        };
        let marks: Vec<_> = self.in_transit().iter().map(mark).collect();
        std::mem::replace(&mut self.told, marks) != self.told || self.is_drained()
    }

    fn in_transit(&mut self) -> Vec<(SpanId, Transit)> {
        let mut all = Vec::new();
        self.transit.retain(|span| {
            let Some(state) = self.spans.get_mut(span) else { return false };
            let Some(intake) = self.intakes.get(&state.intake) else { return false };
            let transit = match state.duty.mode {
                Mode::Standby => Some(intake.warmth()),
                Mode::Stopping if state.is_altering() == Some(true) => Some(Transit::Altering),
                Mode::Stopping if state.is_in_flight() || state.owes_transaction() && !state.stopped => return true,
                Mode::Stopping => {
                    state.stopped = true;
                    let mut at = state.hold().unwrap_or(intake.watermark()).clone();
                    self.checkpoint.iter().for_each(|checkpoint| at.advance(checkpoint));
                    // Its intake may have been joined into one that is further back.
                    at.advance(state.queue.settled());
                    let at = up_to_target(&self.plan, at);
                    Some(Transit::Stopped(Stop {
                        held: state.held.beyond(at.end()),
                        at,
                        takeover: state.takeover(self.node),
                    }))
                }
                Mode::Active if state.opening => Some(Transit::Opening),
                Mode::Active => state
                    .blocked
                    .as_ref()
                    .map(|(_, reason)| Transit::Blocked(reason.clone()))
                    .or_else(|| state.barrier_transit()),
            };
            transit.map(|transit| all.push((*span, transit))).is_some()
        });
        all
    }

    pub fn heartbeat(&mut self) -> Heartbeat {
        let holding = self.busy.iter().chain(&self.transit).filter_map(|span| Some((*span, self.spans.get(span)?)));
        let spans = holding.filter(|(_, state)| state.duty.mode != Mode::Standby).filter_map(|(span, state)| {
            let moving = state.duty.mode == Mode::Stopping || state.queue.checkpoint().is_none();
            Some((
                state.hold()?,
                Some((state.barrier_stage().unwrap_or(if moving { Stage::Move } else { Stage::Sink }), Some(span))),
            ))
        });
        let counted = || self.intakes.values().filter(|intake| intake.feeds_writers());
        let first_span = |id: u64| self.spans.iter().find(|(_, state)| state.intake == id).map(|(span, _)| *span);
        let intakes = self.intakes.iter().filter(|(_, intake)| intake.feeds_writers());
        let intakes =
            intakes.map(|(id, intake)| (intake.watermark(), intake.stage().map(|stage| (stage, first_span(*id)))));
        let lowest = spans.chain(intakes).min_by_key(|(held, waiting)| (held.position, waiting.is_none()));
        let (lowest, waiting) = lowest.map_or((None, None), |(held, waiting)| (Some(held.clone()), waiting));
        let source_fault = counted().find_map(|intake| Some((intake.watermark().position, intake.fault()?.clone())));
        let horizon = counted().find_map(Intake::horizon).cloned();
        if let Some((checkpoint, lowest)) = self.checkpoint.as_mut().zip(lowest) {
            checkpoint.advance(&up_to_target(&self.plan, lowest));
        }
        Heartbeat {
            version: self.version,
            checkpoint: self.checkpoint.clone(),
            delivered: self.delivered,
            waiting,
            transit: self.in_transit(),
            frontiers: self.frontiers(),
            horizon,
            source_fault,
            drained: self.is_drained(),
            ..Heartbeat::default()
        }
    }
}

fn up_to_target(plan: &Plan, watermark: Watermark) -> Watermark {
    plan.target.filter(|target| *target < watermark.position).map_or(watermark, Watermark::at)
}

pub(super) fn set(spans: &mut BTreeSet<SpanId>, span: SpanId, member: bool) {
    if member {
        spans.insert(span);
    } else {
        spans.remove(&span);
    }
}
