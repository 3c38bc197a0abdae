//! The Scheduler.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Board;
use crate::actor::{Cx, Role};
use crate::protocol::{NodeId, NodeStatus, ToMaintainer, ToMove, ToScheduler};

pub(crate) type Gate = Arc<dyn Fn(&NodeStatus) -> Option<String> + Send + Sync>;

pub(crate) struct Scheduler {
    board: Arc<Board>,
    nodes: BTreeMap<NodeId, (bool, usize)>,
}

impl Scheduler {
    pub fn new(board: Arc<Board>, _: Option<Gate>) -> Self {
        Self { board, nodes: BTreeMap::new() }
    }

    fn pick(&mut self, avoid: &[NodeId]) -> Option<NodeId> {
        let (id, node) = self.nodes.iter_mut().min_by_key(|(id, node)| (avoid.contains(id), **node))?;
        node.1 += 1;
        Some(*id)
    }
}

impl Role for Scheduler {
    type Mail = ToScheduler;

    fn handle(&mut self, mail: ToScheduler, cx: &mut Cx<'_, Self>) {
        match mail {
            ToScheduler::Members { members, .. } => {
                self.nodes = members
                    .iter()
                    .map(|m| (m.node, (m.draining, self.nodes.get(&m.node).map_or(0, |n| n.1))))
                    .collect();
                self.board.nodes.retain(|id, _| self.nodes.contains_key(id));
            }
            ToScheduler::Load(status) => {
                let Some(node) = self.nodes.get_mut(&status.id) else { return };
                node.1 = status.spans;
                status
                    .runs
                    .iter()
                    .filter(|_| node.0)
                    .for_each(|run| cx.send(&run.maintainer(), ToMaintainer::Evacuate(status.id)));
                self.board.nodes.insert(status.id, status);
            }
            ToScheduler::Place { run, request, spans, failed } => {
                let nodes = spans.iter().filter_map(|_| self.pick(failed.as_slice())).collect();
                cx.send(&run.maintainer(), ToMaintainer::Placement { request, nodes });
            }
            ToScheduler::Route { id, attempt, from, parts, mut exclude, .. } => {
                exclude.extend(from.iter().map(|(_, node)| *node).filter(|_| from.len() == parts));
                cx.send(
                    &id.actor(),
                    ToMove::Route { attempt, nodes: Ok((0..parts).filter_map(|_| self.pick(&exclude)).collect()) },
                );
            }
            _ => {}
        }
    }
}
