//! Starts the actors, and ends them. Real threads and the simulation differ only in the [`Stage`] that they set.

use std::sync::Arc;

use actix::{Arbiter, ArbiterHandle};

use super::{Builder, Runtime, Wings, ask};
use crate::actor::{Blocking, Child, Env, Tenure};
use crate::control::{Authority, Coordinator, Metadata, Scheduler, Services};
use crate::error::{ErrorKind, Result};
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
    pub tenure: Tenure,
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
    sinks: Arc<Sinks>,
    wings: Wings,
    tenure: Tenure,
}

impl Cast {
    pub fn assemble(builder: Builder, stage: Stage, wings: Wings) -> Result<Self> {
        let Stage { env, id, durable, tenure, metadata, medium, thread, io } = stage;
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
        let (board, sinks, readers) = (wings.board.clone(), Arc::new(Sinks::new(sinks, tenure.clone())), thread());
        for (id, stream) in wings.seat.borrow().streams.iter().filter(|(_, stream)| !stream.has_ended()) {
            sinks.streams.insert(id.clone(), stream.clone());
        }
        let (here, seen, gate) = (Arbiter::current(), board.clone(), hooks.gate.clone());
        let scheduler =
            Child::spawn(&env, &here, protocol::scheduler(), move |_| Scheduler::new(seen.clone(), gate.clone()));

        let sources = Arc::new(Sources { factories: sources, owner: id.clone(), durable, term: tenure.term });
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
            owner: id,
            durable,
            tenure: tenure.clone(),
            sources,
            sinks: sinks.clone(),
            board,
            start_node: Box::new(start_node),
            reader_thread: readers.handle.clone(),
            // More than a store's credit, so that a store which falls behind by that much is still served from it.
            tail_bytes: (memory_budget / 4).min(4 << 20),
            pause_retention,
        };
        let ordered = wings.seat.borrow().ordered.clone();
        let resumes = |id: &str| resume_stored || ordered.contains(id);
        let authority = Arc::new(Authority::load(services, metadata, io("tidemill-ledger".to_owned())?, resumes)?);
        authority.start_nodes(nodes)?;
        let given = authority.clone();
        let coordinator =
            Child::spawn(&env, &here, protocol::coordinator(), move |env| Coordinator::new(env, given.clone()));

        wings.seat.send_modify(|seat| seat.coordinator = Some(coordinator.caller()));
        Ok(Self { coordinator, _scheduler: scheduler, _readers: readers, authority, sinks, wings, tenure })
    }

    /// Runs until the shutdown, and says how that went. If the tenure ends first, it stops at once and gives none.
    pub async fn perform(self) -> Option<Result<()>> {
        let coordinator = self.coordinator.caller();
        let deferred = async {
            self.wings.carry_out_deferred(&coordinator).await;
            std::future::pending().await
        };
        let run = async {
            tokio::select! {
                biased;
                () = self.wings.closing() => {}
                () = deferred => {}
            }
            ask(&coordinator, async |hub| hub.shut_down().await).await
        };
        let outcome = tokio::select! {
            biased;
            () = self.tenure.ended() => None,
            outcome = run => Some(outcome),
        };
        self.authority.stop_nodes();
        if outcome.is_none() {
            self.wings.seat.send_modify(|seat| {
                let is_deferred =
                    |stream: &_| seat.deferred.iter().flat_map(|it| &it.stream).any(|it| Arc::ptr_eq(it, stream));
                let streams = self.sinks.streams.iter().map(|it| (it.key().clone(), it.value().clone()));
                seat.streams = streams.filter(|(_, stream)| !is_deferred(stream)).collect();
                (seat.coordinator, seat.news) = (None, "it has lost its lease".to_owned());
            });
        }
        outcome
    }
}

impl Runtime {
    /// Waits until the stored changefeeds are on the board, and those that resume by themselves have started.
    pub(crate) async fn ready(self) -> Result<Self> {
        match self.ask(async |_| Ok(())).await {
            Err(error) if error.kind() != ErrorKind::Standby => Err(error),
            _ => Ok(self),
        }
    }
}
