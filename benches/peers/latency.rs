//! The time from a commit to its arrival in a host program, under a steady load.

use crate::consumer::{Consumer, Destination, Reading, Run};
use crate::process::{self, Output, Process};
use crate::report::{self, Spread, Target};
use crate::server::Server;
use crate::{Options, Result, host};

const TITLE: &str = "Commit to host at 1,000 transactions/s";
const CLIENTS: u64 = 4;
pub const TABLE: &str = "CREATE TABLE events (id bigserial PRIMARY KEY, payload text NOT NULL)";
const INSERT: &str = "INSERT INTO events (payload) VALUES (repeat('x', 180))";

struct Sample {
    consumer: Consumer,
    p50_ms: f64,
    p99_ms: f64,
    peak_rss_mib: f64,
}

pub fn measure(server: &Server, options: &Options) -> Result {
    let consumers = options.chosen(&[Consumer::Host, Consumer::Debezium]);
    if consumers.is_empty() {
        eprintln!("{TITLE}: left out, since --peers has neither host nor debezium");
        return Ok(());
    }
    let rows = options.scaled(15_000).next_multiple_of(CLIENTS);
    eprintln!("{TITLE}: {rows} rows a run");
    server.sql(TABLE)?;
    server.publish()?;
    let mut samples = Vec::new();
    for number in 1..=options.runs {
        for &consumer in &consumers {
            samples.push(sample(server, &Run::reserve(server, consumer, Destination::Nowhere, number)?, rows)?);
        }
    }
    report::heading(server, TITLE, rows, options.runs)?;
    print(&samples, &consumers);
    Ok(())
}

fn sample(server: &Server, run: &Run, rows: u64) -> Result<Sample> {
    // The load starts once one row has come through, so that no start-up is counted as latency.
    server.sql(INSERT)?;
    let expected = rows + 1;
    let mut command = run.command(Reading { task: host::Task::Latency, rows: expected, end: None })?;
    let consumer = Process::start(&mut command, Output::Keep)?.await_line()?;
    process::run(pgbench(server)?.arg(format!("--transactions={}", rows / CLIENTS)))?;
    let ended = consumer.wait()?;
    run.check(&ended, expected)?;

    let warm_up = 1 + rows as usize / 3;
    let micros = ended.stdout.lines().skip(warm_up).map(str::parse).collect::<std::result::Result<Vec<u32>, _>>()?;
    let percentile_ms = |percent| {
        report::percentile(micros.clone(), percent)
            .map(|micros| f64::from(micros) / 1e3)
            .ok_or("the consumer printed no delays")
    };
    let (p50_ms, p99_ms) = (percentile_ms(50)?, percentile_ms(99)?);
    eprintln!("  {}: p99 {p99_ms} ms", run.name);
    Ok(Sample { consumer: run.consumer, p50_ms, p99_ms, peak_rss_mib: ended.peak_rss_mib })
}

/// The load, but for how long it lasts.
pub fn pgbench(server: &Server) -> Result<std::process::Command> {
    let script = server.scratch.join("insert.sql");
    std::fs::write(&script, INSERT)?;
    let mut pgbench = server.program("pgbench");
    pgbench.args(["--no-vacuum", "--protocol=prepared", "--rate=1000", "--file"]).arg(script);
    pgbench.args([&format!("--client={CLIENTS}"), &server.uri]);
    Ok(pgbench)
}

fn print(samples: &[Sample], consumers: &[Consumer]) {
    let spread = |consumer, value: fn(&Sample) -> f64| {
        Spread::of(samples.iter().filter(|sample| sample.consumer == consumer).map(value))
    };
    let p99 = |consumer| spread(consumer, |sample| sample.p99_ms);
    let rows = consumers.iter().filter_map(|&consumer| {
        let (p50, rss) = (spread(consumer, |sample| sample.p50_ms)?, spread(consumer, |sample| sample.peak_rss_mib)?);
        Some(format!("| {} | {p50} | {} | {rss} |", consumer.label(Destination::Nowhere), p99(consumer)?))
    });
    report::table(&["Consumer", "p50, ms", "p99, ms", "Peak RSS, MiB"], rows);
    let both = p99(Consumer::Host).zip(p99(Consumer::Debezium));
    report::targets(
        [both.map(|(ours, peer)| Target::AtMost(0.5).judge("p99 ÷ Debezium's", ours.median / peer.median))],
    );
}
