//! The checks on what one changefeed's sink is given: no loss, one writer, order and content.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::journal::{Entry, Journal, Seen};
use super::violation::{Check, Violation};
use crate::change::{Epoch, Held, Op, Position, RowBuf, Span, SpanId, TableId, Value, Version};
use crate::sink::Lease;

type Verdict = Result<(), Violation>;

/// A table's rows, by key.
pub(super) type Rows = BTreeMap<Vec<u8>, RowBuf>;

/// What the checkers are told of a changefeed, in the order in which it happened. `sink` tells sink values apart.
pub(super) enum Fact {
    Opened {
        sink: u64,
        lease: Lease,
    },
    /// `open` said that the target holds this.
    Held(Held),
    Written {
        sink: u64,
        lease: Lease,
        changes: Vec<Seen>,
    },
    Acked(Vec<Version>),
    /// The sink dropped a batch, so the span may be replayed without being opened again.
    Dropped(SpanId),
    Passed {
        what: &'static str,
        position: Position,
    },
}

struct Writer {
    sink: u64,
    lease: Lease,
    /// Its last change since it was opened.
    last: Option<Version>,
}

#[derive(Clone, Copy, Default)]
struct Chain {
    /// How many of its changes a target would reflect that applies all it is given. A replay takes it back.
    applied: usize,
    /// How many have ever arrived.
    arrived: usize,
    writer: Option<(Epoch, SpanId)>,
}

#[derive(Default)]
pub(super) struct Delivery {
    /// What a target holds that skips the changes it has had before.
    pub tables: BTreeMap<TableId, Rows>,
    pub changes: usize,
    pub repeats: usize,
    pub exactly_once: bool,
    writers: Vec<Writer>,
    chains: Vec<Chain>,
    acked: Vec<bool>,
    /// No entry before this one is owed.
    settled: usize,
}

fn overlap(a: &Span, b: &Span) -> bool {
    a.hashes.start() <= b.hashes.end()
        && b.hashes.start() <= a.hashes.end()
        && a.tables.iter().any(|(table, _)| has(b, *table))
}

fn has(span: &Span, table: TableId) -> bool {
    span.tables.iter().any(|(id, _)| *id == table)
}

fn same(a: &Lease, b: &Lease) -> bool {
    (a.span.id, a.epoch) == (b.span.id, b.epoch)
}

fn name(lease: &Lease) -> String {
    format!("{} under epoch {}", lease.span.id, lease.epoch.0)
}

impl Delivery {
    pub fn new(tables: impl IntoIterator<Item = TableId>) -> Self {
        Self { tables: tables.into_iter().map(|table| (table, Rows::new())).collect(), ..Self::default() }
    }

    /// The oldest change that the sink has not acknowledged.
    pub fn owed<'a>(&mut self, journal: &'a Journal) -> Option<&'a Entry> {
        loop {
            let entry = journal.entries.get(self.settled)?;
            if self.acked.get(self.settled) != Some(&true) && self.tables.contains_key(&entry.change.table.id) {
                return Some(entry);
            }
            self.settled += 1;
        }
    }

    pub fn learn(&mut self, fact: Fact, journal: &Journal) -> Verdict {
        self.chains.resize(journal.chains.len(), Chain::default());
        self.acked.resize(journal.entries.len(), false);
        match fact {
            Fact::Opened { sink, lease } => {
                self.writers.retain(|writer| !same(&writer.lease, &lease));
                self.writers.push(Writer { sink, lease, last: None });
            }
            Fact::Held(Held { table, hashes, through }) => {
                for (entry, acked) in journal.entries.iter().zip(&mut self.acked).skip(self.settled) {
                    *acked |= entry.change.version <= through
                        && entry.change.table.id == table
                        && hashes.contains(&entry.change.hash)
                        && entry.nth < self.chains[entry.chain].arrived;
                }
            }
            Fact::Written { sink, lease, changes } => {
                self.admit(sink, &lease, &changes)?;
                let mut deleted = None;
                changes.into_iter().try_for_each(|change| self.write(&lease, change, &mut deleted, journal))?;
            }
            Fact::Acked(versions) => {
                versions.into_iter().filter_map(|version| journal.find(version)).for_each(|at| self.acked[at] = true);
            }
            Fact::Dropped(span) => {
                self.writers.iter_mut().filter(|writer| writer.lease.span.id == span).for_each(|w| w.last = None);
            }
            Fact::Passed { what, position } => {
                if let Some(owed) = self.owed(journal).filter(|owed| owed.change.version.position <= position) {
                    let detail = format!("{what} is at {position}, but {} is not acknowledged", owed.change);
                    return Err(Check::NoLoss.fails(detail));
                }
            }
        }
        Ok(())
    }

    fn admit(&mut self, sink: u64, lease: &Lease, changes: &[Seen]) -> Verdict {
        let rivals = |other: &&Writer| {
            other.lease.epoch >= lease.epoch && !same(&other.lease, lease) && overlap(&other.lease.span, &lease.span)
        };
        if let Some(rival) = self.writers.iter().find(rivals) {
            let detail = format!("{} was written after {} was opened", name(lease), name(&rival.lease));
            return Err(Check::OneWriter.fails(detail));
        }
        let Some(writer) = self.writers.iter_mut().find(|writer| same(&writer.lease, lease) && writer.sink == sink)
        else {
            return Err(
                Check::OneWriter.fails(format!("{} was written by a sink that did not open it last", name(lease)))
            );
        };
        changes.iter().try_for_each(|change| {
            Check::Order.demand(writer.last.replace(change.version) < Some(change.version), || {
                format!("{} went back to {change} without being opened again", name(lease))
            })
        })
    }

    /// `deleted` is the row that the change before this one removed: a key change takes its unchanged values from it.
    fn write(&mut self, lease: &Lease, change: Seen, deleted: &mut Option<RowBuf>, journal: &Journal) -> Verdict {
        let same = |known: &Seen| {
            (known.table.id, known.op, &known.key, &known.row) == (change.table.id, change.op, &change.key, &change.row)
        };
        let at = journal.find(change.version).filter(|at| same(&journal.entries[*at].change));
        let Some(at) = at.filter(|_| has(&lease.span, change.table.id)) else {
            return Err(Check::Content.fails(format!("{} got {change}, which its source does not have", name(lease))));
        };
        let entry = &journal.entries[at];
        for chain in journal.related(&change).into_iter().chain([entry.chain]) {
            let earlier = journal.chains[chain].partition_point(|other| *other < at);
            let applied = &mut self.chains[chain].applied;
            Check::Order.demand(*applied >= earlier, || {
                let skipped = &journal.entries[journal.chains[chain][*applied]].change;
                format!("{} got {change} while the target lacked {skipped}, or had gone back before it", name(lease))
            })?;
            *applied = earlier;
        }
        let (chain, writer) = (&mut self.chains[entry.chain], (lease.epoch, lease.span.id));
        let before = chain.writer.replace(writer);
        Check::OneWriter.demand(before.is_none_or(|before| before == writer || before.0 < writer.0), || {
            format!("{} got {change}, whose key had been written by {before:?}", name(lease))
        })?;
        chain.applied += 1;
        if entry.nth < chain.arrived {
            self.repeats += 1;
            return Check::ExactlyOnce.demand(!self.exactly_once, || format!("{} got {change} again", name(lease)));
        }
        chain.arrived += 1;
        self.changes += 1;
        self.fold(change, deleted)
    }

    fn fold(&mut self, mut change: Seen, deleted: &mut Option<RowBuf>) -> Verdict {
        let rows = self.tables.entry(change.table.id).or_default();
        let (old, moved, table) = (rows.remove(&change.key), deleted.take(), Arc::clone(&change.table));
        let Some(mut new) = change.row.take() else {
            match change.op {
                Op::Truncate => rows.clear(),
                _ => *deleted = old,
            }
            return Ok(());
        };
        if new.as_row(&table).iter().any(|(_, value)| value == Value::Unchanged) {
            let Some(old) = old.or(moved) else {
                return Err(Check::Content.fails(format!("{change} leaves values unchanged that its writer never had")));
            };
            let values = new.as_row(&table).iter().zip(old.as_row(&table).iter());
            new = values.map(|((_, new), (_, old))| if new == Value::Unchanged { old } else { new }).collect();
        }
        rows.insert(change.key, new);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::{BlockBuilder, Column, Table, TableName, Transaction, Type, Watermark};

    /// Three updates of one key, at positions 1 to 3.
    fn journal() -> Journal {
        let columns = [Column::key("id", Type::Int64), Column::new("value", Type::Int64)];
        let table = Arc::new(Table::new(TableId(1), TableName::new("app", "t"), columns));
        let (mut builder, mut journal) = (BlockBuilder::new(Watermark::default()), Journal::default());
        for id in 1..=3 {
            builder.begin(Transaction { position: Position::at(id), commit_micros: 0, id }).unwrap();
            let row = [Value::Int(0), Value::Int(id.cast_signed())].into_iter().collect();
            builder.push(Op::Update, &table, None, Some(&row)).unwrap();
            builder.commit(Watermark::at(Position::at(id))).unwrap();
        }
        journal.append(&builder.flush().unwrap());
        journal
    }

    #[test]
    fn each_check_catches_its_fault() {
        let journal = journal();
        let span = Arc::new(Span::whole(SpanId(1), vec![(TableId(1), TableName::new("app", "t"))]));
        let lease = |epoch| Lease::new(span.clone(), Epoch(epoch));
        let change = |at: usize| journal.entries[at - 1].change.clone();
        let open = |epoch| Fact::Opened { sink: epoch, lease: lease(epoch) };
        let give = |epoch, changes| Fact::Written { sink: epoch, lease: lease(epoch), changes };
        let write = |epoch, all: &[usize]| give(epoch, all.iter().map(|at| change(*at)).collect());
        let ack = |at| Fact::Acked(vec![change(at).version]);
        let pass = |offset| Fact::Passed { what: "the checkpoint", position: Position::at(offset) };
        let cases = [
            (vec![open(1), write(1, &[1, 2]), ack(1), pass(1), open(2), write(2, &[2, 3])], None),
            (vec![open(1), write(1, &[1, 2]), ack(2), pass(2)], Some(Check::NoLoss)),
            (vec![open(1), open(2), write(1, &[1])], Some(Check::OneWriter)),
            (vec![write(1, &[1])], Some(Check::OneWriter)),
            (vec![open(1), write(1, &[1, 3])], Some(Check::Order)),
            (vec![open(1), write(1, &[1, 2]), write(1, &[2])], Some(Check::Order)),
            (vec![open(1), write(1, &[1, 2]), open(2), write(2, &[1]), open(3), write(3, &[3])], Some(Check::Order)),
            (vec![open(1), give(1, vec![Seen { row: change(2).row, ..change(1) }])], Some(Check::Content)),
        ];
        for (number, (facts, expected)) in cases.into_iter().enumerate() {
            let mut delivery = Delivery::new([TableId(1)]);
            let verdict = facts.into_iter().try_for_each(|fact| delivery.learn(fact, &journal));
            assert_eq!(verdict.err().map(|violation| violation.check), expected, "case {number}");
        }
    }
}
