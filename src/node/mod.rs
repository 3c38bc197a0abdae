//! The actors that touch changes: a source's Reader, and each node's EventStore, DispatcherManagers and Dispatchers.

mod agent;
mod alteration;
mod copier;
mod courier;
mod delivery;
mod dispatcher;
mod event_store;
mod fanout;
mod layouts;
mod manager;
mod reader;
mod seam;
mod shaper;
mod tail;

pub(crate) use agent::Agent;
pub(crate) use event_store::EventStore;
pub(crate) use reader::Reader;
