//! The commands. Data goes to standard output; logs, progress and errors go to standard error.

mod args;
mod check;
mod demo;
mod progress;
mod run;
mod signals;
mod simulate;
mod source;
mod verify;

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tidemill::{Error, ErrorKind, Uri};
use tracing_subscriber::EnvFilter;

/// Carries a database's changes to Kafka, another database or standard output.
#[derive(Parser)]
#[command(name = "tidemill", version, after_help = "Set TIDEMILL_LOG=info, or debug, to see more of what it does.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List every unmet prerequisite of a changefeed with its fix, and the risks.
    Check(Box<check::Args>),
    /// Replay the story of an overloaded node on a built-in source, and verify the result. Needs no server.
    Demo,
    /// Run one changefeed, created or resumed.
    Run(Box<run::Args>),
    /// Run a scenario, or random ones, on the real actors in virtual time.
    Simulate(simulate::Args),
    /// Show or remove what Tidemill has left on a source.
    #[command(subcommand)]
    Source(source::Command),
    /// Compare two databases while changes flow, list the keys that differ, and mend them.
    Verify(Box<verify::Args>),
}

pub fn main() -> ExitCode {
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error) if error.use_stderr() => {
            say(masked(error.to_string()).trim_end());
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    // The faults that a scenario injects are no cause for warnings.
    let level = if matches!(command, Command::Demo | Command::Simulate(_)) { "off" } else { "warn" };
    let filter = EnvFilter::try_from_env("TIDEMILL_LOG").unwrap_or_else(|_| EnvFilter::new(level));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).log_internal_errors(false);
    logs.with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal()).init();

    let failure = ExitCode::from(if matches!(command, Command::Verify(_)) { 2 } else { 1 });
    let done = |()| ExitCode::SUCCESS;
    let outcome = match command {
        Command::Check(args) => block_on(check::run(*args)),
        Command::Demo => block_on(demo::run()).map(done),
        Command::Run(args) => block_on(run::run(*args)).map(done),
        Command::Simulate(args) => simulate::run(args).map(done),
        Command::Source(command) => block_on(source::run(command)).map(done),
        Command::Verify(args) => block_on(verify::run(*args)),
    };
    outcome.unwrap_or_else(|error| {
        say(masked(format!("error: {}\n  fix: {}", error.cause(), error.remedy())));
        failure
    })
}

/// A URI that was given in the wrong place is quoted back in the message, and must not show its secrets.
fn masked(message: String) -> String {
    std::env::args_os().filter_map(|arg| arg.into_string().ok()).fold(message, |message, arg| {
        let value = arg.strip_prefix("--").and_then(|flag| flag.split_once('=')).map_or(&*arg, |(_, value)| value);
        match value.parse::<Uri>() {
            Ok(uri) => message.replace(value, &uri.to_string()),
            Err(_) if value.contains("://") && value.contains(['@', '?']) => message.replace(value, "***"),
            Err(_) => message,
        }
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
    let _ = writeln!(std::io::stderr(), "{line}");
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
