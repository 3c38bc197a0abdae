use serde_json::{Value as Json, json};

use crate::change::*;
use crate::codec::testing::*;

const DAY: Date = Date { year: 2024, month: 2, day: 29 };
const TIME: Time = Time { micros: 47_655_123_456 };
const AT: Timestamp = Timestamp { date: DAY, time: TIME };

fn encoded(column: Column, fill: impl FnOnce(&mut RowBuf)) -> Json {
    let mut row = RowBuf::new();
    fill(&mut row);
    let blocks = transaction(1, &table([column]), [(Op::Update, None, Some(row))]);
    encode("protocol=debezium", false, &blocks)[0].1.parse::<Json>().unwrap()["after"]["c"].take()
}

fn of(ty: Type) -> Column {
    Column::new("c", ty)
}

fn other(source_type: &str) -> Column {
    Column { source_type: source_type.into(), ..of(Type::Other) }
}

fn list(ty: Type) -> Column {
    of(Type::Array(Box::new(ty)))
}

fn numeric(scale: Option<i16>) -> Type {
    Type::Decimal { precision: None, scale }
}

#[track_caller]
fn assert_encodings<'a>(cases: impl IntoIterator<Item = (Column, Value<'a>, Json)>) {
    for (column, value, expected) in cases {
        assert_eq!(encoded(column, |row| row.push(value)), expected, "{value:?}");
    }
}

#[test]
fn the_envelope_has_debeziums_fields_in_its_order() {
    let blocks = transaction(9000, &orders(), [1, 2].map(|id| (Op::Insert, None, order(id, Value::Text("x")))));
    let expected = concat!(
        r#"{"before":null,"after":{"id":2,"notes":"x"},"source":{"version":""#,
        env!("CARGO_PKG_VERSION"),
        r#"","connector":"postgresql","name":"cdc","ts_ms":1798790400123,"snapshot":"false","db":"shop","#,
        r#""sequence":"[\"9000\",\"1\"]","ts_us":1798790400123456,"ts_ns":1798790400123456000,"schema":"public","#,
        r#""table":"orders","txId":771,"lsn":9000,"xmin":null,"origin":null,"origin_lsn":null},"transaction":null,"#,
        r#""op":"c","ts_ms":0,"ts_us":0,"ts_ns":0}"#
    );
    assert_eq!(encode("protocol=debezium", false, &blocks)[1], (r#"{"id":2}"#.to_owned(), expected.to_owned()));
    let routed = r#"{"id":2,"__dbz__physicalTableIdentifier":"cdc.public.orders"}"#;
    assert_eq!(encode("protocol=debezium", true, &blocks)[1].0, routed);
}

#[test]
fn operations_map_to_debeziums() {
    let rows =
        [(Op::Read, None, order(1, Value::Null)), (Op::Update, order(1, Value::Absent), order(2, Value::Unchanged))];
    let whole = [Op::Truncate, Op::Ddl, Op::Reset, Op::ReadDone].map(|op| (op, None, None));
    let summary = |(key, message): (String, String)| {
        let it: Json = message.parse().unwrap();
        json!([it["op"], key, it["before"], it["after"], it["source"]["snapshot"]])
    };
    let messages = encode("protocol=debezium", false, &transaction(1, &orders(), rows.into_iter().chain(whole)));
    let expected = json!([
        ["r", r#"{"id":1}"#, null, {"id": 1, "notes": null}, "true"],
        ["d", r#"{"id":1}"#, {"id": 1, "notes": null}, null, "false"],
        ["c", r#"{"id":2}"#, null, {"id": 2, "notes": "__debezium_unavailable_value"}, "false"],
        ["t", "", null, null, "false"],
        ["t", "", null, null, "false"],
    ]);
    assert_eq!(messages.into_iter().map(summary).collect::<Json>(), expected);
}

#[test]
fn a_key_has_the_bytes_that_debezium_gives_it() {
    let row = RowBuf::from_iter([Value::Text("é😀\x1f😀")]);
    let blocks = transaction(1, &table([Column::key("k", Type::Text)]), [(Op::Insert, None, Some(row))]);
    assert_eq!(encode("protocol=debezium", false, &blocks)[0].0, r#"{"k":"é\uD83D\uDE00\u001F\uD83D\uDE00"}"#);
}

#[test]
fn types_have_debeziums_default_encodings() {
    let interval = Interval { months: 14, days: 3, micros: 14_706_789_000 };
    let before_1970 = Timestamp::from_unix_micros(-1000).unwrap();
    let point = json!({"x": 1.5, "y": 2.5, "wkb": "AQEAAAAAAAAAAAD4PwAAAAAAAARA", "srid": null});
    let pairs = r#""k"=>"v", "n"=>NULL, "\"\\"=>"a, "#.to_owned() + "\n\"";
    assert_encodings([
        (of(numeric(Some(2))), Value::Decimal("12345.67"), json!("EtaH")),
        (of(numeric(None)), Value::Decimal("123456789.000000001"), json!({"scale": 9, "value": "AbabS6V0kgE="})),
        (of(Type::Bytes), Value::Bytes(&[0xde, 0xad, 0xbe, 0xef]), json!("3q2+7w==")),
        (of(Type::Bits { length: Some(1) }), Value::Text("1"), json!(true)),
        (of(Type::Bits { length: Some(10) }), Value::Text("1000000011"), json!("AwI=")),
        (of(Type::Bits { length: None }), Value::Text("1000000100000001100000100"), json!("BAMCAQ==")),
        (of(Type::Date), Value::Date(DAY), json!(19782)),
        (of(Type::Time { precision: 6 }), Value::Time(TIME), json!(47_655_123_456_i64)),
        (of(Type::Time { precision: 3 }), Value::Time(Time { micros: 47_655_123_000 }), json!(47_655_123)),
        (of(Type::TimeTz), Value::TimeTz(TIME, 14 * 3600), json!("23:14:15.123456Z")),
        (of(Type::Timestamp { precision: 6 }), Value::Timestamp(AT), json!(1_709_212_455_123_456_i64)),
        (of(Type::Timestamp { precision: 3 }), Value::Timestamp(before_1970), json!(-1)),
        (of(Type::Timestamp { precision: 6 }), Value::Infinity, json!(i64::MAX)),
        (of(Type::TimestampTz), Value::TimestampTz(AT), json!("2024-02-29T13:14:15.123456Z")),
        (of(Type::TimestampTz), Value::NegInfinity, json!("-infinity")),
        (of(Type::Interval), Value::Interval(interval), json!(37_091_106_789_000_i64)),
        (of(Type::Json), Value::Json(r#"{"b": 1}"#), json!(r#"{"b": 1}"#)),
        (other("point"), Value::Text("(1.5,2.5)"), point),
        (other("hstore"), Value::Text(&pairs), json!(r#"{"k":"v","n":null,"\"\\":"a, \n"}"#)),
        (other("hstore"), Value::Text(""), json!("{}")),
    ]);
}

#[test]
fn what_debezium_loses_is_kept() {
    assert_encodings([
        (of(numeric(Some(2))), Value::Decimal("NaN"), json!("NaN")),
        (of(Type::Date), Value::Infinity, json!("infinity")),
    ]);
    let grid = |row: &mut RowBuf| array(row, 1, |row| array(row, 1, |row| row.push(Value::Decimal("1.10"))));
    assert_eq!(encoded(list(numeric(Some(2))), grid), json!([["bg=="]]));
    let price = of(Type::Record(vec![Column::new("net", numeric(Some(2)))]));
    assert_eq!(encoded(price, |row| record(row, "net", |row| row.push(Value::Decimal("1.1")))), json!({"net": "bg=="}));
}

#[test]
fn the_placeholder_takes_its_columns_form() {
    const TEXT: &str = "__debezium_unavailable_value";
    assert_encodings([
        (of(Type::Text), Value::Absent, json!(TEXT)),
        (of(Type::Bytes), Value::Unchanged, json!("X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==")),
        (list(Type::Text), Value::Unchanged, json!([TEXT])),
        (list(Type::Int32), Value::Unchanged, json!(TEXT.as_bytes())),
        (other("hstore"), Value::Unchanged, json!(json!({TEXT: TEXT}).to_string())),
    ]);
}

#[test]
fn a_schema_is_true_to_its_payload_in_every_message() {
    let row = |id, price| Some(RowBuf::from_iter([id, price]));
    let table = table([Column::key("id", Type::Date), Column::new("price", numeric(Some(2)))]);
    let fitting = || (Op::Update, None, row(Value::Date(DAY), Value::Decimal("1.50")));
    let misfits = (Op::Update, None, row(Value::Infinity, Value::Unchanged));
    let blocks = transaction(1, &table, [fitting(), misfits, fitting()]);
    let summary = |(key, value): (String, String)| {
        let (key, value): (Json, Json) = (key.parse().unwrap(), value.parse().unwrap());
        let [before, after] = [0, 1].map(|row| value["schema"]["fields"][row]["fields"][1]["type"].clone());
        json!([key["schema"]["name"], key["schema"]["fields"][0]["type"], before, after])
    };
    let params = "protocol=debezium&debezium-disable-schema=false&debezium-topic-prefix=old";
    let expected = [("int32", "bytes"), ("string", "string"), ("int32", "bytes")];
    let expected = expected.map(|(key, after)| json!(["old.public.orders.Key", key, "bytes", after]));
    assert_eq!(encode(params, false, &blocks).into_iter().map(summary).collect::<Vec<_>>(), expected);
}
