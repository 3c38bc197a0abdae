//! The binary, as a user runs it.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::eventually;
use crate::support::postgres::{Database, PrivateServer};
use crate::support::process::{Ended, Process, tidemill};

/// A database with a table `t`, and an empty folder to run in.
struct Bench {
    database: Database,
    folder: TempDir,
}

impl Bench {
    async fn on(database: Database) -> Self {
        database.execute("CREATE TABLE t (id int PRIMARY KEY, body text)").await;
        Self { database, folder: tempfile::tempdir().unwrap() }
    }

    async fn new() -> Self {
        Self::on(Database::create().await).await
    }

    fn command(&self, command: &[&str], uri: &str, args: &[&str]) -> tokio::process::Command {
        tidemill(self.folder.path(), &[command, &["--source-uri", uri], args].concat())
    }

    fn run(&self, args: &[&str]) -> tokio::process::Command {
        self.command(&["run"], &self.database.uri(), args)
    }

    /// A durable run to standard output, until it has caught up.
    async fn catch_up(&self, args: &[&str]) -> Ended {
        Process::run(self.run(&[&["--data-dir", "data", "--until-caught-up"], args].concat())).await
    }

    async fn source(&self, command: &str, args: &[&str]) -> Ended {
        Process::run(self.command(&["source", command], &self.database.uri(), args)).await
    }

    async fn left_on_source(&self) -> Vec<String> {
        [self.database.slots().await, self.database.publications().await].concat()
    }

    fn files(&self) -> usize {
        std::fs::read_dir(self.folder.path()).unwrap().count()
    }

    /// Waits until the slot needs none of the WAL written so far.
    async fn wait_until_no_wal_is_pinned(&self) {
        let written = self.database.column("SELECT pg_current_wal_lsn()").await.remove(0);
        let released =
            format!("SELECT restart_lsn >= '{written}' FROM pg_replication_slots WHERE database = current_database()");
        eventually("the slot has let go", async || {
            // A slot's restart position moves at the records that a checkpoint writes.
            self.database.as_superuser("CHECKPOINT").await;
            (self.database.column(&released).await == ["t"]).then_some(())
        })
        .await;
    }
}

fn ids(ended: &Ended) -> Vec<i64> {
    ended.changes().iter().map(|change| change["key"]["id"].as_i64().unwrap()).collect()
}

/// One message, with the cause and the fix, and no password.
#[track_caller]
fn assert_refused(ended: &Ended, words: &[&str]) {
    let lines: Vec<_> = ended.stderr.lines().collect();
    assert!(
        matches!(lines[..], [cause, fix, ref further @ ..] if cause.starts_with("error: ") && fix.starts_with("  fix: ")
            && further.iter().all(|line| line.starts_with("Also: "))),
        "{ended:?}"
    );
    assert!(
        words.iter().all(|word| ended.stderr.contains(word)) && !ended.stderr.contains("hunter2"),
        "{words:?}: {ended:?}"
    );
    assert_eq!((ended.status.code(), ended.stdout.as_str()), (Some(1), ""));
}

#[tokio::test]
async fn the_demo_ends_by_itself_with_a_verified_result() {
    let folder = tempfile::tempdir().unwrap();
    let demo = Process::run(tidemill(folder.path(), &["demo"])).await.succeeded();
    for words in ["C  normal", "n3  ", "KiB/s", "A move n1 > n3", "Verified in"] {
        assert!(demo.stdout.contains(words), "no {words:?} in {demo:?}");
    }
    assert!(!demo.stdout.contains('\x1b') && folder.path().read_dir().unwrap().next().is_none(), "{demo:?}");
}

#[tokio::test]
async fn simulate_prints_a_seed_as_a_file_that_replays_and_names_a_bad_line() {
    let folder = tempfile::tempdir().unwrap();
    let simulate = async |args: &[&str]| Process::run(tidemill(folder.path(), &[&["simulate"], args].concat())).await;
    let write = |text: &str| std::fs::write(folder.path().join("case.txt"), text).unwrap();
    assert!(simulate(&["--random", "0..4"]).await.succeeded().stdout.starts_with("4 seeds passed"));
    let random = simulate(&["--random", "3"]).await.succeeded();
    write(&random.stdout);
    let replay = simulate(&["case.txt"]).await.succeeded();
    assert_eq!((replay.stdout, replay.stderr), (random.stdout, random.stderr));

    write("feed f tables=t\nshow spans\n----\nf n9=1\n");
    assert!(simulate(&["case.txt", "--seed", "2"]).await.succeeded().stdout.ends_with("----\nf  n1=1\n"));
    assert!(simulate(&["case.txt"]).await.stderr.contains("error: line 3: the output differs"));
    write("\nrnu 1s");
    assert_refused(&simulate(&["case.txt"]).await, &["line 2", r#"did you mean "run"?"#]);
    assert_refused(&simulate(&["missing.txt"]).await, &["cannot read missing.txt"]);
}

#[tokio::test]
async fn a_bad_uri_is_refused_without_being_quoted() {
    let folder = tempfile::tempdir().unwrap();
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let nobody = format!("postgres://app:hunter2@{closed}/shop");
    let cases = [
        ("app:hunter2@localhost/shop", "stdout://", "does not start with a scheme"),
        ("postgres://app:hunter2/x@localhost/shop", "stdout://", "percent-encode"),
        ("postgress://app:hunter2@localhost/shop", "stdout://", r#"did you mean "postgres"?"#),
        (&format!("{nobody}?sslmod=disable"), "stdout://", r#"did you mean "sslmode"?"#),
        (&nobody, "stdout://?protocol=jsno", r#"did you mean "json"?"#),
        (&nobody, "stdout://", &closed.port().to_string()),
    ];
    for (source, sink, words) in cases {
        assert_refused(
            &Process::run(tidemill(folder.path(), &["run", "--source-uri", source, "--sink-uri", sink])).await,
            &[words],
        );
    }
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn bad_input_gets_one_message_and_leaves_nothing_on_the_source() {
    let bench = Bench::new().await;
    let (database, uri) = (&bench.database, bench.database.uri());
    let refused = async |uri: &str, args: &[&str], words: &[&str]| {
        for mode in [&[][..], &["--data-dir", "data"]] {
            assert_refused(&Process::run(bench.command(&["run"], uri, &[args, mode].concat())).await, words);
            assert_eq!(bench.left_on_source().await, [""; 0], "{words:?}");
        }
    };
    refused(&uri.replace(Database::PASSWORD, "hunter2-wrong"), &[], &["password"]).await;
    refused(&format!("{uri}x"), &[], &["does not exist"]).await;
    refused(&uri, &["--tables", "public.tt"], &["matches no table", "did you mean public.t?"]).await;
    refused(&uri, &["--tables", "t"], &["schema.table"]).await;
    refused(&uri, &["--start-position", "0/1"], &["only after"]).await;
    refused(&uri, &["--config", "missing.toml"], &["missing.toml"]).await;

    database.execute("CREATE TABLE keyless (x int)").await;
    refused(&uri, &[], &["public.keyless", "REPLICA IDENTITY"]).await;
    database.as_superuser("DROP TABLE keyless; CREATE TABLE foreign_owned (id int PRIMARY KEY)").await;
    refused(&uri, &[], &["public.foreign_owned", "OWNER TO"]).await;
    database.as_superuser("DROP TABLE foreign_owned").await;
    database.as_superuser(&format!("ALTER ROLE {} NOREPLICATION", database.name())).await;
    refused(&uri, &[], &["ALTER ROLE", "REPLICATION"]).await;
    database.as_superuser(&format!("ALTER ROLE {} REPLICATION", database.name())).await;

    let running = Process::start(bench.run(&["--data-dir", "data", "--snapshot", "never"])).ready().await;
    assert_refused(&bench.catch_up(&[]).await, &["data is in use"]);
    running.signal(libc::SIGTERM).await.succeeded();
    std::fs::write(bench.folder.path().join("data/format.json"), r#"{"format": 99}"#).unwrap();
    assert_refused(&bench.catch_up(&[]).await, &["newer format 99", "upgrade"]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_wrong_wal_level_is_refused_with_the_statement_that_fixes_it() {
    let server = PrivateServer::start(&["wal_level = replica"]).await;
    let bench = Bench::on(server.database().await).await;
    assert_refused(&bench.catch_up(&[]).await, &["wal_level is replica", "ALTER SYSTEM SET wal_level = logical"]);
    assert_eq!(bench.left_on_source().await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn an_ephemeral_run_pins_nothing_however_it_ends() {
    let bench = Bench::new().await;
    bench.database.execute("INSERT INTO t VALUES (0, 'from before')").await;

    let mut run = Process::start(bench.run(&[])).ready().await;
    bench.database.execute("INSERT INTO t VALUES (1, 'one')").await;
    run.line(r#""op":"insert""#).await;
    let changes = run.signal(libc::SIGINT).await.succeeded().changes();
    assert_eq!(changes.iter().map(|change| &change["after"]).collect::<Vec<_>>(), [&json!({"id": 1, "body": "one"})]);
    assert_eq!((bench.left_on_source().await, bench.files()), (vec![], 0));

    // A killed run cannot drop its publication, which holds no log. The next one does.
    Process::start(bench.run(&[])).ready().await.signal(libc::SIGKILL).await;
    eventually("the slot is gone", async || bench.database.slots().await.is_empty().then_some(())).await;

    // As with `| head -1`: the reader leaves, and nothing more is written.
    let (output, input) = std::io::pipe().unwrap();
    let run = Process::start_into(bench.run(&[]), input).ready().await;
    bench.database.execute("INSERT INTO t VALUES (2, 'two')").await;
    let first = tokio::task::spawn_blocking(|| BufReader::new(output).lines().next()).await.unwrap().unwrap().unwrap();
    assert!(first.contains(r#""body":"two""#), "{first}");
    run.wait().await.succeeded();
    assert_eq!((bench.left_on_source().await, bench.files()), (vec![], 0));
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn an_idle_table_beside_busy_ones_pins_no_wal() {
    let server = PrivateServer::start(&[]).await;
    let (bench, other) = (Bench::on(server.database().await).await, server.database().await);
    let run =
        Process::start(bench.run(&["--data-dir", "data", "--tables", "public.t", "--snapshot", "never"])).ready().await;
    for database in [&bench.database, &other] {
        database.execute("CREATE TABLE busy AS SELECT g, repeat('x', 500) FROM generate_series(1, 40000) g").await;
        bench.wait_until_no_wal_is_pinned().await;
    }
    assert_eq!(run.signal(libc::SIGINT).await.succeeded().stdout, "");
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_durable_run_resumes_and_its_traces_can_be_removed() {
    let bench = Bench::new().await;
    let first = bench.catch_up(&[]).await.succeeded();
    let slot = bench.database.slots().await.remove(0);
    assert!(first.stderr.contains(&slot) && first.stderr.contains("tidemill source cleanup"), "{first:?}");
    assert!(!first.stderr.contains(Database::PASSWORD));

    bench.database.execute("INSERT INTO t VALUES (1), (2)").await;
    let second = bench.catch_up(&[]).await.succeeded();
    assert_eq!((ids(&second), second.stderr.contains("2 changes delivered")), (vec![1, 2], true));

    // New credentials are accepted, from the environment too. Another sink or source is not.
    let set_password = async |password: &str| {
        bench.database.as_superuser(&format!("ALTER ROLE {} PASSWORD '{password}'", bench.database.name())).await
    };
    set_password("new/word").await;
    bench.database.execute("INSERT INTO t VALUES (3)").await;
    let bare = bench.database.uri().replace(&format!(":{}", Database::PASSWORD), "");
    let mut command = bench.command(&["run"], &bare, &["--data-dir", "data"]);
    command.env("TIDEMILL_SOURCE_PASSWORD", "new/word");
    let mut run = Process::start(command);
    run.line(r#""op":"insert""#).await;
    set_password(Database::PASSWORD).await;
    assert!(bench.source("cleanup", &[]).await.stderr.contains("still in use"));
    assert_eq!(ids(&run.signal(libc::SIGTERM).await.succeeded()), [3]);
    assert_refused(
        &bench.catch_up(&["--sink-uri", "blackhole://"]).await,
        &["delivers to stdout://, not to blackhole://"],
    );
    let elsewhere = Bench::new().await;
    let moved = Process::run(bench.command(&["run"], &elsewhere.database.uri(), &["--data-dir", "data"])).await;
    assert_refused(&moved, &[bench.database.name(), elsewhere.database.name()]);
    assert_eq!(ids(&bench.catch_up(&[]).await.succeeded()), [0; 0]);

    let listed: Value = bench.source("list", &["--json"]).await.succeeded().changes().remove(0);
    assert_eq!((&listed["total"], &listed["items"][0]["name"]), (&json!(2), &json!(slot)));
    assert!(bench.source("list", &[]).await.succeeded().stdout.contains(" of WAL"));
    assert_eq!(bench.source("cleanup", &["--owner", "0123456789ab"]).await.succeeded().stdout, "Removed nothing.\n");
    bench.source("cleanup", &["--owner", listed["items"][0]["owner"].as_str().unwrap()]).await.succeeded();
    assert_eq!(bench.left_on_source().await, [""; 0]);

    // What is committed now is in no slot, and the run says so instead of starting over.
    bench.database.execute("INSERT INTO t VALUES (4)").await;
    let gap = bench.catch_up(&[]).await;
    assert_eq!(
        (gap.status.code(), gap.stdout.as_str(), bench.left_on_source().await),
        (Some(1), "", vec![]),
        "{gap:?}"
    );
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_run_that_is_interrupted_before_it_has_caught_up_says_so() {
    let bench = Bench::new().await;
    bench.catch_up(&[]).await.succeeded();
    bench.database.execute("INSERT INTO t SELECT g, repeat('x', 100) FROM generate_series(1, 5000) g").await;
    // Nobody reads the pipe, so it cannot catch up.
    let (_output, input) = std::io::pipe().unwrap();
    let run = Process::start_into(bench.run(&["--data-dir", "data", "--until-caught-up"]), input).ready().await;
    let ended = run.signal(libc::SIGINT).await;
    assert!(ended.status.code() == Some(1) && ended.stderr.contains("before it had caught up"), "{ended:?}");
    assert_eq!(ids(&bench.catch_up(&[]).await.succeeded()), Vec::from_iter(1..=5000));
}

fn bytes_under(path: &Path) -> u64 {
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    entries
        .map(|entry| {
            entry.metadata().map_or(0, |file| if file.is_dir() { bytes_under(&entry.path()) } else { file.len() })
        })
        .sum()
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_transaction_larger_than_memory_and_disk_passes_in_flat_memory() {
    const MIB: u64 = 1 << 20;
    // Its own server, because a slot cannot be created anywhere on one while the transaction is open.
    let server = PrivateServer::start(&[]).await;
    let bench = Bench::on(server.database().await).await;
    let (mut output, input) = std::io::pipe().unwrap();
    let args = ["--data-dir", "data", "--memory-budget", "4MiB", "--disk-cap", "16MiB", "--snapshot", "never"];
    let run = Process::start_into(bench.run(&args), input).ready().await;
    let store = bench.folder.path().join("data/store");

    let mut peaks = Vec::new();
    for rows in [1..=40_000, 40_001..=240_000] {
        let (first, last, count) = (*rows.start(), *rows.end(), rows.count());
        bench
            .database
            .execute(&format!("INSERT INTO t SELECT g, repeat('x', 1000) FROM generate_series({first}, {last}) g"))
            .await;
        // The sink takes nothing until the store is full.
        eventually("the store is nearly full", async || (bytes_under(&store) > 13 * MIB).then_some(())).await;
        let store = store.clone();
        let read = move || {
            let mut lines = BufReader::new(output.by_ref()).lines();
            for id in first..=last {
                let line = lines.next().unwrap().unwrap();
                assert!(line.contains(&format!(r#""key":{{"id":{id}}}"#)), "row {id} is not next");
                assert!(id % 500 != 0 || bytes_under(&store) <= 16 * MIB);
            }
            output
        };
        output = tokio::task::spawn_blocking(read).await.unwrap();
        peaks.push(run.peak_memory());
        println!("{count} rows of 1 kB in one transaction: peak RSS {} MiB", run.peak_memory() / MIB);
    }
    assert!(peaks[1] < peaks[0] + 16 * MIB, "memory grew with the transaction: {peaks:?}");
    assert!(run.signal(libc::SIGINT).await.succeeded().stderr.contains("240000 changes delivered"));
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_run_that_fails_as_it_is_stopped_says_so() {
    let bench = Bench::new().await;
    let process = Process::start(bench.run(&["--data-dir", "data"])).ready().await;
    bench.database.execute(&format!("ALTER PUBLICATION {} DROP TABLE t", bench.database.publications().await[0])).await;
    let ended = process.signal(libc::SIGTERM).await;
    assert!(ended.status.code() == Some(1) && ended.stderr.contains("error: publication"), "{ended:?}");
    assert_refused(&bench.catch_up(&["--start-position", "0/1"]).await, &["resumes from its checkpoint"]);
    bench.source("cleanup", &[]).await.succeeded();
}

#[tokio::test]
async fn a_uri_in_the_wrong_place_does_not_show_its_password() {
    let (folder, uri) = (tempfile::tempdir().unwrap(), "postgres://app:hunter2@127.0.0.1:1/shop");
    let split = "postgres://app@127.0.0.1:1/shop?password=a&hunter2=1";
    for args in [&["run", uri][..], &["run", "--source-uri", uri, "--tables", uri], &["run", "--source-uri", split]] {
        let ended = Process::run(tidemill(folder.path(), args)).await;
        assert!(
            !ended.status.success() && ended.stderr.starts_with("error") && !ended.stderr.contains("hunter2"),
            "{ended:?}"
        );
    }
}
