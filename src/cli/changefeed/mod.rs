//! `tidemill changefeed`: each command is one call to a server.

mod text;

use std::path::PathBuf;

use serde_json::{Value, json};
use tidemill::api::http::Method;
use tidemill::{ExistingRows, Result, Snapshot};

use super::args::{self, BoundArgs, CopyArgs, FeedArgs, SourceArgs};
use super::client::{Client, Remote, escape};
use super::moves::{Concerning, carry_out};
use super::say;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a changefeed, and start it.
    Create {
        /// Letters, digits, - and _ [default: one is made up]
        #[arg(short, long, value_name = "ID")]
        changefeed_id: Option<String>,
        #[command(flatten)]
        source: SourceArgs,
        /// Where changes go: kafka://host:port/topic, postgres://…/database, mysql://…/, stdout:// or blackhole://
        #[arg(long, value_name = "URI")]
        sink_uri: String,
        #[command(flatten)]
        feed: FeedArgs,
        #[command(flatten)]
        copy: CopyArgs,
        #[command(flatten)]
        bounds: BoundArgs,
    },
    /// List the changefeeds with their lag, and what holds them.
    List {
        /// Only those that are normal, warning, stopped, failed or finished
        #[arg(long)]
        state: Option<String>,
        #[command(flatten)]
        at_rest: AtRest,
    },
    /// Show a changefeed's state, positions and settings, and the changes that it has skipped.
    Query(Named),
    /// Say in plain words what holds a changefeed, and which command to run next.
    Explain(Named),
    /// Change what is given, and keep the rest. A running changefeed goes on; a paused one stays paused.
    Update(Update),
    /// Stop a changefeed. The source keeps its history.
    Pause(Named),
    /// Start a paused or failed changefeed from its checkpoint.
    Resume(Named),
    /// Delete a changefeed, and its hold on the source's history.
    Remove {
        #[command(flatten)]
        named: Named,
        #[command(flatten)]
        at_rest: AtRest,
    },
    /// Move a table to a node, and wait. Fails if it did not end up there.
    MoveTable {
        #[command(flatten)]
        table: Table,
        /// Such as n2
        #[arg(short = 'd', long, value_name = "ID")]
        target_node_id: String,
        /// Even if that node is overloaded or cooling down
        #[arg(long)]
        force: bool,
    },
    /// Cut a table into parts by key hash, and wait.
    SplitTable {
        #[command(flatten)]
        table: Table,
        /// 2 to 64
        #[arg(long, value_name = "N", default_value = "2")]
        parts: usize,
    },
    /// Make one span of a split table, and wait.
    MergeTable(Table),
    /// Copy tables again while the others go on.
    Resync {
        #[command(flatten)]
        named: Named,
        /// schema.table globs; '*.*' also gets past lost history
        #[arg(short, long, alias = "tables", value_name = "GLOB,...", required = true)]
        table: Vec<String>,
    },
    /// Give up the one change that a changefeed has failed at, keep a record of it, and resume.
    Skip {
        #[command(flatten)]
        named: Named,
        /// The change's version, as explain shows it
        #[arg(long, value_name = "VERSION")]
        change: String,
    },
    /// List a changefeed's spans and their nodes.
    Spans(Named),
    /// List recent faults, and what was done about them.
    Faults(Concerning),
}

#[derive(clap::Args)]
pub struct Named {
    /// The changefeed
    #[arg(short = 'c', long = "changefeed-id", value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    id: String,
}

impl Named {
    fn path(&self, rest: &str) -> String {
        format!("changefeeds/{}{rest}", escape(&self.id))
    }

    fn tell(&self, client: &Client, action: &str, body: &Value, outcome: &str) -> Result<()> {
        client.print(&client.post(&self.path(action), body)?, |_| format!("Changefeed {} {outcome}.", self.id));
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Table {
    #[command(flatten)]
    named: Named,
    /// The table
    #[arg(short, long, value_name = "SCHEMA.TABLE")]
    table: String,
}

#[derive(clap::Args)]
pub struct AtRest {
    /// Work on this data directory, which no server may be using, instead of calling one
    #[arg(long, value_name = "DIR", conflicts_with = "server")]
    data_dir: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Update {
    #[command(flatten)]
    named: Named,
    /// Another address or other credentials for the same source
    #[arg(long, value_name = "URI")]
    source_uri: Option<String>,
    /// A file that holds the source's password. TIDEMILL_SOURCE_PASSWORD may hold it instead.
    #[arg(long, value_name = "FILE", requires = "source_uri")]
    source_password_file: Option<PathBuf>,
    /// Other credentials or parameters for the same sink
    #[arg(long, value_name = "URI")]
    sink_uri: Option<String>,
    #[command(flatten)]
    feed: FeedArgs,
    /// What becomes of the existing rows of tables that are added [default: as it was created]
    #[arg(long)]
    snapshot: Option<Snapshot>,
    /// What becomes of the rows that a target's table has already
    #[arg(long, value_name = "CHOICE")]
    on_existing_rows: Option<ExistingRows>,
    /// The most bytes a second for a copy or a catch-up, such as 20MiB; 0 lifts the limit
    #[arg(long, value_name = "RATE", value_parser = args::rate)]
    catch_up_rate: Option<u64>,
    /// Finish at this position; 0 lifts the target
    #[arg(long, value_name = "POSITION")]
    target_position: Option<String>,
}

/// Sends a changefeed with its tables and settings, and shows what has become of it.
fn define(client: &Client, (method, path): (Method, &str), mut body: Value, feed: &FeedArgs) -> Result<()> {
    (body["tables"], body["config_toml"]) = (json!(feed.tables()), json!(feed.settings()?));
    let detail = client.call(method, path, &body)?;
    let warnings = detail["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str);
    warnings.filter(|_| !body["config_toml"].is_null()).for_each(|warning| say(format_args!("warning: {warning}")));
    client.print(&detail, text::detail);
    Ok(())
}

pub fn run(Remote { mut client, command }: Remote<Command>) -> Result<()> {
    if let Command::List { at_rest, .. } | Command::Remove { at_rest, .. } = &command {
        client.data_dir.clone_from(&at_rest.data_dir);
    }
    match command {
        Command::Create { changefeed_id, source, sink_uri, feed, copy, bounds } => {
            let body = json!({
                "changefeed_id": changefeed_id,
                "source_uri": source.uri()?,
                "sink_uri": feed.sink(&sink_uri)?,
                "snapshot": copy.snapshot,
                "on_existing_rows": copy.on_existing_rows,
                "catch_up_rate": copy.catch_up_rate,
                "start_ts": bounds.start_position,
                "target_ts": bounds.target_position,
            });
            define(&client, (Method::POST, "changefeeds"), body, &feed)?;
        }
        Command::Update(update) => {
            let source = |text| args::source_uri(text, update.source_password_file.as_deref());
            let body = json!({
                "source_uri": update.source_uri.as_deref().map(source).transpose()?,
                "sink_uri": update.feed.sink_if_given(update.sink_uri.as_deref())?,
                "snapshot": update.snapshot,
                "on_existing_rows": update.on_existing_rows,
                "catch_up_rate": update.catch_up_rate,
                "target_ts": update.target_position,
            });
            define(&client, (Method::PUT, &update.named.path("")), body, &update.feed)?;
        }
        Command::List { state, .. } => {
            let query = state.map(|state| format!("state={}&", escape(&state))).unwrap_or_default();
            client.print(&client.list("changefeeds", &query)?, text::list);
        }
        Command::Query(named) => client.print(&client.get(&named.path(""))?, text::detail),
        Command::Explain(named) => {
            client.print(&client.get(&named.path("/explain"))?, |it| text::explanation(it, &client.flags()))
        }
        Command::Pause(named) => named.tell(&client, "/pause", &json!({}), "is not running now")?,
        Command::Resume(named) => named.tell(&client, "/resume", &json!({}), "is resumed")?,
        Command::Remove { named, .. } => {
            let reply = client.call(Method::DELETE, &named.path(""), &json!({}))?;
            client.print(&reply, |_| format!("Changefeed {} is removed.", named.id));
        }
        Command::MoveTable { table: Table { named, table }, target_node_id, force } => {
            let body = json!({"table": table, "target_node_id": target_node_id, "force": force});
            carry_out(&client, &named.path("/move_table"), &body)?;
        }
        Command::SplitTable { table: Table { named, table }, parts } => {
            carry_out(&client, &named.path("/split_table"), &json!({"table": table, "parts": parts}))?;
        }
        Command::MergeTable(Table { named, table }) => {
            carry_out(&client, &named.path("/merge_table"), &json!({"table": table}))?
        }
        Command::Resync { named, table } => {
            let tables = Vec::from_iter(table.iter().flat_map(|list| args::table_rules(list)));
            named.tell(&client, "/resync", &json!({"tables": tables}), "is copying those tables again")?;
        }
        Command::Skip { named, change } => {
            client.print(&client.post(&named.path("/skip"), &json!({"version": change}))?, text::skipped);
        }
        Command::Spans(named) => client.print(&client.list(&named.path("/spans"), "")?, text::spans),
        Command::Faults(only) => client.print(&client.list("faults", &only.query())?, text::faults),
    }
    Ok(())
}
