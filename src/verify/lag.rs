//! Waiting until the target has all that the source has committed, or is getting no further.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Sides;
use crate::change::Table;
use crate::control::Glimpse;
use crate::error::{Error, ErrorKind, Result};

const POLL: Duration = Duration::from_millis(100);
/// A target whose progress stands still for this long is taken to have all that it will get.
const QUIET: Duration = Duration::from_secs(3);
/// A running changefeed whose checkpoint stands still for this long is stuck.
const STUCK: Duration = Duration::from_secs(60);

impl Sides {
    /// False if the target has merely stopped.
    pub(super) async fn outwait_lag(&self, table: &Table) -> Result<bool> {
        let (head, id) = (self.source.head().await?.position, &self.job.definition.id);
        let (mut first, mut last, mut moved) = (None, None, Instant::now());
        loop {
            let progress = match &self.job.data_dir {
                Some(data_dir) => match Glimpse::take(data_dir, id)? {
                    glimpse if glimpse.checkpoint >= head => return Ok(true),
                    glimpse if moved.elapsed() > QUIET && !glimpse.is_running(data_dir) => return Ok(false),
                    glimpse if moved.elapsed() > STUCK => {
                        let cause = format!("changefeed {id} stands still at {}", glimpse.checkpoint);
                        return Err(Error::new(ErrorKind::Unavailable, cause, "verify it once it has caught up"));
                    }
                    glimpse => vec![glimpse.checkpoint],
                },
                None => {
                    let [own, any] = self.sink.written(table).await?;
                    // Progress that does not move may be of another source.
                    let has_moved = *first.get_or_insert_with(|| own.clone()) != own;
                    let has_passed = has_moved && own.iter().all(|position| *position >= head);
                    if has_passed || moved.elapsed() > QUIET {
                        return Ok(has_passed);
                    }
                    own.into_iter().chain(any).map(|position| position.min(head)).collect()
                }
            };
            if last.replace(progress.clone()) != Some(progress) {
                moved = Instant::now();
            }
            sleep(POLL).await;
        }
    }
}
