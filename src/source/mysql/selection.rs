//! A column's value from a query, as the log would show it.

use super::json;
use crate::change::{Column, Date, RowBuf, Time, Timestamp, Type, Value};
use crate::client::mysql::quote_name;

/// SQL for a column in a form that loses nothing.
pub fn selected(column: &Column) -> String {
    let name = quote_name(&column.name);
    match column.ty {
        Type::Float32 | Type::Float64 => format!("CAST({name} AS DOUBLE)"),
        Type::Bits { length } => format!("LPAD(BIN({name} + 0), {}, '0')", length.unwrap_or(1)),
        _ => name,
    }
}

#[inline]
pub fn push(column: &Column, bytes: &[u8], row: &mut RowBuf) -> Option<()> {
    if column.ty == Type::Bytes {
        row.push(Value::Bytes(bytes));
        return Some(());
    }
    let (text, compacted) = (str::from_utf8(bytes).ok()?, &mut String::new());
    let timestamp =
        || text.split_once(' ').and_then(|(day, clock)| Some(Timestamp { date: date(day)?, time: time(clock)? }));
    row.push(match column.ty {
        Type::Int16 | Type::Int32 | Type::Int64 => Value::Int(text.parse().ok()?),
        Type::UInt64 => Value::UInt(text.parse().ok()?),
        Type::Float32 => Value::Float32(text.parse::<f64>().ok()? as f32),
        Type::Float64 => Value::Float64(text.parse().ok()?),
        // Without the zeros of ZEROFILL.
        Type::Decimal { .. } => {
            let zeros =
                text.bytes().zip(text.bytes().skip(1)).take_while(|pair| matches!(pair, (b'0', b'0'..=b'9'))).count();
            Value::Decimal(&text[zeros..])
        }
        Type::Json => {
            *compacted = json::compact(text);
            Value::Json(compacted)
        }
        Type::Date => Value::Date(date(text)?),
        Type::Time { .. } => Value::Time(time(text)?),
        Type::Timestamp { .. } => Value::Timestamp(timestamp()?),
        Type::TimestampTz => Value::TimestampTz(timestamp()?),
        _ => Value::Text(text),
    });
    Some(())
}

fn date(text: &str) -> Option<Date> {
    Some(Date {
        year: text.get(..4)?.parse().ok()?,
        month: text.get(5..7)?.parse().ok()?,
        day: text.get(8..)?.parse().ok()?,
    })
}

fn time(text: &str) -> Option<Time> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (clock, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds =
        clock.split(':').try_fold(0, |seconds: i64, part| Some(seconds * 60 + i64::from(part.parse::<u16>().ok()?)))?;
    Some(Time { micros: sign * (seconds * 1_000_000 + format!("{fraction:0<6}").parse::<i64>().ok()?) })
}
