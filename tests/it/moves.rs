//! Moves, splits, merges and nodes, through the handle, on the real actors in virtual time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidemill::testkit::{Fate, Simulation};
use tidemill::{
    Batch, Changefeed, ControlEventKind, Destination, Error, ErrorKind, MoveId, MoveKind, MoveOutcome, MoveStatus,
    MoveStep, NodeId, Op, Ordering, Result, Runtime, Sink, SinkContext, State, Value, async_trait,
};
use tokio::time::{sleep, timeout};

use crate::support::memory::{Delivered, Mood, Recorder, Tables};

const STEP: Duration = Duration::from_millis(20);

/// Three nodes, and one changefeed with a span for each table.
struct World {
    runtime: Runtime,
    tables: Tables,
    sink: Recorder,
}

impl World {
    async fn new(simulation: &Simulation, tables: usize) -> Self {
        let (mut tables, sink) = (Tables::new(simulation.memory_source(), tables), Recorder::default());
        let (builder, changefeed) = sink.register(tables.builder().nodes(3).memory_budget(256 << 10), "feed");
        let runtime = simulation.start(builder).await.unwrap();
        runtime.create(changefeed.ordering(Ordering::Key).memory_quota(32 << 10)).await.unwrap();
        tables.write([0], 10);
        runtime.caught_up("feed").await.unwrap();
        Self { runtime, tables, sink }
    }

    fn owners(&self, table: &str) -> Vec<NodeId> {
        let spans = self.runtime.spans("feed").into_iter();
        spans.filter(|span| span.tables[0].to_string() == table).map(|span| span.node).collect()
    }

    fn elsewhere(&self) -> NodeId {
        NodeId(self.owners("app.t0")[0].0 % 3 + 1)
    }

    /// Writes to every table until `done`. Returns the longest that the stored checkpoint stood still.
    async fn write_until(&mut self, mut done: impl FnMut(&Self) -> bool) -> Duration {
        let (mut last, mut still, mut longest) = (None, Duration::ZERO, Duration::ZERO);
        for _ in 0..10_000 {
            if done(self) {
                return longest;
            }
            self.tables.write(0..self.tables.tables.len(), 50);
            sleep(STEP).await;
            let checkpoint = self.runtime.status("feed").map(|status| status.checkpoint);
            still = if std::mem::replace(&mut last, checkpoint) == checkpoint { still + STEP } else { Duration::ZERO };
            longest = longest.max(still);
        }
        panic!("it never happened: {:#?}", self.runtime.moves());
    }

    fn find(&self, id: MoveId) -> MoveStatus {
        self.runtime.moves().into_iter().find(|status| status.id == id).unwrap()
    }

    async fn see_out(&mut self, moves: Result<Vec<MoveId>>) -> (MoveStatus, Duration) {
        let [id] = moves.unwrap()[..] else { panic!("not one move") };
        let still = self.write_until(|world| world.find(id).outcome.is_some()).await;
        (self.find(id), still)
    }

    /// Returns how many rows came twice.
    async fn finish(&self) -> usize {
        timeout(Duration::from_secs(60), self.runtime.caught_up("feed")).await.expect("it stalled").unwrap();
        assert_eq!(self.runtime.status("feed").unwrap().state, State::Normal);
        self.tables.assert_delivered(&self.sink.rows())
    }
}

fn cut_off(simulation: &Simulation, node: NodeId) {
    let name = format!("/{node}");
    simulation.intercept(
        move |sent| if sent.from.contains(&name) || sent.to.contains(&name) { Fate::Drop } else { Fate::Deliver },
    );
}

#[test]
fn a_move_repeats_nothing_and_reads_nothing_again() {
    Simulation::run(1, async |simulation| {
        let mut world = World::new(simulation, 4).await;
        let mut events = world.runtime.events();
        for _ in 0..30 {
            let to = world.elsewhere();
            let (status, _) = world.see_out(world.runtime.move_table("feed", "app.t0", to).await).await;
            assert_eq!(
                (status.outcome, status.attempts, world.owners("app.t0")),
                (Some(MoveOutcome::Done), vec![], vec![to])
            );
            assert!(status.paused < STEP, "{:?}", status.paused);
            let written = world.tables.written[0];
            world.write_until(|world| world.tables.written[0] > written + 7).await;
        }
        assert_eq!((world.finish().await, world.tables.source.streams_opened()), (0, 1));

        let mut steps = Vec::new();
        while steps.len() < 6 {
            if let ControlEventKind::Move(status) = events.next().await.unwrap().kind {
                steps.push((status.step, status.deadline.is_some()));
            }
        }
        use MoveStep::*;
        assert_eq!(
            steps,
            [(Place, true), (Prepare, true), (HandOver, true), (Activate, true), (Release, true), (Release, false)]
        );
    });
}

#[test]
fn a_move_to_a_dead_node_rolls_back_and_blocks_neither_the_checkpoint_nor_another_move() {
    Simulation::run(2, async |simulation| {
        let mut world = World::new(simulation, 2).await;
        let (origin, other) = (world.owners("app.t0")[0], world.owners("app.t1")[0]);
        let dead = (1..=3).map(NodeId).find(|node| ![origin, other].contains(node)).unwrap();
        cut_off(simulation, dead);
        let stuck = world.runtime.move_table("feed", "app.t0", dead).await;
        let (beside, _) = world.see_out(world.runtime.move_table("feed", "app.t1", origin).await).await;
        assert_eq!(beside.outcome, Some(MoveOutcome::Done));
        let again = world.runtime.move_table("feed", "app.t0", other).await.unwrap_err();
        assert!(again.cause().contains("has the span already"), "{again}");

        let (status, still) = world.see_out(stuck).await;
        let reason = format!("{dead} made no progress in preparing for 10.");
        assert!(
            matches!(&status.outcome, Some(MoveOutcome::RolledBack(why)) if why.starts_with(&reason)),
            "{status:?}"
        );
        assert!(
            still < Duration::from_secs(1) && status.took.unwrap() < Duration::from_millis(10_300),
            "{still:?} {status:?}"
        );
        assert_eq!((world.owners("app.t0"), status.to, status.step), (vec![origin], vec![dead], MoveStep::Prepare));
        assert_eq!(world.finish().await, 0);
    });
}

#[test]
fn a_move_can_be_cancelled() {
    Simulation::run(3, async |simulation| {
        let world = World::new(simulation, 1).await;
        let (origin, to) = (world.owners("app.t0"), world.elsewhere());
        cut_off(simulation, to);
        let id = world.runtime.move_table("feed", "app.t0", to).await.unwrap()[0];
        assert_eq!(world.runtime.cancel_move(id).await.unwrap().outcome, Some(MoveOutcome::Cancelled));
        assert_eq!((world.owners("app.t0"), world.finish().await), (origin, 0));
    });
}

#[test]
fn an_origin_that_cannot_stop_goes_on_under_its_epoch() {
    Simulation::run(4, async |simulation| {
        let mut world = World::new(simulation, 1).await;
        world.sink.set(Mood::Stuck);
        world.tables.write([0], 10);
        sleep(STEP).await;
        let (status, _) = world.see_out(world.runtime.move_table("feed", "app.t0", world.elsewhere()).await).await;
        assert!(
            matches!(&status.outcome, Some(MoveOutcome::RolledBack(why)) if why.contains("did not finish its writes")),
            "{status:?}"
        );
        world.sink.set(Mood::Working);
        assert_eq!((world.finish().await, world.sink.state.lock().leases.len()), (0, 1));
    });
}

#[test]
fn a_silent_nodes_spans_fail_over_and_it_writes_nothing_stale_when_it_is_back() {
    Simulation::run(5, async |simulation| {
        let mut world = World::new(simulation, 3).await;
        let lost = world.owners("app.t0")[0];
        cut_off(simulation, lost);
        let still = world.write_until(|world| world.owners("app.t0").first().is_some_and(|owner| *owner != lost)).await;
        assert!(still < Duration::from_secs(6), "{still:?}");
        simulation.heal();
        world.write_until(|world| world.runtime.nodes()[lost.0 as usize - 1].spans == 0).await;
        world.finish().await;
    });
}

#[test]
fn nodes_are_added_drained_and_removed_under_load() {
    Simulation::run(6, async |simulation| {
        let mut world = World::new(simulation, 50).await;
        let added = world.runtime.add_node().await.unwrap();
        for node in (1..=3).map(NodeId) {
            let runtime = world.runtime.clone();
            let removal = tokio::spawn(async move { runtime.remove_node(node).await });
            assert!(world.write_until(|_| removal.is_finished()).await < Duration::from_secs(1));
            removal.await.unwrap().unwrap();
        }
        assert_eq!((world.finish().await, world.tables.source.streams_opened()), (0, 1));
        assert_eq!(world.runtime.spans("feed").iter().filter(|span| span.node == added).count(), 50);
        assert_eq!(world.runtime.nodes().iter().map(|node| node.id).collect::<Vec<_>>(), [added]);
    });
}

#[test]
fn a_wish_that_cannot_be_met_is_refused_with_the_reason() {
    Simulation::run(7, async |simulation| {
        let mut world = World::new(simulation, 1).await;
        let (runtime, here, there) = (world.runtime.clone(), world.owners("app.t0")[0], world.elsewhere());
        let refused = |error: Option<Error>, words: &str| {
            assert!(error.as_ref().is_some_and(|e| e.to_string().contains(words)), "{error:?}")
        };
        refused(
            runtime.move_table("feed", "app.t0", NodeId(9)).await.err(),
            "there is no node n9. Fix: use one of n1, n2, n3",
        );
        refused(runtime.move_table("feed", "app.to", there).await.err(), "did you mean app.t0?");
        refused(runtime.split_table("feed", "app.t0", 1).await.err(), "give 2 to 64");
        refused(runtime.cancel_move(MoveId(0)).await.err(), "there is no move m0");
        assert_eq!(runtime.move_table("feed", "app.t0", here).await.unwrap(), []);
        runtime
            .create(Changefeed::new("ordered", "memory://").sink("blackhole://").snapshot(tidemill::Snapshot::Never))
            .await
            .unwrap();
        refused(runtime.split_table("ordered", "app.t0", 2).await.err(), "sink.ordering");
        runtime.pause("ordered").await.unwrap();
        refused(runtime.move_table("ordered", "app.t0", there).await.err(), "is not running");

        // A node that has just failed a move is left alone, unless the host insists.
        cut_off(simulation, there);
        world.see_out(runtime.move_table("feed", "app.t0", there).await).await;
        simulation.heal();
        sleep(Duration::from_secs(2)).await;
        refused(runtime.move_table("feed", "app.t0", there).await.err(), "is cooling down");
        let (forced, _) = world.see_out(runtime.move_table("feed", "app.t0", Destination::forced(there)).await).await;
        assert_eq!(forced.outcome, Some(MoveOutcome::Done));

        for node in (1..=3).map(NodeId).filter(|node| *node != there) {
            runtime.drain_node(node).await.unwrap();
        }
        refused(runtime.move_table("feed", "app.t0", Destination::forced(here)).await.err(), "is draining");
        refused(runtime.drain_node(there).await.err(), "is the last node");
        refused(runtime.remove_node(there).await.err(), "is the last node");
    });
}

/// A copy of `t0` that is kept as a SQL target would keep it, and written late, so that spans overtake one another.
#[derive(Clone, Default)]
struct Replica(Arc<Mutex<(BTreeMap<i64, String>, usize)>>);

#[async_trait]
impl Sink for Replica {
    async fn write(&self, batch: Batch) -> Result<()> {
        sleep(Duration::from_millis(batch.lease().span.id.0 * 37 % 90)).await;
        let (rows, changes) = &mut *self.0.lock();
        for change in batch.source_changes() {
            *changes += 1;
            let old = change.before().and_then(|row| rows.remove(&row.key()?.deserialize().ok()?));
            match (change.op(), change.after().and_then(|row| row.get("filler"))) {
                (Op::Truncate, _) => rows.clear(),
                (_, Some(Value::Text(text))) => drop(rows.insert(change.key_as()?, text.to_owned())),
                (_, Some(_)) => {
                    let kept = old
                        .ok_or_else(|| Error::new(ErrorKind::Data, format!("{change:?} has lost its value"), "none"))?;
                    rows.insert(change.key_as()?, kept);
                }
                (_, None) => {}
            }
        }
        batch.ack();
        Ok(())
    }
}

#[test]
fn a_split_table_stays_correct_through_key_changes_a_truncate_and_merges() {
    Simulation::run(8, async |simulation| {
        let (tables, replica) = (Tables::new(simulation.memory_source(), 1), Replica::default());
        let (sink, table) = (replica.clone(), &tables.tables[0]);
        let builder = tables.builder().nodes(3).sink("replica", move |_: &SinkContext| Ok(sink.clone()));
        let runtime = simulation.start(builder).await.unwrap();
        runtime
            .create(
                Changefeed::new("feed", "memory://")
                    .snapshot(tidemill::Snapshot::Never)
                    .sink("replica://")
                    .ordering(Ordering::Key),
            )
            .await
            .unwrap();
        let done = async |moves: Result<Vec<MoveId>>| {
            for id in moves.unwrap() {
                assert_eq!(runtime.move_ended(id).await.unwrap().outcome, Some(MoveOutcome::Done));
            }
        };
        let equals = async |keys: std::ops::Range<i64>, spans: usize| {
            timeout(Duration::from_secs(60), runtime.caught_up("feed")).await.expect("it stalled").unwrap();
            let expected: BTreeMap<_, _> = keys.map(|id| (id, format!("v{}", id % 100))).collect();
            assert_eq!((&replica.0.lock().0, runtime.spans("feed").len()), (&expected, spans));
        };
        let insert = async |keys: std::ops::Range<i64>| {
            for id in keys {
                tables
                    .source
                    .transaction()
                    .insert(table, [Value::Int(id), Value::Text(&format!("v{}", id % 100))])
                    .commit()
                    .unwrap();
                sleep(Duration::from_millis(5)).await;
            }
        };
        let rekey = |keys: std::ops::Range<i64>, sent: bool| {
            for id in keys {
                let value = format!("v{}", id % 100);
                let after = [Value::Int(id + 100), if sent { Value::Text(&value) } else { Value::Unchanged }];
                tables.source.transaction().update(table, [Value::Int(id), Value::Absent], after).commit().unwrap();
            }
        };

        // Split and merged while rows flow, with the parts at different places: each row arrives once.
        let reshape = async {
            done(runtime.split_table("feed", "app.t0", 3).await).await;
            sleep(Duration::from_millis(150)).await;
            done(runtime.merge_table("feed", "app.t0").await).await;
        };
        tokio::join!(biased; insert(0..100), reshape);
        equals(0..100, 1).await;
        assert_eq!(replica.0.lock().1, 100);

        done(runtime.split_table("feed", "app.t0", 4).await).await;
        rekey(0..100, true);
        equals(100..200, 4).await;

        // No part can deliver these by itself, so the table is merged first.
        rekey(100..200, false);
        equals(200..300, 1).await;
        done(runtime.split_table("feed", "app.t0", 2).await).await;
        insert(300..320).await;
        tables.source.transaction().truncate(table).commit().unwrap();
        insert(400..420).await;
        equals(400..420, 1).await;
        let merges =
            runtime.moves().into_iter().filter(|status| status.kind == MoveKind::Merge).map(|status| status.reason);
        let [_, first, second] = &merges.collect::<Vec<_>>()[..] else { panic!("{:#?}", runtime.moves()) };
        assert!(first.contains("a key change") && second.contains("a change to the whole table"), "{first}; {second}");
    });
}

#[tokio::test]
async fn a_host_follows_its_span_over_real_threads() {
    let mut tables = Tables::new(tidemill::MemorySource::new(), 2);
    let runtime = tables.builder().ephemeral().nodes(1).start().await.unwrap();
    let mut batches =
        runtime.subscribe(Changefeed::new("feed", "memory://").snapshot(tidemill::Snapshot::Never)).await.unwrap();
    let consumer = tokio::spawn(async move {
        let mut rows = Vec::new();
        while let Some(batch) = batches.next().await.unwrap() {
            rows.extend(batch.changes().map(Delivered::from));
            batch.ack();
        }
        rows
    });
    for old in (1..=3).map(NodeId) {
        runtime.add_node().await.unwrap();
        let write = async {
            loop {
                tables.write([0, 1], 10);
                sleep(Duration::from_millis(2)).await;
            }
        };
        tokio::select! {
            removed = runtime.remove_node(old) => removed.unwrap(),
            () = write => {}
        }
    }
    runtime.caught_up("feed").await.unwrap();
    assert_eq!(runtime.spans("feed")[0].node, NodeId(4));
    runtime.shutdown().await.unwrap();
    assert_eq!(tables.assert_delivered(&consumer.await.unwrap()), 0);
}
