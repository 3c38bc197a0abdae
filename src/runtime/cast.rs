//! Starts the actors, and ends them. Real threads and the simulation differ only in the [`Stage`] that they set.

use std::sync::Arc;

use actix::{Arbiter, ArbiterHandle};
use tokio::sync::watch;

use super::{Builder, Inner, Runtime, ask};
use crate::actor::{Blocking, Child, Env};
use crate::control::{Authority, Board, Coordinator, Metadata, Scheduler, Services};
use crate::error::Result;
use crate::node::{Agent, EventStore};
use crate::protocol::{self, NodeId};
use crate::sink::Sinks;
use crate::store::{Disk, Medium};

/// All that the actors get from outside. The control plane runs on the current thread.
pub(crate) struct Stage<'a> {
    pub env: Env,
    pub id: String,
    pub durable: bool,
    pub metadata: Arc<dyn Metadata>,
    pub medium: &'a dyn Fn(NodeId) -> Medium,
    /// Gives the thread for a node, or for the Readers.
    pub thread: &'a mut dyn FnMut() -> ArbiterHandle,
    /// Gives the executor for the named disk work.
    pub io: &'a dyn Fn(String) -> Result<Blocking>,
}

/// The top-level actors, which are the parents of all others.
pub(crate) struct Cast {
    coordinator: Child<Coordinator>,
    _scheduler: Child<Scheduler>,
    _nodes: Vec<(Child<EventStore>, Child<Agent>)>,
    closing: watch::Receiver<bool>,
}

/// Tells the handles how the shutdown went.
pub(crate) type Closed = watch::Sender<Option<Result<()>>>;

impl Cast {
    pub fn assemble(builder: Builder, stage: Stage<'_>) -> Result<(Self, Runtime, Closed)> {
        let Stage { env, id, durable, metadata, medium, thread, io } = stage;
        let (board, sinks) = (Arc::<Board>::default(), Arc::new(Sinks::new(builder.sinks)));
        let (ids, memory_budget) = ((1..=builder.nodes).map(NodeId).collect::<Vec<_>>(), builder.memory_budget);
        let services = Services {
            owner: id.clone(),
            durable,
            sources: builder.sources,
            sinks: sinks.clone(),
            board: board.clone(),
            nodes: ids.clone(),
            reader_thread: thread(),
            // More than a store's credit, so that a store which falls behind by that much is still served from it.
            tail_bytes: (memory_budget / 4).min(4 << 20),
        };
        let authority =
            Arc::new(Authority::load(services, metadata, io("tidemill-ledger".to_owned())?, builder.resume_stored)?);

        let (here, (known, seen)) = (Arbiter::current(), (ids.clone(), board.clone()));
        let scheduler = Child::spawn(&env, &here, protocol::scheduler(), move |_| Scheduler::new(&known, seen.clone()));
        let mut nodes = Vec::new();
        for node in ids {
            let (thread, sinks) = (thread(), sinks.clone());
            let disk = Disk::new(medium(node), io(format!("tidemill-{node}-io"))?, builder.disk_cap);
            let store =
                Child::spawn(&env, &thread, node.store(), move |_| EventStore::new(node, memory_budget, disk.clone()));
            nodes.push((store, Child::spawn(&env, &thread, node.agent(), move |_| Agent::new(node, sinks.clone()))));
        }
        let coordinator =
            Child::spawn(&env, &here, protocol::coordinator(), move |env| Coordinator::new(env, authority.clone()));

        let ((closing, asked), (done, closed)) = (watch::channel(false), watch::channel(None));
        let runtime = Runtime(Arc::new(Inner { id, coordinator: coordinator.caller(), board, closing, closed }));
        Ok((Self { coordinator, _scheduler: scheduler, _nodes: nodes, closing: asked }, runtime, done))
    }

    /// Runs until a handle asks for the shutdown or the last one is dropped, then shuts down.
    pub async fn perform(mut self) -> Result<()> {
        let _ = self.closing.wait_for(|closing| *closing).await;
        ask(&self.coordinator.caller(), async |hub| hub.shut_down().await).await
    }
}

impl Runtime {
    /// Waits until the stored changefeeds are on the board, and those that resume by themselves have started.
    pub(crate) async fn ready(self) -> Result<Self> {
        self.ask(async |_| Ok(())).await?;
        Ok(self)
    }
}
