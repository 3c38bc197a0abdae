//! The Scheduler: one view of every node's load across all changefeeds. It proposes, and never acts.
//!
//! The actor only carries mail to and from the [`Planner`], which has no clock and does no I/O. After a restart the
//! repeated messages fill its view again.

mod balance;
mod flights;
mod gate;
mod outbox;
mod placement;
mod planner;
mod proposals;
mod splits;
#[cfg(test)]
mod tests;
mod traffic;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use gate::Gate;
#[cfg(feature = "testkit")]
pub(crate) use gate::overload;
use outbox::Effect;
use planner::Planner;

use super::Board;
use crate::actor::{Cx, Role};
use crate::protocol::{MoveId, TICK, ToMove, ToScheduler};

pub(crate) struct Scheduler {
    planner: Planner,
    board: Arc<Board>,
}

impl Scheduler {
    pub fn new(board: Arc<Board>, gate: Option<Gate>) -> Self {
        Self { planner: Planner::new(gate), board }
    }

    fn flush(&mut self, cx: &Cx<'_, Self>) {
        for effect in self.planner.out.take() {
            match effect {
                Effect::Tell(run, mail) => cx.send(&run.maintainer(), mail),
                Effect::Route { id, attempt, nodes } => cx.send(&id.actor(), ToMove::Route { attempt, nodes }),
                Effect::Emit(event) => self.board.emit(event),
                Effect::Show(status) => drop(self.board.nodes.insert(status.id, status)),
                Effect::Members(members) => self.board.nodes.retain(|node, _| members.contains(node)),
            }
        }
    }
}

impl Role for Scheduler {
    type Mail = ToScheduler;

    const TICK: Option<Duration> = Some(TICK);

    /// Until the next reports come, a predecessor's last ones keep spans off an overloaded node.
    fn start(&mut self, cx: &mut Cx<'_, Self>) {
        for status in self.board.nodes.iter() {
            self.planner.nodes.report(status.clone(), cx.now());
        }
    }

    fn handle(&mut self, mail: ToScheduler, cx: &mut Cx<'_, Self>) {
        self.planner.handle(mail, cx.now(), &mut || MoveId(cx.env().next_id()));
        self.flush(cx);
    }

    fn tick(&mut self, cx: &mut Cx<'_, Self>) {
        self.planner.tick(cx.now());
        self.flush(cx);
    }
}
