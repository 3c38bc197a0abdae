//! A blocking connection to MySQL, whose own client may not be installed.

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder, Row, Value};
use tokio::runtime::Runtime;

use crate::Result;

/// Holds the workload's tables.
pub const DATABASE: &str = "bench";

pub struct Session {
    connection: Conn,
    runtime: Runtime,
}

impl Session {
    /// In `DATABASE`.
    pub fn open(uri: &str) -> Result<Self> {
        Self::connect(uri, Some(DATABASE))
    }

    pub fn connect(uri: &str, database: Option<&str>) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let options = OptsBuilder::from_opts(Opts::from_url(uri)?).prefer_socket(false).db_name(database);
        Ok(Self { connection: runtime.block_on(Conn::new(options))?, runtime })
    }

    /// Of all the statements.
    pub fn rows(&mut self, statements: &str) -> Result<Vec<Row>> {
        self.runtime.block_on(async {
            let (mut results, mut rows) = (self.connection.query_iter(statements).await?, Vec::new());
            while !results.is_empty() {
                rows.extend(results.collect::<Row>().await?);
            }
            results.drop_result().await?;
            Ok(rows)
        })
    }

    /// As `psql` would print it: a line for each row, with `|` between the values.
    pub fn text(&mut self, statements: &str) -> Result<String> {
        let text = |value| match value {
            Value::Bytes(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            _ => String::new(),
        };
        let line = |row: Row| Vec::from_iter(row.unwrap().into_iter().map(text)).join("|");
        Ok(Vec::from_iter(self.rows(statements)?.into_iter().map(line)).join("\n"))
    }
}
