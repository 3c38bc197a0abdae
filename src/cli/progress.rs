//! A copy's progress on standard error: a bar on a terminal, and elsewhere a line now and then.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use tidemill::{CopyProgress, Runtime};

use super::say;

const FRAME: Duration = Duration::from_millis(200);
const LINE_INTERVAL: Duration = Duration::from_secs(5);
const WIDTH: u64 = 16;

/// Shows the changefeed's copies for as long as `work` takes.
pub async fn beside<T>(runtime: &Runtime, id: &str, work: impl Future<Output = T>) -> T {
    let (mut work, mut shown, mut printed) = (std::pin::pin!(work), None, Instant::now());
    let is_terminal = std::io::stderr().is_terminal();
    loop {
        let status = runtime.status(id);
        let (copy, from) = status.map(|status| (status.copy, status.consistent_from)).unwrap_or_default();
        match &copy {
            Some(copy) if is_terminal => drop(write!(std::io::stderr(), "\r\x1b[K{} {}\r", bar(copy), figures(copy))),
            Some(copy) if printed.elapsed() >= LINE_INTERVAL => {
                printed = Instant::now();
                say(format_args!("copying: {}", figures(copy)));
            }
            _ => {}
        }
        shown = copy.or(shown);
        let outcome = tokio::time::timeout(FRAME, &mut work).await;
        let from = if outcome.is_ok() { runtime.status(id).and_then(|status| status.consistent_from) } else { from };
        if is_terminal && shown.is_some() {
            let _ = write!(std::io::stderr(), "\x1b[K");
        }
        if let Some((from, copy)) = from.zip(shown.take_if(|_| from.is_some())) {
            say(format_args!(
                "copied {} table{}; consistent from {from}",
                copy.tables,
                if copy.tables == 1 { "" } else { "s" }
            ));
        }
        if let Ok(outcome) = outcome {
            return outcome;
        }
    }
}

fn bar(copy: &CopyProgress) -> String {
    let filled = (copy.rows * WIDTH / copy.estimated_rows.max(1)) as usize;
    format!("[{}{}]", "#".repeat(filled), "-".repeat(WIDTH as usize - filled))
}

fn figures(
    CopyProgress { tables, tables_done, rows, estimated_rows, rows_per_second, time_left, .. }: &CopyProgress,
) -> String {
    let left = time_left.map(|left| jiff::SignedDuration::from_secs(left.as_secs().min(u32::MAX.into()).cast_signed()));
    let left = left.map(|left| format!(", {left:#} left")).unwrap_or_default();
    format!("{rows}/{estimated_rows} rows, {tables_done}/{tables} tables, {rows_per_second} rows/s{left}")
}
