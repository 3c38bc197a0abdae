//! Copies a span's tables to the sink, under the span's epoch and before any of its changes.
//!
//! The Coordinator stores what each batch will hold before the sink gets it. So a successor knows which views its rows
//! may have come from, and where to go on. `design/copy.md` has the whole argument.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{try_join, try_join_all};
use tokio::sync::mpsc;

use super::courier::{Courier, Shipment};
use super::shaper::Shaper;
use crate::actor::{Backoff, contain, within};
use crate::change::{
    Block, Chunk, Handling, Held, Op, Position, SchemaChange, SchemaChangeKind, Table, TableId, Version, View,
};
use crate::config::OnSchemaChange;
use crate::error::{Class, Error, ErrorKind, Result};
use crate::protocol::{CALL_LIMIT, CopyOrder, CopyStage, CopyState, FIRST_ORDINAL, Mark, Stretch};
use crate::source::{self, Chunks, CopyRequest, TableCopy};

/// How many tables of a changefeed one node copies at once.
pub(super) const COPIES_AT_ONCE: usize = 3;
/// Chunks are stored and written in loads of up to so many bytes, gathered for up to so long.
const LOAD_BYTES: usize = 4 << 20;
const LOAD_TIME: Duration = Duration::from_millis(200);

pub(super) type States = BTreeMap<TableId, CopyState>;

/// The copy of one table, or of several under one view.
struct Copier<'a> {
    courier: &'a Courier,
    shaper: Option<Shaper>,
    tables: Vec<Copied<'a>>,
    dropped: Vec<(TableId, CopyState)>,
}

struct Copied<'a> {
    id: TableId,
    order: &'a CopyOrder,
    state: CopyState,
    /// The last change that the sink has, if it can tell.
    held: Option<Version>,
}

impl Copied<'_> {
    fn next_version(&self) -> Version {
        Version { position: self.order.from.position, ordinal: self.state.next_ordinal }
    }

    fn number(&mut self, block: Block) -> Result<Block> {
        let (first, count) = (self.next_version(), u32::try_from(block.outline().count).unwrap_or(u32::MAX));
        let too_many = || Error::data("a table has more than 4 billion rows to copy", "use --snapshot never");
        self.state.next_ordinal =
            first.ordinal.checked_add(count).filter(|it| *it < u32::MAX - 2).ok_or_else(too_many)?;
        Ok(block.numbered(first, self.order.from.time_micros))
    }

    /// The version for the end of the copy, after all changes up to `position`.
    fn closing(&self, position: Position) -> Version {
        self.next_version().max(Version { position, ordinal: FIRST_ORDINAL - 1 })
    }
}

/// Makes the copies that are not made yet, and gives their states. One that was read under several views stays at
/// `Read`, until [`finish`] is called.
pub(super) async fn copy(courier: &Courier, states: States, held: &[Held]) -> Result<States> {
    courier.wait_for_room(0).await;
    let (mut groups, mut through) = (BTreeMap::<_, States>::new(), BTreeMap::new());
    for Held { table, through: version, .. } in held {
        through.entry(*table).and_modify(|it: &mut Version| *it = *version.max(it)).or_insert(*version);
    }
    let (done, due): (States, States) = states.into_iter().partition(|(_, state)| state.stage == CopyStage::Done);
    for (table, state) in due {
        groups.entry(courier.post.plan.copies.get(&table).map(|it| it.group)).or_default().insert(table, state);
    }
    let copy = async |states| {
        let _slot = courier.post.copy_slots.acquire().await;
        let mut copier = Copier::new(courier, states, &through);
        copier
            .run()
            .await
            .map(|()| copier.tables.into_iter().map(|table| (table.id, table.state)).chain(copier.dropped))
    };
    Ok(try_join_all(groups.into_values().map(copy)).await?.into_iter().flatten().chain(done).collect())
}

/// Ends copies whose sink has acknowledged exactly the changes up to `position`.
pub(super) async fn finish(courier: &Courier, states: States, position: Position) -> Result<()> {
    let mut copier = Copier::new(courier, states, &BTreeMap::new());
    copier.tables.iter_mut().for_each(|table| table.state.closing = Some(table.closing(position)));
    copier.store(0).await;
    copier.close().await
}

/// Has the Coordinator order a new copy, which ends the run.
pub(super) async fn spoil<T>(courier: &Courier, table: TableId) -> T {
    for (_, state) in courier.call(vec![(table, None)], 0, None).await {
        courier.call(vec![(table, Some(CopyState { stage: CopyStage::Spoiled, ..state }))], 0, None).await;
    }
    std::future::pending().await
}

/// How a pass ended, unless the sink failed.
type Pass = Result<()>;

impl<'a> Copier<'a> {
    fn new(courier: &'a Courier, states: States, held: &BTreeMap<TableId, Version>) -> Self {
        let copied = |(id, state)| {
            let order = &courier.post.plan.copies.get(&id)?.order;
            Some(Copied { id, order, state, held: held.get(&id).copied() })
        };
        Self {
            courier,
            shaper: Shaper::new(&courier.post.plan),
            tables: states.into_iter().filter_map(copied).collect(),
            dropped: Vec::new(),
        }
    }

    async fn store(&self, bytes: usize) {
        self.courier.call(self.tables.iter().map(|it| (it.id, Some(it.state.clone()))).collect(), bytes, None).await;
    }

    fn shape(&mut self, block: Block) -> Result<Block> {
        if let Some(shaper) = &mut self.shaper { shaper.apply(&block) } else { Ok(block) }
    }

    async fn run(&mut self) -> Result<()> {
        if self.tables.iter().any(|table| table.state.stage == CopyStage::Spoiled) {
            return std::future::pending().await;
        }
        let mut backoff = Backoff::SINK;
        while self.tables.iter().any(|table| table.state.stage < CopyStage::Read) {
            let rows = self.tables[0].state.rows;
            let Err(error) = self.pass().await? else { break };
            if error.kind() != ErrorKind::Denied && self.forget_dropped().await? {
                continue;
            }
            let error = error.about(&format!("the copy of {}", self.bare(&self.tables[0]).name));
            if error.kind() == ErrorKind::NeedsCopy && !std::mem::take(&mut self.tables[0].state.marks).is_empty() {
                continue;
            } else if error.class() == Class::Halt {
                return Err(error);
            } else if self.tables[0].state.rows > rows {
                backoff.reset();
            }
            tracing::warn!(changefeed = &*self.courier.post.plan.run.changefeed, %error, "retrying");
            self.courier.call(vec![(self.tables[0].id, None)], 0, Some(error)).await;
            tokio::time::sleep(backoff.next(&mut self.courier.env.random())).await;
        }
        // Rows from several views add up to a table only with the changes between those.
        let is_whole =
            |it: &Copied<'_>| it.state.stretches.len() <= 1 || it.held.is_some() && it.held == it.state.closing;
        if self.tables.iter().all(is_whole) { self.close().await } else { Ok(()) }
    }

    /// Ends the copies of the tables that are gone, and drops them in the sink. Says whether there were any.
    async fn forget_dropped(&mut self) -> Result<bool> {
        let (source, count) = (&self.courier.post.source, self.tables.len());
        for index in (0..count).rev() {
            let bare = self.bare(&self.tables[index]);
            // A table of that name may come again, and must then come as changes.
            let gone_by = async {
                let (was_there, head) = (source.has(bare.id, &bare.name).await?, source.head().await?);
                Ok((!was_there && !source.has(bare.id, &bare.name).await?).then_some(head))
            };
            let Ok(Some(head)) = within(CALL_LIMIT, "source", gone_by).await else { continue };
            let (mut table, options) = (self.tables.remove(index), &self.courier.post.plan.sink.options);
            let handling =
                if options.schema_changes == OnSchemaChange::Pause { Handling::ByUser } else { Handling::Apply };
            // The sink may still have it under an earlier name.
            let renames = table.order.cause.as_ref().map(|cause| cause.renames.clone()).unwrap_or_default();
            let drop = SchemaChange { handling, renames, ..SchemaChange::new(SchemaChangeKind::Drop) };
            let ddl = options.shape_ddl(&bare, &drop, &bare.name);
            let block = table.number(Block::marker(Op::Ddl, &ddl, false))?;
            self.courier.call(vec![(table.id, Some(table.state.clone()))], 0, None).await;
            if !options.ignores_ddl(&bare.name, drop.kind) {
                let shipment = Shipment::new(self.courier);
                shipment.send(vec![block]).await?;
                shipment.settle().await?;
            }
            let stretches = vec![Stretch { view: View::at(head.position), upto: None }];
            table.state = CopyState { stage: CopyStage::Done, stretches, layout: None, ..table.state };
            self.courier.call(vec![(table.id, Some(table.state.clone()))], 0, None).await;
            self.dropped.push((table.id, table.state));
        }
        Ok(self.tables.len() < count)
    }

    /// Reads what is left under a new view, and waits until the sink has all that was read.
    async fn pass(&mut self) -> Result<Pass> {
        let after = match &mut self.tables[..] {
            [Copied { order, state, held, .. }] => {
                state.resume(held.filter(|held| held.position == order.from.position).map(|held| held.ordinal))
            }
            _ => None,
        };
        let is_resumed = after.is_some();
        let (TableCopy { view, tables, mut chunks }, described_by) = match self.begin(after).await {
            Ok(copy) => copy,
            Err(error) => return Ok(Err(error)),
        };
        // Under its new name it might take another table's place in the sink, which only the Coordinator can see.
        let is_renamed = |(table, layout): &(&Copied<'_>, &Arc<Table>)| {
            layout.edition.is_some() && self.bare(table).name != layout.name
        };
        if let Some((table, _)) = self.tables.iter().zip(&tables).find(is_renamed) {
            drop(chunks);
            return spoil(self.courier, table.id).await;
        }
        let shipment = Shipment::new(self.courier);
        if !is_resumed {
            self.reset(&shipment, &tables).await?;
        }
        for (Copied { state, .. }, layout) in self.tables.iter_mut().zip(tables) {
            (state.layout, state.described_by) = (Some(layout), described_by);
        }
        self.tables.iter_mut().for_each(|table| table.state.stretches.push(Stretch { view: view.clone(), upto: None }));

        let (loads, stored) = mpsc::channel(1);
        let ((), pass) = try_join(shipment.deliver(stored), self.gather(&mut *chunks, loads, &shipment)).await?;
        if pass.is_err() {
            self.tables[0].held = shipment.acked.get().or(self.tables[0].held);
            return Ok(pass);
        }
        for table in &mut self.tables {
            table.state.closing = (table.state.stretches.len() == 1).then(|| table.closing(Position::ZERO));
            (table.state.stage, table.state.marks) = (CopyStage::Read, Vec::new());
        }
        self.store(0).await;
        Ok(pass)
    }

    /// Also gives a position that is later than the layouts.
    async fn begin(&self, after: Option<String>) -> Result<(TableCopy, Position)> {
        let (post, tables) = (&self.courier.post, Vec::from_iter(self.tables.iter().map(|table| table.id)));
        if let Some(all) = self.tables.iter().map(|table| table.order.empty.as_ref()).collect::<Option<Vec<_>>>()
            && let Some(first) = all.first().filter(|first| all.iter().all(|it| it.view == first.view))
        {
            let (tables, chunks) =
                (all.iter().map(|it| it.layout.clone()).collect(), Box::new(Vec::<Chunk>::new().into_iter()));
            return Ok((TableCopy { view: first.view.clone(), tables, chunks }, first.described_by));
        }
        let (copy, described_by) =
            within(CALL_LIMIT, "source", source::copy(&*post.source, CopyRequest { tables, after })).await?;
        match post.plan.target.filter(|target| *target < copy.view.position) {
            Some(target) => {
                let cause =
                    format!("the source is at {} already, beyond the target position {target}", copy.view.position);
                Err(Error::config(cause, "give a later target, or use --snapshot never or only"))
            }
            None => Ok((copy, described_by)),
        }
    }

    fn bare(&self, table: &Copied<'_>) -> Table {
        let name =
            self.courier.lease().span.tables.iter().find(|(id, _)| *id == table.id).map(|(_, name)| name.clone());
        Table::new(table.id, name.unwrap_or_else(|| crate::TableName::new("", "")), [])
    }

    /// Has the sink forget the tables' rows. What is stored of earlier ones goes first.
    async fn reset(&mut self, shipment: &Shipment<'_>, layouts: &[Arc<Table>]) -> Result<()> {
        let mut resets = Vec::new();
        for (index, layout) in layouts.iter().enumerate().take(self.tables.len()) {
            let table = &self.tables[index];
            if table.held.is_some_and(|held| held > table.next_version()) {
                let cause = format!("the target has changes to {layout} from beyond the source's newest position");
                return Err(Error::new(ErrorKind::HistoryGone, cause, "remove the changefeed, and create it again"));
            }
            let CopyState { stage, next_ordinal, has_sent, ref stretches, .. } = table.state;
            let last = Version { ordinal: next_ordinal - 1, ..table.next_version() };
            let is_same = table
                .state
                .layout
                .as_ref()
                .is_some_and(|old| (&old.name, &old.columns) == (&layout.name, &layout.columns));
            if stage == CopyStage::Reading && stretches.is_empty() && table.held == Some(last) && is_same {
                // The sink has a reset, and nothing after it.
                continue;
            }
            let is_repeat = table.order.is_repeat || has_sent;
            let caused = Arc::new(Table { change: table.order.cause.clone(), ..Table::clone(layout) });
            let reset = self.shape(Block::marker(Op::Reset, &caused, is_repeat))?;
            let table = &mut self.tables[index];
            table.state = CopyState {
                stage: CopyStage::Reading,
                next_ordinal,
                has_sent,
                layout: Some(layout.clone()),
                ..CopyState::default()
            };
            resets.push(table.number(reset)?);
        }
        self.store(0).await;
        for reset in resets {
            shipment.send(vec![reset]).await?;
            shipment.settle().await?;
        }
        Ok(())
    }

    /// Numbers the chunks, and passes them on in loads whose marks are stored.
    async fn gather(
        &mut self,
        chunks: &mut dyn Chunks,
        loads: mpsc::Sender<Vec<Block>>,
        shipment: &Shipment<'_>,
    ) -> Result<Pass> {
        let (courier, is_resumable) = (self.courier, self.tables.len() == 1);
        let most =
            courier.post.plan.catch_up_rate.map_or(LOAD_BYTES, |rate| (rate / 4).clamp(1, LOAD_BYTES as u64) as usize);
        loop {
            let (mut blocks, mut bytes, mut ended, began) = (Vec::new(), 0, None, courier.env.clock().now());
            while ended.is_none() && bytes < most && courier.env.clock().now() < began + LOAD_TIME {
                let mut chunk = match contain("source", chunks.next()).await {
                    Ok(Some(chunk)) => chunk,
                    end => {
                        ended = Some(end.map(drop));
                        continue;
                    }
                };
                let (id, bookmark, block) = (chunk.table().id, chunk.bookmark.take(), chunk.into_block());
                let (rows, weight, block) = (block.outline().count as u64, block.weight(), self.shape(block)?);
                let stray =
                    || Error::data("the source gave rows of another table", "report it to the source's authors");
                let table = self.tables.iter_mut().find(|table| table.id == id).ok_or_else(stray)?;
                blocks.extend(Some(table.number(block)?).filter(|block| !block.is_empty()));
                let CopyState { marks, next_ordinal, rows: total, has_sent, .. } = &mut table.state;
                (*total, bytes, *has_sent) = (*total + rows, bytes + weight, true);
                match bookmark.filter(|_| is_resumable) {
                    Some(bookmark) => marks.push(Mark { ordinal: *next_ordinal - 1, bookmark, rows: *total }),
                    None => marks.clear(),
                }
            }
            if bytes > 0 {
                let CopyState { marks, acked, .. } = &mut self.tables[0].state;
                *acked = shipment.acked.get().map_or(*acked, |version| version.ordinal);
                marks.drain(..marks.partition_point(|mark| mark.ordinal <= *acked).saturating_sub(1));
                self.store(bytes).await;
                courier.wait_for_room(bytes).await;
                let _ = loads.send(blocks).await;
                if courier.post.plan.catch_up_rate.is_some() {
                    // The next load may wait long for its turn, so its record should have this one's acknowledgement.
                    shipment.delivered.notified().await;
                }
            }
            if let Some(pass) = ended {
                return Ok(pass);
            }
        }
    }

    /// Tells the sink that the tables are complete, unless it knows.
    async fn close(&mut self) -> Result<()> {
        let shipment = Shipment::new(self.courier);
        for index in 0..self.tables.len() {
            let table = &self.tables[index];
            if let Some(version) = table.state.closing.filter(|closing| table.held != Some(*closing)) {
                let (time, layout) = (
                    table.order.from.time_micros,
                    table.state.layout.clone().unwrap_or_else(|| self.bare(table).into()),
                );
                shipment
                    .send(vec![self.shape(Block::marker(Op::ReadDone, &layout, false))?.numbered(version, time)])
                    .await?;
                shipment.settle().await?;
            }
            self.tables[index].state.stage = CopyStage::Done;
        }
        self.store(0).await;
        Ok(())
    }
}
