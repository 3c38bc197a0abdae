//! The slot that holds the source's history, and the streams that read it or a temporary copy of it.
//!
//! It is confirmed only up to what `release` gave. Without a data directory it is temporary: it lives on one
//! replication connection, first parked here and then streaming, and ends with the process.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::feedback::Feedback;
use super::history::{SlotState, check_slot, check_timeline, slot_state, unfit};
use super::server::Server;
use super::stream::Stream;
use crate::change::{Position, Watermark};
use crate::client::gap;
use crate::client::postgres::connect::Purpose;
use crate::client::postgres::fault::{Outcome, Step, state};
use crate::client::postgres::wire::Connection;
use crate::error::Error;
use crate::source::ReadRequest;

/// How long a walsender may take to notice that its client has gone.
const HANDOVER_DEADLINE: Duration = Duration::from_secs(5);
const ADVANCE_BYTES: u64 = 256 << 20;
const POLL: Duration = Duration::from_millis(10);

pub struct Slot {
    server: Arc<Server>,
    released: watch::Sender<Position>,
    hold: Mutex<Hold>,
}

#[derive(Default)]
struct Hold {
    /// The name of the temporary slot that holds the history.
    temporary: Option<String>,
    /// Its connection, until the first live stream.
    parked: Option<Connection>,
    /// Keeps its connection open after the live stream is dropped, so that the next one can copy it.
    keeper: Option<Arc<Feedback>>,
    live: Weak<Feedback>,
}

impl Slot {
    pub fn new(server: Arc<Server>) -> Self {
        Self { server, released: watch::Sender::new(Position::ZERO), hold: Mutex::default() }
    }

    fn name(&self, sql: &Connection) -> String {
        let temporary = self.hold.lock().temporary.clone();
        temporary.or_else(|| self.server.settings.slot.clone()).unwrap_or_else(|| self.server.own_name(sql))
    }

    pub fn is_temporary(&self) -> bool {
        self.hold.lock().temporary.is_some()
    }

    /// Whether history is being held already. A user's slot that cannot be used is an error.
    pub async fn is_held(&self, sql: &mut Connection) -> Outcome<bool> {
        if self.server.settings.slot.is_some() && !self.is_temporary() {
            self.confirmed(sql).await?;
            return Ok(self.server.durable);
        }
        let slot = slot_state(sql, &self.name(sql)).await?;
        Ok(slot.is_some_and(|slot| !slot.invalidated && slot.confirmed.is_some()))
    }

    /// Where the user's slot stands, or our copy of it.
    pub async fn confirmed(&self, sql: &mut Connection) -> Outcome<Position> {
        let name = self.name(sql);
        let confirmed = match slot_state(sql, &name).await? {
            Some(SlotState { invalidated: true, .. }) => Err(gap(format!("slot {name} was invalidated by the server"))),
            Some(SlotState { fits: true, confirmed: Some(confirmed), .. }) => Ok(confirmed),
            Some(_) => Err(unfit(&name)),
            None => Err(Error::config(
                format!("replication slot {name} does not exist"),
                "correct ?slot= in the source URI, or leave it out to have a slot created",
            )),
        };
        Ok(confirmed?)
    }

    /// Starts to hold history. Changefeeds that relied on an earlier slot find the gap when they read.
    pub async fn create(&self, sql: &mut Connection, mut replication: Connection) -> Outcome<()> {
        self.remove(sql).await?;
        let (name, temporary) = (self.server.own_name(sql), !self.server.durable);
        match &self.server.settings.slot {
            // A run that stores nothing must not move the user's slot.
            Some(theirs) => copy(&mut replication, theirs, &name).await?,
            None => {
                let name = escape_literal(&name);
                let create = format!("SELECT pg_create_logical_replication_slot({name}, 'pgoutput', {temporary})");
                replication.execute(Step::Slot, &create).await?;
            }
        }
        if temporary {
            *self.hold.lock() = Hold { temporary: Some(name), parked: Some(replication), ..Hold::default() };
        } else {
            replication.close().await;
        }
        Ok(())
    }

    pub async fn read(&self, ReadRequest { after, catch_up }: ReadRequest) -> Outcome<Stream> {
        let server = &self.server;
        let sql = &mut *server.sql().await?;
        let holder = self.name(sql);
        check_slot(sql, &holder, &holder, after.position).await?;

        let parked = if catch_up { None } else { self.hold.lock().parked.take() };
        let needs_copy = parked.is_none() && (catch_up || !server.durable);
        let mut replication = match parked {
            Some(parked) => parked,
            None => server.connect(Purpose::Replication).await?,
        };
        let timeline = match check_timeline(sql, &mut replication, &after).await {
            Ok(timeline) => timeline,
            Err(error) => {
                // One request for a position that the server never had must not cost the others their history.
                if !needs_copy && !server.durable {
                    self.hold.lock().parked = Some(replication);
                }
                return Err(error);
            }
        };
        let name =
            if needs_copy { format!("{}_{}", server.own_name(sql), replication.facts.pid) } else { holder.clone() };
        let started = async {
            if needs_copy {
                copy(&mut replication, &holder, &name).await?;
            }
            start(&mut replication, &name, &server.publication(sql), after.position).await
        };
        if let Err(fault) = started.await {
            check_slot(sql, &holder, &holder, after.position).await?;
            return Err(fault);
        }
        // Only now that the slot is ours can nobody move or replace it.
        let confirmed = check_slot(sql, &name, &holder, after.position).await?;

        // What was released above this start belongs to a history that the server no longer has.
        self.released.send_modify(|released| *released = after.position.min(*released));
        let Connection { inbox, outbox, facts, .. } = replication;
        let feedback = Arc::new(Feedback::start(server.clone(), outbox, self.released.subscribe(), confirmed));
        if !catch_up {
            let (temporary, keeper) = (!server.durable).then(|| (name, feedback.clone())).unzip();
            *self.hold.lock() = Hold { temporary, parked: None, keeper, live: Arc::downgrade(&feedback) };
        }
        let after = Watermark { token: Some(timeline), ..after };
        Ok(Stream::new(server.clone(), inbox, feedback, facts.pid, after))
    }

    pub async fn release(&self, upto: Position) -> Outcome<()> {
        self.released.send_if_modified(|released| std::mem::replace(released, upto) != upto);
        let streaming = self.hold.lock().live.strong_count() > 0;
        if streaming { Ok(()) } else { self.advance(Duration::ZERO).await }
    }

    /// Confirms what was released without a stream. If the slot stays in use, or the server has far to go, the
    /// rest is left to the next call or stream.
    async fn advance(&self, patience: Duration) -> Outcome<()> {
        let released = *self.released.borrow();
        if !self.server.durable || released == Position::ZERO {
            return Ok(());
        }
        let sql = &mut *self.server.sql().await?;
        let (name, deadline) = (self.name(sql), Instant::now() + patience);
        let behind =
            |slot: &SlotState| slot.fits && !slot.invalidated && slot.confirmed.is_some_and(|at| at < released);
        while let Some(slot) = slot_state(sql, &name).await?.filter(behind) {
            if !slot.active {
                // In steps, because one that times out gains nothing.
                let step =
                    slot.confirmed.map_or(released, |at| released.min(Position::at(at.offset() + ADVANCE_BYTES)));
                let advance = format!(
                    "SET LOCAL statement_timeout = '3s'; SELECT pg_replication_slot_advance({}, '{step}')",
                    escape_literal(&name)
                );
                return match sql.execute(Step::Slot, &advance).await {
                    Err(fault) if !fault.is(state::IN_USE) && !fault.is(state::CANCELED) => Err(fault),
                    _ => Ok(()),
                };
            }
            if Instant::now() >= deadline {
                break;
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Lets go of the temporary slot, and waits for the streams' last words.
    async fn hang_up(&self) {
        let Hold { parked, keeper, .. } = std::mem::take(&mut *self.hold.lock());
        drop(keeper);
        if let Some(parked) = parked {
            parked.close().await;
        }
        timeout(Duration::from_secs(1), self.released.closed()).await.ok();
    }

    pub async fn close(&self) -> Outcome<()> {
        self.hang_up().await;
        self.advance(HANDOVER_DEADLINE).await
    }

    /// Drops every slot that bears our name. The user's slot does not.
    pub async fn remove(&self, sql: &mut Connection) -> Outcome<()> {
        #[derive(serde::Deserialize)]
        struct Ours {
            name: String,
            pid: Option<i32>,
        }
        self.hang_up().await;
        self.released.send_replace(Position::ZERO);
        let query = "SELECT slot_name AS name, active_pid AS pid FROM pg_replication_slots
                     WHERE (slot_name = $1 OR starts_with(slot_name, $1 || '_')) AND slot_name <> $2";
        let (own, theirs) = (self.server.own_name(sql), self.server.settings.slot.clone().unwrap_or_default());
        let started = Instant::now();
        while let Some(slot) = sql.query::<Ours>(query, &[&own, &theirs]).await?.pop() {
            match drop_slot(sql, &slot.name).await {
                Err(fault) if fault.is(state::IN_USE) && started.elapsed() < 2 * HANDOVER_DEADLINE => {
                    // A walsender deep in a large transaction does not look at its socket.
                    if let Some(pid) = slot.pid.filter(|_| started.elapsed() > Duration::from_secs(1)) {
                        sql.execute(Step::Query, &format!("SELECT pg_terminate_backend({pid})")).await.ok();
                    }
                    sleep(POLL).await;
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }
}

/// Drops a slot, unless it has gone already.
pub async fn drop_slot(sql: &mut Connection, name: &str) -> Outcome<()> {
    match sql.each(Step::Slot, "SELECT pg_drop_replication_slot($1)", &[name], |_| Ok(())).await {
        Err(fault) if fault.is(state::UNDEFINED_OBJECT) => Ok(()),
        outcome => outcome,
    }
}

/// The copy is temporary, and so belongs to this connection.
async fn copy(replication: &mut Connection, from: &str, to: &str) -> Outcome<()> {
    let copy =
        format!("SELECT pg_copy_logical_replication_slot({}, {}, true)", escape_literal(from), escape_literal(to));
    replication.execute(Step::Slot, &copy).await.map(drop)
}

async fn start(replication: &mut Connection, slot: &str, publication: &str, after: Position) -> Outcome<()> {
    // The replication grammar has no E'' strings, and gives a backslash no meaning.
    let publication = escape_identifier(publication).replace('\'', "''");
    let command = format!(
        "START_REPLICATION SLOT {} LOGICAL {after} (proto_version '1', publication_names '{publication}')",
        escape_identifier(slot)
    );
    let deadline = Instant::now() + HANDOVER_DEADLINE;
    loop {
        match replication.execute(Step::Slot, &command).await {
            Err(fault) if fault.is(state::IN_USE) && Instant::now() < deadline => sleep(5 * POLL).await,
            outcome => return outcome.map(drop),
        }
    }
}
