//! One server: kept connections, who it is, and whether it is set up to be read.

use std::collections::HashMap;
use std::time::Instant;

use parking_lot::Mutex;

use crate::change::{TableId, TableName};
use crate::client::choice;
use crate::client::mysql::fault::Outcome;
use crate::client::mysql::{Connection, IDLE_LIMIT, Record, Settings};
use crate::config::Uri;
use crate::error::{Error, ErrorKind, Result};

const KEPT_CONNECTIONS: usize = 2;
const POSITION: &str = "position";

pub struct Server {
    pub settings: Settings,
    user: String,
    /// The only one whose tables it lists.
    pub database: Option<String>,
    /// What the URI says of whether positions count GTIDs.
    by_gtid: Option<bool>,
    kept: Mutex<Vec<(Connection, Instant)>>,
    /// The tables that were listed last.
    pub names: Mutex<HashMap<TableId, TableName>>,
}

#[derive(Clone)]
pub struct Facts {
    pub is_mariadb: bool,
    pub version: (u16, u16, u16),
    /// MySQL's UUID, or MariaDB's server id.
    pub id: String,
    /// Tells one MariaDB from another, since many have the same id.
    address: String,
    pub by_gtid: bool,
    /// Names are the same in any case.
    pub folds_case: bool,
    database: Option<String>,
    variables: HashMap<String, String>,
}

impl Facts {
    pub fn variable(&self, name: &str) -> &str {
        self.variables.get(name).map_or("", String::as_str)
    }

    fn family(&self) -> &'static str {
        if self.is_mariadb { "MariaDB server " } else { "MySQL server " }
    }

    /// What follows the server in its identity.
    fn view(&self, by_gtid: bool) -> String {
        let database = self.database.as_ref().map(|name| format!(", database {name}")).unwrap_or_default();
        format!(" by {}{database}", if by_gtid { "GTID" } else { "file position" })
    }

    pub fn identity(&self) -> String {
        format!("{}{}{},{}", self.family(), self.id, self.address, self.view(self.by_gtid))
    }

    /// Whether the log has the changes that foreign keys make.
    pub fn logs_cascades(&self) -> bool {
        self.variable("innodb_native_foreign_keys") == "OFF"
    }

    pub fn logs_replicated_changes(&self) -> bool {
        ["log_replica_updates", "log_slave_updates"].iter().any(|name| self.variable(name) == "ON")
    }

    pub fn is_rds(&self) -> bool {
        self.variable("basedir").starts_with("/rdsdbbin/")
    }

    /// How a setting is changed there.
    pub fn setting(&self, name: &str, value: &str) -> String {
        let version = self.variable("version");
        match name {
            "log_bin" if self.is_rds() => {
                "turn automated backups on; on Aurora, set binlog_format in the cluster's parameter group".to_owned()
            }
            _ if self.is_rds() => format!("set {name} = {value} in the instance's parameter group"),
            "log_bin" if version.ends_with("-google") => "enable point-in-time recovery for the instance".to_owned(),
            _ if version.ends_with("-google") => format!("set the database flag {name} = {value}"),
            _ if version.ends_with("-azure") => format!("set the server parameter {name} = {value}"),
            "log_bin" => "start the server with log-bin".to_owned(),
            _ if self.is_mariadb => {
                format!("SET GLOBAL {name} = {value}, and put that in the server's option file too")
            }
            _ => format!("SET PERSIST {name} = {value}"),
        }
    }

    pub fn wrong_settings(&self) -> impl Iterator<Item = Error> {
        let needed = [
            ("log_bin", "ON"),
            ("binlog_format", "ROW"),
            ("binlog_row_image", "FULL"),
            ("binlog_row_metadata", "FULL"),
        ];
        needed.into_iter().filter(|(name, value)| self.variable(name) != *value).map(|(name, value)| {
            let cause = format!("{name} is {}, and must be {value}", self.variable(name));
            Error::new(ErrorKind::Prerequisite, cause, self.setting(name, value))
        })
    }

    pub fn check(&self) -> Result<()> {
        self.wrong_settings().next().map_or(Ok(()), Err)
    }
}

impl Server {
    pub fn new(uri: &Uri) -> Result<Self> {
        Ok(Self {
            settings: Settings::parse(uri, &[POSITION])?,
            user: uri.user().unwrap_or_default().to_owned(),
            database: Some(uri.path().to_owned()).filter(|path| !path.is_empty()),
            by_gtid: choice(uri, POSITION, &[("gtid", true), ("file", false)])?,
            kept: Mutex::default(),
            names: Mutex::default(),
        })
    }

    /// A connection whose work fails or is dropped is not used again.
    pub async fn with_sql<T>(&self, work: impl AsyncFnOnce(&mut Connection) -> Outcome<T>) -> Result<T> {
        let kept = self.kept.lock().pop().filter(|(_, since)| since.elapsed() < IDLE_LIMIT);
        let mut sql = match kept {
            Some((sql, _)) => sql,
            None => self.connect().await?,
        };
        let done = work(&mut sql).await.map_err(|fault| self.explain(fault.error));
        let mut kept = self.kept.lock();
        match &done {
            Ok(_) if kept.len() < KEPT_CONNECTIONS => kept.push((sql, Instant::now())),
            Ok(_) => {}
            Err(_) => kept.clear(),
        }
        done
    }

    pub async fn connect(&self) -> Result<Connection> {
        Connection::open(&self.settings).await.map_err(|fault| fault.error)
    }

    pub async fn rows(&self, query: &str) -> Result<Vec<Record>> {
        self.with_sql(async |sql| sql.rows(query).await).await
    }

    pub async fn one(&self, query: &str) -> Result<Record> {
        self.with_sql(async |sql| sql.one(query).await).await
    }

    /// Gives a refusal that comes after logging in its remedy.
    pub fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Denied {
            return error;
        }
        let remedy =
            format!("GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO the account of {}", self.user);
        Error::new(ErrorKind::Denied, error.cause(), remedy)
    }

    pub fn lock_grant(&self) -> String {
        format!("GRANT LOCK TABLES ON *.* TO the account of {}", self.user)
    }

    pub async fn disconnect(&self) {
        let kept = std::mem::take(&mut *self.kept.lock());
        for (connection, _) in kept {
            connection.close().await;
        }
    }

    pub async fn facts(&self) -> Result<Facts> {
        let query =
            "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('server_uuid', 'server_id', 'hostname', 'port', 'gtid_mode',
                     'lower_case_table_names', 'log_bin', 'binlog_format', 'binlog_row_image', 'binlog_row_metadata',
                     'log_replica_updates', 'log_slave_updates', 'innodb_native_foreign_keys', 'basedir', 'version',
                     'binlog_expire_logs_seconds', 'expire_logs_days', 'binlog_expire_logs_auto_purge')";
        let (rows, is_mariadb, version) =
            self.with_sql(async |sql| Ok((sql.rows(query).await?, sql.is_mariadb, sql.version))).await?;
        let variables: HashMap<_, _> =
            rows.iter().map(|row| (row.text(0).to_owned(), row.text(1).to_owned())).collect();
        let get = |name| variables.get(name).map_or("", String::as_str);
        let has_gtids = is_mariadb || get("gtid_mode") == "ON";
        if self.by_gtid == Some(true) && !has_gtids {
            let cause = format!("the URI asks for GTIDs, and gtid_mode is {}", get("gtid_mode"));
            return Err(Error::new(ErrorKind::Prerequisite, cause, "turn gtid_mode on, or use position=file"));
        }
        Ok(Facts {
            is_mariadb,
            version,
            id: get(if is_mariadb { "server_id" } else { "server_uuid" }).to_owned(),
            address: if is_mariadb { format!(" at {}:{}", get("hostname"), get("port")) } else { String::new() },
            by_gtid: self.by_gtid.unwrap_or(has_gtids),
            folds_case: get("lower_case_table_names") != "0",
            database: self.database.clone(),
            variables,
        })
    }

    /// True for a server that has moved, or that has replicated the other. Reading then checks the very place.
    pub async fn continues(&self, identity: &str) -> Result<bool> {
        let facts = self.facts().await?;
        let Some((server, view)) = identity.strip_prefix(facts.family()).and_then(|it| it.split_once(',')) else {
            return Ok(false);
        };
        let id = server.split(' ').next().unwrap_or_default();
        if id == facts.id && view == facts.view(!facts.by_gtid) {
            let mode = if facts.by_gtid { "file" } else { "gtid" };
            let cause =
                format!("the stored checkpoints are of {identity}, and the server's gtid_mode or the URI has changed");
            return Err(Error::config(cause, format!("put position={mode} in the source's URI")));
        } else if view != facts.view(facts.by_gtid) || id == facts.id || !facts.by_gtid {
            return Ok(view == facts.view(facts.by_gtid) && id == facts.id);
        }
        let (state, mark) = match facts.is_mariadb {
            true => ("SELECT @@GLOBAL.gtid_binlog_state", format!("-{id}-")),
            false => ("SELECT @@GLOBAL.gtid_executed", format!("{id}:")),
        };
        Ok(self.one(state).await?.text(0).contains(&mark))
    }
}

pub fn garbled(what: impl std::fmt::Display) -> Error {
    Error::data(format!("the binary log has {what}"), "check the file with mysqlbinlog; if it is sound, report this")
}
