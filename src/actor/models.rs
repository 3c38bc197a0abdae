//! Loom models of the shared cells. The cells' own source files are compiled here a second time, against loom's
//! primitives, so the models check the code that ships and need no special build.
#![expect(clippy::duplicate_mod, dead_code, reason = "each model uses only part of its cell")]

#[path = "budget.rs"]
mod budget;
#[path = "fence.rs"]
mod fence;
#[path = "prefix.rs"]
mod prefix;

mod sync {
    pub use loom::sync::{Arc, atomic};

    #[derive(Default)]
    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}

use std::task::{Context, Poll, Wake, Waker};

use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use loom::thread;
use sync::Arc;

use crate::change::{Epoch, Position, Version};

fn end(offset: u64) -> Version {
    Version::end_of(Position::at(offset))
}

#[test]
fn the_last_bytes_are_granted_once_and_come_back() {
    loom::model(|| {
        let budget = budget::Budget::new(10);
        let shared = budget.clone();
        let rival = thread::spawn(move || shared.try_take(6));
        let mine = budget.try_take(6);
        let theirs = rival.join().unwrap();
        assert_ne!(mine.is_some(), theirs.is_some());
        drop((mine, theirs));
        assert_eq!(budget.used(), 0);
    });
}

#[test]
fn a_fenced_writer_never_writes_after_its_successor() {
    loom::model(|| {
        let (fence, last_writer) = (Arc::new(fence::Fence::default()), Arc::new(AtomicU64::new(0)));
        let shared = (fence.clone(), last_writer.clone());
        let old = thread::spawn(move || shared.0.admit(Epoch(1), || shared.1.store(1, Ordering::Relaxed)));
        fence.raise(Epoch(2));
        assert!(fence.admit(Epoch(2), || last_writer.store(2, Ordering::Relaxed)).is_some());
        old.join().unwrap();
        assert_eq!(last_writer.load(Ordering::Relaxed), 2);
    });
}

#[test]
fn the_prefix_never_passes_a_dropped_batch() {
    loom::model(|| {
        let prefix = prefix::AckedPrefix::new();
        let [first, second, third] = [1, 2, 3].map(|offset| prefix.issue(end(offset)));
        let threads = [thread::spawn(move || drop(second)), thread::spawn(move || third.ack())];
        first.ack();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        let expected = prefix::Outcome { acked: Some(end(1)), error: None, ended: true };
        assert_eq!(prefix.poll(&mut Context::from_waker(Waker::noop())), Poll::Ready(expected));
    });
}

#[test]
fn no_acknowledgement_goes_unnoticed() {
    struct Flag(AtomicBool);
    impl Wake for Flag {
        fn wake(self: std::sync::Arc<Self>) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    loom::model(|| {
        let prefix = prefix::AckedPrefix::new();
        let ticket = prefix.issue(end(1));
        let sink = thread::spawn(move || ticket.ack());
        let woken = std::sync::Arc::new(Flag(AtomicBool::new(false)));
        let seen = prefix.poll(&mut Context::from_waker(&woken.clone().into())).is_ready();
        sink.join().unwrap();
        assert!(seen || woken.0.load(Ordering::Relaxed));
    });
}
