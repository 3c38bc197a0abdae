//! The statements that add, drop, rename and retype a table's columns, in either dialect.

use std::collections::HashSet;

use super::alter::{needs_copy, renaming};
use super::session::{Engine, Session};
use super::target::{Described, Kind, Slot};
use super::text::default_literal;
use crate::change::{Column, ColumnChange, SchemaChange, Table, TableName, Type, Value};
use crate::error::Result;

/// Each part names a column as it is before any of them.
pub(super) struct Alteration<'a> {
    engine: Engine,
    name: &'a TableName,
    /// The scheme of the source's URI.
    source: &'a str,
    indexes: HashSet<String>,
    drops: Vec<String>,
    renames: Vec<(String, String)>,
    /// With the column's new type, and whether it takes NULL.
    retypes: Vec<(String, String, bool)>,
    /// Each as a definition.
    adds: Vec<String>,
    /// What PostgreSQL is to compute a retyped column from, with `{}` for its value and `{type}` for its new type.
    pub using: Option<&'static str>,
}

/// Whether MySQL leaves each value that the slot can hold as it is, when it gives the column this type in strict mode.
fn keeps_values(slot: &Slot, column: &Column, engine: Engine) -> bool {
    let name = &*column.source_type;
    match (&column.ty, &slot.kind) {
        (Type::Int16 | Type::Int32 | Type::Int64 | Type::UInt64, Kind::Exact { scale: Some(0), .. }) => name != "year",
        (Type::Decimal { scale, .. }, Kind::Exact { scale: Some(old), .. }) => i32::from(scale.unwrap_or(0)) >= *old,
        (Type::Text | Type::Enum, Kind::Text(_)) => name != "char",
        (Type::Bytes, Kind::Bytes) => name == "varbinary" || name.ends_with("blob"),
        (Type::Timestamp { precision }, Kind::Timestamp(old)) => {
            u32::from(*precision) >= *old
                && slot.base == if engine == Engine::Postgres { "timestamp" } else { "datetime" }
        }
        (Type::Date, Kind::Date)
        | (Type::Json, Kind::Json)
        | (Type::Float32, Kind::Float32)
        | (Type::Float64, Kind::Float64) => true,
        _ => false,
    }
}

async fn has_any(session: &mut dyn Session, query: Option<String>) -> Result<bool> {
    let Some(query) = query else { return Ok(false) };
    Ok(!session.query(&query).await?.is_empty())
}

impl<'a> Alteration<'a> {
    pub fn new(engine: Engine, name: &'a TableName, source: &'a str) -> Self {
        let (indexes, drops, renames, retypes, adds, using) = Default::default();
        Self { engine, name, source, indexes, drops, renames, retypes, adds, using }
    }

    /// Those that the table has, and says how many they are.
    pub async fn drop_indexes(&mut self, session: &mut dyn Session, names: Vec<String>) -> Result<usize> {
        if !names.is_empty() {
            let from = if self.engine == Engine::Postgres {
                "indexname FROM pg_indexes"
            } else {
                "INDEX_NAME FROM information_schema.STATISTICS"
            };
            let present = session.query(&format!("SELECT {from} WHERE {}", self.engine.its(self.name))).await?.concat();
            self.indexes.extend(names.into_iter().filter(|name| present.contains(name) && name != "PRIMARY"));
        }
        Ok(self.indexes.len())
    }

    /// MySQL would keep the rest of such an index, which may then refuse rows, or refuse a column that has no limit.
    async fn drop_indexes_on(&mut self, session: &mut dyn Session, slot: &Slot) -> Result<()> {
        if self.engine != Engine::Postgres {
            let (its, column) = (self.engine.its(self.name), self.engine.literal(&slot.name));
            let query = format!(
                "SELECT INDEX_NAME FROM information_schema.STATISTICS WHERE {its} AND COLUMN_NAME = {column} AND SUB_PART IS NULL"
            );
            self.indexes.extend(session.query(&query).await?.concat().into_iter().filter(|name| name != "PRIMARY"));
        }
        Ok(())
    }

    async fn type_of(&self, session: &mut dyn Session, table: &Table, column: &Column) -> Result<String> {
        let key = table.columns.iter().filter(|other| other.key && other.name != column.name);
        let sample = Table::new(table.id, table.name.clone(), [column].into_iter().chain(key).cloned());
        Ok(session.column_types(&sample, self.source).await?.swap_remove(0))
    }

    pub async fn drop(&mut self, session: &mut dyn Session, slot: &Slot) -> Result<()> {
        self.drops.push(slot.name.clone());
        self.drop_indexes_on(session, slot).await
    }

    pub async fn retype(
        &mut self,
        session: &mut dyn Session,
        table: &Table,
        slot: &Slot,
        column: &Column,
    ) -> Result<()> {
        let mut ty = self.type_of(session, table, column).await?;
        if ["text", "blob", "json"].iter().any(|long| ty.split(' ').next().is_some_and(|it| it.ends_with(long))) {
            self.drop_indexes_on(session, slot).await?;
        } else if slot.is_counter && ty.contains("int") {
            ty += " AUTO_INCREMENT";
        }
        self.retypes.push((slot.name.clone(), ty, slot.is_nullable || self.source == "mysql" && !column.key));
        Ok(())
    }

    /// In MySQL it comes after the column that it follows in `table`.
    pub async fn add(
        &mut self,
        session: &mut dyn Session,
        table: &Table,
        column: &Column,
        value: Value<'_>,
    ) -> Result<()> {
        let (engine, ty) = (self.engine, self.type_of(session, table, column).await?);
        let unfit = || needs_copy(table, &format!("has a new column {} whose default cannot be written", column.name));
        let default = match default_literal(engine, &ty, value).ok_or_else(unfit)? {
            None => String::new(),
            Some(literal) => format!(" DEFAULT {literal}"),
        };
        let before =
            table.find(&column.name).filter(|_| engine != Engine::Postgres).map(|index| table.columns[..index].last());
        let place =
            before.map(|before| before.map_or(" FIRST".to_owned(), |it| format!(" AFTER {}", engine.quote(&it.name))));
        self.adds.push(format!("{} {ty} NULL{default}{}", engine.quote(&column.name), place.unwrap_or_default()));
        Ok(())
    }

    /// Does to the columns what the change says.
    pub async fn follow(
        &mut self,
        session: &mut dyn Session,
        table: &Table,
        what: &SchemaChange,
        found: &Described,
    ) -> Result<()> {
        let (from_mysql, engine) = (self.source == "mysql", self.engine);
        let is_keyed = |slot: &Slot| found.unique.iter().any(|index| index.contains(&slot.name));
        if what.may_gain_key && found.unique.is_empty() {
            return Err(needs_copy(table, "may have a key now"));
        }
        for change in &what.columns {
            match (change, found.slot(change.names()[0])) {
                (ColumnChange::Add(..), Some(_)) if what.is_conditional => {}
                (ColumnChange::Add(column, constant), _) => self.add(session, table, column, constant.value()).await?,
                (ColumnChange::Drop(_), Some(slot)) if from_mysql && is_keyed(slot) => {
                    return Err(needs_copy(table, "may have lost a part of its key"));
                }
                (ColumnChange::Drop(_), Some(slot)) => self.drop(session, slot).await?,
                (ColumnChange::Drop(_), None) => {}
                (_, None) if what.is_conditional => {}
                (_, None) => {
                    return Err(needs_copy(table, &format!("has no column {} in the target", change.names()[0])));
                }
                (ColumnChange::Rename(_, new), Some(slot)) => self.renames.push((slot.name.clone(), new.clone())),
                (ColumnChange::Retype(..), Some(slot)) if slot.is_generated => {}
                (ColumnChange::Retype(_, column), Some(slot)) => {
                    // MySQL finds a label by the column's collation, and numbers the rows that have no number.
                    let (quoted, labels) =
                        (engine.quote(&slot.name), column.declared.labels.iter().map(|it| engine.literal(it)));
                    let changing = match table.counters.iter().any(|(name, _)| *name == column.name) {
                        true => Some(format!("{quoted} = 0 OR {quoted} IS NULL")),
                        false => (column.ty == Type::Enum)
                            .then(|| format!("{quoted} NOT IN ({})", Vec::from_iter(labels).join(","))),
                    };
                    let query = changing
                        .map(|it| format!("SELECT 1 FROM {} WHERE {it} LIMIT 1", engine.quote_table(self.name)));
                    if from_mysql && (!keeps_values(slot, column, engine) || has_any(session, query).await?) {
                        return Err(needs_copy(table, &format!("may have other values in column {}", column.name)));
                    }
                    let column = Column {
                        key: column.key || from_mysql && is_keyed(slot) && !slot.is_nullable,
                        ..column.clone()
                    };
                    self.retype(session, table, slot, &column).await?;
                }
            }
        }
        Ok(())
    }

    /// They are atomic together, and end with the table's `renames`. MySQL has one for all.
    pub fn statements(&self, renames: &[(TableName, TableName)]) -> Vec<String> {
        let (engine, mut indexes) = (self.engine, Vec::from_iter(&self.indexes));
        let (quote, alter) = (
            |name: &str| engine.quote(name),
            |clauses: String| format!("ALTER TABLE {} {clauses}", engine.quote_table(self.name)),
        );
        indexes.sort();
        let mut clauses = Vec::from_iter(self.drops.iter().map(|name| format!("DROP COLUMN {}", quote(name))));
        let adds = self.adds.iter().map(|definition| format!("ADD COLUMN {definition}"));
        if engine != Engine::Postgres {
            let new_name =
                |old: &String| self.renames.iter().find(|it| it.0 == *old).map_or(quote(old), |it| quote(&it.1));
            let retype = |(name, ty, is_nullable): &(String, String, bool)| {
                format!(
                    "CHANGE COLUMN {} {} {ty} {}",
                    quote(name),
                    new_name(name),
                    if *is_nullable { "NULL" } else { "NOT NULL" }
                )
            };
            let renamed = self.renames.iter().filter(|(old, _)| self.retypes.iter().all(|it| it.0 != *old));
            clauses.extend(indexes.iter().map(|name| format!("DROP INDEX {}", quote(name))));
            clauses.extend(renamed.map(|(old, new)| format!("RENAME COLUMN {} TO {}", quote(old), quote(new))));
            clauses.extend(self.retypes.iter().map(retype).chain(adds));
            clauses.extend(renames.iter().map(|(_, new)| format!("RENAME TO {}", engine.quote_table(new))));
            return Vec::from_iter((!clauses.is_empty()).then(|| alter(clauses.join(", "))));
        }
        for (name, ty, _) in &self.retypes {
            let using =
                self.using.map(|it| format!(" USING {}", it.replace("{type}", ty).replacen("{}", &quote(name), 1)));
            clauses.extend(
                self.using
                    .map(|_| format!("ALTER COLUMN {} DROP DEFAULT", quote(name)))
                    .filter(|_| !ty.contains("int")),
            );
            clauses.push(format!("ALTER COLUMN {} TYPE {ty}{}", quote(name), using.unwrap_or_default()));
        }
        // Only integers can be counted.
        let uncounted = self.retypes.iter().filter(|(_, ty, _)| !ty.contains("int"));
        let mut statements = Vec::from_iter(
            uncounted.map(|(name, ..)| alter(format!("ALTER COLUMN {} DROP IDENTITY IF EXISTS", quote(name)))),
        );
        for name in indexes.iter().map(|name| quote(name)) {
            statements.push(alter(format!("DROP CONSTRAINT IF EXISTS {name}")));
            statements.push(format!("DROP INDEX IF EXISTS {}.{name}", quote(&self.name.schema)));
        }
        statements.extend((!clauses.is_empty()).then(|| alter(clauses.join(", "))));
        // One may take the name that another gives up.
        let passing = || (0..).map(|number| format!("tidemill_{number}")).zip(&self.renames);
        statements
            .extend(passing().map(|(passing, (old, _))| alter(format!("RENAME COLUMN {} TO {passing}", quote(old)))));
        statements
            .extend(passing().map(|(passing, (_, new))| alter(format!("RENAME COLUMN {passing} TO {}", quote(new)))));
        statements.into_iter().chain(adds.map(alter)).chain(renaming(engine, renames)).collect()
    }
}
