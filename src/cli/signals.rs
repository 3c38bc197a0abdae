//! The outside events that end a run.

use rustix::event::{PollFd, PollFlags, poll};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals([Signal; 2]);

impl Signals {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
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
