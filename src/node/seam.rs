//! Joins the stream to a copy: of a table's changes it keeps exactly those that its copied rows do not show.
//!
//! A copy that was resumed has several views. Where they disagree about a change, the source says which of them has
//! the change's key.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::actor::within;
use crate::change::{Block, Change, Op, Position, TableId, Version, View};
use crate::error::{ErrorKind, Result};
use crate::protocol::{CALL_LIMIT, CopyOrder, CopyState, Stretch};
use crate::source::Source;

#[derive(Default)]
pub(super) struct Seam {
    tables: HashMap<TableId, (Position, Vec<Stretch>)>,
    /// No view shows anything above this.
    end: Position,
}

enum Verdict {
    Shown,
    New,
    /// It depends on the key.
    Disputed,
}

impl Seam {
    pub fn add(&mut self, table: TableId, order: &CopyOrder, state: &CopyState) {
        self.end = self.end.max(state.consistent_from(order));
        self.tables.insert(table, (order.from.position, state.stretches.clone()));
    }

    pub fn concerns(&self, block: &Block) -> bool {
        block.outline().range.is_some_and(|(first, _)| first.position <= self.end)
    }

    /// Whether all of the table's copied rows show the change.
    pub fn shows(&self, table: TableId, change: Change<'_>) -> bool {
        matches!(self.judge_for(table, change), Verdict::Shown)
    }

    fn judge(&self, change: Change<'_>) -> Verdict {
        self.judge_for(change.table().id, change)
    }

    /// Each view shows all that the one before it does.
    fn judge_for(&self, table: TableId, change: Change<'_>) -> Verdict {
        let Some((from, stretches)) = self.tables.get(&table) else { return Verdict::New };
        let shows = |stretch: Option<&Stretch>| stretch.is_some_and(|stretch| stretch.view.shows(change));
        match () {
            () if change.position() <= *from || shows(stretches.first()) => Verdict::Shown,
            // A schema change that any view shows leads to another copy by itself.
            () if shows(stretches.last()) && change.op() != Op::Ddl => Verdict::Disputed,
            () => Verdict::New,
        }
    }

    /// The blocks without what the copies show, or else a table that must be copied again.
    pub async fn join(&self, blocks: &[Block], source: &dyn Source) -> Result<Result<Vec<Block>, TableId>> {
        let mut disputed = BTreeMap::<TableId, Vec<Change<'_>>>::new();
        for change in blocks.iter().flat_map(Block::changes).filter(|it| matches!(self.judge(*it), Verdict::Disputed)) {
            // A truncation would have to spare some rows, and a row that moves may have left its values behind.
            if change.key().is_none_or(|key| key.iter().any(|(_, it)| !it.was_sent())) || change.moves_unsent_values() {
                return Ok(Err(change.table().id));
            }
            disputed.entry(change.table().id).or_default().extend(change.events());
        }
        let mut shown = HashSet::<Version>::new();
        for (table, events) in disputed {
            let Some((_, stretches)) = self.tables.get(&table) else { continue };
            let bookmarks = Vec::from_iter(stretches.iter().filter_map(|stretch| stretch.upto.as_deref()));
            let keys = Vec::from_iter(events.iter().filter_map(Change::key));
            let places = match within(CALL_LIMIT, "source", source.locate(&keys, &bookmarks)).await {
                Ok(places) if places.len() == keys.len() => places,
                Err(error) if error.kind() != ErrorKind::NeedsCopy => return Err(error),
                _ => return Ok(Err(table)),
            };
            let view = |place: usize| stretches.get(place).map(|stretch| &stretch.view);
            let is_shown =
                |(event, place): &(Change<'_>, usize)| view(*place).is_some_and(|it| View::shows(it, *event));
            shown.extend(events.into_iter().zip(places).filter(is_shown).map(|(event, _)| event.version()));
        }
        let rest = |block: &Block| {
            block.select(|change| match self.judge(change) {
                Verdict::Shown => None,
                Verdict::New => Some(change),
                Verdict::Disputed => change.select(|_, version| !shown.contains(&version)),
            })
        };
        Ok(Ok(blocks.iter().map(rest).collect()))
    }
}
