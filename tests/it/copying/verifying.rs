//! `tidemill verify`, beside a running changefeed under load.

use std::cell::Cell;

use tidemill::{Changefeed, DifferenceKind, ErrorKind, Verification};

use super::{copying, numbers};
use crate::postgres::reader::assert_error;
use crate::sql::{Db, Engine, FEED, assert_same, cases, start, try_catch_up};
use crate::support::eventually;
use crate::support::process::{Process, tidemill};

mod three_wrong_rows_are_found_and_repaired_and_none_in_flight {
    super::cases!(super::under_load: on_postgres(Postgres, Postgres), on_mysql(MySql, MariaDb), across(Postgres, MariaDb));
}

/// `TIDEMILL_TEST_ROWS` makes the table larger.
async fn under_load(from: Engine, to: Engine) {
    let rows: u32 = std::env::var("TIDEMILL_TEST_ROWS").map_or(20_000, |rows| rows.parse().unwrap());
    let ((source, target), folder) = (Db::pair(from, to).await, tempfile::tempdir().unwrap());
    let table = "CREATE TABLE t (id int PRIMARY KEY, n int, note varchar(40))";
    source.execute(&format!("{table}; INSERT INTO t SELECT g, 0, md5(concat(g)) FROM {}", numbers(rows))).await;
    let uris = ["--source-uri", &source.uri(), "--sink-uri", &target.uri()];
    let command = |args: &[&[&str]]| tidemill(folder.path(), &args.concat());
    let mut running = Process::start(command(&[&["run", "-c", "feed"], &uris]));
    running.line("consistent from").await;

    let (done, mut random) = (Cell::new(false), fastrand::Rng::with_seed(1));
    let load = async {
        let mut session = source.connect().await;
        for fresh in (rows + 1..).take_while(|_| !done.get()) {
            let [changed, gone] = [(); 2].map(|()| random.u32(10..fresh));
            let transaction = format!(
                "BEGIN; UPDATE t SET n = n + 1 WHERE id IN (9, {changed}); DELETE FROM t WHERE id = {gone};
                 INSERT INTO t VALUES ({fresh}, 0, 'new'); COMMIT"
            );
            session.rows(&transaction).await;
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        }
    };
    let verify = async |args: &[&[&str]]| {
        let (began, ended) = (std::time::Instant::now(), Process::run(command(args)).await);
        println!("{:?} {}", began.elapsed(), ended.stdout);
        let lines = Vec::from_iter(ended.stdout.lines().filter(|line| line.contains('{')).map(str::to_owned));
        (ended.status.code().unwrap(), lines.join("; ") + &ended.stderr)
    };
    let checks = async {
        let (by_id, by_uris): (&[&[&str]], &[&[&str]]) = (&[&["verify", "-c", "feed"]], &[&["verify"], &uris]);
        assert_eq!([verify(by_id).await, verify(by_uris).await], [(0, String::new()), (0, String::new())]);
        target.execute("UPDATE t SET note = upper(note) WHERE id = 2; DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (0, 0, '')").await;
        let found = r#"shop.t {"id":0} extra; shop.t {"id":2} changed; shop.t {"id":3} missing"#.to_owned();
        assert_eq!([verify(by_id).await, verify(by_uris).await], [(1, found.clone()), (1, found.clone())]);
        let repaired = found.replace(";", ", repaired;") + ", repaired";
        assert_eq!(verify(&[by_id[0], &["--repair"]]).await, (0, repaired));
        assert_eq!(verify(&[&["verify", "-c", "other"]]).await.0, 2);
        done.set(true);
    };
    tokio::join!(load, checks);
    let sums = "SELECT count(*), sum(id), sum(n) FROM t";
    eventually("the rest arrives", async || (source.lines(sums).await == target.lines(sums).await).then_some(())).await;
    assert_same(&source, &target, &["t WHERE id < 100"]).await;
    running.signal(libc::SIGTERM).await.succeeded();
}

mod types_and_keys_compare_across_engines {
    super::cases!(super::across: on_mysql(Postgres, MySql), to_mariadb(Postgres, MariaDb), from_mariadb(MariaDb, Postgres));
}

async fn across(from: Engine, to: Engine) {
    let (source, target) = Db::pair(from, to).await;
    let typed = match from {
        Engine::Postgres => {
            r#"CREATE TABLE t (k text, d date, n int, a bool, b numeric, c real, e char(4), f jsonb, g int[], h uuid, i timestamptz,
                               j time, l interval, m bytea, o bit(3), p timestamp(3), PRIMARY KEY (k, d));
               INSERT INTO t VALUES ('é''', '2020-02-29', 1, true, 1.50, 0.1, 'ab', '{"zz": 1.0, "a": [null]}', '{1,NULL}',
                   gen_random_uuid(), now(), '12:00:00.5', '1 day 2 hours', '\x00ff', '010', '2020-01-01');
               CREATE TABLE bare (n int, v text); ALTER TABLE bare REPLICA IDENTITY FULL"#
        }
        _ => {
            r#"CREATE TABLE t (k varchar(9), d date, n int, a bigint unsigned, b decimal(9,3), c float, e char(4), f json,
                               g set('x', 'y'), h enum('p'), i timestamp(6), j time(1), m binary(3), o bit(3), y year, PRIMARY KEY (k, d));
               INSERT INTO t VALUES ('é''', '2020-02-29', 1, 18446744073709551615, 1.5, 0.1, 'ab', '{"zz": 1, "a": 2}', 'y,x', 'p',
                   now(6), '-100:00:00.5', x'00ff', b'010', 1999);
               CREATE TABLE bare (n int, v text)"#
        }
    };
    source.execute(&format!("{typed}; INSERT INTO t (k, d) VALUES ('', '2020-01-01'); INSERT INTO bare VALUES (1, 'a'), (1, 'a'), (2, NULL)")).await;
    let routed = "[[sink.dispatchers]]\nmatcher = ['shop.t']\ntarget-table = 'routed'";
    let runtime = start(copying(&source, &target.uri()).settings(routed)).await;
    try_catch_up(&runtime).await.unwrap();
    let verify = async |repair| {
        let feed = Changefeed::new("any", source.uri()).sink(target.uri()).settings(routed);
        let verdicts = Verification::new(feed).unwrap().repair(repair).run().await.unwrap();
        Vec::from_iter(
            verdicts.into_iter().flat_map(|it| it.differences).map(|it| (it.key.to_string(), it.kind, it.is_repaired)),
        )
    };
    assert_eq!(verify(false).await, []);
    target.execute("UPDATE routed SET n = 2 WHERE n = 1; DELETE FROM bare WHERE n = 1; INSERT INTO bare VALUES (1, 'a'), (2, '')").await;
    let expected = [
        (r#"{"n":1,"v":"a"}"#, DifferenceKind::Missing),
        (r#"{"n":2,"v":""}"#, DifferenceKind::Extra),
        (r#"{"k":"é'","d":"2020-02-29"}"#, DifferenceKind::Changed),
    ];
    let feed = Changefeed::new("any", source.uri()).sink(target.uri()).tables(["shop.bare"]);
    let refusal = Verification::new(feed).unwrap().repair(true).run().await.unwrap_err();
    assert_error(&refusal, ErrorKind::Config, &["shop.bare", "no key", "-c while the changefeed runs"]);
    runtime.remove(FEED).await.unwrap();
    assert_eq!(verify(true).await, expected.map(|(key, kind)| (key.to_owned(), kind, true)));
    assert_eq!(verify(false).await, []);
    runtime.shutdown().await.unwrap();
}

mod a_changefeed_resumes_over_rows_that_were_repaired_while_it_stood {
    super::cases!(super::while_stopped: on_postgres(Postgres), to_mariadb(MariaDb));
}

async fn while_stopped(to: Engine) {
    let (source, target) = Db::pair(Engine::Postgres, to).await;
    let table =
        "CREATE TABLE t (id int PRIMARY KEY, n int UNIQUE, large text); ALTER TABLE t ALTER large SET STORAGE EXTERNAL";
    source.execute(&format!("{table}; INSERT INTO t SELECT g, g, repeat(g::text, 9000) FROM {}", numbers(4))).await;
    let runtime = start(copying(&source, &target.uri())).await;
    try_catch_up(&runtime).await.unwrap();
    runtime.pause(FEED).await.unwrap();
    let changes = "INSERT INTO t VALUES (5, 5, ''); UPDATE t SET n = 14 WHERE id = 4; UPDATE t SET id = 6 WHERE id = 1;
                   INSERT INTO t VALUES (1, 21, 'new'); UPDATE t SET id = 7, large = '' WHERE id = 2;
                   UPDATE t SET n = 13 WHERE id = 3; DELETE FROM t WHERE id = 3";
    source.execute(changes).await;
    target.execute("UPDATE t SET n = 21 WHERE id = 4; UPDATE t SET n = 14 WHERE id = 1").await;
    let feed = Changefeed::new("any", source.uri()).sink(target.uri());
    let verdicts = Verification::new(feed).unwrap().repair(true).run().await.unwrap();
    assert_eq!((verdicts[0].is_equal(), verdicts[0].differences.len()), (true, 7));
    runtime.resume(FEED).await.unwrap();
    try_catch_up(&runtime).await.unwrap();
    assert_same(&source, &target, &["t"]).await;
    runtime.shutdown().await.unwrap();
}
