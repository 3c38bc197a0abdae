//! The parsers give back what was printed, and survive any damage.

use bytes::BufMut;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::calendar;
use super::pgoutput::{Frame, Message};
use super::value::{Parser, Shape};
use crate::change::{Column, Interval, RowBuf, Table, TableId, TableName, Type, Value};

fn parse(shape: &Shape, text: &[u8]) -> RowBuf {
    let mut row = RowBuf::new();
    Parser::default().push(shape, text, &mut row);
    row
}

fn array(element: Shape) -> Shape {
    Shape::Array { element: Box::new(element), delimiter: b',' }
}

fn samples() -> Vec<(Shape, &'static str)> {
    let record = Shape::Record(vec![("a".into(), Shape::Int), ("b".into(), array(Shape::Text))]);
    vec![
        (Shape::Bool, "t"),
        (Shape::Int, "-9223372036854775808"),
        (Shape::Float64, "-1.5e+300"),
        (Shape::Decimal, "-19.90"),
        (Shape::Money { scale: 3 }, "-$1,234.56"),
        (Shape::Bytes, r"\x00ff"),
        (Shape::Date, "4713-01-01 BC"),
        (Shape::TimeTz, "24:00:00-15:59:59"),
        (Shape::TimestampTz, "294276-12-31 23:59:59.999999+00"),
        (Shape::Interval, "P178956970Y7M-2147483648DT-2562047788H-54.775808S"),
        (array(Shape::Int), "[0:1][-2:-1]={{1,2},{3,NULL}}"),
        (array(record), r#"{"(1,\"{\"\"a b\"\",c}\")","(,)"}"#),
    ]
}

/// One of each message that carries data.
fn frames() -> Vec<Vec<u8>> {
    let tuple = b"\0\x03t\0\0\0\x0212nu";
    let messages: [&[&[u8]]; 7] = [
        &[b"B", &[1; 20]],
        &[b"C", &[1; 25]],
        &[b"R\0\0\0\x07public\0t\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff"],
        &[b"I\0\0\0\x07N", tuple],
        &[b"U\0\0\0\x07K", tuple, b"N", tuple],
        &[b"D\0\0\0\x07O", tuple],
        &[b"T\0\0\0\x02\0\0\0\0\x07\0\0\0\x08"],
    ];
    let data = messages.into_iter().map(|parts| [&b"w"[..], &[0; 24], &parts.concat()].concat());
    data.chain([[&b"k"[..], &[1; 17]].concat()]).collect()
}

fn damage(mut bytes: Vec<u8>, edits: Vec<(Index, u8, u8)>) -> Vec<u8> {
    for (place, byte, kind) in edits {
        let at = place.index(bytes.len() + 1);
        let (removed, inserted) = [(0, 1), (1, 1), (1, 0), (0, 20), (usize::MAX, 0)][usize::from(kind)];
        bytes.splice(at..at.saturating_add(removed).min(bytes.len()), std::iter::repeat_n(byte, inserted));
    }
    bytes
}

fn edits() -> impl Strategy<Value = Vec<(Index, u8, u8)>> {
    let byte = prop_oneof![any::<u8>(), prop::sample::select(&br#"{}()[]",\:=-+.09TS"#[..])];
    prop::collection::vec((any::<Index>(), byte, 0..5_u8), 1..4)
}

#[test]
fn a_message_that_is_cut_short_is_refused() {
    for frame in frames() {
        assert!(Frame::parse(&frame).is_some(), "{frame:?}");
        assert!((0..frame.len()).all(|length| Frame::parse(&frame[..length]).is_none()), "{frame:?}");
    }
}

#[test]
fn money_keeps_its_true_scale() {
    for (scale, text, expected) in
        [(0, "$12.34", "1234"), (2, "$0.00", "0.00"), (3, "-$0.05", "-0.005"), (3, "$1,234.56", "123.456")]
    {
        assert_eq!(parse(&Shape::Money { scale }, text.as_bytes()), [Value::Decimal(expected)].into_iter().collect());
    }
}

#[test]
fn what_does_not_parse_stays_text() {
    for (shape, sample) in samples() {
        assert_ne!(parse(&shape, sample.as_bytes()), [Value::Text(sample)].into_iter().collect());
        let spoilt = format!("{sample}?");
        assert_eq!(parse(&shape, spoilt.as_bytes()), [Value::Text(&spoilt)].into_iter().collect());
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(14),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_message_is_refused_or_whole(frame in prop::sample::select(frames()), edits in edits()) {
        if let Some(Frame::Data { message: Message::Row { old, new, .. }, .. }) = Frame::parse(&damage(frame, edits)) {
            for tuple in old.into_iter().chain(new) {
                prop_assert_eq!(tuple.iter().filter(|(offset, _)| tuple.at(*offset).is_some()).count(), tuple.len);
            }
        }
    }

    #[test]
    fn a_damaged_value_is_still_one_value((shape, text) in prop::sample::select(samples()), edits in edits()) {
        let table = Table::new(TableId(1), TableName::new("s", "t"), ["a", "b"].map(|name| Column::new(name, Type::Other)));
        prop_assert_eq!(parse(&shape, &damage(text.into(), edits)).as_row(&table).iter().count(), 1);
    }

    #[test]
    fn quoting_in_a_record_in_an_array_is_undone(fields in prop::collection::vec(prop::option::of(r#"[a"\\,(){} é]{0,6}"#), 1..4)) {
        let quote = |text: &String| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\"\""));
        let record: Vec<_> = fields.iter().map(|field| field.as_ref().map(quote).unwrap_or_default()).collect();
        let text = format!("{{\"({})\"}}", record.join(",").replace('\\', r"\\").replace('"', "\\\""));
        let mut expected = RowBuf::new();
        let fill = |row: &mut RowBuf| {
            for field in &fields {
                row.push(Value::Text("f"));
                row.push(field.as_deref().map_or(Value::Null, Value::Text));
            }
            Ok::<_, ()>(())
        };
        expected.push_array(1, |row| row.push_record(fill)).unwrap();
        let shape = array(Shape::Record(vec![("f".into(), Shape::Text); fields.len()]));
        prop_assert_eq!(parse(&shape, text.as_bytes()), expected);
    }

    #[test]
    fn every_interval_is_read_exactly(months: i32, days: i32, micros: i64) {
        let (hours, minutes, rest) = (micros / 3_600_000_000, micros / 60_000_000 % 60, (micros % 60_000_000).abs());
        let seconds = format!("{}{}.{:06}", if micros < 0 { "-" } else { "" }, rest / 1_000_000, rest % 1_000_000);
        let text = format!("P{}Y{}M{days}DT{hours}H{minutes}M{seconds}S", months / 12, months % 12);
        prop_assert_eq!(calendar::interval(text.as_bytes()), Some(Interval { months, days, micros }));
    }

    #[test]
    fn every_bytea_is_read_exactly(bytes: Vec<u8>) {
        let mut text = br"\x".to_vec();
        bytes.iter().for_each(|byte| text.put_slice(format!("{byte:02x}").as_bytes()));
        prop_assert_eq!(parse(&Shape::Bytes, &text), [Value::Bytes(&bytes)].into_iter().collect());
    }
}
