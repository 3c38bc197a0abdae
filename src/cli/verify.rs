//! `tidemill verify`: compares two databases, lists the keys that differ, and mends them if asked.

use std::path::PathBuf;
use std::process::ExitCode;

use tidemill::{DifferenceKind, Result, Verdict, Verification};

use super::args::{self, FeedArgs};
use super::{show, show_json};

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 if equal or repaired, 1 if rows differ, 2 if they could not be compared.")]
pub struct Args {
    /// A stored changefeed, which may be running
    #[arg(short, long, value_name = "ID", required_unless_present = "source_uri")]
    #[arg(conflicts_with_all = ["source_uri", "sink_uri", "tables", "config"])]
    changefeed_id: Option<String>,
    /// Where it is stored
    #[arg(long, value_name = "DIR", default_value = args::DATA_DIR)]
    data_dir: PathBuf,
    /// The database that is right
    #[arg(long, value_name = "URI", requires = "sink_uri")]
    source_uri: Option<String>,
    /// A file that holds the source's password. TIDEMILL_SOURCE_PASSWORD may hold it instead.
    #[arg(long, value_name = "FILE")]
    source_password_file: Option<PathBuf>,
    /// The database that should be equal to it
    #[arg(long, value_name = "URI", requires = "source_uri")]
    sink_uri: Option<String>,
    #[command(flatten)]
    feed: FeedArgs,
    /// Make the target's rows the source's where they differ
    #[arg(long)]
    repair: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let verification = match args.source_uri.zip(args.sink_uri) {
        Some((source, sink)) => {
            let source = args::source_uri(&source, args.source_password_file.as_deref())?;
            Verification::new(args.feed.changefeed("default", &source, &args.feed.sink(&sink)?)?)?
        }
        None => Verification::stored(args.data_dir, &args.changefeed_id.unwrap_or_default())?,
    };
    let verdicts = verification.repair(args.repair).run().await?;
    let is_equal = verdicts.iter().all(Verdict::is_equal);
    if args.json {
        #[derive(serde::Serialize)]
        struct List<'a> {
            total: usize,
            is_equal: bool,
            items: &'a [Verdict],
        }
        show_json(&List { total: verdicts.len(), is_equal, items: &verdicts });
    } else {
        verdicts.iter().for_each(print);
    }
    let differs = verdicts.iter().any(|it| !it.is_equal() && !it.is_filtered);
    Ok(ExitCode::from(if differs { 1 } else { 2 * u8::from(!is_equal) }))
}

fn print(verdict: &Verdict) {
    let Verdict { table, rows, differences, restless_rows, .. } = verdict;
    for difference in differences {
        let kind = match difference.kind {
            DifferenceKind::Changed => "changed",
            DifferenceKind::Missing => "missing",
            DifferenceKind::Extra => "extra",
        };
        show(format_args!(
            "{table} {} {kind}{}",
            difference.key,
            if difference.is_repaired { ", repaired" } else { "" }
        ));
    }
    let (count, repaired) = (differences.len(), differences.iter().filter(|it| it.is_repaired).count());
    let mut summary = match count {
        _ if verdict.is_filtered => "not compared, since event filters leave changes out".to_owned(),
        _ if verdict.is_missing => "the target has no such table".to_owned(),
        _ if verdict.is_partial => format!("{rows} rows, more than {count} differ; resync the table"),
        0 => format!("{rows} rows, equal"),
        _ => format!("{rows} rows, {count} differ"),
    };
    summary.extend((repaired > 0).then(|| format!(", {repaired} repaired")));
    summary.extend((*restless_rows > 0).then(|| format!(" ({restless_rows} changed too often to compare)")));
    show(format_args!("{table}: {summary}"));
}
