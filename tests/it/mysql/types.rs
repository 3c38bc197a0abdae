//! Every type and character set: what the log's bytes decode to is what `SELECT` gives.

use serde_json::json;
use tidemill::{Source, Value};

use super::Tap;
use crate::postgres::reader::{changes, lines};
use crate::support::mysql::{Flavor, Server, on_both};
use crate::support::process::{Process, tidemill};

on_both!(every_type_is_decoded_as_select_gives_it, every_character_set_is_decoded_as_select_gives_it);

/// Each type, with values at its edges.
pub const TYPES: &[(&str, &[&str])] = &[
    ("year", &["0", "1901", "2155"]),
    ("tinyint", &["-128", "127", "-1"]),
    ("tinyint unsigned", &["255", "0"]),
    ("smallint", &["-32768", "32767"]),
    ("smallint unsigned zerofill", &["65535", "7"]),
    ("bit(1)", &["1", "0"]),
    ("mediumint", &["-1", "-8388608", "8388607"]),
    ("mediumint unsigned", &["16777215"]),
    ("int", &["-2147483648", "2147483647"]),
    ("float", &["-1.1", "3.4028234e38", "1e-45"]),
    ("int unsigned", &["4294967295"]),
    ("bigint", &["-9223372036854775808", "9223372036854775807"]),
    ("double", &["-1.7976931348623157e308", "5e-324", "0.1"]),
    (
        "decimal(65,30)",
        &[
            "-99999999999999999999999999999999999.999999999999999999999999999999",
            "0",
            "0.000000000000000000000000000001",
        ],
    ),
    ("bigint unsigned", &["18446744073709551615", "0"]),
    ("decimal(9,9)", &["-0.000000001", "0.5"]),
    ("decimal(18,0)", &["-1000000000", "1", "999999999999999999"]),
    ("decimal(6,2) zerofill", &["0.5", "12.34"]),
    ("bit(13)", &["b'1000000000001'", "1"]),
    ("bit(64)", &["18446744073709551615", "256"]),
    ("date", &["'0000-00-00'", "'9999-12-31'", "'2023-02-30'", "'0001-01-01'"]),
    ("time", &["'-838:59:59'", "'838:59:59'", "'00:00:00'"]),
    ("time(1)", &["'-00:00:01.5'", "'-00:00:00.1'"]),
    ("time(2)", &["'-00:00:01.50'", "'12:34:56.78'"]),
    ("time(4)", &["'-100:00:00.0001'", "'00:00:00.9999'"]),
    ("time(6)", &["'-00:00:00.000001'", "'838:59:58.999999'"]),
    ("datetime", &["'0000-00-00 00:00:00'", "'9999-12-31 23:59:59'"]),
    ("datetime(3)", &["'2024-02-29 13:14:15.123'", "'2024-00-10 00:00:00.001'"]),
    ("datetime(6)", &["'0001-01-01 00:00:00.000001'"]),
    ("timestamp NULL", &["'0000-00-00 00:00:00'", "'2038-01-19 03:14:07'"]),
    ("timestamp(5) NULL", &["'1970-01-01 00:00:01.00001'"]),
    ("point", &["ST_GeomFromText('POINT(1.5 -2)')"]),
    ("char(5)", &["'ab  '", "''", "'😀😀😀😀😀'"]),
    ("char(255)", &["REPEAT('😀', 255)", "'x'"]),
    ("geometry", &["ST_GeomFromText('LINESTRING(0 0, 1 1)', 4326)"]),
    ("varchar(10) CHARACTER SET latin1", &["'café € '", "'it''s \\\\'"]),
    ("varchar(300)", &["'tab\\tnew\\nline\\r'", "REPEAT('é', 300)"]),
    ("binary(4)", &["x'0100'", "x''", "x'ffffffff'"]),
    ("varbinary(300)", &["x'00ff00'", "x''"]),
    ("tinytext", &["'tiny'"]),
    ("text", &["REPEAT('t', 900)"]),
    ("mediumblob", &["x'5c27220d0a'"]),
    ("longtext CHARACTER SET utf16", &["'wide 😀'"]),
    ("enum('sad', 'it''s, ok', '1')", &["'it''s, ok'", "'1'", "'sad'"]),
    ("enum('é', 'ü') CHARACTER SET latin1", &["'ü'"]),
    ("set('a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i')", &["'a,i'", "''"]),
    ("json", &["'{\"b\": 1, \"a\": [null, 2.5, \"x y\"]}'", "'null'", "'\"\\\\u00e9\\\\n\"'"]),
];
const ON_MARIADB: &[(&str, &[&str])] = &[
    (
        "uuid",
        &[
            "'123e4567-e89b-12d3-a456-426655440000'",
            "'0190c0de-0000-7000-8000-0000000000ff'",
            "'00000000-0000-0000-0000-000000000000'",
        ],
    ),
    ("inet6", &["'2001:db8::'", "'::ffff:1.2.3.4'"]),
    ("inet4", &["'10.0.0.0'"]),
    ("varchar(1000) COMPRESSED", &["REPEAT('abc', 300)", "'short'", "''"]),
    ("blob COMPRESSED", &["REPEAT('z', 500)"]),
    ("blob UNIQUE", &["'a'", "'b'", "'c'", "'d'"]),
];

/// Statements that make a table `kinds` with all of them, and that fill it.
pub fn kinds(flavor: Flavor) -> [String; 2] {
    let types: Vec<_> = TYPES.iter().chain(ON_MARIADB.iter().filter(|_| flavor == Flavor::MariaDb)).collect();
    let columns = Vec::from_iter(types.iter().enumerate().map(|(index, (ty, _))| format!("c{index} {ty}")));
    let row = |id: usize| {
        let values = Vec::from_iter(types.iter().map(|(_, values)| values.get(id).unwrap_or(&"NULL").to_owned()));
        format!("({id}, {})", values.join(", "))
    };
    [
        format!("CREATE TABLE kinds (id int PRIMARY KEY, {})", columns.join(", ")),
        format!(
            "SET sql_mode = 'STRICT_ALL_TABLES,ALLOW_INVALID_DATES'; INSERT INTO kinds VALUES {}",
            Vec::from_iter((0..5).map(row)).join(",")
        ),
    ]
}

/// L1.
async fn every_type_is_decoded_as_select_gives_it(flavor: Flavor) {
    let server = Server::start(flavor, &["--default-time-zone=+05:30"]).await;
    let [create, fill] = kinds(flavor);
    server.execute(&create).await;
    server.execute("CREATE TABLE odd (b varchar(50), a int, g int AS (a + 1) VIRTUAL, h int INVISIBLE, PRIMARY KEY (a, b(10)))").await;
    if flavor == Flavor::MySql {
        server
            .execute("ALTER TABLE odd ADD j json, ADD INDEX ((a * 2)), ADD INDEX ((CAST(j->'$[*]' AS UNSIGNED ARRAY)))")
            .await;
    }
    let mut tap = Tap::new(&server.uri()).await;
    server.execute(&format!("{fill}; INSERT INTO odd (b, a, h) VALUES ('x', 1, 9)")).await;

    let events = tap.events().await.unwrap();
    let (streamed, selected) = (lines(&events), [tap.selected("kinds").await, tap.selected("odd").await].concat());
    assert_eq!(streamed.len(), 6, "{streamed:?}");
    for (streamed, selected) in streamed.iter().zip(&selected) {
        assert_eq!(streamed.split(" c").zip(selected.split(" c")).find(|(a, b)| a != b), None);
    }
    for value in [
        "c0=0 ",
        "c6=-1 ",
        "c14=UInt(18446744073709551615)",
        "c22=Time(-1500000)",
        "c23=Time(-1500000)",
        "c37=Bytes([1, 0, 0, 0])",
    ] {
        assert!(streamed[0].contains(value), "{value} in {}", streamed[0]);
    }
    for change in changes(&events) {
        let mut layout = tidemill::Table::clone(&tap.source.layout(change.table().id).await.unwrap().unwrap());
        (layout.indexes, layout.counters, layout.collation) = Default::default();
        assert_eq!(*change.table(), layout);
    }
}

async fn every_character_set_is_decoded_as_select_gives_it(flavor: Flavor) {
    let server = Server::start(flavor, &[]).await;
    let mut sql = server.connect().await;
    let sets = sql
        .column("SELECT CHARACTER_SET_NAME FROM information_schema.CHARACTER_SETS WHERE CHARACTER_SET_NAME <> 'binary'")
        .await;
    let columns = Vec::from_iter(sets.iter().map(|set| format!("c_{set} varchar(80) CHARACTER SET {set}")));
    sql.execute(&format!("CREATE TABLE t (id int PRIMARY KEY, {})", columns.join(", "))).await;
    let mut tap = Tap::new(&server.uri()).await;
    let ranges = [
        ' '..='~',
        '\u{a0}'..='\u{17f}',
        'Α'..='ӿ',
        'Ա'..='ۿ',
        'ก'..='๛',
        'ა'..='ჰ',
        'ぁ'..='ヶ',
        '一'..='侀',
        '가'..='겹',
        'ｦ'..='ﾟ',
        '😀'..='😏',
    ];
    let characters: Vec<char> = ranges.into_iter().flatten().filter(|c| !"'\\".contains(*c)).collect();
    for (id, text) in characters.chunks(60).enumerate() {
        // What a set lacks becomes a question mark.
        let values =
            Vec::from_iter(sets.iter().map(|set| format!("CONVERT('{}' USING {set})", String::from_iter(text))));
        sql.execute(&format!("INSERT IGNORE INTO t VALUES ({id}, {})", values.join(", "))).await;
    }
    let (streamed, selected) = (tap.lines().await, tap.selected("t").await);
    assert!(sets.len() > 35 && streamed.len() > 30 && streamed.len() == selected.len(), "{streamed:?}");
    for (streamed, selected) in streamed.iter().zip(&selected) {
        assert_eq!(streamed.split(" c_").zip(selected.split(" c_")).find(|(a, b)| a != b), None);
    }

    sql.execute("INSERT INTO t (id, c_cp1251) VALUES (999, x'98')").await;
    assert!(matches!(&tap.lines().await[..], [broken] if broken.contains("column c_cp1251")));
}

fn document(random: &mut fastrand::Rng, depth: usize) -> String {
    const LEAVES: &[&str] = &[
        "NULL",
        "TRUE",
        "-7",
        "40000",
        "-3000000000",
        "18446744073709551615",
        "1.50",
        "-0.001",
        "1e0",
        "1e14",
        "1e15",
        "1.25e-7",
        "1e-15",
        "1e-16",
        "1234567890123456.5e0",
        "1.2345678901234567e22",
        "'a \"b\" \\\\ \\n é'",
        "REPEAT('long ', 30)",
        "DATE '2024-02-29'",
        "TIME '-01:02:03.5'",
        "TIMESTAMP '2024-02-29 01:02:03'",
        "x'cafe'",
        "CAST(REPEAT('b', 100) AS BINARY)",
    ];
    let count = random.usize(..5);
    match if depth == 0 { 0 } else { random.u8(..3) } {
        0 => random.choice(LEAVES).unwrap().to_string(),
        1 => format!("JSON_ARRAY({})", Vec::from_iter((0..count).map(|_| document(random, depth - 1))).join(",")),
        _ => {
            let keys = ["k", "bb", "a b", "é\"", "a"];
            format!(
                "JSON_OBJECT({})",
                Vec::from_iter((0..count).map(|at| format!("'{}',{}", keys[at], document(random, depth - 1))))
                    .join(",")
            )
        }
    }
}

/// M6: a session logs only what changes in a document.
#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn json_and_its_partial_updates_match_select_on_mysql() {
    let (server, mut random) = (Server::start(Flavor::MySql, &[]).await, fastrand::Rng::with_seed(1));
    let mut sql = server.connect().await;
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, other json, j json)").await;
    let mut tap = Tap::new(&server.uri()).await;
    for id in 0..200 {
        // A large document has wider offsets.
        let filler = if id % 40 == 0 { 70_000 } else { 300 };
        let (first, second) = (document(&mut random, 3), document(&mut random, 3));
        let object = format!(
            "JSON_OBJECT('list', JSON_ARRAY({first}, 1, 2, 3), 'a b', {second}, 'fill', REPEAT('x', {filler}))"
        );
        sql.execute(&format!("INSERT INTO t VALUES ({id}, '[1]', {object})")).await;
    }
    assert_eq!(tap.lines().await, tap.selected("t").await);

    sql.execute("SET binlog_row_value_options = PARTIAL_JSON").await;
    for change in [
        "JSON_REPLACE(j, '$.list[1]', 5, '$.list[last]', 'z')",
        "JSON_REMOVE(j, '$.\"a b\"', '$.list[2]')",
        "JSON_SET(JSON_REMOVE(j, '$.list[0]'), '$.list[9]', TRUE, '$.fill', 'short')",
    ] {
        sql.execute(&format!("UPDATE t SET j = {change}")).await;
        let events = tap.events().await.unwrap();
        let after = |change: tidemill::Change<'_>| match change.after().unwrap().get("j") {
            Some(Value::Json(text)) => format!("j=Json({text}))"),
            other => panic!("{other:?}"),
        };
        let (streamed, selected): (Vec<_>, _) = (changes(&events).map(after).collect(), tap.selected("t").await);
        assert_eq!(
            (streamed.len(), selected.iter().zip(&streamed).find(|(row, json)| !row.ends_with(*json))),
            (200, None)
        );
    }
    assert!(sql.rows("SHOW BINLOG EVENTS").await.iter().any(|event| event[2] == "Update_rows_partial"));
}

#[tokio::test]
#[ignore = "needs servers: tests/run"]
async fn canal_json_has_the_types_of_the_source() {
    let (server, folder) = (Server::start(Flavor::MariaDb, &[]).await, tempfile::tempdir().unwrap());
    let cases = [
        ("tinyint unsigned", "200", 5, "200"),
        ("smallint", "-7", 5, "-7"),
        ("int unsigned", "7", 4, "7"),
        ("varchar(9)", "'é'", 12, "é"),
        ("tinyblob", "x'e9'", 2004, "é"),
        ("year", "2001", 12, "2001"),
        ("enum('a','it''s')", "'it''s'", 4, "2"),
        ("set('a','b','c')", "'a,c'", -7, "5"),
    ];
    let columns = Vec::from_iter(cases.iter().enumerate().map(|(index, (ty, ..))| format!("c{index} {ty}")));
    server.execute(&format!("CREATE TABLE t ({})", columns.join(","))).await;
    let (uri, sink) = (server.uri(), "stdout://?protocol=canal-json&content-compatible=true");
    let args = ["run", "--source-uri", &uri, "--sink-uri", sink, "-c", "shop", "--until-caught-up"];
    Process::run(tidemill(folder.path(), &args)).await.succeeded();
    server.execute(&format!("INSERT INTO t VALUES ({})", cases.map(|(_, value, ..)| value).join(","))).await;

    let output = Process::run(tidemill(folder.path(), &args)).await.succeeded().stdout;
    let message: serde_json::Value = output.parse().unwrap();
    for (index, (ty, _, code, text)) in cases.into_iter().enumerate() {
        let found =
            [&message["mysqlType"], &message["sqlType"], &message["data"][0]].map(|it| &it[format!("c{index}")]);
        assert_eq!(json!(found), json!([ty, code, text]));
    }
}
