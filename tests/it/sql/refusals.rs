//! What cannot be written stops the changefeed by name, and after the fix nothing is missing.

use tidemill::ErrorKind::{Config, Data, NeedsCopy, Prerequisite, Unavailable};
use tidemill::{Changefeed, Ordering, Runtime, Snapshot};

use super::{Db, Engine, FEED, assert_same, at_once, changefeed, on_each, start, try_catch_up};
use crate::postgres::reader::assert_error;

on_each!(
    a_table_that_does_not_match_is_refused,
    a_row_that_does_not_fit_is_named_and_never_cut,
    no_type_alters_a_value_in_silence
);

async fn a_table_that_does_not_match_is_refused(engine: Engine) {
    let (source, target) = Db::pair(Engine::Postgres, engine).await;
    source.execute("CREATE TABLE t (id int PRIMARY KEY, at timestamp)").await;
    let runtime = Runtime::builder().ephemeral().start().await.unwrap();
    let (watched, unsafe_table) = match engine {
        Engine::Postgres => (
            [
                "CREATE TRIGGER x BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()",
                "GRANT SET",
            ],
            ["ALTER TABLE t SET UNLOGGED", "SET LOGGED"],
        ),
        _ => (
            ["CREATE TRIGGER x BEFORE UPDATE ON t FOR EACH ROW SET new.id = 1", "IF @tidemill"],
            ["ALTER TABLE t ENGINE = MyISAM", "InnoDB"],
        ),
    };
    let sound = "id int PRIMARY KEY, at timestamp(6) NULL";
    for (columns, [more, words]) in [
        ("id int PRIMARY KEY", ["SELECT 1", "it has no column at"]),
        ("id int PRIMARY KEY, at date", ["SELECT 1", "column at is date"]),
        ("id int, at timestamp(6) NULL", ["SELECT 1", "ADD UNIQUE"]),
        (sound, ["ALTER TABLE t ADD more int NOT NULL", "column more needs a value"]),
        (sound, watched),
        (sound, unsafe_table),
    ] {
        target.execute(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t ({columns}); {more}")).await;
        assert_error(
            &runtime.create(changefeed(&source, &target.uri())).await.unwrap_err(),
            Prerequisite,
            &["shop.t", words],
        );
    }

    target.execute(&format!("DROP TABLE t; CREATE TABLE t ({sound} UNIQUE)")).await;
    assert_error(
        &runtime.create(changefeed(&target, &target.uri())).await.unwrap_err(),
        Config,
        &["would write to shop.t"],
    );
    runtime.create(changefeed(&source, &target.uri()).ordering(Ordering::Key)).await.unwrap();
    at_once(&runtime, &source, "INSERT INTO t VALUES (1)").await.unwrap();
    assert_error(&runtime.split_table(FEED, "shop.t", 2).await.unwrap_err(), Unavailable, &["unique key"]);

    // A table that has had rows is not made again, empty.
    target.execute("DROP TABLE t").await;
    assert_error(
        &at_once(&runtime, &source, "INSERT INTO t VALUES (2)").await.unwrap_err(),
        NeedsCopy,
        &["there is no table shop.t"],
    );
    runtime.shutdown().await.unwrap();
}

async fn a_row_that_does_not_fit_is_named_and_never_cut(engine: Engine) {
    let (source, target) = Db::pair(Engine::Postgres, engine).await;
    source.execute("CREATE TABLE t (id int PRIMARY KEY, name text, price numeric, at time, n bigint)").await;
    target.execute("CREATE TABLE t (id int PRIMARY KEY, name varchar(3), price decimal(5,2), at time(0), n smallint, CONSTRAINT small CHECK (id < 100))").await;
    let runtime = start(changefeed(&source, &target.uri())).await;
    let widen = |column, ty| {
        format!(
            "ALTER TABLE t {} {ty}",
            if target.is_postgres() { format!("ALTER {column} TYPE") } else { format!("MODIFY {column}") }
        )
    };
    for (id, column, value, fix) in [
        (11, "name", "'abc '", widen("name", "text")),
        (21, "price", "1.005", widen("price", "decimal(5,3)")),
        (31, "at", "'01:02:03.5'", widen("at", "time(1)")),
        (41, "n", "40000", widen("n", "int")),
        (101, "n", "1", "ALTER TABLE t DROP CONSTRAINT small".to_owned()),
    ] {
        let work = format!(
            "INSERT INTO t VALUES (-{id}); INSERT INTO t (id, {column}) VALUES ({id}, {value}); INSERT INTO t VALUES (-{id} - 1)"
        );
        let error = at_once(&runtime, &source, &work).await.unwrap_err();
        let about = if id > 100 { "small".to_owned() } else { format!("olumn {column}") };
        assert_error(&error, Data, &[&format!("of shop.t (id={id})")]);
        assert!(error.cause().replace('\'', "").contains(&about), "{error}");
        assert_eq!(target.lines(&format!("SELECT id FROM t WHERE id = -{id}")).await, [""; 0]);
        target.execute(&fix).await;
        runtime.resume(FEED).await.unwrap();
        try_catch_up(&runtime).await.unwrap();
    }
    let query = "SELECT id, name, price, n, at > '01:02:03' AND at < '01:02:04' OR NULL FROM t";
    assert_eq!(
        target.lines(query).await.join(" ").replace(",t", ",1"),
        source.lines(query).await.join(" ").replace(",t", ",1")
    );

    // A row that the target has already, and one whose unsent value it lacks.
    target.execute("INSERT INTO t (id) VALUES (7)").await;
    assert_error(
        &at_once(&runtime, &source, "INSERT INTO t VALUES (7)").await.unwrap_err(),
        Data,
        &["insert", "(id=7)"],
    );
    target.execute("DELETE FROM t WHERE id = 7").await;
    source
        .execute("ALTER TABLE t ALTER name SET STORAGE EXTERNAL; UPDATE t SET name = repeat('x', 9000) WHERE id = 7")
        .await;
    runtime.resume(FEED).await.unwrap();
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["t WHERE id = 7"]).await;
    target.execute("DELETE FROM t WHERE id = 7").await;
    assert_error(
        &at_once(&runtime, &source, "UPDATE t SET n = 1 WHERE id = 7").await.unwrap_err(),
        NeedsCopy,
        &["(id=7)", "not there"],
    );
    runtime.shutdown().await.unwrap();
}

mod a_trigger_that_the_user_cannot_see_is_not_missed {
    crate::sql::cases!(super::hidden_trigger: on_mysql(MySql), on_mariadb(MariaDb));
}

async fn hidden_trigger(engine: Engine) {
    let db = Db::new(engine).await;
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE DATABASE shop_copy; CREATE TABLE shop_copy.t LIKE t;
         CREATE TRIGGER shop_copy.x BEFORE INSERT ON shop_copy.t FOR EACH ROW SET new.id = IF(@tidemill, new.id, 0);
         CREATE ROLE writer; GRANT SELECT, INSERT, UPDATE, DELETE, CREATE ON *.* TO writer; GRANT writer TO cdc@'127.0.0.1'",
    )
    .await;
    db.execute(&format!(
        "SET DEFAULT ROLE writer {} cdc@'127.0.0.1'",
        if engine == Engine::MySql { "TO" } else { "FOR" }
    ))
    .await;
    // The source's URI names its database, so the copy on the same server needs no filter.
    let feed =
        Changefeed::new(FEED, db.uri() + "shop").sink(db.uri().replace("admin", "cdc")).snapshot(Snapshot::Never);
    let feed = feed.settings("sink.dispatchers = [{ matcher = ['*.*'], target-schema = 'shop_copy' }]");
    let runtime = Runtime::builder().ephemeral().start().await.unwrap();
    assert_error(&runtime.create(feed.clone()).await.unwrap_err(), Prerequisite, &["shop_copy.t", "GRANT TRIGGER"]);

    db.execute(r"GRANT TRIGGER ON `shop\_%`.* TO writer").await;
    runtime.create(feed).await.unwrap();
    at_once(&runtime, &db, "INSERT INTO t VALUES (7)").await.unwrap();
    assert_eq!(db.lines("SELECT id FROM shop_copy.t").await, ["7"]);
    runtime.shutdown().await.unwrap();
}

async fn no_type_alters_a_value_in_silence(engine: Engine) {
    let (source, target) = Db::pair(Engine::Postgres, engine).await;
    // The source's type, the target's, a value that fits and one that does not.
    let cases: &[_] = match engine {
        Engine::Postgres => &[
            ["interval", "interval day", "'1 year 2 days'", "'1 day 05:06:07'"],
            ["interval", "interval hour to minute", "'05:06'", "'05:06:07'"],
            ["text", "name", "repeat('é', 31)", "repeat('é', 32)"],
            ["text", "\"char\"", "'h'", "'hello'"],
        ],
        _ => &[
            ["float8", "double(10,2)", "1.23", "1.234"],
            ["real", "float(7,2)", "1.23", "1.239"],
            ["int", "year", "2005", "5"],
            ["text", "enum('x','it''s')", "'it''s'", "'2'"],
            ["text", "set('a','b')", "'a,b'", "'b,a'"],
            ["bytea", "binary(2)", "'ab'", "'a'"],
            ["text", "char(5)", "' a'", "'a '"],
            ["text", "tinytext", "'a '", "'a' || repeat(' ', 300)"],
        ],
    };
    for (index, [theirs, ours, fits, does_not]) in cases.iter().enumerate() {
        source.execute(&format!("CREATE TABLE t{index} (v {theirs}, id serial PRIMARY KEY)")).await;
        target.execute(&format!("CREATE TABLE t{index} (v {ours}, id int PRIMARY KEY)")).await;
        let runtime = start(changefeed(&source, &target.uri()).tables([format!("shop.t{index}")])).await;
        let insert = async |value| at_once(&runtime, &source, &format!("INSERT INTO t{index} VALUES ({value})")).await;
        insert(fits).await.unwrap();
        assert_error(&insert(does_not).await.expect_err(ours), Data, &["column v", "(id=2)"]);
        runtime.shutdown().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_cascade_spares_lookalikes_and_archives_and_stops_at_a_generated_column() {
    let (source, target) = Db::pair(Engine::MariaDb, Engine::Postgres).await;
    let refers = "p varchar(9), FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE ON UPDATE CASCADE";
    let tables = format!(
        "CREATE TABLE p (id varchar(9) PRIMARY KEY); CREATE TABLE kept (id int PRIMARY KEY, {refers});
         CREATE TABLE c (id int PRIMARY KEY, {refers}, loud varchar(10) AS (concat(p, '!')) VIRTUAL)"
    );
    source.execute(&tables).await;
    let archive = "filter.event-filters = [{ matcher = ['shop.kept'], ignore-event = ['delete'] }]";
    let runtime = start(changefeed(&source, &target.uri()).settings(archive)).await;
    let work = "INSERT INTO p VALUES ('cafe'), ('cafe\u{301}'); INSERT INTO kept VALUES (1, 'cafe');
                INSERT INTO c (id, p) VALUES (1, 'CAFE'), (2, 'cafe\u{301}'); DELETE FROM p WHERE id = 'cafe'";
    at_once(&runtime, &source, work).await.unwrap();
    assert_eq!([target.lines("SELECT id FROM c").await, target.lines("SELECT id FROM kept").await], [["2"], ["1"]]);

    let error = at_once(&runtime, &source, "UPDATE p SET id = 'tea'").await.unwrap_err();
    assert_error(&error, Prerequisite, &["generated column loud of shop.c"]);
    target.execute("ALTER TABLE c DROP loud, ADD loud text GENERATED ALWAYS AS (p || '!') STORED").await;
    runtime.resume(FEED).await.unwrap();
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["c"]).await;
    runtime.shutdown().await.unwrap();
}
