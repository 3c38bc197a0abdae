use serde_json::{Value as Json, json};

use crate::change::*;
use crate::codec::testing::*;

const CANAL: &str = "protocol=canal-json";

fn messages(params: &str, table: &std::sync::Arc<Table>, steps: impl IntoIterator<Item = Step>) -> Vec<Json> {
    encode(params, false, &transaction(9000, table, steps)).iter().map(|(_, value)| value.parse().unwrap()).collect()
}

/// A value's `sqlType`, its `mysqlType` in Canal's own dialect, and its text.
fn column(ty: Type, fill: impl FnOnce(&mut RowBuf)) -> Json {
    let (mut row, table) = (RowBuf::new(), table([Column::new("c", ty)]));
    fill(&mut row);
    let it = messages("protocol=canal-json&content-compatible=true", &table, [(Op::Insert, None, Some(row))]).remove(0);
    json!([it["sqlType"]["c"], it["mysqlType"]["c"], it["data"][0]["c"]])
}

#[test]
fn a_message_has_ticdcs_fields_in_its_order_and_no_key() {
    let update = (Op::Update, order(7, Value::Null), order(7, Value::Text("x")));
    let blocks = transaction(9000, &orders(), [update, (Op::Truncate, None, None), (Op::Ddl, None, None)]);
    let row = concat!(
        r#"{"id":0,"database":"public","table":"orders","pkNames":["id"],"isDdl":false,"type":"UPDATE","#,
        r#""es":1798790400123,"ts":0,"sql":"","sqlType":{"id":-5,"notes":2005},"#,
        r#""mysqlType":{"id":"bigint","notes":"longtext"},"old":[{"id":"7","notes":null}],"#,
        r#""data":[{"id":"7","notes":"x"}]"#
    );
    let truncate = concat!(
        r#"{"id":0,"database":"public","table":"orders","pkNames":null,"isDdl":true,"type":"TRUNCATE","#,
        r#""es":1798790400123,"ts":0,"sql":"TRUNCATE TABLE `public`.`orders`","#,
        r#""sqlType":null,"mysqlType":null,"data":null,"old":null"#
    );
    for (params, end) in [("", "}"), ("&enable-tidb-extension=true", r#","_tidb":{"commitTs":9000}}"#)] {
        let expected = [row, truncate].map(|start| (String::new(), [start, end].concat()));
        assert_eq!(encode(&[CANAL, params].concat(), false, &blocks), expected);
    }
}

/// Fault K6.
#[test]
fn no_digit_or_byte_is_lost() {
    let digits = "-123456789012345678901234567890.1234567890";
    let decimal = Type::Decimal { precision: Some(40), scale: Some(10) };
    assert_eq!(column(decimal, |row| row.push(Value::Decimal(digits))), json!([3, "decimal(40,10)", digits]));
    for (number, code) in [(u64::MAX, 3), (1 << 63, 3), ((1 << 63) - 1, -5)] {
        let expected = json!([code, "bigint unsigned", number.to_string()]);
        assert_eq!(column(Type::UInt64, |row| row.push(Value::UInt(number))), expected);
    }
    let bytes: Vec<u8> = (0..=255).chain(*b"\"end").collect();
    let text: String = bytes.iter().copied().map(char::from).collect();
    assert_eq!(column(Type::Bytes, |row| row.push(Value::Bytes(&bytes))), json!([2004, "longblob", text]));
}

/// Fault K6.
#[test]
fn a_one_column_update_is_in_the_dialect_that_was_asked_for() {
    let price = Column::new("price", Type::Decimal { precision: Some(5), scale: Some(2) });
    let table = table([Column::key("id", Type::Int32), price, Column::new("name", Type::Text)]);
    let row = |name| Some(RowBuf::from_iter([Value::Int(1), Value::Decimal("1.50"), name]));
    let update = |params, old| {
        let it = messages(params, &table, [(Op::Update, old, row(Value::Text("b")))]).remove(0);
        json!([it["mysqlType"]["price"], it["old"]])
    };
    assert_eq!(update(CANAL, row(Value::Null)), json!(["decimal", [{"id": "1", "price": "1.50", "name": null}]]));
    assert_eq!(update(CANAL, None), json!(["decimal", [{"id": "1"}]]));
    let canals_own = "protocol=canal-json&content-compatible=true";
    assert_eq!(update(canals_own, row(Value::Null)), json!(["decimal(5,2)", [{"name": null}]]));
}

#[test]
fn types_have_their_documented_forms() {
    let (date, time) = (Date { year: 2024, month: 2, day: 29 }, Time { micros: 47_655_120_000 });
    let (at, midnight) = (Timestamp { date, time }, Time { micros: 0 });
    let interval = Interval { months: 1, days: -2, micros: 0 };
    for (ty, value, expected) in [
        (Type::Bool, Value::Bool(true), json!([-6, "tinyint(1)", "1"])),
        (Type::Int16, Value::Int(-1), json!([5, "smallint", "-1"])),
        (Type::Float32, Value::Float32(0.1), json!([7, "float", "0.1"])),
        (Type::Float64, Value::Float64(1e21), json!([8, "double", "1000000000000000000000"])),
        (Type::Float64, Value::Float64(f64::NEG_INFINITY), json!([8, "double", "-Infinity"])),
        (Type::Json, Value::Json("[\n1.50]"), json!([12, "json", "[\n1.50]"])),
        (Type::Enum, Value::Text("happy"), json!([12, "varchar(64)", "happy"])),
        (Type::Bits { length: Some(4) }, Value::Text("0110"), json!([-7, "bit(4)", "6"])),
        (Type::Bits { length: None }, Value::Text("0110"), json!([2005, "longtext", "0110"])),
        (Type::Date, Value::Date(date), json!([91, "date", "2024-02-29"])),
        (Type::Date, Value::Infinity, json!([91, "date", "infinity"])),
        (Type::Time { precision: 0 }, Value::Time(midnight), json!([92, "time", "00:00:00"])),
        (Type::Time { precision: 2 }, Value::Time(midnight), json!([92, "time(2)", "00:00:00.00"])),
        (Type::TimeTz, Value::TimeTz(time, 3600), json!([12, "varchar(64)", "13:14:15.12+01:00"])),
        (Type::Timestamp { precision: 3 }, Value::Timestamp(at), json!([93, "datetime(3)", "2024-02-29 13:14:15.120"])),
        (Type::TimestampTz, Value::TimestampTz(at), json!([93, "timestamp(6)", "2024-02-29 13:14:15.120000"])),
        (Type::Interval, Value::Interval(interval), json!([12, "varchar(64)", "P1M-2D"])),
    ] {
        assert_eq!(column(ty, |row| row.push(value)), expected);
    }
    let list = column(Type::Array(Box::new(Type::Text)), |row| array(row, 1, |row| row.push(Value::Text("\""))));
    assert_eq!(list, json!([12, "json", r#"["\""]"#]));
}

#[test]
fn a_value_that_was_not_sent_is_never_null() {
    let steps = [(Op::Update, order(1, Value::Absent), order(2, Value::Unchanged))];
    let summary = |it: &Json| json!([it["type"], it["data"], it["_tidemill"]]);
    let expected = json!([
        ["DELETE", [{"id": "1"}], null],
        ["INSERT", [{"id": "2", "notes": "__tidemill_unchanged_value"}], {"unchanged": ["notes"]}],
    ]);
    assert_eq!(messages(CANAL, &orders(), steps).iter().map(summary).collect::<Json>(), expected);
}
