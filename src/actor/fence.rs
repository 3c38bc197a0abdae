//! The write fence, for a target inside this process.

use super::sync::Mutex;
use crate::actor::Tenure;
use crate::change::Epoch;

/// Admits only the highest epoch that it has seen. Once [`raise`](Self::raise) returns, no write of a lower
/// epoch is running or will run. Nor does it admit any once the process's tenure has run out.
#[derive(Default)]
pub(crate) struct Fence(Mutex<Epoch>, Tenure);

impl Fence {
    pub fn new(tenure: Tenure) -> Self {
        Self(Mutex::default(), tenure)
    }

    pub fn raise(&self, epoch: Epoch) {
        let mut current = self.0.lock();
        *current = epoch.max(*current);
    }

    /// Runs `write` unless a higher epoch has been raised. It must be short: it holds the lock.
    pub fn admit<T>(&self, epoch: Epoch, write: impl FnOnce() -> T) -> Option<T> {
        let current = self.0.lock();
        (*current <= epoch && self.1.is_held()).then(write)
    }
}
