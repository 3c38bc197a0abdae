//! `tidemill node`: what loads each node, and draining one.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tidemill::{Error, ErrorKind, Result};

use super::client::{Client, Remote, escape, items};
use super::table::{bytes, harmless, millis, rate, table, text};

/// How long a wait for a drain goes on without a span leaving.
const PATIENCE: Duration = Duration::from_secs(60);
const SUBSCRIPTIONS_SHOWN: usize = 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the nodes with their load, and the subscriptions that cause it.
    List,
    /// List each changefeed's load on each node, the heaviest first.
    Subscriptions,
    /// Move a node's spans away, and keep new ones off it.
    Drain {
        /// Such as n2
        node: String,
        /// Wait until it has no span; fail if none leaves for a minute
        #[arg(long)]
        wait: bool,
    },
    /// Let a drained node take spans again.
    Undrain {
        /// Such as n2
        node: String,
    },
}

pub fn run(Remote { client, command }: Remote<Command>) -> Result<()> {
    match command {
        Command::List => {
            let heaviest = client.get(&format!("subscriptions?limit={SUBSCRIPTIONS_SHOWN}"))?;
            client.print(&client.list("captures", "")?, |all| nodes(all, &heaviest));
        }
        Command::Subscriptions => client.print(&client.list("subscriptions", "")?, subscriptions),
        Command::Drain { node, wait } => {
            client.print(&drain(&client, &node, wait)?, |reply| match reply["current_table_count"].as_u64() {
                Some(0) => format!("{node} is drained."),
                _ => format!("{node} is draining; spans left on it: {}.", reply["current_table_count"]),
            });
        }
        Command::Undrain { node } => {
            let reply = client.post(&format!("captures/{}/undrain", escape(&node)), &json!({}))?;
            client.print(&reply, |_| format!("{node} takes spans again."));
        }
    }
    Ok(())
}

fn drain(client: &Client, node: &str, wait: bool) -> Result<Value> {
    let (mut fewest, mut since) = (u64::MAX, Instant::now());
    loop {
        let reply = client.post(&format!("captures/{}/drain", escape(node)), &json!({}))?;
        match reply["current_table_count"].as_u64().filter(|left| wait && *left > 0) {
            None => return Ok(reply),
            Some(left) if left < fewest => (fewest, since) = (left, Instant::now()),
            Some(left) if since.elapsed() > PATIENCE => {
                let cause = format!("{node} still has {left} spans, and none has left for {PATIENCE:?}");
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    cause,
                    "see why with `tidemill move decisions`; it goes on draining",
                ));
            }
            Some(_) => {}
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn nodes(all: &Value, heaviest: &Value) -> String {
    let heading = ["NODE", "STATE", "SPANS", "BUSY", "IN", "OUT", "MEMORY", "DISK", "SINK LATENCY"];
    let mut parts = vec![table(heading, items(all), "There are no nodes.", |it| {
        let state = match (it["draining"] == true, it["objection"].is_null()) {
            (true, _) => "draining",
            (false, true) => "ready",
            (false, false) => "unfit",
        };
        [
            text(&it["id"]),
            state.to_owned(),
            text(&it["span_count"]),
            format!("{:.0}%", it["utilization"].as_f64().unwrap_or(0.0) * 100.0),
            rate(&it["input_rate"]),
            rate(&it["output_rate"]),
            bytes(&it["memory_bytes"]),
            bytes(&it["disk_bytes"]),
            millis(&it["sink_latency_ms"]),
        ]
    })];
    let objections =
        Vec::from_iter(items(all).iter().filter_map(|it| it["objection"].as_str()).map(|it| harmless(it, "")));
    parts.extend((!objections.is_empty()).then(|| objections.join("\n")));
    parts.extend((!items(heaviest).is_empty()).then(|| subscriptions(heaviest)));
    if heaviest["total"].as_u64() > Some(SUBSCRIPTIONS_SHOWN as u64) {
        parts.push(format!("`tidemill node subscriptions` lists all {}.", heaviest["total"]));
    }
    parts.join("\n\n")
}

fn subscriptions(all: &Value) -> String {
    let heading = ["NODE", "CHANGEFEED", "STAGE", "SPANS", "IN", "OUT", "BACKLOG", "BEHIND", "LEFT"];
    table(heading, items(all), "There are no subscriptions.", |it| {
        [
            text(&it["node_id"]),
            text(&it["changefeed"]),
            text(&it["stage"]),
            text(&it["span_count"]),
            rate(&it["input_rate"]),
            rate(&it["output_rate"]),
            bytes(&it["backlog_bytes"]),
            millis(&it["behind_ms"]),
            bytes(&it["offsets_left"]),
        ]
    })
}
