//! The embedding API: a builder, the handle that it gives, and a subscription's stream of batches.

mod batches;
mod builder;
mod cast;
mod hooks;
mod observing;
mod placement;
#[cfg(feature = "postgres")]
mod replica;
mod seat;
mod threads;

use std::rc::Rc;
use std::sync::Arc;

pub use batches::Batches;
pub use builder::Builder;
#[cfg(feature = "testkit")]
pub(crate) use cast::{Cast, Stage, Thread};
pub use placement::Destination;
pub(crate) use seat::Wings;
use seat::{Order, Seat};
use tokio::sync::{oneshot, watch};

use crate::actor::Caller;
use crate::advice::Advice;
use crate::change::{Position, Version};
use crate::config::{Changefeed, Request};
use crate::control::{Board, Coordinator, Hub, Skip};
use crate::error::{Error, ErrorKind, Result};
use crate::sink::stream::StreamSink;

/// A running Tidemill. Clones are cheap and control the same one, from any thread and any async runtime.
///
/// The actors run on threads of their own. Dropping the last handle and the last [`Batches`] shuts them down in the
/// background; [`shutdown`](Self::shutdown) also waits for that.
#[derive(Clone)]
pub struct Runtime(Arc<Inner>);

pub(crate) struct Inner {
    id: String,
    seat: watch::Sender<Seat>,
    board: Arc<Board>,
    /// Set, or dropped, to ask for the shutdown.
    closing: watch::Sender<bool>,
    /// How the shutdown went, once every thread has ended and the data directory is free.
    closed: watch::Receiver<Option<Result<()>>>,
}

impl Runtime {
    /// Starts to describe a runtime.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The id of the data directory, or of the cluster. It is in the names of the objects that this runtime makes on a source.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// Creates a changefeed that has a sink, or resumes the stored one with its id, even if that is paused or failed.
    ///
    /// When it returns, every later commit will be delivered, as changes or in the rows of a copy. A stored changefeed may get new credentials, settings
    /// and tables; another source or sink is refused.
    ///
    /// On a replica that [stands by](Builder::metadata_uri) it returns at once, and takes effect at the takeover. If it is
    /// refused then, that is only logged; wait for [`activated`](Self::activated) first to get the error.
    pub async fn create(&self, changefeed: Changefeed) -> Result<()> {
        self.submit(changefeed.check()?).await
    }

    /// The same, but it refuses an id that is taken.
    pub async fn create_new(&self, changefeed: Changefeed) -> Result<()> {
        self.check_active()?;
        self.submit(Request { must_be_new: true, ..changefeed.check()? }).await
    }

    async fn submit(&self, request: Request) -> Result<()> {
        if request.definition.sink.is_none() {
            let cause = format!("changefeed {} has no sink", request.definition.id);
            return Err(Error::config(cause, "give it one with .sink(…), or call subscribe"));
        }
        self.order(Order { request, stream: None }).await
    }

    /// Changes a stored changefeed: `edit` gets it as it is. A running one goes on from its checkpoint, and any other stays
    /// as it is until it is resumed. If the change is refused, nothing has changed.
    ///
    /// New [settings](Changefeed::settings) replace all the old ones, except that the table rules stay if they have none.
    /// A URI or a secret that is given back masked, as it was shown, stands for the stored one.
    pub async fn update(&self, id: &str, edit: impl FnOnce(Changefeed) -> Changefeed + Send + 'static) -> Result<()> {
        let id = id.to_owned();
        self.ask(async move |hub| hub.update(&id, edit).await).await
    }

    /// Gives up the one change that a changefeed has failed at, which [`Error::change`] names, and resumes it. The sink
    /// never gets that change. Any other version is refused. [`describe`](Self::describe) has the record of it.
    pub async fn skip(&self, id: &str, version: Version) -> Result<Skip> {
        let id = id.to_owned();
        self.ask(async move |hub| hub.skip(&id, version).await).await
    }

    /// Creates or resumes a changefeed, as [`create`](Self::create) does, whose changes go to the caller.
    ///
    /// While nobody subscribes, the source keeps its changes. [`remove`](Self::remove) ends that. On a replica that stands
    /// by, it is [`Batches::next`] that waits, and that gives a refusal.
    pub async fn subscribe(&self, changefeed: Changefeed) -> Result<Batches> {
        let request = changefeed.check()?;
        if request.definition.sink.is_some() {
            let cause = format!("changefeed {} has a sink, so it cannot have a subscriber", request.definition.id);
            return Err(Error::config(cause, "leave the sink out, or call create"));
        }
        let stream = Arc::new(StreamSink::new());
        // Made first, so that a caller who gives up waiting unsubscribes.
        let batches = Batches::new(self.clone(), request.definition.id.clone(), stream.clone());
        self.order(Order { request, stream: Some(stream) }).await?;
        Ok(batches)
    }

    /// Finds all that stands in the way of a changefeed, and its risks. It changes nothing, and fails only for a mistake
    /// in the description.
    pub async fn check(&self, changefeed: Changefeed) -> Result<Vec<Advice>> {
        let request = changefeed.check()?;
        self.watch(async move |hub| hub.check(request).await).await
    }

    /// Copies a changefeed's tables that match these `schema.table` globs again, while its others go on. It also resumes
    /// one that is paused or failed. If they are all its tables, it needs none of the source's history.
    pub async fn resync(&self, id: &str, rules: impl IntoIterator<Item = impl Into<String>>) -> Result<()> {
        let (id, rules) = (id.to_owned(), Vec::from_iter(rules.into_iter().map(Into::into)));
        self.ask(async move |hub| hub.resync(&id, &rules).await).await
    }

    /// Stops a changefeed and stores its checkpoint. It stays paused across restarts, and holds the source's history.
    pub async fn pause(&self, id: &str) -> Result<()> {
        let id = id.to_owned();
        self.ask(async move |hub| hub.pause(&id).await).await
    }

    /// Starts a paused or failed changefeed from its checkpoint.
    pub async fn resume(&self, id: &str) -> Result<()> {
        let id = id.to_owned();
        self.ask(async move |hub| hub.resume(&id).await).await
    }

    /// Deletes a changefeed and its hold on history. With the last one on a source goes all that was made there.
    pub async fn remove(&self, id: &str) -> Result<()> {
        let id = id.to_owned();
        self.ask(async move |hub| hub.remove(&id).await).await
    }

    /// Waits until all that was committed before this call is copied or delivered, and returns the stored checkpoint.
    /// Fails if the changefeed fails or stops first. A subscriber must go on taking batches meanwhile: even after the
    /// last change, one more may be needed to end its transaction.
    pub async fn caught_up(&self, id: &str) -> Result<Position> {
        let id = id.to_owned();
        self.watch(async move |hub| hub.caught_up(&id).await).await
    }

    /// Waits until a changefeed has finished, stopped or failed; in the last case, with its error.
    pub async fn ended(&self, id: &str) -> Result<()> {
        let id = id.to_owned();
        self.watch(async move |hub| hub.ended(&id).await).await
    }

    /// Gives the sinks five seconds to finish what they have, stores the checkpoints, ends all threads and frees the
    /// data directory. What is unacknowledged by then is delivered at the next start. It fails if a checkpoint could not
    /// be stored.
    pub async fn shutdown(&self) -> Result<()> {
        self.0.closing.send_replace(true);
        let mut closed = self.0.closed.clone();
        closed
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|outcome| outcome.clone())
            .unwrap_or_else(|| Err(interrupted()))
    }

    /// Has the Coordinator do something, to the end even if the caller gives up.
    fn ask<T, F>(&self, request: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: AsyncFnOnce(&Rc<Hub>) -> Result<T> + Send + 'static,
    {
        let answer = self.0.seat.borrow().coordinator().map(|coordinator| ask(coordinator, request));
        async move { answer?.await }
    }

    /// Has the Coordinator wait for something, for as long as the caller does.
    async fn watch<T: Send + 'static>(
        &self,
        wait: impl AsyncFnOnce(&Rc<Hub>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (_waiting, gave_up) = oneshot::channel::<()>();
        let wait = async move |hub: &Rc<Hub>| {
            tokio::select! {
                biased;
                outcome = wait(hub) => outcome,
                _ = gave_up => Err(interrupted()),
            }
        };
        self.ask(wait).await
    }
}

impl std::fmt::Debug for Runtime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Runtime").field("id", &self.id()).finish_non_exhaustive()
    }
}

/// Sends the request at once.
fn ask<T, F>(coordinator: &Caller<Coordinator>, request: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
where
    T: Send + 'static,
    F: AsyncFnOnce(&Rc<Hub>) -> Result<T> + Send + 'static,
{
    let (reply, answer) = oneshot::channel();
    coordinator.call(move |coordinator, _| {
        let hub = coordinator.hub().clone();
        coordinator.hub().spawn(async move { drop(reply.send(request(&hub).await)) });
    });
    async move { answer.await.unwrap_or_else(|_| Err(interrupted())) }
}

fn interrupted() -> Error {
    let cause = "the runtime has shut down, restarted its coordinator or ceased to be the active replica before it could answer";
    Error::new(ErrorKind::Interrupted, cause, "try again on a running runtime")
}
