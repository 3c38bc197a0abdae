//! What a verification needs of a target: how far it has been written, and mending its rows beside a running writer.

use super::Sql;
use super::progress::{Progress, decode_version};
use super::session::{Failure, Script};
use super::target::{Described, Folding, Target};
use crate::change::{Position, RowBuf, Table};
use crate::error::{Error, ErrorKind, Result};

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

    /// How far each part of the table has been written, and the furthest of any table for each changefeed that has it.
    pub(crate) async fn written(&self, table: &Table) -> Result<[Vec<Position>; 2]> {
        let (mut session, id) = (self.blame(self.session().await)?, table.id.0.cast_signed());
        let own = format!("FROM tidemill.progress WHERE table_id = {id}");
        let queries = [
            format!("SELECT version {own} ORDER BY incarnation, hash_start"),
            format!(
                "SELECT max(version) FROM tidemill.progress WHERE incarnation IN (SELECT incarnation {own}) GROUP BY incarnation ORDER BY incarnation"
            ),
        ];
        let read = async {
            let mut written = [Vec::new(), Vec::new()];
            if Progress::is_installed(&mut *session).await? {
                for (positions, query) in written.iter_mut().zip(queries) {
                    positions.extend(
                        session
                            .query(&query)
                            .await?
                            .concat()
                            .iter()
                            .filter_map(|it| Some(decode_version(it)?.position)),
                    );
                }
            }
            Ok(written)
        };
        let written = read.await;
        self.finish(session, written)
    }

    /// Keeps every changefeed from writing the table, asks `confirm` what is still to be done, and does that. It also
    /// gives a position that no change in those rows lies beyond.
    pub(crate) async fn mend(
        &self,
        table: &Table,
        confirm: impl Future<Output = Result<(Vec<(Mend, RowBuf)>, Position)>>,
    ) -> Result<()> {
        let mend = async {
            let (target, mut session) = (self.resolve(table, true).await?, self.session().await?);
            let (its, is_installed) =
                (format!("table_id = {}", table.id.0.cast_signed()), Progress::is_installed(&mut *session).await?);
            let lock = format!("UPDATE tidemill.progress SET writer = writer WHERE {its}");
            session
                .run(&Script::of(["BEGIN"].into_iter().chain(is_installed.then_some(&*lock))))
                .await
                .map_err(|failure| failure.error)?;
            if is_installed && !session.query(&format!("SELECT 1 FROM tidemill.copies WHERE {its}")).await?.is_empty() {
                return Err(Error::config("a copy to the table is unfinished", "finish it, or remove its changefeed"));
            }
            let ((mut mends, position), mut script) = (confirm.await?, Script::default());
            if is_installed {
                Progress::note_repair(&mut script, table.id, position);
            }
            if target.folding == Folding::Replace {
                // Rows may have each other's unique values.
                let updates = Vec::from_iter(mends.extract_if(.., |(mend, _)| *mend == Mend::Update));
                mends.extend(
                    updates.into_iter().flat_map(|(_, row)| [(Mend::Delete, row.clone()), (Mend::Insert, row)]),
                );
            }
            // Rows that are in the way of others go first.
            mends.sort_by_key(|(mend, _)| *mend);
            for (mend, row) in &mends {
                let (row, mut statements) = (row.as_row(table), target.statements(&mut script));
                match mend {
                    Mend::Delete => statements.delete(&[if target.has_key { row.key_columns() } else { row }])?,
                    Mend::Update => statements.update(row, row)?,
                    Mend::Insert => statements.insert(row)?,
                }
            }
            session.run(&script).await.map_err(|Failure { error, .. }| match error.kind() {
                ErrorKind::Data => Error::data(format!("the repair is refused: {}", error.cause()), "resync the table"),
                _ => error,
            })?;
            self.commit(session).await
        };
        self.blame(mend.await)
    }
}
