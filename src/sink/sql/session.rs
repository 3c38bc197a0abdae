//! What a dialect provides, and the scripts that it runs.

use std::fmt::Write;
use std::ops::Range;

use async_trait::async_trait;

use super::target::Described;
use crate::change::{Table, TableName};
use crate::error::{Error, ErrorKind, Result};

/// The deadline of a statement that works through a whole table.
pub(super) const LONG_LIMIT: std::time::Duration = std::time::Duration::from_secs(24 * 3600);
/// The comment on the tables that it makes, which get the source's indexes after a copy.
pub(super) const MAKER: &str = "Made by Tidemill";
/// The same while the table is without its primary key.
pub(super) const MAKER_OWES_KEY: &str = "Made by Tidemill, which adds its primary key after the copy";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(all(feature = "postgres", feature = "mysql")), allow(dead_code))]
pub(super) enum Engine {
    Postgres,
    MySql,
    MariaDb,
}

impl Engine {
    pub fn quote(self, name: &str) -> String {
        let quote = if self == Self::Postgres { "\"" } else { "`" };
        format!("{quote}{}{quote}", name.replace(quote, &quote.repeat(2)))
    }

    /// The condition that finds a table's rows in `pg_indexes`, or in MySQL's `information_schema`.
    pub fn its(self, name: &TableName) -> String {
        let [schema, table] = [&name.schema, &name.table].map(|name| self.literal(name));
        match self {
            Self::Postgres => format!("schemaname = {schema} AND tablename = {table}"),
            Self::MySql | Self::MariaDb => format!("TABLE_SCHEMA = {schema} AND TABLE_NAME = {table}"),
        }
    }

    pub fn quote_table(self, name: &TableName) -> String {
        format!("{}.{}", self.quote(&name.schema), self.quote(&name.table))
    }

    /// Appends text as a literal. A PostgreSQL session has standard strings, and a MySQL one backslash escapes.
    pub fn push_literal(self, out: &mut String, text: &str) {
        #[cfg(feature = "mysql")]
        if self != Self::Postgres {
            return crate::client::mysql::push_literal(out, text);
        }
        out.push('\'');
        for piece in text.split_inclusive('\'') {
            out.push_str(piece);
            out.extend(piece.ends_with('\'').then_some('\''));
        }
        out.push('\'');
    }

    pub fn literal(self, text: &str) -> String {
        let mut out = String::new();
        self.push_literal(&mut out, text);
        out
    }
}

#[async_trait]
pub(super) trait Database: Send + Sync + 'static {
    async fn connect(&self) -> Result<Box<dyn Session>>;

    /// Its address, without secrets.
    fn name(&self) -> String;

    /// How many sessions may share a span's inserts.
    fn lanes(&self) -> usize {
        1
    }
}

/// One connection, with foreign keys and ordinary triggers off where the server allows that.
#[async_trait]
pub(super) trait Session: Send {
    fn engine(&self) -> Engine;

    /// Runs the statements in order, up to the first that fails, and gives how many rows each matched.
    async fn execute(&mut self, script: &Script, counts: &mut Vec<u64>) -> Result<(), Failure>;

    /// Whether the server, and whatever stands before it, takes `LOAD DATA LOCAL`.
    async fn may_load(&mut self) -> bool {
        false
    }

    /// The rows of a query as text, in which NULL is empty.
    async fn query(&mut self, sql: &str) -> Result<Vec<Vec<String>>>;

    /// Lets its statements take as long as one on a whole table may, or no longer. The latter also frees its named locks.
    async fn relax(&mut self, is_relaxed: bool) -> Result<()>;

    /// The statement that grants the rights on a table, if the user lacks any. `CREATE` is the right to make it.
    async fn grant_for(&mut self, name: &TableName, rights: &[&str]) -> Result<Option<String>>;

    async fn describe(&mut self, name: &TableName) -> Result<Option<Described>>;

    /// Makes a table for these rows, and its schema. `source` is the scheme of the source's URI.
    async fn create(&mut self, table: &Table, source: &str) -> Result<()>;

    /// The type that [`create`](Self::create) gives each column, with its collation.
    async fn column_types(&mut self, table: &Table, source: &str) -> Result<Vec<String>>;

    /// In MySQL, text that differs after any change to the table's definition.
    async fn definition(&mut self, _: &TableName) -> Result<String> {
        Ok(String::new())
    }

    /// In MySQL, the statement that gives the table the source's partitions, unless it has them.
    async fn repartition(&mut self, _: &Table) -> Result<Option<String>> {
        Ok(None)
    }

    /// In MySQL, takes back the settings that a replayed statement ran under.
    async fn restore(&mut self) -> Result<()> {
        Ok(())
    }

    /// In MySQL, ends the session with this id.
    async fn end(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    /// Ends the sessions that have changed the rows of the progress table that meet a condition, and not committed.
    async fn evict(&mut self, condition: &str) -> Result<()>;

    async fn instance(&mut self) -> Result<String>;

    async fn close(self: Box<Self>);

    /// As `execute`, and fails at a statement that matched another number of rows than it should.
    async fn run(&mut self, script: &Script) -> Result<(), Failure> {
        let mut counts = Vec::with_capacity(script.steps.len());
        let outcome = self.execute(script, &mut counts).await;
        let mut checks = script.steps.iter().zip(counts).filter_map(|(step, count)| Some((step.expects?, count)));
        match checks.find(|((_, expected), count)| expected != count) {
            Some(((Expectation::Claim, _), _)) => Err(super::progress::fenced().into()),
            Some(((Expectation::Row, _), _)) => {
                let error = Error::new(
                    ErrorKind::NeedsCopy,
                    "the row is not there",
                    "mend it with `tidemill verify -c ID --repair` and resume, or resync the table",
                );
                Err(Failure { reason: Reason::RowMissing, ..error.into() })
            }
            None => outcome,
        }
    }
}

#[derive(Debug)]
pub(super) struct Failure {
    pub error: Error,
    pub reason: Reason,
    /// The character of the script at which the server found fault, counted from 0.
    pub position: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reason {
    RowMissing,
    Locked,
    Other,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, reason: Reason::Other, position: None }
    }
}

/// What it means if a statement matches another number of rows than it should.
#[derive(Clone, Copy)]
pub(super) enum Expectation {
    /// Another writer has taken the span.
    Claim,
    Row,
}

/// Statements that go to the server together.
#[derive(Default)]
pub(super) struct Script {
    /// Each ends with a semicolon.
    pub sql: String,
    /// What the statements' payloads point into.
    pub data: Vec<u8>,
    pub may_load: bool,
    pub steps: Vec<Step>,
    /// Where the values of the last single statement begin in `sql`, with the index of each one's column.
    pub marks: Vec<(usize, usize)>,
}

#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub(super) enum Payload {
    /// For `COPY` or `LOAD DATA`.
    Rows(Range<usize>),
    /// In binary.
    Parameters(Vec<Range<usize>>),
}

pub(super) struct Step {
    /// In `sql`.
    pub end: usize,
    payload: Option<Payload>,
    expects: Option<(Expectation, u64)>,
}

impl Script {
    pub fn of(statements: impl IntoIterator<Item = impl std::fmt::Display>) -> Self {
        let mut script = Self::default();
        statements.into_iter().for_each(|statement| script.add(statement));
        script
    }

    /// Appends to the statement that is being written.
    pub fn write(&mut self, text: impl std::fmt::Display) -> &mut Self {
        // Writing to a `String` cannot fail.
        let _ = write!(self.sql, "{text}");
        self
    }

    pub fn add(&mut self, statement: impl std::fmt::Display) {
        self.write(statement).end();
    }

    pub fn end(&mut self) {
        self.end_with(None, None);
    }

    pub fn end_expecting(&mut self, expectation: Expectation, rows: u64) {
        self.end_with(None, Some((expectation, rows)));
    }

    pub fn end_with(&mut self, payload: Option<Payload>, expects: Option<(Expectation, u64)>) {
        self.sql.push(';');
        self.steps.push(Step { end: self.sql.len(), payload, expects });
    }

    /// The script in requests of at most `most` statements and about a megabyte. One with a payload stands alone.
    pub fn requests(&self, most: usize) -> impl Iterator<Item = (&str, Option<&Payload>)> {
        let (mut start, mut steps) = (0, &self.steps[..]);
        std::iter::from_fn(move || {
            let joins =
                |pair: &&[Step]| pair.iter().all(|step| step.payload.is_none()) && pair[0].end - start < 1 << 20;
            let count = 1 + steps.windows(2).take(most - 1).take_while(joins).count();
            let last = steps.split_off(..count)?.last()?;
            Some((&self.sql[std::mem::replace(&mut start, last.end)..last.end], last.payload.as_ref()))
        })
    }
}
