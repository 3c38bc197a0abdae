//! What a target must have before a changefeed can write to it. Nothing is made here.

use super::progress::Progress;
use super::refill::{has_rows, occupied};
use super::session::Session;
use super::target::Target;
use super::{Sql, missing, unmade};
use crate::advice::Advice;
use crate::change::TableName;
use crate::error::{Class, Error, ErrorKind, Result};
use crate::sink::Expected;

const WRITING: [&str; 4] = ["SELECT", "INSERT", "UPDATE", "DELETE"];

async fn require(session: &mut dyn Session, name: &TableName, must_make: bool) -> Result<()> {
    let (rights, what) = if must_make { (&["CREATE"][..], "make") } else { (&WRITING[..], "write to") };
    let denied = |grant| Err(Error::new(ErrorKind::Denied, format!("this user may not {what} {name}"), grant));
    session.grant_for(name, rights).await?.map_or(Ok(()), denied)
}

impl Sql {
    pub(super) async fn preflight(&self, session: &mut dyn Session, tables: &[Expected]) -> Result<Vec<Advice>> {
        let is_installed = Progress::is_installed(session).await?;
        let mut outcomes = vec![require(session, &TableName::new("tidemill", "progress"), !is_installed).await];
        let has_progress = is_installed && outcomes[0].is_ok();
        for expected in tables {
            outcomes.push(self.check_table(session, expected, has_progress).await);
            outcomes.pop_if(|outcome| outcome.as_ref().is_err_and(|it| it.class() != Class::Halt)).transpose()?;
        }
        let mut advice = Vec::from_iter(
            outcomes.into_iter().filter_map(Result::err).map(|it| Advice::unmet(it.about("the target"))),
        );
        if tables.iter().any(|expected| expected.is_copied) {
            let cause = "not copied: column defaults and NOT NULL, where the target's table is made by Tidemill";
            advice.push(Advice::note(cause, "add them before the cut-over, or make the tables yourself beforehand"));
        }
        Ok(advice)
    }

    async fn check_table(&self, session: &mut dyn Session, expected: &Expected, has_progress: bool) -> Result<()> {
        let table = &expected.table;
        let Some(found) = session.describe(&table.name).await? else {
            if !self.manages_schemas() {
                return Err(unmade(table));
            } else if has_progress && !expected.is_copied && self.progress.has_written(session, table.id).await? {
                return Err(missing(table));
            }
            return require(session, &table.name, true).await;
        };
        let target = match Target::new(session.engine(), table, found, false) {
            Err(error) if self.will_conform(expected, &error) => return Ok(()),
            outcome => outcome?,
        };
        require(session, &table.name, false).await?;
        let has_rows = expected.is_copied && has_rows(session, &target).await?;
        if has_rows && expected.must_be_empty {
            return Err(occupied(table));
        } else if has_progress && expected.is_copied && (has_rows || !target.are_independent) {
            require(session, &TableName::new("tidemill", "copy_…"), true).await?;
        }
        Ok(())
    }
}
