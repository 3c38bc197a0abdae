//! One database as one owner sees it: kept connections, the names of the owner's objects, and the end of the log.
//!
//! Every connection holds a shared advisory lock on the owner, which is how others tell that it is running.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::Mutex;
use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::partition::Lineage;
use crate::change::Watermark;
use crate::client::postgres::connect::{Purpose, connect};
use crate::client::postgres::fault::{Outcome, Step, garbled, state};
use crate::client::postgres::settings::Settings;
use crate::client::postgres::wire::Connection;
use crate::source::SourceContext;

pub const PREFIX: &str = "tidemill_";
/// One for the audit, and one for whatever else runs beside it.
const KEPT_CONNECTIONS: usize = 2;

/// SQL for the server's clock, in microseconds since 1970.
pub const CLOCK: &str = "(extract(epoch FROM clock_timestamp()) * 1000000)::int8";
/// SQL for the timeline that the server writes.
pub const TIMELINE: &str = "('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int8::text";

pub struct Server {
    pub settings: Arc<Settings>,
    pub owner: String,
    pub durable: bool,
    term: u32,
    pub lineage: Mutex<Lineage>,
    kept: Mutex<Vec<Connection>>,
}

/// SQL for the key of an owner's advisory lock.
pub fn owner_lock(owner: &str) -> String {
    format!("hashtextextended({}, 0)", escape_literal(&format!("{PREFIX}{owner}")))
}

impl Server {
    pub fn new(settings: Settings, context: &SourceContext) -> Self {
        let (owner, &SourceContext { durable, term, .. }) = (context.owner.clone(), context);
        Self { settings: Arc::new(settings), owner, durable, term, lineage: Mutex::default(), kept: Mutex::default() }
    }

    pub async fn connect(&self, purpose: Purpose) -> Outcome<Connection> {
        let mut connection = connect(&self.settings, purpose).await?;
        connection
            .execute(Step::Query, &format!("SELECT pg_advisory_lock_shared({})", owner_lock(&self.owner)))
            .await?;
        if self.term > 0 {
            self.succeed(&mut connection).await?;
        }
        Ok(connection)
    }

    /// Marks the connection with its term, and ends those of earlier terms. A replica that is frozen or cut off would
    /// otherwise keep the slot until the server gives up on it.
    async fn succeed(&self, connection: &mut Connection) -> Outcome<()> {
        let (class, term) = (format!("({} & 2147483647)::int4", owner_lock(&self.owner)), self.term);
        let statement = format!(
            "SELECT pg_advisory_lock_shared({class}, {term});
             SELECT pg_terminate_backend(pid) FROM pg_locks
             WHERE locktype = 'advisory' AND objsubid = 2 AND classid = {class}::oid AND objid < {term}"
        );
        match connection.execute(Step::Query, &statement).await {
            // They are another role's, from before the credentials changed.
            Err(fault) if fault.is(state::NO_PRIVILEGE) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// A connection for SQL: a kept one that is still alive, or a new one.
    pub async fn sql(&self) -> Outcome<Session<'_>> {
        loop {
            let Some(mut connection) = self.kept.lock().pop() else { break };
            if connection.is_usable() {
                return Ok(Session { server: self, connection: vec![connection] });
            }
        }
        Ok(Session { server: self, connection: vec![self.connect(Purpose::Sql).await?] })
    }

    pub fn keep(&self, mut connection: Connection) {
        let mut kept = self.kept.lock();
        if kept.len() < KEPT_CONNECTIONS && connection.is_usable() {
            kept.push(connection);
        }
    }

    /// Quoted.
    pub fn role(&self) -> String {
        escape_identifier(&self.settings.user)
    }

    pub async fn disconnect(&self) {
        let kept = std::mem::take(&mut *self.kept.lock());
        for connection in kept {
            connection.close().await;
        }
    }

    /// The name of the slot and of the publication that we create. Slot names are shared by all databases.
    pub fn own_name(&self, sql: &Connection) -> String {
        format!("{PREFIX}{}_{}", self.owner, sql.facts.database_id)
    }

    pub fn publication(&self, sql: &Connection) -> String {
        self.settings.publication.clone().unwrap_or_else(|| self.own_name(sql))
    }

    pub fn owns_publication(&self) -> bool {
        self.settings.publication.is_none()
    }
}

/// The end of the log, flushed, so that a stream can reach it and a crash cannot take it back.
pub async fn head(sql: &mut Connection) -> Outcome<Watermark> {
    // Asynchronous commits lie between the two ends, and a commit flushes them only if it has written something. The
    // message is taken back, or every other reader of the log would be handed it.
    let statements = format!(
        "BEGIN; SAVEPOINT mark;
         SELECT CASE WHEN inserted = pg_current_wal_flush_lsn() THEN inserted
                     ELSE pg_logical_emit_message(true, 'tidemill', '') END, {CLOCK}, {TIMELINE}
         FROM pg_current_wal_insert_lsn() inserted;
         ROLLBACK TO mark; COMMIT"
    );
    let head = match &sql.execute(Step::Query, &statements).await?[..] {
        [position, clock, timeline] => (position.parse().ok().zip(clock.parse().ok()))
            .map(|(position, time_micros)| Watermark { position, time_micros, token: Some(timeline.as_str().into()) }),
        _ => None,
    };
    Ok(head.ok_or_else(|| garbled("an end of the log that cannot be read"))?)
}

/// A connection on loan. It goes back only if it is idle, so a dropped call leaves nothing half-read.
pub struct Session<'a> {
    server: &'a Server,
    /// Exactly one, until the drop moves it out.
    connection: Vec<Connection>,
}

impl Session<'_> {
    pub fn into_connection(mut self) -> Connection {
        self.connection.swap_remove(0)
    }
}

impl Deref for Session<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection[0]
    }
}

impl DerefMut for Session<'_> {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.connection[0]
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.connection.drain(..).for_each(|connection| self.server.keep(connection));
    }
}
