//! A server's own replication: a PostgreSQL subscription, or a MySQL replica.

use std::time::{Duration, Instant};

use crate::backlog::{CENSUS, census};
use crate::server::{Engine, Login, PUBLICATION, Server};
use crate::{Result, mysql};

const PATIENCE: Duration = Duration::from_secs(30 * 60);

/// One way to set it up.
#[derive(Clone, Copy, PartialEq)]
pub enum Native {
    Subscription,
    /// With no workers, one thread both reads the relay log and applies it.
    Replica {
        workers: u8,
    },
}

/// Where a backlog lies in the source's log: between two sets of GTIDs, or from the slot `CENSUS` to an LSN.
pub struct Stretch {
    start: String,
    end: String,
}

impl Stretch {
    /// That of the `rows` changes that `write` makes.
    pub fn of(source: &Server, rows: u64, write: impl FnOnce() -> Result) -> Result<Self> {
        if source.engine == Engine::Postgres {
            source.publish()?;
            source.create_slot(CENSUS)?;
            write()?;
            return Ok(Self { start: CENSUS.into(), end: census(source, rows)? });
        }
        let executed = || source.sql("SELECT @@gtid_executed");
        let start = executed()?;
        write()?;
        Ok(Self { start, end: executed()? })
    }
}

impl Native {
    /// Those that are tried. Which is fastest depends on the workload and the cores.
    pub fn all(engine: Engine) -> &'static [Self] {
        match engine {
            Engine::Postgres => &[Self::Subscription],
            Engine::MySql => {
                &[Self::Replica { workers: 0 }, Self::Replica { workers: 2 }, Self::Replica { workers: 4 }]
            }
        }
    }

    pub fn label(self) -> String {
        match self {
            Self::Subscription => "Subscription".into(),
            Self::Replica { workers } => format!("Replica, `replica_parallel_workers={workers}`"),
        }
    }

    /// Gives the time from the order to start until the last transaction has committed in the target.
    pub fn apply(self, source: &Server, target: &Server, stretch: &Stretch) -> Result<Duration> {
        match self {
            Self::Subscription => subscribe(source, target, stretch),
            Self::Replica { workers } => replicate(source, target, stretch, workers),
        }
    }
}

fn subscribe(source: &Server, target: &Server, Stretch { start, end }: &Stretch) -> Result<Duration> {
    source.sql(&format!("SELECT pg_copy_logical_replication_slot('{start}', 'peer')"))?;
    target.sql(&format!(
        "CREATE SUBSCRIPTION peer CONNECTION '{}' PUBLICATION {PUBLICATION}
        WITH (create_slot = false, copy_data = false, enabled = false)",
        source.uri
    ))?;
    // The target keeps the time and does the waiting, so that no client's start is counted or takes a core.
    let wait = format!(
        "DO $$ DECLARE started timestamptz := clock_timestamp(); BEGIN
            ALTER SUBSCRIPTION peer ENABLE;
            COMMIT;
            WHILE NOT EXISTS (SELECT FROM pg_replication_origin_status WHERE remote_lsn >= '{end}') LOOP
                IF clock_timestamp() > started + interval '{} s' THEN
                    RAISE 'the subscription did not catch up in time';
                END IF;
                PERFORM pg_sleep(0.01);
                COMMIT;
            END LOOP;
            CREATE TABLE took AS SELECT extract(epoch FROM clock_timestamp() - started);
        END $$",
        PATIENCE.as_secs()
    );
    target.sql(&wait)?;
    let seconds = target.sql("TABLE took")?;
    target.sql("DROP TABLE took")?;
    target.sql("DROP SUBSCRIPTION peer")?;
    Ok(Duration::from_secs_f64(seconds.parse()?))
}

fn replicate(source: &Server, target: &Server, Stretch { start, end }: &Stretch, workers: u8) -> Result<Duration> {
    let (Login { host, port, user, password, .. }, mut session) = (source.login()?, mysql::Session::open(&target.uri)?);
    session.rows(&format!(
        "RESET BINARY LOGS AND GTIDS;
        SET GLOBAL gtid_purged = '{start}';
        SET GLOBAL replica_parallel_workers = {workers};
        CHANGE REPLICATION SOURCE TO SOURCE_HOST = '{host}', SOURCE_PORT = {port}, SOURCE_USER = '{user}',
            SOURCE_PASSWORD = '{password}', GET_SOURCE_PUBLIC_KEY = 1, SOURCE_AUTO_POSITION = 1,
            REQUIRE_ROW_FORMAT = 1, GTID_ONLY = 1"
    ))?;
    let started = Instant::now();
    session.rows("START REPLICA")?;
    // WAIT_FOR_EXECUTED_GTID_SET would be woken by every commit.
    while session.text(&format!("SELECT gtid_subset('{end}', @@gtid_executed)"))? != "1" {
        if started.elapsed() > PATIENCE {
            return Err("the replica did not catch up in time".into());
        }
        let status = session.rows("SHOW REPLICA STATUS")?;
        let mut errors = ["Last_IO_Error", "Last_SQL_Error"].into_iter().filter_map(|name| status.first()?.get(name));
        if let Some(error) = errors.find(|error: &String| !error.is_empty()) {
            return Err(format!("the replica failed: {error}").into());
        }
        std::thread::sleep(Duration::from_millis(25));
    }
    let elapsed = started.elapsed();
    session.rows("STOP REPLICA; RESET REPLICA ALL")?;
    Ok(elapsed)
}
