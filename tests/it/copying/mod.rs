//! Copies, resyncs, checks and verification. The tests name the faults from the field that they stand for.

mod checking;
mod cutover;
mod killed;
mod pitfalls;
mod reading;
mod simulated;
mod tables;
mod verifying;

use tidemill::{Changefeed, Runtime, Snapshot};

use crate::sql::{Db, FEED};
use crate::support::eventually;

fn copying(source: &Db, sink: &str) -> Changefeed {
    crate::sql::changefeed(source, sink).snapshot(Snapshot::Initial)
}

/// A table `g` of the numbers from 1 on, in SQL that every engine takes.
fn numbers(count: u32) -> String {
    let digit = |place| {
        format!("({}) d{place}", Vec::from_iter((0..10).map(|n| format!("SELECT {n} AS n"))).join(" UNION ALL "))
    };
    let places = 0..=(count - 1).max(1).ilog10();
    let sum = Vec::from_iter(places.clone().map(|place| format!("d{place}.n * {}", 10_u32.pow(place)))).join(" + ");
    let digits = Vec::from_iter(places.map(digit)).join(", ");
    format!("(SELECT 1 + {sum} AS g FROM {digits} WHERE {sum} < {count}) numbers")
}

/// A table of `(id, n, pad)` with rows of about a kilobyte, so that a few thousand make many chunks.
fn wide_table(name: &str, rows: u32) -> String {
    format!(
        "CREATE TABLE {name} (id int PRIMARY KEY, n int, pad text); INSERT INTO {name} SELECT g, 0, repeat('x', 1000) FROM {}",
        numbers(rows)
    )
}

/// Waits until a copy has read some rows, and checks that it has not read all.
async fn mid_copy(runtime: &Runtime) {
    let read = async || runtime.status(FEED).unwrap().copy.filter(|copy| copy.rows > 300);
    let copy = eventually("rows are copied", read).await;
    assert!(copy.tables_done < copy.tables && copy.time_left.is_some() && copy.rows_per_second > 0, "{copy:?}");
}
