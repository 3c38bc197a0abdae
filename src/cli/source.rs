//! `tidemill source`: what Tidemill has left on a source, found without a data directory.

use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use tidemill::postgres::{self, Leftover, LeftoverKind};
use tidemill::{Error, ErrorKind, Result, Uri};

use super::args::SourceArgs;
use super::{say, show, table};

/// A run that has ended does not wait long for the source, merely to say what is on it.
const FAREWELL_LIMIT: Duration = Duration::from_secs(3);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List Tidemill's slots and publications, and how much history each slot holds.
    List(Args),
    /// Remove them, except those of a running Tidemill. A stopped changefeed cannot resume after that.
    Cleanup(Args),
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// Only those of the data directory with this id
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    owner: Option<String>,
    /// JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub async fn run(command: Command) -> Result<()> {
    let (Command::List(args) | Command::Cleanup(args)) = &command;
    let (uri, owner) = (args.source.uri()?, args.owner.as_deref());
    if !matches!(uri.scheme(), "postgres" | "postgresql") {
        let cause = format!("Tidemill leaves nothing on a {}:// source", uri.scheme());
        return Err(Error::new(ErrorKind::Config, cause, "use this command with postgres://"));
    }
    if let Command::List(_) = command {
        let found = postgres::leftovers(&uri, owner).await?;
        show(match (args.json, found.is_empty()) {
            (true, _) => serde_json::json!({ "total": found.len(), "items": found }).to_string(),
            (false, true) => "Tidemill has nothing on this source.".to_owned(),
            (false, false) => table(&found),
        });
        return Ok(());
    }
    let cleanup = postgres::cleanup(&uri, owner).await?;
    show(match (args.json, cleanup.removed.is_empty()) {
        (true, _) => serde_json::json!(cleanup).to_string(),
        (false, true) => "Removed nothing.".to_owned(),
        (false, false) => format!("Removed:\n{}", table(&cleanup.removed)),
    });
    if cleanup.kept.is_empty() {
        return Ok(());
    }
    let cause = format!("still in use, and so kept: {}", names(&cleanup.kept));
    Err(Error::new(ErrorKind::Prerequisite, cause, "stop the Tidemill that uses them, then run this again"))
}

fn names(leftovers: &[Leftover]) -> String {
    leftovers.iter().map(|leftover| format!("{} {}", leftover.kind, leftover.name)).collect::<Vec<_>>().join(", ")
}

fn table(leftovers: &[Leftover]) -> String {
    table::table(["KIND", "NAME", "OWNER", "STATE", "HOLDS"], leftovers, "", |leftover| {
        let holds = match (leftover.kind, &leftover.tables[..]) {
            (LeftoverKind::Slot, _) => format!("{} of WAL", ByteSize(leftover.retained_bytes)),
            (LeftoverKind::Publication, [table]) => table.clone(),
            (LeftoverKind::Publication, tables) => format!("{} tables", tables.len()),
        };
        let state = if leftover.active { "running" } else { "stopped" };
        [leftover.kind.to_string(), leftover.name.clone(), leftover.owner.clone(), state.to_owned(), holds]
    })
}

/// Says what a durable run leaves on its source, and how to remove that.
pub async fn tell_what_remains(source: &Uri, owner: &str, data_dir: &Path) {
    let remains = match tokio::time::timeout(FAREWELL_LIMIT, postgres::leftovers(source, Some(owner))).await {
        Ok(Ok(found)) if found.is_empty() => return,
        Ok(Ok(found)) => names(&found),
        _ => format!("the slot and the publication named tidemill_{owner}_…"),
    };
    say(format_args!(
        "left on the source, so that the next run can resume: {remains}\n  \
         The source keeps its log for them, without limit. To stop for good, delete {} and run:\n  \
         tidemill source cleanup --source-uri '{source}' --owner {owner}",
        data_dir.display(),
    ));
}
