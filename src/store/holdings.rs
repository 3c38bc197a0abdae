//! What a span's target holds beyond the span's checkpoint, and so must not be given again.

use std::collections::BTreeMap;

use crate::change::{Block, Held, Span, TableId, Version, covers, overlaps};

#[derive(Default)]
pub(super) struct Holdings {
    tables: BTreeMap<TableId, Vec<Held>>,
    /// None reaches beyond this.
    furthest: Version,
}

impl Holdings {
    pub fn learn(&mut self, span: &Span, facts: impl IntoIterator<Item = Held>) {
        let implies = |a: &Held, b: &Held| a.through >= b.through && covers(&a.hashes, &b.hashes);
        for held in facts.into_iter().filter(|held| overlaps(&held.hashes, &span.hashes)) {
            self.furthest = self.furthest.max(held.through);
            let known = self.tables.entry(held.table).or_default();
            if !known.iter().any(|known| implies(known, &held)) {
                known.retain(|known| !implies(&held, known));
                known.push(held);
            }
        }
    }

    pub fn beyond(&self, version: Version) -> Vec<Held> {
        self.tables.values().flatten().filter(|held| held.through > version).cloned().collect()
    }

    /// The block without what is held.
    pub fn rest_of(&self, block: Block) -> Block {
        if block.outline().range.is_none_or(|(first, _)| first > self.furthest) {
            return block;
        }
        block.select(|change| {
            let known = self.tables.get(&change.table().id).map_or(&[][..], Vec::as_slice);
            change.select(|hash, version| {
                !known.iter().any(|held| version <= held.through && held.hashes.contains(&hash))
            })
        })
    }
}
