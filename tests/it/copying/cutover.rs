//! After a copy, a SQL target can stand in for its source.

use tidemill::{ErrorKind, ExistingRows, Runtime};

use super::{copying, wide_table};
use crate::postgres::reader::assert_error;
use crate::sql::{Db, Engine, assert_same, cases, on_each, start, try_catch_up};

on_each!(existing_rows_are_refused_unless_they_are_to_be_replaced);

mod indexes_are_built_and_counters_advanced {
    super::cases!(super::ready: on_postgres(Postgres, Postgres), on_mysql(MySql, MySql), to_mariadb(Postgres, MariaDb), from_mariadb(MariaDb, Postgres));
}

async fn ready(from: Engine, to: Engine) {
    let (source, target) = Db::pair(from, to).await;
    let (id, special) = if source.is_postgres() {
        ("serial", "(lower(note)) WHERE n > 0")
    } else {
        ("int AUTO_INCREMENT", "(note(5))")
    };
    source
        .execute(&format!(
            "CREATE TABLE t (id {id} PRIMARY KEY, email varchar(30), n int, note text); CREATE UNIQUE INDEX mail ON t (email);
             CREATE INDEX pair ON t (n, email); CREATE INDEX special ON t {special};
             INSERT INTO t (email) VALUES ('a'), ('b'), ('c'); DELETE FROM t WHERE id = 3"
        ))
        .await;
    let runtime = start(copying(&source, &target.uri())).await;
    try_catch_up(&runtime).await.unwrap();
    let unique = match to {
        Engine::Postgres => "SELECT indnatts, indisunique::int FROM pg_index WHERE indrelid = 't'::regclass",
        _ => {
            "SELECT count(*), 1 - min(NON_UNIQUE) FROM information_schema.STATISTICS WHERE TABLE_NAME = 't' GROUP BY INDEX_NAME"
        }
    };
    assert_eq!(target.lines(unique).await, ["1,0", "1,1", "1,1", "2,0"][usize::from(from != to)..]);
    let next =
        "INSERT INTO t (email) VALUES ('new'); SELECT id FROM t WHERE email = 'new'; DELETE FROM t WHERE email = 'new'";
    assert_eq!(target.lines(next).await, ["4"]);

    let swap = "UPDATE t SET email = 'x' WHERE id = 1; UPDATE t SET email = 'a' WHERE id = 2; UPDATE t SET email = 'b' WHERE id = 1";
    source.execute(&format!("INSERT INTO t (id, email) VALUES (70, 'd'); {swap}")).await;
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["t"]).await;
    assert_eq!(target.lines(next).await, ["71"]);
    runtime.shutdown().await.unwrap();
}

async fn existing_rows_are_refused_unless_they_are_to_be_replaced(engine: Engine) {
    let (source, target) = Db::pair(Engine::Postgres, engine).await;
    source.execute(&format!("{}; UPDATE t SET n = id", wide_table("t", 5))).await;
    let ours = "UPDATE t SET n = 10 - id; CREATE UNIQUE INDEX own ON t (n); CREATE VIEW v AS SELECT count(*) FROM t";
    target.execute(&format!("{}; {ours}", wide_table("t", 9))).await;
    let runtime = Runtime::builder().ephemeral().start().await.unwrap();
    let error = runtime.create(copying(&source, &target.uri())).await.unwrap_err();
    assert_error(&error, ErrorKind::Prerequisite, &["shop.t already has rows", "--on-existing-rows replace"]);
    assert_eq!(target.lines("SELECT * FROM v").await, ["9"]);
    runtime.create(copying(&source, &target.uri()).on_existing_rows(ExistingRows::Replace)).await.unwrap();
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["t"]).await;
    assert_eq!(target.lines("SELECT * FROM v").await, ["5"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn rows_that_come_between_the_check_and_the_copy_are_refused_too() {
    let (source, target) = Db::pair(Engine::Postgres, Engine::Postgres).await;
    source.execute(&wide_table("t", 5)).await;
    let (runtime, mut writer) =
        (start(copying(&source, &target.uri()).tables(["shop.t", "shop.l*"])).await, target.connect().await);
    try_catch_up(&runtime).await.unwrap();
    // The new writer has to wait for the changefeed's row.
    writer.rows("BEGIN; SELECT FROM tidemill.changefeeds FOR UPDATE").await;
    source.execute(&wide_table("late", 5)).await;
    crate::support::eventually("it is taken on", async || runtime.status(crate::sql::FEED).unwrap().copy).await;
    writer.rows(&format!("{}; UPDATE late SET pad = 'mine'; COMMIT", wide_table("late", 1))).await;
    assert_error(&try_catch_up(&runtime).await.unwrap_err(), ErrorKind::Prerequisite, &["shop.late already has rows"]);
    assert_eq!(target.lines("SELECT pad FROM late").await, ["mine"]);
    runtime.shutdown().await.unwrap();
}
