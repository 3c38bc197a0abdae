//! What the tests share: servers, and waiting on conditions.

pub mod broker;
pub mod browser;
pub mod http;
pub mod kafka;
pub mod memory;
pub mod mysql;
pub mod postgres;
pub mod process;
pub mod proxy;
pub mod tls;
mod watchdog;

use std::time::{Duration, Instant};

/// How long any one wait may take on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// A setting that `tests/run` exports. Without it the test fails.
pub fn server_setting(name: &str) -> String {
    watchdog::watch();
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run the server tests through tests/run"))
}

/// Waits until `check` gives a value.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
