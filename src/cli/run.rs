//! `tidemill run`: a runtime with one changefeed, until a signal, a failure or the requested end.

use std::path::PathBuf;

use tidemill::{Changefeed, Error, ErrorKind, Position, Result, Runtime, Snapshot, State};

use super::args::{self, CopyArgs, FeedArgs, SourceArgs, given};
use super::progress;
use super::signals::{Signals, output_closed};
use super::source::tell_what_remains;
use super::{say, unavailable};

#[derive(clap::Args)]
#[command(
    after_help = "To stdout:// or blackhole:// with neither -c nor --data-dir, a run is ephemeral: it starts from \
                        now, and leaves no file and nothing that holds the source's log."
)]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// Where changes go: postgres://…/database, mysql://…/, or with ?protocol=json, debezium or canal-json, stdout://, blackhole:// or kafka://host:port/topic
    #[arg(long, value_name = "URI", default_value = "stdout://")]
    sink_uri: String,
    #[command(flatten)]
    feed: FeedArgs,
    /// The changefeed's name in the data directory [default: default]
    #[arg(short, long, value_name = "ID")]
    changefeed_id: Option<String>,
    /// Where changefeeds and checkpoints are kept [default: ./tidemill-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    copy: CopyArgs,
    /// Copy these tables of the stored changefeed again; '*.*' also gets past lost history
    #[arg(long, value_name = "GLOB,...")]
    resync: Vec<String>,
    /// Start after this position in retained history; implies --snapshot never
    #[arg(long, value_name = "POSITION")]
    start_position: Option<Position>,
    /// Finish at this position
    #[arg(long, value_name = "POSITION")]
    target_position: Option<Position>,
    /// Exit once all that was committed before the start is delivered and the checkpoint is stored
    #[arg(long)]
    until_caught_up: bool,
    /// Nodes in this process [default: 2]
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,
    /// Undelivered changes that each node keeps in memory [default: 16MiB]
    #[arg(long, value_name = "SIZE", value_parser = args::size)]
    memory_budget: Option<usize>,
    /// Undelivered changes that each node keeps on disk [default: 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = args::size)]
    disk_cap: Option<usize>,
}

pub async fn run(args: Args) -> Result<()> {
    let source = args.source.uri()?;
    let sink = args.feed.sink(&args.sink_uri)?;
    let ephemeral =
        matches!(sink.scheme(), "stdout" | "blackhole") && args.changefeed_id.is_none() && args.data_dir.is_none();
    let data_dir = args.data_dir.unwrap_or_else(|| "./tidemill-data".into());
    let id = args.changefeed_id.as_deref().unwrap_or("default");

    let mut changefeed =
        given(args.feed.changefeed(id, &source, &sink)?, ephemeral.then_some(Snapshot::Never), Changefeed::snapshot);
    changefeed = args.copy.apply(changefeed).resync(args.resync.iter().flat_map(|list| args::table_rules(list)));
    changefeed = given(changefeed, args.start_position, Changefeed::start_position);
    changefeed = given(changefeed, args.target_position, Changefeed::target_position);

    let mut builder = Runtime::builder().resume_stored(false);
    builder = if ephemeral { builder.ephemeral() } else { builder.data_dir(&data_dir) };
    builder = given(builder, args.nodes, tidemill::Builder::nodes);
    builder = given(builder, args.memory_budget, tidemill::Builder::memory_budget);
    builder = given(builder, args.disk_cap, tidemill::Builder::disk_cap);

    let mut signals = Signals::new().map_err(|error| unavailable("watch for signals", &error))?;
    let runtime = builder.start().await?;
    let mut started = false;
    let work = async {
        runtime.create(changefeed).await?;
        started = true;
        let after = runtime.status(id).map(|status| status.checkpoint).unwrap_or_default();
        say(format_args!("delivering changes after {after} from {source} to {sink}"));
        let end = async {
            if args.until_caught_up { runtime.caught_up(id).await.map(drop) } else { runtime.ended(id).await }
        };
        progress::beside(&runtime, id, end).await
    };
    let interrupted = |kind, cause: &str| Error::new(kind, cause, "run it again; it resumes from its checkpoint");
    let mut outcome = tokio::select! {
        outcome = work => outcome,
        () = signals.next() => match args.until_caught_up || args.copy.snapshot == Some(Snapshot::Only) {
            true => Err(interrupted(ErrorKind::Interrupted, "interrupted before it had caught up")),
            false => Ok(()),
        },
        () = output_closed(), if sink.scheme() == "stdout" => Err(interrupted(ErrorKind::OutputClosed, "standard output was closed")),
    };
    // `| head` is how a look at a database ends.
    if ephemeral
        && !args.until_caught_up
        && outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutputClosed)
    {
        outcome = Ok(());
    }
    let stopped = tokio::select! {
        stopped = runtime.shutdown() => stopped,
        () = signals.next() => Err(interrupted(ErrorKind::Interrupted, "interrupted again, before the checkpoint was stored")),
    };
    if let Some(status) = runtime.status(id).filter(|_| started) {
        if !ephemeral && source.scheme().starts_with("postgres") {
            tell_what_remains(&source, runtime.id(), &data_dir).await;
        }
        say(format_args!("{} changes delivered; checkpoint {}", status.changes_delivered, status.checkpoint));
    }
    // The last audit, or the last write, may have failed it.
    let failure = runtime.status(id).filter(|status| status.state == State::Failed).and_then(|status| status.error);
    let failure = failure.filter(|error| !ephemeral || error.kind() != ErrorKind::OutputClosed);
    outcome.and(failure.map_or(stopped, Err))
}
