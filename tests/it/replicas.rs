//! Replicas that keep their metadata in PostgreSQL: one is active, and the others stand by.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::json;
use tidemill::{Batch, Batches, Builder, Changefeed, ErrorKind, Op, Runtime, Snapshot};
use tokio::process::Command;
use tokio::time::timeout;

use crate::support::postgres::Database;
use crate::support::process::{Process, pgbench, tidemill};
use crate::support::{PATIENCE, eventually, http};

const TABLE: &str = "CREATE TABLE t (id bigserial PRIMARY KEY)";
/// Set in a child of a test, which then plays the host: the database and the folder.
const HOST: &str = "TIDEMILL_TEST_REPLICA";

fn load(database: &Database, folder: &Path) -> Process {
    let script = folder.join("insert.sql");
    std::fs::write(&script, "INSERT INTO t DEFAULT VALUES").unwrap();
    Process::start(pgbench(&[
        "--no-vacuum",
        "--rate=300",
        "--time=600",
        "--file",
        script.to_str().unwrap(),
        &database.uri(),
    ]))
}

async fn end_load(load: Process, database: &Database) {
    load.signal(libc::SIGTERM).await;
    database.as_superuser("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE application_name = 'pgbench' AND datname = current_database()").await;
}

async fn host(uri: String, folder: String) -> tidemill::Result<()> {
    let runtime = Runtime::builder().metadata_uri(&uri).data_dir(folder).start().await?;
    let mut batches = runtime.subscribe(Changefeed::new("host", uri)).await?;
    println!("subscribed");
    while let Some(batch) = batches.next().await? {
        for change in batch.changes().filter(|change| matches!(change.op(), Op::Read | Op::Insert | Op::Update)) {
            println!("row {} {}", change.table(), change.key_as::<serde_json::Value>()?["id"]);
        }
        batch.ack();
    }
    Ok(())
}

fn rows(output: &str) -> impl Iterator<Item = String> {
    output.lines().filter_map(|line| line.strip_prefix("row ")).map(str::to_owned)
}

/// The metadata is in the source's own database, all of whose tables are asked for.
#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn three_hosts_are_killed_in_turn_with_their_disks() {
    if let Ok(part) = std::env::var(HOST) {
        let (uri, folder) = serde_json::from_str(&part).unwrap();
        return host(uri, folder).await.unwrap();
    }
    let (database, folder) = (Database::create().await, tempfile::tempdir().unwrap());
    database.execute(TABLE).await;
    let start = || {
        let (mut command, disk) = (Command::new(std::env::current_exe().unwrap()), tempfile::tempdir().unwrap());
        command.args([
            "--exact",
            "replicas::three_hosts_are_killed_in_turn_with_their_disks",
            "--ignored",
            "--nocapture",
            "--quiet",
        ]);
        command.env(HOST, json!([database.uri(), disk.path()]).to_string());
        (Process::start(command), disk)
    };
    let (mut hosts, load, mut seen) =
        (vec![start(), start(), start()], load(&database, folder.path()), BTreeSet::new());
    for (host, _) in &mut hosts {
        host.line("subscribed").await;
    }
    let mut killed: Option<Instant> = None;
    while !hosts.is_empty() {
        let delivering = || Vec::from_iter((0..hosts.len()).filter(|at| rows(&hosts[*at].0.stdout()).next().is_some()));
        let active = eventually("a host delivers", async || delivering().pop()).await;
        killed.inspect(|killed| println!("takeover after {:.1?}", killed.elapsed()));
        eventually("it has delivered a good deal", async || rows(&hosts[active].0.stdout()).nth(500)).await;
        assert_eq!((delivering(), database.slots().await.len()), (vec![active], 1));
        let (host, _disk) = hosts.remove(active);
        killed = Some(Instant::now());
        seen.extend(rows(&host.signal(libc::SIGKILL).await.stdout));
    }
    end_load(load, &database).await;
    let ((last, _disk), expected) =
        (start(), BTreeSet::from_iter(database.column("SELECT 'public.t ' || id FROM t").await));
    eventually("every row has arrived", async || {
        seen.extend(rows(&last.stdout()));
        seen.is_superset(&expected).then_some(())
    })
    .await;
    assert_eq!((seen.len(), database.slots().await.len()), (expected.len(), 1));
    println!("{} rows, none lost", seen.len());
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_frozen_process_is_replaced_and_stands_by_when_it_wakes() {
    let (source, target, folder) = (Database::create().await, Database::create().await, tempfile::tempdir().unwrap());
    source.execute(TABLE).await;
    let (from, to) = (source.uri(), target.uri());
    let start = async || {
        let args = ["run", "--source-uri", &from, "--sink-uri", &to, "--metadata-uri", &to, "--addr", "127.0.0.1:0"];
        let mut process = Process::start(tidemill(folder.path(), &args));
        let url = process.line("dashboard, API").await.rsplit(' ').next().unwrap().to_owned();
        (process, url)
    };
    let is_active = async |url: &str| http::get(&format!("{url}api/v2/status")).await.ok()["is_owner"] == true;
    let arrives = async || {
        let arrival = format!(
            "SELECT id FROM t WHERE id = {}",
            source.column("INSERT INTO t DEFAULT VALUES RETURNING id").await.concat()
        );
        eventually("a new row arrives", async || target.column(&arrival).await.pop()).await
    };
    let (first, first_url) = start().await;
    let (first, load) = (first.ready().await, load(&source, folder.path()));
    let (second, second_url) = start().await;
    http::get(&format!("{second_url}api/v2/changefeeds")).await.assert_refused(503, "NotOwner", "is active");
    assert!(http::get(&format!("{second_url}metrics")).await.text.contains("tidemill_active 0"));
    arrives().await;

    let extra = json!({"changefeed_id": "extra", "source_uri": from, "sink_uri": "blackhole://"}).to_string();
    http::send(http::request("POST", &format!("{first_url}api/v2/changefeeds"), &[], &extra)).await.ok();

    first.send(libc::SIGSTOP);
    let frozen = Instant::now();
    let second = second.ready().await;
    arrives().await;
    println!("takeover after {:.1?}", frozen.elapsed());
    // The server itself would end the frozen process's walsender only after a minute.
    assert!(frozen.elapsed() < Duration::from_secs(45));
    assert_ne!(http::get(&format!("{second_url}api/v2/changefeeds/extra")).await.ok()["state"], "stopped");
    first.send(libc::SIGCONT);
    eventually("it stands by", async || (!is_active(&first_url).await).then_some(())).await;
    arrives().await;

    let stopped = Instant::now();
    second.signal(libc::SIGTERM).await.succeeded();
    arrives().await;
    println!("hand-over after {:.1?}", stopped.elapsed());
    end_load(load, &source).await;
    arrives().await;
    let all = "SELECT id FROM t ORDER BY id";
    assert_eq!((target.column(all).await, source.slots().await.len()), (source.column(all).await, 1));
    assert!(!first.signal(libc::SIGTERM).await.succeeded().stderr.contains("hunter2"));
}

fn replica(database: &Database) -> Builder {
    Runtime::builder().metadata_uri(database.uri())
}

/// The next batch that has a row, unacknowledged, with the ids in it.
async fn next(batches: &mut Batches) -> (Batch, Vec<i64>) {
    loop {
        let batch = timeout(PATIENCE, batches.next()).await.unwrap().unwrap().unwrap();
        match Vec::from_iter(batch.changes().map(|change| change.key_as().unwrap())) {
            ids if ids.is_empty() => batch.ack(),
            ids => return (batch, ids),
        }
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_subscription_outlasts_the_loss_of_the_lease_and_nothing_is_written_without_it() {
    let (source, metadata) = (Database::create().await, Database::create().await);
    source.execute(TABLE).await;
    let runtime = replica(&metadata).start().await.unwrap();
    let mut batches = runtime.subscribe(Changefeed::new("a", source.uri()).snapshot(Snapshot::Never)).await.unwrap();
    source.execute("INSERT INTO t VALUES (1)").await;
    let (held, _) = next(&mut batches).await;

    // As a rival does it, which then falls silent.
    metadata.execute("UPDATE tidemill.clusters SET term = term + 1, holder = 'a rival'").await;
    let records = "SELECT md5(string_agg(document, '' ORDER BY key)) FROM tidemill.records";
    let before = metadata.column(records).await;
    let refusal = runtime.pause("a").await;
    assert!(
        matches!(refusal.as_ref().map_err(|it| it.kind()), Err(ErrorKind::Standby | ErrorKind::Interrupted)),
        "{refusal:?}"
    );
    eventually("it names the rival", async || {
        runtime.check_active().err().filter(|it| it.cause().contains("a rival is active"))
    })
    .await;
    assert!(!held.is_current() && runtime.status("a").is_none());
    assert_eq!(metadata.column(records).await, before);
    held.ack();

    let (again, ids) = next(&mut batches).await;
    assert_eq!((ids, again.is_current()), (vec![1], true));
    runtime.remove("a").await.unwrap();
    runtime.shutdown().await.unwrap();
    assert_eq!(source.slots().await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn what_a_standby_was_asked_for_is_done_or_refused_at_the_takeover() {
    let database = Database::create().await;
    database.execute(&format!("{TABLE}; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC, pg_monitor")).await;
    let (first, second) = (replica(&database).start().await.unwrap(), replica(&database).start().await.unwrap());
    let (idle, apart) = (replica(&database), replica(&database).cluster_name("other").start().await.unwrap());
    assert!(
        first.check_active().is_ok()
            && apart.check_active().is_ok()
            && first.id() == second.id()
            && first.id() != apart.id()
    );
    assert_eq!(
        database.column("SELECT has_table_privilege('pg_monitor', 'tidemill.records', 'SELECT')::text").await,
        ["false"]
    );

    let feed = |id| Changefeed::new(id, database.uri());
    let idle = idle.start().await.unwrap();
    let mut waiting = idle.subscribe(feed("a")).await.unwrap();
    idle.shutdown().await.unwrap();
    assert!(waiting.next().await.unwrap().is_none() && idle.activated().await.is_err());

    second.create(feed("b").sink("blackhole://")).await.unwrap();
    let mut wrong = second.subscribe(feed("c").tables(["public.typo"])).await.unwrap();
    assert_eq!(second.resume("b").await.unwrap_err().kind(), ErrorKind::Standby);
    first.shutdown().await.unwrap();
    assert!(timeout(PATIENCE, wrong.next()).await.unwrap().unwrap_err().cause().contains("matches no table"));
    eventually("the changefeed is created", async || second.status("b")).await;
    second.remove("b").await.unwrap();
    second.shutdown().await.unwrap();
    apart.shutdown().await.unwrap();

    database.execute("UPDATE tidemill.clusters SET format = 2").await;
    assert!(replica(&database).start().await.unwrap_err().cause().contains("has the format 2"));
}

#[tokio::test]
async fn metadata_that_cannot_be_kept_is_refused_at_the_start() {
    let (folder, nowhere) = (tempfile::tempdir().unwrap(), "postgres://app:hunter2@127.0.0.1:1/none");
    let tables = crate::support::memory::Tables::new(tidemill::MemorySource::new(), 1);
    let alone = tables.builder().data_dir(folder.path()).start().await.unwrap();
    alone.create(Changefeed::new("a", "memory://").sink("blackhole://")).await.unwrap();
    alone.shutdown().await.unwrap();
    let builder = || Runtime::builder().metadata_uri(nowhere);
    let cases = [
        (builder(), "cannot connect"),
        (builder().ephemeral(), "ephemeral"),
        (builder().cluster_name("a b"), "not a cluster name"),
        (builder().metadata_uri("redis://127.0.0.1:1"), "cannot be kept in redis://"),
        (builder().data_dir(folder.path()), "has changefeeds of its own"),
    ];
    for (builder, words) in cases {
        let error = builder.start().await.unwrap_err().to_string();
        assert!(error.contains(words) && !error.contains("hunter2"), "{error}");
    }
}
