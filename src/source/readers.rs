//! Reads tables through several sessions that share one view, and gives their chunks in order and in flat memory.
//!
//! The leading session cuts each table into ranges. Each further one reads ranges on a thread of its own, and may get
//! one range ahead of the consumer. Small tables are read by the leader alone.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::task::JoinSet;

use super::Chunks;
use super::scan::{Route, Scan};
use crate::change::{Chunk, RowBuf, Value};
use crate::error::{Error, ErrorKind, Result};

/// A table of fewer bytes does not repay further connections.
pub(super) const SMALL_BYTES: u64 = 4 << 20;
pub(super) const RANGE_BYTES: usize = 2 << 20;
/// Room for a range and a half.
const CHUNKS_AHEAD: usize = 24;
const FIRST_RANGE_ROWS: usize = 2_000;
const GUESSED_RANGES: usize = 8;
const LOOK_BEHIND: Duration = Duration::from_secs(1);
/// How long a session waits for the server, and the server for it.
pub(super) const PATIENCE: Duration = Duration::from_secs(900);

/// A connection whose transaction has the view.
#[async_trait]
pub(super) trait Session: Send + 'static {
    type Parsing: Send + Sync + 'static;
    type Server: Send + Sync + 'static;

    fn server(&self) -> Arc<Self::Server>;

    /// Runs a query, and puts its rows into the outlet.
    async fn read(&mut self, sql: &str, outlet: &mut Outlet<Self::Parsing>) -> Result<()>;

    /// Whether a schema change waits for the view's lock on the table, and all writers with it.
    async fn is_in_the_way(server: &Self::Server, scan: &Scan<Self::Parsing>) -> Result<bool>;

    /// Ends the transaction.
    async fn finish(self);
}

/// One range's chunks, then none to say that it is complete.
type Piece = Result<Option<Chunk>>;

pub(super) struct Outlet<P> {
    pub scan: Arc<Scan<P>>,
    /// The row that is being made, or was pushed last.
    pub row: RowBuf,
    chunk: Chunk,
    rows: usize,
    pieces: mpsc::Sender<Piece>,
    /// How many rows the last full chunk took.
    chunk_rows: Arc<AtomicUsize>,
}

impl<P> Outlet<P> {
    fn new(scan: &Arc<Scan<P>>, chunk_rows: &Arc<AtomicUsize>) -> (Self, mpsc::Receiver<Piece>) {
        let ((pieces, receiver), chunk) = (mpsc::channel(CHUNKS_AHEAD), Chunk::new(scan.table.clone()));
        (
            Self { scan: scan.clone(), row: RowBuf::new(), chunk, rows: 0, pieces, chunk_rows: chunk_rows.clone() },
            receiver,
        )
    }

    /// Adds `row`. False if the chunk is full, and must be flushed.
    #[inline]
    pub fn push(&mut self) -> Result<bool> {
        self.chunk.push(&self.row)?;
        self.rows += 1;
        Ok(!self.chunk.is_full())
    }

    pub async fn flush(&mut self) -> Result<()> {
        let mut chunk = std::mem::replace(&mut self.chunk, Chunk::new(self.scan.table.clone()));
        let rows = std::mem::take(&mut self.rows);
        if chunk.is_empty() {
            return Ok(());
        } else if chunk.is_full() {
            self.chunk_rows.store(rows, Relaxed);
        }
        if let Route::Ordered(order, _) = &self.scan.route {
            chunk.bookmark = Some(order.bookmark(self.row.as_row(&self.scan.table))?);
        }
        self.pieces.send(Ok(Some(chunk))).await.map_err(|_| cut_short())
    }

    /// False after an error, which the consumer gets.
    async fn fill<S: Session<Parsing = P>>(mut self, session: &mut S, sql: &str) -> bool {
        let mut outcome = session.read(sql, &mut self).await;
        if outcome.is_ok() {
            outcome = self.flush().await;
        }
        outcome.is_ok() & self.pieces.send(outcome.map(|()| None)).await.is_ok()
    }
}

fn cut_short() -> Error {
    Error::new(ErrorKind::Unavailable, "a reader of the table has stopped", "none is needed")
}

/// A thread that runs tasks until this is dropped.
pub(super) struct Thread {
    handle: Handle,
    _alive: oneshot::Sender<()>,
}

/// Opens the sessions for tables of so many bytes, each on its thread.
pub(super) async fn hire<S: Session, F>(bytes: u64, most: usize, open: impl Fn() -> F) -> Result<Vec<(S, Thread)>>
where
    F: Future<Output = Result<S>> + Send + 'static,
{
    let cores = std::thread::available_parallelism().map_or(2, usize::from);
    let hire = async |_| {
        let failed =
            |why| Error::new(ErrorKind::Unavailable, format!("cannot start a thread: {why}"), "raise the limits");
        let ((alive, dropped), (started, handle)) = (oneshot::channel::<()>(), oneshot::channel());
        let run = move || match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => drop((started.send(Ok(runtime.handle().clone())), runtime.block_on(dropped))),
            Err(why) => drop(started.send(Err(why))),
        };
        std::thread::Builder::new().name("tidemill-copy".to_owned()).spawn(run).map_err(failed)?;
        let thread = Thread { handle: handle.await.map_err(|_| cut_short())?.map_err(failed)?, _alive: alive };
        Ok((thread.handle.spawn(open()).await.map_err(|_| cut_short())??, thread))
    };
    let count = if bytes < SMALL_BYTES { 0 } else { cores.clamp(2, 4).min(most) };
    futures_util::future::try_join_all((0..count).map(hire)).await
}

type Job<P> = (String, Outlet<P>);

pub(super) struct Readers {
    /// Each range in turn, then none to say that all have come.
    ranges: mpsc::Receiver<Option<mpsc::Receiver<Piece>>>,
    range: Option<mpsc::Receiver<Piece>>,
    leader: JoinSet<Result<()>>,
}

impl Readers {
    /// It gives way to a schema change, by failing.
    pub fn start<S: Session>(leader: S, others: Vec<(S, Thread)>, scans: Vec<Scan<S::Parsing>>) -> Self {
        let ((ranges, receiver), (jobs, queue)) = (mpsc::channel(others.len().max(1)), mpsc::channel::<Job<_>>(1));
        let (queue, mut threads) = (Arc::new(Mutex::new(queue)), Vec::new());
        for (mut session, thread) in others {
            let queue = queue.clone();
            let work = async move {
                while let Some((sql, outlet)) = async { queue.lock().await.recv().await }.await {
                    if !outlet.fill(&mut session, &sql).await {
                        return;
                    }
                }
                session.finish().await;
            };
            threads.push((thread.handle.spawn(work), thread));
        }
        let jobs = (!threads.is_empty()).then_some(jobs);
        let scans = Vec::from_iter(scans.into_iter().map(Arc::new));
        let watch = watch::<S>(leader.server(), scans.clone());
        let (mut leader, mut task) = (Leader { session: leader, ranges: ranges.clone(), jobs }, JoinSet::new());
        let lead = async move {
            for scan in scans {
                leader.cut(scan).await?;
            }
            leader.jobs = None;
            for (work, _thread) in threads {
                work.await.map_err(|_| cut_short())?;
            }
            leader.session.finish().await;
            Ok(())
        };
        task.spawn(async move {
            tokio::select! {
                outcome = lead => outcome,
                error = watch => Err(error),
            }?;
            ranges.send(None).await.map_err(|_| cut_short())
        });
        Self { ranges: receiver, range: None, leader: task }
    }
}

struct Leader<S: Session> {
    session: S,
    ranges: mpsc::Sender<Option<mpsc::Receiver<Piece>>>,
    /// None if it reads alone.
    jobs: Option<mpsc::Sender<Job<S::Parsing>>>,
}

/// Ends when a schema change has come to wait for any of the tables.
async fn watch<S: Session>(server: Arc<S::Server>, scans: Vec<Arc<Scan<S::Parsing>>>) -> Error {
    loop {
        tokio::time::sleep(LOOK_BEHIND).await;
        for scan in &scans {
            // A look that fails is no reason to give up what has been read.
            if matches!(S::is_in_the_way(&server, scan).await, Ok(true)) {
                let cause = format!("the read has made way for a schema change of {}", scan.table);
                return Error::new(
                    ErrorKind::Unavailable,
                    cause,
                    "none is needed for a copy; a verification must be run again",
                );
            }
        }
    }
}

impl<S: Session> Leader<S> {
    async fn cut(&mut self, scan: Arc<Scan<S::Parsing>>) -> Result<()> {
        let chunk_rows = Arc::new(AtomicUsize::new(0));
        let (order, mut after) = match &scan.route {
            Route::Ordered(order, after) => (order, after.clone()),
            Route::Parts(parts) => {
                for part in parts {
                    self.assign(scan.query(part), &scan, &chunk_rows).await?;
                }
                return Ok(());
            }
        };
        let (mut number, mut last_width) = (None, 0_i64);
        loop {
            let rows = match chunk_rows.load(Relaxed) {
                0 => FIRST_RANGE_ROWS,
                rows => rows * CHUNKS_AHEAD * 2 / 3,
            };
            let [range, end] = scan.range(order, after.as_deref(), rows);
            self.assign(range, &scan, &chunk_rows).await?;
            let (mut outlet, _unread) = Outlet::new(&scan, &Arc::default());
            self.session.read(&end, &mut outlet).await?;
            if outlet.row == RowBuf::new() {
                return Ok(());
            }
            let last = outlet.row.as_row(&scan.table);
            after = Some(order.literals(last)?);

            // Finding the end of a range costs a pass over its keys. Numbers tend to go on as densely as they have.
            let mut key = last.key_columns().iter();
            let (Some((_, Value::Int(end))), None) = (key.next(), key.next()) else { continue };
            let Some(width) = number.replace(end).and_then(|start| end.checked_sub(start)) else { continue };
            let is_steady = std::mem::replace(&mut last_width, width).abs_diff(width) <= width.unsigned_abs() / 4;
            for _ in 0..if is_steady { GUESSED_RANGES } else { 0 } {
                let Some((start, end)) = number.and_then(|start| Some((start, start.checked_add(width)?))) else {
                    break;
                };
                let name = &order.columns[0].quoted;
                let range = format!("{} ORDER BY {name}", scan.query(&format!("{name} > {start} AND {name} <= {end}")));
                self.assign(range, &scan, &chunk_rows).await?;
                (number, after) = (Some(end), Some(vec![end.to_string()]));
            }
        }
    }

    async fn assign(&mut self, sql: String, scan: &Arc<Scan<S::Parsing>>, chunk_rows: &Arc<AtomicUsize>) -> Result<()> {
        let (outlet, pieces) = Outlet::new(scan, chunk_rows);
        self.ranges.send(Some(pieces)).await.map_err(|_| cut_short())?;
        match &self.jobs {
            Some(jobs) => jobs.send((sql, outlet)).await.map_err(|_| cut_short()),
            None => outlet.fill(&mut self.session, &sql).await.then_some(()).ok_or_else(cut_short),
        }
    }
}

#[async_trait]
impl Chunks for Readers {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        loop {
            match &mut self.range {
                Some(range) => match range.recv().await.transpose()? {
                    Some(None) => self.range = None,
                    Some(chunk) => return Ok(chunk),
                    None => break,
                },
                None => match self.ranges.recv().await {
                    Some(None) => return Ok(None),
                    Some(range) => self.range = range,
                    None => break,
                },
            }
        }
        let ended = tokio::time::timeout(LOOK_BEHIND, self.leader.join_next()).await;
        Err(ended.ok().flatten().and_then(|ended| ended.ok()?.err()).unwrap_or_else(cut_short))
    }
}
