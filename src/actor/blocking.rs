//! Disk work, kept off the actors' threads. Jobs run one at a time, in the order given.

use std::io;

use crossbeam_channel::Sender;
use tokio::sync::oneshot;

type Job = Box<dyn FnOnce() + Send>;

/// A thread for blocking jobs, which ends with the last clone. The default has none and runs each job on the spot,
/// which suits work that only touches memory.
///
/// The queue has no bound of its own: each caller has a bounded number of jobs in flight.
#[derive(Clone, Default)]
pub(crate) struct Blocking(Option<Sender<Job>>);

impl Blocking {
    pub fn thread(name: String) -> io::Result<Self> {
        let (jobs, queue) = crossbeam_channel::unbounded::<Job>();
        std::thread::Builder::new().name(name).spawn(move || queue.into_iter().for_each(|job| job()))?;
        Ok(Self(Some(jobs)))
    }

    /// Queues the job at once, whether or not the result is awaited.
    pub fn run<T, F>(&self, job: F) -> impl Future<Output = io::Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> io::Result<T> + Send + 'static,
    {
        let (done, result) = oneshot::channel();
        let job = move || drop(done.send(job()));
        match &self.0 {
            Some(jobs) => drop(jobs.send(Box::new(job))),
            None => job(),
        }
        async move { result.await.unwrap_or_else(|_| Err(io::Error::other("the disk thread has ended"))) }
    }
}
