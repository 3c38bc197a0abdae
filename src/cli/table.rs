//! The API's replies as text for people.

use std::collections::BTreeSet;
use std::io::Write;

use bytesize::ByteSize;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tabwriter::TabWriter;

/// Names and errors come from other systems, and must not steer a terminal or break a row. `kept` stay as they are.
pub fn harmless(text: &str, kept: &str) -> String {
    let shown =
        |c: char| if c.is_control() && !kept.contains(c) { c.escape_debug().to_string() } else { c.to_string() };
    text.chars().map(shown).collect()
}

/// Rows in aligned columns.
pub fn align<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut writer = TabWriter::new(Vec::new()).padding(2);
    for row in rows {
        let _ = writeln!(writer, "{}", row.map(|cell| harmless(&cell, "")).join("\t"));
    }
    let aligned = writer.into_inner().unwrap_or_default();
    Vec::from_iter(String::from_utf8_lossy(&aligned).lines().map(str::trim_end)).join("\n")
}

/// The items under a heading, or `none` if there are none.
pub fn table<T, const N: usize>(
    heading: [&str; N],
    items: &[T],
    none: &str,
    row: impl Fn(&T) -> [String; N],
) -> String {
    match items {
        [] => none.to_owned(),
        _ => align(std::iter::once(heading.map(str::to_owned)).chain(items.iter().map(row))),
    }
}

pub fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => text.clone(),
        Value::Array(items) if items.is_empty() => "-".to_owned(),
        Value::Array(items) => {
            let mut texts = Vec::from_iter(BTreeSet::from_iter(items.iter().map(text)));
            let more = Some(texts.drain(texts.len().min(3)..).count()).filter(|more| *more > 0);
            texts.join(",") + &more.map(|more| format!(" and {more} more")).unwrap_or_default()
        }
        other => other.to_string(),
    }
}

fn number(value: &Value, show: impl Fn(u64) -> String) -> String {
    value.as_u64().map_or_else(|| text(&Value::Null), show)
}

pub fn bytes(value: &Value) -> String {
    number(value, |bytes| ByteSize(bytes).to_string())
}

pub fn rate(value: &Value) -> String {
    number(value, |bytes| format!("{}/s", ByteSize(bytes)))
}

pub fn millis(value: &Value) -> String {
    number(value, |millis| match millis {
        ..1000 => format!("{millis}ms"),
        1000..60_000 => format!("{:.1}s", millis as f64 / 1000.0),
        _ => format!("{:#}", SignedDuration::from_secs((millis / 1000).cast_signed())),
    })
}

/// How far a time is from now, in either direction.
pub fn distance(time: &Value) -> String {
    let time = time.as_str().and_then(|time| time.parse::<Timestamp>().ok());
    millis(&time.map(|time| time.as_millisecond().abs_diff(Timestamp::now().as_millisecond())).into())
}
