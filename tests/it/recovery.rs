//! Each rung of the recovery ladder, and what the stores retain for it, on the real actors in virtual time.

use std::time::Duration;

use tidemill::testkit::Simulation;
use tidemill::{
    Builder, Changefeed, Error, ErrorKind, MoveOutcome, NodeId, Ordering, Response, Runtime, Snapshot, State, Takeover,
};
use tokio::time::{sleep, timeout};

use crate::support::memory::{Mood, Recorder, Tables};

const STEP: Duration = Duration::from_millis(100);
const N1: NodeId = NodeId(1);
const N2: NodeId = NodeId(2);

fn failing(kind: ErrorKind) -> Mood {
    Mood::Failing(Error::new(kind, "the sink is down", "mend it"))
}

/// Two nodes, with a span for each table. A second of load is more than the Reader's tail, and three reach the disk.
struct World {
    runtime: Runtime,
    tables: Tables,
    sink: Recorder,
}

impl World {
    async fn new(simulation: &Simulation, tables: usize, settings: &str) -> Self {
        Self::with(simulation, tables, settings, |builder| builder).await
    }

    async fn with(simulation: &Simulation, tables: usize, settings: &str, change: fn(Builder) -> Builder) -> Self {
        let (tables, sink) = (Tables::new(simulation.memory_source(), tables), Recorder::default());
        let (builder, changefeed) = sink.register(change(tables.builder().memory_budget(128 << 10)), "feed");
        let runtime = simulation.start(builder).await.unwrap();
        runtime.create(changefeed.ordering(Ordering::Table).memory_quota(16 << 10).settings(settings)).await.unwrap();
        let mut world = Self { runtime, tables, sink };
        world.load(1).await;
        world
    }

    async fn load(&mut self, seconds: usize) {
        for _ in 0..seconds * 10 {
            self.tables.write(0..self.tables.tables.len(), 4_000);
            sleep(STEP).await;
        }
    }

    fn state(&self) -> State {
        self.runtime.status("feed").unwrap().state
    }

    fn responses(&self) -> Vec<(Response, Option<NodeId>)> {
        self.runtime.faults("feed").iter().map(|fault| (fault.response, fault.node)).collect()
    }

    fn owners(&self) -> Vec<NodeId> {
        self.runtime.spans("feed").iter().map(|span| span.node).collect()
    }

    /// Checks that every row has come once. Returns how many were read from the source again.
    async fn finish(&mut self) -> u64 {
        self.load(1).await;
        timeout(Duration::from_secs(60), self.runtime.caught_up("feed")).await.expect("it stalled").unwrap();
        assert_eq!((self.state(), self.tables.assert_delivered(&self.sink.rows())), (State::Normal, 0));
        self.tables.source.changes_read() - self.tables.written.iter().sum::<i64>().cast_unsigned()
    }
}

#[test]
fn an_outage_within_the_retry_limit_is_retried_on_the_same_sinks() {
    Simulation::run(1, async |simulation| {
        let mut world = World::new(simulation, 2, "").await;
        world.sink.set(failing(ErrorKind::Unavailable));
        world.load(110).await;
        let status = world.runtime.status("feed").unwrap();
        assert_eq!((status.state, status.error.unwrap().cause()), (State::Warning, "the sink is down"));

        world.sink.set(Mood::Working);
        sleep(Duration::from_millis(1_100)).await;
        assert_eq!(world.tables.assert_delivered(&world.sink.rows()), 0);
        assert_eq!(world.finish().await, 0);
        assert_eq!(world.responses(), [(Response::Retry, Some(N1)), (Response::Retry, Some(N2))]);
        assert_eq!(world.sink.state.lock().built, [N1, N2]);
    });
}

#[test]
fn a_dead_sink_is_rebuilt_in_place_a_hundred_times_and_no_other() {
    Simulation::run(2, async |simulation| {
        let mut world = World::new(simulation, 4, "").await;
        for round in 0..100 {
            world.sink.set_on(N1, if round % 2 == 0 { failing(ErrorKind::Interrupted) } else { Mood::Panicking });
            world.tables.write(0..4, 10);
            sleep(STEP).await;
            world.sink.set_on(N1, Mood::Working);
            world.load(1).await;
        }
        assert_eq!(world.finish().await, 0);
        let [fault] = &world.runtime.faults("feed")[..] else { panic!("{:?}", world.responses()) };
        assert_eq!((fault.response, fault.node, fault.count), (Response::Rebuild, Some(N1), 100));
        let built = |node| world.sink.state.lock().built.iter().filter(|built| **built == node).count();
        assert_eq!((built(N1), built(N2), world.runtime.moves().len()), (101, 1, 0));
    });
}

#[test]
fn the_spans_of_a_node_that_fails_or_hangs_alone_are_relocated_from_its_store() {
    // With one table no other node has anything to succeed at.
    let moods = [(failing(ErrorKind::Unavailable), 3), (failing(ErrorKind::Interrupted), 3), (Mood::Stuck, 13)];
    for (tables, (mood, seconds)) in [1, 4].into_iter().flat_map(|tables| moods.clone().map(|mood| (tables, mood))) {
        Simulation::run(3, async |simulation| {
            let mut world = World::new(simulation, tables, "").await;
            let opened = world.sink.state.lock().leases.len();
            world.sink.set_on(N1, mood.clone());
            world.load(seconds).await;
            assert_eq!(world.owners(), vec![N2; tables], "{mood:?}");
            assert_eq!(world.tables.assert_delivered(&world.sink.rows()), 0);
            assert_eq!(world.finish().await, 0, "{mood:?}");
            assert_eq!(world.responses()[1..], [(Response::Relocate, Some(N1))]);

            let state = world.sink.state.lock();
            assert_eq!(state.built.iter().filter(|node| **node == N2).count(), 1);
            let takeovers = state.leases[opened..].iter().filter(|it| it.takeover == Takeover::Unclean(vec![N1]));
            assert_eq!(takeovers.count(), tables.div_ceil(2));
        });
    }
}

#[test]
fn an_outage_past_the_retry_limit_restarts_the_changefeed_with_backoff_on_retained_data() {
    for (tables, mood) in [(2, failing(ErrorKind::Unavailable)), (2, Mood::Stuck), (1, failing(ErrorKind::Unavailable))]
    {
        Simulation::run(4, async |simulation| {
            let mut world = World::new(simulation, tables, "sink.retry-limit = '10s'").await;
            world.sink.set(mood);
            world.load(9).await;
            let restarts = |world: &World| {
                let faults = world.runtime.faults("feed");
                faults.iter().filter(|it| it.response == Response::Restart).map(|it| it.count).sum::<u64>()
            };
            assert_eq!(restarts(&world), 0);
            world.load(71).await;
            // Without a backoff there would be seven or eight.
            assert!((4..=6).contains(&restarts(&world)), "{:?}", world.runtime.faults("feed"));
            assert!(world.runtime.moves().len() <= 1 && world.state() == State::Warning);

            world.sink.set(Mood::Working);
            assert_eq!(world.finish().await, 0);
        });
    }
}

#[test]
fn an_error_that_retrying_cannot_mend_halts_at_once_and_a_resume_loses_nothing() {
    Simulation::run(5, async |simulation| {
        let mut world = World::new(simulation, 1, "").await;
        world.sink.set(failing(ErrorKind::Denied));
        world.load(1).await;
        assert_eq!((world.state(), world.responses()), (State::Failed, vec![(Response::Halt, None)]));
        assert_eq!(world.sink.state.lock().leases.len(), 1);
        world.sink.set(Mood::Working);
        world.runtime.resume("feed").await.unwrap();
        world.finish().await;
    });
}

#[test]
fn a_slow_subscriber_is_lag_and_no_fault() {
    Simulation::run(6, async |simulation| {
        let mut tables = Tables::new(simulation.memory_source(), 1);
        let runtime = simulation.start(tables.builder()).await.unwrap();
        let mut batches =
            runtime.subscribe(Changefeed::new("feed", "memory://").snapshot(tidemill::Snapshot::Never)).await.unwrap();
        tables.write([0], 10);
        let batch = batches.next().await.unwrap().unwrap();
        sleep(Duration::from_secs(200)).await;
        assert!(batch.is_current() && runtime.faults("feed").is_empty());
        assert_eq!(runtime.status("feed").unwrap().state, State::Normal);
    });
}

#[test]
fn a_pause_is_served_from_the_stores_until_its_retention_ends() {
    for (seconds, retained) in [(20, true), (40, false)] {
        Simulation::run(7, async |simulation| {
            let retention = |builder: Builder| builder.pause_retention(Duration::from_secs(30));
            let mut world = World::with(simulation, 2, "", retention).await;
            world.runtime.pause("feed").await.unwrap();
            let (rows, status) = (world.sink.rows().len(), world.runtime.status("feed").unwrap());
            world.load(seconds).await;
            let now = world.runtime.status("feed").unwrap();
            assert_eq!((now.state, now.checkpoint, world.sink.rows().len()), (State::Stopped, status.checkpoint, rows));
            assert!(now.retained_bytes > Some(seconds as u64 * 75_000), "{now:?}");
            assert_eq!(world.runtime.nodes().iter().all(|node| node.disk_bytes > 0), retained);

            world.runtime.resume("feed").await.unwrap();
            assert_eq!(world.finish().await == 0, retained);
            assert_eq!(world.responses(), []);
        });
    }
}

#[test]
fn a_paused_changefeed_does_not_keep_a_node_from_being_removed() {
    Simulation::run(8, async |simulation| {
        let mut world = World::new(simulation, 2, "").await;
        world.runtime.pause("feed").await.unwrap();
        timeout(Duration::from_secs(2), world.runtime.remove_node(N1)).await.unwrap().unwrap();
        assert_eq!(world.state(), State::Stopped);
        world.runtime.resume("feed").await.unwrap();
        world.finish().await;
    });
}

#[test]
fn a_span_that_lags_is_moved_from_its_store_with_a_clean_takeover() {
    Simulation::run(9, async |simulation| {
        let mut world = World::new(simulation, 1, "").await;
        world.sink.set(Mood::Slow(Duration::from_millis(900)));
        (0..1_000).for_each(|_| _ = world.tables.write([0], 4_000));
        world.load(1).await;
        let [id] = world.runtime.move_table("feed", "app.t0", N2).await.unwrap()[..] else { panic!() };
        world.load(3).await;
        assert_eq!(world.runtime.move_ended(id).await.unwrap().outcome, Some(MoveOutcome::Done));
        assert!(world.sink.rows().len() as i64 + 20 < world.tables.written[0], "it should lag by more than the tail");
        world.sink.set(Mood::Working);
        assert_eq!(world.finish().await, 0);
        assert_eq!(world.sink.state.lock().leases.last().unwrap().takeover, Takeover::Clean);
    });
}

#[test]
fn a_sink_is_told_of_stored_checkpoints_on_one_node() {
    Simulation::run(10, async |simulation| {
        let mut world = World::new(simulation, 2, "").await;
        world.finish().await;
        sleep(STEP).await;
        let (stored, told) = (world.runtime.status("feed").unwrap().checkpoint, world.sink.state.lock().told.clone());
        assert!(told.len() > 3 && told.is_sorted() && told.iter().all(|(node, _)| *node == Some(N1)), "{told:?}");
        assert_eq!(told.last().unwrap().1, stored);
    });
}

#[test]
fn a_laggard_past_max_retained_bytes_fails_with_a_named_gap_and_releases_its_hold() {
    for paused in [false, true] {
        Simulation::run(11, async |simulation| {
            let mut world = World::new(simulation, 1, "source.max-retained-bytes = 200_000").await;
            let other = Changefeed::new("other", "memory://").sink("blackhole://").snapshot(Snapshot::Never);
            world.runtime.create(other).await.unwrap();
            world.load(10).await;
            match paused {
                true => world.runtime.pause("feed").await.unwrap(),
                false => world.sink.set(Mood::Stuck),
            }
            world.load(4).await;
            assert_ne!(world.state(), State::Failed);
            world.load(10).await;

            let status = world.runtime.status("feed").unwrap();
            let error = status.error.unwrap();
            assert_eq!(
                (status.state, error.kind(), status.retained_bytes),
                (State::Failed, ErrorKind::HistoryGone, Some(0))
            );
            assert!(error.cause().contains(&format!("after {} were given up", status.checkpoint)), "{error}");
            assert_eq!(world.runtime.resume("feed").await, Err(error));
            let head = world.runtime.caught_up("other").await.unwrap();
            assert_eq!(world.tables.source.released(), head);

            world.runtime.remove("other").await.unwrap();
            let head = world.tables.write([0], 10);
            sleep(Duration::from_secs(1)).await;
            assert_eq!(world.tables.source.released(), head);
        });
    }
}
