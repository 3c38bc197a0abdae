//! `tidemill move`: the moves and the decisions behind them, and seeing a move through.

use serde_json::{Value, json};
use tidemill::{Error, ErrorKind, Result};

use super::client::{Client, Remote, escape, items};
use super::table::{distance, harmless, millis, table, text};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the moves in flight with their step and deadline, and those that have ended.
    List(Concerning),
    /// Roll a move back, unless its destination has taken over already.
    Cancel {
        /// Such as m7
        #[arg(value_name = "MOVE")]
        id: String,
    },
    /// List the scheduler's recent choices and refusals, with their reasons.
    Decisions(Concerning),
}

#[derive(clap::Args)]
pub struct Concerning {
    /// Only those of this changefeed
    #[arg(short, long, value_name = "ID")]
    changefeed_id: Option<String>,
}

impl Concerning {
    pub fn query(&self) -> String {
        self.changefeed_id.as_ref().map(|id| format!("changefeed={}&", escape(id))).unwrap_or_default()
    }
}

pub fn run(Remote { client, command }: Remote<Command>) -> Result<()> {
    match command {
        Command::List(only) => client.print(&client.list("moves", &only.query())?, moves),
        Command::Cancel { id } => {
            let ended = client.post(&format!("moves/{}/cancel", escape(&id)), &json!({}))?;
            client.print(&ended, summary);
            if ended["outcome"] == "done" {
                let cause = format!("move {id} was done before it could be cancelled");
                return Err(Error::new(
                    ErrorKind::Interrupted,
                    cause,
                    "move the table back with `tidemill changefeed move-table`",
                ));
            }
        }
        Command::Decisions(only) => client.print(&client.list("decisions", &only.query())?, |all| {
            table(["AGO", "KIND", "CHANGEFEED", "NODE", "REASON"], items(all), "There are no decisions yet.", |it| {
                [
                    distance(&it["time"]),
                    text(&it["kind"]),
                    text(&it["changefeed"]),
                    text(&it["node_id"]),
                    text(&it["reason"]),
                ]
            })
        }),
    }
    Ok(())
}

fn summary(status: &Value) -> String {
    harmless(&text(&status["summary"]), "")
}

fn moves(all: &Value) -> String {
    let heading = ["MOVE", "CHANGEFEED", "KIND", "TABLES", "FROM", "TO", "AGO", "STEP", "OUTCOME", "REASON"];
    table(heading, items(all), "There are no moves.", |it| {
        let outcome = match it["outcome"].as_str() {
            Some(outcome) => format!("{outcome} after {}", millis(&it["took_ms"])),
            None => format!("in flight, {} to its deadline", distance(&it["deadline"])),
        };
        let reason = if it["outcome_reason"].is_null() { &it["reason"] } else { &it["outcome_reason"] };
        let [id, changefeed, kind, tables, from, to, step] =
            ["id", "changefeed", "kind", "tables", "from", "to", "step"].map(|key| text(&it[key]));
        [id, changefeed, kind, tables, from, to, distance(&it["began"]), step, outcome, text(reason)]
    })
}

/// Asks for moves and waits for them. It fails unless all are done.
pub fn carry_out(client: &Client, path: &str, body: &Value) -> Result<()> {
    let started = client.post(path, body)?;
    let ended = items(&started).iter().map(|it| client.get(&format!("moves/{}/outcome", escape(&text(&it["id"])))));
    let ended = ended.collect::<Result<Vec<_>>>()?;
    client.print(&json!({"total": ended.len(), "items": ended}), |_| match &*ended {
        [] => "Nothing had to move.".to_owned(),
        ended => Vec::from_iter(ended.iter().map(summary)).join("\n"),
    });
    match ended.iter().filter(|it| it["outcome"] != "done").count() {
        0 => Ok(()),
        failed => {
            let cause = format!("{failed} of {} moves did not go through", ended.len());
            Err(Error::new(ErrorKind::Unavailable, cause, "see what loads the nodes with `tidemill node list`"))
        }
    }
}
