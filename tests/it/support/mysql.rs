//! A MySQL or MariaDB of a test's own. It ends with the thread that started it.

use std::process::{Child, Command, Stdio};

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, OptsBuilder, Row, Value};
use tempfile::TempDir;

use super::{eventually, server_setting};

pub const PASSWORD: &str = "hunter2-secret";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flavor {
    MySql,
    MariaDb,
}

/// Makes two tests of an async function that takes a [`Flavor`].
macro_rules! on_both {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[tokio::test]
            #[ignore = "needs servers: tests/run"]
            async fn on_mysql() {
                super::$name($crate::support::mysql::Flavor::MySql).await;
            }

            #[tokio::test]
            #[ignore = "needs servers: tests/run"]
            async fn on_mariadb() {
                super::$name($crate::support::mysql::Flavor::MariaDb).await;
            }
        }
    )*};
}
pub(crate) use on_both;

pub struct Server {
    pub flavor: Flavor,
    pub port: u16,
    _home: TempDir,
    process: Child,
}

/// A connection as the administrator.
pub struct Session(Conn);

impl Server {
    /// With a database `shop`. MySQL has GTIDs unless an option turns them off.
    pub async fn start(flavor: Flavor, options: &[&str]) -> Self {
        let server = Self::start_empty(flavor, options).await;
        server.connect_to(None).await.unwrap().execute("CREATE DATABASE shop").await;
        server
    }

    pub async fn start_empty(flavor: Flavor, options: &[&str]) -> Self {
        let (home, port) = (tempfile::tempdir().unwrap(), super::proxy::listener().local_addr().unwrap().port());
        let template =
            server_setting(if flavor == Flavor::MySql { "TIDEMILL_TEST_MYSQL" } else { "TIDEMILL_TEST_MARIADB" });
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/servers/mysqld"), &template]);
        command.arg(home.path()).arg(port.to_string());
        command.args([
            "--sync-binlog=0",
            "--innodb-flush-log-at-trx-commit=0",
            "--innodb-doublewrite=0",
            "--log-slave-updates",
        ]);
        if flavor == Flavor::MySql {
            command.args(["--gtid-mode=ON", "--enforce-gtid-consistency", "--innodb-log-writer-threads=OFF"]);
        }
        let log = home.path().join("log");
        let process =
            command.args(options).stdout(Stdio::null()).stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap();
        let mut server = Self { flavor, port, _home: home, process };
        eventually("the server is ready", async || {
            assert!(server.process.try_wait().unwrap().is_none(), "{}", std::fs::read_to_string(&log).unwrap());
            server.connect_to(None).await
        })
        .await;
        server
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// As the user that may only read.
    pub fn uri(&self) -> String {
        format!("mysql://cdc:{PASSWORD}@{}/", self.address())
    }

    pub fn admin_uri(&self) -> String {
        format!("mysql://admin:{PASSWORD}@{}/", self.address())
    }

    /// In the database `shop`.
    pub async fn connect(&self) -> Session {
        self.connect_to(Some("shop")).await.unwrap()
    }

    pub async fn connect_to(&self, database: Option<&str>) -> Option<Session> {
        let options = OptsBuilder::default().ip_or_hostname("127.0.0.1").tcp_port(self.port).prefer_socket(false);
        let options = options.user(Some("admin")).pass(Some(PASSWORD)).db_name(database);
        Conn::new(options.init(vec!["SET NAMES utf8mb4, time_zone = '+00:00'"])).await.ok().map(Session)
    }

    /// Runs statements in a session of their own.
    pub async fn execute(&self, sql: &str) {
        self.connect().await.execute(sql).await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

impl Session {
    pub async fn execute(&mut self, sql: &str) {
        self.rows(sql).await;
    }

    /// The rows of all the statements as text, with `NULL` for NULL.
    pub async fn rows(&mut self, sql: &str) -> Vec<Vec<String>> {
        self.try_rows(sql).await.unwrap_or_else(|error| panic!("{sql:.500}: {error}"))
    }

    pub async fn try_rows(&mut self, sql: &str) -> mysql_async::Result<Vec<Vec<String>>> {
        let (mut results, mut rows) = (self.0.query_iter(sql).await?, Vec::new());
        let text = |value| match value {
            Value::Bytes(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            _ => "NULL".to_owned(),
        };
        while results.columns().is_some() {
            rows.extend(results.map(|row: Row| row.unwrap().into_iter().map(text).collect()).await?);
        }
        results.drop_result().await.map(|()| rows)
    }

    /// The first column of every row.
    pub async fn column(&mut self, sql: &str) -> Vec<String> {
        self.rows(sql).await.into_iter().map(|mut row| row.swap_remove(0)).collect()
    }
}
