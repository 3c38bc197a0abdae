//! All that an actor may use besides its messages. A simulation passes in its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::clock::Clock;
use super::meter::Meter;
use super::transport::Transport;

/// The clock, the transport, ids and randomness of one runtime.
#[derive(Clone)]
pub(crate) struct Env(Arc<Shared>, Meter);

struct Shared {
    clock: Clock,
    transport: Transport,
    last_id: AtomicU64,
    random: Mutex<fastrand::Rng>,
}

impl Env {
    pub fn new(clock: Clock, transport: Transport, random: fastrand::Rng) -> Self {
        Self(
            Arc::new(Shared { clock, transport, last_id: AtomicU64::new(0), random: Mutex::new(random) }),
            Meter::default(),
        )
    }

    /// The same with a meter of its own, which the actors that get it share with their children.
    pub fn metered(&self) -> Self {
        Self(self.0.clone(), Meter::default())
    }

    pub fn meter(&self) -> &Meter {
        &self.1
    }

    pub fn clock(&self) -> &Clock {
        &self.0.clock
    }

    pub fn transport(&self) -> &Transport {
        &self.0.transport
    }

    /// A number above all that came before it in this runtime.
    pub fn next_id(&self) -> u64 {
        self.0.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// A generator of its own for the caller.
    pub fn random(&self) -> fastrand::Rng {
        self.0.random.lock().fork()
    }
}
