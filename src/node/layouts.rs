//! Finds where a span's changes turn to another layout, for a source whose log does not say so.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use super::courier::Courier;
use crate::change::{Block, Change, Table, TableId, Version};
use crate::protocol::{Question, Ruling, Step};

/// The layouts that the Coordinator has let pass in this round, each below a version.
#[derive(Default)]
pub(super) struct Layouts(RefCell<HashMap<TableId, (Arc<Table>, Version)>>);

/// A schema change, and the change that it comes before.
pub(super) struct Found {
    pub step: Step,
    pub before: Version,
    pub commit_micros: i64,
}

impl Layouts {
    fn lets_pass(&self, layout: &Arc<Table>, version: Version) -> bool {
        let mut known = self.0.borrow_mut();
        let Some((known, _)) = known.get_mut(&layout.id).filter(|(_, until)| version < *until) else { return false };
        if !Arc::ptr_eq(known, layout) && known.is_like(layout) {
            *known = layout.clone();
        }
        Arc::ptr_eq(known, layout)
    }

    pub fn concerns(&self, block: &Block) -> bool {
        let outline = block.outline();
        outline.range.is_some_and(|(_, last)| !outline.tables.iter().all(|layout| self.lets_pass(layout, last)))
    }

    pub fn forget(&self, table: TableId) {
        self.0.borrow_mut().remove(&table);
    }

    /// The first schema change that must come within the block.
    pub async fn examine(&self, courier: &Courier, block: &Block) -> Option<Found> {
        for change in block.changes().filter(|change| !self.lets_pass(change.layout(), change.version())) {
            let (layout, before) = (change.layout().clone(), change.events().next().as_ref().map(Change::version)?);
            // The source has left this version free.
            let version = Version { ordinal: before.ordinal.saturating_sub(1), ..before };
            let question =
                Question::Before { layout: Some(layout.clone()), version, is_whole: courier.lease().span.is_whole() };
            let until = match courier.ask(layout.id, question).await {
                Ruling::Deliver(step) => return Some(Found { step, before, commit_micros: change.commit_micros() }),
                Ruling::Until(version) => version,
                _ => Version::end_of(crate::Position::new(u64::MAX, u64::MAX)),
            };
            self.0.borrow_mut().insert(layout.id, (layout, until));
        }
        None
    }
}
