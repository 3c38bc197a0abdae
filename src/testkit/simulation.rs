//! A runtime on one thread, in virtual time, with a say in the fate of every message.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use actix::{Arbiter, System};
use parking_lot::Mutex;

use crate::actor::{Actors, Blocking, Clock, Env, Fate, Sent};
use crate::control::VolatileMetadata;
use crate::error::Result;
use crate::runtime::{Builder, Cast, Runtime, Stage, Thread, Wings};
use crate::source::MemorySource;
use crate::store::Medium;

/// Virtual time starts at 2000-01-01.
const START: Duration = Duration::from_secs(946_684_800);

type Judge = Box<dyn FnMut(&Sent<'_>) -> Fate + Send>;

/// A world in which the same seed and the same test give the same run, message for message.
pub struct Simulation {
    pub(super) clock: Clock,
    wire: Arc<Mutex<Wire>>,
    random: Mutex<fastrand::Rng>,
}

#[derive(Default)]
struct Wire {
    trace: Option<Vec<String>>,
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
        self.start_among(&Actors::default(), builder).await
    }

    pub(super) async fn start_among(&self, actors: &Actors, builder: Builder) -> Result<Runtime> {
        builder.check()?;
        let (clock, wire, recording) = (self.clock, self.wire.clone(), self.wire.lock().trace.is_some());
        let transport = actors.tapped(recording, move |sent| {
            let Wire { trace, judge } = &mut *wire.lock();
            let fate = judge.as_mut().map_or(Fate::Deliver, |judge| judge(sent));
            if let Some(trace) = trace {
                // A message with rows in it is long, so the trace has its beginning and a checksum of the whole.
                let json = sent.json();
                let (head, checksum) = (&json[..json.floor_char_boundary(1000)], crc32fast::hash(json.as_bytes()));
                trace.push(format!("{:?} {} > {} {fate:?} {checksum:08x} {head}", clock.now(), sent.from, sent.to));
            }
            fate
        });
        let stage = Stage {
            env: Env::new(clock, transport, self.random.lock().fork()),
            id: "0".repeat(12),
            durable: true,
            tenure: Default::default(),
            metadata: Arc::new(VolatileMetadata),
            medium: Box::new(|_| Medium::Memory),
            thread: Box::new(|| Thread { handle: Arbiter::current(), own: false }),
            io: |_| Ok(Blocking::default()),
        };
        let (runtime, wings) = Wings::new(stage.id.clone(), clock);
        let cast = Cast::assemble(builder, stage, wings.clone())?;
        actix::spawn(async move { wings.close(cast.perform().await.unwrap_or(Ok(()))) });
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

    /// Keeps a [`trace`](Self::trace) from now on. In runtimes that start later, each message between nodes is also
    /// rebuilt from its JSON, as it would be on a network. Neither changes the run.
    pub fn record(&self) {
        self.wire.lock().trace.get_or_insert_default();
    }

    /// One line for each message since [`record`](Self::record): when, from whom to whom, its fate, and what it said.
    pub fn trace(&self) -> Vec<String> {
        self.wire.lock().trace.clone().unwrap_or_default()
    }
}
