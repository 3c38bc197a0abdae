//! The write fences of one changefeed, by table and range of key hashes.
//!
//! They stop an old writer in this process from starting a write once its successor has opened the span. Only the
//! target itself can stop a write that is already on its way.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::actor::{Fence, Tenure};
use crate::change::{Epoch, Span, TableId, covers, overlaps};

struct Post {
    hashes: RangeInclusive<u32>,
    epoch: Epoch,
    fence: Arc<Fence>,
}

pub(crate) struct Fences(Mutex<HashMap<TableId, Vec<Post>>>, Tenure);

impl Fences {
    pub fn new(tenure: Tenure) -> Self {
        Self(Mutex::default(), tenure)
    }

    /// Fences all earlier writers of any of the span's rows, and gives the new writer its own fence.
    /// Gives none if a later writer has opened some of them.
    pub fn raise(&self, span: &Span, epoch: Epoch) -> Option<Arc<Fence>> {
        let mut tables = self.0.lock();
        if is_passed(&tables, span, epoch) {
            return None;
        }
        let fence = Arc::new(Fence::new(self.1.clone()));
        for (table, _) in &span.tables {
            let posts = tables.entry(*table).or_default();
            posts.iter().filter(|post| overlaps(&post.hashes, &span.hashes)).for_each(|post| post.fence.raise(epoch));
            posts.retain(|post| !covers(&span.hashes, &post.hashes));
            posts.push(Post { hashes: span.hashes.clone(), epoch, fence: fence.clone() });
        }
        Some(fence)
    }

    /// Whether the span has been opened under this epoch before, or under a later one.
    pub fn has_seen(&self, span: &Span, epoch: Epoch) -> bool {
        self.is_passed(span, Epoch(epoch.0.saturating_sub(1)))
    }

    pub fn is_passed(&self, span: &Span, epoch: Epoch) -> bool {
        is_passed(&self.0.lock(), span, epoch)
    }
}

fn is_passed(tables: &HashMap<TableId, Vec<Post>>, span: &Span, epoch: Epoch) -> bool {
    let mut posts = span.tables.iter().filter_map(|(table, _)| tables.get(table)).flatten();
    posts.any(|post| post.epoch > epoch && overlaps(&post.hashes, &span.hashes))
}
