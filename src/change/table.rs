//! Tables and their columns. A [`Table`] is one version of a layout, and travels with the rows written under it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A table's identity within its source. It survives a rename, and a recreated table gets a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableId(pub u64);

/// A table's name; prints as `schema.table`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    /// The schema.
    pub schema: String,
    /// The name within the schema.
    pub table: String,
}

impl TableName {
    /// The table `table` in `schema`.
    pub fn new(schema: impl Into<String>, table: impl Into<String>) -> Self {
        Self { schema: schema.into(), table: table.into() }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.table)
    }
}

/// A table as it was when a change was written; prints as `schema.table`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Table {
    /// Its stable identity.
    pub id: TableId,
    /// Its name at that time.
    pub name: TableName,
    /// Its columns, in the order of a row's values.
    pub columns: Vec<Column>,
}

impl Table {
    /// A table with these columns.
    pub fn new(id: TableId, name: TableName, columns: impl IntoIterator<Item = Column>) -> Self {
        Self { id, name, columns: columns.into_iter().collect() }
    }

    /// Whether any column belongs to a key.
    pub fn has_key(&self) -> bool {
        self.columns.iter().any(|column| column.key)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

/// Lets a host write `change.table() == "public.orders"`.
impl PartialEq<str> for Table {
    fn eq(&self, name: &str) -> bool {
        let table = name.strip_prefix(self.name.schema.as_str()).and_then(|rest| rest.strip_prefix('.'));
        table == Some(self.name.table.as_str())
    }
}

/// A column of a table, or a field of a record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Column {
    /// Its name.
    pub name: String,
    /// What its values are.
    pub ty: Type,
    /// The source's own name for the type, such as `int4` or `hstore`; empty if it has none.
    pub source_type: String,
    /// Whether it is part of the row's key.
    pub key: bool,
}

impl Column {
    /// A column outside the key.
    pub fn new(name: impl Into<String>, ty: Type) -> Self {
        Self { name: name.into(), ty, source_type: String::new(), key: false }
    }

    /// A column of the key.
    pub fn key(name: impl Into<String>, ty: Type) -> Self {
        Self { key: true, ..Self::new(name, ty) }
    }
}

/// A column's type, in terms that know no source. Each names the [`Value`](super::Value) that it holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Type {
    /// `Bool`.
    Bool,
    /// `Int` of 16 bits.
    Int16,
    /// `Int` of 32 bits.
    Int32,
    /// `Int` of 64 bits.
    Int64,
    /// `UInt`.
    UInt64,
    /// `Float32`.
    Float32,
    /// `Float64`.
    Float64,
    /// `Decimal`.
    Decimal {
        /// The most digits in all, if declared.
        precision: Option<u16>,
        /// The digits after the point, if declared. Negative scales round to tens, hundreds and so on.
        scale: Option<i16>,
    },
    /// `Text`.
    Text,
    /// `Bytes`.
    Bytes,
    /// `Json`.
    Json,
    /// `Text` in the hyphenated form.
    Uuid,
    /// `Text` holding the label.
    Enum,
    /// `Text` of `0` and `1`, most significant first.
    Bits {
        /// The number of bits, if it is fixed.
        length: Option<u32>,
    },
    /// `Date`, or an infinity.
    Date,
    /// `Time`.
    Time {
        /// The digits of a second that it keeps.
        precision: u8,
    },
    /// `TimeTz`.
    TimeTz,
    /// `Timestamp`, or an infinity.
    Timestamp {
        /// The digits of a second that it keeps.
        precision: u8,
    },
    /// `TimestampTz`, or an infinity.
    TimestampTz,
    /// `Interval`, or an infinity.
    Interval,
    /// `Array` of this type, with any number of dimensions.
    Array(Box<Type>),
    /// `Record` with these fields.
    Record(Vec<Column>),
    /// `Text` in the source's own notation: ranges, addresses, geometry and the like.
    Other,
}
