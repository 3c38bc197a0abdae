//! `tidemill run`: a runtime with one changefeed, until a signal, a failure or the requested end.

use std::path::PathBuf;
use std::time::Duration;

use tidemill::{Changefeed, Error, ErrorKind, Result, Runtime, Snapshot, State};

use super::args::{self, BoundArgs, CopyArgs, FeedArgs, NodeArgs, SourceArgs, given};
use super::listener::ListenArgs;
use super::progress;
use super::say;
use super::signals::{RUN_AGAIN, Signals, interrupted, output_closed};
use super::source::tell_what_remains;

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
    #[command(flatten)]
    bounds: BoundArgs,
    /// Exit once all that was committed before the start is delivered and the checkpoint is stored
    #[arg(long)]
    until_caught_up: bool,
    #[command(flatten)]
    nodes: NodeArgs,
    /// Serve the HTTP API, the metrics and the dashboard here
    #[arg(long, value_name = "HOST:PORT")]
    addr: Option<String>,
    #[command(flatten)]
    listen: ListenArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let source = args.source.uri()?;
    let sink = args.feed.sink(&args.sink_uri)?;
    let ephemeral = matches!(sink.scheme(), "stdout" | "blackhole")
        && args.changefeed_id.is_none()
        && args.data_dir.is_none()
        && !args.nodes.has_replicas();
    let id = args.changefeed_id.as_deref().unwrap_or("default");

    let mut changefeed =
        given(args.feed.changefeed(id, &source, &sink)?, ephemeral.then_some(Snapshot::Never), Changefeed::snapshot);
    changefeed = args.copy.apply(changefeed).resync(args.resync.iter().flat_map(|list| args::table_rules(list)));
    changefeed = given(changefeed, args.bounds.start_position, Changefeed::start_position);
    changefeed = given(changefeed, args.bounds.target_position, Changefeed::target_position);

    // What the last active replica ran must go on.
    let builder = args.nodes.builder(args.data_dir.as_deref())?.resume_stored(args.nodes.has_replicas());
    let builder = if ephemeral { builder.ephemeral() } else { builder };
    let listener = args.addr.as_deref().map(|address| args.listen.bind(address)).transpose()?;

    let mut signals = Signals::new()?;
    let runtime = builder.start().await?;
    let serving = listener.map(|listener| listener.serve(&runtime)).transpose()?;
    serving.iter().for_each(|url| say(format_args!("dashboard, API and metrics at {url}")));
    let mut started = false;
    let work = async {
        runtime.check_active().unwrap_or_else(|standby| {
            say(format_args!("{}; to work beside it, give another --cluster-name", standby.cause()))
        });
        runtime.activated().await?;
        runtime.create(changefeed).await?;
        started = true;
        let after = runtime.status(id).map(|status| status.checkpoint).unwrap_or_default();
        say(format_args!("delivering changes after {after} from {source} to {sink}"));
        let end = async {
            match args.until_caught_up {
                true => runtime.caught_up(id).await.map(drop),
                false if serving.is_some() || args.nodes.has_replicas() => finished(&runtime, id).await,
                false => runtime.ended(id).await,
            }
        };
        progress::beside(&runtime, id, end).await
    };
    let mut outcome = tokio::select! {
        outcome = work => outcome,
        () = signals.next() => match args.until_caught_up || args.copy.snapshot == Some(Snapshot::Only) {
            true => Err(interrupted("interrupted before it had caught up")),
            false => Ok(()),
        },
        () = output_closed(), if sink.scheme() == "stdout" => Err(Error::new(ErrorKind::OutputClosed, "standard output was closed", RUN_AGAIN)),
    };
    // `| head` is how a look at a database ends.
    if ephemeral
        && !args.until_caught_up
        && outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutputClosed)
    {
        outcome = Ok(());
    }
    let stopped = signals.shut_down(&runtime).await;
    if let Some(status) = runtime.status(id).filter(|_| started) {
        if args.nodes.has_replicas() {
            say(format_args!(
                "the source keeps its log for the next replica, until a server's `tidemill changefeed remove -c {id}`"
            ));
        } else if !ephemeral && source.scheme().starts_with("postgres") {
            tell_what_remains(&source, runtime.id(), args.data_dir.as_deref().unwrap_or(args::DATA_DIR.as_ref())).await;
        }
        say(format_args!("{} changes delivered; checkpoint {}", status.changes_delivered, status.checkpoint));
    }
    // The last audit, or the last write, may have failed it.
    let failure = runtime.status(id).filter(|status| status.state == State::Failed).and_then(|status| status.error);
    let failure = failure.filter(|error| !ephemeral || error.kind() != ErrorKind::OutputClosed);
    outcome.and(failure.map_or(stopped, Err))
}

/// Waits through pauses, since the API can end them, and through the terms of other replicas.
async fn finished(runtime: &Runtime, id: &str) -> Result<()> {
    loop {
        match runtime.ended(id).await {
            Err(error) if error.kind() == ErrorKind::UnknownChangefeed => return Ok(()),
            _ => match runtime.status(id).map(|status| (status.state, status.error)) {
                Some((State::Finished, _)) => return Ok(()),
                Some((State::Failed, Some(error))) => return Err(error),
                _ => tokio::time::sleep(Duration::from_millis(100)).await,
            },
        }
    }
}
