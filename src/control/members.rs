//! The nodes of this process: adding, draining and removing them.

use std::any::Any;
use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::FutureExt;

use super::ControlEventKind;
use super::catalog::Record;
use super::coordinator::Hub;
use crate::config::list;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{self, Member, NodeId, TICK, ToScheduler};

pub(crate) const MAX_NODES: u32 = 256;
/// How long a removal waits for the next span to leave.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(60);
/// By this long after a start, a target has ended whatever the last process left open.
const DEPARTURE: Duration = Duration::from_secs(300);

/// Starts a node's actors. They run until the value that it gives is dropped.
pub(crate) type NodeFactory = Box<dyn Fn(NodeId) -> Result<Box<dyn Any + Send>> + Send + Sync>;

/// It outlives the Coordinator's restarts.
#[derive(Default)]
pub(super) struct Members {
    nodes: BTreeMap<NodeId, (Member, Box<dyn Any + Send>)>,
    last: u32,
    version: u64,
}

impl Members {
    /// A node's number is never used again.
    pub fn add(&mut self, factory: &NodeFactory) -> Result<NodeId> {
        if self.nodes.len() >= MAX_NODES as usize {
            return Err(Error::config(format!("the process has {MAX_NODES} nodes already"), "remove one first"));
        }
        let node = NodeId(self.last + 1);
        self.nodes.insert(node, (Member { node, draining: false }, factory(node)?));
        (self.last, self.version) = (node.0, self.version + 1);
        Ok(node)
    }

    pub fn ids(&self) -> Vec<NodeId> {
        self.nodes.keys().copied().collect()
    }

    pub fn get(&self, node: NodeId) -> Result<Member> {
        let unknown =
            || Error::config(format!("there is no node {node}"), format!("use one of {}", list(self.nodes.keys())));
        self.nodes.get(&node).map(|(member, _)| *member).ok_or_else(unknown)
    }

    /// Stops every node.
    pub fn clear(&mut self) {
        self.nodes.clear();
    }
}

impl Hub {
    pub(super) fn tell_members(&self) {
        let members = self.authority.members.lock();
        let mail = ToScheduler::Members {
            version: members.version,
            members: members.nodes.values().map(|(member, _)| *member).collect(),
        };
        drop(members);
        self.send(&protocol::scheduler(), mail);
    }

    fn changed(&self, node: NodeId, what: &str) {
        self.authority.members.lock().version += 1;
        self.services().board.emit(ControlEventKind::Node { node, what: format!("{what} {node}") });
        self.tell_members();
    }

    /// Stores how far the nodes' numbers go, with those that are `coming`.
    pub(super) async fn store_nodes(&self, coming: u32) -> Result<()> {
        let highest = self.authority.members.lock().last + coming;
        if self.ledger().catalog().nodes == highest { Ok(()) } else { self.ledger().put(Record::Nodes(highest)).await }
    }

    /// The nodes that only the last process had. If it crashed, they may have left writes open in a target.
    pub(super) fn departed(&self) -> Vec<NodeId> {
        let (last, former) = (self.authority.members.lock().last, self.authority.former_nodes);
        let recent = (1..=former).rev().take(MAX_NODES as usize).take_while(|node| *node > last);
        if self.env.clock().now() < DEPARTURE { recent.map(NodeId).collect() } else { Vec::new() }
    }

    pub async fn add_node(&self) -> Result<NodeId> {
        self.store_nodes(1).await?;
        let node = self.authority.members.lock().add(&self.services().start_node)?;
        self.changed(node, "the host added");
        Ok(node)
    }

    pub fn set_draining(&self, node: NodeId, draining: bool) -> Result<()> {
        let mut members = self.authority.members.lock();
        if members.get(node)?.draining == draining {
            return Ok(());
        }
        if draining && members.nodes.values().all(|(other, _)| other.node == node || other.draining) {
            let cause = format!("{node} is the last node that is not draining, so its spans have nowhere to go");
            return Err(Error::config(cause, "add a node first, or undrain another"));
        }
        members.nodes.entry(node).and_modify(|(member, _)| member.draining = draining);
        drop(members);
        self.changed(node, if draining { "the host is draining" } else { "the host has stopped draining" });
        Ok(())
    }

    pub async fn remove_node(&self, node: NodeId) -> Result<()> {
        self.set_draining(node, true)?;
        let (board, clock) = (&self.services().board, self.env.clock());
        let (mut fewest, mut since) = (usize::MAX, clock.now());
        loop {
            self.unless_closing(tokio::time::sleep(TICK).map(Ok)).await?;
            if !self.authority.members.lock().get(node)?.draining {
                return Err(Error::new(ErrorKind::Interrupted, format!("{node} was undrained meanwhile"), "try again"));
            }
            let owned = board.owned_by(node);
            let moving = board
                .moves()
                .iter()
                .filter(|it| it.outcome.is_none() && it.from.iter().chain(&it.to).any(|n| *n == node))
                .count();
            if owned + moving == 0 {
                break;
            } else if owned < fewest {
                (fewest, since) = (owned, clock.now());
            } else if clock.now() >= since + REMOVAL_PATIENCE {
                let mut objections: Vec<_> = board.nodes.iter().filter_map(|it| it.objection.clone()).collect();
                objections.sort();
                let cause =
                    format!("{node} still has {owned} spans after {REMOVAL_PATIENCE:?} ({})", objections.join("; "));
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    cause,
                    "add a node, or look at its moves; it goes on draining",
                ));
            }
        }
        self.authority.members.lock().nodes.remove(&node);
        self.changed(node, "the host removed");
        Ok(())
    }
}
