//! The Coordinator: it owns the changefeeds, their stored checkpoints, and the hold on each source's history.
//!
//! Its work is sequences of slow calls to sources and to the disk, so each is written as a procedure on the shared
//! [`Hub`], and all run as one task of the actor. A panic in any of them ends them all; the new Coordinator then
//! starts the active changefeeds again from the ledger.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix::ArbiterHandle;
use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use super::Board;
use super::catalog::{ChangefeedRecord, Intent};
use super::ledger::{Ledger, Metadata};
use super::members::{Members, NodeFactory};
use super::runs::Run;
use super::sources::SourceState;
use crate::actor::{Address, Blocking, Cx, Env, Mail, Role, Tenure};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{self, REPEAT_TICKS, SourceId, TICK, ToCoordinator};
use crate::sink::Sinks;
use crate::source::Sources;

/// What the runtime gives its Coordinator.
pub(crate) struct Services {
    /// The data directory's id.
    pub owner: String,
    pub durable: bool,
    pub tenure: Tenure,
    pub sources: Arc<Sources>,
    pub sinks: Arc<Sinks>,
    pub board: Arc<Board>,
    pub start_node: NodeFactory,
    pub reader_thread: ArbiterHandle,
    pub tail_bytes: usize,
    pub pause_retention: Duration,
}

/// The state that outlives a Coordinator, and from which the next one starts.
pub(crate) struct Authority {
    pub(super) services: Services,
    pub(super) ledger: Ledger,
    pub(super) members: Mutex<Members>,
    /// The highest node number of the process before this one.
    pub(super) former_nodes: u32,
    /// The changefeeds that should be running in this process.
    pub(super) active: Mutex<BTreeSet<String>>,
}

impl Authority {
    /// The stored changefeeds that were running become active: those that have a subscriber, and those with a sink whose
    /// id `resumes` takes.
    pub fn load(
        services: Services,
        metadata: Arc<dyn Metadata>,
        io: Blocking,
        resumes: impl Fn(&str) -> bool,
    ) -> Result<Self> {
        let ledger = Ledger::load(metadata, io, services.tenure.clone())?;
        let resumes = |ChangefeedRecord { intent, definition: it, .. }: &ChangefeedRecord| {
            *intent == Intent::Run
                && if it.sink.is_some() { resumes(&it.id) } else { services.sinks.streams.contains_key(&it.id) }
        };
        let active = ledger
            .catalog()
            .changefeeds
            .iter()
            .filter(|(_, record)| resumes(record))
            .map(|(id, _)| id.clone())
            .collect();
        let former_nodes = ledger.catalog().nodes;
        Ok(Self { services, ledger, former_nodes, members: Mutex::default(), active: Mutex::new(active) })
    }

    pub fn start_nodes(&self, count: u32) -> Result<()> {
        (0..count).try_for_each(|_| self.members.lock().add(&self.services.start_node).map(drop))
    }

    pub fn stop_nodes(&self) {
        self.members.lock().clear();
    }
}

type Procedure = LocalBoxFuture<'static, ()>;

/// What the procedures share. No borrow is held across an `await`.
pub(crate) struct Hub {
    pub(super) env: Env,
    pub(super) authority: Arc<Authority>,
    pub(super) runs: RefCell<BTreeMap<String, Run>>,
    pub(super) sources: RefCell<BTreeMap<SourceId, Rc<SourceState>>>,
    /// Held while a source is looked up by its identity, and stored if it is new.
    pub(super) enrolment: tokio::sync::Mutex<()>,
    /// The changefeeds on which a request is being served.
    claimed: RefCell<BTreeSet<String>>,
    pub(super) closing: Cell<bool>,
    changed: Notify,
    procedures: mpsc::UnboundedSender<Procedure>,
}

/// The right to change one changefeed.
pub(super) struct Claim<'a> {
    hub: &'a Hub,
    id: &'a str,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.hub.claimed.borrow_mut().remove(self.id);
        self.hub.notify();
    }
}

impl Hub {
    pub(super) fn services(&self) -> &Services {
        &self.authority.services
    }

    pub(super) fn ledger(&self) -> &Ledger {
        &self.authority.ledger
    }

    pub(super) fn record(&self, id: &str) -> Result<Arc<ChangefeedRecord>> {
        self.ledger().catalog().changefeed(id)
    }

    pub(super) fn send<M: Mail>(&self, to: &Address<M>, mail: M) {
        self.env.transport().send(protocol::coordinator().name(), to, mail);
    }

    pub fn spawn(&self, procedure: impl Future<Output = ()> + 'static) {
        // It fails only after a panic, when every procedure is dropped anyway.
        let _ = self.procedures.send(Box::pin(procedure));
    }

    /// Has the waiting procedures look again.
    pub(super) fn notify(&self) {
        self.changed.notify_waiters();
    }

    pub(super) async fn until(&self, mut condition: impl FnMut() -> bool) {
        while !condition() {
            self.changed.notified().await;
        }
    }

    /// Gives the work up when the runtime shuts down.
    pub(super) async fn unless_closing<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.until(|| self.closing.get()) => {
                Err(Error::new(ErrorKind::Interrupted, "the runtime is shutting down", "start it again"))
            }
            result = work => result,
        }
    }

    pub(super) async fn claim<'a>(&'a self, id: &'a str) -> Result<Claim<'a>> {
        self.unless_closing(async {
            self.until(|| self.claimed.borrow_mut().insert(id.to_owned())).await;
            Ok(Claim { hub: self, id })
        })
        .await
    }

    pub(super) fn is_claimed(&self, id: &str) -> bool {
        self.claimed.borrow().contains(id)
    }

    pub(super) fn is_serving(&self) -> bool {
        !self.claimed.borrow().is_empty()
    }
}

pub(crate) struct Coordinator {
    hub: Rc<Hub>,
    procedures: Option<mpsc::UnboundedReceiver<Procedure>>,
}

impl Coordinator {
    pub fn new(env: &Env, authority: Arc<Authority>) -> Self {
        let (sender, procedures) = mpsc::unbounded_channel();
        let hub = Hub {
            env: env.clone(),
            authority,
            runs: RefCell::default(),
            sources: RefCell::default(),
            enrolment: tokio::sync::Mutex::default(),
            claimed: RefCell::default(),
            closing: Cell::new(false),
            changed: Notify::new(),
            procedures: sender,
        };
        Self { hub: Rc::new(hub), procedures: Some(procedures) }
    }

    pub fn hub(&self) -> &Rc<Hub> {
        &self.hub
    }
}

impl Role for Coordinator {
    type Mail = ToCoordinator;

    const TICK: Option<Duration> = Some(TICK.saturating_mul(REPEAT_TICKS));

    fn tick(&mut self, _: &mut Cx<'_, Self>) {
        self.hub.tell_members();
        self.hub.tend_parked();
        self.hub.count_silence();
        self.hub.services().board.sample();
        self.hub.services().board.beat();
    }

    fn start(&mut self, cx: &mut Cx<'_, Self>) {
        self.hub.tell_members();
        self.hub.services().board.beat();
        let (hub, Some(mut queued)) = (self.hub.clone(), self.procedures.take()) else { return };
        let work = async move {
            // Requests wait in the queue until the stored changefeeds are back.
            hub.recover().await;
            let mut running = FuturesUnordered::new();
            loop {
                tokio::select! {
                    biased;
                    Some(procedure) = queued.recv() => running.push(procedure),
                    Some(()) = running.next() => {}
                    else => break,
                }
            }
        };
        cx.spawn(work, |_, (), _| {}).detach();
    }

    fn handle(&mut self, mail: ToCoordinator, _: &mut Cx<'_, Self>) {
        match mail {
            ToCoordinator::Hello { run, life } => self.hub.greet(run, life),
            ToCoordinator::Report { run, report } => {
                self.hub.hear(&run, report);
                self.hub.hurry(&run);
            }
            ToCoordinator::Copy(call) => self.hub.spawn(self.hub.clone().serve_copy(call)),
            ToCoordinator::Schema(call) => self.hub.spawn(self.hub.clone().serve_schema(call)),
        }
    }
}
