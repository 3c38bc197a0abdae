//! `stdout://`: one message per line.
//!
//! A thread of its own encodes and writes, so a full pipe holds up no node. Nobody joins that thread, so a full pipe
//! does not keep the process from exiting either. Its queue holds only batches, which the memory quota bounds.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::{Batch, Sink, SinkContext};
use crate::codec::{Encoder, Format, Origin};
use crate::error::{Error, ErrorKind, Result};

/// Lines are written once they fill a pipe's usual buffer.
const CHUNK_BYTES: usize = 64 << 10;

pub(crate) fn sink(context: &SinkContext) -> Result<impl Sink + use<>> {
    Ok(Stdout::new(local_encoder(context)?, || io::stdout().lock()))
}

impl SinkContext {
    pub(super) fn origin(&self) -> Origin<'_> {
        Origin::new(&self.uri, &self.changefeed, &self.source_scheme, &self.source_database)
    }
}

/// The encoder for a sink whose URI names a format and nothing else.
pub(super) fn local_encoder(context: &SinkContext) -> Result<Encoder> {
    let uri = &context.uri;
    uri.allow_params(Format::PARAMS)?;
    if !uri.hosts().is_empty() || !uri.path().is_empty() {
        let scheme = uri.scheme();
        let remedy = format!("write it as {scheme}:// or {scheme}://?protocol=debezium");
        return Err(Error::config(format!("{scheme}:// takes no host or path"), remedy));
    }
    Ok(Encoder::new(Format::of(uri, context.options.protocol.as_deref())?, context.origin()))
}

struct Stdout<L> {
    queue: Sender<Batch>,
    closed: Arc<AtomicBool>,
    /// The thread's part, until the first batch starts it.
    unstarted: Mutex<Option<Printer<L>>>,
}

struct Printer<L> {
    queue: Receiver<Batch>,
    closed: Arc<AtomicBool>,
    encoder: Encoder,
    /// Gives the output, which no other printer can write to until it is dropped.
    lock: L,
    lines: Vec<u8>,
}

impl<L> Stdout<L> {
    fn new(encoder: Encoder, lock: L) -> Self {
        let ((sender, queue), closed) = (crossbeam_channel::unbounded(), Arc::<AtomicBool>::default());
        let printer = Printer { queue, closed: closed.clone(), encoder, lock, lines: Vec::new() };
        Self { queue: sender, closed, unstarted: Mutex::new(Some(printer)) }
    }
}

#[async_trait]
impl<L: Fn() -> W + Send + 'static, W: Write> Sink for Stdout<L> {
    async fn write(&self, batch: Batch) -> Result<()> {
        let stopped = |cause| Error::new(ErrorKind::Interrupted, cause, "if it persists, check the limit on threads");
        if let Some(printer) = self.unstarted.lock().take() {
            let thread = std::thread::Builder::new().name("tidemill-stdout".into()).spawn(|| printer.run());
            thread.map_err(|error| stopped(format!("cannot start the thread for standard output: {error}")))?;
        }
        self.queue.send(batch).map_err(|_| stopped("the thread for standard output has stopped".into()))
    }

    /// A slow reader is lag.
    fn patience(&self) -> Option<Duration> {
        None
    }

    async fn close(&self) {
        self.closed.store(true, Ordering::Release);
    }
}

impl<L: Fn() -> W, W: Write> Printer<L> {
    fn run(mut self) {
        // After a failure nothing more is written: it would follow a hole, or half a line.
        let mut failure = None;
        while let Ok(batch) = self.queue.recv() {
            match failure.take().map_or_else(|| self.print(&batch), Err) {
                Ok(true) => batch.ack(),
                Ok(false) => drop(batch),
                Err(error) => batch.fail(failure.insert(error).clone()),
            }
        }
    }

    /// False if the batch was given up.
    fn print(&mut self, batch: &Batch) -> Result<bool> {
        self.encoder.start_batch();
        for change in batch.changes() {
            if self.encoder.value(change, &mut self.lines) {
                self.lines.push(b'\n');
            }
            if self.lines.len() >= CHUNK_BYTES && !self.flush(batch)? {
                return Ok(false);
            }
        }
        self.flush(batch)
    }

    fn flush(&mut self, batch: &Batch) -> Result<bool> {
        let mut output = (self.lock)();
        // Asked under the lock, so that these lines cannot follow those of a writer that has taken the span over.
        let is_wanted = batch.is_current() && !self.closed.load(Ordering::Acquire);
        let written = if is_wanted { write_fully(&mut output, &self.lines) } else { Ok(()) };
        Encoder::recycle(&mut self.lines);
        written.map(|()| is_wanted).map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
                Error::new(ErrorKind::OutputClosed, "standard output was closed", "keep its reader running")
            }
            _ => Error::data(format!("cannot write to standard output: {error}"), "check where it leads, then resume"),
        })
    }
}

/// Writes and flushes, also where the parent process has left the output non-blocking.
fn write_fully(output: &mut impl Write, mut bytes: &[u8]) -> io::Result<()> {
    loop {
        let step = if bytes.is_empty() { output.flush().map(|()| None) } else { output.write(bytes).map(Some) };
        match step {
            Ok(None) => return Ok(()),
            Ok(Some(0)) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(Some(count)) => bytes = bytes.get(count..).unwrap_or_default(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => std::thread::sleep(Duration::from_millis(2)),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, PipeReader, PipeWriter};

    use parking_lot::MutexGuard;

    use super::*;
    use crate::codec::testing::{Feeder, context};

    struct Locked(MutexGuard<'static, PipeWriter>);

    impl Write for Locked {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            // Short and refused writes, as a non-blocking pipe makes them.
            match fastrand::u8(..50) {
                0 => Err(io::ErrorKind::WouldBlock.into()),
                _ => self.0.write(&bytes[..bytes.len().min(5000)]),
            }
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    /// Sinks that share one pipe.
    fn piped<const N: usize>() -> ([impl Sink; N], PipeReader) {
        let (reader, writer) = io::pipe().unwrap();
        let writer: &Mutex<_> = Box::leak(Box::new(Mutex::new(writer)));
        let sink = |()| Stdout::new(local_encoder(&context("stdout://")).unwrap(), || Locked(writer.lock()));
        ([(); N].map(sink), reader)
    }

    fn ids(reader: PipeReader) -> impl Iterator<Item = i64> {
        let id = |line: String| line.parse::<serde_json::Value>().unwrap()["key"]["id"].as_i64().unwrap();
        BufReader::new(reader).lines().map(move |line| id(line.unwrap()))
    }

    #[tokio::test]
    async fn a_full_pipe_blocks_no_caller_and_lines_never_interleave() {
        let ((sinks, reader), mut feeders) = (piped::<2>(), [Feeder::new(), Feeder::new()]);
        sinks[0].write(feeders[0].batch(0..2000, "a")).await.unwrap();
        sinks[1].write(feeders[1].batch(2000..4000, "b")).await.unwrap();
        assert!(feeders.iter().all(|feeder| !feeder.prefix.is_settled()));
        let (first, second): (Vec<_>, Vec<_>) = ids(reader).take(4000).partition(|&id| id < 2000);
        assert_eq!([first, second].concat(), Vec::from_iter(0..4000));
        for feeder in &mut feeders {
            assert_eq!((feeder.settle().await, feeder.acked), (None, 1));
        }
    }

    #[tokio::test]
    async fn superseded_batches_and_those_after_close_are_not_printed() {
        let ([closed, open], reader) = piped();
        let (mut old, mut new) = (Feeder::new(), Feeder::new());
        closed.close().await;
        closed.write(old.batch([1], "x")).await.unwrap();
        assert_eq!((old.settle().await, old.acked), (None, 0));
        open.write(old.batch([2], "x")).await.unwrap();
        open.write(new.batch([3], "x")).await.unwrap();
        assert_eq!(ids(reader).next(), Some(3));
    }

    #[tokio::test]
    async fn a_closed_pipe_is_named_as_such() {
        let (([sink], reader), mut feeder) = (piped(), Feeder::new());
        drop(reader);
        sink.write(feeder.batch([1], "x")).await.unwrap();
        assert_eq!((feeder.settle().await.unwrap().kind(), feeder.acked), (ErrorKind::OutputClosed, 0));
    }

    #[test]
    fn the_uri_takes_only_a_protocol() {
        for uri in ["stdout://file.json", "stdout:///file.json", "stdout://?protocl=json", "stdout://?protocol=avro"] {
            assert_eq!(sink(&context(uri)).err().unwrap().kind(), ErrorKind::Config);
        }
    }
}
