//! Spreads inserts and copied rows over several transactions of the target, which work at once and commit in order.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::Sql;
use super::apply::Work;
use super::progress::{Claim, fenced};
use super::session::{Failure, Script, Session};
use crate::actor::contain;
use crate::change::{Change, Op};
use crate::error::Result;
use crate::sink::Batch;

/// The fewest changes that repay a transaction of their own.
const LANE_CHANGES: usize = 1_500;
const COPY_LANES: usize = 4;

/// How many lanes the changes may be worth.
pub(super) fn count(sink: &Sql, changes: &[Change<'_>]) -> usize {
    let lanes = sink.database.lanes().min(changes.len() / LANE_CHANGES);
    if lanes > 1 && changes.iter().all(|change| change.op() == Op::Insert) { lanes } else { 1 }
}

/// At most `lanes` stretches of about the same length, each of whole transactions.
fn divide<'a>(mut changes: &'a [Change<'a>], lanes: usize) -> Vec<&'a [Change<'a>]> {
    let (share, mut stretches) = (changes.len().div_ceil(lanes), Vec::new());
    while let Some(last) = changes.get(share - 1).or(changes.last()).map(Change::position) {
        stretches.extend(changes.split_off(..changes.partition_point(|change| change.position() <= last)));
    }
    stretches
}

/// A transaction that has written its rows, and the statements that advance the progress when its turn has come.
struct Lane(Box<dyn Session>, Script);

impl Lane {
    async fn commit(self, sink: &Sql) -> Result<()> {
        let Self(mut session, closing) = self;
        session.run(&closing).await.map_err(|failure| failure.error)?;
        sink.commit(session).await
    }
}

impl<'a> Work<'a> {
    async fn insert(self) -> Result<Lane, Failure> {
        let (Self { sink, claim, changes, .. }, runs) = (self, self.runs().await?);
        let (mut session, mut script) = (sink.session().await?, Script::of(["BEGIN"]));
        let tables = BTreeSet::from_iter(runs.iter().map(|(_, run)| run[0].table().id));
        let mut closing = Script::of(sink.progress.enlist(&mut script, session.engine(), claim));
        sink.progress.advance(&mut closing, session.engine(), claim, &tables, changes[changes.len() - 1].version());
        self.folded(&runs, script, &mut *session).await?;
        Ok(Lane(session, closing))
    }

    /// Commits as much of its whole transactions as it can in that way, and gives the rest.
    pub async fn spread(self) -> Result<&'a [Change<'a>]> {
        let Self { sink, mut changes, .. } = self;
        let lanes = count(sink, changes);
        if lanes < 2 {
            return Ok(changes);
        }
        // Otherwise a lane might wait for the lock of a later one, which waits for its commit.
        let stretches = divide(changes, lanes);
        if stretches.len() < 2 || self.runs().await?.iter().any(|(it, _)| !it.is_divisible || it.is_filtered) {
            return Ok(changes);
        }
        let mut pending = Vec::new();
        for &changes in &stretches {
            pending.push(Work { changes, ..self }.insert());
        }
        // What follows a failure is rolled back with its session. One writer then meets that failure and explains it.
        for (lane, stretch) in join_all(pending).await.into_iter().zip(stretches) {
            let Ok(lane) = lane else { break };
            lane.commit(sink).await?;
            changes = &changes[stretch.len()..];
        }
        Ok(changes)
    }
}

/// A span's batches of copied rows that are being written. Dropping it rolls them back.
#[derive(Default)]
pub(super) struct Loading {
    lanes: JoinSet<()>,
    /// Hears how the newest has ended.
    last: Option<oneshot::Receiver<Result<()>>>,
}

impl Loading {
    /// Starts to write a batch, which is acknowledged or failed later.
    pub async fn add(&mut self, sink: &Sql, claim: &Arc<Claim>, batch: Batch) {
        while self.lanes.try_join_next().is_some()
            || self.lanes.len() >= COPY_LANES && self.lanes.join_next().await.is_some()
        {}
        let (sink, claim, (committed, heard)) = (sink.clone(), claim.clone(), oneshot::channel());
        let before = self.last.replace(heard);
        self.lanes.spawn(async move {
            let outcome = contain("sink", load(&sink, &claim, &batch, before)).await;
            let _ = committed.send(outcome.clone());
            match sink.blame(outcome) {
                Ok(()) => batch.ack(),
                Err(error) => batch.fail(error),
            }
        });
    }
}

/// It fails as the batch before it does.
async fn load(sink: &Sql, claim: &Claim, batch: &Batch, before: Option<oneshot::Receiver<Result<()>>>) -> Result<()> {
    let changes = Vec::from_iter(batch.source_changes());
    let work = Work { sink, claim, span: &batch.lease().span, changes: &changes, is_begun: false };
    // Triggers may take locks of their own.
    let is_watched = sink.target_of(changes[0]).await?.is_watched;
    let lane = if is_watched { None } else { work.insert().await.ok() };
    if let Some(before) = before {
        before.await.map_err(|_| fenced())??;
    }
    if let Some(lane) = lane {
        return lane.commit(sink).await;
    }
    let mut session = sink.session().await?;
    work.apply(&mut *session).await?;
    sink.commit(session).await
}
