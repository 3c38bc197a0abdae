//! A process's right to act for its cluster, which runs out unless it is renewed.

use std::time::Instant;

use tokio::sync::watch;

/// The default is that of a process which has no rivals, and never ends.
#[derive(Clone, Default)]
pub(crate) struct Tenure {
    /// Rises with each takeover. It is 0 where there are none.
    pub term: u32,
    /// It has ended once the sender is gone.
    deadline: Option<watch::Receiver<Instant>>,
}

impl Tenure {
    /// The sender puts the end off, and brings it about by being dropped.
    #[cfg(feature = "postgres")]
    pub fn until(term: u32, deadline: Instant) -> (Self, watch::Sender<Instant>) {
        let (sender, receiver) = watch::channel(deadline);
        (Self { term, deadline: Some(receiver) }, sender)
    }

    /// It goes by the clock, so a process that was frozen finds it gone before any of its threads has noticed.
    pub fn is_held(&self) -> bool {
        self.deadline.as_ref().is_none_or(|it| it.has_changed().is_ok() && Instant::now() < *it.borrow())
    }

    pub async fn ended(&self) {
        let Some(mut deadline) = self.deadline.clone() else { return std::future::pending().await };
        while deadline.changed().await.is_ok() {}
    }
}
