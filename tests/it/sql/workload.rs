//! A seeded random workload on each pair of engines, while the process is killed, spans move and split, and connections
//! are cut, with schema changes and without. The target ends equal to the source.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use tidemill::{Changefeed, Destination, MoveOutcome, NodeId, Ordering, Runtime, Snapshot};
use tokio::process::Command;

use super::designer::Designer;
use super::{Db, Engine, FEED, cases, try_catch_up};
use crate::support::PATIENCE;
use crate::support::process::Process;
use crate::support::proxy::{Proxy, listener};

cases!(plain:
    postgres_to_postgres(Postgres, Postgres),
    from_postgres_on_mysql(Postgres, MySql),
    on_mysql_to_postgres(MySql, Postgres),
    on_mysql_to_mysql(MySql, MySql),
    mariadb_to_mariadb(MariaDb, MariaDb),
);

mod with_schema_changes {
    super::cases!(super::redesigned:
        postgres_to_postgres(Postgres, Postgres),
        from_postgres_on_mysql(Postgres, MySql),
        on_mysql_to_postgres(MySql, Postgres),
        on_mysql_to_mysql(MySql, MySql),
    );
}

const KILLS: usize = 4;
/// Without an end to them a busy machine would always be copying, and so never split a table.
const SCHEMA_CHANGES: u32 = 30;
const TABLES: [&str; 4] = ["wide", "pairs", "seats", "bag"];

/// A column of `wide`: its type on PostgreSQL and on MySQL, and a random literal.
type Kind = (&'static str, &'static str, fn(&mut Rng) -> String);

const COLUMNS: &[Kind] = &[
    ("smallint", "smallint", |it| it.i16(..).to_string()),
    ("bigint", "bigint", |it| it.i64(..).to_string()),
    ("numeric(20)", "bigint unsigned", |it| it.u64(..).to_string()),
    ("numeric(30,8)", "decimal(30,8)", |it| format!("{}.{:08}", it.i64(..), it.u32(..100_000_000))),
    ("real", "float", |it| (f64::from(it.i16(..)) / 4.0 % 1000.0).to_string()),
    ("float8", "double", |it| format!("{:e}", (it.f64() - 0.5) * 10_f64.powi(it.i32(-200..200)))),
    ("boolean", "boolean", |it| it.bool().to_string()),
    ("varchar(20)", "varchar(20) CHARACTER SET latin1", |it| text(it, "aé€ ", 20)),
    ("text", "mediumtext", |it| {
        if it.u8(..8) == 0 { text(it, "abcdefghijklmnop😀", 9000) } else { text(it, "a\"'\t\n世", 9) }
    }),
    ("bytea", "blob", |it| text(it, "binary é", 30)),
    ("date", "date", |it| format!("'{}-02-28'", it.u16(1000..9999))),
    ("time(3)", "time(3)", |it| format!("'{:02}:07:08.{:03}'", it.u8(..24), it.u16(..1000))),
    ("timestamp", "datetime(6)", |it| format!("'{}-12-31 23:59:59.{:06}'", it.u16(1000..9999), it.u32(..1_000_000))),
    ("timestamptz(0)", "timestamp NULL", |it| format!("'{}-06-01 01:02:03'", it.u16(1971..2037))),
    ("jsonb", "json", |it| format!("'{{\"n\": [{}, null], \"s\": \"é\"}}'", it.i32(..))),
    ("name", "enum('sad', 'ok')", |it| if it.bool() { "'sad'" } else { "'ok'" }.to_owned()),
];

fn text(random: &mut Rng, alphabet: &str, most: usize) -> String {
    let alphabet: Vec<char> = alphabet.chars().collect();
    let text: String = (0..random.usize(..=most)).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
    format!("'{}'", text.replace('\'', "''"))
}

fn value(random: &mut Rng, (.., literal): &Kind) -> String {
    if random.u8(..8) == 0 { "NULL".to_owned() } else { literal(random) }
}

/// Statements that never fail, whatever the tables hold. `fresh` is a number that no earlier call had.
fn step(random: &mut Rng, is_postgres: bool, fresh: u32) -> String {
    let (old, seats) = (fresh - random.u32(..fresh.min(150)), [random.u32(..10), random.u32(10..20)]);
    match random.u8(..12) {
        0..=2 => format!(
            "INSERT INTO wide (id, {}) VALUES ({fresh}, {})",
            Vec::from_iter((0..COLUMNS.len()).map(|index| format!("c{index}"))).join(","),
            Vec::from_iter(COLUMNS.iter().map(|it| value(random, it))).join(",")
        ),
        3 | 4 => {
            let column = random.usize(..COLUMNS.len());
            format!(
                "UPDATE wide SET c{column} = {} WHERE id BETWEEN {old} AND {old} + 20",
                value(random, &COLUMNS[column])
            )
        }
        5 => format!(
            "UPDATE wide SET id = -id WHERE id BETWEEN {old} AND {old} + 5; DELETE FROM wide WHERE id BETWEEN {old} + 6 AND {old} + 9"
        ),
        6 => format!(
            "INSERT INTO pairs (a, b, v) VALUES ({fresh}, 'a', 0), ({fresh}, 'b', 0); UPDATE pairs SET v = v + 1 WHERE a > {old} + 100"
        ),
        7 => format!(
            "UPDATE pairs SET b = CONCAT(b, 'x') WHERE a BETWEEN {old} AND {old} + 9; DELETE FROM pairs WHERE a = {old} + 10"
        ),
        8 => {
            let [a, b] = seats;
            format!(
                "UPDATE seats SET seat = -1 WHERE seat = {a}; UPDATE seats SET seat = {a} WHERE seat = {b}; UPDATE seats SET seat = {b} WHERE seat = -1"
            )
        }
        9 => format!(
            "INSERT INTO bag (a, b) VALUES ({0}, NULL), ({0}, NULL); UPDATE bag SET b = 'seen' WHERE a = {1}",
            seats[0],
            random.u32(..40)
        ),
        10 if is_postgres => format!("DELETE FROM bag WHERE ctid = (SELECT min(ctid) FROM bag WHERE a = {})", seats[0]),
        10 => format!("DELETE FROM bag WHERE a = {} LIMIT 1", seats[0]),
        _ => format!(
            "SAVEPOINT s; DELETE FROM pairs WHERE a > {old}; INSERT INTO bag (a, b) VALUES (-1, 'undone'); ROLLBACK TO SAVEPOINT s"
        ),
    }
}

/// Each connection lasts a random while.
fn cutter(db: &Db) -> Proxy {
    Proxy::start(listener(), &db.address(), |mut client, mut server| async move {
        let life = Duration::from_millis(fastrand::u64(300..6_000));
        tokio::time::timeout(life, tokio::io::copy_bidirectional(&mut client, &mut server))
            .await
            .map(drop)
            .map_err(Into::into)
    })
}

/// Set in a child of these tests, which then plays the host: its [`Part`].
const HOST: &str = "TIDEMILL_TEST_HOST";
/// The source, the sink and the folder.
type Part = (String, String, PathBuf);

async fn plain(from: Engine, to: Engine) {
    run(from, to, None).await;
}

async fn redesigned(from: Engine, to: Engine) {
    let seed = std::env::var("TIDEMILL_TEST_SEED").map_or(3, |seed| seed.parse().unwrap());
    run(from, to, Some(Designer::new(&TABLES, from == Engine::Postgres, seed))).await;
}

async fn run(from: Engine, to: Engine, mut designer: Option<Designer>) {
    if let Ok(part) = std::env::var(HOST) {
        return shuffle(serde_json::from_str(&part).unwrap()).await;
    }
    let ((source, target), folder) = (Db::pair(from, to).await, tempfile::tempdir().unwrap());
    let column =
        |(index, kind): (usize, &Kind)| format!("c{index} {}", if source.is_postgres() { kind.0 } else { kind.1 });
    let seats = "CREATE TABLE seats (id int PRIMARY KEY, seat int UNIQUE)";
    let tables = format!(
        "CREATE TABLE wide (id int PRIMARY KEY, {}); CREATE TABLE pairs (a int, b varchar(200), v int, PRIMARY KEY (a, b));
         {seats}; CREATE TABLE bag (a int, b text) {}",
        Vec::from_iter(COLUMNS.iter().enumerate().map(column)).join(","),
        if source.is_postgres() { "; ALTER TABLE bag REPLICA IDENTITY FULL" } else { "" }
    );
    source.execute(&tables).await;
    target.execute(seats).await;
    let (proxies, is_calm) = ([cutter(&source), cutter(&target)], AtomicBool::new(false));
    let part: Part =
        (source.uri_through(&proxies[0].address), target.uri_through(&proxies[1].address), folder.path().into());
    host(part.clone()).await.shutdown().await.ok();

    let write = async {
        let (mut sql, mut random, mut fresh) = (source.connect().await, Rng::with_seed(1), 1..);
        sql.rows(&format!(
            "INSERT INTO seats VALUES {}",
            Vec::from_iter((0..20).map(|id| format!("({id}, {id})"))).join(",")
        ))
        .await;
        while !is_calm.load(Relaxed) {
            let steps = Vec::from_iter(
                fresh.by_ref().take(random.usize(1..8)).map(|fresh| step(&mut random, source.is_postgres(), fresh)),
            );
            sql.rows(&format!("BEGIN; {}; COMMIT", steps.join(";"))).await;
            if let Some(designer) = &mut designer {
                sql.rows(&if random.u8(..25) == 0 && designer.changes < SCHEMA_CHANGES {
                    designer.change()
                } else {
                    designer.write(fresh.start)
                })
                .await;
            }
            // It sets the rate, and waits for nothing.
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let count = |output: &str| ["Move", "Split", "Merge"].map(|kind| output.matches(&format!("done: {kind}")).count());
    let kill = async {
        let (mut output, mut random, mut kills) = (String::new(), Rng::with_seed(2), 0);
        while kills < KILLS || count(&output).contains(&0) {
            kills += 1;
            assert!(kills < 4 * KILLS, "not every kind of move was made: {output}");
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(["--exact", "sql::workload::postgres_to_postgres", "--ignored", "--nocapture", "--quiet"]);
            command.env(HOST, json!(part).to_string());
            let mut process = Process::start(command);
            // Once lost connections have made its nodes cool down, it splits nothing more.
            let awaited = if kills > KILLS { "done: Merge" } else { "done: Split" };
            tokio::time::timeout(Duration::from_secs(8), process.line(awaited)).await.ok();
            tokio::time::sleep(Duration::from_millis(random.u64(..2_500))).await;
            let killed = process.signal(libc::SIGKILL).await;
            assert_eq!(killed.status.code(), None, "it ended by itself: {}", killed.stderr);
            output += &killed.stdout;
            // A move that a busy machine has not managed under load is made while the changefeed catches up.
            is_calm.store(kills >= KILLS, Relaxed);
        }
        (count(&output), kills)
    };
    let ((), ([moves, splits, merges], kills)) = tokio::join!(write, kill);
    let runtime = host(part).await;
    // The question itself may be cut off.
    while let Err(error) = try_catch_up(&runtime).await {
        assert_eq!(error.kind(), tidemill::ErrorKind::Unavailable, "{error}");
    }
    runtime.shutdown().await.ok();

    let (expected, found) = (source.contents().await, target.contents().await);
    assert_eq!(Vec::from_iter(found.keys()), Vec::from_iter(expected.keys()));
    for ((table, expected), found) in expected.iter().zip(found.values()) {
        assert_eq!((found.iter().zip(expected).find(|(a, b)| a != b), found.len()), (None, expected.len()), "{table}");
    }
    let (rows, changes) = (expected.values().map(|rows| rows.len() - 1).sum::<usize>(), designer.map(|it| it.changes));
    println!(
        "{from:?} to {to:?}: {kills} kills, {moves} moves, {splits} splits and {merges} merges, {} schema changes; {rows} rows equal",
        changes.unwrap_or(0)
    );
    assert!(rows > 200 && changes.is_none_or(|count| count > 5));
}

async fn host((source, sink, folder): Part) -> Runtime {
    let runtime = Runtime::builder().data_dir(folder).nodes(3).start().await.unwrap();
    let feed =
        Changefeed::new(FEED, source).sink(sink).tables(["shop.*"]).snapshot(Snapshot::Never).ordering(Ordering::Key);
    while let Err(error) = runtime.create(feed.clone()).await {
        assert_eq!(error.kind(), tidemill::ErrorKind::Unavailable, "{error}");
    }
    runtime
}

/// Splits, merges and moves every table until it is killed.
async fn shuffle(part: Part) {
    let runtime = host(part).await;
    let shuffle_table = async |index: usize| {
        let table = format!("shop.{}", TABLES[index]);
        for step in index.. {
            let started = match step % 3 {
                0 => runtime.split_table(FEED, &table, fastrand::usize(2..=4)).await,
                1 => runtime.merge_table(FEED, &table).await,
                _ => runtime.move_table(FEED, &table, Destination::forced(NodeId(fastrand::u32(1..=3)))).await,
            };
            for id in started.unwrap_or_default() {
                let ended = runtime.move_ended(id).await.unwrap();
                if ended.outcome == Some(MoveOutcome::Done) {
                    println!("done: {:?}", ended.kind);
                }
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        _ = futures_util::future::join_all((0..TABLES.len()).map(shuffle_table)) => {}
        _ = tokio::time::timeout(PATIENCE / 2, runtime.ended(FEED)) => {}
    }
    panic!("{:?} {:?}", runtime.status(FEED), runtime.faults(FEED));
}
