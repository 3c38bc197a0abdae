//! How much of its source's log each changefeed holds, and giving that up past `source.max-retained-bytes`.

use std::sync::Arc;

use super::catalog::{ChangefeedRecord, Intent, Record, SourceRecord};
use super::checkpoints::AUDIT_LIMIT;
use super::coordinator::Hub;
use super::sources::SourceState;
use crate::actor::within;
use crate::config::Definition;
use crate::error::{Error, ErrorKind, Result, START_OVER};
use crate::source::Source;

impl Hub {
    /// The caller has the source's turn.
    pub(super) async fn measure_retention(&self, state: &SourceState, all: &[Arc<ChangefeedRecord>]) -> Result<()> {
        let holders: Vec<_> = all.iter().filter(|record| record.holds_history()).collect();
        let checkpoints: Vec<_> = holders.iter().map(|it| self.ledger().catalog().checkpoint(it).position).collect();
        let sizes = within(AUDIT_LIMIT, "source", self.source(state)?.bytes_after(&checkpoints)).await?;
        state.retained.replace(holders.iter().map(|record| record.incarnation).zip(sizes).collect());
        Ok(())
    }

    /// Fails each of the source's changefeeds that holds more than it may, and releases its history.
    pub(super) async fn enforce_retention(&self, state: &SourceState) {
        let ids: Vec<_> = self.ledger().catalog().changefeeds_on(state.id).map(|it| it.definition.id.clone()).collect();
        let excess = |id: &str| {
            let record = self.record(id).ok().filter(|record| record.holds_history())?;
            let (bytes, limit) =
                (*state.retained.borrow().get(&record.incarnation)?, record.definition.max_retained_bytes?);
            (bytes > limit).then_some((record, bytes, limit))
        };
        for id in ids.iter().filter(|id| excess(id).is_some() && !self.is_claimed(id)) {
            let Ok(_claim) = self.claim(id).await else { return };
            let Some((_, bytes, limit)) = excess(id) else { continue };
            let gap = |record: &ChangefeedRecord| {
                let cause = format!(
                    "changefeed {id} held {bytes} bytes of the source's log, more than source.max-retained-bytes = \
                     {limit}, so its changes after {} were given up",
                    self.ledger().catalog().checkpoint(record).position
                );
                Error::new(ErrorKind::HistoryGone, cause, START_OVER)
            };
            let Ok(record) = self.record(id) else { continue };
            self.stop(id, Intent::Forfeited(gap(&record))).await;
            if let Some(record) = self.record(id).ok().filter(|record| record.holds_history()) {
                self.conclude(&record, Intent::Forfeited(gap(&record))).await;
            }
            // Before anyone who waits for its end can end the process. A later round makes up for a failure.
            let _ = self.checkpoint(state).await;
            self.publish(id);
        }
    }

    /// Removes all that was made on the source. The caller has its turn.
    pub(super) async fn forget_captures(&self, state: &SourceState) -> Result<()> {
        self.vacate(state).await?;
        let emptied = SourceRecord { captures: Default::default(), ..(*self.source_record(state.id)?).clone() };
        self.ledger().put(Record::Source(Arc::new(emptied))).await
    }

    /// No changefeed holds the source's history any more. The caller has its turn.
    pub(super) async fn let_go(&self, state: &SourceState) -> Result<()> {
        if !self.source_record(state.id)?.captures.is_empty() {
            self.forget_captures(state).await?;
        }
        // What the user made for us is never removed, only advanced.
        let source = self.source(state)?;
        within(AUDIT_LIMIT, "source", async { source.release(&source.head().await?).await }).await
    }
}

/// A limit that could never be applied is refused.
pub(super) async fn check_measurable(source: &dyn Source, definition: &Definition) -> Result<()> {
    if definition.max_retained_bytes.is_none()
        || !source.bytes_after(&[source.head().await?.position]).await?.is_empty()
    {
        return Ok(());
    }
    Err(Error::config("this source cannot tell how much of its log is retained", "remove source.max-retained-bytes"))
}
