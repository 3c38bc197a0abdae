//! What a Maintainer has told each node to do, and what each has answered.
//!
//! A heartbeat speaks only for the assignment under which it was computed. So a span that was activated since then
//! holds the checkpoint at its own start, however far that node has come with its other spans.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use crate::change::{Epoch, Span, SpanId, Watermark};
use crate::error::{Class, Error};
use crate::protocol::{Assignment, Duty, Flow, Heartbeat, Mode, NodeId, Plan, Transit};
use crate::sink::Takeover;

#[derive(Default)]
pub(super) struct Grant {
    pub duties: BTreeMap<SpanId, Duty>,
    pub version: Epoch,
    sink: Epoch,
    /// The duties have changed since they were last sent.
    dirty: bool,
    /// The one with the highest version, and the highest checkpoint under that.
    pub heartbeat: Option<Heartbeat>,
    /// The lowest start of the spans that the heartbeat does not speak for, and whether it speaks for any.
    unconfirmed: Option<Watermark>,
    confirmed: bool,
    pub silent_ticks: u32,
    /// For how many ticks it has not confirmed its assignment.
    pub behind_ticks: u32,
    /// Its sink is closed, whatever the others do, until it is rebuilt.
    pub closed: bool,
    /// Some of its duties name rivals.
    fencing: bool,
}

impl Grant {
    /// How far the span has been delivered, as far as is known.
    pub fn progress(&self, duty: &Duty) -> Watermark {
        let mut progress = duty.start.clone();
        let heartbeat = self.heartbeat.as_ref().filter(|heartbeat| duty.counts_in(heartbeat.version));
        heartbeat
            .and_then(|heartbeat| heartbeat.checkpoint.as_ref())
            .inspect(|checkpoint| progress.advance(checkpoint));
        progress
    }

    /// What the node holds the changefeed's checkpoint to, and whether that waits for it to take up a span.
    pub fn hold(&self) -> Option<(&Watermark, bool)> {
        let reported =
            self.heartbeat.as_ref().and_then(|heartbeat| heartbeat.checkpoint.as_ref()).filter(|_| self.confirmed);
        let holds =
            self.unconfirmed.iter().map(|start| (start, true)).chain(reported.map(|checkpoint| (checkpoint, false)));
        holds.min_by_key(|(held, _)| held.position)
    }

    /// The heartbeat, if it was computed under an assignment that was made after `epoch`.
    pub fn heartbeat_after(&self, epoch: Epoch) -> Option<&Heartbeat> {
        self.heartbeat.as_ref().filter(|heartbeat| heartbeat.version > epoch)
    }

    /// Why it cannot read the source, and whether that is only because it asks for what the changefeed has passed. The
    /// source may have released that, before the node heard of it.
    pub fn source_fault(&self, checkpoint: &Watermark) -> Option<(&Error, bool)> {
        let (after, error) = self.heartbeat.as_ref()?.source_fault.as_ref()?;
        Some((error, error.class() == Class::Halt && *after < checkpoint.position))
    }

    pub fn is_behind(&self) -> bool {
        self.heartbeat.as_ref().is_none_or(|heartbeat| heartbeat.version < self.version)
    }

    /// Whether a sink that has shown no trouble has yet to open the span.
    pub fn is_opening(&self, span: SpanId) -> bool {
        let Some(duty) = self.duties.get(&span) else { return false };
        self.heartbeat.as_ref().filter(|heartbeat| duty.counts_in(heartbeat.version)).is_none_or(|heartbeat| {
            heartbeat.transit_of(span) == Some(&Transit::Opening)
                && heartbeat.sink_fault.is_none()
                && heartbeat.retrying.is_none()
        })
    }

    pub fn will_fence(&self, node: NodeId) -> bool {
        let mut writing = self.duties.values().filter(|duty| duty.mode != Mode::Standby);
        self.fencing && writing.any(|duty| duty.takeover.rivals().contains(&node))
    }

    fn recount(&mut self) {
        let version = self
            .heartbeat
            .as_ref()
            .filter(|heartbeat| heartbeat.checkpoint.is_some())
            .map(|heartbeat| heartbeat.version);
        let is_confirmed = |duty: &&Duty| version.is_some_and(|version| duty.counts_in(version));
        let writing = || self.duties.values().filter(|duty| duty.mode != Mode::Standby);
        self.fencing = writing().any(|duty| !duty.takeover.rivals().is_empty());
        self.confirmed = writing().any(|duty| is_confirmed(&duty));
        self.unconfirmed = writing()
            .filter(|duty| !is_confirmed(duty))
            .map(|duty| &duty.start)
            .min_by_key(|start| start.position)
            .cloned();
    }

    /// A span that is open has had its rivals fenced, and a later sink must not fence them again.
    fn forget_rivals(&mut self) {
        let Some(heartbeat) = self.heartbeat.as_ref().filter(|it| self.fencing && it.version == self.version) else {
            return;
        };
        let opening: BTreeSet<_> = heartbeat
            .transit
            .iter()
            .filter(|(_, transit)| *transit == Transit::Opening)
            .map(|(span, _)| *span)
            .collect();
        let open =
            self.duties.values_mut().filter(|duty| duty.mode == Mode::Active && !opening.contains(&duty.span.id));
        open.for_each(|duty| duty.takeover = Takeover::from([]));
        self.fencing = !opening.is_empty();
    }

    /// The starts are brought up to date, in case the node has lost all that it had.
    pub fn assignment(&self, plan: &Arc<Plan>, checkpoint: &Watermark, flow: Flow) -> Assignment {
        let renew = |duty: &Duty| {
            let mut start = self.progress(duty);
            start.advance(checkpoint);
            Duty { start, ..duty.clone() }
        };
        Assignment {
            plan: plan.clone(),
            version: self.version,
            sink: self.sink,
            flow: if self.closed { flow.max(Flow::Closed) } else { flow },
            duties: self.duties.values().map(renew).collect(),
        }
    }
}

impl Heartbeat {
    pub(super) fn transit_of(&self, span: SpanId) -> Option<&Transit> {
        self.transit.iter().find(|(id, _)| *id == span).map(|(_, transit)| transit)
    }
}

pub(super) struct Roster {
    pub grants: BTreeMap<NodeId, Grant>,
    /// The changefeed's. Every span has been delivered up to here.
    pub checkpoint: Watermark,
    pub delivered: u64,
    pub flow: Flow,
    /// The last one used, and the end of those that were reserved.
    epoch: Epoch,
    end: u64,
    last_span: u64,
}

impl Roster {
    pub fn new(epochs: &Range<u64>, checkpoint: Watermark, spans: usize) -> Self {
        Self {
            grants: BTreeMap::new(),
            checkpoint,
            delivered: 0,
            flow: Flow::Writing,
            epoch: Epoch(epochs.start),
            end: epochs.end,
            last_span: spans as u64,
        }
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn next_epoch(&mut self) -> Epoch {
        // The supervisor then starts a Maintainer with a new range, which adopts the spans.
        assert!(self.epoch.0 + 1 < self.end, "the reserved epochs are used up");
        self.epoch.0 += 1;
        self.epoch
    }

    pub fn next_span(&mut self) -> SpanId {
        self.last_span += 1;
        SpanId(self.last_span)
    }

    /// The spans that are being written, with their nodes.
    pub fn owned(&self) -> impl Iterator<Item = (NodeId, &Duty)> {
        let duties = self.grants.iter().flat_map(|(node, grant)| grant.duties.values().map(|duty| (*node, duty)));
        duties.filter(|(_, duty)| duty.mode != Mode::Standby)
    }

    pub fn owner(&self, span: SpanId) -> Option<(NodeId, &Duty)> {
        let mut duties = self.grants.iter().filter_map(|(node, grant)| Some((*node, grant.duties.get(&span)?)));
        duties.find(|(_, duty)| duty.mode != Mode::Standby)
    }

    pub fn progress(&self, node: NodeId, span: SpanId) -> Watermark {
        let mut progress = self.checkpoint.clone();
        self.grants
            .get(&node)
            .and_then(|grant| Some(grant.progress(grant.duties.get(&span)?)))
            .inspect(|own| progress.advance(own));
        progress
    }

    /// The node's duties, to be changed. The next [`flush`](Self::flush) tells it.
    pub fn edit(&mut self, node: NodeId) -> &mut BTreeMap<SpanId, Duty> {
        let sink = if self.grants.contains_key(&node) { self.epoch } else { self.next_epoch() };
        let grant = self.grants.entry(node).or_insert_with(|| Grant { sink, ..Grant::default() });
        grant.dirty = true;
        &mut grant.duties
    }

    /// Has the node keep a span from `start`, whatever it had of it before.
    pub fn give(&mut self, node: NodeId, span: Arc<Span>, mode: Mode, start: Watermark) -> &mut Duty {
        let (epoch, id, takeover) = (self.next_epoch(), span.id, Takeover::from([]));
        let duty = Duty { span, mode, tenure: epoch, epoch, start, delivered: Vec::new(), takeover, lender: None };
        self.edit(node).entry(id).insert_entry(duty).into_mut()
    }

    /// Has the node write a span that it keeps, from `start` and under a new epoch.
    pub fn activate(&mut self, node: NodeId, span: SpanId, start: &Watermark, takeover: Takeover) -> Option<&mut Duty> {
        let (epoch, checkpoint) = (self.next_epoch(), self.checkpoint.clone());
        let duty = self.edit(node).get_mut(&span)?;
        (duty.mode, duty.epoch, duty.takeover, duty.lender) = (Mode::Active, epoch, takeover, None);
        duty.start.advance(start);
        duty.start.advance(&checkpoint);
        Some(duty)
    }

    pub fn set_mode(&mut self, node: NodeId, span: SpanId, mode: Mode) {
        self.edit(node).entry(span).and_modify(|duty| duty.mode = mode);
    }

    /// Takes over a duty that an earlier Maintainer gave. One that was stopping goes on: nobody has replaced it.
    pub fn adopt(&mut self, node: NodeId, from: &Assignment, mut duty: Duty) {
        let (sink, closed) = (from.sink, from.flow != Flow::Writing);
        self.last_span = self.last_span.max(duty.span.id.0);
        duty.mode = Mode::Active;
        duty.start.advance(&self.checkpoint);
        let grant = self.grants.entry(node).or_insert_with(|| Grant { sink, closed, dirty: true, ..Grant::default() });
        grant.duties.insert(duty.span.id, duty);
    }

    /// Changes what all sinks are to do.
    pub fn set_flow(&mut self, flow: Flow) {
        if std::mem::replace(&mut self.flow, flow) == flow {
            return;
        }
        self.grants.values_mut().for_each(|grant| grant.dirty = true);
        if flow == Flow::Writing {
            self.grants.keys().copied().collect::<Vec<_>>().into_iter().for_each(|node| self.rebuild(node));
        }
    }

    /// Has the node give its sink up. False if it has none.
    pub fn close(&mut self, node: NodeId) -> bool {
        let grant = self.grants.get_mut(&node).filter(|grant| !grant.closed);
        grant.map(|grant| (grant.closed, grant.dirty) = (true, true)).is_some()
    }

    /// Has the node build a new sink, and open its spans on that under new epochs.
    pub fn rebuild(&mut self, node: NodeId) {
        let epoch = self.next_epoch();
        let Some(grant) = self.grants.get_mut(&node) else { return };
        let mut duties = std::mem::take(&mut grant.duties);
        for duty in duties.values_mut().filter(|duty| duty.mode == Mode::Active) {
            (duty.start, duty.epoch) = (grant.progress(duty), epoch);
            // What its last writer vouched for was the target before the epoch that now ends.
            duty.takeover = Takeover::from(duty.takeover.rivals().iter().copied());
        }
        (grant.duties, grant.sink, grant.dirty, grant.closed) = (duties, epoch, true, false);
    }

    /// The assignments that have changed. A node that is left with nothing is told so, and forgotten.
    pub fn flush(&mut self, plan: &Arc<Plan>) -> Vec<(NodeId, Assignment)> {
        let dirty: Vec<_> = self.grants.iter().filter(|(_, grant)| grant.dirty).map(|(node, _)| *node).collect();
        let mut assignments = Vec::new();
        for node in dirty {
            let version = self.next_epoch();
            let Some(grant) = self.grants.get_mut(&node) else { continue };
            (grant.version, grant.dirty, grant.behind_ticks) = (version, false, 0);
            grant.recount();
            assignments.push((node, grant.assignment(plan, &self.checkpoint, self.flow)));
            if grant.duties.is_empty() {
                self.grants.remove(&node);
            }
        }
        assignments
    }

    /// Unless the heartbeat is out of date, says whether the node has delivered anything since its last.
    pub fn hear(&mut self, node: NodeId, mut heartbeat: Heartbeat) -> Option<bool> {
        let Some(grant) = self.grants.get_mut(&node) else {
            // It was given up for lost, or has missed the end of its assignment.
            self.edit(node);
            return None;
        };
        let last = grant.heartbeat.as_ref();
        // One from before the present sink may be from a node that has been cut off since.
        if heartbeat.version < grant.sink || last.is_some_and(|last| heartbeat.version < last.version) {
            return None;
        }
        let same_version = last.filter(|last| last.version == heartbeat.version);
        if let Some((checkpoint, known)) =
            heartbeat.checkpoint.as_mut().zip(same_version.and_then(|last| last.checkpoint.as_ref()))
        {
            checkpoint.advance(known);
        }
        let gained = heartbeat.delivered.saturating_sub(last.map_or(0, |last| last.delivered));
        heartbeat.delivered = heartbeat.delivered.max(last.map_or(0, |last| last.delivered));
        let recount = same_version.is_none();
        self.delivered += gained;
        (grant.heartbeat, grant.silent_ticks) = (Some(heartbeat), 0);
        if recount {
            grant.recount();
        }
        grant.forget_rivals();
        Some(gained > 0)
    }
}
