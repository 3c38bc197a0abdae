//! The runtime on real threads, clocks and files: one thread for the control plane, one for the Readers, and one
//! for each node. None belongs to the host, so the host may use any async runtime, actix included.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use actix::{Arbiter, System};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::builder::Builder;
use super::cast::{Cast, Stage, Thread};
use super::{Runtime, Wings};
use crate::actor::{Blocking, Clock, Env, Tenure, Transport};
use crate::control::{DataDir, Lock, Metadata, VolatileMetadata};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::NodeId;
use crate::store::Medium;

/// How long a shutdown waits for a thread that a source or sink keeps blocked.
const JOIN_LIMIT: Duration = Duration::from_secs(5);

/// Where the actors keep things.
pub(super) struct Site {
    pub id: String,
    pub durable: bool,
    pub tenure: Tenure,
    pub metadata: Arc<dyn Metadata>,
    pub medium: Box<dyn Fn(NodeId) -> Medium + Send + Sync>,
}

/// Tells `start` how it went, once.
pub(super) struct Started(Option<oneshot::Sender<Result<Runtime>>>);

impl Started {
    pub fn tell(&mut self, outcome: Result<Runtime>) {
        drop(self.0.take().map(|sender| sender.send(outcome)));
    }
}

/// Runs `main` on a thread of its own, and waits until that has something to tell.
pub(super) async fn launch(main: impl FnOnce(&mut Started) -> Result<()> + Send + 'static) -> Result<Runtime> {
    let (sender, runtime) = oneshot::channel();
    let main = move || {
        let mut started = Started(Some(sender));
        main(&mut started).unwrap_or_else(|error| started.tell(Err(error)));
    };
    std::thread::Builder::new().name("tidemill".to_owned()).spawn(main).map_err(no_thread)?;
    runtime.await.unwrap_or_else(|_| Err(no_thread(io::Error::other("it ended at once"))))
}

/// The life of a runtime that has no rivals: on a data directory, or on nothing.
pub(super) fn run_alone(builder: Builder, folder: Option<&Path>, started: &mut Started) -> Result<()> {
    let (site, lock) = open(folder)?;
    let (runtime, wings) = Wings::new(site.id.clone(), Clock::new(None));
    let outcome = perform(builder, site, wings.clone(), || started.tell(Ok(runtime)))?;
    drop(lock);
    wings.close(outcome.unwrap_or(Ok(())));
    Ok(())
}

fn open(folder: Option<&Path>) -> Result<(Site, Option<Lock>)> {
    let (id, tenure) = (new_id(), Tenure::default());
    let Some(path) = folder else {
        let (metadata, medium) = (Arc::new(VolatileMetadata), Box::new(|_| Medium::Unnamed(std::env::temp_dir())));
        return Ok((Site { id, durable: false, tenure, metadata, medium }, None));
    };
    let (folder, lock) = DataDir::open(path, id).map(|(folder, lock)| (Arc::new(folder), lock))?;
    let (id, metadata) = (folder.id().to_owned(), folder.clone());
    let medium = Box::new(move |node| Medium::Folder(folder.store_folder(node)));
    Ok((Site { id, durable: true, tenure, metadata, medium }, Some(lock)))
}

/// The generator's own seed is only the time and the thread, which two containers can share.
fn random() -> fastrand::Rng {
    fastrand::Rng::with_seed(std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()))
}

pub(super) fn new_id() -> String {
    format!("{:012x}", random().u64(..1 << 48))
}

/// Runs the control plane on this thread, and the rest on threads of their own, until all have ended. It fails if they
/// could not be started, and otherwise gives what [`Cast::perform`] does.
pub(super) fn perform(
    builder: Builder,
    site: Site,
    wings: Wings,
    started: impl FnOnce(),
) -> Result<Option<Result<()>>> {
    let (system, threads) = (System::new(), Arc::<Mutex<Vec<Arbiter>>>::default());
    let (Site { id, durable, tenure, metadata, medium }, made) = (site, threads.clone());
    let outcome = system.block_on(async {
        let transport = builder.hooks.transport.as_ref().map_or_else(Transport::default, |make| make());
        let stage = Stage {
            env: Env::new(Clock::new(None), transport, random()),
            id,
            durable,
            tenure,
            metadata,
            medium,
            thread: Box::new(move || {
                let thread = Arbiter::new();
                let handle = thread.handle();
                made.lock().push(thread);
                Thread { handle, own: true }
            }),
            io: |name| Blocking::thread(name).map_err(no_thread),
        };
        let cast = Cast::assemble(builder, stage, wings)?;
        started();
        Ok(cast.perform().await)
    });
    drop(system);
    join(std::mem::take(&mut threads.lock()));
    outcome
}

fn join(threads: Vec<Arbiter>) {
    for thread in &threads {
        thread.stop();
    }
    let (joined, all_joined) = crossbeam_channel::bounded::<()>(0);
    let waiter = std::thread::Builder::new().spawn(move || {
        threads.into_iter().for_each(|thread| drop(thread.join()));
        drop(joined);
    });
    if waiter.is_ok() {
        let _ = all_joined.recv_timeout(JOIN_LIMIT);
    }
}

pub(super) fn no_thread(error: io::Error) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("cannot start a thread: {error}"),
        "raise the limits on threads and open files",
    )
}
