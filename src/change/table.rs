//! Tables and their columns. A [`Table`] is one version of a layout, and travels with the rows written under it.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::schema::{Edition, SchemaChange};

/// A table's identity within its source. Where the source has one of its own, it survives a rename, and a recreated
/// table gets a new one.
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

    /// The rule of a table filter that matches it.
    pub(crate) fn rule(&self) -> String {
        let part = |name: &str| match name.chars().all(|c| c.is_alphanumeric() || c == '_') {
            true => name.to_owned(),
            false => format!("\"{}\"", name.replace('"', "\"\"")),
        };
        format!("{}.{}", part(&self.schema), part(&self.table))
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
    /// Its name at the source, if routing has given it another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub routed_from: Option<TableName>,
    /// The foreign keys through which a change to it changes other rows, directly or in turn, without the log saying so.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cascades: Vec<Cascade>,
    /// Its indexes beside the key's. Only a copy's layout has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<Index>,
    /// The columns that number new rows, each with the number that comes next. Only a copy's layout has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub counters: Vec<(String, u64)>,
    /// From a source that has editions, the digests of the unique indexes that it had when the layout was made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uniqueness: Option<Vec<i64>>,
    /// In MySQL, the collation that its new columns get. Only a copy's layout has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collation: Option<String>,
    /// In MySQL, its `PARTITION BY` clause. Only a copy's layout has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partitioning: Option<String>,
    /// What it was made from. Only a copy's layout has it, from a source that has [editions](crate::Source::editions).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edition: Option<Arc<Edition>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) change: Option<Arc<SchemaChange>>,
}

/// An index at the source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    /// Its name.
    pub name: String,
    /// Whether it keeps rows from having the same values.
    pub is_unique: bool,
    /// The columns that it depends on. Those of a plain one are in its order.
    pub columns: Vec<String>,
    /// Whether it is an ordered index on just those columns, which any engine can make.
    pub is_plain: bool,
    /// How the source's own engine would make it: in PostgreSQL from `USING` on, in MySQL all after `ADD`.
    pub definition: String,
}

/// A foreign key whose actions the source carries out and does not log. Its tables have the source's names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cascade {
    /// The table that is referred to.
    pub parent: TableName,
    /// The table whose rows follow.
    pub child: TableName,
    /// Each column of the parent, with the child's that refers to it.
    pub columns: Vec<(String, String)>,
    /// For each of those pairs, MySQL's name for the collation by which they match, if they are text.
    pub collations: Vec<Option<String>>,
    /// The child's generated columns that depend on those, and so change with them.
    pub derived: Vec<String>,
    /// What becomes of the children of a deleted row.
    pub on_delete: Option<Reaction>,
    /// What becomes of the children of a row in which those columns change.
    pub on_update: Option<Reaction>,
}

/// What a foreign key does to a child row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reaction {
    /// It is deleted, or takes the new values.
    Follow,
    /// Its referring columns become NULL.
    SetNull,
}

impl Table {
    /// A table with these columns.
    pub fn new(id: TableId, name: TableName, columns: impl IntoIterator<Item = Column>) -> Self {
        let (routed_from, cascades, indexes, counters, uniqueness, collation, partitioning, edition, change) =
            Default::default();
        let columns = columns.into_iter().collect();
        Self {
            id,
            name,
            columns,
            routed_from,
            cascades,
            indexes,
            counters,
            uniqueness,
            collation,
            partitioning,
            edition,
            change,
        }
    }

    /// Its name before any routing.
    pub fn source_name(&self) -> &TableName {
        self.routed_from.as_ref().unwrap_or(&self.name)
    }

    /// The index of the column with this name, or else of one that differs from it only in case.
    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        let names = || self.columns.iter().map(|column| &column.name);
        names().position(|it| it == name).or_else(|| names().position(|it| it.eq_ignore_ascii_case(name)))
    }

    /// Whether any column belongs to a key.
    pub fn has_key(&self) -> bool {
        self.columns.iter().any(|column| column.key)
    }

    /// The key's columns with their indexes, in the order in which the key declares them.
    pub(crate) fn key_in_order(&self) -> impl Iterator<Item = (usize, &Column)> {
        let mut key: Vec<_> = self.columns.iter().enumerate().filter(|(_, column)| column.key).collect();
        key.sort_by_key(|(_, column)| column.declared.key_rank);
        key.into_iter()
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
    /// What else the source's catalog says of it.
    #[serde(default, skip_serializing_if = "Declared::is_empty")]
    pub declared: Declared,
}

/// Facts about a column that reading its values does not need, and that describing it to others does. A source may
/// leave all of them out, and may give those of the time at which it read its log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Declared {
    /// Its place in the key. Columns of the same rank are in the table's order.
    pub key_rank: u16,
    /// The SQL expression of its default, if it is part of the key.
    pub default: Option<String>,
    /// Whether its type is a domain, of which `ty` and `source_type` name the base.
    pub is_domain: bool,
    /// The most characters of a `Text`, bytes of a `Bytes` or bits of a varying `Bits`, or the digits of a second that
    /// a `TimestampTz` keeps.
    pub size: Option<u32>,
    /// An `Enum`'s labels, in order.
    pub labels: Vec<String>,
    /// The source's name for the collation of its text.
    pub collation: Option<String>,
    /// The source's number for its type with all its limits, where it has [editions](crate::Source::editions).
    pub type_id: u64,
}

impl Declared {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Column {
    /// A column outside the key.
    pub fn new(name: impl Into<String>, ty: Type) -> Self {
        Self { name: name.into(), ty, source_type: String::new(), key: false, declared: Declared::default() }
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
