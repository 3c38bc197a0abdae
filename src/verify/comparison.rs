//! One table's comparison: checksums of chunks, then the rows of the chunks that differ, then those rows again and again
//! until each is equal or has stayed different while the target caught up.
//!
//! A row's chunk is chosen by the hash of its key, so neither side's order or collation matters.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use super::image::{Lens, describe, hash};
use super::{Difference, DifferenceKind, Sides, Verdict};
use crate::change::{Row, RowBuf, Table, TableName, Value};
use crate::error::{Error, ErrorKind, Result};
use crate::sink::sql::Mend;
use crate::source::TableInfo;

const MOST_CHUNKS: u64 = 1 << 22;
/// The most rows that are kept in mind at once, and so the most differences that are found.
const MOST_SUSPECTS: usize = 200_000;
/// How often a row is looked at before it counts as restless, and how often in a row it must differ in the same way.
const LOOKS: u32 = 6;
const STRIKES: u32 = 2;
const MENDS_AT_ONCE: usize = 2_000;

const SOURCE: usize = 0;
const TARGET: usize = 1;

/// What one side has under one identity: how many rows, and the sum of their hashes.
#[derive(Clone, Copy, Default, PartialEq)]
struct Seen(u64, u64);

impl Seen {
    fn add(&mut self, hash: u64) {
        *self = Self(self.0 + 1, self.1.wrapping_add(hash));
    }
}

struct Suspect {
    key: RowBuf,
    seen: [Seen; 2],
    strikes: u32,
}

/// By identity.
type Suspects = BTreeMap<Vec<u8>, Suspect>;

pub(super) struct Comparison<'a> {
    sides: &'a Sides,
    names: [TableName; 2],
    /// The layout that is written to the target, and the one that the target has.
    shaped: Arc<Table>,
    found: Arc<Table>,
}

impl<'a> Comparison<'a> {
    pub async fn run(sides: &'a Sides, table: &TableInfo) -> Result<Verdict> {
        Self::judge(sides, table).await.map_err(|error| error.about(&format!("cannot compare {}", table.name)))
    }

    async fn judge(sides: &'a Sides, TableInfo { id, name, .. }: &TableInfo) -> Result<Verdict> {
        let options = &sides.job.definition.sink_options;
        let (rows, differences, is_partial, is_missing, restless_rows) = Default::default();
        let (table, is_filtered) = (name.clone(), options.filters(name));
        let mut verdict = Verdict { table, rows, differences, is_partial, is_missing, restless_rows, is_filtered };
        let Some(layout) = sides.source.layout(*id).await?.filter(|_| !is_filtered) else { return Ok(verdict) };
        let shaped = options.shape(&layout)?.table.unwrap_or(layout);
        if !sides.sink.has_table(&shaped).await? {
            return Ok(Verdict { is_missing: true, ..verdict });
        }
        let (found, mut nothing) = sides.target.scan(&shaped.name, Some(&[])).await?.ok_or_else(dropped)?;
        nothing.next().await?;
        let this = Self { sides, names: [name.clone(), shaped.name.clone()], shaped, found };

        let estimate = sides.source.estimate(*id).await.unwrap_or(MOST_CHUNKS);
        let mut differing = this.checksums(estimate.clamp(1 << 10, MOST_CHUNKS) as usize, &mut verdict.rows).await?;
        while differing.contains(&true) && !verdict.is_partial {
            let mut suspects = this.suspects(&mut differing).await?;
            let has_caught_up = this.settle(&mut suspects).await?;
            verdict.restless_rows += suspects.extract_if(.., |_, suspect| suspect.strikes < STRIKES).count() as u64;
            let mut differences =
                BTreeMap::from_iter(suspects.iter().map(|(id, it)| (id.clone(), this.difference(it))));
            if sides.job.repairs {
                this.repair(&suspects, has_caught_up).await?;
                this.settle(&mut suspects).await?;
                differences.iter_mut().for_each(|(id, difference)| difference.is_repaired = !suspects.contains_key(id));
            }
            verdict.differences.extend(differences.into_values());
            verdict.is_partial = verdict.differences.len() >= MOST_SUSPECTS / 4 && differing.contains(&true);
        }
        Ok(verdict)
    }

    /// Shows `each` every row of a side, or at least those with the keys.
    async fn scan(
        &self,
        side: usize,
        keys: Option<&[Row<'_>]>,
        mut each: impl FnMut(&Lens, &[Value<'_>], u64, u64),
    ) -> Result<()> {
        let database = if side == SOURCE { &self.sides.source } else { &self.sides.target };
        let (layout, mut chunks) = database.scan(&self.names[side], keys).await?.ok_or_else(dropped)?;
        let mut lens = Lens::new(&self.shaped, &self.found, &layout);
        while let Some(chunk) = chunks.next().await? {
            let (block, mut values) = (chunk.into_block(), Vec::new());
            for row in block.changes().filter_map(|change| change.after()) {
                values.clear();
                values.extend(row.iter().map(|(_, value)| value));
                let (key, whole) = lens.look(&values);
                each(&lens, &values, key, whole);
            }
        }
        Ok(())
    }

    /// Whether each of so many chunks differs.
    async fn checksums(&self, chunks: usize, rows: &mut u64) -> Result<Vec<bool>> {
        let sum = async |side| {
            let (mut sums, mut rows) = (vec![0_u64; chunks], 0);
            let add = |_: &Lens, _: &[Value<'_>], key: u64, whole| {
                let sum = &mut sums[key as usize % chunks];
                (*sum, rows) = (sum.wrapping_add(whole), rows + 1);
            };
            self.scan(side, None, add).await.map(|()| (sums, rows))
        };
        let ((ours, count), (theirs, _)) = tokio::try_join!(sum(SOURCE), sum(TARGET))?;
        *rows = count;
        Ok(ours.iter().zip(theirs).map(|(ours, theirs)| *ours != theirs).collect())
    }

    /// The rows that differ just now, of as many of the differing chunks as fit. Those chunks are struck off.
    async fn suspects(&self, differing: &mut [bool]) -> Result<Suspects> {
        let (chunks, first) = (differing.len(), differing.iter().position(|it| *it).unwrap_or(0));
        let (shared, differs) = (Mutex::new((Suspects::new(), chunks)), &*differing);
        let gather = |side: usize| {
            let shared = &shared;
            self.scan(side, None, move |lens, values, key, whole| {
                let chunk = key as usize % chunks;
                let Some(mut shared) = differs[chunk].then(|| shared.lock()).filter(|it| chunk < it.1) else { return };
                let (suspects, end) = &mut *shared;
                let new = || Suspect { key: lens.project(values, false), seen: Default::default(), strikes: 0 };
                let seen = &mut suspects.entry(lens.identity.clone()).or_insert_with(new).seen;
                seen[side].add(whole);
                if seen[SOURCE] == seen[TARGET] {
                    suspects.remove(&lens.identity);
                } else if suspects.len() > MOST_SUSPECTS && *end > first + 1 {
                    *end = first + (*end - first).div_ceil(2);
                    suspects.retain(|identity, _| hash(identity) as usize % chunks < *end);
                }
            })
        };
        tokio::try_join!(gather(SOURCE), gather(TARGET))?;
        let (suspects, end) = shared.into_inner();
        differing[..end].fill(false);
        Ok(suspects)
    }

    /// What a side has of the suspects now. `keep` gets each row.
    async fn look(
        &self,
        side: usize,
        suspects: &[(&Vec<u8>, &Suspect)],
        mut keep: impl FnMut(usize, &Lens, &[Value<'_>]) + Send,
    ) -> Result<Vec<Seen>> {
        let places = HashMap::<_, _>::from_iter(suspects.iter().enumerate().map(|(place, (id, _))| (*id, place)));
        let keys =
            suspects.iter().map(|(_, suspect)| suspect.key.as_row(&self.shaped).key()).collect::<Option<Vec<_>>>();
        let mut seen = vec![Seen::default(); suspects.len()];
        let note = |lens: &Lens, values: &[Value<'_>], _, whole| {
            // Keys that differ only in case find the same row twice.
            if let Some(&place) = places.get(&lens.identity).filter(|it| keys.is_none() || seen[**it].1 != whole) {
                seen[place].add(whole);
                keep(place, lens, values);
            }
        };
        self.scan(side, keys.as_deref(), note).await.map(|()| seen)
    }

    /// Leaves the suspects that really differ, and with too few strikes those that never came to rest. True if the
    /// target was seen to catch up each time.
    async fn settle(&self, suspects: &mut Suspects) -> Result<bool> {
        let mut has_caught_up = true;
        suspects.values_mut().for_each(|suspect| suspect.strikes = 0);
        for _ in 0..LOOKS {
            let open = Vec::from_iter(suspects.iter().filter(|(_, suspect)| suspect.strikes < STRIKES));
            if open.is_empty() {
                break;
            }
            let before = self.look(SOURCE, &open, |_, _, _| {}).await?;
            let mut target = self.look(TARGET, &open, |_, _, _| {}).await?;
            let mut after = before.clone();
            if target != before {
                has_caught_up &= self.sides.outwait_lag(&self.shaped).await?;
                target = self.look(TARGET, &open, |_, _, _| {}).await?;
                after = self.look(SOURCE, &open, |_, _, _| {}).await?;
            }
            let mut looks = before.into_iter().zip(target).zip(after);
            suspects.retain(|_, suspect| {
                let Some(((before, target), after)) = (suspect.strikes < STRIKES).then(|| looks.next()).flatten()
                else {
                    return true;
                };
                let is_same_again = std::mem::replace(&mut suspect.seen, [after, target]) == [after, target];
                suspect.strikes = if before != after {
                    0
                } else if is_same_again {
                    suspect.strikes + 1
                } else {
                    1
                };
                target != before && target != after
            });
        }
        Ok(has_caught_up)
    }

    fn difference(&self, Suspect { key, seen: [ours, theirs], .. }: &Suspect) -> Difference {
        let kind = match ours.0.cmp(&theirs.0) {
            std::cmp::Ordering::Greater => DifferenceKind::Missing,
            std::cmp::Ordering::Equal => DifferenceKind::Changed,
            std::cmp::Ordering::Less => DifferenceKind::Extra,
        };
        Difference { kind, key: describe(key.as_row(&self.shaped)), is_repaired: false }
    }

    /// A row that has changed at the source since it was judged has a change in flight, and is left to that.
    async fn repair(&self, suspects: &Suspects, has_caught_up: bool) -> Result<()> {
        if !(has_caught_up
            || suspects.is_empty()
            || self.shaped.has_key()
            || self.sides.sink.written(&self.shaped).await?[0].is_empty())
        {
            let cause = "it has no key, so a repair would double the rows that its changefeed has yet to write";
            return Err(Error::config(cause, "repair it with -c while the changefeed runs, or resync it"));
        }
        let mut all = Vec::from_iter(suspects);
        all.sort_by_key(|(_, suspect)| suspect.seen[SOURCE].0 > 0);
        for suspects in all.chunks(if self.shaped.has_key() { MENDS_AT_ONCE } else { usize::MAX }) {
            let confirm = async {
                let mut rows = vec![RowBuf::new(); suspects.len()];
                let now =
                    self.look(SOURCE, suspects, |place, lens, values| rows[place] = lens.project(values, true)).await?;
                let mut mends = Vec::new();
                for (((_, Suspect { key, seen: [ours, theirs], .. }), now), row) in suspects.iter().zip(now).zip(rows) {
                    let (mend, count) = match (ours.0, theirs.0) {
                        _ if now != *ours => continue,
                        (ours, theirs) if ours > theirs => ((Mend::Insert, row), ours - theirs),
                        (ours, theirs) if ours == theirs => ((Mend::Update, row), 1),
                        (ours, theirs) => ((Mend::Delete, key.clone()), theirs - ours),
                    };
                    mends.extend(std::iter::repeat_n(mend, count as usize));
                }
                Ok((mends, self.sides.source.head().await?.position))
            };
            self.sides.sink.mend(&self.shaped, confirm).await?;
        }
        Ok(())
    }
}

fn dropped() -> Error {
    Error::new(ErrorKind::Unavailable, "the table was dropped meanwhile", "try again")
}
