//! A move as its Maintainer keeps it: which duties each step changes, and when the step's work is done.
//! The [`Move`](super::mover) decides when to go on; nothing here is unsafe whatever it decides.
//!
//! ```text
//!              Place ──► Prepare ──► HandOver ──► Activate ──► Release ──► done
//! origin      active     active      stopping     standby      gone
//! destination    -       standby     standby      active       active
//!                ▲──────────┴────────────┴────────────┘  undone: the origin is active, the destination gone
//! ```
//!
//! A relocation, a split and a merge differ only in how many origins and destinations they have.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::mover::deadline;
use super::roster::Roster;
use crate::actor::Time;
use crate::change::{Epoch, Position, Span, Watermark};
use crate::protocol::{
    Action, Attempt, Command, Heartbeat, Mode, MoveKind, MoveOutcome, MoveRequest, MoveStatus, MoveStep, NodeId, Order,
    Plan, Purpose, Stop, Transit, View,
};
use crate::sink::Takeover;

pub(crate) const MAX_PARTS: usize = 64;
pub(super) const TABLES_SHOWN: usize = 5;

pub(super) struct Transfer {
    pub request: MoveRequest,
    pub origins: Vec<(Arc<Span>, NodeId)>,
    targets: Vec<Arc<Span>>,
    pub view: View,
    /// The last epoch before the step's assignments.
    asked: Epoch,
    /// Where the destinations started, how far the slowest has come, and how far it must come.
    start: Position,
    warmth: Position,
    goals: [Position; 2],
    /// Where each origin stopped.
    stops: Vec<Stop>,
    began: Time,
    paused_since: Option<Time>,
    paused: Duration,
}

impl Transfer {
    /// Its origins are none if the request names nothing that has an owner.
    pub fn new(request: MoveRequest, roster: &Roster, now: Time) -> Self {
        let origins = match request.action {
            Action::Relocate { span } | Action::Split { span, .. } => Vec::from_iter(roster.owner(span)),
            Action::Merge { table } => {
                roster.owned().filter(|(_, duty)| duty.span.tables.iter().any(|(id, _)| *id == table)).collect()
            }
        };
        let (step, (awaited, to, failed)) = (MoveStep::Place, Default::default());
        Self {
            request,
            origins: origins.into_iter().map(|(node, duty)| (duty.span.clone(), node)).collect(),
            targets: Vec::new(),
            view: View {
                number: 0,
                step,
                began: now,
                progressed: now,
                ready: false,
                failure: None,
                awaited,
                to,
                failed,
            },
            asked: roster.epoch(),
            start: Position::ZERO,
            warmth: Position::ZERO,
            goals: [Position::ZERO; 2],
            stops: Vec::new(),
            began: now,
            paused_since: None,
            paused: Duration::ZERO,
        }
    }

    /// Works out the spans that it leads to, or says why there are none.
    pub fn plan(&mut self, plan: &Plan, roster: &mut Roster) -> Result<(), String> {
        let (span, node) = self.origins.first().ok_or("the span has no owner at present")?;
        self.targets = match self.request.action {
            Action::Relocate { .. } if self.request.to.contains(node) => {
                return Err(format!("it is on {node} already"));
            }
            Action::Relocate { .. } => vec![span.clone()],
            Action::Split { .. } if !plan.may_split => {
                return Err("only a changefeed with ordering \"key\" can split a table".to_owned());
            }
            Action::Split { .. } if plan.is_indivisible(span) => {
                return Err("its rows depend on one another, through a unique key, a collation or a cascade".to_owned());
            }
            Action::Split { parts, .. } => {
                let (first, count) =
                    (u64::from(*span.hashes.start()), u64::from(span.hashes.end() - span.hashes.start()) + 1);
                if !(2..=MAX_PARTS).contains(&parts) || count < parts as u64 {
                    return Err(format!("it cannot be cut into {parts} parts"));
                }
                let edge = |part: usize| first + count * part as u64 / parts as u64;
                let hashes = (0..parts).map(|part| edge(part) as u32..=(edge(part + 1) - 1) as u32);
                hashes
                    .map(|hashes| Arc::new(Span { id: roster.next_span(), tables: span.tables.clone(), hashes }))
                    .collect()
            }
            Action::Merge { .. } if span.is_whole() => return Err("the table is not split".to_owned()),
            Action::Merge { .. } => {
                let hashes: u64 =
                    self.origins.iter().map(|(span, _)| u64::from(span.hashes.end() - span.hashes.start()) + 1).sum();
                if hashes != 1 << 32 {
                    return Err("a part of the table has no owner at present".to_owned());
                }
                vec![Arc::new(Span::whole(roster.next_span(), span.tables.clone()))]
            }
        };
        Ok(())
    }

    pub fn parts(&self) -> usize {
        self.targets.len()
    }

    pub fn involves(&self, node: NodeId) -> bool {
        self.view.to.contains(&node) || self.origins.iter().any(|(_, origin)| *origin == node)
    }

    /// Whether it takes from or leads to this span.
    pub fn touches(&self, span: &Span) -> bool {
        self.origins.iter().map(|(span, _)| span).chain(&self.targets).any(|own| own.id == span.id)
    }

    fn destinations(&self) -> impl Iterator<Item = (&Arc<Span>, NodeId)> {
        self.targets.iter().zip(self.view.to.iter().copied())
    }

    fn origin_progress(&self, roster: &Roster) -> Watermark {
        let progress = self.origins.iter().map(|(span, node)| roster.progress(*node, span.id));
        progress.min_by_key(|progress| progress.position).unwrap_or_default()
    }

    /// A destination that is not live need only have come as far as the origin had a moment ago.
    pub fn renew_goal(&mut self, roster: &Roster) {
        self.goals = [self.goals[1], self.origin_progress(roster).position];
    }

    /// Brings the view up to date with the heartbeats.
    pub fn observe(&mut self, roster: &Roster, now: Time) {
        let step = self.view.step;
        let parties: Vec<_> = match step {
            MoveStep::Place => return,
            MoveStep::Prepare | MoveStep::Activate => self.destinations().map(|(span, node)| (span.id, node)).collect(),
            MoveStep::HandOver | MoveStep::Release => {
                self.origins.iter().map(|(span, node)| (span.id, *node)).collect()
            }
        };
        let (mut awaited, mut failure, mut stops, mut warmth) = (Vec::new(), None, Vec::new(), None::<Position>);
        for (span, node) in parties {
            let heartbeat = roster.grants.get(&node).and_then(|grant| grant.heartbeat_after(self.asked));
            let transit = heartbeat.and_then(|heartbeat| heartbeat.transit_of(span));
            let connected = heartbeat.is_some_and(|heartbeat| heartbeat.connected);
            let done = match (step, transit) {
                (MoveStep::Prepare, Some(&Transit::Standby { resolved, live, full })) => {
                    warmth = Some(warmth.map_or(resolved, |warmth| warmth.min(resolved)));
                    // A transaction that is larger than its store never moves a standby's watermark.
                    connected && (live || (full || resolved > self.start) && resolved >= self.goals[0])
                }
                (MoveStep::Prepare, Some(&Transit::Filling(resolved))) => {
                    warmth = Some(warmth.map_or(resolved, |warmth| warmth.min(resolved)));
                    false
                }
                (MoveStep::HandOver, Some(Transit::Stopped(stop))) => {
                    stops.push(stop.clone());
                    true
                }
                (MoveStep::Activate, _) => connected && transit != Some(&Transit::Opening),
                (MoveStep::Release, _) => heartbeat.is_some() || !roster.grants.contains_key(&node),
                _ => false,
            };
            if !done {
                awaited.push(node);
                let heartbeat = heartbeat.filter(|_| step != MoveStep::HandOver && step != MoveStep::Release);
                failure = failure.or(heartbeat.and_then(|it| trouble(node, it, transit)).map(|why| (node, why)));
            }
        }
        // The others are not to blame for being a moment later.
        awaited.retain(|node| failure.as_ref().is_none_or(|(failing, _)| node == failing));
        if let Some(warmth) = warmth.filter(|warmth| *warmth > self.warmth) {
            (self.warmth, self.view.progressed) = (warmth, now);
        }
        awaited.dedup();
        if step == MoveStep::HandOver {
            self.stops = stops;
        }
        (self.view.ready, self.view.awaited, self.view.failure) =
            (awaited.is_empty(), awaited, failure.map(|(_, why)| why));
    }

    /// Carries out an order, unless it is late or premature. Says how the move has ended, if it has.
    pub fn obey(&mut self, order: Order, roster: &mut Roster, now: Time) -> Option<MoveOutcome> {
        if (order.attempt, order.step) != (self.view.failed.len(), self.view.step) {
            return None;
        }
        let asked = roster.epoch();
        let next = match (order.command, self.view.step) {
            // The Move repeats its order.
            (Command::Prepare(nodes), MoveStep::Place) if self.is_early(&nodes, roster) => return None,
            (Command::Prepare(nodes), MoveStep::Place) => self.prepare(nodes, roster)?,
            (Command::Proceed, MoveStep::Prepare) if self.view.ready => {
                self.origins.iter().for_each(|(span, node)| roster.set_mode(*node, span.id, Mode::Stopping));
                self.paused_since = Some(now);
                MoveStep::HandOver
            }
            (Command::Proceed, MoveStep::HandOver) if self.view.ready => self.activate(roster)?,
            (Command::Proceed, MoveStep::Activate) if self.view.ready => {
                self.origins.iter().for_each(|(span, node)| drop(roster.edit(*node).remove(&span.id)));
                self.end_pause(now);
                MoveStep::Release
            }
            (_, MoveStep::Release) => return Some(MoveOutcome::Done),
            (Command::Abandon(reason), _) => {
                self.undo(reason, roster, now);
                MoveStep::Place
            }
            (Command::GiveUp(reason), MoveStep::Place) if self.view.failed.is_empty() => {
                return Some(MoveOutcome::Refused(reason));
            }
            (Command::GiveUp(reason), _) => return Some(self.abort(MoveOutcome::RolledBack(reason), roster, now)),
            (Command::Prepare(_) | Command::Proceed, _) => return None,
        };
        self.asked = asked;
        self.view = View {
            step: next,
            began: now,
            progressed: now,
            ready: false,
            failure: None,
            awaited: Vec::new(),
            ..self.view.clone()
        };
        None
    }

    /// Whether starting now would get a healthy node fenced: a destination that is some opening span's rival, or an
    /// origin that is still opening the span, and so could not vouch for it. One that is in a schema change could not stop.
    fn is_early(&self, nodes: &[NodeId], roster: &Roster) -> bool {
        let is_opening = |(span, node): &(Arc<Span>, NodeId)| {
            let is_altering = |it: &Heartbeat| it.transit_of(span.id) == Some(&Transit::Altering);
            roster
                .grants
                .get(node)
                .is_some_and(|grant| grant.is_opening(span.id) || grant.heartbeat.as_ref().is_some_and(is_altering))
        };
        let is_rival = |node: &NodeId| roster.grants.values().any(|grant| grant.will_fence(*node));
        self.request.purpose != Purpose::Recover && (self.origins.iter().any(is_opening) || nodes.iter().any(is_rival))
    }

    fn prepare(&mut self, nodes: Vec<NodeId>, roster: &mut Roster) -> Option<MoveStep> {
        let is_origin = |(span, node): (&Arc<Span>, &NodeId)| {
            self.origins.iter().any(|(own, origin)| own.id == span.id && origin == node)
        };
        if nodes.len() != self.targets.len() || self.targets.iter().zip(&nodes).any(is_origin) {
            return None;
        }
        let start = self.origin_progress(roster);
        (self.view.to, self.start, self.warmth, self.goals) =
            (nodes, start.position, start.position, [start.position; 2]);
        // A merge would need each part's changes sorted back into one order, so it goes to the Reader.
        let lender = if let [(span, node)] = &self.origins[..] { Some((*node, span.id)) } else { None };
        for (span, node) in self.destinations() {
            roster.give(node, span.clone(), Mode::Standby, start.clone()).lender = lender;
        }
        Some(MoveStep::Prepare)
    }

    /// The destinations start from the lowest stop, and skip what the other origins delivered beyond it.
    fn activate(&mut self, roster: &mut Roster) -> Option<MoveStep> {
        let start = self.stops.iter().map(|stop| &stop.at).min_by_key(|at| at.position)?;
        let beyond = self.origins.iter().zip(&self.stops).filter(|(_, stop)| stop.at.position > start.position);
        let delivered = beyond.flat_map(|((span, _), stop)| span.held(stop.at.end()));
        let delivered: Vec<_> = delivered.chain(self.stops.iter().flat_map(|stop| stop.held.clone())).collect();
        let is_clean = self.stops.iter().all(|stop| stop.takeover == Takeover::Clean);
        let takeover = if is_clean { Takeover::Clean } else { Takeover::from(self.rivals()) };
        self.origins.iter().for_each(|(span, node)| roster.set_mode(*node, span.id, Mode::Standby));
        for (span, node) in self.destinations() {
            if let Some(duty) = roster.activate(node, span.id, start, takeover.clone()) {
                duty.delivered.clone_from(&delivered);
            }
        }
        Some(MoveStep::Activate)
    }

    fn rivals(&self) -> impl Iterator<Item = NodeId> {
        self.stops.iter().flat_map(|stop| stop.takeover.rivals()).copied()
    }

    fn undo(&mut self, reason: String, roster: &mut Roster, now: Time) {
        let step = self.view.step;
        if step == MoveStep::Place {
            return;
        }
        self.destinations().for_each(|(span, node)| drop(roster.edit(node).remove(&span.id)));
        for (index, (span, node)) in self.origins.iter().enumerate() {
            match (step, self.stops.get(index)) {
                // The destination may have written, so it must be fenced.
                (MoveStep::Activate, Some(stop)) => {
                    let rivals = self.rivals().chain(self.view.to.iter().copied());
                    roster.activate(*node, span.id, &stop.at, Takeover::from(rivals));
                }
                // Nobody else has been let in, so a transaction that is under way need not start over.
                (MoveStep::HandOver, _) => roster.set_mode(*node, span.id, Mode::Active),
                _ => {}
            }
        }
        self.end_pause(now);
        self.view.failed.push(Attempt { to: std::mem::take(&mut self.view.to), step, reason });
    }

    /// Ends the move without its Move: with `outcome`, unless the destination has taken over for good.
    pub fn abort(&mut self, outcome: MoveOutcome, roster: &mut Roster, now: Time) -> MoveOutcome {
        match (&outcome, self.view.step) {
            (_, MoveStep::Release) => return MoveOutcome::Done,
            (MoveOutcome::RolledBack(reason), _) => self.undo(reason.clone(), roster, now),
            _ => self.undo("it was cancelled".to_owned(), roster, now),
        }
        outcome
    }

    fn end_pause(&mut self, now: Time) {
        self.paused += self.paused_since.take().map_or(Duration::ZERO, |since| now.saturating_sub(since));
    }

    /// `origin` is the calendar time of the clock's zero.
    pub fn status(&self, plan: &Plan, outcome: Option<MoveOutcome>, origin: SystemTime, now: Time) -> MoveStatus {
        let tables = self.origins.first().into_iter().flat_map(|(span, _)| &span.tables);
        let last = self.view.failed.last().filter(|_| outcome.is_some() && self.view.to.is_empty());
        MoveStatus {
            id: self.request.id,
            changefeed: plan.run.changefeed.to_string(),
            kind: match self.request.action {
                Action::Relocate { .. } => MoveKind::Move,
                Action::Split { .. } => MoveKind::Split,
                Action::Merge { .. } => MoveKind::Merge,
            },
            spans: self.origins.iter().map(|(span, _)| span.id).collect(),
            tables: tables.take(TABLES_SHOWN).map(|(_, name)| name.clone()).collect(),
            from: self.origins.iter().map(|(_, node)| *node).collect(),
            to: last.map_or(&self.view.to, |attempt| &attempt.to).clone(),
            reason: self.request.reason.clone(),
            step: last.map_or(self.view.step, |attempt| attempt.step),
            deadline: outcome.is_none().then(|| origin + deadline(&self.view, &plan.scheduling)),
            attempts: self.view.failed.clone(),
            began: origin + self.began,
            took: outcome.is_some().then(|| now.saturating_sub(self.began)),
            paused: self.paused,
            outcome,
        }
    }
}

/// Why a destination will not get ready.
fn trouble(node: NodeId, heartbeat: &Heartbeat, transit: Option<&Transit>) -> Option<String> {
    match (heartbeat.sink_fault.as_ref().or(heartbeat.retrying.as_ref()), transit) {
        (Some(error), _) => Some(format!("the sink fails on {node}: {}", error.cause())),
        (None, Some(Transit::Starved(error))) => Some(format!("{node} cannot read the source: {}", error.cause())),
        (None, _) => None,
    }
}
