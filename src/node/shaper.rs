//! Applies a changefeed's event filters, column selectors, routing and skips to the blocks that its Dispatchers hand on.
//!
//! The store keeps changes as the source gave them, so changed rules apply to all that is not yet delivered.

use std::sync::Arc;

use crate::change::{Block, Packer};
use crate::codec::LayoutCache;
use crate::config::Shape;
use crate::error::Result;
use crate::protocol::Plan;

pub(super) struct Shaper {
    plan: Arc<Plan>,
    has_rules: bool,
    shapes: LayoutCache<Result<Shape>>,
}

impl Shaper {
    /// None if there are no such rules.
    pub fn new(plan: &Arc<Plan>) -> Option<Self> {
        let has_rules = plan.sink.options.shapes();
        (has_rules || !plan.skipped.is_empty()).then(|| Self {
            plan: plan.clone(),
            has_rules,
            shapes: LayoutCache::default(),
        })
    }

    pub fn apply(&mut self, block: &Block) -> Result<Block> {
        let first = block.changes().next().map(|change| change.position());
        let skipped = Vec::from_iter(self.plan.skipped.iter().filter(|name| Some(name.version.position) >= first));
        if !self.has_rules && skipped.is_empty() {
            return Ok(block.clone());
        }
        let mut packer = Packer::default();
        for change in
            block.changes().filter_map(|change| skipped.iter().try_fold(change, |rest, name| name.leaves(rest)))
        {
            let shape = self.shapes.get(change.layout(), |table| self.plan.sink.options.shape(table));
            let shape = shape.as_ref().map_err(Clone::clone)?;
            match &shape.table {
                _ if shape.ignores(change)? => {}
                Some(table) => packer.push_as(change, table, &shape.kept),
                None => packer.push(change),
            }
        }
        Ok(packer.seal(block.watermark().clone()))
    }
}
