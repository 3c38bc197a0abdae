//! The Maintainer actor: it gets its charter from the Coordinator, then carries out what [`Ownership`] decides.
//!
//! After a restart it asks for a new charter, and adopts the spans that the nodes still write. Its Moves end with it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use actix::Arbiter;

use super::Board;
use super::mover::Move;
use super::ownership::{Effect, Ownership};
use crate::actor::{Child, Cx, Env, Role, Time};
use crate::protocol::{self, MoveId, MoveOutcome, MoveStatus, RunId, TICK, ToCoordinator, ToMaintainer, ToMove};

pub(super) struct Maintainer {
    run: RunId,
    life: u64,
    board: Arc<Board>,
    ownership: Option<Ownership>,
    moves: BTreeMap<MoveId, Child<Move>>,
    effects: Vec<Effect>,
}

impl Maintainer {
    pub fn new(env: &Env, run: RunId, board: Arc<Board>) -> Self {
        Self { run, life: env.next_id(), board, ownership: None, moves: BTreeMap::new(), effects: Vec::new() }
    }

    fn carry_out(&mut self, cx: &Cx<'_, Self>) {
        for effect in self.effects.drain(..) {
            match effect {
                Effect::Node(node, mail) => cx.send(&node.agent(), mail),
                Effect::Manager(to, mail) => cx.send(&to, mail),
                Effect::Scheduler(mail) => cx.send(&protocol::scheduler(), mail),
                Effect::Report(report) => {
                    cx.send(&protocol::coordinator(), ToCoordinator::Report { run: self.run.clone(), report })
                }
                Effect::Fault(node, error, response) => self.board.record(&self.run.changefeed, node, error, response),
                Effect::StartMove(brief) => {
                    let id = brief.request.id;
                    self.moves.insert(
                        id,
                        Child::spawn(cx.env(), &Arbiter::current(), id.actor(), move |_| Move::new(brief.clone())),
                    );
                }
                Effect::Move(id, view) => cx.send(&id.actor(), ToMove::View(view)),
                Effect::MoveStatus(status) => {
                    if status.outcome.is_some() {
                        self.moves.remove(&status.id);
                    }
                    self.board.put_move(status);
                }
                Effect::Spans(spans) => drop(self.board.spans.insert(self.run.changefeed.to_string(), Arc::new(spans))),
            }
        }
    }
}

impl Drop for Maintainer {
    fn drop(&mut self) {
        for status in self.moves.keys().filter_map(|id| self.board.find_move(*id)) {
            self.board.put_move(MoveStatus { outcome: Some(MoveOutcome::Interrupted), deadline: None, ..status });
        }
    }
}

impl Role for Maintainer {
    type Mail = ToMaintainer;

    const TICK: Option<Duration> = Some(TICK);

    fn start(&mut self, cx: &mut Cx<'_, Self>) {
        self.tick(cx);
    }

    fn handle(&mut self, mail: ToMaintainer, cx: &mut Cx<'_, Self>) {
        match (&mut self.ownership, mail) {
            (_, ToMaintainer::Move(request)) if self.board.find_move(request.id).is_some() => {}
            (Some(ownership), mail) => ownership.handle(mail, cx.now(), || cx.env().next_id(), &mut self.effects),
            (None, ToMaintainer::Charter(charter)) if charter.life == self.life => {
                let origin = cx.env().clock().calendar(Time::ZERO);
                self.ownership = Some(Ownership::new(charter, origin, cx.env().random(), &mut self.effects));
            }
            (None, _) => {}
        }
        self.carry_out(cx);
    }

    fn tick(&mut self, cx: &mut Cx<'_, Self>) {
        match &mut self.ownership {
            Some(ownership) => ownership.tick(cx.now(), || cx.env().next_id(), &mut self.effects),
            None => cx.send(&protocol::coordinator(), ToCoordinator::Hello { run: self.run.clone(), life: self.life }),
        }
        self.carry_out(cx);
    }
}
