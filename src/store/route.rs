//! Sorts a block's changes into the spans that one intake feeds.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::span::SpanState;
use crate::change::{Block, Packer, SpanId, TableId, Version, Watermark};
use crate::protocol::Plan;

#[derive(Default)]
pub(super) struct Routes(HashMap<TableId, Vec<SpanId>>);

impl Routes {
    pub fn add(&mut self, state: &SpanState) {
        let span = &state.duty.span;
        span.tables.iter().for_each(|(table, _)| self.0.entry(*table).or_default().push(span.id));
    }

    /// In order.
    pub fn tables(&self) -> Arc<[TableId]> {
        let mut tables: Vec<_> = self.0.keys().copied().collect();
        tables.sort_unstable();
        tables.into()
    }

    pub fn spans_of(&self, table: TableId) -> &[SpanId] {
        self.0.get(&table).map_or(&[], Vec::as_slice)
    }

    /// Each span's new changes up to the plan's target, from a block that follows the watermark `before`. A block that is all
    /// one span's is passed on as it is. A part of a split table that cannot take the block is marked as blocked.
    pub fn split(
        &self,
        block: Block,
        before: &Watermark,
        plan: &Plan,
        spans: &mut BTreeMap<SpanId, SpanState>,
    ) -> BTreeMap<SpanId, Block> {
        let Some((first, last)) = block.outline().range else { return BTreeMap::new() };
        let tables = &block.outline().tables;
        let in_target = |version: Version| plan.target.is_none_or(|target| version.position <= target);
        if let Some((table, _)) = block.altered().filter(|(_, change)| change.kind.is_of_schema() && in_target(first)) {
            let bearers = plan.roll.bearers(&table.name.schema);
            let takes =
                |span: &&SpanId| spans.get(span).is_some_and(|it| first > it.queue.cursor() && it.blocked.is_none());
            let spans = bearers.iter().flat_map(|(table, _)| self.spans_of(*table)).filter(takes);
            return spans.map(|span| (*span, block.clone())).collect();
        }
        for span in tables.iter().flat_map(|table| self.spans_of(table.id)) {
            spans.entry(*span).and_modify(|state| state.inspect(&block, before, in_target));
        }
        if let Some(&[span]) = tables.first().map(|table| self.spans_of(table.id))
            && tables.iter().all(|table| self.spans_of(table.id) == [span])
            && spans.get(&span).is_some_and(|state| state.duty.span.is_whole() && first > state.queue.cursor())
            && in_target(last)
        {
            return BTreeMap::from([(span, block)]);
        }
        let mut packers = BTreeMap::<SpanId, Packer>::new();
        for change in block.changes().take_while(|change| in_target(change.version())) {
            for span in self.spans_of(change.table().id) {
                if let Some(part) = spans.get(span).and_then(|state| state.part_of(change)) {
                    packers.entry(*span).or_default().push(part);
                }
            }
        }
        packers.into_iter().map(|(span, mut packer)| (span, packer.seal(block.watermark().clone()))).collect()
    }
}
