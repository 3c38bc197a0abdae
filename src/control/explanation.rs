//! Says in plain words how a changefeed is doing, what holds it, and what to do next.

use std::fmt;
use std::time::{Duration, SystemTime};

use super::catalog::ChangefeedRecord;
use super::{Board, State, Status};
use crate::config::list;
use crate::error::{Error, ErrorKind};
use crate::protocol::{BlockedBy, MoveOutcome, MoveStatus, NodeId, NodeStatus, Stage, SubscriptionStatus};
use crate::units::{bytes, time};

/// A move that failed longer ago than this explains nothing any more.
const RECENT: Duration = Duration::from_secs(600);
/// The part of the time from which a node's thread holds its changefeeds up.
const BUSY: f64 = 0.8;
const MOVES_SHOWN: usize = 4;

/// A changefeed's situation. It prints as its findings, one on a line, and the command.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explanation {
    /// Sentences, the most important first.
    pub findings: Vec<String>,
    /// What the command is good for.
    pub advice: String,
    /// The command to run next, quoted for a shell.
    pub command: String,
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n\n{}:\n  {}", self.findings.join("\n"), self.advice, self.command)
    }
}

/// What to do, and the command for it.
type Next = (String, String);

fn command(words: &[&str]) -> String {
    // Only a NUL cannot be quoted, and no name has one.
    format!("tidemill {}", shlex::try_join(words.iter().copied()).unwrap_or_default())
}

/// A value that starts with a hyphen would be taken for a flag.
fn flag(name: &str, value: &str) -> Vec<String> {
    if value.starts_with('-') { vec![format!("{name}={value}")] } else { vec![name.to_owned(), value.to_owned()] }
}

fn on_changefeed(verb: &str, id: &str, flags: &[(&str, &str)]) -> String {
    let flags = Vec::from_iter([("-c", id)].iter().chain(flags).flat_map(|(name, value)| flag(name, value)));
    command(&Vec::from_iter(["changefeed", verb].into_iter().chain(flags.iter().map(String::as_str))))
}

struct Case<'a> {
    status: Status,
    record: &'a ChangefeedRecord,
    nodes: Vec<NodeStatus>,
    moves: Vec<MoveStatus>,
    now: SystemTime,
    findings: Vec<String>,
}

impl Board {
    pub fn explain(&self, id: &str) -> Option<Explanation> {
        let (record, status) = (self.records.get(id)?.clone(), self.statuses(Some(id)).pop()?);
        let moves = self.moves().into_iter().filter(|it| it.changefeed == id).collect();
        let mut case =
            Case { status, record: &record, nodes: self.nodes(), moves, now: self.now(), findings: Vec::new() };
        let (advice, command) = match case.status.state {
            State::Normal | State::Warning => case.running(),
            State::Stopped | State::Failed | State::Finished => case.resting(),
        };
        Some(Explanation { findings: case.findings, advice, command })
    }
}

impl Case<'_> {
    fn say(&mut self, sentence: impl fmt::Display) {
        self.findings.push(format!("{}.", sentence.to_string().trim_end_matches('.')));
    }

    fn next(&self, advice: impl Into<String>, verb: &str, flags: &[(&str, &str)]) -> Next {
        (advice.into(), on_changefeed(verb, &self.status.id, flags))
    }

    fn since(&self, moment: SystemTime) -> String {
        time(self.now.duration_since(moment).unwrap_or_default())
    }

    fn tell_error(&mut self, lead: &str, error: &Error) {
        self.say(format_args!("{lead}: {}", error.cause()));
        self.say(format_args!("To fix it: {}", error.remedy()));
    }

    fn resting(&mut self) -> Next {
        let Status { id, state, checkpoint, checkpoint_lag, error, retained_bytes, sink_uri, .. } = self.status.clone();
        let place = format!("at {checkpoint}, {} behind its source", time(checkpoint_lag));
        match &error {
            _ if state == State::Finished => self.say(format_args!("Changefeed {id} has finished at {checkpoint}")),
            Some(error) if state == State::Failed => {
                self.tell_error(&format!("Changefeed {id} has failed {place}"), error)
            }
            Some(notice) => self.tell_error(&format!("Changefeed {id} is paused {place}"), notice),
            None if sink_uri.is_none() => self
                .say(format_args!("Changefeed {id} is paused, or its host program has not subscribed. It is {place}")),
            None => self.say(format_args!("Changefeed {id} is paused {place}")),
        }
        if let Some(retained) = retained_bytes
            .filter(|retained| *retained > 0 && error.as_ref().is_none_or(|it| it.kind() != ErrorKind::HistoryGone))
        {
            self.say(format_args!("The source keeps {} of its log for it", bytes(retained as f64)));
        }
        let Some(error) = error else {
            return match state {
                State::Finished => self.next("If it is no longer needed, remove it", "remove", &[]),
                _ => self.next("To go on from its checkpoint", "resume", &[]),
            };
        };
        if let Some(change) = error.change() {
            let skip = on_changefeed("skip", &id, &[("--change", &change.version.to_string())]);
            self.findings.push(format!("To give up {change} instead, so that the sink never gets it: {skip}"));
        }
        match error.kind() {
            ErrorKind::NeedsCopy | ErrorKind::HistoryGone => {
                let names = self.record.tables.iter().map(|table| &table.name);
                let named = names.filter(|name| error.cause().contains(&name.to_string()));
                let named = error.change().map(|it| &it.table).or(named.max_by_key(|name| name.table.len()));
                let rule =
                    named.filter(|_| error.kind() == ErrorKind::NeedsCopy).map_or("*.*".to_owned(), |it| it.rule());
                self.next("To copy the rows again", "resync", &[("--table", &rule)])
            }
            _ => self.next("Once the cause is fixed", "resume", &[]),
        }
    }

    fn running(&mut self) -> Next {
        let Status { id, checkpoint, checkpoint_lag, error, blocked_by, blocked_since, .. } = self.status.clone();
        let (lag, blocker) = (time(checkpoint_lag), blocked_by.filter(|_| self.status.is_lagging()));
        match &blocker {
            Some(blocker) => {
                self.say(format_args!("Changefeed {id} is {lag} behind its source, at {checkpoint}"));
                self.tell_blocker(blocker, blocked_since.unwrap_or(self.now));
            }
            None if error.is_some() => {
                self.say(format_args!("Changefeed {id} has a warning. It is {lag} behind its source, at {checkpoint}"))
            }
            None => self.say(format_args!("Changefeed {id} keeps up: it is {lag} behind its source, at {checkpoint}")),
        }
        error.iter().for_each(|error| self.tell_error("It is retrying", error));
        let troubled = self.tell_moves();
        let concerned = |node: &&NodeStatus| {
            blocker.as_ref().is_some_and(|it| it.node == Some(node.id)) || troubled.contains(&node.id)
        };
        let sentences = Vec::from_iter(self.nodes.iter().filter(concerned).flat_map(load));
        sentences.into_iter().for_each(|sentence| self.say(sentence));
        let relief =
            self.nodes.iter().filter(|node| troubled.contains(&node.id)).find_map(|node| relief(node, |_| true));
        match blocker {
            Some(blocker) => self.remedy(&blocker),
            None if error.is_some() => {
                self.next("It goes on by itself once the cause is fixed. To see whether it has", "explain", &[])
            }
            None if !troubled.is_empty() => relief.unwrap_or_else(|| list_nodes("To see what loads each node")),
            None => self.next("Nothing needs to be done. For its details", "query", &[]),
        }
    }

    fn tell_blocker(&mut self, BlockedBy { stage, node, span, tables }: &BlockedBy, since: SystemTime) {
        let why = match stage {
            Stage::Node => "a node has not taken up its spans, or does not report",
            Stage::Source => "the source sends nothing, or cannot be reached",
            Stage::CatchUp => "it reads the source's history, and has not reached the live stream",
            Stage::Copy => "existing rows are being copied",
            Stage::Move => "a span is between two writers",
            Stage::Barrier => "a schema change waits for the other spans, or for a new table",
            Stage::SchemaChange => "the sink is carrying out a schema change",
            Stage::Sink => "the sink has not acknowledged what it was sent",
            Stage::Stopped => "it is not running",
        };
        let span = span.map(|span| format!(" in span {span} ({})", list(tables.iter()))).unwrap_or_default();
        let node = node.map(|node| format!(" on node {node}")).unwrap_or_default();
        self.say(format_args!(
            "For {} its checkpoint has been held at stage {stage}{span}{node}: {why}",
            self.since(since)
        ));
        if let Some(copy) = self.status.copy.clone() {
            let left = copy.time_left.map(|left| format!(", and about {} left", time(left))).unwrap_or_default();
            self.say(format_args!(
                "It has copied {} of about {} rows and {} of {} tables, with {} rows a second{left}",
                copy.rows, copy.estimated_rows, copy.tables_done, copy.tables, copy.rows_per_second
            ));
        }
    }

    /// Gives the destinations of those that it told of.
    fn tell_moves(&mut self) -> Vec<NodeId> {
        let is_recent = |it: &MoveStatus| self.now.duration_since(it.began).is_ok_and(|age| age < RECENT);
        let matters = |it: &&MoveStatus| match it.outcome {
            Some(MoveOutcome::RolledBack(_)) => is_recent(it),
            ref outcome => outcome.is_none(),
        };
        let told = Vec::from_iter(self.moves.iter().rev().filter(matters).take(MOVES_SHOWN).cloned());
        for status in &told {
            let left = status.deadline.map(|deadline| deadline.duration_since(self.now).unwrap_or_default());
            let left = left.map(|left| format!(", which has {} left", time(left))).unwrap_or_default();
            self.say(format_args!("Begun {} ago, {status}{left}", self.since(status.began)));
        }
        told.into_iter().flat_map(|status| status.to).collect()
    }

    fn remedy(&self, blocker: &BlockedBy) -> Next {
        let node = self.nodes.iter().find(|node| Some(node.id) == blocker.node);
        // Slowing its own catch-up costs nothing if its sink is slower still.
        let relief = node.and_then(|node| relief(node, |id| id != self.status.id || blocker.stage == Stage::Sink));
        let crowded = node.filter(|node| heaviest(node).is_some_and(|it| it.changefeed != self.status.id));
        let refuge = self.nodes.iter().filter(|node| node.objection.is_none()).min_by_key(|node| node.input_rate);
        let moving = self
            .moves
            .iter()
            .find(|it| it.outcome.is_none() && blocker.span.is_some_and(|span| it.spans.contains(&span)));
        match blocker.stage {
            Stage::Move if let Some(moving) = moving => (
                "The move ends by its deadline. To roll it back now".to_owned(),
                command(&["move", "cancel", &moving.id.to_string()]),
            ),
            _ if let Some(relief) = relief => relief,
            Stage::Source => {
                let source = self.record.definition.source.without_secrets().to_string();
                let (definition, mut words) = (&self.record.definition, vec!["check", "--source-uri", &source]);
                let rules = definition.filter.rules().join(",");
                words.extend(["--tables", &rules].into_iter().filter(|_| !rules.is_empty()));
                let password = definition.source.password().map(|_| ", with its password in TIDEMILL_SOURCE_PASSWORD");
                (format!("To check the source{}", password.unwrap_or_default()), command(&words))
            }
            _ if self.status.error.is_some() => self.next("To see what has been tried", "faults", &[]),
            Stage::CatchUp | Stage::Copy if let Some(rate) = self.record.definition.catch_up_rate => {
                let advice = format!("It is limited to {}/s. To lift that limit", bytes(rate as f64));
                self.next(advice, "update", &[("--catch-up-rate", "0")])
            }
            // A slow target is as slow from any other node.
            Stage::Sink
                if let Some((refuge, table)) = refuge.zip(blocker.tables.first())
                    && crowded.is_some_and(|node| node.utilization >= BUSY) =>
            {
                let flags = [("--table", &*table.to_string()), ("--target-node-id", &*refuge.id.to_string())];
                self.next(format!("To take the span to {}, which has room", refuge.id), "move-table", &flags)
            }
            Stage::Sink => list_nodes("Look at the target's load and locks. To see each node's rates"),
            Stage::Barrier | Stage::SchemaChange => {
                self.next("It goes on by itself. To see whether it has", "explain", &[])
            }
            _ => list_nodes("To see each node's load and progress"),
        }
    }
}

fn list_nodes(advice: &str) -> Next {
    (advice.to_owned(), command(&["node", "list"]))
}

fn heaviest(node: &NodeStatus) -> Option<&SubscriptionStatus> {
    node.subscriptions.iter().filter(|it| it.input_rate > 0).max_by_key(|it| it.input_rate)
}

/// Slows the catch-up that keeps a node's thread busy, if there is one and its changefeed `may` be slowed.
fn relief(node: &NodeStatus, may: impl Fn(&str) -> bool) -> Option<Next> {
    let cause = heaviest(node).filter(|it| node.utilization >= BUSY && may(&it.changefeed))?;
    node.catch_ups.iter().find(|it| it.changefeed == cause.changefeed)?;
    let rate = format!("{}KiB", (cause.input_rate >> 11).max(1));
    let advice = format!("To halve what the catch-up of {} takes of {}", cause.changefeed, node.id);
    Some((advice, on_changefeed("update", &cause.changefeed, &[("--catch-up-rate", &rate)])))
}

/// What speaks against a node, and the subscription that loads it most.
fn load(node: &NodeStatus) -> Vec<String> {
    let heaviest = heaviest(node).map(|it| {
        let behind =
            node.catch_ups.iter().filter(|other| other.changefeed == it.changefeed).filter_map(|it| it.behind).max();
        let behind = behind.map(|behind| format!(", catching up from {} behind", time(behind))).unwrap_or_default();
        let (own, all) = (bytes(it.input_rate as f64), bytes(node.input_rate as f64));
        format!("Of the {all}/s that {} takes in, {own}/s are for changefeed {}{behind}", node.id, it.changefeed)
    });
    node.objection.iter().map(|objection| format!("Node {objection}")).chain(heaviest).collect()
}
