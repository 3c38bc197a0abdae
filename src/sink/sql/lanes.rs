//! Spreads a run of inserts or copied rows over several transactions of the target, which work at once and commit in the source's order.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use super::apply::Work;
use super::session::{Failure, Script};
use crate::change::{Change, Op};
use crate::error::Result;
use crate::sink::Batch;

/// The fewest changes that repay a transaction of their own.
const LANE_CHANGES: usize = 1_500;
const COPY_LANES: usize = 4;

/// At most `lanes` stretches of about the same length, each of whole transactions.
fn divide<'a>(mut changes: &'a [Change<'a>], lanes: usize) -> Vec<&'a [Change<'a>]> {
    let (share, mut stretches) = (changes.len().div_ceil(lanes), Vec::new());
    while let Some(last) = changes.get(share - 1).or(changes.last()).map(Change::position) {
        stretches.extend(changes.split_off(..changes.partition_point(|change| change.position() <= last)));
    }
    stretches
}

impl<'a> Work<'a> {
    /// Commits as much of its whole transactions as it can in that way, and gives the rest.
    pub async fn spread_inserts(self) -> Result<&'a [Change<'a>]> {
        let (changes, lanes) = (self.changes, self.sink.database.lanes().min(self.changes.len() / LANE_CHANGES));
        if lanes < 2 || changes.iter().any(|change| change.op() != Op::Insert) {
            return Ok(changes);
        }
        // Otherwise a lane might wait for the lock of a later one, which waits for its commit.
        let are_independent = self.runs().await?.iter().all(|(it, _)| it.is_divisible && !it.is_filtered);
        if are_independent { self.spread(divide(changes, lanes)).await } else { Ok(changes) }
    }

    /// The same for a copy's rows, which are cut only where the copy can be resumed.
    pub async fn spread_copy(self, batch: &Batch) -> Result<&'a [Change<'a>]> {
        let (mut rest, lengths) = (self.changes, Vec::from_iter(batch.block_lengths()));
        let lanes = COPY_LANES.min(rest.len() / LANE_CHANGES);
        if lanes < 2 || self.runs().await?.iter().any(|(target, _)| target.is_watched) {
            return Ok(rest);
        }
        let shares = lengths.chunks(lengths.len().div_ceil(lanes));
        self.spread(shares.filter_map(|share| rest.split_off(..share.iter().sum())).collect()).await
    }

    async fn spread(self, stretches: Vec<&'a [Change<'a>]>) -> Result<&'a [Change<'a>]> {
        let Self { sink, claim, mut changes, .. } = self;
        if stretches.len() < 2 {
            return Ok(changes);
        }
        let insert = async |changes: &'a [Change<'a>]| {
            let (work, mut session) = (Work { changes, ..self }, sink.session().await?);
            let (runs, mut script) = (work.runs().await?, Script::of(["BEGIN"]));
            let tables = BTreeSet::from_iter(runs.iter().map(|(_, run)| run[0].table().id));
            let mut closing = Script::of(sink.progress.enlist(&mut script, session.engine(), claim));
            sink.progress.advance(&mut closing, session.engine(), claim, &tables, changes[changes.len() - 1].version());
            work.folded(&runs, script, &mut *session).await?;
            Ok::<_, Failure>((session, closing, changes.len()))
        };
        let mut pending = Vec::new();
        for stretch in stretches {
            pending.push(insert(stretch));
        }
        // What follows a failure is rolled back with its session. One writer then meets that failure and explains it.
        for lane in join_all(pending).await {
            let Ok((mut session, closing, count)) = lane else { break };
            session.run(&closing).await.map_err(|failure| failure.error)?;
            sink.commit(session).await?;
            changes = &changes[count..];
        }
        Ok(changes)
    }
}
