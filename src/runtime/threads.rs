//! The runtime on real threads, clocks and files: one thread for the control plane, one for the Readers, and one
//! for each node. None belongs to the host, so the host may use any async runtime, actix included.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use actix::{Arbiter, System};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Runtime;
use super::builder::{Builder, Home};
use super::cast::{Cast, Closed, Stage, Thread};
use crate::actor::{Blocking, Clock, Env, Transport};
use crate::control::{DataDir, Lock, Metadata, VolatileMetadata};
use crate::error::{Error, ErrorKind, Result};
use crate::store::Medium;

/// How long a shutdown waits for a thread that a source or sink keeps blocked.
const JOIN_LIMIT: Duration = Duration::from_secs(5);

pub(super) async fn start(builder: Builder, home: Home) -> Result<Runtime> {
    let (started, runtime) = oneshot::channel();
    let control = move || {
        let system = System::new();
        let threads = Arc::<Mutex<Vec<Arbiter>>>::default();
        let ended = system.block_on(async {
            let (cast, runtime, closed, lock) = match assemble(builder, &home, threads.clone()) {
                Ok(parts) => parts,
                Err(error) => {
                    let _ = started.send(Err(error));
                    return None;
                }
            };
            let _ = started.send(Ok(runtime));
            Some((cast.perform().await, closed, lock))
        });
        drop(system);
        join(std::mem::take(&mut threads.lock()));
        if let Some((outcome, closed, lock)) = ended {
            drop(lock);
            closed.send_replace(Some(outcome));
        }
    };
    std::thread::Builder::new().name("tidemill".to_owned()).spawn(control).map_err(no_thread)?;
    runtime.await.unwrap_or_else(|_| Err(no_thread(io::Error::other("it ended at once"))))
}

fn assemble(
    builder: Builder,
    home: &Home,
    threads: Arc<Mutex<Vec<Arbiter>>>,
) -> Result<(Cast, Runtime, Closed, Option<Lock>)> {
    // The generator's own seed is only the time and the thread, which two containers can share.
    let mut random = fastrand::Rng::with_seed(std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()));
    let new_id = format!("{:012x}", random.u64(..1 << 48));
    let (folder, lock) = match home {
        Home::Folder(path) => {
            DataDir::open(path, new_id.clone()).map(|(folder, lock)| (Some(Arc::new(folder)), Some(lock)))?
        }
        Home::Ephemeral => (None, None),
    };
    let transport = builder.hooks.transport.as_ref().map_or_else(Transport::default, |make| make());
    let stage = Stage {
        env: Env::new(Clock::new(None), transport, random),
        id: folder.as_ref().map_or(new_id, |folder| folder.id().to_owned()),
        durable: folder.is_some(),
        metadata: folder.clone().map_or(Arc::new(VolatileMetadata) as Arc<dyn Metadata>, |folder| folder),
        medium: Box::new(move |node| {
            folder.as_ref().map_or(Medium::Unnamed, |folder| Medium::Folder(folder.store_folder(node)))
        }),
        thread: Box::new(move || {
            let thread = Arbiter::new();
            let handle = thread.handle();
            threads.lock().push(thread);
            Thread { handle, own: true }
        }),
        io: |name| Blocking::thread(name).map_err(no_thread),
    };
    Cast::assemble(builder, stage).map(|(cast, runtime, closed)| (cast, runtime, closed, lock))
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

fn no_thread(error: io::Error) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("cannot start a thread: {error}"),
        "raise the limits on threads and open files",
    )
}
