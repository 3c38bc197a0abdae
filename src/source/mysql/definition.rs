//! A column or an index as `CREATE TABLE` and `ALTER TABLE` define it, for targets that cannot run the statement.

use super::column::{GEOMETRIES, Spec};
use super::words::Words;
use crate::change::{Column, Constant, Date, Index, RowBuf, Time, Timestamp, Type, Value};
use crate::client::mysql::quote_name;
use crate::config::lexer::Token;

/// Each other spelling of a type, with the catalog's. The longer comes first.
const SYNONYMS: &[(&str, &str)] = &[
    ("integer", "int"),
    ("bool", "tinyint"),
    ("boolean", "tinyint"),
    ("dec", "decimal"),
    ("numeric", "decimal"),
    ("fixed", "decimal"),
    ("double precision", "double"),
    ("character varying", "varchar"),
    ("char varying", "varchar"),
    ("character", "char"),
    ("nvarchar", "varchar"),
    ("nchar", "char"),
];
const TEXTS: [&str; 8] = ["char", "varchar", "tinytext", "text", "mediumtext", "longtext", "enum", "set"];
const OTHERS: &str = "tinyint smallint mediumint int bigint float double decimal bit date time datetime timestamp year json \
                      binary varbinary tinyblob blob mediumblob longblob uuid inet4 inet6";

pub struct Definition {
    pub column: Column,
    /// What the existing rows get if it is added. None if only the server can tell.
    pub value: Option<Constant>,
    pub is_unique: bool,
    pub is_counter: bool,
    /// The server computes or rounds its values.
    pub is_derived: bool,
}

/// None if it has a type that is not known here.
pub fn column(mut words: Words<'_>, is_mariadb: bool) -> Option<Definition> {
    let (name, synonym) = (words.name()?, SYNONYMS.iter().find(|(spelling, _)| words.take(spelling)));
    let mut ty = synonym.map(|(_, ty)| (*ty).to_owned()).or_else(|| Some(words.name()?.to_lowercase()))?;
    OTHERS.split_whitespace().chain(TEXTS).chain(GEOMETRIES).find(|known| *known == ty)?;
    let arguments = Vec::from_iter(words.group().into_iter().flat_map(Words::list).filter_map(|it| it.peek()));
    let number = |index: usize| arguments.get(index)?.name()?.parse::<u32>().ok();
    let label =
        |token: &&Token<'_>| if let Token::Text(it) = token { Some(it.trim_end_matches(' ').to_owned()) } else { None };
    let has = |phrase: &str| words.after(phrase).is_some();
    let named = |phrase: &str| words.after(phrase)?.name();
    let is_binary = ["CHARACTER SET", "CHARSET", "COLLATE"]
        .iter()
        .filter_map(|it| named(it))
        .any(|it| it.eq_ignore_ascii_case("binary"));
    if is_binary || has("BYTE") || ty == "float" && arguments.len() == 1 || has("SERIAL") {
        return None;
    } else if ty == "json" && is_mariadb {
        ty = "longtext".to_owned();
    }
    let size = match &*ty {
        "decimal" => 10,
        "char" | "binary" | "bit" => 1,
        _ => 0,
    };
    let is_key = has("PRIMARY KEY") || has("KEY") && !has("UNIQUE");
    let spec = Spec {
        name,
        is_unsigned: has("UNSIGNED") || has("ZEROFILL"),
        size: number(0).unwrap_or(size),
        scale: number(1).unwrap_or(0),
        collation: TEXTS.contains(&&*ty).then(String::new),
        labels: arguments.iter().filter_map(label).collect(),
        key_rank: is_key.then_some(0),
        ty,
    };
    let mut column = spec.column();
    column.declared.collation = named("COLLATE").map(|it| it.to_lowercase());
    let (is_counter, is_generated) = (has("AUTO_INCREMENT"), has("AS"));
    let is_rounded = matches!(column.ty, Type::Float32 | Type::Float64) && !arguments.is_empty();
    let value = match words.after("DEFAULT") {
        _ if is_counter || is_generated || is_key => None,
        Some(default) if { default }.take("NULL") => Some(Constant::default()),
        Some(default) => literal(default).filter(|_| !is_rounded).and_then(|text| constant(&column, &text)),
        None if has("NOT NULL") => match column.ty {
            Type::Enum => column.declared.labels.first().and_then(|first| constant(&column, first)),
            _ => constant(&column, if matches!(column.ty, Type::Text | Type::Bytes) { "" } else { "0" }),
        },
        // A setting may make it NOT NULL, with the present time.
        None if column.ty == Type::TimestampTz && !has("NULL") => None,
        None => Some(Constant::default()),
    };
    Some(Definition { column, value, is_unique: has("UNIQUE"), is_counter, is_derived: is_generated || is_rounded })
}

/// The text of a plain string, or of a number that is written as the server would print it.
fn literal(mut words: Words<'_>) -> Option<String> {
    let sign = if words.take("-") { "-" } else { "" };
    let is_plain = |word: &str| {
        let whole = word.split('.').next().unwrap_or(word);
        word.bytes().all(|it| it.is_ascii_digit() || it == b'.')
            && (whole == "0" || !whole.starts_with('0'))
            && !word.ends_with('.')
    };
    let text = match words.next()? {
        Token::Text(text) if sign.is_empty() => text.clone(),
        Token::Word(word) if is_plain(word) => format!("{sign}{word}"),
        token => ["FALSE", "TRUE"].iter().position(|it| token.is(it)).filter(|_| sign.is_empty())?.to_string(),
    };
    // Another string, an exponent or an operator would go on with it.
    let is_keyword = |word: &str| word.bytes().all(|it| it.is_ascii_alphabetic() || it == b'_') && word.len() > 1;
    words.peek().is_none_or(|next| matches!(next, Token::Word(word) if is_keyword(word))).then_some(text)
}

/// None wherever the server might round, pad or otherwise interpret the text.
fn constant(column: &Column, text: &str) -> Option<Constant> {
    let (padded, name) = (&mut String::new(), &*column.source_type);
    let date = |it: jiff::civil::Date| Date { year: it.year().into(), month: it.month() as u8, day: it.day() as u8 };
    let value = match column.ty {
        Type::Int16 | Type::Int32 | Type::Int64 if name != "year" => Value::Int(text.parse().ok()?),
        Type::UInt64 => Value::UInt(text.parse().ok()?),
        Type::Float32 => Value::Float32(text.parse::<f64>().ok()? as f32),
        Type::Float64 => Value::Float64(text.parse().ok()?),
        Type::Decimal { scale, .. } => {
            let ((whole, fraction), scale) = (text.split_once('.').unwrap_or((text, "")), scale.unwrap_or(0) as usize);
            let is_plain =
                whole.trim_start_matches('-').parse::<u128>().is_ok() && fraction.bytes().all(|it| it.is_ascii_digit());
            *padded = if scale == 0 { whole.to_owned() } else { format!("{whole}.{fraction:0<scale$}") };
            (is_plain && fraction.len() <= scale).then_some(Value::Decimal(padded))?
        }
        Type::Text if name == "char" => Value::Text(text.trim_end_matches(' ')),
        Type::Text if !text.ends_with(' ') => Value::Text(text),
        Type::Enum => Value::Text(column.declared.labels.iter().find(|label| *label == text)?),
        Type::Bytes if name != "binary" && !GEOMETRIES.contains(&name) && text.is_ascii() => {
            Value::Bytes(text.as_bytes())
        }
        Type::Date if text.len() == 10 => Value::Date(date(text.parse().ok()?)),
        Type::Timestamp { .. } if text.len() == 19 => {
            let at: jiff::civil::DateTime = text.parse().ok()?;
            let seconds = (i64::from(at.hour()) * 60 + i64::from(at.minute())) * 60 + i64::from(at.second());
            Value::Timestamp(Timestamp { date: date(at.date()), time: Time { micros: seconds * 1_000_000 } })
        }
        _ => return None,
    };
    Some(Constant::new(RowBuf::from_iter([value])))
}

/// What may stand beside the columns of a table.
pub enum Constraint {
    /// With the columns, if it is on columns alone.
    Primary(Option<Vec<String>>),
    /// With the same as an ordinary index, if it is on whole columns alone.
    Index {
        is_unique: bool,
        plain: Option<Index>,
    },
    /// A period, or system versioning.
    Temporal,
    Other,
}

/// None if the words define a column.
pub fn constraint(mut words: Words<'_>) -> Option<Constraint> {
    let (kinds, mut name) = (["PRIMARY", "UNIQUE", "FOREIGN", "CHECK"], None);
    if words.take("CONSTRAINT") {
        words.take("IF NOT EXISTS");
        name = (!{ words }.take_any(&kinds)).then(|| words.name()).flatten();
    }
    let (is_primary, is_unique) = (words.take("PRIMARY KEY"), words.take("UNIQUE"));
    if words.take_any(&["PERIOD FOR", "PERIOD IF", "SYSTEM VERSIONING"]) {
        return Some(Constraint::Temporal);
    } else if words.take_any(&["FOREIGN KEY", "CHECK", "FULLTEXT", "SPATIAL", "VECTOR INDEX", "VECTOR KEY"]) {
        return Some(Constraint::Other);
    } else if !words.take_any(&["INDEX", "KEY"]) && !is_primary && !is_unique {
        return None;
    }
    words.take("IF NOT EXISTS");
    if words.peek().is_some_and(|next| !next.is("(") && !next.is("USING")) {
        name = words.name();
    }
    words.take_any(&["USING BTREE", "USING HASH"]);
    Some(match words.group() {
        parts if is_primary => {
            Constraint::Primary(parts.and_then(|it| it.list().map(|mut part| part.name()).collect()))
        }
        parts => Constraint::Index { is_unique, plain: parts.and_then(|parts| index(name, parts)) },
    })
}

/// It is never unique, so that no later change to it, or to its name, can make a target refuse a row.
pub fn index(name: Option<String>, parts: Words<'_>) -> Option<Index> {
    let whole = |mut part: Words<'_>| part.name().filter(|_| part.group().is_none());
    let columns: Vec<String> = parts.list().map(whole).collect::<Option<_>>()?;
    let name = name.or_else(|| columns.first().cloned())?;
    let definition =
        format!("INDEX {} ({})", quote_name(&name), Vec::from_iter(columns.iter().map(|it| quote_name(it))).join(","));
    Some(Index { name, is_unique: false, columns, is_plain: true, definition })
}
