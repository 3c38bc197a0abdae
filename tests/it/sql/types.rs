//! Each engine's own types into a table that the sink makes, and the mapping between engines.

use tidemill::ErrorKind::Data;

use super::{Db, Engine, FEED, assert_same, at_once, cases, changefeed, start};
use crate::mysql::types::kinds;
use crate::postgres::reader::assert_error;

const ON_BOTH_SIDES: &str =
    "CREATE TYPE mood AS ENUM ('sad', 'a \"b\"'); CREATE TYPE parcel AS (n int, notes text[], m mood)";

/// With a value that is hard to write.
const POSTGRES: &[(&str, &str)] = &[
    ("numeric", "'NaN'"),
    ("numeric(40,2)", "-12345678901234567890123456789012345678.90"),
    ("money", "-12.34"),
    ("real", "1.1"),
    ("float8", "'-Infinity'"),
    ("char(4)", "'a'"),
    ("varchar(3)[]", r#"'{"a\"\\", NULL, ""}'"#),
    ("int[]", "'[0:1][-1:0]={{1,NULL},{3,4}}'"),
    ("box[]", "'{(1,1),(0,0);(2,2),(1,1)}'"),
    ("bytea[]", r"ARRAY['\x00ff5c'::bytea]"),
    ("text[]", "'{}'"),
    ("date", "'0044-03-15 BC'"),
    ("timestamp(2)", "'20000-01-01 01:02:03.45'"),
    ("timestamptz", "'0001-12-31 23:00:00+00 BC'"),
    ("timestamptz[]", "'{infinity}'"),
    ("time", "'24:00'"),
    ("timetz", "'01:02:03.5+05:30:15'"),
    ("interval", "'-1 year 2 days -00:00:00.5'"),
    ("bit(3)", "'101'"),
    ("varbit", "'0011'"),
    ("json", r#"'{"a":  1.0, "a": 2}'"#),
    ("jsonb", "'[1e-30]'"),
    ("uuid", "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'"),
    ("xml", "'<a/>'"),
    ("point", "'(1.5,2)'"),
    ("tstzrange", "'[2024-01-01,)'"),
    ("inet", "'10.0.0.1/8'"),
    ("oid", "4294967295"),
    ("boolean", "true"),
    ("mood[]", r#"ARRAY['a "b"'::mood]"#),
    ("parcel", r#"ROW(NULL, ARRAY['', '(,)'], 'sad')"#),
    ("parcel[]", r#"ARRAY[ROW(1, ARRAY['"'], NULL)::parcel]"#),
];

/// Without a key, so that an update has to find its row by every one of them.
#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn postgres_to_postgres_keeps_every_type() {
    let (source, target) = Db::pair(Engine::Postgres, Engine::Postgres).await;
    let columns =
        Vec::from_iter(POSTGRES.iter().enumerate().map(|(index, (ty, _))| format!("c{index} {ty}"))).join(",");
    source
        .execute(&format!("{ON_BOTH_SIDES}; CREATE TABLE t (n int, {columns}); ALTER TABLE t REPLICA IDENTITY FULL"))
        .await;
    target.execute(ON_BOTH_SIDES).await;
    let runtime = start(changefeed(&source, &target.uri())).await;
    let types = "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = 't'::regclass";
    assert_eq!(target.lines(types).await, source.lines(types).await);

    let values = Vec::from_iter(POSTGRES.iter().map(|(_, value)| *value)).join(",");
    at_once(&runtime, &source, &format!("INSERT INTO t VALUES (1, {values}), (2, {values}); INSERT INTO t VALUES (3)"))
        .await
        .unwrap();
    assert_same(&source, &target, &["t"]).await;
    at_once(&runtime, &source, "UPDATE t SET n = n + 10; DELETE FROM t WHERE n = 12").await.unwrap();
    assert_same(&source, &target, &["t"]).await;
    assert_eq!(target.lines("SELECT n FROM t").await, ["11", "13"]);
    runtime.shutdown().await.unwrap();
}

mod mysql_to_mysql_keeps_every_type {
    super::cases!(super::same_family: on_mysql(MySql), on_mariadb(MariaDb));
}

async fn same_family(engine: Engine) {
    let (source, target) = Db::pair(engine, engine).await;
    let Db::MySql(server) = &source else { unreachable!() };
    let [create, fill] = kinds(server.flavor);
    source.execute(&create.replace(" PRIMARY KEY", "").replace(" UNIQUE", "").replace(" zerofill", "")).await;
    let runtime = start(changefeed(&source, &target.uri())).await;
    let types =
        "SELECT COLUMN_NAME, DATA_TYPE, CHARACTER_MAXIMUM_LENGTH, NUMERIC_SCALE, DATETIME_PRECISION, COLLATION_NAME,
                        COLUMN_TYPE LIKE '%unsigned%' FROM information_schema.COLUMNS WHERE TABLE_NAME = 'kinds'";
    assert_eq!(target.lines(types).await, source.lines(types).await);
    at_once(&runtime, &source, &fill).await.unwrap();
    at_once(
        &runtime,
        &source,
        "SET sql_mode = ALLOW_INVALID_DATES; UPDATE kinds SET id = id + 10; DELETE FROM kinds WHERE id = 13",
    )
    .await
    .unwrap();
    let names = source.lines("SELECT COLUMN_NAME FROM information_schema.COLUMNS WHERE TABLE_NAME = 'kinds'").await;
    for name in names {
        let query = format!("SELECT id, HEX({name}), CONCAT({name}) FROM kinds");
        assert_eq!(target.lines(&query).await, source.lines(&query).await, "{name}");
    }
    runtime.shutdown().await.unwrap();
}

/// Checks the made column's type and the value in it, for each of the source's types and values. A refusal has no type.
async fn check_mapping(from: Engine, to: Engine, mapping: &[[&str; 4]]) {
    let (source, target) = Db::pair(from, to).await;
    for (index, [ty, ..]) in mapping.iter().enumerate() {
        source.execute(&format!("CREATE TABLE t{index} (id int PRIMARY KEY, v {ty})")).await;
    }
    let runtime = tidemill::Runtime::builder().ephemeral().start().await.unwrap();
    let (mut from_sql, mut to_sql) = (source.connect().await, target.connect().await);
    if !source.is_postgres() {
        from_sql.rows("SET sql_mode = ''").await;
    }
    let fits = |index: &usize| !mapping[*index][2].is_empty();
    let (fitting, refused): (Vec<_>, Vec<_>) = (0..mapping.len()).partition(fits);
    for indexes in refused.chunks(1).chain([&fitting[..]]) {
        runtime
            .create(changefeed(&source, &target.uri()).tables(indexes.iter().map(|index| format!("shop.t{index}"))))
            .await
            .unwrap();
        for &index in indexes {
            from_sql.rows(&format!("INSERT INTO t{index} VALUES (1, {})", mapping[index][1])).await;
        }
        match super::try_catch_up(&runtime).await {
            Err(error) if indexes.len() == 1 => {
                assert_error(&error, Data, &["(id=1)", "column v", mapping[indexes[0]][3]])
            }
            outcome => assert_eq!((outcome, indexes), (Ok(()), &fitting[..])),
        }
        runtime.remove(FEED).await.unwrap();
    }
    for index in fitting {
        let ty = match target.is_postgres() {
            true => format!(
                "format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = 't{index}'::regclass AND attname"
            ),
            false => {
                format!("COLUMN_TYPE FROM information_schema.COLUMNS WHERE TABLE_NAME = 't{index}' AND COLUMN_NAME")
            }
        };
        assert_eq!(to_sql.rows(&format!("SELECT (SELECT {ty} = 'v'), v FROM t{index}")).await, [&mapping[index][2..]]);
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn postgres_types_map_as_documented_on_mysql() {
    let mapping = [
        ["boolean", "true", "tinyint(1)", "1"],
        ["numeric(5,-2)", "12300", "decimal(7,0)", "12300"],
        ["numeric", "0.5", "decimal(65,30)", "0.500000000000000000000000000000"],
        ["varchar(9)", "'a '", "varchar(9)", "a "],
        ["text", "'😀'", "longtext", "😀"],
        ["bytea", "'abc'", "longblob", "abc"],
        ["bit(8)", "'01000001'", "bit(8)", "A"],
        ["timestamptz", "'2100-01-01 01:00+01'", "datetime(6)", "2100-01-01 00:00:00.000000"],
        ["interval", "'1 day'", "varchar(64)", "P1D"],
        ["uuid", "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'", "char(36)", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
        ["int[]", "'{{1,NULL}}'", "json", "[[1, null]]"],
        ["inet", "'::1'", "longtext", "::1"],
        ["numeric", "1e-31", "", "more digits"],
        ["float8", "'NaN'", "", "no finite value"],
        ["date", "'infinity'", "", "only text"],
        ["date", "'10000-01-01'", "", "year outside"],
        ["jsonb", "'[0.12345678901234567890]'", "", "JSON number"],
    ];
    check_mapping(Engine::Postgres, Engine::MySql, &mapping).await;
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn mysql_types_map_as_documented_on_mysql() {
    let mapping = [
        ["tinyint unsigned", "255", "smallint", "255"],
        ["bigint unsigned", "18446744073709551615", "numeric(20,0)", "18446744073709551615"],
        ["year", "2024", "integer", "2024"],
        ["bit(3)", "5", "bit(3)", "101"],
        ["time(1)", "'-838:59:58.5'", "interval", "-838:59:58.5"],
        ["timestamp(3)", "'2024-02-29 01:02:03.5'", "timestamp(3) with time zone", "2024-02-29 01:02:03.5+00"],
        ["set('a','b')", "'b,a'", "text", "a,b"],
        ["char(3)", "'a'", "character varying(3)", "a"],
        ["binary(2)", "'a'", "bytea", "\\x6100"],
        ["json", "'{\"a\": 1.5}'", "jsonb", "{\"a\": 1.5}"],
        ["date", "'0000-00-00'", "", "not in the calendar"],
        ["text", "'a\\0'", "", "zero byte"],
    ];
    check_mapping(Engine::MySql, Engine::Postgres, &mapping).await;
}
