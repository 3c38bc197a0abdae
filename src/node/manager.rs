//! The DispatcherManager: one changefeed's sink and Dispatchers on one node.
//!
//! It folds their progress into one heartbeat, which also says if the sink fails or hangs. At a fault that no retry
//! can mend it stops them all, and the Maintainer decides what follows. It keeps holding the spans in the store, so
//! that a new sink reads nothing from the source again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use actix::Arbiter;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::copier::COPIES_AT_ONCE;
use super::dispatcher::{Dispatcher, Post};
use crate::actor::{Child, Cx, Role, Task, guard, within};
use crate::change::{Epoch, SpanId, Watermark};
use crate::error::{Class, Error, ErrorKind};
use crate::protocol::{
    Assignment, CALL_LIMIT, Flow, Heartbeat, Mode, NodeId, Progress, REPEAT_TICKS, Stage, TICK, ToDispatcher,
    ToMaintainer, ToManager, ToStore,
};
use crate::sink::{Lease, Sink, SinkContext, Sinks, Takeover};
use crate::source::{Source, Sources};

/// What the Agent keeps for a manager, and from which a restart begins.
pub(super) struct Held {
    pub assignment: Assignment,
    /// The last checkpoint, with its version. The source may have released all before it by the time the store has
    /// to subscribe again.
    pub reached: Option<(Epoch, Watermark)>,
}

pub(super) struct Manager {
    node: NodeId,
    held: Arc<Mutex<Held>>,
    assignment: Assignment,
    sinks: Arc<Sinks>,
    sources: Arc<Sources>,
    phase: Phase,
    /// What [`Sink::patience`] said of the newest sink.
    patience: Option<Duration>,
    /// Why the sink counts as failing, though it is still tried.
    retrying: Option<Error>,
    sent: Heartbeat,
    quiet_ticks: u32,
}

enum Phase {
    Connecting { _task: Task },
    Writing(Writers),
    Faulted(Error),
    Closed,
}

struct Writers {
    dispatchers: BTreeMap<SpanId, (Epoch, Child<Dispatcher>)>,
    sink: Connected,
    source: Arc<dyn Source>,
    copy_slots: Arc<Semaphore>,
    /// The store's subscription and the version that the Dispatchers were made for.
    made_for: Option<(u64, Epoch)>,
    /// The errors that Dispatchers are retrying.
    errors: BTreeMap<SpanId, Error>,
    announcing: Option<Task>,
}

/// Closes the sink however its manager ends.
struct Connected(Arc<dyn Sink>);

impl Drop for Connected {
    fn drop(&mut self) {
        let sink = self.0.clone();
        let close = async move {
            sink.close().await;
            Ok(())
        };
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(within(CALL_LIMIT, "sink", close));
        }
    }
}

impl Manager {
    pub fn new(node: NodeId, held: Arc<Mutex<Held>>, sinks: Arc<Sinks>, sources: Arc<Sources>) -> Self {
        let assignment = held.lock().assignment.clone();
        let (patience, retrying, sent, quiet_ticks) = Default::default();
        Self { node, held, assignment, sinks, sources, phase: Phase::Closed, patience, retrying, sent, quiet_ticks }
    }

    fn hold(&self, cx: &Cx<'_, Self>) {
        let (assignment, reached) = (self.assignment.clone(), self.held.lock().reached.clone());
        let sink_failing = matches!(self.phase, Phase::Faulted(_)) || self.retrying.is_some();
        cx.send(&self.node.store(), ToStore::Hold { assignment, reached, sink_failing });
    }

    /// Gives up the sink that it has, and makes a new one unless it is to have none.
    fn connect(&mut self, cx: &mut Cx<'_, Self>) {
        self.phase = Phase::Closed;
        if self.assignment.flow >= Flow::Closed {
            return;
        }
        let (sinks, context) =
            (&self.sinks, SinkContext { node: Some(self.node), ..self.assignment.plan.sink.clone() });
        let made = guard("sink", || sinks.make(&context).map(|sink| (sink.patience(), Connected(sink))));
        self.patience = made.as_ref().ok().and_then(|(patience, _)| *patience);
        let source = guard("source", || self.sources.make(&self.assignment.plan.source_uri));
        let connect = within(CALL_LIMIT, "sink", async move {
            let ((_, sink), source) = (made?, source?);
            sink.0.connect().await.map(|()| (sink, source))
        });
        let task = cx.spawn(connect, |this, connected, cx| {
            let (dispatchers, made_for, errors, announcing) = Default::default();
            let copy_slots = Arc::new(Semaphore::new(COPIES_AT_ONCE));
            let writing = |(sink, source)| {
                Phase::Writing(Writers { dispatchers, sink, source, copy_slots, made_for, errors, announcing })
            };
            this.phase = connected.map_or_else(Phase::Faulted, writing);
            this.hold(cx);
        });
        self.phase = Phase::Connecting { _task: task };
    }

    fn fault(&mut self, span: SpanId, epoch: Epoch, error: Option<Error>) {
        let Phase::Writing(writers) = &mut self.phase else { return };
        match error {
            _ if writers.dispatchers.get(&span).is_none_or(|(current, _)| *current != epoch) => {}
            None => drop(writers.errors.remove(&span)),
            Some(error) if error.class() == Class::Retry => drop(writers.errors.insert(span, error)),
            Some(error) => self.phase = Phase::Faulted(error),
        }
    }

    /// One that comes while the sink is still busy with the last is left out.
    fn announce(&mut self, checkpoint: Watermark, cx: &mut Cx<'_, Self>) {
        let Phase::Writing(Writers { sink, announcing: announcing @ None, .. }) = &mut self.phase else { return };
        let sink = sink.0.clone();
        let call = within(CALL_LIMIT, "sink", async move { sink.checkpoint(&checkpoint).await });
        *announcing = Some(cx.spawn(call, |this, outcome, _| match (outcome, &mut this.phase) {
            (Err(error), _) if error.class() != Class::Retry => this.phase = Phase::Faulted(error),
            (_, Phase::Writing(writers)) => writers.announcing = None,
            _ => {}
        }));
    }

    /// Runs one Dispatcher for each span that is to be written, now that the store has the assignment too.
    fn staff(&mut self, subscription: u64, cx: &Cx<'_, Self>) {
        let Phase::Writing(writers) = &mut self.phase else { return };
        let Assignment { plan, version, duties, .. } = &self.assignment;
        let made_for = writers.made_for.replace((subscription, *version));
        if made_for == writers.made_for {
            return;
        }
        let mut old = std::mem::take(&mut writers.dispatchers);
        old.retain(|_, _| made_for.is_some_and(|(known, _)| known == subscription));
        let (store, manager, fences) = (self.node.store(), cx.address().clone(), self.sinks.fences(&plan.sink));
        let (sink, source, copy_slots) = (writers.sink.0.clone(), writers.source.clone(), writers.copy_slots.clone());
        let post = Arc::new(Post { plan: plan.clone(), store, manager, sink, fences, source, copy_slots });
        for duty in duties.iter().filter(|duty| duty.mode != Mode::Standby) {
            let running = old.remove(&duty.span.id).filter(|(epoch, _)| *epoch == duty.epoch);
            if running.is_none() {
                writers.errors.remove(&duty.span.id);
            }
            let start = || {
                let takeover = match &duty.takeover {
                    Takeover::Clean => Takeover::Clean,
                    other => Takeover::from(other.rivals().iter().copied().filter(|rival| *rival != self.node)),
                };
                let lease =
                    Arc::new(Mutex::new(Arc::new(Lease { span: duty.span.clone(), epoch: duty.epoch, takeover })));
                let (post, address) = (post.clone(), self.node.dispatcher(&plan.run, duty.span.id));
                let name = address.clone();
                let dispatcher = move |env: &_| Dispatcher::new(post.clone(), lease.clone(), env, name.clone());
                (duty.epoch, Child::spawn(cx.env(), &Arbiter::current(), address, dispatcher))
            };
            let dispatcher = running.or_else(|| (duty.mode == Mode::Active).then(start));
            writers.dispatchers.extend(dispatcher.map(|dispatcher| (duty.span.id, dispatcher)));
        }
        writers.errors.retain(|span, _| writers.dispatchers.contains_key(span));
    }

    fn progress(&mut self, Progress { subscription, mut heartbeat, stalled }: Progress, cx: &Cx<'_, Self>) {
        if let Some(checkpoint) = &heartbeat.checkpoint {
            self.held.lock().reached = Some((heartbeat.version, checkpoint.clone()));
        }
        // The sink's state below must belong to the heartbeat's version.
        if heartbeat.version != self.assignment.version {
            return;
        }
        self.staff(subscription, cx);
        heartbeat.connected = matches!(self.phase, Phase::Writing(_));
        if !heartbeat.connected {
            heartbeat.waiting =
                heartbeat.waiting.filter(|(stage, _)| *stage == Stage::Sink).or(Some((Stage::Sink, None)));
        }
        let hang = || self.patience.filter(|patience| stalled >= *patience).map(hanging);
        self.retrying = match &self.phase {
            Phase::Writing(writers) => writers.errors.values().next().cloned().or_else(hang),
            Phase::Connecting { .. } => hang(),
            Phase::Faulted(_) | Phase::Closed => None,
        };
        heartbeat.retrying.clone_from(&self.retrying);
        if let Phase::Faulted(error) = &self.phase {
            (heartbeat.sink_fault, heartbeat.drained) = (Some(error.clone()), self.assignment.flow != Flow::Writing);
        }
        if heartbeat != self.sent
            || self.quiet_ticks >= REPEAT_TICKS
            || !heartbeat.transit.is_empty() && self.quiet_ticks > 0
        {
            (self.sent, self.quiet_ticks) = (heartbeat.clone(), 0);
            cx.send(&self.assignment.plan.run.maintainer(), ToMaintainer::Heartbeat { node: self.node, heartbeat });
        }
    }
}

fn hanging(patience: Duration) -> Error {
    let cause = format!("the sink has acknowledged nothing for over {patience:?}");
    Error::new(ErrorKind::Unavailable, cause, "check the target's health, and the network to it")
}

impl Role for Manager {
    type Mail = ToManager;

    const TICK: Option<Duration> = Some(TICK);

    fn start(&mut self, cx: &mut Cx<'_, Self>) {
        self.connect(cx);
        self.hold(cx);
    }

    fn handle(&mut self, mail: ToManager, cx: &mut Cx<'_, Self>) {
        match mail {
            ToManager::Progress(progress) => return self.progress(progress, cx),
            ToManager::Reassigned => {
                let assignment = self.held.lock().assignment.clone();
                if std::mem::replace(&mut self.assignment, assignment).sink != self.assignment.sink
                    || self.assignment.flow >= Flow::Closed
                {
                    self.connect(cx);
                }
                // It is repeated because its answer was lost.
                self.quiet_ticks = REPEAT_TICKS;
            }
            ToManager::Fault { span, epoch, error: None } => return self.fault(span, epoch, None),
            ToManager::Fault { span, epoch, error } => self.fault(span, epoch, error),
            ToManager::Stored(checkpoint) => return self.announce(checkpoint, cx),
            ToManager::Barriers(barriers) => {
                return cx
                    .send(&self.node.store(), ToStore::Barriers { run: self.assignment.plan.run.number, barriers });
            }
            ToManager::Due(tables) => {
                let Phase::Writing(writers) = &self.phase else { return };
                let known =
                    tables.into_iter().filter_map(|(span, table)| Some((writers.dispatchers.get(&span)?, table)));
                return known
                    .for_each(|((_, dispatcher), table)| cx.send(dispatcher.address(), ToDispatcher::Due(table)));
            }
        }
        self.hold(cx);
    }

    fn tick(&mut self, cx: &mut Cx<'_, Self>) {
        self.quiet_ticks += 1;
        self.hold(cx);
    }
}
