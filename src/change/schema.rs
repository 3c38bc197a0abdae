//! What a [`Ddl`](super::Op::Ddl) change says, and the editions by which a source without such changes is followed.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::record::Change;
use super::row::RowBuf;
use super::table::{Column, Table, TableId, TableName};
use super::value::{Cells, Value};

/// A change to a table's definition. One that touches several tables comes as a change to each.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SchemaChange {
    /// What it does.
    pub kind: SchemaChangeKind,
    /// What it does to the columns. All happen at once, so each names a column as it was before any.
    pub columns: Vec<ColumnChange>,
    /// The names that tables give up and take, one after another. They follow the changes to the columns.
    pub renames: Arc<[(TableName, TableName)]>,
    /// The table that a new one is modelled on. Without it, [`Change::table`] has the columns.
    pub like: Option<TableName>,
    /// The indexes that go. [`Change::table`] has the plain ones that come.
    pub dropped_indexes: Vec<String>,
    /// It adds a unique index, which MySQL takes for the key of a table that has none.
    pub may_gain_key: bool,
    /// It leaves alone a table or a column that is as it should be already.
    pub is_conditional: bool,
    /// The foreign keys by which earlier changes were said to cascade may have shown it already.
    pub unsettles_cascades: bool,
    /// What becomes of the rows.
    pub rows: RowEffect,
    /// The statement, if the source logs one and no column selector applies.
    pub statement: Option<Arc<Statement>>,
    /// The tables that it touches, in the order of their changes, if there are several.
    pub tables: Arc<[(TableId, TableName)]>,
    /// Who carries it out.
    pub handling: Handling,
}

/// What a [`SchemaChange`] does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SchemaChangeKind {
    /// It makes a table.
    Create,
    /// It changes a table's columns, indexes, partitions or options, and perhaps its name.
    #[default]
    Alter,
    /// It only changes names.
    Rename,
    /// It removes a table.
    Drop,
    /// It makes a schema. The table's own name is empty in this and the next.
    CreateSchema,
    /// It changes a schema's options.
    AlterSchema,
    /// It removes a schema with all its tables.
    DropSchema,
}

impl SchemaChangeKind {
    /// Its name in the `json` protocol.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Alter => "alter",
            Self::Rename => "rename",
            Self::Drop => "drop",
            Self::CreateSchema => "create_schema",
            Self::AlterSchema => "alter_schema",
            Self::DropSchema => "drop_schema",
        }
    }

    pub(crate) fn is_of_schema(self) -> bool {
        matches!(self, Self::CreateSchema | Self::AlterSchema | Self::DropSchema)
    }
}

/// What a [`SchemaChange`] does to one column.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ColumnChange {
    /// A new column, with the value that the existing rows have in it.
    Add(Column, Constant),
    /// The column goes.
    Drop(String),
    /// The first name gives way to the second.
    Rename(String, String),
    /// The column of this name gets that type.
    Retype(String, Column),
}

impl ColumnChange {
    /// The names that the column has before and after.
    pub(crate) fn names(&self) -> [&String; 2] {
        match self {
            Self::Add(Column { name, .. }, _) | Self::Drop(name) => [name, name],
            Self::Rename(old, new) | Self::Retype(old, Column { name: new, .. }) => [old, new],
        }
    }
}

/// A value that is owned. The default is NULL.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Constant(Vec<u8>);

impl Constant {
    /// The first value of a row.
    pub fn new(row: RowBuf) -> Self {
        Self(row.bytes)
    }

    /// The value.
    pub fn value(&self) -> Value<'_> {
        Cells(&self.0).next().and_then(|cell| cell.value()).unwrap_or(Value::Null)
    }
}

/// What a [`SchemaChange`] does to rows, for which no changes come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RowEffect {
    /// No more than its fields say.
    #[default]
    Described,
    /// Only running its statement gives the same rows, or the same key.
    ByStatement,
    /// Nothing but a copy gives the same rows, and one follows.
    Unknown,
}

/// Who carries a [`SchemaChange`] out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Handling {
    /// The sink, now.
    #[default]
    Apply,
    /// The sink has, with the change to the first of its tables.
    Echo,
    /// The user has, while the changefeed was paused for it.
    ByUser,
}

/// A statement in MySQL's dialect. It prints with each table's name in full, after routing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statement {
    pub(crate) pieces: Vec<Piece>,
    pub(crate) is_mariadb: bool,
    /// Its default database.
    pub(crate) schema: String,
    /// The session's variables that bear on it, as assignments.
    pub(crate) session: String,
    /// It is about the table's partitions.
    pub(crate) needs_partitions: bool,
    /// Running it twice does more than running it once, and the definitions may not show whether it has run.
    pub(crate) swaps_rows: bool,
    /// The columns that it gives an expression.
    pub(crate) derived: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Piece {
    Text(String),
    Table(TableName),
    Schema(String),
    /// A clause about an `INDEX`, `FOREIGN KEY` or `CONSTRAINT`, given as that word and its name. A target may lack it.
    About(String, String),
    /// A clause that only says how the server is to go about its work.
    Hint(String),
    /// The option that chooses a storage engine.
    Engine(String),
    /// The collation that a new table takes from its database. It is not in the source's text.
    Inherited(String),
}

impl fmt::Display for Piece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |name: &str| format!("`{}`", name.replace('`', "``"));
        match self {
            Self::Text(text) | Self::About(_, text) | Self::Hint(text) | Self::Engine(text) => f.write_str(text),
            Self::Table(name) => write!(f, "{}.{}", quoted(&name.schema), quoted(&name.table)),
            Self::Schema(name) => f.write_str(&quoted(name)),
            Self::Inherited(_) => Ok(()),
        }
    }
}

impl fmt::Display for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pieces.iter().try_for_each(|piece| piece.fmt(f))
    }
}

impl Statement {
    /// With `words` before the table's name.
    pub(crate) fn about(&self, words: &str, table: &TableName) -> Arc<Self> {
        let pieces = vec![Piece::Text(format!("{words} ")), Piece::Table(table.clone())];
        Arc::new(Self { pieces, needs_partitions: false, swaps_rows: false, ..self.clone() })
    }
}

impl SchemaChange {
    /// One of this kind that says nothing more.
    pub fn new(kind: SchemaChangeKind) -> Self {
        Self { kind, ..Self::default() }
    }

    /// The name that the rows which end up under `name` had before. None if it leaves no such table.
    pub(crate) fn origin_of<'a>(&'a self, name: &'a TableName) -> Option<&'a TableName> {
        self.renames.iter().rev().try_fold(name, |name, (old, new)| match () {
            () if name == new => Some(old),
            () => (name != old).then_some(name),
        })
    }

    /// Its statement, or else one in standard SQL that says the same of `table`.
    pub fn describe(&self, table: &TableName) -> String {
        if let Some(statement) = &self.statement {
            return statement.to_string();
        }
        let quoted = |name: &str| format!("\"{}\"", name.replace('"', "\"\""));
        let full = |name: &TableName| format!("{}.{}", quoted(&name.schema), quoted(&name.table));
        let ty = |column: &Column| match (&column.ty, column.declared.size) {
            (super::Type::Decimal { precision: Some(digits), scale }, _) => {
                format!("{}({digits},{})", column.source_type, scale.unwrap_or(0))
            }
            (_, size) => column.source_type.clone() + &size.map(|size| format!("({size})")).unwrap_or_default(),
        };
        let clause = |change: &ColumnChange| match change {
            ColumnChange::Add(column, constant) => {
                let value = constant.value();
                let text = match value {
                    Value::Bool(truth) => Some(truth.to_string()),
                    Value::Int(number) => Some(number.to_string()),
                    Value::UInt(number) => Some(number.to_string()),
                    Value::Float32(number) => Some(number.to_string()),
                    Value::Float64(number) => Some(number.to_string()),
                    Value::Text(text) | Value::Decimal(text) | Value::Json(text) => Some(text.to_owned()),
                    Value::Null => None,
                    _ => Some(super::Iso::of(value).map_or("…".to_owned(), |iso| iso.as_str().to_owned())),
                };
                let default = text.map(|text| format!(" DEFAULT '{}'", text.replace('\'', "''")));
                format!("ADD COLUMN {} {}{}", quoted(&column.name), ty(column), default.unwrap_or_default())
            }
            ColumnChange::Drop(name) => format!("DROP COLUMN {}", quoted(name)),
            ColumnChange::Rename(old, new) => format!("RENAME COLUMN {} TO {}", quoted(old), quoted(new)),
            ColumnChange::Retype(name, column) => format!("ALTER COLUMN {} TYPE {}", quoted(name), ty(column)),
        };
        let renames = self.renames.iter().map(|(_, new)| format!("RENAME TO {}", full(new)));
        let indexes = self.dropped_indexes.iter().map(|index| format!("DROP CONSTRAINT {}", quoted(index)));
        let clauses = Vec::from_iter(indexes.chain(self.columns.iter().map(clause)).chain(renames)).join(", ");
        let name = full(self.renames.first().map_or(table, |(old, _)| old));
        match self.kind {
            SchemaChangeKind::Create => format!("CREATE TABLE {name}"),
            SchemaChangeKind::Drop | SchemaChangeKind::DropSchema => format!("DROP TABLE {name}"),
            _ => format!("ALTER TABLE {name} {clauses}").trim_end().to_owned(),
        }
    }
}

impl Table {
    /// The layout for a [`Ddl`](super::Op::Ddl) change that does this to the table.
    pub fn with_change(&self, change: SchemaChange) -> Arc<Self> {
        Arc::new(Self { change: Some(Arc::new(change)), edition: None, ..self.clone() })
    }
}

impl<'a> Change<'a> {
    /// What a [`Ddl`](super::Op::Ddl) change does. A [`Reset`](super::Op::Reset) has the one that called for its copy.
    pub fn schema_change(&self) -> Option<&'a SchemaChange> {
        self.table().change.as_deref()
    }
}

/// A table as its source's catalog has it at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edition {
    /// Its name.
    pub name: TableName,
    /// The columns that its changes have, in the order of their numbers.
    pub columns: Vec<Numbered>,
    /// The highest number that any of its columns has had.
    pub highest: u16,
    /// The same among those that were dropped.
    pub highest_dropped: u16,
    /// Whether its changes have their columns in that order, whenever they were made.
    pub is_ordered: bool,
    /// The name of each unique index, with a digest of what it keeps apart.
    pub unique: Vec<(String, i64)>,
    /// What tells it from other editions.
    pub imprint: Imprint,
}

impl Eq for Edition {}

/// A column of an [`Edition`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Numbered {
    /// It stays through renames, and is never given again.
    pub number: u16,
    /// The column.
    pub column: Column,
    /// Its value in the rows that are older than it, unless they have been rewritten.
    #[serde(skip)]
    pub missing: Constant,
    /// Digests of what its values rest on, such as each label of an enum. If one goes, old rows may read otherwise.
    pub innards: Vec<i64>,
}

/// Two digests. If both change, the rows may have been given other values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Imprint {
    /// It changes whenever the rows are written anew.
    pub storage: u64,
    /// It changes whenever the name, a unique index or a column is touched.
    pub definition: u64,
}
