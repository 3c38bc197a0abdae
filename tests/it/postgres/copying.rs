//! Chunks of a table's present rows.

use tidemill::{ChunkRequest, ErrorKind, Source};

use super::reader::{TABLE, assert_error, copy, database, source, table_id};

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn the_server_orders_the_keys() {
    let db = database(
        "CREATE EXTENSION citext; CREATE TABLE t (name citext, n int, PRIMARY KEY (name, n));
         INSERT INTO t VALUES ('c', 1), ('B', 2), ('b', 1), ('a', 1), ('D', 1);
         CREATE TABLE u (v int, b text, a float8, PRIMARY KEY (a, b));
         INSERT INTO u VALUES (3, '', 'NaN'), (2, 'y''', 0.1), (1, 'x', 0.1)",
    )
    .await;
    let source = source(&db.uri());
    let expected = [("a", 1), ("b", 1), ("B", 2), ("c", 1), ("D", 1)];
    let expected = expected.map(|(name, n)| format!("read t (*name='{name}' *n={n})"));
    assert_eq!(copy(&source, "t", 2).await, expected.chunks(2).collect::<Vec<_>>());
    assert_eq!(copy(&source, "t", 1).await.concat(), expected);
    let order: Vec<_> = copy(&source, "u", 1).await.concat().iter().map(|row| row[8..11].to_owned()).collect();
    assert_eq!(order, ["v=1", "v=2", "v=3"]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_keyless_table_is_read_by_ctid_until_it_is_rewritten() {
    let db = database(
        "CREATE TABLE t (id int, pad char(200) DEFAULT '') PARTITION BY HASH (id);
         CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 0);
         CREATE TABLE t1 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 1);
         INSERT INTO t SELECT generate_series(1, 9000); DELETE FROM t WHERE id <= 6000",
    )
    .await;
    let source = source(&db.uri());
    let id = |row: &String| row["read t (id=".len()..][..4].parse::<u32>().unwrap();
    let mut ids: Vec<_> = copy(&source, "t", 333).await.concat().iter().map(id).collect();
    ids.sort_unstable();
    assert_eq!(ids, (6001..=9000).collect::<Vec<_>>());

    let table = table_id(&source, "t").await;
    let first = source.copy_chunk(ChunkRequest { table, after: None, max_rows: 1 }).await.unwrap();
    assert_eq!(first.blocks.iter().flat_map(|block| block.changes()).count(), 1, "empty pages do not end a chunk");
    db.execute("VACUUM FULL t1").await;
    let error = source.copy_chunk(ChunkRequest { table, after: first.next, max_rows: 1 }).await.unwrap_err();
    assert_error(&error, ErrorKind::NeedsCopy, &["public.t was rewritten"]);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_chunk_is_bounded_in_bytes() {
    let db = database(
        "CREATE TABLE t (id int PRIMARY KEY, body text);
         INSERT INTO t SELECT g, repeat('x', 1000000) FROM generate_series(1, 20) g",
    )
    .await;
    let chunks = copy(&source(&db.uri()), "t", usize::MAX).await;
    assert!(chunks.iter().all(|chunk| chunk.len() <= 5));
    assert_eq!(
        chunks.concat(),
        (1..=20).map(|id| format!("read t (*id={id} body=<1000000 bytes>)")).collect::<Vec<_>>()
    );
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn rows_hidden_by_a_policy_are_an_error() {
    let db = database(&format!(
        "{TABLE}; INSERT INTO t VALUES (1); ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY"
    ))
    .await;
    let source = source(&db.uri());
    let request = ChunkRequest { table: table_id(&source, "t").await, after: None, max_rows: 1 };
    assert_error(&source.copy_chunk(request).await.unwrap_err(), ErrorKind::Denied, &["BYPASSRLS"]);
    assert_eq!(source.tables().await.unwrap().len(), 1, "the failed transaction is not reused");
}
