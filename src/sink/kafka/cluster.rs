//! What a sink's threads share: the settings, whether to go on, and how to wait for brokers that may be away.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::faults;
use super::reports::Reports;
use super::settings::Settings;
use super::vigil::Vigil;
use crate::error::{Error, Result};

/// How long a call into librdkafka may block before its thread looks up again.
pub(super) const SLICE: Duration = Duration::from_millis(100);
/// How long clients that serve only look-ups are kept for the next one.
pub(super) const LINGER: Duration = Duration::from_secs(1);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Cluster {
    pub settings: Settings,
    closed: AtomicBool,
    failure: OnceLock<Error>,
}

impl Cluster {
    pub fn new(settings: Settings) -> Self {
        Self { settings, closed: AtomicBool::new(false), failure: OnceLock::new() }
    }

    pub fn close(&self) {
        self.closed.store(true, Ordering::Release);
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    /// Ends the sink's use: every later call gets this error.
    pub fn fail(&self, error: Error) {
        let _ = self.failure.set(error);
    }

    pub fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(error) => Err(error.clone()),
            None if self.is_closed() => Err(faults::closed()),
            None => Ok(()),
        }
    }

    /// Repeats a client's request until it succeeds or fails for good, the look-up timeout ends, or the sink is closed.
    ///
    /// `attempt` is told how long it may block. That grows only while a broker is connected but slow, so that one
    /// that comes back is noticed at once.
    pub fn insist<T>(
        &self,
        client: &Client<Reports>,
        mut attempt: impl FnMut(Duration) -> Result<T, Code>,
    ) -> Result<T, Code> {
        let (deadline, mut timeout) = (Instant::now() + self.settings.lookup_timeout, SLICE);
        let mut vigil = Vigil::new(&self.settings, client);
        loop {
            let code = match attempt(timeout) {
                Ok(answer) => return Ok(answer),
                Err(code) => code,
            };
            let left = deadline.saturating_duration_since(Instant::now());
            if faults::is_final(code) || left.is_zero() || self.is_closed() || vigil.is_stranded() {
                return Err(code);
            }
            if code == Code::OperationTimedOut {
                timeout = (timeout * 2).min(left).max(SLICE);
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// The error for a request that failed. `action` reads like "write to topic orders".
    pub fn failed(&self, action: &str, code: Code) -> Error {
        faults::failed(&self.settings.brokers, action, code, None)
    }
}

/// Runs `work` on a thread of its own, in the caller's tracing span.
pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let span = tracing::Span::current();
    let spawned = std::thread::Builder::new().name(name.to_owned()).spawn(move || span.in_scope(work));
    spawned.map(drop).map_err(faults::no_resources)
}
