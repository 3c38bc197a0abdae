//! What holds a changefeed, in its status, in words and in the metrics; in virtual time.

use std::time::Duration;

use serde_json::{Value, json};
use tidemill::testkit::Simulation;
use tidemill::{
    Batch, Changefeed, Error, ErrorKind, NodeId, Op, Result, Runtime, Sink, SinkContext, Snapshot, Stage, async_trait,
};
use tokio::time::{sleep, timeout};

use super::{Mounted, column};
use crate::support::memory::{Mood, Recorder, Tables};

const SECOND: Duration = Duration::from_secs(1);

#[track_caller]
fn metric(metrics: &str, series: &str) -> f64 {
    let value = metrics.lines().find_map(|line| line.strip_prefix(&format!("tidemill_{series} ")));
    value.unwrap_or_else(|| panic!("no {series} in\n{metrics}")).parse().unwrap()
}

#[track_caller]
fn assert_explains(runtime: &Runtime, id: &str, words: &[&str], command: &str) {
    let text = runtime.explain(id).unwrap().to_string();
    assert!(
        words.iter().all(|word| text.contains(word)) && text.ends_with(&format!("\n  tidemill {command}")),
        "{text}"
    );
}

#[test]
fn a_failing_sink_is_named_with_its_span_its_node_and_since_when() {
    Simulation::run(1, async |simulation| {
        let (mut tables, sink) = (Tables::new(simulation.memory_source(), 1), Recorder::default());
        let (builder, feed) = sink.register(tables.builder().nodes(1), "a");
        let runtime = simulation.start(builder).await.unwrap();
        let api = Mounted::on(&runtime);
        runtime.create(feed).await.unwrap();
        sleep(60 * SECOND).await;
        let idle = api.get("changefeeds/a").await;
        assert!(idle["checkpoint_lag_ms"].as_u64().unwrap() < 1000 && idle["blocked_by"].is_null(), "{idle}");
        assert_explains(&runtime, "a", &["keeps up"], "changefeed query -c a");

        sink.set(Mood::Failing(Error::new(ErrorKind::Unavailable, "the target is down", "start it")));
        for _ in 0..20 {
            tables.write([0], 100);
            sleep(SECOND).await;
        }
        let (status, mut blocker) = (runtime.status("a").unwrap(), api.get("changefeeds/a").await["blocked_by"].take());
        blocker["since"].take();
        assert_eq!(
            blocker,
            json!({"stage": "sink", "node_id": "n1", "span_id": "s1", "tables": ["app.t0"], "since": null})
        );
        let onset = status.blocked_since.unwrap().duration_since(status.checkpoint_time.unwrap()).unwrap_or_default();
        assert!(
            onset < SECOND && status.checkpoint_lag >= 20 * SECOND && status.resolved_lag < 2 * SECOND,
            "{status:?}"
        );
        assert_explains(
            &runtime,
            "a",
            &["stage sink in span s1 (app.t0) on node n1", "the target is down"],
            "changefeed faults -c a",
        );
        assert!(column(&api.get("faults").await, "response").as_array().unwrap().contains(&json!("retry")));
        assert!(runtime.history("a").last().unwrap().lag >= 19 * SECOND);

        let metrics = api.metrics().await;
        assert!(metric(&metrics, r#"changefeed_checkpoint_lag_seconds{changefeed="a"}"#) >= 20.0);
        assert!(metric(&metrics, r#"recoveries_total{changefeed="a",rung="retry"}"#) >= 1.0);
        assert!(metric(&metrics, r#"source_retained_bytes{changefeed="a"}"#) > 2000.0);
        assert_eq!(metric(&metrics, r#"changefeed_blocked{changefeed="a",stage="sink"}"#), 1.0);
        assert!(!metrics.contains("the target is down"));
        for name in include_str!("../../../docs/alerts.yml").split(|c: char| !c.is_alphanumeric() && c != '_') {
            assert!(!name.starts_with("tidemill_") || metrics.contains(&format!("# TYPE {name} ")), "{name}");
        }
        for line in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE tidemill_")) {
            assert!(
                include_str!("../../../docs/operating.md").contains(&format!("`{}`", line.split(' ').next().unwrap())),
                "{line}"
            );
        }

        sink.set(Mood::Working);
        sleep(30 * SECOND).await;
        assert_eq!(api.get("changefeeds/a").await["blocked_by"], Value::Null);
        runtime.pause("a").await.unwrap();
        assert_explains(&runtime, "a", &["is paused"], "changefeed resume -c a");

        api.get("health").await;
        runtime.shutdown().await.unwrap();
        sleep(11 * SECOND).await;
        api.send("GET health", &[], "").await.assert_refused(500, "Unavailable", "has not run");
    });
}

#[test]
fn a_throttled_catch_up_is_named_and_the_advice_ends_it() {
    Simulation::run(2, async |simulation| {
        let (mut tables, sink) = (Tables::new(simulation.memory_source(), 1), Recorder::default());
        let (builder, feed) =
            sink.register(tables.builder().memory_budget(64 << 10).pause_retention(Duration::ZERO), "a");
        let runtime = simulation.start(builder).await.unwrap();
        runtime.create(Changefeed::new("live", "memory://").sink("blackhole://")).await.unwrap();
        runtime.create(feed.catch_up_rate(20_000)).await.unwrap();
        runtime.pause("a").await.unwrap();
        for _ in 0..200 {
            tables.write([0; 10], 1000);
            sleep(SECOND).await;
        }
        runtime.resume("a").await.unwrap();
        sleep(10 * SECOND).await;
        let blocker = runtime.status("a").unwrap().blocked_by.unwrap();
        assert_eq!((blocker.stage, blocker.span.is_some()), (Stage::CatchUp, true));
        assert_explains(&runtime, "a", &["stage catch-up in span s1"], "changefeed update -c a --catch-up-rate 0");
        let labels = format!(r#"{{changefeed="a",node="{}"}}"#, blocker.node.unwrap());
        assert!(metric(&runtime.metrics(), &format!("catch_up_behind_seconds{labels}")) > 100.0);
        assert!(metric(&runtime.metrics(), &format!("catch_up_left_bytes{labels}")) > 100.0);

        runtime.update("a", |it| it.catch_up_rate(None)).await.unwrap();
        sleep(10 * SECOND).await;
        assert_eq!(tables.assert_delivered(&sink.rows()), 0);
    });
}

#[test]
fn a_copy_holds_it_since_it_began() {
    Simulation::run(5, async |simulation| {
        let mut tables = Tables::new(simulation.memory_source(), 1);
        tables.write([0; 2000], 1000);
        let runtime = simulation.start(tables.builder()).await.unwrap();
        runtime.create(Changefeed::new("a", "memory://").sink("blackhole://").catch_up_rate(20_000)).await.unwrap();
        let since = runtime.status("a").unwrap().blocked_since;
        for _ in 0..20 {
            tables.write([0], 1);
            sleep(SECOND).await;
        }
        let status = runtime.status("a").unwrap();
        assert_eq!(
            (status.blocked_by.map(|it| (it.stage, it.node.is_some())), status.blocked_since),
            (Some((Stage::Copy, true)), since)
        );
    });
}

#[test]
fn a_stuck_move_is_shown_with_its_step_and_can_be_cancelled() {
    Simulation::run(3, async |simulation| {
        let (mut tables, sink) = (Tables::new(simulation.memory_source(), 1), Recorder::default());
        let (builder, feed) = sink.register(tables.builder(), "a");
        let runtime = simulation.start(builder).await.unwrap();
        let api = Mounted::on(&runtime);
        runtime.create(feed).await.unwrap();
        sleep(SECOND).await;
        let other = NodeId(3 - runtime.spans("a")[0].node.0);
        sink.set(Mood::Stuck);
        tables.write([0], 1);
        let order = json!({"span_id": "s1", "target_node_id": other.to_string()});
        let id =
            api.call("POST changefeeds/a/move_table", order).await.ok()["items"][0]["id"].as_str().unwrap().to_owned();
        sleep(SECOND).await;
        assert_eq!(column(&api.get("moves?changefeed=a").await, "step"), json!(["hand-over"]));
        assert!(runtime.explain("a").unwrap().to_string().contains("is in step hand-over, which has"));
        assert_eq!(metric(&api.metrics().await, r#"moves_in_flight{step="hand-over"}"#), 1.0);
        assert_eq!(api.call(&format!("POST moves/{id}/cancel"), json!({})).await.ok()["outcome"], "cancelled");
        assert_eq!(metric(&api.metrics().await, r#"moves_total{outcome="cancelled",step="hand-over"}"#), 1.0);
    });
}

/// Refuses the rows 1 and 3 of `t0`, and tells of the others that it has acknowledged.
struct Picky(crossbeam_channel::Sender<(String, i64)>);

#[async_trait]
impl Sink for Picky {
    async fn write(&self, batch: Batch) -> Result<()> {
        let row = |change: tidemill::Change<'_>| (change.table().name.table.clone(), change.key_as().unwrap());
        if let Some(change) = batch.changes().find(|change| matches!(row(*change), (table, 1 | 3) if table == "t0")) {
            return Err(Error::new(ErrorKind::Data, "it will not do", "mend the target").at(change));
        }
        batch.changes().filter(|change| change.op() == Op::Insert).for_each(|change| self.0.send(row(change)).unwrap());
        batch.ack();
        Ok(())
    }

    fn ordering(&self) -> tidemill::Ordering {
        tidemill::Ordering::Transaction
    }
}

#[test]
fn a_skip_passes_the_named_change_and_no_other() {
    Simulation::run(4, async |simulation| {
        let (mut tables, (sender, rows)) = (Tables::new(simulation.memory_source(), 2), crossbeam_channel::unbounded());
        let builder = tables.builder().sink("picky", move |_: &SinkContext| Ok(Picky(sender.clone())));
        let runtime = simulation.start(builder).await.unwrap();
        runtime.create(Changefeed::new("-a", "memory://").sink("picky://").snapshot(Snapshot::Never)).await.unwrap();
        tables.write([0, 1, 0, 1, 0, 0, 0], 1);
        for _ in 0..2 {
            let version =
                timeout(60 * SECOND, runtime.ended("-a")).await.unwrap().unwrap_err().change().unwrap().version;
            let skip = format!("tidemill changefeed skip '-c=-a' --change {version}");
            assert_explains(&runtime, "-a", &["it will not do", "mend the target", &skip], "changefeed resume '-c=-a'");
            let neighbour = tidemill::Version { ordinal: version.ordinal + 1, ..version };
            assert!(runtime.skip("-a", neighbour).await.unwrap_err().cause().contains(&version.to_string()));
            runtime.skip("-a", version.to_string().parse().unwrap()).await.unwrap();
        }
        timeout(60 * SECOND, runtime.caught_up("-a")).await.unwrap().unwrap();
        let rows = Vec::from_iter(rows.try_iter().map(|(table, id)| format!("{table}:{id}")));
        assert_eq!(rows, ["t0:0", "t1:0", "t1:1", "t0:2", "t0:4"]);
        let skipped = runtime.describe("-a").unwrap().skipped;
        assert_eq!(
            Vec::from_iter(skipped.iter().map(|it| (it.change.version.ordinal, &*it.cause))),
            [(2, "it will not do"), (5, "it will not do")]
        );
    });
}
