//! What a server and a role must have before a changefeed can start, with the fix as each kind of host wants it.

use postgres_protocol::escape::escape_identifier;
use serde::Deserialize;

use super::server::Server;
use super::slot::Slot;
use crate::advice::Advice;
use crate::client::postgres::fault::{Fault, Outcome};
use crate::client::postgres::wire::{Connection, array};
use crate::config::list;
use crate::error::{Error, ErrorKind};
use crate::source::Intention;

#[derive(Deserialize)]
struct Facts {
    /// The role that a managed service has in place of a superuser.
    service: Option<String>,
    wal_level: String,
    may_replicate: bool,
    may_create: bool,
    has_publication: bool,
    free_slots: i64,
    free_senders: i64,
    keeps_all: bool,
}

impl Facts {
    async fn read(sql: &mut Connection, publication: &str) -> Outcome<Self> {
        let query = "
            SELECT (SELECT min(rolname) FROM pg_roles
                    WHERE rolname IN ('rds_superuser', 'cloudsqlsuperuser', 'azure_pg_admin', 'neon_superuser')) AS service,
                   current_setting('wal_level') AS wal_level,
                   EXISTS (SELECT FROM pg_roles WHERE rolname = current_user AND (rolsuper OR rolreplication)
                              OR rolname = 'rds_replication' AND pg_has_role(oid, 'USAGE')) AS may_replicate,
                   has_database_privilege(current_database(), 'CREATE') AS may_create,
                   EXISTS (SELECT FROM pg_publication WHERE pubname = $1) AS has_publication,
                   current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots) AS free_slots,
                   current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication) AS free_senders,
                   current_setting('max_slot_wal_keep_size') = '-1' AS keeps_all";
        sql.one(query, &[publication]).await
    }

    /// How a setting is changed there.
    fn setting(&self, name: &str, value: &str, needs_restart: bool) -> String {
        let (name, value) = match (self.service.as_deref(), name) {
            (Some("rds_superuser"), "wal_level") => ("rds.logical_replication", "1"),
            (Some("cloudsqlsuperuser"), "wal_level") => ("cloudsql.logical_decoding", "on"),
            _ => (name, value),
        };
        let restart = if needs_restart { ", then restart the server" } else { "" };
        match self.service.as_deref() {
            None if needs_restart => format!("ALTER SYSTEM SET {name} = {value}{restart}"),
            None => format!("ALTER SYSTEM SET {name} = {value}; SELECT pg_reload_conf()"),
            Some("rds_superuser") => format!("set {name} = {value} in the instance's parameter group{restart}"),
            Some("cloudsqlsuperuser") => format!("set the database flag {name} = {value}{restart}"),
            Some("neon_superuser") if name == "wal_level" => {
                "enable logical replication in the project's settings".into()
            }
            Some(_) => format!("set the server parameter {name} = {value}{restart}"),
        }
    }

    fn wrong_level(&self) -> Option<Error> {
        let cause = format!("the server's wal_level is {}, so its log does not carry rows", self.wal_level);
        (self.wal_level != "logical")
            .then(|| Error::new(ErrorKind::Prerequisite, cause, self.setting("wal_level", "logical", true)))
    }
}

pub async fn check_wal_level(sql: &mut Connection) -> Outcome<()> {
    Facts::read(sql, "").await?.wrong_level().map_or(Ok(()), |error| Err(error.into()))
}

pub async fn check(
    server: &Server,
    slot: &Slot,
    sql: &mut Connection,
    intention: &Intention<'_>,
) -> Outcome<Vec<Advice>> {
    let (publication, role) = (server.publication(sql), server.role());
    let facts = Facts::read(sql, &publication).await?;
    let mut advice = Vec::from_iter(facts.wrong_level().map(Advice::unmet));
    let held = slot.is_held(sql).await.map_err(Fault::into_error);
    advice.extend(held.clone().err().map(Advice::unmet));
    let mut need = |is_met: bool, kind, cause: String, remedy: String| {
        advice.extend((!is_met).then(|| Advice::unmet(Error::new(kind, cause, remedy))));
    };
    need(facts.may_replicate, ErrorKind::Denied, format!("role {role} may not use replication"), {
        let is_rds = facts.service.as_deref() == Some("rds_superuser");
        if is_rds { format!("GRANT rds_replication TO {role}") } else { format!("ALTER ROLE {role} REPLICATION") }
    });
    let database = escape_identifier(&server.settings.database);
    need(
        facts.may_create || facts.has_publication || !server.owns_publication(),
        ErrorKind::Denied,
        format!("role {role} may not create a publication"),
        format!("GRANT CREATE ON DATABASE {database} TO {role}, or name a publication with ?publication=NAME"),
    );
    let is_new = held == Ok(false) && intention.is_first;
    need(facts.free_slots > 0 || !is_new, ErrorKind::Prerequisite, "all replication slots are in use".into(), {
        format!(
            "drop unused slots (see `tidemill source list`), or {}",
            facts.setting("max_replication_slots", "N", true)
        )
    });
    need(facts.free_senders > 0 || !is_new, ErrorKind::Prerequisite, "no WAL sender is free".into(), {
        format!("end unused replication connections, or {}", facts.setting("max_wal_senders", "N", true))
    });
    if facts.keeps_all && intention.is_lasting {
        advice.push(Advice::risk(
            "max_slot_wal_keep_size is unlimited, so a changefeed that stands still can fill the server's disk",
            facts.setting("max_slot_wal_keep_size", "'50GB'", false),
        ));
    }
    if intention.keeps_tables && !intention.copied.is_empty() {
        advice.extend(left_out(sql, intention).await?);
    }
    Ok(advice)
}

async fn left_out(sql: &mut Connection, intention: &Intention<'_>) -> Outcome<Vec<Advice>> {
    #[derive(Deserialize)]
    struct Objects {
        kind: String,
        names: Vec<String>,
    }
    let query = "
        WITH ours AS (SELECT oid, relnamespace, relacl, relowner FROM pg_class WHERE oid = ANY ($1::oid[])),
             schemas AS (SELECT DISTINCT relnamespace FROM ours)
        SELECT kind, array_agg(DISTINCT name) AS names FROM (
            SELECT CASE relkind WHEN 'S' THEN 'sequences that belong to no column' ELSE 'views' END,
                   oid::regclass::text, oid FROM pg_class c
            WHERE relnamespace IN (TABLE schemas) AND (relkind IN ('v', 'm') OR relkind = 'S' AND NOT EXISTS (
                SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype IN ('a', 'i')))
            UNION ALL SELECT 'routines', oid::regproc::text, oid FROM pg_proc WHERE pronamespace IN (TABLE schemas)
            UNION ALL SELECT 'triggers', format('%I on %s', tgname, tgrelid::regclass), oid FROM pg_trigger
            WHERE tgrelid = ANY ($1::oid[]) AND NOT tgisinternal
            UNION ALL SELECT 'grants on', oid::regclass::text, oid FROM ours, aclexplode(relacl) WHERE grantee <> relowner
            UNION ALL SELECT 'foreign keys, checks and exclusions of', conrelid::regclass::text, oid FROM pg_constraint
            WHERE conrelid = ANY ($1::oid[]) AND contype IN ('f', 'c', 'x')
        ) found(kind, name, id)
        WHERE NOT EXISTS (SELECT FROM pg_depend WHERE objid = id AND deptype = 'e') GROUP BY kind ORDER BY kind";
    let found: Vec<Objects> = sql.query(query, &[&array(intention.copied.iter().map(|table| table.0))]).await?;
    let note = |Objects { kind, names }| {
        let remedy = "make them in the target before the cut-over; pg_dump --schema-only prints them";
        Advice::note(format!("not copied: {kind} {}", list(names.iter())), remedy)
    };
    Ok(found.into_iter().map(note).collect())
}
