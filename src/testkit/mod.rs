//! The real actors on one thread, in virtual time, with a say in the fate of every message.
//!
//! ```
//! use tidemill::testkit::Simulation;
//! use tidemill::{Changefeed, Column, Runtime, Type, Value};
//!
//! let run = || {
//!     Simulation::run(7, async |simulation| {
//!         let shop = simulation.memory_source();
//!         let orders = shop.create_table("shop", "orders", [Column::key("id", Type::Int64)])?;
//!         let runtime = simulation.start(Runtime::builder().source("memory", shop.clone())).await?;
//!         runtime.create(Changefeed::new("orders", "memory://").sink("blackhole://")).await?;
//!         shop.transaction().insert(&orders, [Value::Int(1)]).commit()?;
//!         runtime.caught_up("orders").await?;
//!         runtime.shutdown().await.map(|()| simulation.trace())
//!     })
//! };
//! assert_eq!(run()?, run()?);
//! # Ok::<(), tidemill::Error>(())
//! ```

pub mod conformance;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use actix::{Arbiter, System};
use parking_lot::Mutex;

use crate::actor::{Blocking, Clock, Env, Transport};
pub use crate::actor::{Fate, Sent};
use crate::control::VolatileMetadata;
use crate::error::Result;
use crate::runtime::{Builder, Cast, Runtime, Stage, Thread};
use crate::source::MemorySource;
use crate::store::Medium;

/// Virtual time starts at 2000-01-01.
const START: Duration = Duration::from_secs(946_684_800);

type Judge = Box<dyn FnMut(&Sent<'_>) -> Fate + Send>;

/// A world in which the same seed and the same test give the same run, message for message.
pub struct Simulation {
    clock: Clock,
    wire: Arc<Mutex<Wire>>,
    random: Mutex<fastrand::Rng>,
}

#[derive(Default)]
struct Wire {
    trace: Vec<String>,
    judge: Option<Judge>,
}

impl Simulation {
    /// Runs a test. Tokio's timers are virtual inside it: time jumps whenever every task waits.
    ///
    /// # Panics
    /// If it is called from within an async runtime, or Tokio cannot start.
    pub fn run<T>(seed: u64, test: impl AsyncFnOnce(&Self) -> T) -> T {
        let tokio = || tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        System::with_tokio_rt(|| tokio().expect("a runtime without I/O needs nothing from the system")).block_on(
            async {
                let (clock, random) =
                    (Clock::new(Some(SystemTime::UNIX_EPOCH + START)), fastrand::Rng::with_seed(seed));
                test(&Self { clock, wire: Arc::default(), random: Mutex::new(random) }).await
            },
        )
    }

    /// A source whose commit times are virtual.
    pub fn memory_source(&self) -> MemorySource {
        MemorySource::with(self.clock, self.random.lock().u64(..))
    }

    /// Starts a runtime in this world. Its metadata and segments are in memory, whatever the builder says.
    pub async fn start(&self, builder: Builder) -> Result<Runtime> {
        builder.check()?;
        let (clock, wire) = (self.clock, self.wire.clone());
        let transport = Transport::tapped(move |sent| {
            let mut wire = wire.lock();
            let fate = wire.judge.as_mut().map_or(Fate::Deliver, |judge| judge(sent));
            // A message with rows in it is long, so the trace has its beginning and a checksum of the whole.
            let (head, checksum) =
                (&sent.json[..sent.json.floor_char_boundary(600)], crc32fast::hash(sent.json.as_bytes()));
            wire.trace.push(format!("{:?} {} > {} {fate:?} {checksum:08x} {head}", clock.now(), sent.from, sent.to));
            fate
        });
        let stage = Stage {
            env: Env::new(clock, transport, self.random.lock().fork()),
            id: "0".repeat(12),
            durable: true,
            metadata: Arc::new(VolatileMetadata),
            medium: Box::new(|_| Medium::Memory),
            thread: Box::new(|| Thread { handle: Arbiter::current(), own: false }),
            io: |_| Ok(Blocking::default()),
        };
        let (cast, runtime, closed) = Cast::assemble(builder, stage)?;
        actix::spawn(async move { closed.send_replace(Some(cast.perform().await)) });
        runtime.ready().await
    }

    /// Lets `judge` decide the fate of every message from now on.
    pub fn intercept(&self, judge: impl FnMut(&Sent<'_>) -> Fate + Send + 'static) {
        self.wire.lock().judge = Some(Box::new(judge));
    }

    /// Delivers every message from now on.
    pub fn heal(&self) {
        self.wire.lock().judge = None;
    }

    /// The virtual time since the simulation began.
    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    /// One line for each message so far: when, from whom to whom, its fate, and what it said.
    pub fn trace(&self) -> Vec<String> {
        self.wire.lock().trace.clone()
    }
}
