//! Checks that a [`Source`] or a [`Sink`] keeps the contract of its trait, by calling it as the runtime would.
//!
//! They need a Tokio runtime, real or [simulated](super::Simulation). A breach is an error that names the rule.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use crate::actor::{AckedPrefix, Permit, within};
use crate::change::{
    BlockBuilder, Column, Epoch, Op, Position, RowBuf, Span, SpanId, Table, TableId, TableName, Transaction, Type,
    Value, Version, Watermark,
};
use crate::error::{Error, ErrorKind, Result};
use crate::sink::{Batch, Lease, Sink, SinkContext, SinkFactory};
use crate::source::{CopyRequest, Event, ReadRequest, Source};

const PATIENCE: Duration = Duration::from_secs(30);

fn rule(holds: bool, rule: &str) -> Result<()> {
    holds
        .then_some(())
        .ok_or_else(|| Error::data(format!("the contract is broken: {rule}"), "see the trait's documentation"))
}

/// Checks a source that no runtime is using, then [removes](Source::remove) what that made on it.
///
/// `table` must be empty. `insert(n)` commits one transaction that adds `n` new rows to it.
pub async fn check_source(source: &dyn Source, table: &TableName, insert: impl AsyncFnMut(usize)) -> Result<()> {
    let checked = within(PATIENCE * 4, "source", exercise(source, table, insert)).await;
    let removed = within(PATIENCE, "source", source.remove()).await;
    source.close().await;
    checked.and(removed)
}

async fn exercise(source: &dyn Source, name: &TableName, mut insert: impl AsyncFnMut(usize)) -> Result<()> {
    let identity = source.identify().await?;
    let table = source.tables().await?.into_iter().find(|table| table.name == *name).map(|table| table.id);
    let table = table.ok_or_else(|| Error::config(format!("the source does not list {name}"), "create it first"))?;
    let captures = source.capture(&[table]).await?;
    let start = source.head().await?;
    rule(
        matches!(&captures[..], [capture] if capture.table == table && capture.since <= start.position),
        "a capture is not above a later head",
    )?;
    insert(3).await;
    let middle = source.head().await?;
    insert(2).await;
    let end = source.head().await?;
    rule(start.position < middle.position && middle.position < end.position, "the head rises with every commit")?;

    let read = async |after: &Watermark, catch_up| {
        read_to(source, table, ReadRequest { after: after.clone(), catch_up }, end.position).await
    };
    let (all, watermarks) = read(&start, false).await?;
    let sizes: Vec<_> = all.chunk_by(|a, b| a.0.position == b.0.position).map(<[_]>::len).collect();
    rule(sizes == [3, 2], "a stream gives each later transaction once, under one position")?;
    rule(
        all[2].0.position <= middle.position && middle.position < all[3].0.position,
        "the head lies between the commits around it",
    )?;
    rule(read(&start, true).await?.0 == all, "every stream gives a change the same version and values")?;
    for watermark in watermarks.iter().take(3).chain([&middle]) {
        let later: Vec<_> = all.iter().filter(|(version, _)| *version > watermark.end()).cloned().collect();
        rule(read(watermark, true).await?.0 == later, "a stream resumes right after any watermark")?;
    }

    rule(source.estimate(table).await? > 0, "only an empty table is estimated at 0")?;
    let (mut copy, mut copied) = (source.copy(CopyRequest { tables: vec![table], after: None }).await?, Vec::new());
    rule(copy.view.position >= all[4].0.position, "a copy shows all up to an earlier head")?;
    while let Some(mut chunk) = copy.chunks.next().await? {
        let (bookmark, block) = (chunk.bookmark.take(), chunk.into_block());
        copied.extend(block.changes().map(|row| format!("{:?}", row.after())));
        rule(copied.len() <= all.len(), "chunks do not overlap")?;
        let Some(bookmark) = bookmark else { continue };
        let places = source.locate(&Vec::from_iter(block.changes().filter_map(|row| row.key())), &[&bookmark]).await?;
        rule(places == vec![0; block.changes().count()], "a chunk's keys lie up to its bookmark")?;
        let (mut rest, mut count) = (source.copy(CopyRequest { tables: vec![table], after: Some(bookmark) }).await?, 0);
        while let Some(chunk) = rest.chunks.next().await? {
            count += chunk.into_block().changes().count();
        }
        rule(copied.len() + count == all.len(), "a copy resumes right after a bookmark")?;
    }
    rule(
        all.iter().all(|(_, row)| copied.contains(row)),
        "a copy gives every row, with the values that the stream gave",
    )?;

    source.release(&middle).await?;
    rule(read(&middle, true).await?.0 == all[3..], "a release keeps all that is above it")?;
    let released = read(&start, true).await;
    rule(
        released.map_or_else(|error| error.kind() == ErrorKind::HistoryGone, |(found, _)| found == all),
        "released history is whole, or gone by name",
    )?;
    rule(source.identify().await? == identity, "the identity does not change")?;
    let findings = source.audit(&captures).await?;
    rule(
        !findings.iter().any(|finding| matches!(finding, crate::Finding::Broken(..))),
        "an audit finds no break where there is none",
    )
}

/// The table's changes until the watermark reaches `end`, and the watermarks on the way.
async fn read_to(
    source: &dyn Source,
    table: TableId,
    request: ReadRequest,
    end: Position,
) -> Result<(Vec<(Version, String)>, Vec<Watermark>)> {
    let (mut cursor, mut changes, mut watermarks) = (request.after.end(), Vec::new(), vec![request.after.clone()]);
    let mut stream = source.read(request).await?;
    while watermarks.last().is_some_and(|last| last.position < end) {
        let block = match tokio::time::timeout(PATIENCE, stream.next()).await {
            Ok(event) => match event? {
                Event::Block(block) => block,
                Event::Broken { error, .. } => return Err(error),
            },
            Err(_) => return rule(false, "a stream's watermark reaches the head").map(|()| Default::default()),
        };
        for change in block.changes() {
            rule(
                change.version() > std::mem::replace(&mut cursor, change.version()),
                "changes come in order, and above every earlier watermark",
            )?;
            changes.extend((change.table().id == table).then(|| (change.version(), format!("{:?}", change.after()))));
        }
        cursor = cursor.max(block.watermark().end());
        if watermarks.last().is_some_and(|last| last.position < block.watermark().position) {
            watermarks.push(block.watermark().clone());
        }
    }
    Ok((changes, watermarks))
}

/// Checks a sink by writing rows with ids 1 to 5 to a table `conformance.rows (id, note)`, under several epochs.
///
/// `stored` gives the ids that the target durably holds. A sink whose `open` returns a position must also fence
/// earlier epochs, since it promises exactly-once delivery.
pub async fn check_sink(factory: &dyn SinkFactory, uri: &str, mut stored: impl AsyncFnMut() -> Vec<i64>) -> Result<()> {
    let name = TableName::new("conformance", "rows");
    let table = Arc::new(Table::new(
        TableId(1),
        name.clone(),
        [Column::key("id", Type::Int64), Column::new("note", Type::Text)],
    ));
    let span = Arc::new(Span::whole(SpanId(1), vec![(table.id, name)]));
    let context = SinkContext { tables: [table.name.clone()].into(), ..SinkContext::new(uri.parse()?, "conformance") };
    let open = async |epoch| {
        let (sink, lease) = (factory.sink(&context)?, Arc::new(Lease::new(span.clone(), Epoch(epoch))));
        let held = within(PATIENCE, "sink", async { sink.connect().await.and(sink.open(&lease).await) }).await?;
        Ok::<_, Error>((Writer { sink, lease, table: table.clone() }, held.iter().map(|held| held.through).max()))
    };
    let mut holds = async |ids: &[i64]| {
        let mut found = stored().await;
        found.sort_unstable();
        found == ids
    };

    let (first, held) = open(1).await?;
    rule(held.is_none(), "a span that was never written holds no position")?;
    first.write(&[&[1, 2], &[3]], 1).await?;
    rule(holds(&[1, 2, 3]).await, "what is acknowledged is durable, once")?;
    first.write(&[&[]], 3).await?;

    let (second, held) = open(2).await?;
    if let Some(held) = held {
        let last = Version { position: Position::at(2), ordinal: 0 };
        rule(
            (last..=Version::end_of(Position::at(3))).contains(&held),
            "open returns the last change that the target holds",
        )?;
        let _ = first.write(&[&[99]], 4).await;
        rule(holds(&[1, 2, 3]).await, "a write under a lower epoch has no effect")?;
    }
    first.sink.close().await;
    second.write(&[&[4]], 4).await?;
    within(PATIENCE, "sink", second.sink.open(&second.lease)).await?;
    second.write(&[&[5]], 5).await?;
    second.sink.close().await;
    rule(holds(&[1, 2, 3, 4, 5]).await, "a later epoch writes on, also after it is opened again")
}

struct Writer {
    sink: Arc<dyn Sink>,
    lease: Arc<Lease>,
    table: Arc<Table>,
}

impl Writer {
    /// Writes one transaction in each batch, from position `first` on, and only then waits for the acknowledgements.
    async fn write(&self, transactions: &[&[i64]], first: u64) -> Result<()> {
        let prefix = AckedPrefix::new();
        for (id, rows) in (first..).zip(transactions) {
            let (position, mut builder) = (Position::at(id), BlockBuilder::new(Watermark::at(Position::at(id - 1))));
            builder.begin(Transaction { position, commit_micros: 0, id })?;
            for row in *rows {
                builder.push(
                    Op::Insert,
                    &self.table,
                    None,
                    Some(&RowBuf::from_iter([Value::Int(*row), Value::Text("'\"\\")])),
                )?;
            }
            builder.commit(Watermark::at(position))?;
            let (blocks, ticket) = (Vec::from_iter(builder.flush()), prefix.issue(Version::end_of(position)));
            within(
                PATIENCE,
                "sink",
                self.sink.write(Batch::new(
                    self.lease.clone(),
                    Arc::default(),
                    blocks,
                    Version::end_of(position),
                    Permit::default(),
                    ticket,
                )),
            )
            .await?;
        }
        while !prefix.is_settled() {
            let outcome = tokio::time::timeout(PATIENCE, poll_fn(|task| prefix.poll(task))).await.ok();
            outcome.as_ref().and_then(|outcome| outcome.error.clone()).map_or(Ok(()), Err)?;
            rule(
                outcome.is_some_and(|outcome| !outcome.ended),
                "every batch is acknowledged, an empty one too, without waiting for the next",
            )?;
        }
        Ok(())
    }
}
