//! The commands. Data goes to standard output; logs, progress and errors go to standard error.

mod args;
mod changefeed;
mod check;
mod client;
mod demo;
mod listener;
mod moves;
mod node;
mod progress;
mod run;
mod server;
mod signals;
mod simulate;
mod source;
mod table;
mod verify;

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use tidemill::{Error, ErrorKind, Uri};
use tracing_subscriber::EnvFilter;

use self::client::Remote;

/// Carries a database's changes to Kafka, another database or standard output.
#[derive(Parser)]
#[command(name = "tidemill", version, after_help = "Set TIDEMILL_LOG=info, or debug, to see more of what it does.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How logs are written to standard error
    #[arg(
        long,
        global = true,
        env = "TIDEMILL_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "plain",
        display_order = 900
    )]
    log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Plain,
    Json,
}

/// Set if standard error is read by a program, which expects nothing but JSON there.
static SAYS_JSON: AtomicBool = AtomicBool::new(false);
/// The target of the lines that are for people, whatever the level of the log.
const SAID: &str = "tidemill::said";

#[derive(Subcommand)]
enum Command {
    /// Create, inspect and steer the changefeeds of a server.
    Changefeed(Box<Remote<changefeed::Command>>),
    /// List every unmet prerequisite of a changefeed with its fix, and the risks.
    Check(Box<check::Args>),
    /// Print the completions for a shell.
    Completions { shell: clap_complete::Shell },
    /// Replay the story of an overloaded node on a built-in source, and verify the result. Needs no server.
    Demo(demo::Args),
    /// See where a server's spans are moving and why, and cancel a move.
    Move(Remote<moves::Command>),
    /// See what loads a server's nodes, and drain one.
    Node(Remote<node::Command>),
    /// Run one changefeed, created or resumed.
    Run(Box<run::Args>),
    /// Run the stored changefeeds, with the HTTP API, the metrics and the dashboard.
    Server(server::Args),
    /// Run a scenario, or random ones, on the real actors in virtual time.
    Simulate(simulate::Args),
    /// Show or remove what Tidemill has left on a source.
    #[command(subcommand)]
    Source(source::Command),
    /// Compare two databases while changes flow, list the keys that differ, and mend them.
    Verify(Box<verify::Args>),
}

pub fn main() -> ExitCode {
    let Cli { command, log_format } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() => {
            say(masked(error.to_string()).trim_end());
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    start_logs(&command, log_format);

    let failure = ExitCode::from(if matches!(command, Command::Verify(_)) { 2 } else { 1 });
    let done = |()| ExitCode::SUCCESS;
    let outcome = match command {
        Command::Check(args) => block_on(check::run(*args)),
        Command::Changefeed(remote) => changefeed::run(*remote).map(done),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tidemill", &mut script);
            show(String::from_utf8_lossy(&script));
            Ok(ExitCode::SUCCESS)
        }
        Command::Demo(args) => block_on(demo::run(args)).map(done),
        Command::Move(remote) => moves::run(remote).map(done),
        Command::Node(remote) => node::run(remote).map(done),
        Command::Server(args) => block_on(server::run(args)).map(done),
        Command::Run(args) => block_on(run::run(*args)).map(done),
        Command::Simulate(args) => simulate::run(args).map(done),
        Command::Source(command) => block_on(source::run(command)).map(done),
        Command::Verify(args) => block_on(verify::run(*args)),
    };
    outcome.unwrap_or_else(|error| {
        let [cause, fix] = [error.cause(), error.remedy()].map(|text| masked(text.to_owned()));
        match log_format {
            LogFormat::Plain => say(format_args!("error: {cause}\n  fix: {fix}")),
            LogFormat::Json => tracing::error!(target: SAID, fix, "{cause}"),
        }
        failure
    })
}

fn start_logs(command: &Command, format: LogFormat) {
    let level = match command {
        // The faults that a scenario injects are no cause for warnings, and `check` lists its own.
        Command::Demo(_) | Command::Simulate(_) | Command::Check(_) => "off",
        Command::Server(_) => "warn,tidemill=info",
        _ => "warn",
    };
    let filter = EnvFilter::try_from_env("TIDEMILL_LOG").unwrap_or_else(|_| EnvFilter::new(level));
    let filter = format!("{SAID}=info").parse().into_iter().fold(filter, EnvFilter::add_directive);
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).log_internal_errors(false);
    let logs = logs.with_writer(std::io::stderr);
    SAYS_JSON.store(format == LogFormat::Json, Relaxed);
    match format {
        LogFormat::Plain => logs.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}

/// A URI that was given in the wrong place is quoted back in the message, and must not show its secrets.
fn masked(message: String) -> String {
    std::env::args_os().filter_map(|arg| arg.into_string().ok()).fold(message, |message, arg| {
        let value = arg.strip_prefix("--").and_then(|flag| flag.split_once('=')).map_or(&*arg, |(_, value)| value);
        Uri::mask(value, message)
    })
}

fn block_on<T>(command: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let tokio = tokio.map_err(|error| unavailable("start", &error))?;
    let outcome = tokio.block_on(command);
    // A name lookup that hangs must not hold up the exit.
    tokio.shutdown_background();
    outcome
}

/// A line on standard error. Unlike `eprintln!` it does not panic when nobody reads it.
fn say(line: impl Display) {
    match SAYS_JSON.load(Relaxed) {
        true => tracing::info!(target: SAID, "{line}"),
        false => drop(writeln!(std::io::stderr(), "{}", table::harmless(&line.to_string(), "\n"))),
    }
}

/// A line on standard output, likewise.
fn show(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

fn show_json(value: &impl serde::Serialize) {
    show(serde_json::to_string(value).unwrap_or_default());
}

fn unavailable(action: &str, error: &std::io::Error) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("cannot {action}: {error}"),
        "raise the limits on threads and open files",
    )
}
