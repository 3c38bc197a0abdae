//! The DispatcherManager: one changefeed's sink and Dispatchers on one node.
//!
//! It folds their progress into one heartbeat. At a fault it stops them all and says so, and the Maintainer decides
//! what follows. It keeps holding the spans in the store, so that a new sink reads nothing from the source again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use actix::Arbiter;
use parking_lot::Mutex;

use super::dispatcher::{Dispatcher, Post};
use crate::actor::{Child, Cx, Role, Task, within};
use crate::change::{Epoch, SpanId, Watermark};
use crate::error::Error;
use crate::protocol::{
    Assignment, CALL_LIMIT, Heartbeat, Mode, NodeId, Progress, REPEAT_TICKS, Stage, TICK, ToMaintainer, ToManager,
    ToStore,
};
use crate::sink::{Lease, Sink, SinkContext, Sinks};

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
    phase: Phase,
    draining: bool,
    sent: Heartbeat,
    quiet_ticks: u32,
}

enum Phase {
    Connecting { _task: Option<Task> },
    Writing(Writers),
    Faulted(Error),
}

struct Writers {
    dispatchers: BTreeMap<SpanId, (Epoch, Child<Dispatcher>)>,
    sink: Connected,
    /// The store's subscription and the version that the Dispatchers were made for.
    made_for: Option<(u64, Epoch)>,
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
    pub fn new(node: NodeId, held: Arc<Mutex<Held>>, sinks: Arc<Sinks>) -> Self {
        let (assignment, phase) = (held.lock().assignment.clone(), Phase::Connecting { _task: None });
        Self { node, held, assignment, sinks, phase, draining: false, sent: Heartbeat::default(), quiet_ticks: 0 }
    }

    fn hold(&self, cx: &Cx<'_, Self>) {
        let (assignment, reached) = (self.assignment.clone(), self.held.lock().reached.clone());
        let sink_failing = matches!(self.phase, Phase::Faulted(_));
        cx.send(&self.node.store(), ToStore::Hold { assignment, reached, draining: self.draining, sink_failing });
    }

    fn connect(&mut self, cx: &mut Cx<'_, Self>) {
        let (sinks, plan) = (self.sinks.clone(), &self.assignment.plan);
        let context = SinkContext { node: Some(self.node), ..plan.sink.clone() };
        let connect = within(CALL_LIMIT, "sink", async move {
            let sink = Connected(sinks.make(&context)?);
            sink.0.connect().await.map(|()| sink)
        });
        let task = cx.spawn(connect, |this, connected, cx| {
            let writing = |sink| Phase::Writing(Writers { dispatchers: BTreeMap::new(), sink, made_for: None });
            this.phase = connected.map_or_else(Phase::Faulted, writing);
            this.hold(cx);
        });
        self.phase = Phase::Connecting { _task: Some(task) };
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
        let post = Arc::new(Post { run: plan.run.number, store, manager, sink: writers.sink.0.clone(), fences });
        for duty in duties.iter().filter(|duty| duty.mode != Mode::Standby) {
            let running = old.remove(&duty.span.id).filter(|(epoch, _)| *epoch == duty.epoch);
            let start = || {
                let (post, lease) = (post.clone(), Arc::new(Lease::new(duty.span.clone(), duty.epoch)));
                let dispatcher = move |_: &_| Dispatcher::new(post.clone(), lease.clone());
                (
                    duty.epoch,
                    Child::spawn(
                        cx.env(),
                        &Arbiter::current(),
                        self.node.dispatcher(&plan.run, duty.span.id),
                        dispatcher,
                    ),
                )
            };
            let dispatcher = running.or_else(|| (duty.mode == Mode::Active).then(start));
            writers.dispatchers.extend(dispatcher.map(|dispatcher| (duty.span.id, dispatcher)));
        }
    }

    fn progress(&mut self, Progress { subscription, mut heartbeat }: Progress, cx: &Cx<'_, Self>) {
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
        if let Phase::Faulted(error) = &self.phase {
            (heartbeat.sink_fault, heartbeat.drained) = (Some(error.clone()), self.draining);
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
                if std::mem::replace(&mut self.assignment, assignment).sink != self.assignment.sink {
                    self.connect(cx);
                }
                // It is repeated because its answer was lost.
                self.quiet_ticks = REPEAT_TICKS;
            }
            ToManager::Fault { span, epoch, error } => {
                tracing::debug!(%span, %error, "the sink failed");
                let is_current =
                    |writers: &Writers| writers.dispatchers.get(&span).is_some_and(|(current, _)| *current == epoch);
                if matches!(&self.phase, Phase::Writing(writers) if is_current(writers)) {
                    self.phase = Phase::Faulted(error);
                }
            }
            ToManager::Drain => self.draining = true,
        }
        self.hold(cx);
    }

    fn tick(&mut self, cx: &mut Cx<'_, Self>) {
        self.quiet_ticks += 1;
        self.hold(cx);
    }
}
