//! The checks that are made after every step, and the demand for convergence at the end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use super::command::Cluster;
use super::delivery::{Delivery, Fact};
use super::journal::Journal;
use super::spy::Spy;
use super::violation::{Check, Violation};
use crate::actor::Time;
use crate::change::{Position, TableName};
use crate::control::{State, Status};
use crate::protocol::{MoveId, MoveStatus, MoveStep};
use crate::runtime::Runtime;

/// A deadline is noticed at a tick, and a Maintainer gives a silent Move some time before it acts in its place.
const GRACE: Duration = Duration::from_secs(2);
/// Longer than the silence after which an actor counts as lost.
const STUCK: Duration = Duration::from_secs(7);

type Verdict = Result<(), Violation>;

pub(super) struct FeedWatch {
    pub delivery: Delivery,
    pub tables: Vec<TableName>,
    /// The age of the oldest change that the sink has not acknowledged, now and at worst.
    pub lag: Duration,
    pub worst_lag: Duration,
    /// The longest that the stored checkpoint stood still while it was behind.
    pub worst_pause: Duration,
    checkpoint: Position,
    still_since: Time,
    /// Since when it has also claimed that nothing is wrong.
    quiet_since: Time,
}

impl FeedWatch {
    pub fn new(delivery: Delivery, tables: Vec<TableName>, now: Time) -> Self {
        let (lag, worst_lag, worst_pause, checkpoint) = Default::default();
        Self { delivery, tables, lag, worst_lag, worst_pause, checkpoint, still_since: now, quiet_since: now }
    }
}

pub(super) struct Monitor {
    spy: Arc<Spy>,
    cluster: Cluster,
    /// Whether time is virtual, so that lateness is the runtime's fault and not the machine's.
    timed: bool,
    pub journal: Journal,
    pub feeds: BTreeMap<String, FeedWatch>,
    /// Each move's attempt and step, with the first deadline that it gave for them.
    steps: BTreeMap<MoveId, ((usize, MoveStep), SystemTime)>,
    /// When a changefeed's control plane was last kept from running, so that it could not act on a deadline.
    excused: BTreeMap<String, SystemTime>,
}

impl Monitor {
    pub fn new(spy: Arc<Spy>, cluster: Cluster, timed: bool) -> Self {
        let (journal, feeds, steps, excused) = Default::default();
        Self { spy, cluster, timed, journal, feeds, steps, excused }
    }

    pub fn check(&mut self, runtime: &Runtime) -> Verdict {
        self.spy.storm.lock().take().map_or(Ok(()), |storm| Err(Check::Convergence.fails(storm)))?;
        // Read before the facts are taken, so that every acknowledgement behind a checkpoint is among them.
        let statuses = runtime.changefeeds();
        let facts = std::mem::take(&mut *self.spy.facts.lock());
        let stored = statuses.iter().map(|status| {
            (
                Some(status.id.as_str().into()),
                Fact::Passed { what: "the stored checkpoint", position: status.checkpoint },
            )
        });
        facts.into_iter().chain(stored).try_for_each(|(changefeed, fact)| self.learn(changefeed, fact))?;
        statuses.iter().try_for_each(|status| self.check_status(status, runtime))?;
        if self.timed {
            let moves = runtime.moves();
            moves.iter().filter(|status| status.outcome.is_none()).try_for_each(|status| self.check_move(status))?;
        }
        // Credit that was given before the budget filled up is still honoured.
        let (memory, disk) = (self.cluster.memory * 3 / 2 + 2 * self.spy.largest.load(Relaxed), self.cluster.disk);
        runtime.nodes().iter().try_for_each(|node| {
            Check::BoundedMemory.demand(node.memory_bytes <= memory && node.disk_bytes <= disk, || {
                let (id, in_memory, on_disk) = (node.id, node.memory_bytes, node.disk_bytes);
                format!(
                    "{id} has {in_memory} bytes in memory and {on_disk} on disk; its bounds are {memory} and {disk}"
                )
            })
        })
    }

    fn learn(&mut self, changefeed: Option<Arc<str>>, fact: Fact) -> Verdict {
        let Some(id) = changefeed else {
            let Fact::Passed { what, position } = fact else { return Ok(()) };
            let all: Vec<Arc<str>> = self.feeds.keys().map(|id| id.as_str().into()).collect();
            return all.into_iter().try_for_each(|id| self.learn(Some(id), Fact::Passed { what, position }));
        };
        let Some(feed) = self.feeds.get_mut(&*id) else { return Ok(()) };
        let learned = feed.delivery.learn(fact, &self.journal);
        learned.map_err(|Violation { check, detail }| check.fails(format!("changefeed {id}: {detail}")))
    }

    fn check_status(&mut self, status: &Status, runtime: &Runtime) -> Verdict {
        let (Some(feed), clock) = (self.feeds.get_mut(&status.id), &self.spy.clock) else { return Ok(()) };
        let (now, id) = (clock.now(), &status.id);
        let age = feed.delivery.owed(&self.journal).map_or(0, |owed| clock.unix_micros() - owed.commit_micros);
        feed.lag = Duration::from_micros(age.max(0).cast_unsigned());
        feed.worst_lag = feed.worst_lag.max(feed.lag);

        let behind = self.journal.entries.last().is_some_and(|last| status.checkpoint < last.change.version.position);
        if status.state == State::Stopped {
            feed.still_since = now;
        }
        feed.worst_pause = feed.worst_pause.max(now - feed.still_since);
        if std::mem::replace(&mut feed.checkpoint, status.checkpoint) != status.checkpoint || !behind {
            feed.still_since = now;
        }
        let faults = self.spy.faults.lock();
        if faults.holds(&format!("maintainer/{id}/")) || faults.holds("coordinator") {
            self.excused.insert(id.clone(), clock.calendar(now));
        }
        let admits = status.state != State::Normal || runtime.board().has_blocker(id);
        if admits || feed.still_since == now || faults.holds("coordinator") {
            feed.quiet_since = now;
        }
        Check::HonestStatus.demand(!self.timed || now <= feed.quiet_since + STUCK, || {
            format!(
                "changefeed {id} has stood at {} for {STUCK:?}, as normal and blocked by nothing",
                status.checkpoint
            )
        })
    }

    fn check_move(&mut self, status: &MoveStatus) -> Verdict {
        let (MoveStatus { id, step, .. }, now) = (status, self.spy.clock.calendar(self.spy.clock.now()));
        let Some(mut deadline) = status.deadline else {
            return Err(Check::Deadline.fails(format!("{id} has no deadline in step {step}")));
        };
        let mark = (status.attempts.len(), *step);
        match self.steps.get(id).filter(|(known, _)| *known == mark) {
            // Only a destination that is catching up may be given more time.
            Some((_, first)) if *step != MoveStep::Prepare => deadline = *first,
            _ => drop(self.steps.insert(*id, (mark, deadline))),
        }
        let due = self.excused.get(&status.changefeed).map_or(deadline, |excused| deadline.max(*excused));
        Check::Deadline
            .demand(now <= due + GRACE, || format!("{id} is in step {step} over {GRACE:?} after its deadline"))
    }

    /// What has not come to rest yet.
    pub fn unrest(&mut self, runtime: &Runtime) -> Option<String> {
        let last = self.journal.entries.last().map_or(Position::ZERO, |last| last.change.version.position);
        let (nodes, mut owned) = (runtime.nodes(), BTreeMap::new());
        for (id, feed) in &self.feeds {
            let status = runtime.status(id);
            if !status.as_ref().is_some_and(|status| status.state == State::Normal && status.checkpoint >= last) {
                return Some(format!("changefeed {id} has not reached {last} as normal: {status:?}"));
            }
            let spans = runtime.spans(id);
            spans.iter().for_each(|span| *owned.entry(span.node).or_insert(0) += 1);
            for table in &feed.tables {
                let mut parts: Vec<_> = spans.iter().filter(|span| span.tables.contains(table)).collect();
                parts.sort_by_key(|span| *span.hashes.start());
                let covered = parts.iter().try_fold(0, |next, span| {
                    (u64::from(*span.hashes.start()) == next).then_some(u64::from(*span.hashes.end()) + 1)
                });
                if covered != Some(1 << 32) {
                    return Some(format!(
                        "in changefeed {id}, {table} does not have one owner for each key: {parts:?}"
                    ));
                }
            }
        }
        if let Some(status) = runtime.moves().iter().find(|status| status.outcome.is_none()) {
            return Some(format!("{} is still in step {}", status.id, status.step));
        }
        for node in &nodes {
            let spans = owned.remove(&node.id).unwrap_or(0);
            if (node.spans, node.memory_bytes, node.disk_bytes) != (spans, 0, 0) {
                return Some(format!("{} should hold {spans} spans and no changes: {node:?}", node.id));
            }
        }
        owned.keys().next().map(|node| format!("{node} owns spans, and is no member"))
    }
}
