//! A partitioned table is one table, or is reported broken.

use tidemill::ErrorKind::{NeedsCopy, Prerequisite};
use tidemill::Source;

use super::reader::{Feed, assert_error, changes, copy, database, lines, source};
use crate::support::postgres::Database;

/// `p2` has its columns in another order, and `p3` has a partition of its own.
const TREE: &str = "
    CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
    CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (10) TO (20);
    CREATE TABLE p2 (v text, id int NOT NULL); ALTER TABLE p ATTACH PARTITION p2 FOR VALUES FROM (20) TO (30);
    CREATE TABLE p3 PARTITION OF p FOR VALUES FROM (30) TO (40) PARTITION BY HASH (id);
    CREATE TABLE p30 PARTITION OF p3 FOR VALUES WITH (MODULUS 1, REMAINDER 0)";
const CREATE: &str = "CREATE TABLE p4 PARTITION OF p FOR VALUES FROM (40) TO (50)";
const ATTACH: &str = "ALTER TABLE p ATTACH PARTITION p4 FOR VALUES FROM (40) TO (50)";

/// Reads `p` through our own publication, or through the user's with these clauses.
async fn feed(publication: Option<&str>) -> (Database, Feed) {
    let db = database(TREE).await;
    let mut uri = db.uri();
    if let Some(clauses) = publication {
        db.execute(&format!("CREATE PUBLICATION theirs FOR TABLE {clauses}")).await;
        uri += "?publication=theirs";
    }
    let feed = Feed::start_on(source(&uri), &["p"]).await;
    (db, feed)
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn partitions_appear_as_their_root_under_any_publication() {
    for publication in [None, Some("p"), Some("p WITH (publish_via_partition_root)"), Some("p1, p2, p30")] {
        let (db, mut feed) = feed(publication).await;
        db.execute("INSERT INTO p VALUES (10, 'a'), (20, 'b'), (30, 'c'); UPDATE p SET id = 11 WHERE id = 20").await;
        let rows = ["read p (*id=10 v='a')", "read p (*id=11 v='b')", "read p (*id=30 v='c')"];
        assert_eq!(copy(&feed.source, "p").await, rows);
        db.execute("TRUNCATE p").await;
        let events = feed.events().await;
        let expected = [
            "insert p (*id=10 v='a')",
            "insert p (*id=20 v='b')",
            "insert p (*id=30 v='c')",
            "delete p (*id=20 v=Absent)",
            "insert p (*id=11 v='b')",
            "truncate p",
        ];
        assert_eq!(lines(&events), expected, "{publication:?}");
        let first = changes(&events).next().unwrap().table();
        assert_eq!(first.id, feed.captures[0].table);
        assert!(changes(&events).all(|change| std::ptr::eq(change.table(), first)));
        assert_eq!(feed.audit().await, []);
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn the_copy_and_the_stream_agree_on_row_filters_and_column_lists() {
    if database("").await.version().await < 15 {
        // The server has neither.
        return;
    }
    for (publication, rows) in [
        ("p (id) WHERE (id % 2 = 0) WITH (publish_via_partition_root)", &["p (*id=10)", "p (*id=20)"][..]),
        ("p, p1 WHERE (id > 10)", &["p (*id=11 v='x')", "p (*id=20 v='x')", "p (*id=21 v='x')"]),
    ] {
        let (db, mut feed) = feed(Some(publication)).await;
        db.execute("INSERT INTO p VALUES (10, 'x'), (11, 'x'), (20, 'x'), (21, 'x')").await;
        let expected = |op| rows.iter().map(|row| format!("{op} {row}")).collect::<Vec<_>>();
        assert_eq!(feed.lines().await, expected("insert"));
        assert_eq!(copy(&feed.source, "p").await, expected("read"));
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_new_empty_partition_breaks_nothing() {
    for statements in [
        &[CREATE, "INSERT INTO p VALUES (40, 'n')"][..],
        &[&format!("{CREATE}; INSERT INTO p VALUES (40, 'n')")],
        &["CREATE TABLE p4 (LIKE p)", ATTACH, "INSERT INTO p VALUES (40, 'n')"],
        &[&format!("CREATE TABLE p4 (LIKE p); {ATTACH}; INSERT INTO p VALUES (40, 'n')")],
    ] {
        let (db, mut feed) = feed(None).await;
        // It is read after the partition has come, which it cannot have covered.
        db.execute("TRUNCATE p").await;
        for statement in statements {
            db.execute(statement).await;
        }
        assert_eq!(feed.lines().await, ["truncate p", "insert p (*id=40 v='n')"], "{statements:?}");
        assert_eq!(feed.audit().await, [], "{statements:?}");
        db.execute("DROP TABLE p4").await;
        feed.assert_broken(NeedsCopy, &["public.p4", "detached or dropped"]).await;
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn rows_that_come_or_go_with_a_partition_break_the_table_by_name() {
    let filled = "CREATE TABLE p4 (LIKE p); INSERT INTO p4 VALUES (40)";
    let subtree = "CREATE TABLE p4 (LIKE p) PARTITION BY LIST (id); CREATE TABLE p40 PARTITION OF p4 DEFAULT;
                   INSERT INTO p4 VALUES (40)";
    let detach = "ALTER TABLE p DETACH PARTITION p1";
    for (statements, words) in [
        (&[filled, ATTACH][..], "partition public.p4 joined public.p with rows"),
        (&[&format!("{filled}; {ATTACH}")], "partition public.p4 joined"),
        (&[subtree, ATTACH], "partition public.p4 joined"),
        (&[detach], "partition public.p1 of public.p was detached"),
        (&[detach, "ALTER TABLE p ATTACH PARTITION p1 FOR VALUES FROM (10) TO (20)"], "public.p1"),
        (&["DROP TABLE p30"], "public.p30"),
        (&["ALTER TABLE p1 SET UNLOGGED"], "partition public.p1 of public.p is unlogged"),
        (&["CREATE TABLE top (LIKE p) PARTITION BY LIST (id); ALTER TABLE top ATTACH PARTITION p DEFAULT"], "another"),
    ] {
        let (db, mut feed) = feed(None).await;
        for statement in statements {
            db.execute(statement).await;
        }
        feed.assert_broken(NeedsCopy, &[words]).await;
    }
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_partition_that_comes_and_goes_between_audits_is_noticed() {
    let (db, mut feed) = feed(None).await;
    db.execute(&format!("{CREATE}; INSERT INTO p VALUES (40, 'n')")).await;
    assert_eq!(feed.lines().await, ["insert p (*id=40 v='n')"]);
    db.execute("DROP TABLE p4").await;
    feed.assert_broken(NeedsCopy, &["public.p4"]).await;

    feed.add(&["p"]).await;
    db.execute(&format!("{CREATE}; INSERT INTO p VALUES (40, 'n'); DROP TABLE p4")).await;
    assert_eq!(feed.audit().await, []);
    let lines = feed.lines().await;
    assert!(lines.iter().any(|line| line.starts_with("NeedsCopy: partition public.p4 of public.p was")), "{lines:?}");
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn the_rows_of_a_dropped_root_still_arrive_under_its_name() {
    let (db, mut feed) = feed(None).await;
    db.execute("INSERT INTO p VALUES (10, 'a')").await;
    db.execute("DROP TABLE p").await;
    feed.restart(&db.uri()).await;
    assert_eq!(feed.audit().await, []);
    assert_eq!(feed.lines().await, ["insert p (*id=10 v='a')"]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_dropped_partitions_rows_have_the_order_and_the_defaults_of_the_roots_key() {
    let db = database(
        "CREATE TABLE p (a int DEFAULT 7, b int, PRIMARY KEY (b, a)) PARTITION BY LIST (a);
         CREATE TABLE p1 PARTITION OF p DEFAULT",
    )
    .await;
    let mut feed = Feed::start(&db, &["p"]).await;
    db.execute("INSERT INTO p VALUES (1, 2); DROP TABLE p1").await;
    let events = feed.events().await;
    let columns = changes(&events).next().unwrap().table().columns.iter();
    let declared: Vec<_> =
        columns.map(|column| (column.declared.key_rank, column.declared.default.as_deref())).collect();
    assert_eq!(declared, [(1, Some("7")), (0, None)]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn truncating_some_partitions_is_never_silent() {
    let (db, mut ours) = feed(None).await;
    db.execute("INSERT INTO p VALUES (10, 'a')").await;
    db.execute("TRUNCATE p1, p2").await;
    let lines = ours.lines().await;
    assert_eq!((lines.len(), lines[0].as_str()), (2, "insert p (*id=10 v='a')"));
    assert!(lines[1].starts_with("NeedsCopy: some partitions of public.p were truncated and public.p30 was not"));

    let (db, mut theirs) = feed(Some("p WITH (publish_via_partition_root)")).await;
    db.execute("TRUNCATE p1").await;
    theirs.assert_broken(NeedsCopy, &["partition public.p1 was truncated"]).await;

    db.execute("ALTER TABLE p REPLICA IDENTITY FULL").await;
    let obstacle = theirs.source.tables().await.unwrap().remove(0).obstacle.unwrap();
    assert_error(&obstacle, Prerequisite, &["differ in replica identity"]);
}
