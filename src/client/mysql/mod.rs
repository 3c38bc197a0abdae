//! Connections to MySQL and MariaDB, through `mysql_async`. Every call has a deadline.

pub mod fault;
mod settings;

use std::time::Duration;

use fault::{Fault, Outcome, lost};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, OptsBuilder, Value};
pub use settings::Settings;
use tokio::time::timeout;

use crate::error::{Error, ErrorKind};

const ANSWER_DEADLINE: Duration = Duration::from_secs(30);
/// So that values and quotes mean the same whatever the server prefers, and a lost client holds no lock for long.
pub const SESSION: &str =
    "SET NAMES utf8mb4 COLLATE utf8mb4_bin, time_zone = '+00:00', autocommit = 1, wait_timeout = 60,
                       sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES,NO_ENGINE_SUBSTITUTION',
                       sql_safe_updates = 0, sql_select_limit = 18446744073709551615, lock_wait_timeout = 10";
/// A kept connection is not used after this long, since `wait_timeout` will end it.
pub const IDLE_LIMIT: Duration = Duration::from_secs(30);

/// A row of a result, as text.
#[derive(Clone, Debug, Default)]
pub struct Record(pub Vec<Option<Vec<u8>>>);

impl Record {
    /// Empty for NULL.
    pub fn text(&self, index: usize) -> &str {
        self.0.get(index).and_then(|value| str::from_utf8(value.as_ref()?).ok()).unwrap_or_default()
    }

    pub fn number<T: std::str::FromStr>(&self, index: usize) -> Option<T> {
        self.text(index).parse().ok()
    }
}

pub struct Connection {
    pub conn: Conn,
    pub is_mariadb: bool,
    pub version: (u16, u16, u16),
    pub patience: Duration,
}

impl Connection {
    pub async fn open(settings: &Settings) -> Outcome<Self> {
        let attempt = async {
            match Conn::new(settings.options.clone()).await {
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer)) if settings.is_tls_optional => {
                    Conn::new(OptsBuilder::from_opts(settings.options.clone()).ssl_opts(None)).await
                }
                outcome => outcome,
            }
        };
        let conn = match timeout(settings.connect_timeout, attempt).await {
            Ok(conn) => conn.map_err(|error| fault::connecting(error, settings))?,
            Err(_) => return Err(fault::unreachable(settings, "no answer in time").into()),
        };
        let mut connection =
            Self { version: conn.server_version(), conn, is_mariadb: false, patience: ANSWER_DEADLINE };
        connection.rows(SESSION).await?;
        let version = connection.one("SELECT @@version").await?;
        connection.is_mariadb = version.text(0).contains("MariaDB");
        if connection.version < if connection.is_mariadb { (10, 5, 0) } else { (8, 0, 0) } {
            let cause = format!("the server at {} has version {}", settings.address, version.text(0));
            return Err(Error::new(ErrorKind::Prerequisite, cause, "upgrade to MySQL 8.0 or MariaDB 10.5").into());
        }
        Ok(connection)
    }

    /// Runs statements, and gives the rows of the last one that has any.
    pub async fn rows(&mut self, sql: &str) -> Outcome<Vec<Record>> {
        let mut rows = Vec::new();
        self.run(sql, |_, found| {
            if !found.is_empty() {
                rows = found
            }
        })
        .await?;
        Ok(rows)
    }

    /// The first row, or an empty one.
    pub async fn one(&mut self, sql: &str) -> Outcome<Record> {
        Ok(self.rows(sql).await?.into_iter().next().unwrap_or_default())
    }

    /// Runs statements. `done` is told how many rows each has matched, and those that it gave.
    pub async fn run(&mut self, sql: &str, mut done: impl FnMut(u64, Vec<Record>)) -> Outcome<()> {
        let work = async {
            let mut results = self.conn.query_iter(sql).await?;
            loop {
                let count = results.affected_rows();
                let text = |value| if let Value::Bytes(bytes) = value { Some(bytes) } else { None };
                done(count, results.map(|row| Record(row.unwrap().into_iter().map(text).collect())).await?);
                if results.columns().is_none() {
                    // A later statement's error looks like the end, until it is read.
                    return results.drop_result().await;
                }
            }
        };
        let outcome: Result<(), mysql_async::Error> =
            timeout(self.patience, work).await.map_err(|_| lost("the server did not answer in time"))?;
        outcome.map_err(Fault::from)
    }

    /// The statement that would make the table, without its counter. Empty if there is no such table.
    pub async fn definition(&mut self, name: &crate::change::TableName) -> Outcome<String> {
        let row = match self.one(&format!("SHOW CREATE TABLE {}", quote_table(name))).await {
            Err(fault) if fault.code.is_some_and(|it| fault::code::NOT_THERE.contains(&it)) => Record::default(),
            outcome => outcome?,
        };
        let text = String::from_utf8_lossy(row.0.get(1).and_then(Option::as_deref).unwrap_or_default());
        let (head, options) = text.rsplit_once("\n) ENGINE=").unwrap_or((&text, ""));
        let options = options.split(' ').filter(|word| !word.starts_with("AUTO_INCREMENT="));
        Ok(if head.is_empty() {
            String::new()
        } else {
            format!("{head}\n) ENGINE={}", Vec::from_iter(options).join(" "))
        })
    }

    /// Names the running server.
    pub async fn instance(&mut self) -> Outcome<String> {
        Ok(self.one("SELECT CONCAT_WS(' ', @@hostname, @@port, @@server_id, @@datadir)").await?.text(0).to_owned())
    }

    pub async fn close(self) {
        timeout(Duration::from_secs(2), self.conn.disconnect()).await.ok();
    }
}

/// The clause that partitions a table with this [definition](Connection::definition). It begins on a line of its own.
pub fn partitioning(definition: &str) -> Option<&str> {
    let (_, options) = definition.rsplit_once("\n) ENGINE=")?;
    Some(options.split_once('\n')?.1.trim()).filter(|clause| clause.contains("PARTITION BY"))
}

pub fn quote_name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

pub fn quote_table(name: &crate::change::TableName) -> String {
    format!("{}.{}", quote_name(&name.schema), quote_name(&name.table))
}

/// Appends text as a literal, for a session in which a backslash escapes.
pub fn push_literal(out: &mut String, text: &str) {
    out.push('\'');
    let mut start = 0;
    for at in memchr::memchr3_iter(b'\'', b'\\', 0, text.as_bytes()) {
        out.push_str(&text[start..at]);
        out.push_str(match text.as_bytes()[at] {
            b'\'' => "''",
            b'\\' => r"\\",
            _ => r"\0",
        });
        start = at + 1;
    }
    out.push_str(&text[start..]);
    out.push('\'');
}

pub fn literal(text: &str) -> String {
    let mut out = String::new();
    push_literal(&mut out, text);
    out
}
