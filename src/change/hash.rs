//! The key hash, which decides the part of a split table that a row belongs to.
//!
//! Targets keep progress by ranges of it, so it must never change: it is the CRC-32 of the key's cells, mixed with
//! MurmurHash3's finalizer. A test pins its values.

use super::position::Version;
use super::record::Change;
use super::value::Cell;

impl Change<'_> {
    /// The hash of the row's key; 0 if it has none.
    pub fn key_hash(&self) -> u32 {
        let mut crc = crc32fast::Hasher::new();
        self.key().iter().flat_map(|key| key.cells()).for_each(|(_, _, cell)| crc.update(cell.0));
        // A CRC is linear, so without this, keys with a regular stride would crowd into one range.
        let mut hash = crc.finalize();
        hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
        hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
        hash ^ hash >> 16
    }

    /// As much of the change as `wanted` wants, by key hash and version. Of a key change that may be only the delete
    /// of the old key, or only the insert of the new one.
    pub(crate) fn select(self, wanted: impl Fn(u32, Version) -> bool) -> Option<Self> {
        let mut events = self.events().filter(|event| wanted(event.key_hash(), event.version()));
        let first = events.next()?;
        Some(if events.next().is_some() { self } else { first })
    }

    /// Whether it gives a row another key, under which only its old row can complete it.
    pub(crate) fn moves_unsent_values(&self) -> bool {
        self.entry.key_changed && self.after().is_some_and(|row| row.cells().any(|(.., cell)| cell == Cell::UNCHANGED))
    }

    /// Why the parts of a split table could not deliver this change independently of one another.
    pub(crate) fn needs_whole_table(&self) -> Option<&'static str> {
        let Some(key) = self.key() else {
            return Some(if self.table().has_key() { "a change to the whole table" } else { "a row without a key" });
        };
        if !key.cells().all(|(_, _, cell)| cell.was_sent()) {
            Some("a row whose key the source did not send")
        } else if self.moves_unsent_values() {
            Some("a key change that takes over values which the source did not send")
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use crate::change::*;

    fn hashes(keys: impl Iterator<Item = Value<'static>>) -> Vec<u32> {
        let table = Arc::new(Table::new(TableId(1), TableName::new("a", "t"), [Column::key("id", Type::Other)]));
        let (mut builder, position) = (BlockBuilder::new(Watermark::default()), Position::at(1));
        builder.begin(Transaction { position, commit_micros: 0, id: 0 }).unwrap();
        keys.for_each(|key| builder.push(Op::Insert, &table, None, Some(&RowBuf::from_iter([key]))).unwrap());
        builder.commit(Watermark::at(position)).unwrap();
        builder.flush().unwrap().changes().map(|change| change.key_hash()).collect()
    }

    #[test]
    fn the_hash_never_changes() {
        assert_eq!(
            hashes([Value::Int(7), Value::Text("seven"), Value::Decimal("7.0")].into_iter()),
            [0x3b9398b9, 0x73c0e1b3, 0x2c606ce6]
        );
    }

    #[test]
    fn keys_with_a_stride_spread_evenly() {
        for stride in [1, 256, 1 << 32] {
            let mut quarters = [0; 4];
            hashes((0..4_000).map(|n| Value::Int(n * stride)))
                .iter()
                .for_each(|hash| quarters[*hash as usize >> 30] += 1);
            assert!(quarters.iter().all(|count| (900..1_100).contains(count)), "{stride}: {quarters:?}");
        }
    }
}
