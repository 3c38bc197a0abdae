//! What the host can ask of the Coordinator. Requests about one changefeed are served one after another.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;

use super::catalog::{ChangefeedRecord, Intent, Record};
use super::checkpoints::AUDIT_LIMIT;
use super::coordinator::Hub;
use super::runs::Run;
use crate::actor::{guard, within};
use crate::change::Position;
use crate::config::{Changefeed, Newcomers, Request};
use crate::error::{Class, Error, ErrorKind, Result};
use crate::protocol::CALL_LIMIT;
use crate::sink::stream::StreamSink;

impl Hub {
    /// Brings back what the ledger holds, at the first start and after a panic.
    pub(super) async fn recover(self: &Rc<Self>) {
        self.ledger().settle().await;
        self.forget_copies().await;
        let (sources, changefeeds): (Vec<_>, Vec<_>) = {
            let catalog = self.ledger().catalog();
            (catalog.sources.keys().copied().collect(), catalog.changefeeds.values().cloned().collect())
        };
        sources.into_iter().for_each(|source| drop(self.source_state(source)));
        // Another replica may have seen a subscription's changefeed to its end.
        self.services().sinks.streams.retain(|id, stream| {
            let intent = self.record(id).map_or(Intent::Finished, |record| record.intent.clone());
            let is_over = intent == Intent::Finished || intent.error().is_some();
            is_over.then(|| stream.end(intent.error().cloned())).is_none()
        });
        for record in changefeeds {
            let id = &record.definition.id;
            let active = self.authority.active.lock().contains(id);
            if active && let Err(error) = self.start(id).await {
                self.authority.active.lock().remove(id);
                self.conclude(&record, Intent::Failed(error)).await;
            }
            self.publish(id);
        }
    }

    /// Creates a changefeed, or resumes the stored one. With `stream` the host is its sink.
    pub async fn create(self: &Rc<Self>, request: Request, stream: Option<Arc<StreamSink>>) -> Result<()> {
        let id = &request.definition.id;
        let _claim = self.claim(id).await?;
        if request.must_be_new && self.record(id).is_ok() {
            let cause = format!("there is a changefeed {id} already");
            return Err(Error::new(ErrorKind::DuplicateChangefeed, cause, "choose another id, or update that one"));
        }
        let streams = &self.services().sinks.streams;
        if streams.get(id).is_some_and(|subscriber| !subscriber.has_ended()) {
            return Err(Error::config(format!("changefeed {id} already has a subscriber"), "drop that one first"));
        }
        self.approve(id).await?;
        let stored = self.record(id).ok();
        if stored.as_ref().is_some_and(|stored| stored.definition.sink.is_none()) || self.is_ending(id) {
            self.stop(id, Intent::Run).await;
        }
        let Some(stream) = stream else { return self.define(&request, stored).await };
        streams.insert(id.clone(), stream);
        self.define(&request, stored).await.inspect_err(|_| drop(streams.remove(id)))
    }

    async fn define(self: &Rc<Self>, request: &Request, stored: Option<Arc<ChangefeedRecord>>) -> Result<()> {
        let id = &request.definition.id;
        if let Some((start, stored)) =
            request.start.zip(stored.as_ref()).filter(|(start, it)| *start != it.start.position)
        {
            let cause = format!(
                "changefeed {id} started at {} and resumes from its checkpoint, not from {start}",
                stored.start.position
            );
            return Err(Error::config(cause, "leave the start position out, or use a new changefeed id"));
        }
        // As it is stored it needs no checks, and so it starts even while its source or sink is down.
        match stored.as_ref().filter(|stored| stored.definition == request.definition && request.resync.is_none()) {
            Some(stored) if stored.is_spent() => {
                self.services().sinks.streams.get(id).iter().for_each(|it| it.end(None));
                Ok(())
            }
            Some(_) => self.ensure_running(id).await,
            None => self.redefine(request, stored).await,
        }
    }

    pub async fn update(self: &Rc<Self>, id: &str, edit: impl FnOnce(Changefeed) -> Changefeed) -> Result<()> {
        let _claim = self.claim(id).await?;
        self.until(|| !self.is_ending(id)).await;
        let record = self.record(id)?;
        let request = guard("update", || Changefeed::revise(&record.definition, edit))?;
        if request.definition == record.definition && request.resync.is_none() {
            return Ok(());
        }
        let (asked, had) = (&request.definition, &record.definition);
        let reached = self.with_run(id, |run| run.report.checkpoint.position);
        let reached = reached.unwrap_or_else(|| self.ledger().catalog().checkpoint(&record).position);
        if let Some(target) = asked.target.filter(|target| *target < reached && asked.target != had.target) {
            let cause = format!("the target position {target} lies before the checkpoint, {reached}");
            return Err(Error::config(cause, "give a later target"));
        }
        // A new table that cannot be taken on must not stand in the way of other changes.
        let newcomers = if asked.filter == had.filter { Newcomers::None } else { Newcomers::All };
        let starts = self.with_active(id, |_| ()).is_some();
        self.redefine(&Request { starts, newcomers, ..request }, Some(record)).await
    }

    pub async fn resync(self: &Rc<Self>, id: &str, rules: &[String]) -> Result<()> {
        let _claim = self.claim(id).await?;
        self.approve(id).await?;
        let record = self.record(id)?;
        if rules.is_empty() {
            return Err(Error::config("no table was named to resync", "name some, or give *.* for all"));
        }
        self.services().sinks.make(&self.sink_context(&record.definition, record.incarnation))?;
        let resync = Some(record.definition.filter.like(rules)?);
        self.redefine(&Request { resync, ..Request::renewing(&record.definition, Newcomers::None) }, Some(record)).await
    }

    /// The host has dropped a subscription.
    pub async fn unsubscribe(&self, id: &str) -> Result<()> {
        let _claim = self.claim(id).await?;
        if self.services().sinks.streams.remove_if(id, |_, stream| stream.has_ended()).is_some() {
            self.stop(id, Intent::Run).await;
        }
        Ok(())
    }

    pub async fn remove(self: &Rc<Self>, id: &str) -> Result<()> {
        let _claim = self.claim(id).await?;
        if let Some((_, stream)) = self.services().sinks.streams.remove(id) {
            stream.end(None);
        }
        self.stop(id, Intent::Run).await;
        let record = self.record(id)?;
        let state = self.source_state(record.source);
        let turn = self.turn(&state).await;
        self.ledger().delete(Record::Changefeed(record.clone())).await?;
        self.publish(id);
        let tidied = async {
            // The changefeeds on a source share the credentials that were given last, which may be revoked with this one.
            let others =
                Vec::from_iter(self.ledger().catalog().changefeeds_on(state.id).map(|it| it.definition.source.clone()));
            if let Some(other) =
                others.first().filter(|_| self.source_record(state.id).is_ok_and(|it| !others.contains(&it.uri)))
            {
                self.readdress(&state, other).await?;
            }
            self.round(&state).await
        };
        let tidied = tidied.await;
        drop(turn);
        self.forget_copies().await;
        self.tidy_target(&record).await;
        tidied.map_err(|error| error.about(&format!("changefeed {id} is removed, but its source is not tidied yet")))
    }

    /// Progress that stays behind in a target harms nothing, since no other changefeed has the same incarnation.
    async fn tidy_target(&self, record: &ChangefeedRecord) {
        let (sinks, context) = (&self.services().sinks, self.sink_context(&record.definition, record.incarnation));
        sinks.fences.remove(&context.incarnation);
        if record.definition.sink.is_some()
            && let Err(error) = within(AUDIT_LIMIT, "sink", async { sinks.make(&context)?.remove().await }).await
        {
            tracing::warn!(changefeed = context.changefeed, %error, "its progress stays behind in the target");
        }
    }

    /// Waits until all that the source has committed so far is copied or delivered, and that checkpoint is stored.
    pub async fn caught_up(self: &Rc<Self>, id: &str) -> Result<Position> {
        let record = self.record(id)?;
        let (state, definition) = (self.source_state(record.source), &record.definition);
        let head = within(CALL_LIMIT, "source", self.source(&state)?.head()).await?.position;
        // Its start moves on when all its tables are copied again.
        let stored = || {
            let record = self.record(id).unwrap_or_else(|_| record.clone());
            self.ledger().catalog().checkpoint(&record).position
        };
        let goal = |consistent: Position| definition.target.unwrap_or(head.max(consistent)).min(head.max(consistent));
        let is_at = |run: &Run, position| run.copies.consistent_from().is_some_and(|it| position >= goal(it));
        let until = async |is_met: &dyn Fn(&Run) -> bool| {
            self.until(|| {
                self.with_active(id, |run| run.ending.is_none() && is_met(run)).unwrap_or(!self.is_claimed(id))
            })
            .await
        };

        until(&|run| !definition.is_copy_only && is_at(run, run.report.checkpoint.position)).await;
        // Even if the checkpoint is there already: its audit must come after the goal was set.
        let audited = self.checkpoint(&state).await;
        let round = state.rounds.get();
        self.tend(&state);
        let refusal = |run: &Run| run.setback.clone().filter(|error| error.class() == Class::Halt);
        let is_complete = |run: &Run| !run.is_parted && run.debts.is_empty() && !self.has_findings(&state, run, round);
        until(&|run| refusal(run).is_some() || is_at(run, stored()) && is_complete(run)).await;
        self.outcome(id)?;
        self.with_active(id, |run| refusal(run)).flatten().map_or(Ok(()), Err)?;
        let consistent = self.services().board.changefeeds.get(id).and_then(|status| status.consistent_from);
        if consistent.is_some_and(|it| stored() >= goal(it)) || self.record(id).is_ok_and(|record| record.is_spent()) {
            return Ok(stored());
        }
        audited?;
        let cause = format!("changefeed {id} stopped at {}, before it had caught up with {}", stored(), goal(head));
        Err(Error::new(ErrorKind::Interrupted, cause, "start it again"))
    }

    /// Waits until the changefeed is not running, nor being restarted.
    pub async fn ended(&self, id: &str) -> Result<()> {
        self.record(id)?;
        self.until(|| self.with_active(id, |_| ()).is_none() && !self.is_claimed(id)).await;
        self.outcome(id)
    }

    fn outcome(&self, id: &str) -> Result<()> {
        self.record(id).ok().and_then(|record| record.intent.notice().cloned()).map_or(Ok(()), Err)
    }

    /// Stops all changefeeds and stores their checkpoints. A runtime that is not durable also tidies its sources.
    pub async fn shut_down(&self) -> Result<()> {
        self.closing.set(true);
        self.notify();
        self.services().sinks.streams.iter().for_each(|stream| stream.end(None));
        let read: Vec<_> = self.runs.borrow().values().map(|run| run.record.source).collect();
        self.until(|| self.runs.borrow().is_empty() && !self.is_serving()).await;

        let sources: Vec<_> = self.sources.borrow().values().cloned().collect();
        let close = async |state: Rc<super::sources::SourceState>| {
            let Some(_turn) = self.turn(&state).await else { return Ok(()) };
            if !self.services().durable {
                return self.dismantle(&state).await;
            }
            self.disconnect(&state).await;
            let fault = state.fault().filter(|_| read.contains(&state.id));
            fault.map_or(Ok(()), |error| {
                Err(error.about("the last checkpoint was not stored, so some changes will come again"))
            })
        };
        let closed = join_all(sources.into_iter().map(close)).await;
        if !self.services().durable {
            let records: Vec<_> = self.ledger().catalog().changefeeds.values().cloned().collect();
            join_all(records.iter().map(|record| self.tidy_target(record))).await;
        }
        self.ledger().settle().await;
        closed.into_iter().collect()
    }
}
