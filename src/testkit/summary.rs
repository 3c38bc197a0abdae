//! A run at one moment, in lines for people.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::command::Topic;
use super::monitor::Monitor;
use crate::control::{ControlEvent, ControlEventKind, Fault};
use crate::protocol::{MoveOutcome, MoveStatus, NodeId};
use crate::runtime::Runtime;

/// What there is to see at one step of a run.
pub struct Scene<'a> {
    /// The time since it began.
    pub now: Duration,
    /// What the scenario's last `note` said.
    pub note: &'a str,
    /// The runtime that it runs on.
    pub runtime: &'a Runtime,
    pub(super) monitor: &'a Monitor,
    /// Those since the last note.
    pub(super) events: &'a [ControlEvent],
}

fn time(time: Duration) -> String {
    match time.as_secs() {
        3600.. => format!("{}h{:02}m", time.as_secs() / 3600, time.as_secs() / 60 % 60),
        _ => format!("{:.1}s", time.as_secs_f64()),
    }
}

fn nodes(nodes: &[NodeId]) -> String {
    let distinct: BTreeSet<_> = nodes.iter().collect();
    if distinct.is_empty() {
        "?".to_owned()
    } else {
        distinct.iter().map(|n| n.to_string()).collect::<Vec<_>>().join("+")
    }
}

fn describe(status: &MoveStatus) -> String {
    let kind = status.kind;
    let took = time(status.took.unwrap_or_default());
    let state = match &status.outcome {
        None => format!("in step {}", status.step),
        Some(MoveOutcome::Done) if status.attempts.is_empty() => format!("done in {took}"),
        Some(MoveOutcome::Done) => format!("re-targeted, done in {took}"),
        Some(MoveOutcome::RolledBack(reason)) => format!("rolled back after {took}: {reason}"),
        Some(MoveOutcome::Refused(reason)) => format!("refused: {reason}"),
        Some(MoveOutcome::Cancelled) => format!("cancelled after {took}"),
        Some(MoveOutcome::Interrupted) => format!("interrupted after {took}"),
    };
    let failed = status.attempts.iter().map(|attempt| format!(" [{} failed in {}]", nodes(&attempt.to), attempt.step));
    let (feed, from, to) = (&status.changefeed, nodes(&status.from), nodes(&status.to));
    format!("{feed} {kind} {from} > {to}{}: {state}", failed.collect::<String>())
}

impl Scene<'_> {
    /// Each changefeed's state, its lag, and the longest that its checkpoint has stood still.
    pub fn feeds(&self) -> Vec<String> {
        let lines = self.runtime.changefeeds().into_iter().filter_map(|status| {
            let (feed, state) = (self.monitor.feeds.get(&status.id)?, status.state.to_string());
            let (lag, worst, pause) = (time(feed.lag), time(feed.worst_lag), time(feed.worst_pause));
            let (id, changes, repeats) = (status.id, feed.delivery.changes, feed.delivery.repeats);
            Some(format!(
                "{id}  {state:<7}  lag {lag:>6}  worst {worst:>6}  longest pause {pause:>5}  \
                 {changes:>5} changes  {repeats} repeated"
            ))
        });
        lines.collect()
    }

    /// Each node's load, and why it would be sent no span.
    pub fn nodes(&self) -> Vec<String> {
        let lines = self.runtime.nodes().into_iter().map(|node| {
            let (input, output, busy) = (node.input_rate >> 10, node.output_rate >> 10, node.utilization * 100.0);
            let (id, spans, objection) = (node.id, node.spans, node.objection.unwrap_or_default());
            let line = format!("{id}  {spans:>2} spans  in {input:>4} KiB/s  out {output:>4} KiB/s  busy {busy:>3.0}%");
            format!("{line}  {objection}").trim_end().to_owned()
        });
        lines.collect()
    }

    /// How many spans each changefeed has on each node.
    pub fn spans(&self) -> Vec<String> {
        let lines = self.monitor.feeds.keys().map(|id| {
            let mut counts = BTreeMap::new();
            self.runtime.spans(id).iter().for_each(|span| *counts.entry(span.node).or_insert(0) += 1);
            counts.iter().fold(format!("{id} "), |line, (node, count)| format!("{line} {node}={count}"))
        });
        lines.collect()
    }

    /// The moves that have changed since the last note, oldest first.
    pub fn moves(&self) -> Vec<String> {
        self.moved().into_iter().map(describe).collect()
    }

    pub(super) fn moved(&self) -> Vec<&MoveStatus> {
        let moves = self.events.iter().filter_map(|event| match &event.kind {
            ControlEventKind::Move(status) => Some((status.id, &**status)),
            _ => None,
        });
        moves.collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// The Scheduler's first refusal since the last note, for each changefeed and node.
    pub fn refusals(&self) -> Vec<String> {
        let mut seen = BTreeSet::new();
        let lines = self.events.iter().filter_map(|event| match &event.kind {
            ControlEventKind::Refused { changefeed, node, reason } if seen.insert((changefeed, node)) => {
                Some(format!("{changefeed}: {reason}"))
            }
            _ => None,
        });
        lines.collect()
    }

    /// Each changefeed's faults, and the responses to them.
    pub fn faults(&self) -> Vec<String> {
        let line = |id: &str, Fault { node, error, response, count, .. }| {
            let node = node.map(|node| format!(" on {node}")).unwrap_or_default();
            format!("{id} {}{node} x{count}: {}", format!("{response:?}").to_lowercase(), error.cause())
        };
        self.monitor
            .feeds
            .keys()
            .flat_map(|id| self.runtime.faults(id).into_iter().map(move |it| line(id, it)))
            .collect()
    }

    pub(super) fn show(&self, topic: Topic) -> Vec<String> {
        let lines = match topic {
            Topic::Feeds => self.feeds(),
            Topic::Nodes => self.nodes(),
            Topic::Spans => self.spans(),
            Topic::Moves => self.moves(),
            Topic::Refusals => self.refusals(),
            Topic::Faults => self.faults(),
        };
        if lines.is_empty() { vec![format!("no {topic:?}").to_lowercase()] } else { lines }
    }
}

impl std::fmt::Debug for Scene<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Scene").field("now", &self.now).field("note", &self.note).finish_non_exhaustive()
    }
}
