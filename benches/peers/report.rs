//! Figures over several runs, and the Markdown that shows them beside the targets.

use std::fmt;
use std::time::Duration;

use crate::Result;
use crate::server::Server;

/// One quantity over the runs of one consumer.
#[derive(Clone, Copy)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    /// `None` if there were no runs.
    pub fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        let (least, most) = (*values.first()?, *values.last()?);
        let median = values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]);
        Some(Self { median, least, most })
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({}–{})", figure(self.median), figure(self.least), figure(self.most))
    }
}

pub fn percentile<T: Ord>(mut values: Vec<T>, percent: usize) -> Option<T> {
    values.sort_unstable();
    values.truncate((values.len() * percent).div_ceil(100));
    values.pop()
}

pub fn percentile_ms(times: Vec<Duration>, percent: usize) -> f64 {
    percentile(times, percent).map_or(f64::NAN, |time| time.as_secs_f64() * 1e3)
}

pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    /// A row of the table of targets.
    pub fn judge(self, what: &str, measured: f64) -> String {
        let (target, met) = match self {
            Self::AtLeast(bound) => (format!("at least {bound}"), measured >= bound),
            Self::AtMost(bound) => (format!("at most {bound}"), measured <= bound),
        };
        format!("| {what} | {} | {target} | {} |", figure(measured), if met { "yes" } else { "**no**" })
    }
}

pub fn heading(server: &Server, title: &str, rows: u64, runs: u32) -> Result {
    println!("### {title}\n");
    println!(
        "{} rows; median (range) of {runs} run{}; {}; {} cores.{}\n",
        grouped(rows),
        if runs == 1 { "" } else { "s" },
        server.version()?,
        std::thread::available_parallelism()?,
        if cfg!(debug_assertions) { " **Tidemill is a debug build: its figures mean nothing.**" } else { "" }
    );
    Ok(())
}

/// Prints nothing if there are no rows.
pub fn table(columns: &[&str], rows: impl IntoIterator<Item = String>) {
    let rows: Vec<String> = rows.into_iter().collect();
    if !rows.is_empty() {
        println!("| {} |\n|---|{}\n{}\n", columns.join(" | "), "--:|".repeat(columns.len() - 1), rows.join("\n"));
    }
}

/// Leaves out the targets whose peer was not measured.
pub fn targets(rows: impl IntoIterator<Item = Option<String>>) {
    table(&["Tidemill's", "Measured", "Target", "Met"], rows.into_iter().flatten());
}

/// Three significant digits, which is already more than the noise supports.
fn figure(value: f64) -> String {
    let digits = if value.is_normal() { value.log10().floor() as i32 + 1 } else { 1 };
    match usize::try_from(3 - digits) {
        Ok(decimals) => format!("{value:.decimals$}"),
        Err(_) => {
            let unit = 10_f64.powi(digits - 3);
            grouped(((value / unit).round() * unit) as u64)
        }
    }
}

fn grouped(number: u64) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", grouped(number / 1000), number % 1000) }
}
