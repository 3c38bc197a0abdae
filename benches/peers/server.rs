//! A database server that `with-server` started, and the folder that is removed with it.

use std::path::PathBuf;
use std::process::Command;

use crate::{Result, mysql, process};

/// The publication that the peers read. Tidemill makes its own.
pub const PUBLICATION: &str = "peers";

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Postgres,
    MySql,
}

pub struct Server {
    pub engine: Engine,
    pub uri: String,
    pub scratch: PathBuf,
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
    pub fn source() -> Result<Self> {
        Self::from_env("TIDEMILL_BENCH_SOURCE")
    }

    pub fn target() -> Result<Self> {
        Self::from_env("TIDEMILL_BENCH_TARGET")
    }

    fn from_env(name: &str) -> Result<Self> {
        let setting = |name: &str| std::env::var(name).map_err(|_| format!("with-server did not set {name}"));
        let uri = setting(name)?;
        let engine = if uri.starts_with("mysql:") { Engine::MySql } else { Engine::Postgres };
        if engine == Engine::MySql {
            mysql::Session::connect(&uri, None)?.rows(&format!("CREATE DATABASE {}", mysql::DATABASE))?;
        }
        Ok(Self { engine, uri, scratch: setting(&format!("{name}_SCRATCH"))?.into() })
    }

    /// MySQL offers TLS, which the peers do not use.
    pub fn uri_for_tidemill(&self) -> String {
        self.uri.clone() + if self.engine == Engine::MySql { "?ssl-mode=DISABLED" } else { "" }
    }

    pub fn login(&self) -> Result<Login> {
        if self.engine == Engine::MySql {
            let options = mysql_async::Opts::from_url(&self.uri)?;
            return Ok(Login {
                host: options.ip_or_hostname().into(),
                port: options.tcp_port(),
                user: options.user().unwrap_or_default().into(),
                password: options.pass().unwrap_or_default().into(),
                database: mysql::DATABASE.into(),
            });
        }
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
        Command::new(PathBuf::from(std::env::var_os("TIDEMILL_TEST_PG_BIN").unwrap_or_default()).join(name))
    }

    /// Runs one statement, and gives its result as text.
    pub fn sql(&self, statement: &str) -> Result<String> {
        if self.engine == Engine::MySql {
            return mysql::Session::open(&self.uri)?.text(statement);
        }
        let options = ["--no-psqlrc", "--quiet", "--no-align", "--tuples-only"];
        process::run(self.program("psql").args(options).args(["--dbname", &self.uri, "--command", statement]))
    }

    pub fn version(&self) -> Result<String> {
        self.sql(match self.engine {
            Engine::Postgres => "SELECT 'PostgreSQL ' || current_setting('server_version')",
            Engine::MySql => "SELECT concat('MySQL ', version())",
        })
    }

    /// The workload's.
    pub fn tables(&self) -> Result<Vec<String>> {
        let schema = if self.engine == Engine::MySql { mysql::DATABASE } else { "public" };
        let query =
            format!("SELECT table_name FROM information_schema.tables WHERE table_schema = '{schema}' ORDER BY 1");
        Ok(self.sql(&query)?.lines().map(str::to_owned).collect())
    }

    /// Each table's name, count of rows and checksum.
    pub fn fingerprint(&self) -> Result<String> {
        let query = |table: &String| match self.engine {
            Engine::Postgres => {
                Ok(format!("SELECT '{table}', count(*), sum(hashtextextended(t::text, 0)) FROM {table} t"))
            }
            // CHECKSUM TABLE would also depend on which columns may be NULL.
            Engine::MySql => {
                let columns = self.sql(&format!(
                    "SELECT group_concat(column_name ORDER BY 1) FROM information_schema.columns
                    WHERE table_schema = database() AND table_name = '{table}'"
                ))?;
                Ok(format!("SELECT '{table}', count(*), sum(crc32(concat_ws('|', {columns}))) FROM {table}"))
            }
        };
        self.sql(&self.tables()?.iter().map(query).collect::<Result<Vec<_>>>()?.join(";"))
    }

    /// Writes each table's rows to a file, for `load`.
    pub fn save(&self) -> Result {
        self.tables()?.iter().try_for_each(|table| {
            let file = self.file(table);
            self.sql(&match self.engine {
                Engine::Postgres => format!("\\copy {table} TO '{file}'"),
                Engine::MySql => format!("TABLE {table} INTO OUTFILE '{file}'"),
            })
            .map(drop)
        })
    }

    /// Replaces each table's rows with those that `other` saved.
    pub fn load(&self, other: &Self) -> Result {
        self.tables()?.iter().try_for_each(|table| {
            let file = self.file(table);
            std::fs::copy(other.file(table), &file)?;
            self.sql(&format!("TRUNCATE {table}"))?;
            self.sql(&match self.engine {
                Engine::Postgres => format!("\\copy {table} FROM '{file}'"),
                Engine::MySql => format!("LOAD DATA INFILE '{file}' INTO TABLE {table}"),
            })
            .map(drop)
        })
    }

    /// MySQL may use only files in its own folder.
    fn file(&self, table: &str) -> String {
        let folder = if self.engine == Engine::MySql { self.scratch.join("mysql") } else { self.scratch.clone() };
        format!("{}/{table}.rows", folder.display())
    }

    pub fn publish(&self) -> Result {
        self.sql(&format!("CREATE PUBLICATION {PUBLICATION} FOR ALL TABLES")).map(drop)
    }

    pub fn create_slot(&self, slot: &str) -> Result {
        self.sql(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')")).map(drop)
    }

    /// Writes out dirty pages now, so that the kernel does not do it during a run.
    pub fn settle(&self) -> Result {
        match self.engine {
            Engine::Postgres => self.sql("CHECKPOINT")?,
            Engine::MySql => {
                self.sql(&format!("FLUSH TABLES {} FOR EXPORT; UNLOCK TABLES", self.tables()?.join(",")))?
            }
        };
        process::run(Command::new("sync").arg("--file-system").arg(&self.scratch)).map(drop)
    }
}
