//! A changefeed, in TiCDC's fields and ours.

use axum::http::uri::Authority;
use serde::Serialize;
use utoipa::ToSchema;

use super::{millis, name, names, stamp};
use crate::api::failure::code;
use crate::change::ChangeName;
use crate::config::{ExistingRows, json};
use crate::control::{self, Description, State, Status};
use crate::runtime::Runtime;

#[derive(Serialize, ToSchema)]
pub struct Summary {
    id: String,
    /// Always `default`.
    keyspace: &'static str,
    /// `normal`, `warning`, `stopped`, `failed` or `finished`.
    state: String,
    source_uri: String,
    /// None where the host program subscribes.
    sink_uri: Option<String>,
    table_count: usize,
    /// The stored checkpoint, as a position in the source's log.
    checkpoint_tso: String,
    /// All that was committed up to this time, by the source's clock, is delivered.
    checkpoint_time: Option<String>,
    /// Near zero on an idle, healthy source.
    checkpoint_lag_ms: u64,
    /// How far the reading of the source is behind.
    resolved_lag_ms: u64,
    /// Since it was last started.
    changes_delivered: u64,
    /// How much of the source's log it keeps from being deleted, if the source can tell.
    retained_bytes: Option<u64>,
    /// None while it keeps up.
    blocked_by: Option<BlockedBy>,
    copy: Option<Copy>,
    error: Option<RunningError>,
}

impl Summary {
    pub fn new(runtime: &Runtime, status: Status) -> Self {
        Self {
            keyspace: "default",
            state: status.state.to_string(),
            table_count: status.tables,
            checkpoint_tso: status.checkpoint.to_string(),
            checkpoint_time: status.checkpoint_time.map(stamp),
            checkpoint_lag_ms: millis(status.checkpoint_lag),
            resolved_lag_ms: millis(status.resolved_lag),
            changes_delivered: status.changes_delivered,
            retained_bytes: status.retained_bytes,
            blocked_by: BlockedBy::of(&status),
            error: RunningError::of(runtime, &status),
            copy: status.copy.map(|copy| Copy {
                tables: copy.tables,
                tables_done: copy.tables_done,
                rows: copy.rows,
                estimated_rows: copy.estimated_rows,
                rows_per_second: copy.rows_per_second,
                time_left_ms: copy.time_left.map(millis),
            }),
            id: status.id,
            source_uri: status.source_uri,
            sink_uri: status.sink_uri,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct BlockedBy {
    /// `source`, `catch-up`, `copy`, `barrier`, `schema-change`, `move`, `sink`, `node` or `stopped`.
    stage: String,
    node_id: Option<String>,
    span_id: Option<String>,
    /// The first few.
    tables: Vec<String>,
    since: Option<String>,
}

impl BlockedBy {
    fn of(status: &Status) -> Option<Self> {
        status.blocked_by.as_ref().filter(|_| status.is_lagging()).map(|it| Self {
            stage: it.stage.to_string(),
            node_id: name(it.node),
            span_id: name(it.span),
            tables: names(&it.tables),
            since: status.blocked_since.map(stamp),
        })
    }
}

#[derive(Serialize, ToSchema)]
pub struct Copy {
    tables: usize,
    tables_done: usize,
    rows: u64,
    estimated_rows: u64,
    rows_per_second: u64,
    time_left_ms: Option<u64>,
}

#[derive(Serialize, ToSchema)]
pub struct RunningError {
    /// None if it is from before the server started.
    time: Option<String>,
    /// The node, if it was one in particular.
    addr: Option<String>,
    code: &'static str,
    message: String,
    /// The one change that is at fault, which can be skipped.
    change: Option<Change>,
}

impl RunningError {
    fn of(runtime: &Runtime, status: &Status) -> Option<Self> {
        let error = status.error.as_ref()?;
        let fault = runtime.faults(&status.id).into_iter().rfind(|fault| fault.error == *error);
        Some(Self {
            time: fault.as_ref().map(|fault| stamp(fault.time)),
            addr: name(fault.and_then(|fault| fault.node)),
            code: code(error),
            message: error.to_string(),
            change: error.change().map(Change::from),
        })
    }
}

#[derive(Serialize, ToSchema)]
pub struct Change {
    table: String,
    op: String,
    version: String,
}

impl From<&ChangeName> for Change {
    fn from(change: &ChangeName) -> Self {
        Self { table: change.table.to_string(), op: change.op.clone(), version: change.version.to_string() }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Skip {
    #[serde(flatten)]
    change: Change,
    cause: String,
    time: String,
}

impl From<control::Skip> for Skip {
    fn from(skip: control::Skip) -> Self {
        Self { change: Change::from(&skip.change), cause: skip.cause, time: stamp(skip.time) }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Detail {
    #[serde(flatten)]
    summary: Summary,
    create_time: Option<String>,
    start_ts: String,
    target_ts: Option<String>,
    checkpoint_ts: String,
    resolved_ts: String,
    /// From this position on the sink has the tables as the source had them. It is known when all copies are made.
    consistent_from: Option<String>,
    #[schema(value_type = String)]
    on_existing_rows: ExistingRows,
    catch_up_rate: Option<u64>,
    /// The settings that were given, as `replica_config` takes them.
    #[schema(value_type = Object)]
    config: serde_json::Value,
    /// For each setting that has no effect, why not.
    warnings: Vec<String>,
    /// The changes that were given up.
    skipped: Vec<Skip>,
    task_status: Vec<Task>,
    maintainer_addr: String,
}

#[derive(Serialize, ToSchema)]
pub struct Task {
    capture_id: String,
    span_count: usize,
}

impl Detail {
    pub fn new(runtime: &Runtime, status: Status, description: Description, host: &Authority) -> Self {
        let tasks = runtime.nodes().into_iter().filter_map(|node| {
            let subscription = node.subscriptions.iter().find(|it| it.changefeed == status.id)?;
            Some(Task { capture_id: node.id.to_string(), span_count: subscription.spans })
        });
        Self {
            create_time: description.created.map(stamp),
            start_ts: description.start.to_string(),
            target_ts: name(description.target),
            checkpoint_ts: status.checkpoint.to_string(),
            resolved_ts: status.resolved.to_string(),
            consistent_from: name(status.consistent_from),
            on_existing_rows: description.existing_rows,
            catch_up_rate: description.catch_up_rate,
            config: json::from_toml(&description.settings),
            warnings: description.warnings,
            skipped: description.skipped.into_iter().map(Skip::from).collect(),
            task_status: tasks.collect(),
            maintainer_addr: host.to_string(),
            summary: Summary::new(runtime, status),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Brief {
    state: String,
    resolved_ts: String,
    checkpoint_ts: String,
    checkpoint_lag_ms: u64,
    blocked_by: Option<BlockedBy>,
    /// Why it has failed.
    last_error: Option<RunningError>,
    /// What it is retrying, or is paused at.
    last_warning: Option<RunningError>,
}

impl Brief {
    pub fn new(runtime: &Runtime, status: Status) -> Self {
        let mut error = RunningError::of(runtime, &status);
        Self {
            state: status.state.to_string(),
            resolved_ts: status.resolved.to_string(),
            checkpoint_ts: status.checkpoint.to_string(),
            checkpoint_lag_ms: millis(status.checkpoint_lag),
            blocked_by: BlockedBy::of(&status),
            last_error: error.take_if(|_| status.state == State::Failed),
            last_warning: error,
        }
    }
}

/// As in TiCDC, its `_ts` fields are times.
#[derive(Serialize, ToSchema)]
pub struct Synced {
    synced: bool,
    sink_checkpoint_ts: String,
    puller_resolved_ts: String,
    last_synced_ts: String,
    now_ts: String,
    info: String,
}

impl Synced {
    pub fn new(runtime: &Runtime, status: &Status, doubt: Option<String>) -> Self {
        let now = runtime.board().now();
        let delivered = stamp(status.checkpoint_time.unwrap_or(now));
        Self {
            synced: doubt.is_none(),
            sink_checkpoint_ts: delivered.clone(),
            puller_resolved_ts: stamp(now.checked_sub(status.resolved_lag).unwrap_or(now)),
            last_synced_ts: delivered,
            now_ts: stamp(now),
            info: doubt.unwrap_or_else(|| "all that was committed before this call is delivered".to_owned()),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Explanation {
    state: String,
    checkpoint_lag_ms: u64,
    blocked_by: Option<BlockedBy>,
    /// Sentences, the most important first.
    findings: Vec<String>,
    /// What the command is good for.
    advice: String,
    /// The command to run next.
    command: String,
}

impl Explanation {
    pub fn new(status: &Status, control::Explanation { findings, advice, command }: control::Explanation) -> Self {
        let (state, checkpoint_lag_ms) = (status.state.to_string(), millis(status.checkpoint_lag));
        Self { state, checkpoint_lag_ms, blocked_by: BlockedBy::of(status), findings, advice, command }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Sample {
    time: String,
    checkpoint_lag_ms: u64,
    changes_per_second: f64,
}

impl From<control::Sample> for Sample {
    fn from(sample: control::Sample) -> Self {
        let changes_per_second = (sample.rate * 10.0).round() / 10.0;
        Self { time: stamp(sample.time), checkpoint_lag_ms: millis(sample.lag), changes_per_second }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Fault {
    time: String,
    changefeed: String,
    node_id: Option<String>,
    /// `retry`, `rebuild`, `relocate`, `restart` or `halt`.
    response: String,
    /// How many times in a row.
    count: u64,
    code: &'static str,
    message: String,
}

impl Fault {
    pub fn new(changefeed: &str, fault: control::Fault) -> Self {
        Self {
            time: stamp(fault.time),
            changefeed: changefeed.to_owned(),
            node_id: name(fault.node),
            response: fault.response.to_string(),
            count: fault.count,
            code: code(&fault.error),
            message: fault.error.to_string(),
        }
    }
}
