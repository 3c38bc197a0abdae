//! The life of one of several replicas: it stands by, is active for a term, and stands by again.
//!
//! Each term has new actors on new threads, which start from the stored records as after a crash. Only the handles and
//! their subscriptions go on from one term to the next.

use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::oneshot;

use super::Wings;
use super::builder::Builder;
use super::threads::{Site, Started, new_id, no_thread, perform};
use crate::actor::Clock;
use crate::config::Uri;
use crate::control::{DataDir, Election, Mandate, Standing};
use crate::error::{Error, ErrorKind, Result};
use crate::store::Medium;

const POLL: Duration = Duration::from_millis(250);
/// After a term that could not begin. Another replica may do better meanwhile.
const SETBACK: Duration = Duration::from_secs(2);

struct Replica {
    builder: Builder,
    /// Where the stores' segments go.
    folder: PathBuf,
    election: Election,
    wings: Wings,
}

pub(super) fn run(builder: Builder, uri: &Uri, folder: Option<PathBuf>, started: &mut Started) -> Result<()> {
    let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(no_thread)?;
    let mut election = Election::new(uri, &builder.cluster_name, new_id())?;
    let folder = folder.map_or_else(|| Ok(std::env::temp_dir()), |folder| DataDir::for_segments(&folder))?;
    let life = async {
        let standing = election.bid().await?;
        let (runtime, wings) = Wings::new(election.id().to_owned(), Clock::new(None));
        let mut replica = Replica { builder, folder, election, wings };
        let ended = match standing {
            Standing::Elected(mandate) => replica.serve(mandate, || started.tell(Ok(runtime))).await?,
            Standing::Behind(active) => {
                replica.note(format!("{active} is active"));
                started.tell(Ok(runtime));
                None
            }
        };
        let outcome = if let Some(outcome) = ended { outcome } else { replica.stand_by().await };
        replica.wings.close(outcome);
        Ok(())
    };
    let outcome = tokio.block_on(life);
    // A name lookup that hangs must not keep the thread.
    tokio.shutdown_background();
    outcome
}

impl Replica {
    fn note(&self, news: String) {
        if self.wings.seat.borrow().news != news {
            tracing::info!("standing by: {news}");
            self.wings.seat.send_modify(|seat| seat.news = news);
        }
    }

    /// Takes every term that it can get, until the shutdown.
    async fn stand_by(&mut self) -> Result<()> {
        let mut pause = Duration::ZERO;
        loop {
            let bid = async {
                tokio::time::sleep(pause).await;
                self.election.bid().await
            };
            let standing = tokio::select! {
                biased;
                () = self.wings.closing() => return Ok(()),
                standing = bid => standing,
            };
            pause = POLL;
            let trouble = match standing {
                Ok(Standing::Behind(active)) => {
                    self.note(format!("{active} is active"));
                    continue;
                }
                Ok(Standing::Elected(mandate)) => match self.serve(mandate, || ()).await {
                    Ok(Some(outcome)) => return outcome,
                    Ok(None) => continue,
                    Err(error) => {
                        pause = SETBACK;
                        error
                    }
                },
                Err(error) => error,
            };
            if self.wings.seat.borrow().news != trouble.cause() {
                tracing::warn!(error = %trouble, "this replica cannot become active");
                self.wings.seat.send_modify(|seat| seat.news = trouble.cause().to_owned());
            }
        }
    }

    /// Runs one term. It gives none if the lease was lost, and otherwise how the shutdown went.
    async fn serve(
        &self,
        Mandate { tenure, metadata, keeper }: Mandate,
        started: impl FnOnce(),
    ) -> Result<Option<Result<()>>> {
        tracing::info!(term = tenure.term, "this replica is active");
        let (builder, wings, folder) = (self.builder.clone(), self.wings.clone(), self.folder.clone());
        let medium = Box::new(move |_| Medium::Unnamed(folder.clone()));
        let site = Site { id: self.election.id().to_owned(), durable: true, tenure, metadata, medium };
        let ((assembled, begun), (running, stopped)) = (oneshot::channel(), oneshot::channel::<()>());
        let actors = std::thread::Builder::new().name("tidemill".to_owned()).spawn(move || {
            let _running = running;
            perform(builder, site, wings, || _ = assembled.send(()))
        });
        let actors = actors.map_err(no_thread)?;
        let (kept, _) = tokio::join!(keeper.serve(stopped), async { begun.await.map(|()| started()) });
        if let Err(error) = &kept {
            tracing::warn!("this replica is no longer active: {}", error.cause());
        }
        // This thread has nothing else to do, and must not bid while any of them runs.
        let outcome = actors.join().unwrap_or_else(|_| Err(panicked()));
        if !matches!(outcome, Ok(Some(_))) {
            self.wings.seat.send_modify(|seat| seat.coordinator = None);
            self.wings.board.clear();
        }
        outcome.map_err(|error| kept.err().unwrap_or(error))
    }
}

fn panicked() -> Error {
    Error::new(
        ErrorKind::Interrupted,
        "the control plane's thread panicked",
        "see the log, and report it to the authors",
    )
}
