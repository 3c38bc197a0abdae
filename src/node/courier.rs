//! How a copy reaches the other actors and the sink: calls that wait for their answer, and batches on a quota.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot};

use super::dispatcher::{Post, write};
use crate::actor::{AckedPrefix, Address, Budget, Env, Fence, Outcome, within};
use crate::change::{Block, TableId, Version};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{
    self, CopyCall, CopyState, REPEAT_TICKS, Round, TICK, ToCoordinator, ToDispatcher, ToManager, ToStore,
};
use crate::sink::{Batch, Lease};

/// How long a throttled copy waits for a load to be acknowledged before it stores the next.
const ACK_WAIT: Duration = Duration::from_millis(100);

/// The least that a sink with a patience is given for a copy's batch, which is larger than most.
const PATIENCE: Duration = Duration::from_secs(30);

type States = Vec<(TableId, CopyState)>;

/// One for each life of a Dispatcher.
pub(super) struct Courier {
    pub post: Arc<Post>,
    pub env: Env,
    dispatcher: Address<ToDispatcher>,
    /// As the span was last opened.
    pub opened: RefCell<(Arc<Lease>, Arc<Fence>)>,
    /// The sink has acknowledged something since it last failed.
    pub has_progressed: Cell<bool>,
    calls: RefCell<BTreeMap<u64, oneshot::Sender<States>>>,
    /// Calls into the sink for one span must not overlap.
    turn: tokio::sync::Mutex<()>,
    /// Twice the changefeed's, so that one load is written while another commits.
    quota: Budget,
}

impl Courier {
    pub fn new(post: Arc<Post>, lease: Arc<Lease>, env: Env, dispatcher: Address<ToDispatcher>) -> Rc<Self> {
        let (quota, opened) =
            (Budget::new(post.plan.memory_quota.saturating_mul(2)), RefCell::new((lease, Arc::default())));
        let (has_progressed, calls, turn) = Default::default();
        Rc::new(Self { post, env, dispatcher, opened, has_progressed, calls, turn, quota })
    }

    pub fn lease(&self) -> Arc<Lease> {
        self.opened.borrow().0.clone()
    }

    pub fn answered(&self, number: u64, states: States) {
        if let Some(caller) = self.calls.borrow_mut().remove(&number) {
            let _ = caller.send(states);
        }
    }

    fn expect(&self) -> (u64, oneshot::Receiver<States>) {
        let (number, (sender, answer), mut calls) = (self.env.next_id(), oneshot::channel(), self.calls.borrow_mut());
        calls.retain(|_, caller| !caller.is_closed());
        calls.insert(number, sender);
        (number, answer)
    }

    /// Calls the Coordinator. If that never answers, the run's lease ends the Dispatcher.
    pub async fn call(
        &self,
        tables: Vec<(TableId, Option<CopyState>)>,
        bytes: usize,
        trouble: Option<Error>,
    ) -> States {
        let ((number, mut answer), run, epoch) = (self.expect(), self.post.plan.run.clone(), self.lease().epoch);
        let call = CopyCall { run, epoch, number, dispatcher: self.dispatcher.clone(), tables, bytes, trouble };
        loop {
            self.env.transport().send(
                self.dispatcher.name(),
                &protocol::coordinator(),
                ToCoordinator::Copy(call.clone()),
            );
            if let Ok(Ok(states)) = tokio::time::timeout(TICK * REPEAT_TICKS, &mut answer).await {
                return states;
            }
        }
    }

    /// Waits until live traffic leaves the node room for so many bytes.
    pub async fn wait_for_room(&self, bytes: usize) {
        let ((number, answer), lease) = (self.expect(), self.lease());
        let round = Round { run: self.post.plan.run.number, span: lease.span.id, epoch: lease.epoch, number };
        let wish = ToStore::Copy { round, dispatcher: self.dispatcher.clone(), bytes };
        self.env.transport().send(self.dispatcher.name(), &self.post.store, wish);
        let _ = answer.await;
    }

    async fn patiently<T>(&self, wait: impl Future<Output = Result<T>>) -> Result<T> {
        match self.post.sink.patience() {
            Some(patience) => within(patience.max(PATIENCE), "sink", wait).await,
            None => wait.await,
        }
    }
}

/// An unbroken run of batches to the sink.
pub(super) struct Shipment<'a> {
    courier: &'a Courier,
    prefix: AckedPrefix,
    pub acked: Cell<Option<Version>>,
    /// Told after each load of a throttled copy.
    pub delivered: tokio::sync::Notify,
}

impl<'a> Shipment<'a> {
    pub fn new(courier: &'a Courier) -> Self {
        Self { courier, prefix: AckedPrefix::new(), acked: Cell::new(None), delivered: Default::default() }
    }

    /// Sends each load in batches of one table, and waits until all are acknowledged.
    pub async fn deliver(&self, mut loads: mpsc::Receiver<Vec<Block>>) -> Result<()> {
        let table = |block: &Block| block.outline().tables.first().map(|table| table.id);
        while let Some(load) = loads.recv().await {
            let mut load = load.into_iter().peekable();
            while let Some(first) = load.next() {
                let (mut room, mut blocks) =
                    (self.courier.post.sink.batch_bytes().saturating_sub(first.weight()), vec![first]);
                while let Some(next) = load.next_if(|next| next.weight() <= room && table(next) == table(&blocks[0])) {
                    room -= next.weight();
                    blocks.push(next);
                }
                self.send(blocks).await?;
            }
            if self.courier.post.plan.catch_up_rate.is_some() {
                tokio::time::timeout(ACK_WAIT, self.settle()).await.unwrap_or(Ok(()))?;
                self.delivered.notify_one();
            }
        }
        self.settle().await
    }

    /// The blocks are of one table, and none is empty.
    pub async fn send(&self, blocks: Vec<Block>) -> Result<()> {
        let (courier, quota) = (self.courier, &self.courier.quota);
        let Some((_, end)) = blocks.last().and_then(|block| block.outline().range) else { return Ok(()) };
        self.wait_until(|| !self.prefix.is_broken() && quota.used() < quota.limit()).await?;
        let (lease, fence) = courier.opened.borrow().clone();
        let (lone, permit) = (blocks[0].lone_op(), quota.take(blocks.iter().map(Block::weight).sum()));
        let batch = Batch::new(lease, fence, blocks, end, permit, self.prefix.issue(end));
        let _turn = courier.turn.lock().await;
        courier.patiently(write(courier.post.sink.clone(), batch, lone)).await?;
        poll_fn(|task| self.prefix.poll(task)).now_or_never().map_or(Ok(()), |outcome| self.hear(outcome))
    }

    /// Waits until all is acknowledged.
    pub async fn settle(&self) -> Result<()> {
        self.wait_until(|| false).await
    }

    async fn wait_until(&self, is_enough: impl Fn() -> bool) -> Result<()> {
        while !self.prefix.is_settled() && !is_enough() {
            self.hear(self.courier.patiently(poll_fn(|task| self.prefix.poll(task)).map(Ok)).await?)?;
        }
        Ok(())
    }

    fn hear(&self, Outcome { acked, error, ended }: Outcome) -> Result<()> {
        let Courier { post, env, dispatcher, has_progressed, .. } = self.courier;
        self.acked.set(acked.or(self.acked.get()));
        if acked.is_some() && !has_progressed.replace(true) {
            let lease = self.courier.lease();
            let works = ToManager::Fault { span: lease.span.id, epoch: lease.epoch, error: None };
            env.transport().send(dispatcher.name(), &post.manager, works);
        }
        let dropped = || Error::new(ErrorKind::Unavailable, "a batch of a copy was dropped", "acknowledge each batch");
        error.or_else(|| ended.then(dropped)).map_or(Ok(()), Err)
    }
}
