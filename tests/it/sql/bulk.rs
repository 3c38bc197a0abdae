//! The faster ways in which many rows are written must give what single statements do.

use std::sync::Arc;

use tidemill::{ErrorKind, Runtime};
use tokio::sync::watch;

use super::{Db, Engine, FEED, assert_same, at_once, cases, changefeed, start, try_catch_up};
use crate::postgres::reader::assert_error;
use crate::support::proxy::{Proxy, filter, listener};

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn binary_forms_keep_every_value() {
    let (source, target) = Db::pair(Engine::Postgres, Engine::Postgres).await;
    let table =
        "CREATE TABLE t (id char(9) PRIMARY KEY, a bool, b int2, c int8, d real, e float8, f numeric, g numeric(9,3),
                    h bytea, i text, j json, k jsonb, l uuid, m date, n timestamp(3), o timestamptz)";
    source.execute(&format!("{table}; INSERT INTO t VALUES ('before')")).await;
    let runtime = start(changefeed(&source, &target.uri())).await;
    let fill = r#"SELECT setseed(0.5); INSERT INTO t (id) VALUES ('nulls');
        INSERT INTO t SELECT g, g % 2 = 0, g - 200, -g * 1e15, random(), 'NaN', round(((random() - 0.5) * 10 ^ (g % 23 - 9))::numeric, g % 13),
            g / 8.0, decode(md5(g::text), 'hex'), repeat(E'é\t\\', g % 3), '{"a":  1}', '[1.50]', md5(g::text)::uuid,
            date '0001-01-01' + g * 9000, timestamp '1999-12-31 23:59:59.5' + g * interval '7 ms', to_timestamp(g * -1e8 - 0.25)
        FROM generate_series(0, 400) g"#;
    let more = [
        "UPDATE t SET f = -f, i = i || 'x', n = n - interval '1 day' WHERE id <> 'before'",
        "UPDATE t SET f = 'Infinity', m = '0044-03-15 BC', o = '-infinity' WHERE id IN ('1', '2')",
        "UPDATE t SET b = 1",
    ];
    for (round, sql) in [fill].into_iter().chain(more).enumerate() {
        at_once(&runtime, &source, sql).await.unwrap();
        assert_same(&source, &target, &[if round < 3 { "t WHERE id <> 'before'" } else { "t" }]).await;
    }
    assert_eq!(runtime.faults(FEED), []);
    runtime.shutdown().await.unwrap();
}

/// Ten transactions of a thousand rows each, from `first` on.
fn inserts(first: u32) -> String {
    let insert = |start: u32| {
        format!(
            r"BEGIN; INSERT INTO t SELECT g, (ARRAY[NULL, '', 'NULL', '\N', E'é\t\n\\'])[g % 5 + 1], g / 4.0
              FROM generate_series({start}, {start} + 999) g; COMMIT;"
        )
    };
    (first..).step_by(1000).take(10).map(insert).collect()
}

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v varchar(9), n decimal(9,2))";

mod loaded_rows_are_kept_or_refused_as_inserted_ones {
    super::cases!(super::loading: on_mysql(MySql), on_mariadb(MariaDb));
}

async fn loading(engine: Engine) {
    let (source, target) = Db::pair(Engine::Postgres, engine).await;
    source.execute(TABLE).await;
    target.execute(&format!("SET GLOBAL local_infile = ON; {TABLE}; INSERT INTO t (id) VALUES (17500)")).await;
    let runtime = start(changefeed(&source, &target.uri())).await;
    at_once(&runtime, &source, &inserts(0)).await.unwrap();
    let loads = target.rows("SHOW GLOBAL STATUS LIKE 'Com_load'").await[0][1].parse::<u32>().unwrap();
    let error = at_once(&runtime, &source, &inserts(10_000)).await.unwrap_err();
    assert_error(&error, ErrorKind::Data, &["(id=17500)", "Duplicate"]);
    let whole = target.lines("SELECT count(*) % 1000, max(id) + 1 - count(*) FROM t WHERE id <> 17500").await;
    assert_eq!((whole, loads > 1), (vec!["0,0".to_owned()], true));

    target.execute("DELETE FROM t WHERE id = 17500").await;
    runtime.resume(FEED).await.unwrap();
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["t"]).await;
    runtime.shutdown().await.unwrap();
}

/// The first runtime's connections stay open, each with rows that it has not committed.
#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_successor_ends_every_transaction_of_a_frozen_writer() {
    let ((source, target), folder) = (Db::pair(Engine::Postgres, Engine::MariaDb).await, tempfile::tempdir().unwrap());
    source.execute(TABLE).await;
    let frozen = Arc::new(watch::Sender::new(0));
    let shared = frozen.clone();
    let proxy = Proxy::start(listener(), &target.address(), move |client, server| {
        let shared = shared.clone();
        filter(client, server, move |is_client, bytes| {
            let frozen = shared.clone();
            async move {
                let ends_lane = is_client && bytes.windows(19).any(|it| it == b"hash_start = -CAST(");
                if is_client && (ends_lane || *frozen.borrow() == 1) && *frozen.borrow() < 2 {
                    frozen.send_replace(1);
                    std::future::pending::<()>().await;
                }
                bytes
            }
        })
    });
    let run = async || {
        let runtime = Runtime::builder().data_dir(folder.path()).start().await.unwrap();
        runtime.create(changefeed(&source, &target.uri_through(&proxy.address))).await.unwrap();
        runtime
    };
    let first = run().await;
    let mut state = frozen.subscribe();
    // The rows may reach the sink in batches that are too small for lanes.
    for round in 0.. {
        assert!(round < 20, "no batch was written in lanes");
        first.pause(FEED).await.unwrap();
        source.execute(&(inserts(round * 20_000) + &inserts(round * 20_000 + 10_000))).await;
        let stored = || first.nodes().iter().map(|node| node.memory_bytes).sum::<usize>();
        crate::support::eventually("enough rows for several lanes wait", async || (stored() > 600_000).then_some(()))
            .await;
        first.resume(FEED).await.unwrap();
        tokio::select! {
            _ = state.wait_for(|state| *state == 1) => break,
            caught_up = try_catch_up(&first) => caught_up.unwrap(),
        }
    }
    first.shutdown().await.unwrap();
    frozen.send_replace(2);

    let second = run().await;
    try_catch_up(&second).await.unwrap();
    assert_same(&source, &target, &["t"]).await;
    assert_eq!(second.faults(FEED), []);
    second.remove(FEED).await.unwrap();
    second.shutdown().await.unwrap();
}
