//! A table map event: the table that the next rows belong to, and how each of its values is stored.

use super::charset::{Charset, Charsets, Snag};
use super::column::{GEOMETRIES, Spec};
use super::cursor::Cursor;
use super::value::Form;
use crate::change::TableName;

/// Why a table map cannot be used.
#[derive(Debug, PartialEq)]
pub enum Flaw {
    Damaged,
    /// It lacks the columns' names.
    Bare,
    UnknownType(u8),
    Text(Snag),
}

/// The kinds of optional metadata.
mod field {
    pub const SIGNEDNESS: u8 = 1;
    pub const CHARSETS: [u8; 2] = [2, 3];
    pub const NAMES: u8 = 4;
    pub const SET_LABELS: u8 = 5;
    pub const ENUM_LABELS: u8 = 6;
    pub const GEOMETRY_TYPES: u8 = 7;
    pub const KEY: u8 = 8;
    pub const KEY_WITH_PREFIXES: u8 = 9;
    pub const LABEL_CHARSETS: [u8; 2] = [10, 11];
}

/// Reads the name, which follows the id and the flags.
pub fn name(data: &mut Cursor<'_>) -> Option<TableName> {
    let mut part = || {
        let name = String::from_utf8_lossy(data.counted(1)?);
        data.byte().map(|_| name)
    };
    Some(TableName::new(part()?, part()?))
}

/// The collations of one kind of column, in order: either a list, or a default and its exceptions.
struct Collations<'a> {
    default: Option<usize>,
    rest: Cursor<'a>,
    index: usize,
}

impl<'a> Collations<'a> {
    fn new([mut with_default, listed]: [Cursor<'a>; 2]) -> Self {
        let default = with_default.packed();
        Self { default, rest: if default.is_some() { with_default } else { listed }, index: 0 }
    }

    fn next(&mut self) -> Option<usize> {
        self.index += 1;
        let mut ahead = self.rest;
        if self.default.is_some() {
            if ahead.packed() != Some(self.index - 1) {
                return self.default;
            }
            self.rest = ahead;
        }
        self.rest.packed()
    }
}

/// Reads what follows the name.
pub fn columns(mut data: Cursor<'_>, is_mariadb: bool, charsets: &mut Charsets) -> Result<Vec<(Spec, Form)>, Flaw> {
    let mut fields = [Cursor(&[]); 16];
    let mut split = || {
        let (types, sizes) = (data.packed_bytes()?, Cursor(data.packed_bytes()?));
        data.take(types.len().div_ceil(8))?;
        while let Some(kind) = data.byte() {
            let field = Cursor(data.packed_bytes()?);
            fields.get_mut(usize::from(kind)).into_iter().for_each(|known| *known = field);
        }
        Some((types, sizes))
    };
    let (types, mut sizes) = split().ok_or(Flaw::Damaged)?;
    let get = |kind: u8| fields[usize::from(kind)];
    if get(field::NAMES).is_empty() {
        return Err(Flaw::Bare);
    }
    let (mut names, mut geometries, signs) = (get(field::NAMES), get(field::GEOMETRY_TYPES), get(field::SIGNEDNESS).0);
    let (mut sets, mut enums, mut numbers) = (get(field::SET_LABELS), get(field::ENUM_LABELS), 0);
    let [mut of_text, mut of_labels] =
        [field::CHARSETS, field::LABEL_CHARSETS].map(|kinds| Collations::new(kinds.map(get)));

    let mut columns = Vec::new();
    for &code in types {
        let (mut spec, mut form) = basics(code, &mut sizes).ok_or(Flaw::Damaged)?.ok_or(Flaw::UnknownType(code))?;
        spec.name = String::from_utf8_lossy(names.packed_bytes().ok_or(Flaw::Damaged)?).into_owned();
        if matches!(form, Form::Integer { .. } | Form::Year | Form::Float | Form::Double | Form::Decimal { .. }) {
            spec.is_unsigned = signs.get(numbers / 8).is_some_and(|byte| byte << (numbers % 8) >= 0x80);
            numbers += 1;
        }
        match &mut form {
            Form::Integer { is_unsigned, .. } => *is_unsigned = spec.is_unsigned,
            Form::Counted { .. } if spec.ty == "geometry" => {
                spec.ty = geometries.packed().and_then(|kind| GEOMETRIES.get(kind)).ok_or(Flaw::Damaged)?.to_string();
                if is_mariadb {
                    of_text.next();
                }
            }
            Form::Counted { charset, pad, .. } => {
                let collation = of_text.next().and_then(|id| charsets.collation(id)).ok_or(Flaw::Damaged)?;
                *charset = collation.charset.clone();
                if *charset == Charset::Binary {
                    *pad = if spec.ty == "char" { spec.size as usize } else { 0 };
                    spec.ty = spec.ty.replace("char", "binary").replace("text", "blob");
                } else {
                    (spec.collation, spec.size) = (Some(collation.name.clone()), spec.size / collation.width.max(1));
                }
            }
            Form::Enum { labels, .. } | Form::Set { labels, .. } => {
                let collation = of_labels.next().and_then(|id| charsets.collation(id)).ok_or(Flaw::Damaged)?;
                let (charset, list) =
                    (collation.charset.clone(), if spec.ty == "set" { &mut sets } else { &mut enums });
                spec.collation = (charset != Charset::Binary).then(|| collation.name.clone());
                for _ in 0..list.packed().ok_or(Flaw::Damaged)? {
                    let label = list.packed_bytes().ok_or(Flaw::Damaged)?;
                    labels.push(charsets.decode(&charset, label, &mut String::new()).map_err(Flaw::Text)?.to_owned());
                }
                spec.labels.clone_from(labels);
            }
            _ => {}
        }
        columns.push((spec, form));
    }

    let (mut plain, mut prefixed) = (get(field::KEY), get(field::KEY_WITH_PREFIXES));
    let key =
        std::iter::from_fn(|| plain.packed().or_else(|| prefixed.packed().filter(|_| prefixed.packed().is_some())));
    for (rank, index) in (0..u16::MAX).zip(key) {
        columns.get_mut(index).ok_or(Flaw::Damaged)?.0.key_rank = Some(rank);
    }
    Ok(columns)
}

/// What a type's number and its sizes say. Text is taken for text until its character set says otherwise.
fn basics(code: u8, sizes: &mut Cursor<'_>) -> Option<Option<(Spec, Form)>> {
    const ENUM: u8 = 247;
    const SET: u8 = 248;
    let integer = |bytes| Form::Integer { bytes, is_unsigned: false };
    let counted = |width, is_compressed| Form::Counted { width, charset: Charset::Binary, pad: 0, is_compressed };
    let width_for = |most: u32| if most > 255 { 2 } else { 1 };
    let mut byte = || sizes.byte();
    let (ty, size, scale, form) = match code {
        1 => ("tinyint", 0, 0, integer(1)),
        2 => ("smallint", 0, 0, integer(2)),
        9 => ("mediumint", 0, 0, integer(3)),
        3 => ("int", 0, 0, integer(4)),
        8 => ("bigint", 0, 0, integer(8)),
        13 => ("year", 0, 0, Form::Year),
        4 => ("float", 0, 0, byte().map(|_| Form::Float)?),
        5 => ("double", 0, 0, byte().map(|_| Form::Double)?),
        246 => {
            let (precision, scale) = (byte()?, byte()?);
            ("decimal", precision.into(), scale.into(), Form::Decimal { precision, scale })
        }
        16 => {
            let bits = u32::from(byte()?) + u32::from(byte()?) * 8;
            ("bit", bits, 0, Form::Bits(Some(bits as usize).filter(|bits| *bits <= 64)?))
        }
        10 | 14 => ("date", 0, 0, Form::Date),
        11 => ("time", 0, 0, Form::OldTime),
        12 => ("datetime", 0, 0, Form::OldDateTime),
        7 => ("timestamp", 0, 0, Form::OldTimestamp),
        17..=19 => {
            let digits = byte().filter(|digits| *digits <= 6)?;
            let bytes = usize::from(digits.div_ceil(2));
            let forms = [
                ("timestamp", Form::Timestamp(bytes)),
                ("datetime", Form::DateTime(bytes)),
                ("time", Form::Time(bytes)),
            ];
            let (ty, form) = forms.into_iter().nth(usize::from(code - 17))?;
            (ty, digits.into(), 0, form)
        }
        // MariaDB counts a compressed column's header.
        15 | 253 | 141 => {
            let most = u32::from(u16::from_le_bytes([byte()?, byte()?]));
            ("varchar", most.saturating_sub((code == 141).into()), 0, counted(width_for(most), code == 141))
        }
        252 | 140 => {
            let width = usize::from(byte()?);
            (
                *["tinytext", "text", "mediumtext", "longtext"].get(width.checked_sub(1)?)?,
                0,
                0,
                counted(width, code == 140),
            )
        }
        245 => ("json", 0, 0, Form::Json(byte().filter(|width| *width <= 4)?.into())),
        255 => ("geometry", 0, 0, counted(byte().filter(|width| *width <= 4)?.into(), false)),
        242 => ("vector", 0, 0, counted(byte().filter(|width| *width <= 4)?.into(), false)),
        254 | ENUM | SET => match (byte()?, byte()?) {
            (ENUM, bytes @ ..=2) => ("enum", 0, 0, Form::Enum { bytes: bytes.into(), labels: Vec::new() }),
            (SET, bytes @ ..=8) => ("set", 0, 0, Form::Set { bytes: bytes.into(), labels: Vec::new() }),
            // Two more bits of the length are inverted into the type.
            (real, low) => {
                let most = u32::from(!real & 0x30) << 4 | u32::from(low);
                ("char", most, 0, counted(width_for(most), false))
            }
        },
        _ => return Some(None),
    };
    Some(Some((Spec { ty: ty.to_owned(), size, scale, ..Spec::default() }, form)))
}
