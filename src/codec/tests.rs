//! The `json` protocol, and what all protocols promise.

use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;
use serde_json::{Value as Json, json};

use super::testing::*;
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
    let (decimal, document) = (format!("{int}.{}", random.u128(..)), format!("{:#}", json!({&text: [int]})));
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
        let types = [decimal, Type::Other, Type::Time { precision: 3 }, Type::Bits { length: None }];
        let mut column = Column::key(random_text(&mut random), random.choice(types).unwrap());
        column.source_type = random.choice(["", "point", "hstore"]).unwrap().into();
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
        assert_eq!(blocks[0].changes().next().unwrap().after_as::<Json>().unwrap(), after);
        if let Some(expected) = expected {
            assert_eq!(after[&column.name], expected);
        }
    }
}
