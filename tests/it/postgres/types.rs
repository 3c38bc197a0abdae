//! Every type arrives without loss, and the same from the stream as from a copy.

use tidemill::Type;

use super::reader::{Feed, changes, copy, database, line, show};

/// A type, a value of it in SQL, and what arrives. An empty expectation means the value's own text.
const CASES: &[(&str, &str, &str)] = &[
    ("bool", "true", "Bool(true)"),
    ("bool", "false", "Bool(false)"),
    ("int2", "-32768", "-32768"),
    ("int4", "2147483647", "2147483647"),
    ("int8", "'-9223372036854775808'", "-9223372036854775808"),
    ("oid", "4294967295", "4294967295"),
    ("xid", "'7'", "7"),
    ("xid8", "'18446744073709551615'", "UInt(18446744073709551615)"),
    ("float4", "1.1754944e-38", "Float32(1.1754944e-38)"),
    ("float8", "0.1::float8 + 0.2::float8", "Float64(0.30000000000000004)"),
    ("float8[]", "'{NaN,Infinity,-Infinity,-0}'", "[Float64(NaN),Float64(inf),Float64(-inf),Float64(-0.0)]"),
    ("numeric(12,2)", "-19.9", "Decimal(-19.90)"),
    ("numeric[]", "'{NaN,Infinity,-Infinity}'", "[Decimal(NaN),Decimal(Infinity),Decimal(-Infinity)]"),
    ("money[]", "'{-92233720368547758.08,0.05}'", "[Decimal(-92233720368547758.08),Decimal(0.05)]"),
    ("text", "E'a\\n\\\\ \"é😀'", "'a\n\\ \"é😀'"),
    ("text", "''", ""),
    ("char(4)", "'ab'", "'ab  '"),
    ("varchar(9)", "'NULL'", ""),
    ("\"char\"", "'x'", ""),
    ("name", "'n'", ""),
    ("bytea", r"'\x00ff5c'", "Bytes([0, 255, 92])"),
    ("bytea[]", r"ARRAY['\x'::bytea, '\x22']", "[Bytes([]),Bytes([34])]"),
    ("json", r#"'{"a":  1e400, "a": "\u0000"}'"#, r#"Json({"a":  1e400, "a": "\u0000"})"#),
    ("jsonb[]", r#"ARRAY['{"b":["\""]}'::jsonb, 'null', NULL]"#, r#"[Json({"b": ["\""]}),Json(null),Null]"#),
    ("jsonpath", r#"'$."a"'"#, ""),
    ("uuid", "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'", ""),
    ("bit(3)", "'101'", ""),
    ("varbit", "'00'", ""),
    ("date", "'2024-02-03'", "Date(2024-2-3)"),
    ("date[]", "'{0001-12-31 BC,4713-01-01 BC,5874897-12-31}'", "[Date(0-12-31),Date(-4712-1-1),Date(5874897-12-31)]"),
    ("date[]", "'{infinity,-infinity}'", "[Infinity,NegInfinity]"),
    ("time[]", "'{24:00,00:00:00.000001,00:00:01.5}'", "[Time(86400000000),Time(1),Time(1500000)]"),
    ("timetz[]", "'{00:00:01-03:30:15,00:00+15}'", "[TimeTz(1000000 -12615),TimeTz(0 54000)]"),
    ("timestamp", "'20000-01-02 00:00:01.25'", "Timestamp(20000-1-2 1250000)"),
    ("timestamp", "'0044-03-15 00:00:01 BC'", "Timestamp(-43-3-15 1000000)"),
    ("timestamp(3)", "'infinity'", "Infinity"),
    ("timestamptz", "'2024-01-01 05:30:00+05:30'", "TimestampTz(2024-1-1 0)"),
    ("timestamptz[]", "'{0044-03-15 00:00+00 BC,-infinity}'", "[TimestampTz(-43-3-15 0),NegInfinity]"),
    ("interval", "'1 year -2 mons +3 days -04:05:06.7'", "Interval(10 3 -14706700000)"),
    ("interval[]", "'{0,-0.5 s,178000000 years}'", "[Interval(0 0 0),Interval(0 0 -500000),Interval(2136000000 0 0)]"),
    ("inet", "'192.0.2.1/24'", ""),
    ("cidr", "'2001:db8::/32'", ""),
    ("macaddr", "'08:00:2b:01:02:03'", ""),
    ("macaddr8", "'08:00:2b:01:02:03:04:05'", ""),
    ("point", "'(0.30000000000000004,2)'", ""),
    ("line", "'{1,2,3}'", ""),
    ("lseg", "'[(1,2),(3,4)]'", ""),
    ("box[]", "'{(3,4),(1,2);(1,1),(0,0)}'", "['(3,4),(1,2)','(1,1),(0,0)']"),
    ("path", "'[(1,2),(3,4)]'", ""),
    ("polygon", "'((0,0),(1,1),(1,0))'", ""),
    ("circle", "'<(1,2),3>'", ""),
    ("int4range", "'[1,5)'", ""),
    ("daterange", "'[2024-02-03,)'", ""),
    ("int8multirange", "'{[1,2),[4,5)}'", ""),
    ("tsvector", "'a:1'", "''a':1'"),
    ("tsquery", "'a'", "''a''"),
    ("xml", "'<a>b</a>'", ""),
    ("pg_lsn", "'16/B374D848'", ""),
    ("tid", "'(1,2)'", ""),
    ("pg_snapshot", "'10:20:14'", ""),
    ("int2vector", "'1 2'", ""),
    ("regclass", "'public.pair'", ""),
    ("int[]", "'{}'", "[]"),
    ("int[]", "'[0:1]={1,NULL}'", "0:[1,Null]"),
    ("int[]", "'[1:2][-3:-2]={{1,2},{3,4}}'", "[-3:[1,2],-3:[3,4]]"),
    ("int[]", "'{{{{{{1}}}}}}'", "[[[[[[1]]]]]]"),
    ("text[]", r#"ARRAY['', 'NULL', NULL, ' a,{"}\']"#, r#"['','NULL',Null,' a,{"}\']"#),
    ("mood", "'so, so'", ""),
    ("mood[]", "ARRAY['so, so'::mood]", "['so, so']"),
    ("price", "3", "Decimal(3.0)"),
    ("price[]", "'{3}'", "[Decimal(3.0)]"),
    ("ints[]", r#"'{"{1,2}","{}"}'"#, "[[1,2],[]]"),
    ("pair", r#"ROW(NULL, '"\ ,')"#, r#"{n:Null,s:'"\ ,'}"#),
    ("pair", "ROW(1, '')", "{n:1,s:''}"),
    (
        "nest[]",
        r#"ARRAY[ROW(ARRAY[ROW(1, 'a"b')::pair], '\x01')::nest]"#,
        r#"[{pairs:[{n:1,s:'a"b'}],raw:Bytes([1])}]"#,
    ),
    ("empty", "ROW()", "{}"),
    ("hstore", r#"'"a"=>"1"'"#, ""),
    ("citext", "'MiXed'", ""),
];

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn every_type_arrives_whole_whatever_the_role_prefers() {
    let columns: String = CASES.iter().enumerate().map(|(index, (ty, ..))| format!(", c{index} {ty}")).collect();
    let db = database(&format!(
        "CREATE EXTENSION hstore; CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('so, so');
         CREATE DOMAIN tenths AS numeric(5,1); CREATE DOMAIN price AS tenths; CREATE DOMAIN ints AS int[];
         CREATE TYPE pair AS (n int, gone int, s text); ALTER TYPE pair DROP ATTRIBUTE gone;
         CREATE TYPE nest AS (pairs pair[], raw bytea); CREATE TYPE empty AS ();
         CREATE TABLE t (id int PRIMARY KEY, long numeric {columns})"
    ))
    .await;
    for setting in [
        "DateStyle = 'SQL, DMY'",
        "IntervalStyle = sql_standard",
        "TimeZone = 'Asia/Kathmandu'",
        "extra_float_digits = -10",
        "bytea_output = escape",
        "client_encoding = LATIN1",
        "statement_timeout = 1",
        "idle_session_timeout = 100",
        "default_transaction_read_only = on",
        "quote_all_identifiers = on",
    ] {
        db.execute(&format!("ALTER ROLE CURRENT_USER SET {setting}")).await;
    }
    let mut feed = Feed::start(&db, &["t"]).await;
    let long = format!("-{0}.{0}", "1234567890".repeat(10));
    let values: String = CASES.iter().map(|(ty, value, _)| format!(", ({value})::{ty}")).collect();
    db.execute(&format!("INSERT INTO t VALUES (1, {long} {values}); INSERT INTO t VALUES (2)")).await;
    let events = feed.events().await;
    let [full, nulls] = changes(&events).collect::<Vec<_>>()[..] else { panic!("two rows") };

    let row = full.after().unwrap();
    assert_eq!(show(row.get("long").unwrap()), format!("Decimal({long})"));
    for ((ty, sql, expected), (_, value)) in CASES.iter().zip(row.iter().skip(2)) {
        assert_eq!(show(value), if expected.is_empty() { *sql } else { *expected }, "{ty}");
    }
    assert_eq!(nulls.after().unwrap().iter().filter(|(_, value)| show(*value) == "Null").count(), CASES.len() + 1);

    let column = |ty: &str| &full.table().columns[2 + CASES.iter().position(|case| case.0 == ty).unwrap()];
    assert_eq!(column("price").ty, Type::Decimal { precision: Some(5), scale: Some(1) });
    assert_eq!(column("numeric(12,2)").ty, Type::Decimal { precision: Some(12), scale: Some(2) });
    assert_eq!(column("mood[]").ty, Type::Array(Box::new(Type::Enum)));
    assert_eq!(column("timestamp(3)").ty, Type::Timestamp { precision: 3 });
    assert_eq!(column("bit(3)").ty, Type::Bits { length: Some(3) });
    assert_eq!((&column("hstore").ty, column("hstore").source_type.as_str()), (&Type::Other, "hstore"));

    let streamed = [full, nulls].map(|change| line(change).replacen("insert", "read", 1));
    assert_eq!(copy(&feed.source, "t").await, streamed);
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn a_type_that_was_dropped_or_altered_since_arrives_as_text() {
    let db = database(
        "CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE swapped AS (a int, b int); CREATE TYPE grown AS (a int);
         CREATE TABLE t (id int PRIMARY KEY, m mood, s swapped, g grown)",
    )
    .await;
    let mut feed = Feed::start(&db, &["t"]).await;
    db.execute("INSERT INTO t VALUES (1, 'ok', (1, 2), ROW(3))").await;
    db.execute("ALTER TYPE swapped DROP ATTRIBUTE b, ADD ATTRIBUTE c int; ALTER TYPE grown ADD ATTRIBUTE z int").await;
    db.execute("INSERT INTO t VALUES (2, 'ok', (1, 2), (3, 4))").await;
    db.execute("DROP TYPE mood CASCADE").await;
    let expected = ["insert t (*id=1 m='ok' s='(1,2)' g='(3)')", "insert t (*id=2 m='ok' s={a:1,c:2} g={a:3,z:4})"];
    assert_eq!(feed.lines().await, expected);

    // The stream says nothing of ALTER TYPE.
    db.execute("INSERT INTO t VALUES (3, NULL, (3, 4))").await;
    assert_eq!(feed.lines().await, ["insert t (*id=3 s=Null g={a:3,z:4})"]);
    db.execute("ALTER TYPE grown DROP ATTRIBUTE a; INSERT INTO t VALUES (4, NULL, ROW(5))").await;
    assert_eq!(feed.lines().await, ["insert t (*id=4 s=Null g={z:5})"]);
}
