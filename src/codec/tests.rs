//! The `json` protocol, and what all protocols promise.

use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;
use serde_json::{Value as Json, json};

use super::testing::*;
use super::{Format, Protocol, commit_ts};
use crate::change::*;

/// The text of a one-column row's value.
fn rendered(fill: impl FnOnce(&mut RowBuf)) -> String {
    let mut row = RowBuf::new();
    fill(&mut row);
    let blocks = transaction(1, &table([Column::new("c", Type::Other)]), [(Op::Insert, None, Some(row))]);
    let (_, message) = encode("protocol=json", false, &blocks).remove(0);
    message.split_once(r#""after":{"c":"#).unwrap().1.rsplit_once(r#"},"unchanged""#).unwrap().0.to_owned()
}

#[test]
fn an_update_reads_as_documented() {
    let update = || (Op::Update, None, order(7, Value::Unchanged));
    let mut blocks = transaction(0x16B_3748, &orders(), [update(), update(), update()]);
    blocks.extend(transaction(0x1_0000_00AB, &orders(), [update()]));
    let messages = encode("protocol=json", false, &blocks);
    let expected = concat!(
        r#"{"op":"update","schema":"public","table":"orders","key":{"id":7},"before":null,"after":{"id":7},"#,
        r#""unchanged":["notes"],"position":"0/16B3748","version":"00000000016b3748-00000002","#,
        r#""commit_time":"2027-01-01T08:00:00.123456Z"}"#
    );
    assert_eq!(messages[2], (r#"{"id":7}"#.to_owned(), expected.to_owned()));
    assert!(messages[3].1.contains(r#""position":"1/AB","version":"00000001000000ab-00000000""#));
}

#[test]
fn every_operation_has_the_same_fields() {
    let (old, new) = (order(1, Value::Absent), order(2, Value::Null));
    let rows = [(Op::Read, None, new.clone()), (Op::Update, old, new)];
    let whole = [Op::Truncate, Op::Ddl, Op::Reset, Op::ReadDone].map(|op| (op, None, None));
    let blocks = transaction(1, &orders(), rows.into_iter().chain(whole));
    let summary = |(key, message): &(String, String)| {
        let (key, it): (Json, Json) = (key.parse().unwrap(), message.parse().unwrap());
        assert_eq!((it.as_object().unwrap().len(), &it["unchanged"]), (10, &json!([])));
        json!([it["op"], key, it["key"], it["before"], it["after"]])
    };
    let (one, two, row) = (json!({"id": 1}), json!({"id": 2}), json!({"id": 2, "notes": null}));
    let mut expected = vec![
        json!(["read", two, two, null, row]),
        json!(["delete", one, one, one, null]),
        json!(["insert", two, two, one, row]),
    ];
    expected.extend(["truncate", "ddl", "reset", "read_done"].map(|op| json!([op, {"__op": op}, null, null, null])));
    assert_eq!(encode("protocol=json", false, &blocks).iter().map(summary).collect::<Vec<_>>(), expected);
    assert_eq!(encode("protocol=json", true, &blocks)[0].0, r#"{"id":2,"__schema":"public","__table":"orders"}"#);
}

#[test]
fn a_table_without_a_key_has_a_null_one() {
    let keyless = table([Column::new("a\"", Type::Int64), Column::new("b", Type::Text)]);
    let blocks = transaction(1, &keyless, [(Op::Insert, None, order(1, Value::Null))]);
    let (key, message) = encode("protocol=json", true, &blocks).remove(0);
    assert!(key.is_empty() && message.contains(r#""key":null,"before":null,"after":{"a\"":1,"b":null}"#), "{message}");
}

#[test]
fn values_keep_every_digit_on_one_line() {
    for (value, text) in [
        (Value::UInt(u64::MAX), "18446744073709551615"),
        (Value::Float32(0.1), "0.1"),
        (Value::Float64(-0.0), "-0.0"),
        (Value::Float32(f32::NEG_INFINITY), r#""-Infinity""#),
        (Value::Float64(f64::NAN), r#""NaN""#),
        (Value::Infinity, r#""infinity""#),
        (Value::Json("{\r\n \"a\\n\": 1.000000000000000000000010\n}\n"), r#"{ "a\n": 1.000000000000000000000010}"#),
    ] {
        assert_eq!(rendered(|row| row.push(value)), text);
    }
}

#[test]
fn arrays_keep_bounds_other_than_one() {
    let grid = |outer, inner: [i32; 2]| {
        let line = |row: &mut RowBuf, bound| array(row, bound, |row| row.push(Value::Null));
        rendered(|row| array(row, outer, |row| inner.into_iter().for_each(|bound| line(row, bound))))
    };
    assert_eq!(rendered(|row| array(row, 1, |_| ())), "[]");
    assert_eq!(grid(1, [1, 1]), "[[null],[null]]");
    assert_eq!(grid(1, [-2, -2]), r#"{"lower_bounds":[1,-2],"elements":[[null],[null]]}"#);
    assert_eq!(grid(0, [1, 5]), r#"{"lower_bounds":[0],"elements":[[null],{"lower_bounds":[5],"elements":[null]}]}"#);
}

fn random_text(random: &mut Rng) -> String {
    (0..random.usize(..40)).map(|_| if random.u8(..8) == 0 { random.char(..) } else { random.char(..'\x7f') }).collect()
}

/// Appends any value. Gives its JSON where the test can tell that by itself.
fn push_random(random: &mut Rng, row: &mut RowBuf, depth: u8) -> Option<Json> {
    let text = random_text(random);
    let (int, float, time) = (random.i64(..), f64::from_bits(random.u64(..)), Time { micros: random.i64(..) });
    let date = Date { year: random.i32(..), month: random.u8(..), day: random.u8(..) };
    let (decimal, document) = (format!("{int}.{}1", random.u128(..)), format!("{:#}", json!({&text: [int]})));
    let (value, json) = match random.u8(..if depth < 3 { 18 } else { 14 }) {
        0 => (Value::Null, Some(Json::Null)),
        1 => (Value::Int(int), Some(json!(int))),
        2 => (Value::Float64(float), float.is_finite().then(|| json!(float))),
        3 => (Value::Float32(f32::from_bits(int as u32)), None),
        4 => (Value::Text(&text), Some(json!(text))),
        5 => (Value::Bytes(text.as_bytes()), Some(json!(BASE64_STANDARD.encode(&text)))),
        6 => (Value::Decimal(&decimal), Some(json!(decimal))),
        7 => (Value::Decimal(&text), Some(json!(text))),
        8 => (Value::Json(&document), document.parse().ok()),
        9 => (Value::TimeTz(time, random.i32(..)), None),
        10 => (Value::Timestamp(Timestamp { date, time }), None),
        11 => (Value::TimestampTz(Timestamp { date, time }), None),
        12 => (Value::Interval(Interval { months: random.i32(..), days: random.i32(..), micros: int }), None),
        13 => (Value::Date(date), None),
        14 => {
            record(row, &text, |row| drop(push_random(random, row, depth + 1)));
            return None;
        }
        _ => {
            let (bound, length) = (random.i32(0..3), random.u8(..3));
            array(row, bound, |row| (0..length).for_each(|_| drop(push_random(random, row, depth + 1))));
            return None;
        }
    };
    row.push(value);
    json
}

/// The values need not match their column's type: a host's own source may send anything.
#[test]
fn any_row_is_one_line_of_json_and_agrees_with_typed_rows() {
    let mut random = Rng::with_seed(1);
    for _ in 0..5000 {
        let decimal = Type::Decimal { precision: None, scale: Some(random.i16(-50..50)) };
        let list = Type::Array(Box::new(Type::Interval));
        let types = [decimal, list, Type::Other, Type::Time { precision: 3 }, Type::Bits { length: None }];
        let mut column = Column::key(random_text(&mut random), random.choice(types).unwrap());
        column.source_type = random.choice(["", "point", "polygon", "hstore"]).unwrap().into();
        let mut row = RowBuf::new();
        let expected = push_random(&mut random, &mut row, 0);
        let blocks = transaction(1, &table([column.clone()]), [(Op::Insert, None, Some(row))]);
        let [after, _] = ["protocol=json", "protocol=debezium"].map(|protocol| {
            let (key, message) = encode(protocol, false, &blocks).remove(0);
            assert!(!message.contains(['\n', '\r']), "{message}");
            let after = message.parse::<Json>().unwrap()["after"].take();
            assert_eq!(key.parse::<Json>().unwrap(), after);
            after
        });
        for params in ["protocol=canal-json", "protocol=debezium&debezium-disable-schema=false"] {
            let (_, message) = encode(params, false, &blocks).remove(0);
            let is_text = |value: &Json| value.is_string() || value.is_null();
            assert!(is_text(&message.parse::<Json>().unwrap()["data"][0][&column.name]) && !message.contains('\n'));
        }
        assert_eq!(blocks[0].changes().next().unwrap().after_as::<Json>().unwrap(), after);
        if let Some(expected) = expected {
            assert_eq!(after[&column.name], expected);
        }
    }
}

#[test]
fn a_format_is_read_from_the_uri_and_a_bad_one_is_named() {
    let format = |params: &str, default| Format::of(&format!("stdout://?{params}").parse().unwrap(), default);
    assert_eq!(format("", Some("canal-json")).unwrap().protocol, Protocol::CanalJson);
    assert_eq!(format("protocol=json", Some("canal-json")).unwrap().protocol, Protocol::Json);
    for param in ["enable-tidb-extension=yes", "debezium-topic-prefix=a b", "debezium-topic-prefix="] {
        assert!(format(param, None).unwrap_err().to_string().contains(param));
    }
}

#[test]
fn commit_ts_orders_as_positions_do() {
    let last = (1 << 40) - 1;
    let one_run = [0, 1, last, last + 1, u64::MAX].map(Position::at);
    let files = [(0, 0), (1, 0), (1, last), (2, 0), ((1 << 24) - 1, last)].map(|(file, at)| Position::new(file, at));
    assert!([one_run, files].iter().all(|positions| positions.map(commit_ts).is_sorted_by(|a, b| a < b)));
    assert!([(1, u64::MAX), (2, 0), (u64::MAX, 0)].map(|(file, at)| commit_ts(Position::new(file, at))).is_sorted());
}

#[test]
fn a_watermark_needs_the_extension_and_compares_with_the_changes_that_it_covers() {
    let blocks = transaction(9000, &orders(), [(Op::Insert, None, order(1, Value::Null))]);
    let watermark = Watermark { time_micros: COMMIT_MICROS, ..Watermark::at(Position::at(9000)) };
    for (protocol, (kind, name), theirs, ours) in [
        ("json", ("/op", "watermark"), "/position", "/position"),
        ("canal-json", ("/type", "TIDB_WATERMARK"), "/_tidb/commitTs", "/_tidb/watermarkTs"),
        ("debezium", ("/op", "m"), "/source/commit_ts", "/source/commit_ts"),
        ("debezium&debezium-disable-schema=false", ("/payload/op", "m"), "/payload/source/lsn", "/payload/source/lsn"),
    ] {
        let (params, mut out) = (format!("protocol={protocol}&enable-tidb-extension=true"), Vec::new());
        assert!(!encoder(&format!("protocol={protocol}")).watermark(&watermark, &mut out));
        assert!(encoder(&params).watermark(&watermark, &mut out));
        let change: Json = encode(&params, false, &blocks)[0].1.parse().unwrap();
        let message: Json = serde_json::from_slice(&out).unwrap();
        assert_eq!(message.pointer(kind).unwrap(), name);
        assert_eq!(message.pointer(ours).unwrap(), change.pointer(theirs).unwrap());
    }
}

#[test]
fn a_stub_has_the_key_and_says_that_it_has_no_more() {
    let stub = |protocol: &str, table: &std::sync::Arc<Table>, location| {
        let update = (Op::Update, order(7, Value::Text("huge")), order(7, Value::Text("huge too")));
        let (blocks, mut out) = (transaction(9000, table, [update]), Vec::new());
        let change = blocks[0].changes().next().unwrap();
        let is_written = encoder(&format!("protocol={protocol}")).stub(change, location, &mut out);
        let text = String::from_utf8(out).unwrap();
        assert!(is_written != text.is_empty() && !text.contains("huge"), "{text}");
        text.parse::<Json>().unwrap_or_default()
    };
    let marks = |it: &Json| json!([it["key_only"], it["claim_check_location"]]);

    let it = stub("json", &orders(), Some("file:///a"));
    assert_eq!(json!([it["key"], it["after"], marks(&it)]), json!([{"id": 7}, null, [true, "file:///a"]]));
    let it = stub("debezium", &orders(), None);
    let row = json!({"id": 7, "notes": "__debezium_unavailable_value"});
    assert_eq!(json!([it["before"], it["after"], marks(&it)]), json!([row, row, [true, null]]));
    let it = stub("debezium&debezium-disable-schema=false", &orders(), None);
    assert_eq!(it["schema"]["fields"][8]["field"], "key_only");
    let it = stub("canal-json", &orders(), None);
    let expected = json!([[{"id": "7"}], {"id": "bigint"}, {"commitTs": 9000, "onlyHandleKey": true}]);
    assert_eq!(json!([it["data"], it["mysqlType"], it["_tidb"]]), expected);

    let keyless = table([Column::new("id", Type::Int64), Column::new("notes", Type::Text)]);
    assert_eq!(stub("canal-json", &keyless, Some("a"))["_tidb"], json!({"commitTs": 9000, "claimCheckLocation": "a"}));
    assert_eq!(stub("canal-json", &keyless, None), Json::Null);
}
