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
use crate::source::Sources;
use crate::store::{Disk, Medium, StoreSettings};

/// All that the actors get from outside. The control plane runs on the current thread.
pub(crate) struct Stage {
    pub env: Env,
    pub id: String,
    pub durable: bool,
    pub metadata: Arc<dyn Metadata>,
    pub medium: Box<dyn Fn(NodeId) -> Medium + Send + Sync>,
    /// Gives the thread for a node, or for the Readers. It is called on the control plane's.
    pub thread: Box<dyn Fn() -> Thread + Send + Sync>,
    /// Gives the executor for the named disk work.
    pub io: fn(String) -> Result<Blocking>,
}

/// A thread for actors.
pub(crate) struct Thread {
    pub handle: ArbiterHandle,
    /// Whether it is theirs alone, and ends when this is dropped.
    pub own: bool,
}

impl Drop for Thread {
    fn drop(&mut self) {
        if self.own {
            self.handle.stop();
        }
    }
}

/// The top-level actors, which are the parents of all others.
pub(crate) struct Cast {
    coordinator: Child<Coordinator>,
    _scheduler: Child<Scheduler>,
    _readers: Thread,
    authority: Arc<Authority>,
    closing: watch::Receiver<bool>,
}

/// Tells the handles how the shutdown went.
pub(crate) type Closed = watch::Sender<Option<Result<()>>>;

impl Cast {
    pub fn assemble(builder: Builder, stage: Stage) -> Result<(Self, Runtime, Closed)> {
        let Stage { env, id, durable, metadata, medium, thread, io } = stage;
        let Builder {
            pause_retention,
            nodes,
            memory_budget,
            disk_cap,
            sample_interval,
            hooks,
            resume_stored,
            sources,
            sinks,
            ..
        } = builder;
        let (board, sinks, readers) = (Arc::new(Board::new(*env.clock())), Arc::new(Sinks::new(sinks)), thread());
        let (here, seen, gate) = (Arbiter::current(), board.clone(), hooks.gate.clone());
        let scheduler =
            Child::spawn(&env, &here, protocol::scheduler(), move |_| Scheduler::new(seen.clone(), gate.clone()));

        let sources = Arc::new(Sources { factories: sources, owner: id.clone(), durable });
        let (shared, known) = (env.clone(), (sinks.clone(), sources.clone()));
        let start_node = move |node: NodeId| {
            let (env, (sinks, sources), capacities) = (shared.metered(), known.clone(), hooks.capacities.clone());
            let (disk, thread) = (Disk::new(medium(node), io(format!("tidemill-{node}-io"))?, disk_cap), thread());
            let failing = hooks.failing_disks.clone();
            let disk = disk.failing_while(move || failing.contains(&node));
            let settings = StoreSettings { node, memory_budget, disk, sample_interval, admission: !hooks.no_admission };
            let store = move |env: &_| EventStore::new(env, settings.clone(), capacities.clone());
            let store = Child::spawn(&env, &thread.handle, node.store(), store);
            let agent = Child::spawn(&env, &thread.handle, node.agent(), move |_| {
                Agent::new(node, sinks.clone(), sources.clone())
            });
            Ok(Box::new((agent, store, thread)) as Box<_>)
        };
        let services = Services {
            owner: id.clone(),
            durable,
            sources,
            sinks,
            board: board.clone(),
            start_node: Box::new(start_node),
            reader_thread: readers.handle.clone(),
            // More than a store's credit, so that a store which falls behind by that much is still served from it.
            tail_bytes: (memory_budget / 4).min(4 << 20),
            pause_retention,
        };
        let authority =
            Arc::new(Authority::load(services, metadata, io("tidemill-ledger".to_owned())?, resume_stored)?);
        authority.start_nodes(nodes)?;
        let given = authority.clone();
        let coordinator =
            Child::spawn(&env, &here, protocol::coordinator(), move |env| Coordinator::new(env, given.clone()));

        let ((closing, asked), (done, closed)) = (watch::channel(false), watch::channel(None));
        let runtime = Runtime(Arc::new(Inner { id, coordinator: coordinator.caller(), board, closing, closed }));
        Ok((Self { coordinator, _scheduler: scheduler, _readers: readers, authority, closing: asked }, runtime, done))
    }

    /// Runs until a handle asks for the shutdown or the last one is dropped, then shuts down.
    pub async fn perform(mut self) -> Result<()> {
        let _ = self.closing.wait_for(|closing| *closing).await;
        let outcome = ask(&self.coordinator.caller(), async |hub| hub.shut_down().await).await;
        self.authority.stop_nodes();
        outcome
    }
}

impl Runtime {
    /// Waits until the stored changefeeds are on the board, and those that resume by themselves have started.
    pub(crate) async fn ready(self) -> Result<Self> {
        self.ask(async |_| Ok(())).await?;
        Ok(self)
    }
}
