//! What a new Maintainer makes of the duties that its predecessors left on the nodes.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::roster::Roster;
use crate::change::{Span, TableId, overlaps};
use crate::protocol::{Assignment, Duty, NodeId};

/// Adopts the duties that write each of `spans` exactly once, and returns the spans for which there are none.
///
/// Where duties overlap, as in mid-move, the highest epoch wins. A table of which only some parts are found starts
/// over as a whole.
pub(super) fn adopt(spans: &[Arc<Span>], found: &BTreeMap<NodeId, Assignment>, roster: &mut Roster) -> Vec<Arc<Span>> {
    let mut by_table = BTreeMap::<Option<TableId>, Vec<(NodeId, &Assignment, &Duty)>>::new();
    for (node, assignment) in found {
        for duty in assignment.duties.iter() {
            by_table.entry(first_table(&duty.span)).or_default().push((*node, assignment, duty));
        }
    }
    let mut unowned = Vec::new();
    for span in spans {
        let mut candidates = by_table.remove(&first_table(span)).unwrap_or_default();
        candidates.sort_by_key(|(.., duty)| std::cmp::Reverse(duty.epoch));
        let mut winners: Vec<(NodeId, &Assignment, &Duty)> = Vec::new();
        for candidate in candidates {
            if !winners.iter().any(|(.., winner)| overlaps(&winner.span.hashes, &candidate.2.span.hashes)) {
                winners.push(candidate);
            }
        }
        let hashes: u64 =
            winners.iter().map(|(.., duty)| u64::from(duty.span.hashes.end() - duty.span.hashes.start()) + 1).sum();
        if hashes == 1 << 32 {
            winners.into_iter().for_each(|(node, assignment, duty)| roster.adopt(node, assignment, duty.clone()));
        } else {
            unowned.push(span.clone());
        }
    }
    unowned
}

fn first_table(span: &Span) -> Option<TableId> {
    span.tables.first().map(|(table, _)| *table)
}
