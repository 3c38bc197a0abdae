//! Folding changes must give what applying them one by one would.

use super::{Db, Engine, FEED, assert_same, at_once, cases, changefeed, on_each, start, try_catch_up};

on_each!(
    unique_keys_keyless_rows_and_collations_come_out_right,
    the_targets_own_values_and_triggers_stay_out_of_it,
    names_and_values_stay_text
);

/// Q2, Q3 and Q4.
async fn unique_keys_keyless_rows_and_collations_come_out_right(engine: Engine) {
    let (source, target) = Db::pair(engine, engine).await;
    let tables = "CREATE TABLE seats (id int PRIMARY KEY, seat int UNIQUE);
                  CREATE TABLE noted (id int PRIMARY KEY, seat int UNIQUE);
                  CREATE TABLE words (word varchar(9) PRIMARY KEY, n int);
                  CREATE TABLE bag (a int, b varchar(9), f real);
                  CREATE TABLE parent (id int PRIMARY KEY, v int UNIQUE)";
    source.execute(tables).await;
    target.execute(&format!("{tables}; ALTER TABLE noted ADD note varchar(9) DEFAULT 'new'")).await;
    target.execute("CREATE TABLE child (id int, FOREIGN KEY (id) REFERENCES parent (id) ON DELETE CASCADE)").await;
    if source.is_postgres() {
        source.execute("ALTER TABLE bag REPLICA IDENTITY FULL").await;
    }
    let runtime = start(changefeed(&source, &target.privileged_uri())).await;
    let fill = "INSERT INTO seats VALUES (1, 10), (2, 20), (3, 30); INSERT INTO noted SELECT * FROM seats; INSERT INTO parent VALUES (1, 1);
                INSERT INTO words VALUES ('a', 1), ('b', 2); INSERT INTO bag VALUES (1, NULL, 0.1), (1, NULL, 0.1), (2, 'x', 1), (2, 'X', 1)";
    at_once(&runtime, &source, fill).await.unwrap();
    target.execute("UPDATE noted SET note = 'kept'; INSERT INTO child VALUES (1)").await;

    let swap =
        "UPDATE t SET seat = 0 WHERE id = 1; UPDATE t SET seat = 10 WHERE id = 2; UPDATE t SET seat = 20 WHERE id = 1;
                UPDATE t SET id = 4 WHERE id = 3; UPDATE t SET id = 3 WHERE id = 2; UPDATE t SET id = 2 WHERE id = 1;";
    let (one_of, exactly_x) = match engine {
        Engine::Postgres => ("ctid = (SELECT min(ctid) FROM bag WHERE a = 1)", "b = 'X'"),
        _ => ("a = 1 LIMIT 1", "HEX(b) = '58'"),
    };
    let work = format!(
        "{}{} DELETE FROM words WHERE word = 'a'; INSERT INTO words VALUES ('A', 3); UPDATE words SET word = 'B' WHERE word = 'b';
         INSERT INTO words VALUES ('c', 4); UPDATE words SET n = n + 1; DELETE FROM words WHERE word = 'c'; INSERT INTO words VALUES ('c', 9);
         DELETE FROM bag WHERE {one_of}; UPDATE bag SET a = 3 WHERE {exactly_x}; UPDATE parent SET v = 2",
        swap.replace(" t ", " seats "),
        swap.replace(" t ", " noted ")
    );
    at_once(&runtime, &source, &work).await.unwrap();
    assert_same(&source, &target, &["seats", "words", "bag", "parent"]).await;
    assert_eq!(target.lines("SELECT * FROM noted").await, ["2,20,kept", "3,10,kept", "4,30,kept"]);
    assert_eq!(
        (target.lines("SELECT * FROM child").await, target.lines("SELECT a FROM bag").await),
        (vec!["1".into()], vec!["1".into(), "2".into(), "3".into()])
    );

    at_once(&runtime, &source, "INSERT INTO words VALUES ('d', 1); TRUNCATE words; INSERT INTO words VALUES ('e', 1)")
        .await
        .unwrap();
    assert_eq!((target.lines("SELECT word FROM words").await, runtime.faults(FEED).len()), (vec!["e".into()], 0));
    runtime.shutdown().await.unwrap();
}

/// Q5, and P6 on the target.
async fn the_targets_own_values_and_triggers_stay_out_of_it(engine: Engine) {
    let (source, target) = Db::pair(engine, engine).await;
    let (table, trigger, unchanged) = match engine {
        Engine::Postgres => (
            "CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, v int, twice int GENERATED ALWAYS AS (v * 2) STORED, body text);
             ALTER TABLE t ALTER body SET STORAGE EXTERNAL",
            "CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN new.v = new.v + 100; RETURN new; END $$;
             CREATE TRIGGER bump BEFORE INSERT OR UPDATE ON t FOR EACH ROW EXECUTE FUNCTION bump()",
            "UPDATE t SET id = DEFAULT WHERE v = 2",
        ),
        _ => (
            "CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, v int, twice int AS (v * 2) STORED, body text,
                             at timestamp(6) DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6))",
            "CREATE TRIGGER bump BEFORE UPDATE ON t FOR EACH ROW IF @tidemill IS NULL THEN SET new.v = new.v + 100; END IF",
            "SET binlog_row_image = NOBLOB; UPDATE t SET id = 0 WHERE v = 2",
        ),
    };
    source.execute(table).await;
    target.execute(&format!("{table}; {trigger}")).await;
    let runtime = start(changefeed(&source, &target.privileged_uri())).await;
    at_once(
        &runtime,
        &source,
        "INSERT INTO t (v, body) VALUES (1, REPEAT('long', 5000)), (5, 'short'), (7, REPEAT('more', 5000))",
    )
    .await
    .unwrap();
    at_once(&runtime, &source, &format!("UPDATE t SET v = v + 1; {unchanged}; UPDATE t SET v = 9 WHERE v = 2"))
        .await
        .unwrap();
    assert_same(&source, &target, &["t"]).await;
    assert_eq!(target.lines("SELECT twice, LENGTH(body) FROM t").await, ["12,5", "16,20000", "18,20000"]);
    runtime.shutdown().await.unwrap();
}

async fn names_and_values_stay_text(engine: Engine) {
    let (source, target) = Db::pair(Engine::Postgres, engine).await;
    let (table, column) = (r#"a`b"c'; DROP TABLE x; --"#, r#"?\ "%s" `é`"#);
    let quote = |name: &str, mark: &str| format!("{mark}{}{mark}", name.replace(mark, &mark.repeat(2)));
    let (t, c) = (quote(table, "\""), quote(column, "\""));
    source.execute(&format!("CREATE TABLE {t} ({c} text PRIMARY KEY, v text)")).await;
    let runtime = start(changefeed(&source, &target.uri())).await;
    let values = r"(E'\\''); --', E'\\.\n\\N\t\r'), ('''', '\N'), ('a', 'x'), ('A', '?'), ('a ', '')";
    at_once(&runtime, &source, &format!("INSERT INTO {t} VALUES {values}")).await.unwrap();
    at_once(&runtime, &source, &format!("UPDATE {t} SET v = v || {c}; DELETE FROM {t} WHERE {c} IN ('''', 'a')"))
        .await
        .unwrap();
    let rows =
        target.lines(&format!("SELECT * FROM {}", quote(table, if target.is_postgres() { "\"" } else { "`" }))).await;
    assert_eq!((rows.len(), rows), (3, source.lines(&format!("SELECT * FROM {t}")).await));
    runtime.shutdown().await.unwrap();
}

mod cascades_that_the_log_lacks_are_carried_out {
    super::cases!(super::cascades: on_mysql(MySql, MariaDb), from_mariadb_to_postgres(MariaDb, Postgres));
}

/// M5.
async fn cascades(from: Engine, to: Engine) {
    let (source, target) = Db::pair(from, to).await;
    let tables = "CREATE TABLE shops (id int PRIMARY KEY, code varbinary(9) UNIQUE);
        CREATE TABLE orders (shop int, n int, PRIMARY KEY (shop, n), FOREIGN KEY (shop) REFERENCES shops (id) ON DELETE CASCADE ON UPDATE CASCADE);
        CREATE TABLE items (id int PRIMARY KEY, shop int, n int, FOREIGN KEY (shop, n) REFERENCES orders (shop, n) ON DELETE CASCADE ON UPDATE CASCADE);
        CREATE TABLE signs (id int PRIMARY KEY, code varbinary(9), FOREIGN KEY (code) REFERENCES shops (code) ON DELETE SET NULL ON UPDATE SET NULL);
        CREATE TABLE tree (name varchar(9) PRIMARY KEY, up varchar(9), FOREIGN KEY (up) REFERENCES tree (name) ON DELETE CASCADE);
        CREATE TABLE alone (id int PRIMARY KEY)";
    source.execute(tables).await;
    let runtime = tidemill::Runtime::builder().ephemeral().start().await.unwrap();
    let error = runtime.create(changefeed(&source, &target.uri()).tables(["shop.items"])).await.unwrap_err();
    assert!(error.remedy().contains("include shop.orders"), "{error}");
    runtime.create(changefeed(&source, &target.uri()).ordering(tidemill::Ordering::Key)).await.unwrap();

    let work = "INSERT INTO shops VALUES (1, 'one'), (2, 'two'), (3, 'three'), (4, 'four'); INSERT INTO signs SELECT * FROM shops;
        INSERT INTO orders VALUES (1, 1), (1, 2), (2, 1), (4, 1); INSERT INTO items VALUES (1, 1, 1), (2, 1, 2), (3, 2, 1), (4, NULL, 1), (5, 4, 1);
        INSERT INTO tree VALUES ('a', NULL), ('b''', 'a'), ('c', 'b'''), ('d', 'Ç'), ('e', NULL);
        DELETE FROM shops WHERE id = 1; UPDATE shops SET id = 20 WHERE id = 2; UPDATE shops SET code = 'drei' WHERE id = 3;
        DELETE FROM tree WHERE name = 'a'; INSERT INTO shops VALUES (1, 'eins'); INSERT INTO orders VALUES (1, 2);
        SET foreign_key_checks = 0; DELETE FROM shops WHERE id = 4";
    source.execute(work).await;
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["orders", "items", "tree", "signs WHERE code IS NULL"]).await;
    assert_eq!(target.lines("SELECT * FROM items").await, ["3,20,1", "4,NULL,1", "5,4,1"]);
    let mut sizes = Vec::from_iter(runtime.spans(FEED).iter().map(|span| span.tables.len()));
    sizes.sort_unstable();
    assert_eq!(sizes, [1, 1, 4]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn rules_apply_within_one_database_and_rows_from_before_the_start_are_added() {
    let db = Db::new(Engine::Postgres).await;
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, v int, secret text); INSERT INTO t VALUES (1, 1, 'x'), (2, 2, 'x')",
    )
    .await;
    let settings = "filter.event-filters = [{ matcher = ['shop.t'], ignore-event = ['delete'] }]
                    sink.column-selectors = [{ matcher = ['shop.t'], columns = ['!secret'] }]
                    sink.dispatchers = [{ matcher = ['shop.*'], target-schema = 'archive' }]";
    let runtime = start(changefeed(&db, &db.uri()).settings(settings)).await;
    let work = "UPDATE t SET v = 10 WHERE id = 1; INSERT INTO t VALUES (3, 3), (4, 4); DELETE FROM t; INSERT INTO t VALUES (3, 30)";
    at_once(&runtime, &db, work).await.unwrap();
    assert_eq!(db.lines("SELECT * FROM archive.t").await, ["1,10", "3,30", "4,4"]);
    runtime.remove(FEED).await.unwrap();
    assert_eq!(db.lines("SELECT count(*) FROM tidemill.progress").await, ["0"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn triggers_for_replicas_see_the_order_across_tables_and_a_key_may_move_onto_a_kept_row() {
    let (source, target) = Db::pair(Engine::Postgres, Engine::Postgres).await;
    let tables = "CREATE TABLE a (id int PRIMARY KEY, v int); CREATE TABLE b (LIKE a INCLUDING ALL)";
    source.execute(tables).await;
    let watch = "CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN new.v := count(*) FROM shop.a; RETURN new; END';
                 CREATE TRIGGER x BEFORE INSERT ON b FOR EACH ROW EXECUTE FUNCTION tally(); ALTER TABLE b ENABLE ALWAYS TRIGGER x";
    target.execute(&format!("{tables}; {watch}")).await;
    let runtime = start(changefeed(&source, &target.uri())).await;
    let work =
        "INSERT INTO a VALUES (1, 1); INSERT INTO b VALUES (1); INSERT INTO a VALUES (2, 2); INSERT INTO b VALUES (2)";
    at_once(&runtime, &source, work).await.unwrap();
    assert_eq!(target.lines("TABLE b").await, ["1,1", "2,2"]);
    runtime.shutdown().await.unwrap();

    let archive = "filter.event-filters = [{ matcher = ['shop.a'], ignore-event = ['delete'] }]";
    let runtime = start(changefeed(&source, &target.uri()).settings(archive)).await;
    at_once(&runtime, &source, "DELETE FROM a WHERE id = 1; UPDATE a SET id = 1").await.unwrap();
    assert_eq!(target.lines("TABLE a").await, ["1,2"]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn tables_are_made_for_long_keys_and_for_labels_that_are_garbled_on_mysql() {
    let ((postgres, source), target) =
        tokio::join!(Db::pair(Engine::Postgres, Engine::MySql), Db::new(Engine::MariaDb));
    postgres.execute("CREATE TABLE long_key (a text, b uuid, c uuid, PRIMARY KEY (a, b, c))").await;
    source.execute("CREATE TABLE votes (id int PRIMARY KEY, vote enum('👍', '👎'))").await;
    for (source, table, values) in
        [(postgres, "long_key", "'a', gen_random_uuid(), gen_random_uuid()"), (source, "votes", "1, 2")]
    {
        let runtime = start(changefeed(&source, &target.uri())).await;
        at_once(&runtime, &source, &format!("INSERT INTO {table} VALUES ({values})")).await.unwrap();
        assert_same(&source, &target, &[table]).await;
        runtime.shutdown().await.unwrap();
    }
}
