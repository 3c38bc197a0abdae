//! The barrier: it lets a span that stands at a schema change go on, once the tables that it waits for are far enough.
//!
//! It keeps nothing that matters. The waits and the progress are in every heartbeat, so a wait that has moved, or a
//! Maintainer that has restarted, comes to the same outcome.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Effect;
use crate::actor::Time;
use crate::change::{Held, TableId, Version};
use crate::config::list;
use crate::control::Response;
use crate::control::transfers::Scene;
use crate::error::{Error, ErrorKind};
use crate::protocol::{self, Mode, NodeId, Plan, ToManager, Transit, Until};

/// A wait is a fault after this long, not counting while the sink carries out a schema change that it waits for.
const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Barriers {
    /// Since when each wait has counted, by what it waits for.
    since: BTreeMap<Version, Time>,
    sent: BTreeMap<NodeId, protocol::Barriers>,
    pub overdue: Option<Error>,
}

/// Whether the parts that have all below `version` make up the whole table.
fn is_delivered(frontiers: &[&Held], version: Version) -> bool {
    let mut parts = Vec::from_iter(frontiers.iter().filter(|it| it.through >= version).map(|it| &it.hashes));
    parts.sort_by_key(|hashes| hashes.start());
    let joins = |next: u64, hashes: &&std::ops::RangeInclusive<u32>| {
        if u64::from(*hashes.start()) <= next { next.max(u64::from(*hashes.end()) + 1) } else { next }
    };
    parts.iter().fold(0, joins) == 1 << 32
}

impl Barriers {
    /// Tells the nodes what has changed, and on `repeat` all that still matters.
    pub fn observe(&mut self, plan: &Plan, repeat: bool, Scene { roster, now, out }: &mut Scene<'_>) {
        let (mut waits, mut altering, mut frontiers) =
            (Vec::new(), BTreeSet::new(), BTreeMap::<TableId, Vec<&Held>>::new());
        for (node, grant) in &roster.grants {
            let Some(heartbeat) = &grant.heartbeat else { continue };
            heartbeat.frontiers.iter().for_each(|it| frontiers.entry(it.table).or_default().push(it));
            for (span, transit) in &heartbeat.transit {
                match (transit, grant.duties.get(span).filter(|duty| duty.mode != Mode::Standby)) {
                    (Transit::Waiting(wait), Some(_)) => waits.push((*node, *span, wait)),
                    (Transit::Altering, Some(_)) => drop(altering.insert(*span)),
                    _ => {}
                }
            }
        }
        let (mut watched, mut released, mut since, mut overdue) = (BTreeSet::new(), Vec::new(), BTreeMap::new(), None);
        for (node, span, wait) in waits {
            let Until::Delivered(tables, version) = &wait.until else { continue };
            let is_late = |table: &&TableId| !is_delivered(frontiers.get(table).map_or(&[], Vec::as_slice), *version);
            let late =
                BTreeSet::from_iter(tables.iter().filter(is_late).filter(|_| roster.checkpoint.end() < *version));
            watched.extend(tables);
            if late.is_empty() {
                released.push((node, (span, wait.clone())));
                continue;
            }
            let owners = altering.iter().filter_map(|span| roster.owner(*span));
            let is_excused = owners.flat_map(|(_, duty)| &duty.span.tables).any(|(table, _)| late.contains(table));
            let began = *since
                .entry(*version)
                .or_insert(self.since.get(version).copied().filter(|_| !is_excused).unwrap_or(*now));
            if *now >= began + DEADLINE && overdue.is_none() {
                let names = list(Vec::from_iter(late.iter().filter_map(|table| plan.roll.tables.get(table))).iter());
                let cause =
                    format!("the schema change at {} has waited over {DEADLINE:?} for {names}", version.position);
                overdue = Some(Error::new(
                    ErrorKind::Unavailable,
                    cause,
                    "see what holds those tables; it goes on with them",
                ));
            }
        }
        out.extend(
            overdue
                .iter()
                .filter(|_| self.overdue.is_none())
                .map(|it| Effect::Fault(None, it.clone(), Response::Retry)),
        );
        (self.since, self.overdue) = (since, overdue);
        self.sent.retain(|node, _| roster.grants.contains_key(node));
        for (node, grant) in &roster.grants {
            let released = released.iter().filter(|(owner, _)| owner == node).map(|(_, it)| it.clone()).collect();
            let wishes = protocol::Barriers { watched: watched.iter().copied().collect(), released };
            let matters = !watched.is_empty() || grant.heartbeat.as_ref().is_some_and(|it| !it.frontiers.is_empty());
            let sent = self.sent.entry(*node).or_default();
            if *sent != wishes || repeat && matters {
                sent.clone_from(&wishes);
                out.push(Effect::Manager(node.manager(&plan.run), ToManager::Barriers(wishes)));
            }
        }
    }
}
