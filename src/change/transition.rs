//! Works out what happened to a table from two of its editions, and says so only where nothing else can have.
//!
//! Rows do not carry their columns' numbers. `design/schemas.md` has the argument for each rule here.

use std::mem::discriminant;

use super::schema::{ColumnChange, Edition, Numbered, RowEffect, SchemaChange, SchemaChangeKind};
use super::table::{Column, Table, TableId, Type};

fn is_same_column(a: &Column, b: &Column) -> bool {
    a.name == b.name && a.declared.type_id == b.declared.type_id
}

/// Whether one can become the other without any value changing.
fn may_widen(old: &Column, new: &Column) -> bool {
    let has_limit = matches!(
        old.ty,
        Type::Text
            | Type::Decimal { .. }
            | Type::Bits { .. }
            | Type::Time { .. }
            | Type::Timestamp { .. }
            | Type::TimestampTz
    );
    old.declared.type_id == new.declared.type_id || has_limit && discriminant(&old.ty) == discriminant(&new.ty)
}

impl Table {
    /// Whether the two have the same name, keys and columns, leaving aside what else a source adds from today's catalog.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&Column, &Column)| is_same_column(a, b) && a.key == b.key;
        (&self.name, self.columns.len(), &self.uniqueness) == (&other.name, other.columns.len(), &other.uniqueness)
            && self.columns.iter().zip(&other.columns).all(is_same)
    }
}

impl Edition {
    pub(crate) fn layout(&self, id: TableId) -> Table {
        Table::new(id, self.name.clone(), self.columns.iter().map(|it| it.column.clone()))
    }

    fn numbered(&self, number: u16) -> Option<&Numbered> {
        self.columns.get(self.columns.binary_search_by_key(&number, |it| it.number).ok()?)
    }

    fn named(&self, name: &str) -> Option<&Numbered> {
        self.columns.iter().find(|it| it.column.name == name)
    }

    /// The numbers of the columns that rows with this layout have, between this edition and `now`.
    fn numbers(&self, now: &Self, layout: &Table) -> Option<Vec<u16>> {
        let (old, new) = (self.columns.iter().map(|it| it.number), now.columns.iter().map(|it| it.number));
        let added = || now.columns.iter().filter(|it| self.numbered(it.number).is_none());
        let from_first_dropped = self.columns.iter().skip_while(|it| now.numbered(it.number).is_some());
        let could_pass_for =
            |old: &Numbered| added().any(|new| discriminant(&new.column.ty) == discriminant(&old.column.ty));
        if now.highest_dropped > self.highest || added().any(|it| it.number <= self.highest) {
            return None;
        } else if !self.is_ordered {
            let is_reused = |old: &Numbered| now.named(&old.column.name).is_some_and(|new| new.number != old.number);
            let number = |column: &Column| Some(now.named(&column.name).or(self.named(&column.name))?.number);
            return layout
                .columns
                .iter()
                .map(number)
                .collect::<Option<_>>()
                .filter(|_| !self.columns.iter().any(is_reused));
        } else if from_first_dropped.clone().next().is_none() {
            return Some(new.take(layout.columns.len()).collect());
        } else if from_first_dropped.clone().any(could_pass_for) {
            return None;
        }
        let fits = |edition: &Self| {
            edition.columns.len() == layout.columns.len()
                && edition
                    .columns
                    .iter()
                    .zip(&layout.columns)
                    .all(|(a, b)| discriminant(&a.column.ty) == discriminant(&b.ty))
        };
        if fits(self) { Some(old.collect()) } else { fits(now).then(|| new.collect()) }
    }

    /// This edition with the layout's name and columns. None if there is any doubt which they are, or that the rows
    /// have kept their values.
    fn follow(&self, now: &Self, layout: &Table) -> Option<Self> {
        let key =
            |edition: &Self| Vec::from_iter(edition.columns.iter().filter(|it| it.column.key).map(|it| it.number));
        let is_rewritten =
            self.imprint.storage != now.imprint.storage && self.imprint.definition != now.imprint.definition;
        let is_relabelled = |old: &Numbered| {
            now.numbered(old.number).is_some_and(|new| !old.innards.iter().all(|part| new.innards.contains(part)))
        };
        if is_rewritten || key(self) != key(now) || self.columns.iter().any(is_relabelled) {
            return None;
        }
        let numbers = self.numbers(now, layout).filter(|numbers| numbers.len() == layout.columns.len())?;
        let next = |(&number, column): (&u16, &Column)| {
            let (old, new) = (self.numbered(number), now.numbered(number));
            let known = old.or(new).filter(|known| may_widen(&known.column, column))?;
            let (column, innards) =
                (Column { key: known.column.key, ..column.clone() }, new.unwrap_or(known).innards.clone());
            Some(Numbered { number, column, missing: known.missing.clone(), innards })
        };
        let mut columns = numbers.iter().zip(&layout.columns).map(next).collect::<Option<Vec<_>>>()?;
        columns.sort_by_key(|it| it.number);
        let highest = self.highest.max(columns.last().map_or(0, |it| it.number));
        // To lose one early does no harm.
        let unique = self.unique.iter().filter(|old| now.unique.iter().any(|new| new.1 == old.1)).cloned().collect();
        let next = Self { name: layout.name.clone(), columns, highest, unique, ..self.clone() };
        let stays = |old: &Numbered| now.numbered(old.number).is_none() || next.numbered(old.number).is_some();
        self.columns.iter().all(stays).then_some(next)
    }

    fn difference(&self, next: &Self) -> SchemaChange {
        let dropped = self.columns.iter().filter(|old| next.numbered(old.number).is_none());
        let mut columns = Vec::from_iter(dropped.map(|old| ColumnChange::Drop(old.column.name.clone())));
        for Numbered { number, column, missing, .. } in &next.columns {
            let Some(Numbered { column: old, .. }) = self.numbered(*number) else {
                columns.push(ColumnChange::Add(column.clone(), missing.clone()));
                continue;
            };
            if old.name != column.name {
                columns.push(ColumnChange::Rename(old.name.clone(), column.name.clone()));
            }
            if old.declared.type_id != column.declared.type_id {
                columns.push(ColumnChange::Retype(old.name.clone(), column.clone()));
            }
        }
        let renames = (self.name != next.name).then(|| (self.name.clone(), next.name.clone()));
        let is_gone = |old: &&(String, i64)| next.unique.iter().all(|new| new.1 != old.1);
        let dropped_indexes = Vec::from_iter(self.unique.iter().filter(is_gone).map(|(name, _)| name.clone()));
        let kind = if columns.is_empty() && dropped_indexes.is_empty() && renames.is_some() {
            SchemaChangeKind::Rename
        } else {
            SchemaChangeKind::Alter
        };
        SchemaChange { columns, dropped_indexes, renames: renames.into_iter().collect(), ..SchemaChange::new(kind) }
    }

    /// Whether rows with this layout have the table's name and columns.
    pub(crate) fn describes(&self, layout: &Table) -> bool {
        let is_known = |(index, column): (usize, &Column)| {
            let known = if self.is_ordered { self.columns.get(index) } else { self.named(&column.name) };
            known.is_some_and(|known| is_same_column(&known.column, column) && known.column.key == column.key)
        };
        (&self.name, self.columns.len()) == (&layout.name, layout.columns.len())
            && layout.columns.iter().enumerate().all(is_known)
            && layout.uniqueness.as_ref().is_none_or(|now| self.unique.iter().all(|(_, old)| now.contains(old)))
    }

    /// Whether the rows that look as they did under this edition may be otherwise, given how the table is `now`.
    pub(crate) fn is_in_doubt(&self, now: &Self) -> bool {
        self.follow(now, &self.layout(TableId(0))).is_none()
    }

    /// What lies between this edition and rows with `layout`, if anything, and the edition that they lead to. `now` is
    /// later than the rows.
    pub(crate) fn explain(&self, now: &Self, layout: &Table) -> (Option<SchemaChange>, Self) {
        let Some(next) = self.follow(now, layout) else {
            return (Some(SchemaChange { rows: RowEffect::Unknown, ..self.difference(now) }), now.clone());
        };
        let change = self.difference(&next);
        ((change != SchemaChange::default()).then_some(change), next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::{Imprint, TableName};

    /// Columns as `1a 2b!`, where `!` is text and the others are integers.
    fn edition(columns: &str, highest_dropped: u16, storage: u64) -> Edition {
        let column = |word: &str| {
            let mut column = Column::new(&word[1..2], if word.ends_with('!') { Type::Text } else { Type::Int32 });
            column.declared.type_id = word.len() as u64;
            Numbered { number: word[..1].parse().unwrap(), column, missing: Default::default(), innards: Vec::new() }
        };
        let columns = Vec::from_iter(columns.split(' ').map(column));
        let highest = highest_dropped.max(columns.last().unwrap().number);
        let imprint = Imprint { storage, definition: fastrand::u64(..) };
        Edition {
            name: TableName::new("s", "t"),
            columns,
            highest,
            highest_dropped,
            is_ordered: true,
            unique: Vec::new(),
            imprint,
        }
    }

    #[test]
    fn a_change_is_explained_only_beyond_doubt() {
        for (now, dropped, storage, rows, expected) in [
            ("1i 2w", 0, 0, "1i 2w", r#"RENAME COLUMN "v" TO "w""#),
            ("1i 3w", 2, 0, "1i 2w", "doubt"),
            ("1i 3v", 2, 0, "1i 2v", "doubt"),
            ("1i 3w!", 2, 0, "1i 2w!", r#"DROP COLUMN "v", ADD COLUMN "w""#),
            ("1i 2v 3a 4b", 0, 0, "1i 2v 3a", r#"ADD COLUMN "a""#),
            ("1i 2v 4b", 3, 0, "1i 2v 3b", "doubt"),
            ("1i 2v", 0, 1, "1i 2v", "doubt"),
            ("1i 2v", 0, 0, "1i 2v", "nothing"),
            ("1i 2v", 0, 0, "1i", "doubt"),
            ("1i", 2, 0, "1i", r#"DROP COLUMN "v""#),
            ("1v 2i", 0, 0, "1v 2i", r#"RENAME COLUMN "i" TO "v", RENAME COLUMN "v" TO "i""#),
        ] {
            let layout = edition(rows, 0, 0).layout(TableId(1));
            let said = match edition("1i 2v", 0, 0).explain(&edition(now, dropped, storage), &layout).0 {
                None => "nothing".to_owned(),
                Some(change) if change.rows == RowEffect::Unknown => "doubt".to_owned(),
                Some(change) => change.describe(&layout.name).replace(r#"ALTER TABLE "s"."t" "#, ""),
            };
            assert_eq!(said, expected, "{now} with rows of {rows}");
        }
    }

    /// Whatever the history, the numbers that it gives for rows from any moment of it are the true ones.
    #[test]
    fn an_explanation_is_never_wrong() {
        let (mut random, mut explained) = (fastrand::Rng::with_seed(7), 0);
        for _ in 0..20_000 {
            let (mut columns, mut highest, mut dropped) = (vec![(1, 'a', ""), (2, 'b', "!"), (3, 'c', "")], 3, 0);
            let mut history = Vec::new();
            for _ in 0..random.usize(2..6) {
                let words = Vec::from_iter(columns.iter().map(|(number, name, ty)| format!("{number}{name}{ty}")));
                history.push(edition(&words.join(" "), dropped, 0));
                let name =
                    random.choice(Vec::from_iter(('a'..='i').filter(|it| columns.iter().all(|c| c.1 != *it)))).unwrap();
                let index = random.usize(..columns.len());
                match random.u8(..3) {
                    0 if columns.len() > 1 => dropped = columns.remove(index).0.max(dropped),
                    1 => columns[index].1 = name,
                    _ => {
                        highest += 1;
                        columns.push((highest, name, if random.bool() { "!" } else { "" }));
                    }
                }
            }
            for moment in &history {
                let Some(next) = history[0].follow(&history[history.len() - 1], &moment.layout(TableId(1))) else {
                    continue;
                };
                assert_eq!(next.columns, moment.columns);
                explained += 1;
            }
        }
        assert!(explained > 30_000, "{explained}");
    }
}
