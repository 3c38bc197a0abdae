//! The Maintainer's state machine: which node writes which spans of one changefeed, under which epoch.
//!
//! ```text
//! Surveying ─► Placing ─► Running ─► Draining ─► Revoking ─► Stopped
//!     └───────────┴──────────────────────────────────┘ (on Stop)
//! ```
//!
//! A span is placed only after every node has said what it holds and has raised its floor above all earlier
//! Maintainers, so no span gets two writers. The checkpoint is the lowest of the shares' checkpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::actor::{Address, Backoff, Time};
use crate::change::{Epoch, Span};
use crate::error::{Class, Error, ErrorKind};
use crate::protocol::{
    BlockedBy, Charter, Heartbeat, NodeId, REPEAT_TICKS, Report, Share, ShareId, Stage, ToMaintainer, ToManager,
    ToNode, ToScheduler,
};

/// How long a stop waits for the sinks. What is unacknowledged by then is delivered again at the next start.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);
/// How long a stop waits for the nodes to let go. One that has not, does when its lease ends.
const REVOKE_LIMIT: Duration = Duration::from_secs(3);
/// A node that says nothing for this long is reported as a fault.
const SILENCE: Duration = Duration::from_secs(5);
/// A rebuilt sink that has nothing to write counts as mended after this long.
const PROBATION: Duration = Duration::from_secs(2);
const TABLES_SHOWN: usize = 5;

pub(super) enum Effect {
    Node(NodeId, ToNode),
    Manager(Address<ToManager>, ToManager),
    Scheduler(ToScheduler),
    Report(Report),
}

enum Phase {
    Surveying { unheard: BTreeSet<NodeId> },
    Placing { request: u64, spans: Vec<Arc<Span>> },
    Running,
    Draining { deadline: Time },
    Revoking { unheard: BTreeSet<NodeId>, deadline: Time },
    Stopped,
}

/// What one node has been given.
struct Grant {
    share: Share,
    /// The last one under this epoch.
    heartbeat: Option<Heartbeat>,
    heard: Time,
    delivered: u64,
    /// The sink's last fault, until the share has made progress since.
    fault: Option<Error>,
    granted: Time,
    regrant_at: Option<Time>,
    backoff: Backoff,
}

impl Grant {
    fn new(share: Share, now: Time) -> Self {
        let backoff = Backoff::default();
        Self { share, heartbeat: None, heard: now, delivered: 0, fault: None, granted: now, regrant_at: None, backoff }
    }
}

pub(super) struct Ownership {
    charter: Charter,
    /// The last epoch used. It is the floor in probes, so nodes refuse all that was sent before.
    epoch: Epoch,
    phase: Phase,
    grants: BTreeMap<NodeId, Grant>,
    started: Time,
    reported: Report,
    ticks: u32,
    random: fastrand::Rng,
}

impl Ownership {
    pub fn new(charter: Charter, now: Time, random: fastrand::Rng, out: &mut Vec<Effect>) -> Self {
        let this = Self {
            epoch: Epoch(charter.epochs.start),
            phase: Phase::Surveying { unheard: charter.nodes.iter().copied().collect() },
            grants: BTreeMap::new(),
            started: now,
            reported: Report { number: (charter.life, 0), checkpoint: charter.checkpoint.clone(), ..Report::default() },
            ticks: 0,
            random,
            charter,
        };
        this.repeat(out);
        this
    }

    pub fn handle(&mut self, mail: ToMaintainer, now: Time, out: &mut Vec<Effect>) {
        match mail {
            ToMaintainer::Charter(_) => {}
            ToMaintainer::Holding { node, floor, share } => self.holding(node, floor, share, now, out),
            ToMaintainer::Placement { request, nodes } => self.place(request, &nodes, now, out),
            ToMaintainer::Heartbeat { node, epoch, heartbeat } => self.heartbeat(node, epoch, heartbeat, now),
            ToMaintainer::Stop => match self.phase {
                Phase::Surveying { .. } | Phase::Placing { .. } => self.revoke(now, out),
                Phase::Running => self.enter(Phase::Draining { deadline: now + DRAIN_LIMIT }, out),
                Phase::Draining { .. } | Phase::Revoking { .. } | Phase::Stopped => {}
            },
        }
        self.advance(now, false, out);
    }

    pub fn tick(&mut self, now: Time, out: &mut Vec<Effect>) {
        self.ticks = self.ticks.wrapping_add(1);
        let repeat = self.ticks.is_multiple_of(REPEAT_TICKS);
        if repeat {
            self.repeat(out);
        }
        if matches!(self.phase, Phase::Running) {
            let due = self.grants.iter().filter(|(_, grant)| grant.regrant_at.is_some_and(|at| now >= at));
            for node in due.map(|(node, _)| *node).collect::<Vec<_>>() {
                self.regrant(node, now, out);
            }
        }
        self.advance(now, repeat, out);
    }

    fn next_epoch(&mut self) -> Epoch {
        // At the longest backoff, a range lasts for centuries.
        self.epoch = Epoch((self.epoch.0 + 1).min(self.charter.epochs.end - 1));
        self.epoch
    }

    fn enter(&mut self, phase: Phase, out: &mut Vec<Effect>) {
        self.phase = phase;
        self.repeat(out);
    }

    /// Sends what the phase waits for an answer to, and renews the nodes' leases.
    fn repeat(&self, out: &mut Vec<Effect>) {
        let (run, floor) = (&self.charter.plan.run, self.epoch);
        let probe = |node: &NodeId| Effect::Node(*node, ToNode::Probe { run: run.clone(), floor });
        match &self.phase {
            Phase::Surveying { unheard } => out.extend(unheard.iter().map(probe)),
            Phase::Placing { request, spans } => {
                out.push(Effect::Scheduler(ToScheduler::Place {
                    run: run.clone(),
                    request: *request,
                    spans: spans.len(),
                }));
            }
            Phase::Running => {}
            Phase::Draining { .. } => {
                let managers = self.grants.iter().map(|(node, grant)| node.manager(run, grant.share.epoch));
                out.extend(managers.map(|manager| Effect::Manager(manager, ToManager::Drain)));
            }
            Phase::Revoking { unheard, .. } => {
                return out.extend(
                    unheard.iter().map(|node| Effect::Node(*node, ToNode::Revoke { run: run.clone(), floor })),
                );
            }
            Phase::Stopped => return,
        }
        out.extend(self.grants.keys().map(probe));
    }

    fn holding(&mut self, node: NodeId, floor: Epoch, held: Option<Share>, now: Time, out: &mut Vec<Effect>) {
        // An answer to an earlier probe says nothing about what has been sent since.
        if floor != self.epoch {
            return;
        }
        match &mut self.phase {
            Phase::Surveying { unheard } => {
                if unheard.remove(&node)
                    && let Some(mut share) = held
                {
                    share.start.advance(&self.charter.checkpoint);
                    self.grants.insert(node, Grant::new(share, now));
                }
            }
            Phase::Revoking { unheard, .. } => drop(unheard.remove(&node)),
            Phase::Running => {
                let lost = |grant: &Grant| held.is_none_or(|held| held.epoch != grant.share.epoch);
                if self.grants.get(&node).is_some_and(lost) {
                    self.regrant(node, now, out);
                }
            }
            Phase::Placing { .. } | Phase::Draining { .. } | Phase::Stopped => {}
        }
    }

    /// Moves on from a phase whose work is done, and reports any news.
    fn advance(&mut self, now: Time, repeat: bool, out: &mut Vec<Effect>) {
        match &self.phase {
            Phase::Surveying { unheard } if unheard.is_empty() => {
                let adopted = self.grants.values().flat_map(|grant| grant.share.spans.iter());
                let adopted: BTreeSet<_> = adopted.map(|span| span.id).collect();
                let spans: Vec<_> =
                    self.charter.spans.iter().filter(|span| !adopted.contains(&span.id)).cloned().collect();
                let phase =
                    if spans.is_empty() { Phase::Running } else { Phase::Placing { request: self.epoch.0, spans } };
                self.enter(phase, out);
            }
            Phase::Draining { deadline } => {
                let drained = |grant: &Grant| grant.heartbeat.as_ref().is_some_and(|heartbeat| heartbeat.drained);
                if now >= *deadline || self.grants.values().all(drained) {
                    self.revoke(now, out);
                }
            }
            Phase::Revoking { unheard, deadline } if unheard.is_empty() || now >= *deadline => {
                self.phase = Phase::Stopped
            }
            _ => {}
        }
        let mut report = self.report(now);
        if repeat || report != self.reported {
            report.number.1 += 1;
            self.reported = report.clone();
            out.push(Effect::Report(report));
        }
    }

    fn revoke(&mut self, now: Time, out: &mut Vec<Effect>) {
        self.reported.checkpoint = self.report(now).checkpoint;
        self.next_epoch();
        let unheard = self.charter.nodes.iter().copied().collect();
        self.enter(Phase::Revoking { unheard, deadline: now + REVOKE_LIMIT }, out);
    }

    fn place(&mut self, answered: u64, nodes: &[NodeId], now: Time, out: &mut Vec<Effect>) {
        let Phase::Placing { request, spans } = &self.phase else { return };
        if answered != *request || nodes.len() != spans.len() {
            return;
        }
        let mut placed = BTreeMap::<NodeId, Vec<_>>::new();
        nodes.iter().zip(spans).for_each(|(node, span)| placed.entry(*node).or_default().push(span.clone()));
        for (node, mut spans) in placed {
            // A node has one share, so what it already writes is folded into the new one.
            spans.extend(self.grants.get(&node).iter().flat_map(|grant| grant.share.spans.iter().cloned()));
            spans.sort_by_key(|span| span.id);
            let (epoch, plan, start) = (self.next_epoch(), self.charter.plan.clone(), self.charter.checkpoint.clone());
            let share = Share { id: ShareId(epoch), epoch, plan, spans: spans.into(), start };
            out.push(Effect::Node(node, ToNode::Assign(share.clone())));
            self.grants.insert(node, Grant::new(share, now));
        }
        self.phase = Phase::Running;
    }

    /// Gives a node its share again under a new epoch, which rebuilds its sink and fences the old one.
    fn regrant(&mut self, node: NodeId, now: Time, out: &mut Vec<Effect>) {
        let epoch = self.next_epoch();
        let Some(grant) = self.grants.get_mut(&node) else { return };
        (grant.share.epoch, grant.heartbeat, grant.granted, grant.regrant_at) = (epoch, None, now, None);
        out.push(Effect::Node(node, ToNode::Assign(grant.share.clone())));
    }

    fn heartbeat(&mut self, node: NodeId, epoch: Epoch, heartbeat: Heartbeat, now: Time) {
        let Some(grant) = self.grants.get_mut(&node).filter(|grant| grant.share.epoch == epoch) else { return };
        let waits_for_sink = matches!(heartbeat.waiting, Some((Stage::Sink, _)));
        if let Some(error) = &heartbeat.sink_fault {
            if error.class() == Class::Retry && grant.regrant_at.is_none() {
                tracing::warn!(%node, %error, "the sink failed; rebuilding it");
                grant.regrant_at = Some(now + grant.backoff.next(&mut self.random));
            }
            grant.fault = Some(error.clone());
        } else if grant.heartbeat.as_ref().is_some_and(|last| last.sink_fault.is_some()) {
            // A fault ends an epoch, so this one is from before it.
            return;
        } else if heartbeat.delivered > grant.delivered || !waits_for_sink && now >= grant.granted + PROBATION {
            grant.fault = None;
            grant.backoff.reset();
        }
        grant.share.start.advance(&heartbeat.checkpoint);
        grant.delivered = grant.delivered.max(heartbeat.delivered);
        (grant.heartbeat, grant.heard) = (Some(heartbeat), now);
    }

    fn report(&self, now: Time) -> Report {
        let mut report = Report { fault: None, blocked_by: None, ..self.reported.clone() };
        report.delivered = self.grants.values().map(|grant| grant.delivered).sum();
        let silent = |node: Option<NodeId>, since: Time| {
            let who = node.map_or("the scheduler".to_owned(), |node| format!("node {node}"));
            let cause = format!("{who} has not answered for over {SILENCE:?}");
            (now > since + SILENCE)
                .then(|| Error::new(ErrorKind::Unavailable, cause, "check for a sink or source that blocks its thread"))
        };
        let waiting_for = |node| Some(BlockedBy { stage: Stage::Node, node, span: None, tables: Vec::new() });
        match &self.phase {
            Phase::Surveying { unheard } => {
                let node = unheard.first().copied();
                (report.blocked_by, report.fault) = (waiting_for(node), silent(node, self.started));
            }
            Phase::Placing { .. } => {
                (report.blocked_by, report.fault) = (waiting_for(None), silent(None, self.started))
            }
            Phase::Running | Phase::Draining { .. } => {
                let faults = self.grants.iter().flat_map(|(node, grant)| {
                    let source = grant.heartbeat.as_ref().and_then(|heartbeat| heartbeat.source_fault.clone());
                    [grant.fault.clone(), source, silent(Some(*node), grant.heard)]
                });
                report.fault = faults.flatten().min_by_key(|error| error.class() != Class::Halt);
                let waits =
                    |grant: &Grant| grant.heartbeat.as_ref().is_none_or(|heartbeat| heartbeat.waiting.is_some());
                if let Some((node, grant)) =
                    self.grants.iter().min_by_key(|(_, grant)| (grant.share.start.position, !waits(grant)))
                {
                    report.checkpoint.advance(&grant.share.start);
                    report.blocked_by = blocked_by(*node, grant, now);
                }
            }
            Phase::Revoking { .. } => report.fault.clone_from(&self.reported.fault),
            Phase::Stopped => (report.stopped, report.fault) = (true, self.reported.fault.clone()),
        }
        report
    }
}

fn blocked_by(node: NodeId, grant: &Grant, now: Time) -> Option<BlockedBy> {
    let (stage, span) = match &grant.heartbeat {
        Some(heartbeat) if now <= grant.heard + SILENCE => heartbeat.waiting?,
        _ => (Stage::Node, None),
    };
    let spans = &grant.share.spans;
    let tables = span.and_then(|id| spans.get(spans.binary_search_by_key(&id, |span| span.id).ok()?));
    let tables = tables.iter().flat_map(|span| &span.tables).take(TABLES_SHOWN).map(|(_, name)| name.clone());
    Some(BlockedBy { stage, node: Some(node), span, tables: tables.collect() })
}
