//! Tidemill against `pg_recvlogical` and the Debezium embedded engine; `docs/benchmarks.md` gives the method.
//!
//! This file owns the command line. The program runs itself in two more roles: once for each trial, beside a server
//! of that trial's own, and as the host program that embeds Tidemill. A wrong row count fails it; a time never does.

mod backlog;
mod broker;
mod consumer;
mod counted;
mod debezium;
mod host;
mod latency;
mod moves;
mod process;
mod report;
mod server;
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
}

/// What is measured on one server.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Trial {
    W1,
    W2,
    Latency,
    Moves,
    KafkaW1,
    KafkaW2,
}

impl Part {
    fn trials(self) -> &'static [Trial] {
        match self {
            Self::W1 => &[Trial::W1],
            Self::W2 => &[Trial::W2],
            Self::Latency => &[Trial::Latency],
            Self::Moves => &[Trial::Moves],
            Self::Kafka => &[Trial::KafkaW1, Trial::KafkaW2],
        }
    }
}

/// Measures Tidemill and its peers on the same PostgreSQL changes, and prints Markdown.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench peers --")]
struct Options {
    /// What to measure
    #[arg(default_values = ["w1", "w2", "latency", "moves", "kafka"])]
    parts: Vec<Part>,
    /// Whom to measure
    #[arg(long, value_delimiter = ',', default_value = "tidemill,stdout,host,pg_recvlogical,debezium")]
    peers: Vec<Consumer>,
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
    /// The one trial to measure on the server that is already running
    #[arg(long, hide = true)]
    served: Option<Trial>,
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

fn measure(trial: Trial, options: &Options) -> Result {
    let server = Server::from_env()?;
    let backlog = |workload, destination| backlog::measure(&server, workload, destination, options);
    match trial {
        Trial::W1 => backlog(Workload::bulk(options), Destination::Nowhere),
        Trial::W2 => backlog(Workload::oltp(options), Destination::Nowhere),
        Trial::KafkaW1 => backlog(Workload::bulk(options), Destination::Kafka),
        Trial::KafkaW2 => backlog(Workload::oltp(options), Destination::Kafka),
        Trial::Moves => moves::measure(&server, options),
        Trial::Latency => latency::measure(&server, options),
    }
}

fn serve(trial: Trial) -> Result {
    let status = Command::new(format!("{HERE}/with-server"))
        .args(matches!(trial, Trial::W2 | Trial::KafkaW2).then_some("--sysbench"))
        .args(matches!(trial, Trial::Moves | Trial::KafkaW1 | Trial::KafkaW2).then_some("--kafka"))
        .arg(std::env::current_exe()?)
        .args(["--served", &name(trial)])
        .args(std::env::args_os().skip(1))
        .status()?;
    if status.success() { Ok(()) } else { Err(format!("{} was not measured", name(trial)).into()) }
}

fn run() -> Result {
    if std::env::args().nth(1).as_deref() == Some(host::ROLE) {
        return host::run(host::Job::parse_from(std::env::args().skip(1)));
    }
    let options = Options::parse();
    match options.served {
        Some(trial) => measure(trial, &options),
        None if options.bench => options.parts.iter().flat_map(|part| part.trials()).copied().try_for_each(serve),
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
