//! The binary is killed again and again in mid-copy, while every table takes inserts, updates, deletes and key changes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::Value;

use super::numbers;
use crate::sql::{Db, Engine, assert_same, cases};
use crate::support::kafka::Topic;
use crate::support::process::{Process, tidemill};

const KILLS: usize = 10;
const ROWS: u32 = 6_000;
const TABLES: [&str; 5] = ["by_int", "by_uuid", "by_pair", "by_name", "by_nothing"];

/// Each table's key: its columns, their definition, and their values for the number `@`.
fn keys(engine: Engine) -> [(&'static str, &'static str, &'static str); 5] {
    let (uuid, name) = match engine {
        Engine::Postgres => (("k uuid", "md5((@)::text)::uuid"), "k citext"),
        Engine::MariaDb => {
            (("k uuid", "concat(left(md5(@), 12), '4', mid(md5(@), 14, 3), '8', right(md5(@), 15))"), "k varchar(40)")
        }
        Engine::MySql => (("k binary(16)", "unhex(md5(@))"), "k varchar(40)"),
    };
    [
        ("k", "k int", "@"),
        ("k", uuid.0, uuid.1),
        ("j, k", "j int, k varchar(20)", "(@) % 7, concat('k', @)"),
        ("k", name, "concat(CASE (@) % 4 WHEN 0 THEN 'a' WHEN 1 THEN 'B' WHEN 2 THEN 'c' ELSE 'D' END, @)"),
        ("k", "k int", "(@) % 1000"),
    ]
}

async fn create(db: &Db, engine: Engine) {
    if db.is_postgres() {
        db.execute("CREATE EXTENSION citext").await;
    }
    for (table, (names, columns, values)) in TABLES.into_iter().zip(keys(engine)) {
        let key = if table == "by_nothing" { String::new() } else { format!(", PRIMARY KEY ({names})") };
        let values = values.replace('@', "g");
        db.execute(&format!(
            "CREATE TABLE {table} ({columns}, g int, n int, pad text{key}); CREATE INDEX {table}_g ON {table} (g);
             INSERT INTO {table} SELECT {values}, g, 0, repeat('x', 700) FROM {}",
            numbers(if table == "by_nothing" { ROWS / 6 } else { ROWS })
        ))
        .await;
    }
    if db.is_postgres() {
        db.execute("ALTER TABLE by_nothing REPLICA IDENTITY FULL").await;
    }
}

/// Changes the tables until `stop` says so. A row's column `g` is the number that its key was made from.
async fn load(db: &Db, engine: Engine, stop: &std::cell::Cell<bool>) {
    let (mut session, mut random) = (db.connect().await, fastrand::Rng::with_seed(6));
    for fresh in (ROWS + 1..).take_while(|_| !stop.get()) {
        let (index, g) = (random.usize(..5), random.u32(1..fresh));
        let (table, (names, _, values)) = (TABLES[index], keys(engine)[index]);
        let new = values.replace('@', &fresh.to_string());
        let assignments = match new.split_once(", concat").filter(|_| names != "k") {
            Some((j, k)) => format!("j = {j}, k = concat{k}"),
            None => format!("k = {new}"),
        };
        let statement = match random.u8(..4) {
            0 => format!("INSERT INTO {table} VALUES ({new}, {fresh}, 0, 'new')"),
            1 => format!("UPDATE {table} SET n = n + 1 WHERE g = {g}"),
            2 => format!("DELETE FROM {table} WHERE g = {g}"),
            _ => format!("UPDATE {table} SET {assignments}, g = {fresh} WHERE g = {g}"),
        };
        session.rows(&statement).await;
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Gives all that the runs printed.
async fn under_fire(source: &Db, engine: Engine, sink: &str) -> String {
    let (folder, stop) = (tempfile::tempdir().unwrap(), std::cell::Cell::new(false));
    let run = |more: &[&str]| {
        let args = ["run", "-c", "feed", "--source-uri", &source.uri(), "--sink-uri", sink];
        Process::start(tidemill(folder.path(), &[&args[..], more].concat()))
    };
    let fire = async {
        let (mut output, mut random) = (String::new(), fastrand::Rng::with_seed(engine as u64));
        for _ in 0..KILLS {
            let process = run(&["--catch-up-rate", "1MB"]).ready().await;
            // The moment is the point here, so this is a pause and not a wait for anything.
            tokio::time::sleep(Duration::from_millis(random.u64(200..1_600))).await;
            let killed = process.signal(libc::SIGKILL).await;
            assert!(killed.status.code().is_none() && !killed.stderr.contains("consistent"), "{}", killed.stderr);
            output += &killed.stdout;
        }
        output += &run(&["--until-caught-up"]).wait().await.succeeded().stdout;
        stop.set(true);
        output
    };
    let (output, ()) = tokio::join!(fire, load(source, engine, &stop));
    output + &run(&["--until-caught-up"]).wait().await.succeeded().stdout
}

mod into_a_database {
    super::cases!(super::equal: on_postgres(Postgres), on_mysql(MySql), on_mariadb(MariaDb));
}

async fn equal(engine: Engine) {
    let (source, target) = Db::pair(engine, engine).await;
    create(&source, engine).await;
    if target.is_postgres() {
        target.execute("CREATE EXTENSION citext").await;
    }
    under_fire(&source, engine, &target.uri()).await;
    assert_same(&source, &target, &TABLES).await;
}

/// Folds `json` changes, and compares the result with the source. Gives the resets of the table with an integer key.
async fn assert_folds(source: &Db, changes: Vec<Value>, is_exact: bool) -> usize {
    for table in &TABLES[..4] {
        let (mut rows, mut versions) = (BTreeMap::new(), BTreeSet::new());
        for change in changes.iter().filter(|change| change["table"] == *table) {
            let (op, key, after) = (change["op"].as_str().unwrap(), change["key"].to_string(), &change["after"]);
            let is_newest =
                versions.insert(change["version"].as_str()) && versions.last() == Some(&change["version"].as_str());
            let had = if after.is_null() {
                rows.remove(&key)
            } else {
                rows.insert(key, format!("{},{}", after["g"], after["n"]))
            };
            assert!(!is_exact || is_newest && had.is_some() == ["update", "delete"].contains(&op), "{change}");
            if op == "reset" {
                rows.clear();
            }
        }
        let mut found = Vec::from_iter(rows.into_values());
        found.sort();
        assert!(found == source.lines(&format!("SELECT g, n FROM {table}")).await, "{table}");
    }
    changes.iter().filter(|change| change["table"] == "by_int" && change["op"] == "reset").count()
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn into_kafka_each_row_and_change_arrives_once() {
    let (source, topic) = (Db::new(Engine::Postgres).await, Topic::fresh());
    create(&source, Engine::Postgres).await;
    topic.create(1, &[]).await;
    under_fire(&source, Engine::Postgres, &topic.uri()).await;
    let changes = topic.read().await.concat().into_iter().map(|message| message.value).collect();
    assert!(assert_folds(&source, changes, true).await < KILLS / 2, "it resumes in mid-table");
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn into_standard_output_repeats_fold_away() {
    let source = Db::new(Engine::MariaDb).await;
    create(&source, Engine::MariaDb).await;
    let output = under_fire(&source, Engine::MariaDb, "stdout://").await;
    let changes = output.lines().map(|line| line.parse().unwrap()).collect();
    assert!(assert_folds(&source, changes, false).await < KILLS / 2, "it resumes in mid-table");
}
