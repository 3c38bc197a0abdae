//! The moves that the Scheduler starts by itself, from one settled window of traffic.
//!
//! The first of these that finds work ends the round: splitting hot spans and merging cooled tables, moving spans to
//! even out the nodes, and splitting a span that is too large for that.

use std::collections::{BTreeMap, BTreeSet};

use super::balance::{Balancer, MAX_MOVES, Outliers, Streak};
use super::flights::{Flight, Flights};
use super::gate::Nodes;
use super::outbox::{Outbox, Refusal, Topic};
use super::placement::Placement;
use super::splits::{Cooled, Splits};
use super::traffic::{Feed, Flow, Loads, Traffic};
use crate::actor::Time;
use crate::config::list;
use crate::protocol::{Action, MoveId, MoveRequest, NodeId, Purpose, RunId};
use crate::units::bytes;

/// The parts of a hot span get this much of the threshold each, so that an uneven cut is not cut again at once.
const PART_FILL: f64 = 0.75;
/// A table with no more than this part of the average node's traffic is merged whatever the balance.
const SLIGHT: f64 = 0.05;

pub(super) struct Round<'a> {
    pub nodes: &'a mut Nodes,
    pub out: &'a mut Outbox,
    pub flights: &'a mut Flights,
    pub splits: &'a mut Splits,
    /// With all that has been proposed so far counted as done.
    pub loads: Loads,
    pub now: Time,
    pub next_id: &'a mut dyn FnMut() -> MoveId,
    pub proposed: usize,
}

impl Round<'_> {
    pub fn run(mut self, traffic: &Traffic, streaks: &mut BTreeMap<RunId, Streak>) {
        let mut ripe = Vec::new();
        for (run, feed) in &traffic.feeds {
            let streak = streaks.entry(run.clone()).or_default();
            streak.observe(Outliers::find(&self.loads, &feed.plan.scheduling));
            if streak.score >= feed.plan.scheduling.balance_score_threshold {
                ripe.push(feed);
            }
        }
        for feed in traffic.feeds.values() {
            self.split_hot(feed);
            self.merge_cooled(feed);
        }
        if self.proposed > 0 {
            return;
        }
        for feed in &ripe {
            // One that was cut short goes on in the next round, without waiting for its score again.
            if self.even_out(feed) < MAX_MOVES {
                streaks.remove(&feed.plan.run);
            }
        }
        if self.proposed == 0 && !ripe.iter().any(|feed| self.split_large(feed)) {
            ripe.iter().for_each(|feed| self.admit_defeat(feed));
        }
    }

    fn split_hot(&mut self, feed: &Feed) {
        let (run, Some(threshold)) = (&feed.plan.run, feed.plan.scheduling.split_threshold()) else { return };
        let hot = self.divisible(feed).into_iter().filter(|(flow, _)| flow.rates.least() > threshold);
        for (flow, most) in hot.take(MAX_MOVES) {
            let why = format!("{} is above write-key-threshold, {}/s", describe(flow), bytes(threshold));
            let Some(mut placement) = self.placement(run, &[flow], &format!("{why}, but is not split")) else {
                continue;
            };
            let parts = ((flow.rates.mean() / (threshold * PART_FILL)).ceil() as usize).clamp(2, most);
            let to = placement.spread(flow.rates, parts);
            self.splits.split_by_scheduler(run, flow, self.now);
            self.loads = placement.loads;
            self.propose(run, Action::Split { span: flow.span.id, parts }, &[flow], to, why, false);
        }
    }

    fn merge_cooled(&mut self, feed: &Feed) {
        let (run, pinned) = (&feed.plan.run, self.flights.pinned(&feed.plan.run));
        let cooled = self.splits.observe(feed, self.now).into_iter();
        let free = cooled.filter(|cooled| !cooled.parts.iter().any(|part| pinned.contains(&part.span.id)));
        for Cooled { table, parts, rates, limit } in free.take(MAX_MOVES) {
            let Some(first) = parts.first() else { continue };
            let why = format!("{} has cooled to {rates}, within {}/s", tables(first), bytes(limit));
            let Some(mut placement) = self.placement(run, &parts, &format!("{why}, but is not merged")) else {
                continue;
            };
            let to = placement.spread(rates, 1);
            // Otherwise balancing would split it again.
            if rates.mean() <= self.loads.average().mean() * SLIGHT
                || Outliers::find(&placement.loads, &feed.plan.scheduling).is_empty()
            {
                self.loads = placement.loads;
                self.propose(run, Action::Merge { table }, &parts, to, why, false);
            } else {
                let reason = format!("{why}, but is not merged: the nodes would be unbalanced");
                let refusal = Refusal { node: None, flaws: Vec::new(), reason };
                self.out.refused(run, Topic::Reshape(first.span.id), refusal, self.now);
            }
        }
    }

    /// Says how many spans it moves.
    fn even_out(&mut self, feed: &Feed) -> usize {
        let (run, settings, before) = (&feed.plan.run, &feed.plan.scheduling, self.loads.clone());
        let outliers = Outliers::find(&before, settings);
        if outliers.is_empty() {
            return 0;
        }
        let (average, emptiest) = (before.average(), before.ranked().first().copied());
        for (node, verdict) in self.nodes.judge(&run.changefeed, &[], self.now) {
            if !verdict.passes() && (outliers.low.contains(&node) || emptiest == Some(node)) {
                let reason = format!(
                    "{node} delivers {} against an average of {average}, but gets no spans: it is {}",
                    before.of(node),
                    verdict.reason
                );
                self.out.refused(
                    run,
                    Topic::Balance,
                    Refusal { node: Some(node), flaws: verdict.flaws, reason },
                    self.now,
                );
            }
        }
        let (flows, fit) = (self.movable(feed), self.fit(run));
        let moves = Balancer { settings, fit: &fit }.moves(&mut self.loads, &flows);
        for flow in flows {
            let Some(&to) = moves.get(&flow.span.id) else { continue };
            let (from, high, low) = (flow.node, before.of(flow.node), before.of(to));
            let why = format!(
                "{} evens out {from} with {high} and {to} with {low}, against an average of {average}",
                describe(flow)
            );
            self.propose(run, Action::Relocate { span: flow.span.id }, &[flow], vec![to], why, true);
        }
        moves.len()
    }

    fn split_large(&mut self, feed: &Feed) -> bool {
        let (run, fit) = (&feed.plan.run, self.fit(&feed.plan.run));
        let balancer = Balancer { settings: &feed.plan.scheduling, fit: &fit };
        let Some((flow, to)) = balancer.split(&self.loads, &self.divisible(feed)) else { return false };
        let (from, high, average) = (flow.node, self.loads.of(flow.node), self.loads.average());
        let why = format!(
            "{} is too large to move whole, and {from} delivers {high} against an average of {average}",
            describe(flow)
        );
        self.splits.split_by_scheduler(run, flow, self.now);
        self.propose(run, Action::Split { span: flow.span.id, parts: to.len() }, &[flow], to, why, true);
        true
    }

    fn admit_defeat(&mut self, feed: &Feed) {
        let ranked = self.loads.ranked();
        let (Some(&low), Some(&high)) = (ranked.first(), ranked.last()) else { return };
        let reason = format!(
            "{high} delivers {} and {low} {}, but no move to a fit node would improve the balance",
            self.loads.of(high),
            self.loads.of(low)
        );
        self.out.refused(&feed.plan.run, Topic::Balance, Refusal { node: None, flaws: Vec::new(), reason }, self.now);
    }

    fn fit(&self, run: &RunId) -> BTreeSet<NodeId> {
        let verdicts = self.nodes.judge(&run.changefeed, &[], self.now);
        verdicts.into_iter().filter(|(_, verdict)| verdict.passes()).map(|(node, _)| node).collect()
    }

    fn movable<'f>(&self, feed: &'f Feed) -> Vec<&'f Flow> {
        let pinned = self.flights.pinned(&feed.plan.run);
        let is_free = |flow: &&Flow| self.loads.0.contains_key(&flow.node) && !pinned.contains(&flow.span.id);
        feed.flows.values().filter(|flow| flow.current).filter(is_free).collect()
    }

    /// The spans that may be split, each with the most parts that it may have.
    fn divisible<'f>(&self, feed: &'f Feed) -> Vec<(&'f Flow, usize)> {
        let flows = self.movable(feed).into_iter();
        flows.map(|flow| (flow, self.splits.most_parts(&feed.plan, flow, self.now))).filter(|(_, n)| *n > 1).collect()
    }

    /// The choice of nodes for what replaces these spans. If none is fit, it tells that `refused` for this reason.
    fn placement(&mut self, run: &RunId, flows: &[&Flow], refused: &str) -> Option<Placement> {
        let mut loads = self.loads.clone();
        flows.iter().for_each(|flow| loads.take(flow.node, flow.rates));
        let placement = Placement::new(self.nodes, self.nodes.judge(&run.changefeed, &[], self.now), loads, self.now);
        let Some(refusal) = placement.refusal() else { return Some(placement) };
        let refusal = Refusal { reason: format!("{refused}: {}", refusal.reason), ..refusal };
        self.out.refused(run, Topic::Reshape(flows.first()?.span.id), refusal, self.now);
        None
    }

    fn propose(
        &mut self,
        run: &RunId,
        action: Action,
        flows: &[&Flow],
        to: Vec<NodeId>,
        reason: String,
        must_improve: bool,
    ) {
        let (id, purpose) = ((self.next_id)(), Purpose::Balance);
        to.iter().for_each(|node| self.nodes.expect(*node, self.now));
        for node in BTreeSet::from_iter(&to) {
            let spans = flows.iter().map(|flow| flow.span.id).collect();
            self.out.chosen(run, spans, *node, format!("move {id}: {reason}"));
        }
        let from = flows.iter().map(|flow| (flow.span.id, flow.node)).collect();
        let mut flight = Flight::new(run.clone(), purpose, from, self.now);
        (flight.to, flight.must_improve) = (to.clone(), must_improve);
        flight.proposal = Some((MoveRequest { id, action, purpose, to, reason }, self.now));
        self.flights.propose(id, flight);
        self.proposed += 1;
    }
}

fn tables(flow: &Flow) -> String {
    list(flow.span.tables.iter().map(|(_, name)| name))
}

fn describe(flow: &Flow) -> String {
    format!("{} ({}) with {}", flow.span.id, tables(flow), flow.rates)
}
