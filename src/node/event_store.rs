//! The EventStore actor: it carries out what the [`Store`] decides.
//!
//! After a restart it is empty. The managers' next holds make their subscriptions anew, from their checkpoints.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;

use crate::actor::{Cx, Env, Role, Time};
use crate::change::Block;
use crate::protocol::{self, Loan, NodeId, TICK, ToStore};
use crate::store::{Disk, Effect, Now, Store, StoreSettings};

/// Timers are no finer than this.
const GRAIN: Duration = Duration::from_millis(1);

pub(crate) struct EventStore {
    node: NodeId,
    store: Store,
    disk: Disk,
    effects: Vec<Effect>,
    /// Where the testkit states how many bytes a second a node can take in, and until when it is busy with them.
    capacities: Arc<DashMap<NodeId, u64>>,
    busy_until: Time,
}

fn now(env: &Env) -> Now {
    Now { time: env.clock().now(), unix_micros: env.clock().unix_micros() }
}

impl EventStore {
    pub fn new(env: &Env, settings: StoreSettings, capacities: Arc<DashMap<NodeId, u64>>) -> Self {
        let (node, disk, now) = (settings.node, settings.disk.clone(), env.clock().now());
        Self { node, store: Store::new(settings, now), disk, effects: Vec::new(), capacities, busy_until: now }
    }

    fn spend(&mut self, bytes: usize, cx: &mut Cx<'_, Self>) {
        let Some(capacity) = self.capacities.get(&self.node).map(|capacity| *capacity) else { return };
        let (cost, now) = (Duration::from_secs_f64(bytes as f64 / capacity.max(1) as f64), cx.now());
        cx.env().meter().add(cost);
        self.busy_until = self.busy_until.max(now.saturating_sub(GRAIN)) + cost;
        if self.busy_until > now + GRAIN {
            cx.occupy(self.busy_until - now);
        }
    }

    fn carry_out(&mut self, cx: &mut Cx<'_, Self>) {
        for effect in self.effects.drain(..) {
            match effect {
                Effect::Reader(to, mail) => cx.send(&to, mail),
                Effect::Store(to, mail) => cx.send(&to, mail),
                Effect::Lend { loan, outline, location } => cx
                    .spawn(self.disk.read(location), move |_, bytes, cx| {
                        let block = bytes.ok().map(|bytes| Block::from_parts(outline, bytes));
                        cx.send(&loan.link.node.store(), ToStore::Lent(Loan { more: block.is_some(), block, ..loan }));
                    })
                    .detach(),
                Effect::Manager(to, mail) => cx.send(&to, mail),
                Effect::Dispatcher(to, mail) => cx.send(&to, mail),
                Effect::Scheduler(mail) => cx.send(&protocol::scheduler(), mail),
                Effect::Write(records) => cx
                    .spawn(self.disk.write(records), |this, locations, cx| {
                        this.store.written(locations, &mut this.effects);
                        this.carry_out(cx);
                    })
                    .detach(),
                Effect::Read { round, location } => cx
                    .spawn(self.disk.read(location), move |this, bytes, cx| {
                        this.store.loaded(round, bytes, now(cx.env()), &mut this.effects);
                        this.carry_out(cx);
                    })
                    .detach(),
            }
        }
    }
}

impl Role for EventStore {
    type Mail = ToStore;

    const TICK: Option<Duration> = Some(TICK);

    fn start(&mut self, cx: &mut Cx<'_, Self>) {
        self.tick(cx);
    }

    fn handle(&mut self, mail: ToStore, cx: &mut Cx<'_, Self>) {
        if let ToStore::Append { block, .. } | ToStore::Lent(Loan { block: Some(block), .. }) = &mail {
            self.spend(block.bytes().len(), cx);
        }
        self.store.handle(mail, now(cx.env()), || cx.env().next_id(), &mut self.effects);
        self.carry_out(cx);
    }

    fn tick(&mut self, cx: &mut Cx<'_, Self>) {
        self.store.tick(now(cx.env()), cx.env().meter().take(), &mut self.effects);
        self.carry_out(cx);
    }
}
