//! The metrics, read off the board at each scrape. Labels hold changefeed ids, node ids and fixed words: never a table, a
//! span or an error's text.

use std::collections::BTreeMap;
use std::time::SystemTime;

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, GaugeVec, Opts, TextEncoder};

use crate::control::{Response, State, Status};
use crate::protocol::{CatchUp, MoveOutcome, MoveStep, NodeStatus, SubscriptionStatus};
use crate::runtime::Runtime;

/// A name without its prefix, what it means, and how it is read.
type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const CHANGEFEED: &[Metric<Status>] = &[
    ("changefeed_checkpoint_lag_seconds", "How far delivery is behind the source", |it| {
        Some(it.checkpoint_lag.as_secs_f64())
    }),
    ("changefeed_resolved_lag_seconds", "How far reading is behind the source", |it| {
        Some(it.resolved_lag.as_secs_f64())
    }),
    ("changefeed_checkpoint_timestamp_seconds", "The source's clock at the checkpoint", |it| {
        Some(it.checkpoint_time?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs_f64())
    }),
    ("changefeed_changes_delivered_total", "Changes that the sink has acknowledged", |it| {
        Some(it.changes_delivered as f64)
    }),
    ("changefeed_tables", "Tables that it carries", |it| Some(it.tables as f64)),
    ("changefeed_copy_rows", "Rows that the copy under way has read", |it| Some(it.copy.as_ref()?.rows as f64)),
    ("changefeed_copy_rows_left", "Rows that the copy under way has yet to read, by estimate", |it| {
        it.copy.as_ref().map(|copy| copy.estimated_rows.saturating_sub(copy.rows) as f64)
    }),
    ("source_retained_bytes", "The source's log that a changefeed keeps from being deleted", |it| {
        Some(it.retained_bytes? as f64)
    }),
];

const NODE: &[Metric<NodeStatus>] = &[
    ("node_spans", "Spans that it writes or prepares", |it| Some(it.spans as f64)),
    ("node_utilization_ratio", "The part of the time that its thread is busy", |it| Some(it.utilization)),
    ("node_sink_latency_seconds", "The longest wait for an acknowledgement", |it| Some(it.sink_latency.as_secs_f64())),
    ("node_draining", "1 while it is drained", |it| Some(it.draining.into())),
    ("node_accepting_spans", "0 while it is overloaded, cooling down, silent or drained", |it| {
        Some(it.objection.is_none().into())
    }),
    ("store_input_bytes_per_second", "What the store takes in", |it| Some(it.input_rate as f64)),
    ("store_output_bytes_per_second", "What its sinks acknowledge", |it| Some(it.output_rate as f64)),
    ("store_backlog_bytes", "What waits for its sinks", |it| {
        Some(it.subscriptions.iter().map(|it| it.backlog_bytes).sum::<usize>() as f64)
    }),
    ("store_write_backlog_bytes", "What waits for its disk", |it| Some(it.write_backlog_bytes as f64)),
    ("store_memory_bytes", "Changes in memory", |it| Some(it.memory_bytes as f64)),
    ("store_memory_budget_bytes", "The most that it should have in memory", |it| Some(it.memory_budget as f64)),
    ("store_disk_bytes", "Changes on disk", |it| Some(it.disk_bytes as f64)),
    ("store_disk_failing", "1 while writes to its disk fail", |it| Some(it.disk_failing.into())),
    ("store_initializing_subscriptions", "Subscriptions that have not heard from their source", |it| {
        Some(it.initializing as f64)
    }),
];

const SUBSCRIPTION: &[Metric<SubscriptionStatus>] = &[
    ("subscription_input_bytes_per_second", "What a store takes in for a changefeed", |it| Some(it.input_rate as f64)),
    ("subscription_backlog_bytes", "What waits in a store for a changefeed's sink", |it| Some(it.backlog_bytes as f64)),
];

/// Of all the catch-ups of one changefeed on one node.
const CATCH_UP: &[Metric<Vec<CatchUp>>] = &[
    ("catch_up_bytes_per_second", "What a catch-up or a copy takes in", |all| {
        Some(all.iter().map(|it| it.rate).sum::<u64>() as f64)
    }),
    ("catch_up_behind_seconds", "How far it is behind the live stream", |all| {
        Some(all.iter().filter_map(|it| it.behind).max()?.as_secs_f64())
    }),
    ("catch_up_left_bytes", "The source's log that it has yet to read", |all| {
        Some(all.iter().map(|it| it.offsets_left).max()? as f64)
    }),
];

#[derive(Default)]
struct Sheet(Vec<MetricFamily>);

impl Sheet {
    /// A name that ends in `_total` is a counter's. Rows with the same labels add up.
    fn add<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&str; N],
        rows: impl Iterator<Item = ([String; N], f64)>,
    ) {
        let options = Opts::new(name, help).namespace("tidemill");
        let families = match name.ends_with("_total") {
            true => CounterVec::new(options, &labels).map(|family| {
                rows.for_each(|(labels, value)| family.with_label_values(&labels).inc_by(value));
                family.collect()
            }),
            false => GaugeVec::new(options, &labels).map(|family| {
                rows.for_each(|(labels, value)| family.with_label_values(&labels).add(value));
                family.collect()
            }),
        };
        self.0.extend(families.into_iter().flatten().filter(|family| !family.get_metric().is_empty()));
    }

    fn add_all<T, const N: usize>(&mut self, metrics: &[Metric<T>], labels: [&str; N], subjects: &[([String; N], &T)]) {
        for (name, help, read) in metrics {
            self.add(name, help, labels, subjects.iter().filter_map(|(labels, it)| Some((labels.clone(), read(it)?))));
        }
    }

    fn add_changefeeds(&mut self, all: &[Status]) {
        self.add_all(CHANGEFEED, ["changefeed"], &Vec::from_iter(all.iter().map(|it| ([it.id.clone()], it))));
        let states = all.iter().flat_map(|it| {
            State::ALL.iter().map(|state| ([it.id.clone(), state.to_string()], (it.state == *state).into()))
        });
        self.add("changefeed_state", "1 for the state that it is in", ["changefeed", "state"], states);
        let blocked = all.iter().filter(|it| it.is_lagging());
        let blocked = blocked.filter_map(|it| Some(([it.id.clone(), it.blocked_by.as_ref()?.stage.to_string()], 1.0)));
        self.add(
            "changefeed_blocked",
            "1 for the stage that holds it, while it lags",
            ["changefeed", "stage"],
            blocked,
        );
    }

    fn add_nodes(&mut self, all: &[NodeStatus]) {
        self.add_all(NODE, ["node"], &Vec::from_iter(all.iter().map(|it| ([it.id.to_string()], it))));
        let (mut subscriptions, mut catch_ups) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for node in all {
            let labels = |changefeed: &String| [node.id.to_string(), changefeed.clone()];
            subscriptions.extend(node.subscriptions.iter().map(|it| (labels(&it.changefeed), it)));
            node.catch_ups.iter().for_each(|it| catch_ups.entry(labels(&it.changefeed)).or_default().push(it.clone()));
        }
        self.add_all(SUBSCRIPTION, ["node", "changefeed"], &subscriptions);
        self.add_all(
            CATCH_UP,
            ["node", "changefeed"],
            &Vec::from_iter(catch_ups.iter().map(|(labels, it)| (labels.clone(), it))),
        );
    }
}

pub(super) fn render(runtime: &Runtime) -> String {
    let (mut sheet, changefeeds, moves, tallies) =
        (Sheet::default(), runtime.changefeeds(), runtime.moves(), runtime.board().tallies());
    sheet.add("build_info", "The version", ["version"], std::iter::once(([env!("CARGO_PKG_VERSION").to_owned()], 1.0)));
    sheet.add(
        "active",
        "0 while this replica stands by",
        [],
        std::iter::once(([], runtime.check_active().is_ok().into())),
    );
    sheet.add_changefeeds(&changefeeds);
    sheet.add_nodes(&runtime.nodes());

    // A counter that appears only with its first event would hide that event from `increase`.
    let (steps, count) = (MoveStep::ALL.iter(), |tally: Option<&u64>| tally.copied().unwrap_or(0) as f64);
    let flying = |step| moves.iter().filter(|it| it.outcome.is_none() && it.step == step).count() as f64;
    sheet.add(
        "moves_in_flight",
        "Moves in each step",
        ["step"],
        steps.clone().map(|step| ([step.to_string()], flying(*step))),
    );
    let failed = steps.clone().map(|step| ([step.to_string()], count(tallies.failed_attempts.get(step))));
    sheet.add("move_attempts_failed_total", "Attempts that failed, by their step", ["step"], failed);
    let ended = steps.flat_map(|step| MoveOutcome::NAMES.iter().map(move |outcome| (*step, *outcome)));
    let ended = ended.map(|key| ([key.0.to_string(), key.1.to_owned()], count(tallies.moves.get(&key))));
    sheet.add("moves_total", "Moves that have ended, by their last step", ["step", "outcome"], ended);
    let rungs = changefeeds.iter().flat_map(|it| Response::ALL.iter().map(move |rung| (&it.id, rung)));
    let rungs = rungs.map(|(id, rung)| {
        ([id.clone(), rung.to_string()], count(tallies.responses.get(id).and_then(|it| it.get(rung))))
    });
    sheet.add("recoveries_total", "Responses to faults, by rung of the recovery ladder", ["changefeed", "rung"], rungs);
    TextEncoder::new().encode_to_string(&sheet.0).unwrap_or_default()
}
