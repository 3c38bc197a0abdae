//! Tidemill against `pg_recvlogical`, Debezium and native replication; `docs/benchmarks.md` gives the method.
//!
//! This file owns the command line. The program runs itself in two more roles: once for each trial, beside servers
//! of that trial's own, and as the host program that embeds Tidemill. A wrong row count fails it; a time never does.

mod backlog;
mod broker;
mod consumer;
mod copy;
mod counted;
mod debezium;
mod host;
mod latency;
mod moves;
mod mysql;
mod native;
mod process;
mod replication;
mod report;
mod schemas;
mod server;
mod status;
mod topic;
mod workload;

use std::process::{Command, ExitCode};

use clap::{Parser, ValueEnum};

use crate::consumer::{Consumer, Destination};
use crate::server::Server;
use crate::workload::Workload;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The folder of this file.
const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers");

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// A backlog of bulk inserts
    W1,
    /// A backlog of small transactions
    W2,
    /// From commit to host, at 1,000 transactions a second
    Latency,
    /// Moves, and a catch-up beside live traffic, into Kafka
    Moves,
    /// Both backlogs, into Kafka
    Kafka,
    /// Both backlogs, from MySQL
    Mysql,
    /// Both backlogs, into another PostgreSQL
    PostgresToPostgres,
    /// Both backlogs, from MySQL into another
    MysqlToMysql,
    /// The initial copy of W1's table, into Debezium JSON
    Copy,
    /// The same, into another PostgreSQL
    PostgresCopy,
    /// The same, from MySQL into another
    MysqlCopy,
    /// Many tables that are created, altered and written, into another PostgreSQL
    PostgresSchemas,
    /// The same, from MySQL into another
    MysqlSchemas,
    /// Status calls with 100,000 tables, under load
    Status,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Backlog {
    W1,
    W2,
}

impl Part {
    /// The backlog of each of its trials. A trial is what is measured on one set of servers.
    fn trials(self, options: &Options) -> Vec<Backlog> {
        match self {
            Self::W2 => vec![Backlog::W2],
            Self::Kafka | Self::Mysql | Self::PostgresToPostgres | Self::MysqlToMysql => options.backlogs.clone(),
            _ => vec![Backlog::W1],
        }
    }
}

/// Measures Tidemill and its peers on the same changes, and prints Markdown.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench peers --")]
struct Options {
    /// What to measure
    #[arg(default_values_t = Part::value_variants().to_vec(), value_enum)]
    parts: Vec<Part>,
    /// Whom to measure
    #[arg(long, value_delimiter = ',', default_value = "tidemill,stdout,host,pg_recvlogical,debezium,native")]
    peers: Vec<Consumer>,
    /// Which backlogs, in the parts that have both
    #[arg(long, value_delimiter = ',', default_value = "w1,w2")]
    backlogs: Vec<Backlog>,
    /// Runs of each peer
    // Each run of each peer takes one of the server's 100 slots.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=15))]
    runs: u32,
    /// Multiplies the size of each workload
    #[arg(long, default_value_t = 1.0, value_parser = positive)]
    scale: f64,
    /// The Kafka sink's delivery in the part `moves`
    #[arg(long, default_value = "exactly-once")]
    delivery: String,
    /// Given by `cargo bench`, and not by `cargo test --all-targets`
    #[arg(long, hide = true)]
    bench: bool,
    /// The one trial to measure on the servers that are already running
    #[arg(long, hide = true, requires = "served_backlog")]
    served: Option<Part>,
    #[arg(long, hide = true)]
    served_backlog: Option<Backlog>,
}

impl Options {
    fn scaled(&self, count: u32) -> u64 {
        (f64::from(count) * self.scale).ceil() as u64
    }

    /// The chosen ones among `candidates`, in that order.
    fn chosen(&self, candidates: &[Consumer]) -> Vec<Consumer> {
        candidates.iter().copied().filter(|consumer| self.peers.contains(consumer)).collect()
    }
}

fn positive(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0).ok_or("give a number above 0")
}

/// What the command line calls a value.
fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

fn measure(part: Part, backlog: Backlog, options: &Options) -> Result {
    let server = Server::source()?;
    let workload = if backlog == Backlog::W1 { Workload::bulk(options) } else { Workload::oltp(options) };
    match part {
        Part::W1 | Part::W2 | Part::Mysql => backlog::measure(&server, workload, Destination::Nowhere, options),
        Part::Kafka => backlog::measure(&server, workload, Destination::Kafka, options),
        Part::PostgresToPostgres | Part::MysqlToMysql => {
            replication::measure(&server, &Server::target()?, workload, options)
        }
        Part::Copy => copy::measure(&server, None, workload, options),
        Part::PostgresCopy | Part::MysqlCopy => copy::measure(&server, Some(&Server::target()?), workload, options),
        Part::PostgresSchemas | Part::MysqlSchemas => schemas::measure(&server, &Server::target()?, options),
        Part::Status => status::measure(&server, options),
        Part::Moves => moves::measure(&server, options),
        Part::Latency => latency::measure(&server, options),
    }
}

fn serve(part: Part, backlog: Backlog) -> Result {
    let script = format!("{HERE}/with-server");
    let engine =
        matches!(part, Part::Mysql | Part::MysqlToMysql | Part::MysqlCopy | Part::MysqlSchemas).then_some("--mysql");
    let mut command = Command::new(&script);
    command.args(engine).args((backlog == Backlog::W2).then_some("--sysbench"));
    command.args(matches!(part, Part::Moves | Part::Kafka).then_some("--kafka"));
    command.args((part == Part::MysqlCopy).then_some("--mysql-clients"));
    if !matches!(
        part,
        Part::W1 | Part::W2 | Part::Latency | Part::Moves | Part::Kafka | Part::Mysql | Part::Copy | Part::Status
    ) {
        command.arg(&script).args(engine).arg("--target");
    }
    command.arg(std::env::current_exe()?).args(["--served", &name(part), "--served-backlog", &name(backlog)]);
    let status = command.args(std::env::args_os().skip(1)).status()?;
    if status.success() { Ok(()) } else { Err(format!("{} was not measured", name(part)).into()) }
}

fn run() -> Result {
    if std::env::args().nth(1).as_deref() == Some(host::ROLE) {
        return host::run(host::Job::parse_from(std::env::args().skip(1)));
    }
    let options = Options::parse();
    match options.served.zip(options.served_backlog) {
        Some((part, backlog)) => measure(part, backlog, &options),
        None if options.bench => options
            .parts
            .iter()
            .try_for_each(|&part| part.trials(&options).into_iter().try_for_each(|backlog| serve(part, backlog))),
        None => {
            eprintln!("this is a benchmark: run it with `cargo bench --bench peers`");
            Ok(())
        }
    }
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
