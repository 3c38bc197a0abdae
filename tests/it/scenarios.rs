//! Scenarios under the testkit's checks: those in `tests/scenarios`, a fault at every step of a move, and random ones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidemill::testkit::{Cause, Check, Rig, Scenario};
use tidemill::{Batch, Result, Sink, SinkContext, async_trait};

/// Runs them on all cores, and fails with every complaint.
fn each<T: Send>(cases: impl Iterator<Item = T> + Send, run: impl Fn(T) -> Result<(), String> + Sync) {
    let (cases, failures) = (Mutex::new(cases), Mutex::new(Vec::new()));
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while let Some(case) = { cases.lock().next() } {
                    let failure = run(case).err();
                    failures.lock().extend(failure);
                }
            });
        }
    });
    let failures = failures.into_inner();
    assert!(failures.is_empty(), "{} failed:\n{}", failures.len(), failures.join("\n"));
}

/// `TIDEMILL_REWRITE=1` replaces the expected output with the real one, in the scenarios that pass the checks.
#[test]
fn every_scenario_prints_what_it_expects() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scenarios")).unwrap();
    let paths: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
    assert!(paths.len() >= 5, "{paths:?}");
    each(paths.into_iter(), |path| {
        let scenario = Scenario::parse(&std::fs::read_to_string(&path).unwrap()).unwrap();
        let outcome = scenario.run().map_err(|failure| format!("{}: {failure}", path.display()))?;
        match outcome.differs_at {
            Some(_) if std::env::var_os("TIDEMILL_REWRITE").is_some() => {
                std::fs::write(&path, outcome.transcript).unwrap()
            }
            Some(line) => return Err(format!("{}:{line} differs. It gave:\n{}", path.display(), outcome.transcript)),
            None => {}
        }
        Ok(())
    });
}

#[test]
fn a_thousand_random_scenarios_pass() {
    let moves = Mutex::new(0);
    each(0..1_000, |seed| {
        let outcome = Scenario::random(seed).run().map_err(|failure| failure.to_string())?;
        *moves.lock() += outcome.moves;
        Ok(())
    });
    assert!(moves.into_inner() > 2_000);
}

#[test]
fn a_random_scenario_replays_exactly_with_or_without_a_trace() {
    each(0..12, |seed| {
        let scenario = Scenario::random(seed);
        let [mut first, second] = [(); 2].map(|()| scenario.run_with(Rig::default().trace()).unwrap());
        assert!(first.trace.len() > 100);
        assert_eq!(first.trace.iter().zip(&second.trace).find(|(a, b)| a != b), None, "seed {seed}");
        first.trace.clear();
        assert_eq!(Scenario::parse(&scenario.to_string()).unwrap().run().unwrap(), first, "seed {seed}");
        Ok(())
    });
}

/// Each fault outlasts the step's deadline, and in a second run the silence after which a node is given up.
fn survives_a_fault_at_every_step(setup: &str, action: &str) {
    let actors = [
        "drop",
        "delay by=700ms",
        "repeat by=700ms",
        "reorder by=700ms",
        "panic",
        "freeze",
        "slow",
        "kill",
        "partition",
    ];
    let nodes = ["throttle to=8KiB", "disk", "starve", "sink-fail", "sink-panic", "sink-stall", "sink-lag by=2s"];
    let mut cases = Vec::new();
    for step in ["place", "prepare", "hand-over", "activate", "release"] {
        for target in ["origin", "destination", "move", "maintainer"] {
            let is_node = ["origin", "destination"].contains(&target);
            for fault in actors.iter().chain(nodes.iter().filter(|_| is_node)) {
                let lasts = if *fault == "panic" { &[""][..] } else { &["for=1200ms", "for=7s"] };
                cases.extend(lasts.iter().map(|lasts| format!("fault {fault} {target} at={step} {lasts}")));
            }
        }
    }
    each((0..).zip(cases), |(seed, fault)| {
        let run = if fault.ends_with("7s") { "7500ms" } else { "2s" };
        let once = ["on", "on", "off"][seed % 3];
        // The burst reaches the disk, and the latency keeps the steps apart.
        let text = format!(
            "cluster seed={seed} memory=64KiB\n feed f tables=t ordering=key ack=60ms quota=16KiB move-deadline=1s \
             exactly-once={once} \
             switch-deadline=600ms\n {setup}\n settle\n load t rate=20\n fault reorder all by=10ms\n run 200ms\n \
             write t rows=40 row=1500 over=1ms\n {fault}\n {action}\n run {run}\n check sprung"
        );
        Scenario::parse(&text).unwrap().run().map(drop).map_err(|failure| format!("{fault}: {failure}"))
    });
}

#[test]
fn a_move_survives_every_fault_at_every_step() {
    survives_a_fault_at_every_step("spread f spans=1,0,0", "drain n1");
}

#[test]
fn a_split_survives_every_fault_at_every_step() {
    survives_a_fault_at_every_step("", "split f t parts=3");
}

#[test]
fn a_merge_survives_every_fault_at_every_step() {
    survives_a_fault_at_every_step("split f t parts=2", "merge f t");
}

#[test]
fn a_bad_line_is_named_with_its_cause_and_fix() {
    for (line, cause, fix) in [
        ("mvoe f t to=n2", "unknown command", "\"move\""),
        ("move f t", "to is missing", "add to="),
        ("move f t to=2", "not a node", "n2"),
        ("move f t to=n2 froce=on", "unknown option", "\"force\""),
        ("move f t to=n2 to=n3", "more than once", "keep one"),
        ("run -1s", "not a duration", "250ms"),
        ("run 1s 2s", "one word too many", "remove it"),
        ("fault freeze maintaner", "unknown actor", "\"maintainer\""),
        ("fault sink-fail n7", "no node n7", "n1 to n3"),
        ("fault freeze maintainer/g", "unknown feed", "f"),
        ("fault drop all kind=Heartbeet", "unknown message", "\"Heartbeat\""),
        ("check feed f max-pauze=1s", "unknown option", "\"max-pause\""),
        ("fault kill origin", "only a move", "at=STEP"),
        ("fault disk all", "needs a node", "n2"),
        ("write t rows=1000000 row=1MiB", "more than 1 GiB", "fewer"),
        ("cluster nodes=2", "not the first", "top"),
    ] {
        let error = Scenario::parse(&format!("feed f tables=t\n\n{line}")).unwrap_err();
        assert!(error.cause().starts_with("line 3: ") && error.cause().contains(cause), "{error}");
        assert!(error.remedy().contains(fix), "{error}");
    }
    assert!(Scenario::parse("# nothing\n").is_err());
    let failure = Scenario::parse("feed f tables=t\nload u rate=1").unwrap().run().unwrap_err();
    assert!(failure.line == Some(2) && failure.to_string().contains("no table \"u\""), "{failure}");
}

#[test]
fn output_is_compared_whatever_the_line_ends_and_blanks() {
    let text = "cluster nodes=1\nfeed f tables=t # a remark\nshow spans\n----\nf n1=1\n\nrun 1s\n";
    let differs_at = |text: &str| Scenario::parse(text).unwrap().run().unwrap().differs_at;
    assert_eq!(differs_at(text), None);
    assert_eq!(differs_at(&format!("\u{feff}{}", text.replace('\n', "\r\n").replace(' ', "\t"))), None);
    assert_eq!(differs_at(&text.replace("n1=1", "n1=2")), Some(4));
}

/// A host's sink, which acknowledges late and drops every `drops`th batch.
#[derive(Clone, Default)]
struct Late {
    drops: usize,
    batches: Arc<Mutex<usize>>,
    rows: Arc<Mutex<BTreeMap<tidemill::Version, String>>>,
}

#[async_trait]
impl Sink for Late {
    async fn write(&self, batch: Batch) -> Result<()> {
        *self.batches.lock() += 1;
        if !self.batches.lock().is_multiple_of(self.drops) {
            let rows = self.rows.clone();
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis(30)).await;
                if batch.is_current() {
                    rows.lock().extend(batch.changes().map(|change| (change.version(), format!("{change:?}"))));
                    batch.ack();
                }
            });
        }
        Ok(())
    }
}

#[test]
fn a_hosts_sink_runs_under_the_same_faults_and_checks() {
    let run = |scenario: Scenario, drops| {
        let sink = Late { drops, ..Late::default() };
        let (rows, factory) = (sink.rows.clone(), move |_: &SinkContext| Ok(sink.clone()));
        scenario.run_with(Rig::default().sink("late://", factory)).map(|outcome| (outcome, rows.lock().len()))
    };
    let text =
        "feed f tables=t ordering=key\nload t rate=50\nrun 1s\nsplit f t parts=2\nrun 1s\nfault panic n1\nrun 1s";
    let (outcome, rows) = run(Scenario::parse(text).unwrap(), 7).unwrap();
    assert!(outcome.repeats > 0 && rows == outcome.changes, "{rows} rows of {outcome:?}");
    (0..10).for_each(|seed| drop(run(Scenario::random(seed), 7).unwrap()));

    let failure = run(Scenario::parse("feed f tables=t").unwrap().seed(5), 1).unwrap_err();
    assert!(matches!(&failure.cause, Cause::Violation(violation) if violation.check == Check::Convergence));
    assert!(failure.to_string().starts_with("seed 5, after healing"), "{failure}");
}
