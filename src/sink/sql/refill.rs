//! The start and the end of a table's copy. An empty table is filled in place. Any other keeps its rows while a shadow
//! is filled, and then takes the shadow's in one transaction, so that its grants, views and foreign keys stay.

use super::Sql;
use super::progress::Claim;
use super::session::{Engine, MAKER, MAKER_OWES_KEY, Script, Session};
use super::target::{KeyState, Target};
use crate::change::{Change, Table, TableName};
use crate::config::ExistingRows;
use crate::error::{Error, ErrorKind, Result};

pub(super) async fn has_rows(session: &mut dyn Session, target: &Target) -> Result<bool> {
    Ok(!session.query(&format!("SELECT 1 FROM {} LIMIT 1", target.only)).await?.is_empty())
}

pub(super) fn occupied(table: &Table) -> Error {
    let remedy = "empty it; or pass --on-existing-rows replace to copy over them, or --snapshot never to keep them";
    Error::new(ErrorKind::Prerequisite, format!("{} already has rows", table.name), remedy)
}

impl Sql {
    /// Runs and commits it. Until the progress is seen to be ours, nothing else is done.
    async fn carry_out(
        &self,
        session: &mut dyn Session,
        change: Change<'_>,
        claim: &Claim,
        work: Script,
    ) -> Result<()> {
        let run = async {
            self.begin_as(session, claim, change.table().id, change.version()).await?;
            for script in [work, Script::of(["COMMIT"])] {
                session.run(&script).await.map_err(|failure| failure.error)?;
            }
            Ok::<_, Error>(())
        };
        run.await.map_err(|error| error.about(&format!("the copy of {}", change.table())))?;
        self.renew(change.table().id);
        Ok(())
    }

    pub(super) async fn patient_session(&self) -> Result<Box<dyn Session>> {
        let mut session = self.session().await?;
        session.relax(true).await.map(|()| session)
    }

    pub(super) async fn release(&self, mut session: Box<dyn Session>) -> Result<()> {
        session.relax(false).await.map(|()| self.keep(session))
    }

    /// It must come before any change but a copied row.
    pub(super) async fn add_key(&self, table: &Table, target: &Target) -> Result<()> {
        if target.key != KeyState::Owed {
            return Ok(());
        }
        let mut session = self.patient_session().await?;
        // An earlier writer may be doing the same.
        session.query(&format!("BEGIN; LOCK TABLE {}", target.only)).await?;
        let is_owed = session.describe(&target.name).await?.is_some_and(|found| found.key == KeyState::Owed);
        let script = Script::of(owed_key(table, target).into_iter().filter(|_| is_owed).chain(["COMMIT".to_owned()]));
        session.run(&script).await.map_err(|failure| failure.error.about(&format!("the copy of {table}")))?;
        self.renew(table.id);
        self.release(session).await
    }

    pub(super) async fn begin_copy(&self, change: Change<'_>, claim: &Claim) -> Result<()> {
        self.conform(change, claim).await?;
        let (table, target) = (change.table(), self.resolve(change.table(), true).await?);
        let (mut session, engine) = (self.patient_session().await?, target.engine);
        let earlier = self.progress.shadow(&mut *session, table.id).await?;
        let has_other_rows = earlier != Some(None) && has_rows(&mut *session, &target).await?;
        // They have come since the table was checked.
        if has_other_rows
            && earlier.is_none()
            && !change.replaces_rows()
            && self.context.existing_rows == ExistingRows::Refuse
        {
            return Err(occupied(table));
        }
        // Rows from two views may collide in another unique key, until the changes between the views have come.
        let is_in_place = earlier == Some(None) || target.are_independent && !has_other_rows;
        let (shadow, mut work) = (self.progress.shadow_name(table.id, claim), Script::default());
        if is_in_place {
            target.statements(&mut work).clear();
            if let KeyState::Removable(key) = &target.key {
                work.add(format_args!("ALTER TABLE {} DROP CONSTRAINT {}", target.quoted, engine.quote(key)));
                work.add(format_args!("COMMENT ON TABLE {} IS '{MAKER_OWES_KEY}'", target.quoted));
            }
        } else {
            make_shadow(&mut *session, &target, &shadow).await?;
            work.add(format_args!("DELETE FROM {}", engine.quote_table(&shadow)));
        }
        self.progress.set_shadow(&mut work, engine, table.id, Some((!is_in_place).then_some(&shadow)));
        self.carry_out(&mut *session, change, claim, work).await?;
        if earlier.flatten().is_some() {
            self.progress.drop_shadows(&mut *session, Some(table.id), &shadow.table).await?;
        }
        self.release(session).await
    }

    pub(super) async fn end_copy(&self, change: Change<'_>, claim: &Claim) -> Result<()> {
        let (table, target) = (change.table(), self.resolve(change.table(), false).await?);
        let (mut session, engine) = (self.patient_session().await?, target.engine);
        let (shadow, mut work) = (self.progress.shadow(&mut *session, table.id).await?.flatten(), Script::default());
        let filled = shadow.as_ref().map_or(target.only.clone(), |shadow| engine.quote_table(shadow));
        if shadow.is_none() {
            self.add_key(table, &target).await?;
        }
        self.make_ready(&mut *session, table, &target, &filled).await?;
        if shadow.is_some() {
            target.statements(&mut work).clear();
            work.add(format_args!(
                "{}SELECT {} FROM {filled}",
                target.insert_head(&[]),
                Target::names(target.places())
            ));
            owed_key(table, &target).into_iter().for_each(|statement| work.add(statement));
        }
        self.progress.set_shadow(&mut work, engine, table.id, None);
        self.carry_out(&mut *session, change, claim, work).await?;
        if shadow.is_some() {
            let below = self.progress.shadow_name(table.id, claim).table + "_";
            self.progress.drop_shadows(&mut *session, Some(table.id), &below).await?;
        }
        self.release(session).await
    }
}

fn owed_key(table: &Table, target: &Target) -> Vec<String> {
    let key = table.key_in_order().filter_map(|(index, _)| target.columns.get(index)?.as_ref());
    let add =
        table.has_key().then(|| format!("ALTER TABLE {} ADD PRIMARY KEY ({})", target.quoted, Target::names(key)));
    let statements = add.into_iter().chain([format!("COMMENT ON TABLE {} IS '{MAKER}'", target.quoted)]);
    statements.filter(|_| target.key == KeyState::Owed).collect()
}

async fn make_shadow(session: &mut dyn Session, target: &Target, name: &TableName) -> Result<()> {
    if session.describe(name).await?.is_some() {
        return Ok(());
    }
    let (shadow, key) = (target.engine.quote_table(name), Target::names(target.places().filter(|place| place.is_key)));
    let rows = format!("SELECT {} FROM {} LIMIT 0", Target::names(target.places()), target.only);
    let script = match (target.engine, target.has_key) {
        (Engine::Postgres, true) => {
            format!("CREATE TABLE {shadow} AS {rows}; ALTER TABLE {shadow} ADD PRIMARY KEY ({key})")
        }
        (Engine::Postgres, false) => format!("CREATE TABLE {shadow} AS {rows}"),
        (_, true) => format!("CREATE TABLE {shadow} (PRIMARY KEY ({key})) ENGINE = InnoDB {rows}"),
        (_, false) => format!("CREATE TABLE {shadow} ENGINE = InnoDB {rows}"),
    };
    session
        .query(&script)
        .await
        .map(drop)
        .map_err(|error| error.about(&format!("cannot make a shadow of {}", target.name)))
}
