//! A node's door for the control plane: it takes assignments in order, and runs one DispatcherManager per changefeed.
//!
//! After a restart it holds nothing, and the Maintainers, who miss its heartbeats, assign again.
//! An assignment that no Maintainer renews is given up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use actix::Arbiter;
use parking_lot::Mutex;

use super::manager::{Held, Manager};
use crate::actor::{Child, Cx, Role};
use crate::change::Epoch;
use crate::protocol::{Assignment, LEASE_TICKS, Mode, NodeId, RunId, TICK, ToMaintainer, ToManager, ToNode, ToStore};
use crate::sink::Sinks;
use crate::source::Sources;

pub(crate) struct Agent {
    node: NodeId,
    sinks: Arc<Sinks>,
    sources: Arc<Sources>,
    changefeeds: BTreeMap<Arc<str>, Slot>,
}

#[derive(Default)]
struct Slot {
    /// The lowest version that may still be assigned.
    floor: Epoch,
    held: Option<(Arc<Mutex<Held>>, Child<Manager>)>,
    silent_ticks: u32,
}

impl Slot {
    fn assignment(&self) -> Option<Assignment> {
        self.held.as_ref().map(|(held, _)| held.lock().assignment.clone())
    }

    fn release_if(&mut self, node: NodeId, cx: &Cx<'_, Agent>, condition: impl FnOnce(&RunId) -> bool) {
        if let Some(assignment) = self.assignment().filter(|held| condition(&held.plan.run)) {
            self.held = None;
            cx.send(&node.store(), ToStore::Release { run: assignment.plan.run.number });
        }
    }
}

impl Agent {
    pub fn new(node: NodeId, sinks: Arc<Sinks>, sources: Arc<Sources>) -> Self {
        Self { node, sinks, sources, changefeeds: BTreeMap::new() }
    }

    /// The changefeed's slot, with nothing of another run in it, unless something later has been heard.
    fn slot(&mut self, run: &RunId, floor: Epoch, cx: &Cx<'_, Self>) -> Option<&mut Slot> {
        let slot = self.changefeeds.entry(run.changefeed.clone()).or_default();
        if floor < slot.floor {
            return None;
        }
        (slot.floor, slot.silent_ticks) = (floor, 0);
        slot.release_if(self.node, cx, |held| held != run);
        Some(slot)
    }

    /// Answers a survey, or with `revoke` a revocation.
    fn answer(&mut self, run: &RunId, floor: Epoch, revoke: bool, cx: &Cx<'_, Self>) {
        let node = self.node;
        let Some(slot) = self.slot(run, floor, cx) else { return };
        slot.release_if(node, cx, |_| revoke);
        // A span that another has written since is not worth adopting, and must not pass for delivered.
        let assignment = slot.assignment().map(|held| {
            let fences = self.sinks.fences(&held.plan.sink);
            let current = held
                .duties
                .iter()
                .filter(|duty| duty.mode != Mode::Standby && !fences.is_passed(&duty.span, duty.epoch));
            Assignment { duties: current.cloned().collect(), ..held.clone() }
        });
        cx.send(&run.maintainer(), ToMaintainer::Holding { node, floor, assignment });
    }

    fn assign(&mut self, assignment: Assignment, cx: &Cx<'_, Self>) {
        let (node, run) = (self.node, assignment.plan.run.clone());
        let (sinks, sources) = (self.sinks.clone(), self.sources.clone());
        let Some(slot) = self.slot(&run, assignment.version, cx) else { return };
        slot.release_if(node, cx, |_| assignment.duties.is_empty());
        match &slot.held {
            _ if assignment.duties.is_empty() => {}
            Some((held, manager)) => {
                held.lock().assignment = assignment;
                cx.send(manager.address(), ToManager::Reassigned);
            }
            None => {
                let held = Arc::new(Mutex::new(Held { assignment, reached: None }));
                let shared = held.clone();
                let manager = move |_: &_| Manager::new(node, shared.clone(), sinks.clone(), sources.clone());
                slot.held = Some((held, Child::spawn(cx.env(), &Arbiter::current(), node.manager(&run), manager)));
            }
        }
    }
}

impl Role for Agent {
    type Mail = ToNode;

    const TICK: Option<Duration> = Some(TICK);

    fn handle(&mut self, mail: ToNode, cx: &mut Cx<'_, Self>) {
        match mail {
            ToNode::Survey { run, floor } => self.answer(&run, floor, false, cx),
            ToNode::Revoke { run, floor } => self.answer(&run, floor, true, cx),
            ToNode::Assign(assignment) => self.assign(assignment, cx),
            ToNode::Renew { run } => {
                let holds = |slot: &&mut Slot| slot.assignment().is_some_and(|held| held.plan.run == run);
                self.changefeeds
                    .get_mut(&run.changefeed)
                    .filter(holds)
                    .into_iter()
                    .for_each(|slot| slot.silent_ticks = 0);
            }
        }
    }

    fn tick(&mut self, cx: &mut Cx<'_, Self>) {
        for slot in self.changefeeds.values_mut().filter(|slot| slot.held.is_some()) {
            slot.silent_ticks += 1;
            if slot.silent_ticks > LEASE_TICKS {
                slot.release_if(self.node, cx, |_| true);
            }
        }
    }
}
