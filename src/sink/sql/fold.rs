//! Joins a table's changes into their net effect, which takes three statements however many they are.
//!
//! Keys are told apart by their bytes. A collation may count two of them as one, but never while both rows exist, and
//! every delete goes before every write.

use std::collections::HashMap;
use std::sync::Arc;

use super::session::Script;
use super::target::{Folding, Target};
use crate::change::{Change, Op, Row, Value};
use crate::error::Result;

pub(super) struct Fold<'a> {
    pub target: Arc<Target>,
    effects: Vec<Effect<'a>>,
    /// The place of each key among the first `indexed` effects. A run of inserts needs none.
    places: HashMap<Vec<u8>, usize>,
    indexed: usize,
}

/// What becomes of one key.
#[derive(Default)]
struct Effect<'a> {
    /// A row with this key goes first.
    gone: Option<Row<'a>>,
    row: Option<Row<'a>>,
    /// The row is written over one that is there.
    in_place: bool,
}

pub(super) fn is_complete(row: Row<'_>) -> bool {
    row.iter().all(|(_, value)| value.was_sent())
}

impl<'a> Fold<'a> {
    pub fn new(target: Arc<Target>) -> Self {
        Self { target, effects: Vec::new(), places: HashMap::new(), indexed: 0 }
    }

    /// Adds a change. What cannot wait goes into the script, after all that it depends on.
    pub fn add(&mut self, change: Change<'a>, script: &mut Script) -> Result<()> {
        let folding = self.target.folding;
        match (change.op(), change.before(), change.after()) {
            (Op::Insert, _, Some(row)) => self.insert(row),
            (Op::Delete, Some(old), _) if folding != Folding::None => self.delete(old),
            (Op::Update, old, Some(row)) if folding != Folding::None && is_complete(row) => {
                match old.filter(|_| change.changes_key()) {
                    None => self.update(row),
                    Some(old) if self.target.extras.is_empty() => {
                        self.delete(old);
                        self.insert(row);
                    }
                    Some(_) => return self.in_order(change, script),
                }
            }
            // No row that waits here has to do with it.
            (Op::Update, old, Some(row))
                if folding == Folding::InPlace && !change.changes_key() && self.find(row).is_err() =>
            {
                return self.target.statements(script).update(old.unwrap_or(row), row);
            }
            _ => return self.in_order(change, script),
        }
        Ok(())
    }

    fn in_order(&mut self, change: Change<'a>, script: &mut Script) -> Result<()> {
        self.flush(script)?;
        single(&self.target, change, script)
    }

    /// The place of the row's key, or else the key's bytes.
    fn find(&mut self, row: Row<'a>) -> Result<usize, Vec<u8>> {
        for (place, effect) in self.effects.iter().enumerate().skip(self.indexed) {
            self.places.extend(effect.row.map(|row| (row.key_columns().fingerprint(), place)));
        }
        self.indexed = self.effects.len();
        let key = row.key_columns().fingerprint();
        self.places.get(&key).copied().ok_or(key)
    }

    /// The newest effect on the row's key.
    fn effect(&mut self, row: Row<'a>) -> &mut Effect<'a> {
        let place = self.find(row).unwrap_or_else(|key| {
            self.places.insert(key, self.effects.len());
            self.effects.push(Effect::default());
            self.indexed += 1;
            self.effects.len() - 1
        });
        &mut self.effects[place]
    }

    /// The key is free, so an earlier effect on it can only be a delete, which may stand by itself.
    fn insert(&mut self, row: Row<'a>) {
        // Right after its delete, writing over the row comes to the same and costs less.
        if let Some(Effect { gone: Some(old), row: None, .. }) = self.effects.last()
            && self.target.folding == Folding::InPlace
            && self.target.extras.is_empty()
            && old.key_columns().fingerprint() == row.key_columns().fingerprint()
        {
            self.effects.pop();
            return self.effects.push(Effect { gone: None, row: Some(row), in_place: true });
        }
        self.effects.push(Effect { row: Some(row), ..Effect::default() });
    }

    fn update(&mut self, row: Row<'a>) {
        let folding = self.target.folding;
        let effect = self.effect(row);
        if effect.row.replace(row).is_none() && effect.gone.is_none() {
            effect.in_place = folding == Folding::InPlace;
            effect.gone = (!effect.in_place).then_some(row);
        }
    }

    fn delete(&mut self, old: Row<'a>) {
        let effect = self.effect(old);
        // A row that was inserted here has never been in the target.
        if effect.row.take().is_none() || std::mem::take(&mut effect.in_place) {
            effect.gone = Some(old);
        }
    }

    pub fn flush(&mut self, script: &mut Script) -> Result<()> {
        if self.effects.is_empty() {
            return Ok(());
        }
        let (effects, mut statements) = (std::mem::take(&mut self.effects), self.target.statements(script));
        (self.places, self.indexed) = Default::default();
        let rows =
            |in_place| effects.iter().filter(move |effect| effect.in_place == in_place).filter_map(|effect| effect.row);
        statements.delete(&Vec::from_iter(effects.iter().filter_map(|effect| effect.gone)))?;
        // Rows with neighbouring numbers tend to share their pages.
        let mut overwritten = Vec::from_iter(rows(true));
        overwritten.sort_by_cached_key(|row| match row.key_columns().iter().next() {
            Some((_, Value::Int(number))) => number,
            _ => 0,
        });
        statements.upsert_all(&overwritten)?;
        statements.insert_all(&Vec::from_iter(rows(false)))
    }
}

/// The one statement for a change.
pub(super) fn single(target: &Target, change: Change<'_>, script: &mut Script) -> Result<()> {
    let mut statements = target.statements(script);
    match (change.op(), change.before(), change.after()) {
        (Op::Insert | Op::Read, _, Some(row)) => statements.insert(row),
        (Op::Update, old, Some(row)) => statements.update(old.unwrap_or(row.key_columns()), row),
        (Op::Delete, Some(old), _) => statements.delete(&[old]),
        (Op::Truncate, ..) => {
            statements.clear();
            Ok(())
        }
        _ => Ok(()),
    }
}
