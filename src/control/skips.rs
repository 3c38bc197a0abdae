//! Passing a change that a changefeed has failed at, and the record of those that were passed.

use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::catalog::{Intent, Record};
use super::coordinator::Hub;
use crate::change::{ChangeName, Version};
use crate::error::{Error, Result};

/// How many skips are kept once the checkpoint has passed them.
const REMEMBERED: usize = 1000;

/// A change that was given up, and that the sink has never had.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Skip {
    /// The change.
    pub change: ChangeName,
    /// Why it could not be delivered.
    pub cause: String,
    /// When it was given up.
    pub time: SystemTime,
}

impl Hub {
    pub async fn skip(self: &Rc<Self>, id: &str, version: Version) -> Result<Skip> {
        let _claim = self.claim(id).await?;
        self.until(|| !self.is_ending(id)).await;
        let mut record = Arc::unwrap_or_clone(self.record(id)?);
        let skip = match &record.intent {
            Intent::Failed(error) if let Some(change) = error.change() => {
                Skip { change: change.clone(), cause: error.cause().to_owned(), time: self.services().board.now() }
            }
            _ => {
                let cause = format!("changefeed {id} has not failed at a change that can be skipped");
                return Err(Error::config(cause, "have it explained, to see what holds it"));
            }
        };
        if skip.change.version != version {
            let cause = format!("changefeed {id} has failed at {}, not at {version}", skip.change);
            return Err(Error::config(cause, "name that version, if that change is to be given up"));
        }
        let checkpoint = self.ledger().catalog().checkpoint(&record).position;
        record.skipped.retain(|earlier| earlier.change != skip.change);
        if record.skipped.len() >= REMEMBERED && record.skipped[0].change.version.position <= checkpoint {
            record.skipped.remove(0);
        }
        record.skipped.push(skip.clone());
        self.ledger().put(Record::Changefeed(Arc::new(record))).await?;
        tracing::warn!(changefeed = id, cause = skip.cause, "skipping {}", skip.change);
        self.publish(id);
        self.start(id).await.map(|()| skip)
    }
}
