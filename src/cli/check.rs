//! `tidemill check`: all that stands in a changefeed's way, and its risks.

use std::process::ExitCode;

use tidemill::{Result, Runtime, Severity};

use super::args::{CopyArgs, FeedArgs, SourceArgs};
use super::{show, show_json};

#[derive(clap::Args)]
#[command(after_help = "It changes nothing. Exit status: 0 if the changefeed can be created, 1 if not.")]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// Where changes are to go [default: only the source is checked]
    #[arg(long, value_name = "URI")]
    sink_uri: Option<String>,
    #[command(flatten)]
    feed: FeedArgs,
    #[command(flatten)]
    copy: CopyArgs,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let (source, sink) = (args.source.uri()?, args.feed.sink(args.sink_uri.as_deref().unwrap_or("blackhole://"))?);
    let changefeed = args.copy.apply(args.feed.changefeed("default", &source, &sink)?);
    let runtime = Runtime::builder().ephemeral().nodes(1).start().await?;
    let advice = runtime.check(changefeed).await;
    let advice = runtime.shutdown().await.and(advice)?;
    let unmet = advice.iter().filter(|it| it.severity == Severity::Unmet).count();
    if args.json {
        show_json(&serde_json::json!({"total": advice.len(), "unmet": unmet, "items": advice}));
    } else {
        for it in &advice {
            let label = match it.severity {
                Severity::Unmet => "unmet",
                Severity::Risk => " risk",
                Severity::Note => " note",
            };
            show(format_args!("{label}: {}\n  fix: {}", it.finding.cause(), it.finding.remedy()));
        }
        match unmet {
            0 => show("All prerequisites are met."),
            1 => show("1 prerequisite is not met."),
            _ => show(format_args!("{unmet} prerequisites are not met.")),
        }
    }
    Ok(ExitCode::from(u8::from(unmet > 0)))
}
