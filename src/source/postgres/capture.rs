//! Puts tables in the log, and finds the position above which it has all of their changes.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::audit::Stamp;
use super::catalog::Survey;
use super::server::{Server, head};
use super::slot::Slot;
use super::{leftover, preflight, publication};
use crate::change::TableId;
use crate::client::postgres::connect::Purpose;
use crate::client::postgres::fault::{Fault, Outcome, state};
use crate::client::postgres::wire::Connection;
use crate::error::{Error, ErrorKind, Result};
use crate::source::Capture;

/// As long as the session's `statement_timeout` gives the creation of a slot.
const WRITERS_DEADLINE: Duration = Duration::from_secs(25);

pub async fn capture(server: &Server, slot: &Slot, tables: &[TableId]) -> Outcome<Vec<Capture>> {
    let sql = &mut *server.sql().await?;
    // Everything that can be known to fail is tried before anything is created.
    preflight::check_wal_level(sql).await?;
    let replication = if slot.is_held(sql).await? { None } else { Some(server.connect(Purpose::Replication).await?) };
    let survey = Survey::take(server, sql, Some(tables)).await?;
    check(&survey, tables)?;
    leftover::sweep(server, sql).await;

    // A slot cannot read through a publication that is newer than the changes.
    if server.owns_publication() {
        publication::publish(server, sql, &survey).await?;
    }
    let created = replication.is_some();
    if let Some(replication) = replication {
        match slot.create(sql, replication).await {
            Err(fault) if fault.is(state::CANCELED) => {
                let oldest = writers(sql).await?.into_iter().next();
                return Err(oldest.map_or(fault, |writer| writer.blocks("a replication slot cannot be created")));
            }
            outcome => outcome?,
        }
    }
    // Stamped first, so that whatever happens from here on is the audit's to find.
    let survey = Survey::take(server, sql, Some(tables)).await?;
    check(&survey, tables)?;
    let since = if server.settings.slot.is_some() && server.lineage.lock().is_empty() {
        // Taking over from another consumer: the user vouches for the publication back to where that one stopped.
        slot.confirmed(sql).await?
    } else {
        // A transaction that was open when its table was published arrives in part. A new slot has waited already.
        if !created && !tables.is_empty() {
            outwait_writers(sql).await?;
            if server.owns_publication() {
                publication::refresh_streams(server, sql).await?;
            }
        }
        head(sql).await?.position
    };

    let capture = |&table: &TableId| {
        let tree = survey.require(table)?;
        let publication = (survey.publication.as_ref().filter(|_| survey.covers_all(tree))).ok_or_else(|| {
            Error::needs_copy(format!("{} left the publication while it was being added", tree.root.name()))
        })?;
        let stamp = Stamp::of(publication, tree);
        stamp.teach(server, tree.root.id);
        server.lineage.lock().forget_departed(tree);
        Ok(Capture { table, since, stamp: stamp.encode() })
    };
    tables.iter().map(capture).collect()
}

fn check(survey: &Survey, tables: &[TableId]) -> Result<()> {
    survey.check_publication()?;
    tables.iter().try_for_each(|&table| survey.obstacle(survey.require(table)?).map_or(Ok(()), Err))
}

/// An open transaction that has written.
#[derive(Deserialize)]
struct Writer {
    xid: String,
    /// It is in our database.
    here: bool,
    description: String,
    remedy: String,
}

impl Writer {
    fn blocks(self, what: &str) -> Fault {
        let cause = format!("{what} until transaction {} ends, which {} keeps open", self.xid, self.description);
        Error::new(ErrorKind::Unavailable, cause, format!("wait for it, or end it with {}", self.remedy)).into()
    }
}

/// Oldest first.
async fn writers(sql: &mut Connection) -> Outcome<Vec<Writer>> {
    let query = "
        SELECT xid::text, coalesce(database = current_database(), false) AS here, description, remedy FROM (
            SELECT backend_xid, datname,
                   format('backend %s (role %s, database %s, application %L)', pid, usename, datname, application_name),
                   format('SELECT pg_terminate_backend(%s)', pid)
            FROM pg_stat_activity WHERE backend_xid IS NOT NULL
            UNION ALL
            SELECT transaction, database, format('a PREPARE TRANSACTION in database %s', database),
                   format('COMMIT PREPARED %L or ROLLBACK PREPARED', gid)
            FROM pg_prepared_xacts
        ) open(xid, database, description, remedy) ORDER BY age(open.xid) DESC";
    sql.query(query, &[]).await
}

async fn outwait_writers(sql: &mut Connection) -> Outcome<()> {
    let deadline = Instant::now() + WRITERS_DEADLINE;
    let awaited: Vec<_> = writers(sql).await?.into_iter().filter(|open| open.here).map(|open| open.xid).collect();
    while let Some(writer) = writers(sql).await?.into_iter().find(|writer| awaited.contains(&writer.xid)) {
        if Instant::now() >= deadline {
            return Err(writer.blocks("the tables cannot be captured"));
        }
        sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}
