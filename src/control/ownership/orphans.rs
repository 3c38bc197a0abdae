//! The spans that have no owner, at a start or after a node has gone silent, and finding them one.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Effect, Ownership, SILENT_TICKS};
use crate::actor::Time;
use crate::change::{Span, Watermark};
use crate::control::Response;
use crate::control::roster::Roster;
use crate::control::transfer::Transfer;
use crate::control::transfers::Scene;
use crate::error::{Error, ErrorKind};
use crate::protocol::{Duty, Mode, MoveOutcome, NodeId, TICK, ToScheduler};
use crate::sink::Takeover;

/// A span without an owner: where it starts, and who may have been writing it.
type Orphan = (Arc<Span>, Watermark, Takeover);

#[derive(Default)]
pub(super) struct Unowned {
    pub spans: Vec<Orphan>,
    /// The nodes that had no sink at the survey. One that is given a span fences its earlier sinks by connecting.
    pub idle: BTreeSet<NodeId>,
    /// Names the question to the Scheduler about just these.
    request: u64,
    failed: Option<NodeId>,
    pub ticks: u32,
}

impl Ownership {
    pub(super) fn fail_over(&mut self, node: NodeId, now: Time, out: &mut Vec<Effect>) {
        let reason = format!("node {node} has not answered for {:?}", TICK * SILENT_TICKS);
        let writes = |roster: &Roster| {
            let orphan = |(_, duty): (_, &Duty)| {
                let takeover = Takeover::from(duty.takeover.rivals().iter().copied().chain([node]));
                (duty.span.clone(), roster.progress(node, duty.span.id), takeover)
            };
            roster.owned().filter(|(owner, _)| *owner == node).map(orphan).collect::<Vec<_>>()
        };
        let scene = &mut Scene { roster: &mut self.roster, now, out };
        if writes(scene.roster).is_empty() {
            // Only a destination that is preparing: its Move has a deadline for that.
            return;
        }
        self.transfers.abort_if(
            |transfer: &Transfer| transfer.involves(node),
            &MoveOutcome::RolledBack(reason.clone()),
            scene,
        );
        let lost = writes(&self.roster);
        self.roster.edit(node).clear();
        out.push(Effect::Scheduler(ToScheduler::Failed { node, reason: reason.clone() }));
        let error = Error::new(ErrorKind::Unavailable, reason, "check for a sink that blocks its thread");
        out.push(Effect::Fault(Some(node), self.failover.insert(error).clone(), Response::Relocate));
        self.unowned.idle.clear();
        self.place(lost.into_iter(), Some(node), out);
    }

    pub(super) fn place(&mut self, spans: impl Iterator<Item = Orphan>, failed: Option<NodeId>, out: &mut Vec<Effect>) {
        self.unowned.spans.extend(spans);
        (self.unowned.request, self.unowned.failed) = (self.roster.next_epoch().0, failed);
        self.ask_for_owners(out);
    }

    pub(super) fn ask_for_owners(&self, out: &mut Vec<Effect>) {
        let Unowned { spans, request, failed, .. } = &self.unowned;
        if !spans.is_empty() {
            let (run, spans) = (self.charter.plan.run.clone(), spans.iter().map(|(span, ..)| span.id).collect());
            out.push(Effect::Scheduler(ToScheduler::Place { run, request: *request, spans, failed: *failed }));
        }
    }

    /// The Scheduler has answered.
    pub(super) fn placed(&mut self, request: u64, nodes: Vec<NodeId>) {
        if request == self.unowned.request && nodes.len() == self.unowned.spans.len() {
            let Unowned { spans, mut idle, .. } = std::mem::take(&mut self.unowned);
            idle.retain(|node| nodes.contains(node));
            for (node, (span, start, takeover)) in nodes.into_iter().zip(spans) {
                let rivals = takeover.rivals().iter().copied().filter(|rival| !idle.contains(rival));
                self.roster.give(node, span, Mode::Active, start).takeover = Takeover::from(rivals);
            }
        }
    }
}
