//! One term of an [elected](super::election) replica: it renews the lease, and reads and writes the records under it.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use tokio::sync::{mpsc, watch};
use tokio::time::{timeout, timeout_at};

use super::ledger::Metadata;
use crate::actor::Tenure;
use crate::client::postgres::fault::{Fault, Outcome, Step};
use crate::client::postgres::wire::{Connection, Values};
use crate::error::{Error, ErrorKind, Result};

/// From the sending of a statement that succeeded. It leaves a second before a takeover, for what is under way.
const TENURE: Duration = Duration::from_secs(4);
const BEAT: Duration = Duration::from_millis(500);

/// Starts each statement of the active replica. It has a row only while the term is current, and keeps a takeover waiting
/// until the statement has committed.
const HELD: &str =
    "WITH held AS (UPDATE tidemill.clusters SET beat = beat + 1 WHERE name = $1 AND term = $2::int RETURNING 1)";

pub(super) async fn has_row(connection: &mut Connection, sql: &str, parameters: &[&str]) -> Outcome<bool> {
    let mut found = false;
    let note = |_: Values<'_>| {
        found = true;
        Ok(())
    };
    connection.each(Step::Query, sql, parameters, note).await.map(|()| found)
}

pub(crate) struct Mandate {
    pub tenure: Tenure,
    pub metadata: Arc<dyn Metadata>,
    pub keeper: Box<Keeper>,
}

impl Mandate {
    /// The claim of the term was `sent` over the connection.
    pub(super) fn new(connection: Connection, cluster: String, place: String, term: u32, sent: Instant) -> Self {
        let ((tenure, deadline), (sender, jobs)) = (Tenure::until(term, sent + TENURE), mpsc::unbounded_channel());
        let keeper = Box::new(Keeper { connection, cluster, term: term.to_string(), deadline, jobs });
        Self { tenure, metadata: Arc::new(Records { place, jobs: sender }), keeper }
    }
}

type Documents = Vec<(String, Vec<u8>)>;

enum Job {
    Load,
    /// The document is in base64.
    Store(String, Option<String>),
}

type Call = (Job, crossbeam_channel::Sender<Documents>);

struct Records {
    place: String,
    jobs: mpsc::UnboundedSender<Call>,
}

impl Records {
    fn call(&self, job: Job) -> io::Result<Documents> {
        let (reply, answer) = crossbeam_channel::bounded(1);
        drop(self.jobs.send((job, reply)));
        answer.recv().map_err(|_| io::Error::other("this replica is no longer the active one"))
    }
}

impl Metadata for Records {
    fn place(&self) -> String {
        self.place.clone()
    }

    fn load(&self) -> io::Result<Documents> {
        self.call(Job::Load)
    }

    fn store(&self, key: &str, document: Option<&[u8]>) -> io::Result<()> {
        self.call(Job::Store(key.to_owned(), document.map(|it| BASE64_STANDARD.encode(it)))).map(drop)
    }
}

/// Renews the lease, and reads and writes the records. The tenure ends with it.
pub(crate) struct Keeper {
    connection: Connection,
    cluster: String,
    term: String,
    // Declared before the jobs, so that whoever waits for one finds the tenure gone.
    deadline: watch::Sender<Instant>,
    jobs: mpsc::UnboundedReceiver<Call>,
}

impl Keeper {
    /// Serves until `done`, and then frees the lease. Any failure ends the term: a write that timed out may still arrive,
    /// and only a new term keeps it from undoing a later one.
    pub async fn serve(mut self, done: impl Future) -> Result<()> {
        let mut done = std::pin::pin!(done);
        loop {
            let (job, reply) = tokio::select! {
                _ = &mut done => break,
                Some(call) = self.jobs.recv() => Some(call).unzip(),
                () = tokio::time::sleep(BEAT) => (None, None),
            };
            match self.carry_out(job).await {
                Ok(documents) => reply.map(|reply| reply.send(documents)),
                Err(error) => {
                    drop(self);
                    return Err(error);
                }
            };
        }
        let free = "UPDATE tidemill.clusters SET holder = NULL WHERE name = $1 AND term = $2::int";
        // Failing that, it expires.
        let _ = timeout(BEAT, has_row(&mut self.connection, free, &[&self.cluster, &self.term])).await;
        Ok(())
    }

    async fn carry_out(&mut self, job: Option<Job>) -> Result<Documents> {
        let (sent, deadline) = (Instant::now(), *self.deadline.borrow());
        let over =
            |cause| Error::new(ErrorKind::Unavailable, cause, "none is needed, unless no replica becomes active");
        let outcome = timeout_at(deadline.into(), self.run(job)).await;
        // A tenure that has run out is never revived: writes were refused meanwhile, and a rival may have begun.
        match outcome.ok().filter(|_| Instant::now() < deadline).transpose().map_err(Fault::into_error)? {
            None => Err(over("its lease could not be renewed in time")),
            Some(None) => Err(over("another replica has taken over")),
            Some(Some(documents)) => {
                self.deadline.send_replace(sent + TENURE);
                Ok(documents)
            }
        }
    }

    /// None if the term is over.
    async fn run(&mut self, job: Option<Job>) -> Outcome<Option<Documents>> {
        let (mut parameters, mut documents) = (vec![&*self.cluster, &*self.term], Vec::new());
        let write = match &job {
            None => "",
            Some(Job::Load) => {
                let select = "SELECT key, translate(encode(document, 'base64'), E'\\n', '') AS document FROM tidemill.records WHERE cluster = $1";
                let decode = |it: Stored| (it.key, BASE64_STANDARD.decode(it.document).unwrap_or_default());
                documents.extend(self.connection.query(select, &[&self.cluster]).await?.into_iter().map(decode));
                ""
            }
            Some(Job::Store(key, Some(document))) => {
                parameters.extend([&**key, &**document]);
                ", put AS (INSERT INTO tidemill.records SELECT $1, $3::text, decode($4, 'base64') FROM held
                           ON CONFLICT (cluster, key) DO UPDATE SET document = excluded.document)"
            }
            Some(Job::Store(key, None)) => {
                parameters.push(key);
                ", gone AS (DELETE FROM tidemill.records USING held WHERE cluster = $1 AND key = $3)"
            }
        };
        Ok(has_row(&mut self.connection, &format!("{HELD}{write} SELECT 1 FROM held"), &parameters)
            .await?
            .then_some(documents))
    }
}

#[derive(Deserialize)]
struct Stored {
    key: String,
    document: String,
}
