//! Quantities, for people.

use std::time::Duration;

pub(crate) fn bytes(count: f64) -> String {
    let units = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
    match units.into_iter().find(|(_, size)| count >= f64::from(*size)) {
        Some((unit, size)) => format!("{:.1} {unit}", count / f64::from(size)),
        None => format!("{:.0} B", count.max(0.0)),
    }
}

pub(crate) fn time(time: Duration) -> String {
    match time.as_secs() {
        ..60 => format!("{:.1} s", time.as_secs_f64()),
        seconds => format!("{:#}", jiff::SignedDuration::from_secs(i64::try_from(seconds).unwrap_or(i64::MAX))),
    }
}
