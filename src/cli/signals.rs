//! The outside events that end a run.

use rustix::event::{PollFd, PollFlags, poll};
use tidemill::{Error, ErrorKind, Result, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::unavailable;

pub const RUN_AGAIN: &str = "run it again; it resumes from its checkpoint";

pub fn interrupted(cause: &str) -> Error {
    Error::new(ErrorKind::Interrupted, cause, RUN_AGAIN)
}

pub struct Signals([Signal; 2]);

impl Signals {
    pub fn new() -> Result<Self> {
        let watch = |kind| signal(kind).map_err(|error| unavailable("watch for signals", &error));
        Ok(Self([watch(SignalKind::interrupt())?, watch(SignalKind::terminate())?]))
    }

    /// Shuts the runtime down, unless another signal comes first.
    pub async fn shut_down(&mut self, runtime: &Runtime) -> Result<()> {
        tokio::select! {
            stopped = runtime.shutdown() => stopped,
            () = self.next() => Err(interrupted("interrupted again, before the checkpoint was stored")),
        }
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

/// Ends when standard output is a pipe whose reader has gone, even if there is nothing to write.
pub async fn output_closed() {
    // With no events asked for, only an error or a hang-up ends the wait.
    let wait = || rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&std::io::stdout(), PollFlags::empty())], None));
    if !matches!(tokio::task::spawn_blocking(wait).await, Ok(Ok(1))) {
        std::future::pending().await
    }
}
