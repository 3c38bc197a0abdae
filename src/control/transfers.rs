//! A Maintainer's moves in flight: it starts them, keeps their Moves informed, and ends one whose Move has gone quiet.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::mover::{Brief, deadline};
use super::ownership::Effect;
use super::roster::Roster;
use super::transfer::Transfer;
use crate::actor::Time;
use crate::change::{Span, SpanId};
use crate::protocol::{
    Action, MoveId, MoveOutcome, MoveRequest, MoveStep, NodeId, Order, Plan, Purpose, ToScheduler, Transit,
};

/// How long after a step's deadline the Maintainer acts by itself.
const GRACE: Duration = Duration::from_millis(500);
/// The most moves at once that take one changefeed off a node.
const DRAIN_MOVES: usize = 32;

pub(super) struct Transfers {
    plan: Arc<Plan>,
    /// The calendar time of the clock's zero.
    origin: SystemTime,
    all: BTreeMap<MoveId, Transfer>,
    /// The nodes from which a relocation has come to nothing.
    stranded: BTreeSet<NodeId>,
    /// After a required merge has come to nothing, the next waits until then.
    next_merge: Time,
}

/// What every step here needs.
pub(super) struct Scene<'a> {
    pub roster: &'a mut Roster,
    pub now: Time,
    pub out: &'a mut Vec<Effect>,
}

impl Transfers {
    pub fn new(plan: Arc<Plan>, origin: SystemTime) -> Self {
        Self { plan, origin, all: BTreeMap::new(), stranded: BTreeSet::new(), next_merge: Time::ZERO }
    }

    fn moving(&self, span: &Span) -> Option<&Transfer> {
        self.all.values().find(|transfer| transfer.touches(span))
    }

    /// Starts a move, unless there is a `refusal` or it cannot be done.
    pub fn start(&mut self, request: MoveRequest, refusal: Option<&str>, scene: &mut Scene<'_>) {
        let (id, mut transfer) = (request.id, Transfer::new(request, scene.roster, scene.now));
        let busy = transfer.origins.iter().find_map(|(span, _)| self.moving(span));
        let refusal =
            refusal.map(str::to_owned).or(busy.map(|other| format!("move {} has the span already", other.request.id)));
        if let Err(reason) = refusal.map_or_else(|| transfer.plan(&self.plan, scene.roster), Err) {
            return self.end(&transfer, MoveOutcome::Refused(reason), scene);
        }
        let from = transfer.origins.iter().map(|(span, node)| (span.id, *node)).collect();
        scene.out.push(Effect::StartMove(Brief {
            plan: self.plan.clone(),
            request: transfer.request.clone(),
            from,
            parts: transfer.parts(),
        }));
        self.announce(&mut transfer, scene);
        self.all.insert(id, transfer);
    }

    pub fn is_relocating(&self, node: NodeId) -> bool {
        let leaves = |transfer: &Transfer| transfer.origins.iter().any(|(_, origin)| *origin == node);
        self.all.values().any(|transfer| transfer.request.purpose == Purpose::Recover && leaves(transfer))
    }

    pub fn take_failed_relocation(&mut self, node: NodeId) -> bool {
        self.stranded.remove(&node)
    }

    /// The origin, if this move is a relocation that waits for it to stop.
    pub fn awaited_origin(&self, id: MoveId) -> Option<NodeId> {
        let transfer = self.all.get(&id).filter(|transfer| transfer.request.purpose == Purpose::Recover)?;
        transfer.origins.first().filter(|_| transfer.view.step == MoveStep::HandOver).map(|(_, node)| *node)
    }

    pub fn evacuate(
        &mut self,
        node: NodeId,
        purpose: Purpose,
        reason: &str,
        mut fresh: impl FnMut() -> u64,
        scene: &mut Scene<'_>,
    ) {
        let draining = self.all.values().filter(|transfer| transfer.request.purpose == purpose).count();
        let idle = scene.roster.owned().filter(|(owner, duty)| *owner == node && self.moving(&duty.span).is_none());
        let spans: Vec<SpanId> =
            idle.map(|(_, duty)| duty.span.id).take(DRAIN_MOVES.saturating_sub(draining)).collect();
        for span in spans {
            let (id, action, reason) = (MoveId(fresh()), Action::Relocate { span }, reason.to_owned());
            self.start(MoveRequest { id, action, purpose, to: Vec::new(), reason }, None, scene);
        }
    }

    /// Merges each split table of which a part on `node` is blocked. Other moves of that table give way.
    pub fn unblock(&mut self, node: NodeId, mut fresh: impl FnMut() -> u64, scene: &mut Scene<'_>) {
        let Some(grant) = scene.roster.grants.get(&node).filter(|_| scene.now >= self.next_merge) else { return };
        let blocked = grant.heartbeat.iter().flat_map(|heartbeat| {
            heartbeat.transit.iter().filter_map(|(span, transit)| match (transit, grant.duties.get(span)) {
                (Transit::Blocked(reason), Some(duty)) if duty.counts_in(heartbeat.version) => {
                    Some((duty.span.tables.first()?.0, reason.clone()))
                }
                _ => None,
            })
        });
        for (table, reason) in blocked.collect::<BTreeMap<_, _>>() {
            let of_table = |transfer: &Transfer| {
                transfer.origins.iter().any(|(span, _)| span.tables.iter().any(|(id, _)| *id == table))
            };
            // A split that is being activated is left to finish: undoing it would only lead here again.
            let decisive = |transfer: &Transfer| {
                transfer.request.purpose == Purpose::Required || transfer.view.step >= MoveStep::Activate
            };
            if self.all.values().any(|transfer| of_table(transfer) && decisive(transfer)) {
                continue;
            }
            self.abort_if(of_table, &MoveOutcome::RolledBack(reason.clone()), scene);
            let (id, action) = (MoveId(fresh()), Action::Merge { table });
            self.start(MoveRequest { id, action, purpose: Purpose::Required, to: Vec::new(), reason }, None, scene);
        }
    }

    pub fn obey(&mut self, id: MoveId, order: Order, scene: &mut Scene<'_>) {
        let Some(mut transfer) = self.all.remove(&id) else { return };
        let before = (transfer.view.step, transfer.view.failed.len());
        if let Some(outcome) = transfer.obey(order, scene.roster, scene.now) {
            return self.end(&transfer, outcome, scene);
        }
        if (transfer.view.step, transfer.view.failed.len()) != before {
            self.announce(&mut transfer, scene);
        }
        self.all.insert(id, transfer);
    }

    pub fn abort_if(&mut self, condition: impl Fn(&Transfer) -> bool, outcome: &MoveOutcome, scene: &mut Scene<'_>) {
        for (_, mut transfer) in self.all.extract_if(.., |_, transfer| condition(transfer)).collect::<Vec<_>>() {
            let outcome = transfer.abort(outcome.clone(), scene.roster, scene.now);
            self.end(&transfer, outcome, scene);
        }
    }

    pub fn renew_goals(&mut self, roster: &Roster) {
        self.all.values_mut().for_each(|transfer| transfer.renew_goal(roster));
    }

    /// Ends the moves that are overdue, because their Move is frozen or keeps panicking.
    pub fn enforce(&mut self, scene: &mut Scene<'_>) {
        let (plan, now) = (self.plan.clone(), scene.now);
        let overdue = |transfer: &Transfer| now >= deadline(&transfer.view, &plan.scheduling) + GRACE;
        self.abort_if(overdue, &MoveOutcome::RolledBack("its Move did not act by the deadline".to_owned()), scene);
    }

    /// Tells each Move what the heartbeats mean for it: at once if a step is done or has failed, else on `repeat`.
    pub fn observe(&mut self, repeat: bool, scene: &mut Scene<'_>) {
        let mut all = std::mem::take(&mut self.all);
        for transfer in all.values_mut() {
            let mark =
                |transfer: &Transfer| (transfer.view.ready, transfer.view.failure.is_some(), transfer.view.progressed);
            let before = mark(transfer);
            transfer.observe(scene.roster, scene.now);
            if repeat || mark(transfer) != before {
                self.announce(transfer, scene);
            }
        }
        self.all = all;
    }

    fn announce(&self, transfer: &mut Transfer, scene: &mut Scene<'_>) {
        transfer.view.number += 1;
        let (id, run, purpose) = (transfer.request.id, self.plan.run.clone(), transfer.request.purpose);
        let moving =
            ToScheduler::Moving { id, run, purpose, from: transfer.origins.clone(), to: transfer.view.to.clone() };
        let status = transfer.status(&self.plan, None, self.origin, scene.now);
        scene.out.extend([
            Effect::MoveStatus(status),
            Effect::Move(id, transfer.view.clone()),
            Effect::Scheduler(moving),
        ]);
    }

    fn end(&mut self, transfer: &Transfer, outcome: MoveOutcome, scene: &mut Scene<'_>) {
        match transfer.request.purpose {
            _ if outcome == MoveOutcome::Done => {}
            Purpose::Recover => self.stranded.extend(transfer.origins.iter().map(|(_, node)| *node)),
            Purpose::Required => self.next_merge = scene.now + GRACE,
            Purpose::Manual | Purpose::Balance | Purpose::Drain => {}
        }
        scene.out.push(Effect::Scheduler(ToScheduler::Moved {
            id: transfer.request.id,
            done: outcome == MoveOutcome::Done,
        }));
        scene.out.push(Effect::MoveStatus(transfer.status(&self.plan, Some(outcome), self.origin, scene.now)));
    }
}
