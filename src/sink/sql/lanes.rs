//! Spreads a run of inserts over several transactions of the target, which work at once and commit in the source's order.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use super::apply::Work;
use super::session::{Failure, Script};
use crate::change::{Change, Op};
use crate::error::Result;

/// The fewest changes that repay a transaction of their own.
const LANE_CHANGES: usize = 1_500;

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
    pub async fn spread(self) -> Result<&'a [Change<'a>]> {
        let Self { sink, claim, mut changes, .. } = self;
        let lanes = sink.database.lanes().min(changes.len() / LANE_CHANGES);
        if lanes < 2 || changes.iter().any(|change| change.op() != Op::Insert) {
            return Ok(changes);
        }
        // Otherwise a lane might wait for the lock of a later one, which waits for its commit.
        let stretches = divide(changes, lanes);
        if stretches.len() < 2 || self.runs().await?.iter().any(|(it, _)| !it.is_divisible || it.is_filtered) {
            return Ok(changes);
        }
        let insert = async |changes: &'a [Change<'a>]| {
            let (work, mut session) = (Work { changes, ..self }, sink.session().await?);
            let (runs, mut script) = (work.runs().await?, Script::of(["BEGIN"]));
            let tables = BTreeSet::from_iter(runs.iter().map(|(_, run)| run[0].table().id));
            let mut closing = Script::of([sink.progress.enlist(&mut script, session.engine(), claim)]);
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
