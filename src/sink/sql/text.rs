//! A value as the text that a target's column reads it from. One that the server would round or cut is refused here.

use std::fmt::Write;

use super::session::Engine;
use super::target::{Kind, Slot};
use crate::change::{Array, Date, Iso, Time, Timestamp, Value};
use crate::codec::write_value;

/// Why a value does not fit, as in "it has …".
pub(super) type Misfit = &'static str;

/// How a value's text may stand in a statement.
#[derive(PartialEq)]
pub(super) enum Text<'a> {
    Null,
    /// In MySQL, without quotes.
    Bare(&'a str),
    Quoted(&'a str),
}

/// The value's own text where that will do, or else what is written to `scratch`.
#[inline]
pub(super) fn text<'a>(
    engine: Engine,
    slot: &Slot,
    value: Value<'a>,
    scratch: &'a mut String,
) -> Result<Text<'a>, Misfit> {
    let text = match value {
        // MySQL would put the time or a counter in its place.
        Value::Null if !slot.is_nullable => Err("no value, and the column needs one"),
        Value::Null => Ok(Text::Null),
        Value::Text(text) if matches!(slot.kind, Kind::Text(_)) => {
            check_text(engine, &slot.kind, text).map(Text::Quoted)
        }
        _ => {
            scratch.clear();
            let is_bare = write(engine, &slot.kind, value, scratch)?;
            let is_text = matches!(slot.kind, Kind::Text(_));
            Ok(if is_bare && !is_text {
                Text::Bare(scratch)
            } else {
                Text::Quoted(check_text(engine, &slot.kind, scratch)?)
            })
        }
    }?;
    if let (Some(quirk), Text::Bare(text) | Text::Quoted(text)) = (&slot.quirk, &text) {
        quirk.check(&slot.declared, value, text)?;
    }
    Ok(text)
}

/// A value as a literal that a column of its own type compares with. None if the engine has no such value.
pub(crate) fn plain_literal(is_postgres: bool, value: Value<'_>) -> Option<String> {
    let (engine, mut text) = (if is_postgres { Engine::Postgres } else { Engine::MySql }, String::new());
    let is_bare = write(engine, &Kind::Exact { whole: None, scale: None }, value, &mut text).ok()?;
    check_text(engine, &Kind::Other, &text).ok()?;
    Some(if is_bare && !is_postgres { text } else { engine.literal(&text) })
}

/// The default that gives a new column of the SQL type `ty` this value, unless that is NULL. None if there is no such.
pub(super) fn default_literal(engine: Engine, ty: &str, value: Value<'_>) -> Option<Option<String>> {
    let (name, mut text) = (ty.split([' ', '(']).next().unwrap_or(ty), String::new());
    let is_long = ["text", "blob", "json"].iter().any(|long| name.ends_with(long));
    let kind = match (name, value) {
        (_, Value::Null) => return Some(None),
        _ if ty.ends_with("[]") => Kind::Array(Kind::Other.into(), if name == "box[]" { ';' } else { ',' }),
        ("json" | "jsonb", _) => Kind::Json,
        ("bit", _) => Kind::Bits,
        ("decimal", _) => Kind::Exact { whole: None, scale: Some(30) },
        (_, Value::Float32(_) | Value::Float64(_)) => Kind::Float64,
        _ if is_long || name.ends_with("char") => Kind::Text(None),
        _ => Kind::Exact { whole: None, scale: None },
    };
    let is_bare = write(engine, &kind, value, &mut text).ok()? && engine != Engine::Postgres;
    check_text(engine, &Kind::Other, &text).ok()?;
    // MySQL takes only an expression for these, and mangles the quotes and backslashes of a string in one.
    Some(Some(match (is_long && engine != Engine::Postgres, is_bare) {
        (true, true) => format!("({text})"),
        (true, false) => {
            format!("(CONVERT(x'{}' USING utf8mb4))", String::from_iter(text.bytes().map(|it| format!("{it:02x}"))))
        }
        (false, true) => text,
        (false, false) => engine.literal(&text),
    }))
}

#[inline]
fn check_text<'a>(engine: Engine, kind: &Kind, text: &'a str) -> Result<&'a str, Misfit> {
    match *kind {
        // Spaces beyond the limit would be dropped without a word.
        Kind::Text(Some(most)) if text.len() > most && text.chars().count() > most => Err("too many characters"),
        _ if engine == Engine::Postgres && memchr::memchr(0, text.as_bytes()).is_some() => Err("a zero byte"),
        _ => Ok(text),
    }
}

/// Gives whether MySQL takes it without quotes.
fn write(engine: Engine, kind: &Kind, value: Value<'_>, out: &mut String) -> Result<bool, Misfit> {
    let (is_postgres, start) = (engine == Engine::Postgres, out.len());
    match value {
        Value::Bool(truth) => out.push(if truth { '1' } else { '0' }),
        Value::Int(number) => out.push_str(itoa::Buffer::new().format(number)),
        Value::UInt(number) => out.push_str(itoa::Buffer::new().format(number)),
        Value::Decimal(digits) => out.push_str(digits),
        // Widened exactly, since MySQL reads a double and narrows that.
        Value::Float32(number) if matches!(kind, Kind::Float32 | Kind::Float64) => {
            return write(engine, kind, Value::Float64(number.into()), out);
        }
        Value::Float32(number) if number.is_finite() => put(out, number),
        Value::Float32(number) => return write(engine, kind, Value::Float64(number.into()), out),
        Value::Float64(number) => match (crate::change::non_finite(number), kind) {
            (Some(name), _) => out.push_str(name),
            (None, Kind::Float32) if f64::from(number as f32) != number => return Err("more digits than the column"),
            (None, Kind::Float32 | Kind::Float64) => {
                put(out, format_args!("{number:e}"));
                return Ok(true);
            }
            (None, _) => put(out, number),
        },
        _ => return write_other(engine, kind, value, out),
    }
    let digits = &out[start..];
    if digits.ends_with(|c: char| c.is_ascii_digit()) {
        check_number(kind, digits)?;
    } else if !is_postgres && !matches!(kind, Kind::Text(_)) {
        return Err("no finite value");
    }
    if let (Kind::Exact { scale: Some(0), .. }, Some(point)) = (kind, digits.find('.')) {
        out.truncate(start + point);
    }
    Ok(!matches!(kind, Kind::Other))
}

fn check_number(kind: &Kind, digits: &str) -> Result<(), Misfit> {
    let significant = |digits: &str| {
        let (whole, fraction) =
            digits.trim_start_matches('-').split_once('.').unwrap_or((digits.trim_start_matches('-'), ""));
        (whole.trim_start_matches('0').to_owned(), fraction.trim_end_matches('0').to_owned())
    };
    let fits = match *kind {
        Kind::Exact { whole: None, scale: None | Some(0..) } if !digits.contains('.') => true,
        Kind::Exact { whole: most, scale } => {
            let unsigned = digits.trim_start_matches('-');
            let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
            let (whole, fraction) = (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
            // Below a scale of 0, the last digits before the point must be zeros.
            let zeros =
                if whole.is_empty() { i32::MAX } else { (whole.len() - whole.trim_end_matches('0').len()) as i32 };
            let needed = if fraction.is_empty() { -zeros } else { fraction.len() as i32 };
            scale.is_none_or(|scale| needed <= scale) && most.is_none_or(|most| whole.len() as i32 <= most.max(0))
        }
        Kind::Float32 => digits.parse::<f32>().is_ok_and(|it| significant(&it.to_string()) == significant(digits)),
        Kind::Float64 => digits.parse::<f64>().is_ok_and(|it| significant(&it.to_string()) == significant(digits)),
        _ => true,
    };
    if fits { Ok(()) } else { Err("more digits than the column") }
}

fn write_other(engine: Engine, kind: &Kind, value: Value<'_>, out: &mut String) -> Result<bool, Misfit> {
    let is_postgres = engine == Engine::Postgres;
    let check_time = |micros| if kind.keeps(micros) { Ok(()) } else { Err("more digits of a second than the column") };
    match value {
        Value::Text(bits) if *kind == Kind::Bits && !is_postgres => {
            put(out, u64::from_str_radix(bits, 2).map_err(|_| "no number of up to 64 bits")?);
            return Ok(true);
        }
        Value::Text(text) | Value::Json(text) => {
            if *kind == Kind::Json && engine == Engine::MySql {
                check_json(text)?;
            }
            out.push_str(text);
        }
        Value::Bytes(bytes) => {
            out.push_str(if is_postgres { "\\x" } else { "x'" });
            let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
            out.extend(digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])));
            out.extend((!is_postgres).then_some('\''));
            return Ok(true);
        }
        Value::Date(date) => write_moment(is_postgres, date, None, "", out)?,
        Value::Timestamp(Timestamp { date, time }) | Value::TimestampTz(Timestamp { date, time }) => {
            check_time(time.micros)?;
            let zone = if is_postgres && matches!(value, Value::TimestampTz(_)) { "+00" } else { "" };
            write_moment(is_postgres, date, Some(time), zone, out)?;
        }
        Value::Array(_) | Value::Record(_) if !is_postgres || *kind == Kind::Json => {
            let mut json = Vec::new();
            write_value(&mut json, value);
            return write_other(engine, kind, Value::Json(&String::from_utf8_lossy(&json)), out);
        }
        Value::Array(array) => write_array(kind, array, out)?,
        Value::Record(record) => {
            out.push('(');
            for (index, (_, field)) in record.iter().enumerate() {
                out.extend((index > 0).then_some(','));
                write_element(&Kind::Other, field, "", out)?;
            }
            out.push(')');
        }
        Value::TimeTz(..) | Value::Interval(_) | Value::Infinity | Value::NegInfinity
            if !is_postgres && !matches!(kind, Kind::Text(_)) =>
        {
            return Err("a value that only text can hold there");
        }
        _ => {
            match value {
                Value::Time(Time { micros }) | Value::TimeTz(Time { micros }, _) => check_time(micros)?,
                Value::Interval(interval) => check_time(interval.micros)?,
                _ => {}
            }
            out.push_str(Iso::of(value).ok_or("a value that the source did not send")?.as_str());
        }
    }
    Ok(false)
}

/// MySQL keeps a JSON number as an integer of 64 bits or as a double.
fn check_json(document: &str) -> Result<(), Misfit> {
    let (mut in_string, mut is_escaped) = (false, false);
    let ends_number = move |c: char| {
        (in_string, is_escaped) = (in_string != (c == '"' && !is_escaped), in_string && !is_escaped && c == '\\');
        in_string || !(c.is_ascii_digit() || "-+.eE".contains(c))
    };
    let significant = |number: &str| {
        let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
    };
    // A double keeps any 15 digits, unless the exponent is out of its range.
    let mut doubtful =
        document.split(ends_number).filter(|it| it.len() > 15 || it.len() > 4 && it.contains(['e', 'E']));
    let is_kept = |number: &str| {
        number.parse::<i64>().is_ok()
            || number.parse::<u64>().is_ok()
            || number.parse::<f64>().is_ok_and(|it| significant(&format!("{it:e}")) == significant(number))
    };
    if doubtful.all(is_kept) { Ok(()) } else { Err("a JSON number with more digits than MySQL keeps") }
}

fn write_moment(is_postgres: bool, date: Date, time: Option<Time>, zone: &str, out: &mut String) -> Result<(), Misfit> {
    if is_postgres && !date.exists() {
        return Err("a date that is not in the calendar");
    } else if !is_postgres && !(0..=9999).contains(&date.year) {
        return Err("a year outside 0 to 9999");
    }
    let is_bc = is_postgres && date.year < 1;
    match Iso::of(Value::Date(date)).filter(|_| !is_bc && date.year <= 9999) {
        Some(iso) => out.push_str(iso.as_str()),
        None => {
            let year = if is_bc { 1 - i64::from(date.year) } else { date.year.into() };
            put(out, format_args!("{year:04}-{:02}-{:02}", date.month, date.day));
        }
    }
    if let Some(time) = time.and_then(|time| Iso::of(Value::Time(time))) {
        out.extend([" ", time.as_str(), zone]);
    }
    out.push_str(if is_bc { " BC" } else { "" });
    Ok(())
}

fn write_array(kind: &Kind, array: Array<'_>, out: &mut String) -> Result<(), Misfit> {
    let inner = |array: &Array<'_>| match array.iter().next() {
        Some(Value::Array(inner)) => Some((inner.lower_bound(), inner.iter().count())),
        _ => None,
    };
    let (mut bounds, mut level) = (vec![(array.lower_bound(), array.iter().count())], array);
    while let (Some(bound), Some(Value::Array(next))) = (inner(&level), level.iter().next()) {
        bounds.push(bound);
        level = next;
    }
    if bounds.iter().any(|(lower, _)| *lower != 1) {
        bounds
            .iter()
            .for_each(|&(lower, count)| put(out, format_args!("[{lower}:{}]", i64::from(lower) + count as i64 - 1)));
        out.push('=');
    }
    let (element, delimiter) =
        if let Kind::Array(element, delimiter) = kind { (&**element, *delimiter) } else { (&Kind::Other, ',') };
    write_dimension(element, delimiter, array, out)
}

fn write_dimension(element: &Kind, delimiter: char, array: Array<'_>, out: &mut String) -> Result<(), Misfit> {
    out.push('{');
    for (index, value) in array.iter().enumerate() {
        out.extend((index > 0).then_some(delimiter));
        match value {
            Value::Array(inner) if !matches!(element, Kind::Array(..)) => {
                write_dimension(element, delimiter, inner, out)?
            }
            _ => write_element(element, value, "NULL", out)?,
        }
    }
    out.push('}');
    Ok(())
}

/// An element of an array or a field of a record, in double quotes.
fn write_element(kind: &Kind, value: Value<'_>, null: &str, out: &mut String) -> Result<(), Misfit> {
    if value == Value::Null {
        out.push_str(null);
        return Ok(());
    }
    let mut inner = String::new();
    write(Engine::Postgres, kind, value, &mut inner)?;
    let inner = check_text(Engine::Postgres, kind, &inner)?;
    out.extend(["\"", &inner.replace('\\', r"\\").replace('"', r#"\""#), "\""]);
    Ok(())
}

fn put(out: &mut String, text: impl std::fmt::Display) {
    // Writing to a `String` cannot fail.
    let _ = write!(out, "{text}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_server_would_round_is_refused() {
        let exact = |whole, scale| Kind::Exact { whole: Some(whole), scale: Some(scale) };
        let at = |micros| Value::Time(Time { micros });
        for (kind, fits, does_not) in [
            (exact(3, 2), Value::Decimal("-999.990"), Value::Decimal("1.001")),
            (exact(3, 2), Value::Int(999), Value::Int(1000)),
            (exact(5, -2), Value::Decimal("12300"), Value::Decimal("12310")),
            (exact(0, 2), Value::Decimal("0.00"), Value::Float64(0.125)),
            (Kind::INTEGER, Value::Decimal("7.00"), Value::Float32(0.5)),
            (Kind::Float32, Value::Float64(0.5), Value::Float64(0.1)),
            (Kind::Float64, Value::Int(1 << 53), Value::Int((1 << 53) + 1)),
            (Kind::Float64, Value::Float64(f64::MAX), Value::Float64(f64::NAN)),
            (Kind::Time(3), at(1000), at(1001)),
            (
                Kind::Json,
                Value::Json(r#"["\"1.00000000000000000001", 0.1, 18446744073709551615]"#),
                Value::Json("[1e-999]"),
            ),
            (Kind::Json, Value::Json("1.5000000000000000000"), Value::Json(r#"{"a\\": 1.00000000000000000001}"#)),
        ] {
            let write = |value| write(Engine::MySql, &kind, value, &mut String::new());
            assert!(write(fits).is_ok() && write(does_not).is_err(), "{kind:?}: {fits:?}, {does_not:?}");
        }
        assert!(check_text(Engine::MySql, &Kind::Text(Some(2)), "äö").is_ok());
        assert!(check_text(Engine::MySql, &Kind::Text(Some(2)), "ab ").is_err());
    }
}
