//! A MySQL statement as a target of the same flavor is to run it.

use std::collections::HashSet;

use super::alter::{has_schema, needs_copy};
use super::once::Order;
use super::session::Session;
use crate::change::{Piece, RowEffect, SchemaChange, Statement, Table};
use crate::error::Result;

/// It stands in for a clause that must go, which saves looking for its comma.
const NOTHING: &str = "LOCK = DEFAULT";

/// A table that was made for a copy has no foreign keys or checks, and may lack indexes and partitions. What the statement
/// does to those is left out.
pub(super) async fn replay(
    session: &mut dyn Session,
    table: &Table,
    what: &SchemaChange,
    statement: &Statement,
) -> Result<Option<Order>> {
    let engine = session.engine();
    let its = engine.its(&table.name);
    let partitions =
        format!("SELECT 1 FROM information_schema.PARTITIONS WHERE {its} AND PARTITION_NAME IS NOT NULL LIMIT 1");
    if statement.needs_partitions && session.query(&partitions).await?.is_empty() {
        return if what.rows == RowEffect::Described {
            Ok(None)
        } else {
            Err(needs_copy(table, "has no partitions in the target"))
        };
    }
    let mut objects = HashSet::new();
    if statement.pieces.iter().any(|piece| matches!(piece, Piece::About(..))) {
        let query = format!(
            "SELECT CONCAT('INDEX ', INDEX_NAME) FROM information_schema.STATISTICS WHERE {its}
             UNION ALL SELECT CONCAT('CONSTRAINT ', CONSTRAINT_NAME) FROM information_schema.TABLE_CONSTRAINTS WHERE {its}
             UNION ALL SELECT CONCAT(CONSTRAINT_TYPE, ' ', CONSTRAINT_NAME) FROM information_schema.TABLE_CONSTRAINTS WHERE {its}"
        );
        objects.extend(session.query(&query).await?.concat().iter().map(|name| name.to_lowercase()));
    }
    let piece = |piece: &Piece| match piece {
        Piece::About(name, _) if !objects.contains(&name.to_lowercase()) => NOTHING.to_owned(),
        Piece::Hint(_) => NOTHING.to_owned(),
        // Rows and progress must commit together.
        Piece::Engine(_) => "ENGINE = InnoDB".to_owned(),
        Piece::Inherited(collation) if !collation.is_empty() => format!(" COLLATE = {} ", engine.quote(collation)),
        other => other.to_string(),
    };
    let mut session_setup = format!("SET {}", statement.session);
    if !statement.schema.is_empty() && has_schema(session, &statement.schema).await? {
        session_setup = format!("USE {}; {session_setup}", engine.quote(&statement.schema));
    }
    let statements = vec![statement.pieces.iter().map(piece).collect()];
    Ok(Some(Order { statements, setup: Some(session_setup), swaps_rows: statement.swaps_rows }))
}
