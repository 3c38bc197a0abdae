//! The choice of a node for each of some spans, among those that the gate has judged.

use std::collections::BTreeMap;

use super::gate::{Flaw, Nodes, Verdict, Verdicts};
use super::outbox::Refusal;
use super::traffic::{Loads, Rates};
use crate::actor::Time;
use crate::protocol::NodeId;

/// A span with less than this part of the average node's traffic is placed by count.
const NEGLIGIBLE: f64 = 0.01;

/// One round of choices. Each counts as load in those that follow.
pub(super) struct Placement {
    pub verdicts: Verdicts,
    pub loads: Loads,
    spans: BTreeMap<NodeId, usize>,
}

impl Placement {
    pub fn new(nodes: &Nodes, verdicts: Verdicts, loads: Loads, now: Time) -> Self {
        let spans = verdicts.keys().map(|node| (*node, nodes.spans(*node, now))).collect();
        Self { verdicts, loads, spans }
    }

    /// Why no move that can wait should start, if no node passes.
    pub fn refusal(&self) -> Option<Refusal> {
        if self.verdicts.values().any(Verdict::passes) {
            return None;
        }
        let each: Vec<_> =
            self.verdicts.iter().map(|(node, verdict)| format!("{node} is {}", verdict.reason)).collect();
        let reason = match each.is_empty() {
            true => "there is no other node".to_owned(),
            false => format!("no node is fit: {}", each.join("; ")),
        };
        let flaws = self.verdicts.values().filter_map(|verdict| verdict.flaws.first().copied()).collect();
        Some(Refusal { node: None, flaws, reason })
    }

    /// Among the least bad nodes, and of those the ones that are least often in `siblings`: the one with the least
    /// traffic, or for a span without traffic the one with the fewest spans.
    pub fn choose(&mut self, rates: Rates, siblings: &[NodeId]) -> Option<NodeId> {
        let by_traffic = rates.mean() > self.loads.average().mean() * NEGLIGIBLE;
        let rank = |node: NodeId, flaws| -> (&[Flaw], _, _, _, _) {
            let (traffic, spans) = (self.loads.of(node).mean().round() as u64, self.spans.get(&node).copied());
            let siblings = siblings.iter().filter(|sibling| **sibling == node).count();
            (flaws, siblings, by_traffic.then_some(traffic), spans, traffic)
        };
        let (&node, _) = self.verdicts.iter().min_by_key(|(node, verdict)| rank(**node, &verdict.flaws))?;
        *self.spans.entry(node).or_default() += 1;
        self.loads.give(&[node], rates);
        Some(node)
    }

    /// A node for each of the equal parts of this traffic, different ones where possible.
    pub fn spread(&mut self, rates: Rates, parts: usize) -> Vec<NodeId> {
        let mut nodes = Vec::new();
        for _ in 0..parts {
            nodes.extend(self.choose(rates / parts, &nodes));
        }
        nodes
    }

    /// Why a node was chosen.
    pub fn explain(&self, node: NodeId) -> String {
        let (spans, traffic) = (self.spans.get(&node).copied().unwrap_or_default(), self.loads.of(node));
        let outcome = format!("it will have {spans} span{} and {traffic}", if spans == 1 { "" } else { "s" });
        match self.verdicts.get(&node).filter(|verdict| !verdict.passes()) {
            Some(verdict) => {
                format!("{node} is {}, but no node is better and this cannot wait; {outcome}", verdict.reason)
            }
            None => format!("{node} is among the least loaded of the fit nodes; {outcome}"),
        }
    }

    /// The unfit nodes that were not chosen. That a draining one gets nothing is no news.
    pub fn passed_over(&self, chosen: &[NodeId]) -> impl Iterator<Item = Refusal> {
        let unfit = self.verdicts.iter().filter(|(_, verdict)| !verdict.passes() && verdict.flaws != [Flaw::Draining]);
        unfit.filter(|(node, _)| !chosen.contains(node)).map(|(node, verdict)| Refusal {
            node: Some(*node),
            flaws: verdict.flaws.clone(),
            reason: format!("{node} is passed over: it is {}", verdict.reason),
        })
    }
}
