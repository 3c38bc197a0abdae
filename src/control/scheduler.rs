//! The Scheduler: one view of every node's load across all changefeeds. It proposes, and never acts.
//!
//! After a restart its view is empty, and the nodes' next reports fill it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;
use std::time::Duration;

use super::Board;
use crate::actor::{Cx, Role, Time};
use crate::protocol::{NodeId, NodeStatus, ToMaintainer, ToScheduler};

/// A node that has not reported for this long gets spans only if every node is as bad.
const SILENCE: Duration = Duration::from_secs(3);

pub(crate) struct Scheduler {
    view: BTreeMap<NodeId, NodeView>,
    board: Arc<Board>,
}

#[derive(Default)]
struct NodeView {
    /// As reported, plus those proposed since.
    spans: usize,
    store_full: bool,
    reported: Option<Time>,
}

impl Scheduler {
    pub fn new(nodes: &[NodeId], board: Arc<Board>) -> Self {
        Self { view: nodes.iter().map(|node| (*node, NodeView::default())).collect(), board }
    }

    fn report(&mut self, status: NodeStatus, now: Time) {
        let view = NodeView { spans: status.spans, store_full: !status.detached.is_empty(), reported: Some(now) };
        self.view.insert(status.id, view);
        self.board.nodes.insert(status.id, status);
    }
}

/// Why a node is a poor place for a span, from the least reason to the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Objection {
    None,
    StoreFull,
    Silent,
}

/// A node for each of `spans` new spans: among those with the least objection, the one that has the fewest.
fn plan(view: &BTreeMap<NodeId, NodeView>, spans: usize, now: Time) -> Vec<(NodeId, Objection)> {
    let objection = |node: &NodeView| match node.reported.unwrap_or_default() {
        reported if now > reported + SILENCE => Objection::Silent,
        _ if node.store_full => Objection::StoreFull,
        _ => Objection::None,
    };
    let mut nodes: BinaryHeap<_> = view.iter().map(|(id, node)| Reverse((objection(node), node.spans, *id))).collect();
    let mut next = || {
        let Reverse((objection, spans, id)) = &mut *nodes.peek_mut()?;
        *spans += 1;
        Some((*id, *objection))
    };
    (0..spans).map_while(|_| next()).collect()
}

impl Role for Scheduler {
    type Mail = ToScheduler;

    fn handle(&mut self, mail: ToScheduler, cx: &mut Cx<'_, Self>) {
        match mail {
            ToScheduler::Load(status) => self.report(status, cx.now()),
            ToScheduler::Place { run, request, spans } => {
                let choices = plan(&self.view, spans, cx.now());
                for (node, objection) in &choices {
                    tracing::debug!(changefeed = &*run.changefeed, %node, ?objection, "placing a span on the node with the fewest");
                    self.view.entry(*node).or_default().spans += 1;
                }
                let nodes = choices.into_iter().map(|(node, _)| node).collect();
                cx.send(&run.maintainer(), ToMaintainer::Placement { request, nodes });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(nodes: [(usize, bool, u64); 3], spans: usize) -> Vec<u32> {
        let node = |(spans, store_full, at)| NodeView { spans, store_full, reported: Some(Duration::from_secs(at)) };
        let view = (1..).map(NodeId).zip(nodes.map(node)).collect();
        plan(&view, spans, Duration::from_secs(10)).into_iter().map(|(node, _)| node.0).collect()
    }

    #[test]
    fn spans_even_out_the_count_over_all_changefeeds() {
        assert_eq!(placed([(2, false, 10), (0, false, 10), (1, false, 10)], 4), [2, 2, 3, 1]);
    }

    #[test]
    fn a_full_or_silent_node_is_the_last_resort() {
        assert_eq!(placed([(0, true, 10), (0, false, 1), (9, false, 10)], 2), [3, 3]);
        assert_eq!(placed([(0, false, 1), (5, true, 10), (0, false, 1)], 1), [2]);
    }
}
