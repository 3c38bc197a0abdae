//! The PostgreSQL source, for version 14 and later: logical replication through pgoutput, with no superuser.
//!
//! One slot and one publication serve all changefeeds on a database. It never publishes a table whose updates that
//! would break, and reports every gap that it can see rather than stream past it.

mod audit;
mod calendar;
mod capture;
mod catalog;
mod copy;
mod decoder;
mod description;
mod edition;
mod feedback;
mod history;
mod layout;
mod leftover;
mod pace;
mod partition;
mod pgoutput;
mod preflight;
mod publication;
mod server;
mod slot;
mod stream;
#[cfg(test)]
mod tests;
mod types;
mod value;

use std::sync::Arc;

use async_trait::async_trait;
pub use leftover::{Cleanup, Leftover, LeftoverKind, cleanup, leftovers};

use self::catalog::{Survey, Tree};
use self::server::Server;
use self::slot::Slot;
use super::{
    Capture, ChangeStream, Chunks, CopyRequest, Finding, Intention, Keys, ReadRequest, Readable, SchemaChanges, Source,
    SourceContext, TableCopy, TableInfo,
};
use crate::advice::Advice;
use crate::change::{Edition, Imprint, Position, Row, Table, TableId, TableName, Watermark};
use crate::client::postgres::connect::Purpose;
use crate::client::postgres::fault::{Fault, Outcome, Step};
use crate::client::postgres::settings::Settings;
use crate::client::postgres::wire::Connection;
use crate::error::{Error, Result};

/// What a source's URI may have besides libpq's parameters.
const PARAMETERS: &[&str] = &["slot", "publication"];

/// One PostgreSQL database as a [`Source`].
pub struct Postgres {
    server: Arc<Server>,
    slot: Slot,
}

/// The [`SourceFactory`](crate::SourceFactory) for `postgres://` and `postgresql://`. It checks the URI and does no I/O.
pub fn source(context: &SourceContext) -> Result<Postgres> {
    let owner = &context.owner;
    if owner.len() != 12 || !owner.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
        return Err(Error::config(format!("{owner:?} is no owner id"), "give 12 hexadecimal digits in lower case"));
    }
    let server = Arc::new(Server::new(Settings::parse(&context.uri, PARAMETERS)?, context));
    Ok(Postgres { slot: Slot::new(server.clone()), server })
}

impl Postgres {
    async fn with_sql<T>(&self, work: impl AsyncFnOnce(&mut Connection) -> Outcome<T>) -> Result<T> {
        async { work(&mut *self.server.sql().await?).await }.await.map_err(Fault::into_error)
    }
}

#[async_trait]
impl Source for Postgres {
    async fn identify(&self) -> Result<String> {
        let query = "SELECT system_identifier FROM pg_control_system()";
        let (system, id) = self
            .with_sql(async |sql| Ok((sql.execute(Step::Query, query).await?.concat(), sql.facts.database_id)))
            .await?;
        let Settings { database, slot, publication, .. } = &*self.server.settings;
        let mut identity = format!("PostgreSQL system {system}, database {database} (OID {id})");
        identity.extend(slot.iter().map(|slot| format!(", slot {slot}")));
        identity.extend(publication.iter().map(|publication| format!(", publication {publication}")));
        Ok(identity)
    }

    async fn tables(&self) -> Result<Vec<TableInfo>> {
        let survey = self.with_sql(async |sql| Survey::take(&self.server, sql, None).await).await?;
        survey.check_publication()?;
        let info = |tree: &Tree| TableInfo {
            id: TableId(tree.root.id.into()),
            name: tree.root.name(),
            obstacle: survey.obstacle(tree),
            follows: Vec::new(),
        };
        let mut tables: Vec<_> = survey.trees.values().map(info).collect();
        tables.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(tables)
    }

    async fn instance(&self) -> Result<Option<String>> {
        self.with_sql(async |sql| sql.instance().await.map(Some)).await
    }

    async fn layout(&self, table: TableId) -> Result<Option<Arc<Table>>> {
        self.with_sql(async |sql| {
            let survey = Survey::take(&self.server, sql, Some(&[table])).await?;
            Ok(Some(description::layout(&self.server, sql, &survey, survey.require(table)?).await?.0.table))
        })
        .await
    }

    fn schema_changes(&self) -> SchemaChanges {
        SchemaChanges::Polled
    }

    async fn editions(&self, known: &[(TableId, Option<Imprint>)]) -> Result<Vec<(TableId, Option<Edition>)>> {
        self.with_sql(async |sql| edition::changed(&self.server, sql, known).await).await
    }

    async fn has(&self, table: TableId, _: &TableName) -> Result<bool> {
        self.with_sql(async |sql| Ok(Survey::take(&self.server, sql, Some(&[table])).await?.tree(table).is_some()))
            .await
    }

    async fn head(&self) -> Result<Watermark> {
        self.with_sql(async |sql| server::head(sql).await).await
    }

    async fn first_start(&self) -> Result<Watermark> {
        let head = self.head().await?;
        if self.server.settings.slot.is_none() {
            return Ok(head);
        }
        let position = self.with_sql(async |sql| self.slot.confirmed(sql).await).await?;
        Ok(Watermark { position, time_micros: 0, ..head })
    }

    async fn capture(&self, tables: &[TableId]) -> Result<Vec<Capture>> {
        capture::capture(&self.server, &self.slot, tables).await.map_err(Fault::into_error)
    }

    async fn audit(&self, captures: &[Capture]) -> Result<Vec<Finding>> {
        audit::audit(&self.server, captures).await.map_err(Fault::into_error)
    }

    async fn read(&self, request: ReadRequest) -> Result<Box<dyn ChangeStream>> {
        Ok(Box::new(self.slot.read(request).await.map_err(Fault::into_error)?))
    }

    async fn estimate(&self, table: TableId) -> Result<u64> {
        copy::estimate(&self.server, table).await.map_err(Fault::into_error)
    }

    async fn copy(&self, request: CopyRequest) -> Result<TableCopy> {
        copy::copy(&self.server, request).await.map_err(Fault::into_error)
    }

    async fn locate(&self, keys: &[Row<'_>], bookmarks: &[&str]) -> Result<Vec<usize>> {
        copy::locate(&self.server, keys, bookmarks).await.map_err(Fault::into_error)
    }

    async fn check(&self, intention: &Intention<'_>) -> Result<Vec<Advice>> {
        self.with_sql(async |sql| preflight::check(&self.server, &self.slot, sql, intention).await).await
    }

    async fn release(&self, upto: &Watermark) -> Result<()> {
        self.slot.release(upto.position).await.map_err(Fault::into_error)
    }

    async fn bytes_after(&self, positions: &[Position]) -> Result<Vec<u64>> {
        let end = self.with_sql(async |sql| sql.execute(Step::Query, "SELECT pg_current_wal_lsn()").await).await?;
        let end = end.concat().parse::<Position>()?.offset();
        Ok(positions.iter().map(|position| end.saturating_sub(position.offset())).collect())
    }

    async fn remove(&self) -> Result<()> {
        self.with_sql(async |sql| {
            self.slot.remove(sql).await?;
            *self.server.lineage.lock() = Default::default();
            if self.server.owns_publication() {
                publication::remove(sql, &self.server.own_name(sql)).await?;
            }
            Ok(())
        })
        .await
    }

    async fn close(&self) {
        // Once a temporary slot has gone, its publication serves nobody.
        let closed = if self.slot.is_temporary() {
            self.remove().await
        } else {
            self.slot.close().await.map_err(Fault::into_error)
        };
        if let Err(error) = closed {
            tracing::warn!(%error, "cannot take leave of PostgreSQL");
        }
        self.server.disconnect().await;
    }
}

#[async_trait]
impl Readable for Postgres {
    async fn scan(&self, name: &TableName, keys: Option<Keys<'_>>) -> Result<Option<(Arc<Table>, Box<dyn Chunks>)>> {
        copy::scan(&self.server, name, keys).await.map_err(Fault::into_error)
    }
}
