//! The faults that are in force, and what each does to messages, actors, nodes and sinks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use dashmap::{DashMap, DashSet};
use tokio::sync::oneshot;

use crate::actor::{Actors, Blow, Fate, Sent, Time};
use crate::config::unknown;
use crate::error::{Error, Result};
use crate::protocol::{MoveId, MoveStep, NodeId, ToMove, ToReader};
use crate::runtime::{Builder, Runtime};

/// A slow actor works only once in this long.
const SLOW_PERIOD: Duration = Duration::from_millis(400);

/// What a fault does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Harm {
    Drop,
    Delay(Duration),
    Repeat(Duration),
    /// Each message is late by a random time up to this.
    Reorder(Duration),
    Panic,
    Freeze,
    Slow,
    Kill,
    Partition,
    /// The bytes per second that are left of a node's capacity.
    Throttle(u64),
    Disk,
    Starve,
    Sink(SinkHarm),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SinkHarm {
    Fail,
    Panic,
    Stall,
    /// It acknowledges this much later.
    Lag(Duration),
}

/// Whom a fault is aimed at.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Target {
    All,
    /// All actors of a node.
    Node(NodeId),
    /// The actors whose names are this or go on from it with a slash. For a sink's fault, a changefeed.
    Named(String),
    /// The nodes of the move that sets the fault off.
    Origin,
    Destination,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Fault {
    pub harm: Harm,
    pub target: Target,
    /// Of the target's messages, only those of this kind, and only this many in a hundred.
    pub kind: Option<String>,
    pub percent: u8,
    /// None for one that lasts until it is healed.
    pub lasts: Option<Duration>,
}

/// The node in an actor's name, such as `store/n2`.
fn node_of(actor: &str) -> Option<NodeId> {
    let (role, rest) = actor.split_once("/n")?;
    let number = rest.split_once('/').map_or(rest, |(number, _)| number);
    matches!(role, "node" | "store" | "manager" | "dispatcher").then(|| number.parse().ok().map(NodeId))?
}

impl Fault {
    /// Fails if it names a node or a changefeed that the scenario never has.
    pub fn check_target(&self, nodes: u32, feeds: &[&str]) -> Result<()> {
        let (node, feed) = match (&self.target, self.harm) {
            (Target::Node(node), _) => (Some(*node), None),
            (Target::Named(name), Harm::Sink(_)) => (None, Some(name.as_str())),
            (Target::Named(name), _) => {
                (node_of(name), name.strip_prefix("maintainer/").and_then(|it| it.split('/').next()))
            }
            (Target::All | Target::Origin | Target::Destination, _) => (None, None),
        };
        match (node.filter(|node| !(1..=nodes).contains(&node.0)), feed.filter(|feed| !feeds.contains(feed))) {
            (Some(node), _) => {
                Err(Error::config(format!("there is no node {node}"), format!("name one of n1 to n{nodes}")))
            }
            (_, Some(feed)) => Err(unknown("feed", feed, feeds)),
            (None, None) => Ok(()),
        }
    }
}

impl Target {
    fn covers(&self, actor: &str) -> bool {
        match self {
            Self::All => true,
            Self::Node(node) => node_of(actor) == Some(*node),
            Self::Named(name) => actor.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('/')),
            Self::Origin | Self::Destination => false,
        }
    }
}

struct Active {
    fault: Fault,
    until: Option<Time>,
    /// The actors that it holds frozen or dead, since `held_since`.
    held: BTreeMap<u64, oneshot::Sender<()>>,
    held_since: Time,
    /// The subscriptions that there were when it began.
    spared: BTreeSet<u64>,
}

pub(super) struct Faults {
    actors: Actors,
    capacities: Arc<DashMap<NodeId, u64>>,
    failing_disks: Arc<DashSet<NodeId>>,
    random: fastrand::Rng,
    active: Vec<Active>,
    /// Those that begin when a move next reaches a step.
    armed: Vec<(MoveStep, Fault)>,
    intakes: BTreeSet<u64>,
    /// Every node's capacity while it is not throttled.
    capacity: Option<u64>,
    pub runtime: Option<Runtime>,
    /// Tells waiting sinks that a fault has ended.
    pub eased: Arc<tokio::sync::Notify>,
}

impl Faults {
    pub fn new(actors: Actors, builder: &Builder, capacity: Option<u64>, random: fastrand::Rng) -> Self {
        let (active, armed, intakes, runtime, eased) = Default::default();
        let (capacities, failing_disks) = (builder.hooks.capacities.clone(), builder.hooks.failing_disks.clone());
        Self { actors, capacities, failing_disks, random, active, armed, intakes, capacity, runtime, eased }
    }

    pub fn begin(&mut self, fault: Fault, now: Time) {
        if fault.harm == Harm::Panic {
            let victims = self.actors.find(|name| fault.target.covers(name));
            return victims.iter().for_each(|(name, _)| self.actors.strike(name, Blow::Panic));
        }
        let spared = if fault.harm == Harm::Starve { self.intakes.clone() } else { BTreeSet::new() };
        let until = fault.lasts.map(|lasts| now + lasts);
        self.active.push(Active { fault, until, held: BTreeMap::new(), held_since: now, spared });
        self.step(now);
    }

    pub fn arm(&mut self, step: MoveStep, fault: Fault) {
        self.armed.push((step, fault));
    }

    pub fn is_armed(&self) -> bool {
        !self.armed.is_empty()
    }

    pub fn heal(&mut self, now: Time) {
        self.armed.clear();
        self.active.iter_mut().for_each(|active| active.until = Some(now));
        self.step(now);
    }

    /// Ends the faults whose time is up, and extends the others to actors that have started since.
    pub fn step(&mut self, now: Time) {
        let mut ended = Vec::new();
        ended.extend(self.active.extract_if(.., |active| active.until.is_some_and(|until| now >= until)));
        for active in &ended {
            if let (Harm::Throttle(_) | Harm::Disk, Target::Node(node)) = (active.fault.harm, &active.fault.target) {
                self.restore(*node);
            }
        }
        if !ended.is_empty() {
            self.eased.notify_waiters();
        }
        for Active { fault, held, held_since, .. } in &mut self.active {
            let blow = match (fault.harm, &fault.target) {
                (Harm::Freeze | Harm::Slow, _) => Blow::Freeze,
                (Harm::Kill, _) => Blow::Kill,
                (Harm::Throttle(rate), Target::Node(node)) => {
                    self.capacities.insert(*node, rate);
                    continue;
                }
                (Harm::Disk, Target::Node(node)) => {
                    self.failing_disks.insert(*node);
                    continue;
                }
                _ => continue,
            };
            // The next freeze queues up behind the mail that has gathered, so that much is handled in between.
            if fault.harm == Harm::Slow && now >= *held_since + SLOW_PERIOD {
                (*held, *held_since) = (BTreeMap::new(), now);
            }
            for (name, holder) in self.actors.find(|name| fault.target.covers(name)) {
                held.entry(holder).or_insert_with(|| {
                    let (hold, end) = oneshot::channel();
                    self.actors.strike(&name, blow(end));
                    hold
                });
            }
        }
    }

    /// Gives a node its stated capacity, and a sound disk.
    pub fn restore(&self, node: NodeId) {
        self.failing_disks.remove(&node);
        match self.capacity {
            Some(capacity) => drop(self.capacities.insert(node, capacity)),
            None => drop(self.capacities.remove(&node)),
        }
    }

    /// Whether a fault keeps this actor from running.
    pub fn holds(&self, actor: &str) -> bool {
        let stops = |fault: &Fault| matches!(fault.harm, Harm::Freeze | Harm::Slow | Harm::Kill);
        self.active.iter().any(|active| stops(&active.fault) && active.fault.target.covers(actor))
    }

    /// What is wrong with a changefeed's sink on a node.
    pub fn sink(&self, changefeed: &str, node: Option<NodeId>) -> Option<SinkHarm> {
        self.active.iter().rev().find_map(|active| match (active.fault.harm, &active.fault.target) {
            (Harm::Sink(harm), Target::Node(aim)) => (node == Some(*aim)).then_some(harm),
            (Harm::Sink(harm), target) => target.covers(changefeed).then_some(harm),
            _ => None,
        })
    }

    pub fn judge(&mut self, sent: &Sent<'_>, now: Time) -> Fate {
        if sent.local {
            return Fate::Deliver;
        }
        if !self.armed.is_empty()
            && let Some(ToMove::View(view)) = sent.mail()
        {
            self.spring(sent.to, view.step, &view.to, now);
        }
        let subscribing = match sent.mail() {
            Some(ToReader::Subscribe { link, .. }) => Some(link.intake),
            _ => None,
        };
        self.intakes.extend(subscribing);
        let mut fate = Fate::Deliver;
        for Active { fault, spared, .. } in &self.active {
            let (from, to) = (|| fault.target.covers(sent.from), || fault.target.covers(sent.to));
            let harm = match fault.harm {
                Harm::Partition if from() != to() => return Fate::Drop,
                Harm::Starve if subscribing.is_some_and(|intake| !spared.contains(&intake)) && from() => {
                    return Fate::Drop;
                }
                Harm::Drop => Fate::Drop,
                Harm::Delay(delay) => Fate::Delay(delay),
                Harm::Repeat(delay) => Fate::Repeat(delay.mul_f64(self.random.f64())),
                Harm::Reorder(delay) => Fate::Delay(delay.mul_f64(self.random.f64())),
                _ => continue,
            };
            if (from() || to())
                && self.random.u8(..100) < fault.percent
                && fault.kind.as_ref().is_none_or(|kind| *kind == sent.kind())
                && fate != Fate::Drop
            {
                fate = harm;
            }
        }
        fate
    }

    /// Begins the faults that wait for this step of a move.
    fn spring(&mut self, actor: &str, step: MoveStep, to: &[NodeId], now: Time) {
        let (Some(runtime), true) = (&self.runtime, self.armed.iter().any(|(at, _)| *at == step)) else { return };
        let id = actor.strip_prefix("move/m").and_then(|id| id.parse().ok()).map(MoveId);
        let Some(status) = runtime.moves().into_iter().find(|status| Some(status.id) == id) else { return };
        // A split or merge has several of each, and the nodes that are only the one or the other say most.
        let only =
            |these: &[NodeId], not: &[NodeId]| these.iter().find(|node| !not.contains(node)).or(these.first()).copied();
        let all: Vec<_> = runtime.nodes().iter().map(|node| node.id).collect();
        let (origin, destination) = (only(&status.from, to), only(if to.is_empty() { &all } else { to }, &status.from));
        for (_, mut fault) in self.armed.extract_if(.., |(at, _)| *at == step).collect::<Vec<_>>() {
            fault.target = match fault.target {
                Target::Origin => origin.map_or(Target::Origin, Target::Node),
                Target::Destination => destination.map_or(Target::Destination, Target::Node),
                target => target,
            };
            self.begin(fault, now);
        }
    }
}
