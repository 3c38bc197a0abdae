//! The Scheduler's state, and its answers to those who ask for a node. The same inputs give the same effects.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::balance::{Streak, improves};
use super::flights::{Flight, Flights};
use super::gate::{Flaw, Gate, Nodes, Verdict};
use super::outbox::{Effect, Outbox, Refusal, Topic};
use super::placement::Placement;
use super::proposals::Round;
use super::splits::Splits;
use super::traffic::{Loads, Rates, Traffic};
use crate::actor::Time;
use crate::change::{Span, SpanId};
use crate::config::list;
use crate::protocol::{MoveId, NodeId, Purpose, RunId, ToMaintainer, ToScheduler};

/// For this long a repeated `Place` gets the same answer, so that its spans count once.
const ANSWER_LIFE: Duration = Duration::from_secs(3);

struct Answer {
    question: (Vec<SpanId>, Option<NodeId>),
    nodes: Vec<NodeId>,
    until: Time,
}

pub(super) struct Planner {
    pub nodes: Nodes,
    pub out: Outbox,
    traffic: Traffic,
    flights: Flights,
    splits: Splits,
    streaks: BTreeMap<RunId, Streak>,
    answers: BTreeMap<(RunId, u64), Answer>,
}

impl Planner {
    pub fn new(gate: Option<Gate>) -> Self {
        let (out, traffic, flights, splits, streaks, answers) = Default::default();
        Self { nodes: Nodes::new(gate), out, traffic, flights, splits, streaks, answers }
    }

    pub fn handle(&mut self, mail: ToScheduler, now: Time, next_id: &mut dyn FnMut() -> MoveId) {
        match mail {
            ToScheduler::Members { version, members } => {
                self.nodes.set_members(version, &members, now);
                self.nodes.publish(now, &mut self.out);
            }
            ToScheduler::Load(status) => {
                self.nodes.report(status, now);
                self.nodes.publish(now, &mut self.out);
            }
            ToScheduler::Failed { node, reason } => {
                self.nodes.cool_down(node, reason, now);
                self.nodes.publish(now, &mut self.out);
            }
            ToScheduler::Traffic { node, sample, spans } => {
                let reporting: Vec<_> = self.nodes.reporting(now).map(|(status, _)| status.id).collect();
                if self.traffic.record(node, sample, spans, &reporting) {
                    self.propose(now, next_id);
                }
            }
            ToScheduler::Place { .. } | ToScheduler::Route { .. } if !self.nodes.has_members() => {}
            ToScheduler::Place { run, request, spans, failed } => self.place(run, request, spans, failed, now),
            ToScheduler::Route { id, run, attempt, purpose, from, parts, exclude } => {
                self.route(id, Flight::new(run, purpose, from, now), attempt, parts, &exclude, now);
            }
            ToScheduler::Moving { id, run, purpose, from, to } => self.moving(id, run, purpose, &from, to, now),
            ToScheduler::Moved { id, done } => self.flights.end(id, done, &mut self.traffic, now),
        }
    }

    pub fn tick(&mut self, now: Time) {
        self.out.expire(now);
        self.answers.retain(|_, answer| now < answer.until);
        self.flights.expire(&mut self.traffic, now);
        self.flights.send_proposals(now, &mut self.out);
        self.nodes.publish(now, &mut self.out);
        self.drain(now);
    }

    /// The traffic of the nodes that report and are to stay, with moves in flight counted as done.
    fn loads(&self, except: Option<MoveId>, now: Time) -> Loads {
        let staying = self.nodes.reporting(now).filter(|(_, draining)| !draining);
        let mut loads = self.traffic.loads(staying.map(|(status, _)| status.id));
        self.flights.project(&mut loads, &self.traffic, except);
        loads
    }

    fn placement(&self, run: &RunId, tried: &[NodeId], except: Option<MoveId>, now: Time) -> Placement {
        Placement::new(&self.nodes, self.nodes.judge(&run.changefeed, tried, now), self.loads(except, now), now)
    }

    fn propose(&mut self, now: Time, next_id: &mut dyn FnMut() -> MoveId) {
        self.splits.expire(now);
        self.streaks.retain(|run, _| self.traffic.feeds.contains_key(run));
        if self.flights.hold_balancing(now) || !self.traffic.is_settled() {
            return;
        }
        let loads = self.loads(None, now);
        let Self { nodes, out, traffic, flights, splits, streaks, .. } = self;
        Round { nodes, out, flights, splits, loads, now, next_id, proposed: 0 }.run(traffic, streaks);
        self.flights.send_proposals(now, &mut self.out);
    }

    fn place(&mut self, run: RunId, request: u64, spans: Vec<SpanId>, failed: Option<NodeId>, now: Time) {
        let (key, question) = ((run.clone(), request), (spans, failed));
        let nodes = match self.answers.get(&key).filter(|answer| answer.question == question) {
            Some(answer) => answer.nodes.clone(),
            None => {
                let nodes = self.find_owners(&run, &question.0, failed, now);
                self.answers.insert(key, Answer { question, nodes: nodes.clone(), until: now + ANSWER_LIFE });
                nodes
            }
        };
        self.out.push(Effect::Tell(run, ToMaintainer::Placement { request, nodes }));
    }

    fn find_owners(&mut self, run: &RunId, spans: &[SpanId], failed: Option<NodeId>, now: Time) -> Vec<NodeId> {
        let mut placement = self.placement(run, failed.as_slice(), None, now);
        // The busiest go first, and the small ones fill in around them.
        let mut queue: Vec<_> = spans.iter().map(|span| (*span, self.traffic.rates(run, *span))).collect();
        queue.sort_by(|(_, a), (_, b)| b.mean().total_cmp(&a.mean()));
        let (mut owners, mut groups) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for (span, rates) in queue {
            let Some(node) = placement.choose(rates, &[]) else { break };
            owners.insert(span, node);
            groups.entry(node).or_default().push(span);
            self.nodes.expect(node, now);
            self.traffic.rehome(run, span, node);
        }
        let occasion = failed.map_or("new spans".to_owned(), |node| format!("failover from {node}"));
        self.announce(run, &placement, groups, &occasion, now);
        spans.iter().filter_map(|span| owners.get(span).copied()).collect()
    }

    fn announce(
        &mut self,
        run: &RunId,
        placement: &Placement,
        groups: BTreeMap<NodeId, Vec<SpanId>>,
        occasion: &str,
        now: Time,
    ) {
        let chosen: Vec<_> = groups.keys().copied().collect();
        for refusal in placement.passed_over(&chosen) {
            self.out.refused(run, Topic::Placement, refusal, now);
        }
        for (node, spans) in groups {
            self.out.chosen(run, spans, node, format!("{occasion}: {}", placement.explain(node)));
        }
    }

    fn route(&mut self, id: MoveId, asked: Flight, attempt: usize, parts: usize, tried: &[NodeId], now: Time) {
        let (run, purpose, from) = (asked.run.clone(), asked.purpose, asked.from.clone());
        let Some(flight) = self.flights.hear(id, asked) else { return };
        match &flight.routed {
            Some((last, _)) if attempt < *last => return,
            Some((last, nodes)) if attempt == *last => {
                return self.out.push(Effect::Route { id, attempt, nodes: Ok(nodes.clone()) });
            }
            _ => flight.to.clear(),
        }
        let must_improve = flight.must_improve;
        let mut placement = self.placement(&run, tried, Some(id), now);
        let nodes = match self.destinations(&mut placement, &run, purpose, &from, parts, must_improve) {
            Ok(nodes) => {
                nodes.iter().for_each(|node| self.nodes.expect(*node, now));
                let spans: Vec<_> = from.iter().map(|(span, _)| *span).collect();
                let groups = nodes.iter().map(|node| (*node, spans.clone())).collect();
                self.announce(&run, &placement, groups, &format!("move {id}"), now);
                if let Some(flight) = self.flights.get_mut(id) {
                    (flight.to, flight.routed) = (nodes.clone(), Some((attempt, nodes.clone())));
                }
                Ok(nodes)
            }
            Err(Refusal { node, flaws, reason }) => {
                let refusal = Refusal { node, flaws, reason: format!("move {id} has no destination: {reason}") };
                self.out.refused(&run, Topic::Route(id), refusal, now);
                Err(reason)
            }
        };
        self.out.push(Effect::Route { id, attempt, nodes });
    }

    fn destinations(
        &self,
        placement: &mut Placement,
        run: &RunId,
        purpose: Purpose,
        from: &[(SpanId, NodeId)],
        parts: usize,
        must_improve: bool,
    ) -> Result<Vec<NodeId>, Refusal> {
        if purpose != Purpose::Required {
            if let ([(_, origin)], 1) = (from, parts) {
                placement.verdicts.remove(origin);
            }
            // A failing span cannot wait for a fit node, and any on which its sink may work is better than its own.
            let is_usable = |verdict: &Verdict| verdict.flaws.iter().all(|flaw| *flaw < Flaw::SinkFailing);
            if purpose != Purpose::Recover || !placement.verdicts.values().any(is_usable) {
                placement.refusal().map_or(Ok(()), Err)?;
            }
        }
        let (before, mut rates) = (placement.loads.clone(), Rates::default());
        for flow in from.iter().filter_map(|(span, _)| self.traffic.flow(run, *span)) {
            placement.loads.take(flow.node, flow.rates);
            rates = rates + flow.rates;
        }
        let nodes = placement.spread(rates, parts);
        match from {
            [(span, origin)] if must_improve && !improves(&before, *origin, &nodes, rates) => {
                let others = list(nodes.iter().map(|node| format!("{node} with {}", before.of(*node))));
                let reason = format!(
                    "it would not improve the balance to take {span} with {rates} from {origin} with {} to {others}",
                    before.of(*origin)
                );
                Err(Refusal { node: None, flaws: Vec::new(), reason })
            }
            _ => Ok(nodes),
        }
    }

    fn moving(
        &mut self,
        id: MoveId,
        run: RunId,
        purpose: Purpose,
        from: &[(Arc<Span>, NodeId)],
        to: Vec<NodeId>,
        now: Time,
    ) {
        match (purpose, from.first()) {
            (Purpose::Required, Some((span, _))) => self.splits.ban(&run, span, now),
            (Purpose::Manual, Some((span, _))) if to.len() > from.len() => self.splits.split_by_host(&run, span, now),
            _ => {}
        }
        let from = from.iter().map(|(span, node)| (span.id, *node)).collect();
        let Some(flight) = self.flights.hear(id, Flight::new(run, purpose, from, now)) else { return };
        if !to.is_empty() && to != flight.to {
            to.iter().for_each(|node| self.nodes.expect(*node, now));
            flight.to = to;
        }
    }

    fn drain(&mut self, now: Time) {
        for (status, _) in self.nodes.reporting(now).filter(|(_, draining)| *draining) {
            for run in &status.runs {
                let mut placement = self.placement(run, &[], None, now);
                placement.verdicts.remove(&status.id);
                match placement.refusal() {
                    None => self.out.push(Effect::Tell(run.clone(), ToMaintainer::Evacuate(status.id))),
                    Some(Refusal { flaws, reason, .. }) => {
                        let reason = format!("the drain of {} waits: {reason}", status.id);
                        self.out.refused(run, Topic::Drain, Refusal { node: Some(status.id), flaws, reason }, now);
                    }
                }
            }
        }
    }
}
