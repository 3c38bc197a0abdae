//! The `default` in the schema of a key's column. It is part of the key's bytes, so it has to be what Debezium makes of
//! the column's expression, whether or not the expression ever gives that value.

use super::logical::Logical;
use crate::change::{Column, Date, Interval, Time, Timestamp, Type, Value};

/// Besides enums, the types for which Debezium reads a default.
const TYPES: &str = "bit varbit bool bpchar varchar text numeric float4 float8 int2 int4 int8 json jsonb uuid date time timestamp timestamptz interval";
const CLOCKS: [&str; 5] = ["current_timestamp", "current_time", "current_date", "localtime", "localtimestamp"];

/// As JSON.
pub(super) fn of(column: &Column, logical: &Logical) -> Option<Vec<u8>> {
    let is_read = column.ty == Type::Enum || TYPES.split(' ').any(|name| name == column.source_type);
    let expression = column.declared.default.as_deref().filter(|_| is_read && !column.declared.is_domain)?;
    let text = if is_call(expression) { stand_in(&column.ty)?.to_owned() } else { first_literal(expression)? };
    let mut out = Vec::new();
    logical.write(&mut out, parse(&column.ty, &text)?).then_some(out)
}

fn is_call(expression: &str) -> bool {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
    let call = expression.strip_prefix('(').unwrap_or(expression).split_once('(');
    call.is_some_and(|(name, _)| is_name(name)) || CLOCKS.iter().any(|clock| clock.eq_ignore_ascii_case(expression))
}

/// What stands for the result of any function.
fn stand_in(ty: &Type) -> Option<&'static str> {
    Some(match ty {
        Type::Bool => "false",
        Type::Int16 | Type::Int32 | Type::Int64 | Type::Float32 | Type::Float64 | Type::Decimal { .. } => "0",
        Type::Text => "",
        Type::Json => "{}",
        Type::Uuid => "00000000-0000-0000-0000-000000000000",
        Type::Date | Type::Timestamp { .. } => "1970-01-01",
        Type::TimestampTz => "1970-01-01 00:00+00",
        Type::Time { .. } => "00:00",
        Type::Interval => "PT0S",
        _ => return None,
    })
}

/// The first string in quotes; without one, the whole expression.
fn first_literal(expression: &str) -> Option<String> {
    let Some((_, mut rest)) = expression.split_once('\'') else {
        return (!expression.starts_with("NULL::")).then(|| expression.to_owned());
    };
    let mut literal = String::new();
    loop {
        let (part, after) = rest.split_once('\'')?;
        literal.push_str(part);
        let Some(after) = after.strip_prefix('\'') else { return Some(literal) };
        literal.push('\'');
        rest = after;
    }
}

fn parse<'t>(ty: &Type, text: &'t str) -> Option<Value<'t>> {
    let civil = |at: jiff::civil::DateTime| {
        let since_1970 = at.duration_since(jiff::civil::date(1970, 1, 1).into());
        Timestamp::from_unix_micros(since_1970.as_micros())
    };
    let date = || -> Option<Date> { Some(civil(text.parse().ok()?)?.date) };
    let time = || -> Option<Time> { Some(civil(jiff::civil::date(1970, 1, 1).to_datetime(text.parse().ok()?))?.time) };
    Some(match ty {
        Type::Bool => Value::Bool(text == "true"),
        Type::Int16 | Type::Int32 | Type::Int64 => Value::Int(text.parse().ok()?),
        Type::Float32 => Value::Float32(text.parse().ok()?),
        Type::Float64 => Value::Float64(text.parse().ok()?),
        Type::Decimal { scale: Some(_), .. } => Value::Decimal(text),
        Type::Text | Type::Json | Type::Uuid | Type::Enum | Type::Bits { .. } => Value::Text(text),
        Type::Date => Value::Date(date()?),
        Type::Time { .. } => Value::Time(time()?),
        Type::Timestamp { .. } => Value::Timestamp(civil(text.parse().ok()?)?),
        Type::TimestampTz => Value::TimestampTz(Timestamp::from_unix_micros(
            text.parse::<jiff::Timestamp>().ok()?.as_microsecond().into(),
        )?),
        Type::Interval => Value::Interval(interval(text.parse().ok()?)?),
        _ => return None,
    })
}

fn interval(span: jiff::Span) -> Option<Interval> {
    let rest = jiff::SignedDuration::try_from(span.years(0).months(0).days(0)).ok()?;
    let months = i32::from(span.get_years()) * 12 + span.get_months();
    Some(Interval { months, days: span.get_days(), micros: rest.as_micros().try_into().ok()? })
}
