//! The Move actor: it takes one move through its steps, each with a deadline, and re-targets it or rolls it back.
//!
//! Its decision is a function of its Maintainer's latest view and the time. So a restarted Move carries on where the
//! last one was, under the same deadlines.

use std::sync::Arc;
use std::time::Duration;

use crate::actor::{Cx, Role, Time};
use crate::change::SpanId;
use crate::config::{Scheduling, list};
use crate::protocol::{
    self, Command, MoveRequest, MoveStep, NodeId, Order, Plan, Purpose, TICK, ToMaintainer, ToMove, ToScheduler, View,
};

const MAX_ATTEMPTS: usize = 3;
/// A destination that keeps making progress may prepare for this many times the deadline.
const PREPARE_LIMIT: u32 = 30;

/// When the present step is given up.
pub(super) fn deadline(view: &View, settings: &Scheduling) -> Time {
    match view.step {
        MoveStep::Place => view.began + settings.move_deadline,
        MoveStep::Prepare => {
            (view.progressed + settings.move_deadline).min(view.began + settings.move_deadline * PREPARE_LIMIT)
        }
        MoveStep::HandOver | MoveStep::Activate | MoveStep::Release => view.began + settings.switch_deadline,
    }
}

/// What does not change during a move.
#[derive(Clone)]
pub(super) struct Brief {
    pub plan: Arc<Plan>,
    pub request: MoveRequest,
    pub from: Vec<(SpanId, NodeId)>,
    pub parts: usize,
}

#[derive(Debug, PartialEq)]
enum Decision {
    Wait,
    AskScheduler,
    Order(Command),
}

/// `route` is the Scheduler's answer for the present attempt.
fn decide(
    request: &MoveRequest,
    view: &View,
    route: Option<&Result<Vec<NodeId>, String>>,
    settings: &Scheduling,
    now: Time,
) -> Decision {
    let late = now >= deadline(view, settings);
    let command = match view.step {
        MoveStep::Place => {
            let give_up = |why: &str| {
                Command::GiveUp(view.failed.last().map_or(why.to_owned(), |last| format!("{}; {why}", last.reason)))
            };
            let named = !request.to.is_empty();
            match (view.failed.last(), route) {
                // No other destination helps an origin that cannot stop, or a host that asked for this one.
                (Some(last), _) if last.step == MoveStep::HandOver || named && request.purpose == Purpose::Manual => {
                    Command::GiveUp(last.reason.clone())
                }
                _ if view.failed.len() >= MAX_ATTEMPTS => give_up("that was its last attempt"),
                _ if late => give_up("no destination was found, or the spans were still being opened, by the deadline"),
                (None, _) if named => Command::Prepare(request.to.clone()),
                (_, Some(Ok(nodes))) => Command::Prepare(nodes.clone()),
                (_, Some(Err(refusal))) => give_up(refusal),
                (_, None) => return Decision::AskScheduler,
            }
        }
        _ if view.ready => Command::Proceed,
        step => match &view.failure {
            Some(failure) => Command::Abandon(failure.clone()),
            None if late => {
                let (nodes, waited) = (list(view.awaited.iter()), now.saturating_sub(view.progressed).as_secs_f64());
                Command::Abandon(match step {
                    MoveStep::Prepare if now < view.progressed + settings.move_deadline => {
                        format!("{nodes} did not catch up in time")
                    }
                    MoveStep::Prepare => format!("{nodes} made no progress in preparing for {waited:.1} s"),
                    MoveStep::HandOver => format!("{nodes} did not finish its writes within {waited:.1} s"),
                    _ => format!("{nodes} did not take the span up within {waited:.1} s"),
                })
            }
            None => return Decision::Wait,
        },
    };
    Decision::Order(command)
}

pub(super) struct Move {
    brief: Brief,
    view: Option<View>,
    route: Option<(usize, Result<Vec<NodeId>, String>)>,
    /// The last attempt whose destinations were reported to the Scheduler.
    blamed: Option<usize>,
}

impl Move {
    pub fn new(brief: Brief) -> Self {
        Self { brief, view: None, route: None, blamed: None }
    }

    fn act(&mut self, cx: &Cx<'_, Self>) {
        let (Brief { plan, request, from, parts }, Some(view)) = (&self.brief, &self.view) else { return };
        let (id, attempt, step) = (request.id, view.failed.len(), view.step);
        let route = self.route.as_ref().filter(|(answered, _)| *answered == attempt).map(|(_, route)| route);
        match decide(request, view, route, &plan.scheduling, cx.now()) {
            Decision::Wait => {}
            Decision::AskScheduler => {
                let exclude = view.failed.iter().flat_map(|failed| failed.to.clone()).collect();
                let (run, purpose, from, parts) = (plan.run.clone(), request.purpose, from.clone(), *parts);
                cx.send(&protocol::scheduler(), ToScheduler::Route { id, run, attempt, purpose, from, parts, exclude });
            }
            Decision::Order(command) => {
                if let (Command::Abandon(reason), MoveStep::Prepare | MoveStep::Activate) = (&command, step)
                    // A sink that fails everywhere is no node's fault.
                    && request.purpose != Purpose::Recover
                    && self.blamed.replace(attempt) != Some(attempt)
                {
                    for &node in &view.awaited {
                        cx.send(&protocol::scheduler(), ToScheduler::Failed { node, reason: reason.clone() });
                    }
                }
                cx.send(&plan.run.maintainer(), ToMaintainer::Order { id, order: Order { attempt, step, command } });
            }
        }
    }
}

impl Role for Move {
    type Mail = ToMove;

    const TICK: Option<Duration> = Some(TICK);

    fn handle(&mut self, mail: ToMove, cx: &mut Cx<'_, Self>) {
        match mail {
            ToMove::View(view) if self.view.as_ref().is_none_or(|known| view.number > known.number) => {
                self.view = Some(view)
            }
            ToMove::Route { attempt, nodes } if self.route.as_ref().is_none_or(|(known, _)| attempt > *known) => {
                self.route = Some((attempt, nodes));
            }
            ToMove::View(_) | ToMove::Route { .. } => return,
        }
        self.act(cx);
    }

    fn tick(&mut self, cx: &mut Cx<'_, Self>) {
        self.act(cx);
    }
}
