//! What a running changefeed needs without being asked: tables that have come to match its filter, a new copy in place
//! of a spoiled one, and its lasting spans once its copies are made. Each ends in a new run.

use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;

use super::catalog::ChangefeedRecord;
use super::coordinator::Hub;
use super::runs::Run;
use super::sources::SourceState;
use crate::actor::{Time, within};
use crate::config::{Newcomers, Request, Snapshot};
use crate::error::Result;
use crate::protocol::CALL_LIMIT;

/// The pause after a failed try is ten times as long as that, within these bounds.
const RETRY_PAUSE: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(300));
/// Spans are joined once the one behind needs no longer than this to get where the source was.
const NEAR: Duration = Duration::from_secs(2);
const CHASES: u32 = 20;

impl Run {
    /// Whether it must give way to another run, even if no table is added.
    pub(super) fn is_unsettled(&self) -> bool {
        self.is_provisional || !self.copies.spoiled.is_empty()
    }
}

impl Hub {
    pub(super) fn has_newcomers(&self, state: &SourceState, record: &ChangefeedRecord) -> bool {
        let newcomers = state.newcomers.borrow();
        let Some(found) = newcomers.get(&record.incarnation).filter(|found| !found.is_empty()) else { return false };
        record.tables.iter().filter(|table| found.contains(&table.id)).count() < found.len()
    }

    pub(super) fn tend(self: &Rc<Self>, state: &Rc<SourceState>) {
        let now = self.env.clock().now();
        for (id, run) in self.runs.borrow_mut().iter_mut().filter(|(_, run)| run.record.source == state.id) {
            let has_newcomers = self.has_newcomers(state, &run.record);
            // A new run would cost the copies under way their views, and the other tables their lead.
            let is_quiet = run.copies.unfinished.is_empty() && !run.record.definition.is_copy_only;
            if run.copies.spoiled.is_empty() && !(is_quiet && (has_newcomers || run.is_provisional)) {
                run.setback = None;
            } else if run.ending.is_none() && run.parked.is_none() && run.tended.is_none_or(|until| now >= until) {
                run.tended = Some(Time::MAX);
                self.spawn(self.clone().look_after(id.clone(), run.plan.run.number, state.clone()));
            }
        }
    }

    async fn look_after(self: Rc<Self>, id: String, number: u64, state: Rc<SourceState>) {
        let with_run = |work: &mut dyn FnMut(&mut Run) -> bool| {
            self.with_active(&id, |run| (run.plan.run.number == number && run.ending.is_none()).then(|| work(run)))
                .flatten()
        };
        let mut spent = Duration::ZERO;
        let renew = async {
            for _ in 0..CHASES {
                if with_run(&mut |run| run.is_provisional && run.copies.spoiled.is_empty()) != Some(true) {
                    break;
                }
                let (head, began) =
                    (within(CALL_LIMIT, "source", self.source(&state)?.head()).await?, self.env.clock().now());
                let is_behind = || with_run(&mut |run| run.report.checkpoint.position < head.position) == Some(true);
                self.unless_closing(self.until(|| !is_behind()).map(Ok)).await?;
                if self.env.clock().now() < began + NEAR {
                    break;
                }
            }
            let _claim = self.claim(&id).await?;
            // A table that cannot be taken on holds up nothing else that is due.
            let (mut outcome, began) = (Ok(()), self.env.clock().now());
            for newcomers in [Newcomers::All, Newcomers::Sound, Newcomers::None] {
                if with_run(&mut |run| newcomers != Newcomers::None || run.is_unsettled()) != Some(true) {
                    break;
                }
                let (record, snapshot) = (self.record(&id)?, Snapshot::Initial);
                let request =
                    Request { definition: record.definition.clone(), snapshot, start: None, resync: None, newcomers };
                match self.redefine(&request, Some(record)).await {
                    Ok(()) => break,
                    failed => outcome = outcome.and(failed),
                }
            }
            spent = self.env.clock().now().saturating_sub(began);
            outcome
        };
        let outcome: Result<()> = renew.await;
        let until = self.env.clock().now() + (spent * 10).clamp(RETRY_PAUSE.0, RETRY_PAUSE.1);
        let setback = outcome.err().filter(|_| !self.closing.get());
        self.with_run(&id, |run| {
            let setback = setback.map(|error| error.about("cannot take on its tables"));
            if let Some(error) = setback.as_ref().filter(|error| run.setback.as_ref() != Some(error)) {
                tracing::warn!(changefeed = id, %error, "the other tables go on");
            }
            (run.tended, run.setback) = (setback.as_ref().map(|_| until), setback);
        });
        self.publish(&id);
    }
}
