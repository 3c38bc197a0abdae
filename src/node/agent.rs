//! A node's door for the control plane: it takes assignments in epoch order, and runs one DispatcherManager for each.
//!
//! After a restart it holds nothing, and says so when probed. A share that no Maintainer renews is given up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use actix::Arbiter;
use parking_lot::Mutex;

use super::manager::Manager;
use crate::actor::{Child, Cx, Role};
use crate::change::Epoch;
use crate::protocol::{LEASE_TICKS, NodeId, RunId, Share, TICK, ToMaintainer, ToNode, ToStore};
use crate::sink::Sinks;

pub(crate) struct Agent {
    node: NodeId,
    sinks: Arc<Sinks>,
    changefeeds: BTreeMap<Arc<str>, Slot>,
}

#[derive(Default)]
struct Slot {
    /// The lowest epoch that may still be assigned.
    floor: Epoch,
    held: Option<(Arc<Mutex<Share>>, Child<Manager>)>,
    silent_ticks: u32,
}

impl Slot {
    fn release_if(&mut self, node: NodeId, cx: &Cx<'_, Agent>, condition: impl FnOnce(&Share) -> bool) {
        if let Some((share, _manager)) = self.held.take_if(|(share, _)| condition(&share.lock())) {
            let share = share.lock().id;
            cx.send(&node.store(), ToStore::Release { share });
        }
    }
}

impl Agent {
    pub fn new(node: NodeId, sinks: Arc<Sinks>) -> Self {
        Self { node, sinks, changefeeds: BTreeMap::new() }
    }

    /// The changefeed's slot, unless a later Maintainer has been heard from.
    fn slot(&mut self, run: &RunId, epoch: Epoch) -> Option<&mut Slot> {
        let slot = self.changefeeds.entry(run.changefeed.clone()).or_default();
        if epoch < slot.floor {
            return None;
        }
        (slot.floor, slot.silent_ticks) = (epoch, 0);
        Some(slot)
    }

    fn answer(&mut self, run: &RunId, floor: Epoch, cx: &Cx<'_, Self>, release: impl FnOnce(&Share) -> bool) {
        let node = self.node;
        let Some(slot) = self.slot(run, floor) else { return };
        slot.release_if(node, cx, release);
        let share = slot.held.as_ref().map(|(share, _)| share.lock().clone());
        cx.send(&run.maintainer(), ToMaintainer::Holding { node, floor, share });
    }

    fn assign(&mut self, share: Share, cx: &Cx<'_, Self>) {
        let (node, sinks) = (self.node, self.sinks.clone());
        let Some(slot) = self.slot(&share.plan.run, share.epoch) else { return };
        if slot.held.as_ref().is_some_and(|(held, _)| held.lock().epoch == share.epoch) {
            return;
        }
        slot.release_if(node, cx, |held| held.id != share.id);
        let (address, share) = (node.manager(&share.plan.run, share.epoch), Arc::new(Mutex::new(share)));
        let assigned = share.clone();
        let manager = move |_: &_| Manager::new(node, assigned.clone(), sinks.clone());
        slot.held = None;
        slot.held = Some((share, Child::spawn(cx.env(), &Arbiter::current(), address, manager)));
    }
}

impl Role for Agent {
    type Mail = ToNode;

    const TICK: Option<Duration> = Some(TICK);

    fn handle(&mut self, mail: ToNode, cx: &mut Cx<'_, Self>) {
        match mail {
            ToNode::Probe { run, floor } => self.answer(&run, floor, cx, |held| held.plan.run != run),
            ToNode::Revoke { run, floor } => self.answer(&run, floor, cx, |_| true),
            ToNode::Assign(share) => self.assign(share, cx),
        }
    }

    fn tick(&mut self, cx: &mut Cx<'_, Self>) {
        for slot in self.changefeeds.values_mut().filter(|slot| slot.held.is_some()) {
            slot.silent_ticks += 1;
            let expired = slot.silent_ticks > LEASE_TICKS;
            slot.release_if(self.node, cx, |_| expired);
        }
    }
}
