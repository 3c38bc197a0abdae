//! The write fence, for a target inside this process.

use super::sync::Mutex;
use crate::change::Epoch;

/// Admits only the highest epoch that it has seen. Once [`raise`](Self::raise) returns, no write of a lower
/// epoch is running or will run.
#[derive(Default)]
pub(crate) struct Fence(Mutex<Epoch>);

impl Fence {
    pub fn raise(&self, epoch: Epoch) {
        let mut current = self.0.lock();
        *current = epoch.max(*current);
    }

    /// Runs `write` unless a higher epoch has been raised. It must be short: it holds the lock.
    pub fn admit<T>(&self, epoch: Epoch, write: impl FnOnce() -> T) -> Option<T> {
        let current = self.0.lock();
        (*current <= epoch).then(write)
    }
}
