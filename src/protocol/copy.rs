//! A table's copy: what was ordered, how far it has come, and what its Dispatcher asks of the Coordinator.
//!
//! The order and the state are stored, so they are a released format. `design/copy.md` says why they are enough.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{RunId, ToDispatcher};
use crate::actor::Address;
use crate::change::{Epoch, Position, SchemaChange, Table, TableId, Version, View, Watermark};
use crate::error::Error;

/// A copy's versions share their position with the last transaction before it, and start above that one's changes.
pub(crate) const FIRST_ORDINAL: u32 = 1 << 28;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CopyOrder {
    /// Tables that were taken on together have the same, and no two copies of one table do.
    pub number: u64,
    /// Whatever was delivered of the table before lies at or below this, and the copy has all up to here.
    pub from: Watermark,
    pub first_ordinal: u32,
    /// The sink may have rows of the table from this changefeed.
    pub is_repeat: bool,
    pub estimate: u64,
    pub empty: Option<Emptiness>,
    /// The schema change that called for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Arc<SchemaChange>>,
}

/// A view under which a table had no rows, so that nothing needs to be read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Emptiness {
    pub view: View,
    pub layout: Arc<Table>,
    /// As in [`CopyState`].
    pub described_by: Position,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CopyStage {
    #[default]
    Due,
    Reading,
    /// The sink has every row, and has not been told so.
    Read,
    /// The stream cannot be joined to the rows, so a new copy must be ordered.
    Spoiled,
    Done,
}

/// It is stored before the sink gets anything that it speaks of.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CopyState {
    pub stage: CopyStage,
    /// No version has been given out at or above this.
    pub next_ordinal: u32,
    /// One for each time that reading began or was resumed.
    pub stretches: Vec<Stretch>,
    /// The ends of chunks, from the last that is known to be acknowledged.
    pub marks: Vec<Mark>,
    /// The last ordinal that is known to be acknowledged.
    pub acked: u32,
    pub rows: u64,
    /// The sink may have rows, also from before the last reset.
    pub has_sent: bool,
    /// The version with which the sink is told that the copy is done.
    pub closing: Option<Version>,
    /// That of its rows.
    pub layout: Option<Arc<Table>>,
    /// The layout may show any schema change up to here, though the view does not.
    pub described_by: Position,
}

/// The keys that were first read under one view: those up to a bookmark that no earlier stretch has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Stretch {
    pub view: View,
    /// None for the last.
    pub upto: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Mark {
    /// That of the last change up to here.
    pub ordinal: u32,
    pub bookmark: String,
    pub rows: u64,
}

impl CopyState {
    pub fn due(order: &CopyOrder) -> Self {
        Self { next_ordinal: order.first_ordinal, ..Self::default() }
    }

    /// With the changes up to here, the rows are the source's at that position.
    pub fn consistent_from(&self, order: &CopyOrder) -> Position {
        self.stretches.iter().map(|stretch| stretch.view.position).fold(order.from.position, Position::max)
    }

    /// Whether the rows and their layout are all from before `position`.
    pub fn precedes(&self, order: &CopyOrder, position: Position) -> bool {
        self.stage == CopyStage::Done && position > self.consistent_from(order).max(self.described_by)
    }

    /// Makes ready to go on after the last chunk that the sink is known to have, and gives its bookmark. `held` is the
    /// last ordinal that it has, if it can tell. None if the copy must start over.
    pub fn resume(&mut self, held: Option<u32>) -> Option<String> {
        let known = self.acked.max(held.unwrap_or(0));
        let sure = self.marks.iter().rfind(|mark| mark.ordinal <= known)?.clone();
        // Later rows may have got there too, and must still be given the changes that they lack.
        let doubtful = self.marks.last().filter(|_| held != Some(sure.ordinal)).unwrap_or(&sure).bookmark.clone();
        self.stretches.last_mut()?.upto.get_or_insert(doubtful);
        self.stretches.dedup_by(|later, earlier| later.upto == earlier.upto);
        (self.acked, self.rows, self.marks) = (sure.ordinal, sure.rows, vec![sure.clone()]);
        Some(sure.bookmark)
    }
}

/// A copy that a run must make, or still join its changes to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PlannedCopy {
    pub order: CopyOrder,
    /// Tables with the same are read under one view.
    pub group: TableId,
    /// As it was when the run began.
    pub state: CopyState,
}

/// It is repeated until it is answered. Of two about one table, that with the lower epoch and number is ignored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CopyCall {
    pub run: RunId,
    pub epoch: Epoch,
    pub number: u64,
    pub dispatcher: Address<ToDispatcher>,
    /// Each with the state to store. The answer has the stored state of those that come without one.
    pub tables: Vec<(TableId, Option<CopyState>)>,
    /// The bytes that are to be written next. The answer waits until the changefeed's rate allows them.
    pub bytes: usize,
    /// Why the source cannot be read just now.
    pub trouble: Option<Error>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_resumes_after_what_is_known_and_leaves_the_doubtful_rows_to_the_older_view() {
        let resume = |acked, held| {
            let marks = [(10, "a"), (20, "b"), (20, "c"), (30, "d")];
            let marks = marks.map(|(ordinal, it)| Mark { ordinal, bookmark: it.to_owned(), rows: 0 }).into();
            let stretches = vec![Stretch { view: View::default(), upto: None }];
            let mut state = CopyState { marks, stretches, acked, ..CopyState::default() };
            state.resume(held).zip(state.stretches.pop().unwrap().upto).map(|(after, upto)| after + &upto)
        };
        assert_eq!(resume(10, Some(20)).unwrap(), "cc");
        assert_eq!(resume(10, Some(25)).unwrap(), "cd");
        assert_eq!(resume(10, None).unwrap(), "ad");
        assert_eq!(resume(0, Some(9)), None);
    }
}
