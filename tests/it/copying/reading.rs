//! A source's chunks and bookmarks, without a runtime.

use tidemill::{CopyRequest, ErrorKind, Source, SourceContext, SourceFactory};

use super::{numbers, wide_table};
use crate::postgres::reader::{assert_error, chunks};
use crate::sql::{Db, Engine, on_each};
use crate::support::eventually;
use crate::support::mysql::{Flavor, Server};

on_each!(s4_the_server_orders_and_places_the_keys, sessions_share_a_large_table_in_bounded_chunks);

fn source(db: &Db) -> std::sync::Arc<dyn Source> {
    let context = SourceContext::new(db.uri().parse().unwrap(), "0123456789ab", false);
    if db.is_postgres() {
        tidemill::postgres::source.source(&context)
    } else {
        tidemill::mysql::source.source(&context)
    }
    .unwrap()
}

async fn s4_the_server_orders_and_places_the_keys(engine: Engine) {
    let db = Db::new(engine).await;
    let (setup, name, large) = match engine {
        Engine::Postgres => ("CREATE EXTENSION citext;", "citext", "text"),
        _ => ("", "varchar(9) CHARACTER SET latin1", "longtext"),
    };
    // Each row fills a chunk.
    let rows = ["'c', 1", "'B', 2", "'b', 1", "'a''', 1", "'D', 1"].map(|key| format!("({key}, repeat('x', 200000))"));
    let table = format!("CREATE TABLE t (name {name}, n int, pad {large}, PRIMARY KEY (name, n))");
    db.execute(&format!("{setup} {table}; INSERT INTO t VALUES {}", rows.join(","))).await;
    let source = source(&db);
    let table = source.tables().await.unwrap()[0].id;
    let all = chunks(&*source, table, None).await.unwrap();
    let expected = [("a'", 1), ("b", 1), ("B", 2), ("c", 1), ("D", 1)];
    let expected = expected.map(|(name, n)| vec![format!("read t (*name='{name}' *n={n} pad=<200000 bytes>)")]);
    assert_eq!(Vec::from_iter(all.iter().map(|(rows, _)| rows.clone())), expected);
    for (index, (_, bookmark)) in all.iter().enumerate() {
        assert_eq!(chunks(&*source, table, bookmark.as_deref()).await.unwrap(), all[index + 1..]);
    }

    let (mut copy, mut blocks) =
        (source.copy(CopyRequest { tables: vec![table], after: None }).await.unwrap(), Vec::new());
    while let Some(chunk) = copy.chunks.next().await.unwrap() {
        blocks.push(chunk.into_block());
    }
    let keys = Vec::from_iter(blocks.iter().flat_map(|block| block.changes()).filter_map(|row| row.key()));
    let bookmarks = [1, 3].map(|index| all[index].1.as_deref().unwrap());
    assert_eq!(source.locate(&keys, &bookmarks).await.unwrap(), [0, 0, 1, 1, 2]);

    let old = if db.is_postgres() { "CONSTRAINT t_pkey" } else { "PRIMARY KEY" };
    db.execute(&format!("ALTER TABLE t DROP {old}, ADD PRIMARY KEY (n, name)")).await;
    assert_error(
        &chunks(&*source, table, Some(bookmarks[0])).await.unwrap_err(),
        ErrorKind::NeedsCopy,
        &["key of shop.t changed"],
    );
}

mod s2_a_view_is_exact_while_a_commit_is_logged_and_not_yet_visible {
    #[tokio::test]
    #[ignore = "needs servers: tests/run"]
    async fn on_mysql() {
        for gtids in ["--gtid-mode=ON", "--gtid-mode=OFF"] {
            super::slow_commit(gtids).await;
        }
    }
}

async fn slow_commit(gtids: &str) {
    let db = Db::MySql(Server::start(Flavor::MySql, &[gtids]).await);
    db.execute("CREATE TABLE t (id int PRIMARY KEY); SET GLOBAL binlog_group_commit_sync_delay = 900000").await;
    let (source, end) = (source(&db), async || db.rows("SHOW BINARY LOGS").await);
    let (tables, before) = (vec![source.tables().await.unwrap()[0].id], end().await);
    let copy = async {
        eventually("the commit is logged", async || (end().await != before).then_some(())).await;
        source.copy(CopyRequest { tables, after: None }).await.unwrap()
    };
    let (mut copy, ()) = tokio::join!(copy, db.execute("INSERT INTO t VALUES (1)"));
    assert!(copy.chunks.next().await.unwrap().is_some() && copy.view.position == source.head().await.unwrap().position);
}

async fn sessions_share_a_large_table_in_bounded_chunks(engine: Engine) {
    let db = Db::new(engine).await;
    let bare = format!("CREATE TABLE u AS SELECT g AS id, repeat('x', 1000) AS pad FROM {}", numbers(9_000));
    db.execute(&format!(
        "{}; {bare}; DELETE FROM u WHERE id <= 3000; DELETE FROM t WHERE id <= 3000",
        wide_table("t", 9_000)
    ))
    .await;
    db.execute(if db.is_postgres() { "ANALYZE t" } else { "ANALYZE TABLE t, u" }).await;
    let source = source(&db);
    for (table, has_key) in source.tables().await.unwrap().into_iter().zip([true, false]) {
        let all = chunks(&*source, table.id, None).await.unwrap();
        assert!(all.iter().all(|(rows, bookmark)| rows.len() < 140 && bookmark.is_some() == has_key));
        let id = |row: &String| row.split(['=', ' ']).nth(3).unwrap().parse::<u32>().unwrap();
        let mut ids = Vec::from_iter(all.iter().flat_map(|(rows, _)| rows).map(id));
        assert!(ids.is_sorted() || !has_key);
        ids.sort_unstable();
        assert_eq!(ids, Vec::from_iter(3_001..=9_000));
    }
}
