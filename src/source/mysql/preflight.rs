//! What a server and an account must have before a changefeed can start, and whether the log will outlast a copy.

use super::server::{Facts, Server};
use super::{catalog, description, place};
use crate::advice::Advice;
use crate::change::TableName;
use crate::client::mysql::literal;
use crate::config::list;
use crate::error::{ErrorKind, Result};
use crate::source::Intention;

/// The bytes a second that a copy is counted on to reach.
const MODEST_RATE: u64 = 5 << 20;
/// A log that is kept for less does not outlast a night's outage.
const LEAST_RETENTION_SECONDS: u64 = 12 * 3600;

pub async fn check(server: &Server, intention: &Intention<'_>) -> Result<Vec<Advice>> {
    let facts = server.facts().await?;
    let mut advice = Vec::from_iter(facts.wrong_settings().map(Advice::unmet));
    // It takes both of the replication privileges.
    if advice.is_empty() {
        advice.extend(place::head(server).await.err().map(Advice::unmet));
    } else if let Err(error) = server.rows("SHOW BINARY LOGS").await {
        advice.extend((error.kind() == ErrorKind::Denied).then(|| Advice::unmet(error)));
    }
    let (mut names, mut bytes) = (Vec::new(), 0);
    for table in intention.copied {
        let name = catalog::name_of(server, *table).await?;
        bytes += description::size(server, &name).await?.bytes;
        names.push(name);
    }
    if intention.is_lasting || !names.is_empty() {
        advice.extend(retention(server, &facts, bytes / intention.rate.unwrap_or(u64::MAX).min(MODEST_RATE)).await?);
    }

    let grants = if names.is_empty() { Vec::new() } else { server.rows("SHOW GRANTS").await? };
    if !grants.is_empty()
        && !grants.iter().any(|it| ["LOCK TABLES", "ALL PRIVILEGES"].iter().any(|right| it.text(0).contains(right)))
    {
        let cause = "a copy from a busy server needs a moment's lock, which this account may not take";
        advice.push(Advice::risk(cause, server.lock_grant()));
    }
    if intention.keeps_tables && !names.is_empty() {
        advice.extend(left_out(server, &names).await?);
    }
    Ok(advice)
}

async fn retention(server: &Server, facts: &Facts, copy_seconds: u64) -> Result<Option<Advice>> {
    let (needed, number) =
        (LEAST_RETENTION_SECONDS.max(2 * copy_seconds), |name| facts.variable(name).parse::<f64>().ok());
    let hours = needed.div_ceil(3600).max(72);
    let (kept, remedy) = if facts.is_rds() {
        let query = "SELECT value FROM mysql.rds_configuration WHERE name = 'binlog retention hours'";
        let kept = server.one(query).await.ok().and_then(|row| row.number::<u64>(0)).unwrap_or(0);
        (kept * 3600, format!("CALL mysql.rds_set_configuration('binlog retention hours', {hours})"))
    } else {
        let seconds = number("binlog_expire_logs_seconds").filter(|it| *it > 0.0);
        let kept = seconds.or(number("expire_logs_days").map(|days| days * 86_400.0)).filter(|it| *it > 0.0);
        let kept = kept.filter(|_| facts.variable("binlog_expire_logs_auto_purge") != "OFF");
        (
            kept.map_or(u64::MAX, |it| it as u64),
            facts.setting("binlog_expire_logs_seconds", &(hours * 3600).to_string()),
        )
    };
    let cause = match copy_seconds > kept / 2 {
        true => format!("the binary log is kept for {kept} seconds, and the copy may take {copy_seconds}"),
        false => format!("the binary log is kept for {kept} seconds, so a longer copy or outage loses changes"),
    };
    Ok((kept < needed).then(|| Advice::risk(cause, remedy)))
}

async fn left_out(server: &Server, names: &[TableName]) -> Result<Vec<Advice>> {
    let schemas = std::collections::BTreeSet::from_iter(names.iter().map(|name| literal(&name.schema)));
    let (schemas, mut advice) = (Vec::from_iter(schemas).join(","), Vec::new());
    for (kind, catalog, schema, name) in [
        ("views", "VIEWS", "TABLE_SCHEMA", "TABLE_NAME"),
        ("routines", "ROUTINES", "ROUTINE_SCHEMA", "ROUTINE_NAME"),
        ("triggers", "TRIGGERS", "TRIGGER_SCHEMA", "TRIGGER_NAME"),
        ("events", "EVENTS", "EVENT_SCHEMA", "EVENT_NAME"),
        ("foreign keys of", "REFERENTIAL_CONSTRAINTS", "CONSTRAINT_SCHEMA", "TABLE_NAME"),
        ("grants to", "SCHEMA_PRIVILEGES", "TABLE_SCHEMA", "GRANTEE"),
        ("grants on tables to", "TABLE_PRIVILEGES", "TABLE_SCHEMA", "GRANTEE"),
    ] {
        let query = format!(
            "SELECT DISTINCT {name} FROM information_schema.{catalog} WHERE {schema} IN ({schemas}) ORDER BY 1"
        );
        let found = server.rows(&query).await?;
        let cause = format!("not copied: {kind} {}", list(found.iter().map(|row| row.text(0))));
        let remedy =
            "make them in the target before the cut-over; mysqldump --no-data --routines and SHOW GRANTS print them";
        advice.extend((!found.is_empty()).then(|| Advice::note(cause, remedy)));
    }
    Ok(advice)
}
