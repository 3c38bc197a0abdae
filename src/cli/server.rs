//! `tidemill server`: a runtime with its stored changefeeds and the HTTP API, until a signal.

use std::path::PathBuf;

use tidemill::Result;

use super::args::{DATA_DIR, NodeArgs};
use super::listener::{ADDRESS, ListenArgs};
use super::say;
use super::signals::Signals;

#[derive(clap::Args)]
pub struct Args {
    /// Where changefeeds and checkpoints are kept [default: ./tidemill-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Where to serve the HTTP API, the metrics and the dashboard. Beyond loopback it needs a token
    #[arg(long, value_name = "HOST:PORT", default_value = ADDRESS)]
    addr: String,
    #[command(flatten)]
    listen: ListenArgs,
    #[command(flatten)]
    nodes: NodeArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let (listener, mut signals) = (args.listen.bind(&args.addr)?, Signals::new()?);
    let runtime = args.nodes.builder(args.data_dir.as_deref())?.start().await?;
    say(format_args!("dashboard, API and metrics at {}", listener.serve(&runtime)?));
    signals.next().await;
    signals.shut_down(&runtime).await?;
    if !args.nodes.has_replicas() && runtime.changefeeds().iter().any(|status| status.retained_bytes.is_some()) {
        let folder = args.data_dir.as_ref().map_or(DATA_DIR.into(), |it| it.to_string_lossy());
        say(format_args!(
            "stopped; the sources keep their logs for the stored changefeeds. To end one for good:\n  \
             tidemill changefeed remove --data-dir {} -c ID",
            shlex::try_quote(&folder).unwrap_or_default()
        ));
    }
    Ok(())
}
