//! What a MySQL column is in Tidemill's terms. The log and the catalog both lead here, so they agree.

use crate::change::{Column, Declared, Type};

/// By their numbers in the log.
pub const GEOMETRIES: [&str; 8] = [
    "geometry",
    "point",
    "linestring",
    "polygon",
    "multipoint",
    "multilinestring",
    "multipolygon",
    "geometrycollection",
];

#[derive(Default)]
pub struct Spec {
    pub name: String,
    /// As `DATA_TYPE` in the catalog.
    pub ty: String,
    pub is_unsigned: bool,
    /// Its characters, bytes or bits, the digits of a decimal, or the digits of a second.
    pub size: u32,
    pub scale: u32,
    pub collation: Option<String>,
    pub labels: Vec<String>,
    pub key_rank: Option<u16>,
}

impl Spec {
    /// MariaDB adds such a column for a unique key on long values, and shows it only in the log.
    pub fn is_internal(&self) -> bool {
        self.name.starts_with("DB_ROW_HASH_")
    }

    pub fn column(self) -> Column {
        let (size, name) = (self.size, if self.ty == "geomcollection" { GEOMETRIES[7] } else { &self.ty });
        let ty = match (name, self.is_unsigned) {
            ("tinyint", _) | ("smallint", false) => Type::Int16,
            ("smallint" | "mediumint" | "year", _) | ("int", false) => Type::Int32,
            ("int", _) | ("bigint", false) => Type::Int64,
            ("bigint", _) => Type::UInt64,
            ("float", _) => Type::Float32,
            ("double", _) => Type::Float64,
            ("decimal", _) => Type::Decimal { precision: Some(size as u16), scale: Some(self.scale as i16) },
            ("bit", _) => Type::Bits { length: Some(size) },
            ("date", _) => Type::Date,
            ("time", _) => Type::Time { precision: size as u8 },
            ("datetime", _) => Type::Timestamp { precision: size as u8 },
            ("timestamp", _) => Type::TimestampTz,
            ("json", _) => Type::Json,
            ("enum", _) => Type::Enum,
            ("uuid", _) => Type::Uuid,
            ("set" | "inet4" | "inet6", _) => Type::Other,
            _ if self.collation.is_some() => Type::Text,
            _ => Type::Bytes,
        };
        let declared = Declared {
            key_rank: self.key_rank.unwrap_or(0),
            size: Some(size).filter(|_| ["char", "varchar", "binary", "varbinary", "timestamp"].contains(&name)),
            labels: self.labels,
            collation: self.collation.filter(|_| ty != Type::Json),
            ..Declared::default()
        };
        let source_type = format!("{name}{}", if self.is_unsigned && name.ends_with("int") { " unsigned" } else { "" });
        Column { source_type, key: self.key_rank.is_some(), declared, ..Column::new(self.name, ty) }
    }
}
