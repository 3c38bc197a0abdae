//! The MySQL source, for MySQL 8.0 and MariaDB 10.5 and later: the binary log, in row format with full metadata.
//!
//! It creates nothing on the server, and holds no history there. Rows are decoded by what the log itself says of their
//! columns, and whatever it cannot express as changes stops the changefeeds that it may concern.

mod catalog;
mod charset;
mod column;
mod copy;
mod cursor;
mod ddl;
mod definition;
mod description;
mod dump;
mod gtid;
mod json;
mod place;
mod preflight;
mod query;
mod rows;
mod selection;
mod server;
mod spool;
mod statement;
mod stream;
mod table_map;
#[cfg(test)]
mod tests;
mod transactions;
mod value;
mod words;

use std::sync::Arc;

use async_trait::async_trait;

use self::server::Server;
use super::{
    Capture, ChangeStream, Chunks, CopyRequest, Finding, Intention, Keys, ReadRequest, Readable, SchemaChanges, Source,
    SourceContext, TableCopy, TableInfo,
};
use crate::advice::Advice;
use crate::change::{Row, Table, TableId, TableName, Watermark};
use crate::error::Result;

/// One MySQL or MariaDB server as a [`Source`].
pub struct MySql(Arc<Server>);

/// The [`SourceFactory`](crate::SourceFactory) for `mysql://`. It checks the URI and does no I/O.
pub fn source(context: &SourceContext) -> Result<MySql> {
    Ok(MySql(Arc::new(Server::new(&context.uri)?)))
}

#[async_trait]
impl Source for MySql {
    async fn identify(&self) -> Result<String> {
        Ok(self.0.facts().await?.identity())
    }

    async fn continues(&self, identity: &str) -> Result<bool> {
        self.0.continues(identity).await
    }

    async fn instance(&self) -> Result<Option<String>> {
        self.0.with_sql(async |sql| sql.instance().await.map(Some)).await
    }

    fn may_have(&self, table: &TableName) -> bool {
        self.0.database.as_ref().is_none_or(|database| database.to_lowercase() == table.schema.to_lowercase())
    }

    async fn tables(&self) -> Result<Vec<TableInfo>> {
        catalog::tables(&self.0).await
    }

    async fn layout(&self, table: TableId) -> Result<Option<Arc<Table>>> {
        Ok(description::complete(&self.0, &catalog::name_of(&self.0, table).await?).await?.map(Arc::new))
    }

    fn schema_changes(&self) -> SchemaChanges {
        SchemaChanges::Logged
    }

    async fn has(&self, _: TableId, name: &TableName) -> Result<bool> {
        catalog::has(&self.0, name).await
    }

    async fn head(&self) -> Result<Watermark> {
        place::head(&self.0).await
    }

    async fn read(&self, request: ReadRequest) -> Result<Box<dyn ChangeStream>> {
        Ok(Box::new(stream::Stream::open(self.0.clone(), request.after).await?))
    }

    async fn audit(&self, _: &[Capture]) -> Result<Vec<Finding>> {
        self.0.facts().await?.check().map(|()| Vec::new())
    }

    async fn estimate(&self, table: TableId) -> Result<u64> {
        copy::estimate(&self.0, table).await
    }

    async fn copy(&self, request: CopyRequest) -> Result<TableCopy> {
        copy::copy(&self.0, request).await
    }

    async fn locate(&self, keys: &[Row<'_>], bookmarks: &[&str]) -> Result<Vec<usize>> {
        copy::locate(&self.0, keys, bookmarks).await
    }

    async fn check(&self, intention: &Intention<'_>) -> Result<Vec<Advice>> {
        preflight::check(&self.0, intention).await
    }

    /// The server purges its log by its own settings.
    async fn release(&self, _: &Watermark) -> Result<()> {
        Ok(())
    }

    async fn close(&self) {
        self.0.disconnect().await;
    }
}

#[async_trait]
impl Readable for MySql {
    async fn scan(&self, name: &TableName, keys: Option<Keys<'_>>) -> Result<Option<(Arc<Table>, Box<dyn Chunks>)>> {
        copy::scan(&self.0, name, keys).await
    }
}
