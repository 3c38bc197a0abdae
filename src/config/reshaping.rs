//! What column selectors and routing make of a schema change.

use std::sync::Arc;

use super::SinkOptions;
use crate::change::{ColumnChange, Piece, RowEffect, SchemaChange, Statement, Table, TableName};

impl SinkOptions {
    /// The layout under which the sink sees a schema change. `owner` is the table in whose place it comes.
    pub fn shape_ddl(&self, table: &Table, change: &SchemaChange, owner: &TableName) -> Arc<Table> {
        let selector = self.selector(owner);
        let columns = table.columns.iter().filter(|column| selector.is_none_or(|it| it.keeps(&column.name)));
        let name = match table.name.table.is_empty() {
            true => TableName::new(self.target_schema(&table.name.schema, owner), ""),
            false => self.target(&table.name),
        };
        let routed_from = (name != *owner).then(|| owner.clone());
        let mut shaped = Table { name, routed_from, columns: columns.cloned().collect(), ..table.clone() };
        shaped.indexes.retain(|index| index.columns.iter().all(|name| selector.is_none_or(|it| it.keeps(name))));
        shaped.with_change(self.reshape(owner, change))
    }

    fn target_schema(&self, schema: &str, owner: &TableName) -> String {
        self.target(&TableName::new(schema, &owner.table)).schema
    }

    pub(super) fn reshape(&self, owner: &TableName, change: &SchemaChange) -> SchemaChange {
        let mut shaped = SchemaChange {
            renames: change
                .renames
                .iter()
                .map(|(old, new)| (self.target(old), self.target(new)))
                .filter(|(a, b)| a != b)
                .collect(),
            like: change.like.as_ref().map(|name| self.target(name)),
            tables: change.tables.iter().map(|(id, name)| (*id, self.target(name))).collect(),
            statement: change.statement.as_ref().map(|statement| Arc::new(self.route(owner, statement))),
            ..change.clone()
        };
        let selector = self.selector(owner);
        let mut others = change.tables.iter().map(|(_, name)| name).chain(change.renames.iter().map(|(old, _)| old));
        let is_mixed = others.any(|other| self.selector(other) != selector);
        if change.kind.is_of_schema() {
            return shaped;
        } else if is_mixed {
            (shaped.rows, shaped.statement) = (RowEffect::Unknown, None);
        }
        let Some(selector) = selector else { return shaped };
        // It may name a column that is left out.
        shaped.statement = None;
        shaped.columns.clear();
        for step in &change.columns {
            match (step, step.names().map(|name| selector.keeps(name))) {
                (_, [true, true]) => shaped.columns.push(step.clone()),
                (ColumnChange::Rename(old, _), [true, false]) => shaped.columns.push(ColumnChange::Drop(old.clone())),
                (_, [false, true]) => shaped.rows = RowEffect::Unknown,
                (_, [_, false]) => {}
            }
        }
        shaped
    }

    fn route(&self, owner: &TableName, statement: &Statement) -> Statement {
        let piece = |piece: &Piece| match piece {
            Piece::Table(name) => Piece::Table(self.target(name)),
            Piece::Schema(name) => Piece::Schema(self.target_schema(name, owner)),
            other => other.clone(),
        };
        let schema = self.target_schema(&statement.schema, owner);
        Statement { pieces: statement.pieces.iter().map(piece).collect(), schema, ..statement.clone() }
    }
}
