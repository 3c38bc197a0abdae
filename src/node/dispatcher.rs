//! The Dispatcher: one span's writer. It opens the span on the sink, hands it the store's blocks in order, and
//! passes on the acknowledged prefix. While idle it has no timer and gets no message.
//!
//! After a restart, and with backoff after an error that is worth retrying, it opens the span again, and the store
//! replays from the last whole transaction.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::shaper::Shaper;
use crate::actor::{AckedPrefix, Address, Backoff, Cx, Fence, Outcome, Permit, Role, Task, contain, within};
use crate::change::{Block, Op, Version};
use crate::error::{Class, Error, ErrorKind};
use crate::protocol::{CALL_LIMIT, Plan, Replay, Round, ToDispatcher, ToManager, ToStore};
use crate::sink::{BATCH_BYTES, Batch, Fences, Lease, Sink, Takeover};

/// What the Dispatchers of one manager have in common.
pub(super) struct Post {
    pub store: Address<ToStore>,
    pub manager: Address<ToManager>,
    pub sink: Arc<dyn Sink>,
    pub fences: Arc<Fences>,
    pub plan: Arc<Plan>,
}

pub(super) struct Dispatcher {
    post: Arc<Post>,
    /// Shared with its later lives, which must not fence the same rivals again.
    next_lease: Arc<Mutex<Arc<Lease>>>,
    lease: Arc<Lease>,
    fence: Arc<Fence>,
    shaper: Option<Shaper>,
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
    waiting: VecDeque<(Block, Version, Permit)>,
    watching: Option<Task>,
    /// The last batch must be acknowledged before another is written.
    barrier: bool,
    /// A batch was dropped, and all before it are acknowledged.
    ended: bool,
    close: Option<Box<dyn FnOnce()>>,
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
    pub fn new(post: Arc<Post>, next_lease: Arc<Mutex<Arc<Lease>>>) -> Self {
        let (lease, fence, shaper) = (next_lease.lock().clone(), Arc::default(), Shaper::new(&post.plan));
        Self { post, next_lease, lease, fence, shaper, round: None, busy: None, backoff: None, failing: None }
    }

    fn open(&mut self, cx: &mut Cx<'_, Self>) {
        self.lease = self.next_lease.lock().clone();
        // The last writer vouched for the target as it left it. This node may have written since, and forgotten.
        if self.lease.takeover == Takeover::Clean && self.post.fences.has_seen(&self.lease.span, self.lease.epoch) {
            self.lease = Arc::new(Lease::new(self.lease.span.clone(), self.lease.epoch));
        }
        let (post, lease) = (self.post.clone(), self.lease.clone());
        let open = within(CALL_LIMIT, "sink", async move {
            let fence = post.fences.raise(&lease.span, lease.epoch).ok_or_else(fenced)?;
            Ok((fence, post.sink.open(&lease).await?))
        });
        self.busy = Some(cx.spawn(open, |this, opened, cx| match opened {
            Ok((fence, held)) => {
                (this.busy, this.fence) = (None, fence);
                *this.next_lease.lock() = Arc::new(Lease::new(this.lease.span.clone(), this.lease.epoch));
                if this.failing.take_if(|call| *call == Call::Open).is_some() {
                    this.tell(None, cx);
                }
                this.open_round(Replay::Transactions { held }, cx);
            }
            Err(error) => this.fault(Call::Open, error, cx),
        }));
    }

    fn tell(&self, error: Option<Error>, cx: &Cx<'_, Self>) {
        cx.send(&self.post.manager, ToManager::Fault { span: self.lease.span.id, epoch: self.lease.epoch, error });
    }

    fn open_round(&mut self, replay: Replay, cx: &Cx<'_, Self>) {
        let round = Round {
            run: self.post.plan.run.number,
            span: self.lease.span.id,
            epoch: self.lease.epoch,
            number: cx.env().next_id(),
        };
        cx.send(&self.post.store, ToStore::Open { round, dispatcher: cx.address().clone(), replay });
        let (env, me, store) = (cx.env().clone(), cx.address().clone(), self.post.store.clone());
        self.round = Some(Delivery {
            round,
            prefix: Rc::new(AckedPrefix::new()),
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
        let Some((batch, lone)) = delivery.next_batch(&self.lease, &self.fence, most) else { return };
        let sink = self.post.sink.clone();
        let (fence, epoch) = (self.fence.clone(), self.lease.epoch);
        let write = contain("sink", async move {
            fence.admit(epoch, || ()).ok_or_else(fenced)?;
            match lone {
                Some(Op::Ddl) => sink.apply_schema_change(batch).await,
                Some(Op::Reset) => sink.reset_table(batch).await,
                _ => sink.write(batch).await,
            }
        });
        self.busy = Some(cx.spawn(write, |this, written, cx| {
            this.busy = None;
            match written {
                Ok(()) => this.advance(cx),
                Err(error) => this.fault(Call::Write, error, cx),
            }
        }));
        self.watch(cx);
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

    fn handle(&mut self, ToDispatcher::Deliver { round, block, end, permit }: ToDispatcher, cx: &mut Cx<'_, Self>) {
        if let Some(delivery) = self.round.as_mut().filter(|delivery| delivery.round.number == round) {
            let shaped = if let Some(shaper) = &mut self.shaper { shaper.apply(&block) } else { Ok(block) };
            match shaped {
                Ok(block) => delivery.waiting.push_back((block, end, permit)),
                Err(error) => return self.fault(Call::Write, error, cx),
            }
            self.advance(cx);
        }
    }
}

fn fenced() -> Error {
    Error::new(ErrorKind::Interrupted, "another node has taken a span over", "none is needed")
}
