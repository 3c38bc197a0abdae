//! The Maintainer's state machine: which node writes which spans of one changefeed, under which epoch.
//!
//! ```text
//! Surveying ─► Running ─► Revoking ─► Stopped
//!                 │ its sinks are:  writing ─► draining ─► paused      (for a pause, and before a stop)
//!                                   writing ─► closed ─► writing       (for a restart)
//! ```
//!
//! Every span has one owner or is waiting for one, and in either case holds the checkpoint. A move changes that only
//! in the one step in which the destination takes over the place where the origin stopped.

mod barriers;
mod orphans;
mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use barriers::Barriers;
use orphans::Unowned;

use super::mover::Brief;
use super::recovery::Recovery;
use super::roster::{Grant, Roster};
use super::transfers::{Scene, Transfers};
use super::{Response, SpanStatus};
use crate::actor::{Address, Time};
use crate::change::{Position, Span, SpanId};
use crate::error::{Class, Error};
use crate::protocol::{
    Assignment, Charter, Flow, Heartbeat, MoveId, MoveOutcome, MoveStatus, NodeId, Purpose, REPEAT_TICKS, Report,
    ToMaintainer, ToManager, ToNode, ToScheduler, Turn, View,
};
use crate::sink::Takeover;

/// How long a stop or a pause waits for the sinks. What is unacknowledged by then is delivered again at the next start.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);
/// How long a stop waits for the nodes to let go. One that has not, does when its lease ends.
const REVOKE_LIMIT: Duration = Duration::from_secs(3);
/// A node that says nothing for this many ticks loses its spans.
const SILENT_TICKS: u32 = 50;
const NOT_WRITING: &str = "the changefeed is stopping, pausing or restarting";

pub(super) enum Effect {
    Node(NodeId, ToNode),
    Manager(Address<ToManager>, ToManager),
    Scheduler(ToScheduler),
    Report(Report),
    /// For the history of faults.
    Fault(Option<NodeId>, Error, Response),
    StartMove(Brief),
    Move(MoveId, View),
    /// One with an outcome also ends the Move.
    MoveStatus(MoveStatus),
    Spans(BTreeMap<SpanId, SpanStatus>),
}

enum Phase {
    Surveying { unheard: BTreeSet<NodeId>, found: BTreeMap<NodeId, Assignment> },
    Running,
    Revoking { unheard: BTreeSet<NodeId>, deadline: Time },
    Stopped,
}

pub(super) struct Ownership {
    charter: Charter,
    phase: Phase,
    roster: Roster,
    unowned: Unowned,
    transfers: Transfers,
    barriers: Barriers,
    /// A node has lost its spans, and their new owners have not all answered yet.
    failover: Option<Error>,
    recovery: Recovery,
    turn: Turn,
    stopping: bool,
    /// When the sinks are no longer waited for, to drain or to close.
    deadline: Time,
    announced: Position,
    reported: Report,
    ticks: u32,
}

impl Ownership {
    /// `origin` is the calendar time of the clock's zero.
    pub fn new(charter: Charter, origin: SystemTime, random: fastrand::Rng, out: &mut Vec<Effect>) -> Self {
        let this = Self {
            phase: Phase::Surveying { unheard: charter.nodes.iter().copied().collect(), found: BTreeMap::new() },
            roster: Roster::new(&charter.epochs, charter.checkpoint.clone(), charter.spans.len()),
            unowned: Unowned::default(),
            transfers: Transfers::new(charter.plan.clone(), origin),
            barriers: Barriers::default(),
            failover: None,
            reported: Report { number: (charter.life, 0), checkpoint: charter.checkpoint.clone(), ..Report::default() },
            recovery: Recovery::new(charter.plan.retry_limit, random),
            turn: charter.turn,
            stopping: false,
            deadline: Time::ZERO,
            announced: Position::ZERO,
            ticks: 0,
            charter,
        };
        this.repeat(out);
        this
    }

    /// `fresh` gives a number above all earlier ones.
    pub fn handle(&mut self, mail: ToMaintainer, now: Time, fresh: impl FnMut() -> u64, out: &mut Vec<Effect>) {
        let writing = matches!(self.phase, Phase::Running) && self.roster.flow == Flow::Writing;
        let scene = &mut Scene { roster: &mut self.roster, now, out };
        match (mail, &mut self.phase) {
            (ToMaintainer::Holding { node, floor, assignment }, Phase::Surveying { unheard, found })
                if floor == scene.roster.epoch() && unheard.contains(&node) =>
            {
                unheard.remove(&node);
                found.extend(assignment.map(|assignment| (node, assignment)));
            }
            (ToMaintainer::Holding { node, floor, .. }, Phase::Revoking { unheard, .. })
                if floor == scene.roster.epoch() =>
            {
                unheard.remove(&node);
            }
            (ToMaintainer::Heartbeat { node, heartbeat }, Phase::Running) => {
                self.hear(node, heartbeat, now, fresh, out)
            }
            (ToMaintainer::Placement { request, nodes }, Phase::Running) => self.placed(request, nodes),
            // It is repeated, and can be answered once the survey is done.
            (ToMaintainer::Move(_), Phase::Surveying { .. }) => {}
            (ToMaintainer::Move(request), _) => self.transfers.start(request, (!writing).then_some(NOT_WRITING), scene),
            (ToMaintainer::Evacuate(node), _) if writing => {
                self.transfers.evacuate(node, Purpose::Drain, &format!("{node} is draining"), fresh, scene)
            }
            (ToMaintainer::Order { id, order }, _) => {
                self.transfers.obey(id, order, scene);
                self.transfers.awaited_origin(id).into_iter().for_each(|node| self.recovery.hand_over(node, scene));
            }
            (ToMaintainer::Turn(turn), _) => self.turn = self.turn.max(turn),
            (ToMaintainer::Stored(checkpoint), _) if writing && checkpoint.position >= self.announced => {
                self.announced = checkpoint.position;
                let works = |(node, grant): &(&NodeId, &Grant)| {
                    !self.recovery.is_troubled(**node) && grant.heartbeat.as_ref().is_some_and(|it| it.connected)
                };
                if let Some((node, _)) = scene.roster.grants.iter().find(works) {
                    scene
                        .out
                        .push(Effect::Manager(node.manager(&self.charter.plan.run), ToManager::Stored(checkpoint)));
                }
            }
            (ToMaintainer::Due(tables), _) if writing => {
                let tables = BTreeSet::from_iter(tables);
                for (node, grant) in &scene.roster.grants {
                    let spans = grant.duties.values().map(|duty| &duty.span);
                    let all = spans.flat_map(|span| span.tables.iter().map(|(table, _)| (span.id, *table)));
                    let due = Vec::from_iter(all.filter(|(_, table)| tables.contains(table)));
                    let mail = (!due.is_empty()).then_some(ToManager::Due(due));
                    scene.out.extend(mail.map(|mail| Effect::Manager(node.manager(&self.charter.plan.run), mail)));
                }
            }
            (ToMaintainer::Cancel(id), _) => {
                self.transfers.abort_if(|transfer| transfer.request.id == id, &MoveOutcome::Cancelled, scene)
            }
            (ToMaintainer::Stop, Phase::Surveying { .. }) => self.revoke(now, out),
            (ToMaintainer::Stop, Phase::Running) => self.stopping = true,
            _ => {}
        }
        self.advance(now, false, out);
    }

    fn hear(
        &mut self,
        node: NodeId,
        heartbeat: Heartbeat,
        now: Time,
        fresh: impl FnMut() -> u64,
        out: &mut Vec<Effect>,
    ) {
        let retried = self.reported.fault.is_none().then(|| Some(heartbeat.source_fault.clone()?.1)).flatten();
        let Some(gained) = self.roster.hear(node, heartbeat) else { return };
        out.extend(retried.filter(|it| it.class() != Class::Halt).map(|it| Effect::Fault(None, it, Response::Retry)));
        let grant = self.roster.grants.get(&node).filter(|grant| !grant.closed && self.roster.flow < Flow::Closed);
        if let Some(heartbeat) = grant.and_then(|grant| grant.heartbeat.as_ref()) {
            self.recovery.hear(node, heartbeat, gained, now, out);
        }
        if self.roster.flow == Flow::Writing {
            let scene = &mut Scene { roster: &mut self.roster, now, out };
            self.transfers.unblock(node, fresh, scene);
            self.barriers.observe(&self.charter.plan, false, scene);
        }
    }

    pub fn tick(&mut self, now: Time, fresh: impl FnMut() -> u64, out: &mut Vec<Effect>) {
        self.ticks = self.ticks.wrapping_add(1);
        if self.ticks.is_multiple_of(REPEAT_TICKS) {
            self.transfers.renew_goals(&self.roster);
            self.repeat(out);
        }
        if matches!(self.phase, Phase::Running) {
            self.transfers.enforce(&mut Scene { roster: &mut self.roster, now, out });
            self.unowned.ticks += u32::from(!self.unowned.spans.is_empty());
            for node in self.roster.grants.keys().copied().collect::<Vec<_>>() {
                self.attend(node, now, out);
            }
            if self.roster.flow == Flow::Writing {
                let scene = &mut Scene { roster: &mut self.roster, now, out };
                self.recovery.tick(&mut self.transfers, fresh, scene);
                self.barriers.observe(&self.charter.plan, true, scene);
            }
        }
        self.advance(now, true, out);
    }

    /// Looks after a node that is silent, reads from too far back, or may have missed its assignment.
    fn attend(&mut self, node: NodeId, now: Time, out: &mut Vec<Effect>) {
        let Some(grant) = self.roster.grants.get_mut(&node) else { return };
        grant.silent_ticks += 1;
        grant.behind_ticks = if grant.is_behind() { grant.behind_ticks + 1 } else { 0 };
        let silent = grant.silent_ticks;
        let is_outdated = grant.source_fault(&self.roster.checkpoint).is_some_and(|(_, is_outdated)| is_outdated);
        if silent > SILENT_TICKS {
            self.fail_over(node, now, out);
        } else if is_outdated && !grant.is_behind() && !grant.closed {
            // Under new epochs its spans start afresh, from the checkpoint.
            self.roster.rebuild(node);
        } else if grant.behind_ticks % REPEAT_TICKS == 2 || silent > REPEAT_TICKS && silent.is_multiple_of(REPEAT_TICKS)
        {
            let assignment = grant.assignment(&self.charter.plan, &self.roster.checkpoint, self.roster.flow);
            out.push(Effect::Node(node, ToNode::Assign(assignment)));
        }
    }

    /// Sends what the phase waits for an answer to, and renews the nodes' leases.
    fn repeat(&self, out: &mut Vec<Effect>) {
        let (run, floor) = (&self.charter.plan.run, self.roster.epoch());
        let (each, grants) = (
            |unheard: &BTreeSet<NodeId>, mail: ToNode| {
                Vec::from_iter(unheard.iter().map(|node| Effect::Node(*node, mail.clone())))
            },
            &self.roster.grants,
        );
        match &self.phase {
            Phase::Surveying { unheard, .. } => out.extend(each(unheard, ToNode::Survey { run: run.clone(), floor })),
            Phase::Running => self.ask_for_owners(out),
            Phase::Revoking { unheard, .. } => {
                return out.extend(each(unheard, ToNode::Revoke { run: run.clone(), floor }));
            }
            Phase::Stopped => return,
        }
        out.extend(grants.keys().map(|node| Effect::Node(*node, ToNode::Renew { run: run.clone() })));
    }

    fn flush(&mut self, out: &mut Vec<Effect>) {
        let assignments = self.roster.flush(&self.charter.plan);
        if assignments.is_empty() {
            return;
        }
        out.extend(assignments.into_iter().map(|(node, assignment)| Effect::Node(node, ToNode::Assign(assignment))));
        let status = |node, span: &Span| {
            let tables = span.tables.iter().map(|(_, name)| name.clone()).collect();
            (span.id, SpanStatus { id: span.id, tables, hashes: span.hashes.clone(), node })
        };
        out.push(Effect::Spans(self.roster.owned().map(|(node, duty)| status(node, &duty.span)).collect()));
    }

    /// Moves on from a phase whose work is done, sends what has changed, and reports any news.
    fn advance(&mut self, now: Time, ticked: bool, out: &mut Vec<Effect>) {
        match &self.phase {
            Phase::Surveying { unheard, found } if unheard.is_empty() || self.ticks > SILENT_TICKS => {
                let is_idle = |node: &NodeId| !unheard.contains(node) && !found.contains_key(node);
                self.unowned.idle = self.charter.nodes.iter().copied().filter(is_idle).collect();
                // A silent node may have written since any of the others, so then nothing can be adopted.
                let found = if unheard.is_empty() { found } else { &BTreeMap::new() };
                let unowned = super::survey::adopt(&self.charter.spans, found, &mut self.roster);
                let writers = self.charter.nodes.iter().chain(&self.charter.departed).copied();
                let (start, takeover) = (self.charter.checkpoint.clone(), Takeover::from(writers));
                self.phase = Phase::Running;
                self.place(unowned.into_iter().map(|span| (span, start.clone(), takeover.clone())), None, out);
            }
            Phase::Revoking { unheard, deadline } if unheard.is_empty() || now >= *deadline => {
                self.phase = Phase::Stopped
            }
            _ => {}
        }
        if matches!(self.phase, Phase::Running) {
            self.steer(now, out);
        }
        self.flush(out);
        self.transfers.observe(ticked, &mut Scene { roster: &mut self.roster, now, out });
        self.failover.take_if(|_| self.unowned.spans.is_empty() && !self.roster.grants.values().any(Grant::is_behind));

        let mut report = self.report();
        let is_closed = now >= self.deadline || !self.roster.grants.values().any(Grant::is_behind);
        if !self.turn.paused || self.roster.flow == Flow::Paused && is_closed {
            report.turn = self.turn;
        }
        self.roster.checkpoint.advance(&report.checkpoint);
        if report != self.reported || ticked && self.ticks.is_multiple_of(REPEAT_TICKS) {
            report.number.1 += 1;
            self.reported = report.clone();
            out.push(Effect::Report(report));
        }
    }

    /// Takes the sinks a step towards what the Coordinator and the recovery ladder want of them.
    fn steer(&mut self, now: Time, out: &mut Vec<Effect>) {
        let drained = |grant: &Grant| {
            !grant.is_behind() && (grant.closed || grant.heartbeat.as_ref().is_some_and(|heartbeat| heartbeat.drained))
        };
        let flow = match self.roster.flow {
            _ if !self.stopping && !self.turn.paused && self.recovery.is_resting(now) => Flow::Closed,
            _ if !self.stopping && !self.turn.paused => Flow::Writing,
            Flow::Writing if !self.roster.grants.is_empty() => Flow::Draining,
            Flow::Draining if now < self.deadline && !self.roster.grants.values().all(drained) => Flow::Draining,
            _ if self.stopping => return self.revoke(now, out),
            _ => Flow::Paused,
        };
        if flow != self.roster.flow {
            let scene = &mut Scene { roster: &mut self.roster, now, out };
            self.transfers.abort_if(|_| true, &MoveOutcome::RolledBack(NOT_WRITING.to_owned()), scene);
            self.deadline = now + if flow == Flow::Draining { DRAIN_LIMIT } else { REVOKE_LIMIT };
            self.roster.set_flow(flow);
        }
        // An error that halts the changefeed is still to be reported.
        if flow == Flow::Paused && self.recovery.errors().all(|error| error.class() != Class::Halt) {
            self.recovery.forget();
        }
    }

    fn revoke(&mut self, now: Time, out: &mut Vec<Effect>) {
        // A span that was only just given out holds the checkpoint once it is flushed.
        self.flush(out);
        let Report { checkpoint, fault, .. } = self.report();
        (self.reported.checkpoint, self.reported.fault) = (checkpoint, fault);
        self.roster.next_epoch();
        let unheard = self.charter.nodes.iter().chain(self.roster.grants.keys()).copied().collect();
        self.phase = Phase::Revoking { unheard, deadline: now + REVOKE_LIMIT };
        self.repeat(out);
    }
}
