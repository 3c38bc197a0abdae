//! Which tables are published, from when, and how a break in that is found.

use std::time::Duration;

use tidemill::ErrorKind::{Config, Denied, NeedsCopy, Prerequisite, Unavailable};
use tidemill::Source;

use super::reader::{Feed, TABLE, assert_error, changes, confirmed, copy, database, line, source, source_of, table_id};
use crate::support::eventually;
use crate::support::postgres::{PrivateServer, column};

const PUBLISHED: &str = "SELECT relname FROM pg_publication_rel JOIN pg_class c ON c.oid = prrelid ORDER BY 1";

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn only_the_users_own_logged_tables_are_listed() {
    let db = database(&format!(
        "{TABLE}; CREATE TABLE child () INHERITS (t); CREATE UNLOGGED TABLE scratch (); CREATE TEMP TABLE brief ();
         CREATE VIEW seen AS SELECT; CREATE MATERIALIZED VIEW kept AS SELECT;
         CREATE TABLE p (id int PRIMARY KEY) PARTITION BY HASH (id);
         CREATE TABLE p0 PARTITION OF p FOR VALUES WITH (MODULUS 1, REMAINDER 0);
         CREATE SCHEMA tidemill; CREATE TABLE tidemill.progress ();
         CREATE EXTENSION hstore; CREATE TABLE bundled (); ALTER EXTENSION hstore ADD TABLE bundled"
    ))
    .await;
    let mut feed = Feed::start(&db, &["t"]).await;
    let names: Vec<_> = feed.source.tables().await.unwrap().iter().map(|table| table.name.to_string()).collect();
    assert_eq!(names, ["public.child", "public.p", "public.t"]);
    db.execute("INSERT INTO child VALUES (1, 1); UPDATE child SET v = 2").await;
    assert_eq!(feed.lines().await, [""; 0], "a keyless heir is not published with its parent");
    assert_eq!(copy(&feed.source, "t").await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_table_that_publishing_would_harm_is_refused_with_its_fix() {
    let db = database(
        "CREATE TABLE keyless (id int); CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);
         CREATE TABLE mute (id int PRIMARY KEY); ALTER TABLE mute REPLICA IDENTITY NOTHING;
         CREATE TABLE unindexed (id int NOT NULL); CREATE UNIQUE INDEX u ON unindexed (id);
         ALTER TABLE unindexed REPLICA IDENTITY USING INDEX u; DROP INDEX u;
         CREATE TABLE generated (id int, g int GENERATED ALWAYS AS (id * 2) STORED, PRIMARY KEY (id, g));
         CREATE TABLE bare (id int) PARTITION BY LIST (id);
         CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p DEFAULT;
         ALTER TABLE p1 REPLICA IDENTITY NOTHING;
         CREATE TABLE q (id int) PARTITION BY LIST (id); CREATE TABLE q1 PARTITION OF q (PRIMARY KEY (id)) DEFAULT",
    )
    .await;
    db.as_superuser("CREATE TABLE theirs (id int PRIMARY KEY)").await;
    let mut cases = vec![
        ("keyless", Prerequisite, "ALTER TABLE \"public\".\"keyless\" ADD PRIMARY KEY"),
        ("deferred", Prerequisite, "deferrable"),
        ("mute", Prerequisite, "NOTHING"),
        ("unindexed", Prerequisite, "lost the index"),
        ("bare", Prerequisite, "no partitions yet"),
        ("p", Prerequisite, "partition public.p1"),
        ("q", Prerequisite, "key of its own"),
        ("theirs", Denied, "OWNER TO"),
    ];
    cases.extend((db.version().await < 18).then_some(("generated", Prerequisite, "generated column g")));
    let source = source(&db.uri());
    let tables = source.tables().await.unwrap();
    for (name, kind, words) in cases {
        let table = tables.iter().find(|table| table.name.table == name).unwrap();
        assert_error(table.obstacle.as_ref().expect(name), kind, &[name, words]);
        assert_eq!(source.capture(&[table.id]).await.err(), table.obstacle);
    }
    assert_eq!((db.slots().await, db.publications().await), (vec![], vec![]));
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn an_audit_finds_a_break_even_if_it_was_undone() {
    let db = database(&format!("{TABLE}; CREATE TABLE other (id int PRIMARY KEY)")).await;
    let mut feed = Feed::start(&db, &[]).await;
    let all = "publish = 'insert, update, delete, truncate'";
    for (statements, words) in [
        ("ALTER PUBLICATION @ DROP TABLE t", "no longer carries"),
        ("ALTER PUBLICATION @ DROP TABLE t; ALTER PUBLICATION @ ADD TABLE t", "removed or replaced"),
        ("ALTER PUBLICATION @ SET (publish = 'insert')", "no longer carries"),
        (&format!("ALTER PUBLICATION @ SET (publish = 'insert'); ALTER PUBLICATION @ SET ({all})"), "options"),
        ("DROP PUBLICATION @; CREATE PUBLICATION @ FOR TABLE t", "created again"),
        ("DROP PUBLICATION @", "was dropped"),
    ] {
        feed.add(&["t"]).await;
        assert_eq!(feed.audit().await, []);
        db.execute(&statements.replace('@', &db.publications().await[0])).await;
        feed.assert_broken(NeedsCopy, &["public.t", words]).await;
    }

    // None of this is a break, and a table that no capture lists goes.
    feed.add(&["t", "other"]).await;
    db.execute("ALTER TABLE t RENAME TO u; TRUNCATE u; ALTER TABLE u ADD w int, REPLICA IDENTITY FULL").await;
    db.execute("VACUUM FULL").await;
    feed.captures.pop();
    assert_eq!(feed.audit().await, []);
    assert_eq!(db.column(PUBLISHED).await, ["u"]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_locked_table_neither_stalls_the_application_nor_fails_the_audit() {
    let db = database(&format!("{TABLE}; CREATE TABLE other (id int PRIMARY KEY)")).await;
    let mut feed = Feed::start(&db, &["t"]).await;
    let maintenance = db.connect().await;
    column(&maintenance, "BEGIN; LOCK t, other IN SHARE UPDATE EXCLUSIVE MODE").await;
    let other = table_id(&feed.source, "other").await;
    assert_error(&feed.source.capture(&[other]).await.unwrap_err(), Unavailable, &["VACUUM"]);
    feed.captures.clear();
    assert_eq!((feed.audit().await, db.column(PUBLISHED).await), (vec![], vec!["t".to_owned()]));
    column(&maintenance, "COMMIT").await;
    assert_eq!((feed.audit().await, db.column(PUBLISHED).await), (vec![], vec![]));
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_transaction_that_is_open_while_its_table_is_added_lies_below_the_capture() {
    let db = database(&format!("{TABLE}; CREATE TABLE late (id int PRIMARY KEY)")).await;
    let mut feed = Feed::start(&db, &["t"]).await;
    feed.live().await;
    let writer = db.connect().await;
    column(&writer, "BEGIN; INSERT INTO late VALUES (1)").await;
    let finish = async {
        eventually("it is published", async || (db.column(PUBLISHED).await.len() == 2).then_some(())).await;
        column(&writer, "INSERT INTO late VALUES (2); SELECT pg_sleep(0.3); COMMIT").await;
    };
    tokio::join!(feed.add(&["late"]), finish);
    db.execute("INSERT INTO late VALUES (3)").await;
    let (since, events) = (feed.captures[1].since, feed.events().await);
    let above: Vec<_> = changes(&events).filter(|change| change.position() > since).map(line).collect();
    assert_eq!(above, ["insert late (*id=3)"]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_transaction_that_stays_open_is_named_and_leaves_nothing_behind() {
    let server = PrivateServer::start(&[]).await;
    let (running, fresh) = (server.database().await, server.database().await);
    running.execute(TABLE).await;
    fresh.execute(TABLE).await;
    let sources = [Feed::start(&running, &[]).await.source, source(&fresh.uri())];
    let pid = running.column("BEGIN; INSERT INTO t VALUES (1); SELECT pg_backend_pid()").await.concat();
    let attempt = async |source: &tidemill::postgres::Postgres| {
        let table = [table_id(source, "t").await];
        let error = tokio::time::timeout(Duration::from_secs(45), source.capture(&table)).await.unwrap().unwrap_err();
        assert_error(&error, Unavailable, &[&format!("backend {pid}"), running.name(), "pg_terminate_backend"]);
        source.remove().await.unwrap();
    };
    tokio::join!(attempt(&sources[0]), attempt(&sources[1]));
    assert_eq!((fresh.slots().await, fresh.publications().await), (vec![], vec![]));
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_named_slot_and_publication_are_taken_over_and_never_altered() {
    let db = database("").await;
    db.as_superuser(&format!("{TABLE}; CREATE PUBLICATION theirs FOR ALL TABLES")).await;
    db.execute(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", db.name())).await;
    db.as_superuser("INSERT INTO t VALUES (1, 1)").await;
    let (uri, start) = (format!("{}?slot={}&publication=theirs", db.uri(), db.name()), confirmed(&db).await);
    assert_ne!(source(&uri).identify().await.unwrap(), source(&db.uri()).identify().await.unwrap());

    for durable in [false, true] {
        let mut feed = Feed::start_on(source_of(&uri, "000000000001", durable), &["t"]).await;
        assert_eq!(feed.start.position, start);
        assert_eq!(feed.lines().await, ["insert t (*id=1 v=1)"]);
        assert_eq!(feed.audit().await, []);
        let end = feed.live.take().unwrap().watermark;
        feed.source.release(&end).await.unwrap();
        feed.source.close().await;
        assert_eq!(confirmed(&db).await, if durable { end.position } else { start });
        feed.source.remove().await.unwrap();
        assert_eq!(
            (db.slots().await, db.publications().await),
            (vec![db.name().to_owned()], vec!["theirs".to_owned()])
        );
    }

    let mut feed = Feed::start_on(source(&uri), &["t"]).await;
    db.as_superuser("ALTER TABLE t SET UNLOGGED").await;
    feed.assert_broken(NeedsCopy, &["public.t", "unlogged"]).await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn named_objects_that_would_lose_changes_are_refused() {
    let db = database(&format!(
        "{TABLE}; CREATE PUBLICATION whole FOR TABLE t; CREATE PUBLICATION empty;
         CREATE PUBLICATION inserts FOR TABLE t WITH (publish = 'insert')"
    ))
    .await;
    let physical = format!("{}_physical", db.name());
    db.execute(&format!("SELECT pg_create_physical_replication_slot('{physical}', false, true)")).await;
    let table = table_id(&source(&db.uri()), "t").await;
    for (query, kind, words) in [
        ("publication=missing", Config, "does not exist"),
        ("publication=empty", Prerequisite, "ALTER PUBLICATION \"empty\" ADD TABLE \"public\".\"t\""),
        ("publication=inserts", Prerequisite, "SET (publish"),
        ("publication=whole&slot=missing", Config, "slot missing does not exist"),
        (&format!("publication=whole&slot={physical}"), Config, "pgoutput"),
    ] {
        assert_error(&source(&format!("{}?{query}", db.uri())).capture(&[table]).await.unwrap_err(), kind, &[words]);
    }
    assert_eq!(db.slots().await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn the_audit_that_finds_a_lost_key_unpublishes_the_table() {
    let db = database(TABLE).await;
    let mut feed = Feed::start(&db, &["t"]).await;
    db.execute("INSERT INTO t VALUES (1, 1); ALTER TABLE t DROP CONSTRAINT t_pkey").await;
    assert!(db.client().batch_execute("UPDATE t SET v = 2").await.is_err());
    feed.assert_broken(Prerequisite, &["public.t has no primary key"]).await;
    assert_eq!(db.column("UPDATE t SET v = 2 RETURNING v").await, ["2"]);
}
