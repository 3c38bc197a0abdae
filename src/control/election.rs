//! Metadata in PostgreSQL, and the lease in it by which one replica at a time is active.
//!
//! The active replica raises its cluster's `beat` with every statement, and a statement counts only under its `term`. A
//! standby takes over once it has seen the beat stand still for [`EXPIRY`], by its own clock. The active one has given up
//! before that, by its own. No two clocks are compared.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use tokio::time::timeout;

use super::mandate::{Mandate, has_row};
use crate::client::postgres::connect::{Purpose, connect};
use crate::client::postgres::fault::{Fault, Outcome, Step};
use crate::client::postgres::settings::Settings;
use crate::client::postgres::wire::Connection;
use crate::config::Uri;
use crate::error::{Error, ErrorKind, Result};

const FORMAT: u32 = 1;
const EXPIRY: Duration = Duration::from_secs(5);
const BID_LIMIT: Duration = Duration::from_secs(10);

/// It asks for no right that it does not need, so that an administrator may make the schema.
const SET_UP: &str = "
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
    SET default_transaction_isolation = 'read committed';
    DO $$ BEGIN
        IF to_regclass('tidemill.records') IS NOT NULL THEN RETURN; END IF;
        PERFORM pg_advisory_xact_lock(hashtext('tidemill'));
        IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'tidemill') THEN CREATE SCHEMA tidemill; END IF;
        CREATE TABLE IF NOT EXISTS tidemill.clusters (name text PRIMARY KEY, format int NOT NULL, id text NOT NULL,
            term int NOT NULL DEFAULT 0, beat bigint NOT NULL DEFAULT 0, holder text);
        CREATE TABLE IF NOT EXISTS tidemill.records (cluster text, key text, document bytea NOT NULL, PRIMARY KEY (cluster, key));
        -- The records hold passwords, whatever the database's default privileges are.
        EXECUTE (SELECT 'REVOKE ALL ON tidemill.clusters, tidemill.records FROM PUBLIC'
                        || coalesce(string_agg(DISTINCT ', ' || grantee::regrole, ''), '')
                 FROM pg_class, aclexplode(relacl) WHERE oid = 'tidemill.records'::regclass AND grantee NOT IN (0, relowner));
    END $$";

#[derive(Deserialize)]
struct Row {
    format: u32,
    id: String,
    term: u32,
    beat: u64,
    holder: Option<String>,
}

pub(crate) enum Standing {
    Elected(Mandate),
    /// Another is active, as it has named itself.
    Behind(String),
}

pub(crate) struct Election {
    settings: Arc<Settings>,
    place: String,
    cluster: String,
    /// The cluster's id once it is known, and until then the one to give a new cluster.
    id: String,
    is_joined: bool,
    connection: Option<Connection>,
    /// The last term and beat, and since when they have been seen.
    seen: Option<((u32, u64), Instant)>,
    own_term: Option<u32>,
}

impl Election {
    pub fn new(uri: &Uri, cluster: &str, new_id: String) -> Result<Self> {
        let (settings, place) = (Arc::new(Settings::parse(uri, &[])?), format!("cluster {cluster} in {uri}"));
        let (cluster, (is_joined, connection, seen, own_term)) = (cluster.to_owned(), Default::default());
        Ok(Self { settings, place, cluster, id: new_id, is_joined, connection, seen, own_term })
    }

    /// The cluster's, after a bid has succeeded.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Takes the lease if it is free. Nothing of this replica's last term may be running.
    pub async fn bid(&mut self) -> Result<Standing> {
        let late = |_| {
            Error::new(
                ErrorKind::Unavailable,
                format!("no answer within {BID_LIMIT:?}"),
                "check its load and the network to it",
            )
        };
        let outcome =
            timeout(BID_LIMIT, self.try_bid()).await.map_err(late).and_then(|it| it.map_err(Fault::into_error));
        outcome.map_err(|error| error.about(&format!("the metadata of {}", self.place)))
    }

    async fn join(&self) -> Outcome<Connection> {
        let mut connection = connect(&self.settings, Purpose::Sql).await?;
        connection.execute(Step::Query, SET_UP).await?;
        if !self.is_joined {
            let insert =
                "INSERT INTO tidemill.clusters (name, format, id) VALUES ($1, $2::int, $3) ON CONFLICT DO NOTHING";
            connection.each(Step::Query, insert, &[&self.cluster, &FORMAT.to_string(), &self.id], |_| Ok(())).await?;
        }
        Ok(connection)
    }

    async fn try_bid(&mut self) -> Outcome<Standing> {
        let mut connection = match self.connection.take().and_then(|mut it| it.is_usable().then_some(it)) {
            Some(connection) => connection,
            None => self.join().await?,
        };
        let found =
            connection.query::<Row>("SELECT * FROM tidemill.clusters WHERE name = $1", &[&self.cluster]).await?.pop();
        let refuse = |cause: String, remedy| Err(Error::new(ErrorKind::DataDir, cause, remedy).into());
        let row = match found.filter(|row| !self.is_joined || row.id == self.id) {
            None => {
                return refuse(
                    "it has been deleted".to_owned(),
                    "restore it from a backup, or restart to begin afresh",
                );
            }
            Some(Row { format, .. }) if format != FORMAT => {
                return refuse(
                    format!("it has the format {format}, and this Tidemill knows only {FORMAT}"),
                    "upgrade Tidemill",
                );
            }
            Some(row) => row,
        };
        (self.id, self.is_joined) = (row.id, true);
        self.seen.take_if(|(pulse, _)| *pulse != (row.term, row.beat));
        let (_, since) = *self.seen.get_or_insert_with(|| ((row.term, row.beat), Instant::now()));
        if row.holder.is_none() || self.own_term == Some(row.term) || since.elapsed() >= EXPIRY {
            let claim = "UPDATE tidemill.clusters
                         SET term = term + 1, holder = 'process ' || $4::text || coalesce(' on ' || host(inet_client_addr()), '')
                         WHERE name = $1 AND term = $2::int AND beat = $3::bigint RETURNING 1";
            let (sent, [term, beat, pid]) =
                (Instant::now(), [row.term.into(), row.beat, std::process::id().into()].map(|it: u64| it.to_string()));
            if has_row(&mut connection, claim, &[&self.cluster, &term, &beat, &pid]).await? {
                self.own_term = Some(row.term + 1);
                return Ok(Standing::Elected(Mandate::new(
                    connection,
                    self.cluster.clone(),
                    self.place.clone(),
                    row.term + 1,
                    sent,
                )));
            }
        }
        self.connection = Some(connection);
        Ok(Standing::Behind(row.holder.unwrap_or_else(|| "another".to_owned())))
    }
}
