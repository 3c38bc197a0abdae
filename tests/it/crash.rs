//! pgbench under fire: the process is killed at random moments, and folding its output still gives the source's tables.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use tidemill::{Changefeed, Runtime};
use tokio::process::Command;

use crate::support::kafka::Topic;
use crate::support::postgres::Database;
use crate::support::process::{Process, pgbench, tidemill};

const KILLS: usize = 20;
const TABLES: [&str; 4] = ["pgbench_accounts", "pgbench_branches", "pgbench_history", "pgbench_tellers"];

/// Runs the command under pgbench's load, kills it again and again, and lets it catch up. Returns all its output.
/// `command` is told whether to end once it has caught up.
async fn under_fire(database: &Database, seed: u64, command: impl Fn(bool) -> Command) -> String {
    let (uri, mut random) = (database.uri(), fastrand::Rng::with_seed(seed));
    Process::run(pgbench(&["--initialize", "--init-steps=tp", &uri])).await.succeeded();
    // The history has no key. With one, a repeated insert folds away.
    database.execute("ALTER TABLE pgbench_history ADD id bigserial PRIMARY KEY").await;
    let mut output = Process::run(command(true)).await.succeeded().stdout;

    // One large transaction, which begins with a TRUNCATE; then many small ones, with deletes and key changes mixed in.
    Process::run(pgbench(&["--initialize", "--init-steps=G", &uri])).await.succeeded();
    let load = Process::start(pgbench(&["--no-vacuum", "--client=2", "--rate=300", "--time=600", &uri]));
    for kill in 0..KILLS {
        let process = Process::start(command(false));
        let churn = format!(
            "DELETE FROM pgbench_history WHERE id % 50 = {kill}; UPDATE pgbench_history SET id = -id WHERE id % 50 = {kill} + 25"
        );
        database.execute(&churn).await;
        // The moment is the point here, so this is a pause and not a wait for anything.
        tokio::time::sleep(Duration::from_millis(random.u64(..2_500))).await;
        let killed = process.signal(libc::SIGKILL).await;
        assert_eq!(killed.status.code(), None, "it ended by itself: {}", killed.stderr);
        output += &killed.stdout;
    }
    load.signal(libc::SIGTERM).await;
    database.as_superuser("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE application_name = 'pgbench' AND datname = current_database()").await;
    output + &Process::run(command(true)).await.succeeded().stdout
}

/// Applies `json` changes in the order given, and compares the result with the source.
async fn assert_folds_to(database: &Database, partitions: Vec<Vec<Value>>) {
    let mut folded = BTreeMap::<String, Vec<String>>::new();
    let (mut changes, mut versions) = (0, std::collections::BTreeSet::new());
    for partition in partitions {
        let mut tables = BTreeMap::<String, BTreeMap<String, String>>::new();
        for change in partition {
            let (rows, key) =
                (tables.entry(change["table"].as_str().unwrap().to_owned()).or_default(), change["key"].to_string());
            match change["op"].as_str().unwrap() {
                "insert" | "update" => drop(rows.insert(key, change["after"].to_string())),
                "delete" => drop(rows.remove(&key)),
                "truncate" | "reset" => rows.clear(),
                "read_done" => {}
                op => panic!("unexpected {op}"),
            }
            changes += 1;
            versions.insert(change["version"].to_string());
        }
        tables.into_iter().for_each(|(table, rows)| folded.entry(table).or_default().extend(rows.into_values()));
    }
    for table in TABLES {
        let rows = database.column(&format!("SELECT to_jsonb(t) FROM {table} t")).await;
        let mut expected: Vec<_> = rows.iter().map(|row| row.parse::<Value>().unwrap().to_string()).collect();
        let mut found = folded.remove(table).unwrap_or_default();
        expected.sort();
        found.sort();
        assert!(!expected.is_empty());
        assert_eq!(found.iter().zip(&expected).find(|(found, expected)| found != expected), None, "{table}");
        assert_eq!(found.len(), expected.len(), "{table}");
        println!("{table}: {} rows equal", expected.len());
    }
    println!("{KILLS} kills; {changes} changes, of which {} distinct", versions.len());
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn kafka_ends_equal_to_the_source() {
    let (database, folder, topic) = (Database::create().await, tempfile::tempdir().unwrap(), Topic::fresh());
    let (source, sink) = (database.uri(), topic.uri());
    let run = |to_end: bool| {
        let args = ["run", "--source-uri", &source, "--sink-uri", &sink, "--until-caught-up"];
        tidemill(folder.path(), &args[..5 + usize::from(to_end)])
    };
    under_fire(&database, 1, run).await;
    let partitions = topic.read().await;
    for messages in &partitions {
        let versions = std::collections::BTreeSet::from_iter(
            messages.iter().map(|it| ["table", "version"].map(|field| it.value[field].as_str())),
        );
        assert_eq!(versions.len(), messages.len(), "a change arrived twice");
    }
    let partitions = partitions.into_iter().map(|messages| messages.into_iter().map(|message| message.value).collect());
    assert_folds_to(&database, partitions.collect()).await;
}

/// Set in a child of this test, which then plays the host: the source, the folder, and whether to end.
const HOST: &str = "TIDEMILL_TEST_HOST";

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_hosts_stream_ends_equal_to_the_source() {
    if let Ok(part) = std::env::var(HOST) {
        let (source, folder, to_end) = serde_json::from_str(&part).unwrap();
        return host(source, folder, to_end).await.unwrap();
    }
    let (database, folder) = (Database::create().await, tempfile::tempdir().unwrap());
    let run = |to_end| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([
            "--exact",
            "crash::a_hosts_stream_ends_equal_to_the_source",
            "--ignored",
            "--nocapture",
            "--quiet",
        ]);
        command.env(HOST, json!([database.uri(), folder.path(), to_end]).to_string());
        command
    };
    let output = under_fire(&database, 2, run).await;
    let changes = output.lines().filter(|line| line.starts_with('{')).map(|line| line.parse().unwrap());
    assert_folds_to(&database, vec![changes.collect()]).await;
}

async fn host(source: String, folder: String, to_end: bool) -> tidemill::Result<()> {
    let runtime = Runtime::builder().data_dir(folder).start().await?;
    let mut batches = runtime.subscribe(Changefeed::new("host", source)).await?;
    let consume = async {
        while let Some(batch) = batches.next().await? {
            for change in batch.changes() {
                let (key, after): (Option<Value>, Option<Value>) = (change.key_as()?, change.after_as()?);
                let (op, table, version) =
                    (change.op().as_str(), &change.table().name.table, change.version().to_string());
                println!("{}", json!({ "op": op, "table": table, "key": key, "after": after, "version": version }));
            }
            batch.ack();
        }
        Ok(())
    };
    tokio::select! {
        consumed = consume => consumed?,
        caught_up = runtime.caught_up("host"), if to_end => drop(caught_up?),
    }
    runtime.shutdown().await
}
