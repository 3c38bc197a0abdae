//! What each command of a scenario does. The runtime's refusal of a request is output, and no failure.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;

use super::{Load, PATIENCE, Runner, World};
use crate::actor::within;
use crate::config::Changefeed;
use crate::control::{Gate, overload};
use crate::error::{Error, Result};
use crate::protocol::{CALL_LIMIT, NodeId};
use crate::runtime::Destination;
use crate::testkit::command::{Admit, Command, Expectation, Feed, Rows};
use crate::testkit::delivery::Delivery;
use crate::testkit::monitor::FeedWatch;
use crate::testkit::scenario::Cause;
use crate::testkit::spy::Target;
use crate::testkit::violation::Check;

/// How long a request is waited for. A frozen Coordinator may still carry it out later.
const ANSWER: Duration = Duration::from_secs(10);

pub(super) fn gate(admit: Arc<Mutex<Admit>>) -> Gate {
    Arc::new(move |status| match &*admit.lock() {
        Admit::Default => overload(status),
        Admit::Only(nodes) if !nodes.contains(&status.id) => Some("the scenario says so".to_owned()),
        Admit::All | Admit::Only(_) => None,
    })
}

impl Runner<'_> {
    pub(super) async fn obey(&mut self, command: &Command) -> Result<(), Cause> {
        let runtime = self.runtime.clone();
        match command {
            Command::Cluster(_) => {}
            Command::Feed(feed) => self.create(feed).await?,
            Command::Pause(id) => drop(self.request(runtime.pause(id)).await?),
            Command::Resume(id) => drop(self.request(runtime.resume(id)).await?),
            Command::Load(rows) => {
                self.know(rows)?;
                self.loads.retain(|load| load.rows.tables != rows.tables);
                self.loads.push(Load { rows: rows.clone(), since: self.now(), written: 0 });
            }
            Command::Write { rows, over: None } => {
                self.know(rows)?;
                self.commit(rows, 0..rows.count, Duration::ZERO).await?;
            }
            Command::Write { rows, over: Some(over) } => {
                self.know(rows)?;
                for index in 0..rows.count {
                    self.commit(rows, index..index + 1, over.mul_f64(1.0 - index as f64 / rows.count as f64)).await?;
                }
            }
            Command::Run(time) => self.run_for(*time).await?,
            Command::Settle => self.settle().await?,
            Command::Move { feed, table, to, from, count, force } => {
                let (name, mut spans) = (&self.table(table)?.1, runtime.spans(feed));
                let destination = if *force { Destination::forced(*to) } else { Destination::from(*to) };
                if from.is_none() && *count == usize::MAX {
                    self.request(runtime.move_table(feed, &name.to_string(), destination)).await?;
                    return Ok(());
                }
                spans.retain(|span| span.tables.contains(name) && span.node != *to);
                for span in spans.iter().filter(|span| from.is_none_or(|from| from == span.node)).take(*count) {
                    self.request(runtime.move_span(feed, span.id, destination)).await?;
                }
            }
            Command::Split { feed, table, parts } => {
                let name = self.table(table)?.1.to_string();
                self.request(runtime.split_table(feed, &name, *parts)).await?;
            }
            Command::Merge { feed, table } => {
                let name = self.table(table)?.1.to_string();
                self.request(runtime.merge_table(feed, &name)).await?;
            }
            // The first poll sends a request, and the scenario goes on while it is carried out.
            Command::Cancel => {
                let moving = runtime.moves().into_iter().filter(|status| status.outcome.is_none());
                moving.for_each(|status| drop(runtime.cancel_move(status.id).now_or_never()));
            }
            Command::RemoveNode(node) => {
                let answer = self.during(Duration::from_millis(1), runtime.remove_node(*node)).await?;
                self.printed.extend(answer.and_then(Result::err).map(|error| format!("refused: {}", error.cause())));
            }
            Command::Spread { feed, counts } => self.spread(feed, counts).await?,
            Command::AddNode => {
                if let Some(node) = self.request(runtime.add_node()).await? {
                    self.spy.faults.lock().restore(node);
                }
            }
            Command::Drain(node) => drop(self.request(runtime.drain_node(*node)).await?),
            Command::Undrain(node) => drop(self.request(runtime.undrain_node(*node)).await?),
            Command::Admit(admit) => *self.admit.lock() = admit.clone(),
            Command::Fault(Some(step), fault) => self.spy.faults.lock().arm(*step, fault.clone()),
            Command::Fault(None, fault) => self.spy.faults.lock().begin(fault.clone(), self.now()),
            Command::Heal => self.spy.faults.lock().heal(self.now()),
            Command::Show(topic) => {
                self.observe()?;
                self.printed.extend(self.scene().show(*topic));
            }
            Command::Check(_) if matches!(self.world, World::Real(_)) => {}
            Command::Check(expectation) => self.expect(expectation)?,
            Command::Note(note) => {
                self.observe()?;
                self.note.clone_from(note);
                self.events.clear();
            }
        }
        Ok(())
    }

    async fn request<T>(&mut self, request: impl Future<Output = Result<T>>) -> Result<Option<T>, Cause> {
        match self.during(ANSWER, request).await? {
            Some(Ok(answer)) => return Ok(Some(answer)),
            Some(Err(error)) => self.printed.push(format!("refused: {}", error.cause())),
            None => self.printed.push(format!("no answer within {ANSWER:?}")),
        }
        Ok(None)
    }

    fn know(&self, rows: &Rows) -> Result<()> {
        rows.tables.iter().try_for_each(|table| self.table(table).map(drop))
    }

    async fn create(&mut self, feed: &Feed) -> Result<(), Cause> {
        if self.monitor.feeds.contains_key(&feed.id) {
            return Err(Error::config(format!("there is a feed {} already", feed.id), "give it another id").into());
        }
        for table in &feed.tables {
            if self.workload.has_written(table) {
                return Err(Error::config(format!("{table} has been written to"), "make the feed before that").into());
            } else if !self.tables.contains_key(table) {
                let name = self.database.create_table(table).await?;
                let listed = within(CALL_LIMIT, "source", self.source.tables()).await?;
                let missing = || Error::config(format!("the source does not list {name}"), "correct the database");
                let id = listed.iter().find(|info| info.name == name).ok_or_else(missing)?.id;
                self.tables.insert(table.clone(), (id, name));
            }
        }
        let (ids, names): (Vec<_>, Vec<_>) =
            feed.tables.iter().filter_map(|name| self.tables.get(name)).cloned().unzip();
        let mut changefeed = Changefeed::new(&feed.id, "checked://").sink(&self.sink_uri).settings(&feed.settings);
        changefeed = changefeed.tables(names.iter().map(ToString::to_string)).snapshot(crate::Snapshot::Never);
        if let Some(ordering) = feed.ordering {
            changefeed = changefeed.ordering(ordering);
        }
        if let Some(quota) = feed.quota {
            changefeed = changefeed.memory_quota(quota);
        }
        let progress = feed.exactly_once.then(Arc::default);
        let target = Target { ack_delay: feed.ack, patience: Some(feed.patience), progress };
        self.spy.targets.lock().insert(feed.id.clone(), target);
        let mut delivery = Delivery::new(ids);
        delivery.exactly_once = feed.exactly_once && !self.has_host_sink;
        self.monitor.feeds.insert(feed.id.clone(), FeedWatch::new(delivery, names, self.now()));
        let runtime = self.runtime.clone();
        let late =
            || Error::config(format!("feed {} was not made within {PATIENCE:?}", feed.id), "heal the faults first");
        self.during(PATIENCE, runtime.create(changefeed)).await?.ok_or_else(late)??;
        self.open_journal().await?;
        // The next command may be about its spans.
        self.until(|this| this.runtime.spans(&feed.id).is_empty().then(|| format!("{} has no span", feed.id))).await
    }

    async fn settle(&mut self) -> Result<(), Cause> {
        // A move that was just asked for may not be listed yet.
        self.run_for(Duration::from_millis(10)).await?;
        self.until(|this| {
            let moving = this.runtime.moves().into_iter().find(|status| status.outcome.is_none())?;
            Some(format!("{} is still in step {}", moving.id, moving.step))
        })
        .await
    }

    /// Forces moves until the nodes have these numbers of the changefeed's spans.
    async fn spread(&mut self, feed: &str, counts: &[u64]) -> Result<(), Cause> {
        let (runtime, end) = (self.runtime.clone(), self.now() + PATIENCE);
        loop {
            self.settle().await?;
            let (spans, mut room) = (runtime.spans(feed), counts.to_vec());
            if spans.len() as u64 != counts.iter().sum::<u64>() || self.now() > end {
                let cause = format!("the {} spans of {feed} cannot be spread as {counts:?}", spans.len());
                return Err(
                    Error::config(cause, "give one number for each node, and as many spans as there are").into()
                );
            }
            let mut stays = |node: NodeId| {
                let room = room.get_mut((node.0 as usize).wrapping_sub(1)).filter(|room| **room > 0);
                room.map(|room| *room -= 1).is_some()
            };
            let surplus: Vec<_> = spans.iter().filter(|span| !stays(span.node)).collect();
            if surplus.is_empty() {
                return Ok(());
            }
            let places = (1..).zip(room).flat_map(|(node, room)| (0..room).map(move |_| NodeId(node)));
            for (span, node) in surplus.into_iter().zip(places) {
                self.during(ANSWER, runtime.move_span(feed, span.id, Destination::forced(node))).await?;
            }
        }
    }

    fn expect(&mut self, expectation: &Expectation) -> Result<(), Cause> {
        self.observe()?;
        let demand = |holds, detail: String| Check::Expectation.demand(holds, || detail);
        match expectation {
            Expectation::Feed { id, pause, lag } => {
                let missing = || Error::config(format!("there is no feed {id:?}"), "make it first");
                let FeedWatch { worst_pause, worst_lag, .. } = self.monitor.feeds.get(id).ok_or_else(missing)?;
                demand(pause.is_none_or(|most| *worst_pause <= most), format!("{id} paused for {worst_pause:.2?}"))?;
                demand(lag.is_none_or(|most| *worst_lag <= most), format!("{id} lagged by {worst_lag:.2?}"))?;
            }
            Expectation::Sent { node, least, most } => {
                let scene = self.scene();
                let chose = |to: &Vec<NodeId>| to.contains(node);
                let moves = scene.moved().into_iter();
                let count = moves.filter(|m| chose(&m.to) || m.attempts.iter().any(|tried| chose(&tried.to))).count();
                demand((*least..=*most).contains(&count), format!("{count} moves chose {node}"))?;
            }
            Expectation::Sprung => {
                demand(
                    !self.spy.faults.lock().is_armed(),
                    "no move reached the step that a fault waits for".to_owned(),
                )?;
            }
        }
        self.printed.push("ok".to_owned());
        Ok(())
    }
}
