//! The acknowledged prefix: batches are acknowledged on any thread and in any order, and only an unbroken run
//! from the first one counts.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use super::sync::{Arc, Mutex};
use crate::change::Version;
use crate::error::Error;

/// The dispatcher's end of one round of deliveries. The round is over when a ticket is lost or this is dropped.
pub(crate) struct AckedPrefix(Arc<Mutex<State>>);

/// A batch's end. Dropping it unacknowledged ends the round.
pub(crate) struct Ticket {
    state: Option<Arc<Mutex<State>>>,
    number: usize,
}

/// What happened since the dispatcher last looked.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Outcome {
    /// The end of the prefix, if it grew.
    pub acked: Option<Version>,
    /// A ticket failed.
    pub error: Option<Error>,
    /// A ticket was lost and all before it are acknowledged, so the prefix is final.
    pub ended: bool,
}

#[derive(Default)]
struct State {
    /// The number of the first ticket in `pending`.
    first: usize,
    /// Where each ticket's batch ends, and whether it is acknowledged.
    pending: VecDeque<(Version, bool)>,
    /// The first ticket that can no longer count.
    lost: Option<usize>,
    news: Outcome,
    waker: Option<Waker>,
}

impl State {
    fn lose(&mut self, number: usize) {
        self.lost = Some(self.lost.map_or(number, |lost| lost.min(number)));
    }
}

impl AckedPrefix {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State::default())))
    }

    /// The ticket for the next batch, which ends at `end`.
    pub fn issue(&self, end: Version) -> Ticket {
        let mut state = self.0.lock();
        let number = state.first + state.pending.len();
        state.pending.push_back((end, false));
        Ticket { state: Some(self.0.clone()), number }
    }

    /// Whether every ticket so far is acknowledged, and [`poll`](Self::poll) has said so.
    pub fn is_settled(&self) -> bool {
        let state = self.0.lock();
        state.pending.is_empty() && state.news.acked.is_none()
    }

    /// The end of the prefix, if it grew since the last look.
    pub fn take_acked(&self) -> Option<Version> {
        self.0.lock().news.acked.take()
    }

    /// Whether a ticket was lost, so that no later one can count.
    pub fn is_broken(&self) -> bool {
        self.0.lock().lost.is_some()
    }

    pub fn poll(&self, cx: &mut Context<'_>) -> Poll<Outcome> {
        let mut state = self.0.lock();
        state.news.ended = state.lost == Some(state.first);
        if state.news == Outcome::default() {
            state.waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(std::mem::take(&mut state.news))
    }
}

impl Drop for AckedPrefix {
    fn drop(&mut self) {
        self.0.lock().lose(0);
    }
}

impl Ticket {
    /// Whether its acknowledgement can still count. If not, its changes will be delivered again.
    pub fn is_current(&self) -> bool {
        self.state.as_ref().is_some_and(|state| state.lock().lost.is_none_or(|lost| self.number < lost))
    }

    pub fn ack(mut self) {
        self.finish(|state, number| {
            state.pending[number - state.first].1 = true;
            while let Some((end, _)) = state.pending.pop_front_if(|(_, acked)| *acked) {
                state.first += 1;
                state.news.acked = Some(end);
            }
        });
    }

    pub fn fail(mut self, error: Error) {
        self.finish(|state, number| {
            state.lose(number);
            state.news.error.get_or_insert(error);
        });
    }

    fn finish(&mut self, change: impl FnOnce(&mut State, usize)) {
        let Some(shared) = self.state.take() else { return };
        let waker = {
            let mut state = shared.lock();
            change(&mut state, self.number);
            state.waker.take()
        };
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.finish(State::lose);
    }
}
