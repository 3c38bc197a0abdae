//! The moves that are proposed or in flight. They count as load already, and expire when nothing is heard of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::outbox::{Effect, Outbox};
use super::traffic::{Loads, Traffic};
use crate::actor::Time;
use crate::change::SpanId;
use crate::protocol::{MoveId, MoveRequest, NodeId, Purpose, RunId, ToMaintainer};

const EXPIRY: Duration = Duration::from_secs(5);
const REPEAT: Duration = Duration::from_millis(500);
/// The longest that balancing waits for moves to end.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a span is left alone after a move of it came to nothing, and an ended move is told from a new one.
const REST: Duration = Duration::from_secs(60);

pub(super) struct Flight {
    pub run: RunId,
    pub purpose: Purpose,
    pub from: Vec<(SpanId, NodeId)>,
    pub to: Vec<NodeId>,
    /// The last attempt that was given destinations, and those.
    pub routed: Option<(usize, Vec<NodeId>)>,
    /// Whether it is of use only if it evens out the traffic.
    pub must_improve: bool,
    /// A request that has not been taken up yet, and when to send it next.
    pub proposal: Option<(MoveRequest, Time)>,
    began: Time,
    heard: Time,
}

impl Flight {
    pub fn new(run: RunId, purpose: Purpose, from: Vec<(SpanId, NodeId)>, now: Time) -> Self {
        let must_improve = purpose == Purpose::Balance;
        Self { run, purpose, from, to: Vec::new(), routed: None, must_improve, proposal: None, began: now, heard: now }
    }
}

#[derive(Default)]
pub(super) struct Flights {
    live: BTreeMap<MoveId, Flight>,
    ended: BTreeMap<MoveId, Time>,
    resting: BTreeMap<(RunId, SpanId), Time>,
    /// The last time that balancing found no move in flight.
    calm: Option<Time>,
}

impl Flights {
    pub fn propose(&mut self, id: MoveId, flight: Flight) {
        self.live.insert(id, flight);
    }

    /// Notes a sign of life. A late one, from a move that has ended, gives none.
    pub fn hear(&mut self, id: MoveId, flight: Flight) -> Option<&mut Flight> {
        if self.ended.contains_key(&id) {
            return None;
        }
        let heard = flight.heard;
        let known = self.live.entry(id).or_insert(flight);
        (known.heard, known.proposal) = (heard, None);
        Some(known)
    }

    pub fn get_mut(&mut self, id: MoveId) -> Option<&mut Flight> {
        self.live.get_mut(&id)
    }

    pub fn end(&mut self, id: MoveId, done: bool, traffic: &mut Traffic, now: Time) {
        if self.ended.insert(id, now + REST).is_none() && done {
            traffic.disturb();
        }
        let Some(flight) = self.live.remove(&id) else { return };
        for (span, _) in flight.from {
            match flight.to[..] {
                _ if !done => drop(self.resting.insert((flight.run.clone(), span), now + REST)),
                [node] => traffic.rehome(&flight.run, span, node),
                _ => {}
            }
        }
    }

    pub fn expire(&mut self, traffic: &mut Traffic, now: Time) {
        self.ended.retain(|_, until| now < *until);
        self.resting.retain(|_, until| now < *until);
        // Nobody knows how these ended, so only new samples can say where their spans are.
        if self.live.extract_if(.., |_, flight| now > flight.heard + EXPIRY).count() > 0 {
            traffic.disturb();
        }
    }

    pub fn send_proposals(&mut self, now: Time, out: &mut Outbox) {
        for flight in self.live.values_mut() {
            if let Some((request, due)) = flight.proposal.as_mut().filter(|(_, due)| now >= *due) {
                *due = now + REPEAT;
                out.push(Effect::Tell(flight.run.clone(), ToMaintainer::Move(request.clone())));
            }
        }
    }

    /// Whether balancing should wait. Neither a stuck move nor an endless row of failing ones holds it for long.
    pub fn hold_balancing(&mut self, now: Time) -> bool {
        if self.live.is_empty() {
            self.calm = Some(now);
        }
        let calm = *self.calm.get_or_insert(now);
        let since = |flight: &Flight| if flight.purpose == Purpose::Balance { flight.began } else { calm };
        self.live.values().any(|flight| now < since(flight) + PATIENCE)
    }

    /// The spans of a run that no move should be proposed for.
    pub fn pinned(&self, run: &RunId) -> BTreeSet<SpanId> {
        let moving = self.live.values().filter(|flight| flight.run == *run).flat_map(|flight| &flight.from);
        let resting = self.resting.keys().filter(|(of, _)| of == run);
        moving.map(|(span, _)| *span).chain(resting.map(|(_, span)| *span)).collect()
    }

    /// Changes the loads to what they will be once all moves but `except` are done.
    pub fn project(&self, loads: &mut Loads, traffic: &Traffic, except: Option<MoveId>) {
        for (_, flight) in self.live.iter().filter(|(id, flight)| Some(**id) != except && !flight.to.is_empty()) {
            for flow in flight.from.iter().filter_map(|(span, _)| traffic.flow(&flight.run, *span)) {
                loads.shift(flow.node, &flight.to, flow.rates);
            }
        }
    }
}
