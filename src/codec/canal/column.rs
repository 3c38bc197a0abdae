//! The MySQL type that stands for each of ours, and a value's text in it. No digit or byte is lost on the way.

use std::io::Write;

use crate::change::{Column, Iso, Type, Value, non_finite};
use crate::codec::json::write_value;
use crate::codec::scalar::Put;

/// `java.sql.Types.DECIMAL`, which an unsigned number takes once it is too large for a `BIGINT`.
const DECIMAL: i16 = 3;

/// A column as a consumer of `canal-json` knows it.
#[derive(Default)]
pub(super) struct MysqlType {
    /// Its code in `java.sql.Types`.
    code: i16,
    /// For an unsigned type, the largest value with that code, and the code of those above.
    wider: Option<(u64, i16)>,
    name: String,
    /// What follows the name in Canal's own dialect.
    parameters: String,
    form: Form,
    labels: Vec<String>,
}

/// What a value alone does not say about its text.
#[derive(Clone, Copy, Default)]
enum Form {
    #[default]
    Plain,
    /// So many digits of a second.
    Fraction(u8),
    /// Bits as a number.
    Number,
    /// A label as its place, from 1.
    Index,
    /// Labels as a number with a bit for each.
    Mask,
}

impl MysqlType {
    /// A column of MySQL's own keeps its type.
    pub fn native(column: &Column) -> Self {
        let (mapped, declared) = (Self::of(column), &column.declared);
        let bare = column.source_type.trim_end_matches(" unsigned");
        let (code, wider, form) = match bare {
            "tinyint" => (-6, Some((i8::MAX as u64, 5)), Form::Plain),
            "smallint" => (5, Some((i16::MAX as u64, 4)), Form::Plain),
            "mediumint" => (4, None, Form::Plain),
            "int" => (4, Some((i32::MAX as u64, -5)), Form::Plain),
            "char" => (1, None, Form::Plain),
            "varchar" | "year" => (12, None, Form::Plain),
            "enum" => (4, None, Form::Index),
            "set" => (-7, None, Form::Mask),
            _ if matches!(column.ty, Type::Text | Type::Bytes) => (mapped.code, None, Form::Plain),
            _ => return mapped,
        };
        let labels = Vec::from_iter(declared.labels.iter().map(|label| format!("'{}'", label.replace('\'', "''"))));
        let parameters = declared.size.map(|size| size.to_string()).unwrap_or_else(|| labels.join(","));
        Self {
            code,
            wider: wider.filter(|_| bare != column.source_type),
            name: column.source_type.clone(),
            parameters: if parameters.is_empty() { parameters } else { format!("({parameters})") },
            form,
            labels: declared.labels.clone(),
        }
    }

    pub fn of(column: &Column) -> Self {
        let plain = |code, name: &str| Self { code, name: name.to_owned(), ..Self::default() };
        let sized = |code, name, size: u32| Self { parameters: format!("({size})"), ..plain(code, name) };
        let clock = |code, name, digits: u8| Self {
            form: Form::Fraction(digits),
            ..if digits == 0 { plain(code, name) } else { sized(code, name, digits.into()) }
        };
        match column.ty {
            Type::Bool => sized(-6, "tinyint", 1),
            Type::Int16 => plain(5, "smallint"),
            Type::Int32 => plain(4, "int"),
            Type::Int64 => plain(-5, "bigint"),
            Type::UInt64 => Self { wider: Some((i64::MAX as u64, DECIMAL)), ..plain(-5, "bigint unsigned") },
            Type::Float32 => plain(7, "float"),
            Type::Float64 => plain(8, "double"),
            Type::Decimal { precision: Some(precision), scale } => {
                Self { parameters: format!("({precision},{})", scale.unwrap_or(0)), ..plain(DECIMAL, "decimal") }
            }
            Type::Decimal { .. } => plain(DECIMAL, "decimal"),
            Type::Bytes => plain(2004, "longblob"),
            Type::Json | Type::Array(_) | Type::Record(_) => plain(12, "json"),
            Type::Uuid => sized(1, "char", 36),
            Type::Bits { length: Some(length @ ..=64) } => Self { form: Form::Number, ..sized(-7, "bit", length) },
            Type::Date => plain(91, "date"),
            Type::Time { precision } => clock(92, "time", precision),
            Type::Timestamp { precision } => clock(93, "datetime", precision),
            Type::TimestampTz => clock(93, "timestamp", column.declared.size.map_or(6, |digits| digits.min(6) as u8)),
            Type::Enum | Type::TimeTz | Type::Interval => sized(12, "varchar", 64),
            Type::Text | Type::Bits { .. } | Type::Other => plain(2005, "longtext"),
        }
    }

    pub fn has_one_code(&self) -> bool {
        self.wider.is_none()
    }

    pub fn code(&self, value: Value<'_>) -> i16 {
        let number = match value {
            Value::UInt(number) => number,
            Value::Int(number) => number.try_into().unwrap_or(0),
            _ => 0,
        };
        self.wider.filter(|(most, _)| number > *most).map_or(self.code, |(_, wider)| wider)
    }

    pub fn write_name<'o>(&self, out: &'o mut Vec<u8>, with_parameters: bool) -> &'o mut Vec<u8> {
        if with_parameters { out.string(&format!("{}{}", self.name, self.parameters)) } else { out.string(&self.name) }
    }

    /// Writes a string, or null.
    #[inline]
    pub fn write<'o>(&self, out: &'o mut Vec<u8>, value: Value<'_>) -> &'o mut Vec<u8> {
        match (value, self.form) {
            (Value::Int(number), _) => out.raw("\"").int(number).raw("\""),
            (Value::Text(text) | Value::Decimal(text) | Value::Json(text), Form::Plain) => out.string(text),
            _ => self.write_rare(out, value),
        }
    }

    fn place(&self, label: &str) -> Option<usize> {
        self.labels.iter().position(|it| it == label)
    }

    fn write_rare<'o>(&self, out: &'o mut Vec<u8>, value: Value<'_>) -> &'o mut Vec<u8> {
        let digits = if let Form::Fraction(digits) = self.form { digits } else { 0 };
        match (value, self.form) {
            (Value::Bool(value), _) => out.raw(if value { r#""1""# } else { r#""0""# }),
            (Value::UInt(number), _) => out.raw("\"").int(number).raw("\""),
            (Value::Float32(number), _) => write_float(out, number),
            (Value::Float64(number), _) => write_float(out, number),
            (Value::Text(bits), Form::Number) => match u64::from_str_radix(bits, 2) {
                Ok(number) => self.write_rare(out, Value::UInt(number)),
                Err(_) => out.string(bits),
            },
            (Value::Text(label), Form::Index) => {
                self.write_rare(out, Value::UInt(self.place(label).map_or(0, |place| place as u64 + 1)))
            }
            (Value::Text(labels), Form::Mask) => {
                let bits = labels.split(',').filter_map(|label| 1_u64.checked_shl(self.place(label)? as u32));
                self.write_rare(out, Value::UInt(bits.fold(0, |mask, bit| mask | bit)))
            }
            (Value::Json(text), _) => out.string(text),
            (Value::Bytes(bytes), _) => write_latin1(out, bytes),
            (Value::Time(time), _) => out.raw("\"").time(time, digits).raw("\""),
            (Value::Timestamp(at) | Value::TimestampTz(at), _) => {
                out.raw("\"").bare_iso(Iso::of(Value::Date(at.date))).raw(" ").time(at.time, digits).raw("\"")
            }
            (Value::Array(_) | Value::Record(_), _) => {
                let start = out.len();
                write_value(out, value).make_string(start)
            }
            _ => write_value(out, value),
        }
    }
}

/// The shortest digits that read back as the same float, and never an exponent.
fn write_float(out: &mut Vec<u8>, number: impl Into<f64> + std::fmt::Display + Copy) -> &mut Vec<u8> {
    if let Some(name) = non_finite(number.into()) {
        return out.string(name);
    }
    // Writing to a `Vec` cannot fail.
    let _ = write!(out, "\"{number}\"");
    out
}

/// Each byte as the character of that number.
fn write_latin1<'o>(out: &'o mut Vec<u8>, bytes: &[u8]) -> &'o mut Vec<u8> {
    out.push(b'"');
    for run in bytes.split_inclusive(|byte| !byte.is_ascii()) {
        match run {
            [ascii @ .., high @ 0x80..=0xFF] => out.escaped(ascii).raw([0xC0 | high >> 6, 0x80 | high & 0x3F]),
            ascii => out.escaped(ascii),
        };
    }
    out.raw("\"")
}
