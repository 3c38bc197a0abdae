//! What the Planner wants done. A refusal that goes on is told once.

use std::collections::BTreeMap;
use std::time::Duration;

use super::gate::Flaw;
use crate::actor::Time;
use crate::change::SpanId;
use crate::control::ControlEventKind;
use crate::protocol::{MoveId, NodeId, NodeStatus, RunId, ToMaintainer};

#[derive(Debug)]
pub(super) enum Effect {
    Tell(RunId, ToMaintainer),
    Route {
        id: MoveId,
        attempt: usize,
        nodes: Result<Vec<NodeId>, String>,
    },
    Emit(ControlEventKind),
    Show(NodeStatus),
    /// No other node is to be shown.
    Members(Vec<NodeId>),
}

/// What was put off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    Placement,
    Route(MoveId),
    Drain,
    Balance,
    Reshape(SpanId),
}

impl Topic {
    /// A refusal is news again once it has not come up for this long.
    fn memory(self) -> Duration {
        match self {
            Self::Placement | Self::Route(_) | Self::Drain => Duration::from_secs(5),
            Self::Balance | Self::Reshape(_) => Duration::from_secs(600),
        }
    }
}

pub(super) struct Refusal {
    pub node: Option<NodeId>,
    /// The figures in the reason change all the time, so these say whether it is the same refusal.
    pub flaws: Vec<Flaw>,
    pub reason: String,
}

type Grounds = (RunId, Topic, Option<NodeId>, Vec<Flaw>);

#[derive(Default)]
pub(super) struct Outbox {
    effects: Vec<Effect>,
    told: BTreeMap<Grounds, Time>,
}

impl Outbox {
    pub fn push(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    pub fn take(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    pub fn chosen(&mut self, run: &RunId, spans: Vec<SpanId>, node: NodeId, reason: String) {
        let changefeed = run.changefeed.to_string();
        self.push(Effect::Emit(ControlEventKind::Chosen { changefeed, spans, node, reason }));
    }

    pub fn refused(&mut self, run: &RunId, topic: Topic, Refusal { node, flaws, reason }: Refusal, now: Time) {
        if self.told.insert((run.clone(), topic, node, flaws), now + topic.memory()).is_none() {
            self.push(Effect::Emit(ControlEventKind::Refused { changefeed: run.changefeed.to_string(), node, reason }));
        }
    }

    pub fn expire(&mut self, now: Time) {
        self.told.retain(|_, until| now < *until);
    }
}
