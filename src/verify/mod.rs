//! Compares a source's tables with a SQL target's while changes go on flowing, and mends what differs.

mod comparison;
mod image;
mod lag;

use std::path::PathBuf;

use comparison::Comparison;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use crate::change::TableName;
use crate::config::{Changefeed, Definition, Uri};
use crate::control::Glimpse;
use crate::error::{Error, Result};
use crate::sink::sql::{Sql, WRITE_TIMEOUT};
use crate::sink::{Sink, SinkContext};
use crate::source::{Readable, Source, SourceContext};

const TABLES_AT_ONCE: usize = 3;

/// A comparison of two databases. It needs no [`Runtime`](crate::Runtime), and changes nothing unless it is to repair.
///
/// Run it inside a Tokio runtime. `docs/verify.md` says how it tells rows that differ from those in flight.
#[must_use]
pub struct Verification {
    definition: Definition,
    data_dir: Option<PathBuf>,
    repairs: bool,
}

/// What a [`Verification`] found of one table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// Its name at the source.
    pub table: TableName,
    /// How many rows it has there.
    pub rows: u64,
    /// The rows that differ.
    pub differences: Vec<Difference>,
    /// Too many differ to find them all.
    pub is_partial: bool,
    /// The target has no such table.
    pub is_missing: bool,
    /// How many rows changed too often to be compared.
    pub restless_rows: u64,
    /// It was not compared, since event filters leave some of its changes out.
    pub is_filtered: bool,
}

impl Verdict {
    /// Whether it was compared and nothing is known to differ, once repairs are counted.
    pub fn is_equal(&self) -> bool {
        !(self.is_partial || self.is_missing || self.is_filtered) && self.differences.iter().all(|it| it.is_repaired)
    }
}

/// A row that is not the same on both sides.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// How it differs.
    pub kind: DifferenceKind,
    /// Its key as a JSON object, or all its columns if the table has none.
    pub key: Box<serde_json::value::RawValue>,
    /// It has been mended, and found equal since.
    pub is_repaired: bool,
}

/// What is wrong with a row in the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DifferenceKind {
    /// It has other values.
    Changed,
    /// It is not there.
    Missing,
    /// The source does not have it.
    Extra,
}

trait Database: Source + Readable {}
impl<T: Source + Readable> Database for T {}

/// What the comparisons of all tables share.
struct Sides {
    source: Box<dyn Database>,
    target: Box<dyn Database>,
    sink: Sql,
    job: Verification,
}

impl Verification {
    /// Of a changefeed's source and sink, by its table filter, routing and column selectors.
    pub fn new(changefeed: Changefeed) -> Result<Self> {
        Ok(Self { definition: changefeed.check()?.definition, data_dir: None, repairs: false })
    }

    /// The same for a changefeed in a data directory, which may be in use. Its checkpoint tells what is in flight.
    pub fn stored(data_dir: impl Into<PathBuf>, id: &str) -> Result<Self> {
        let data_dir = data_dir.into();
        let Glimpse { definition, is_copying, .. } = Glimpse::take(&data_dir, id)?;
        if is_copying {
            return Err(Error::config(format!("changefeed {id} has not finished its copy"), "verify it after that"));
        }
        Ok(Self { definition, data_dir: Some(data_dir), repairs: false })
    }

    /// Whether it makes the target's rows the source's where they differ.
    pub fn repair(self, repairs: bool) -> Self {
        Self { repairs, ..self }
    }

    /// Gives a verdict for each table, in the order of their names.
    pub async fn run(self) -> Result<Vec<Verdict>> {
        let definition = &self.definition;
        let uri = definition.sink.as_ref().ok_or_else(no_database)?;
        let context = SinkContext::new(uri.clone(), &definition.id);
        let context = SinkContext { source_scheme: definition.source.scheme().to_owned(), ..context };
        let (source, target) = (database(&definition.source)?, database(&uri.without(WRITE_TIMEOUT))?);
        let sink = match uri.scheme() {
            #[cfg(feature = "mysql")]
            "mysql" => crate::sink::sql::mysql(&context)?,
            #[cfg(feature = "postgres")]
            "postgres" | "postgresql" => crate::sink::sql::postgres(&context)?,
            _ => return Err(no_database()),
        };
        let sides = Sides { source, target, sink, job: self };
        let verdicts = sides.compare().await;
        tokio::join!(sides.source.close(), sides.target.close(), sides.sink.close());
        verdicts
    }
}

impl Sides {
    async fn compare(&self) -> Result<Vec<Verdict>> {
        let (filter, mut tables) = (&self.job.definition.filter, self.source.tables().await?);
        filter.check(&Vec::from_iter(tables.iter().map(|table| &table.name)))?;
        tables.retain(|table| filter.matches(&table.name));
        let is_same = self.sink.instance().await? == self.source.instance().await?;
        if let Some(table) =
            tables.iter().find(|it| is_same && self.job.definition.sink_options.target(&it.name) == it.name)
        {
            let cause = format!("both sides are the same database, so {} would be compared with itself", table.name);
            return Err(Error::config(cause, "name the target in the sink's URI, or give the routing in --config"));
        }
        let comparisons = Vec::from_iter(tables.iter().map(|table| Comparison::run(self, table)));
        stream::iter(comparisons).buffered(TABLES_AT_ONCE).try_collect().await
    }
}

fn database(uri: &Uri) -> Result<Box<dyn Database>> {
    let context = SourceContext::new(uri.clone(), format!("{:012x}", fastrand::u64(..1 << 48)), false);
    match uri.scheme() {
        #[cfg(feature = "mysql")]
        "mysql" => Ok(Box::new(crate::mysql::source(&context)?)),
        #[cfg(feature = "postgres")]
        "postgres" | "postgresql" => Ok(Box::new(crate::postgres::source(&context)?)),
        _ => Err(no_database()),
    }
}

fn no_database() -> Error {
    Error::config("only two databases can be compared", "give postgres:// or mysql:// for both source and sink")
}
