//! The commands of a scenario, and how each is written.

use std::sync::Arc;
use std::time::Duration;

use super::database::Mix;
use super::fault::{Fault, Harm, SinkHarm, Target};
use super::words::{Words, bytes, duration, list, node, number, one_of, text};
use crate::config::{Ordering, unknown};
use crate::error::{Error, Result};
use crate::protocol::{MoveStep, NodeId};

const COMMANDS: [&str; 23] = [
    "cluster",
    "feed",
    "pause",
    "resume",
    "load",
    "write",
    "run",
    "settle",
    "move",
    "split",
    "merge",
    "cancel",
    "spread",
    "add-node",
    "drain",
    "undrain",
    "remove-node",
    "admit",
    "fault",
    "heal",
    "show",
    "check",
    "note",
];
const ROLES: [&str; 9] =
    ["coordinator", "scheduler", "maintainer", "move", "reader", "node", "store", "manager", "dispatcher"];
/// The messages that pass between nodes.
#[rustfmt::skip]
const KINDS: &[&str] = &[
    "Append", "Assign", "Barriers", "Borrow", "Cancel", "Charter", "Credit", "Evacuate", "Failed", "Heartbeat", "Hello", "Holding",
    "Lent", "Load", "Lost", "Members", "Move", "Moved", "Moving", "Narrow", "Order", "Place", "Placement", "Renew",
    "Report", "Revoke", "Route", "Standing", "Stop", "Stored", "Subscribe", "Survey", "Traffic", "Turn", "Unsubscribe",
    "View",
];
const STEPS: [(&str, MoveStep); 5] = [
    ("place", MoveStep::Place),
    ("prepare", MoveStep::Prepare),
    ("hand-over", MoveStep::HandOver),
    ("activate", MoveStep::Activate),
    ("release", MoveStep::Release),
];
const SWITCH: [(&str, bool); 2] = [("on", true), ("off", false)];
/// The most that one `write` may hold, and that a `load` may write in a second.
const MOST_BYTES: usize = 1 << 30;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Cluster {
    pub nodes: u32,
    pub seed: u64,
    pub memory: usize,
    pub disk: usize,
    pub capacity: Option<u64>,
    pub sample: Option<Duration>,
    pub retention: Option<Duration>,
    pub admission: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Feed {
    pub id: String,
    pub tables: Vec<Arc<str>>,
    pub ordering: Option<Ordering>,
    pub quota: Option<usize>,
    pub ack: Duration,
    pub patience: Duration,
    pub exactly_once: bool,
    pub settings: String,
}

/// Rows to write to the tables in turn.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Rows {
    pub tables: Vec<Arc<str>>,
    pub count: usize,
    pub bytes: usize,
    pub mix: Mix,
}

/// Who judges whether a node is too busy for another span.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Admit {
    Default,
    /// Nobody does.
    All,
    Only(Vec<NodeId>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Topic {
    Feeds,
    Nodes,
    Spans,
    Moves,
    Refusals,
    Faults,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Expectation {
    /// The checkpoint has never stood still for longer, and never been further behind.
    Feed { id: String, pause: Option<Duration>, lag: Option<Duration> },
    /// This many moves have chosen the node.
    Sent { node: NodeId, least: usize, most: usize },
    /// Every fault with an `at` has been set off.
    Sprung,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Command {
    Cluster(Cluster),
    Feed(Feed),
    Pause(String),
    Resume(String),
    /// This many in each second.
    Load(Rows),
    Write {
        rows: Rows,
        over: Option<Duration>,
    },
    Run(Duration),
    Settle,
    Move {
        feed: String,
        table: String,
        to: NodeId,
        from: Option<NodeId>,
        count: usize,
        force: bool,
    },
    Split {
        feed: String,
        table: String,
        parts: usize,
    },
    Merge {
        feed: String,
        table: String,
    },
    Cancel,
    Spread {
        feed: String,
        counts: Vec<u64>,
    },
    AddNode,
    Drain(NodeId),
    Undrain(NodeId),
    RemoveNode(NodeId),
    Admit(Admit),
    Fault(Option<MoveStep>, Fault),
    Heal,
    Show(Topic),
    Check(Expectation),
    Note(String),
}

impl Command {
    pub fn parse(line: &str) -> Result<Self> {
        let mut words = Words::new(line);
        let name = |words: &mut Words<'_>, what| words.word(what).map(str::to_owned);
        let (feed, table) = ("the changefeed", "the table");
        let command = match words.word("the command")? {
            "note" => return Ok(Self::Note(line.split_whitespace().skip(1).collect::<Vec<_>>().join(" "))),
            "cluster" => Self::Cluster(Cluster::parse(&mut words)?),
            "feed" => Self::Feed(Feed::parse(&mut words)?),
            "pause" => Self::Pause(name(&mut words, feed)?),
            "resume" => Self::Resume(name(&mut words, feed)?),
            "load" => Self::Load(Rows::parse(&mut words, "rate")?),
            "write" => Self::Write { rows: Rows::parse(&mut words, "rows")?, over: words.option("over", duration)? },
            "run" => Self::Run(duration(words.word("the duration")?)?),
            "settle" => Self::Settle,
            "move" => Self::Move {
                feed: name(&mut words, feed)?,
                table: name(&mut words, table)?,
                to: words.required("to", node)?,
                from: words.option("from", node)?,
                count: words.option("count", number(1..=4096))?.map_or(usize::MAX, |count| count as usize),
                force: words.option("force", one_of("value", &SWITCH))?.unwrap_or(false),
            },
            "split" => Self::Split {
                feed: name(&mut words, feed)?,
                table: name(&mut words, table)?,
                parts: words.required("parts", number(0..=4096))? as usize,
            },
            "merge" => Self::Merge { feed: name(&mut words, feed)?, table: name(&mut words, table)? },
            "cancel" => Self::Cancel,
            "spread" => {
                Self::Spread { feed: name(&mut words, feed)?, counts: words.required("spans", list(number(0..=4096)))? }
            }
            "add-node" => Self::AddNode,
            "drain" => Self::Drain(node(words.word("the node")?)?),
            "undrain" => Self::Undrain(node(words.word("the node")?)?),
            "remove-node" => Self::RemoveNode(node(words.word("the node")?)?),
            "admit" => Self::Admit(match words.word("default, all, none or a list of nodes")? {
                "default" => Admit::Default,
                "all" => Admit::All,
                "none" => Admit::Only(Vec::new()),
                nodes => Admit::Only(list(node)(nodes)?),
            }),
            "fault" => {
                let step = words.option("at", one_of("step", &STEPS))?;
                Self::Fault(step, fault(&mut words, step.is_some())?)
            }
            "heal" => Self::Heal,
            "show" => {
                let topics = [
                    ("feeds", Topic::Feeds),
                    ("nodes", Topic::Nodes),
                    ("spans", Topic::Spans),
                    ("moves", Topic::Moves),
                    ("refusals", Topic::Refusals),
                    ("faults", Topic::Faults),
                ];
                Self::Show(one_of("topic", &topics)(words.word("the topic")?)?)
            }
            "check" => Self::Check(Expectation::parse(&mut words)?),
            other => return Err(unknown("command", other, &COMMANDS)),
        };
        words.end().map(|()| command)
    }
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
            nodes: 3,
            seed: 0,
            memory: 16 << 20,
            disk: 1 << 30,
            capacity: None,
            sample: None,
            retention: None,
            admission: true,
        }
    }
}

impl Cluster {
    fn parse(words: &mut Words<'_>) -> Result<Self> {
        let default = Self::default();
        Ok(Self {
            nodes: words.option("nodes", number(1..=256))?.map_or(default.nodes, |nodes| nodes as u32),
            seed: words.option("seed", number(0..=u64::MAX))?.unwrap_or(default.seed),
            memory: words.option("memory", bytes)?.unwrap_or(default.memory),
            disk: words.option("disk", bytes)?.unwrap_or(default.disk),
            capacity: words.option("capacity", bytes)?.map(|capacity| capacity as u64),
            sample: words.option("sample", duration)?,
            retention: words.option("retention", duration)?,
            admission: words.option("admission", one_of("value", &SWITCH))?.unwrap_or(default.admission),
        })
    }
}

fn tables(names: &str) -> Result<Vec<Arc<str>>> {
    list(|name: &str| match !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        true => Ok(name.into()),
        false => Err(Error::config(format!("{name:?} is not a table's name"), "use letters, digits and underscores")),
    })(names)
}

impl Feed {
    fn parse(words: &mut Words<'_>) -> Result<Self> {
        let retry =
            words.option("retry-limit", duration)?.map(|it| format!("sink.retry-limit = \"{}ms\"\n", it.as_millis()));
        let mut settings = retry.unwrap_or_default() + "[scheduler]\n";
        for key in ["move-deadline", "switch-deadline"] {
            settings.extend(words.option(key, duration)?.map(|limit| format!("{key} = \"{}ms\"\n", limit.as_millis())));
        }
        for key in ["balance-score-threshold", "min-traffic-percentage", "max-traffic-percentage"] {
            settings.extend(words.option(key, text)?.map(|value| format!("{key} = {value}\n")));
        }
        settings
            .extend(words.option("min-balance-traffic", bytes)?.map(|rate| format!("min-balance-traffic = {rate}\n")));
        let orderings = [("transaction", Ordering::Transaction), ("table", Ordering::Table), ("key", Ordering::Key)];
        Ok(Self {
            id: words.word("the changefeed's id")?.to_owned(),
            tables: words.required("tables", tables)?,
            ordering: words.option("ordering", one_of("ordering", &orderings))?,
            quota: words.option("quota", bytes)?,
            ack: words.option("ack", duration)?.unwrap_or_default(),
            patience: words.option("patience", duration)?.unwrap_or(Duration::from_secs(10)),
            exactly_once: words.option("exactly-once", one_of("value", &SWITCH))?.unwrap_or(false),
            settings,
        })
    }
}

impl Rows {
    fn parse(words: &mut Words<'_>, count: &'static str) -> Result<Self> {
        let mixes = [("inserts", Mix::Inserts), ("rows", Mix::Rows), ("all", Mix::All), ("truncates", Mix::Truncates)];
        let rows = Self {
            tables: tables(words.word("the list of tables")?)?,
            count: words.required(count, number(0..=1_000_000))? as usize,
            bytes: words.option("row", bytes)?.unwrap_or(16),
            mix: words.option("mix", one_of("mix", &mixes))?.unwrap_or(Mix::Rows),
        };
        match rows.count.saturating_mul(rows.bytes) <= MOST_BYTES {
            true => Ok(rows),
            false => Err(Error::config("those rows come to more than 1 GiB", "write fewer or smaller ones")),
        }
    }
}

impl Expectation {
    fn parse(words: &mut Words<'_>) -> Result<Self> {
        Ok(match words.word("feed, sent or sprung")? {
            "feed" => {
                let (pause, lag) = (words.option("max-pause", duration)?, words.option("max-lag", duration)?);
                if pause.or(lag).is_none() {
                    words.check_options()?;
                    return Err(Error::config("there is nothing to check", "add max-pause=… or max-lag=…"));
                }
                Self::Feed { id: words.word("the changefeed")?.to_owned(), pause, lag }
            }
            "sent" => {
                let least = words.option("least", number(0..=1 << 20))?.unwrap_or(0) as usize;
                let most = words.option("most", number(0..=1 << 20))?.map_or(usize::MAX, |most| most as usize);
                if (least, most) == (0, usize::MAX) {
                    words.check_options()?;
                    return Err(Error::config("there is nothing to check", "add least=… or most=…"));
                }
                Self::Sent { node: node(words.word("the node")?)?, least, most }
            }
            "sprung" => Self::Sprung,
            other => return Err(unknown("check", other, &["feed", "sent", "sprung"])),
        })
    }
}

fn fault(words: &mut Words<'_>, in_move: bool) -> Result<Fault> {
    const HARMS: [&str; 16] = [
        "drop",
        "delay",
        "repeat",
        "reorder",
        "panic",
        "freeze",
        "slow",
        "kill",
        "partition",
        "throttle",
        "disk",
        "starve",
        "sink-fail",
        "sink-panic",
        "sink-stall",
        "sink-lag",
    ];
    let harm = match words.word("the kind of fault")? {
        "drop" => Harm::Drop,
        "delay" => Harm::Delay(words.required("by", duration)?),
        "repeat" => Harm::Repeat(words.required("by", duration)?),
        "reorder" => Harm::Reorder(words.required("by", duration)?),
        "panic" => Harm::Panic,
        "freeze" => Harm::Freeze,
        "slow" => Harm::Slow,
        "kill" => Harm::Kill,
        "partition" => Harm::Partition,
        "throttle" => Harm::Throttle(words.required("to", bytes)? as u64),
        "disk" => Harm::Disk,
        "starve" => Harm::Starve,
        "sink-fail" => Harm::Sink(SinkHarm::Fail),
        "sink-panic" => Harm::Sink(SinkHarm::Panic),
        "sink-stall" => Harm::Sink(SinkHarm::Stall),
        "sink-lag" => Harm::Sink(SinkHarm::Lag(words.required("by", duration)?)),
        other => return Err(unknown("fault", other, &HARMS)),
    };
    let target = match words.word("the fault's target")? {
        "all" => Target::All,
        "origin" => Target::Origin,
        "destination" => Target::Destination,
        name => node(name).map_or_else(|_| Target::Named(name.to_owned()), Target::Node),
    };
    match (&target, harm) {
        (Target::Origin | Target::Destination, _) if !in_move => {
            return Err(Error::config("only a move has an origin and a destination", "add at=STEP, or name a node"));
        }
        (Target::All | Target::Named(_), Harm::Throttle(_) | Harm::Disk | Harm::Starve) => {
            return Err(Error::config("this fault needs a node", "name one, such as n2"));
        }
        (_, Harm::Sink(_)) => {}
        (Target::Named(name), _) => {
            let role = name.split('/').next().unwrap_or_default();
            ROLES.contains(&role).then_some(()).ok_or_else(|| unknown("actor", role, &ROLES))?;
        }
        _ => {}
    }
    let mut fault = Fault { harm, target, kind: None, percent: 100, lasts: None };
    if matches!(harm, Harm::Drop | Harm::Delay(_) | Harm::Repeat(_) | Harm::Reorder(_)) {
        fault.kind = words.option("kind", |kind| {
            KINDS.contains(&kind).then(|| kind.to_owned()).ok_or_else(|| unknown("message", kind, KINDS))
        })?;
        fault.percent = words.option("percent", number(1..=100))?.unwrap_or(100) as u8;
    }
    if harm != Harm::Panic {
        fault.lasts = words.option("for", duration)?;
    }
    Ok(fault)
}
