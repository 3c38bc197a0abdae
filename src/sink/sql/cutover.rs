//! What lets a target stand in for its source, beyond the rows: indexes, and counters that are past every row's number.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::Sql;
use super::session::{Engine, Script, Session};
use super::target::{Place, Target};
use crate::change::{Change, Index, Op, Table, Value};
use crate::error::{Class, Result};

const NAME_BYTES: usize = 63;

/// Whether a table that the sink makes is to number new rows in this column.
pub(super) fn counts(table: &Table, column: &str) -> bool {
    let leads_key = table.key_in_order().next().is_some_and(|(_, first)| first.name == column);
    leads_key && table.counters.iter().any(|(name, _)| name == column)
}

/// The statement that has a sequence give only numbers above `highest`, which is SQL.
fn advance(sequence: &str, highest: &str) -> String {
    format!(
        "SELECT setval(seqrelid, least(n, seqmax)::int8) FROM pg_sequence, (SELECT {highest}) highest(n)
         WHERE seqrelid = {sequence}::regclass AND n > coalesce(pg_sequence_last_value(seqrelid), seqstart - 1::numeric)"
    )
}

/// Moves the target's sequences past the rows that are inserted.
pub(super) fn follow_inserts(runs: &[(Arc<Target>, &[Change<'_>])], script: &mut Script) {
    let mut highest = BTreeMap::new();
    for (target, changes) in runs {
        for (index, place) in target.columns.iter().enumerate() {
            let Some(sequence) = place.as_ref().and_then(|place| place.slot.sequence.as_ref()) else { continue };
            let number = |change: &Change<'_>| match change.after().filter(|_| change.op() == Op::Insert)?.at(index)? {
                Value::Int(number) => Some(i128::from(number)),
                Value::UInt(number) => Some(number.into()),
                _ => None,
            };
            let known = highest.entry(sequence).or_default();
            *known = changes.iter().filter_map(number).max().max(*known);
        }
    }
    for (sequence, number) in highest {
        number.into_iter().for_each(|number| script.add(advance(sequence, &number.to_string())));
    }
}

impl Sql {
    /// `filled` is the table that has the copied rows. It may be repeated.
    pub(super) async fn make_ready(
        &self,
        session: &mut dyn Session,
        table: &Table,
        target: &Target,
        filled: &str,
    ) -> Result<()> {
        let (engine, mut statements) = (target.engine, Vec::new());
        for (column, Place { slot, quoted, .. }) in
            table.columns.iter().zip(&target.columns).filter_map(|(a, b)| Some((a, b.as_ref()?)))
        {
            let next = table.counters.iter().find(|(name, _)| *name == column.name).map(|(_, next)| *next);
            match (&slot.sequence, next.filter(|next| *next > 1)) {
                (Some(sequence), next) => {
                    let given = next.map_or("NULL".to_owned(), |next| (next - 1).to_string());
                    statements
                        .push(advance(sequence, &format!("greatest({given}, (SELECT max({quoted}) FROM {filled}))")));
                }
                (None, Some(next)) if engine != Engine::Postgres => {
                    statements.push(format!("ALTER TABLE {} AUTO_INCREMENT = {next}", target.quoted));
                }
                (None, _) => {}
            }
        }
        offer(session, target, statements).await?;
        self.make_indexes(session, table, target).await
    }

    /// Those of the layout that a table of ours lacks.
    pub(super) async fn make_indexes(&self, session: &mut dyn Session, table: &Table, target: &Target) -> Result<()> {
        let (engine, mut statements) = (target.engine, Vec::new());
        if target.is_ours && !table.indexes.is_empty() {
            let (schema, name) = (engine.literal(&target.name.schema), engine.literal(&target.name.table));
            let query = match engine {
                Engine::Postgres => {
                    format!("SELECT indexname FROM pg_indexes WHERE schemaname = {schema} AND tablename = {name}")
                }
                _ => format!(
                    "SELECT INDEX_NAME FROM information_schema.STATISTICS WHERE TABLE_SCHEMA = {schema} AND TABLE_NAME = {name}"
                ),
            };
            let present = HashSet::<String>::from_iter(session.query(&query).await?.concat());
            let is_native =
                self.context.source_scheme.starts_with(if engine == Engine::Postgres { "postgres" } else { "mysql" });
            statements
                .extend(table.indexes.iter().filter_map(|index| making(index, table, target, is_native, &present)));
        }
        offer(session, target, statements).await
    }
}

/// Runs statements that the rows do not depend on.
async fn offer(session: &mut dyn Session, target: &Target, statements: Vec<String>) -> Result<()> {
    for statement in statements {
        match session.query(&statement).await {
            Err(error) if error.class() == Class::Halt => {
                tracing::warn!(table = %target.name, statement, cause = error.cause(), "this is left for you to run before a cut-over");
            }
            outcome => drop(outcome?),
        }
    }
    Ok(())
}

/// What the target calls the source's index. In PostgreSQL no two indexes of a schema have the same name.
pub(super) fn index_name(index: &str, table: &Table, engine: Engine, is_native: bool) -> String {
    let is_named_alike = engine != Engine::Postgres || is_native && table.name.table == table.source_name().table;
    let name = if is_named_alike { index.to_owned() } else { format!("{}_{index}", table.name.table) };
    if name.len() <= NAME_BYTES || engine != Engine::Postgres {
        return name;
    }
    format!("{}_{:08x}", &name[..name.floor_char_boundary(NAME_BYTES - 9)], crc32fast::hash(name.as_bytes()))
}

pub(super) fn is_key(index: &Index, table: &Table) -> bool {
    index.is_unique && index.columns.iter().eq(table.key_in_order().map(|(_, column)| &column.name))
}

/// The statement that makes an index, unless the target has it.
fn making(index: &Index, table: &Table, target: &Target, is_native: bool, present: &HashSet<String>) -> Option<String> {
    let (engine, quoted) = (target.engine, &target.quoted);
    let (is_key, name) = (is_key(index, table), index_name(&index.name, table, engine, is_native));
    if is_key && (index.is_plain || index.name == "PRIMARY") || present.contains(&name) {
        return None;
    }
    // Where changes are left out, rows can collide.
    let (name, is_unique) = (engine.quote(&name), index.is_unique && !target.is_filtered);
    let create = |is_unique, rest: &str| {
        Some(format!("CREATE {}INDEX {name} ON {quoted} {rest}", if is_unique { "UNIQUE " } else { "" }))
    };
    if is_native && engine == Engine::Postgres {
        return create(is_unique, &index.definition);
    } else if is_native && is_unique == index.is_unique {
        return Some(format!("ALTER TABLE {quoted} ADD {}", index.definition));
    }
    let places = index.columns.iter().map(|name| Some(target.place(name).ok()?.1)).collect::<Option<Vec<_>>>();
    let Some(places) = places.filter(|_| index.is_plain) else {
        tracing::warn!(table = %target.name, index = index.name, "the target's engine has no such index; make your own before a cut-over");
        return None;
    };
    let is_long =
        |place: &&Place| engine != Engine::Postgres && ["text", "blob"].iter().any(|it| place.slot.base.ends_with(it));
    let parts = Vec::from_iter(
        places.iter().map(|place| format!("{}{}", place.quoted, if is_long(place) { "(191)" } else { "" })),
    );
    create(is_unique && !places.iter().any(is_long), &format!("({})", parts.join(",")))
}
