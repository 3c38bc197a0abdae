//! The part of the handle that deals with nodes and moves.

use super::Runtime;
use crate::change::SpanId;
use crate::control::{Subject, Wish};
use crate::error::Result;
use crate::protocol::{MoveId, MoveStatus, NodeId};

/// Where a move should go. A [`NodeId`] will do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    node: NodeId,
    force: bool,
}

impl Destination {
    /// This node, even if it is overloaded or cooling down. A draining one is still refused.
    pub fn forced(node: NodeId) -> Self {
        Self { node, force: true }
    }
}

impl From<NodeId> for Destination {
    fn from(node: NodeId) -> Self {
        Self { node, force: false }
    }
}

impl Runtime {
    /// Starts another node in this process.
    pub async fn add_node(&self) -> Result<NodeId> {
        self.ask(async |hub| hub.add_node().await).await
    }

    /// Has a node's spans moved away, and keeps new ones off it. It does not wait for that.
    pub async fn drain_node(&self, node: NodeId) -> Result<()> {
        self.ask(async move |hub| hub.set_draining(node, true)).await
    }

    /// Lets a drained node take spans again.
    pub async fn undrain_node(&self, node: NodeId) -> Result<()> {
        self.ask(async move |hub| hub.set_draining(node, false)).await
    }

    /// Drains a node, waits until it has no span, and stops it. If no span leaves it for a minute, this fails with
    /// the reason, and the node goes on draining.
    pub async fn remove_node(&self, node: NodeId) -> Result<()> {
        self.ask(async move |hub| hub.remove_node(node).await).await
    }

    /// Starts a move for each span of `table` (`schema.table`) that is not on the destination already. A span takes
    /// all its tables with it. A move that fails is rolled back; [`move_ended`](Self::move_ended) says how it went.
    pub async fn move_table(&self, id: &str, table: &str, to: impl Into<Destination>) -> Result<Vec<MoveId>> {
        let Destination { node, force } = to.into();
        self.wish(id, Subject::Table(table.to_owned()), Wish::Relocate { node, force }).await
    }

    /// The same for one span, such as a part of a split table.
    pub async fn move_span(&self, id: &str, span: SpanId, to: impl Into<Destination>) -> Result<Vec<MoveId>> {
        let Destination { node, force } = to.into();
        self.wish(id, Subject::Span(span), Wish::Relocate { node, force }).await
    }

    /// Starts to cut each span of a table into 2 to 64 parts by key hash, on nodes that the Scheduler chooses.
    /// The changefeed needs [`Ordering::Key`](crate::Ordering::Key).
    pub async fn split_table(&self, id: &str, table: &str, parts: usize) -> Result<Vec<MoveId>> {
        self.wish(id, Subject::Table(table.to_owned()), Wish::Split { parts }).await
    }

    /// Starts to make one span of a split table. For a table that is not split there is no move.
    pub async fn merge_table(&self, id: &str, table: &str) -> Result<Vec<MoveId>> {
        self.wish(id, Subject::Table(table.to_owned()), Wish::Merge).await
    }

    async fn wish(&self, id: &str, subject: Subject, wish: Wish) -> Result<Vec<MoveId>> {
        let id = id.to_owned();
        self.ask(async move |hub| hub.start_moves(&id, subject, wish).await).await
    }

    /// Rolls a move back, unless its destination has taken over already, and says how it ended.
    pub async fn cancel_move(&self, id: MoveId) -> Result<MoveStatus> {
        self.ask(async move |hub| hub.await_move(id, true).await).await
    }

    /// Waits until a move has ended. Every step has a deadline, so it will.
    pub async fn move_ended(&self, id: MoveId) -> Result<MoveStatus> {
        self.watch(async move |hub| hub.await_move(id, false).await).await
    }
}
