//! Tables on the `memory` source, a sink that records what it gets, and the check that the two agree.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidemill::{
    Batch, Builder, Change, Changefeed, Column, Error, Lease, MemorySource, NodeId, Position, Result, Runtime, Sink,
    SinkContext, Table, Type, Value, Version, async_trait,
};

/// Tables `t0`, `t1`, … of `(id, filler)`. Each table's ids count up from 0, so a gap or a repeat is plain to see.
pub struct Tables {
    pub source: MemorySource,
    pub tables: Vec<Arc<Table>>,
    pub written: Vec<i64>,
}

impl Tables {
    pub fn new(source: MemorySource, count: usize) -> Self {
        let columns = || [Column::key("id", Type::Int64), Column::new("filler", Type::Text)];
        let tables = (0..count).map(|n| source.create_table("app", &format!("t{n}"), columns()).unwrap()).collect();
        Self { source, tables, written: vec![0; count] }
    }

    pub fn builder(&self) -> Builder {
        Runtime::builder().source("memory", self.source.clone())
    }

    /// One transaction, with a row of about `bytes` for each table index given.
    pub fn write(&mut self, tables: impl IntoIterator<Item = usize>, bytes: usize) -> Position {
        let (mut transaction, filler) = (self.source.transaction(), "x".repeat(bytes));
        for table in tables {
            transaction =
                transaction.insert(&self.tables[table], [Value::Int(self.written[table]), Value::Text(&filler)]);
            self.written[table] += 1;
        }
        transaction.commit().unwrap()
    }

    /// Every row arrived, and the first arrivals were in order. Returns how many arrived again.
    pub fn assert_delivered(&self, rows: &[Delivered]) -> usize {
        let (mut next, mut repeats) = (vec![0; self.tables.len()], 0);
        for row in rows {
            assert!(row.id <= next[row.table], "t{} skipped from {} to {}", row.table, next[row.table], row.id);
            repeats += usize::from(row.id < next[row.table]);
            next[row.table] = next[row.table].max(row.id + 1);
        }
        assert_eq!(next, self.written, "rows are missing");
        repeats
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delivered {
    pub table: usize,
    pub id: i64,
    pub version: Version,
}

impl From<Change<'_>> for Delivered {
    fn from(change: Change<'_>) -> Self {
        let table = change.table().name.table[1..].parse().unwrap();
        Self { table, id: change.key_as().unwrap(), version: change.version() }
    }
}

/// What a [`Recorder`] does with a batch.
#[derive(Clone, Debug, Default)]
pub enum Mood {
    #[default]
    Working,
    /// Neither writes nor answers.
    Stuck,
    /// Takes this long for each batch.
    Slow(Duration),
    Failing(Error),
    Panicking,
}

/// A sink that keeps what it was given. It checks that no lower epoch writes after a higher one was opened.
#[derive(Clone, Default)]
pub struct Recorder {
    pub state: Arc<Mutex<Recorded>>,
    mood_changed: Arc<tokio::sync::Notify>,
    node: Option<NodeId>,
}

#[derive(Default)]
pub struct Recorded {
    pub rows: Vec<Delivered>,
    pub leases: Vec<Lease>,
    /// What `open` says that the target holds.
    pub held: Option<Version>,
    /// Writes that went wrong in a way that no sink should ever see.
    pub violations: Vec<String>,
    /// The node of each sink that was made.
    pub built: Vec<NodeId>,
    /// The checkpoints that it was told of, and where.
    pub told: Vec<(Option<NodeId>, Position)>,
    mood: Mood,
    moods: BTreeMap<NodeId, Mood>,
    epochs: BTreeMap<tidemill::TableId, tidemill::Epoch>,
}

impl Recorder {
    /// Registers it under `scheme`, and describes a changefeed of the same name into it.
    pub fn register(&self, builder: Builder, scheme: &str) -> (Builder, Changefeed) {
        let sink = self.clone();
        let changefeed =
            Changefeed::new(scheme, "memory://").snapshot(tidemill::Snapshot::Never).sink(format!("{scheme}://"));
        let factory = move |context: &SinkContext| {
            sink.state.lock().built.extend(context.node);
            Ok(Self { node: context.node, ..sink.clone() })
        };
        (builder.sink(scheme, factory), changefeed)
    }

    pub fn set(&self, mood: Mood) {
        self.state.lock().mood = mood;
        self.mood_changed.notify_waiters();
    }

    pub fn set_on(&self, node: NodeId, mood: Mood) {
        self.state.lock().moods.insert(node, mood);
        self.mood_changed.notify_waiters();
    }

    fn mood(&self) -> Mood {
        let state = self.state.lock();
        self.node.and_then(|node| state.moods.get(&node)).unwrap_or(&state.mood).clone()
    }

    pub fn rows(&self) -> Vec<Delivered> {
        let state = self.state.lock();
        assert_eq!(state.violations, [""; 0]);
        state.rows.clone()
    }
}

#[async_trait]
impl Sink for Recorder {
    async fn open(&self, lease: &Lease) -> Result<Vec<tidemill::Held>> {
        let mut state = self.state.lock();
        for (table, _) in &lease.span.tables {
            let epoch = state.epochs.entry(*table).or_default();
            *epoch = lease.epoch.max(*epoch);
        }
        state.leases.push(lease.clone());
        Ok(state.held.map(|through| lease.span.held(through)).unwrap_or_default())
    }

    async fn checkpoint(&self, checkpoint: &tidemill::Watermark) -> Result<()> {
        self.state.lock().told.push((self.node, checkpoint.position));
        Ok(())
    }

    async fn write(&self, batch: Batch) -> Result<()> {
        loop {
            let (changed, mood) = (self.mood_changed.notified(), self.mood());
            match mood {
                Mood::Working => break,
                Mood::Slow(time) => break tokio::time::sleep(time).await,
                Mood::Stuck => changed.await,
                Mood::Failing(error) => return Err(error),
                Mood::Panicking => std::panic::resume_unwind(Box::new("the test says so")),
            }
        }
        // It may have been stuck for so long that its span has gone to another.
        if !batch.is_current() {
            return Ok(());
        }
        let mut state = self.state.lock();
        for change in batch.changes() {
            if state.epochs.get(&change.table().id) != Some(&batch.lease().epoch) {
                state.violations.push(format!("{:?} wrote {change:?} after it was fenced", batch.lease().epoch));
            }
            state.rows.push(change.into());
        }
        batch.ack();
        Ok(())
    }
}
