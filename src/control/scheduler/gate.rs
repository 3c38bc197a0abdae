//! The members and their load, and the one gate that says which of them may be given a span.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::outbox::{Effect, Outbox};
use crate::actor::Time;
use crate::config::list;
use crate::control::ControlEventKind;
use crate::protocol::{Member, NodeId, NodeStatus};
use crate::units::{bytes, time};

/// Says why a node is overloaded, if it is.
pub(crate) type Gate = Arc<dyn Fn(&NodeStatus) -> Option<String> + Send + Sync>;

const SILENCE: Duration = Duration::from_secs(3);
/// An overload outlasts its last report by this, so that one calm moment lets no span in.
const OVERLOAD_HOLD: Duration = Duration::from_secs(2);
const MAX_UTILIZATION: f64 = 0.85;
const MAX_BEHIND: Duration = Duration::from_secs(60);
const MAX_INITIALIZING: usize = 8;
const MAX_SINK_LATENCY: Duration = Duration::from_secs(2);
const FIRST_COOLDOWN: Duration = Duration::from_secs(30);
const LONGEST_COOLDOWN: Duration = Duration::from_secs(480);
/// Failures this close together have one cause, and count once.
const ONE_FAILURE: Duration = Duration::from_secs(5);
/// A node that goes this long after a cooldown without failing starts afresh.
const PROBATION: Duration = Duration::from_secs(600);
/// Spans that were sent to a node show in its reports within this time, or never came.
const ARRIVAL: Duration = Duration::from_secs(3);

/// Why a node is no destination, from the least reason to the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Flaw {
    Overloaded,
    Cooling,
    SinkFailing,
    Draining,
    /// It has failed the very spans that are being placed.
    Tried,
    Silent,
}

/// All that speaks against a node. Of two, the one with the lesser `flaws` is the less bad.
#[derive(Clone, Debug, Default)]
pub(super) struct Verdict {
    /// The greatest first.
    pub flaws: Vec<Flaw>,
    /// To follow "n1 is".
    pub reason: String,
}

impl Verdict {
    pub fn passes(&self) -> bool {
        self.flaws.is_empty()
    }

    fn add(&mut self, flaw: Flaw, reason: &str) {
        self.reason += if self.passes() { "" } else { ", and " };
        self.reason += reason;
        self.flaws.push(flaw);
    }
}

pub(super) type Verdicts = BTreeMap<NodeId, Verdict>;

struct Node {
    status: NodeStatus,
    /// Its last report, or else when it became known.
    heard: Time,
    overload: Option<(Time, String)>,
    cooldown: Option<Cooldown>,
    /// How many spans it will have once those sent to it have come, and until when that is believed.
    expected: (usize, Time),
    announced: Vec<Flaw>,
}

struct Cooldown {
    since: Time,
    length: Duration,
    reason: String,
}

impl Node {
    fn new(id: NodeId, now: Time) -> Self {
        let status = NodeStatus::idle(id);
        Self { status, heard: now, overload: None, cooldown: None, expected: (0, now), announced: Vec::new() }
    }

    fn is_silent(&self, now: Time) -> bool {
        now > self.heard + SILENCE
    }

    fn spans(&self, now: Time) -> usize {
        let (expected, until) = self.expected;
        self.status.spans.max(if now < until { expected } else { 0 })
    }

    fn judge(&self, draining: bool, changefeed: Option<&str>, tried: bool, now: Time) -> Verdict {
        let mut verdict = Verdict::default();
        if self.is_silent(now) {
            verdict.add(Flaw::Silent, &format!("silent (no report for {} s)", (now - self.heard).as_secs()));
        }
        if tried {
            verdict.add(Flaw::Tried, "where this has just failed");
        }
        if draining {
            verdict.add(Flaw::Draining, "draining");
        }
        if let Some(changefeed) = changefeed.filter(|id| self.status.sink_errors.iter().any(|failing| failing == id)) {
            verdict.add(Flaw::SinkFailing, &format!("failing to write to the sink of {changefeed}"));
        }
        if let Some(Cooldown { since, length, reason }) = &self.cooldown
            && now < *since + *length
        {
            let left = (*since + *length - now).as_secs_f64().ceil();
            verdict.add(Flaw::Cooling, &format!("cooling down for {left} s more after a failed move ({reason})"));
        }
        if let Some((_, reason)) = self.overload.as_ref().filter(|(until, _)| now < *until) {
            verdict.add(Flaw::Overloaded, &format!("overloaded ({reason})"));
        }
        verdict
    }
}

pub(super) struct Nodes {
    gate: Gate,
    version: Option<u64>,
    /// Whether each is draining.
    members: BTreeMap<NodeId, bool>,
    /// The members, and nodes whose report has overtaken the news that they are.
    known: BTreeMap<NodeId, Node>,
}

impl Nodes {
    pub fn new(gate: Option<Gate>) -> Self {
        let gate = gate.unwrap_or_else(|| Arc::new(overload));
        Self { gate, version: None, members: BTreeMap::new(), known: BTreeMap::new() }
    }

    pub fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    pub fn set_members(&mut self, version: u64, members: &[Member], now: Time) {
        if self.version > Some(version) {
            return;
        }
        self.version = Some(version);
        self.members = members.iter().map(|member| (member.node, member.draining)).collect();
        self.known.retain(|id, node| self.members.contains_key(id) || !node.is_silent(now));
        for id in self.members.keys() {
            self.known.entry(*id).or_insert_with(|| Node::new(*id, now));
        }
    }

    pub fn report(&mut self, status: NodeStatus, now: Time) {
        let node = self.known.entry(status.id).or_insert_with(|| Node::new(status.id, now));
        if let Some(reason) = (self.gate)(&status) {
            node.overload = Some((now + OVERLOAD_HOLD, reason));
        }
        (node.status, node.heard) = (status, now);
    }

    pub fn cool_down(&mut self, id: NodeId, reason: String, now: Time) {
        let Some(node) = self.known.get_mut(&id) else { return };
        let length = match &node.cooldown {
            Some(last) if now < last.since + ONE_FAILURE => return,
            Some(last) if now < last.since + last.length + PROBATION => (last.length * 2).min(LONGEST_COOLDOWN),
            _ => FIRST_COOLDOWN,
        };
        node.cooldown = Some(Cooldown { since: now, length, reason });
    }

    /// Counts a span as the node's, ahead of its reports.
    pub fn expect(&mut self, id: NodeId, now: Time) {
        if let Some(node) = self.known.get_mut(&id) {
            node.expected = (node.spans(now) + 1, now + ARRIVAL);
        }
    }

    pub fn spans(&self, id: NodeId, now: Time) -> usize {
        self.known.get(&id).map_or(0, |node| node.spans(now))
    }

    /// The members that report, each with whether it is draining.
    pub fn reporting(&self, now: Time) -> impl Iterator<Item = (&NodeStatus, bool)> {
        self.each().filter(move |(node, _)| !node.is_silent(now)).map(|(node, draining)| (&node.status, draining))
    }

    /// Judges every member as a destination for spans of this changefeed.
    pub fn judge(&self, changefeed: &str, tried: &[NodeId], now: Time) -> Verdicts {
        let judge = |(node, draining): (&Node, bool)| {
            (node.status.id, node.judge(draining, Some(changefeed), tried.contains(&node.status.id), now))
        };
        self.each().map(judge).collect()
    }

    /// Shows the members as they are now, and announces those that have become fit or unfit.
    pub fn publish(&mut self, now: Time, out: &mut Outbox) {
        if self.version.is_none() {
            return;
        }
        for (&id, &draining) in &self.members {
            let Some(node) = self.known.get_mut(&id) else { continue };
            let Verdict { flaws, reason } = node.judge(draining, None, false, now);
            let objection = (!flaws.is_empty()).then(|| format!("{id} is {reason}"));
            let news = (flaws != node.announced).then(|| match &objection {
                Some(objection) => format!("{objection}, so it gets no new spans"),
                None => format!("{id} is fit for new spans again"),
            });
            node.announced = flaws;
            out.push(Effect::Show(NodeStatus { draining, objection, ..node.status.clone() }));
            if let Some(what) = news {
                out.push(Effect::Emit(ControlEventKind::Node { node: id, what }));
            }
        }
        out.push(Effect::Members(self.members.keys().copied().collect()));
    }

    fn each(&self) -> impl Iterator<Item = (&Node, bool)> {
        self.members.iter().filter_map(|(id, draining)| Some((self.known.get(id)?, *draining)))
    }
}

/// Every sign of overload in a report. Sink output is none: a node that is drowning delivers little.
pub(crate) fn overload(status: &NodeStatus) -> Option<String> {
    let mut signs = Vec::new();
    if status.utilization >= MAX_UTILIZATION {
        let (busy, input) = (status.utilization * 100.0, bytes(status.input_rate as f64));
        signs.push(format!("its thread is {busy:.0}% busy, taking in {input}/s"));
    }
    if status.memory_bytes >= status.memory_budget && status.write_backlog_bytes > 0 {
        let [budget, backlog] = [status.memory_budget, status.write_backlog_bytes].map(|count| bytes(count as f64));
        signs.push(format!("its memory budget of {budget} is used up, and {backlog} wait for the disk"));
    }
    if status.disk_failing {
        signs.push("writes to its disk fail".to_owned());
    }
    if !status.detached.is_empty() {
        signs.push(format!("its store has no room for {}", list(status.detached.iter())));
    }
    let lags = status.catch_ups.iter().filter_map(|catch_up| Some((catch_up.behind?, catch_up)));
    if let Some((behind, catch_up)) = lags.max_by_key(|(behind, _)| *behind).filter(|(lag, _)| *lag > MAX_BEHIND) {
        let rate = bytes(catch_up.rate as f64);
        signs.push(format!("{} is catching up from {} behind at {rate}/s", catch_up.changefeed, time(behind)));
    }
    if status.initializing >= MAX_INITIALIZING {
        signs.push(format!("{} subscriptions are initializing", status.initializing));
    }
    if status.sink_latency >= MAX_SINK_LATENCY {
        signs.push(format!("a sink takes {:.1} s to acknowledge", status.sink_latency.as_secs_f64()));
    }
    (!signs.is_empty()).then(|| signs.join("; "))
}
