//! The durable [`Catalog`]. A change shows in memory only once it is stored, so what the Coordinator reads here is
//! what it would find after a crash. The ledger outlives the Coordinator's restarts.

use std::io;
use std::sync::Arc;

use parking_lot::{RecursiveRwLock, RecursiveRwLockReadGuard};

use super::catalog::{Catalog, Record};
use crate::actor::{Blocking, Tenure};
use crate::error::{Error, ErrorKind, Result};

/// Named documents. Each write is atomic and durable when it returns; none spans two documents.
pub(crate) trait Metadata: Send + Sync + 'static {
    /// Names the place, for errors.
    fn place(&self) -> String;

    fn load(&self) -> io::Result<Vec<(String, Vec<u8>)>>;

    /// Replaces a document, or deletes it.
    fn store(&self, key: &str, document: Option<&[u8]>) -> io::Result<()>;
}

/// For a runtime that stores nothing.
pub(crate) struct VolatileMetadata;

impl Metadata for VolatileMetadata {
    fn place(&self) -> String {
        "memory".to_owned()
    }

    fn load(&self) -> io::Result<Vec<(String, Vec<u8>)>> {
        Ok(Vec::new())
    }

    fn store(&self, _: &str, _: Option<&[u8]>) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone)]
pub(super) struct Ledger {
    catalog: Arc<RecursiveRwLock<Catalog>>,
    metadata: Arc<dyn Metadata>,
    io: Blocking,
    tenure: Tenure,
}

impl Ledger {
    pub fn load(metadata: Arc<dyn Metadata>, io: Blocking, tenure: Tenure) -> Result<Self> {
        let catalog = read_catalog(&*metadata)?;
        Ok(Self { catalog: Arc::new(RecursiveRwLock::new(catalog)), metadata, io, tenure })
    }

    /// Whoever holds it may ask for it again.
    pub fn catalog(&self) -> RecursiveRwLockReadGuard<'_, Catalog> {
        self.catalog.read()
    }

    pub async fn put(&self, record: Record) -> Result<()> {
        self.run(move |ledger| ledger.put_now(record)).await
    }

    /// One after another, with no other write between them.
    pub async fn put_all(&self, records: Vec<Record>) -> Result<()> {
        self.run(move |ledger| records.into_iter().try_for_each(|record| ledger.put_now(record))).await
    }

    pub async fn delete(&self, record: Record) -> Result<()> {
        self.run(move |ledger| {
            ledger.metadata.store(&record.key(), None)?;
            ledger.catalog.write().remove(&record);
            Ok(())
        })
        .await
    }

    /// A number above all that this data directory has ever given out.
    pub async fn next_number(&self) -> Result<u64> {
        self.run(|ledger| {
            let number = ledger.catalog().counter + 1;
            ledger.put_now(Record::Counter(number)).map(|()| number)
        })
        .await
    }

    /// Waits for the writes of callers who have gone.
    pub async fn settle(&self) {
        let _ = self.run(|_| Ok(())).await;
    }

    fn put_now(&self, record: Record) -> io::Result<()> {
        self.metadata.store(&record.key(), Some(&serde_json::to_vec_pretty(&record)?))?;
        self.catalog.write().insert(record);
        Ok(())
    }

    async fn run<T: Send + 'static>(&self, job: impl FnOnce(&Self) -> io::Result<T> + Send + 'static) -> Result<T> {
        let ledger = self.clone();
        let outcome = self.io.run(move || job(&ledger)).await;
        if !self.tenure.is_held() {
            // All actors are about to be dropped. None may take this for the failure of a changefeed.
            return std::future::pending().await;
        }
        outcome.map_err(|error| {
            let cause = format!("cannot write to {}: {error}", self.metadata.place());
            Error::new(ErrorKind::DataDir, cause, "check its free space and permissions")
        })
    }
}

pub(super) fn read_catalog(metadata: &dyn Metadata) -> Result<Catalog> {
    let unreadable = |what: String| {
        let remedy = "restore it from a backup; or remove it, and run `tidemill source cleanup` on its sources";
        Error::new(ErrorKind::DataDir, format!("cannot read {}: {what}", metadata.place()), remedy)
    };
    let mut catalog = Catalog::default();
    for (key, document) in metadata.load().map_err(|error| unreadable(error.to_string()))? {
        // Only the place of the damage: the parser's message could quote a password.
        let damaged = |error: serde_json::Error| unreadable(format!("{key} is damaged at line {}", error.line()));
        catalog.insert(serde_json::from_slice(&document).map_err(damaged)?);
    }
    for changefeed in catalog.changefeeds.values() {
        if !catalog.sources.contains_key(&changefeed.source) || changefeed.incarnation > catalog.counter {
            return Err(unreadable(format!("records that changefeed {} needs are missing", changefeed.definition.id)));
        }
    }
    Ok(catalog)
}
