//! What Tidemill has created in a database, found by name and so without a data directory, and its removal.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::publication::{self, TEMPORARY};
use super::server::{PREFIX, Server, owner_lock};
use super::slot::drop_slot;
use crate::client::postgres::connect::{Purpose, connect};
use crate::client::postgres::fault::{Fault, Outcome, Step, state};
use crate::client::postgres::settings::Settings;
use crate::client::postgres::wire::Connection;
use crate::config::Uri;
use crate::error::Result;

/// A slot or publication that Tidemill created.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Leftover {
    /// What it is.
    pub kind: LeftoverKind,
    /// Its name in the database.
    pub name: String,
    /// The id of the data directory that it belongs to.
    pub owner: String,
    /// Whether that owner is connected now.
    pub active: bool,
    /// Whether no checkpoint depends on it.
    pub temporary: bool,
    /// How much WAL a slot keeps the server from deleting; 0 for a publication.
    pub retained_bytes: u64,
    /// A publication's tables, as `schema.table`.
    pub tables: Vec<String>,
}

/// The kind of a [`Leftover`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LeftoverKind {
    /// A replication slot.
    Slot,
    /// A publication.
    Publication,
}

impl std::fmt::Display for LeftoverKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Slot => "slot",
            Self::Publication => "publication",
        })
    }
}

/// What [`cleanup`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Cleanup {
    /// What it dropped.
    pub removed: Vec<Leftover>,
    /// What it left, because the owner is running or the URI names it.
    pub kept: Vec<Leftover>,
}

/// Lists what Tidemill has created in the URI's database, for one owner or for all. It changes nothing.
pub async fn leftovers(uri: &Uri, owner: Option<&str>) -> Result<Vec<Leftover>> {
    let mut sql =
        connect(&Arc::new(Settings::parse(uri, super::PARAMETERS)?), Purpose::Sql).await.map_err(Fault::into_error)?;
    let found = list(&mut sql, owner).await;
    sql.close().await;
    found.map_err(Fault::into_error)
}

/// Drops what Tidemill has created in the URI's database, for one owner or for all, except those that are running.
///
/// A stopped changefeed whose slot is dropped cannot resume.
pub async fn cleanup(uri: &Uri, owner: Option<&str>) -> Result<Cleanup> {
    clean(Arc::new(Settings::parse(uri, super::PARAMETERS)?), owner).await.map_err(Fault::into_error)
}

async fn clean(settings: Arc<Settings>, only: Option<&str>) -> Outcome<Cleanup> {
    let mut sql = connect(&settings, Purpose::Sql).await?;
    let mut by_owner: BTreeMap<String, Vec<Leftover>> = BTreeMap::new();
    for leftover in list(&mut sql, only).await? {
        by_owner.entry(leftover.owner.clone()).or_default().push(leftover);
    }
    let mut cleanup = Cleanup::default();
    for (owner, objects) in by_owner {
        let named = |object: &Leftover| [&settings.slot, &settings.publication].contains(&&Some(object.name.clone()));
        let removed = !objects.iter().any(named) && remove(&mut sql, &owner, &objects).await?;
        let list = if removed { &mut cleanup.removed } else { &mut cleanup.kept };
        list.extend(objects.into_iter().map(|object| Leftover { active: object.active && !removed, ..object }));
    }
    sql.close().await;
    Ok(cleanup)
}

/// Drops the temporary publications of processes that were killed. One of another role's is left to that role.
pub(super) async fn sweep(server: &Server, sql: &mut Connection) {
    let orphaned = |object: &Leftover| {
        object.temporary && !object.active && server.settings.publication.as_ref() != Some(&object.name)
    };
    for orphan in list(sql, None).await.unwrap_or_default().into_iter().filter(orphaned) {
        if let Err(fault) = remove(sql, &orphan.owner, std::slice::from_ref(&orphan)).await {
            tracing::debug!(error = %fault.into_error(), name = orphan.name, "cannot drop an orphaned publication");
        }
    }
}

/// Slots come first, which is the order to drop them in.
async fn list(sql: &mut Connection, only: Option<&str>) -> Outcome<Vec<Leftover>> {
    let query = "
        SELECT kind, name, owner, temporary, retained_bytes, tables,
               bool_or(in_use) OVER (PARTITION BY owner) OR hashtextextended($1 || owner, 0) IN (
                   SELECT classid::int8 << 32 | objid::int8 FROM pg_locks
                   WHERE locktype = 'advisory' AND objsubid = 1 AND mode = 'ShareLock'
                     AND database = (SELECT oid FROM pg_database WHERE datname = current_database())) AS active
        FROM (
            SELECT 'slot', slot_name::text, active, temporary,
                   greatest(pg_current_wal_lsn() - restart_lsn, 0)::int8, '{}'::text[]
            FROM pg_replication_slots WHERE database = current_database()
            UNION ALL
            SELECT 'publication', pubname, false, obj_description(p.oid, 'pg_publication') IS NOT DISTINCT FROM $2, 0,
                   ARRAY(SELECT nspname || '.' || relname FROM pg_publication_rel JOIN pg_class c ON c.oid = prrelid
                         JOIN pg_namespace n ON n.oid = relnamespace WHERE prpubid = p.oid ORDER BY 1)
            FROM pg_publication p
        ) object(kind, name, in_use, temporary, retained_bytes, tables),
        substring(name FROM '^' || $1 || '([0-9a-f]{12})(?:_[0-9]+){1,2}$') owner
        WHERE owner IS NOT NULL AND $3 IN ('', owner) ORDER BY owner, kind DESC, name";
    sql.query(query, &[PREFIX, TEMPORARY, only.unwrap_or_default()]).await
}

/// Drops an owner's objects unless it is running. Holding its lock keeps it from starting meanwhile.
async fn remove(sql: &mut Connection, owner: &str, objects: &[Leftover]) -> Outcome<bool> {
    let lock = owner_lock(owner);
    // The sessions of a process that has just ended take a moment to follow it.
    match sql.execute(Step::Query, &format!("SET LOCAL lock_timeout = '300ms'; SELECT pg_advisory_lock({lock})")).await
    {
        Err(fault) if fault.is(state::LOCK_TIMEOUT) => return Ok(false),
        outcome => outcome?,
    };
    let dropped = async {
        for object in objects {
            match object.kind {
                LeftoverKind::Slot => drop_slot(sql, &object.name).await?,
                LeftoverKind::Publication => publication::remove(sql, &object.name).await?,
            }
        }
        Outcome::Ok(())
    }
    .await;
    sql.execute(Step::Query, &format!("SELECT pg_advisory_unlock({lock})")).await?;
    match dropped {
        Err(fault) if fault.is(state::IN_USE) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
