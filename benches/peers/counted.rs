//! A source that counts how often its log is opened for reading.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tidemill::{
    Capture, ChangeStream, CopyRequest, Finding, ReadRequest, Result, Source, TableCopy, TableId, TableInfo, Watermark,
    async_trait,
};

pub struct Counted<S>(pub S, pub Arc<AtomicUsize>);

#[async_trait]
impl<S: Source> Source for Counted<S> {
    async fn read(&self, request: ReadRequest) -> Result<Box<dyn ChangeStream>> {
        self.1.fetch_add(1, Ordering::Relaxed);
        self.0.read(request).await
    }

    async fn identify(&self) -> Result<String> {
        self.0.identify().await
    }

    async fn tables(&self) -> Result<Vec<TableInfo>> {
        self.0.tables().await
    }

    async fn head(&self) -> Result<Watermark> {
        self.0.head().await
    }

    async fn capture(&self, tables: &[TableId]) -> Result<Vec<Capture>> {
        self.0.capture(tables).await
    }

    async fn audit(&self, captures: &[Capture]) -> Result<Vec<Finding>> {
        self.0.audit(captures).await
    }

    async fn estimate(&self, table: TableId) -> Result<u64> {
        self.0.estimate(table).await
    }

    async fn copy(&self, request: CopyRequest) -> Result<TableCopy> {
        self.0.copy(request).await
    }

    async fn release(&self, upto: &Watermark) -> Result<()> {
        self.0.release(upto).await
    }

    async fn close(&self) {
        self.0.close().await;
    }
}
