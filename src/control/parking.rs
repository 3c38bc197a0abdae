//! Pausing and resuming. A paused changefeed's run is *parked* for a time: its sinks are closed, and its stores go on
//! taking in its changes, so that a resume reads nothing from the source again.

use std::rc::Rc;

use super::catalog::Intent;
use super::coordinator::Hub;
use super::runs::{Run, STOP_LIMIT};
use crate::error::Result;
use crate::protocol::{ToMaintainer, Turn};

impl Hub {
    pub async fn pause(self: &Rc<Self>, id: &str) -> Result<()> {
        let _claim = self.claim(id).await?;
        if !self.park(id).await {
            self.stop(id, Intent::Paused).await;
        }
        let record = self.record(id)?;
        if record.intent == Intent::Run {
            self.conclude(&record, Intent::Paused).await;
            if let Ok(record) = self.record(id) {
                self.with_run(id, |run| run.record = record);
            }
        }
        self.publish(id);
        Ok(())
    }

    /// Says whether the changefeed's run is parked now, with its checkpoint stored.
    async fn park(self: &Rc<Self>, id: &str) -> bool {
        let retention = self.services().pause_retention;
        let turn = |run: &mut Run| (run.ending.is_none() && !retention.is_zero()).then(|| self.take_turn(run, true));
        let Some(source) = self.with_active(id, |run| turn(run).map(|()| run.record.source)).flatten() else {
            return self.is_parked(id);
        };
        let is_quiet =
            || self.with_run(id, |run| run.ending.is_none().then_some(run.report.turn == run.turn)).flatten();
        let _ = tokio::time::timeout(STOP_LIMIT, self.until(|| is_quiet() != Some(false))).await;
        if is_quiet() != Some(true) || self.checkpoint(&self.source_state(source)).await.is_err() {
            return false;
        }
        let until = self.env.clock().now().saturating_add(retention);
        self.with_run(id, |run| run.parked = run.ending.is_none().then_some(until));
        self.authority.active.lock().remove(id);
        self.is_parked(id)
    }

    fn is_parked(&self, id: &str) -> bool {
        self.with_run(id, |run| run.parked.is_some() && run.ending.is_none()) == Some(true)
    }

    pub async fn resume(self: &Rc<Self>, id: &str) -> Result<()> {
        let _claim = self.claim(id).await?;
        self.approve(id).await?;
        self.ensure_running(id).await
    }

    pub(super) async fn ensure_running(self: &Rc<Self>, id: &str) -> Result<()> {
        if self.is_parked(id) {
            let record = self.revive(id).await?;
            // Its time may have run out meanwhile.
            if self.is_parked(id) {
                self.with_run(id, |run| {
                    (run.record, run.parked) = (record, None);
                    self.take_turn(run, false);
                });
                self.authority.active.lock().insert(id.to_owned());
                self.publish(id);
            }
        }
        self.until(|| !self.is_ending(id)).await;
        if self.runs.borrow().contains_key(id) { Ok(()) } else { self.start(id).await }
    }

    fn take_turn(&self, run: &mut Run, paused: bool) {
        run.turn = Turn { number: run.turn.number + 1, paused };
        self.send(&run.plan.run.maintainer(), ToMaintainer::Turn(run.turn));
    }

    /// Repeats the turns that are not carried out yet, and ends the parked runs whose time is up or whose spans keep
    /// a node from draining.
    pub(super) fn tend_parked(&self) {
        let is_in_the_way = |id: &str| {
            let is_draining = |node| self.authority.members.lock().get(node).is_ok_and(|member| member.draining);
            self.services().board.spans.get(id).is_some_and(|spans| spans.values().any(|span| is_draining(span.node)))
        };
        for (id, run) in self.runs.borrow_mut().iter_mut() {
            if run.report.turn != run.turn {
                self.send(&run.plan.run.maintainer(), ToMaintainer::Turn(run.turn));
            }
            if run.parked.is_some_and(|until| self.env.clock().now() >= until || is_in_the_way(id)) {
                run.end(Intent::Paused);
                self.notify();
            }
        }
    }
}
