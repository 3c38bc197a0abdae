//! The Maintainer actor: it gets its charter from the Coordinator, then carries out what [`Ownership`] decides.
//!
//! After a restart it asks for a new charter, and adopts the spans that the nodes still write.

use std::time::Duration;

use super::ownership::{Effect, Ownership};
use crate::actor::{Cx, Env, Role};
use crate::protocol::{self, RunId, TICK, ToCoordinator, ToMaintainer};

pub(super) struct Maintainer {
    run: RunId,
    life: u64,
    ownership: Option<Ownership>,
    effects: Vec<Effect>,
}

impl Maintainer {
    pub fn new(env: &Env, run: RunId) -> Self {
        Self { run, life: env.next_id(), ownership: None, effects: Vec::new() }
    }

    fn carry_out(&mut self, cx: &Cx<'_, Self>) {
        for effect in self.effects.drain(..) {
            match effect {
                Effect::Node(node, mail) => cx.send(&node.agent(), mail),
                Effect::Manager(to, mail) => cx.send(&to, mail),
                Effect::Scheduler(mail) => cx.send(&protocol::scheduler(), mail),
                Effect::Report(report) => {
                    cx.send(&protocol::coordinator(), ToCoordinator::Report { run: self.run.clone(), report })
                }
            }
        }
    }
}

impl Role for Maintainer {
    type Mail = ToMaintainer;

    const TICK: Option<Duration> = Some(TICK);

    fn start(&mut self, cx: &mut Cx<'_, Self>) {
        self.tick(cx);
    }

    fn handle(&mut self, mail: ToMaintainer, cx: &mut Cx<'_, Self>) {
        match (&mut self.ownership, mail) {
            (Some(ownership), mail) => ownership.handle(mail, cx.now(), &mut self.effects),
            (None, ToMaintainer::Charter(charter)) if charter.life == self.life => {
                self.ownership = Some(Ownership::new(charter, cx.now(), cx.env().random(), &mut self.effects));
            }
            (None, _) => {}
        }
        self.carry_out(cx);
    }

    fn tick(&mut self, cx: &mut Cx<'_, Self>) {
        match &mut self.ownership {
            Some(ownership) => ownership.tick(cx.now(), &mut self.effects),
            None => cx.send(&protocol::coordinator(), ToCoordinator::Hello { run: self.run.clone(), life: self.life }),
        }
        self.carry_out(cx);
    }
}
