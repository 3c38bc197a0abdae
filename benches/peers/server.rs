//! The PostgreSQL that `with-server` started, and the folder that is removed with it.

use std::path::PathBuf;
use std::process::Command;

use crate::{Result, process};

/// The publication that the peers read. Tidemill makes its own.
pub const PUBLICATION: &str = "peers";

pub struct Server {
    pub uri: String,
    pub scratch: PathBuf,
    programs: PathBuf,
}

/// The parts of the URI, for clients that take none.
pub struct Login {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: String,
    pub database: String,
}

impl Server {
    pub fn from_env() -> Result<Self> {
        let setting = |name| std::env::var(name).map_err(|_| format!("with-server did not set {name}"));
        Ok(Self {
            uri: setting("TIDEMILL_TEST_POSTGRES")?,
            scratch: setting("TIDEMILL_BENCH_SCRATCH")?.into(),
            programs: setting("TIDEMILL_TEST_PG_BIN")?.into(),
        })
    }

    pub fn login(&self) -> Result<Login> {
        let config: tokio_postgres::Config = self.uri.parse()?;
        let ([tokio_postgres::config::Host::Tcp(host)], [port], Some(user), Some(password), Some(database)) =
            (config.get_hosts(), config.get_ports(), config.get_user(), config.get_password(), config.get_dbname())
        else {
            return Err("the server's URI lacks a host, port, user, password or database".into());
        };
        let password = String::from_utf8(password.to_vec())?;
        Ok(Login { host: host.clone(), port: *port, user: user.into(), password, database: database.into() })
    }

    /// One of PostgreSQL's own programs.
    pub fn program(&self, name: &str) -> Command {
        Command::new(self.programs.join(name))
    }

    /// Runs one statement, and gives its result as text.
    pub fn sql(&self, statement: &str) -> Result<String> {
        let options = ["--no-psqlrc", "--quiet", "--no-align", "--tuples-only"];
        process::run(self.program("psql").args(options).args(["--dbname", &self.uri, "--command", statement]))
    }

    pub fn publish(&self) -> Result {
        self.sql(&format!("CREATE PUBLICATION {PUBLICATION} FOR ALL TABLES")).map(drop)
    }

    pub fn create_slot(&self, slot: &str) -> Result {
        self.sql(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')")).map(drop)
    }

    /// Writes out dirty pages now, so that the kernel does not do it during a run.
    pub fn settle(&self) -> Result {
        self.sql("CHECKPOINT")?;
        process::run(Command::new("sync").arg("--file-system").arg(&self.scratch)).map(drop)
    }
}
