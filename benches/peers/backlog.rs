//! Rate, CPU and memory on a backlog that is written once and read by every run.

use std::time::Duration;

use clap::ValueEnum;

use crate::broker::{Count, Topics};
use crate::consumer::{Consumer, Destination, Reading, Run};
use crate::process::{Ended, Output, Process};
use crate::report::{self, Spread, Target};
use crate::server::{Engine, PUBLICATION, Server};
use crate::workload::Workload;
use crate::{Options, Result};

/// A slot that is only peeked at.
pub const CENSUS: &str = "census";

/// A row of the table.
#[derive(Clone, Copy, PartialEq)]
enum Line {
    Whole(Consumer),
    /// The second half of the rows, when the JVM has largely warmed up.
    WarmDebezium,
}

pub struct Sample {
    line: Line,
    pub rows: u64,
    pub elapsed: Duration,
    cpu: Duration,
    peak_rss_mib: f64,
}

#[derive(Clone, Copy)]
struct Summary {
    rows_per_second: Spread,
    cpu_seconds_per_million_rows: Spread,
    peak_rss_mib: Spread,
}

pub fn measure(server: &Server, workload: Workload, destination: Destination, options: &Options) -> Result {
    use Consumer::{Debezium, Host, Recvlogical, Stdout, Tidemill};
    let (candidates, route): (&[_], _) = match (server.engine, destination) {
        (Engine::Postgres, Destination::Nowhere) => (&[Tidemill, Stdout, Host, Recvlogical, Debezium], ""),
        (Engine::MySql, Destination::Nowhere) => (&[Tidemill, Debezium], ", from MySQL"),
        (_, Destination::Kafka) => (&[Tidemill, Debezium], ", to Kafka"),
    };
    let (title, is_postgres) = (format!("{}{route}", workload.title()), server.engine == Engine::Postgres);
    let (consumers, rows) = (options.chosen(candidates), workload.rows());
    eprintln!("{title}: writing {rows} rows");
    workload.create(server)?;
    if is_postgres {
        server.publish()?;
        server.create_slot(CENSUS)?;
    }
    // The consumers take turns, so that a drift in the machine's speed falls on all alike.
    let runs = (1..=options.runs)
        .flat_map(|number| consumers.iter().map(move |&consumer| Run::reserve(server, consumer, destination, number)))
        .collect::<Result<Vec<_>>>()?;
    workload.write(server)?;
    let end = is_postgres.then(|| census(server, rows)).transpose()?;
    server.settle()?;

    let mut samples = Vec::new();
    for run in runs {
        let mut command = run.command(Reading { task: workload.host_task(), rows, end: end.as_deref() })?;
        let output = if run.consumer == Consumer::Stdout { Output::Discard } else { Output::Keep };
        let ended = Process::start(&mut command, output)?.wait()?;
        run.check(&ended, rows)?;
        if let Some(topics) = &run.topics {
            check_topics(topics, &run.name, Count { rows, tombstones: workload.deletes() })?;
            server.settle()?;
        }
        eprintln!("  {}: {:.2?}", run.name, ended.elapsed);
        let Ended { elapsed, cpu, peak_rss_mib, .. } = ended;
        samples.push(Sample { line: Line::Whole(run.consumer), rows, elapsed, cpu, peak_rss_mib });
        if run.consumer == Consumer::Debezium {
            samples.push(second_half(&ended)?);
        }
    }
    report::heading(server, &title, rows, options.runs)?;
    print_figures(&samples, destination);
    print_targets(&samples, server.engine, workload, destination);
    Ok(())
}

/// Checks that the log holds `rows` changes, and gives the LSN of their end. It also warms the cache for the first run.
pub fn census(server: &Server, rows: u64) -> Result<String> {
    let found = server.sql(&format!(
        "SELECT count(*) FILTER (WHERE chr(get_byte(data, 0)) IN ('I', 'U', 'D')), max(lsn)
        FROM pg_logical_slot_peek_binary_changes(
            '{CENSUS}', NULL, NULL, 'proto_version', '1', 'publication_names', '{PUBLICATION}')"
    ))?;
    let end = found.strip_prefix(&format!("{rows}|"));
    Ok(end.ok_or_else(|| format!("the log should hold {rows} changes, but its count and end are {found}"))?.to_owned())
}

/// Checks what has reached the broker, and removes it.
fn check_topics(topics: &Topics, run: &str, expected: Count) -> Result {
    let found = topics.count()?;
    if found != expected {
        return Err(format!("{run} should have left {expected:?} at the broker, but left {found:?}").into());
    }
    topics.remove()
}

pub fn second_half(ended: &Ended) -> Result<Sample> {
    let numbers = ended.stdout.split_whitespace().map(str::parse).collect::<std::result::Result<Vec<u64>, _>>();
    let Ok(&[rows, nanos, cpu_nanos]) = numbers.as_deref() else {
        return Err(format!("Debezium should have printed three numbers, not: {}", ended.stdout).into());
    };
    let (elapsed, cpu) = (Duration::from_nanos(nanos), Duration::from_nanos(cpu_nanos));
    Ok(Sample { line: Line::WarmDebezium, rows, elapsed, cpu, peak_rss_mib: ended.peak_rss_mib })
}

fn summarize(samples: &[Sample], line: Line) -> Option<Summary> {
    let spread = |value: fn(&Sample) -> f64| Spread::of(samples.iter().filter(|sample| sample.line == line).map(value));
    Some(Summary {
        rows_per_second: spread(|sample| sample.rows as f64 / sample.elapsed.as_secs_f64())?,
        cpu_seconds_per_million_rows: spread(|sample| sample.cpu.as_secs_f64() * 1e6 / sample.rows as f64)?,
        peak_rss_mib: spread(|sample| sample.peak_rss_mib)?,
    })
}

fn print_figures(samples: &[Sample], destination: Destination) {
    let whole = Consumer::value_variants().iter().map(|&consumer| (consumer.label(destination), Line::Whole(consumer)));
    let rows = whole.chain([("Debezium, warm second half", Line::WarmDebezium)]).filter_map(|(label, line)| {
        let Summary { rows_per_second, cpu_seconds_per_million_rows, peak_rss_mib } = summarize(samples, line)?;
        Some(format!("| {label} | {rows_per_second} | {cpu_seconds_per_million_rows} | {peak_rss_mib} |"))
    });
    report::table(&["Consumer", "Rows/s", "CPU s per million rows", "Peak RSS, MiB"], rows);
}

fn print_targets(samples: &[Sample], engine: Engine, workload: Workload, destination: Destination) {
    let Some(ours) = summarize(samples, Line::Whole(Consumer::Tidemill)) else { return };
    let recvlogical = summarize(samples, Line::Whole(Consumer::Recvlogical));
    let debezium = summarize(samples, Line::WarmDebezium);
    let rate_over = |peer: Summary| ours.rows_per_second.median / peer.rows_per_second.median;
    let cpu_over = |peer: Summary| ours.cpu_seconds_per_million_rows.median / peer.cpu_seconds_per_million_rows.median;
    let lead = match (engine, workload, destination) {
        (Engine::MySql, Workload::Bulk { .. }, _) => 10.0,
        (Engine::MySql, Workload::Oltp { .. }, _) => 5.0,
        (_, Workload::Bulk { .. }, Destination::Nowhere) => 3.0,
        (_, Workload::Oltp { .. }, _) | (_, _, Destination::Kafka) => 2.0,
    };
    let rates = [
        recvlogical.map(|peer| Target::AtLeast(1.5).judge("Rows/s ÷ `pg_recvlogical`'s", rate_over(peer))),
        debezium.map(|peer| Target::AtLeast(lead).judge("Rows/s ÷ warm Debezium's", rate_over(peer))),
    ];
    let costs = [
        debezium.map(|peer| Target::AtMost(0.1).judge("CPU per row ÷ warm Debezium's", cpu_over(peer))),
        Some(Target::AtMost(64.0).judge("Peak RSS in the worst run, MiB", ours.peak_rss_mib.most)),
    ];
    let has_cost_targets = (engine, destination) == (Engine::Postgres, Destination::Nowhere);
    report::targets(rates.into_iter().chain(costs.into_iter().filter(|_| has_cost_targets)));
}
