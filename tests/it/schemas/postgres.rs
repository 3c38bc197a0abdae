//! A PostgreSQL source, whose changes are read from its catalog by a user with no special rights.

use super::{Pair, command, on_pairs, run_until_caught_up};
use crate::sql::{Db, Engine, FEED};
use crate::support::eventually;
use crate::support::process::Process;

on_pairs!(d4_old_rows_get_a_constant_and_otherwise_a_copy: to_postgres(Postgres, Postgres), to_mariadb(Postgres, MariaDb));
on_pairs!(d5_a_rename_is_told_from_a_drop_and_an_add: to_postgres(Postgres, Postgres), on_mysql(Postgres, MySql));
on_pairs!(tables_are_made_renamed_swapped_and_dropped: to_postgres(Postgres, Postgres), to_mariadb(Postgres, MariaDb));
on_pairs!(types_and_unique_indexes_are_followed: to_postgres(Postgres, Postgres), to_mariadb(Postgres, MariaDb));

const TABLES: &str =
    "CREATE TABLE t (id int PRIMARY KEY, v int, s varchar(5)); INSERT INTO t VALUES (1, 1, 'a'), (2, 2, 'b');
                      CREATE TABLE other (id int PRIMARY KEY)";

async fn d4_old_rows_get_a_constant_and_otherwise_a_copy(from: Engine, to: Engine) {
    let pair = Pair::new(from, to, TABLES).await;
    for (sql, is_copied) in [
        ("ALTER TABLE t ADD c int DEFAULT 9; INSERT INTO t VALUES (3, 3, 'c', 4)", false),
        (r"ALTER TABLE t ADD q text NOT NULL DEFAULT 'it''s \ é'; ALTER TABLE t ALTER q SET DEFAULT 'later'", false),
        ("ALTER TABLE t ADD d date DEFAULT '2020-02-29', ADD n numeric(9,2) DEFAULT 1.25, ADD z int", false),
        ("ALTER TABLE t ALTER s TYPE varchar(30); UPDATE t SET s = 'more than five' WHERE id = 1", false),
        ("ALTER TABLE t ADD r int DEFAULT random() * 1e6", true),
        ("ALTER TABLE t ALTER v TYPE bigint USING v * 10; INSERT INTO t (id, v) VALUES (4, 1e12)", true),
        // The Relation message stays as it was.
        ("ALTER TABLE t ALTER v TYPE bigint USING v + 1", true),
        ("ALTER TABLE t ALTER c TYPE text USING 'c' || c", true),
    ] {
        pair.expect(sql, false, is_copied).await;
    }
    pair.expect("VACUUM FULL t", false, false).await;
    pair.run("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, v); INSERT INTO t (id, v) VALUES (1, 0)")
        .await;
    pair.run("UPDATE t SET z = 5 WHERE v = 0").await;
    pair.assert_mirrored("a new key").await;
    pair.finish().await;
}

async fn d5_a_rename_is_told_from_a_drop_and_an_add(from: Engine, to: Engine) {
    let pair = Pair::new(from, to, TABLES).await;
    pair.expect("ALTER TABLE t RENAME v TO w; INSERT INTO t VALUES (3, 3)", false, false).await;
    let twice = "BEGIN; INSERT INTO t VALUES (4, 4); ALTER TABLE t RENAME w TO x; INSERT INTO t VALUES (5, 5); COMMIT;
                 ALTER TABLE t RENAME x TO v; UPDATE t SET v = -v WHERE id = 4";
    pair.expect(twice, true, false).await;
    pair.expect("ALTER TABLE t RENAME v TO p; ALTER TABLE t RENAME s TO v; ALTER TABLE t RENAME p TO s", true, false)
        .await;
    pair.expect("ALTER TABLE t DROP s", false, false).await;
    // Its rows look as they would after a rename.
    pair.expect("ALTER TABLE t DROP v, ADD w varchar(5); INSERT INTO t VALUES (6, 'f')", true, true).await;
    assert_eq!(pair.target.lines("SELECT count(w) FROM t").await, ["1"]);
    pair.finish().await;
}

async fn types_and_unique_indexes_are_followed(from: Engine, to: Engine) {
    let setup = "CREATE TYPE mood AS ENUM ('a', 'b'); CREATE TYPE place AS (x int, y int); CREATE TABLE other (id int PRIMARY KEY);
                 CREATE TABLE t (id int PRIMARY KEY, e mood, u int UNIQUE, w int UNIQUE); INSERT INTO t VALUES (1, 'a', 1, 1), (2, 'b', 2, 2)";
    let pair = Pair::new(from, to, setup).await;
    let rename = |old, new| format!("ALTER TYPE mood RENAME VALUE '{old}' TO '{new}';");
    let add =
        |label, id| format!("ALTER TYPE mood ADD VALUE '{label}'; COMMIT; INSERT INTO t VALUES ({id}, '{label}');");
    pair.expect(&add("c", 3), true, false).await;
    pair.expect(&(rename("a", "p") + &rename("b", "a") + &rename("p", "b")), true, true).await;
    pair.expect(&(add("d", 4) + &rename("d", "e")), true, true).await;
    pair.expect("ALTER TABLE t DROP CONSTRAINT t_u_key; INSERT INTO t VALUES (5, 'a', 1)", false, false).await;
    pair.run("ALTER TABLE t RENAME TO r; ALTER INDEX t_w_key RENAME TO renamed").await;
    pair.run("ALTER TABLE r DROP CONSTRAINT renamed; INSERT INTO r VALUES (6, 'a', 1, 1)").await;
    pair.assert_mirrored("both unique indexes are dropped").await;
    pair.run("ALTER TABLE r ADD at place; UPDATE r SET at = (7, 8)").await;
    pair.run("ALTER TYPE place DROP ATTRIBUTE x").await;
    assert!(!pair.target.lines("SELECT at FROM r").await.concat().contains('7'));
    pair.finish().await;
}

async fn tables_are_made_renamed_swapped_and_dropped(from: Engine, to: Engine) {
    let pair = Pair::new(from, to, TABLES).await;
    pair.mark("t").await;
    pair.run("ALTER TABLE t RENAME TO u; INSERT INTO u VALUES (3, 3)").await;
    assert!(!pair.was_copied("u").await);
    for sql in [
        "ALTER TABLE u RENAME TO t",
        "CREATE TABLE fresh (LIKE t INCLUDING ALL); INSERT INTO fresh SELECT id, v * 2 FROM t; ALTER TABLE fresh ADD n int",
        "ALTER TABLE t RENAME TO old; ALTER TABLE fresh RENAME TO t; INSERT INTO t VALUES (9, 9, 'i', 9)",
        "ALTER TABLE t RENAME TO p; ALTER TABLE old RENAME TO t; ALTER TABLE p RENAME TO old; DELETE FROM old WHERE id = 1",
        "UPDATE old SET v = 0; DROP TABLE old",
        "DROP TABLE t; CREATE TABLE t (k text PRIMARY KEY); INSERT INTO t VALUES ('again')",
        "CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY HASH (id);
         CREATE SCHEMA parts; CREATE TABLE parts.p0 PARTITION OF parted FOR VALUES WITH (MODULUS 1, REMAINDER 0); INSERT INTO parted VALUES (1)",
        "ALTER TABLE parted ADD c int DEFAULT 7; INSERT INTO parted VALUES (2, 2)",
    ] {
        pair.run(sql).await;
        pair.assert_mirrored(sql).await;
    }
    pair.finish().await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_quiet_table_is_followed_unasked() {
    let pair = Pair::new(Engine::Postgres, Engine::Postgres, TABLES).await;
    pair.source.execute("ALTER TABLE t ADD c int DEFAULT 9; DROP TABLE other").await;
    let columns = "SELECT table_name, count(*) FROM information_schema.columns WHERE table_schema = 'shop' GROUP BY 1";
    eventually("both changes arrive", async || (pair.target.lines(columns).await == ["t,4"]).then_some(())).await;
    pair.assert_mirrored("a poll").await;
    assert_eq!(pair.runtime.status(FEED).unwrap().error, None);
    pair.finish().await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn editions_outlast_the_process_and_are_read_once_more_before_it_ends() {
    let ((source, target), folder) = (Db::pair(Engine::Postgres, Engine::Postgres).await, tempfile::tempdir().unwrap());
    for sql in [TABLES, "ALTER TABLE t RENAME v TO w", "ALTER TABLE t ALTER w TYPE int USING w * 10; DROP TABLE other"]
    {
        source.execute(sql).await;
        run_until_caught_up(&source, &target, folder.path()).await;
        assert_eq!(target.contents().await, source.contents().await, "{sql}");
    }
}

/// C2. It ends just as the table is being taken on.
#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_new_table_is_not_made_before_the_changefeed_has_it() {
    let ((source, target), folder) = (Db::pair(Engine::Postgres, Engine::Postgres).await, tempfile::tempdir().unwrap());
    source.execute(TABLES).await;
    let process = Process::start(command(&source, &target, folder.path())).ready().await;
    // Each table takes a while, so the first is made long before the last.
    source.execute(&String::from_iter((0..20).map(|n| format!("CREATE TABLE n{n} (id int PRIMARY KEY);")))).await;
    let made = "SELECT tablename FROM pg_tables WHERE schemaname = 'shop' AND tablename LIKE 'n%'";
    eventually("one of them is made", async || target.lines(made).await.pop()).await;
    process.signal(libc::SIGKILL).await;
    let change = |n| if n % 2 == 0 { format!("DROP TABLE n{n};") } else { format!("ALTER TABLE n{n} ADD c int;") };
    source.execute(&String::from_iter((0..20).map(change))).await;
    run_until_caught_up(&source, &target, folder.path()).await;
    assert_eq!(target.contents().await, source.contents().await);
}
