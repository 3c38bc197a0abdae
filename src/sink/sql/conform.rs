//! Gives a target's table the columns and the key of a copy that is about to fill it.
//!
//! A table that only mirrors the source's gets them exactly. Any other is changed only as far as the rows need, and in
//! the columns that a schema change has named.

use std::collections::{BTreeMap, BTreeSet};

use super::Sql;
use super::alter::{make_schemas, rejected, renaming};
use super::columns::Alteration;
use super::progress::Claim;
use super::session::{Engine, Script, Session};
use super::target::{Described, KeyState, Slot, Target};
use crate::change::{Change, SchemaChange, Table, TableId, TableName, Value, Version};
use crate::config::OnSchemaChange;
use crate::error::{Class, Result};

/// Whether they hold and compare the same values. A width for display does not count.
fn is_alike(a: &Slot, b: &Slot) -> bool {
    let has_width = a.base.ends_with("int") || a.base == "year";
    (&a.base, &a.collation, a.declared.contains("unsigned")) == (&b.base, &b.collation, b.declared.contains("unsigned"))
        && (has_width || a.declared == b.declared)
}

/// Each unique index's columns, by whether it is the primary key and the statement that drops it.
async fn unique_indexes(
    session: &mut dyn Session,
    name: &TableName,
) -> Result<BTreeMap<(bool, String), BTreeSet<String>>> {
    let engine = session.engine();
    let query = match engine {
        Engine::Postgres => format!(
            "SELECT indisprimary::int, coalesce('ALTER TABLE ' || indrelid::regclass || ' DROP CONSTRAINT ' || (SELECT quote_ident(conname)
                        FROM pg_constraint WHERE conindid = indexrelid AND conrelid = indrelid AND contype <> 'f'),
                    'DROP INDEX ' || indexrelid::regclass), attname
             FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
             WHERE indrelid = {}::regclass AND indisunique AND indexprs IS NULL",
            engine.literal(&engine.quote_table(name))
        ),
        _ => format!(
            "SELECT INDEX_NAME = 'PRIMARY', CONCAT({}, REPLACE(INDEX_NAME, '`', '``'), '`'), COLUMN_NAME FROM information_schema.STATISTICS
             WHERE {} AND NON_UNIQUE = 0 AND COLUMN_NAME IS NOT NULL",
            engine.literal(&format!("ALTER TABLE {} DROP INDEX `", engine.quote_table(name))),
            engine.its(name)
        ),
    };
    let mut indexes = BTreeMap::<_, BTreeSet<_>>::new();
    for row in session.query(&query).await? {
        let [is_primary, dropping, column] = &row[..] else { continue };
        indexes.entry((is_primary == "1", dropping.clone())).or_default().insert(column.to_lowercase());
    }
    Ok(indexes)
}

impl Sql {
    pub(super) fn manages_schemas(&self) -> bool {
        self.context.options.schema_changes == OnSchemaChange::Apply
    }

    /// `change` is the copy's reset.
    pub(super) async fn conform(&self, change: Change<'_>, claim: &Claim) -> Result<()> {
        let (table, cause, mut session) = (change.table(), change.schema_change(), self.session().await?);
        let (engine, found) = (session.engine(), session.describe(&table.name).await?);
        let is_filling = self.progress.shadow(&mut *session, table.id).await? == Some(None);
        self.keep(session);
        let is_replayed = engine != Engine::Postgres && self.context.source_scheme == "mysql";
        let is_ours = found.as_ref().is_some_and(|found| found.is_ours);
        let is_mirror =
            (is_ours || is_replayed && cause.is_some()) && (cause.is_some() || is_filling || !change.replaces_rows());
        let fits = |found: Described| {
            found.obstacle.is_some()
                || Target::new(engine, table, found, false).is_ok_and(|it| !is_mirror || it.extras.is_empty())
        };
        let may_be_stale =
            cause.is_some() || is_filling && is_ours || (is_ours || change.replaces_rows()) && !found.is_none_or(fits);
        if !may_be_stale || !self.manages_schemas() {
            return Ok(());
        }
        let (mut session, unsaid) = (self.sole_session(claim, table.id).await?, SchemaChange::default());
        let cause = cause.unwrap_or(&unsaid);
        let outcome = self.reshape(&mut *session, claim, table, cause, is_mirror).await;
        outcome.map_err(|error| rejected(table, cause, error))?;
        self.release(session).await
    }

    async fn reshape(
        &self,
        session: &mut dyn Session,
        claim: &Claim,
        table: &Table,
        cause: &SchemaChange,
        is_mirror: bool,
    ) -> Result<()> {
        let (engine, quoted) = (session.engine(), session.engine().quote_table(&table.name));
        for (former, _) in cause.renames.iter() {
            if session.describe(former).await?.is_none() {
                continue;
            }
            make_schemas(session, &[&table.name]).await?;
            let statements = match session.describe(&table.name).await? {
                Some(_) => vec![format!("DROP TABLE {}", engine.quote_table(former))],
                None => renaming(engine, &[(former.clone(), table.name.clone())]),
            };
            self.run_fenced(session, claim, table.id, statements).await?;
        }
        let Some(found) = session.describe(&table.name).await? else { return Ok(()) };
        let is_mirror = is_mirror || found.is_ours && !cause.renames.is_empty();

        let lowered =
            |names: &mut dyn Iterator<Item = &String>| BTreeSet::from_iter(names.map(|name| name.to_lowercase()));
        let (key, indexes) =
            (lowered(&mut table.key_in_order().map(|(_, it)| &it.name)), unique_indexes(session, &table.name).await?);
        let lacks_key =
            !key.is_empty() && found.key != KeyState::Owed && !indexes.values().any(|columns| *columns == key);
        let is_stale = |((is_primary, _), columns): &(&(bool, String), &BTreeSet<String>)| {
            let is_in_source =
                table.indexes.iter().any(|it| it.is_unique && lowered(&mut it.columns.iter()) == **columns);
            (is_mirror && !is_in_source && **columns != key) || *is_primary && lacks_key
        };
        let stale = Vec::from_iter(indexes.iter().filter(is_stale).map(|((_, dropping), _)| dropping.clone()));
        // The rows that it has stay for its readers, unless they cannot take the new types or the new key.
        if !lacks_key {
            let outcome = async {
                self.run_fenced(session, claim, table.id, stale.clone()).await?;
                let mut alteration = self.differences(session, claim, table, (cause, is_mirror), &found).await?;
                alteration.using = Some("{}::{type}");
                self.run_fenced(session, claim, table.id, alteration.statements(&[])).await?;
                let repartition = if is_mirror { session.repartition(table).await? } else { None };
                self.run_fenced(session, claim, table.id, Vec::from_iter(repartition)).await
            }
            .await;
            match outcome {
                Err(error) if error.class() == Class::Halt => drop(session.query("ROLLBACK").await?),
                outcome => return outcome,
            }
        }
        if is_mirror && engine != Engine::Postgres {
            return self.run_fenced(session, claim, table.id, vec![format!("DROP TABLE {quoted}")]).await;
        }
        let mut alteration = self.differences(session, claim, table, (cause, is_mirror), &found).await?;
        alteration.using = Some("NULL");
        let names = Vec::from_iter(table.key_in_order().map(|(_, column)| engine.quote(&column.name))).join(", ");
        let statements = [format!("DELETE FROM {quoted}")].into_iter().chain(stale.into_iter().filter(|_| lacks_key));
        let keying = lacks_key.then(|| format!("ALTER TABLE {quoted} ADD PRIMARY KEY ({names})"));
        self.run_fenced(session, claim, table.id, statements.chain(alteration.statements(&[])).chain(keying).collect())
            .await
    }

    async fn run_fenced(
        &self,
        session: &mut dyn Session,
        claim: &Claim,
        table: TableId,
        statements: Vec<String>,
    ) -> Result<()> {
        if statements.is_empty() {
            return Ok(());
        }
        self.begin_as(session, claim, table, Version::default()).await?;
        self.attend(session, &Script::of(statements.into_iter().chain(["COMMIT".to_owned()])))
            .await
            .map_err(|failure| failure.error)
    }

    async fn differences<'a>(
        &'a self,
        session: &mut dyn Session,
        claim: &Claim,
        table: &'a Table,
        (cause, is_mirror): (&SchemaChange, bool),
        found: &Described,
    ) -> Result<Alteration<'a>> {
        let (engine, source) = (session.engine(), &self.context.source_scheme);
        // Only the server can say how it spells each type.
        let sample = Table { name: self.progress.shadow_name(table.id, claim), partitioning: None, ..table.clone() };
        let dropping = format!("DROP TABLE IF EXISTS {}", engine.quote_table(&sample.name));
        session.query(&dropping).await?;
        session.create(&sample, source).await?;
        let wanted = session.describe(&sample.name).await?.unwrap_or_default();
        session.query(&dropping).await?;

        let named =
            BTreeSet::from_iter(cause.columns.iter().flat_map(|change| change.names()).map(|name| name.to_lowercase()));
        let is_ours = |slot: &Slot| is_mirror || named.contains(&slot.name.to_lowercase());
        let mut alteration = Alteration::new(engine, &table.name, source);
        for (column, wanted) in table.columns.iter().zip(&wanted.slots) {
            match found.slot(&column.name) {
                None => alteration.add(session, table, column, Value::Null).await?,
                // Its expression may be an old one.
                Some(slot) if slot.is_generated && is_mirror => {
                    alteration.drop(session, slot).await?;
                    alteration.add(session, table, column, Value::Null).await?;
                }
                Some(slot) if slot.is_generated => {}
                // In MySQL a replayed statement may have made it NOT NULL, and one that the copy shows may have undone that.
                Some(slot)
                    if !slot.kind.takes(&column.ty)
                        || is_ours(slot)
                            && (!is_alike(slot, wanted)
                                || wanted.is_nullable && !slot.is_nullable && engine != Engine::Postgres) =>
                {
                    alteration.retype(session, table, slot, column).await?
                }
                Some(_) => {}
            }
        }
        for slot in found.slots.iter().filter(|slot| is_ours(slot) && table.find(&slot.name).is_none()) {
            alteration.drop(session, slot).await?;
        }
        Ok(alteration)
    }
}
