//! A SQL target that is slow, cut off or unwilling, or whose schema is the user's.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidemill::{ErrorKind, Ordering, Runtime, Stage, State};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;

use super::{Pair, on_pairs};
use crate::postgres::reader::assert_error;
use crate::sql::{Db, Engine, FEED, changefeed, start, try_catch_up};
use crate::support::eventually;
use crate::support::proxy::{Proxy, listener};

on_pairs!(d6_a_statement_whose_answer_is_lost_runs_once: on_mysql(MySql, MySql), on_mariadb(MariaDb, MariaDb), to_postgres(MariaDb, Postgres));
on_pairs!(a_rejected_change_stops_its_table_there: on_mariadb(MariaDb, MariaDb), on_postgres(Postgres, Postgres));
on_pairs!(it_pauses_for_a_user_who_manages_the_schema: on_mariadb(MariaDb, MariaDb), on_postgres(Postgres, Postgres));

const TABLES: &str = "CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 1);
                      CREATE TABLE other (id int PRIMARY KEY, v int)";

/// The words of a request at which to cut the connection, and whether the server gets it first.
type Trap = Arc<Mutex<Option<(&'static str, bool)>>>;

fn cutter(target: &Db, trap: Trap) -> Proxy {
    Proxy::start(listener(), &target.address(), move |client, server| {
        let trap = trap.clone();
        async move {
            let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
                (client.into_split(), server.into_split());
            let requests = async {
                loop {
                    let mut bytes = Vec::with_capacity(1 << 16);
                    let is_closed = from_client.read_buf(&mut bytes).await? == 0;
                    let sprung = trap.lock().take_if(|(words, _)| String::from_utf8_lossy(&bytes).contains(*words));
                    if sprung.is_none_or(|(_, is_passed)| is_passed) {
                        to_server.write_all(&bytes).await?;
                    }
                    if is_closed || sprung.is_some() {
                        return Ok(());
                    }
                }
            };
            tokio::select! {
                outcome = requests => outcome,
                outcome = tokio::io::copy(&mut from_server, &mut to_client) => outcome.map(drop),
            }
        }
    })
}

async fn d6_a_statement_whose_answer_is_lost_runs_once(from: Engine, to: Engine) {
    let ((source, target), trap) = (Db::pair(from, to).await, Trap::default());
    let proxy = cutter(&target, trap.clone());
    source.execute("CREATE TABLE first (id int PRIMARY KEY)").await;
    let runtime = start(changefeed(&source, &target.uri_through(&proxy.address))).await;
    let pair = Pair { source, target, runtime };
    pair.run(&format!(
        "{TABLES}; CREATE TABLE p (id int PRIMARY KEY, v int) PARTITION BY HASH (id); INSERT INTO p VALUES (2, 2)"
    ))
    .await;
    let cases = [
        ("ALTER TABLE t ADD INDEX (v); ALTER TABLE other ADD INDEX (v); ALTER TABLE p ADD INDEX (v)", "INDEX"),
        ("ALTER TABLE p EXCHANGE PARTITION p0 WITH TABLE t", "EXCHANGE"),
        ("RENAME TABLE t TO passing, other TO t, passing TO other", "RENAME"),
        (
            "ALTER TABLE t RENAME COLUMN id TO v, RENAME COLUMN v TO id; ALTER TABLE t RENAME COLUMN id TO v, RENAME COLUMN v TO id",
            "RENAME",
        ),
    ];
    for is_passed in [true, false] {
        for (sql, words) in cases.into_iter().filter(|(_, words)| from == to || *words == "RENAME") {
            *trap.lock() = Some((words, is_passed));
            pair.run(&format!("{sql}; UPDATE t SET v = v + 1")).await;
            assert_eq!(*trap.lock(), None, "{sql}");
            pair.assert_mirrored(sql).await;
        }
    }
    if from == to {
        let indexes = "SELECT count(*) FROM information_schema.statistics WHERE table_schema = 'shop'";
        assert_eq!(pair.target.lines(indexes).await, pair.source.lines(indexes).await);
    }
    pair.runtime.shutdown().await.unwrap();
}

async fn a_rejected_change_stops_its_table_there(from: Engine, to: Engine) {
    let pair = Pair::new(from, to, TABLES).await;
    pair.target.execute("ALTER TABLE t ADD c date").await;
    pair.source.execute("INSERT INTO t VALUES (2, 2)").await;
    pair.source
        .execute("ALTER TABLE t ADD c int DEFAULT 9; INSERT INTO t VALUES (3, 3, 3); DELETE FROM t WHERE id = 1")
        .await;
    let error = try_catch_up(&pair.runtime).await.unwrap_err();
    assert_error(
        &error,
        error.kind(),
        &["shop.t was rejected", "ALTER TABLE", "DEFAULT", "and resume", "--resync shop.t"],
    );
    assert_eq!(
        (pair.runtime.status(FEED).unwrap().state, pair.target.lines("SELECT id FROM t").await.concat()),
        (State::Failed, "12".into())
    );

    pair.target.execute("ALTER TABLE t DROP c").await;
    pair.runtime.resume(FEED).await.unwrap();
    try_catch_up(&pair.runtime).await.unwrap();
    pair.assert_mirrored("the obstacle is cleared").await;

    pair.target.execute("ALTER TABLE t ADD d date").await;
    pair.source.execute("ALTER TABLE t ADD d int DEFAULT 9; INSERT INTO t (id) VALUES (4)").await;
    try_catch_up(&pair.runtime).await.unwrap_err();
    pair.runtime.resync(FEED, ["shop.t"]).await.unwrap();
    try_catch_up(&pair.runtime).await.unwrap();
    pair.assert_mirrored("a resync").await;
    pair.runtime.shutdown().await.unwrap();
}

async fn it_pauses_for_a_user_who_manages_the_schema(from: Engine, to: Engine) {
    let (source, target) = Db::pair(from, to).await;
    source.execute(TABLES).await;
    let (runtime, pausing) = (Runtime::builder().ephemeral().start().await.unwrap(), "sink.schema-changes = 'pause'");
    let feed = changefeed(&source, &target.uri()).settings(pausing);
    assert_error(
        &runtime.create(feed.clone()).await.unwrap_err(),
        ErrorKind::Prerequisite,
        &["no table shop.t", "v int"],
    );
    target.execute(TABLES).await;
    runtime.create(feed).await.unwrap();
    let pair = Pair { source, target, runtime };
    let changes = [("c", 2), ("d", 3)].map(|(column, id)| (format!("ALTER TABLE t ADD {column} int DEFAULT 9"), id));
    for (sql, id) in &changes {
        pair.source.execute(&format!("{sql}; INSERT INTO t (id) VALUES ({id})")).await;
    }
    for (sql, id) in &changes {
        let notice = try_catch_up(&pair.runtime).await.unwrap_err();
        assert_error(&notice, ErrorKind::Prerequisite, &["shop.t", "ALTER TABLE", "DEFAULT", "and resume"]);
        let status = pair.runtime.status(FEED).unwrap();
        assert_eq!((status.state, status.error), (State::Stopped, Some(notice)));
        assert_eq!(pair.target.lines("SELECT max(id) + 1 FROM t").await, [id.to_string()]);
        // It would fail if the sink had made the change.
        pair.target.execute(sql).await;
        pair.runtime.resume(FEED).await.unwrap();
    }
    try_catch_up(&pair.runtime).await.unwrap();
    pair.assert_mirrored("both changes").await;
    pair.runtime.shutdown().await.unwrap();
}

/// By default it lasts many times the limits that are set here. `TIDEMILL_TEST_ALTER_SECONDS` makes it longer.
#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_long_alter_runs_once_while_other_tables_go_on() {
    let seconds = std::env::var("TIDEMILL_TEST_ALTER_SECONDS").map_or(22, |seconds| seconds.parse().unwrap());
    tokio::join!(long_alter(Engine::Postgres, seconds), long_alter(Engine::MariaDb, seconds));
}

async fn long_alter(engine: Engine, seconds: u64) {
    let (source, target) = Db::pair(engine, engine).await;
    source.execute(TABLES).await;
    let feed = changefeed(&source, &format!("{}?write-timeout=5s", target.uri())).snapshot(tidemill::Snapshot::Initial);
    let runtime = start(feed.ordering(Ordering::Table).settings("sink.retry-limit = '10s'")).await;
    try_catch_up(&runtime).await.unwrap();
    // The statement takes until the gate is opened: it runs a trigger that long, or waits for a reader.
    let (running, close, open) = match target.is_postgres() {
        true => (
            "SELECT pid, query_start FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'",
            "CREATE TABLE public.gate (); CREATE FUNCTION public.linger() RETURNS event_trigger LANGUAGE plpgsql
             AS 'BEGIN WHILE NOT EXISTS (TABLE public.gate) LOOP PERFORM pg_sleep(0.5); END LOOP; END'",
            "INSERT INTO public.gate DEFAULT VALUES",
        ),
        false => (
            "SELECT ID, QUERY_ID FROM information_schema.PROCESSLIST WHERE INFO LIKE 'ALTER TABLE%'",
            "BEGIN; SELECT * FROM t",
            "COMMIT",
        ),
    };
    let mut gate = target.connect().await;
    gate.rows(close).await;
    if let Db::Postgres(database) = &target {
        database.as_superuser("CREATE EVENT TRIGGER slow ON ddl_command_end EXECUTE FUNCTION public.linger()").await;
    }
    let wait = if source.is_postgres() { "" } else { "WAIT 9999" };
    source.execute(&format!("ALTER TABLE t {wait} ADD c int DEFAULT 9; INSERT INTO t VALUES (2, 2, 2)")).await;
    let statement = eventually("the statement runs", async || target.lines(running).await.pop()).await;
    let (end, mut rows) = (Instant::now() + Duration::from_secs(seconds), 0);
    while Instant::now() < end {
        rows += 1;
        source.execute(&format!("INSERT INTO other VALUES ({rows}, 0)")).await;
        let has_it = async || target.lines(&format!("SELECT 1 FROM other WHERE id = {rows}")).await.pop();
        eventually("the other table's row arrives", has_it).await;
        // It sets the rate, and waits for nothing.
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    let status = runtime.status(FEED).unwrap();
    assert_eq!((status.error, status.blocked_by.map(|it| it.stage)), (None, Some(Stage::SchemaChange)));
    assert_eq!(eventually("it still runs", async || target.lines(running).await.pop()).await, statement);
    gate.rows(open).await;
    try_catch_up(&runtime).await.unwrap();
    println!("{engine:?}: one statement for {seconds} s, while {rows} rows of another table arrived");
    let pair = Pair { source, target, runtime };
    pair.assert_mirrored("a long statement").await;
    pair.finish().await;
}
