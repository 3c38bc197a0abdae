//! Reads a run of a table's rows with one query, as the stream would show them.
//!
//! The server orders and compares the keys; we only hand back the last one. A table without a key is read by offset.

use std::sync::Arc;

use super::server::Server;
use super::{catalog, json, place};
use crate::change::{
    BlockBuilder, Column, Date, Op, Position, RowBuf, Time, Timestamp, Transaction, Type, Value, Watermark,
};
use crate::client::mysql::quote_name;
use crate::error::{Error, ErrorKind, Result};
use crate::source::{Chunk, ChunkRequest};

pub async fn copy_chunk(server: &Server, request: ChunkRequest) -> Result<Chunk> {
    let (facts, name) = (server.facts().await?, catalog::name_of(server, request.table).await?);
    let dropped = || Error::new(ErrorKind::Unavailable, format!("{name} was dropped meanwhile"), "try again");
    let table = Arc::new(catalog::layout(server, &name).await?.ok_or_else(dropped)?);
    let key: Vec<_> = table.key_in_order().map(|(_, column)| column).collect();
    let names = Vec::from_iter(key.iter().map(|column| quote_name(&column.name)));
    let values = table.columns.iter().map(selected).chain(key.iter().map(|column| as_literal(column)));

    let unreadable = || Error::config("a chunk's start cannot be read", "give the end of an earlier chunk");
    let after: Vec<String> =
        request.after.map_or(Ok(Vec::new()), |it| serde_json::from_str(&it)).map_err(|_| unreadable())?;
    let offset: usize =
        after.first().filter(|_| key.is_empty()).map_or(Ok(0), |it| it.parse()).map_err(|_| unreadable())?;
    // Written out, because MariaDB uses no index for a comparison of rows.
    let beyond = names
        .iter()
        .zip(&after)
        .rfold("FALSE".to_owned(), |rest, (name, last)| format!("({name} > {last} OR {name} = {last} AND {rest})"));
    let order = match (key.is_empty(), after.is_empty()) {
        (true, _) => String::new(),
        (false, true) => format!("ORDER BY {}", names.join(",")),
        (false, false) => format!("WHERE {beyond} ORDER BY {}", names.join(",")),
    };
    let (values, from) =
        (Vec::from_iter(values).join(","), format!("{}.{}", quote_name(&name.schema), quote_name(&name.table)));
    let (before, _) = place::status(server, &facts).await?;
    let rows =
        server.rows(&format!("SELECT {values} FROM {from} {order} LIMIT {offset}, {}", request.max_rows)).await?;
    let position = place::status(server, &facts).await?.0.position().max(Position::at(1));

    let mut builder = BlockBuilder::new(Watermark::default());
    builder.begin(Transaction { position, commit_micros: 0, id: 0 })?;
    for row in &rows {
        let mut values = RowBuf::new();
        for (column, text) in table.columns.iter().zip(&row.0) {
            let unreadable = || {
                Error::data(format!("a value in column {} of {name} cannot be read", column.name), "exclude the table")
            };
            match text {
                Some(text) => push(column, text, &mut values).ok_or_else(unreadable)?,
                None => values.push(Value::Null),
            }
        }
        builder.push(Op::Read, &table, None, Some(&values))?;
    }
    builder.commit(Watermark::at(position))?;
    let next = rows.last().filter(|_| rows.len() == request.max_rows).map(|last| match key.is_empty() {
        true => vec![(offset + rows.len()).to_string()],
        false => (table.columns.len()..last.0.len()).map(|index| last.text(index).to_owned()).collect(),
    });
    Ok(Chunk {
        blocks: std::iter::from_fn(|| builder.flush()).collect(),
        position,
        snapshot: if before.position() < position {
            format!("at least up to {}", before.position())
        } else {
            String::new()
        },
        next: next.and_then(|next| serde_json::to_string(&next).ok()),
    })
}

/// SQL for a column in a form that loses nothing.
fn selected(column: &Column) -> String {
    let name = quote_name(&column.name);
    match column.ty {
        Type::Float32 | Type::Float64 => format!("CAST({name} AS DOUBLE)"),
        Type::Bits { length } => format!("LPAD(BIN({name} + 0), {}, '0')", length.unwrap_or(1)),
        _ => name,
    }
}

/// SQL that gives a column's value as a literal, which compares as the column sorts.
fn as_literal(column: &Column) -> String {
    let name = quote_name(&column.name);
    match column.ty {
        Type::Bytes => format!("CONCAT('x''', HEX({name}), '''')"),
        Type::Float32 | Type::Float64 => format!("CAST({name} AS DOUBLE)"),
        Type::Text | Type::Uuid | Type::Date | Type::Time { .. } | Type::Timestamp { .. } | Type::TimestampTz => {
            format!("QUOTE({name})")
        }
        Type::Other if column.source_type != "set" => format!("QUOTE({name})"),
        _ => format!("{name} + 0"),
    }
}

fn push(column: &Column, bytes: &[u8], row: &mut RowBuf) -> Option<()> {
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
