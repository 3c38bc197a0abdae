//! Carries out a schema change: by the source's own statement where the target can run that, and otherwise by what the
//! change says. If neither gives the source's rows, it asks for a copy.

use super::Sql;
use super::columns::Alteration;
use super::cutover::index_name;
use super::once::Order;
use super::progress::Claim;
use super::refill::occupied;
use super::replay::replay;
use super::session::{Engine, MAKER, Session};
use crate::change::{Change, Handling, RowEffect, SchemaChange, SchemaChangeKind as Kind, Table, TableName};
use crate::config::ExistingRows;
use crate::error::{Class, Error, Result};

pub(super) fn needs_copy(table: &Table, why: &str) -> Error {
    Error::needs_copy(format!("{table} {why}"))
}

/// Makes those of the schemas that are missing. `IF NOT EXISTS` would need the right to, even with nothing to do.
pub(super) async fn make_schemas(session: &mut dyn Session, names: &[&TableName]) -> Result<()> {
    for name in names {
        if !has_schema(session, &name.schema).await? {
            session.query(&format!("CREATE SCHEMA IF NOT EXISTS {}", session.engine().quote(&name.schema))).await?;
        }
    }
    Ok(())
}

pub(super) async fn has_schema(session: &mut dyn Session, schema: &str) -> Result<bool> {
    let query = match session.engine() {
        Engine::Postgres => "SELECT 1 FROM pg_namespace WHERE nspname =",
        Engine::MySql | Engine::MariaDb => "SELECT 1 FROM information_schema.SCHEMATA WHERE SCHEMA_NAME =",
    };
    Ok(!session.query(&format!("{query} {}", session.engine().literal(schema))).await?.is_empty())
}

/// Statements that are atomic together. MySQL has one for all.
pub(super) fn renaming(engine: Engine, renames: &[(TableName, TableName)]) -> Vec<String> {
    let pair =
        |(old, new): &(TableName, TableName)| format!("{} TO {}", engine.quote_table(old), engine.quote_table(new));
    if engine != Engine::Postgres {
        let pairs = Vec::from_iter(renames.iter().map(pair));
        return Vec::from_iter((!pairs.is_empty()).then(|| format!("RENAME TABLE {}", pairs.join(", "))));
    }
    let (mut statements, passing) = (Vec::new(), "tidemill_renamed");
    let mut alter = |schema: &str, table: &str, how: &str, to: &str| {
        statements.push(format!(
            "ALTER TABLE {}.{} {how} {}",
            engine.quote(schema),
            engine.quote(table),
            engine.quote(to)
        ));
    };
    for (old, new) in renames {
        alter(&old.schema, &old.table, "RENAME TO", passing);
        if old.schema != new.schema {
            alter(&old.schema, passing, "SET SCHEMA", &new.schema);
        }
        alter(&new.schema, passing, "RENAME TO", &new.table);
    }
    statements
}

impl Sql {
    pub(super) async fn alter(&self, change: Change<'_>, claim: &Claim) -> Result<()> {
        let (table, unsaid) = (change.table(), SchemaChange::default());
        let what = change.schema_change().unwrap_or(&unsaid);
        let is_ours = what.handling == Handling::Apply;
        let outcome = self.once(change, claim).await;
        self.renew(table.id);
        self.followers.lock().clear();
        let mut session = outcome.map_err(|error| rejected(table, what, error))?;
        match what.kind {
            Kind::Drop => self.progress.forget_copy(&mut *session, table.id).await?,
            Kind::DropSchema if is_ours => drop_if_empty(&mut *session, &table.name.schema).await?,
            _ if is_ours && !table.indexes.is_empty() && replayable(session.engine(), what).is_none() => {
                let name = what.renames.last().map_or(&table.name, |(_, new)| new);
                if let Some(found) = session.describe(name).await?.filter(|found| found.obstacle.is_none()) {
                    let target = super::Target::as_it_is(session.engine(), name, found)?;
                    self.make_indexes(&mut *session, table, &target).await?;
                }
            }
            _ => {}
        }
        self.release(session).await
    }

    /// What must be run. It may do at once what is safe to repeat.
    pub(super) async fn order(&self, session: &mut dyn Session, change: Change<'_>) -> Result<Option<Order>> {
        let (engine, table) = (session.engine(), change.table());
        if change.schema_change().is_some_and(|what| what.unsettles_cascades && what.handling != Handling::Echo) {
            return Err(needs_copy(table, "may have been given the cascades of a later foreign key"));
        }
        let Some(what) = change.schema_change().filter(|what| what.handling == Handling::Apply) else {
            return Ok(None);
        };
        let dropping = |names: Vec<&TableName>| {
            let names = Vec::from_iter(names.into_iter().map(|name| engine.quote_table(name))).join(", ");
            Order::of(Vec::from_iter((!names.is_empty()).then(|| format!("DROP TABLE IF EXISTS {names}"))))
        };
        match what.kind {
            Kind::Drop => return Ok(dropping(what.renames.iter().map(|(old, _)| old).chain([&table.name]).collect())),
            Kind::DropSchema => return Ok(dropping(what.tables.iter().map(|(_, name)| name).collect())),
            Kind::CreateSchema if has_schema(session, &table.name.schema).await? => return Ok(None),
            Kind::AlterSchema if !has_schema(session, &table.name.schema).await? => return Ok(None),
            Kind::Create if self.is_made(session, table, what).await? => return Ok(None),
            _ => {}
        }
        let (mut made, mut needed) = (Vec::new(), Vec::from_iter(&what.like));
        for (old, new) in what.renames.iter() {
            needed.extend((!made.contains(&old)).then_some(old));
            made.push(new);
        }
        needed.extend((what.kind == Kind::Alter && what.renames.is_empty()).then_some(&table.name));
        let mut found = None;
        for name in needed {
            found = Some(
                session
                    .describe(name)
                    .await?
                    .ok_or_else(|| needs_copy(table, &format!("needs {name}, which is missing")))?,
            );
        }
        made.extend((what.kind == Kind::Create).then_some(&table.name));
        make_schemas(session, &made).await?;
        if let Some(statement) = replayable(engine, what) {
            // A table that was made for a copy has the values of generated columns, and not their expressions.
            let is_plain =
                |name: &String| found.as_ref().and_then(|it| it.slot(name)).is_some_and(|slot| !slot.is_generated);
            if statement.derived.iter().any(is_plain) {
                return Err(needs_copy(table, "has a new expression for a column that is not generated in the target"));
            }
            return replay(session, table, what, statement).await;
        } else if what.rows != RowEffect::Described {
            return Err(needs_copy(table, "has changed in a way that only its own engine can repeat"));
        }

        let quoted = engine.quote_table(&table.name);
        Ok(Order::of(match (what.kind, &what.like, found) {
            (Kind::CreateSchema, ..) => {
                vec![format!("CREATE SCHEMA IF NOT EXISTS {}", engine.quote(&table.name.schema))]
            }
            (Kind::Create, Some(model), Some(found)) if engine == Engine::Postgres => {
                let marking = found.is_ours.then(|| format!("COMMENT ON TABLE {quoted} IS '{MAKER}'"));
                [format!("CREATE TABLE {quoted} (LIKE {} INCLUDING ALL)", engine.quote_table(model))]
                    .into_iter()
                    .chain(marking)
                    .collect()
            }
            (Kind::Create, Some(model), _) => vec![format!("CREATE TABLE {quoted} LIKE {}", engine.quote_table(model))],
            (Kind::Create, None, _) => return session.create(table, &self.context.source_scheme).await.map(|()| None),
            (Kind::Rename, ..) => {
                let swaps_rows = what.renames.len() > 1;
                return Ok(Order::of(renaming(engine, &what.renames)).map(|order| Order { swaps_rows, ..order }));
            }
            (Kind::Alter, _, Some(found)) => {
                // It comes under the name that the table has after it, or from MySQL before it.
                let name = what.renames.first().map_or(&table.name, |(old, _)| old);
                let mut alteration = Alteration::new(engine, name, &self.context.source_scheme);
                let names = |index: &String| {
                    [index.clone(), index_name(index, &Table::new(table.id, name.clone(), []), engine, false)]
                };
                let dropped =
                    alteration.drop_indexes(session, what.dropped_indexes.iter().flat_map(names).collect()).await?;
                if dropped < what.dropped_indexes.len() && found.is_ours && found.unique.len() > 1 {
                    return Err(needs_copy(table, "may have lost a unique index that has another name in the target"));
                }
                alteration.follow(session, table, what, &found).await?;
                alteration.statements(&what.renames)
            }
            _ => Vec::new(),
        }))
    }

    /// Whether the target has a table already that will do for a new one.
    async fn is_made(&self, session: &mut dyn Session, table: &Table, what: &SchemaChange) -> Result<bool> {
        if session.describe(&table.name).await?.is_none() {
            return Ok(false);
        }
        let is_empty = session
            .query(&format!("SELECT 1 FROM {} LIMIT 1", session.engine().quote_table(&table.name)))
            .await?
            .is_empty();
        match self.context.existing_rows {
            _ if is_empty || what.is_conditional || self.progress.has_written(session, table.id).await? => Ok(true),
            ExistingRows::Refuse => Err(occupied(table)),
            ExistingRows::Replace => Err(needs_copy(table, "has rows to be replaced")),
        }
    }
}

fn replayable(engine: Engine, what: &SchemaChange) -> Option<&crate::Statement> {
    what.statement.as_deref().filter(|it| engine == if it.is_mariadb { Engine::MariaDb } else { Engine::MySql })
}

/// The schema may hold what is not the changefeed's.
async fn drop_if_empty(session: &mut dyn Session, schema: &str) -> Result<()> {
    let (engine, name) = (session.engine(), session.engine().literal(schema));
    let contents = format!(
        "SELECT 1 FROM information_schema.TABLES WHERE TABLE_SCHEMA = {name}
         UNION SELECT 1 FROM information_schema.ROUTINES WHERE ROUTINE_SCHEMA = {name}
         UNION SELECT 1 FROM information_schema.EVENTS WHERE EVENT_SCHEMA = {name}"
    );
    if engine != Engine::Postgres && !session.query(&contents).await?.is_empty() {
        return Ok(());
    }
    match session.query(&format!("DROP SCHEMA IF EXISTS {}", engine.quote(schema))).await {
        Err(error) if error.class() == Class::Halt => {
            tracing::info!(schema, "it stays in the target: {}", error.cause())
        }
        outcome => drop(outcome?),
    }
    Ok(())
}

pub(super) fn rejected(table: &Table, what: &SchemaChange, error: Error) -> Error {
    if error.class() != Class::Halt || error.kind() == crate::ErrorKind::NeedsCopy {
        return error;
    }
    let cause = format!("the schema change to {table} was rejected: {}: {}", what.describe(&table.name), error.cause());
    let remedy = format!(
        "clear the obstacle in the target, and resume; or set sink.schema-changes = \"pause\" and make the change yourself; \
         or copy the table again, with `tidemill changefeed resync` or `tidemill run --resync {}`",
        table.source_name()
    );
    Error::new(error.kind(), cause, remedy)
}
