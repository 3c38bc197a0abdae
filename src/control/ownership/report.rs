//! What the Coordinator is told: the checkpoint, what holds it, and the gravest fault.

use super::{Ownership, Phase, SILENT_TICKS};
use crate::change::{Span, SpanId};
use crate::control::transfer::TABLES_SHOWN;
use crate::error::{Class, Error, ErrorKind};
use crate::protocol::{BlockedBy, NodeId, REPEAT_TICKS, Report, Stage, Transit};

impl Ownership {
    pub(super) fn report(&self) -> Report {
        let mut report = Report { delivered: self.roster.delivered, blocked_by: None, ..self.reported.clone() };
        match &self.phase {
            Phase::Surveying { unheard, .. } => {
                report.blocked_by = Some(blocked_by(Stage::Node, unheard.first().copied(), None))
            }
            Phase::Running => {
                let writers =
                    || self.roster.grants.iter().filter_map(|(node, grant)| Some((*node, grant, grant.hold()?)));
                let sources = writers().filter_map(|(_, grant, _)| grant.source_fault(&self.roster.checkpoint));
                let sources = sources.map(|(error, is_outdated)| (!is_outdated).then_some(error));
                let unplaced = (self.unowned.ticks > SILENT_TICKS).then(|| {
                    Error::new(ErrorKind::Unavailable, "the scheduler does not answer", "see the log for its panics")
                });
                let faults = self.recovery.errors().chain(
                    sources
                        .chain([self.failover.as_ref(), unplaced.as_ref(), self.barriers.overdue.as_ref()])
                        .flatten(),
                );
                report.fault = faults.min_by_key(|error| error.class() != Class::Halt).cloned();
                let heartbeats = || writers().filter_map(|(_, grant, _)| grant.heartbeat.as_ref());
                report.horizon = heartbeats().find_map(|heartbeat| heartbeat.horizon.clone());
                report.is_altering =
                    heartbeats().any(|it| it.transit.iter().any(|(_, transit)| *transit == Transit::Altering));

                let owned = writers().map(|(node, grant, (held, unconfirmed))| {
                    let waiting = match &grant.heartbeat {
                        Some(heartbeat) if !unconfirmed && grant.silent_ticks <= 2 * REPEAT_TICKS => heartbeat.waiting,
                        _ => Some((Stage::Node, None)),
                    };
                    let span = |id: Option<SpanId>| Some(&*grant.duties.get(&id?)?.span);
                    (held, waiting.map(|(stage, id)| (stage, Some(node), span(id))))
                });
                let unowned =
                    self.unowned.spans.iter().map(|(span, start, _)| (start, Some((Stage::Node, None, Some(&**span)))));
                if let Some((held, waiting)) =
                    owned.chain(unowned).min_by_key(|(held, waiting)| (held.position, waiting.is_none()))
                {
                    report.checkpoint.advance(held);
                    report.blocked_by = waiting.map(|(stage, node, span)| blocked_by(stage, node, span));
                }
            }
            Phase::Revoking { .. } => {}
            Phase::Stopped => report.stopped = true,
        }
        report
    }
}

fn blocked_by(stage: Stage, node: Option<NodeId>, span: Option<&Span>) -> BlockedBy {
    let tables = span.iter().flat_map(|span| &span.tables).take(TABLES_SHOWN).map(|(_, name)| name.clone());
    BlockedBy { stage, node, span: span.map(|span| span.id), tables: tables.collect() }
}
