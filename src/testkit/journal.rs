//! The truth that the checkers compare with: the source's log, read on a stream that the runtime never sees.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::change::{Block, Change, Op, Position, RowBuf, Table, TableId, Version};

/// A change, copied out of its block.
#[derive(Clone, Debug)]
pub(super) struct Seen {
    pub version: Version,
    pub table: Arc<Table>,
    pub op: Op,
    /// Empty for a change to the whole table.
    pub key: Vec<u8>,
    pub hash: u32,
    pub row: Option<RowBuf>,
}

impl From<Change<'_>> for Seen {
    fn from(change: Change<'_>) -> Self {
        Self {
            version: change.version(),
            table: change.layout().clone(),
            op: change.op(),
            key: change.key().map(|key| key.fingerprint()).unwrap_or_default(),
            hash: change.key_hash(),
            row: change.after().map(|row| row.iter().map(|(_, value)| value).collect()),
        }
    }
}

impl std::fmt::Display for Seen {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Version { position, ordinal } = self.version;
        write!(f, "the {} in {} at {position}#{ordinal}", self.op.as_str(), self.table.name)
    }
}

pub(super) struct Entry {
    pub change: Seen,
    /// The changes to its key, or to its whole table, and how many of them come before it.
    pub chain: usize,
    pub nth: usize,
    pub commit_micros: i64,
}

#[derive(Default)]
pub(super) struct Journal {
    pub entries: Vec<Entry>,
    /// Indexes into `entries`.
    pub chains: Vec<Vec<usize>>,
    /// Each table's chains, by key.
    pub keys: BTreeMap<TableId, BTreeMap<Vec<u8>, usize>>,
    pub head: Position,
}

impl Journal {
    pub fn append(&mut self, block: &Block) {
        for event in block.changes().flat_map(Change::events) {
            let (change, commit_micros) = (Seen::from(event), event.commit_micros());
            let chain = *self.keys.entry(change.table.id).or_default().entry(change.key.clone()).or_insert_with(|| {
                self.chains.push(Vec::new());
                self.chains.len() - 1
            });
            let nth = self.chains[chain].len();
            self.chains[chain].push(self.entries.len());
            self.entries.push(Entry { change, chain, nth, commit_micros });
        }
        self.head = self.head.max(block.watermark().position);
    }

    pub fn find(&self, version: Version) -> Option<usize> {
        self.entries.binary_search_by_key(&version, |entry| entry.change.version).ok()
    }

    /// The chains that an entry is ordered with, besides its own: a row's change with the changes to its whole table,
    /// and those with every row's.
    pub fn related(&self, change: &Seen) -> Vec<usize> {
        let Some(keys) = self.keys.get(&change.table.id) else { return Vec::new() };
        match change.key.is_empty() {
            true => keys.iter().filter(|(key, _)| !key.is_empty()).map(|(_, chain)| *chain).collect(),
            false => keys.get(&[][..]).copied().into_iter().collect(),
        }
    }
}
