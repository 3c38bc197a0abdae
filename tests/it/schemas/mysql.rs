//! MySQL and MariaDB as sources, whose logs have the statements.

use tidemill::{Destination, NodeId, Ordering, Runtime};

use super::{Pair, on_pairs, run_until_caught_up};
use crate::sql::{Db, Engine, FEED, changefeed, try_catch_up};

on_pairs!(every_kind_of_statement_arrives:
    on_mysql(MySql, MySql), on_mariadb(MariaDb, MariaDb), on_mysql_to_postgres(MySql, Postgres), from_mariadb_on_mysql(MariaDb, MySql));
on_pairs!(d2_a_statement_is_read_and_run_as_its_session_had_it: on_mysql(MySql, MySql), on_mariadb(MariaDb, MariaDb));
on_pairs!(d3_an_online_swap_is_followed: on_mysql(MySql, MySql), to_postgres(MariaDb, Postgres));
on_pairs!(d1_old_rows_keep_their_own_columns:
    on_mysql(MySql, MySql), from_mariadb(MariaDb, Postgres), from_postgres(Postgres, Postgres));
on_pairs!(c2_barriers_race_with_moves_restarts_and_new_tables: on_mariadb(MariaDb, MariaDb), on_mysql_to_postgres(MySql, Postgres));
on_pairs!(what_a_copy_left_out_of_a_table_is_no_obstacle: on_mysql(MySql, MySql), to_postgres(MariaDb, Postgres));
on_pairs!(cascades_are_those_of_their_time: on_mysql(MySql, MySql), to_postgres(MariaDb, Postgres));

const TABLES: &str = "CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 1), (2, 2);
                      CREATE TABLE other (id int PRIMARY KEY)";

const STATEMENTS: &[&str] = &[
    "CREATE TABLE a (id int PRIMARY KEY, v int, s varchar(9) NOT NULL DEFAULT 'x', KEY by_v (v)); INSERT INTO a VALUES (1, 1, 'é')",
    "ALTER TABLE a ADD c int NOT NULL DEFAULT 9 AFTER id, ADD d varchar(9) NOT NULL; INSERT INTO a VALUES (2, 2, 2, 'b', 'b')",
    "ALTER TABLE a CHANGE v w bigint, MODIFY s varchar(40), DROP d; INSERT INTO a VALUES (3, 3, 1e12, 'more than nine letters')",
    "CREATE INDEX by_c ON a (c); DROP INDEX by_v ON a; ALTER TABLE a RENAME COLUMN c TO e; UPDATE a SET e = e + 1",
    "ALTER TABLE a ADD at datetime(3) NOT NULL DEFAULT CURRENT_TIMESTAMP(3), ADD twice int AS (e * 2) STORED",
    "CREATE TABLE b LIKE t; INSERT INTO b VALUES (7, 7)",
    "CREATE TABLE c (PRIMARY KEY (id)) AS SELECT id, w FROM a; UPDATE c SET w = 0 WHERE id = 1",
    "RENAME TABLE b TO passing, c TO b, passing TO c; INSERT INTO b VALUES (8, 8); INSERT INTO c VALUES (9, 9)",
    "ALTER TABLE c ADD n int DEFAULT 1, RENAME TO d; INSERT INTO d VALUES (10, 10, 10)",
    "TRUNCATE b; INSERT INTO b VALUES (11, 11)",
    "DROP TABLE b, d; CREATE TABLE b (k varchar(9) PRIMARY KEY); INSERT INTO b VALUES ('again')",
    "ALTER TABLE b ADD id int NOT NULL, DROP PRIMARY KEY, ADD PRIMARY KEY (k, id); INSERT INTO b VALUES ('again', 1)",
    "CREATE TABLE p (id int PRIMARY KEY, v int) PARTITION BY RANGE (id)
        (PARTITION p0 VALUES LESS THAN (10), PARTITION p1 VALUES LESS THAN (20), PARTITION p2 VALUES LESS THAN (30));
     ALTER TABLE p ADD PARTITION (PARTITION p3 VALUES LESS THAN (40)); INSERT INTO p VALUES (5, 0), (15, 0), (25, 0), (35, 0)",
    "ALTER TABLE p TRUNCATE PARTITION p1; ALTER TABLE p DROP PARTITION p2; INSERT INTO p VALUES (16, 1)",
    "ALTER TABLE p EXCHANGE PARTITION p0 WITH TABLE t; UPDATE t SET v = 3; UPDATE p SET v = 4",
    "CREATE DATABASE shop2; CREATE TABLE shop2.far LIKE t; INSERT INTO shop2.far VALUES (1, 1); RENAME TABLE a TO shop2.a",
    "ALTER DATABASE shop2 CHARACTER SET latin1; RENAME TABLE shop2.a TO a; DELETE FROM a WHERE id = 1",
    "DROP DATABASE shop2; INSERT INTO t VALUES (6, 6)",
    "DROP TABLE a, b, p",
];

/// One by one, and then all while the changefeed is paused.
async fn every_kind_of_statement_arrives(from: Engine, to: Engine) {
    let pair = Pair::with(from, to, TABLES, |feed| feed.tables(["shop*.*"])).await;
    for sql in STATEMENTS {
        pair.mark("other").await;
        pair.run(sql).await;
        assert!(!pair.was_copied("other").await, "{sql}");
        pair.assert_mirrored(sql).await;
    }
    pair.run_unseen(&STATEMENTS[..STATEMENTS.len() - 1].join(";")).await;
    pair.assert_mirrored("all at once").await;
    if from == to {
        for table in ["a", "b", "p"] {
            let show = format!("SHOW CREATE TABLE {table}");
            assert_eq!(pair.target.lines(&show).await, pair.source.lines(&show).await);
        }
    }
    pair.finish().await;
}

async fn what_a_copy_left_out_of_a_table_is_no_obstacle(from: Engine, to: Engine) {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, v int, h int AS (v * 3), u int, w int, n int, UNIQUE u (u), UNIQUE w (w), KEY (n),
                    CONSTRAINT f FOREIGN KEY (v) REFERENCES t (id)); INSERT INTO t (id, v, u, w) VALUES (1, 1, 1, 1)";
    let pair = Pair::new(from, to, setup).await;
    for sql in [
        "ALTER TABLE t DROP FOREIGN KEY f",
        "ALTER TABLE t MODIFY h int AS (v * 7)",
        "ALTER TABLE t DROP CONSTRAINT u; INSERT INTO t (id, u) VALUES (2, 1)",
        "ALTER TABLE t RENAME INDEX w TO x; ALTER TABLE t DROP INDEX x; INSERT INTO t (id, w) VALUES (3, 1)",
        "ALTER TABLE t MODIFY n int AUTO_INCREMENT",
    ] {
        pair.run(sql).await;
        pair.assert_mirrored(sql).await;
    }
    pair.target.execute("CREATE TABLE taken (id int PRIMARY KEY); INSERT INTO taken VALUES (1)").await;
    pair.source.execute("CREATE TABLE IF NOT EXISTS taken (id int PRIMARY KEY)").await;
    assert!(try_catch_up(&pair.runtime).await.unwrap_err().cause().contains("shop.taken already has rows"));
    pair.runtime.shutdown().await.unwrap();
}

/// The catalog has moved on by the time that each delete is read.
async fn cascades_are_those_of_their_time(from: Engine, to: Engine) {
    let key = |name, column, parent| {
        format!("CONSTRAINT {name} FOREIGN KEY ({column}) REFERENCES {parent} (id) ON DELETE CASCADE")
    };
    let setup = format!(
        "CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE c (id int PRIMARY KEY, p int, {});
         INSERT INTO p VALUES (1), (2), (3), (4), (5), (6), (7); INSERT INTO c SELECT id, id FROM p",
        key("f", "p", "p")
    );
    let ((source, target), folder) = (Db::pair(from, to).await, tempfile::tempdir().unwrap());
    for sql in [
        setup,
        "DELETE FROM p WHERE id = 1; RENAME TABLE c TO d".to_owned(),
        "DELETE FROM p WHERE id = 2; RENAME TABLE p TO q".to_owned(),
        "DELETE FROM q WHERE id = 3; ALTER TABLE d RENAME COLUMN p TO q".to_owned(),
        format!("DELETE FROM q WHERE id = 4; CREATE TABLE e (id int PRIMARY KEY, {})", key("g", "id", "q")),
        "DELETE FROM q WHERE id = 5; ALTER TABLE d DROP FOREIGN KEY f".to_owned(),
        format!("DELETE FROM q WHERE id = 6; INSERT INTO q VALUES (6); ALTER TABLE d ADD {}", key("h", "q", "q")),
    ] {
        source.execute(&sql).await;
        run_until_caught_up(&source, &target, folder.path()).await;
        assert_eq!(target.contents().await, source.contents().await, "{sql}");
    }
}

async fn d1_old_rows_keep_their_own_columns(from: Engine, to: Engine) {
    let pair = Pair::new(from, to, TABLES).await;
    let sql = "INSERT INTO t VALUES (3, 3); ALTER TABLE t DROP v; ALTER TABLE t ADD w int; INSERT INTO t VALUES (4, 4)";
    pair.expect(sql, true, from == Engine::Postgres).await;
    assert_eq!(pair.target.lines("SELECT id FROM t WHERE w IS NOT NULL").await, ["4"]);
    if from != Engine::Postgres {
        let labels = "ALTER TABLE t ADD e enum('a', 'b'); INSERT INTO t VALUES (5, 5, 'a');
                      ALTER TABLE t MODIFY e enum('b', 'a'); INSERT INTO t VALUES (6, 6, 'b')";
        pair.expect(labels, true, false).await;
    }
    pair.finish().await;
}

async fn d2_a_statement_is_read_and_run_as_its_session_had_it(from: Engine, to: Engine) {
    let routing = "sink.dispatchers = [{ matcher = ['shop.*'], target-schema = 'copy', target-table = 'of_{table}' }]";
    let pair = Pair::with(from, to, TABLES, |feed| feed.settings(routing)).await;
    pair.mark("copy.of_t").await;
    let wrapped = if from == Engine::MariaDb { "SET STATEMENT max_statement_time = 100 FOR" } else { "" };
    let mut session = pair.source.connect().await;
    for sql in [
        "SET sql_mode = 'ANSI_QUOTES,NO_BACKSLASH_ESCAPES'",
        r#"CREATE TABLE "x y" ("id" int PRIMARY KEY)"#,
        r#"DROP TABLE "x y""#,
        r#"ALTER TABLE "t" ADD "a;b" varchar(9) DEFAULT 'c:\' /* ALTER TABLE other */ -- the end"#,
        "ALTER DATABASE COLLATE utf8mb4_bin",
        &format!("{wrapped} ALTER TABLE t ADD z date NOT NULL DEFAULT '0000-00-00'"),
        "CREATE VIEW seen AS SELECT 1",
        "CREATE TRIGGER doubling BEFORE INSERT ON t FOR EACH ROW SET NEW.v = NEW.v * 2",
        "CREATE DATABASE elsewhere",
        "USE elsewhere",
        "CREATE TABLE t (id int PRIMARY KEY)",
        "ALTER TABLE t ADD unwanted int",
        "ALTER TABLE shop.t ADD wanted int",
        "INSERT INTO shop.t (id, v) VALUES (3, 3)",
    ] {
        session.rows(sql).await;
    }
    try_catch_up(&pair.runtime).await.unwrap();
    assert!(!pair.was_copied("copy.of_t").await);
    assert_eq!(pair.target.lines("SELECT * FROM copy.of_t").await, pair.source.lines("SELECT * FROM t").await);
    let tables = "SELECT table_name FROM information_schema.tables WHERE table_schema IN ('copy', 'shop', 'elsewhere')";
    assert_eq!(pair.target.lines(tables).await, ["of_other", "of_t"]);

    // Its bytes are not text, so the statement cannot be trusted.
    pair.mark("copy.of_other").await;
    session.rows("SET NAMES binary, sql_mode = ''").await;
    session.rows("SET @sql = CONCAT('ALTER TABLE shop.t ADD raw varbinary(2) DEFAULT ''', X'FF', '''')").await;
    session.rows("PREPARE odd FROM @sql; EXECUTE odd").await;
    try_catch_up(&pair.runtime).await.unwrap();
    assert_eq!(pair.target.lines("SELECT DISTINCT hex(raw) FROM copy.of_t").await, ["FF"]);
    assert!(!pair.was_copied("copy.of_other").await);
    pair.finish().await;
}

/// With the tool's own tables behind the filter, and then within it.
async fn d3_an_online_swap_is_followed(from: Engine, to: Engine) {
    let swap = |column: &str| {
        format!(
            "CREATE TABLE _t_new LIKE t; ALTER TABLE _t_new ADD {column} int DEFAULT 5; INSERT INTO _t_new (id, v) SELECT id, v FROM t;
             RENAME TABLE t TO _t_old, _t_new TO t; INSERT INTO t (id, {column}) SELECT max(id) + 1, 6 FROM t; DROP TABLE _t_old"
        )
    };
    let pair = Pair::with(from, to, TABLES, |feed| feed.tables(["shop.t", "shop.other"])).await;
    pair.expect(&swap("c"), false, true).await;
    pair.expect(&swap("d"), true, true).await;
    pair.runtime.create(changefeed(&pair.source, &pair.target.uri())).await.unwrap();
    pair.run(&swap("e")).await;
    pair.assert_mirrored("a swap within the filter").await;
    pair.finish().await;
}

async fn c2_barriers_race_with_moves_restarts_and_new_tables(from: Engine, to: Engine) {
    let ((source, target), folder) = (Db::pair(from, to).await, tempfile::tempdir().unwrap());
    source.execute("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY, v int)").await;
    let open = async || {
        let runtime = Runtime::builder().data_dir(folder.path()).nodes(3).start().await.unwrap();
        runtime.create(changefeed(&source, &target.uri()).ordering(Ordering::Table)).await.unwrap();
        runtime
    };
    for round in 0..10 {
        let runtime = open().await;
        let sql = format!(
            "INSERT INTO a (id) VALUES ({round}); RENAME TABLE a TO c, b TO a, c TO b; INSERT INTO a (id) VALUES (100 + {round});
             CREATE TABLE n{round} (id int PRIMARY KEY); ALTER TABLE n{round} ADD v int; INSERT INTO n{round} VALUES (1, 1)"
        );
        let moving = runtime.move_table(FEED, "shop.a", Destination::forced(NodeId(round % 3 + 1)));
        let (_, ()) = tokio::join!(moving, source.execute(&sql));
        // It picks the step at which the runtime ends, and waits for nothing.
        tokio::time::sleep(std::time::Duration::from_millis(u64::from(round * round) * 8)).await;
        runtime.shutdown().await.unwrap();
    }
    let runtime = open().await;
    try_catch_up(&runtime).await.unwrap();
    assert_eq!(target.contents().await, source.contents().await);
    runtime.shutdown().await.unwrap();
}
