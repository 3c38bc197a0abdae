//! What a verification needs of a target: how far it has been written, and mending its rows beside a running writer.

use super::Sql;
use super::progress::{Progress, decode_version};
use super::session::Script;
use super::target::{Described, Target};
use crate::change::{Position, RowBuf, Table};
use crate::error::Result;

/// How one row is brought into line.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mend {
    Delete,
    Update,
    Insert,
}

impl Sql {
    /// Fails if the target's table cannot hold the source's rows. False if there is none.
    pub(crate) async fn has_table(&self, table: &Table) -> Result<bool> {
        let mut session = self.blame(self.session().await)?;
        let engine = session.engine();
        let fits = |found| Target::new(engine, table, Described { obstacle: None, ..found }, false);
        let found = self.blame(session.describe(&table.name).await)?.map(fits).transpose();
        self.finish(session, found.map(|target| target.is_some()))
    }

    /// The newest change to the table that each changefeed has written.
    pub(crate) async fn written(&self, table: &Table) -> Result<Vec<Position>> {
        let (mut session, id) = (self.blame(self.session().await)?, table.id.0.cast_signed());
        let read = async {
            if !Progress::is_installed(&mut *session).await? {
                return Ok(Vec::new());
            }
            let query = format!(
                "SELECT max(version) FROM tidemill.progress WHERE incarnation IN
                     (SELECT incarnation FROM tidemill.progress WHERE table_id = {id}) GROUP BY incarnation ORDER BY incarnation"
            );
            Ok(session
                .query(&query)
                .await?
                .concat()
                .iter()
                .filter_map(|it| Some(decode_version(it)?.position))
                .collect())
        };
        let written = read.await;
        self.finish(session, written)
    }

    /// Keeps every changefeed from writing the table, asks `confirm` what is still to be done, and does that.
    pub(crate) async fn mend(
        &self,
        table: &Table,
        confirm: impl Future<Output = Result<Vec<(Mend, RowBuf)>>>,
    ) -> Result<()> {
        let mend = async {
            let (target, mut session) = (self.resolve(table, true).await?, self.session().await?);
            let lock =
                format!("UPDATE tidemill.progress SET writer = writer WHERE table_id = {}", table.id.0.cast_signed());
            let lock = Progress::is_installed(&mut *session).await?.then_some(&*lock);
            session.run(&Script::of(["BEGIN"].into_iter().chain(lock))).await.map_err(|failure| failure.error)?;
            let (mut mends, mut script) = (confirm.await?, Script::default());
            // Rows that are in the way of others go first.
            mends.sort_by_key(|(mend, _)| *mend);
            for (mend, row) in &mends {
                let (row, mut statements) = (row.as_row(table), target.statements(&mut script));
                match mend {
                    Mend::Delete => statements.delete(&[row])?,
                    Mend::Update => statements.update(row, row)?,
                    Mend::Insert => statements.insert(row)?,
                }
            }
            session.run(&script).await.map_err(|failure| failure.error)?;
            self.commit(session).await
        };
        self.blame(mend.await)
    }
}
