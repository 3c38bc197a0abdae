//! A node, and what each changefeed has in its store. Rates are bytes per second.

use axum::http::uri::Authority;
use serde::Serialize;
use utoipa::ToSchema;

use super::{millis, name};
use crate::protocol::{NodeStatus, SubscriptionStatus};

#[derive(Serialize, ToSchema)]
pub struct Capture {
    id: String,
    /// True of the first node. The control plane belongs to the process, and to none of its nodes.
    is_owner: bool,
    /// The address that this server was called by.
    address: String,
    cluster_id: String,
    span_count: usize,
    /// Bytes per second that its store takes in, catch-up included.
    input_rate: u64,
    /// Bytes per second that its sinks acknowledge.
    output_rate: u64,
    /// The part of the time that its thread was busy, from 0 to 1.
    utilization: f64,
    memory_bytes: usize,
    memory_budget: usize,
    /// What waits to be written to disk.
    write_backlog_bytes: usize,
    disk_bytes: usize,
    disk_failing: bool,
    /// The subscriptions that have not heard from their source yet.
    initializing: usize,
    sink_latency_ms: u64,
    draining: bool,
    /// Why it would be sent no span.
    objection: Option<String>,
}

impl Capture {
    pub fn new(node: NodeStatus, is_owner: bool, host: &Authority, cluster_id: &str) -> Self {
        Self {
            id: node.id.to_string(),
            is_owner,
            address: host.to_string(),
            cluster_id: cluster_id.to_owned(),
            span_count: node.spans,
            input_rate: node.input_rate,
            output_rate: node.output_rate,
            utilization: node.utilization,
            memory_bytes: node.memory_bytes,
            memory_budget: node.memory_budget,
            write_backlog_bytes: node.write_backlog_bytes,
            disk_bytes: node.disk_bytes,
            disk_failing: node.disk_failing,
            initializing: node.initializing,
            sink_latency_ms: millis(node.sink_latency),
            draining: node.draining,
            objection: node.objection,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Subscription {
    node_id: String,
    changefeed: String,
    /// `live`, or how it catches up: `waiting`, `copying`, `reading`, `throttled` or `detached`.
    stage: String,
    span_count: usize,
    /// Bytes per second that the store takes in for it.
    input_rate: u64,
    /// Bytes per second that its sink acknowledges.
    output_rate: u64,
    /// What the store has for it, and its sink has not been handed.
    backlog_bytes: usize,
    resolved_ts: Option<String>,
    /// While it catches up: how far it is behind the live stream, by the source's clock.
    behind_ms: Option<u64>,
    /// The same in the source's offsets, which are bytes of its log.
    offsets_left: Option<u64>,
    sink_failing: bool,
}

impl Subscription {
    pub fn new(node: &NodeStatus, subscription: &SubscriptionStatus) -> Self {
        let catch_ups = node.catch_ups.iter().filter(|it| it.changefeed == subscription.changefeed);
        let catch_up = catch_ups.max_by_key(|it| it.offsets_left);
        Self {
            node_id: node.id.to_string(),
            changefeed: subscription.changefeed.clone(),
            stage: catch_up.map_or("live".to_owned(), |it| it.stage.to_string()),
            span_count: subscription.spans,
            input_rate: subscription.input_rate,
            output_rate: subscription.output_rate,
            backlog_bytes: subscription.backlog_bytes,
            resolved_ts: name(subscription.resolved),
            behind_ms: catch_up.and_then(|it| it.behind).map(millis),
            offsets_left: catch_up.map(|it| it.offsets_left),
            sink_failing: node.sink_errors.contains(&subscription.changefeed),
        }
    }
}
