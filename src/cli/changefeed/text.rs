//! What the `changefeed` commands print for people.

use serde_json::Value;

use crate::cli::client::items;
use crate::cli::table::{align, bytes, distance, harmless, millis, rate, table, text};

fn blocker(blocker: &Value) -> String {
    if blocker.is_null() {
        return text(blocker);
    }
    let part = |lead: &str, value: &Value| Some(text(value)).filter(|it| it != "-").map(|it| format!(" {lead} {it}"));
    let parts = [part("of", &blocker["tables"]), part("in", &blocker["span_id"]), part("on", &blocker["node_id"])];
    format!(
        "{}{} for {}",
        text(&blocker["stage"]),
        String::from_iter(parts.into_iter().flatten()),
        distance(&blocker["since"])
    )
}

pub fn list(all: &Value) -> String {
    let heading = ["ID", "STATE", "LAG", "CHECKPOINT", "TABLES", "DELIVERED", "RETAINED", "BLOCKED BY"];
    table(heading, items(all), "There are no changefeeds.", |it| {
        [
            text(&it["id"]),
            text(&it["state"]),
            millis(&it["checkpoint_lag_ms"]),
            text(&it["checkpoint_tso"]),
            text(&it["table_count"]),
            text(&it["changes_delivered"]),
            bytes(&it["retained_bytes"]),
            blocker(&it["blocked_by"]),
        ]
    })
}

fn change(it: &Value) -> String {
    format!("the {} on {} with version {}", text(&it["op"]), text(&it["table"]), text(&it["version"]))
}

pub fn detail(it: &Value) -> String {
    let place = |position: &str, lag: &str| format!("{} ({} behind)", text(&it[position]), millis(&it[lag]));
    let copy = Some(&it["copy"]).filter(|copy| !copy.is_null()).map(|copy| {
        let [rows, all_rows, tables, all_tables] =
            ["rows", "estimated_rows", "tables_done", "tables"].map(|key| &copy[key]);
        format!("{rows}/{all_rows} rows, {tables}/{all_tables} tables, {} rows/s", copy["rows_per_second"])
    });
    let mut rows = vec![
        ("id", text(&it["id"])),
        ("state", text(&it["state"])),
        ("source", text(&it["source_uri"])),
        ("sink", it["sink_uri"].as_str().unwrap_or("the host program").to_owned()),
        ("tables", text(&it["table_count"])),
        ("checkpoint", place("checkpoint_ts", "checkpoint_lag_ms")),
        ("resolved", place("resolved_ts", "resolved_lag_ms")),
        ("target", text(&it["target_ts"])),
        ("delivered", text(&it["changes_delivered"])),
        ("retained", bytes(&it["retained_bytes"])),
        ("catch-up rate", rate(&it["catch_up_rate"])),
        ("copy", text(&copy.into())),
        ("blocked by", blocker(&it["blocked_by"])),
        ("error", text(&it["error"]["message"])),
        ("settings", text(&it["config"])),
    ];
    let skipped = it["skipped"].as_array().into_iter().flatten();
    rows.extend(
        skipped
            .map(|skip| ("skipped", format!("{} at {}: {}", change(skip), text(&skip["time"]), text(&skip["cause"])))),
    );
    align(
        rows.into_iter()
            .filter(|(_, value)| !matches!(&**value, "-" | "{}"))
            .map(|(key, value)| [key.to_owned(), value]),
    )
}

/// `flags` lead a command to the server that was asked.
pub fn explanation(it: &Value, flags: &str) -> String {
    let complete = |line: String| {
        let is_remote = ["changefeed", "node", "move"].iter().any(|noun| line.contains(&format!("tidemill {noun} ")));
        // A finding ends in a full stop, unless it ends in a command.
        harmless(&line, "") + if is_remote && !line.ends_with('.') { flags } else { "" }
    };
    let findings = Vec::from_iter(it["findings"].as_array().into_iter().flatten().map(text).map(complete));
    format!("{}\n\n{}:\n  {}", findings.join("\n"), text(&it["advice"]), complete(text(&it["command"])))
}

pub fn skipped(skip: &Value) -> String {
    harmless(&format!("Skipped {}, and resumed. The sink will never get that change.", change(skip)), "")
}

pub fn spans(all: &Value) -> String {
    table(["SPAN", "NODE", "KEYS", "TABLES"], items(all), "It has no spans while it is not running.", |it| {
        let [first, last] = ["first_hash", "last_hash"].map(|key| it[key].as_f64().unwrap_or(0.0));
        let mut tables = text(&it["tables"]);
        if let Some(count) = it["table_count"].as_u64().filter(|count| *count > 3) {
            tables = format!("{} and {} more", text(&it["tables"][0]), count - 1);
        }
        [text(&it["id"]), text(&it["node_id"]), format!("{:.0}%", (last - first) / f64::from(u32::MAX) * 100.0), tables]
    })
}

pub fn faults(all: &Value) -> String {
    table(["AGO", "CHANGEFEED", "NODE", "RESPONSE", "TIMES", "ERROR"], items(all), "There have been no faults.", |it| {
        let [changefeed, node, response, count, message] =
            ["changefeed", "node_id", "response", "count", "message"].map(|key| text(&it[key]));
        [distance(&it["time"]), changefeed, node, response, count, message]
    })
}
