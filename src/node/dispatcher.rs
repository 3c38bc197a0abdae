//! The Dispatcher: one span's writer. It opens the span on the sink, hands it the store's blocks in order, and
//! passes on the acknowledged prefix. While idle it has no timer and gets no message.
//!
//! After a restart, and with backoff after an error that is worth retrying, it opens the span again, and the store
//! replays from the last whole transaction. Tables that are due for a copy get that first, from the [`copier`].

use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::copier::{self, States};
use super::courier::Courier;
use super::seam::Seam;
use super::shaper::Shaper;
use crate::actor::{AckedPrefix, Address, Backoff, Cx, Env, Fence, Outcome, Permit, Role, Task, contain, within};
use crate::change::{Block, Held, Op, Position, Version};
use crate::error::{Class, Error, ErrorKind, Result};
use crate::protocol::{CALL_LIMIT, CopyStage, Plan, Replay, Round, ToDispatcher, ToManager, ToStore};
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

/// The state of one round. Dropping it closes the round.
struct Delivery {
    round: Round,
    prefix: Rc<AckedPrefix>,
    /// What must pass the seam or await a copy's end, and all that came after it.
    arrived: VecDeque<Arrival>,
    is_sewing: bool,
    waiting: VecDeque<(Block, Version, Permit)>,
    watching: Option<Task>,
    /// The last batch must be acknowledged before another is written.
    barrier: bool,
    /// A batch was dropped, and all before it are acknowledged.
    ended: bool,
    close: Option<Box<dyn FnOnce()>>,
}

enum Arrival {
    Block(Block, Version, Permit),
    Reached(Position),
}

impl Drop for Delivery {
    fn drop(&mut self) {
        self.close.take().into_iter().for_each(|close| close());
    }
}

impl Delivery {
    /// The next batch, and its operation if it stands alone.
    fn next_batch(&mut self, lease: &Arc<Lease>, fence: &Arc<Fence>, most: usize) -> Option<(Batch, Option<Op>)> {
        let lone = self.waiting.front()?.0.lone_op();
        if self.prefix.is_broken() || (self.barrier || lone.is_some()) && !self.prefix.is_settled() {
            return None;
        }
        self.barrier = lone.is_some();
        let (first, mut end, mut permit) = self.waiting.pop_front()?;
        let (mut bytes, mut blocks) = (first.weight(), vec![first]);
        let joins =
            |bytes: usize, block: &Block| lone.is_none() && !block.outline().alone && bytes + block.weight() <= most;
        while let Some((block, its_end, its_permit)) = self.waiting.pop_front_if(|(block, ..)| joins(bytes, block)) {
            (bytes, end) = (bytes + block.weight(), its_end);
            permit.absorb(its_permit);
            blocks.push(block);
        }
        Some((Batch::new(lease.clone(), fence.clone(), blocks, end, permit, self.prefix.issue(end)), lone))
    }
}

impl Dispatcher {
    pub fn new(post: Arc<Post>, next_lease: Arc<Mutex<Arc<Lease>>>, env: &Env, address: Address<ToDispatcher>) -> Self {
        let courier = Courier::new(post.clone(), next_lease.lock().clone(), env.clone(), address);
        let (shaper, (seam, unfinished, round, busy, backoff, failing)) = (Shaper::new(&post.plan), Default::default());
        Self { post, next_lease, courier, shaper, seam, unfinished, round, busy, backoff, failing }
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
                this.tell(None, cx);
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
        self.open_round(Replay::Transactions { held }, cx);
    }

    fn tell(&self, error: Option<Error>, cx: &Cx<'_, Self>) {
        let lease = self.courier.lease();
        cx.send(&self.post.manager, ToManager::Fault { span: lease.span.id, epoch: lease.epoch, error });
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
        let (env, me, store) = (cx.env().clone(), cx.address().clone(), self.post.store.clone());
        self.round = Some(Delivery {
            round,
            prefix: Rc::new(AckedPrefix::new()),
            arrived: VecDeque::new(),
            is_sewing: false,
            waiting: VecDeque::new(),
            watching: None,
            barrier: false,
            ended: false,
            close: Some(Box::new(move || env.transport().send(me.name(), &store, ToStore::Close { round }))),
        });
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
        let (lease, fence) = self.courier.opened.borrow().clone();
        let Some((batch, lone)) = delivery.next_batch(&lease, &fence, most) else { return self.sew(cx) };
        self.busy = Some(cx.spawn(write(self.post.sink.clone(), batch, lone), Self::done));
        self.watch(cx);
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
        let (courier, seam, mut blocks, mut receipts) =
            (self.courier.clone(), self.seam.clone(), Vec::new(), Vec::new());
        while let Some(Arrival::Block(block, end, permit)) =
            delivery.arrived.pop_front_if(|it| matches!(it, Arrival::Block(..)))
        {
            blocks.push(block);
            receipts.push((end, permit));
        }
        if !blocks.is_empty() {
            delivery.is_sewing = true;
            let join = async move {
                match seam.join(&blocks, &*courier.post.source).await? {
                    Ok(blocks) => Ok(blocks),
                    Err(table) => copier::spoil(&courier, table).await,
                }
            };
            self.busy = Some(cx.spawn(join, |this, joined: Result<Vec<Block>>, cx| {
                let queue = |blocks: Vec<_>| {
                    blocks
                        .into_iter()
                        .zip(receipts)
                        .try_for_each(|(block, (end, permit))| this.queue(block, end, permit))
                };
                let queued = joined.and_then(queue);
                this.done(queued, cx);
            }));
        } else if let Some(Arrival::Reached(position)) = delivery.arrived.pop_front_if(|_| delivery.prefix.is_settled())
        {
            let states = std::mem::take(&mut self.unfinished);
            self.busy = Some(cx.spawn(async move { copier::finish(&courier, states, position).await }, Self::done));
        }
    }

    fn queue(&mut self, block: Block, end: Version, permit: Permit) -> Result<()> {
        let block = if let Some(shaper) = &mut self.shaper { shaper.apply(&block)? } else { block };
        if let Some(delivery) = &mut self.round {
            delivery.is_sewing = false;
            delivery.waiting.push_back((block, end, permit));
        }
        Ok(())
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
            self.backoff = None;
            cx.send(&self.post.store, ToStore::Ack { round: delivery.round, through });
        }
        let is_settled = delivery.prefix.is_settled();
        if let Some(error) = outcome.error {
            return self.fault(Call::Write, error, cx);
        } else if outcome.acked.is_some() && self.failing.take().is_some() {
            self.tell(None, cx);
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
        self.tell(Some(error), cx);
    }
}

impl Role for Dispatcher {
    type Mail = ToDispatcher;

    fn start(&mut self, cx: &mut Cx<'_, Self>) {
        // An earlier life may have said that it was retrying.
        self.tell(None, cx);
        self.open(cx);
    }

    fn handle(&mut self, mail: ToDispatcher, cx: &mut Cx<'_, Self>) {
        let (round, arrival) = match mail {
            ToDispatcher::Deliver { round, block, end, permit } => (round, Arrival::Block(block, end, permit)),
            ToDispatcher::Reached { round, position } => (round, Arrival::Reached(position)),
            ToDispatcher::Answer { number, states, .. } => return self.courier.answered(number, states),
        };
        let Some(delivery) = self.round.as_mut().filter(|delivery| delivery.round.number == round) else { return };
        match arrival {
            Arrival::Block(block, end, permit)
                if !delivery.is_sewing && delivery.arrived.is_empty() && !self.seam.concerns(&block) =>
            {
                if let Err(error) = self.queue(block, end, permit) {
                    return self.fault(Call::Write, error, cx);
                }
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
