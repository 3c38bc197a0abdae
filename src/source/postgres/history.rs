//! Whether a slot still has everything above a watermark. PostgreSQL would start later without a word.

use std::sync::Arc;

use serde::Deserialize;

use super::server::TIMELINE;
use crate::change::{Position, Watermark};
use crate::client::gap;
use crate::client::postgres::fault::{Outcome, Step};
use crate::client::postgres::wire::Connection;
use crate::error::Error;

/// A slot's row in the catalog.
#[derive(Deserialize)]
pub struct SlotState {
    /// None for a physical slot, and for one that is still being created.
    pub confirmed: Option<Position>,
    pub active: bool,
    pub invalidated: bool,
    /// It decodes this database with pgoutput.
    pub fits: bool,
}

pub async fn slot_state(sql: &mut Connection, name: &str) -> Outcome<Option<SlotState>> {
    let query = "
        SELECT confirmed_flush_lsn AS confirmed, active,
               coalesce(wal_status = 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL, false) AS invalidated,
               coalesce(plugin = 'pgoutput' AND database = current_database(), false) AS fits
        FROM pg_replication_slots s WHERE slot_name = $1";
    Ok(sql.query(query, &[name]).await?.pop())
}

pub fn unfit(slot: &str) -> Error {
    Error::config(
        format!("slot {slot} does not decode this database with pgoutput"),
        "name a logical slot of this database whose plugin is pgoutput, or leave ?slot= out",
    )
}

/// Checks the slot `name`, which users know as `known_as`, and gives its confirmed position.
pub async fn check_slot(sql: &mut Connection, name: &str, known_as: &str, after: Position) -> Outcome<Position> {
    let missed = |why: &str| {
        Err(gap(format!("replication slot {known_as} {why}, so the changes after {after} are gone")).into())
    };
    match slot_state(sql, name).await? {
        None => missed("no longer exists (it was dropped, did not survive a failover, or was temporary)"),
        Some(slot) if !slot.fits => Err(unfit(known_as).into()),
        Some(slot) if slot.invalidated => missed("was invalidated by the server (see max_slot_wal_keep_size)"),
        Some(SlotState { confirmed: Some(confirmed), .. }) if confirmed <= after => Ok(confirmed),
        Some(SlotState { confirmed: Some(confirmed), .. }) => {
            missed(&format!("starts at {confirmed} (it was created again, or another consumer has moved it)"))
        }
        Some(_) => missed("is being created again"),
    }
}

/// Checks that `after` lies in this server's past, and gives the server's timeline.
pub async fn check_timeline(
    sql: &mut Connection,
    replication: &mut Connection,
    after: &Watermark,
) -> Outcome<Arc<str>> {
    #[derive(Deserialize)]
    struct Log {
        timeline: Arc<str>,
        flushed: Position,
    }
    let query = format!("SELECT {TIMELINE} AS timeline, pg_current_wal_flush_lsn() AS flushed");
    let (log, position): (Log, _) = (sql.one(&query, &[]).await?, after.position);
    if let Some(then) = after.token.as_deref().filter(|then| **then != *log.timeline) {
        // The first timeline has no history file.
        let history = match log.timeline.parse::<u32>() {
            Ok(now @ 2..) => replication.execute(Step::Slot, &format!("TIMELINE_HISTORY {now}")).await?.pop(),
            _ => None,
        };
        let left_at = history.unwrap_or_default().lines().find_map(|line| {
            let mut fields = line.split_whitespace();
            (fields.next()? == then).then(|| fields.next()?.parse::<Position>().ok())?
        });
        if left_at.is_none_or(|left_at| left_at < position) {
            return Err(gap(format!(
                "the server is on timeline {}, whose history does not include {position} of timeline {then}: \
                 it was restored, or promoted while it was behind",
                log.timeline
            ))
            .into());
        }
    }
    if position > log.flushed {
        let end = log.flushed;
        return Err(gap(format!(
            "the server's log ends at {end}, before {position}: it was restored, or is another one"
        ))
        .into());
    }
    Ok(log.timeline)
}
