//! The DispatcherManager: one changefeed's sink and Dispatchers on one node, for one epoch.
//!
//! It folds their progress into one heartbeat. At a fault it stops them all and says so, and the Maintainer decides
//! what follows. It keeps holding the share in the store, so that a successor reads nothing from the source again.

use std::sync::Arc;
use std::time::Duration;

use actix::Arbiter;
use parking_lot::Mutex;

use super::dispatcher::Dispatcher;
use crate::actor::{Child, Cx, Role, Task, within};
use crate::error::Error;
use crate::protocol::{
    CALL_LIMIT, Heartbeat, NodeId, Progress, REPEAT_TICKS, Share, Stage, TICK, ToMaintainer, ToManager, ToStore,
};
use crate::sink::{Lease, Sink, Sinks};

pub(super) struct Manager {
    node: NodeId,
    share: Share,
    /// The agent's copy, from which a restart begins. The `start` of both follows the checkpoint: the source
    /// may have released all before it by the time the store has to make the subscription again.
    assigned: Arc<Mutex<Share>>,
    sinks: Arc<Sinks>,
    phase: Phase,
    /// The store's subscription, once it has one.
    subscription: Option<u64>,
    draining: bool,
    sent: Heartbeat,
    quiet_ticks: u32,
}

enum Phase {
    Connecting { _task: Option<Task> },
    Writing { dispatchers: Vec<Child<Dispatcher>>, sink: Connected },
    Faulted(Error),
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
    pub fn new(node: NodeId, assigned: Arc<Mutex<Share>>, sinks: Arc<Sinks>) -> Self {
        let share = assigned.lock().clone();
        let (phase, sent) = (Phase::Connecting { _task: None }, Heartbeat::default());
        Self { node, share, assigned, sinks, phase, subscription: None, draining: false, sent, quiet_ticks: 0 }
    }

    fn hold(&self, cx: &Cx<'_, Self>) {
        cx.send(&self.node.store(), ToStore::Hold { share: self.share.clone(), draining: self.draining });
    }

    fn fault(&mut self, error: Error, cx: &Cx<'_, Self>) {
        if !matches!(self.phase, Phase::Faulted(_)) {
            self.phase = Phase::Faulted(error);
            self.hold(cx);
        }
    }

    fn progress(&mut self, Progress { subscription, mut heartbeat }: Progress, cx: &Cx<'_, Self>) {
        let renewed = self.subscription.replace(subscription) != Some(subscription);
        match &mut self.phase {
            Phase::Writing { dispatchers, sink } if renewed || dispatchers.is_empty() => {
                dispatchers.clear();
                for span in self.share.spans.iter() {
                    let (node, share, sink) = (self.node, self.share.clone(), sink.0.clone());
                    let address = node.dispatcher(&share.plan.run, span.id);
                    let lease = Arc::new(Lease { span: span.clone(), epoch: share.epoch });
                    let manager = cx.address().clone();
                    let dispatcher = move |env: &_| {
                        Dispatcher::new(env, node, share.id, manager.clone(), lease.clone(), sink.clone())
                    };
                    dispatchers.push(Child::spawn(cx.env(), &Arbiter::current(), address, dispatcher));
                }
            }
            Phase::Writing { .. } => {}
            Phase::Connecting { .. } => heartbeat.waiting = Some((Stage::Sink, None)),
            Phase::Faulted(error) => {
                heartbeat.waiting =
                    heartbeat.waiting.filter(|(stage, _)| *stage == Stage::Sink).or(Some((Stage::Sink, None)));
                (heartbeat.sink_fault, heartbeat.drained) = (Some(error.clone()), self.draining);
            }
        }
        self.share.start.advance(&heartbeat.checkpoint);
        self.assigned.lock().start.advance(&heartbeat.checkpoint);
        if heartbeat != self.sent || self.quiet_ticks >= REPEAT_TICKS {
            (self.sent, self.quiet_ticks) = (heartbeat.clone(), 0);
            let (node, epoch) = (self.node, self.share.epoch);
            cx.send(&self.share.plan.run.maintainer(), ToMaintainer::Heartbeat { node, epoch, heartbeat });
        }
    }
}

impl Role for Manager {
    type Mail = ToManager;

    const TICK: Option<Duration> = Some(TICK);

    fn start(&mut self, cx: &mut Cx<'_, Self>) {
        let (sinks, plan) = (self.sinks.clone(), self.share.plan.clone());
        let connect = within(CALL_LIMIT, "sink", async move {
            let sink = Connected(sinks.make(&plan.sink)?);
            sink.0.connect().await.map(|()| sink)
        });
        let task = cx.spawn(connect, |this, connected, cx| match connected {
            Ok(sink) => {
                this.phase = Phase::Writing { dispatchers: Vec::new(), sink };
                this.hold(cx);
            }
            Err(error) => this.fault(error, cx),
        });
        self.phase = Phase::Connecting { _task: Some(task) };
        self.hold(cx);
    }

    fn handle(&mut self, mail: ToManager, cx: &mut Cx<'_, Self>) {
        match mail {
            ToManager::Progress(progress) => self.progress(progress, cx),
            ToManager::Fault { span, error } => {
                tracing::debug!(%span, %error, "the sink failed");
                self.fault(error, cx);
            }
            ToManager::Drain => {
                self.draining = true;
                self.hold(cx);
            }
        }
    }

    fn tick(&mut self, cx: &mut Cx<'_, Self>) {
        self.quiet_ticks += 1;
        self.hold(cx);
    }
}
