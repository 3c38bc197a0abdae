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
        // By position, since a key change begins with a delete that lies below its own version.
        if block.outline().range.is_none_or(|(first, _)| first.position > self.furthest.position) {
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::change::*;

    #[test]
    fn a_key_change_whose_delete_is_held_comes_as_its_insert_alone() {
        let table = Arc::new(Table::new(TableId(1), TableName::new("s", "t"), [Column::key("id", Type::Int64)]));
        let (mut builder, position) = (BlockBuilder::new(Watermark::default()), Position::at(1));
        let [old, new] = [1, 2].map(|id| RowBuf::from_iter([Value::Int(id)]));
        builder.begin(Transaction { position, commit_micros: 0, id: 0 }).unwrap();
        builder.push(Op::Update, &table, Some(&old), Some(&new)).unwrap();
        builder.commit(Watermark::at(position)).unwrap();

        let (span, mut holdings) = (Span::whole(SpanId(1), vec![(table.id, table.name.clone())]), Holdings::default());
        holdings.learn(&span, span.held(Version { position, ordinal: 0 }));
        let rest = holdings.rest_of(builder.flush().unwrap());
        assert_eq!(Vec::from_iter(rest.changes().map(|change| change.op())), [Op::Insert]);
    }
}
