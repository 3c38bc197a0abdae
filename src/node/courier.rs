//! How a copy or a schema change reaches the other actors and the sink: calls that wait for their answer, and batches on a quota.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot};

use super::dispatcher::{Post, write};
use crate::actor::{AckedPrefix, Address, Budget, Env, Fence, Mail, Outcome, within};
use crate::change::{Block, Op, TableId, Version};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{
    self, Answer, CopyCall, CopyState, Question, REPEAT_TICKS, Round, Ruling, SchemaCall, TICK, ToCoordinator,
    ToDispatcher, ToManager, ToStore, Wait,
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
    calls: RefCell<BTreeMap<u64, oneshot::Sender<Answer>>>,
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

    pub fn answered(&self, number: u64, answer: Answer) {
        if let Some(caller) = self.calls.borrow_mut().remove(&number) {
            let _ = caller.send(answer);
        }
    }

    fn expect(&self) -> (u64, oneshot::Receiver<Answer>) {
        let (number, (sender, answer), mut calls) = (self.env.next_id(), oneshot::channel(), self.calls.borrow_mut());
        calls.retain(|_, caller| !caller.is_closed());
        calls.insert(number, sender);
        (number, answer)
    }

    pub fn send<M: Mail>(&self, to: &Address<M>, mail: M) {
        self.env.transport().send(self.dispatcher.name(), to, mail);
    }

    /// Tells the manager that the sink has failed, or with no error that it works.
    pub fn report(&self, error: Option<Error>) {
        let lease = self.lease();
        self.send(&self.post.manager, ToManager::Fault { span: lease.span.id, epoch: lease.epoch, error });
    }

    /// If the Coordinator never answers, the run's lease ends the Dispatcher.
    async fn insist(&self, call: impl Fn(u64) -> ToCoordinator) -> Answer {
        let (number, mut answer) = self.expect();
        loop {
            self.send(&protocol::coordinator(), call(number));
            if let Ok(Ok(answer)) = tokio::time::timeout(TICK * REPEAT_TICKS, &mut answer).await {
                return answer;
            }
        }
    }

    /// Calls the Coordinator about copies.
    pub async fn call(
        &self,
        tables: Vec<(TableId, Option<CopyState>)>,
        bytes: usize,
        trouble: Option<Error>,
    ) -> States {
        let (run, epoch, dispatcher) = (self.post.plan.run.clone(), self.lease().epoch, self.dispatcher.clone());
        let call = CopyCall { run, epoch, number: 0, dispatcher, tables, bytes, trouble };
        match self.insist(|number| ToCoordinator::Copy(CopyCall { number, ..call.clone() })).await {
            Answer::States(states) => states,
            Answer::Go | Answer::Ruling(_) => Vec::new(),
        }
    }

    /// Calls the Coordinator about a table's schema.
    pub async fn ask(&self, table: TableId, question: Question) -> Ruling {
        let (run, dispatcher) = (self.post.plan.run.clone(), self.dispatcher.clone());
        let call = SchemaCall { run, number: 0, dispatcher, table, question };
        match self.insist(|number| ToCoordinator::Schema(SchemaCall { number, ..call.clone() })).await {
            Answer::Ruling(ruling) => ruling,
            Answer::Go | Answer::States(_) => Ruling::Refused,
        }
    }

    /// Waits until live traffic leaves the node room for so many bytes.
    pub async fn wait_for_room(&self, bytes: usize) {
        let ((number, answer), lease) = (self.expect(), self.lease());
        let round = Round { run: self.post.plan.run.number, span: lease.span.id, epoch: lease.epoch, number };
        self.send(&self.post.store, ToStore::Copy { round, dispatcher: self.dispatcher.clone(), bytes });
        let _ = answer.await;
    }

    /// Stands at a schema change until the store lets it go on. If the span is taken away, that is never.
    pub async fn stand(&self, round: Round, wait: Wait) {
        let (number, answer) = self.expect();
        self.send(&self.post.store, ToStore::Suspend { round, number, wait });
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
        let call = write(courier.post.sink.clone(), batch, lone);
        // A statement takes as long as it takes.
        if lone == Some(Op::Ddl) {
            call.await?
        } else {
            courier.patiently(call).await?
        }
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
        self.acked.set(acked.or(self.acked.get()));
        if acked.is_some() && !self.courier.has_progressed.replace(true) {
            self.courier.report(None);
        }
        let dropped = || {
            Error::new(
                ErrorKind::Unavailable,
                "a batch of a copy or a schema change was dropped",
                "acknowledge each batch",
            )
        };
        error.or_else(|| ended.then(dropped)).map_or(Ok(()), Err)
    }
}
