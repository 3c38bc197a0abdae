//! The Coordinator's hold on each source: its connection, its Reader, and the turn that orders all changes to it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard};

use super::births::Newcomer;
use super::catalog::{Record, SourceRecord};
use super::coordinator::Hub;
use super::editions::Sighting;
use crate::actor::{Child, within};
use crate::change::TableId;
use crate::config::Uri;
use crate::error::{Error, ErrorKind, Result};
use crate::node::Reader;
use crate::protocol::{CALL_LIMIT, SourceId};
use crate::source::{self, Source};

pub(super) struct SourceState {
    pub id: SourceId,
    /// Held for every change to the source's record, captures or checkpoints. So no history is released while a
    /// new changefeed chooses its start.
    turn: Mutex<()>,
    handle: RefCell<Option<Arc<dyn Source>>>,
    reader: RefCell<Option<Child<Reader>>>,
    /// How many rounds of checkpointing have begun, and how the last one failed.
    pub rounds: Cell<u64>,
    pub fault: RefCell<Option<Error>>,
    /// How long the last two audits took. One slow one says nothing about the next.
    pub audits: Cell<[Duration; 2]>,
    /// The bytes of its log that each changefeed holds, by incarnation.
    pub retained: RefCell<BTreeMap<u64, u64>>,
    /// The tables that the last audit found to match a changefeed's filter without being its own, by incarnation.
    pub newcomers: RefCell<BTreeMap<u64, BTreeMap<TableId, Newcomer>>>,
    /// The new tables whose creation a changefeed passes by, by incarnation.
    pub refused: RefCell<BTreeMap<u64, Vec<TableId>>>,
    /// The changes delivered by each changefeed's earlier runs, while one gives way to the next unasked.
    pub carried: RefCell<BTreeMap<u64, u64>>,
    /// The tables whose edition is not the sink's, by incarnation.
    pub sightings: RefCell<BTreeMap<u64, BTreeMap<TableId, Sighting>>>,
    /// Held for every change to the records of its tables' schemas.
    pub schema_turn: Mutex<()>,
    /// The tables that are captured for a changefeed which is about to take them on, by incarnation.
    pub reserved: RefCell<BTreeMap<u64, Vec<TableId>>>,
}

impl SourceState {
    pub fn fault(&self) -> Option<Error> {
        self.fault.borrow().clone()
    }
}

impl Hub {
    pub(super) fn make_source(&self, uri: &Uri) -> Result<Arc<dyn Source>> {
        self.services().sources.make(uri)
    }

    /// A stored source's state. From the first call on, it is audited regularly.
    pub(super) fn source_state(self: &Rc<Self>, id: SourceId) -> Rc<SourceState> {
        let mut sources = self.sources.borrow_mut();
        let state = sources.entry(id).or_insert_with(|| {
            let (turn, handle, reader, rounds, fault, audits, retained, newcomers, reserved) = Default::default();
            let (refused, carried, sightings, schema_turn) = Default::default();
            let state = Rc::new(SourceState {
                id,
                turn,
                handle,
                reader,
                rounds,
                fault,
                audits,
                retained,
                newcomers,
                refused,
                carried,
                sightings,
                schema_turn,
                reserved,
            });
            self.spawn(self.clone().keep(state.clone()));
            state
        });
        state.clone()
    }

    /// Waits for the source's turn. Gives none if the source has been removed meanwhile.
    pub(super) async fn turn<'a>(&self, state: &'a SourceState) -> Option<MutexGuard<'a, ()>> {
        let turn = state.turn.lock().await;
        self.ledger().settle().await;
        self.source_record(state.id).is_ok().then_some(turn)
    }

    pub(super) fn source_record(&self, id: SourceId) -> Result<Arc<SourceRecord>> {
        let record = self.ledger().catalog().sources.get(&id).cloned();
        record.ok_or_else(|| Error::new(ErrorKind::Interrupted, "the source was removed meanwhile", "try again"))
    }

    pub(super) fn source(&self, state: &SourceState) -> Result<Arc<dyn Source>> {
        let mut handle = state.handle.borrow_mut();
        match &*handle {
            Some(source) => Ok(source.clone()),
            None => Ok(handle.insert(self.make_source(&self.source_record(state.id)?.uri)?).clone()),
        }
    }

    /// The stored source with this identity, stored now if there is none.
    pub(super) async fn enrol(self: &Rc<Self>, identity: &str, uri: &Uri) -> Result<Rc<SourceState>> {
        let _alone = self.enrolment.lock().await;
        let known = self
            .ledger()
            .catalog()
            .sources
            .values()
            .find(|source| *source.identity == *identity)
            .map(|source| source.id);
        let id = match known {
            Some(id) => id,
            None => {
                let id = SourceId(self.ledger().next_number().await?);
                let record =
                    SourceRecord { id, identity: identity.into(), uri: uri.clone(), captures: Default::default() };
                self.ledger().put(Record::Source(Arc::new(record))).await?;
                id
            }
        };
        Ok(self.source_state(id))
    }

    /// Reaches the source through another URI from now on. The caller has its turn.
    pub(super) async fn readdress(&self, state: &SourceState, uri: &Uri) -> Result<()> {
        let record = self.source_record(state.id)?;
        // A source that is not durable loses its history with its connection.
        if record.uri == *uri || !self.services().durable {
            return Ok(());
        }
        self.ledger().put(Record::Source(Arc::new(SourceRecord { uri: uri.clone(), ..(*record).clone() }))).await?;
        self.disconnect(state).await;
        state.fault.take();
        if self.has_runs(state) { self.ensure_reader(state) } else { Ok(()) }
    }

    fn has_runs(&self, state: &SourceState) -> bool {
        self.runs.borrow().values().any(|run| run.record.source == state.id)
    }

    pub(super) fn ensure_reader(&self, state: &SourceState) -> Result<()> {
        if state.reader.borrow().is_none() {
            let (source, identity, services) =
                (self.source(state)?, self.source_record(state.id)?.identity.clone(), self.services());
            let tail_bytes = services.tail_bytes;
            let reader = move |env: &_| Reader::new(env, source.clone(), identity.clone(), tail_bytes);
            state.reader.replace(Some(Child::spawn(&self.env, &services.reader_thread, state.id.reader(), reader)));
        }
        Ok(())
    }

    /// Frees the source's connection once no changefeed reads it, unless its history would go with it.
    pub(super) async fn retire_reader(&self, state: &SourceState) {
        if self.services().durable && !self.has_runs(state) {
            self.stop_reader(state).await;
        }
    }

    async fn stop_reader(&self, state: &SourceState) {
        if let Some(reader) = state.reader.take() {
            let _ = tokio::time::timeout(CALL_LIMIT, reader.stop()).await;
        }
    }

    pub(super) async fn disconnect(&self, state: &SourceState) {
        let source = state.handle.take();
        self.stop_reader(state).await;
        if let Some(source) = source {
            close(&*source).await;
        }
    }

    /// Removes all that was made on the source. The caller has its turn.
    pub(super) async fn vacate(&self, state: &SourceState) -> Result<()> {
        let (record, source) = (self.source_record(state.id)?, self.source(state)?);
        self.stop_reader(state).await;
        let remove = async {
            source::verify(&*source, &record.identity).await?;
            source.remove().await
        };
        within(CALL_LIMIT, "source", remove).await?;
        self.disconnect(state).await;
        Ok(())
    }

    /// The same, and forgets the source.
    pub(super) async fn dismantle(&self, state: &SourceState) -> Result<()> {
        let record = self.source_record(state.id)?;
        self.vacate(state).await?;
        let checkpoints = self.ledger().catalog().checkpoints.get(&state.id).cloned();
        if let Some(checkpoints) = checkpoints {
            self.ledger().delete(Record::Checkpoints(checkpoints)).await?;
        }
        self.ledger().delete(Record::Source(record)).await?;
        self.sources.borrow_mut().remove(&state.id);
        Ok(())
    }
}

pub(super) async fn close(source: &dyn Source) {
    let close = async {
        source.close().await;
        Ok(())
    };
    let _ = within(super::checkpoints::AUDIT_LIMIT, "source", close).await;
}
