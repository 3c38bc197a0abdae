//! When traffic counts as unbalanced, and which moves even it out.
//!
//! Every step takes less than the gap between two nodes across it, in every sample. So the sum of the squared loads
//! falls with each, planning ends, and no step can be undone by another.

use std::collections::{BTreeMap, BTreeSet};

use super::traffic::{Flow, Loads, Rates};
use crate::change::SpanId;
use crate::config::Scheduling;
use crate::protocol::NodeId;

/// The most of a gap that a step may take. The rest is the margin by which noise would have to turn it round.
const FIT: f64 = 0.8;
/// Moves that together shift less than this part of the average are not worth making.
const WORTHWHILE: f64 = 0.02;
/// The most spans that one changefeed moves in a round.
pub(super) const MAX_MOVES: usize = 32;
const MAX_PARTS: usize = 8;
/// The fewest parts are taken that gain this much of what any number would.
const NEARLY: f64 = 0.9;

/// The nodes that were outside the band in every sample.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Outliers {
    pub low: BTreeSet<NodeId>,
    pub high: BTreeSet<NodeId>,
}

impl Outliers {
    pub fn find(loads: &Loads, settings: &Scheduling) -> Self {
        let floor = settings.min_balance_traffic.max(1) as f64;
        if !loads.0.values().any(|load| load.least() >= floor) {
            return Self::default();
        }
        let average = loads.average();
        let nodes = |outside: &dyn Fn(f64, f64) -> bool| {
            loads.0.iter().filter(|(_, load)| load.always(average, outside)).map(|(node, _)| *node).collect()
        };
        // Shares are compared, because 100 × 1.1 is more than 110 in floating point.
        Self {
            low: nodes(&|load, average| load / average <= settings.min_traffic_percentage),
            high: nodes(&|load, average| load / average >= settings.max_traffic_percentage),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.low.is_empty() && self.high.is_empty()
    }
}

/// For how many windows in a row some one node has been on the same side of the band.
#[derive(Debug, Default)]
pub(super) struct Streak {
    pub score: u32,
    tracked: Outliers,
}

impl Streak {
    pub fn observe(&mut self, outliers: Outliers) {
        let lasting = Outliers { low: &self.tracked.low & &outliers.low, high: &self.tracked.high & &outliers.high };
        *self = match lasting.is_empty() {
            false => Self { score: self.score.saturating_add(1), tracked: lasting },
            true => Self { score: u32::from(!outliers.is_empty()), tracked: outliers },
        };
    }
}

pub(super) fn fits(rates: Rates, from: Rates, to: Rates) -> bool {
    rates.mean() > 0.0 && rates.always(from - to, |rate, gap| rate <= gap * FIT)
}

/// Whether it evens the loads out to share a span's traffic among these nodes.
pub(super) fn improves(loads: &Loads, from: NodeId, to: &[NodeId], rates: Rates) -> bool {
    let share = rates / to.len();
    let total = |node: &NodeId| to.iter().filter(|other| *other == node).fold(Rates::default(), |sum, _| sum + share);
    let mut others = to.iter().filter(|node| **node != from).peekable();
    others.peek().is_some() && others.all(|node| fits(total(node), loads.of(from), loads.of(*node)))
}

/// One changefeed's turn at the shared loads.
pub(super) struct Balancer<'a> {
    pub settings: &'a Scheduling,
    /// The nodes that pass the gate.
    pub fit: &'a BTreeSet<NodeId>,
}

impl Balancer<'_> {
    /// The new node of each span that should move. The loads are changed to match.
    pub fn moves(&self, loads: &mut Loads, flows: &[&Flow]) -> BTreeMap<SpanId, NodeId> {
        let (mut planned, mut moves) = (loads.clone(), BTreeMap::new());
        while moves.len() < MAX_MOVES {
            let step = self.gaps(&planned, 1.0).into_iter().find_map(|(from, to)| {
                let (high, low) = (planned.of(from), planned.of(to));
                let miss = |flow: &Flow| (flow.rates.mean() - (high - low).mean() / 2.0).abs();
                let here = flows.iter().filter(|flow| *moves.get(&flow.span.id).unwrap_or(&flow.node) == from);
                let flow =
                    here.filter(|flow| fits(flow.rates, high, low)).min_by(|a, b| miss(a).total_cmp(&miss(b)))?;
                Some((flow, from, to))
            });
            let Some((flow, from, to)) = step else { break };
            planned.shift(from, &[to], flow.rates);
            match to == flow.node {
                true => moves.remove(&flow.span.id),
                false => moves.insert(flow.span.id, to),
            };
        }
        let shifted: f64 = flows.iter().filter(|flow| moves.contains_key(&flow.span.id)).map(|f| f.rates.mean()).sum();
        if moves.len() < MAX_MOVES && shifted < loads.average().mean() * WORTHWHILE {
            return BTreeMap::new();
        }
        *loads = planned;
        moves
    }

    /// A span that is too large for any gap, and a node for each part of it. Each flow comes with the most parts
    /// that it may be cut into.
    pub fn split<'f>(&self, loads: &Loads, flows: &[(&'f Flow, usize)]) -> Option<(&'f Flow, Vec<NodeId>)> {
        // A split costs more than a move, so it takes twice the gap.
        self.gaps(loads, 2.0).into_iter().find_map(|(from, to)| {
            let too_large = |flow: &Flow| flow.rates.mean() > (loads.of(from) - loads.of(to)).mean() * FIT;
            let here = flows.iter().filter(|(flow, _)| flow.node == from && too_large(flow));
            let (flow, most) = here.min_by(|(a, _), (b, _)| a.rates.mean().total_cmp(&b.rates.mean()))?;
            let cuts: Vec<_> = (2..=MAX_PARTS.min(*most)).filter_map(|parts| self.cut(loads, flow, parts)).collect();
            let best = cuts.iter().map(|(gain, _)| *gain).fold(0.0, f64::max);
            cuts.into_iter().find(|(gain, _)| *gain >= best * NEARLY).map(|(_, nodes)| (*flow, nodes))
        })
    }

    /// Gives each part to the emptiest fit node, and says by how much the sum of the squared loads falls.
    fn cut(&self, loads: &Loads, flow: &Flow, parts: usize) -> Option<(f64, Vec<NodeId>)> {
        let (mut after, mut nodes) = (loads.clone(), Vec::new());
        after.take(flow.node, flow.rates);
        for _ in 0..parts {
            let node = after.ranked().into_iter().find(|node| self.fit.contains(node))?;
            after.give(&[node], flow.rates / parts);
            nodes.push(node);
        }
        let squares = |loads: &Loads| loads.0.values().map(|load| load.mean().powi(2)).sum::<f64>();
        improves(loads, flow.node, &nodes, flow.rates).then(|| (squares(loads) - squares(&after), nodes))
    }

    /// The origins and destinations worth a step, the busiest and emptiest first. The aim is the inner half of the
    /// band, so that noise does not take a node straight out of it again.
    fn gaps(&self, loads: &Loads, margins: f64) -> Vec<(NodeId, NodeId)> {
        let below = (1.0 - self.settings.min_traffic_percentage) / 2.0;
        let above = (self.settings.max_traffic_percentage - 1.0) / 2.0;
        let (average, ranked) = (loads.average().mean(), loads.ranked());
        let is_wide = |(from, to): &(NodeId, NodeId)| {
            let (high, low) = (loads.of(*from).mean() / average, loads.of(*to).mean() / average);
            (high >= 1.0 + above || low <= 1.0 - below) && high - low >= below.min(above) * margins
        };
        let destinations = || ranked.iter().filter(|node| self.fit.contains(node));
        ranked.iter().rev().flat_map(|from| destinations().map(|to| (*from, *to))).filter(is_wide).collect()
    }
}
