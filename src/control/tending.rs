//! What a running changefeed needs without being asked: tables that have come to match its filter, new copies in place
//! of spoiled ones or after schema changes, and its lasting spans once its copies are made. Each ends in a new run.

use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;

use super::catalog::ChangefeedRecord;
use super::coordinator::Hub;
use super::runs::Run;
use super::sources::SourceState;
use crate::actor::{Time, within};
use crate::change::TableId;
use crate::config::{Newcomers, Request};
use crate::error::{Class, Result};
use crate::protocol::{CALL_LIMIT, RunId};

/// The pause after a failed try is ten times as long as that, within these bounds.
const RETRY_PAUSE: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(300));
/// The same while a span stands still for it.
const URGENT_PAUSE: Duration = Duration::from_secs(1);
/// How long slow spans have to reach the horizon. From there a new run repeats nothing, whatever the sink.
const HORIZON_WAIT: Duration = Duration::from_secs(5);
/// Spans are joined once the one behind needs no longer than this to get where the source was.
const NEAR: Duration = Duration::from_secs(2);
const CHASES: u32 = 20;

impl Run {
    /// Whether a span stands still until another run begins.
    fn is_stuck(&self) -> bool {
        !self.copies.spoiled.is_empty() || self.report.horizon.is_some() || self.keeps_tables && !self.debts.is_empty()
    }

    fn has_ripe_debt(&self) -> bool {
        self.debts.values().any(|after| *after <= self.report.checkpoint.position)
    }

    /// Whether it must give way to another run, even if no table is added.
    pub(super) fn is_unsettled(&self) -> bool {
        self.is_provisional || self.is_stuck() || self.has_ripe_debt()
    }

    /// Whether ending it now would cut a statement short, or spans that are about to come to a stop together.
    fn is_busy(&mut self, now: Time) -> bool {
        let horizon = self.report.horizon.as_ref().filter(|it| it.position > self.report.checkpoint.position);
        let has_only_that = self.copies.spoiled.is_empty() && self.debts.is_empty();
        self.report.is_altering
            || horizon.is_some() && has_only_that && now < *self.horizon_since.get_or_insert(now) + HORIZON_WAIT
    }
}

impl Hub {
    pub(super) fn is_ripe_newcomer(&self, record: &ChangefeedRecord, table: TableId) -> bool {
        let is_ripe =
            |state: &Rc<SourceState>| Some(state.newcomers.borrow().get(&record.incarnation)?.get(&table)?.is_ripe);
        self.sources.borrow().get(&record.source).and_then(is_ripe) == Some(true)
    }

    fn has_newcomer(&self, state: &SourceState, run: &Run, counts: impl Fn(&super::births::Newcomer) -> bool) -> bool {
        let newcomers = state.newcomers.borrow();
        let mut all = newcomers.get(&run.record.incarnation).into_iter().flatten();
        all.any(|(table, newcomer)| counts(newcomer) && !run.places.contains_key(table))
    }

    /// Whether the sink still lacks a table or a schema change that was found by this round.
    pub(super) fn has_findings(&self, state: &SourceState, run: &Run, round: u64) -> bool {
        let sightings = state.sightings.borrow();
        let mut sighted = sightings.get(&run.record.incarnation).into_iter().flat_map(|all| all.values());
        sighted.any(|it| it.round <= round) || self.has_newcomer(state, run, |it| it.round <= round)
    }

    /// A run that stands still does not wait for the next round.
    pub(super) fn hurry(self: &Rc<Self>, id: &RunId) {
        if let Some(source) = self.with_current(id, |run| run.is_stuck().then_some(run.record.source)).flatten() {
            self.tend(&self.source_state(source));
        }
    }

    pub(super) fn tend(self: &Rc<Self>, state: &Rc<SourceState>) {
        let now = self.env.clock().now();
        for (id, run) in self.runs.borrow_mut().iter_mut().filter(|(_, run)| run.record.source == state.id) {
            let has_newcomers = self.has_newcomer(state, run, |it| it.is_ripe);
            // A new run would cost the copies under way their views, and the other tables their lead.
            let is_quiet = run.copies.unfinished.is_empty() && !run.record.definition.is_copy_only;
            let is_rested = match run.tended {
                Some(until) if until != Time::MAX && run.is_stuck() => {
                    run.tried.is_none_or(|at| now >= at + URGENT_PAUSE)
                }
                until => until.is_none_or(|until| now >= until),
            };
            if !run.is_stuck() && !(is_quiet && (has_newcomers || run.is_unsettled())) {
                run.setback = None;
            } else if run.ending.is_none() && run.parked.is_none() && is_rested && !run.is_busy(now) {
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
                if with_run(&mut |run| run.is_provisional && !run.is_stuck()) != Some(true) {
                    break;
                }
                let (head, began) =
                    (within(CALL_LIMIT, "source", self.source(&state)?.head()).await?, self.env.clock().now());
                let is_behind = || {
                    with_run(&mut |run| run.report.checkpoint.position < head.position && !run.is_stuck()) == Some(true)
                };
                self.unless_closing(self.until(|| !is_behind()).map(Ok)).await?;
                if self.env.clock().now() < began + NEAR {
                    break;
                }
            }
            let _claim = self.claim(&id).await?;
            let (mut outcome, began, mut born) = (Ok(()), self.env.clock().now(), Vec::new());
            if let Some((roll, Some(horizon))) =
                self.with_active(&id, |run| (run.plan.roll.clone(), run.report.horizon.clone()))
            {
                born = self.unless_closing(self.births(&state, &roll, horizon)).await?;
            }
            // A table that cannot be taken on holds up nothing else that is due.
            for (newcomers, refuses) in
                [(Newcomers::All, false), (Newcomers::Sound, false), (Newcomers::None, false), (Newcomers::None, true)]
            {
                let is_hopeless = refuses
                    && (born.is_empty() || outcome.as_ref().is_err_and(|it: &crate::Error| it.class() != Class::Halt));
                if is_hopeless || with_run(&mut |run| newcomers != Newcomers::None || run.is_unsettled()) != Some(true)
                {
                    break;
                }
                let record = self.record(&id)?;
                if refuses {
                    self.refuse_births(&state, &record, &mut born).await?;
                }
                let request = Request { born: born.clone(), ..Request::renewing(&record.definition, newcomers) };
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
            run.tried = (run.plan.run.number == number).then(|| self.env.clock().now());
            (run.tended, run.setback) = (setback.as_ref().map(|_| until), setback);
        });
        self.publish(&id);
    }
}
