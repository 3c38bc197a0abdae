//! The EventStore actor: it carries out what the [`Store`] decides.
//!
//! After a restart it is empty. The managers' next holds make their subscriptions anew, from their checkpoints.

use std::time::Duration;

use crate::actor::{Cx, Role};
use crate::protocol::{self, NodeId, TICK, ToScheduler, ToStore};
use crate::store::{Disk, Effect, Store};

pub(crate) struct EventStore {
    store: Store,
    disk: Disk,
    effects: Vec<Effect>,
}

impl EventStore {
    pub fn new(node: NodeId, memory_budget: usize, disk: Disk) -> Self {
        Self { store: Store::new(node, memory_budget, disk.clone()), disk, effects: Vec::new() }
    }

    fn carry_out(&mut self, cx: &mut Cx<'_, Self>) {
        for effect in self.effects.drain(..) {
            match effect {
                Effect::Reader(to, mail) => cx.send(&to, mail),
                Effect::Manager(to, mail) => cx.send(&to, mail),
                Effect::Dispatcher(to, mail) => cx.send(&to, mail),
                Effect::Load(status) => cx.send(&protocol::scheduler(), ToScheduler::Load(status)),
                Effect::Write(records) => cx
                    .spawn(self.disk.write(records), |this, locations, cx| {
                        this.store.written(locations, &mut this.effects);
                        this.carry_out(cx);
                    })
                    .detach(),
                Effect::Read { round, location } => cx
                    .spawn(self.disk.read(location), move |this, bytes, cx| {
                        this.store.loaded(round, bytes, &mut this.effects);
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
        self.store.handle(mail, || cx.env().next_id(), &mut self.effects);
        self.carry_out(cx);
    }

    fn tick(&mut self, cx: &mut Cx<'_, Self>) {
        self.store.tick(&mut self.effects);
        self.carry_out(cx);
    }
}
