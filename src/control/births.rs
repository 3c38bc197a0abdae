//! New tables of a source whose log has them from their creation on.
//!
//! The Reader stops a run just before such a table is made, at its *horizon*, and the next run has the table. A table
//! that is only listed, as one that the user has just been allowed to see, is copied instead.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::catalog::ChangefeedRecord;
use super::checkpoints::AUDIT_LIMIT;
use super::coordinator::Hub;
use super::sources::SourceState;
use crate::actor::within;
use crate::change::{Position, TableId, TableName, Watermark};
use crate::error::Result;
use crate::protocol::{CALL_LIMIT, Roll};
use crate::source::{Event, ReadRequest, SchemaChanges, TableInfo};

/// How long it reads ahead for further new tables: this, and a millisecond for each table that a new run must open.
const LOOKAHEAD: Duration = Duration::from_secs(1);

impl Hub {
    /// The table that is made at the horizon, and as many later ones as are worth looking for.
    pub(super) async fn births(
        &self,
        state: &SourceState,
        roll: &Roll,
        horizon: Watermark,
    ) -> Result<Vec<(TableId, TableName)>> {
        let (source, mut born) = (self.source(state)?, BTreeMap::new());
        let deadline = self.env.clock().now() + LOOKAHEAD + Duration::from_millis(roll.tables.len() as u64);
        let scan = async {
            let (head, mut reached) = (source.head().await?.position, horizon.position);
            let mut stream = source.read(ReadRequest { after: horizon, catch_up: true }).await?;
            while reached < head && (born.is_empty() || self.env.clock().now() < deadline) {
                // The Coordinator has other work.
                tokio::task::yield_now().await;
                let Event::Block(block) = stream.next().await? else { continue };
                let found = block.altered().into_iter().flat_map(|(table, change)| roll.births(table, change));
                born.extend(found.map(|(id, name)| (id, name.clone())));
                reached = block.watermark().position;
            }
            Ok(())
        };
        let scanned = within(CALL_LIMIT, "source", scan).await;
        if born.is_empty() { scanned.map(|()| Vec::new()) } else { Ok(born.into_iter().collect()) }
    }

    /// Has the next runs pass by the creation of those tables that may be why they could not all be taken on.
    pub(super) async fn refuse_births(
        &self,
        state: &SourceState,
        record: &ChangefeedRecord,
        born: &mut Vec<(TableId, TableName)>,
    ) -> Result<()> {
        let tables = within(AUDIT_LIMIT, "source", self.source(state)?.tables()).await?;
        let awkward = BTreeSet::from_iter(
            tables.iter().filter(|it| it.obstacle.is_some() || !it.follows.is_empty()).map(|it| it.id),
        );
        let is_any_awkward = born.iter().any(|(id, _)| awkward.contains(id));
        let refused = born.extract_if(.., |(id, _)| !is_any_awkward || awkward.contains(id));
        state.refused.borrow_mut().entry(record.incarnation).or_default().extend(refused.map(|(id, _)| id));
        Ok(())
    }

    /// Notes the listed tables that match the filter and that the changefeed does not have, once its run is too far to
    /// meet their creation.
    pub(super) async fn note_newcomers(
        &self,
        state: &SourceState,
        record: &ChangefeedRecord,
        tables: &[TableInfo],
        checkpoint: Position,
    ) -> Result<()> {
        let (source, known) = (self.source(state)?, BTreeSet::from_iter(record.tables.iter().map(|table| table.id)));
        let is_new = |table: &&TableInfo| !known.contains(&table.id) && record.definition.filter.matches(&table.name);
        let new = Vec::from_iter(
            tables.iter().filter(is_new).filter(|_| !record.definition.is_copy_only).map(|table| table.id),
        );
        let listed_by = match source.schema_changes() == SchemaChanges::Logged && !new.is_empty() {
            true => within(AUDIT_LIMIT, "source", source.head()).await?.position,
            false => Position::ZERO,
        };
        let mut all = state.newcomers.borrow_mut();
        let before = all.remove(&record.incarnation).unwrap_or_default();
        let note = |table| {
            let (listed_by, round) =
                before.get(&table).map_or((listed_by, state.rounds.get()), |it| (it.listed_by, it.round));
            (table, Newcomer { listed_by, round, is_ripe: checkpoint >= listed_by })
        };
        all.insert(record.incarnation, new.into_iter().map(note).collect());
        Ok(())
    }
}

pub(super) struct Newcomer {
    listed_by: Position,
    /// The round that first found it.
    pub round: u64,
    /// It can come only by a copy.
    pub is_ripe: bool,
}
