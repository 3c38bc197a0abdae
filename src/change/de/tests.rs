use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use serde_json::value::RawValue;

use crate::change::*;
use crate::error::{Error, Result};

fn table(columns: &[&str]) -> Arc<Table> {
    let column = |name: &&str| Column { key: name.ends_with("id"), ..Column::new(*name, Type::Other) };
    Arc::new(Table::new(TableId(1), TableName::new("public", "orders"), columns.iter().map(column)))
}

fn read<T: DeserializeOwned>(row: &RowBuf) -> Result<T> {
    row.as_row(&table(&["c"])).deserialize::<(T,)>().map(|(value,)| value)
}

fn value<T: DeserializeOwned>(value: Value<'_>) -> Result<T> {
    read(&RowBuf::from_iter([value]))
}

#[track_caller]
fn assert_says<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn a_struct_takes_its_columns_by_name_and_borrows_them() {
    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum State {
        Open,
    }
    #[derive(Debug, PartialEq, Deserialize)]
    struct Order<'a> {
        state: State,
        id: u16,
        name: &'a str,
        photo: &'a [u8],
        note: Option<String>,
        day: String,
    }
    let table = table(&["id", "name", "unasked", "photo", "note", "state", "day"]);
    let day = Value::Date(Date { year: 2024, month: 2, day: 29 });
    let row = [Value::Int(7), Value::Text("é"), Value::Unchanged, Value::Bytes(&[0, 255]), Value::Null];
    let row = RowBuf::from_iter(row.into_iter().chain([Value::Text("open"), day]));
    let order = Order { state: State::Open, id: 7, name: "é", photo: &[0, 255], note: None, day: "2024-02-29".into() };
    assert_eq!(row.as_row(&table).deserialize::<Order<'_>>().unwrap(), order);
}

#[test]
fn a_key_is_a_scalar_a_tuple_or_a_map() {
    let row = RowBuf::from_iter([Value::Int(7), Value::Text("x")]);
    let (single, double) = (table(&["id", "name"]), table(&["id", "shop_id"]));
    let (single, double) = (row.as_row(&single).key().unwrap(), row.as_row(&double).key().unwrap());
    assert_eq!(single.deserialize::<i64>().unwrap(), 7);
    assert_eq!(single.deserialize::<BTreeMap<&str, u8>>().unwrap(), BTreeMap::from([("id", 7)]));
    assert_eq!(double.deserialize::<(i8, char)>().unwrap(), (7, 'x'));
    assert_says(double.deserialize::<i64>(), &["public.orders", "id, shop_id"]);
    assert_says(double.deserialize::<(i64,)>(), &["public.orders", "id, shop_id"]);

    let (binary, table) = (RowBuf::from_iter([Value::Bytes(&[1, 2])]), table(&["id"]));
    assert_eq!(binary.as_row(&table).deserialize::<Vec<u8>>().unwrap(), [1, 2]);
    assert_eq!(binary.as_row(&table).deserialize::<[u8; 2]>().unwrap(), [1, 2]);
}

#[test]
fn a_column_that_was_not_sent_is_never_none() {
    for (unsent, field) in [(Value::Unchanged, Field::Unchanged), (Value::Absent, Field::Absent)] {
        assert_says(value::<Option<String>>(unsent), &["public.orders", "\"c\"", "Field<T>"]);
        assert_says(value::<serde_json::Value>(unsent), &["public.orders", "\"c\"", "Field<T>"]);
        assert_eq!(value::<Field<Option<String>>>(unsent).unwrap(), field);
    }
    assert_eq!(value::<Field<Option<i8>>>(Value::Null).unwrap(), Field::Value(None));
    assert_eq!(value::<Field<i8>>(Value::Int(1)).unwrap().into_value(), Some(1));
    assert_says(value::<Field<i8>>(Value::Null), &["NULL", "Option"]);
}

#[test]
fn numbers_never_wrap_or_round_silently() {
    assert_says(value::<i8>(Value::Int(128)), &["\"c\"", "128"]);
    assert_says(value::<u64>(Value::Int(-1)), &["-1"]);
    assert_says(value::<i64>(Value::UInt(u64::MAX)), &["18446744073709551615"]);
    assert_says(value::<f64>(Value::Int(i64::MAX)), &["round"]);
    assert_says(value::<f32>(Value::Int((1 << 24) + 1)), &["round"]);
    assert_says(value::<f32>(Value::Float64(1e300)), &["too large"]);
    assert_says(value::<i64>(Value::Float64(1.5)), &["1.5"]);
    assert_says(value::<i64>(Value::Decimal("19.90")), &["whole"]);
    assert_says(value::<i64>(Value::Decimal("NaN")), &["integer"]);
    assert_eq!(value::<i64>(Value::Decimal("-19.00")).unwrap(), -19);
    assert_eq!(value::<u128>(Value::Decimal(&u128::MAX.to_string())).unwrap(), u128::MAX);
    assert_eq!(value::<f64>(Value::Decimal("19.90")).unwrap(), 19.9);
    assert_eq!(value::<f64>(Value::Decimal("-Infinity")).unwrap(), f64::NEG_INFINITY);
    assert_eq!(value::<String>(Value::Decimal("19.90")).unwrap(), "19.90");
    assert!(value::<f32>(Value::Float32(f32::NAN)).unwrap().is_nan());
}

#[test]
fn a_json_column_is_a_type_or_its_text() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Document {
        n: u128,
    }
    let text = r#"{"s": "\\\"", "n": 123456789012345678901234567890}"#;
    assert_eq!(value::<Document>(Value::Json(text)).unwrap().n, 123_456_789_012_345_678_901_234_567_890);
    assert_eq!(value::<String>(Value::Json(text)).unwrap(), text);
    assert_eq!(value::<Box<RawValue>>(Value::Json(text)).unwrap().get(), text);
    assert_says(value::<serde_json::Value>(Value::Json(text)), &["64 bits"]);
    assert_says(value::<Document>(Value::Json("{}")), &["\"c\"", "missing field `n`"]);

    let harmless = r#"["\"123456789012345678901234567890", 18446744073709551615, 1000000000000000000000000]"#;
    let expected = json!(["\"123456789012345678901234567890", u64::MAX, 1e24]);
    assert_eq!(value::<serde_json::Value>(Value::Json(harmless)).unwrap(), expected);
    assert_eq!(value::<Option<serde_json::Value>>(Value::Json("null")).unwrap(), Some(json!(null)));
}

#[test]
fn arrays_and_records_nest() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Pair {
        a: Option<i32>,
    }
    let mut row = RowBuf::new();
    let pair = |row: &mut RowBuf, a| {
        row.push_record(|record| {
            record.push(Value::Text("a"));
            record.push(a);
            Ok::<_, Error>(())
        })
    };
    row.push_array(0, |array| pair(array, Value::Int(1)).and(pair(array, Value::Null))).unwrap();
    assert_eq!(read::<Vec<Pair>>(&row).unwrap(), [Pair { a: Some(1) }, Pair { a: None }]);
    assert_eq!(read::<Vec<(Option<i32>,)>>(&row).unwrap(), [(Some(1),), (None,)]);
    let bounded = json!({"lower_bounds": [0], "elements": [{"a": 1}, {"a": null}]});
    assert_eq!(read::<serde_json::Value>(&row).unwrap(), bounded);
    assert_says(read::<[Pair; 1]>(&row), &["\"c\"", "length 2"]);
}

#[test]
fn a_missing_image_needs_an_option() {
    let (table, row) = (table(&["id"]), RowBuf::from_iter([Value::Int(7)]));
    let mut builder = BlockBuilder::new(Watermark::default());
    builder.begin(Transaction { position: Position::at(1), commit_micros: 0, id: 1 }).unwrap();
    builder.push(Op::Delete, &table, Some(&row), None).unwrap();
    builder.commit(Watermark::at(Position::at(1))).unwrap();
    let block = builder.flush().unwrap();
    let change = block.changes().next().unwrap();
    assert_eq!((change.key_as().unwrap(), change.before_as().unwrap()), (7, Some(7)));
    assert_eq!(change.after_as::<Option<i32>>().unwrap(), None);
    assert_says(change.after_as::<serde_json::Value>(), &["delete of public.orders has no new row", "Option"]);
}
