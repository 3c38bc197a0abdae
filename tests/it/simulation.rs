//! The real actors in virtual time: determinism, lost messages, panics, slow sinks and full stores.

use std::time::Duration;

use tidemill::testkit::{Fate, Sent, Simulation};
use tidemill::{Builder, Error, ErrorKind, Ordering, Runtime, Stage, State};
use tokio::time::{sleep, timeout};

use crate::support::memory::{Mood, Recorder, Tables};

const KIB: usize = 1 << 10;

/// Small enough that a few hundred rows reach the disk, the cap and the end of the Reader's tail.
fn cramped(builder: Builder) -> Builder {
    builder.memory_budget(128 * KIB).disk_cap(512 * KIB)
}

async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let wait = async {
        while !condition() {
            sleep(Duration::from_millis(50)).await;
        }
    };
    timeout(Duration::from_secs(120), wait).await.unwrap_or_else(|_| panic!("gave up waiting until {what}"));
}

async fn caught_up(runtime: &Runtime, id: &str) {
    let waited = timeout(Duration::from_secs(120), runtime.caught_up(id)).await;
    waited.unwrap_or_else(|_| panic!("stalled: {:?}", runtime.status(id))).unwrap();
}

fn unavailable() -> Mood {
    Mood::Failing(Error::new(ErrorKind::Unavailable, "the sink is down", "wait"))
}

/// Saves the trace if the test fails.
struct Witness<'a>(&'a Simulation, u64);

impl Drop for Witness<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let path = format!("{}/trace-{}.txt", env!("CARGO_TARGET_TMPDIR"), self.1);
            eprintln!(
                "seed {} failed; its trace is in {path}: {:?}",
                self.1,
                std::fs::write(&path, self.0.trace().join("\n"))
            );
        }
    }
}

/// Random writes into two changefeeds, while messages go astray, actors panic and sinks misbehave. After every step
/// the stored checkpoints must be covered by what the sinks have; after healing, everything must arrive.
fn storm(seed: u64) -> Vec<String> {
    Simulation::run(seed, async |simulation| {
        let (mut random, _witness) = (fastrand::Rng::with_seed(seed), Witness(simulation, seed));
        simulation.record();
        let mut tables = Tables::new(simulation.memory_source(), 4);
        let sinks = [("whole", Recorder::default()), ("parts", Recorder::default())];
        let (builder, whole) = sinks[0].1.register(cramped(tables.builder()).nodes(3), "whole");
        let (builder, parts) = sinks[1].1.register(builder, "parts");
        let runtime = simulation.start(builder).await.unwrap();
        runtime.create(whole.memory_quota(16 * KIB)).await.unwrap();
        runtime.create(parts.memory_quota(16 * KIB).ordering(Ordering::Table)).await.unwrap();

        let mut dice = random.fork();
        simulation.intercept(move |_| match dice.u32(..1000) {
            0..3 => Fate::Panic,
            3..40 => Fate::Drop,
            40..80 => Fate::Delay(Duration::from_millis(dice.u64(..1500))),
            80..120 => Fate::Repeat(Duration::from_millis(dice.u64(..1500))),
            _ => Fate::Deliver,
        });
        let mut commits = Vec::new();
        for _ in 0..150 {
            let rows = if random.u8(..40) == 0 { 700 } else { random.usize(1..6) };
            let touched: Vec<_> = (0..rows).map(|_| random.usize(..4)).collect();
            commits.push((tables.write(touched, 1000), tables.written.iter().sum::<i64>()));
            if random.u8(..12) == 0 {
                let moods = [Mood::Working, Mood::Working, Mood::Working, Mood::Stuck, unavailable(), Mood::Panicking];
                sinks[random.usize(..2)].1.set(random.choice(moods).unwrap());
            }
            sleep(Duration::from_millis(random.u64(..300))).await;
            for (id, sink) in &sinks {
                let checkpoint = runtime.status(id).unwrap().checkpoint;
                let owed = commits.iter().rfind(|(position, _)| *position <= checkpoint).map_or(0, |(_, rows)| *rows);
                let rows = sink.rows().into_iter().filter(|row| row.version.position <= checkpoint);
                let had: std::collections::BTreeSet<_> = rows.map(|row| (row.table, row.id)).collect();
                assert_eq!(had.len() as i64, owed, "seed {seed}: {id}'s checkpoint passed a row that its sink lacks");
                assert!(tables.source.released() <= checkpoint, "seed {seed}: history that {id} needs was released");
            }
        }

        simulation.heal();
        sinks.iter().for_each(|(_, sink)| sink.set(Mood::Working));
        let (last, _) = commits.pop().unwrap();
        for (id, sink) in &sinks {
            let healthy =
                || runtime.status(id).is_some_and(|status| (status.checkpoint, status.state) == (last, State::Normal));
            until(&format!("{id} converges with seed {seed}"), healthy).await;
            tables.assert_delivered(&sink.rows());
        }
        let empty = || runtime.nodes().iter().all(|node| (node.memory_bytes, node.disk_bytes) == (0, 0));
        until(&format!("the stores are empty with seed {seed}"), empty).await;
        runtime.shutdown().await.unwrap();
        simulation.trace()
    })
}

#[test]
fn the_same_seed_gives_the_same_message_trace() {
    let (first, second) = (storm(1), storm(1));
    assert!(first.len() > 1_000, "only {} messages", first.len());
    for actor in ["coordinator", "scheduler", "maintainer/", "reader/", "store/", "manager/", "dispatcher/"] {
        assert!(first.iter().any(|line| line.contains(&format!("> {actor}"))), "{actor} got no message");
    }
    assert_eq!(first.iter().zip(&second).find(|(a, b)| a != b), None);
    assert_eq!(first.len(), second.len());
    assert_ne!(first, storm(2));
}

/// `TIDEMILL_SEEDS=0..1000` runs more.
#[test]
fn nothing_is_lost_in_a_storm_of_faults() {
    let seeds = std::env::var("TIDEMILL_SEEDS").unwrap_or_else(|_| "10..22".to_owned());
    let (first, end) = seeds.split_once("..").unwrap();
    (first.parse().unwrap()..end.parse().unwrap()).for_each(|seed| drop(storm(seed)));
}

#[test]
fn each_actor_comes_back_from_a_panic() {
    for victim in ["coordinator", "scheduler", "maintainer/", "reader/", "store/", "node/", "manager/", "dispatcher/"] {
        Simulation::run(3, async |simulation| {
            simulation.record();
            let (mut tables, sink) = (Tables::new(simulation.memory_source(), 2), Recorder::default());
            let (builder, changefeed) = sink.register(tables.builder(), "feed");
            let runtime = simulation.start(builder).await.unwrap();
            runtime.create(changefeed.ordering(Ordering::Table)).await.unwrap();
            tables.write([0, 1], 10);
            caught_up(&runtime, "feed").await;
            let opened = sink.state.lock().leases.len();

            let mut armed = true;
            simulation.intercept(move |sent| match sent.to.starts_with(victim) && std::mem::take(&mut armed) {
                true => Fate::Panic,
                false => Fate::Deliver,
            });
            for _ in 0..20 {
                tables.write([0, 1], 10);
                sleep(Duration::from_millis(100)).await;
            }
            assert!(simulation.trace().iter().any(|line| line.contains(" Panic ")), "{victim} never panicked");
            caught_up(&runtime, "feed").await;
            let repeats = tables.assert_delivered(&sink.rows());
            // These hold nothing that the writers need, so the writers never notice.
            if ["scheduler", "maintainer/", "reader/"].contains(&victim) {
                assert_eq!((repeats, sink.state.lock().leases.len()), (0, opened), "{victim}");
            }
            assert_eq!(runtime.status("feed").unwrap().state, State::Normal, "{victim}");
        });
    }
}

#[test]
fn a_full_store_detaches_the_laggard_and_no_other() {
    Simulation::run(4, async |simulation| {
        let mut tables = Tables::new(simulation.memory_source(), 1);
        let (slow, quick) = (Recorder::default(), Recorder::default());
        let (builder, slow_feed) = slow.register(cramped(tables.builder()).nodes(1), "slow");
        let (builder, quick_feed) = quick.register(builder, "quick");
        let runtime = simulation.start(builder).await.unwrap();
        runtime.create(slow_feed.memory_quota(16 * KIB)).await.unwrap();
        runtime.create(quick_feed.memory_quota(16 * KIB)).await.unwrap();

        slow.set(Mood::Stuck);
        for _ in 0..300 {
            tables.write([0; 10], 1000);
            sleep(Duration::from_millis(20)).await;
            assert_eq!(quick.rows().len() as i64, tables.written[0], "the quick sink was kept waiting");
            let node = &runtime.nodes()[0];
            assert!(node.disk_bytes <= 512 * KIB && node.memory_bytes <= 192 * KIB, "{node:?}");
        }
        let (node, status) = (&runtime.nodes()[0], runtime.status("slow").unwrap());
        assert!(node.disk_bytes > 400 * KIB && node.detached == ["slow"], "{node:?}");
        let blocked = status.blocked_by.unwrap();
        assert_eq!((blocked.stage, blocked.tables[0].to_string().as_str()), (Stage::Sink, "app.t0"));
        assert_eq!((tables.source.released(), tables.source.streams_opened()), (status.checkpoint, 1));

        // It catches up on a second stream, and joins the live one under load with no gap or overlap.
        slow.set(Mood::Working);
        for _ in 0..100 {
            tables.write([0; 10], 1000);
            sleep(Duration::from_millis(20)).await;
        }
        caught_up(&runtime, "slow").await;
        assert_eq!((tables.assert_delivered(&slow.rows()), tables.assert_delivered(&quick.rows())), (0, 0));
        assert_eq!((tables.source.streams_opened(), runtime.status("slow").unwrap().blocked_by), (2, None));
    });
}

#[test]
fn a_transaction_larger_than_the_store_passes_and_can_be_replayed() {
    Simulation::run(5, async |simulation| {
        let (mut tables, sink) = (Tables::new(simulation.memory_source(), 2), Recorder::default());
        let (builder, changefeed) = sink.register(cramped(tables.builder()), "feed");
        let runtime = simulation.start(builder).await.unwrap();
        runtime.create(changefeed.memory_quota(16 * KIB)).await.unwrap();
        // The sink fails once, deep into the transaction.
        let (failing, mut armed) = (sink.clone(), true);
        simulation.intercept(move |sent: &Sent<'_>| {
            if sent.to.starts_with("dispatcher/") && failing.rows().len() > 4_000 && std::mem::take(&mut armed) {
                failing.set(unavailable());
            }
            Fate::Deliver
        });
        let position = tables.write((0..8_000).map(|row| row % 2), 1000);
        until("the sink has failed", || runtime.status("feed").unwrap().state == State::Warning).await;
        assert!(runtime.status("feed").unwrap().checkpoint < position);
        let before = sink.rows().len();

        sink.set(Mood::Working);
        caught_up(&runtime, "feed").await;
        assert_eq!(tables.assert_delivered(&sink.rows()), before, "a new writer gets the transaction from its start");
    });
}

#[test]
fn idle_spans_cost_no_messages() {
    let messages_in_a_minute = |count| {
        Simulation::run(7, async |simulation| {
            simulation.record();
            let (mut tables, sink) = (Tables::new(simulation.memory_source(), count), Recorder::default());
            let (builder, changefeed) = sink.register(tables.builder(), "feed");
            let runtime = simulation.start(builder).await.unwrap();
            runtime.create(changefeed.ordering(Ordering::Table)).await.unwrap();
            sleep(Duration::from_millis(5_050)).await;
            let before = simulation.trace().len();
            for _ in 0..60 {
                tables.write([0], 10);
                sleep(Duration::from_secs(1)).await;
            }
            tables.assert_delivered(&sink.rows());
            simulation.trace().len() - before
        })
    };
    assert_eq!(messages_in_a_minute(2), messages_in_a_minute(100));
}

#[test]
fn a_silent_node_shows_in_the_status() {
    Simulation::run(8, async |simulation| {
        let (mut tables, sink) = (Tables::new(simulation.memory_source(), 1), Recorder::default());
        let (builder, changefeed) = sink.register(tables.builder().nodes(1), "feed");
        let runtime = simulation.start(builder).await.unwrap();
        runtime.create(changefeed).await.unwrap();
        caught_up(&runtime, "feed").await;

        simulation.intercept(|sent| {
            if sent.from.contains("/n1") || sent.to.contains("/n1") { Fate::Drop } else { Fate::Deliver }
        });
        tables.write([0], 10);
        sleep(Duration::from_secs(30)).await;
        let status = runtime.status("feed").unwrap();
        assert_eq!((status.state, status.blocked_by.unwrap().stage), (State::Warning, Stage::Node));
        assert!(status.error.unwrap().cause().starts_with("node n1 has not answered"));

        simulation.heal();
        caught_up(&runtime, "feed").await;
        assert_eq!(tables.assert_delivered(&sink.rows()), 0);
    });
}
