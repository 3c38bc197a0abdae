//! Runs a schema change exactly once, however long it takes.
//!
//! PostgreSQL commits it with the progress. MySQL commits it by itself, so there a writer holds a named lock, and notes
//! in `tidemill.statements` what it is about to do. `design/schemas.md` has the cases.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Sql;
use super::alter::needs_copy;
use super::progress::Claim;
use super::session::{Engine, Reason, Script, Session};
use crate::change::{Change, TableId, Version};
use crate::error::{Class, Error, ErrorKind, Result};

/// How often another session looks whether a statement is still running, and how many looks in a row may say no.
const LOOK: Duration = Duration::from_secs(5);
const IDLE_LOOKS: u32 = 3;

/// In MySQL, just one statement.
pub(super) struct Order {
    pub statements: Vec<String>,
    /// It sets the session up as the source's was.
    pub setup: Option<String>,
    /// A second run would undo it, and the definitions may not show that it has run.
    pub swaps_rows: bool,
}

impl Order {
    pub fn of(statements: Vec<String>) -> Option<Self> {
        (!statements.is_empty()).then_some(Self { statements, setup: None, swaps_rows: false })
    }
}

fn is_running(engine: Engine, id: &str) -> String {
    match engine {
        Engine::Postgres => format!("SELECT 1 FROM pg_stat_activity WHERE pid = {id} AND state = 'active'"),
        _ => format!("SELECT 1 FROM information_schema.PROCESSLIST WHERE ID = {id} AND COMMAND <> 'Sleep'"),
    }
}

/// A digest of the definitions of all tables that the change names.
async fn fingerprint(session: &mut dyn Session, change: Change<'_>) -> Result<u32> {
    let (mut hasher, mut names) = (crc32fast::Hasher::new(), BTreeSet::from([&change.table().name]));
    if let Some(what) = change.schema_change() {
        names.extend(
            what.tables.iter().map(|(_, name)| name).chain(what.renames.iter().flat_map(|(old, new)| [old, new])),
        );
    }
    for name in names.into_iter().filter(|name| !name.table.is_empty()) {
        hasher.update(session.definition(name).await?.as_bytes());
        hasher.update(b";");
    }
    Ok(hasher.finalize())
}

impl Sql {
    /// Begins a transaction in which the table has all up to `version`, unless a later writer has its span.
    pub(super) async fn begin_as(
        &self,
        session: &mut dyn Session,
        claim: &Claim,
        table: TableId,
        version: Version,
    ) -> Result<()> {
        let mut script = Script::of(["BEGIN"]);
        self.progress.advance(&mut script, session.engine(), claim, &BTreeSet::from([table]), version);
        session.run(&script).await.map_err(|failure| failure.error)
    }

    async fn check_claim(&self, session: &mut dyn Session, claim: &Claim, table: TableId) -> Result<()> {
        self.begin_as(session, claim, table, Version::default()).await?;
        session.query("COMMIT").await.map(drop)
    }

    /// A session in which no earlier writer's change to the table's schema is running, or can begin.
    pub(super) async fn sole_session(&self, claim: &Claim, table: TableId) -> Result<Box<dyn Session>> {
        let (mut session, name) =
            (self.patient_session().await?, format!("'tidemill-{}-{:x}'", self.context.incarnation, table.0));
        while session.engine() != Engine::Postgres {
            let answer = session.query(&format!("SELECT GET_LOCK({name}, 1), IS_USED_LOCK({name})")).await?.concat();
            let [got, holder] = &answer[..] else { continue };
            if got == "1" {
                break;
            }
            self.check_claim(&mut *session, claim, table).await?;
            // One that is idle has been cut off, perhaps with its statement still on the way.
            if let Ok(holder) = holder.parse::<u64>()
                && session.query(&is_running(session.engine(), &holder.to_string())).await?.is_empty()
            {
                session.end(holder).await?;
            }
        }
        self.check_claim(&mut *session, claim, table).await.map(|()| session)
    }

    /// Runs statements for as long as the server is seen to work on them.
    pub(super) async fn attend(
        &self,
        session: &mut dyn Session,
        script: &Script,
    ) -> Result<(), super::session::Failure> {
        let engine = session.engine();
        let id = if engine == Engine::Postgres { "SELECT pg_backend_pid()" } else { "SELECT CONNECTION_ID()" };
        let query = is_running(engine, &session.query(id).await?.concat().concat());
        let look = || async {
            let mut other = self.session().await?;
            let found = other.query(&query).await?;
            self.keep(other);
            Ok::<_, Error>(!found.is_empty())
        };
        let watch = async {
            let mut idle = 0;
            while idle < IDLE_LOOKS {
                tokio::time::sleep(LOOK).await;
                idle = if look().await.unwrap_or(false) { 0 } else { idle + 1 };
            }
            Error::new(
                ErrorKind::Unavailable,
                "a schema change got no answer, and is not seen to run",
                "check the network",
            )
        };
        tokio::select! {
            biased;
            outcome = session.run(script) => outcome,
            error = watch => Err(error.into()),
        }
    }

    /// Runs the change, unless an earlier writer has, and advances the progress. Gives a relaxed session.
    pub(super) async fn once(&self, change: Change<'_>, claim: &Claim) -> Result<Box<dyn Session>> {
        let (table, version) = (change.table().id, change.version());
        let mut session = self.sole_session(claim, table).await?;
        let mut rest = Vec::new();
        if session.engine() == Engine::Postgres {
            rest.extend(self.order(&mut *session, change).await?.into_iter().flat_map(|order| order.statements));
        } else {
            let earlier = self.progress.statement(&mut *session, table, version).await?;
            let has_run = match earlier {
                Some((before, is_done)) => is_done || before != fingerprint(&mut *session, change).await?,
                None => false,
            };
            match if has_run { None } else { self.order(&mut *session, change).await? } {
                Some(order) if order.swaps_rows && earlier.is_some() => {
                    return Err(needs_copy(change.table(), "may or may not have had its rows swapped"));
                }
                Some(order) => session = self.journaled(session, change, claim, order).await?,
                None => {}
            }
        }
        self.begin_as(&mut *session, claim, table, version).await?;
        let script = Script::of(rest.into_iter().chain(["COMMIT".to_owned()]));
        self.attend(&mut *session, &script).await.map_err(|failure| failure.error)?;
        Ok(session)
    }

    async fn journaled(
        &self,
        mut session: Box<dyn Session>,
        change: Change<'_>,
        claim: &Claim,
        order: Order,
    ) -> Result<Box<dyn Session>> {
        let (table, engine, before) = (change.table().id, session.engine(), fingerprint(&mut *session, change).await?);
        let [begun, done, undone] = self.progress.statement_notes(engine, table, change.version(), before);
        self.begin_as(&mut *session, claim, table, Version::default()).await?;
        session.query(&format!("{begun}; COMMIT")).await?;
        let mut outcome = Ok(());
        if let Some(setup) = &order.setup {
            outcome = session.query(setup).await.map(drop).map_err(Into::into);
        }
        if outcome.is_ok() {
            // In one request, so that the note follows even if the connection is lost. A comment may end the statement.
            let script = Script::of([format!("{}\n; {done}", order.statements.join("; "))]);
            outcome = self.attend(&mut *session, &script).await;
        }
        match outcome {
            Err(failure) if failure.error.class() == Class::Halt || failure.reason == Reason::Locked => {
                session.query(&undone).await.and(Err(failure.error))
            }
            Err(failure) => Err(failure.error),
            Ok(()) => session.restore().await.map(|()| session),
        }
    }
}
