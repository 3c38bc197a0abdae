//! Byte budgets. Bytes are held by a [`Permit`] and return when it drops, on any thread, so none can leak.

use super::sync::Arc;
use super::sync::atomic::{AtomicUsize, Ordering};

/// A count of bytes in use, and the limit that [`try_take`](Self::try_take) keeps to.
#[derive(Clone, Debug)]
pub(crate) struct Budget {
    limit: usize,
    used: Arc<AtomicUsize>,
}

/// Bytes taken from a budget. The default holds none.
#[derive(Debug, Default)]
pub(crate) struct Permit(Option<(Arc<AtomicUsize>, usize)>);

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: Arc::new(AtomicUsize::new(0)) }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Acquire)
    }

    /// Takes the bytes if they fit.
    pub fn try_take(&self, bytes: usize) -> Option<Permit> {
        let fits = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= self.limit);
        self.used.fetch_update(Ordering::AcqRel, Ordering::Acquire, fits).ok()?;
        Some(Permit(Some((self.used.clone(), bytes))))
    }

    /// Takes the bytes even past the limit: for what has already arrived, and for the oldest block.
    pub fn take(&self, bytes: usize) -> Permit {
        self.used.fetch_add(bytes, Ordering::AcqRel);
        Permit(Some((self.used.clone(), bytes)))
    }
}

impl Permit {
    /// Takes over the bytes of another permit. One from another budget is released instead.
    pub fn absorb(&mut self, mut other: Self) {
        match (&mut self.0, &mut other.0) {
            (Some((mine, bytes)), Some((theirs, more))) if Arc::ptr_eq(mine, theirs) => *bytes += std::mem::take(more),
            (None, _) => *self = other,
            _ => {}
        }
    }

    /// Gives its bytes back. The result takes them again, even past the limit.
    pub fn lapse(&mut self) -> impl FnOnce() -> Self + use<> {
        let held = self.0.take().inspect(|(used, bytes)| _ = used.fetch_sub(*bytes, Ordering::AcqRel));
        move || Self(held.inspect(|(used, bytes)| _ = used.fetch_add(*bytes, Ordering::AcqRel)))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some((used, bytes)) = &self.0 {
            used.fetch_sub(*bytes, Ordering::AcqRel);
        }
    }
}
