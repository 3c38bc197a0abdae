//! The Dispatcher: one span's writer. It opens the span on the sink, hands it the store's blocks in order, and
//! passes on the acknowledged prefix. While idle it has no timer and gets no message.
//!
//! After a restart, and with backoff after an error that is worth retrying, it opens the span again, and the store
//! replays from the last whole transaction. Tables that are due for a copy get that first, from the [`copier`].

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::alteration::{Alteration, Origin};
use super::copier::{self, States};
use super::courier::Courier;
use super::delivery::{Arrival, Delivery, Next, Parcel};
use super::seam::Seam;
use super::shaper::Shaper;
use crate::actor::{Address, Backoff, Cx, Env, Outcome, Role, Task, contain, within};
use crate::change::{Block, Held, Op, TableId, Version};
use crate::error::{Class, Error, ErrorKind, Result};
use crate::protocol::{
    CALL_LIMIT, CopyStage, Plan, Question, Replay, Round, Ruling, ToDispatcher, ToManager, ToStore, quiet_version,
};
use crate::sink::{BATCH_BYTES, Batch, Fences, Lease, Sink, Takeover};
use crate::source::Source;

/// What the Dispatchers of one manager have in common.
pub(super) struct Post {
    pub store: Address<ToStore>,
    pub manager: Address<ToManager>,
    pub sink: Arc<dyn Sink>,
    pub fences: Arc<Fences>,
    pub plan: Arc<Plan>,
    /// Only copies use it.
    pub source: Arc<dyn Source>,
    pub copy_slots: Arc<Semaphore>,
}

pub(super) struct Dispatcher {
    post: Arc<Post>,
    /// Shared with its later lives, which must not fence the same rivals again.
    next_lease: Arc<Mutex<Arc<Lease>>>,
    courier: Rc<Courier>,
    shaper: Option<Shaper>,
    seam: Rc<Seam>,
    /// The copies that end once the sink has the changes up to their last view.
    unfinished: States,
    /// What the target held when the span was opened, and what it has acknowledged since.
    held: Rc<[Held]>,
    acked: Version,
    round: Option<Delivery>,
    /// The call into the sink, or the pause before a replay.
    busy: Option<Task>,
    /// Slows the replays to a sink that keeps failing, or dropping its batches.
    backoff: Option<Backoff>,
    /// The call that the manager was last told had failed.
    failing: Option<Call>,
}

#[derive(Clone, Copy, PartialEq)]
enum Call {
    Open,
    Write,
}

impl Dispatcher {
    pub fn new(post: Arc<Post>, next_lease: Arc<Mutex<Arc<Lease>>>, env: &Env, address: Address<ToDispatcher>) -> Self {
        let courier = Courier::new(post.clone(), next_lease.lock().clone(), env.clone(), address);
        let (shaper, (seam, unfinished, held, acked, round, busy, backoff, failing)) =
            (Shaper::new(&post.plan), Default::default());
        Self { post, next_lease, courier, shaper, seam, unfinished, held, acked, round, busy, backoff, failing }
    }

    fn open(&mut self, cx: &mut Cx<'_, Self>) {
        let (post, courier, mut lease) = (self.post.clone(), self.courier.clone(), self.next_lease.lock().clone());
        let open = async move {
            let uncopied = Vec::from_iter(post.plan.uncopied(&lease.span).map(|table| (table, None)));
            let states = if uncopied.is_empty() { Vec::new() } else { courier.call(uncopied, 0, None).await };
            // The last writer vouched for the target as it left it. This node may have written since, and forgotten.
            // And only the target knows how far a copy has come.
            let is_copying = states.iter().any(|(_, state)| state.stage != CopyStage::Done);
            if lease.takeover == Takeover::Clean && (is_copying || post.fences.has_seen(&lease.span, lease.epoch)) {
                lease = Arc::new(Lease::new(lease.span.clone(), lease.epoch));
            }
            let fence = post.fences.raise(&lease.span, lease.epoch).ok_or_else(fenced)?;
            let held = within(CALL_LIMIT, "sink", post.sink.open(&lease)).await?;
            courier.opened.replace((lease, fence));
            Ok((held, States::from_iter(states), is_copying))
        };
        self.busy = Some(cx.spawn(open, |this, opened, cx| {
            let (held, states, is_copying) = match opened {
                Ok(opened) => opened,
                Err(error) => return this.fault(Call::Open, error, cx),
            };
            let (lease, courier) = (this.courier.lease(), this.courier.clone());
            *this.next_lease.lock() = Arc::new(Lease::new(lease.span.clone(), lease.epoch));
            if this.failing.take_if(|call| *call == Call::Open).is_some() {
                this.courier.report(None);
            }
            if !is_copying {
                return this.stream(held, states, cx);
            }
            let copy = async move { copier::copy(&courier, states, &held).await.map(|states| (held, states)) };
            this.busy = Some(cx.spawn(copy, |this, copied, cx| match copied {
                Ok((held, states)) => this.stream(held, states, cx),
                Err(error) => this.fault(Call::Write, error, cx),
            }));
        }));
    }

    /// Turns to the span's changes. `states` are those of the copies that were not done when the run began.
    fn stream(&mut self, held: Vec<Held>, mut states: States, cx: &Cx<'_, Self>) {
        let mut seam = Seam::default();
        for (table, _) in &self.courier.lease().span.tables {
            let Some(planned) = self.post.plan.copies.get(table) else { continue };
            seam.add(*table, &planned.order, states.get(table).unwrap_or(&planned.state));
        }
        states.retain(|_, state| state.stage != CopyStage::Done);
        (self.busy, self.seam, self.unfinished) = (None, Rc::new(seam), states);
        (self.held, self.acked) = (held[..].into(), Version::default());
        self.open_round(Replay::Transactions { held }, cx);
    }

    fn open_round(&mut self, replay: Replay, cx: &Cx<'_, Self>) {
        let (plan, lease) = (&self.post.plan, self.courier.lease());
        let round = Round { run: plan.run.number, span: lease.span.id, epoch: lease.epoch, number: cx.env().next_id() };
        let ends =
            self.unfinished.iter().filter_map(|(table, it)| Some(it.consistent_from(&plan.copies.get(table)?.order)));
        // An earlier round may have written further, and the end of a copy must follow that.
        let held = if let Replay::Transactions { held } = &replay { &held[..] } else { &[] };
        let written = held.iter().filter(|it| self.unfinished.contains_key(&it.table)).map(|it| it.through.position);
        let awaited = ends.chain(written).max();
        cx.send(&self.post.store, ToStore::Open { round, dispatcher: cx.address().clone(), replay, awaited });
        let courier = self.courier.clone();
        let close = move || courier.send(&courier.post.store, ToStore::Close { round });
        self.round = Some(Delivery::new(round, plan.is_polled, self.acked, close));
    }

    /// Does the next thing, unless a call into the sink is under way.
    fn advance(&mut self, cx: &mut Cx<'_, Self>) {
        let Some(delivery) = self.round.as_mut().filter(|_| self.busy.is_none()) else { return };
        if delivery.ended {
            self.round = None;
            let pause = self.backoff.as_mut().map_or(Duration::ZERO, |backoff| backoff.next(&mut cx.env().random()));
            self.backoff.get_or_insert(Backoff::SINK);
            self.busy = Some(cx.spawn(tokio::time::sleep(pause), |this, (), cx| {
                this.busy = None;
                this.open_round(Replay::Unacknowledged, cx);
            }));
            return;
        }
        // One batch gathers while another is written.
        let most = self.post.sink.batch_bytes().min(BATCH_BYTES.max(self.post.plan.memory_quota / 2));
        let (opened, courier) = (self.courier.opened.borrow().clone(), self.courier.clone());
        match delivery.next(opened, most, self.shaper.as_mut()) {
            Ok(Some(Next::Write(batch, lone))) => {
                self.busy = Some(cx.spawn(write(self.post.sink.clone(), batch, lone), Self::done));
                self.watch(cx);
            }
            Ok(Some(Next::Examine(block))) => {
                let layouts = delivery.layouts.clone().unwrap_or_default();
                self.busy =
                    Some(cx.spawn(async move { layouts.examine(&courier, &block).await }, |this, found, cx| {
                        this.round
                            .as_mut()
                            .into_iter()
                            .zip([found])
                            .for_each(|(delivery, found)| delivery.examined(found));
                        this.done(Ok(()), cx);
                    }));
            }
            Ok(Some(Next::Inquire(table))) => self.inquire(table, cx),
            Ok(Some(Next::Alter { parcel, origin, is_at_rest })) => self.alter(parcel, origin, is_at_rest, cx),
            Ok(None) => self.sew(cx),
            Err(error) => self.fault(Call::Write, error, cx),
        }
    }

    fn inquire(&mut self, table: TableId, cx: &mut Cx<'_, Self>) {
        let Some(watermark) = self.round.as_ref().map(|delivery| delivery.watermark.clone()) else { return };
        let (courier, version) = (self.courier.clone(), quiet_version(watermark.position));
        let question = Question::Before { layout: None, version, is_whole: courier.lease().span.is_whole() };
        self.busy = Some(cx.spawn(async move { courier.ask(table, question).await }, |this, ruling, cx| {
            if let (Ruling::Deliver(step), Some(delivery)) = (ruling, &mut this.round) {
                delivery.insert(Block::ddl(&step.table, step.version, cx.env().clock().unix_micros(), watermark));
            }
            this.done(Ok(()), cx);
        }));
    }

    fn alter(&mut self, Parcel { block, end, .. }: Parcel, origin: Origin, is_at_rest: bool, cx: &mut Cx<'_, Self>) {
        let Some(delivery) = &mut self.round else { return };
        let (round, restore) = (delivery.round, delivery.lapse());
        delivery.layouts.iter().for_each(|it| block.outline().tables.iter().for_each(|table| it.forget(table.id)));
        let (courier, seam, held) = (self.courier.clone(), self.seam.clone(), self.held.clone());
        let alteration = Alteration { courier, seam, round, held, block, origin, is_at_rest };
        self.busy = Some(cx.spawn(alteration.run(), move |this, outcome, cx| {
            if let Some(delivery) = this.round.as_mut().filter(|_| outcome.is_ok()) {
                restore(delivery);
                (this.acked, this.backoff, this.failing) = (this.acked.max(end), None, None);
                this.courier.has_progressed.set(false);
                cx.send(&this.post.store, ToStore::Ack { round, through: end });
                cx.send(&this.post.store, ToStore::Resume { round });
                this.courier.report(None);
            }
            this.done(outcome, cx);
        }));
    }

    fn done(&mut self, outcome: Result<()>, cx: &mut Cx<'_, Self>) {
        self.busy = None;
        match outcome {
            Ok(()) => self.advance(cx),
            Err(error) => self.fault(Call::Write, error, cx),
        }
    }

    /// Takes the blocks that have arrived through the seam, or ends the copies that have waited for them.
    fn sew(&mut self, cx: &mut Cx<'_, Self>) {
        let Some(delivery) = self.round.as_mut().filter(|delivery| delivery.waiting.is_empty()) else { return };
        let (courier, seam, mut parcels) = (self.courier.clone(), self.seam.clone(), Vec::new());
        while let Some(Arrival::Block(parcel)) = delivery.arrived.pop_front_if(|it| matches!(it, Arrival::Block(_))) {
            parcels.push(parcel);
        }
        if !parcels.is_empty() {
            delivery.is_sewing = true;
            let blocks = Vec::from_iter(parcels.iter().map(|parcel| parcel.block.clone()));
            let join = async move {
                match seam.join(&blocks, &*courier.post.source).await? {
                    Ok(blocks) => Ok(blocks),
                    Err(table) => copier::spoil(&courier, table).await,
                }
            };
            self.busy = Some(cx.spawn(join, |this, joined: Result<Vec<Block>>, cx| {
                if let (Ok(blocks), Some(delivery)) = (&joined, &mut this.round) {
                    let sewn =
                        blocks.iter().zip(parcels).map(|(block, it)| Parcel::new(block.clone(), it.end, it.permit));
                    delivery.waiting.extend(sewn);
                    delivery.is_sewing = false;
                }
                this.done(joined.map(drop), cx);
            }));
        } else if let Some(Arrival::Reached(position)) = delivery.arrived.pop_front_if(|_| delivery.prefix.is_settled())
        {
            let states = std::mem::take(&mut self.unfinished);
            self.busy = Some(cx.spawn(async move { copier::finish(&courier, states, position).await }, Self::done));
        }
    }

    /// Waits for the next acknowledgement.
    fn watch(&mut self, cx: &mut Cx<'_, Self>) {
        let Some(delivery) = self.round.as_mut().filter(|delivery| delivery.watching.is_none()) else { return };
        let prefix = delivery.prefix.clone();
        delivery.watching = Some(cx.spawn(poll_fn(move |task| prefix.poll(task)), Self::acknowledged));
    }

    fn acknowledged(&mut self, outcome: Outcome, cx: &mut Cx<'_, Self>) {
        let Some(delivery) = &mut self.round else { return };
        (delivery.watching, delivery.ended) = (None, outcome.ended);
        if let Some(through) = outcome.acked {
            (self.backoff, self.acked) = (None, through);
            cx.send(&self.post.store, ToStore::Ack { round: delivery.round, through });
        }
        let is_settled = delivery.prefix.is_settled();
        if let Some(error) = outcome.error {
            return self.fault(Call::Write, error, cx);
        } else if outcome.acked.is_some() && self.failing.take().is_some() {
            self.courier.report(None);
        }
        if !outcome.ended && !is_settled {
            self.watch(cx);
        }
        self.advance(cx);
    }

    fn fault(&mut self, call: Call, error: Error, cx: &mut Cx<'_, Self>) {
        // What was acknowledged just before the fault must not be delivered again.
        if let Some(delivery) = self.round.take()
            && let Some(through) = delivery.prefix.take_acked()
        {
            cx.send(&self.post.store, ToStore::Ack { round: delivery.round, through });
        }
        if self.courier.has_progressed.take() {
            (self.backoff, self.failing) = (None, None);
        }
        self.failing = Some(self.failing.filter(|call| *call == Call::Write).unwrap_or(call));
        self.busy = (error.class() == Class::Retry).then(|| {
            let pause = self.backoff.get_or_insert(Backoff::SINK).next(&mut cx.env().random());
            cx.spawn(tokio::time::sleep(pause), |this, (), cx| this.open(cx))
        });
        self.courier.report(Some(error));
    }
}

impl Role for Dispatcher {
    type Mail = ToDispatcher;

    fn start(&mut self, cx: &mut Cx<'_, Self>) {
        // An earlier life may have said that it was retrying.
        self.courier.report(None);
        self.open(cx);
    }

    fn handle(&mut self, mail: ToDispatcher, cx: &mut Cx<'_, Self>) {
        let (round, arrival) = match mail {
            // A block that was cut for a schema change may have been acknowledged in part.
            ToDispatcher::Deliver { round, block, end, permit } => {
                (round, Arrival::Block(Parcel::new(block.after(self.acked), end, permit)))
            }
            ToDispatcher::Reached { round, position } => (round, Arrival::Reached(position)),
            ToDispatcher::Answer { number, answer } => return self.courier.answered(number, answer),
            ToDispatcher::Due(table) => {
                self.round.iter_mut().for_each(|delivery| _ = delivery.due.insert(table));
                return self.advance(cx);
            }
        };
        let Some(delivery) = self.round.as_mut().filter(|delivery| delivery.round.number == round) else { return };
        match arrival {
            Arrival::Block(parcel)
                if !delivery.is_sewing && delivery.arrived.is_empty() && !self.seam.concerns(&parcel.block) =>
            {
                delivery.waiting.push_back(parcel)
            }
            arrival => delivery.arrived.push_back(arrival),
        }
        self.advance(cx);
    }
}

/// Makes the call that a batch is due, unless a later writer has opened its span.
pub(super) async fn write(sink: Arc<dyn Sink>, batch: Batch, lone: Option<Op>) -> Result<()> {
    let call = async move {
        match lone {
            _ if batch.is_fenced() => Err(fenced()),
            Some(Op::Ddl) => sink.apply_schema_change(batch).await,
            Some(Op::Reset) => sink.reset_table(batch).await,
            Some(Op::ReadDone) => sink.finish_table(batch).await,
            _ => sink.write(batch).await,
        }
    };
    contain("sink", call).await
}

fn fenced() -> Error {
    Error::new(ErrorKind::Interrupted, "another node has taken a span over", "none is needed")
}
