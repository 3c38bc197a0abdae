//! What the replies hold. Ids and positions are strings, times are RFC 3339, and durations are in the unit that they name.

pub(super) mod changefeed;
pub(super) mod moves;
pub(super) mod node;

use std::time::{Duration, SystemTime};

fn stamp(time: SystemTime) -> String {
    format!("{:.3}", jiff::Timestamp::try_from(time).unwrap_or(jiff::Timestamp::MAX))
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

fn names<T: ToString>(items: impl IntoIterator<Item = T>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

fn name(item: Option<impl ToString>) -> Option<String> {
    item.map(|item| item.to_string())
}
