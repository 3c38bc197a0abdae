//! The recovery ladder: a Maintainer's response to failing sinks, at the smallest scope that can work.
//!
//! ```text
//! an error, or a hang ─► retry on the node ─┬─ the sink is dead ─────────► rebuild it there
//!                                           ├─ 2 s, and others succeed ──► relocate that node's spans
//!                                           └─ the retry limit ──────────► restart the changefeed, after a backoff
//! ```
//!
//! An error that retrying cannot mend is only reported, and the Coordinator halts the changefeed.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Response;
use super::ownership::Effect;
use super::transfer::Transfer;
use super::transfers::{Scene, Transfers};
use crate::actor::{Backoff, Time};
use crate::error::{Class, Error};
use crate::protocol::{Heartbeat, MoveOutcome, MoveStep, NodeId, Purpose, Stage, ToScheduler};

pub(super) const DEFAULT_RETRY_LIMIT: Duration = Duration::from_secs(120);
/// How long a node may fail before its spans are tried elsewhere. It gives the others time to fail too.
const RELOCATE_AFTER: Duration = Duration::from_secs(2);
/// A sink that has nothing to write counts as mended this long after it was built.
const PROBATION: Duration = Duration::from_secs(2);
/// After this long without trouble, the backoffs start over.
const CALM: Duration = Duration::from_secs(60);

struct Trouble {
    error: Error,
    /// False while a new sink has neither failed nor proved itself.
    current: bool,
    /// When it began, or when the last response to the retry limit ended.
    since: Time,
    built: Time,
    rebuild_at: Option<Time>,
    backoff: Backoff,
    /// Its spans are being moved away.
    leaving: bool,
}

pub(super) struct Recovery {
    limit: Duration,
    troubles: BTreeMap<NodeId, Trouble>,
    /// When each node last delivered something.
    successes: BTreeMap<NodeId, Time>,
    troubled: Time,
    /// Spans were relocated, and nothing has been delivered since.
    relocated: bool,
    next_relocation: Time,
    relocations: Backoff,
    restarts: Backoff,
    /// All sinks stay closed until then.
    resting_until: Time,
    random: fastrand::Rng,
}

impl Recovery {
    pub fn new(limit: Duration, random: fastrand::Rng) -> Self {
        let (troubles, successes, troubled, relocated, next_relocation, resting_until) = Default::default();
        let (relocations, restarts) = (Backoff::RELOCATION, Backoff::RESTART);
        Self {
            limit,
            troubles,
            successes,
            troubled,
            relocated,
            next_relocation,
            relocations,
            restarts,
            resting_until,
            random,
        }
    }

    pub fn errors(&self) -> impl Iterator<Item = &Error> {
        self.troubles.values().map(|trouble| &trouble.error)
    }

    pub fn is_troubled(&self, node: NodeId) -> bool {
        self.troubles.contains_key(&node)
    }

    pub fn is_resting(&self, now: Time) -> bool {
        now < self.resting_until
    }

    /// The sinks are closed for a pause, after which all starts afresh.
    pub fn forget(&mut self) {
        *self = Self::new(self.limit, self.random.fork());
    }

    /// Takes in a heartbeat from a sink that should be working, which has delivered something new if `gained`.
    pub fn hear(&mut self, node: NodeId, heartbeat: &Heartbeat, gained: bool, now: Time, out: &mut Vec<Effect>) {
        if gained {
            self.successes.insert(node, now);
            self.relocated = false;
        }
        let Some(error) = heartbeat.sink_fault.as_ref().or(heartbeat.retrying.as_ref()) else {
            let waits = matches!(heartbeat.waiting, Some((Stage::Sink, _)));
            let is_mended = |trouble: &Trouble| {
                trouble.rebuild_at.is_none() && (gained || !waits && now >= trouble.built + PROBATION)
            };
            self.troubles.entry(node).and_modify(|trouble| trouble.current = false);
            if self.troubles.get(&node).is_some_and(is_mended) {
                tracing::info!(%node, "the sink works again");
                self.troubles.remove(&node);
            }
            return;
        };
        let trouble = self.troubles.entry(node).or_insert_with(|| {
            if heartbeat.sink_fault.is_none() {
                out.push(Effect::Fault(Some(node), error.clone(), Response::Retry));
            }
            let (error, backoff) = (error.clone(), Backoff::SINK);
            Trouble { error, current: true, since: now, built: Time::ZERO, rebuild_at: None, backoff, leaving: false }
        });
        (trouble.error, trouble.current) = (error.clone(), true);
        if heartbeat.sink_fault.is_some() && error.class() != Class::Halt && trouble.rebuild_at.is_none() {
            trouble.rebuild_at = Some(now + trouble.backoff.next(&mut self.random));
        }
    }

    /// Climbs the ladder wherever it is time to. `fresh` gives a number above all earlier ones.
    pub fn tick(&mut self, transfers: &mut Transfers, mut fresh: impl FnMut() -> u64, scene: &mut Scene<'_>) {
        let now = scene.now;
        self.troubles.retain(|node, _| scene.roster.grants.contains_key(node));
        let is_needless = |transfer: &Transfer| {
            transfer.request.purpose == Purpose::Recover
                && transfer.view.step < MoveStep::HandOver
                && !transfer.origins.iter().any(|(_, node)| self.troubles.contains_key(node))
        };
        transfers.abort_if(is_needless, &MoveOutcome::RolledBack("the sink works again".to_owned()), scene);
        if !self.troubles.is_empty() {
            self.troubled = now;
        } else if now >= self.troubled + CALM {
            (self.relocations, self.restarts, self.next_relocation) = (Backoff::RELOCATION, Backoff::RESTART, now);
        }
        for node in scene.roster.grants.keys().copied().collect::<Vec<_>>() {
            self.relocate(node, transfers, &mut fresh, scene);
            if !self.is_resting(now) {
                self.rebuild(node, transfers, scene);
            }
        }
    }

    fn others_succeed(&self, since: Time) -> bool {
        self.successes.iter().any(|(other, at)| *at > since && !self.troubles.contains_key(other))
    }

    /// The destination's `connect` is the probe: a move to a node that fails too is rolled back before it costs anything.
    fn relocate(&mut self, node: NodeId, transfers: &mut Transfers, fresh: impl FnMut() -> u64, scene: &mut Scene<'_>) {
        let Some(since) = self.troubles.get(&node).map(|trouble| trouble.since) else { return };
        // Where no other node has had anything to write, one relocation is how to find out.
        let is_promising = self.others_succeed(since) || self.troubles.len() == 1 && !self.relocated;
        let Some(trouble) = self.troubles.get_mut(&node).filter(|it| it.error.class() != Class::Halt) else { return };
        if transfers.take_failed_relocation(node) {
            trouble.leaving = false;
        } else if !trouble.leaving
            && trouble.current
            && is_promising
            && scene.now >= self.next_relocation.max(since + RELOCATE_AFTER)
        {
            (trouble.leaving, self.next_relocation) = (true, scene.now + self.relocations.next(&mut self.random));
        }
        if trouble.leaving {
            let reason = format!("the sink fails on {node}: {}", trouble.error.cause());
            transfers.evacuate(node, Purpose::Recover, &reason, fresh, scene);
        }
    }

    /// A relocation's destination is ready. The failing sink is given up, so that the origin stops at once.
    pub fn hand_over(&mut self, node: NodeId, scene: &mut Scene<'_>) {
        let Some(trouble) = self.troubles.get(&node).filter(|_| scene.roster.close(node)) else { return };
        self.relocated = true;
        let reason = format!("its sink failed: {}", trouble.error.cause());
        scene.out.push(Effect::Fault(Some(node), trouble.error.clone(), Response::Relocate));
        scene.out.push(Effect::Scheduler(ToScheduler::Failed { node, reason }));
    }

    fn rebuild(&mut self, node: NodeId, transfers: &Transfers, scene: &mut Scene<'_>) {
        let (now, closed) = (scene.now, scene.roster.grants.get(&node).is_some_and(|grant| grant.closed));
        let since = self.troubles.get(&node).filter(|trouble| trouble.current).map(|trouble| trouble.since);
        let overdue = since.filter(|since| now >= *since + self.limit);
        if closed && transfers.is_relocating(node) {
            return;
        } else if overdue.is_some_and(|since| !self.others_succeed(since)) {
            return self.restart(node, scene);
        }
        let is_due =
            |trouble: &&mut Trouble| closed || overdue.is_some() || trouble.rebuild_at.is_some_and(|at| now >= at);
        match self.troubles.get_mut(&node).filter(is_due) {
            Some(trouble) => {
                (trouble.built, trouble.rebuild_at) = (now, None);
                trouble.since = if overdue.is_some() { now } else { trouble.since };
                scene.out.push(Effect::Fault(Some(node), trouble.error.clone(), Response::Rebuild));
                scene.roster.rebuild(node);
            }
            None if closed => scene.roster.rebuild(node),
            None => {}
        }
    }

    fn restart(&mut self, node: NodeId, scene: &mut Scene<'_>) {
        let Some(error) = self.troubles.get(&node).map(|trouble| trouble.error.clone()) else { return };
        scene.out.push(Effect::Fault(None, error, Response::Restart));
        self.resting_until = scene.now + self.restarts.next(&mut self.random);
        for trouble in self.troubles.values_mut() {
            (trouble.since, trouble.built) = (self.resting_until, self.resting_until);
            (trouble.rebuild_at, trouble.backoff, trouble.leaving) = (None, Backoff::SINK, false);
        }
    }
}
