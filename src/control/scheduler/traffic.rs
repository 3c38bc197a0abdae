//! Sink output over the last three samples, for each span and summed for each node across all changefeeds.

use std::array;
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::ops::{Add, Div, Sub};
use std::sync::Arc;

use crate::change::{Span, SpanId};
use crate::protocol::{NodeId, Plan, RunId, SpanTraffic};
use crate::units::bytes;

pub(super) const WINDOW: usize = 3;

/// Bytes per second in each sample of the window, oldest first. Prints as its mean.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Rates(pub [f64; WINDOW]);

impl Rates {
    pub fn mean(self) -> f64 {
        self.0.iter().sum::<f64>() / WINDOW as f64
    }

    pub fn least(self) -> f64 {
        self.0.into_iter().fold(f64::INFINITY, f64::min)
    }

    pub fn most(self) -> f64 {
        self.0.into_iter().fold(0.0, f64::max)
    }

    /// Whether it holds between the two in every sample.
    pub fn always(self, other: Self, holds: impl Fn(f64, f64) -> bool) -> bool {
        self.0.into_iter().zip(other.0).all(|(own, other)| holds(own, other))
    }
}

impl Add for Rates {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(array::from_fn(|sample| self.0[sample] + other.0[sample]))
    }
}

impl Sub for Rates {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(array::from_fn(|sample| self.0[sample] - other.0[sample]))
    }
}

impl Div<usize> for Rates {
    type Output = Self;

    fn div(self, parts: usize) -> Self {
        Self(self.0.map(|rate| rate / parts.max(1) as f64))
    }
}

impl fmt::Display for Rates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/s", bytes(self.mean()))
    }
}

/// Each node's traffic, as it is or as it would be.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Loads(pub BTreeMap<NodeId, Rates>);

impl Loads {
    pub fn of(&self, node: NodeId) -> Rates {
        self.0.get(&node).copied().unwrap_or_default()
    }

    pub fn average(&self) -> Rates {
        self.0.values().fold(Rates::default(), |sum, rates| sum + *rates) / self.0.len()
    }

    /// Gives equal shares to these nodes. Like `take`, it leaves out those that are not counted here.
    pub fn give(&mut self, nodes: &[NodeId], rates: Rates) {
        for node in nodes {
            self.0.entry(*node).and_modify(|load| *load = *load + rates / nodes.len());
        }
    }

    pub fn take(&mut self, node: NodeId, rates: Rates) {
        self.0.entry(node).and_modify(|load| *load = *load - rates);
    }

    pub fn shift(&mut self, from: NodeId, to: &[NodeId], rates: Rates) {
        self.take(from, rates);
        self.give(to, rates);
    }

    /// The emptiest first.
    pub fn ranked(&self) -> Vec<NodeId> {
        let mut nodes: Vec<_> = self.0.keys().copied().collect();
        nodes.sort_by(|a, b| self.of(*a).mean().total_cmp(&self.of(*b).mean()));
        nodes
    }
}

/// A span's traffic, and where it was last.
#[derive(Clone, Debug)]
pub(super) struct Flow {
    pub span: Arc<Span>,
    pub node: NodeId,
    pub rates: Rates,
    pub keyed: bool,
    /// Whether the newest sample has it. If not, it may exist no more.
    pub current: bool,
}

pub(super) struct Feed {
    pub plan: Arc<Plan>,
    pub flows: BTreeMap<SpanId, Flow>,
}

type Sample = BTreeMap<NodeId, Vec<SpanTraffic>>;

#[derive(Default)]
pub(super) struct Traffic {
    /// The samples that some node has yet to report. One that stays so is never used: the node would look idle.
    open: BTreeMap<u64, Sample>,
    window: VecDeque<(u64, Sample)>,
    /// The highest sample that any node has reported.
    newest: u64,
    /// The first sample that began after the last move.
    undisturbed: u64,
    pub feeds: BTreeMap<RunId, Feed>,
    totals: BTreeMap<NodeId, Rates>,
}

impl Traffic {
    /// Says whether this completes a sample, which takes a report from each of `nodes`.
    pub fn record(&mut self, node: NodeId, number: u64, spans: Vec<SpanTraffic>, nodes: &[NodeId]) -> bool {
        if self.window.back().is_some_and(|(last, _)| number <= *last) {
            return false;
        }
        self.newest = self.newest.max(number);
        self.open.retain(|open, _| self.newest - open <= WINDOW as u64);
        let sample = self.open.entry(number).or_default();
        sample.insert(node, spans);
        if nodes.is_empty() || !nodes.iter().all(|node| sample.contains_key(node)) {
            return false;
        }
        self.window.push_back((number, std::mem::take(sample)));
        self.open.retain(|open, _| *open > number);
        if self.window.len() > WINDOW {
            self.window.pop_front();
        }
        self.sum_up();
        true
    }

    fn sum_up(&mut self) {
        self.feeds.clear();
        self.totals.clear();
        for (slot, (_, sample)) in (WINDOW - self.window.len()..).zip(&self.window) {
            for (&node, report) in sample.iter().flat_map(|(node, spans)| spans.iter().map(move |span| (node, span))) {
                let SpanTraffic { plan, span, rate, keyed } = report;
                let feed = || Feed { plan: plan.clone(), flows: BTreeMap::new() };
                let flow = || Flow { span: span.clone(), node, rates: Rates::default(), keyed: true, current: false };
                let flows = &mut self.feeds.entry(plan.run.clone()).or_insert_with(feed).flows;
                let flow = flows.entry(span.id).or_insert_with(flow);
                flow.rates.0[slot] += *rate as f64;
                (flow.node, flow.keyed, flow.current) = (node, flow.keyed && *keyed, slot == WINDOW - 1);
            }
        }
        for flow in self.feeds.values().flat_map(|feed| feed.flows.values()) {
            let total = self.totals.entry(flow.node).or_default();
            *total = *total + flow.rates;
        }
    }

    /// Spans have changed places during the sample that is being taken.
    pub fn disturb(&mut self) {
        self.undisturbed = self.newest.saturating_add(2);
    }

    /// Whether the window is full, and all of it was taken after the last move.
    pub fn is_settled(&self) -> bool {
        self.window.len() == WINDOW && self.window.front().is_some_and(|(first, _)| *first >= self.undisturbed)
    }

    pub fn flow(&self, run: &RunId, span: SpanId) -> Option<&Flow> {
        self.feeds.get(run)?.flows.get(&span)
    }

    /// A span's traffic; none if it is not known.
    pub fn rates(&self, run: &RunId, span: SpanId) -> Rates {
        self.flow(run, span).map(|flow| flow.rates).unwrap_or_default()
    }

    /// Counts a span's traffic as this node's, ahead of the samples.
    pub fn rehome(&mut self, run: &RunId, span: SpanId, node: NodeId) {
        let Some(flow) = self.feeds.get_mut(run).and_then(|feed| feed.flows.get_mut(&span)) else { return };
        self.totals.entry(flow.node).and_modify(|total| *total = *total - flow.rates);
        let total = self.totals.entry(node).or_default();
        (*total, flow.node) = (*total + flow.rates, node);
    }

    pub fn loads(&self, nodes: impl Iterator<Item = NodeId>) -> Loads {
        Loads(nodes.map(|node| (node, self.totals.get(&node).copied().unwrap_or_default())).collect())
    }
}
