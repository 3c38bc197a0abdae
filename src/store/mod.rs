//! A node's EventStore, as a state machine: what is undelivered stays in memory within a budget, then goes to
//! segment files up to a cap. At the cap the laggard is detached, and the others carry on.
//!
//! It is only a cache. The source keeps all above the stored checkpoint, so whatever is lost here is read again.

mod admission;
mod barrier;
mod copying;
mod gauge;
mod handout;
mod holdings;
mod intake;
mod loan;
mod queue;
mod report;
mod route;
mod segments;
mod span;
mod subscription;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use admission::Admission;
use bytes::Bytes;
use gauge::{Gauge, Reading};
use intake::{Intake, Room, Terms};
pub(crate) use segments::{Disk, Location, Medium};
use subscription::Subscription;

use crate::actor::{Address, Budget, Permit, Time};
use crate::change::{Outline, SpanId, Version};
use crate::protocol::{
    Flow, LEASE_TICKS, Link, Loan, NodeId, Progress, REPEAT_TICKS, Round, ToDispatcher, ToManager, ToReader,
    ToScheduler, ToStore,
};

/// How long the disk is left alone after a write has failed.
const DISK_REST_TICKS: u32 = 50;

/// What the store asks of its actor.
pub(crate) enum Effect {
    Reader(Address<ToReader>, ToReader),
    Store(Address<ToStore>, ToStore),
    /// Send the loan, with this block from the disk.
    Lend {
        loan: Loan,
        outline: Arc<Outline>,
        location: Location,
    },
    Manager(Address<ToManager>, ToManager),
    Dispatcher(Address<ToDispatcher>, ToDispatcher),
    Scheduler(ToScheduler),
    /// Answered by [`Store::written`].
    Write(Vec<(Bytes, Permit)>),
    /// Answered by [`Store::loaded`].
    Read {
        round: Round,
        location: Location,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Now {
    pub time: Time,
    /// For comparing with a source's commit times.
    pub unix_micros: i64,
}

#[derive(Clone)]
pub(crate) struct StoreSettings {
    pub node: NodeId,
    pub memory_budget: usize,
    pub disk: Disk,
    pub sample_interval: Duration,
    pub admission: bool,
}

/// A record on its way to disk.
struct Spill {
    run: u64,
    span: SpanId,
    end: Version,
    bytes: Bytes,
}

pub(crate) struct Store {
    terms: Terms,
    disk: Disk,
    sample_interval: Duration,
    /// By the run's number.
    subscriptions: BTreeMap<u64, Subscription>,
    admission: Admission,
    gauge: Gauge,
    spilling: Vec<Spill>,
    /// Ticks until the disk is worth another try, after it was full or failed.
    disk_rest: u32,
    ticks: u32,
    /// When it last ticked, reported its load, and sampled its traffic.
    ticked: Time,
    reported: Time,
    sampled: Time,
}

impl Store {
    pub fn new(settings: StoreSettings, now: Time) -> Self {
        let StoreSettings { node, memory_budget, disk, sample_interval, admission } = settings;
        let window = (memory_budget / 8).clamp(8 << 10, 2 << 20);
        Self {
            terms: Terms { node, memory: Budget::new(memory_budget), window },
            disk,
            sample_interval,
            subscriptions: BTreeMap::new(),
            admission: Admission::new(admission, window),
            gauge: Gauge::default(),
            spilling: Vec::new(),
            disk_rest: 0,
            ticks: 0,
            ticked: now,
            reported: now,
            sampled: now,
        }
    }

    /// `fresh` gives a number above all earlier ones.
    pub fn handle(&mut self, mail: ToStore, now: Now, mut fresh: impl FnMut() -> u64, out: &mut Vec<Effect>) {
        let run = match &mail {
            ToStore::Hold { assignment: crate::protocol::Assignment { plan, .. }, .. } => {
                self.subscriptions
                    .entry(plan.run.number)
                    .or_insert_with(|| Subscription::new(fresh(), self.terms.node, plan.clone(), now));
                plan.run.number
            }
            ToStore::Release { run } => return self.release(*run, out),
            &ToStore::Borrow { link, span, after } => {
                return match self.subscriptions.get(&link.run) {
                    Some(subscription) => subscription.lend(link, span, after, self.terms.window / 2, out),
                    None => out.push(Effect::Store(link.node.store(), ToStore::Lent(Loan::refused(link, after)))),
                };
            }
            ToStore::Append { link, .. }
            | ToStore::Standing { link, .. }
            | ToStore::Lost { link }
            | ToStore::Lent(Loan { link, .. }) => link.run,
            ToStore::Barriers { run, .. } => *run,
            ToStore::Open { round, .. }
            | ToStore::Suspend { round, .. }
            | ToStore::Resume { round }
            | ToStore::Copy { round, .. }
            | ToStore::Ack { round, .. }
            | ToStore::Close { round } => round.run,
        };
        let Some(subscription) = self.subscriptions.get_mut(&run) else { return };
        let mut asked = matches!(mail, ToStore::Hold { .. });
        subscription.now = now;
        match mail {
            ToStore::Hold { assignment, reached, sink_failing } => {
                (subscription.silent_ticks, subscription.sink_failing) = (0, sink_failing);
                if assignment.version > subscription.version {
                    subscription.assign(&assignment, reached.as_ref(), &self.terms, fresh, out);
                    subscription.release_waits(out);
                }
            }
            ToStore::Release { .. } | ToStore::Borrow { .. } => {}
            ToStore::Lent(loan) => subscription.borrowed(loan, out),
            ToStore::Append { link, count, block } => {
                let weight = block.weight();
                if subscription.append(link, count, block, out) {
                    self.admission.charge(weight);
                }
            }
            ToStore::Standing { link, count, standing } => {
                on(subscription, link, |intake| intake.hear(link, count, standing, out))
            }
            ToStore::Lost { link } => on(subscription, link, |intake| intake.lost(link, out)),
            ToStore::Open { round, dispatcher, replay, awaited } => {
                subscription.open(round, dispatcher, replay, awaited)
            }
            ToStore::Copy { round, dispatcher, bytes } => {
                subscription.ask_to_copy(round, dispatcher, bytes);
                subscription.admit_copies(&mut self.admission, out);
            }
            ToStore::Suspend { round, number, wait } => subscription.suspend(round, number, wait, out),
            ToStore::Resume { round } => subscription.resume(round),
            ToStore::Barriers { barriers, .. } => asked = subscription.hear_barriers(barriers, out),
            ToStore::Close { round } => subscription.close(round),
            ToStore::Ack { round, through } => subscription.ack(round, through),
        }
        self.follow_up(run, asked, out);
    }

    /// `busy` is how long the node's thread has worked since the last tick.
    pub fn tick(&mut self, now: Now, busy: Duration, out: &mut Vec<Effect>) {
        let repeat = self.ticks.is_multiple_of(REPEAT_TICKS);
        self.ticks = self.ticks.wrapping_add(1);
        let period = now.time.saturating_sub(std::mem::replace(&mut self.ticked, now.time));
        let mut reading = Reading { period, busy, ..Reading::default() };
        self.subscriptions.values_mut().for_each(|it| it.gauge.push(reading.collect(&mut it.tally)));
        self.gauge.push(reading);
        let catching_up = self.running().any(|it| it.is_copying() || it.intakes.values().any(Intake::is_catching_up));
        self.admission.tick(&reading, &self.gauge.total(), catching_up);

        self.disk_rest = self.disk_rest.saturating_sub(1);
        self.spill(out);
        for run in self.runs() {
            let Some(subscription) = self.subscriptions.get_mut(&run) else { continue };
            subscription.silent_ticks += 1;
            if subscription.silent_ticks > LEASE_TICKS {
                self.release(run, out);
                continue;
            }
            subscription.now = now;
            let allowance = subscription.plan.catch_up_rate.unwrap_or(0) as f64 * period.as_secs_f64();
            subscription.allowance = (subscription.allowance + allowance).min(allowance);
            subscription.admit_copies(&mut self.admission, out);
            subscription.hand_out(out);
            subscription.intakes.values_mut().for_each(|intake| intake.tick(out));
            if repeat {
                subscription.join_intakes(out);
            }
            self.grant(run, repeat, out);
        }
        if repeat {
            out.push(Effect::Scheduler(ToScheduler::Load(self.load(now.time))));
        }
        out.extend(self.traffic(now.time).map(Effect::Scheduler));
    }

    pub fn written(&mut self, locations: io::Result<Vec<Location>>, out: &mut Vec<Effect>) {
        let locations = locations.unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot write a segment; lagging changefeeds will read from the source instead");
            self.disk_rest = DISK_REST_TICKS;
            Vec::new()
        });
        let mut locations = locations.into_iter();
        for Spill { run, span, end, bytes } in std::mem::take(&mut self.spilling) {
            let location = locations.next();
            if let Some(state) =
                self.subscriptions.get_mut(&run).and_then(|subscription| subscription.spans.get_mut(&span))
            {
                state.queue.written(end, &bytes, location);
            }
        }
        self.spill(out);
        self.runs().into_iter().for_each(|run| self.grant(run, false, out));
    }

    pub fn loaded(&mut self, round: Round, bytes: io::Result<Bytes>, now: Now, out: &mut Vec<Effect>) {
        let bytes =
            bytes.inspect_err(|error| tracing::warn!(%error, "cannot read a segment; refilling from the source"));
        if let Some(subscription) = self.subscriptions.get_mut(&round.run) {
            subscription.now = now;
            subscription.loaded(round, bytes.ok(), out);
            self.follow_up(round.run, false, out);
        }
    }

    fn runs(&self) -> Vec<u64> {
        self.subscriptions.keys().copied().collect()
    }

    /// The subscriptions that are not paused.
    fn running(&self) -> impl Iterator<Item = &Subscription> {
        self.subscriptions.values().filter(|subscription| subscription.flow != Flow::Paused)
    }

    fn intakes(&self) -> impl Iterator<Item = &Intake> {
        self.subscriptions.values().flat_map(|subscription| subscription.intakes.values())
    }

    fn release(&mut self, run: u64, out: &mut Vec<Effect>) {
        if let Some(subscription) = self.subscriptions.remove(&run) {
            subscription.intakes.values().for_each(|intake| intake.unsubscribe(out));
        }
    }

    /// Does whatever a change to a subscription has made possible.
    fn follow_up(&mut self, run: u64, asked: bool, out: &mut Vec<Effect>) {
        let Some(subscription) = self.subscriptions.get_mut(&run) else { return };
        subscription.hand_out(out);
        if subscription.has_news() || asked {
            let (heartbeat, stalled) = (subscription.heartbeat(), subscription.stalled());
            let progress = Progress { subscription: subscription.number, heartbeat, stalled };
            out.push(Effect::Manager(self.terms.node.manager(&subscription.plan.run), ToManager::Progress(progress)));
        }
        self.spill(out);
        self.grant(run, false, out);
    }

    fn grant(&mut self, run: u64, probe: bool, out: &mut Vec<Effect>) {
        let Some(subscription) = self.subscriptions.get(&run) else { return };
        let rooms: Vec<_> = subscription.intakes.values().map(|intake| self.room(intake, subscription)).collect();
        let Some(subscription) = self.subscriptions.get_mut(&run) else { return };
        for (intake, room) in subscription.intakes.values_mut().zip(rooms) {
            if matches!(room, Room::Detached(_)) && room != intake.room() {
                let changefeed = &*subscription.plan.run.changefeed;
                tracing::info!(changefeed, "the store is full: detaching until the sink has caught up");
            }
            intake.grant(room, probe, out);
        }
    }

    fn room(&self, intake: &Intake, subscription: &Subscription) -> Room {
        if subscription.flow == Flow::Paused && intake.is_catching_up() {
            return Room::Paused;
        }
        let (memory, disk, backlog) = (&self.terms.memory, self.disk.bytes(), intake.backlog());
        let memory_full = memory.used() >= memory.limit();
        // Those above the average stop short of the cap, which leaves the others room for a hiccup.
        let crowded = disk.used() > disk.limit() / 8 * 7;
        let lags = || backlog * self.intakes().count() >= self.intakes().map(Intake::backlog).sum::<usize>();
        let until = if let Room::Detached(until) = intake.room() { Some(until) } else { None };
        if backlog >= self.terms.window {
            if until.is_some_and(|until| backlog > until) || crowded && lags() || memory_full && self.disk_rest > 0 {
                return Room::Detached(until.unwrap_or(backlog / 2));
            } else if memory_full && !self.spilling.is_empty() {
                // With nothing left to write, it is the sinks that hold the memory, and they may never let go.
                return Room::Soon;
            }
        }
        match (self.admission.room(), subscription.plan.catch_up_rate) {
            _ if !intake.is_catching_up() => Room::Free,
            (_, Some(_)) if subscription.allowance <= 0.0 => Room::Throttled,
            (Room::Free, Some(_)) => Room::Paced,
            (room, _) => room,
        }
    }

    /// Once memory is three quarters full, sends the largest queues to disk.
    fn spill(&mut self, out: &mut Vec<Effect>) {
        let memory = &self.terms.memory;
        if !self.spilling.is_empty() || self.disk_rest > 0 || memory.used() <= memory.limit() / 4 * 3 {
            return;
        }
        let mut queues = Vec::new();
        for (run, subscription) in &self.subscriptions {
            queues.extend(
                subscription.busy_spans().map(|(span, state)| (Reverse(state.queue.spillable_bytes()), *run, span)),
            );
        }
        queues.sort_unstable();
        let (mut records, mut wanted) = (Vec::new(), memory.limit() / 4 + 1);
        for (_, run, span) in queues {
            let Some(Subscription { spans, intakes, .. }) = self.subscriptions.get_mut(&run) else { continue };
            let Some((intake, state)) =
                spans.get_mut(&span).and_then(|state| Some((intakes.get(&state.intake)?, state)))
            else {
                continue;
            };
            state.queue.spill(&intake.accounts, |end, bytes| {
                let Some(permit) = self.disk.reserve(bytes) else {
                    self.disk_rest = 1;
                    return false;
                };
                wanted = wanted.saturating_sub(bytes.len());
                records.push((bytes.clone(), permit));
                self.spilling.push(Spill { run, span, end, bytes: bytes.clone() });
                true
            });
            if wanted == 0 || self.disk_rest > 0 {
                break;
            }
        }
        if !records.is_empty() {
            out.push(Effect::Write(records));
        }
    }
}

fn on(subscription: &mut Subscription, link: Link, work: impl FnOnce(&mut Intake)) {
    subscription.intakes.entry(link.intake).and_modify(work);
}
