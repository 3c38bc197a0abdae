//! What the Scheduler does by itself, on the real actors in virtual time.

use std::collections::BTreeSet;
use std::time::Duration;

use tidemill::testkit::Simulation;
use tidemill::{
    Changefeed, Destination, ErrorKind, MoveKind, MoveOutcome, MoveStatus, NodeId, Ordering, Runtime, State,
};
use tokio::time::{sleep, timeout};

use crate::support::memory::{Mood, Recorder, Tables};

const SAMPLE: Duration = Duration::from_millis(500);
const NODES: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];
const EAGER: &str = "balance-score-threshold = 2\nmin-balance-traffic = 1000";

/// Three nodes and two changefeeds: `split` has t0 and may split it, and `whole` has the other tables.
struct World {
    runtime: Runtime,
    tables: Tables,
    split: Recorder,
    whole: Recorder,
}

impl World {
    async fn new(simulation: &Simulation, tables: usize, settings: &str) -> Self {
        let (tables, split, whole) =
            (Tables::new(simulation.memory_source(), tables), Recorder::default(), Recorder::default());
        let (builder, first) = split.register(tables.builder().nodes(3).sample_interval(SAMPLE), "split");
        let (builder, second) = whole.register(builder, "whole");
        let runtime = simulation.start(builder).await.unwrap();
        for feed in [
            first.tables(["app.t0"]).ordering(Ordering::Key),
            second.tables(["app.*", "!app.t0"]).ordering(Ordering::Table),
        ] {
            runtime.create(feed.settings(format!("[scheduler]\n{settings}"))).await.unwrap();
        }
        let world = Self { runtime, tables, split, whole };
        world.catch_up().await;
        world
    }

    async fn catch_up(&self) {
        for id in ["split", "whole"] {
            timeout(Duration::from_secs(60), self.runtime.caught_up(id)).await.expect("it stalled").unwrap();
            assert_eq!(self.runtime.status(id).unwrap().state, State::Normal);
        }
    }

    async fn gather_on(&self, node: NodeId) {
        for id in ["split", "whole"] {
            for span in self.runtime.spans(id) {
                for moving in self.runtime.move_span(id, span.id, node).await.unwrap() {
                    self.runtime.move_ended(moving).await.unwrap();
                }
            }
        }
    }

    /// Writes this many rows of 1,000 bytes to each table, four times a second. Returns the moves begun meanwhile.
    async fn load(&mut self, rows: &[usize], seconds: u32) -> Vec<MoveStatus> {
        let known: BTreeSet<_> = self.runtime.moves().iter().map(|status| status.id).collect();
        for _ in 0..seconds * 4 {
            self.tables.write(rows.iter().enumerate().flat_map(|(table, rows)| vec![table; *rows]), 1000);
            sleep(SAMPLE / 2).await;
        }
        self.runtime.moves().into_iter().filter(|status| !known.contains(&status.id)).collect()
    }

    fn owners(&self, id: &str) -> Vec<NodeId> {
        self.runtime.spans(id).iter().map(|span| span.node).collect()
    }

    /// Every row arrived once. The parts of a split table keep no order among themselves.
    async fn finish(&self) {
        self.catch_up().await;
        let mut rows = self.split.state.lock().rows.clone();
        rows.sort_by_key(|row| row.id);
        rows.extend(self.whole.rows());
        assert_eq!(self.tables.assert_delivered(&rows), 0);
    }
}

fn all_done(moves: &[MoveStatus]) -> bool {
    moves.iter().all(|status| status.outcome == Some(MoveOutcome::Done))
}

#[test]
fn two_changefeeds_are_balanced_together_and_then_stay_still() {
    Simulation::run(1, async |simulation| {
        let (mut world, rows) = (World::new(simulation, 5, EAGER).await, [24, 4, 3, 3, 2]);
        world.gather_on(NODES[0]).await;
        let moves = world.load(&rows, 20).await;
        let has = |id, kind| moves.iter().any(|status| status.changefeed == id && status.kind == kind);
        assert!(all_done(&moves) && has("whole", MoveKind::Move) && has("split", MoveKind::Split), "{moves:#?}");
        assert!(moves.iter().all(|status| status.reason.contains("against an average of")), "{moves:#?}");

        assert_eq!(world.load(&rows, 20).await, []);
        let rates: Vec<_> = world.runtime.nodes().iter().map(|node| node.output_rate as f64).collect();
        let average = rates.iter().sum::<f64>() / 3.0;
        assert!(rates.iter().all(|rate| (0.7..1.35).contains(&(rate / average))), "{rates:?}");
        world.finish().await;
    });
}

#[test]
fn an_added_node_takes_its_share_of_whole_tables() {
    Simulation::run(2, async |simulation| {
        let (mut world, rows) = (World::new(simulation, 12, EAGER).await, [1; 12]);
        assert_eq!(world.load(&rows, 5).await, []);
        let added = world.runtime.add_node().await.unwrap();
        let moves = world.load(&rows, 15).await;
        assert!(all_done(&moves) && moves.iter().all(|status| status.to == [added]), "{moves:#?}");
        assert_eq!(world.runtime.nodes().iter().map(|node| node.spans).collect::<Vec<_>>(), [3; 4]);
        world.finish().await;
    });
}

#[test]
fn a_hot_table_is_split_and_merged_back_when_it_cools() {
    Simulation::run(3, async |simulation| {
        let mut world = World::new(simulation, 2, "balance-score-threshold = 2\nwrite-key-threshold = 50000").await;
        assert_eq!(world.load(&[8, 1], 4).await, []);

        // The other table is as hot, but its changefeed keeps each table's order.
        let moves = world.load(&[24, 24], 10).await;
        assert!(all_done(&moves) && moves.len() == 1 && moves[0].reason.contains("write-key-threshold"), "{moves:#?}");
        assert_eq!((BTreeSet::from_iter(world.owners("split")), world.owners("whole").len()), (NODES.into(), 1));

        assert_eq!(world.load(&[8, 1], 5).await, [], "it is below the threshold, but not by half");
        let moves = world.load(&[0, 1], 8).await;
        assert!(all_done(&moves) && moves.len() == 1 && moves[0].reason.contains("has cooled"), "{moves:#?}");
        assert_eq!(world.owners("split").len(), 1);
        world.finish().await;
    });
}

#[test]
fn a_table_that_the_host_split_is_not_merged() {
    Simulation::run(4, async |simulation| {
        let mut world = World::new(simulation, 2, "balance-score-threshold = 1\nwrite-key-threshold = 50000").await;
        let id = world.runtime.split_table("split", "app.t0", 2).await.unwrap()[0];
        world.runtime.move_ended(id).await.unwrap();
        assert_eq!((world.load(&[1, 1], 10).await, world.owners("split").len()), (vec![], 2));
    });
}

#[test]
fn a_move_to_a_node_that_another_changefeed_overloads_is_refused_unless_forced() {
    Simulation::run(5, async |simulation| {
        let mut world = World::new(simulation, 2, "").await;
        let busy = world.owners("whole")[0];
        world.whole.set(Mood::Stuck);
        world.load(&[1, 1], 3).await;
        world.whole.set(Mood::Working);
        world.load(&[1, 1], 1).await;

        let error = world.runtime.move_table("split", "app.t0", busy).await.unwrap_err();
        let reason = format!("{busy} is overloaded (a sink takes");
        assert!(error.cause().contains(&reason) && error.remedy().contains("force"), "{error}");
        let id = world.runtime.move_table("split", "app.t0", Destination::forced(busy)).await.unwrap()[0];
        assert!(all_done(&[world.runtime.move_ended(id).await.unwrap()]));
        assert_eq!(world.owners("split"), [busy]);

        world.load(&[1, 1], 5).await;
        assert!(world.runtime.nodes().iter().all(|node| node.objection.is_none()));
        world.finish().await;
    });
}

#[test]
fn settings_out_of_range_are_errors() {
    Simulation::run(6, async |simulation| {
        let tables = Tables::new(simulation.memory_source(), 1);
        let error = simulation.start(tables.builder().sample_interval(Duration::from_millis(99))).await.err().unwrap();
        assert!(error.cause().contains("sample interval") && error.remedy().contains("100ms"), "{error}");

        let runtime = simulation.start(tables.builder()).await.unwrap();
        for (key, value) in [
            ("min-traffic-percentage", "80"),
            ("max-traffic-percentage", "1"),
            ("balance-score-threshold", "0"),
            ("min-balance-traffic", "-1"),
            ("write-key-threshold", "-1"),
            ("move-deadline", "'0s'"),
            ("switch-deadline", "'2h'"),
        ] {
            let feed = Changefeed::new("feed", "memory://").snapshot(tidemill::Snapshot::Never).sink("blackhole://");
            let error = runtime.create(feed.settings(format!("[scheduler]\n{key} = {value}"))).await.unwrap_err();
            assert!(error.kind() == ErrorKind::Config && error.cause().contains(key), "{error}");
        }
        assert!(runtime.changefeeds().is_empty());
    });
}
