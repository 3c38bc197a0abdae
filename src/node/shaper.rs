//! Applies a changefeed's event filters, column selectors and routing to the blocks that its Dispatchers hand on.
//!
//! The store keeps changes as the source gave them, so changed rules apply to all that is not yet delivered.

use crate::change::{Block, Packer};
use crate::codec::LayoutCache;
use crate::config::{Shape, SinkOptions};
use crate::error::Result;

pub(super) struct Shaper {
    options: SinkOptions,
    shapes: LayoutCache<Result<Shape>>,
}

impl Shaper {
    /// None if there are no such rules.
    pub fn new(options: &SinkOptions) -> Option<Self> {
        options.shapes().then(|| Self { options: options.clone(), shapes: LayoutCache::default() })
    }

    pub fn apply(&mut self, block: &Block) -> Result<Block> {
        let mut packer = Packer::default();
        for change in block.changes() {
            let shape = self.shapes.get(change.layout(), |table| self.options.shape(table));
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
